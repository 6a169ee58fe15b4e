"""Oracles that treat a whole pytree as one vector."""

import jax
import jax.numpy as jnp
from jax import lax

from ofwjax._checks import check_range, check_real
from ofwjax._tree import PyTree, Scalar, cast_like, ravel, real_like, widen
from ofwjax.linalg.reductions import argmax_magnitude, argmin, max_magnitude, safe_scale, unit


def nan_unless_finite(probe: jax.Array, value: jax.Array) -> jax.Array:
    """`value` where `probe` is finite and NaN elsewhere, so that no bad input looks plausible."""
    return jnp.where(jnp.isfinite(probe), value, jnp.nan)


def _one_hot(like: jax.Array, index: jax.Array, value: jax.Array) -> jax.Array:
    # A comparison fuses into the step that reads it, where a scatter would need its own array.
    elsewhere = nan_unless_finite(max_magnitude(like), jnp.zeros((), like.dtype))
    return jnp.where(lax.iota(jnp.int32, like.size) == index, value + elsewhere, elsewhere)


def l1_ball(direction: PyTree, radius: Scalar = 1.0) -> PyTree:
    """The vertex of `sum |v| <= radius`: all on the direction's largest entry, against its sign.

    >>> l1_ball(jnp.array([1.0, -2.0]))
    Array([0., 1.], dtype=float32)
    """
    check_range("radius", radius)
    g, unravel = ravel(direction)
    index = argmax_magnitude(g)
    largest = lax.dynamic_index_in_dim(g, index, keepdims=False, allow_negative_indices=False)
    return unravel(_one_hot(g, index, -real_like(radius, g) * jnp.sign(largest)))


def l2_ball(direction: PyTree, radius: Scalar = 1.0) -> PyTree:
    """The point of `|v|_2 <= radius` opposite the direction."""
    check_range("radius", radius)
    g, unravel = ravel(direction)
    largest = max_magnitude(g)
    return unravel(
        unit(g / safe_scale(largest)) * nan_unless_finite(largest, -real_like(radius, g))
    )


def linf_ball(direction: PyTree, radius: Scalar = 1.0) -> PyTree:
    """The corner of `max |v| <= radius` opposite the direction; zero where that is zero."""
    check_range("radius", radius)

    def corner(g: jax.Array) -> jax.Array:
        return nan_unless_finite(g, -real_like(radius, g) * jnp.sign(g))

    return cast_like(jax.tree.map(corner, widen(direction)), direction)


def simplex(direction: PyTree, radius: Scalar = 1.0) -> PyTree:
    """The vertex of `v >= 0, sum v = radius`: all on the direction's smallest entry."""
    check_range("radius", radius)
    check_real("The simplex", direction)
    g, unravel = ravel(direction)
    return unravel(_one_hot(g, argmin(g), real_like(radius, g)))


def box(direction: PyTree, lower: PyTree, upper: PyTree) -> PyTree:
    """The corner of `lower <= v <= upper` opposite the direction; midway where that is zero.

    Each bound is a number, an array that broadcasts, or a pytree of those like the direction.
    """
    check_real("A box", direction)

    def corner(g: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
        return nan_unless_finite(
            g, jnp.where(g > 0, low, jnp.where(g < 0, high, low / 2 + high / 2))
        )

    wide = widen(direction)
    return cast_like(
        jax.tree.map(corner, wide, spread(lower, wide), spread(upper, wide)), direction
    )


def spread(bound: PyTree, like: PyTree) -> PyTree:
    """Broadcast a number, an array or a pytree prefix to the shapes and dtypes of `like`."""
    return jax.tree.map(
        lambda value, leaf: jnp.broadcast_to(jnp.asarray(value, leaf.dtype), leaf.shape),
        jax.tree.broadcast(bound, like),
        like,
    )
