"""Pytree and dtype helpers."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

type PyTree = Any
type Scalar = Any  # a Python number, or a 0-d array that may be traced


_WIDE = (np.float64, np.complex64, np.complex128)
_BOXED = (jax.tree_util.GetAttrKey("value"),)


def static(**options: Any) -> Any:
    """Mark a field of a `pytree_class` as part of its structure rather than a leaf."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree_class[T](cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass and a pytree.

    Unflattening skips `__post_init__`, because JAX rebuilds pytrees around tracers, axis numbers
    and placeholders that no validation would accept.
    """
    dataclasses.dataclass(frozen=True, eq=False)(cls)
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    fixed = [field.name for field in fields if field.metadata.get("static")]
    leaves = [field.name for field in fields if field.name not in fixed]

    def flatten(node: T) -> tuple[list[Any], tuple[Any, ...]]:
        value = vars(node).__getitem__
        return list(map(value, leaves)), tuple(map(value, fixed))

    def flatten_with_keys(node: T) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        children, structure = flatten(node)
        return list(zip(map(jax.tree_util.GetAttrKey, leaves), children, strict=True)), structure

    def unflatten(structure: tuple[Any, ...], children: Any) -> T:
        node = object.__new__(cls)
        vars(node).update(zip(fixed + leaves, (*structure, *children), strict=True))
        return node

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls


def is_traced(tree: PyTree) -> bool:
    """Whether any leaf's value is unknown until the compiled code runs."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_same(a: PyTree, b: PyTree) -> bool:
    """Whether two trees have the very same objects as their leaves."""
    return list(map(id, jax.tree.leaves(a))) == list(map(id, jax.tree.leaves(b)))


def children(node: PyTree) -> list[tuple[jax.tree_util.KeyPath, Any]]:
    """The nodes one level down, with their keys. A leaf is its own child, with no key."""
    return jax.tree.leaves_with_path(node, is_leaf=lambda other: other is not node)


def path_of(keys: jax.tree_util.KeyPath) -> str:
    """A leaf's keys joined by "/", without the attribute in which a box holds it."""
    return jax.tree_util.keystr(
        keys[:-1] if keys[-1:] == _BOXED else keys, simple=True, separator="/"
    )


def unboxed(tree: PyTree, keep: Callable[[Any], bool] = lambda node: False) -> PyTree:
    """The tree, with each box replaced by its contents, outside the nodes to `keep`.

    A box is a node with one child, `value`. Flax NNX gives `init` its params in such boxes, and
    `update` the same params without them.
    """

    def is_box(node: PyTree) -> bool:
        return not keep(node) and [keys for keys, _ in children(node)] == [_BOXED]

    def contents(node: PyTree) -> PyTree:
        return children(node)[0][1] if is_box(node) else node

    return jax.tree.map(contents, tree, is_leaf=lambda node: keep(node) or is_box(node))


def is_key(leaf: Any) -> bool:
    """Whether a leaf holds typed PRNG keys, which NumPy cannot."""
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def working_dtype(*arrays: Any) -> np.dtype:
    """The dtype to compute in: that of the arrays, and at least float32."""
    dtypes = (jnp.result_type(array) for array in arrays)
    return np.result_type(np.float32, *(d for d in dtypes if d in _WIDE))


def promote(*arrays: Any) -> list[jax.Array]:
    """The arrays in their common working dtype."""
    dtype = working_dtype(*arrays)
    return [jnp.asarray(array, dtype) for array in arrays]


def inexact(dtype: Any) -> np.dtype:
    """`dtype` if it is floating or complex, else the default float."""
    return jnp.result_type(dtype if jnp.issubdtype(dtype, jnp.inexact) else float)


def as_float(value: Any) -> jax.Array:
    """The value as an array, which is floating even if it was an integer."""
    value = jnp.asarray(value)
    return value if jnp.issubdtype(value.dtype, jnp.inexact) else value.astype(float)


def widen(tree: PyTree) -> PyTree:
    """Cast each leaf to its working dtype."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, working_dtype(leaf)), tree)


def wide_zeros(like: PyTree) -> PyTree:
    """Zeros in each leaf's working dtype. Computed from the leaf, so they are sharded like it."""
    return jax.tree.map(lambda leaf: leaf - leaf, widen(like))


def cast_like(tree: PyTree, like: PyTree) -> PyTree:
    """Cast each leaf to the (inexact) dtype of the matching leaf of `like`."""
    return jax.tree.map(lambda a, b: jnp.asarray(a, inexact(jnp.result_type(b))), tree, like)


def keep_dtypes(new: PyTree, old: PyTree) -> PyTree:
    """`new` in the dtypes of `old`. Some optax states change dtype, which a loop does not allow."""
    return jax.tree.map(
        lambda a, b: a if is_key(a) else jax.lax.convert_element_type(a, b.dtype), new, old
    )


def real_like(scalar: Scalar, like: Any) -> jax.Array:
    """`scalar` in the real dtype of `like`, so that multiplying the two promotes neither."""
    return jnp.asarray(scalar, jnp.finfo(like.dtype).dtype)


def ravel(tree: PyTree) -> tuple[jax.Array, Callable[[jax.Array], PyTree]]:
    """The tree as one vector in its working dtype, and the function that undoes that."""
    leaves, structure = jax.tree.flatten(tree)
    dtype = working_dtype(*leaves)
    vector = jnp.concatenate([jnp.asarray(leaf, dtype).ravel() for leaf in leaves])

    def unravel(vector: jax.Array) -> PyTree:
        pieces = jnp.split(vector, np.cumsum([jnp.size(leaf) for leaf in leaves[:-1]], dtype=int))
        shaped = (p.reshape(jnp.shape(leaf)) for p, leaf in zip(pieces, leaves, strict=True))
        return cast_like(jax.tree.unflatten(structure, shaped), tree)

    return vector, unravel


def size(tree: PyTree) -> int:
    """The number of entries in the tree."""
    return sum(math.prod(np.shape(leaf)) for leaf in jax.tree.leaves(tree))


def is_structured(node: PyTree) -> bool:
    """Whether a node of a pytree stands for an array, which its `dense()` gives."""
    return callable(getattr(type(node), "dense", None))


def dense(tree: PyTree) -> PyTree:
    """The tree with each structured node replaced by its array."""
    return jax.tree.map(lambda x: x.dense() if is_structured(x) else x, tree, is_leaf=is_structured)


def padded(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The array with zeros after its end, on each axis on which it is shorter than `shape`."""
    widths = [(0, max(new - old, 0)) for old, new in zip(np.shape(array), shape, strict=True)]
    return jnp.pad(array, widths) if any(after for _, after in widths) else array


def padded_like(tree: PyTree, like: PyTree) -> PyTree:
    """The tree, with each leaf `padded` to the shape of that in `like`."""
    return jax.tree.map(lambda leaf, other: padded(leaf, other.shape), tree, like)


def as_array(leaf: PyTree) -> jax.Array:
    """An array that is not weakly typed, so that a result can be fed back without compiling."""
    if isinstance(leaf, jax.Array) and not leaf.weak_type:
        return leaf
    return jnp.asarray(leaf, jnp.result_type(leaf))
