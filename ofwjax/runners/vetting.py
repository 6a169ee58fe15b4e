"""What a runner finds out about an optimiser before the first round.

optax's wrappers hide the methods inside them. So the runner puts a `Probe` in each method's state,
plays a few made-up rounds, and reads what went in and what came out. No oracle is called.
"""

import contextlib
import enum
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from ofwjax._compile import compiled
from ofwjax._scan import only_if
from ofwjax._tree import PyTree, Scalar, is_traced, keep_dtypes, padded_like, widen
from ofwjax.linalg.products import inner
from ofwjax.linalg.reductions import max_magnitude
from ofwjax.linalg.trees import select, times
from ofwjax.methods.interface import is_unwrapped
from ofwjax.methods.probe import Probe, made_up_point, pattern
from ofwjax.metrics import kernel_states, track_gap
from ofwjax.runners.feedback import FeedbackState, learner_state
from ofwjax.sets.base import epsilon
from ofwjax.structured.low_rank import holds_low_rank

_LARGE = 2**14
_PATIENCE = 1024  # the most rounds to wait for a wrapper, such as MultiSteps, to call a method


class Fault(enum.IntEnum):
    """What is wrong with an optimiser or its state."""

    NONE = 0
    OUTSIDE = 1
    STEP_CHANGED = 2
    GRADIENT_NEGATED = 3


_MESSAGES = {
    Fault.OUTSIDE: (
        "The params, or the points that the state holds, are outside this optimiser's domain. "
        "Continue only on the domain that the state came from, or on a larger one. Otherwise "
        "leave out `state`, and start from a feasible point such as domain.start(params)."
    ),
    Fault.STEP_CHANGED: (
        "A transformation after the constrained step changes that step, and would take the params "
        "out of the domain. The step comes last: write optax.chain(optax.scale_by_adam(), "
        "ofwjax.ofw(...)), and set its length with step_size."
    ),
    Fault.GRADIENT_NEGATED: (
        "A transformation before the constrained step negates the gradient, so the step would "
        "climb. optax.adam, optax.sgd and the like do that: use their scale_by_* forms, such as "
        "optax.scale_by_adam(). To maximise a function, negate the loss."
    ),
}


def raise_for(fault: Scalar) -> None:
    """Raise if the fault is known by now."""
    if not is_traced(fault) and (known := Fault(int(fault))):
        raise ValueError(_MESSAGES[known])


def spoil(state: PyTree, fault: Scalar) -> PyTree:
    """The state, which gives NaN updates if there is a fault."""
    return _map_flags(lambda is_valid: is_valid & (fault == Fault.NONE), state)


def starting_state(opt: optax.GradientTransformation, params: PyTree, state: PyTree) -> PyTree:
    """The optimiser's first state, or the given one with the room that `LowRank` params need."""
    if state is None:
        return opt.init(params)
    if isinstance(state, FeedbackState):
        return state._replace(learner=starting_state(opt, params, state.learner))
    if not holds_low_rank(params):
        return state
    fresh = opt.init(params)
    if any(s.gap is not None for s in kernel_states(state)):
        fresh = track_gap(fresh)
    flags = iter(_flags(fresh))
    return _map_flags(lambda is_valid: is_valid & next(flags), padded_like(state, fresh))


def find_fault(
    opt: optax.GradientTransformation, params: PyTree, state: PyTree, continued: Any = None
) -> Scalar:
    """A `Fault`. The state's points are checked only if `continued` is true, as `init` did that."""
    wrapped, state = not is_unwrapped(opt), learner_state(state)
    # No link can change the gradient or the step of a LowRank.
    if not _flags(state) or (continued is None and not wrapped) or holds_low_rank(params):
        return jnp.int32(Fault.NONE)
    params, state = lax.stop_gradient((params, jax.tree.map(jnp.asarray, state)))

    def probe() -> jax.Array:
        fault = _link_fault_on_a_corner(opt, params, state) if wrapped else jnp.int32(Fault.NONE)
        if continued is None:
            return fault

        def check(fault: jax.Array) -> jax.Array:
            _, after = _play_until_called(opt, params, state, pattern(params), 1.0, check=True)
            inside = jnp.stack([probe.inside for probe in _flags(after)]).all()
            return jnp.where(inside, fault, jnp.int32(Fault.OUTSIDE))

        return only_if(continued, check, fault)

    try:
        traced = jax.make_jaxpr(probe)()
    except TypeError, ValueError:  # a method or a wrapper of the user's cannot hold a probe
        return jnp.int32(Fault.NONE)
    if wrapped and traced.effects:  # a link that logs would report the made-up rounds
        return jnp.int32(Fault.NONE)
    # A traced hyperparameter may carry a derivative, which the loops here could not pass on.
    return jax.core.eval_jaxpr(traced.jaxpr, lax.stop_gradient(traced.consts))[0]


_compiled_find_fault = compiled(find_fault)


def check_start(
    opt: optax.GradientTransformation, params: PyTree, state: PyTree, continued: Any = None
) -> None:
    """Raise for what `find_fault` finds."""
    raise_for(_compiled_find_fault(opt, params, state, continued))


def _link_fault_on_a_corner(
    opt: optax.GradientTransformation, params: PyTree, state: PyTree
) -> jax.Array:
    """`_link_fault` on a corner of each large array, which is quicker, if the links allow that."""
    large = {leaf.shape for leaf in jax.tree.leaves(params) if leaf.size > _LARGE}

    def corner(leaf: jax.Array) -> jax.Array:
        return leaf[(slice(16),) * leaf.ndim] if leaf.shape in large else leaf

    if large:
        with contextlib.suppress(TypeError, ValueError, IndexError):  # a link knows the shapes
            return _link_fault(opt, *jax.tree.map(corner, (params, state)))
    return _link_fault(opt, params, state)


def _link_fault(opt: optax.GradientTransformation, params: PyTree, state: PyTree) -> jax.Array:
    """After one round that gives the links a memory, vary the gradient and the step in turn."""
    move, point = pattern(params), made_up_point(params)

    def trial(state: PyTree, row: tuple[jax.Array, ...]) -> tuple[PyTree, Any]:
        first, gradient_sign, step_size = row
        gradient = times(gradient_sign, move)
        updates, after = _play_until_called(opt, point, state, gradient, step_size, check=False)
        slopes = jnp.stack([probe.slope for probe in _flags(after)])
        elsewhere = jnp.stack([probe.elsewhere for probe in _flags(after)])
        state = select(first, _without_probes(after, state), state)
        return state, (widen(updates), slopes, elsewhere)

    rows = jnp.arange(4) == 0, jnp.float32([1, 1, 1, -1]), jnp.float32([0.25, 1, -1, 1])
    updates, slopes, elsewhere = lax.scan(trial, state, rows)[1]

    def is_changed(updates: jax.Array, move: jax.Array) -> jax.Array:
        forward, backward = updates[1], updates[2]
        peak = jnp.argmax(jnp.abs(move))
        share = (forward.ravel()[peak] / move.ravel()[peak]).real
        errors = [forward - times(share, move), backward + times(share, move)]
        shortened = (share >= 0) & (share <= 1) & (max_magnitude(errors) <= 4 * epsilon(params))
        return (forward != backward).any() & ~shortened  # equal updates are another optimiser's

    leaves = zip(jax.tree.leaves(updates), jax.tree.leaves(widen(move)), strict=True)
    changed = jnp.stack([is_changed(*pair) for pair in leaves if pair[1].size]).any()
    changed &= ~elsewhere.any()  # a wrapper that keeps points of its own forms its own step
    negated = (slopes[1] < slopes[3]).any()
    fault = jnp.where(negated, Fault.GRADIENT_NEGATED, Fault.NONE)
    return jnp.where(changed, Fault.STEP_CHANGED, fault).astype(jnp.int32)


def _play_until_called(
    opt: optax.GradientTransformation,
    params: PyTree,
    state: PyTree,
    gradient: PyTree,
    step_size: Scalar,
    check: bool,
) -> tuple[PyTree, PyTree]:
    """The updates and the probed state of the first round in which a method is called."""
    update = optax.with_extra_args_support(opt).update

    def value_fn(x: PyTree) -> jax.Array:
        return inner(gradient, x)

    def play(loop: tuple) -> tuple:
        _, state, rounds = loop
        extra = {"value": value_fn(params), "grad": gradient, "value_fn": value_fn}
        return *keep_dtypes(update(gradient, state, params, **extra), (params, state)), rounds + 1

    def waiting(loop: tuple) -> jax.Array:
        called = jnp.stack([probe.called for probe in _flags(loop[1])]).any()
        return ~called & (loop[2] < _PATIENCE)

    probed = _map_flags(lambda _: Probe.start(step_size, check), state)
    if is_unwrapped(opt):
        return play((params, probed, 0))[:2]
    return lax.while_loop(waiting, play, (params, probed, 0))[:2]


def _is_method_state(node: Any) -> bool:
    return "is_valid" in getattr(node, "_fields", ())


def _flags(state: PyTree) -> list[Any]:
    """The `is_valid` field of each method's state."""
    nodes = jax.tree.leaves(state, is_leaf=_is_method_state)
    return [node.is_valid for node in nodes if _is_method_state(node)]


def _map_flags(function: Callable[[Any], Any], state: PyTree) -> PyTree:
    def apply(node: Any) -> Any:
        return node._replace(is_valid=function(node.is_valid)) if _is_method_state(node) else node

    return jax.tree.map(apply, state, is_leaf=_is_method_state)


def _without_probes(probed: PyTree, before: PyTree) -> PyTree:
    flags = iter(_flags(before))
    return _map_flags(lambda _: next(flags), probed)
