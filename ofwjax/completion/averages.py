"""The two forms of a completion's averaged gradient, `d <- (1 - rho) d + rho g`."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ofwjax._tree import is_traced
from ofwjax.completion.entries import sparse_operator
from ofwjax.linalg import Operator
from ofwjax.linalg.operators import as_operator

DENSE_LIMIT = 2**26  # the entries of the largest matrix that is ever formed

_SPARSE_COST = 12  # of multiplying by one stored entry, in entries of a dense matrix
_ALWAYS_DENSE = 2**15


class DenseAverage(NamedTuple):
    """The exact average, for when the recent batches cover much of the matrix."""

    matrix: jax.Array

    def blend(
        self, rho: jax.Array, rows: jax.Array, cols: jax.Array, gradient: jax.Array
    ) -> "DenseAverage":
        return DenseAverage(((1 - rho) * self.matrix).at[rows, cols].add(rho * gradient))

    def operator(self, shape: tuple[int, int]) -> Operator:
        return as_operator(self.matrix)


class RecentBatches(NamedTuple):
    """The average's last few batches, in a ring of shape (slots, batch)."""

    rows: jax.Array
    cols: jax.Array
    values: jax.Array
    written: jax.Array

    def blend(
        self, rho: jax.Array, rows: jax.Array, cols: jax.Array, gradient: jax.Array
    ) -> "RecentBatches":
        def write(ring: jax.Array, batch: jax.Array) -> jax.Array:
            padded = jnp.pad(batch.astype(ring.dtype), (0, ring.shape[1] - batch.size))
            return jax.lax.dynamic_update_index_in_dim(ring, padded, self.written % len(ring), 0)

        values = write((1 - rho) * self.values, rho * gradient)
        return RecentBatches(
            write(self.rows, rows), write(self.cols, cols), values, self.written + 1
        )

    def operator(self, shape: tuple[int, int]) -> Operator:
        return sparse_operator(self.rows, self.cols, self.values, shape)

    def widened(self, slots: int, batch: int) -> "RecentBatches":
        """The same average, with room for at least so many slots and entries in each."""
        old_slots, old_batch = self.rows.shape
        if slots <= old_slots and batch <= old_batch:
            return self
        room = (0, max(slots - old_slots, 0)), (0, max(batch - old_batch, 0))
        oldest = jnp.where(self.written < old_slots, 0, self.written % old_slots)
        rows, cols, values = (jnp.pad(jnp.roll(ring, -oldest, 0), room) for ring in self[:3])
        return RecentBatches(rows, cols, values, jnp.minimum(self.written, old_slots))


Average = DenseAverage | RecentBatches


def slots_needed(rhos: Any, forget_below: float) -> float:
    """After how many rounds the older batches together weigh less than `forget_below`."""
    if is_traced(rhos) or not forget_below:
        return math.inf
    smallest = float(np.min(rhos, initial=1))
    if not 0 < smallest < 1:
        return 1 if smallest else math.inf
    return max(math.ceil(math.log(forget_below) / math.log1p(-smallest)), 1)


def prepare_average(
    average: Average | None,
    shape: tuple[int, int],
    batch: int,
    slots: float,
    rounds: Any,
    dtype: Any,
) -> Average:
    """An average that can hold `slots` batches by the time `rounds` have been played in all."""
    if isinstance(average, DenseAverage):
        return average
    size = math.prod(shape)
    if average is None and size <= min(
        max(_SPARSE_COST * slots * batch, _ALWAYS_DENSE), DENSE_LIMIT
    ):
        return DenseAverage(jnp.zeros(shape, dtype))
    if slots * batch > 2**20 and not is_traced(rounds):  # no room for rounds that may never come
        slots = min(slots, 2 ** math.ceil(math.log2(max(int(rounds), 1))))
    if math.isinf(slots):
        raise ValueError("To continue a sparse average under jit, rho must be a plain number.")
    if average is None:
        index = jnp.zeros((1, 1), jnp.int32)
        average = RecentBatches(index, index, jnp.zeros((1, 1), dtype), jnp.int32(0))
    return average.widened(int(slots), batch)
