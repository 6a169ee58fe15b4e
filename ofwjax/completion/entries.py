"""A sparse matrix as blocks of entries, of which only the first few may be in use."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from ofwjax._scan import scan
from ofwjax.linalg import Operator


def take(table: jax.Array, index: jax.Array) -> jax.Array:
    """`table[index]`, for indices known to be in range."""
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def add(table: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
    """`table.at[index].add(values)`, for indices known to be in range."""
    return table.at[index].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


def sparse_operator(
    rows: jax.Array,
    cols: jax.Array,
    values: jax.Array,
    shape: tuple[int, int],
    blocks: jax.Array | None = None,
) -> Operator:
    """The matrix that sums these entries: all, or those in the arrays' first `blocks` rows."""

    def product(into: jax.Array, size: int, source: jax.Array, vector: jax.Array) -> jax.Array:
        def accumulate(total: jax.Array, block: Any) -> tuple[jax.Array, None]:
            into, source, values = block
            return add(total, into, values * take(vector, source)), None

        zero, entries = jnp.zeros(size, values.dtype), (into, source, values)
        if blocks is None:
            return accumulate(zero, map(jnp.ravel, entries))[0]
        return scan(accumulate, zero, entries, blocks)[0]

    matvec, rmatvec = partial(product, rows, shape[0], cols), partial(product, cols, shape[1], rows)
    return Operator(matvec, rmatvec, shape, values.dtype)
