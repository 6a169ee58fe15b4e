"""Filters on images and on their grid of cells, in the forms that XLA's CPU backend vectorises.

An image here has its channels first. XLA would compute a cheap array again for each of its readers,
so a filter's passes are kept `apart`.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ofwjax._scan import unfused
from ofwjax.linalg.products import matmul

CELL = 4  # the side of a cell, in pixels


def apart[R](function: Callable[[], R], after: jax.Array) -> R:
    """Return `function()`, computed once. `after` is any array that is known only at run time."""
    return unfused(function, _true(after))


def _true(array: jax.Array) -> jax.Array:
    return ~(jnp.cos(real(array[(0,) * array.ndim])) > 2)


def real(values: Any) -> jax.Array:
    """Return the values as float32."""
    return jnp.asarray(values, jnp.float32)


def average(terms: Iterable[jax.Array]) -> jax.Array:
    """Return the mean of a few arrays, as a sum that fuses with them, unlike a reduction."""
    terms = list(terms)
    return sum(terms[1:], terms[0]) / len(terms)


def rms(channels: Iterable[jax.Array]) -> jax.Array:
    """Return the root mean square over the channels."""
    return jnp.sqrt(average(channel**2 for channel in channels))


def pool(image: jax.Array, side: int = CELL) -> jax.Array:
    """Return the mean of each cell."""
    *batch, height, width = image.shape
    bands = image.reshape(*batch, height // side, side, width)
    wide = jnp.uint16 if image.dtype == jnp.uint8 else image.dtype
    rows = apart(lambda: sum(bands[..., k, :].astype(wide) for k in range(side)), image)
    cells = jnp.reshape(rows, (*batch, height // side, width // side, side))
    return apart(lambda: real(sum(cells[..., k] for k in range(side))) * side**-2, cells)


def spread(cells: jax.Array, side: int = CELL) -> jax.Array:
    """Return each cell's value at its pixels, as (..., rows of cells, 1, width), like `bands`."""
    return jnp.repeat(cells, side, -1)[..., None, :]


def bands(image: jax.Array, side: int = CELL) -> jax.Array:
    """Return the image as (..., rows of cells, side, width)."""
    return image.reshape(*image.shape[:-2], -1, side, image.shape[-1])


def slide(image: jax.Array, reach: int, combine: Callable[..., jax.Array], axis: int) -> jax.Array:
    """Combine each whole window along an axis, by shifted slices, unlike `reduce_window`."""
    length = image.shape[axis] - 2 * reach
    shifts = (lax.slice_in_dim(image, k, k + length, axis=axis) for k in range(2 * reach + 1))
    return functools.reduce(combine, shifts)


def window(image: jax.Array, reach: int, combine: Callable[..., jax.Array]) -> jax.Array:
    """Combine each whole square window, which takes `reach` pixels off every side."""
    rows = apart(lambda: slide(image, reach, combine, -2), image)
    return apart(lambda: slide(rows, reach, combine, -1), rows)


def placed(canvas: jax.Array, image: jax.Array, row: int, column: int) -> jax.Array:
    """Return the canvas with the image copied onto it. `jnp.pad` would test each pixel's place."""
    zero = _true(image).astype(jnp.int32) - 1  # at a known place, XLA would turn this into a pad
    corner = [zero] * (image.ndim - 2) + [zero + row, zero + column]
    return lax.dynamic_update_slice(canvas, image, corner)


def bordered(image: jax.Array, margin: int) -> jax.Array:
    """Return the image with a border of zeros."""
    *batch, height, width = image.shape
    blank = jnp.zeros((*batch, height + 2 * margin, width + 2 * margin), image.dtype)
    return placed(blank, image, margin, margin)


def blur(cells: jax.Array, length: float) -> jax.Array:
    """Return the sum around every second cell each way, with weights that fall by e in `length`."""

    def weights(size: int) -> jax.Array:
        distances = abs(np.arange(0.5, size + 0.5, 2)[:, None] - np.arange(size)).astype(np.float32)
        return jnp.where(distances < 20 * length, jnp.exp(-distances / length), 0)

    return matmul(weights(cells.shape[-2]), matmul(cells, weights(cells.shape[-1]).T))
