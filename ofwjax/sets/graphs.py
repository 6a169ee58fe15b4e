"""Polytopes whose vertices are matchings and paths."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from ofwjax import lmo
from ofwjax._checks import check_real
from ofwjax._tree import PyTree, Scalar, pytree_class
from ofwjax.linalg.reductions import max_magnitude
from ofwjax.lmo.arguments import as_square
from ofwjax.lmo.graphs import Dag, cheapest_path, edge_vector, read_dag
from ofwjax.sets.base import ScaledSet, full_like


@pytree_class
class Birkhoff(ScaledSet):
    """Square, nonnegative, and with each row and column summing to `radius`. It starts level."""

    radius: Scalar = 1.0

    def lmo(self, direction: PyTree) -> PyTree:
        return lmo.birkhoff(direction, self.radius)

    def violation(self, x: PyTree) -> jax.Array:
        check_real("The Birkhoff polytope", x)
        matrix, radius = as_square(x), self._radius(x)
        return max_magnitude((matrix.sum(0) - radius, matrix.sum(1) - radius, matrix.clip(max=0)))

    def diameter(self, x: PyTree) -> jax.Array:
        size = len(as_square(x))
        return self._radius(x) * (math.sqrt(2 * size) if size > 1 else 0.0)

    def start(self, like: PyTree) -> PyTree:
        return full_like(like, self._radius(like) / len(as_square(like)))


@pytree_class
class DagPaths(ScaledSet):
    """The flows of `radius` from `source` to `sink` in a directed acyclic graph.

    `edges` lists (tail, head) pairs of any hashable nodes, and the params hold one entry for each.
    The diameter is an upper bound, reached if two of the paths with most edges share none.
    """

    edges: dataclasses.InitVar[Any]
    source: dataclasses.InitVar[Hashable]
    sink: dataclasses.InitVar[Hashable]
    radius: Scalar = 1.0
    dag: Dag = dataclasses.field(init=False, repr=False)

    def __post_init__(self, edges: Any, source: Hashable, sink: Hashable) -> None:  # type: ignore[override]
        super().__post_init__()
        object.__setattr__(self, "dag", read_dag(edges, source, sink))

    def lmo(self, direction: PyTree) -> PyTree:
        return cheapest_path(direction, self.dag, self.radius)

    def violation(self, x: PyTree) -> jax.Array:
        (flow, _), dag, radius = edge_vector(x, self.dag), self.dag, self._radius(x)
        surplus = jnp.zeros(len(dag.incoming), flow.dtype).at[dag.source].set(radius)
        surplus = surplus.at[dag.sink].add(-radius).at[dag.heads].add(flow).at[dag.tails].add(-flow)
        return max_magnitude((surplus, flow.clip(max=0)))

    def diameter(self, x: PyTree) -> jax.Array:
        longest = cheapest_path(-jnp.ones_like(edge_vector(x, self.dag)[0]), self.dag, 1.0)
        return self._radius(x) * jnp.sqrt(2 * longest.sum())
