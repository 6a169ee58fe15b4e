"""The leading part of a spectrum, from a basis that nearly spans it.

A matrix here is an array, or anything with `@` for a block of columns and `.T`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ofwjax.linalg.operators import Operator
from ofwjax.linalg.products import matmul, multiply
from ofwjax.linalg.reductions import norm, rescale, safe_scale
from ofwjax.linalg.spectral import top_eigenpair, top_singular_triplet

# Directions that a solution barely leaves out are only a little below those that it uses.
_TOLERANCE = 1e-5
_MAX_STEPS = 400
_SURE_TOLERANCE = 1e-3  # what so many steps reach on any spectrum


def _times(matrix: Any, block: jax.Array) -> jax.Array:
    return matmul(matrix, block) if isinstance(matrix, jax.Array) else matrix @ block


def adjoint_times(matrix: Any, block: jax.Array) -> jax.Array:
    """Return `matrix* @ block`."""
    if isinstance(matrix, jax.Array):
        # XLA would move the transposes onto the large matrix, which is four times slower on a CPU.
        rows = lax.optimization_barrier(block.conj().T)
        return lax.optimization_barrier(matmul(rows, matrix)).conj().T
    return matrix.T @ block


def _hermitian_times(matrix: Any, block: jax.Array) -> jax.Array:
    return _times(matrix, block) / 2 + adjoint_times(matrix, block) / 2


def _orthonormal(block: jax.Array) -> jax.Array:
    return jnp.linalg.qr(block)[0]


def singular_step(matrix: Any, basis: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return `u, s, v` after one step of subspace iteration from these right singular vectors.

    The values are measured on the vectors, so `(u * t) @ v*` has nuclear norm at most `sum(t)`
    even where rounding has spoilt the smaller ones.
    """
    left = _orthonormal(_times(matrix, basis))
    image, largest = rescale(adjoint_times(matrix, left))
    rotation = jnp.linalg.eigh(matmul(image.conj().T, image), symmetrize_input=False)[1][:, ::-1]
    right = matmul(image, rotation)
    squares = (right * right.conj()).real.sum(0)
    lengths = jnp.sqrt(jnp.where(squares > 0, squares, 1))
    values = jnp.where(squares > 0, lengths, 0) * safe_scale(largest) + 0 * largest
    return matmul(left, rotation), values, multiply(right, 1 / lengths[None])


def eigen_step(matrix: Any, basis: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the top eigenvalues and eigenvectors of the Hermitian part, on a widened basis."""
    wider = _orthonormal(jnp.hstack([basis, _hermitian_times(matrix, basis)]))
    core, largest = rescale(matmul(wider.conj().T, _hermitian_times(matrix, wider)))
    values, rotation = jnp.linalg.eigh(core)
    top = slice(None, -basis.shape[1] - 1, -1)
    return values[top] * safe_scale(largest) + 0 * largest, matmul(wider, rotation[:, top])


class Split:
    """A real matrix in blocks: on a pair of subspaces, between them and the rest, and on the rest.

    Where the subspaces nearly hold the top of the spectrum, this bounds it to second order in
    their error, even if the top values tie. Lanczos alone would take very many steps.

    Attributes:
        inner: The top singular value on the subspaces, or the top eigenvalue if `symmetric`.
        coupling: A bound on the norm of the blocks between.
    """

    def __init__(
        self, matrix: Any, left: jax.Array, right: jax.Array, used: jax.Array, symmetric: bool
    ) -> None:
        """`used` marks the columns of `left` and `right` that count, which must come first."""
        self._matrix, self._symmetric = matrix, symmetric
        self._left, self._right = (jnp.where(used[None], _orthonormal(b), 0) for b in (left, right))
        if symmetric:
            self._right = self._left
        image, back = self._forward(self._right), self._backward(self._left)
        core = matmul(self._left.T, image)
        outside = image - matmul(self._left, core), back - matmul(self._right, core.T)
        self.coupling = jnp.maximum(*map(norm, outside))
        if symmetric:
            self.inner = jnp.linalg.eigvalsh(core - jnp.diag(jnp.where(used, 0, norm(core))))[-1]
        else:
            self.inner = jnp.linalg.svdvals(core)[0]

    def estimate(self) -> jax.Array:
        """Return a bound on the top value that holds unless the rest has a higher one."""
        return self.inner + self.coupling

    def bound(self, seed: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return a bound on the top value, and the right vector of the rest's own top value."""
        shift = self.inner if self._symmetric else 0 * self.inner

        def rest(product: Any, near: jax.Array, far: jax.Array, vector: jax.Array) -> jax.Array:
            vector = _outside(near, vector[:, None])
            image = product(vector) - shift * vector if self._symmetric else product(vector)
            return _outside(far, image)[:, 0]

        operator = Operator(
            lambda v: rest(self._forward, self._right, self._left, v),
            lambda u: rest(self._backward, self._left, self._right, u),
            (len(self._left), len(self._right)),
            self._left.dtype,
        )
        options: dict[str, Any] = {"tolerance": _TOLERANCE, "max_steps": _MAX_STEPS, "seed": seed}
        if self._symmetric:
            size = top_singular_triplet(operator, seed=seed).value
            # Moved below the rest, the subspace's own zeros cannot pass for its top value.
            lowered = lambda v: operator.matvec(v) - size * (v - _outside(self._left, v))  # noqa: E731
            top, vector, converged = top_eigenpair(
                Operator(lowered, lowered, operator.shape, operator.dtype), **options
            )
        else:
            _, top, vector, converged = top_singular_triplet(operator, **options)
            size = top
        outer = shift + top + size * jnp.where(converged, 2 * _TOLERANCE, 2 * _SURE_TOLERANCE)
        half = (self.inner - outer) / 2
        return self.inner - half + jnp.hypot(half, self.coupling), vector

    def _forward(self, block: jax.Array) -> jax.Array:
        return (_hermitian_times if self._symmetric else _times)(self._matrix, block)

    def _backward(self, block: jax.Array) -> jax.Array:
        return (_hermitian_times if self._symmetric else adjoint_times)(self._matrix, block)


def _outside(basis: jax.Array, block: jax.Array) -> jax.Array:
    return block - matmul(basis, matmul(basis.T, block))
