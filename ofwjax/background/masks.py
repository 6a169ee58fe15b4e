"""Cleaning masks, and scoring them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_VOTES = 13  # of the 25 pixels around: their median
_CLOSING = 3


def clean_up(masks: jax.Array) -> jax.Array:
    """A 5 x 5 median and then a 7 x 7 closing, over the last two axes."""
    votes = _window(jnp.asarray(masks, jnp.uint8), 2, jnp.add, 0)
    grown = _window((votes >= _VOTES).astype(jnp.uint8), _CLOSING, jnp.bitwise_or, 0)
    return _window(grown, _CLOSING, jnp.bitwise_and, 1) > 0


def _window(
    image: jax.Array, reach: int, combine: Callable[..., jax.Array], outside: int
) -> jax.Array:
    """Combine each square window by shifted slices, which vectorise, unlike `reduce_window`."""
    *_, height, width = image.shape
    sides = [(0, 0)] * (image.ndim - 2) + [(reach, reach)] * 2
    # Without the barriers XLA fuses the passes, and redoes each for every shift of the next.
    padded = lax.optimization_barrier(
        jnp.pad(lax.optimization_barrier(image), sides, constant_values=outside)
    )
    shifts = range(2 * reach + 1)
    columns = functools.reduce(combine, (padded[..., i : i + height, :] for i in shifts))
    columns = lax.optimization_barrier(columns)
    return functools.reduce(combine, (columns[..., i : i + width] for i in shifts))


class Score(NamedTuple):
    """Pixel counts against ground truth. Add the scores of several chunks with `plus`."""

    hits: int = 0
    false_alarms: int = 0
    misses: int = 0

    def plus(self, other: "Score") -> "Score":
        return Score(*(a + b for a, b in zip(self, other, strict=True)))

    @property
    def precision(self) -> float:
        return self.hits / max(self.hits + self.false_alarms, 1)

    @property
    def recall(self) -> float:
        return self.hits / max(self.hits + self.misses, 1)

    @property
    def f_measure(self) -> float:
        return 2 * self.hits / max(2 * self.hits + self.false_alarms + self.misses, 1)


def score(masks: Any, truth: Any) -> Score:
    """Score masks by the changedetection.net rules.

    In the grey `truth`, 255 is motion, 0 and 50 (shadow) are background, and 85 and 170 are not
    scored. A boolean `truth` is scored everywhere.
    """
    masks, truth = np.asarray(masks, bool), np.asarray(truth)
    if masks.shape != truth.shape:
        raise ValueError(f"The masks have shape {masks.shape}, but the truth has {truth.shape}.")
    moving, still = (
        (truth, ~truth) if truth.dtype == bool else (truth == 255, (truth == 0) | (truth == 50))
    )
    if (unknown := ~(moving | still | (truth == 85) | (truth == 170))).any():
        raise ValueError(
            f"Ground truth must hold only 0, 50, 85, 170 and 255, got {truth[unknown][0]}."
        )
    return Score(
        *(int(np.count_nonzero(x)) for x in (masks & moving, masks & still, ~masks & moving))
    )
