"""Follow drifting factors from one batch to the next, at a pace that the batches set.

Each entry of a factor is a scalar Kalman filter. A filter lags behind a steady drift, so a share
of its recent movement is added to it, as in Brown's double smoothing. That share is fitted by least
squares to each new batch. Where it comes out high the filter is too slow, and its process noise is
raised; where it comes out low, the noise is lowered.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ofwjax.completion.learner import column_means, ratio
from ofwjax.linalg.products import matmul

_FIRST_DRIFT = 0.02  # a new component's process noise, over the variance of its estimate
_LEAD = 0.7  # the share that the process noise is steered to
_LEAD_RIDGE = 4.0
_HURRY = 0.1  # for each standard error, beyond two, by which the lead is too short
_MOST_GAIN = 0.3  # a higher gain makes the pace change no faster
_SHARE_OF_ERROR = 0.7  # the most of a row's error that its own factor may remove in a round


class Filter(NamedTuple):
    """One factor's filter. The last axis of each array is the components'.

    Attributes:
        factor: The estimate that is played, with its lead.
        movement: The decaying sum of the filter's steps.
        variance: Of each entry's estimate.
        drift: The variance that a round adds to an entry, as a share of its mean square.
        lead: The share of `movement` that `factor` includes.
        evidence: The weight of the batches that `lead` was fitted to.
    """

    factor: jax.Array
    movement: jax.Array
    variance: jax.Array
    drift: jax.Array
    lead: jax.Array
    evidence: jax.Array

    @staticmethod
    def start(
        factor: jax.Array, variance: jax.Array, counts: jax.Array, rounds: jax.Array
    ) -> Filter:
        """Return a filter at rest, for a factor that was fitted to so many rounds."""
        relative = ratio(column_means(variance, counts), column_means(factor**2, counts))
        drift = _FIRST_DRIFT * relative / rounds
        return Filter(factor, 0 * factor, variance, drift, 0 * drift, 0 * drift)

    def mapped(self, matrix: jax.Array) -> Filter:
        """Return the filter of `factor @ matrix`."""
        squares = matrix**2
        shares = ratio(squares, squares.sum(0, keepdims=True))
        return Filter(
            matmul(self.factor, matrix),
            matmul(self.movement, matrix),
            matmul(self.variance, squares),
            *(matmul(setting, shares) for setting in (self.drift, self.lead, self.evidence)),
        )


class Innovation(NamedTuple):
    """What a batch says of each row of one factor. All of it is divided by the noise."""

    descent: jax.Array  # minus half the gradient of the batch's loss
    weights: jax.Array
    errors: jax.Array


def update(
    state: Filter, news: Innovation, counts: jax.Array, own: jax.Array, other: jax.Array
) -> tuple[Filter, jax.Array]:
    """Return the filter after a batch, and its usual gain for each component.

    `own` and `other` are the mean squares of this factor's columns and of the other's.
    """
    information = news.weights[:, None] * other[None]
    kept = 1 / (1 + state.variance * information)
    variance = state.variance * kept
    # The filter takes a row's entries to be uncorrelated. Polyak's step is safe where they are not.
    removed = matmul(variance * news.descent**2, jnp.ones_like(own))
    steps = lax.optimization_barrier(jnp.minimum(ratio(_SHARE_OF_ERROR * news.errors, removed), 1))
    descent = steps[:, None] * news.descent

    gain, ones = column_means(1 - kept, counts), jnp.ones_like(counts)
    rate, remaining = jnp.minimum(gain, _MOST_GAIN), kept * state.movement
    slope = matmul(ones, descent * remaining)
    curvature = matmul(ones, information * state.movement * remaining)
    evidence = (1 - rate) * state.evidence + curvature
    lead = jnp.clip(state.lead + slope / (evidence + _LEAD_RIDGE), 0, 1)
    excess = jnp.clip(lead - _LEAD + slope / (curvature + 0.1), -2, 2)
    # A drift far below what the gain implies has no effect, and would take long to come back.
    least = ratio(0.05 * gain * column_means(variance, counts) * gain, own)
    # A filter that is far too slow would also be slow to change, so clear evidence hurries it.
    hurry = _HURRY * jnp.maximum(ratio(slope, jnp.sqrt(curvature)) - 2, 0)
    change = jnp.exp(jnp.minimum(gain + hurry, _MOST_GAIN) * excess)
    drift = jnp.clip(state.drift * change**2, least, 1)

    # Without this, XLA would work out these few numbers again for every row.
    lead, change, added = lax.optimization_barrier((lead, change, drift * own))
    ahead = state.lead[None] * state.movement
    step = variance * (descent + information * ahead)
    movement = remaining + step
    factor = state.factor - ahead + step + lead[None] * movement
    variance = jnp.minimum(variance * change[None] + added[None], 2 * own[None])
    return Filter(factor, movement, variance, drift, lead, evidence), gain
