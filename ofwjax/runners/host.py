"""Moving pytrees between the device and the host."""

import math
from typing import Any

import jax
import numpy as np

from ofwjax._tree import PyTree, is_key


def to_host(tree: PyTree) -> PyTree:
    """The tree as NumPy arrays, with PRNG keys as their bits."""
    return jax.tree.map(lambda x: np.asarray(jax.random.key_data(x) if is_key(x) else x), tree)


def from_host(array: Any, like: Any) -> Any:
    """Undo `to_host` for one leaf."""
    return jax.random.wrap_key_data(array, dtype=like.dtype) if is_key(like) else array


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An array that XLA's CPU backend can adopt without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(size + 64, np.uint8)
    return buffer[-buffer.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
