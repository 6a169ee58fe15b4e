"""Oracles for sets of matrices."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ofwjax._checks import check_range
from ofwjax._tree import PyTree, Scalar, cast_like, real_like, widen
from ofwjax.linalg import noise
from ofwjax.linalg.spectral import TOLERANCE, top_singular_triplet


class RankOne(NamedTuple):
    """The matrix `outer(left, conj(right))`, kept as its factors."""

    left: jax.Array
    right: jax.Array

    def dense(self) -> jax.Array:
        """The matrix itself."""
        return self.left[:, None] * self.right.conj()


def as_matrix(tree: PyTree) -> jax.Array:
    """The tree's one array as a matrix in its working dtype.

    The last axis gives the columns and all others the rows, so a convolution kernel of shape
    (height, width, inputs, outputs) is the matrix (height * width * inputs, outputs).
    """
    leaves = jax.tree.leaves(tree)
    if len(leaves) != 1 or jnp.ndim(leaves[0]) < 2:
        raise ValueError(
            "A matrix set needs one array with at least two axes, got shapes "
            f"{[jnp.shape(leaf) for leaf in leaves]}. Give each leaf its own set, in a pytree like "
            "the params."
        )
    return widen(leaves[0]).reshape(-1, leaves[0].shape[-1])


def from_matrix(matrix: jax.Array, like: PyTree) -> PyTree:
    """Undo `as_matrix`."""
    return cast_like(jax.tree.map(lambda leaf: matrix.reshape(leaf.shape), like), like)


def nuclear_factors(
    direction: Any, radius: Scalar = 1.0, **options: Any
) -> tuple[RankOne, jax.Array, jax.Array]:
    """The nuclear ball's vertex for a matrix or any `linalg.Operator`, without forming it.

    Also returns the direction's top singular value, and whether Lanczos converged. The options
    are those of `linalg.top_singular_triplet`.
    """
    check_range("radius", radius)
    left, value, right, converged = top_singular_triplet(direction, **options)
    return RankOne(-real_like(radius, left) * left, right), value, converged


def nuclear_ball(
    direction: PyTree, radius: Scalar = 1.0, *, tolerance: float = TOLERANCE
) -> PyTree:
    """The vertex of `sum of singular values <= radius`: rank one, against the top singular pair.

    Its value is within the relative `tolerance` of the optimum.

    >>> nuclear_ball(jnp.array([[3.0, 4.0]])).round(3)
    Array([[-0.6, -0.8]], dtype=float32)
    """
    matrix = as_matrix(direction)
    seed = noise.fingerprint(matrix)
    vertex, _, _ = nuclear_factors(matrix, radius, tolerance=tolerance, seed=seed)
    return from_matrix(vertex.dense(), direction)
