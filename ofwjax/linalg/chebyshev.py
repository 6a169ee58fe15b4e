"""The lowest few eigenvectors of a Hermitian matrix, by Chebyshev-filtered subspace iteration.

A block of random vectors, wider than the number wanted, is multiplied by a polynomial in the
matrix that is small on the part of the spectrum above the block's own Ritz values. That takes only
matrix products, where a factorisation would find every eigenvector. The method is from Zhou, Saad,
Tiago and Chelikowsky, J. Comput. Phys. 219 (2006), https://doi.org/10.1016/j.jcp.2006.03.017.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ofwjax._scan import only_if
from ofwjax.linalg import noise
from ofwjax.linalg.lanczos import lanczos
from ofwjax.linalg.products import dot, matmul, multiply
from ofwjax.linalg.reductions import unit

_MAX_DEGREE = 8
_MIN_SWEEPS = 2  # so that a low eigenvalue has had the chance to appear before the block is trusted
_MIN_WIDTH = 1e-3  # of the damped interval, over the Frobenius norm; it rules out overflow
_ROWS_PER_VECTOR = 6  # With fewer rows for each vector of the block, a factorisation is quicker.


class _Ritz(NamedTuple):
    """The best approximate eigenpairs in a subspace, lowest first, and their residuals' norms."""

    values: jax.Array
    vectors: jax.Array
    images: jax.Array
    residuals: jax.Array


def lowest_eigenvectors(matrix: jax.Array, k: int) -> jax.Array:
    """Return k orthonormal columns on which the matrix's trace is lowest, to rounding.

    The matrix is finite and of moderate scale. If its spectrum is so crowded that the iteration
    has not converged in about half of a factorisation's time, it is factorised after all.
    """

    def factorised(matrix: jax.Array) -> jax.Array:
        return jnp.linalg.eigh(matrix, symmetrize_input=False)[1][:, :k]

    width = 8 * math.ceil((k + max(k // 2, 8)) / 8)
    if len(matrix) < _ROWS_PER_VECTOR * width:
        return factorised(matrix)
    vectors, converged = _iterate(unit(matrix), k, width, 6 + len(matrix) // (8 * width))
    # Reading the loop's value keeps XLA from moving the factorisation out of the loop.
    return only_if(
        ~converged, lambda old: factorised(jnp.where(jnp.isinf(old[0, 0]), 0, matrix)), vectors
    )


def _iterate(matrix: jax.Array, k: int, width: int, sweeps: int) -> tuple[jax.Array, jax.Array]:
    """Filter a block until its first k vectors converge, and say whether they did.

    The matrix has a Frobenius norm of at most 1.
    """
    size = len(matrix)
    # A start that never changed could become orthogonal to what a run of related matrices needs.
    seed = noise.fingerprint(matmul(matrix, noise.uniform(0, (size,), matrix.dtype) - 0.5))
    start = noise.uniform(seed, (size, width), matrix.dtype) - 0.5
    top = _roughly_the_top(matrix, unit(start[:, 0]))

    def converged(ritz: _Ritz, count: jax.Array) -> jax.Array:
        return (count >= _MIN_SWEEPS) & _accurate(ritz, top)[:k].all()

    def sweep(loop: tuple[_Ritz, jax.Array]) -> tuple[_Ritz, jax.Array]:
        ritz, count = loop
        return _rayleigh_ritz(matrix, _filtered(matrix, ritz, k, top)), count + 1

    # The first sweep damps all above the mean eigenvalue, and knows only that none is below -1.
    # Its residuals are not known, so none of its vectors passes for accurate.
    values = jnp.full(width, jnp.trace(matrix).real / size).at[0].set(-1)
    unknown = _Ritz(values, start, matmul(matrix, start), jnp.full_like(values, jnp.nan))
    ritz, count = lax.while_loop(
        lambda loop: ~converged(*loop) & (loop[1] < sweeps), sweep, (unknown, jnp.int32(0))
    )
    return ritz.vectors[:, :k], converged(ritz, count)


def _roughly_the_top(matrix: jax.Array, start: jax.Array) -> jax.Array:
    """A little more than the largest eigenvalue. An error here can only slow the iteration."""
    product = partial(matmul, matrix)
    vector, _ = lanczos(product, start, tolerance=0.5, dimension=len(matrix), max_steps=8)
    image = product(vector)
    value = dot(vector, image)
    return value + jnp.linalg.norm(image - multiply(vector, value))


def _rayleigh_ritz(matrix: jax.Array, block: jax.Array) -> _Ritz:
    basis = jnp.linalg.qr(block)[0]
    images = matmul(matrix, basis)
    values, rotation = jnp.linalg.eigh(matmul(basis.conj().T, images), symmetrize_input=False)
    vectors, images = matmul(basis, rotation), matmul(images, rotation)
    residuals = jnp.linalg.norm(images - multiply(vectors, values[None]), axis=0)
    return _Ritz(values, vectors, images, residuals)


def _accurate(ritz: _Ritz, top: jax.Array) -> jax.Array:
    """Which Ritz values are eigenvalues to rounding.

    Each is within its residual of one, and within the residual's square over its distance from
    the eigenvalues that the block leaves out.
    """
    allowed = 8 * jnp.finfo(top.dtype).eps * jnp.maximum(abs(ritz.values[0]), abs(top))
    return ritz.residuals**2 <= allowed * jnp.maximum(ritz.values[-1] - ritz.values, allowed)


def _filtered(matrix: jax.Array, ritz: _Ritz, k: int, top: jax.Array) -> jax.Array:
    """The vectors, times the Chebyshev polynomial for the interval from their values to `top`."""
    cut = ritz.values[-1]
    radius = jnp.maximum(jnp.fmax(top - cut, ritz.residuals[-1]), _MIN_WIDTH) / 2
    centre, inverse = cut + radius, 1 / radius

    # No vector may outgrow the kth by so much that rounding loses the kth. One that would, and is
    # accurate already, is locked: it stays as it is, and is projected out of the others.
    rates = jnp.arccosh(jnp.maximum((centre - ritz.values) * inverse, 1))
    safe_degrees = -jnp.log(jnp.finfo(cut.dtype).eps) / jnp.maximum(rates - rates[k - 1], 0)
    locked = (safe_degrees < _MAX_DEGREE) & _accurate(ritz, top)
    degree = jnp.clip(jnp.where(locked, jnp.inf, safe_degrees).min(), 1, _MAX_DEGREE)
    kept = jnp.where(locked[None], ritz.vectors, 0)

    def deflated(block: jax.Array) -> jax.Array:
        return block - matmul(kept, matmul(kept.conj().T, block))

    def mapped(images: jax.Array, block: jax.Array) -> jax.Array:
        return only_if(locked.any(), deflated, multiply(images - multiply(block, centre), inverse))

    def raise_degree(_: int, pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        before, block = pair
        return block, 2 * mapped(matmul(matrix, block), block) - before

    pair = ritz.vectors, mapped(ritz.images, ritz.vectors)
    _, block = lax.fori_loop(jnp.int32(1), degree.astype(jnp.int32), raise_degree, pair)
    return jnp.where(locked[None], kept, block)
