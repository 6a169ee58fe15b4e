"""Cheap random numbers for start vectors and sampling masks.

One hash of (seed, position) fuses into the loop that uses it. On the CPU, `jax.random` would cost
more than the rest of the round.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from ofwjax._tree import Scalar


def mix(bits: jax.Array) -> jax.Array:
    """Scramble 32 bits, with the constants of MurmurHash3's finaliser."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return bits ^ (bits >> 16)


def uniform(seed: Scalar, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32) -> jax.Array:
    """Numbers uniform on (0, 1), the same in every dtype and on every backend."""
    offset = mix(jnp.asarray(seed).astype(jnp.uint32) + np.uint32(0x9E3779B9))
    positions = lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)
    bits = mix((positions * np.uint32(0x9E3779B9) + offset) ^ (offset >> 7))
    return (((bits >> 8) | 1).astype(jnp.int32).astype(jnp.float32) * 2.0**-24).astype(dtype)


def fingerprint(array: jax.Array) -> jax.Array:
    """A seed that changes with the pattern of an array's entries, but not with their scale."""
    entries = lax.stop_gradient(array).real.ravel()
    rises = entries[1:] > entries[:-1]
    return jnp.sum(jnp.where(rises, mix(lax.iota(jnp.uint32, rises.size) + 1), 0), dtype=jnp.uint32)
