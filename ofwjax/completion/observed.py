"""The observed part of a matrix, as the low-rank learner reads it: scattered entries, or a table.

Each form holds a weight for every observation, and zero where there is none. Values and residuals
are arrays of the same shape as those weights. An axis of 0 means the rows, and 1 the columns.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ofwjax._scan import scan
from ofwjax._tree import PyTree, padded_like
from ofwjax.linalg.factors import Entries, Factors, take
from ofwjax.linalg.products import matmul

BLOCK = 2048  # entries that are handled at a time, so that their factors stay in the cache
_WIDTHS = (8, 16, 24)


def rank_of(factor: jax.Array) -> jax.Array:
    """Return how many of a factor's columns come before those that are all zero."""
    places = jnp.arange(1, factor.shape[1] + 1, dtype=jnp.int32)
    return jnp.where((factor != 0).any(0), places, 0).max()


def at_rank(function: Callable[[PyTree], PyTree], tables: PyTree, rank: jax.Array) -> PyTree:
    """Call `function` on little more than the tables' first `rank` columns, so its cost follows it.

    The arrays that it returns are padded with zeros to the shapes that all the columns would give.
    """
    full = jax.tree.leaves(tables)[0].shape[-1]
    widths = [width for width in _WIDTHS if width < full]
    if not widths:
        return function(tables)
    whole = jax.jit(function)  # It is traced once, for its shapes and for its branch.
    shapes = whole.eval_shape(tables)

    def narrow(width: int, tables: PyTree) -> PyTree:
        return padded_like(function(jax.tree.map(lambda x: x[..., :width], tables)), shapes)

    branches = [*(partial(narrow, width) for width in widths), whole]
    return lax.switch((rank > jnp.array(widths, rank.dtype)).sum(), branches, tables)


def products(factors: Factors, rows: jax.Array, cols: jax.Array) -> jax.Array:
    """Return the entries at these indices. On a CPU a product with ones is quicker than a sum."""
    terms = take(factors.left, rows) * take(factors.right, cols)
    return matmul(terms, jnp.ones(terms.shape[-1], terms.dtype))


class Scattered(NamedTuple):
    """Entries in arrays of shape (blocks, BLOCK). A pass costs only the first `used` blocks."""

    rows: jax.Array
    cols: jax.Array
    weights: jax.Array
    used: jax.Array
    shape: tuple[int, int]

    def entries(self, factors: Factors) -> jax.Array:
        """Return the factors' value for each observation."""

        def read(factors: Factors) -> jax.Array:
            return scan(lambda _, at: (None, products(factors, *at)), None, self[:2], self.used)[1]

        return at_rank(read, factors, jnp.minimum(*map(rank_of, factors)))

    def spread(self, vector: jax.Array, axis: int) -> jax.Array:
        """Return, for each observation, the number that `vector` has for its row or column."""
        index = self.cols if axis else self.rows
        return scan(lambda _, at: (None, take(vector, at)), None, index, self.used)[1]

    def sums(self, values: jax.Array, axis: int, other: jax.Array | None = None) -> jax.Array:
        """Sum the values of each row or column, each times its row of `other` on the other axis."""
        other = jnp.ones(self.shape[1 - axis], values.dtype) if other is None else other
        matrix = Entries(self.rows, self.cols, values, used=self.used)
        contract = partial(matrix.contract, axis=1 - axis, size=self.shape[axis])
        return contract(other) if other.ndim == 1 else at_rank(contract, other, rank_of(other))


class Table(NamedTuple):
    """A weight for each cell. Where most cells are observed, matrix products are far quicker."""

    weights: jax.Array

    def entries(self, factors: Factors) -> jax.Array:
        """Return the factors' value for each cell."""
        if factors.left.shape[1] == 1:
            return factors.left * factors.right.T
        return matmul(factors.left, factors.right.T)

    def spread(self, vector: jax.Array, axis: int) -> jax.Array:
        """Return, for each cell, the number that `vector` has for its row or column."""
        return jnp.expand_dims(vector, 1 - axis)

    def sums(self, values: jax.Array, axis: int, other: jax.Array | None = None) -> jax.Array:
        """Sum the values of each row or column, each times its row of `other` on the other axis."""
        other = jnp.ones(values.shape[1 - axis], values.dtype) if other is None else other
        return matmul(other.T, values).T if axis else matmul(values, other)


type Observed = Scattered | Table
