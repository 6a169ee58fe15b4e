"""Matrices that are held as two thin factors, or as a list of entries."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ofwjax._scan import scan
from ofwjax.linalg.operators import Operator
from ofwjax.linalg.products import matmul

_BAND_ENTRIES = 2**19  # added at a time, so that their product never leaves the cache


def take(table: jax.Array, index: jax.Array | tuple[jax.Array, ...]) -> jax.Array:
    """Return `table[index]`, for indices known to be in range."""
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def add(table: jax.Array, index: jax.Array | tuple[jax.Array, ...], values: jax.Array) -> jax.Array:
    """Return `table.at[index].add(values)`, for indices known to be in range."""
    return table.at[index].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


class Factors(NamedTuple):
    """The matrix `left @ right.T`."""

    left: jax.Array
    right: jax.Array

    def entries(self, rows: jax.Array, cols: jax.Array) -> jax.Array:
        """Return the entries at these indices, which must be in range."""
        terms = take(self.left, rows) * take(self.right, cols)
        # On a CPU a product with ones is quicker than a sum.
        return matmul(terms, jnp.ones(terms.shape[-1], terms.dtype))

    def svd(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return `u, s, v`, for which the matrix is `(u * s) @ v.T`."""
        (left, left_core), (right, right_core) = jnp.linalg.qr(self.left), jnp.linalg.qr(self.right)
        u, values, vt = jnp.linalg.svd(matmul(left_core, right_core.T), full_matrices=False)
        return matmul(left, u), values, matmul(right, vt.T)

    def eigh(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return the `svd` of a positive semidefinite matrix, with one QR in place of two."""
        basis, core = jnp.linalg.qr(self.left)
        values, u = jnp.linalg.eigh(matmul(core, matmul(self.right.T, basis)))
        u = matmul(basis, u[:, ::-1])
        return u, jnp.maximum(values[::-1], 0), u

    def added_to(self, matrix: jax.Array, decay: jax.Array) -> jax.Array:
        """Return `(1 - decay) matrix + self`, in one pass and in place."""
        height, width = matrix.shape
        band = min(max(_BAND_ENTRIES // width, 1), height)

        def add_band(rows: int, first: jax.Array | int, matrix: jax.Array) -> jax.Array:
            old, left = (lax.dynamic_slice_in_dim(x, first, rows) for x in (matrix, self.left))
            new = old - decay * old + matmul(left, self.right.T)
            return lax.dynamic_update_slice_in_dim(matrix, new, first, 0)

        matrix = lax.fori_loop(0, height // band, lambda i, x: add_band(band, i * band, x), matrix)
        return add_band(height % band, height - height % band, matrix)


class Entries(NamedTuple):
    """The matrix that sums `values` at `rows` and `cols`, which have the shape (blocks, length).

    Attributes:
        weights: A factor on each block; by default 1.
        used: How many of the blocks count, from the first; by default all.
    """

    rows: jax.Array
    cols: jax.Array
    values: jax.Array
    weights: jax.Array | None = None
    used: jax.Array | None = None

    def weighted(self) -> jax.Array:
        """Return the values times the weights of their blocks."""
        return self.values if self.weights is None else self.values * self.weights[..., None]

    def contract(self, vector: jax.Array, axis: int, size: int) -> jax.Array:
        """Return the product of this axis with a vector or a block of columns, in `size` rows."""
        columns = vector.shape[1:]

        def accumulate(total: jax.Array, part: Entries) -> tuple[jax.Array, None]:
            source, into = (part.cols, part.rows) if axis else (part.rows, part.cols)
            products = part.weighted().reshape(-1, *[1] * len(columns)) * take(
                vector, source.ravel()
            )
            return add(total, into.ravel(), products), None

        zero = jnp.zeros((size, *columns), self.values.dtype)
        if self.used is None:
            return accumulate(zero, self)[0]
        return scan(accumulate, zero, self._replace(used=None), self.used)[0]

    def operator(self, shape: tuple[int, int]) -> Operator:
        """Return the matrix as the oracles take it."""
        matvec, rmatvec = (partial(self.contract, axis=k, size=shape[1 - k]) for k in (1, 0))
        return Operator(matvec, rmatvec, shape, self.values.dtype)
