"""The round that every method shares: direction rule -> oracle -> step rule."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from ofwjax._sharding import with_auto_axes
from ofwjax._tree import PyTree, Scalar, cast_like, pytree_class, real_like, widen
from ofwjax.linalg.products import multiply
from ofwjax.methods import rounding
from ofwjax.methods.directions import DirectionRule
from ofwjax.methods.interface import transformation
from ofwjax.methods.rates import Rate, rate_at
from ofwjax.methods.segment import Segment, each_leaf, for_each_leaf
from ofwjax.methods.steps import Scheduled, StepRule
from ofwjax.methods.value_fn import ValueFn, call_with_extra
from ofwjax.sets import Domain, Set, as_set
from ofwjax.structured.low_rank import LowRank, holds_low_rank, is_low_rank


class FrankWolfeState(NamedTuple):
    """What the next round needs.

    Attributes:
        count: The rounds played.
        direction_state: The direction rule's state, such as the averaged gradient.
        oracle_state: The domain's state.
        is_valid: False after an infeasible start or a non-finite round; updates are then NaN.
        unconverged: The rounds whose oracle stopped short of its tolerance.
        remainder: What rounding has dropped from the params, where that matters; else None.
        gap: The last round's <direction, params - vertex>. It costs a pass over the params, so it
            is measured only if it is not None: see `ofwjax.metrics.track_gap`.
    """

    count: jax.Array  # type: ignore[assignment]
    direction_state: PyTree
    oracle_state: PyTree
    is_valid: jax.Array
    unconverged: jax.Array
    remainder: PyTree | None = None
    gap: jax.Array | None = None


class Step(NamedTuple):
    """What some updates stand for: in round `count`, a step of this size along the segment.

    optax's wrappers pass on only the updates. A runner that is told this as well can take the same
    step on an iterate of its own form.
    """

    updates: list[PyTree]
    segment: Segment
    size: PyTree
    coarse: bool
    count: jax.Array  # type: ignore[assignment]
    is_valid: jax.Array


@dataclass(frozen=True)
class Moved:
    """The update of a `LowRank`, which is no sum: the iterate that takes its place."""

    iterate: LowRank


@pytree_class
class FrankWolfe:
    """A direction rule and a step rule, around the domain's oracle."""

    domain: Set
    direction: DirectionRule
    step: StepRule

    @property
    def takes_low_rank(self) -> bool:
        direction = getattr(self.direction, "takes_low_rank", False)
        return direction and getattr(self.step, "takes_low_rank", True)

    def init(self, params: PyTree) -> FrankWolfeState:
        fine_steps = bool(getattr(self.step, "fine_steps", None))
        state = init_state(self.domain, params, self.direction.init(params), fine_steps)
        saves_memory = getattr(self.direction, "dtype", None) is not None
        return state._replace(remainder=None) if saves_memory else state

    def update(
        self, gradient: PyTree, state: FrankWolfeState, params: PyTree, **extra: Any
    ) -> tuple[PyTree, FrankWolfeState]:
        segment, size, state = self.plan(gradient, state, params, extra)
        coarse = getattr(self.step, "fine_steps", None) is False
        updates, after = apply_step(segment, size, params, state, coarse=coarse)
        if isinstance(value_fn := extra.get("value_fn"), ValueFn):
            leaves = jax.tree.leaves(updates)  # a later link may change a dict in place
            value_fn.report(Step(leaves, segment, size, coarse, state.count, after.is_valid))
        return updates, after

    def plan(
        self, gradient: PyTree, state: FrankWolfeState, params: PyTree, extra: dict[str, Any]
    ) -> tuple[Segment, PyTree, FrankWolfeState]:
        """Return the round's segment, the size of the step along it, and the state so far."""
        arguments: tuple = gradient, state.direction_state, params, state.count
        direction, direction_state = call_with_extra(self.direction.update, arguments, extra)
        segment, state = call_oracle(self.domain, direction, params, state)
        with jax.named_scope(type(self.step).__name__):
            arguments = segment, direction, params, state.count
            size = call_with_extra(self.step.choose_step, arguments, extra)
        size = jax.tree.map(lambda size: rate_at(size, state.count), size)  # NaN outside [0, 1]
        return segment, size, state._replace(direction_state=direction_state)


def frank_wolfe(
    domain: Domain, direction: DirectionRule, step_size: Rate | StepRule
) -> optax.GradientTransformationExtraArgs:
    """Return the Frank-Wolfe method of a direction rule and a step rule, as an optax optimiser.

        d = direction.update(gradient, ...)
        v = argmin over the domain of <d, v>
        x <- (1 - s) x + s v,  with s from the step rule

    Args:
        domain: A set, or a pytree of sets for their product.
        direction: A `DirectionRule`.
        step_size: A `StepRule`; or a number, a traced value or an optax schedule.
    """
    step = step_size if isinstance(step_size, StepRule) else Scheduled.of(step_size)
    return transformation(FrankWolfe(as_set(domain), direction, step))


def init_state(
    domain: Set, params: PyTree, direction_state: PyTree = (), fine_steps: bool = False
) -> FrankWolfeState:
    """Return the state before the first round."""
    zero, filled = jnp.zeros((), jnp.int32), bool(jax.tree.leaves(params))
    is_valid = with_auto_axes(domain.contains, lax.stop_gradient(params)) if filled else True
    oracle_state = with_auto_axes(domain.init_oracle, params)
    state = FrankWolfeState(zero, direction_state, oracle_state, jnp.asarray(is_valid, bool), zero)
    if holds_low_rank(params):
        return state
    fine_steps = fine_steps or domain.may_be_distant()
    return state._replace(remainder=rounding.init_remainder(params, fine_steps))


def call_oracle(
    domain: Set, direction: PyTree, params: PyTree, state: FrankWolfeState
) -> tuple[Segment, FrankWolfeState]:
    """Return the segment from the params to the direction's vertex, and the state so far."""
    if not jax.tree.leaves(params):  # a mask left this optimiser nothing
        return Segment.between(domain, params, params), state
    vertex, oracle_state, info = domain.oracle(direction, state.oracle_state)
    step_mask = jax.tree.map(_step_mask, info.magnitude)
    segment = Segment.between(domain, rounding.position(params, state.remainder), vertex, step_mask)
    return segment, state._replace(
        oracle_state=oracle_state,
        is_valid=_and_finite(state.is_valid, info.magnitude),
        unconverged=state.unconverged + jnp.logical_not(info.converged).astype(jnp.int32),
        gap=None if state.gap is None else segment.gap(direction).astype(state.gap.dtype),
    )


def apply_step(
    segment: Segment,
    step_size: PyTree,
    params: PyTree,
    state: FrankWolfeState,
    *,
    coarse: bool = False,
) -> tuple[PyTree, FrankWolfeState]:
    """End the round: return the updates of a step along the segment, and the next state.

    `step_size` is one number, or one for each factor of the domain. `coarse` promises that no step
    is small enough to be rounded away, which saves some work.
    """

    def move(x: PyTree, fw_direction: PyTree, vertex: PyTree, mask: Scalar, size: Scalar) -> PyTree:
        size = jnp.where(state.is_valid, size, jnp.nan)
        if is_low_rank(x):
            return Moved(x.mix(vertex, real_like(size, x) * real_like(mask, x)))
        exact = multiply(fw_direction, size)
        if state.remainder is not None:
            return exact
        if jnp.finfo(x.dtype).bits < 32:
            return rounding.at_random(exact, x, state.count)
        return cast_like(exact if coarse else rounding.dither(exact, x, size, state.count), x)

    parts = segment.fw_direction, segment.ends(), segment.step_mask
    updates = each_leaf(move, params, *parts, for_each_leaf(step_size, params))
    if state.remainder is not None:
        exact = optax.tree.add(updates, state.remainder)
        updates = cast_like(exact, params)
        state = state._replace(remainder=jax.tree.map(rounding.lost_in_rounding, exact, params))
    count, is_valid = optax.safe_increment(state.count), _and_finite(state.is_valid, step_size)
    return updates, state._replace(count=count, is_valid=is_valid)


def contains_all(domain: Set, stacked: PyTree, *points: PyTree) -> jax.Array:
    """Return whether the points along a leading axis, and the further ones, are in the domain."""
    rows = jax.tree.map(
        lambda xs, *ys: jnp.concatenate([xs, jnp.stack(ys)]), stacked, *widen(points)
    )
    return lax.map(domain.contains, cast_like(rows, points[-1])).all()


def _step_mask(magnitude: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(magnitude), jnp.where(magnitude > 0, 1.0, 0.0), jnp.nan)


def _and_finite(flag: jax.Array, numbers: PyTree) -> jax.Array:
    return functools.reduce(jnp.logical_and, map(jnp.isfinite, jax.tree.leaves(numbers)), flag)
