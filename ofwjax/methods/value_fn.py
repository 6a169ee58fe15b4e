"""Further gradients of the round's loss, for the methods that need more than one."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ofwjax._tree import PyTree, cast_like, widen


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
    return lambda x: widen(jax.tree.map(jnp.conj, jax.grad(value_fn)(cast_like(x, params))))


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)
