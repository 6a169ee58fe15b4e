"""Find the table's period, and estimate each cell from the same place in earlier periods."""

import jax
import jax.numpy as jnp
from jax import lax

from ofwjax.completion.learner import ratio
from ofwjax.linalg.factors import take
from ofwjax.linalg.products import matmul

_GROUPS = 8  # Series are summed into so many groups, as a transform of each would be slow.
_LEAST_RISE = 0.03  # of the autocorrelation, from a trough to the peak at the period
_LONGEST = 0.6  # as a share of the rows at hand
_CYCLES, _DECAY = 8, 0.85


def find_period(ring: jax.Array, rounds: jax.Array) -> jax.Array:
    """Return the period of standardised series, or zero. Row t is at `t % len(ring)`."""
    size, series = ring.shape
    groups = jnp.arange(series)[:, None] % _GROUPS == jnp.arange(_GROUPS)[None]
    sums = jnp.roll(matmul(ring, groups.astype(ring.dtype)), -rounds, 0)
    power = (jnp.abs(jnp.fft.rfft(sums.T, 2 * size)) ** 2).sum(0)
    products, lags = jnp.fft.irfft(power)[:size], jnp.arange(size, dtype=ring.dtype)
    shares = lags / jnp.minimum(rounds, size).astype(ring.dtype)
    correlation = ratio(products, products[0] * (1 - shares))
    rise = jnp.where(shares < _LONGEST, correlation - lax.cummin(correlation), 0)
    best = jnp.argmax(rise * (1 - shares / 2)).astype(jnp.int32)  # A multiple is a little worse.
    return jnp.where(rise[best] > _LEAST_RISE, best, 0)


def estimate(ring: jax.Array, period: jax.Array, first: jax.Array, size: int) -> jax.Array:
    """Return a decaying mean over earlier periods for `size` rows, or NaN where there is none."""
    rounds = first + jnp.arange(size, dtype=jnp.int32)
    total = weight = jnp.zeros((size, ring.shape[1]), ring.dtype)
    nearest = -(-size // jnp.maximum(period, 1))  # The ring has no row from `first` on.
    for cycle in range(_CYCLES):
        lag = (nearest + cycle) * period
        earlier = take(ring, (rounds - lag) % len(ring))
        used = ~jnp.isnan(earlier) & (lag > 0) & (lag <= len(ring))
        total += jnp.where(used, _DECAY**cycle * earlier, 0)
        weight += _DECAY**cycle * used.astype(ring.dtype)
    return jnp.where(weight > 0, ratio(total, weight), jnp.nan)
