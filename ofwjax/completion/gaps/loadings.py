"""Estimate each cell from the rest of its row, by a factor model of the latest rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ofwjax.completion import learner
from ofwjax.completion.learner import column_means, ratio
from ofwjax.completion.observed import Table
from ofwjax.linalg.factors import Factors
from ofwjax.linalg.products import matmul
from ofwjax.linalg.small_systems import solve_each

_SWEEPS = 2
_LEAST_READINGS = 4  # for a series to be modelled
_LEAST_NOISE = 0.01  # as a share of a series' variance
_MISS = 0.5  # the share of a series' error in practice that is added to its noise
_FIT_LIMIT, _READ_LIMIT = 4.0, 8.0  # standard deviations, beyond which a spike is cut


class Loadings(NamedTuple):
    """A row is `mean + scale * (scores @ weights + noise)`, with standard normal scores.

    Attributes:
        scale: Zero for a series that is not modelled.
        noise: Each series' own variance.
    """

    mean: jax.Array
    scale: jax.Array
    weights: jax.Array
    noise: jax.Array

    def standardised(self, rows: jax.Array, limit: float) -> tuple[jax.Array, jax.Array]:
        """Return the rows with zeros in the gaps, and a weight of one for each other cell."""
        used = ~jnp.isnan(rows) & (self.scale > 0)[None]
        values = jnp.clip((rows - self.mean[None]) * ratio(1, self.scale)[None], -limit, limit)
        return jnp.where(used, values, 0), used.astype(rows.dtype)


def estimate(model: Loadings, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return each cell's expected value given the other cells of its row, and the rows' scores.

    An observed cell is left out of its own estimate, which can then stand for that of a gap.
    """
    values, used = model.standardised(rows, _READ_LIMIT)
    (rank, series), precisions = model.weights.shape, used / model.noise[None]
    outer = (model.weights[:, None] * model.weights[None]).reshape(rank**2, series)
    identity = jnp.broadcast_to(jnp.eye(rank, dtype=rows.dtype)[..., None], (rank, rank, len(rows)))
    covariance = solve_each(
        matmul(outer, precisions.T).reshape(identity.shape) + identity, identity
    )
    scores = (covariance * matmul(model.weights, (precisions * values).T)[None]).sum(1).T
    leverage = precisions * matmul(covariance.reshape(rank**2, len(rows)).T, outer)
    expected = (matmul(scores, model.weights) - leverage * values) / (1 - leverage)
    scale = jnp.where(model.scale > 0, model.scale, jnp.nan)
    return model.mean[None] + scale[None] * expected, scores


def refit(
    model: Loadings, rows: jax.Array, scores: jax.Array, miss: jax.Array, seed: jax.Array
) -> tuple[Loadings, jax.Array, jax.Array]:
    """Fit the model to these rows. Also return their new scores, and their standardised values.

    `miss` is each series' mean squared error under earlier models. Without it, a series that has
    a factor to itself would seem to have no noise.
    """
    ones, observed = jnp.ones(len(rows), rows.dtype), ~jnp.isnan(rows)

    def total(values: jax.Array) -> jax.Array:
        return matmul(ones, jnp.where(observed, values, 0))

    counts = total(jnp.ones_like(rows))
    mean = ratio(total(rows), counts)
    scale = jnp.sqrt(ratio(total((rows - mean[None]) ** 2), counts))
    new = model._replace(mean=mean, scale=jnp.where(counts >= _LEAST_READINGS, scale, 0))
    values, used = new.standardised(rows, _FIT_LIMIT)
    # Cutting the spikes leaves less variance, and the learner takes the series to be alike.
    remaining = jnp.sqrt(ratio(matmul(ones, values**2), counts))
    new, values = new._replace(scale=new.scale * remaining), values * ratio(1, remaining)[None]
    if not scores.shape[1]:
        return new, scores, values

    start = Factors(scores, model.weights.T * ratio(model.scale, new.scale)[:, None])
    (scores, weights), residual = learner.refit(start, Table(used), values, seed, _SWEEPS)
    sizes = jnp.sqrt(column_means(scores**2, used.sum(1)))[None]
    noise = ratio(matmul(ones, used * residual**2), counts) + _LEAST_NOISE
    noise += _MISS * jnp.minimum(ratio(miss, new.scale**2), 1)
    return new._replace(weights=(weights * sizes).T, noise=noise), ratio(scores, sizes), values
