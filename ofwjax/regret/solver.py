"""An interval that holds the minimum of a convex loss on a domain.

The loss at any feasible point bounds the minimum from above. The least value on the domain of any
linearisation, or of any mean of linearisations, bounds it from below: for a single one that is the
loss minus the Frank-Wolfe gap. So the interval is right however the search goes, and the search
decides only its width. It alternates two kinds of step:

- Corrective gradient steps, as in `ofwjax.solve`. On a smooth loss the gap goes to zero.
- When that stalls, as it does at a kink, subgradient steps of constant size. They oscillate around
  the kink, so the mean of their linearisations gives a tight bound where no single one does.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from ofwjax._scan import only_if
from ofwjax._tree import PyTree, ravel, real_like
from ofwjax.corrective.active_set import ActiveSet
from ofwjax.corrective.step_size import SpectralStep
from ofwjax.linalg import noise
from ofwjax.linalg.products import absolute_inner, inner
from ofwjax.linalg.trees import along, select, toward, tree_norm
from ofwjax.regret.losses import Linearisation
from ofwjax.sets import Set
from ofwjax.structured.arithmetic import curvature_along

# Descent has stalled once _PATIENCE steps narrow the interval by less than the share _PROGRESS.
_PATIENCE = 24
_PROGRESS = 0.03
SLOTS = 64  # the vertices that the search keeps
_FIRST_EPOCH = 32  # the number of subgradient steps after the first stall


class Bracket(NamedTuple):
    """`lower <= minimum <= upper`, with their rounding allowances. `best` gave the upper bound."""

    lower: jax.Array
    upper: jax.Array
    best: PyTree
    lower_rounding: jax.Array
    upper_rounding: jax.Array

    @property
    def width(self) -> jax.Array:
        return self.upper - self.lower

    @property
    def rounding(self) -> jax.Array:
        return self.lower_rounding + self.upper_rounding


class Search(NamedTuple):
    """The solver's state. Its iterate and step size can warm-start the search on a similar loss."""

    iterate: ActiveSet
    step_size: jax.Array
    current: Linearisation
    gradient_norm: jax.Array  # a moving average over the recent steps
    bracket: Bracket
    steps: jax.Array


def random_vertex(domain: Set, like: PyTree, seed: int, sign: int = 1) -> PyTree:
    """The vertex for a fixed random direction, or for its opposite."""
    vector, unravel = ravel(like)
    return domain.lmo(unravel(sign * (noise.uniform(seed, vector.shape, vector.dtype) - 0.5)))


def start_and_extent(domain: Set, params: PyTree) -> tuple[PyTree, jax.Array]:
    """A point to start from, and the domain's rough size.

    The point is moved a little off the params, since those are often a point such as zero, where a
    norm has no gradient.
    """
    vertex, opposite = (random_vertex(domain, params, 0, sign) for sign in (1, -1))
    return toward(params, vertex, 0.01), tree_norm(optax.tree.sub(vertex, opposite))


def linear_minimum(
    domain: Set, x: PyTree, at_x: Linearisation, error: float
) -> tuple[jax.Array, jax.Array]:
    """The least value of a linearisation on the domain, and its rounding error: one oracle call."""
    lowest, size = domain.min_linear(at_x.gradient)
    rounding = error * (at_x.magnitude + absolute_inner(at_x.gradient, x) + size)
    return at_x.value - (inner(at_x.gradient, x) - lowest), rounding


@dataclass(frozen=True)
class Solver:
    """Brackets the minimum of one loss on the domain.

    Attributes:
        x0, extent: A starting point and the domain's rough size, from `start_and_extent`.
        linearise: The loss and its gradient at a point.
        target_width: The width at which a bracket is good enough.
        error: The relative rounding error of a loss or an inner product.
        max_steps: The most gradients to take.
        polish: Descent goes on to this share of the target width, while it makes progress.
    """

    domain: Set
    x0: PyTree
    extent: jax.Array
    linearise: Callable[[PyTree], Linearisation]
    target_width: Callable[[Bracket], jax.Array]
    error: float
    max_steps: int
    polish: float = 1.0

    def solve(self, iterate: ActiveSet, step_size: jax.Array) -> Search:
        """Search from `iterate`. `step_size` is a guess of the first one, or zero for no guess."""

        def cycle(loop: tuple) -> tuple:
            search, epoch, gradient_norm = loop
            search = self._descend(search)
            # Descent can stop on the flatter side of a kink, so keep the last epoch's larger norm.
            search = search._replace(gradient_norm=jnp.maximum(search.gradient_norm, gradient_norm))
            search = only_if(
                self._unfinished(search), lambda s: self._subgradient_epoch(s, epoch), search
            )
            return search, epoch + epoch // 2, search.gradient_norm

        def unfinished(loop: tuple) -> jax.Array:
            return self._unfinished(loop[0], jnp.where(loop[1] > _FIRST_EPOCH, 1, self.polish))

        start = self._begin(iterate, step_size), jnp.int32(_FIRST_EPOCH), jnp.zeros_like(step_size)
        return lax.while_loop(unfinished, cycle, start)[0]

    def _begin(self, iterate: ActiveSet, step_size: jax.Array) -> Search:
        """Linearise at the iterate, or at x0 if the loss has no finite gradient there."""

        def attempt(search: Search) -> Search:
            iterate = search.iterate
            iterate = select(
                search.steps > 0, ActiveSet.start(self.domain, self.x0, SLOTS), iterate
            )
            current, gradient_norm, search = self._evaluate(search, iterate.point(self.x0))
            return search._replace(iterate=iterate, current=current, gradient_norm=gradient_norm)

        zero = jnp.zeros_like(step_size)
        current = Linearisation(zero, jax.tree.map(jnp.zeros_like, self.x0), zero)
        bracket = Bracket(zero - jnp.inf, zero + jnp.inf, self.x0, zero, zero)
        search = lax.while_loop(
            lambda search: ~jnp.isfinite(search.gradient_norm) & (search.steps < 2),
            attempt,
            Search(iterate, step_size, current, zero + jnp.nan, bracket, jnp.int32(0)),
        )
        scale = self.extent / search.gradient_norm  # a step of this size crosses the domain
        step_size = jnp.where(step_size > 0, jnp.clip(step_size, 1e-6 * scale, 1e4 * scale), scale)
        return search._replace(step_size=jnp.where(jnp.isfinite(step_size), step_size, 0))

    def _unfinished(self, search: Search, share: jax.Array | float = 1.0) -> jax.Array:
        bracket = search.bracket
        goal = jnp.maximum(share * self.target_width(bracket), 1.25 * bracket.rounding)
        return (
            (bracket.width > goal)
            & (search.steps < self.max_steps)
            & jnp.isfinite(search.gradient_norm)
        )

    def _evaluate(self, search: Search, x: PyTree) -> tuple[Linearisation, jax.Array, Search]:
        """The loss at x, its gradient's norm (NaN unless both are finite), and the new state."""
        new = self.linearise(x)
        bracket = self._update_lower(self._update_upper(search.bracket, x, new), x, new)
        gradient_norm = tree_norm(new.gradient) + 0 * new.value
        return new, gradient_norm, search._replace(bracket=bracket, steps=search.steps + 1)

    def _update_upper(self, bracket: Bracket, x: PyTree, new: Linearisation) -> Bracket:
        # The second term is for x itself, which is feasible only to rounding.
        sensitivity = absolute_inner(new.gradient, x)
        rounding = self.error * (new.magnitude + jnp.where(sensitivity < jnp.inf, sensitivity, 0))
        better = bracket._replace(upper=new.value + rounding, best=x, upper_rounding=rounding)
        return select(better.upper < bracket.upper, better, bracket)

    def _update_lower(self, bracket: Bracket, x: PyTree, new: Linearisation) -> Bracket:
        lowest, rounding = linear_minimum(self.domain, x, new, self.error)
        better = bracket._replace(lower=lowest - rounding, lower_rounding=rounding)
        return select(better.lower > bracket.lower, better, bracket)

    def _descend(self, search: Search) -> Search:
        def step(loop: tuple) -> tuple:
            search, ceiling, last_width, stalled_steps = loop
            current, step_size = search.current, search.step_size
            iterate = search.iterate.with_vertex_for(self.domain, current.gradient)
            trial = self._step(iterate, current.gradient, step_size)
            new, gradient_norm, search = self._evaluate(search, trial.point(self.x0))
            move = optax.tree.sub(trial.point(self.x0), iterate.point(self.x0))
            curvature, _ = curvature_along(move, current.gradient, new.gradient)
            accept, rule = SpectralStep(step_size, ceiling).judge(
                current.value, new.value, curvature
            )
            search = self._accept_if(search, accept, iterate, trial, new, gradient_norm)
            step_size = jnp.minimum(rule.size, 1e4 * self.extent / search.gradient_norm)
            progress = search.bracket.width < (1 - _PROGRESS) * last_width
            return (
                search._replace(step_size=step_size),
                rule.ceiling,
                jnp.where(progress, search.bracket.width, last_width),
                jnp.where(progress, 0, stalled_steps + 1),
            )

        return lax.while_loop(
            lambda loop: self._unfinished(loop[0], self.polish) & (loop[3] < _PATIENCE),
            step,
            (search, search.current.value, search.bracket.width, jnp.int32(0)),
        )[0]

    def _step(self, iterate: ActiveSet, gradient: PyTree, step_size: jax.Array) -> ActiveSet:
        return iterate.moved(self.domain, along(iterate.point(self.x0), gradient, -step_size))

    def _accept_if(
        self,
        search: Search,
        accept: jax.Array,
        iterate: ActiveSet,
        trial: ActiveSet,
        new: Linearisation,
        gradient_norm: jax.Array,
    ) -> Search:
        iterate, current = select(accept, (trial, new), (iterate, search.current))
        averaged = toward(search.gradient_norm, gradient_norm, 0.2)
        recent = jnp.where(accept, averaged, search.gradient_norm)
        return search._replace(iterate=iterate, current=current, gradient_norm=recent)

    def _subgradient_epoch(self, search: Search, epoch: jax.Array) -> Search:
        """Take `epoch` subgradient steps, and bound with their mean point and linearisation."""
        origin = search.iterate.point(self.x0)
        # Half of Polyak's step size, so that the steps' own error is a quarter of the width.
        step_size = search.bracket.width / search.gradient_norm / search.gradient_norm / 2

        def step(i: jax.Array, loop: tuple) -> tuple:
            search, blocked, mean, total = loop
            iterate = search.iterate.with_vertex_for(self.domain, blocked)
            trial = self._step(iterate, search.current.gradient, search.step_size)
            # The vertex that is missing lies along the part of the step that could not be taken.
            move = optax.tree.sub(trial.point(self.x0), iterate.point(self.x0))
            blocked = along(move, search.current.gradient, search.step_size)
            new = self.linearise(trial.point(self.x0))
            gradient_norm = tree_norm(new.gradient) + 0 * new.value
            finite = jnp.isfinite(gradient_norm)
            search = self._accept_if(search, finite, iterate, trial, new, gradient_norm)
            x, (value, gradient, magnitude) = search.iterate.point(self.x0), search.current
            rise = inner(gradient, optax.tree.sub(origin, x))
            sample = x, Linearisation(value + rise, gradient, magnitude + jnp.abs(rise))
            # Weights that taper at both ends cancel the oscillation far better than equal ones.
            weight = real_like(i + 1, total) * real_like(epoch - i, total)
            search = search._replace(step_size=jnp.where(finite, 1, 0.5) * search.step_size)
            return search, blocked, toward(mean, sample, weight / (total + weight)), total + weight

        epoch = jnp.minimum(epoch, self.max_steps - search.steps)
        search, current = search._replace(step_size=step_size), search.current
        start = search, current.gradient, (origin, current), jnp.zeros_like(step_size)
        search, _, (x, mean), _ = lax.fori_loop(0, epoch, step, start)
        bracket = self._update_upper(search.bracket, x, self.linearise(x))
        return search._replace(
            bracket=self._update_lower(bracket, origin, mean), steps=search.steps + epoch + 1
        )
