"""Matrix functions whose derivatives stay finite at repeated or zero spectral values.

Both take a finite matrix whose largest entry is near 1.
"""

import functools

import jax
import jax.numpy as jnp

from ofwjax.linalg.chebyshev import lowest_eigenvectors
from ofwjax.linalg.products import matmul, multiply


def _adjoint(matrix: jax.Array) -> jax.Array:
    return matrix.T.conj()


def _product(*matrices: jax.Array) -> jax.Array:
    return functools.reduce(matmul, matrices)


def _damped_reciprocal(gap: jax.Array, spectrum: jax.Array) -> jax.Array:
    """`1 / gap`, but zero for a gap that rounding could have made."""
    resolved = jnp.abs(gap) > 32 * jnp.finfo(gap.dtype).eps * jnp.abs(spectrum).max()
    return jnp.where(resolved, 1 / jnp.where(resolved, gap, 1), 0)


def _singular_pairs(matrix: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The thin SVD, with the left vectors of zero singular values set to zero."""
    left, values, right = jnp.linalg.svd(matrix, full_matrices=False)
    return jnp.where(values[None] > jnp.finfo(values.dtype).eps * values[0], left, 0), values, right


@jax.custom_jvp
def polar_factor(matrix: jax.Array) -> jax.Array:
    """The matrix with each of its nonzero singular values replaced by 1."""
    left, _, right = _singular_pairs(matrix)
    return matmul(left, right)


@polar_factor.defjvp
def _polar_factor_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    (left, values, right), (change,) = _singular_pairs(*primals), tangents
    inside = _product(_adjoint(left), change, _adjoint(right))
    sums = values[:, None] + values[None]
    rotation = multiply(inside - _adjoint(inside), _damped_reciprocal(sums, values))
    inverse = _damped_reciprocal(values, values).astype(left.dtype)
    new_left = (matmul(change, _adjoint(right)) - matmul(left, inside)) * inverse[None]
    new_right = inverse[:, None] * (matmul(_adjoint(left), change) - matmul(inside, right))
    tangent = matmul(matmul(left, rotation) + new_left, right) + matmul(left, new_right)
    return matmul(left, right), tangent


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def lowest_projector(matrix: jax.Array, k: int) -> jax.Array:
    """The projector onto the k lowest eigenvectors of a Hermitian matrix."""
    low = lowest_eigenvectors(matrix, k)
    return matmul(low, _adjoint(low))


@lowest_projector.defjvp
def _lowest_projector_jvp(k: int, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    values, vectors = jnp.linalg.eigh(*primals, symmetrize_input=False)
    low, high = vectors[:, :k], vectors[:, k:]
    weights = _damped_reciprocal(values[None, :k] - values[k:, None], values).astype(low.dtype)
    half = _product(high, weights * _product(_adjoint(high), *tangents, low), _adjoint(low))
    return matmul(low, _adjoint(low)), half + _adjoint(half)
