"""Oracles with a vertex of rank one, which Lanczos iteration finds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ofwjax._tree import PyTree, Scalar
from ofwjax.linalg import noise
from ofwjax.linalg.operators import Operator
from ofwjax.linalg.products import multiply
from ofwjax.linalg.reductions import max_magnitude
from ofwjax.linalg.spectral import TOLERANCE, top_eigenpair, top_singular_triplet
from ofwjax.lmo.arguments import (
    as_matrix,
    as_square,
    check_square,
    from_matrix,
    nan_unless_finite,
    one_number,
)


class RankOne(NamedTuple):
    """The matrix `outer(left, conj(right))`, kept as its factors."""

    left: jax.Array
    right: jax.Array

    def dense(self) -> jax.Array:
        """The matrix itself."""
        return self.left[:, None] * self.right.conj()[None]


def nuclear_factors(
    direction: Any, radius: Scalar = 1.0, **options: Any
) -> tuple[RankOne, jax.Array, jax.Array]:
    """The nuclear ball's vertex for a matrix or any `linalg.Operator`, without forming it.

    Also returns the direction's top singular value, and whether Lanczos converged. The options
    are those of `linalg.top_singular_triplet`.
    """
    left, value, right, converged = top_singular_triplet(direction, **options)
    length = nan_unless_finite(value, -one_number("radius", radius, left))
    return RankOne(multiply(left, length), right), value, converged


def nuclear_ball(
    direction: PyTree, radius: Scalar = 1.0, *, tolerance: float = TOLERANCE
) -> PyTree:
    """The vertex of `sum of singular values <= radius`: rank one, against the top singular pair.

    Its value is within the relative `tolerance` of the optimum.

    >>> nuclear_ball(jnp.array([[3.0, 4.0]])).round(3)
    Array([[-0.6, -0.8]], dtype=float32)
    """
    return dense_vertex(nuclear_factors, direction, radius, tolerance=tolerance)


def spectraplex_factors(
    direction: Any, radius: Scalar = 1.0, *, slack: bool = False, **options: Any
) -> tuple[RankOne, jax.Array, jax.Array]:
    """The spectraplex's vertex for a matrix or any `linalg.Operator`, without forming it.

    With `slack` the trace may fall short of the radius. Also returns a norm of the direction's
    symmetric part, and whether Lanczos converged. The options are those of `linalg.top_eigenpair`.
    """
    check_square(direction.shape)
    negated: Any
    if isinstance(direction, Operator):
        negated = _negated_symmetric_part(direction)
        probe = noise.uniform(options.get("seed", 0), direction.shape[:1], direction.dtype) - 0.5
        magnitude = max_magnitude(negated.matvec(probe))
    else:
        negated = -hermitian_part(as_square(direction))
        magnitude = max_magnitude(negated)
        if not slack:  # a shift of the spectrum moves no vertex, and would use up the tolerance
            size = len(negated)
            negated -= jnp.sum(negated.diagonal() / size) * jnp.eye(size, dtype=negated.dtype)
    value, vector, converged = top_eigenpair(negated, **options)
    trace = one_number("radius", radius, vector)
    trace = nan_unless_finite(magnitude, jnp.where(value > 0, trace, 0) if slack else trace)
    # Equal factors make the vertex symmetric to the last bit.
    factor = multiply(vector, jnp.where(trace == 0, 0, jnp.sqrt(jnp.where(trace == 0, 1, trace))))
    return RankOne(factor, factor), magnitude, converged


def spectraplex(direction: PyTree, radius: Scalar = 1.0, *, tolerance: float = TOLERANCE) -> PyTree:
    """The vertex of the positive semidefinite matrices of trace `radius`.

    It lies along the lowest eigenvector of the direction's symmetric part.
    """
    return dense_vertex(spectraplex_factors, direction, radius, tolerance=tolerance)


def unit_spectraplex(
    direction: PyTree, radius: Scalar = 1.0, *, tolerance: float = TOLERANCE
) -> PyTree:
    """As `spectraplex`, for a trace of at most `radius`: zero if no eigenvalue is negative."""
    return dense_vertex(spectraplex_factors, direction, radius, slack=True, tolerance=tolerance)


def dense_vertex(
    factors: Callable[..., tuple[RankOne, jax.Array, jax.Array]],
    direction: PyTree,
    radius: Scalar,
    **options: Any,
) -> PyTree:
    """The vertex that `factors` finds, shaped like the direction, which also gives the seed."""
    matrix = as_matrix(direction)
    vertex, _, _ = factors(matrix, radius, seed=noise.fingerprint(matrix), **options)
    return from_matrix(vertex.dense(), direction)


def hermitian_part(matrix: jax.Array) -> jax.Array:
    """The nearest symmetric matrix, or Hermitian if it is complex."""
    return matrix / 2 + matrix.T.conj() / 2


def _negated_symmetric_part(operator: Operator) -> Operator:
    def matvec(v: jax.Array) -> jax.Array:
        if operator.matvec is operator.rmatvec:
            return -operator.matvec(v)
        return -operator.matvec(v) / 2 - operator.rmatvec(v) / 2

    return Operator(matvec, matvec, operator.shape, operator.dtype)
