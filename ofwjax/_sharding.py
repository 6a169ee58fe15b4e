"""Running code that knows nothing of sharding on a mesh with explicit axes."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from ofwjax._tree import PyTree


def with_auto_axes[R](function: Callable[..., R], *args: PyTree, like: PyTree = None) -> R:
    """Return `function(*args)`, leaving it to the compiler to shard the steps in between.

    Under explicit axes, a product or a reshape along a sharded axis raises unless it is told how
    to shard its result. The results here are sharded as `like` is, or else replicated.
    """
    meshes = (_sharding(x).mesh for x in jax.tree.leaves(args) if isinstance(x, jax.Array))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*args)
    specs = PartitionSpec() if like is None else jax.tree.map(lambda x: _sharding(x).spec, like)
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, out_sharding=shardings)(*args)


def _sharding(x: Any) -> Any:
    return jax.typeof(x).sharding
