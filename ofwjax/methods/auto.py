"""Online Frank-Wolfe with nothing to tune: a mixture of corrective experts, under a safeguard."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from ofwjax._checks import check_count
from ofwjax._scan import slice_at
from ofwjax._tree import (
    PyTree,
    cast_like,
    dense,
    pytree_class,
    real_like,
    static,
    widen,
    working_dtype,
)
from ofwjax.corrective.active_set import ActiveSet
from ofwjax.linalg.products import multiply
from ofwjax.linalg.trees import select, weighted_mean
from ofwjax.methods.curvature import Scales
from ofwjax.methods.descent import assumed_descents, measured_descents
from ofwjax.methods.experts import Forecast, Rates, each_expert, follow, settings_for
from ofwjax.methods.interface import transformation
from ofwjax.methods.kernel import FrankWolfeState, Moved, call_oracle, contains_all, init_state
from ofwjax.methods.mixture import Mixture, init_mixture, reweigh
from ofwjax.methods.safeguard import Safeguard
from ofwjax.methods.segment import Segment, each_leaf
from ofwjax.methods.value_fn import Objective, checked_value_fn
from ofwjax.sets import Domain, Set, as_set
from ofwjax.structured.arithmetic import (
    as_terms,
    displacement,
    length,
    scaled,
    slope,
    unwrapped,
    wrapped,
)
from ofwjax.structured.gradients import value_and_gradient
from ofwjax.structured.low_rank import is_low_rank

_SLOTS = 32  # the vertices that the experts share
_RANK = 12  # of a step on a large, dense matrix


def ofw_auto(
    domain: Domain, *, members: int = 4, one_gradient: bool = False
) -> optax.GradientTransformationExtraArgs:
    """Online Frank-Wolfe with nothing to tune, for exact or noisy gradients and any drift.

    It mixes several experts, each of which averages over its own number of rounds 1 / rho_i. A
    second gradient measures the curvature L. Expert i has a point x_i and a target z_i:

        e = (x - g / L) - x_i - leak_i (z_i - x_i)           (the innovation)
        b_i <- (1 - 0.03 rho_i) b_i + gain_i rho_i^2 e       (the trend)
        z_i <- z_i + rho_i e + b_i
        x_i <- a corrective step from x_i toward z_i

    A corrective step weighs anew the 32 vertices that the experts share, and on a large matrix it
    corrects a small core on kept bases. A set whose projection costs no more than its oracle is
    projected onto. The mixture y has weights that are exponential in the losses <g, x_i>, and the
    point played is `x0 + trust * (y - x0)`, with a trust that the gains over x0 pay for.

    For any convex losses, with gradients of norm at most G on a domain of diameter D, its regret
    against its start x0 is at most 3 G D, however long it runs. With `one_gradient` it is at most
    3 G D sqrt(T). The page "Inside ofw_auto" has the proof, and measurements of its regret.

    The method is this library's own. It borrows the mixture of step sizes from Ader (Zhang, Lu and
    Zhou, 2018, <https://arxiv.org/abs/1810.10815>), and a learning rate like AdaHedge's (de Rooij,
    van Erven, Grunwald and Koolen, 2014, <https://arxiv.org/abs/1301.0534>).

    Args:
        domain: A set, or a pytree of sets for their product. It needs only an oracle, which a round
            calls at most twice.
        members: The number of experts. The state holds three copies of the params for each, and
            for a set with only an oracle one more, and the vertices.
        one_gradient: Guess L from the gradient's norm, at some cost in regret. `update` then needs
            no `value_fn`, and works under every optax wrapper.

    Returns:
        An optax optimiser.

    >>> from ofwjax import run, sets
    >>> angles = jnp.linspace(0.0, 6.0, 300)
    >>> targets = jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1) / 2
    >>> loss_fn = lambda x, target: jnp.sum((x - target) ** 2)
    >>> result = run(ofw_auto(sets.L1Ball(1.0)), loss_fn, jnp.zeros(2), targets)
    >>> bool(result.losses[100:].mean() < 1e-3)
    True
    """
    if not isinstance(one_gradient, bool | np.bool_):
        raise TypeError(
            f"one_gradient must be True or False, got {one_gradient!r}. Under "
            'optax.inject_hyperparams, pass static_args=("members", "one_gradient").'
        )
    return transformation(Auto(as_set(domain), check_count("members", members), bool(one_gradient)))


class Memo(NamedTuple):
    """The experts' points in some round, and the trust."""

    points: PyTree
    trust: jax.Array


class AutoState(NamedTuple):
    """The direction state of `ofw_auto`. The first two have a leading axis of experts."""

    iterates: ActiveSet
    forecasts: Forecast
    mixture: Mixture
    scales: Scales
    safeguard: Safeguard
    x0: PyTree
    rounds: jax.Array  # since the first gradient that was not zero

    def memo(self) -> Memo:
        """Return what is needed to judge this round's play when its loss arrives late."""
        return Memo(self.iterates.point(self.x0), self.safeguard.trust())

    def mean_residual(self) -> PyTree:
        """Return the way from the mixture to the mean of the experts' targets."""
        return weighted_mean(self.forecasts.residual, self.mixture.weights())


class _LateRound(NamedTuple):
    """The point that was played in a round that arrives late, its gradient, and that `Memo`."""

    point: PyTree
    gradient: PyTree
    memo: Memo

    def experts_losses(self, loss: Objective | None) -> jax.Array:
        """Return what each expert lost. Linearised losses that come late make the weights swing."""
        points = self.memo.points
        if loss is None:
            return lax.map(lambda x: slope(self.gradient, displacement(x, self.point)), points)
        return lax.map(loss, points) - loss(self.point)


@pytree_class
class Auto:
    """The method of `ofw_auto`: each expert steps, then the params move to their new mixture."""

    domain: Set
    experts: int = static()
    one_gradient: bool = static()

    takes_low_rank = True

    def init(self, params: PyTree) -> FrankWolfeState:
        x0 = unwrapped(widen(params))
        zero = real_like(0, np.zeros((), working_dtype(*jax.tree.leaves(x0))))
        stack = functools.partial(jax.tree.map, lambda x: jnp.stack([x] * self.experts))
        start = ActiveSet.start(self.domain, x0, _SLOTS, _RANK)
        iterates: Any = zero  # which stands for any subtree when optax.tree.map_params probes
        diameter = zero
        if start.parts:
            iterates = start._replace(parts=stack(start.parts))
            diameter = zero if start.needs_vertices() else real_like(self.domain.diameter(x0), zero)
        mixture = init_mixture(settings_for(self.experts, zero).prior)
        forecasts, safeguard = stack(Forecast.start(x0)), Safeguard(zero, zero)
        scales, rounds = Scales.start(diameter), jnp.zeros((), jnp.int32)
        memory = AutoState(iterates, forecasts, mixture, scales, safeguard, x0, rounds)
        # The experts hold the point in full precision, so rounding the params loses nothing.
        return init_state(self.domain, params, memory)._replace(remainder=None)

    def can_continue(self, state: FrankWolfeState, params: PyTree) -> jax.Array:
        iterates, x0 = state.direction_state.iterates, state.direction_state.x0
        inside = contains_all(self.domain, iterates.point(x0), x0, unwrapped(params))
        return inside & iterates.has_feasible_vertices(self.domain, x0)

    def update(
        self,
        gradient: PyTree,
        state: FrankWolfeState,
        params: PyTree,
        value_fn: Objective | None = None,
        **extra: Any,
    ) -> tuple[PyTree, FrankWolfeState]:
        loss = None if self.one_gradient else _loss_at_points(value_fn, params)
        count = optax.safe_increment(state.count)
        if not jax.tree.leaves(params):  # a mask left this optimiser nothing
            return params, state._replace(count=count)
        memory, x = state.direction_state, unwrapped(widen(params))
        late = None
        if (sent := getattr(value_fn, "late", None)) and len(sent.memos) == 1:
            played = unwrapped(widen(sent.point))
            late = _LateRound(played, as_terms(gradient, played), sent.memos[0])
            if loss is None:
                x = played
            else:  # A loss that has arrived tells more about where the params are now.
                _, fresh = value_and_gradient(value_fn, params)  # type: ignore[arg-type]
                gradient = each_leaf(lambda x, g: g if is_low_rank(x) else widen(g), params, fresh)
        if memory.iterates.needs_vertices() or state.gap is not None:
            segment, state = call_oracle(self.domain, gradient, params, state)
            memory = self._with_vertices(memory, segment, x)
        memory = self._learn(memory, x, as_terms(gradient, x), loss, late)

        weights, trust = memory.mixture.weights(), memory.safeguard.trust()
        point = memory.iterates.mixed(self.domain, weights, memory.x0, trust)
        is_valid = state.is_valid & jnp.isfinite(memory.scales.gradient_norm + weights.sum())
        updates = _updates(params, point, memory.rounds > 0, is_valid)
        return updates, state._replace(count=count, direction_state=memory, is_valid=is_valid)

    def _with_vertices(self, memory: AutoState, segment: Segment, x: PyTree) -> AutoState:
        """Keep the gradient's vertex, and the one that the experts' forecasts point to."""
        if not memory.iterates.needs_vertices():
            return memory
        # A matrix of low rank keeps no vertices, so its own point stands in.
        vertex = each_leaf(
            lambda old, x, v: x if is_low_rank(old) else dense(v), segment.point, x, segment.ends()
        )
        forecast = each_leaf(lambda x, r: x if r is None else -r, x, memory.mean_residual())
        iterates = memory.iterates.with_vertex(self.domain, vertex)
        diameter = jnp.maximum(memory.scales.diameter, length(segment.fw_direction))
        return memory._replace(
            iterates=iterates.with_vertex_for(self.domain, forecast),
            scales=memory.scales._replace(diameter=diameter),
        )

    def _learn(
        self,
        memory: AutoState,
        x: PyTree,
        g: PyTree,
        loss: Objective | None,
        late: _LateRound | None,
    ) -> AutoState:
        """The state after a round whose gradient at x is g. `late` is how a late one was played."""
        iterates, forecasts, mixture, scales, safeguard, x0, count = memory
        rounds = real_like(count, scales.diameter)
        scales, travel = scales.with_gradient(length(g), rounds), displacement(x, x0)
        played, gradient, (_, trust) = late or _LateRound(x, g, Memo(None, safeguard.trust()))
        regret = slope(gradient, displacement(played, x0))

        def nearest(target: PyTree) -> PyTree:
            fastest = iterates._replace(parts=slice_at(iterates.parts, 0))
            return fastest.moved(self.domain, target, exact=False).point(x)

        if loss is None:
            safeguard = safeguard.after_linearised(regret, trust)
            descents = assumed_descents(g, scales, length(travel))
        else:
            safeguard = safeguard.after(
                real_like(loss(played) - loss(x0), regret), regret, rounds, trust
            )
            descents, scales = measured_descents(loss, nearest, x, g, scales, rounds)
        mean_residual = memory.mean_residual()

        def step(parts: list, forecast: Forecast, rates: Rates, kind: jax.Array) -> tuple:
            iterate = iterates._replace(parts=parts)
            linear_loss = slope(g, displacement(iterate.point(x), x))
            lessons = x, slice_at(descents, kind), mean_residual
            iterate, forecast = follow(self.domain, iterate, forecast, rates, *lessons)
            return iterate.parts, forecast, linear_loss

        rates = Rates.of(settings_for(self.experts, rounds), rounds, mixture.weights())
        kinds = np.minimum(np.arange(self.experts) + (self.experts == 1), 1).astype(np.uint32)
        parts, forecasts, losses = each_expert(step, iterates.parts, forecasts, rates, kinds)
        if late is not None:
            losses = real_like(late.experts_losses(loss), losses)
        mixture = select(rounds > 0, reweigh(mixture, losses), mixture)  # at first they all tie
        count = jnp.where((count > 0) | (scales.gradient_norm > 0), optax.safe_increment(count), 0)
        iterates = iterates._replace(parts=parts)
        return AutoState(iterates, forecasts, mixture, scales, safeguard, x0, count)


def _loss_at_points(value_fn: Objective | None, params: PyTree) -> Objective:
    """optax's `value_fn`, for points in the form in which the experts keep them."""
    loss = checked_value_fn(value_fn, params, "ofw_auto(domain, one_gradient=True)")
    return lambda point: loss(wrapped(point, widen(params)))


def _updates(params: PyTree, point: PyTree, moves: jax.Array, is_valid: jax.Array) -> PyTree:
    """The updates that lead to the point, once there has been a gradient, or else NaN."""
    factor = jnp.where(is_valid, 1.0, jnp.nan)

    def update(old: PyTree, new: PyTree) -> PyTree:
        if is_low_rank(old):
            return Moved(scaled(new, factor))
        return cast_like(multiply(jnp.where(moves, new - widen(old), 0), factor), old)

    return each_leaf(update, params, wrapped(point, widen(params)))
