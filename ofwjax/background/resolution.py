"""The resolution that the model works at. Large frames are averaged over squares of pixels."""

import math

import jax
import jax.numpy as jnp

from ofwjax.background.grid import CELL, apart, bands, placed

SMALLEST = 4  # the side, in the model's pixels, below which an object is cleaned away


def choose_scale(pixels: int, min_area: int | None) -> int:
    """Return the side of the squares: the usual one, or less if such objects would be lost."""
    usual = 1 if pixels <= 2**18 else 2 if pixels <= 2**21 else 4
    fitting = usual if min_area is None else math.isqrt(min_area) // SMALLEST
    return max(scale for scale in (1, 2, 4) if scale == 1 or scale <= min(usual, fitting))


def whole_cells(frame: jax.Array, scale: int) -> jax.Array:
    """Return a frame as (height, width * channels), its last row and column repeated as needed."""
    side = scale * CELL  # The patterns need more cells than they have terms, so two each way.
    height, width = (max(length + -length % side, 2 * side) for length in frame.shape[:2])
    rows = frame.reshape(len(frame), -1)
    if (height, width) == frame.shape[:2]:
        return rows
    right = jnp.tile(frame[:, -1], width - frame.shape[1])
    padded = placed(jnp.zeros((height, width * frame.shape[2]), frame.dtype), rows, 0, 0)
    padded = placed(padded, right, 0, rows.shape[1]) if right.size else padded
    below = jnp.tile(jnp.append(rows[-1], right[-1]), (height - len(rows), 1))
    return placed(padded, below, len(rows), 0) if below.size else padded


def shrink(rows: jax.Array, channels: int, scale: int) -> list[jax.Array]:
    """Return each channel of a frame, given as (height, width * channels), at this scale."""
    height, wide = len(rows) // scale, jnp.uint16 if scale > 1 else jnp.uint8
    if scale > 1:
        rows = apart(lambda: sum(bands(rows, scale)[:, k].astype(wide) for k in range(scale)), rows)  # type: ignore[assignment]

    def channel(c: int) -> jax.Array:
        squares = rows.reshape(height, -1, scale * channels)
        total = sum(squares[..., k * channels + c] for k in range(scale)) + scale**2 // 2
        return jnp.right_shift(total, 2 * int(math.log2(scale))).astype(jnp.uint8)

    return apart(lambda: [channel(c) for c in range(channels)], rows)


def enlarge(image: jax.Array, scale: int) -> jax.Array:
    """Return the image with each pixel as a square of this side."""
    if scale == 1:
        return image
    return jnp.repeat(apart(lambda: jnp.repeat(image, scale, -1), image), scale, -2)
