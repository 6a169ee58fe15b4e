"""Euclidean projections, for the baselines that need them. None of them sorts.

The simplices, the L1 ball and the matrix sets each subtract one threshold, from entries, magnitudes
or a spectrum. It changes little between rounds, so each projection takes the last as a guess.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from ofwjax import sets
from ofwjax._tree import PyTree, Scalar, ravel, real_like, working_dtype
from ofwjax.linalg.products import divide, matmul, multiply
from ofwjax.linalg.reductions import argmin, entry, max_magnitude, norm, safe_scale
from ofwjax.lmo.arguments import as_matrix, as_square, from_matrix, rescale, spread
from ofwjax.lmo.matrices import hermitian_part
from ofwjax.sets import factors

Projection: TypeAlias = Callable[[Any, PyTree, jax.Array], tuple[PyTree, jax.Array]]


def has_projection(factor: sets.Set) -> bool:
    """Whether `project` knows this set, which is not a product."""
    return type(factor) in _PROJECTIONS


def check_projectable(domain: sets.Set) -> None:
    """Raise unless `project` knows every factor of the domain."""
    for factor in factors.each(domain):
        if not has_projection(factor):
            known = ", ".join(kind.__name__ for kind in _PROJECTIONS)
            raise TypeError(
                f"There is no projection onto {type(factor).__name__}, only onto {known} and "
                "their products. Use a projection-free method, such as ofwjax.ofw."
            )


def init_threshold(domain: sets.Set, params: PyTree) -> list[jax.Array]:
    """The first guess for `project`: a zero for each factor of the domain."""
    dtypes = (working_dtype(*jax.tree.leaves(part)) for _, part in factors.split(domain, params))
    return [jnp.zeros((), jnp.finfo(dtype).dtype) for dtype in dtypes]


def project(
    domain: sets.Set, point: PyTree, guess: list[jax.Array]
) -> tuple[PyTree, list[jax.Array]]:
    """The point of the domain nearest to a finite `point`, and the guess for the next call."""
    answers = [
        _PROJECTIONS[type(factor)](factor, part, threshold)
        for (factor, part), threshold in zip(factors.split(domain, point), guess, strict=True)
    ]
    return factors.join([part for part, _ in answers], point), [guess for _, guess in answers]


@jax.custom_jvp
def _lower_to_sum(
    y: jax.Array, total: jax.Array, top: jax.Array, guess: jax.Array, floor: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`max(y - threshold, 0)` and its threshold, the least from `floor` up that fits in `total`.

    The sum is convex and piecewise linear in the threshold, so Newton's method ends as soon as the
    count of positive entries repeats. `top` is the largest entry.
    """
    # Far from zero, a threshold could not resolve `total`.
    shift = jnp.where((top < 0) | (top > 2 * total), top, 0)
    y, top, floor = y - shift, top - shift, floor - shift
    lowest = jnp.maximum(top - total, floor)

    def newton(search: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        _, threshold, _, before, turn, _ = search
        mass = jnp.maximum(y - threshold, 0).sum()
        count = (y >= threshold).sum(dtype=jnp.int32)
        following = jnp.clip(threshold + (mass - total) / count.astype(y.dtype), lowest, top)
        # After the first turn the count can only fall, unless by rounding.
        going = (following != threshold) & jnp.where(turn < 2, count != before, count < before)
        return threshold, following, mass, count, turn + 1, going

    first = jnp.clip(guess - shift, lowest, top)
    start: tuple[jax.Array, ...] = first, first, total, jnp.int32(-1), jnp.int32(0), jnp.bool_(True)
    threshold, _, mass, *_ = lax.while_loop(lambda search: search[-1], newton, start)
    # The threshold's rounding error counts once for every positive entry.
    tight = (threshold > floor) & (mass > 0) | (mass > total)
    scale = jnp.where(tight, total / mass, 1)
    return scale * jnp.maximum(y - threshold, 0), jnp.where(tight, threshold, floor) + shift


@_lower_to_sum.defjvp
def _lower_to_sum_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    lowered, threshold = _lower_to_sum(*primals)
    kept, tight = lowered > 0, threshold > primals[-1]
    rise = (jnp.where(kept, tangents[0], 0).sum() - tangents[1]) / real_like(
        jnp.maximum(kept.sum(), 1), lowered
    )
    rise = jnp.where(tight, rise, 0)
    moving = kept | (~tight & (primals[0] >= 0))
    return (lowered, threshold), (jnp.where(moving, tangents[0] - rise, 0), rise)


def _shrink(sizes: jax.Array, radius: jax.Array, guess: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Project nonnegative numbers onto `sum <= radius`."""
    return _lower_to_sum(sizes, radius, max_magnitude(sizes), guess, jnp.zeros_like(guess))


def _lower(
    domain: Any, y: jax.Array, radius: jax.Array, guess: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Project onto `y >= 0` and `sum = radius`, or `sum <= radius` for a unit set."""
    top = entry(y, argmin(-y))
    floor = 0.0 if isinstance(domain, sets.UnitSimplex | sets.UnitSpectraplex) else -jnp.inf
    return _lower_to_sum(y, radius, top, guess, real_like(floor, y))


def _simplex(domain: sets.Simplex, point: PyTree, guess: jax.Array) -> tuple[PyTree, jax.Array]:
    y, unravel = ravel(point)
    y, threshold = _lower(domain, y, real_like(domain.radius, y), guess)
    return unravel(y), threshold


def _l1_ball(domain: sets.L1Ball, point: PyTree, guess: jax.Array) -> tuple[PyTree, jax.Array]:
    y, unravel = ravel(point)
    sizes, threshold = _shrink(jnp.abs(y), real_like(domain.radius, y), guess)
    signed = (
        multiply(jnp.sign(y), sizes) if jnp.iscomplexobj(y) else jnp.where(y < 0, -sizes, sizes)
    )
    return unravel(signed), threshold


def _pulled_in(y: jax.Array, size: jax.Array, radius: Scalar) -> jax.Array:
    radius = real_like(radius, y)
    outside = size > radius
    return jnp.where(outside, multiply(divide(y, jnp.where(outside, size, 1)), radius), y)


def _l2_ball(domain: sets.L2Ball, point: PyTree, guess: jax.Array) -> tuple[PyTree, jax.Array]:
    y, unravel = ravel(point)
    return unravel(_pulled_in(y, norm(y), domain.radius)), guess


def _linf_ball(domain: sets.LinfBall, point: PyTree, guess: jax.Array) -> tuple[PyTree, jax.Array]:
    def clip(y: jax.Array) -> jax.Array:
        radius = real_like(domain.radius, y)
        if jnp.iscomplexobj(y):
            return _pulled_in(y, jnp.abs(y), radius)
        return jnp.clip(y, -radius, radius)

    return jax.tree.map(clip, point), guess


def _box(domain: sets.Box, point: PyTree, guess: jax.Array) -> tuple[PyTree, jax.Array]:
    bounds = spread(domain.lower, point), spread(domain.upper, point)
    return jax.tree.map(jnp.clip, point, *bounds), guess


def _nuclear_ball(
    domain: sets.NuclearBall, point: PyTree, guess: jax.Array
) -> tuple[PyTree, jax.Array]:
    y = as_matrix(point)
    wide = y.shape[0] < y.shape[1]
    scale = safe_scale(max_magnitude(y))
    radius = real_like(domain.radius, y) / scale
    y, threshold = _shrink_spectrum(divide(y.T if wide else y, scale), radius, guess / scale)
    return from_matrix(multiply(y.T if wide else y, scale), point), scale * threshold


def _factorise(y: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`U S`, the singular values and `V` of a tall matrix, from its Gram matrix: an SVD is slower.

    The Gram matrix's small eigenvalues drown in rounding, so the values are measured on `U S`.
    Their sum is then never below the nuclear norm, and the projection is always feasible.
    """
    gram = matmul(y.conj().T, y)
    _, right = jnp.linalg.eigh(jnp.where(jnp.isfinite(gram), gram, 0), symmetrize_input=False)
    left = matmul(y, right)
    return left, jnp.linalg.norm(left, axis=0), right


def _differences(vector: jax.Array) -> jax.Array:
    return vector[:, None] - vector[None]


def _share(part: jax.Array, whole: jax.Array) -> jax.Array:
    return part / jnp.where(whole == 0, 1, whole)


@jax.custom_jvp
def _shrink_spectrum(
    y: jax.Array, radius: jax.Array, guess: jax.Array
) -> tuple[jax.Array, jax.Array]:
    left, values, right = _factorise(y)
    kept, threshold = _shrink(values, radius, guess)
    shrunk = matmul(multiply(left, _share(kept, values)[None]), right.conj().T)
    return jnp.where(threshold > 0, shrunk, y), threshold


@_shrink_spectrum.defjvp
def _shrink_spectrum_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    """Divided differences of the shrinkage, which stay finite where singular values tie."""
    (y, radius, guess), (dy, dradius, _) = primals, tangents
    nearest, threshold = _shrink_spectrum(y, radius, guess)
    left, values, right = _factorise(y)
    shares = _share(_shrink(values, radius, guess)[0], values)
    kept, sums = shares > 0, values[:, None] + values[None]
    slopes = jnp.where(
        kept[:, None] & kept[None],
        _share(threshold, jnp.outer(values, values) * sums),
        _share(_differences(shares), _differences(values) * sums),
    )
    turned = matmul(dy, right)
    half = matmul(left.conj().T, turned)
    inverse = _share(kept.astype(values.dtype), values)
    rise = _share((inverse * jnp.diagonal(half).real).sum() - dradius, kept.sum(dtype=values.dtype))
    core = multiply(half + half.conj().T, slopes) - jnp.diag(inverse * rise).astype(y.dtype)
    change = matmul(multiply(turned, shares[None]) + matmul(left, core), right.conj().T)
    tight = threshold > 0
    return (nearest, threshold), (jnp.where(tight, change, dy), jnp.where(tight, rise, 0))


def _spectraplex(
    domain: sets.Spectraplex, point: PyTree, guess: jax.Array
) -> tuple[PyTree, jax.Array]:
    y = hermitian_part(as_square(point))
    scaled, largest = rescale(lax.stop_gradient(y))
    values, vectors = jnp.linalg.eigh(scaled, symmetrize_input=False)
    values *= safe_scale(largest)
    # Zero, but with the derivative of `y` in its eigenbasis: that of `eigh` is infinite at a tie.
    change = matmul(vectors.conj().T, matmul(y - lax.stop_gradient(y), vectors))
    radius = real_like(domain.radius, y)
    kept, threshold = _lower(domain, values + jnp.diagonal(change).real, radius, guess)
    both = (kept[:, None] > 0) & (kept[None] > 0)
    slopes = jnp.where(both, 1, _share(_differences(kept), _differences(values)))
    core = jnp.where(
        jnp.eye(len(y), dtype=bool), jnp.diag(kept).astype(y.dtype), multiply(change, slopes)
    )
    nearest = matmul(vectors, matmul(core, vectors.conj().T))
    return from_matrix(hermitian_part(nearest), point), threshold


_PROJECTIONS: dict[type, Projection] = {
    sets.L1Ball: _l1_ball,
    sets.L2Ball: _l2_ball,
    sets.LinfBall: _linf_ball,
    sets.Box: _box,
    sets.Simplex: _simplex,
    sets.UnitSimplex: _simplex,
    sets.NuclearBall: _nuclear_ball,
    sets.Spectraplex: _spectraplex,
    sets.UnitSpectraplex: _spectraplex,
}
