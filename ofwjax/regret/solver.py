"""An interval that holds the minimum of a convex loss on a domain.

The loss at any feasible point bounds the minimum from above. The least value on the domain of any
linearisation, or of any mean of linearisations, bounds it from below: for a single one that is the
loss minus the Frank-Wolfe gap. So the interval is right however the search goes, and the search
decides only its width. It alternates two kinds of step:

- Descent, with Barzilai-Borwein lengths. On a smooth loss the gap goes to zero.
- When that stalls, as it does at a kink, subgradient steps of one length. They circle the kink, and
  the mean of their linearisations is flat where no single one is.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ofwjax._scan import only_if
from ofwjax._tree import PyTree, ravel, real_like
from ofwjax.linalg import noise
from ofwjax.linalg.products import absolute_inner, inner
from ofwjax.linalg.trees import along, difference, select, toward, tree_norm
from ofwjax.regret.losses import Linearisation
from ofwjax.regret.walkers import Walker
from ofwjax.sets import Set

_PATIENCE = 24  # descent has stalled after this many steps that narrow the interval by under...
_PROGRESS = 0.03  # ...this share
_FIRST_EPOCH = 32


class Bracket(NamedTuple):
    """`lower <= minimum <= upper`, and what each allows for rounding. `best` gave the upper."""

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
    """Where the search stands. The walker and the step length carry over to a similar loss."""

    walker: Walker
    length: jax.Array
    here: Linearisation
    steepness: jax.Array  # the recent gradients' norm
    bracket: Bracket
    steps: jax.Array


def random_vertex(domain: Set, like: PyTree, seed: int, sign: int = 1) -> PyTree:
    """The vertex for a fixed random direction, or for its opposite."""
    vector, unravel = ravel(like)
    return domain.lmo(unravel(sign * (noise.uniform(seed, vector.shape, vector.dtype) - 0.5)))


def survey(domain: Set, params: PyTree) -> tuple[PyTree, jax.Array]:
    """A point to start from, and the domain's rough size.

    The point is off the params, which are often special: zero, say, where a norm has no gradient.
    """
    vertex, opposite = (random_vertex(domain, params, 0, sign) for sign in (1, -1))
    return toward(params, vertex, 0.01), tree_norm(difference(vertex, opposite))


@dataclass(frozen=True)
class Solver:
    """The search on one loss.

    Attributes:
        home, reach: The answer of `survey`.
        linearise: The loss and its gradient at a point.
        allowed: The width at which a bracket is good enough.
        error: The relative rounding error of a loss or an inner product.
        max_steps: The most gradients to take.
        polish: Descent goes on to this share of the allowed width, while it makes progress.
    """

    domain: Set
    home: PyTree
    reach: jax.Array
    linearise: Callable[[PyTree], Linearisation]
    allowed: Callable[[Bracket], jax.Array]
    error: float
    max_steps: int
    polish: float = 1.0

    def solve(self, walker: Walker, length: jax.Array) -> Search:
        """Search from `walker`, with a first step of about `length`, or of any if that is zero."""

        def cycle(loop: tuple) -> tuple:
            search, epoch, steepness = loop
            search = self._descend(search)
            # Descent can come to rest on the gentle side of a kink; the last epoch saw both.
            search = search._replace(steepness=jnp.maximum(search.steepness, steepness))
            search = only_if(self._unfinished(search), lambda s: self._average(s, epoch), search)
            return search, epoch + epoch // 2, search.steepness

        def going(loop: tuple) -> jax.Array:
            return self._unfinished(loop[0], jnp.where(loop[1] > _FIRST_EPOCH, 1, self.polish))

        start = self._begin(walker, length), jnp.int32(_FIRST_EPOCH), jnp.zeros_like(length)
        return lax.while_loop(going, cycle, start)[0]

    def _begin(self, walker: Walker, length: jax.Array) -> Search:
        """Linearise at the walker, or at home if the loss has no finite gradient there."""

        def attempt(search: Search) -> Search:
            walker = search.walker
            walker = select(search.steps > 0, walker.go_home(self.domain, self.home), walker)
            here, steepness, search = self._visit(search, walker.point(self.home))
            return search._replace(walker=walker, here=here, steepness=steepness)

        zero = jnp.zeros_like(length)
        here = Linearisation(zero, jax.tree.map(jnp.zeros_like, self.home), zero)
        bracket = Bracket(zero - jnp.inf, zero + jnp.inf, self.home, zero, zero)
        search = lax.while_loop(
            lambda search: ~jnp.isfinite(search.steepness) & (search.steps < 2),
            attempt,
            Search(walker, length, here, zero + jnp.nan, bracket, jnp.int32(0)),
        )
        across = self.reach / search.steepness
        length = jnp.where(length > 0, jnp.clip(length, 1e-6 * across, 1e4 * across), across)
        return search._replace(length=jnp.where(jnp.isfinite(length), length, 0))

    def _unfinished(self, search: Search, share: jax.Array | float = 1.0) -> jax.Array:
        bracket = search.bracket
        goal = jnp.maximum(share * self.allowed(bracket), 1.25 * bracket.rounding)
        return (
            (bracket.width > goal)
            & (search.steps < self.max_steps)
            & jnp.isfinite(search.steepness)
        )

    def _visit(self, search: Search, x: PyTree) -> tuple[Linearisation, jax.Array, Search]:
        """The loss at x, its gradient's norm (NaN unless both are finite), and a new bracket."""
        there = self.linearise(x)
        bracket = self._raise_lower(self._lower_upper(search.bracket, x, there), x, there)
        steepness = tree_norm(there.gradient) + 0 * there.value
        return there, steepness, search._replace(bracket=bracket, steps=search.steps + 1)

    def _lower_upper(self, bracket: Bracket, x: PyTree, there: Linearisation) -> Bracket:
        # The second term is for x itself, which is feasible only to rounding.
        sensitivity = absolute_inner(there.gradient, x)
        rounding = self.error * (there.magnitude + jnp.where(sensitivity < jnp.inf, sensitivity, 0))
        better = bracket._replace(upper=there.value + rounding, best=x, upper_rounding=rounding)
        return select(better.upper < bracket.upper, better, bracket)

    def _raise_lower(self, bracket: Bracket, x: PyTree, there: Linearisation) -> Bracket:
        lowest, size = self.domain.min_linear(there.gradient)
        rounding = self.error * (there.magnitude + absolute_inner(there.gradient, x) + size)
        lower = there.value - (inner(there.gradient, x) - lowest) - rounding
        better = bracket._replace(lower=lower, lower_rounding=rounding)
        return select(lower > bracket.lower, better, bracket)

    def _descend(self, search: Search) -> Search:
        def step(loop: tuple) -> tuple:
            search, ceiling, mark, idle = loop
            here, length = search.here, search.length
            walker = search.walker.learn(self.domain, here.gradient)
            trial = walker.step(self.domain, here.gradient, length)
            there, steepness, search = self._visit(search, trial.point(self.home))
            move = difference(trial.point(self.home), walker.point(self.home))
            bend = length * inner(difference(there.gradient, here.gradient), move)
            overshoot = jnp.where(bend == 0, 0, bend / inner(move, move))
            finite = jnp.isfinite(steepness)
            # The test on gradients still works where the fall in the loss is lost in rounding.
            accept = finite & ((overshoot <= 1) | (there.value <= ceiling))
            shrink = jnp.where(finite, jnp.clip(overshoot, jnp.where(accept, 0.1, 2), 1e3), 4)
            search = self._move(search, accept, walker, trial, there, steepness)
            length = jnp.minimum(length / shrink, 1e4 * self.reach / search.steepness)
            progress = search.bracket.width < (1 - _PROGRESS) * mark
            return (
                search._replace(length=length),
                toward(ceiling, search.here.value, 0.2),  # the loss may rise, to a recent mean
                jnp.where(progress, search.bracket.width, mark),
                jnp.where(progress, 0, idle + 1),
            )

        return lax.while_loop(
            lambda loop: self._unfinished(loop[0], self.polish) & (loop[3] < _PATIENCE),
            step,
            (search, search.here.value, search.bracket.width, jnp.int32(0)),
        )[0]

    def _move(
        self,
        search: Search,
        accept: jax.Array,
        walker: Walker,
        trial: Walker,
        there: Linearisation,
        steepness: jax.Array,
    ) -> Search:
        walker, here = select(accept, (trial, there), (walker, search.here))
        recent = jnp.where(accept, toward(search.steepness, steepness, 0.2), search.steepness)
        return search._replace(walker=walker, here=here, steepness=recent)

    def _average(self, search: Search, epoch: jax.Array) -> Search:
        """Take `epoch` subgradient steps, and bound with their mean point and linearisation."""
        origin = search.walker.point(self.home)
        # Polyak's length, halved: its own error is then a quarter of the width.
        length = search.bracket.width / search.steepness / search.steepness / 2

        def step(i: jax.Array, loop: tuple) -> tuple:
            search, blocked, mean, total = loop
            walker = search.walker.learn(self.domain, blocked)
            trial = walker.step(self.domain, search.here.gradient, search.length)
            # The vertex that is missing lies along the part of the step that could not be taken.
            move = difference(trial.point(self.home), walker.point(self.home))
            blocked = along(move, search.here.gradient, search.length)
            there = self.linearise(trial.point(self.home))
            steepness = tree_norm(there.gradient) + 0 * there.value
            finite = jnp.isfinite(steepness)
            search = self._move(search, finite, walker, trial, there, steepness)
            x, (value, gradient, magnitude) = search.walker.point(self.home), search.here
            rise = inner(gradient, difference(origin, x))
            sample = x, Linearisation(value + rise, gradient, magnitude + jnp.abs(rise))
            # Weights that taper at both ends cancel the circling far better than equal ones.
            weight = real_like(i + 1, total) * real_like(epoch - i, total)
            search = search._replace(length=jnp.where(finite, 1, 0.5) * search.length)
            return search, blocked, toward(mean, sample, weight / (total + weight)), total + weight

        epoch = jnp.minimum(epoch, self.max_steps - search.steps)
        search, here = search._replace(length=length), search.here
        start = search, here.gradient, (origin, here), jnp.zeros_like(length)
        search, _, (x, mean), _ = lax.fori_loop(0, epoch, step, start)
        bracket = self._lower_upper(search.bracket, x, self.linearise(x))
        return search._replace(
            bracket=self._raise_lower(bracket, origin, mean), steps=search.steps + epoch + 1
        )
