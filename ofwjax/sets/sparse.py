"""Norm balls whose vertices are sparse. Each treats a pytree as one vector."""

import math

import jax
import jax.numpy as jnp

from ofwjax import lmo
from ofwjax._checks import check_count
from ofwjax._tree import PyTree, Scalar, pytree_class, ravel, size, static
from ofwjax.linalg.products import divide
from ofwjax.linalg.reductions import max_magnitude, safe_scale
from ofwjax.linalg.selection import largest_magnitudes, sorted_magnitudes
from ofwjax.lmo import sparse
from ofwjax.lmo.arguments import check_k
from ofwjax.lmo.vectors import power
from ofwjax.sets.base import Ball


@pytree_class
class WeightedL1Ball(Ball):
    """`sum weights |x| <= radius`, for positive weights that broadcast as a box's bounds do."""

    weights: PyTree
    radius: Scalar = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        sparse.check_weights(self.weights)

    def lmo(self, direction: PyTree) -> PyTree:
        return lmo.weighted_l1_ball(direction, self.weights, self.radius)

    def norm(self, x: PyTree) -> jax.Array:
        return jnp.sum(sparse.entry_weights(self.weights, x) * jnp.abs(ravel(x)[0]))

    def _reach(self, x: PyTree) -> jax.Array:
        return 1 / sparse.entry_weights(self.weights, x).min()


@pytree_class
class GroupL1Ball(Ball):
    """`sum over groups of |x_group|_2 <= radius`. Each round adds at most one nonzero group.

    `groups` holds an integer label for each entry, from 0, and broadcasts as a box's bounds do: a
    column of labels groups a matrix by rows, and a pytree of numbers groups the params by leaf.
    """

    groups: PyTree
    radius: Scalar = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        sparse.check_groups(self.groups)

    def lmo(self, direction: PyTree) -> PyTree:
        return lmo.group_l1_ball(direction, self.groups, self.radius)

    def norm(self, x: PyTree) -> jax.Array:
        vector, _ = ravel(x)
        scale = safe_scale(max_magnitude(vector))
        _, squares = sparse.group_squares(divide(vector, scale), self.groups, x)
        return scale * jnp.where(squares > 0, power(squares, 0.5), squares).sum()


class _CountedBall(Ball):
    k: int

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "k", check_count("k", self.k))


@pytree_class
class KSparse(_CountedBall):
    """`max |x| <= radius` and `sum |x| <= k radius`: the hull of that box's k-sparse points."""

    k: int = static()
    radius: Scalar = 1.0

    def lmo(self, direction: PyTree) -> PyTree:
        return lmo.k_sparse(direction, self.k, self.radius)

    def norm(self, x: PyTree) -> jax.Array:
        return jnp.maximum(max_magnitude(x), jnp.abs(ravel(x)[0]).sum() / check_k(self.k, size(x)))

    def _reach(self, x: PyTree) -> float:
        return math.sqrt(check_k(self.k, size(x)))


@pytree_class
class KNormBall(_CountedBall):
    """`sum of the k largest |x| <= radius`: the hull of an L1 ball and a box of `radius / k`."""

    k: int = static()
    radius: Scalar = 1.0

    def lmo(self, direction: PyTree) -> PyTree:
        return lmo.k_norm_ball(direction, self.k, self.radius)

    def norm(self, x: PyTree) -> jax.Array:
        vector, _ = ravel(x)
        chosen = largest_magnitudes(vector, check_k(self.k, vector.size))
        return jnp.sum(jnp.where(chosen | jnp.isnan(vector), jnp.abs(vector), 0))

    def _reach(self, x: PyTree) -> float:
        return max(1.0, math.sqrt(size(x)) / check_k(self.k, size(x)))


@pytree_class
class OrderedWeightBall(Ball):
    """`sum weights[i] * (i-th largest |x|) <= radius`, for n weights that never rise."""

    weights: PyTree
    radius: Scalar = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        sparse.check_rank_weights(self.weights)

    def lmo(self, direction: PyTree) -> PyTree:
        return lmo.ordered_weight_ball(direction, self.weights, self.radius)

    def norm(self, x: PyTree) -> jax.Array:
        vector, _ = ravel(x)
        return jnp.sum(sparse.rank_weights(self.weights, vector) * sorted_magnitudes(vector))

    def _reach(self, x: PyTree) -> jax.Array:
        budget = jnp.cumsum(sparse.rank_weights(self.weights, ravel(x)[0]))
        return jnp.max(jnp.sqrt(jnp.arange(1, budget.size + 1, dtype=budget.dtype)) / budget)
