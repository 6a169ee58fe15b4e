"""optax's interface for a method, and the checks on what comes in through it."""

from typing import Any, NoReturn, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial

from ofwjax._checks import check_floating
from ofwjax._compile import compiled
from ofwjax._sharding import with_auto_axes
from ofwjax._tree import PyTree, is_traced, working_dtype
from ofwjax.linalg.operators import Operator
from ofwjax.methods.probe import Probe
from ofwjax.methods.segment import each_leaf
from ofwjax.methods.value_fn import bind_value_fn, call_with_extra
from ofwjax.sets import Set, factors
from ofwjax.structured.low_rank import holds_low_rank, is_low_rank


class Method(Protocol):
    """A pytree of hyperparameters with a pure `init` and `update`. Its state has `is_valid`."""

    @property
    def domain(self) -> Set: ...

    def init(self, params: PyTree) -> Any: ...

    def update(self, gradient: PyTree, state: Any, params: PyTree, **extra: Any) -> Any: ...


def transformation(method: Method) -> optax.GradientTransformationExtraArgs:
    """Return the method as an optax optimiser, which checks its input.

    The result is a pytree of the method's hyperparameters, so the runners do not compile again
    when only those change.
    """
    return optax.GradientTransformationExtraArgs(Partial(_init, method), Partial(_update, method))


def is_unwrapped(opt: optax.GradientTransformation) -> bool:
    """Return whether `transformation` made this optimiser, and nothing has wrapped it since."""
    return getattr(opt.update, "func", None) is _update


def method_of(opt: optax.GradientTransformation) -> Method | None:
    """Return the method of an optimiser that `is_unwrapped`, or else None."""
    return opt.update.args[0] if is_unwrapped(opt) else None  # type: ignore[attr-defined]


@compiled
def _compiled_init(method: Method, params: PyTree) -> Any:
    return method.init(params)


def _init(method: Any, params: PyTree) -> Any:
    check_floating(params, structured=True)
    if not jax.tree.leaves(params):  # optax.tree.map_params probes with a placeholder
        return method.init(params)
    if low_rank := holds_low_rank(params):
        _check_takes_low_rank(method, params)
    state = _compiled_init(method, params)
    if not is_traced(state.is_valid) and not np.asarray(state.is_valid).all():
        refuse_start(method.domain, params)
    if low_rank and hasattr(method, "direction"):
        # the room that an average needs depends on rho, which compiled code cannot see
        return state._replace(direction_state=method.direction.init(params))
    return state


def _check_takes_low_rank(method: Method, params: PyTree) -> None:
    if not getattr(method, "takes_low_rank", False):
        raise TypeError(
            "This method cannot keep LowRank params. Use ofw_auto, ofw, ofw_inexact or "
            "ofw_line_search with one step a round, or pass params.dense()."
        )
    check_low_rank_factors(method.domain, params)


def check_low_rank_factors(domain: Set, params: PyTree) -> None:
    """Raise unless each `LowRank` among the params has a set of its own that takes one."""
    for factor, part in factors.split(domain, params):
        if holds_low_rank(part) and not (is_low_rank(part) and factor.takes_low_rank):
            raise TypeError(
                f"A LowRank needs a NuclearBall, a Spectraplex or a UnitSpectraplex of its own, "
                f"got {type(factor).__name__}. For another set, pass params.dense()."
            )


def refuse_start(domain: Set, params: PyTree) -> NoReturn:
    """Raise the error for params that the domain does not contain."""
    raise ValueError(f"The start is outside the domain: {domain.explain_outside(params)}")


def _update(
    method: Method, /, updates: PyTree, state: Any, params: PyTree = None, **extra: Any
) -> tuple[PyTree, Any]:
    if params is None:
        raise ValueError("A Frank-Wolfe step needs the params: call update(grads, state, params).")
    params = jax.tree.map(jnp.asarray, params)
    if isinstance(state.is_valid, Probe):
        return state.is_valid.answer(method, updates, state, params)
    if "value_fn" in extra:
        extra["value_fn"] = bind_value_fn(extra["value_fn"], updates, extra)
    gradient = each_leaf(_checked_gradient, params, updates)

    def update(*arguments: PyTree) -> tuple[PyTree, Any]:
        return call_with_extra(method.update, arguments, extra)

    with jax.named_scope(type(method).__name__):
        return with_auto_axes(update, gradient, state, params, like=(params, state))


def _checked_gradient(x: PyTree, gradient: Any) -> PyTree:
    """One leaf of the gradient, in the form and the working dtype of its params."""
    if is_low_rank(x):
        if not isinstance(gradient, Operator):
            raise TypeError(
                "LowRank params are for run, sweep and run_stream, with no estimator. There the "
                "gradient is with respect to the matrix, which jax.grad's is not."
            )
        return gradient
    if hasattr(gradient, "todense"):  # it costs no more than the updates, which are dense too
        gradient = gradient.todense()
    if jnp.shape(gradient) != x.shape:
        raise ValueError(
            f"A gradient has shape {jnp.shape(gradient)}, but its params have {x.shape}."
        )
    return jnp.asarray(gradient, working_dtype(x))
