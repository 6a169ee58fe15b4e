"""The video model of Kalhan et al., for reproducing the paper. It finds little of the motion.

The paper gives no radius, step or threshold, and does not say how frames form the matrix. Here each
grey frame is the matrix, and the radius is half the nuclear norm of the first loss's minimiser.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ofwjax import estimators, sets
from ofwjax._scan import scan
from ofwjax._tree import PyTree
from ofwjax.background.detection import Settings
from ofwjax.background.masks import clean_up
from ofwjax.methods.ofw import ofw, ofw_inexact
from ofwjax.runners.rounds import Carry, OnlineProblem

BRIGHTEN = 1.5  # the loss's minimiser is two thirds of the frame

_HORIZON = 1700  # the paper's video; it sets the theorem's step
_THRESHOLD = 40.0


class State(NamedTuple):
    radius: jax.Array
    carry: Carry


def loss(x: jax.Array, frame: jax.Array) -> jax.Array:
    """`|frame - x|^2 + |x|^2 / 2`."""
    return jnp.sum((frame.astype(x.dtype) - x) ** 2 + x**2 / 2)


def default_radius(frame: PyTree) -> jax.Array:
    """Half the nuclear norm of the minimiser of a grey frame's loss."""
    return jnp.linalg.norm(jnp.asarray(frame, jnp.float32) / BRIGHTEN, "nuc") / 2


def _problem(radius: jax.Array, fraction: float) -> OnlineProblem:
    domain = sets.NuclearBall(radius)
    if fraction == 1:
        return OnlineProblem(ofw(domain, horizon=_HORIZON), loss)
    sampling = estimators.random_entries(fraction)
    return OnlineProblem(
        ofw_inexact(domain, horizon=_HORIZON), loss, sampling, {}, jax.random.key(0)
    )


def _grey(frame: jax.Array) -> jax.Array:
    return frame.astype(jnp.float32).mean(-1)


def first_state(settings: Settings, frame: jax.Array) -> State:
    """Start from zero."""
    radius = default_radius(jnp.maximum(_grey(frame), 1))
    start = jnp.zeros(frame.shape[:2], jnp.float32)
    learner = _problem(radius, settings.fraction).opt.init(start)
    return State(radius, Carry(start, learner, jnp.int32(0)))


def play_frames(
    settings: Settings, state: State, frames: jax.Array, stop: jax.Array
) -> tuple[State, jax.Array]:
    """The masks of the first `stop` frames."""

    def play(carry: Carry, frame: jax.Array) -> tuple[Carry, jax.Array]:
        distance = jnp.abs(_grey(frame) - BRIGHTEN * carry.params)
        problem = _problem(state.radius, settings.fraction)
        carry, _ = problem.step(carry, (carry.good_rounds, _grey(frame)))
        return carry, clean_up(distance > _THRESHOLD / settings.sensitivity)

    carry, masks = scan(play, state.carry, frames, stop)
    return State(state.radius, carry), masks


def background(state: State) -> jax.Array:
    """The iterate with its darkening undone, as one channel."""
    return BRIGHTEN * state.carry.params[None]
