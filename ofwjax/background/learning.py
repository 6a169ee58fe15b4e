"""Which cells the still picture should learn from, and how noisy each cell is.

A cell that differs from the background and holds still is either an object that has stopped, or the
ghost of one that was in the background and has left. Their outlines tell them apart: an object's is
an edge in the frame, and a ghost's is an edge in the background.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ofwjax.background.grid import apart, average, blur, bordered, real, rms, window
from ofwjax.background.resolution import enlarge

PERIOD = 4  # frames between updates

_GAIN = 0.015  # a frame's weight in a settled background, and in its noise
_FIRST_NOISE = 3.0  # grey levels
_RESTLESS_PACE, _COVERED_PACE = 2.0, 0.05  # of the noise's gain, where a cell is marked
_STILL = 6.0  # grey levels by which a still cell may change between updates
_COHERENCE = 0.45  # of the mean distance, below which the mean difference is that of leaves
_LOST = 0.6  # of the cells

_MOVING_VOTE = 0.15  # the weight of an outline that moves
_NEAR, _FAR, _FAR_WEIGHT = 4.0, 14.0, 0.3  # two distances, in cells, over which outlines count
_GHOST, _OBJECT = 0.2, -0.1  # the `_outline` above which a change is a ghost; below, an object
_GHOST_RATE = 70.0  # how much sooner than a change with no outline a ghost is replaced
_SPECK_RATE = 5.0
_OLDEST = 800.0  # frames of support, past which a background is trusted no more
_SETTLED = 100.0  # the support that a first pass is worth
_PATIENCE = 3000.0  # frames after which an object that has stopped is background


class History(NamedTuple):
    """What is known of each cell.

    Attributes:
        noise: Its pixels' usual distance from the background.
        support: The frames in which it has matched its background.
        doubt: At 1, the cell's background is replaced.
        last: Its colour at the last update.
        is_lost: One flag: whether most of the view differed from the background then.
    """

    noise: jax.Array
    support: jax.Array
    doubt: jax.Array
    last: jax.Array
    is_lost: jax.Array


class View(NamedTuple):
    """A frame's cells: colours, background, the pixels' mean distance from it and marked share."""

    colours: jax.Array
    background: jax.Array
    distance: jax.Array
    marked: jax.Array


def start(cells: jax.Array) -> History:
    """Return the history of a first frame."""
    zeros = jnp.zeros(cells.shape[1:], jnp.float32)
    return History(zeros + _FIRST_NOISE, zeros + 1, zeros, cells, jnp.bool_(False))


def settled(history: History) -> History:
    """Return the history with more trust in each cell, as befits what a whole clip has shown."""
    return history._replace(support=history.support + _SETTLED, doubt=0 * history.doubt)


def update(
    history: History, view: View, seen: jax.Array, sampled: jax.Array
) -> tuple[History, jax.Array]:
    """Return the new history, and the share of its way to the frame that each cell should go."""
    noise, support, doubt, last, was_lost = history
    changed = real(rms(view.colours - last) > jnp.maximum(_STILL, noise))
    fields = jnp.stack([changed, view.distance, view.marked, *(view.colours - view.background)])
    sums = window(bordered(fields, 1), 1, jnp.add)
    is_still = (changed == 0) & (sums[0] < 3)  # of the nine cells around
    # Leaves and ripples differ from the background pixel by pixel, but not on average.
    is_restless = rms(sums[3:]) < _COHERENCE * (sums[1] + 9)
    is_marked = view.marked > 0

    outline = _outline(view, is_still, support)
    # A change with no outline either way, such as a patch of light, is replaced in its own time.
    evidence = _GHOST_RATE * jnp.maximum(outline - _GHOST, 0) + real(outline > _OBJECT)
    evidence += _SPECK_RATE * real(sums[2] < 2)  # a speck has too little outline to judge by
    rate = jnp.maximum(evidence / (jnp.minimum(support, _OLDEST) + 10), 1 / _PATIENCE)
    doubt = apart(lambda: jnp.where(is_marked & is_still, doubt + PERIOD * rate, doubt / 2), doubt)
    # If most of the view has changed and then holds still, there was a cut or the camera turned.
    differs = view.distance > 3 * noise + 2
    is_lost = real(differs).mean() > _LOST
    is_new = was_lost & (real(differs & is_still).mean() > _LOST)
    is_replaced = (doubt >= 1) | is_new
    sampled &= ~is_lost

    support = jnp.where(is_replaced, 1, support + PERIOD * real(~is_marked))
    settling = jnp.maximum(PERIOD * _GAIN, PERIOD / (support + PERIOD))
    gain = jnp.where(is_replaced, 1, settling * real(sampled & (is_restless | ~is_marked)))

    # Bounded both ways, so that the noise follows a median, which missed objects cannot inflate.
    change = jnp.clip(view.distance - noise, -noise / 2, noise / 2 + 1)
    under = jnp.where(is_restless, _RESTLESS_PACE, _COVERED_PACE * real(~is_still))
    pace = jnp.maximum(PERIOD * _GAIN, PERIOD / (real(seen) + PERIOD))
    noise += jnp.minimum(pace * jnp.where(is_marked, under, 1), 1) * change
    first = 0.7 * jnp.exp(jnp.log(view.distance + 0.1).mean())  # a noisy camera shows at once
    noise = jnp.where(seen <= PERIOD, jnp.maximum(noise, first), noise)
    return History(
        noise, support, doubt * real(~is_replaced), view.colours, is_lost & ~is_new
    ), gain


def _outline(view: View, is_still: jax.Array, support: jax.Array) -> jax.Array:
    """From -1 where the nearby outlines are edges in the frame, to 1 where in the background."""
    height, width = support.shape
    beside = bordered(
        jnp.stack([support * real(view.marked < 0.1), *view.colours, *view.background]), 2
    )
    inside = real(view.marked > 0.8) * jnp.where(is_still, 1, real(_MOVING_VOTE))

    def tally() -> jax.Array:
        weights, votes = [], []
        for row, column in (0, 2), (4, 2), (2, 0), (2, 4):
            clear, *there = beside[:, row : row + height, column : column + width]
            here = zip([*view.colours, *view.background], there, strict=True)
            steps = [abs(a - b) for a, b in here]
            frame, background = average(steps[: len(steps) // 2]), average(steps[len(steps) // 2 :])
            # A newer background has less say, or one mistake would spread over a whole object.
            weights.append(inside * jnp.minimum(clear / support, 1))
            votes.append(weights[-1] * (background - frame) / (background + frame + 5))
        return 4 * jnp.stack([average(votes), average(weights)])

    tallies = apart(tally, beside)
    votes, weights = blur(tallies, _NEAR) + _FAR_WEIGHT * blur(tallies, _FAR)
    return enlarge(votes / (weights + 0.5), 2)[:height, :width]
