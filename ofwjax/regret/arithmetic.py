"""Arithmetic on pytrees of points and gradients, and how far its rounding can reach."""

import math

import jax
import jax.numpy as jnp

from ofwjax._tree import PyTree, Scalar, ravel, real_like
from ofwjax.linalg.products import inner
from ofwjax.linalg.reductions import norm


def difference(a: PyTree, b: PyTree) -> PyTree:
    """`a - b`."""
    return jax.tree.map(jnp.subtract, a, b)


def toward(a: PyTree, b: PyTree, share: Scalar) -> PyTree:
    """`a + share (b - a)`."""
    return jax.tree.map(lambda a, b: a + real_like(share, a) * (b - a), a, b)


def tree_norm(tree: PyTree) -> jax.Array:
    """The Euclidean norm."""
    return norm(ravel(tree)[0])


def select(condition: jax.Array, yes: PyTree, no: PyTree) -> PyTree:
    """`where` over trees, which does not copy the leaves that they share."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), yes, no)


def absolute_inner(a: PyTree, b: PyTree) -> jax.Array:
    """The sum of `|a| |b|`, to which the rounding error of `inner(a, b)` is proportional."""
    return inner(jax.tree.map(jnp.abs, a), jax.tree.map(jnp.abs, b))


def rounding_error(x: PyTree, entries: int) -> float:
    """The relative error allowed for a sum over this many entries, in the precision of x."""
    eps = max(float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(x))
    return eps * (4 + math.sqrt(entries) / 2)
