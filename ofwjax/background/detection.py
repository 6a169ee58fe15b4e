"""One frame's round: align the background, fit its light, mark what differs, and learn."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ofwjax._scan import only_if, scan
from ofwjax.background import alignment, learning, lighting, marking, resolution, still
from ofwjax.background.grid import apart, average, pool, real
from ofwjax.background.lighting import Light
from ofwjax.background.still import Frame
from ofwjax.linalg import noise
from ofwjax.linalg.trees import select

_SHAKEN = 1.5  # times the usual error, from which the camera may have moved
_OUTLIER = 10.0  # grey levels, past which an error counts no more
_ALERT = 50  # frames for which a camera that has moved is watched


class Settings(NamedTuple):
    """What a user's options come to. `scale` is the side of the model's pixels."""

    fraction: float
    sensitivity: float
    scale: int


class State(NamedTuple):
    """What passes from one frame to the next.

    Attributes:
        marked: The share of each cell that the last mask marked.
        usual_error: The frames' typical error, over the last few dozen.
        alert: The frames for which the camera's shift is still to be measured.
    """

    still: Frame
    patterns: lighting.Patterns
    light: Light
    history: learning.History
    marked: jax.Array
    usual_error: jax.Array
    alert: jax.Array
    seen: jax.Array


def first_state(settings: Settings, frame: jax.Array) -> State:
    """Take the whole first frame for the background."""
    first = jax.tree.map(real, Frame.of(frame, settings.scale))
    parts = *lighting.start(first.cells), learning.start(first.cells)
    return State(first, *parts, 0 * first.cells[0], real(0), jnp.int32(0), jnp.int32(0))


def settled(state: State) -> State:
    """The state at the start of a second pass, which trusts the background of the first."""
    return state._replace(history=learning.settled(state.history))


def play_frames(
    settings: Settings, state: State, frames: jax.Array, stop: jax.Array
) -> tuple[State, jax.Array]:
    """The masks of the first `stop` frames of (frames, height, width, channels)."""

    def play(state: State, given: jax.Array) -> tuple[State, jax.Array]:
        frame = Frame.of(given, settings.scale)
        state = _follow_camera(state, frame)
        cells = state.still.cells, frame.cells
        light, error = lighting.refit(state.light, state.patterns.images, *cells, state.marked)
        shading = apart(lambda: light.shading(state.patterns.images), frame.cells)
        background = light.gains * state.still.cells + shading
        limits = marking.thresholds(state.history.noise, error, average(background), state.marked)
        lit = still.Background.of(state.still, light, shading)
        mask = marking.mark(frame, lit, limits / settings.sensitivity)
        state = state._replace(light=light, marked=pool(mask), seen=state.seen + 1)
        mask = resolution.enlarge(mask, settings.scale)[: len(given), : given.shape[1]]
        return _learn(settings, state, frame, shading), mask > 0

    return scan(play, state, frames, stop)


def _follow_camera(state: State, frame: Frame) -> State:
    """Move the still picture with the camera. The search is made only when that is likely."""
    light = state.light
    errors = frame.cells - light.gains * state.still.cells - light.offsets
    error = jnp.sum(jnp.minimum(abs(average(errors)), _OUTLIER) * (1 - state.marked))
    error /= jnp.sum(1 - state.marked) + 1
    shift = lax.cond(
        (state.alert > 0) | (error > _SHAKEN * state.usual_error + 0.1),
        lambda: alignment.find_shift(
            average(map(real, frame.pixels)), light.gains.mean() * average(state.still.pixels)
        ),
        lambda: jnp.zeros(2, jnp.int32),
    )
    pace = jnp.maximum(1 / real(state.seen + 1), 0.05)
    return state._replace(
        still=only_if(shift.any(), lambda old: still.moved(old, frame, light, shift), state.still),
        usual_error=state.usual_error + pace * (error - state.usual_error),
        alert=jnp.where(shift.any(), _ALERT, jnp.maximum(state.alert - 1, 0)),
    )


def _learn(settings: Settings, state: State, frame: Frame, shading: jax.Array) -> State:
    """Update the still picture and the patterns of light, each when its turn has come."""
    marked, seen = state.marked, state.seen

    def sampled() -> jax.Array:
        return noise.uniform(seen, marked.shape) < settings.fraction

    def learn_still(old: tuple[Frame, learning.History, Light]) -> tuple:
        picture, history, light = old
        distances = still.Background.of(picture, light, shading).distances(frame)
        view = learning.View(frame.cells, light.gains * picture.cells + shading, distances, marked)
        history, share = apart(lambda: learning.update(history, view, seen, sampled()), distances)
        plain = Light(0 * light.gains + 1, 0 * light.offsets, 0 * light.weights)
        afresh = learning.start(frame.cells), plain, 0 * shading, 0 * share + 1
        is_stale = still.is_too_dark(picture, frame)
        history, light, shade, share = select(is_stale, afresh, (history, light, shading, share))
        return still.learn(picture, frame, light, shade, share), history, light

    def learn_patterns(old: tuple[lighting.Patterns, Light]) -> tuple:
        patterns, light = old
        differences = frame.cells - light.gains * picture.cells - light.offsets
        patterns = lighting.learn(patterns, differences, sampled() & (marked == 0))
        return patterns, light._replace(weights=0 * light.weights)

    old = state.still, state.history, state.light
    picture, history, light = only_if(seen % learning.PERIOD == 0, learn_still, old)
    patterns, light = only_if(seen % lighting.PERIOD == 3, learn_patterns, (state.patterns, light))
    return state._replace(still=picture, patterns=patterns, light=light, history=history)


def background(state: State) -> jax.Array:
    """The last frame's background, as (channels, height, width), to a whole number of cells."""
    return still.picture(state.still, state.light, state.light.shading(state.patterns.images))
