"""Exponential weights that set their own rate, and forget at whichever pace has paid."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ofwjax.linalg.reductions import safe_scale

# The share of its past that each mixer keeps in a round.
MEMORIES = (0.95, 0.995, 1.0)

# As a share of the leads. It keeps the exponents finite once one option holds all the weight.
_LEAST_SPREAD = 1e-5


class Hedge(NamedTuple):
    """Exponential weights over the last axis.

    Attributes:
        weights: They sum to 1.
        lead: How much less each option has lost than the weighted mean.
        spread: The root of the summed variances of the losses under the weights.
    """

    weights: jax.Array
    lead: jax.Array
    spread: jax.Array


class Mixture(NamedTuple):
    """A hedge over the members for each memory, and a hedge over those."""

    mixers: Hedge
    top: Hedge

    def weights(self) -> jax.Array:
        """The members' weights."""
        return jnp.sum(self.top.weights[:, None] * self.mixers.weights, axis=0)


def init_hedge(shape: tuple[int, ...], dtype: jnp.dtype) -> Hedge:
    """Equal weights over the last axis of `shape`."""
    zeros = jnp.zeros(shape, dtype)
    return Hedge(zeros + 1 / shape[-1], zeros, zeros[..., :1])


def hedge(state: Hedge, losses: jax.Array, memory: jax.Array | float) -> tuple[Hedge, jax.Array]:
    """Reweigh by `exp(lead / spread)`, and return the loss of the old weights too."""
    mean = jnp.sum(state.weights * losses, axis=-1, keepdims=True)
    regret = mean - losses
    lead = memory * state.lead + regret
    # Dividing before squaring lets the losses have any scale.
    size = jnp.sum(jnp.abs(lead) + jnp.abs(regret), axis=-1, keepdims=True) + state.spread
    size = lax.stop_gradient(size)
    inverse = 1 / safe_scale(size)
    variance = jnp.sum(state.weights * (inverse * regret) ** 2, axis=-1, keepdims=True)
    spread = jnp.sqrt((inverse * memory * state.spread) ** 2 + variance + _LEAST_SPREAD**2)
    return Hedge(jax.nn.softmax(inverse * lead / spread), lead, size * spread), mean[..., 0]


def init_mixture(members: int, dtype: jnp.dtype) -> Mixture:
    """Equal weights."""
    return Mixture(init_hedge((len(MEMORIES), members), dtype), init_hedge((len(MEMORIES),), dtype))


def reweigh(mixture: Mixture, losses: jax.Array) -> Mixture:
    """Learn from the members' losses in one round."""
    memories = jnp.array(MEMORIES, losses.dtype)[:, None]
    mixers, mixed_losses = hedge(mixture.mixers, losses[None], memories)
    return Mixture(mixers, hedge(mixture.top, mixed_losses, 1.0)[0])
