"""The checks on batches of entries."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from ofwjax._checks import check_range, check_real
from ofwjax._tree import is_traced, working_dtype


def checked_indices(name: str, index: Any, size: int, used: Any = True) -> tuple[Any, Any]:
    """Indices that are safe to use, and which were in range. Known ones must all be."""
    xp: Any = jnp if is_traced((index, used)) else np
    index = xp.asarray(index)
    if not jnp.issubdtype(index.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers, got dtype {index.dtype}.")
    if xp is np and (not index.size or (index.min() >= 0 and index.max() < size)):
        return index.astype(np.int32, copy=False), True
    good = (index >= 0) & (index < size)
    if xp is np and (bad := np.argwhere(np.atleast_1d(~good & used))).size:
        raise ValueError(
            f"{name}{bad[0].tolist() if index.ndim else ''} is {np.atleast_1d(index)[*bad[0]]}, "
            f"outside the range 0 to {size - 1}. Number them from 0, or enlarge shape."
        )
    return xp.where(good, index, 0).astype(np.int32), good


def checked_batches(
    rows: Any, cols: Any, values: Any, weights: Any, shape: tuple[int, int]
) -> tuple[Any, ...]:
    """The arrays of `track`, as its scan takes them."""
    given = {"rows": rows, "cols": cols, "values": values, "weights": weights}
    if weights is None:
        del given["weights"]
    shapes = {name: np.shape(array) for name, array in given.items()}
    if len(set(shapes.values())) > 1 or len(shapes["rows"]) != 2 or not shapes["rows"][1]:
        raise ValueError(f"These must share one shape (rounds, batch >= 1), got {shapes}.")
    check_real("Matrix completion", values)
    xp: Any = jnp if is_traced(values) else np
    values = xp.asarray(values)
    used = ~xp.isnan(values)
    if weights is not None:
        weights = weights if is_traced(weights) else np.asarray(weights, float)
        check_range("weights", weights)
        used = (weights != 0) & used
    if not is_traced(used) and (infinite := np.isinf(values) & used).any():
        bad = np.argwhere(infinite)
        raise ValueError(
            f"values{bad[0].tolist()} is {values[*bad[0]]}. Write NaN for an entry that was not "
            "observed."
        )
    rows, good_rows = checked_indices("rows", rows, shape[0], used)
    cols, good_cols = checked_indices("cols", cols, shape[1], used)
    if is_traced((good_rows, good_cols, used)):  # too late for an error, so spoil the round
        good = good_rows & good_cols & (True if weights is None else weights >= 0)
        values = jnp.where(good | ~used, jnp.asarray(values, working_dtype(values)), jnp.inf)
    return rows, cols, values, weights
