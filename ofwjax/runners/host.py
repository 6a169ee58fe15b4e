"""Moving pytrees between the device and the host."""

import math
from typing import Any

import jax
import numpy as np

from ofwjax._context import at_top_level
from ofwjax._tree import PyTree, is_key

_LARGE = 2**20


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


def to_device(tree: PyTree) -> PyTree:
    """The tree with its large NumPy arrays on the device.

    JAX's own copy on the CPU takes longer than a whole horizon of cheap rounds, as it faults in
    one small page after another. NumPy's buffers have large pages.
    """

    def place(leaf: Any) -> Any:
        if not (isinstance(leaf, np.ndarray) and leaf.nbytes >= _LARGE and at_top_level()):
            return leaf
        copy = aligned_empty(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype))
        np.copyto(copy, leaf, "unsafe")
        return jax.device_put(copy, may_alias=True)

    return jax.tree.map(place, tree)
