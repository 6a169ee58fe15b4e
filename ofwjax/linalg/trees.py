"""The arithmetic on pytrees that `optax.tree` lacks.

Here a scalar takes each leaf's dtype, so that it promotes none, and a norm cannot overflow.
"""

import jax
import jax.numpy as jnp
import optax

from ofwjax._tree import PyTree, Scalar, ravel
from ofwjax.linalg.products import multiply
from ofwjax.linalg.reductions import norm


def times(scalar: Scalar, tree: PyTree) -> PyTree:
    """`scalar * tree`."""
    return jax.tree.map(lambda leaf: multiply(leaf, scalar), tree)


def along(point: PyTree, direction: PyTree, step_size: Scalar) -> PyTree:
    """`point + step_size * direction`."""
    return optax.tree.add(point, times(step_size, direction))


def toward(a: PyTree, b: PyTree, share: Scalar) -> PyTree:
    """`a + share (b - a)`."""
    return along(a, optax.tree.sub(b, a), share)


def weighted_mean(stacked: PyTree, weights: jax.Array) -> PyTree:
    """The mean over a leading axis. Equal rows stay exact, though the weights' sum is rounded."""

    def mean(rows: jax.Array) -> jax.Array:
        return rows[0] + sum(multiply(rows[k] - rows[0], weights[k]) for k in range(1, len(rows)))

    return jax.tree.map(mean, stacked)


def tree_norm(tree: PyTree) -> jax.Array:
    """The Euclidean norm, at any scale."""
    return norm(ravel(tree)[0])


def select(condition: jax.Array, yes: PyTree, no: PyTree) -> PyTree:
    """`where`, which does not copy the leaves that the trees share."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), yes, no)
