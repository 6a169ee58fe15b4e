"""The still picture: the background before a frame's light falls on it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ofwjax.background import alignment, resolution
from ofwjax.background.grid import CELL, apart, average, bands, pool, real, rms, spread
from ofwjax.background.lighting import Light

_DARKEST = 0.3  # a smaller gain would magnify a frame's noise too much in the still picture


class Frame(NamedTuple):
    """A picture at three resolutions.

    Attributes:
        full: As the frames are given, (height, width * channels); None if `pixels` is as fine.
        pixels: Each channel at the model's resolution. Apart, they are read without a copy.
        cells: The mean of each cell of those, as (channels, rows, columns).
    """

    full: jax.Array | None
    pixels: list[jax.Array]
    cells: jax.Array

    @staticmethod
    def of(frame: jax.Array, scale: int) -> Frame:
        """Return a frame of uint8, extended to a whole number of cells."""
        rows = resolution.whole_cells(frame, scale)
        pixels = resolution.shrink(rows, frame.shape[2], scale)
        cells = jnp.stack([pool(channel) for channel in pixels])
        return Frame(rows if scale > 1 else None, pixels, cells)


class Background(NamedTuple):
    """A frame's background, `gains * pixels + shading`, which is never stored.

    Its methods give each channel in `bands`, as an expression that fuses into what reads it.
    """

    pixels: list[jax.Array]
    gains: jax.Array
    shading: jax.Array

    @staticmethod
    def of(still: Frame, light: Light, shading: jax.Array) -> Background:
        """Return the still picture in this light, whose shading is given for each cell."""
        return Background(still.pixels, light.gains, spread(shading))

    def channels(self) -> list[jax.Array]:
        """Return the background itself."""
        return [gain[..., None] * bands(x) + shade for x, gain, shade in zip(*self, strict=True)]

    def errors(self, frame: Frame) -> list[jax.Array]:
        """Return the frame less the background."""
        return [real(bands(x)) - b for x, b in zip(frame.pixels, self.channels(), strict=True)]

    def distances(self, frame: Frame) -> jax.Array:
        """Return, for each cell, the mean distance of the frame's pixels from the background."""
        size = apart(lambda: rms(self.errors(frame)).reshape(self.pixels[0].shape), frame.cells)
        return pool(size)


def learn(still: Frame, frame: Frame, light: Light, shading: jax.Array, share: jax.Array) -> Frame:
    """Move each cell's pixels this share of the way to those that would explain the frame."""
    step = share[None] / jnp.maximum(light.gains, _DARKEST)
    steps, shades = apart(lambda: (spread(step), spread(shading)), share)
    errors = Background(still.pixels, light.gains, shades).errors(frame)
    moves = zip(still.pixels, steps, errors, strict=True)
    pixels = [old + (size * error).reshape(old.shape) for old, size, error in moves]
    cells = still.cells + step * (frame.cells - light.gains * still.cells - shading)
    full = still.full
    if full is not None:
        side = len(full) // len(share)
        toward = bands(real(frame.full) - full, side)
        full += (apart(lambda: spread(share, side * len(cells)), share) * toward).reshape(
            full.shape
        )
    return Frame(full, pixels, cells)


def is_too_dark(still: Frame, frame: Frame) -> jax.Array:
    """Whether nearly all that is visible is far brighter than in the picture, as after a fade-in.

    A gain would then magnify the picture's noise, and could not show what the dark had hidden.
    """
    now, before = average(frame.cells), average(still.cells)
    visible, brighter = real(now > 8).mean(), real((now > 8) & (now > 1.5 * before + 3)).mean()
    return brighter > jnp.maximum(0.85 * visible, 0.4)


def moved(still: Frame, frame: Frame, light: Light, shift: jax.Array) -> Frame:
    """Return the picture after the camera's shift, with what that uncovers from the frame."""
    unlit = (real(jnp.stack(frame.pixels)) - light.offsets) / jnp.maximum(light.gains, _DARKEST)
    pixels, full = alignment.moved(jnp.stack(still.pixels), shift, unlit), still.full
    if full is not None:
        scale = len(full) // pixels.shape[1]
        full = alignment.moved(
            full, shift * jnp.int32([scale, scale * len(pixels)]), real(frame.full)
        )
    return Frame(full, list(pixels), pool(pixels))


def picture(still: Frame, light: Light, shading: jax.Array) -> jax.Array:
    """Return the background at the frames' resolution, as (channels, height, width)."""
    image = light.gains * jnp.stack(still.pixels) + resolution.enlarge(shading, CELL)
    if still.full is None:
        return image
    full = jnp.moveaxis(still.full.reshape(len(still.full), -1, len(image)), -1, 0)
    scale = len(still.full) // image.shape[1]
    return full + resolution.enlarge(image - pool(full, scale), scale)
