"""Oracles for the Lp balls, the simplices and the box. Each treats a pytree as one vector."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from ofwjax._checks import check_real
from ofwjax._tree import PyTree, Scalar, cast_like, is_traced, ravel, widen
from ofwjax.linalg.products import divide, multiply
from ofwjax.linalg.reductions import (
    argmax_magnitude,
    argmin,
    entry,
    max_magnitude,
    negated_positions,
    safe_scale,
    unit,
)
from ofwjax.linalg.selection import largest
from ofwjax.lmo.arguments import (
    check_exponent,
    check_finite,
    is_leaf,
    nan_unless_finite,
    one_number,
    same_structure,
    spread,
)

_SHORT = 128  # up to here taking every sign is quicker than waiting for the index


def one_hot(like: jax.Array, index: jax.Array, value: jax.Array) -> jax.Array:
    """Zeros but for `value`, which broadcasts, at `index`; all NaN unless `like` is finite."""
    # A comparison fuses into the step that reads it, where a scatter would need its own array.
    elsewhere = nan_unless_finite(max_magnitude(like), jnp.zeros((), like.dtype))
    return jnp.where(negated_positions(like.size) == -index, value + elsewhere, elsewhere)


def sign(g: jax.Array) -> jax.Array:
    """`g / |g|`, or zero; its derivative is finite everywhere."""
    if not jnp.iscomplexobj(g):
        return jnp.sign(g)
    return jnp.where(g == 0, 0, jnp.sign(jnp.where(g == 0, 1, g)))


def against(g: jax.Array, radius: Scalar) -> jax.Array:
    """For each entry, the number of magnitude `radius` that opposes it; zero for a zero."""
    return multiply(sign(g), -one_number("radius", radius, g))


def l1_ball(direction: PyTree, radius: Scalar = 1.0) -> PyTree:
    """The vertex of `sum |v| <= radius`: all on the direction's largest entry, against its sign.

    >>> l1_ball(jnp.array([1.0, -2.0]))
    Array([0., 1.], dtype=float32)
    """
    g, unravel = ravel(direction)
    if g.size <= _SHORT:
        return unravel(one_hot(g, argmax_magnitude(g), against(g, radius)))
    return unravel(one_hot(g, *l1_nonzero(g, radius)))


def l1_nonzero(g: jax.Array, radius: Scalar) -> tuple[jax.Array, jax.Array]:
    """The index and the value of the one nonzero entry of the L1 ball's vertex."""
    index = argmax_magnitude(g)
    return index, against(entry(g, index), radius)


def l2_ball(direction: PyTree, radius: Scalar = 1.0) -> PyTree:
    """The point of `|v|_2 <= radius` opposite the direction."""
    g, unravel = ravel(direction)
    peak = max_magnitude(g)
    length = nan_unless_finite(peak, -one_number("radius", radius, g))
    return unravel(multiply(unit(divide(g, safe_scale(peak))), length))


def linf_ball(direction: PyTree, radius: Scalar = 1.0) -> PyTree:
    """The corner of `max |v| <= radius` opposite the direction; zero where that is zero."""

    def corner(g: jax.Array) -> jax.Array:
        return nan_unless_finite(g, against(g, radius))

    return cast_like(jax.tree.map(corner, widen(direction)), direction)


def lp_ball(direction: PyTree, p: float, radius: Scalar = 1.0) -> PyTree:
    """The point of `|v|_p <= radius` at which Hölder's inequality is tight, for 1 <= p <= inf.

    >>> lp_ball(jnp.array([3.0, 4.0]), 2).round(3)
    Array([-0.6, -0.8], dtype=float32)
    """
    p = check_exponent(p)
    g, unravel = ravel(direction)
    if p < 1 + 8 * float(jnp.finfo(g.dtype).eps):  # the power would turn rounding into overflow
        return l1_ball(direction, radius)
    if p in (2, math.inf):
        return (l2_ball if p == 2 else linf_ball)(direction, radius)
    peak = max_magnitude(g)
    share = shares(g, peak)
    weight = power(share, 1 / (p - 1))
    total = jnp.sum(weight * share)  # the sum of weight ** p
    length = -one_number("radius", radius, g) * power(total, -1 / p)
    return unravel(multiply(sign(g), nan_unless_finite(peak, length) * weight))


def shares(g: jax.Array, peak: jax.Array) -> jax.Array:
    """Each magnitude over the largest, `peak`, at any scale."""
    scale = safe_scale(peak)
    # Only at the very top of the range is the scale short of the peak. A second division
    # would be folded into the first.
    return jnp.abs(divide(g, scale)) * jnp.where(peak > scale, scale / jnp.maximum(peak, scale), 1)


def power(base: jax.Array, exponent: float) -> jax.Array:
    """`base ** exponent`, but zero at zero with derivative zero. Unlike `**`, it is vectorised."""
    positive = base > 0
    safe = jnp.where(positive, base, 1)
    if exponent in (0.5, 1, 2):
        raised = jnp.sqrt(safe) if exponent == 0.5 else safe ** int(exponent)
    else:
        raised = jnp.exp(exponent * jnp.log(safe))
    return jnp.where(positive, raised, 0)


def simplex(direction: PyTree, radius: Scalar = 1.0) -> PyTree:
    """The vertex of `v >= 0, sum v = radius`: all on the direction's smallest entry."""
    g, unravel = ravel(direction)
    return unravel(one_hot(g, *simplex_nonzero(g, radius)))


def simplex_nonzero(
    g: jax.Array, radius: Scalar, slack: bool = False
) -> tuple[jax.Array, jax.Array]:
    """As `l1_nonzero`, for the simplex. With `slack`, the sum may fall short of the radius."""
    check_real("The simplex", g)
    index, mass = argmin(g), one_number("radius", radius, g)
    return index, jnp.where(entry(g, index) < 0, mass, 0) if slack else mass


def unit_simplex(direction: PyTree, radius: Scalar = 1.0) -> PyTree:
    """The vertex of `v >= 0, sum v <= radius`: the simplex's, or zero if no entry is negative."""
    g, unravel = ravel(direction)
    return unravel(one_hot(g, *simplex_nonzero(g, radius, slack=True)))


def capped_simplex(direction: PyTree, cap: Scalar, radius: Scalar = 1.0) -> PyTree:
    """The vertex of `0 <= v <= cap, sum v = radius`: it fills the smallest entries first.

    >>> capped_simplex(jnp.array([3.0, 1.0, 2.0]), 0.75)
    Array([0.  , 0.75, 0.25], dtype=float32)
    """
    check_real("The simplex", direction)
    g, unravel = ravel(direction)
    cap, radius = capacity(cap, radius, g)
    count = jnp.minimum(jnp.floor(radius / cap), g.size)
    full = largest(-g, count.astype(jnp.int32))
    rest = jnp.clip(radius - count * cap, 0, cap)
    partial = one_hot(g, argmin(jnp.where(full, jnp.finfo(g.dtype).max, g)), rest)
    return unravel(jnp.maximum(jnp.where(full, cap, 0), partial))


def capacity(cap: Scalar, radius: Scalar, like: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A capped simplex's cap and radius, checked. A traced radius that cannot fit becomes NaN."""
    with jax.ensure_compile_time_eval():
        cap = one_number("cap", cap, like, positive=True)
        radius = one_number("radius", radius, like)
        fits = cap * like.size >= radius * (1 - 1e-6)
    if not is_traced(fits) and not fits:
        raise ValueError(
            f"cap must be at least radius / n = {float(radius) / like.size:g} for {like.size} "
            f"entries, got {float(cap):g}: the set is empty."
        )
    return cap, jnp.where(fits, radius, jnp.nan)


def box(direction: PyTree, lower: PyTree, upper: PyTree) -> PyTree:
    """The corner of `lower <= v <= upper` opposite the direction; midway where that is zero.

    Each bound is a number, an array that broadcasts, or a pytree of those like the direction.
    """
    check_real("A box", direction)
    wide = widen(direction)
    check_bounds(lower, upper, wide)

    def corner(g: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
        return nan_unless_finite(
            g, jnp.where(g > 0, low, jnp.where(g < 0, high, low / 2 + high / 2))
        )

    return cast_like(
        jax.tree.map(corner, wide, spread(lower, wide), spread(upper, wide)), direction
    )


def check_bounds(lower: PyTree, upper: PyTree, like: PyTree = None) -> None:
    """Raise unless the bounds are finite and in order, as far as their values are known."""
    if is_traced((lower, upper)):
        return
    check_finite("A box's bound", (lower, upper))
    if is_leaf(lower) and np.ndim(lower) == 0 and not is_leaf(upper):
        jax.tree.map(lambda high: check_bounds(lower, high), upper)
    elif is_leaf(upper) and np.ndim(upper) == 0 and not is_leaf(lower):
        jax.tree.map(lambda low: check_bounds(low, upper), lower)
    elif same_structure(lower, upper):
        for pair in zip(jax.tree.leaves(lower), jax.tree.leaves(upper), strict=True):
            low, high = np.broadcast_arrays(*(np.asarray(bound, float) for bound in pair))
            if (wrong := low > high).any():
                raise ValueError(
                    f"lower must be at most upper, got {low[wrong][0]:g} > {high[wrong][0]:g}."
                )
    elif like is not None:  # only the params can say how bounds of unlike structure pair up
        with jax.ensure_compile_time_eval():
            check_bounds(spread(lower, like), spread(upper, like))
