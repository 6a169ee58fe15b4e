"""optax's extra arguments, and the further gradients that some methods take of its `value_fn`."""

import functools
import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import optax
from jax.extend.core import get_opaque_trace_state

from ofwjax._tree import PyTree, cast_like, is_same, widen
from ofwjax.structured.low_rank import is_low_rank

type Objective = Callable[[PyTree], jax.Array]


class Late(NamedTuple):
    """Where a loss that arrives late was suffered, and each method's `memo()` of that moment."""

    point: PyTree
    memos: list[PyTree]


@dataclass(frozen=True, eq=False)
class ValueFn:
    """The `value_fn` that the runners pass, together with its gradient at the params.

    A method also records its `Step` in `steps`, since some optax wrappers refuse a new keyword.
    If the loss is `late`, the gradient is that at the point which was played.
    """

    function: Objective
    gradient: PyTree
    matches: bool = True
    late: Late | None = None
    steps: list[Any] = field(default_factory=list)
    trace: object = field(default_factory=get_opaque_trace_state)

    def __call__(self, params: PyTree) -> jax.Array:
        return self.function(params)

    def report(self, step: Any) -> None:
        """Record a step, unless it was taken inside a wrapper's own loop or branch."""
        if get_opaque_trace_state() == self.trace:
            self.steps.append(step)

    def checked_against(self, updates: PyTree) -> ValueFn:
        """Return a copy whose `matches` says whether `updates` is still its gradient."""
        return replace(self, matches=is_same(self.gradient, updates))


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """A function's parameters, whose annotations may name what only a type checker imports."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters


def bind_value_fn(
    value_fn: Callable[..., jax.Array] | None, updates: PyTree, extra: dict[str, Any]
) -> Objective | None:
    """Return `value_fn` as a function of the params alone, bound to the extras that it names."""
    if isinstance(value_fn, ValueFn):
        return value_fn.checked_against(updates)
    if not callable(value_fn) or extra.keys() <= {"value", "grad", "value_fn"}:
        return value_fn
    named = list(parameters_of(value_fn))[1:]
    return functools.partial(value_fn, **{name: extra[name] for name in named if name in extra})


def call_with_extra(function: Callable[..., Any], arguments: tuple, extra: dict[str, Any]) -> Any:
    """Return `function(*arguments, **extra)`, without the extras named like those arguments.

    `optax.chain` gives each transformation every extra, including those meant for another.
    """
    taken = ["self", *parameters_of(function)][: 1 + len(arguments)] if extra else ()
    return function(*arguments, **{name: extra[name] for name in extra if name not in taken})


def gradient_fn(
    value_fn: Objective | None, params: PyTree, remedy: str = ""
) -> Callable[[PyTree], PyTree]:
    """Return the gradient function of optax's `value_fn`. It gives the working dtype."""
    function = checked_value_fn(value_fn, params, remedy)
    return lambda x: widen(optax.tree.conj(jax.grad(function)(x)))


def checked_value_fn(value_fn: Objective | None, params: PyTree, remedy: str = "") -> Objective:
    """Return optax's `value_fn`, made to accept points in a wider dtype than the params'.

    `remedy` names the method's form that needs only one gradient, if it has one.
    """
    remedy = remedy or "a method that needs only the round's gradient, such as ofw_inexact"
    if not callable(value_fn):
        raise TypeError(
            f"This method needs the round's loss as a function of the params, got {value_fn!r}. "
            f"Call update(grads, state, params, value_fn=loss), or use {remedy}."
        )
    if any(map(_is_masked, jax.tree.leaves(params, is_leaf=_is_masked))):
        raise ValueError(
            "optax.masked and optax.partition hide params that value_fn needs. "
            f"Give each part of the params a set of its own, or use {remedy}."
        )
    if isinstance(value_fn, ValueFn) and not value_fn.matches:
        raise ValueError(
            "optax.MultiSteps and earlier links of a chain change the gradient but not value_fn, "
            f"which this method needs to match it. Put the change in the loss, or use {remedy}."
        )

    def cast(like: PyTree, x: PyTree) -> PyTree:
        return x if is_low_rank(like) else cast_like(x, like)

    return lambda x: value_fn(jax.tree.map(cast, params, x, is_leaf=is_low_rank))


def _is_masked(node: object) -> bool:
    return isinstance(node, optax.MaskedNode)
