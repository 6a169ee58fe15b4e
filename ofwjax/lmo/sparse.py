"""Oracles for the norm balls whose vertices are sparse. Each treats a pytree as one vector."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ofwjax._checks import check_range
from ofwjax._scan import only_if
from ofwjax._tree import PyTree, Scalar, is_traced, ravel, real_like, widen
from ofwjax.linalg.prefixes import best_prefix
from ofwjax.linalg.products import divide, multiply
from ofwjax.linalg.reductions import argmax_magnitude, entry, max_magnitude, rescale, unit
from ofwjax.linalg.selection import largest_magnitudes
from ofwjax.lmo.arguments import check_k, nan_unless_finite, one_number, spread
from ofwjax.lmo.vectors import against, l1_ball, one_hot, sign


def weighted_l1_ball(direction: PyTree, weights: PyTree, radius: Scalar = 1.0) -> PyTree:
    """The vertex of `sum weights |v| <= radius`. The weights are positive, and broadcast."""
    g, unravel = ravel(direction)
    w = entry_weights(weights, direction)
    ratios = lax.stop_gradient(divide(g, w))
    best = max_magnitude(ratios)
    # Scaling first costs another pass, which only a ratio out of the dtype's range needs.
    extreme = (best < jnp.finfo(best.dtype).tiny) | jnp.isinf(best)
    rescaled = lambda _: argmax_magnitude(lax.stop_gradient(divide(rescale(g)[0], w)))  # noqa: E731
    index = only_if(extreme, rescaled, argmax_magnitude(ratios))
    length = one_number("radius", radius, g) / entry(w, index)
    return unravel(one_hot(g, index, multiply(sign(entry(g, index)), -length)))


def entry_weights(weights: PyTree, like: PyTree) -> jax.Array:
    """One weight for each entry of `like`, as a vector. A bad traced one becomes NaN."""
    check_weights(weights)
    w = ravel(spread(weights, widen(like), "weights"))[0].real
    return jnp.where(w > 0, w, jnp.nan)


def check_weights(weights: PyTree) -> None:
    """Raise unless every weight is positive."""
    for leaf in jax.tree.leaves(weights):
        check_range("weights", leaf, open_low=True, remedy="Otherwise the set is unbounded.")


def group_l1_ball(direction: PyTree, groups: PyTree, radius: Scalar = 1.0) -> PyTree:
    """The vertex of `sum over groups of |v_group|_2 <= radius`: all on the longest group.

    `groups` labels each of the n entries with an integer below n, and broadcasts.

    >>> group_l1_ball(jnp.array([3.0, 4.0, -4.5]), [0, 0, 1]).round(3) + 0
    Array([-0.6, -0.8,  0. ], dtype=float32)
    """
    g, unravel = ravel(direction)
    g, peak = rescale(g)
    labels, squares = group_squares(g, groups, direction)
    length = nan_unless_finite(peak, -one_number("radius", radius, g))
    length = nan_unless_finite(max_magnitude(squares), length)
    return unravel(multiply(unit(jnp.where(labels == argmax_magnitude(squares), g, 0)), length))


def group_squares(vector: jax.Array, groups: PyTree, like: PyTree) -> tuple[jax.Array, jax.Array]:
    """Each entry's label, and each group's squared length: NaN if a traced label is bad."""
    check_groups(groups, vector.size - 1)
    spread_out = jax.tree.leaves(spread(groups, widen(like), "groups", jnp.int32))
    labels = jnp.concatenate([leaf.ravel() for leaf in spread_out])
    valid = (labels >= 0) & (labels < vector.size)
    squares = jnp.where(valid, (vector.conj() * vector).real, jnp.nan)
    return labels, jax.ops.segment_sum(squares, labels, vector.size, mode="clip")


def check_groups(groups: PyTree, highest: float = np.inf) -> None:
    """Raise unless the labels are integers from 0 to `highest`."""
    for leaf in jax.tree.leaves(groups):
        if not jnp.issubdtype(jnp.result_type(leaf), jnp.integer):
            raise TypeError(f"groups must be integer labels, got dtype {jnp.result_type(leaf)}.")
        check_range("groups", leaf, 0, highest, remedy="Number the groups from 0.")


def k_sparse(direction: PyTree, k: int, radius: Scalar = 1.0) -> PyTree:
    """The vertex of `max |v| <= radius, sum |v| <= k radius`: against the k largest entries.

    >>> k_sparse(jnp.array([3.0, -1.0, 2.0]), 2)
    Array([-1.,  0., -1.], dtype=float32)
    """
    g, unravel = ravel(direction)
    chosen = largest_magnitudes(g, check_k(k, g.size))
    vertex = jnp.where(chosen, against(g, radius), 0)
    return unravel(nan_unless_finite(max_magnitude(g), vertex))


def k_norm_ball(direction: PyTree, k: int, radius: Scalar = 1.0) -> PyTree:
    """The vertex of `sum of the k largest |v| <= radius`: one entry, or `radius / k` on all."""
    g, unravel = ravel(direction)
    k = check_k(k, g.size)
    magnitudes = jnp.abs(rescale(g)[0])
    dense = magnitudes.sum() > k * entry(magnitudes, argmax_magnitude(g))
    corner = multiply(sign(g), -one_number("radius", radius, g) / k)
    return unravel(jnp.where(dense, corner, l1_ball(g, radius)))


def ordered_weight_ball(direction: PyTree, weights: PyTree, radius: Scalar = 1.0) -> PyTree:
    """The vertex of `sum weights[i] * (i-th largest |v|) <= radius`, for weights that never rise.

    It is level on the j largest entries of the direction, for the best j.
    """
    g, unravel = ravel(direction)
    scaled, peak = rescale(g)
    budget = jnp.cumsum(rank_weights(weights, g))
    chosen, count = best_prefix(jnp.abs(scaled), budget)
    level = -one_number("radius", radius, g) / entry(budget, count - 1)
    vertex = jnp.where(chosen, multiply(sign(g), level), 0)
    return unravel(nan_unless_finite(peak, vertex))


def rank_weights(weights: PyTree, like: jax.Array) -> jax.Array:
    """One weight for each rank in the vector `like`. Traced ones that make no norm are NaN."""
    check_rank_weights(weights)
    w = real_like(weights, like)
    if w.shape != like.shape:
        raise ValueError(f"weights must have shape {like.shape}, one per entry; got {w.shape}.")
    return jnp.where((w[0] > 0) & (w >= 0) & (w <= jnp.append(w[0], w[:-1])), w, jnp.nan)


def check_rank_weights(weights: PyTree) -> None:
    """Raise unless the weights make a norm."""
    check_range("weights", weights)
    if not is_traced(weights):
        w = np.atleast_1d(np.asarray(weights, float))
        if not w.size or (w[..., 0] == 0).any() or (np.diff(w) > 0).any():
            raise ValueError(f"weights must start above zero and never rise, got {w}. Sort them.")
