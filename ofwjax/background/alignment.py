"""How far a shaking camera has moved, by phase correlation."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ofwjax.background.grid import pool, real
from ofwjax.linalg.products import matmul

_REACH = 1 / 8  # of the frame's sides
_BETTER = 0.9  # a shift is believed if it leaves this share of the error in five ninths of a frame
_OUTLIER = 30.0  # grey levels


def find_shift(image: jax.Array, still: jax.Array) -> jax.Array:
    """Return the rows and columns by which a grey still picture must move to match the image."""
    now, before = pool(image, 2), pool(still, 2)
    taper = real(np.outer(*(np.hanning(side + 2)[1:-1] ** 0.5 for side in now.shape)))
    spectra = [jnp.fft.rfft2((grey - grey.mean()) * taper) for grey in (now, before)]
    cross = spectra[0] * spectra[1].conj()
    # Whitening only halfway keeps a blurred frame's noise from deciding.
    peaks = jnp.fft.irfft2(cross * lax.rsqrt(abs(cross) + 1e-3).astype(cross.dtype), now.shape)
    sides = np.array(now.shape, np.int32)
    near = [abs(np.fft.fftfreq(side)) <= _REACH for side in now.shape]
    best = jnp.where(np.outer(*near), peaks, -jnp.inf).argmax()
    top = jnp.int32(jnp.unravel_index(best, now.shape))

    def fraction(step: np.ndarray) -> jax.Array:
        """Where the parabola through the peak and its two neighbours is highest."""
        low, middle, high = (peaks[*(top + k * step) % sides] for k in (-1, 0, 1))
        return jnp.clip((high - low) / (2 * (2 * middle - low - high) + 1e-9), -0.5, 0.5)

    whole = (top + sides // 2) % sides - sides // 2
    exact = real(whole) + jnp.stack([fraction(step) for step in np.eye(2, dtype=np.int32)])
    shift = jnp.round(2 * exact).astype(jnp.int32)

    def error(shift: jax.Array) -> jax.Array:
        difference = image - jnp.roll(still, shift, (0, 1))
        difference -= jnp.roll(difference, (3, 3), (0, 1))  # a change of light is smooth
        return matmul(thirds[0], matmul(jnp.minimum(abs(difference), _OUTLIER), thirds[1].T))

    # An object on a plain ground would also give a peak, but only where it is.
    thirds = [real(np.arange(side) * 3 // side == np.arange(3)[:, None]) for side in image.shape]
    improved = error(shift) < _BETTER * error(0 * shift)
    return jnp.where(improved.sum() >= 5, shift, 0)


def moved(image: jax.Array, shift: jax.Array, fill: jax.Array | float) -> jax.Array:
    """Return the image shifted along its last two axes, with `fill` where that uncovers it."""
    rows, columns = (
        ((source := jnp.arange(side) - by) >= 0) & (source < side)
        for side, by in zip(image.shape[-2:], shift, strict=True)
    )
    inside = jnp.broadcast_to(rows[:, None] & columns[None], image.shape)
    return jnp.where(inside, jnp.roll(image, shift, (-2, -1)), fill)
