"""Further gradients of the round's loss, for the methods that need more than one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import optax

from ofwjax._tree import PyTree, cast_like, widen
from ofwjax.linalg.trees import conjugate


@dataclass(frozen=True, eq=False)
class ValueFn:
    """The `value_fn` that the runners pass. It knows the gradient that goes with it."""

    function: Callable[[PyTree], jax.Array]
    gradient: PyTree
    matches: bool = True

    def __call__(self, params: PyTree) -> jax.Array:
        return self.function(params)

    def beside(self, updates: PyTree) -> "ValueFn":
        """The same function, noting whether a wrapper has replaced its gradient by `updates`."""
        ours, theirs = (list(map(id, jax.tree.leaves(tree))) for tree in (self.gradient, updates))
        return replace(self, matches=ours == theirs)


def gradient_fn(value_fn: Any, params: PyTree, remedy: str = "") -> Callable[[PyTree], PyTree]:
    """The gradient of optax's `value_fn` at any point like the params, in the working dtype.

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
    return lambda x: widen(conjugate(jax.grad(value_fn)(cast_like(x, params))))


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)
