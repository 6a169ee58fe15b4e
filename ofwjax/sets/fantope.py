"""The Fantope: the convex hull of the orthogonal projectors of rank k."""

import math

import jax
import jax.numpy as jnp

from ofwjax._checks import check_count
from ofwjax._tree import PyTree, Scalar, pytree_class, static
from ofwjax.linalg.factorisations import lowest_projector
from ofwjax.linalg.products import multiply
from ofwjax.linalg.reductions import max_magnitude, rescale
from ofwjax.sets.arguments import as_square, check_k, from_matrix, nan_unless_finite, one_number
from ofwjax.sets.base import OracleInfo, ScaledSet
from ofwjax.sets.spectra import (
    asymmetry,
    eigenvalues,
    hermitian_part,
    scaled_identity,
    spectral_slack,
)


def fantope(direction: PyTree, k: int, radius: Scalar = 1.0) -> PyTree:
    """The vertex of `0 <= eigenvalues <= radius, trace = k radius`, among symmetric matrices.

    It is `radius` times the projector onto the k lowest eigenvectors of the symmetric part. Its
    value is exact to rounding. From a side of about a hundred it is found by iteration, and its
    entries then have about half of the dtype's digits.
    """
    g, peak = rescale(hermitian_part(as_square(direction)))
    projector = hermitian_part(lowest_projector(g, check_k(k, len(g))))
    length = nan_unless_finite(peak, one_number("radius", radius, g))
    return from_matrix(multiply(projector, length), direction)


@pytree_class
class Fantope(ScaledSet):
    """The symmetric matrices with `0 <= eigenvalues <= radius` and `trace = k radius`.

    At radius 1 it is the hull of the projectors of rank k. It starts at a multiple of the identity.
    """

    k: int = static()
    radius: Scalar = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "k", check_count("k", self.k))

    def _trace(self, x: PyTree) -> jax.Array:
        return check_k(self.k, len(as_square(x))) * self._radius(x)

    def lmo(self, direction: PyTree) -> PyTree:
        return fantope(direction, self.k, self.radius)

    def oracle(self, direction: PyTree, oracle_state: PyTree) -> tuple[PyTree, PyTree, OracleInfo]:
        magnitude = max_magnitude(hermitian_part(as_square(direction)))
        return self.lmo(direction), oracle_state, OracleInfo(magnitude)

    def violation(self, x: PyTree) -> jax.Array:
        matrix = as_square(x)
        values = eigenvalues(matrix)
        trace_error = jnp.abs(jnp.trace(matrix).real - self._trace(x)) / self.k
        return jnp.max(
            jnp.stack([-values[0], values[-1] - self._radius(x), asymmetry(matrix), trace_error])
        )

    def contains(self, x: PyTree) -> jax.Array:
        return self.violation(x) <= spectral_slack(x) * self._radius(x)

    def diameter(self, x: PyTree) -> jax.Array:
        size = len(as_square(x))
        return self._radius(x) * math.sqrt(2 * min(check_k(self.k, size), size - self.k))

    def start(self, like: PyTree) -> PyTree:
        return scaled_identity(like, self._trace(like))
