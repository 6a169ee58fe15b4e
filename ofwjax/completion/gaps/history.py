"""A summary of each series' own past, which changes only when that series is observed."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

_LEVEL_RATE, _FAST_RATE, _BIAS_RATE, _SPREAD_RATE = 0.1, 0.3, 0.15, 0.02
_SPIKE = 3.75  # mean absolute deviations, beyond which a reading moves the averages no further


class History(NamedTuple):
    """What is known of each series after some round.

    Attributes:
        level, fast: A slow and a fast moving average.
        last, change: The latest reading, and how far it was from the one before.
        common, seasonal: What the other series and the season said of the latest reading.
        bias: A moving average of the readings less what the other series said.
        miss: A moving average of the square of that.
        spread: A moving average of the distance from `level`.
        readings: How many there have been.
        gap: The rounds since the latest.
    """

    level: jax.Array
    fast: jax.Array
    last: jax.Array
    change: jax.Array
    common: jax.Array
    seasonal: jax.Array
    bias: jax.Array
    miss: jax.Array
    spread: jax.Array
    readings: jax.Array
    gap: jax.Array


def follow(start: jax.Array, rows: jax.Array, common: jax.Array, seasonal: jax.Array) -> jax.Array:
    """Return the history after each row. A history's fields are stacked into one array."""

    def step(stacked: jax.Array, cells: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        old, (reading, common, seasonal) = History(*stacked), cells

        def averaged(mean: jax.Array, value: jax.Array, rate: float) -> jax.Array:
            return mean + jnp.maximum(rate, 1 / (old.readings + 1)) * (value - mean)

        distance, limit = reading - old.level, _SPIKE * old.spread
        tame = old.level + jnp.where(old.readings > 8, jnp.clip(distance, -limit, limit), distance)
        error = jnp.where(jnp.isnan(common), 0, reading - common)
        new = History(
            averaged(old.level, tame, _LEVEL_RATE),
            averaged(old.fast, tame, _FAST_RATE),
            reading,
            reading - old.last,
            common,
            seasonal,
            averaged(old.bias, error, _BIAS_RATE),
            averaged(old.miss, error**2, _SPREAD_RATE),
            averaged(old.spread, abs(distance), _SPREAD_RATE),
            old.readings + 1,
            0 * old.gap,
        )
        waited = old._replace(gap=old.gap + 1)
        stacked = jnp.where(jnp.isnan(reading)[None], jnp.stack(waited), jnp.stack(new))
        return stacked, stacked

    return lax.scan(step, start, (rows, common, seasonal))[1]
