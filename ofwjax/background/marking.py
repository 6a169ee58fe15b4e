"""Which pixels of a frame differ from its background."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ofwjax.background import still
from ofwjax.background.grid import apart, average, bordered, spread, window

_FLOOR, _FLAT_FLOOR = 22.0, 8.0  # the least threshold, in grey levels, and that in a flat scene
_CONTRAST = 0.35  # times the scene's standard deviation, by which the second rises to the first
_SIGMAS, _LEAST_SIGMAS = 3.0, 2.6  # times the cell's noise: outside the last mask, and inside
_FRAME_SIGMAS = 3.0  # times this frame's typical error
_SHADOW = 0.28  # of its brightness, by which a pixel may darken
_CHROMA = 0.6  # of the threshold, by which its hue may change
_HYSTERESIS = 0.45  # of the threshold, by which it falls inside the last mask
_VOTE = 10  # a pixel's whole vote, so that 25 of them fit in a byte


def thresholds(
    noise: jax.Array, error: jax.Array, brightness: jax.Array, marked: jax.Array
) -> jax.Array:
    """Return for each cell the distance at which a pixel has changed, and has darkened."""
    floor = jnp.minimum(_FLOOR, _FLAT_FLOOR + _CONTRAST * brightness[::4, ::4].std())
    plain = jnp.maximum(jnp.maximum(floor, _FRAME_SIGMAS * error), _SIGMAS * noise)
    # An object is likelier where the last frame had one, which fills in its faint parts.
    nearby = window(bordered(marked, 2), 2, jnp.add) / 25
    both = jnp.stack([plain, jnp.maximum(plain, _SHADOW * brightness)])
    return jnp.maximum(both * (1 - _HYSTERESIS * nearby)[None], _LEAST_SIGMAS * noise[None])


def mark(frame: still.Frame, background: still.Background, thresholds: jax.Array) -> jax.Array:
    """Return the mask as uint8: where the 5 x 5 pixels around vote for a change, then closed.

    A pixel's vote grows as the square of its distance, and is one half at the threshold.
    """
    weights = spread(apart(lambda: _VOTE / 2 / thresholds**2, frame.cells))

    def vote() -> jax.Array:
        (plain, darker), errors, colour = weights, background.errors(frame), background.channels()
        change = average(errors)
        # A shadow scales the background's colour, so only what is left is a change of hue.
        share = change / (abs(average(colour)) + 10)
        hue = average((e - share * (b + 10)) ** 2 for e, b in zip(errors, colour, strict=True))
        votes = change**2 * jnp.where(change < 0, darker, plain) + hue * plain * _CHROMA**-2
        # The low bits of 2^23 + votes are the nearest whole number, and cost less than a cast.
        return lax.bitcast_convert_type(jnp.minimum(votes, _VOTE) + 2.0**23, jnp.int32).astype(
            jnp.uint8
        )

    votes = apart(vote, frame.cells).reshape(frame.pixels[0].shape)
    totals = window(bordered(votes, 6), 2, jnp.add)
    # Near the frame's edge fewer pixels vote, so fewer votes make a majority.
    rows, columns = (np.convolve(np.pad(np.ones(n), 6), np.ones(5), "valid") for n in votes.shape)
    needed = jnp.uint8(_VOTE * np.outer(rows, columns) / 2)
    majority = apart(lambda: (totals > needed).astype(jnp.uint8), totals)
    return window(window(majority, 2, jnp.bitwise_or), 2, jnp.bitwise_and)
