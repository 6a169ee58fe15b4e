"""The two forms of a completion's iterate. Each takes in rank-one terms a block at a time."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ofwjax.completion.entries import take
from ofwjax.linalg.products import matmul

_BAND_ENTRIES = 2**19  # folded at a time, so that their product never leaves the cache


class Factored(NamedTuple):
    """The matrix `left @ right.T`, of bounded rank."""

    left: jax.Array
    right: jax.Array

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.left), len(self.right)

    def entries(self, rows: jax.Array, cols: jax.Array) -> jax.Array:
        return (take(self.left, rows) * take(self.right, cols)).sum(-1)

    def rows(self, rows: jax.Array) -> jax.Array:
        return matmul(self.left[rows], self.right.T)

    def svd(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        (left, left_core), (right, right_core) = jnp.linalg.qr(self.left), jnp.linalg.qr(self.right)
        u, values, vt = jnp.linalg.svd(matmul(left_core, right_core.T), full_matrices=False)
        return matmul(left, u), values, matmul(vt, right.T)

    def plus(self, decay: jax.Array, terms: "Factored") -> tuple["Factored", jax.Array]:
        """`decay * self + terms` at this rank, and the nuclear norm of what that leaves out.

        Dropping singular values can only shrink the nuclear norm, so the result stays feasible.
        """
        rank = self.left.shape[1]
        left, right = (
            jnp.hstack([decay * self.left, terms.left]),
            jnp.hstack([self.right, terms.right]),
        )
        u, values, vt = Factored(left, right).svd()
        root = jnp.sqrt(values[:rank])
        return Factored(u[:, :rank] * root[None], vt[:rank].T * root[None]), values[rank:].sum()


class Dense(NamedTuple):
    """The matrix itself."""

    matrix: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape

    def entries(self, rows: jax.Array, cols: jax.Array) -> jax.Array:
        return self.matrix.at[rows, cols].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def rows(self, rows: jax.Array) -> jax.Array:
        return self.matrix[rows]

    def svd(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        u, values, vt = jnp.linalg.svd(self.matrix, full_matrices=False)
        return u, values, vt

    def plus(self, decay: jax.Array, terms: Factored) -> tuple["Dense", jax.Array]:
        """`decay * self + terms`, of which nothing is left out."""
        height, width = self.matrix.shape
        band = min(max(_BAND_ENTRIES // width, 1), height)

        def fold(rows: int, first: Any, matrix: jax.Array) -> jax.Array:
            old, left = (lax.dynamic_slice_in_dim(x, first, rows) for x in (matrix, terms.left))
            new = decay * old + matmul(left, terms.right.T)
            return lax.dynamic_update_slice_in_dim(matrix, new, first, 0)

        matrix = lax.fori_loop(0, height // band, lambda i, x: fold(band, i * band, x), self.matrix)
        return Dense(fold(height % band, height - height % band, matrix)), jnp.zeros_like(decay)
