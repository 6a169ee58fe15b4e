"""Products at full precision on every backend."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from ofwjax._tree import PyTree, widen


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b`. Accelerators round the inputs unless told not to; on the CPU, saying so is slow."""
    exact = functools.partial(jnp.matmul, precision="highest")
    return lax.platform_dependent(a, b, cpu=jnp.matmul, default=exact)


def dot(a: jax.Array, b: jax.Array) -> jax.Array:
    """The real inner product of two arrays."""
    return jnp.sum((a.conj() * b).real)


def inner(a: PyTree, b: PyTree) -> jax.Array:
    """The real inner product of two trees, in at least float32."""
    return jnp.asarray(sum(jax.tree.leaves(jax.tree.map(dot, widen(a), widen(b))), 0.0))
