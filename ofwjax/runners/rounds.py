"""One round of the online game, as every runner plays it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from ofwjax._tree import PyTree, pytree_class
from ofwjax.estimators import Estimator, LossFn
from ofwjax.linalg.products import inner
from ofwjax.linalg.reductions import max_magnitude
from ofwjax.metrics import Metrics, Round


class Carry(NamedTuple):
    """What passes from one round to the next."""

    params: PyTree
    state: PyTree
    good_rounds: jax.Array  # the rounds after which the params were finite


@pytree_class
class Game:
    """A learner, its loss, and what it may see of that loss."""

    opt: optax.GradientTransformation
    loss_fn: LossFn
    estimator: Estimator | None
    metrics: Metrics

    def play(
        self, carry: Carry, batch: PyTree, key: jax.Array | None
    ) -> tuple[Carry, tuple[jax.Array, dict[str, PyTree]]]:
        """Suffer the loss, then learn from it."""
        params, state, good_rounds = carry
        value_fn: Callable[[PyTree], jax.Array]
        if self.estimator is None:
            value_fn = lambda point: self.loss_fn(point, batch)  # noqa: E731
            loss, gradient = jax.value_and_grad(value_fn)(params)
            value = loss
        else:
            estimate = functools.partial(self._estimate, batch, key)
            loss, gradient = self.loss_fn(params, batch), estimate(params)
            value, value_fn = jnp.zeros_like(loss), _surrogate(estimate, params, gradient, loss)
        gradient = jax.tree.map(jnp.conj, gradient)  # optax's convention for complex params

        updates, new_state = optax.with_extra_args_support(self.opt).update(
            gradient, state, params, value=value, grad=gradient, value_fn=value_fn
        )
        moved = optax.apply_updates(params, updates)
        # This library's own states know, which saves a pass over the params.
        sound = (
            new_state.sound if hasattr(new_state, "sound") else jnp.isfinite(max_magnitude(moved))
        )
        seen = Round(params, batch, loss, gradient, new_state)
        records = {name: metric(seen) for name, metric in self.metrics.items()}
        new_state = jax.tree.map(_keep_dtype, new_state, state)
        return Carry(moved, new_state, good_rounds + sound.all()), (loss, records)

    def _estimate(self, batch: PyTree, key: jax.Array | None, params: PyTree) -> PyTree:
        assert self.estimator is not None and key is not None
        return self.estimator(self.loss_fn, params, batch, key)


def _keep_dtype(new: jax.Array, old: jax.Array) -> jax.Array:
    """Some optax states change dtype in their first update, which a scan does not allow."""
    return new if jnp.result_type(new) == old.dtype else jnp.asarray(new, old.dtype)


def _surrogate(
    estimate: Callable[[PyTree], PyTree], params: PyTree, gradient: PyTree, like: jax.Array
) -> Callable[[PyTree], jax.Array]:
    """A `value_fn` that knows only the estimator.

    Its gradient is the estimate. Its value is the change in loss from `params` by the trapezoid
    rule, which is unbiased for a quadratic loss.
    """

    def value_fn(point: PyTree) -> jax.Array:
        there = estimate(point)
        conjugate = functools.partial(jax.tree.map, jnp.conj)
        offset = jax.tree.map(jnp.subtract, point, params)
        change = (inner(conjugate(gradient), offset) + inner(conjugate(there), offset)) / 2
        linear = inner(conjugate(lax.stop_gradient(there)), offset)
        return (lax.stop_gradient(change - linear) + linear).astype(like.dtype)

    return value_fn
