"""Drifting targets, on which a learner that stands still does clearly worse."""

import jax.numpy as jnp
import numpy as np


def squared_error(x, target):
    return jnp.sum((x - target) ** 2)


def sparse_targets(size, rounds, dtype="float32", seed=0):
    """A few slowly oscillating entries of total size about 1, plus noise of norm 0.3."""
    rng = np.random.default_rng(seed)
    targets = rng.standard_normal((rounds, size), dtype) * np.dtype(dtype).type(0.3 / size**0.5)
    phases = np.linspace(0, 2, rounds)[:, None] + rng.uniform(0, 6, 3)
    targets[:, rng.choice(size, 3, replace=False)] += np.sin(phases) / 2
    return targets, 1.0


def low_rank_targets(shape, rounds, dtype="float32", seed=0, rank=5):
    """A matrix of low rank that turns slowly, plus noise; and its nuclear norm."""
    rng = np.random.default_rng(seed)
    first, last = (
        rng.normal(size=(shape[0], rank)) @ rng.normal(size=(rank, shape[1])) for _ in "ab"
    )
    targets = 0.5 * rng.standard_normal((rounds, *shape), dtype)
    for target, angle in zip(targets, np.linspace(0, 0.5, rounds), strict=True):
        target += np.cos(angle) * first + np.sin(angle) * last
    return targets, float(np.linalg.norm(first, "nuc"))
