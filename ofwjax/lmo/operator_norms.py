"""Oracles for the sets of matrices that bound an operator norm. Their vertices are dense."""

import jax
import jax.numpy as jnp

from ofwjax._tree import PyTree, Scalar
from ofwjax.linalg.factorisations import lowest_projector, polar_factor
from ofwjax.linalg.products import divide, multiply
from ofwjax.linalg.reductions import max_magnitude, rescale, safe_scale, unit
from ofwjax.lmo.arguments import (
    as_matrix,
    as_square,
    check_k,
    from_matrix,
    nan_unless_finite,
    one_number,
)
from ofwjax.lmo.matrices import hermitian_part


def spectral_ball(direction: PyTree, radius: Scalar = 1.0) -> PyTree:
    """The point of `largest singular value <= radius` against the direction's polar factor.

    A few Newton-Schulz steps would overshoot the ball and miss the small singular values, so this
    takes an SVD.

    >>> spectral_ball(jnp.array([[5.0, 0.0], [0.0, -0.1]])) + 0
    Array([[-1.,  0.],
           [ 0.,  1.]], dtype=float32)
    """
    g, peak = rescale(as_matrix(direction))
    length = nan_unless_finite(peak, -one_number("radius", radius, g))
    return from_matrix(multiply(polar_factor(g), length), direction)


def fantope(direction: PyTree, k: int, radius: Scalar = 1.0) -> PyTree:
    """The vertex of `0 <= eigenvalues <= radius, trace = k radius`, among symmetric matrices.

    It is `radius` times the projector onto the k lowest eigenvectors of the symmetric part.
    """
    g, peak = rescale(hermitian_part(as_square(direction)))
    projector = hermitian_part(lowest_projector(g, check_k(k, len(g))))
    length = nan_unless_finite(peak, one_number("radius", radius, g))
    return from_matrix(multiply(projector, length), direction)


def row_norm_ball(direction: PyTree, radius: Scalar = 1.0) -> PyTree:
    """The point of `each row's length <= radius` whose rows oppose the direction's."""
    return from_matrix(_against_each(as_matrix(direction), radius, axis=0), direction)


def column_norm_ball(direction: PyTree, radius: Scalar = 1.0) -> PyTree:
    """The point of `each column's length <= radius` whose columns oppose the direction's."""
    return from_matrix(_against_each(as_matrix(direction), radius, axis=1), direction)


def _against_each(g: jax.Array, radius: Scalar, axis: int) -> jax.Array:
    # Each has a scale of its own, so that a faint row beside a strong one does not underflow.
    peaks = jax.vmap(max_magnitude, axis)(g)
    units = jax.vmap(unit, axis, axis)(divide(g, jnp.expand_dims(safe_scale(peaks), 1 - axis)))
    length = nan_unless_finite(max_magnitude(peaks), -one_number("radius", radius, g))
    return multiply(units, length)
