"""Oracles for sets that an array describes. Each treats a pytree as one vector."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ofwjax._checks import check_real
from ofwjax._tree import PyTree, Scalar, is_traced, ravel
from ofwjax.linalg.products import matmul
from ofwjax.linalg.reductions import argmin, entry, max_magnitude, rescale, unit
from ofwjax.lmo.arguments import check_finite, is_leaf, nan_unless_finite, one_number, shapes


def ellipsoid(direction: PyTree, matrix: Any, radius: Scalar = 1.0) -> PyTree:
    """The point of `v' matrix v <= radius^2` that is farthest against the direction.

    The matrix is positive definite, or a vector that holds its diagonal. This factorises it at
    every call; `sets.Ellipsoid` does so once.

    >>> ellipsoid(jnp.array([0.0, 1.0]), [1.0, 4.0]) + 0
    Array([ 0. , -0.5], dtype=float32)
    """
    return stretched_ball(direction, ellipsoid_factors(matrix)[1], radius)


def ellipsoid_factors(matrix: Any) -> tuple[Any, Any]:
    """The map that takes the ellipsoid to a ball, and its inverse; vectors if they are diagonal."""
    check_finite("An ellipsoid's matrix", matrix)
    # Known values are factorised in float64, whatever the params' dtype.
    xp: Any = jnp if is_traced(matrix) else np
    matrix = xp.asarray(matrix, float)
    if matrix.ndim not in (1, 2) or matrix.shape[0] != matrix.shape[-1]:
        raise ValueError(f"An ellipsoid's matrix must be n x n or n long, got {matrix.shape}.")
    if matrix.ndim == 2:
        matrix = matrix / 2 + matrix.T / 2
    if xp is np and (lowest := _lowest_eigenvalue(matrix)) <= 0:
        raise ValueError(
            f"An ellipsoid's matrix must be positive definite, but has the eigenvalue {lowest:g}. "
            "Add a multiple of the identity."
        )
    if matrix.ndim == 1:
        return xp.sqrt(matrix), 1 / xp.sqrt(matrix)
    factor = xp.linalg.cholesky(matrix).T
    return factor, xp.linalg.inv(factor)


def _lowest_eigenvalue(matrix: np.ndarray) -> float:
    return (matrix if matrix.ndim == 1 else np.linalg.eigvalsh(matrix)).min()


def stretched_ball(direction: PyTree, stretch: Any, radius: Scalar) -> PyTree:
    """The oracle of `stretch` times the Euclidean ball."""
    check_real("An ellipsoid", direction)
    g, unravel = ravel(direction)
    g, peak = rescale(g)
    pulled, reach = rescale(linear_map(stretch, g, transpose=True))
    length = nan_unless_finite(peak, nan_unless_finite(reach, -one_number("radius", radius, g)))
    return unravel(linear_map(stretch, length * unit(pulled)))


def linear_map(matrix: Any, vector: jax.Array, transpose: bool = False) -> jax.Array:
    """`matrix @ vector`, where a matrix with one axis is a diagonal."""
    matrix = jnp.asarray(matrix, vector.dtype)
    if len(matrix) != vector.size:
        raise ValueError(
            f"The ellipsoid has {len(matrix)} dimensions, but got {vector.size} entries."
        )
    if matrix.ndim == 1:
        return matrix * vector
    return matmul(vector, matrix) if transpose else matmul(matrix, vector)


def convex_hull(direction: PyTree, points: PyTree) -> PyTree:
    """The best of `points`, a pytree like the direction with one more leading axis.

    >>> convex_hull(jnp.array([1.0, 0.0]), jnp.array([[2.0, 0.0], [1.0, 5.0]]))
    Array([1., 5.], dtype=float32)
    """
    g, unravel = ravel(direction)
    rows = point_rows(points, direction)
    g, peak = rescale(lax.stop_gradient(g))
    values = matmul(rows, g)
    vertex = nan_unless_finite(max_magnitude(values), entry(rows, argmin(values)))
    return unravel(nan_unless_finite(peak, vertex))


def point_rows(points: PyTree, like: PyTree) -> jax.Array:
    """The points as the rows of a matrix, each ordered as `like` is when it is ravelled."""
    check_real("A convex hull", (points, like))
    check_finite("A convex hull's points", points)
    points = jnp.asarray(points) if is_leaf(like) and isinstance(points, list | tuple) else points
    leaves = jax.tree.leaves(points)
    count = len(leaves[0]) if leaves and jnp.ndim(leaves[0]) else 0
    if not count or shapes(points) != jax.tree.map(lambda x: (count, *jnp.shape(x)), like):
        raise ValueError(
            "points must be like the params with one more leading axis, of at least one point; "
            f"got shapes {shapes(points)} for params of shapes {shapes(like)}."
        )
    dtype = ravel(like)[0].dtype
    return jnp.concatenate([jnp.asarray(leaf, dtype).reshape(count, -1) for leaf in leaves], 1)
