"""Steps that the params' dtype would round away.

A step smaller than the spacing of the params is lost on the large entries and kept on the small
ones, which walks the iterate out of its set. Carrying what was lost into the next round stops that.
Where the steps are not known in advance to be small, the state has no room for it, and a small step
is rounded without bias instead.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from ofwjax._tree import PyTree, wide_zeros, widen
from ofwjax.linalg import noise
from ofwjax.methods.rates import Rate

# Below this step, float32 can stall more than 1e-4 of the radius away from a vertex.
FINE_STEP = 5e-4
_GOLDEN = np.uint32(0x9E3779B9)  # 2^32 over the golden ratio


def is_fine(step_size: Rate) -> bool | None:
    """Whether a step is small enough for float32 to lose; None unless it is a plain float."""
    return bool(0 < step_size < FINE_STEP) if isinstance(step_size, float | np.floating) else None


def init_remainder(params: PyTree, fine_steps: bool) -> PyTree | None:
    """Zeros if these params need a remainder, else None: it costs a pass over them each round."""
    if not jax.tree.leaves(params):  # tells `optax.tree.map_params` that this is like the params
        return params
    bits = min(jnp.finfo(jnp.result_type(leaf)).bits for leaf in jax.tree.leaves(params))
    needed = bits < 32 or (bits == 32 and fine_steps)
    return wide_zeros(params) if needed else None


def position(params: PyTree, remainder: PyTree | None) -> PyTree:
    """The params in their working dtype, with what rounding has dropped from them."""
    return widen(params) if remainder is None else optax.tree.add(widen(params), remainder)


def dither(move: jax.Array, x: jax.Array, step_size: jax.Array, count: jax.Array) -> jax.Array:
    """For a fine step, the move plus an offset that makes `x + move` round fairly.

    The offset is under half of each entry's spacing. It follows the multiples of the golden ratio,
    so over any stretch of rounds it is spread evenly, and the rounding errors cancel.
    """
    if x.dtype != jnp.float32:
        return move
    phase = count.astype(jnp.uint32) * _GOLDEN >> 8
    share = phase.astype(jnp.int32).astype(jnp.float32) * 2.0**-24 - 0.5
    share = jnp.where(step_size < FINE_STEP, share, 0) * 2.0**-23
    exponent = lax.bitcast_convert_type(lax.stop_gradient(x), jnp.int32) & 0x7F800000
    offset = share * lax.bitcast_convert_type(exponent, jnp.float32)
    # Below a power of two the spacing halves, so an offset that reversed the move could trap it.
    # The factor keeps the product from underflowing, and costs less than taking a sign.
    return move + jnp.where((move + offset) * (move * 2.0**100) > 0, offset, 0)


def at_random(move: jax.Array, x: jax.Array, count: jax.Array) -> jax.Array:
    """The move to one of the two numbers of x's narrow dtype around `x + move`, without bias.

    Each entry's offset is a hash of the round and its own bits. A shared one would round all
    entries the same way, and add a matrix of large spectral norm.
    """
    wide = x.astype(jnp.float32)
    target = lax.stop_gradient(wide + move)
    bits = lax.bitcast_convert_type(target, jnp.uint32)
    dropped = 23 - jnp.finfo(x.dtype).nmant
    offset = noise.mix(bits + count.astype(jnp.uint32) * _GOLDEN) >> (32 - dropped)
    rounded = lax.bitcast_convert_type((bits + offset) >> dropped << dropped, jnp.float32)
    return (move + lax.stop_gradient(rounded - wide - move)).astype(x.dtype)


def lost_in_rounding(move: jax.Array, x: jax.Array) -> jax.Array:
    """The part of `move` that is lost when it is cast to the dtype of `x` and added to it."""

    def rounded(value: jax.Array) -> jax.Array:
        if value.dtype == x.dtype:
            return value
        # XLA removes a pair of casts, but keeps this.
        return lax.reduce_precision(value, exponent_bits=8, mantissa_bits=jnp.finfo(x.dtype).nmant)

    wide = x.astype(move.dtype)
    return move - (rounded(wide + rounded(move)) - wide)
