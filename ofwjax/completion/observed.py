"""The observed part of a matrix, as the low-rank learner reads it: scattered entries, or a table.

Each form holds a weight for every observation, and zero where there is none. Values and residuals
are arrays of the same shape as those weights. An axis of 0 means the rows, and 1 the columns.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from ofwjax._scan import scan
from ofwjax._tree import PyTree, padded_like
from ofwjax.linalg.factors import Entries, Factors, take
from ofwjax.linalg.products import matmul
from ofwjax.linalg.subspaces import adjoint_times

BLOCK = 2048  # entries that are handled at a time, so that their factors stay in the cache
_WIDTHS = (8, 16, 24)


def rank_of(factor: jax.Array) -> jax.Array:
    """Return how many of a factor's columns come before those that are all zero."""
    places = jnp.arange(1, factor.shape[1] + 1, dtype=jnp.int32)
    sizes = matmul(jnp.ones(len(factor), factor.dtype), abs(factor))  # quicker than `any`
    return jnp.where(sizes != 0, places, 0).max()


def at_rank(function: Callable[[PyTree], PyTree], tables: PyTree, rank: jax.Array) -> PyTree:
    """Call `function` on little more than the tables' first `rank` columns, so its cost follows it.

    The arrays that it returns are padded with zeros to the shapes that all the columns would give.
    """
    full = jax.tree.leaves(tables)[0].shape[-1]
    if full <= _WIDTHS[1]:  # Too little would be saved to pay for compiling it twice.
        return function(tables)
    widths = [width for width in _WIDTHS if width < full]
    whole = jax.jit(function)  # It is traced once, for its shapes and for its branch.
    shapes = whole.eval_shape(tables)

    def narrow(width: int, tables: PyTree) -> PyTree:
        return padded_like(function(jax.tree.map(lambda x: x[..., :width], tables)), shapes)

    branches: list[Callable] = [*(partial(narrow, width) for width in widths), whole]
    return lax.switch((rank > jnp.array(widths, rank.dtype)).sum(), branches, tables)


@dataclass
class Observed(ABC):
    """What the two forms share. Make one inside the compiled code that reads it.

    Attributes:
        counts: The total weight of each row, and of each column.
        size: The number of observations.
    """

    weights: jax.Array

    def __post_init__(self) -> None:
        self.counts = self.sums(self.weights, 0), self.sums(self.weights, 1)
        self.size = (self.weights > 0).sum(dtype=jnp.int32).astype(self.weights.dtype)

    @abstractmethod
    def entries(self, factors: Factors) -> jax.Array:
        """Return the factors' value for each observation."""

    @abstractmethod
    def spread(self, vector: jax.Array, axis: int) -> jax.Array:
        """Return, for each observation, the number that `vector` has for its row or column."""

    @abstractmethod
    def sums(self, values: jax.Array, axis: int, other: jax.Array | None = None) -> jax.Array:
        """Sum the values of each row or column, each times its row of `other` on the other axis."""


@dataclass
class Scattered(Observed):
    """Entries in arrays of shape (blocks, length). A pass costs only the first `used` blocks."""

    rows: jax.Array
    cols: jax.Array
    used: jax.Array
    shape: tuple[int, int]
    skips_unused: bool = True  # whether to look for columns of zeros at the end of a factor

    def entries(self, factors: Factors) -> jax.Array:
        places = self.rows, self.cols

        def read(factors: Factors) -> jax.Array:
            return scan(lambda _, at: (None, factors.entries(*at)), None, places, self.used)[1]

        if not self.skips_unused:
            return read(factors)
        return at_rank(read, factors, jnp.minimum(*map(rank_of, factors)))

    def spread(self, vector: jax.Array, axis: int) -> jax.Array:
        """Return, for each observation, the number that `vector` has for its row or column."""
        index = self.cols if axis else self.rows
        return scan(lambda _, at: (None, take(vector, at)), None, index, self.used)[1]

    def sums(self, values: jax.Array, axis: int, other: jax.Array | None = None) -> jax.Array:
        other = jnp.ones(self.shape[1 - axis], values.dtype) if other is None else other
        matrix = Entries(self.rows, self.cols, values, used=self.used)
        contract = partial(matrix.contract, axis=1 - axis, size=self.shape[axis])
        if other.ndim == 1 or not self.skips_unused:
            return contract(other)
        return at_rank(contract, other, rank_of(other))


class Table(Observed):
    """A weight for each cell. Where most cells are observed, matrix products are far quicker."""

    def entries(self, factors: Factors) -> jax.Array:
        if factors.left.shape[1] == 1:
            return factors.left * factors.right.T
        return matmul(factors.left, factors.right.T)

    def spread(self, vector: jax.Array, axis: int) -> jax.Array:
        """Return, for each cell, the number that `vector` has for its row or column."""
        return jnp.expand_dims(vector, 1 - axis)

    def sums(self, values: jax.Array, axis: int, other: jax.Array | None = None) -> jax.Array:
        other = jnp.ones(values.shape[1 - axis], values.dtype) if other is None else other
        return adjoint_times(values, other) if axis else matmul(values, other)
