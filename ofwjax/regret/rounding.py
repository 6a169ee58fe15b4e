"""How far the rounding of a loss or an inner product can reach."""

import math

import jax
import jax.numpy as jnp

from ofwjax._tree import PyTree
from ofwjax.linalg.products import inner
from ofwjax.sets.base import epsilon


def absolute_inner(a: PyTree, b: PyTree) -> jax.Array:
    """The sum of `|a| |b|`, to which the rounding error of `inner(a, b)` is proportional."""
    return inner(jax.tree.map(jnp.abs, a), jax.tree.map(jnp.abs, b))


def rounding_error(x: PyTree, entries: int) -> float:
    """The relative error allowed for a sum over this many entries, in the precision of x."""
    return epsilon(x) * (4 + math.sqrt(entries) / 2)
