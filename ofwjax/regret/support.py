"""The least value of a linear function on a domain, exact to rounding.

Lanczos iteration finds a vertex that is only nearly the best, so a gap measured with it can be too
small. For the matrix sets, a certificate takes its eigenvalue from a factorisation instead.
"""

import jax
import jax.numpy as jnp

from ofwjax import sets
from ofwjax._tree import PyTree, real_like
from ofwjax.linalg.products import inner, matmul
from ofwjax.linalg.reductions import safe_scale
from ofwjax.linalg.tridiagonal import largest_eigenvalue
from ofwjax.lmo.arguments import as_matrix, as_square, nan_unless_finite, rescale, spread
from ofwjax.regret.rounding import absolute_inner
from ofwjax.sets import factors
from ofwjax.sets.spectra import eigenvalues


def least(domain: sets.Set, direction: PyTree) -> tuple[jax.Array, jax.Array]:
    """The minimum of <direction, v> over the domain, and the size of the terms that gave it."""
    values, sizes = zip(*(_least(*pair) for pair in factors.split(domain, direction)), strict=True)
    return jnp.asarray(sum(values)), jnp.asarray(sum(sizes))


def _least(factor: sets.Set, direction: PyTree) -> tuple[jax.Array, jax.Array]:
    if isinstance(factor, sets.NuclearBall):
        top = _top_singular_value(as_matrix(direction))
        reach = real_like(factor.radius, top) * top
        return -reach, reach
    if isinstance(factor, sets.Spectraplex):
        spectrum = eigenvalues(as_square(direction))
        spectrum *= real_like(factor.radius, spectrum)
        unit = isinstance(factor, sets.UnitSpectraplex)
        return jnp.minimum(spectrum[0], 0 if unit else jnp.inf), jnp.abs(spectrum).max()
    if isinstance(factor, sets.Affine):
        value, size = least(factor.domain, direction)
        shift, scale = spread(factor.shift, direction), real_like(factor.scale, value)
        return scale * value + inner(direction, shift), scale * size + absolute_inner(
            direction, shift
        )
    vertex = factor.lmo(direction)
    return inner(direction, vertex), absolute_inner(direction, vertex)


def _top_singular_value(matrix: jax.Array) -> jax.Array:
    """From the smaller Gram matrix, which loses precision only in the small values."""
    scaled, largest = rescale(matrix if matrix.shape[0] >= matrix.shape[1] else matrix.T)
    top = largest_eigenvalue(matmul(scaled.conj().T, scaled))
    return nan_unless_finite(largest, safe_scale(largest)) * jnp.sqrt(top)
