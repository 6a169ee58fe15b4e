"""Weigh the estimates of a cell, by a regression for each series and each length of gap.

Every reading is an example for every length: its series' history is taken from as long before as
if it had been silent since. Each series' coefficients are pulled toward those of all the series.
"""

from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ofwjax.completion.gaps.history import History
from ofwjax.completion.learner import ratio
from ofwjax.linalg.small_systems import solve_each

LAGS = (1, 2, 5, 14)  # The examples for each class of gaps are at least this old.
_LONGEST = (1, 3, 8, jnp.inf)  # the gaps that each class covers
_LAST_VALUE = np.eye(8, dtype=np.float32)[0, :, None, None]  # the coefficients to start from
_RIDGES = (50, 100, 200, 400)  # in examples, which say less for long gaps as they overlap more
_REACH = 0.5  # how far the blend may leave the range of its features, as a share of that range
_LOUD = 40  # An example counts for half where its features' energy is so many squared spreads.
_MEMORY = 1000  # rounds


class Blend(NamedTuple):
    """The regressions. The last two axes of each array are the classes of gaps and the series.

    Attributes:
        products: The decaying sums of products of the features and, last, the target, as an
            upper triangle.
        examples: The decaying count of their terms.
    """

    products: jax.Array
    examples: jax.Array
    coefficients: jax.Array

    @staticmethod
    def start(series: int) -> Blend:
        """Return the blend that repeats the last value."""
        shape, size = (len(LAGS), series), len(_LAST_VALUE)
        products = jnp.zeros(((size + 1) * (size + 2) // 2, *shape), jnp.float32)
        return Blend(products, products[0], products[:size] + _LAST_VALUE)


def _features(past: History, common: jax.Array, seasonal: jax.Array) -> list[jax.Array]:
    estimates = past.last, past.fast, common, past.common, seasonal, past.seasonal
    return [
        *(jnp.where(jnp.isnan(x), 0, x - past.level) for x in estimates),
        past.bias,
        past.change,
    ]


def predict(blend: Blend, past: History, common: jax.Array, seasonal: jax.Array) -> jax.Array:
    """Return the estimate of each cell, given its series' history a round before."""
    classes = [past.gap + 1 <= longest for longest in _LONGEST]
    features = _features(past, common, seasonal)
    terms = zip(blend.coefficients, features, strict=True)
    total = sum(jnp.select(classes, list(weights[:, None])) * x for weights, x in terms)
    # A regression on a quiet start can have huge coefficients. This keeps it near its estimates.
    low, high = reduce(jnp.minimum, features), reduce(jnp.maximum, features)
    return past.level + jnp.clip(total, low - _REACH * (high - low), high + _REACH * (high - low))


def learn(
    blend: Blend,
    past: History,
    common: jax.Array,
    seasonal: jax.Array,
    rows: jax.Array,
    rounds: jax.Array,
) -> Blend:
    """Add these rows as examples. `past` has an axis after the rows', for the `LAGS`."""
    common, seasonal, rows = common[:, None], seasonal[:, None], rows[:, None]
    slack = jnp.float32(_LONGEST) - jnp.float32(LAGS)
    used = ~jnp.isnan(rows) & (past.readings > 0) & (past.gap <= slack[None, :, None])
    features = _features(past, common, seasonal)
    # Large features come with large errors, so a few spikes would otherwise decide the fit.
    loudness = ratio(sum(x**2 for x in features), _LOUD * past.spread**2)
    columns = jnp.stack([*features, rows - past.level], 1) * lax.rsqrt(1 + loudness)[:, None]
    columns = jnp.where(used[:, None], columns, 0)
    # The first rounds are forgotten sooner, as the other estimates were still poor then.
    decay = jnp.exp(-len(rows) / jnp.minimum(rounds.astype(jnp.float32) / 2, _MEMORY))
    # A sum that is written out is vectorised along the series, and a reduction would not be.
    sums = [sum(row[k:] * row[k][None] for row in columns) for k in range(columns.shape[1])]
    products = decay * blend.products + jnp.concatenate(sums)
    examples = decay * blend.examples + used.sum(0, jnp.float32)
    return Blend(products, examples, blend.coefficients)


def _times(matrices: jax.Array, vectors: jax.Array) -> jax.Array:
    return reduce(jnp.add, (matrices[:, k] * vectors[k][None] for k in range(len(vectors))))


def solve(blend: Blend) -> Blend:
    """Return the blend with its coefficients fitted to the examples so far."""
    size = len(_LAST_VALUE)
    identity = jnp.eye(size, dtype=jnp.float32)[..., None, None]
    places, upper = np.zeros((size + 1, size + 1), np.int32), np.triu_indices(size + 1)
    places[upper] = places.T[upper] = np.arange(len(blend.products))
    products = blend.products[places]
    energy = products[size, size] + jnp.trace(products) / (10 * size)
    products *= ratio(blend.examples, energy)[None, None]

    def regress(products: jax.Array, prior: Any, ridge: jax.Array) -> jax.Array:
        gram, moments = products[:size, :size], products[:size, size]
        ridge += 1e-6 * jnp.trace(gram) + 1e-3  # enough for single precision
        missed = moments - _times(gram, prior)
        return prior + solve_each(gram + ridge[None, None] * identity, missed[:, None])[:, 0]

    pooled = regress(products.sum(-1, keepdims=True), _LAST_VALUE, jnp.zeros((1, 1), jnp.float32))
    less_target = jnp.concatenate([pooled, -jnp.ones_like(pooled[:1])])
    errors = _times(_times(products, less_target)[None], less_target)[0]
    ridge = jnp.float32(_RIDGES)[:, None] * ratio(jnp.maximum(errors, 0), blend.examples)
    return blend._replace(coefficients=regress(products, pooled, ridge))
