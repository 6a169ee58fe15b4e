"""What each array of a network is, judged by its path, its shape and its layer's bias.

The conventions are those of Flax (Linen and NNX), Haiku and Equinox, with or without leading axes
that stack several layers.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import GetAttrKey, KeyPath

from ofwjax._tree import PyTree, children, path_of
from ofwjax.sets.each_matrix import Axes

_VECTOR = re.compile(r"b|(.*_)?(bias|scale|offset|gain|gamma|beta)(_.*)?|.*norm\d*|ln(_?\d+|_f)?")
_NORM_LAYER = re.compile(r"norm|\bln(\b|_|\d)")
_BIAS_OF = {"kernel": "bias", "weight": "bias", "w": "b", "W": "b"}
_PROJECTION = re.compile(r"\b(w_?)?(query|key|value|q|k|v|qkv|kv)(\b|_)")
_MERGE = re.compile(r"\b(w_?)?(out|o)(\b|_)")


class Layout(NamedTuple):
    """One array of the params.

    Attributes:
        path: Its keys, joined by "/".
        shape: Its shape.
        kind: A "vector" (a bias or a scale), a "table" (one embedding in each row), the "kernel" of
            a layer, or a "matrix" that could be either of the last two.
        axes: How it is read as matrices; None for a vector.
    """

    path: str
    shape: tuple[int, ...]
    kind: Literal["vector", "table", "kernel", "matrix"]
    axes: Axes | None


def matching(name: str, paths: list[str], argument: str) -> list[str]:
    """Return the paths that contain the name nearest to their root, or raise if none has it.

    So "head" is not found in "block/multihead" if there is an "lm_head", nor "Dense_1" in
    "Dense_10".
    """
    pattern = re.compile(re.escape(name) + (r"(?!\d)" if name[-1:].isdigit() else ""))
    found = {path: match for path in paths if name and (match := pattern.search(path))}
    if not found:
        raise ValueError(f"{argument} names {name!r}, which is in none of these paths: {paths}.")
    depths = {path: path.count("/", 0, match.start()) for path, match in found.items()}
    return [path for path, depth in depths.items() if depth == min(depths.values())]


def read_layouts(params: PyTree, axes: Mapping[str, Mapping[str, Any]]) -> list[Layout]:
    """Return the layout of each leaf. `axes` gives the arguments of `EachMatrix` for some paths."""
    leaves = list(_with_owners(params))
    shapes = {path_of(keys): jnp.shape(leaf) for keys, _, leaf in leaves}
    given = {path: axes[name] for name in axes for path in matching(name, [*shapes], "axes")}

    def layout(keys: KeyPath, owner: str, shape: tuple[int, ...]) -> Layout:
        path = path_of(keys)
        parent, slash, name = path.rpartition("/")
        bias = shapes.get(parent + slash + _BIAS_OF[name]) if name in _BIAS_OF else None
        layer = f"{parent.rpartition('/')[2]} {owner}".lower()
        if len(shape) < 2 or _VECTOR.fullmatch(name.lower()) or bias == shape:
            return Layout(path, shape, "vector", None)
        if path in given:
            return Layout(path, shape, "kernel", Axes.of(shape, **given[path]))
        if name == "weight" and _NORM_LAYER.search(layer):
            return Layout(path, shape, "vector", None)
        if name in ("embedding", "embeddings") or "embedding" in owner.lower().split():
            return Layout(path, shape, "table", Axes.of(shape))
        transposed = bool(keys) and isinstance(keys[-1], GetAttrKey) and name.startswith("weight")
        read = _outputs_first if transposed else _outputs_last
        kind = "kernel" if transposed or bias or name == "kernel" else "matrix"
        return Layout(path, shape, kind, read(shape, f"{layer} {name.lower()}", bias))  # type: ignore[arg-type]

    return [layout(keys, owner, jnp.shape(leaf)) for keys, owner, leaf in leaves]


def _with_owners(node: PyTree, keys: KeyPath = ()) -> Iterator[tuple[KeyPath, str, Any]]:
    """Each leaf, with its keys and the names of its parent's classes, which Equinox preserves."""
    owner = " ".join(cls.__name__ for cls in type(node).__mro__)
    for key, child in children(node):
        if jax.tree_util.all_leaves([child]):
            yield keys + key, owner, child
        else:
            yield from _with_owners(child, keys + key)


def _outputs_first(shape: tuple[int, ...], names: str, bias: tuple[int, ...] | None) -> Axes:
    """Equinox's (layers..., out, in, window...)."""
    window = re.search(r"conv(?:transpose)?(\d)d", names)
    # A convolution's bias has an axis of length 1 for each axis of its window.
    stacked = len(shape) - 2 - int(window[1]) if window else len(shape) - 2
    if not window and "conv" in names:
        stacked = max((k for k, n in enumerate(bias or ()) if n > 1), default=0)
    return Axes.of(shape, range(stacked), out_axis=stacked)


def _outputs_last(shape: tuple[int, ...], names: str, bias: tuple[int, ...] | None) -> Axes:
    """Flax's (layers..., in..., out...), where a bias has the shape (layers..., out...)."""
    rank = len(shape)

    def reading(stacked: int, outputs: int) -> Axes:
        return Axes.of(shape, range(stacked), out_axis=range(rank - outputs, rank))

    def aspect(axes: Axes) -> float:
        _, inputs, outputs = axes.sizes(shape)
        return abs(math.log(max(inputs, 1) / max(outputs, 1)))

    if rank > 2 and _PROJECTION.search(names):  # (in, heads, dim), or a stack of dense kernels
        likely = sorted([reading(rank - 3, 2), reading(rank - 2, 1)], key=aspect)
    elif rank > 2 and _MERGE.search(names):  # (heads, dim, out), or such a stack
        likely = sorted([reading(rank - 3, 1), reading(rank - 2, 1)], key=aspect)
    elif rank > 3 and shape[-4] == shape[-3] and (shape[-3] % 2 or "conv" in names):
        likely = [reading(int(rank > 4 and shape[-5] != shape[-4]), 1)]
    else:
        likely = [reading(0 if "conv" in names else rank - 2, 1)]
    others = [reading(s, o) for s in range(rank - 1) for o in range(1, rank - s)]
    fitting = (a for a in likely + others if bias == tuple(shape[k] for k in a.batch + a.outputs))
    return next(fitting, likely[0])
