"""A test call that shows what optax's wrappers do to a method: see `runners/vetting.py`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ofwjax._tree import PyTree, Scalar, cast_like, pytree_class, static
from ofwjax.linalg import noise
from ofwjax.linalg.products import inner
from ofwjax.linalg.reductions import max_magnitude
from ofwjax.linalg.trees import times


def pattern(like: PyTree) -> PyTree:
    """Return fixed entries between -1 and 1, which depend only on each leaf's shape."""
    return cast_like(jax.tree.map(lambda x: 2 * noise.uniform(1, jnp.shape(x)) - 1, like), like)


def made_up_point(like: PyTree) -> PyTree:
    """Return fixed entries between 1 and 2, which depend only on each leaf's shape."""
    return jax.tree.map(lambda x: jnp.abs(x).astype(x.dtype) + 1, pattern(like))


@pytree_class
class Probe:
    """A stand-in for a state's `is_valid`, which makes `update` report its input and not step.

    Attributes:
        step_size: The updates are this multiple of the `pattern`.
        called: Whether the method has been called.
        slope: The inner product of the gradient that reached it with the pattern.
        elsewhere: Whether the params that reached it were not the `made_up_point`.
        inside: Whether it could continue from its state and the params, when `check` is set.
    """

    step_size: jax.Array
    called: jax.Array
    slope: jax.Array
    elsewhere: jax.Array
    inside: jax.Array
    check: bool = static()

    @staticmethod
    def start(step_size: Scalar, check: bool) -> Probe:
        no = jnp.bool_(False)
        return Probe(jnp.float32(step_size), no, jnp.float32(0), no, ~no, check)

    def answer(
        self, method: Any, gradient: PyTree, state: PyTree, params: PyTree
    ) -> tuple[PyTree, PyTree]:
        """Return the pattern as the updates, and the state with the report as its `is_valid`."""
        slope = inner(gradient, pattern(params)).astype(jnp.float32)
        elsewhere = max_magnitude(optax.tree.sub(params, made_up_point(params))) > 0.1
        report = dataclasses.replace(self, called=jnp.bool_(True), slope=slope, elsewhere=elsewhere)
        if self.check and jax.tree.leaves(params):
            report = dataclasses.replace(report, inside=_can_continue(method, state, params))
        return times(self.step_size, pattern(params)), state._replace(is_valid=report)


def _can_continue(method: Any, state: PyTree, params: PyTree) -> jax.Array:
    """Return whether the params, and any points that the method's state holds, are feasible."""
    if hasattr(method, "can_continue"):
        return method.can_continue(state, params)
    return method.init(params).is_valid.all()
