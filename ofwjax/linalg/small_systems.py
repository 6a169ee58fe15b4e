"""Many small positive definite systems at once."""

import jax
import jax.numpy as jnp
from jax import lax


def solve_each(matrices: jax.Array, targets: jax.Array) -> jax.Array:
    """Solve systems of shape (d, d, ...) for targets of shape (d, k, ...), by Gauss and Jordan.

    With the systems along the last axes, each step is one vectorised pass. LAPACK would be called
    once for each system, which takes ten times as long at d = 10.
    """
    if not (size := len(matrices)):
        return targets
    places = jnp.arange(size, dtype=jnp.int32).reshape(-1, *[1] * (matrices.ndim - 1))

    def eliminate(table: jax.Array, k: jax.Array) -> tuple[jax.Array, None]:
        row, column = (lax.dynamic_slice_in_dim(table, k, 1, axis) for axis in (0, 1))
        row = row / lax.dynamic_slice_in_dim(row, k, 1, 1)
        return jnp.where(places == k, row, table - column * row), None

    return lax.scan(eliminate, jnp.concatenate([matrices, targets], 1), places.ravel())[0][:, size:]
