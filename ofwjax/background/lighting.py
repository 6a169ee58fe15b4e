"""How a frame's light differs from the still picture's: gains, offsets and low-rank patterns.

The patterns are learned by Online Frank-Wolfe. The iterate is a `LowRank` matrix with a row for
each of some recent frames, and a column for each colour of each cell. It completes those frames'
differences from the still picture, under a Huber loss on the cells where nothing moved.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from ofwjax import sets
from ofwjax.background.grid import apart, real, rms
from ofwjax.linalg.products import matmul
from ofwjax.linalg.reductions import safe_scale
from ofwjax.methods.line_search import ofw_line_search
from ofwjax.runners.rounds import Carry, OnlineProblem
from ofwjax.structured.low_rank import LowRank

PERIOD = 32  # frames between Frank-Wolfe steps
RANK = 3
WINDOW = 5  # frames in the matrix

_HUBER = 4.0  # grey levels
_RADIUS = 64.0  # grey levels, as a root mean square over a matrix of rank one
_PROBES = 300  # about this many cells are enough to fit a frame's light
_PRIOR = 30.0


class Patterns(NamedTuple):
    """The learner's carry, its window and which entries count, and the patterns as images.

    The images are the iterate's right factor times its weights. The carry's own copy is left out,
    as XLA would transpose it to and fro in every frame.
    """

    learner: Carry
    differences: jax.Array
    clear: jax.Array
    images: jax.Array


class Light(NamedTuple):
    """A frame's gain and offset in each colour, as (channels, 1, 1); and the patterns' weights."""

    gains: jax.Array
    offsets: jax.Array
    weights: jax.Array

    def shading(self, patterns: jax.Array) -> jax.Array:
        """Return what the offsets and the patterns add to each cell."""
        return sum((self.weights[k] * image for k, image in enumerate(patterns)), self.offsets)


def robust_loss(x: LowRank, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
    """The Huber loss of the window's differences, where they count. It is 1-smooth."""
    differences, clear = batch
    return jnp.sum(jnp.where(clear, optax.huber_loss(x.dense(), differences, delta=_HUBER), 0))


def _problem(shape: tuple[int, ...]) -> OnlineProblem:
    domain = sets.NuclearBall(_RADIUS * math.sqrt(math.prod(shape)), tolerance=0.05)
    return OnlineProblem(ofw_line_search(domain, smoothness=1.0), robust_loss)


def start(cells: jax.Array) -> tuple[Patterns, Light]:
    """Return no patterns, and the light of the still picture whose cells these are."""
    shape, ones = (WINDOW, cells.size), jnp.ones((len(cells), 1, 1), jnp.float32)
    x = LowRank.zeros(shape, RANK, jnp.float32)
    learner = Carry(x, _problem(shape).opt.init(x), jnp.int32(0))
    patterns = _stored(learner, jnp.zeros(shape, jnp.float32), jnp.zeros(shape, bool), cells.shape)
    return patterns, Light(ones, 0 * ones, 0 * x.weights)


def _stored(learner: Carry, differences: jax.Array, clear: jax.Array, shape: tuple) -> Patterns:
    x = learner.params
    images = (x.right.T * x.weights[:, None]).reshape(-1, *shape)
    return Patterns(learner._replace(params=replace(x, right=None)), differences, clear, images)


def _learner(patterns: Patterns) -> Carry:
    x = patterns.learner.params
    right = patterns.images.reshape(RANK + 1, -1) / safe_scale(x.weights)[:, None]
    return patterns.learner._replace(params=replace(x, right=right.T))


def learn(patterns: Patterns, differences: jax.Array, clear: jax.Array) -> Patterns:
    """Put a frame's differences in the window, in place of the oldest, and take a step."""
    t = patterns.learner.state.count
    rows = differences, jnp.broadcast_to(clear, differences.shape)
    batch = tuple(
        lax.dynamic_update_index_in_dim(matrix, row.ravel(), t % WINDOW, 0)
        for matrix, row in zip((patterns.differences, patterns.clear), rows, strict=True)
    )
    learner, _ = _problem(batch[0].shape).step(_learner(patterns), (t, batch))
    return _stored(learner, batch[0], batch[1], differences.shape)


def refit(
    light: Light, patterns: jax.Array, still: jax.Array, cells: jax.Array, marked: jax.Array
) -> tuple[Light, jax.Array]:
    """Fit the light of a frame's cells by reweighted least squares. Also return its typical error.

    It starts from the last frame's light, and nearly leaves out the cells that were `marked` there.
    """
    channels, count = len(cells), len(patterns)
    stride = max(round(math.sqrt(marked.size / _PROBES)), 1)

    def probes(image: jax.Array) -> jax.Array:
        return image[..., ::stride, ::stride].reshape(*image.shape[:-2], -1)

    shapes, plain, values, busy = apart(
        lambda: [*map(probes, (patterns, still, cells, marked))], cells
    )
    own, trust = jnp.eye(channels, dtype=jnp.float32)[..., None], 1 - 0.95 * busy
    design = jnp.concatenate([own * plain[None], own * jnp.ones_like(plain[None]), shapes])
    design = design.reshape(len(design), -1)
    is_gain, is_offset, is_pattern = real(np.repeat(np.eye(3), [channels, channels, count], 1))

    def improve(_: int, loop: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        fit = loop[0]
        errors = values - matmul(fit, design).reshape(values.shape)
        size = rms(errors)
        typical = jnp.exp(matmul(trust, jnp.log(size + 0.5)) / trust.sum())  # it ignores outliers
        weights = trust / (1 + (size / (2 * typical)) ** 2) ** 2
        weighted = design * apart(lambda: jnp.tile(weights, channels), size)[None]
        # A flat scene cannot tell a gain from an offset, so there the gain is drawn to 1.
        ridge = _PRIOR * typical**2 * is_pattern + weights.sum() * (is_gain + 1e-6 * is_offset)
        gram = matmul(weighted, design.T) + jnp.diag(ridge)
        slope = matmul(weighted, errors.ravel()) + ridge * (is_gain - fit)
        return fit + jnp.linalg.solve(gram, slope), typical

    first = jnp.concatenate([part.ravel() for part in light])
    fit, typical = lax.fori_loop(0, 2, improve, (first, real(0)))
    gains, offsets, weights = jnp.split(fit, [channels, 2 * channels])
    return Light(gains[:, None, None], offsets[:, None, None], weights), typical
