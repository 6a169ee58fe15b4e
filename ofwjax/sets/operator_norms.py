"""Balls of matrices in an operator norm. Their vertices are dense.

An array with more axes is the matrix (all other axes, last axis). `EachMatrix` reads it otherwise.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from ofwjax._checks import check_count, check_real
from ofwjax._tree import PyTree, Scalar, pytree_class, static
from ofwjax.linalg import polar
from ofwjax.linalg.factorisations import polar_factor
from ofwjax.linalg.products import divide, multiply
from ofwjax.linalg.reductions import max_magnitude, norm, rescale, safe_scale, unit
from ofwjax.sets.arguments import as_matrix, from_matrix, nan_unless_finite, one_number
from ofwjax.sets.balls import shorten
from ofwjax.sets.base import Ball
from ofwjax.sets.spectra import singular_values, spectral_slack, within


def spectral_ball(
    direction: PyTree, radius: Scalar = 1.0, *, steps: int | None = None, dtype: Any = None
) -> PyTree:
    """The point of `largest singular value <= radius` that minimises <direction, v>.

    It is `-radius` times the direction's polar factor. That comes from an SVD or, if `steps` is
    given, from matrix products alone: see `sets.SpectralBall`.

    >>> spectral_ball(jnp.array([[5.0, 0.0], [0.0, -0.1]])) + 0
    Array([[-1.,  0.],
           [ 0.,  1.]], dtype=float32)
    """
    g, peak = rescale(as_matrix(direction))
    length = nan_unless_finite(peak, -one_number("radius", radius, g))
    if dtype is not None:
        check_real("A product in 16 bits", g)
    factor = polar_factor(g) if steps is None else polar.newton_schulz(g, steps, dtype)
    return from_matrix(multiply(factor, length), direction)


@pytree_class
class SpectralBall(Ball):
    """`largest singular value <= radius`.

    Attributes:
        radius: The bound on the spectral norm.
        steps: None for the exact oracle, an SVD. Otherwise the number of Newton-Schulz steps, at
            least 3, which need only matrix products. Their vertex is inside the ball, and
            `accuracy()` says how near it is to the best.
        dtype: That of the products' inputs, such as bfloat16. By default, the params' dtype, and
            at least float32.
    """

    radius: Scalar = 1.0
    steps: int | None = static(default=None)
    dtype: Any = static(default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps is not None:
            check_count("steps", self.steps, polar.MIN_STEPS)
        if self.dtype is not None and (self.steps is None or not polar.is_coarse(self.dtype)):
            raise ValueError(
                f"dtype must be None or, with steps, bfloat16 or float16; got {self.dtype!r}."
            )

    @property
    def vectorises(self) -> bool:  # type: ignore[override]
        return self.steps is not None

    def accuracy(self) -> tuple[float, float]:
        """Return `(floor, least)`, which bound the vertex's singular values from below.

        Wherever the direction's singular value is at least `floor` times the 8-norm of them all,
        the vertex's is at least `least` times the radius. The 8-norm is from 1 to `rank^(1/8)`
        times the largest.

        >>> [round(number, 3) for number in SpectralBall(steps=6).accuracy()]
        [0.001, 0.985]
        """
        return (0.0, 1.0) if self.steps is None else polar.plan(self.steps, bool(self.dtype))[1:]

    def lmo(self, direction: PyTree) -> PyTree:
        return spectral_ball(direction, self.radius, steps=self.steps, dtype=self.dtype)

    def min_linear(self, direction: PyTree) -> tuple[jax.Array, jax.Array]:
        if self.steps is None:
            return super().min_linear(direction)
        reach = self._radius(direction) * singular_values(as_matrix(direction)).sum()
        return -reach, reach

    def norm(self, x: PyTree) -> jax.Array:
        return singular_values(as_matrix(x))[0]

    def contains(self, x: PyTree) -> jax.Array:
        matrix = as_matrix(x)
        limit = self._radius(x) * (1 + spectral_slack(x))
        return within(limit, norm(matrix), self.norm, matrix)

    def _reach(self, x: PyTree) -> float:
        return math.sqrt(min(as_matrix(x).shape))


def row_norm_ball(direction: PyTree, radius: Scalar = 1.0) -> PyTree:
    """The point of `each row's length <= radius` whose rows oppose the direction's."""
    return from_matrix(_l2_vertices(as_matrix(direction), radius, axis=0), direction)


@pytree_class
class RowNormBall(Ball):
    """`each row's Euclidean length <= radius`.

    In a dense layer's kernel, a row holds the weights of one input.
    """

    radius: Scalar = 1.0

    def lmo(self, direction: PyTree) -> PyTree:
        return row_norm_ball(direction, self.radius)

    def project(self, x: PyTree) -> PyTree:
        return _shortened(x, self._radius(x), axis=0)

    def norm(self, x: PyTree) -> jax.Array:
        return max_magnitude(jax.vmap(norm)(as_matrix(x)))

    def _reach(self, x: PyTree) -> float:
        return math.sqrt(as_matrix(x).shape[0])


def column_norm_ball(direction: PyTree, radius: Scalar = 1.0) -> PyTree:
    """The point of `each column's length <= radius` whose columns oppose the direction's."""
    return from_matrix(_l2_vertices(as_matrix(direction), radius, axis=1), direction)


@pytree_class
class ColumnNormBall(Ball):
    """`each column's Euclidean length <= radius`.

    In a layer's kernel, a column holds the weights of one output.
    """

    radius: Scalar = 1.0

    def lmo(self, direction: PyTree) -> PyTree:
        return column_norm_ball(direction, self.radius)

    def project(self, x: PyTree) -> PyTree:
        return _shortened(x, self._radius(x), axis=1)

    def norm(self, x: PyTree) -> jax.Array:
        return max_magnitude(jax.vmap(norm, 1)(as_matrix(x)))

    def _reach(self, x: PyTree) -> float:
        return math.sqrt(as_matrix(x).shape[1])


def _shortened(x: PyTree, radius: jax.Array, axis: int) -> PyTree:
    each = jax.vmap(lambda line: shorten(line, norm(line), radius), axis, axis)
    return from_matrix(each(as_matrix(x)), x)


def _l2_vertices(g: jax.Array, radius: Scalar, axis: int) -> jax.Array:
    # Each row or column is scaled separately, so a small one beside a large one cannot underflow.
    peaks = jax.vmap(max_magnitude, axis)(g)
    units = jax.vmap(unit, axis, axis)(divide(g, jnp.expand_dims(safe_scale(peaks), 1 - axis)))
    length = nan_unless_finite(max_magnitude(peaks), -one_number("radius", radius, g))
    return multiply(units, length)
