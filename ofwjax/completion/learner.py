"""The low-rank learner under `track`, `fill` and the rating model.

It lowers the weighted squared error plus a nuclear norm, whose weight the noise sets. The nuclear
ball's oracle adds a vertex for as long as the gradient has a singular value that noise could not
have made. Corrective steps then fit all the vertices together, as the columns of two factors.

A factor has a fixed number of columns. Those in use come first, and the others are zero.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ofwjax import lmo
from ofwjax._tree import Scalar
from ofwjax.completion.observed import Observed, rank_of
from ofwjax.linalg.factors import Factors
from ofwjax.linalg.operators import Matvec, Operator
from ofwjax.linalg.products import dot, matmul
from ofwjax.linalg.subspaces import adjoint_times

_TOLERANCE = 0.1  # the oracle's; the corrective steps finish what it leaves
_SMOOTHING = 16.0  # entries of average size, added to each row's and column's own
_NEGLIGIBLE = 0.05  # a component leaves below this share of the least that can be detected
_JITTER = 1e-4  # keeps a matrix of cosines invertible


class Fit(NamedTuple):
    """Factors, and the observed values less the factors' own."""

    factors: Factors
    residual: jax.Array


class Balance(NamedTuple):
    """What turns factors into a singular value decomposition, with the values shared equally.

    Attributes:
        maps: A matrix for each factor to be multiplied by.
        strengths: The root mean square of each component's entries, largest first.
    """

    maps: tuple[jax.Array, jax.Array]
    strengths: jax.Array


def ratio(top: Scalar, bottom: Scalar) -> jax.Array:
    """Return `top / bottom`, or zero where the bottom is not positive, as for an unused column."""
    return jnp.where(bottom > 0, top / jnp.where(bottom > 0, bottom, 1), 0)


def column_means(table: jax.Array, counts: jax.Array) -> jax.Array:
    """Return each column's mean, with the rows weighted by how often they were observed."""
    return ratio(matmul(counts, table), counts.sum())


def noise_of(data: Observed, residual: jax.Array) -> jax.Array:
    """Return the residual's variance at a weight of one."""
    return ratio(dot(data.weights * residual, residual), data.size)


def least_strength(counts: tuple[jax.Array, jax.Array], noise: jax.Array) -> jax.Array:
    """Return the strength under which a component is lost in the noise of these observations."""
    usual = [ratio(dot(count, count), count.sum()) for count in counts]
    return jnp.sqrt(ratio(noise, jnp.sqrt(usual[0]) * jnp.sqrt(usual[1])))


def grow(fit: Fit, data: Observed, seed: jax.Array) -> Fit:
    """Add the oracle's vertices, each by line search, until one is no better than noise."""
    width = fit.factors.left.shape[1]

    def add_vertex(search: tuple[Fit, jax.Array, jax.Array]) -> tuple[Fit, jax.Array, jax.Array]:
        (factors, residual), rank, _ = search
        vertex, excess = _call_oracle(Fit(factors, residual), data, seed * width + rank)
        entries, found = data.entries(vertex), excess > 1
        weighted = data.weights * entries
        step = jnp.where(found, ratio(dot(weighted, residual), dot(weighted, entries)), 0)
        root = jnp.sqrt(abs(step))
        left = lax.dynamic_update_slice_in_dim(factors.left, root * vertex.left, rank, 1)
        right = lax.dynamic_update_slice_in_dim(
            factors.right, ratio(step, root) * vertex.right, rank, 1
        )
        return Fit(Factors(left, right), residual - step * entries), rank + 1, found

    start = fit, rank_of(fit.factors.right), jnp.bool_(True)
    return lax.while_loop(lambda search: search[2] & (search[1] < width), add_vertex, start)[0]


def _call_oracle(fit: Fit, data: Observed, seed: jax.Array) -> tuple[Factors, jax.Array]:
    """Return the best new vertex, and its singular value over the most that noise would give.

    The gradient's rows and columns are scaled to like sizes, or the busiest would take every
    vertex. What the factors already span is left out, as that is the corrective steps' work.
    """
    counts, size = data.counts, data.size
    gradient = -data.weights * fit.residual
    squares = gradient**2
    energies = data.sums(squares, 0), data.sums(squares, 1)
    total = energies[0].sum()
    smoothing = _SMOOTHING * ratio(total, size)
    scales = [
        ratio(1, jnp.sqrt((energy + ratio(count * total, count.sum())) / 2 + smoothing))
        for energy, count in zip(energies, counts, strict=True)
    ]
    outside = [_projector(ratio(f, s[:, None])) for f, s in zip(fit.factors, scales, strict=True)]

    def product(axis: int) -> Matvec:
        return lambda vector: outside[axis](
            scales[axis] * data.sums(gradient, axis, scales[1 - axis] * outside[1 - axis](vector))
        )

    shape = len(scales[0]), len(scales[1])
    operator = Operator(product(0), product(1), shape, gradient.dtype)
    vertex, value, _ = lmo.nuclear_factors(operator, tolerance=_TOLERANCE, seed=seed)
    # The norm of a matrix of independent noise is near a row's norm plus a column's.
    norms = [scales[k] ** 2 * data.sums(squares, k, scales[1 - k] ** 2) for k in (0, 1)]
    edge = sum(jnp.sqrt(dot(norm, ratio(norm, norm.sum()))) for norm in norms)

    def column(axis: int) -> jax.Array:
        vector = vertex[axis] * scales[axis]
        return ratio(vector, jnp.sqrt(column_means(vector**2, counts[axis])))[:, None]

    return Factors(column(0), column(1)), ratio(value, edge)


def _projector(basis: jax.Array) -> Matvec:
    """Return the function that removes from a vector its part in the span of these columns."""
    lengths, root = _gram_root(adjoint_times(basis, basis))
    inverse = jax.scipy.linalg.cho_solve((root, True), jnp.diag(ratio(1, lengths)))
    inverse = ratio(inverse, lengths[:, None])
    return lambda vector: vector - matmul(basis, matmul(inverse, matmul(vector, basis)))


def _gram_root(gram: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the lengths of some columns, and the Cholesky factor of their cosines."""
    lengths = jnp.sqrt(jnp.diag(gram))
    cosines = ratio(ratio(gram, lengths[:, None]), lengths[None])
    return lengths, jnp.linalg.cholesky(cosines + _JITTER * jnp.eye(len(gram), dtype=gram.dtype))


def balance(factors: Factors, counts: tuple[jax.Array, jax.Array], noise: jax.Array) -> Balance:
    """Find the matrix's components, and drop those that have faded. The rest of it is unchanged."""
    roots = []
    for factor, count in zip(factors, counts, strict=True):
        lengths, root = _gram_root(
            adjoint_times(factor, factor * ratio(count, count.sum())[:, None])
        )
        roots.append(lengths[:, None] * root)
    core = matmul(roots[0].T, roots[1])
    # This turns an infinity, on which LAPACK may never return, into NaN.
    u, strengths, vt = jnp.linalg.svd(core + 0 * core)
    rounding = 16 * jnp.finfo(strengths.dtype).eps * strengths[0]
    kept = strengths > jnp.maximum(_NEGLIGIBLE * least_strength(counts, noise), rounding)
    strengths = jnp.where(kept, strengths, 0)
    shares = ratio(1, jnp.sqrt(strengths))[None]
    return Balance((matmul(roots[1], vt.T) * shares, matmul(roots[0], u) * shares), strengths)


def correct(fit: Fit, data: Observed, sweeps: int) -> Fit:
    """Take corrective steps on the rows and on the columns in turn.

    The ridge on a component is what makes the fit shrink its singular value as is best for the
    squared error (Gavish and Donoho, 2017). For a weak component it is the nuclear norm's weight.
    """
    counts = data.counts

    def sweep(_: int, fit: Fit) -> Fit:
        noise = noise_of(data, fit.residual)
        maps, strengths = balance(fit.factors, counts, noise)
        fit = Fit(Factors(*map(matmul, fit.factors, maps, strict=True)), fit.residual)
        ridge = ratio(2 * noise, unshrunk(strengths, least_strength(counts, noise)))
        for axis in 0, 1:
            fit = _corrective_step(fit, data, axis, strengths, ridge)
        return fit

    return lax.fori_loop(0, sweeps, sweep, fit)


def unshrunk(strengths: jax.Array, least: jax.Array) -> jax.Array:
    """Return the true strengths that would be estimated as these."""
    return (strengths + jnp.hypot(strengths, 2 * least)) / 2


def _corrective_step(
    fit: Fit, data: Observed, axis: int, strengths: jax.Array, ridge: jax.Array
) -> Fit:
    """Move each row of one factor along its preconditioned gradient, by its own line search."""
    own, other, counts = fit.factors[axis], fit.factors[1 - axis], data.counts[axis]

    def beside_other(table: jax.Array) -> Factors:
        return Factors(other, table) if axis else Factors(table, other)

    # The ridge pulls toward the average row, which is the best guess at one that is seldom seen.
    shrinkage = ridge[None] * (own - column_means(own, counts)[None])
    descent = data.sums(data.weights * fit.residual, axis, other) - shrinkage
    direction = ratio(descent, counts[:, None] * strengths[None] + ridge[None])
    change = data.entries(beside_other(direction))
    curvature = data.sums(data.weights * change**2, axis) + matmul(direction**2, ridge)
    steps = ratio((descent * direction).sum(1), curvature)
    residual = fit.residual - data.spread(steps, axis) * change
    return Fit(beside_other(own + steps[:, None] * direction), residual)


def refit(factors: Factors, data: Observed, values: jax.Array, seed: jax.Array, sweeps: int) -> Fit:
    """Grow these factors and correct them, to fit the values."""
    return correct(grow(Fit(factors, values - data.entries(factors)), data, seed), data, sweeps)
