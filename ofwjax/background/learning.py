"""Learn a low-rank background from a window of frames, by one Frank-Wolfe step.

The iterate is the matrix of the window's backgrounds, one frame a column, kept as `basis` times
the frames' coefficients. The loss is the squared error on pixels that look still, truncated so
that moving ones hardly pull.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ofwjax._scan import unfused
from ofwjax.linalg.products import dot, matmul
from ofwjax.linalg.reductions import safe_scale
from ofwjax.linalg.spectral import top_singular_triplet

RANK = 3
PERIOD = 8  # frames between steps
WINDOW = 4  # frames that a step learns from, evenly spaced over its period

_GAIN = 0.2  # the share of the exact line search's step that a settled model takes
_PULL = 0.02  # of a pixel that looks like motion
_NOISE_GAIN = 0.05
_RESTLESS_GAIN = 0.25
_PATIENCE = 300  # frames after which something that stopped is background
_MEMORY = 0.98  # of the coefficients' second moments, for each window
_SOME_ROWS = slice(None, None, 5)  # are enough to tell directions apart


class Model(NamedTuple):
    """The background of a frame is `coefficients[:-1] @ basis + coefficients[-1]`."""

    basis: jax.Array  # (RANK, channels, height, width), orthogonal, each of mean square 1
    coefficients: jax.Array  # the last frame's
    moments: jax.Array  # (RANK, RANK): how much each direction has been used lately
    noise: jax.Array  # (height, width): the usual distance from the background
    stalled: jax.Array  # (height, width): for how many frames it has looked like motion


class Window(NamedTuple):
    """Some of the frames since the last step."""

    frames: jax.Array  # (WINDOW, channels, height, width)
    masks: jax.Array
    coefficients: jax.Array


def render(basis: jax.Array, coefficients: jax.Array) -> jax.Array:
    """The backgrounds for coefficients (..., RANK + 1), as a sum that fuses, unlike a matmul."""
    weights = jnp.moveaxis(coefficients, -1, 0).reshape(
        RANK + 1, *coefficients.shape[:-1], *[1] * (basis.ndim - 1)
    )
    images = basis.reshape(RANK, *[1] * (coefficients.ndim - 1), *basis.shape[1:])
    return sum((weights[k] * images[k] for k in range(RANK)), weights[RANK])


def mean_square(channels: Iterable[jax.Array]) -> jax.Array:
    """The mean over the colours of their squares. Taken one by one, they fuse into one pass."""
    squares = [channel**2 for channel in channels]
    return sum(squares[1:], squares[0]) / len(squares)


def learn(model: Model, window: Window, seen: jax.Array, fraction: float) -> Model:
    """Update the model from a share of the window's pixels: each band of rows in its turn."""
    height = model.noise.shape[0]
    count = math.ceil(fraction * height)
    bands = math.ceil(height / count)
    first = jnp.minimum(seen // PERIOD % bands * count, height - count)

    # A band of whole rows is read in place, where scattered pixels would have to be copied.
    def sampled(image: jax.Array) -> jax.Array:
        return lax.dynamic_slice_in_dim(image, first, count, image.ndim - 2)

    def placed(image: jax.Array, part: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(image, part, first, image.ndim - 2)

    def apart(function: Callable[[], Any]) -> Any:
        return unfused(function, seen >= 0)

    basis, frames = sampled(model.basis), sampled(window.frames)
    colours = range(frames.shape[1])
    errors = (render(basis[:, c], window.coefficients) - _real(frames[:, c]) for c in colours)
    changes = (_real(frames[0, c]) - _real(frames[-1, c]) for c in colours)
    size, flicker = apart(lambda: [jnp.sqrt(mean_square(x)) for x in (errors, changes)])
    interval = PERIOD * height / count
    moving, noise, stalled = apart(
        lambda: [sampled(x) for x in (window.masks, model.noise, model.stalled)]
    )
    weight, noise, stalled = apart(
        lambda: _weigh(size, flicker, moving, noise, stalled, _real(seen), interval)
    )

    def gradient(rows: slice) -> list[jax.Array]:
        """One array for each frame, so that their mix takes one pass and none is stored."""
        each = zip(window.coefficients, frames[..., rows, :], weight[:, rows], strict=True)
        return [(render(basis[..., rows, :], mix) - _real(f)) * w[None] for mix, f, w in each]

    # The step adds `outer(left, image)`, the gradient's top rank-one part negated.
    left = top_singular_triplet(jnp.stack(gradient(_SOME_ROWS)).reshape(WINDOW, -1)).left
    image = apart(lambda: -sum(u * g for u, g in zip(left, gradient(slice(None)), strict=True)))
    value = jnp.sqrt(dot(image, image))
    # This ball holds every window of this rank whose pixels lie within 0 to 255.
    step = value / (255 * math.sqrt(RANK * window.frames.size))
    image = placed(jnp.zeros_like(model.basis[0]), image)
    scale = safe_scale(value / math.sqrt(image.size))
    model = _add_term(
        model, (1 - step) * window.coefficients[:, :RANK], image / scale, scale * left
    )
    return model._replace(noise=placed(model.noise, noise), stalled=placed(model.stalled, stalled))


def _weigh(
    size: jax.Array,
    flicker: jax.Array,
    moving: jax.Array,
    noise: jax.Array,
    stalled: jax.Array,
    seen: jax.Array,
    interval: float,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each error's weight in the loss, and the new noise and stall, for pixels seen this often."""
    stalled = jnp.where(_mean(_real(moving)) == 1, stalled + interval, 0)
    # What looks like motion for long is background after all. If it holds still, as where an
    # object of the first frame has left, it pulls with its whole error; if not, it is noise.
    steady = flicker < 0.25 * _mean(size) + noise
    settled = steady & (stalled > jnp.minimum(seen / 4, _PATIENCE))
    restless = ~steady & (stalled > jnp.clip(seen / 2, 3 * PERIOD, _PATIENCE))
    trust, youth = jnp.where(moving & ~restless[None], _PULL, 1.0), interval / (seen + interval)
    # Bounded both ways, so that the noise follows a median, which missed objects cannot inflate.
    usual = noise[None]
    change = _mean(trust * jnp.clip(size - usual, -usual / 2, usual / 2 + 0.5))
    noise += jnp.where(restless, _RESTLESS_GAIN, jnp.maximum(_NOISE_GAIN, youth)) * change
    weight = jnp.where(settled[None], 1, jnp.maximum(_GAIN, youth) * trust)
    return weight.astype(jnp.float32), noise.astype(jnp.float32), stalled


def _real(values: jax.Array) -> jax.Array:
    return values.astype(jnp.float32)


def _mean(frames: jax.Array) -> jax.Array:
    """The mean over the window, as a sum that fuses with what it sums."""
    return sum(jnp.unstack(frames)[1:], frames[0]) / WINDOW


def _add_term(model: Model, coefficients: jax.Array, image: jax.Array, weights: jax.Array) -> Model:
    """Add a rank-one term to the window's backgrounds, and keep the RANK most used directions."""
    # The part that all frames share corrects the main image, for earlier frames too.
    main = coefficients[:, 0]
    shared = (main * weights).sum() / ((main**2).sum() + WINDOW)
    old = [*model.basis, image]
    images = jnp.stack([x[:, _SOME_ROWS] for x in old]).reshape(RANK + 1, -1)
    mixing = jnp.eye(RANK + 1, dtype=jnp.float32).at[0, RANK].set(shared)
    coefficients = jnp.column_stack([coefficients, weights - shared * main])
    moments = _MEMORY * jnp.pad(model.moments, (0, 1)) + matmul(coefficients.T, coefficients)

    gram = matmul(images, images.T) / images.shape[1]
    root = jnp.linalg.cholesky(
        matmul(matmul(mixing, gram), mixing.T) + 1e-4 * jnp.eye(RANK + 1, dtype=jnp.float32)
    )
    use, directions = jnp.linalg.eigh(matmul(matmul(root.T, moments), root))
    use, directions = use[:0:-1], directions[:, :0:-1]
    rotation = matmul(jnp.linalg.solve(root.T, directions).T, mixing)
    basis: Any = sum(rotation[:, k, None, None, None] * old[k][None] for k in range(RANK + 1))
    latest = matmul(matmul(coefficients[-1], root), directions)
    return model._replace(
        basis=basis,
        coefficients=model.coefficients.at[:RANK].set(latest),
        moments=jnp.diag(jnp.maximum(use, 0)),
    )
