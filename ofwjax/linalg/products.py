"""Products at full precision on every backend."""

import jax
import jax.numpy as jnp
import numpy as np

from ofwjax._context import on_cpu, per_platform
from ofwjax._tree import PyTree, Scalar, promote, widen


@jax.jit(inline=True)
@per_platform
def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b`. Only accelerators need the highest precision, and on a CPU asking for it is slow."""
    return jnp.matmul(a, b, precision=None if on_cpu() else "highest")


@jax.jit(static_argnames="dtype", inline=True)
@per_platform
def coarse_product(a: jax.Array, b: jax.Array, dtype: np.dtype) -> jax.Array:
    """`a @ b`, with its inputs rounded to a 16-bit dtype. XLA cannot always do that on a CPU."""
    if not on_cpu():
        return jnp.matmul(a.astype(dtype), b.astype(dtype), preferred_element_type=a.dtype)
    info = jnp.finfo(dtype)
    return jnp.matmul(*(jax.lax.reduce_precision(x, info.nexp, info.nmant) for x in (a, b)))


def multiply(x: jax.Array, factor: Scalar) -> jax.Array:
    """`x * factor` in the dtype of x, which may be complex where the factor is real."""
    return x * jnp.asarray(factor, x.dtype)


def divide(x: jax.Array, divisor: Scalar) -> jax.Array:
    """`x / divisor` in the dtype of x."""
    return x / jnp.asarray(divisor, x.dtype)


def dot(a: jax.Array, b: jax.Array) -> jax.Array:
    """The real inner product of two arrays."""
    return jnp.sum((a.conj() * b).real)


def inner(a: PyTree, b: PyTree) -> jax.Array:
    """The real inner product of two trees, in at least float32."""
    return total(jax.tree.leaves(jax.tree.map(dot, widen(a), widen(b))))


def total(numbers: list[jax.Array]) -> jax.Array:
    """The sum of the numbers, in the widest of their dtypes."""
    return jnp.asarray(sum(promote(*numbers), 0.0))


def absolute_inner(a: PyTree, b: PyTree) -> jax.Array:
    """The sum of `|a| |b|`, to which the rounding error of `inner(a, b)` is proportional."""
    return inner(jax.tree.map(jnp.abs, a), jax.tree.map(jnp.abs, b))
