"""One frame's round: fit its lighting, mark what moves, and learn when a window is full."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ofwjax._scan import only_if, scan, unfused
from ofwjax.background.learning import (
    PERIOD,
    RANK,
    WINDOW,
    Model,
    Window,
    learn,
    mean_square,
    render,
)
from ofwjax.background.masks import clean_up
from ofwjax.linalg.products import matmul

_PROBES = 1024  # values of a frame that its lighting is fitted on
_FLOOR = 0.25  # of the threshold, in standard deviations of the scene
_SIGMAS = 4.0  # times the pixel's usual distance from the background
_FRAME_SIGMAS = 4.0  # times this frame's typical error


class State(NamedTuple):
    model: Model
    window: Window
    seen: jax.Array


def first_state(frame: jax.Array, fraction: float) -> State:
    """Take the whole first frame for the background, whatever `fraction` is learned from later."""
    image = jnp.moveaxis(frame, -1, 0).astype(jnp.float32)
    level = jnp.sqrt(jnp.mean(image**2))
    blank = jnp.zeros(image.shape[1:], jnp.float32)
    model = Model(
        jnp.zeros((RANK, *image.shape), jnp.float32).at[0].set(image / jnp.maximum(level, 1e-3)),
        jnp.zeros(RANK + 1, jnp.float32).at[0].set(level),
        jnp.zeros((RANK, RANK), jnp.float32),
        blank + 3,
        blank,
    )
    window = Window(
        jnp.zeros((WINDOW, *image.shape), jnp.uint8),
        jnp.zeros((WINDOW, *blank.shape), bool),
        jnp.zeros((WINDOW, RANK + 1), jnp.float32),
    )
    return State(model, window, jnp.int32(0))


def _probes(images: jax.Array) -> jax.Array:
    """Evenly scattered values of images (..., channels, height, width)."""
    shape = images.shape[-3:]
    positions = np.sort(np.arange(_PROBES) * 0.6180339887 % 1 * np.prod(shape)).astype(np.int32)
    return images[..., *np.unravel_index(positions, shape)].astype(jnp.float32)


def _fit_lighting(model: Model, basis: jax.Array, values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The frame's coefficients, by reweighted least squares, and its typical error."""
    design = jnp.concatenate([basis, jnp.ones((1, _PROBES), jnp.float32)])
    # A direction that has hardly been used may hardly change, whatever a passing object suggests.
    ridge = jnp.diag(jnp.append(1e-3 + 100 / (jnp.diag(model.moments) + 1), 1e-1).at[0].set(1e-3))

    def refit(_: int, fit: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        error = values - matmul(fit[0], design)
        typical = jnp.exp(jnp.log(jnp.abs(error) + 0.5).mean())  # barely moved by outliers
        weighted = design / (1 + (error[None] / (3 * typical)) ** 2) ** 2
        gram = (weighted[:, None] * design[None]).sum(-1)
        return fit[0] + jnp.linalg.solve(gram + ridge, matmul(weighted, error)), typical

    return lax.fori_loop(0, 3, refit, (model.coefficients, jnp.float32(0)))


def play_frames(
    fraction: float, state: State, frames: jax.Array, stop: jax.Array
) -> tuple[State, jax.Array]:
    """The masks of the first `stop` frames of (frames, height, width, channels)."""

    def play(state: State, frame: jax.Array) -> tuple[State, jax.Array]:
        model, window, seen = state
        true, slot = seen >= 0, seen % PERIOD * WINDOW // PERIOD
        channels = unfused(lambda: [frame[..., c] for c in range(frame.shape[-1])], true)
        frames = window.frames
        for c, channel in enumerate(channels):
            frames = lax.dynamic_update_slice(
                frames, channel[None, None], (slot, *jnp.int32([c, 0, 0]))
            )

        basis, values = _probes(model.basis), _probes(jnp.moveaxis(frame, -1, 0))
        coefficients, typical = _fit_lighting(model, basis, values)
        floor = jnp.maximum(_FLOOR * render(basis, coefficients).std(), _FRAME_SIGMAS * typical)

        def differs() -> jax.Array:
            errors = (
                x.astype(jnp.float32) - render(model.basis[:, c], coefficients)
                for c, x in enumerate(channels)
            )
            threshold = jnp.maximum(floor, _SIGMAS * model.noise)
            return mean_square(errors) > threshold**2

        mask = clean_up(unfused(differs, true))
        window = Window(
            frames,
            lax.dynamic_update_index_in_dim(window.masks, mask, slot, 0),
            lax.dynamic_update_index_in_dim(window.coefficients, coefficients, slot, 0),
        )
        model = only_if(
            (seen + 1) % PERIOD == 0,
            lambda model: learn(model, window, seen + 1, fraction),
            model._replace(coefficients=coefficients),
        )
        return State(model, window, seen + 1), mask

    return scan(play, state, frames, stop)


def background(state: State) -> jax.Array:
    """The last frame's background, as (channels, height, width)."""
    return render(state.model.basis, state.model.coefficients)
