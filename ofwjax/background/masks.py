"""Cleaning masks, and scoring them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ofwjax.background.grid import bordered, window


def clean_up(masks: Any) -> jax.Array:
    """A 5 x 5 median and then a 7 x 7 closing, over the last two axes, with nothing outside."""
    masks = masks if isinstance(masks, jax.Array) else np.asarray(masks, bool)
    if masks.ndim < 2:
        raise ValueError(f"A mask needs rows and columns, got shape {masks.shape}.")
    return _clean_up(masks) if masks.size else jnp.zeros(masks.shape, bool)


@jax.jit
def _clean_up(masks: jax.Array) -> jax.Array:
    def one(mask: jax.Array) -> jax.Array:
        counts = window(bordered(mask.astype(bool).astype(jnp.uint8), 8), 2, jnp.add)
        return window(window(counts, 3, jnp.maximum), 3, jnp.minimum) > 12

    # One mask at a time stays in the cache through all the passes.
    return jax.lax.map(one, masks.reshape(-1, *masks.shape[-2:])).reshape(masks.shape)


def without_small_objects(mask: np.ndarray, min_area: int) -> np.ndarray:
    """The mask without its objects of fewer pixels. Pixels that share a corner are joined."""
    from scipy import ndimage  # it comes with JAX, but is slow to import

    labels, _ = ndimage.label(mask, np.ones((3, 3)))
    kept, objects = mask.copy(), labels[mask]
    kept[mask] = np.bincount(objects)[objects] >= min_area
    return kept


class Score(NamedTuple):
    """Pixel counts against ground truth. Add the scores of several chunks with `plus`."""

    hits: int = 0
    false_alarms: int = 0
    misses: int = 0

    def plus(self, other: Score) -> Score:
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
            f"Ground truth must hold only 0, 50, 85, 170 and 255, got {truth[unknown][0]}. "
            "If every value but 0 is motion, pass `truth > 0`."
        )
    return Score(
        *(int(np.count_nonzero(x)) for x in (masks & moving, masks & still, ~masks & moving))
    )
