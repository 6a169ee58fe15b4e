"""A matrix's polar factor, from matrix products alone.

Each Newton-Schulz step applies an odd polynomial of degree 5 to the singular values, and leaves the
singular vectors as they are. The polynomials are those of Amsel et al., "The Polar Express" (2025),
<https://arxiv.org/abs/2505.16932>. Their values oscillate around 1, so the result is divided by
their peak, and no singular value ends above 1.
"""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ofwjax.linalg.products import coarse_product, dot, matmul, multiply

type Polynomial = tuple[float, float, float]  # the coefficients of x, x^3 and x^5

_POLAR_EXPRESS = [
    (8.28721, -23.59589, 17.30039),
    (4.10706, -2.94785, 0.54484),
    (3.94869, -2.90890, 0.55182),
    (3.31842, -2.48849, 0.51005),
    (2.30065, -1.66890, 0.41881),
    (1.89130, -1.26800, 0.37680),
]
_CONVERGENT = (1.875, -1.25, 0.375)
MIN_STEPS = 3


class Plan(NamedTuple):
    """The steps for a matrix whose singular values are at most 1, and what they achieve.

    Attributes:
        polynomials: One for each step.
        floor: The least singular value that they are designed to lift.
        least: What each singular value above the floor is lifted to, at least.
    """

    polynomials: tuple[Polynomial, ...]
    floor: float
    least: float


@functools.cache
def plan(steps: int, coarse: bool = False) -> Plan:
    """Return the plan of this many steps. A `coarse` one has room for bfloat16's rounding."""
    # A polynomial rises steeply past its interval, so rounding must not carry a value there.
    safety, margin = (1.05, 1.025) if coarse else (1.01, 1.004)
    table = np.array(_POLAR_EXPRESS + [_CONVERGENT] * steps)
    powers = np.array([1, 3, 5])
    # Fewer than five steps skip the first polynomials, and start on the interval that those leave.
    skipped = max(5 - steps, 0)
    floor, top = _extremes(table[:skipped], 1e-3, 1.0)
    chosen = table[skipped : skipped + steps] / safety**powers
    chosen[0] *= top**powers
    floor /= top
    least, peak = _extremes(chosen, floor, 1.0)
    chosen[-1] /= peak * margin
    floor = max(floor, 0.02) if coarse else floor  # rounding the input blurs smaller values
    return Plan(tuple(map(tuple, chosen.tolist())), floor, least / (peak * margin**2))


def _extremes(polynomials: np.ndarray, low: float, high: float) -> tuple[float, float]:
    """The interval onto which the polynomials, one after another, map this one."""
    for a, b, c in polynomials:
        x = np.linspace(low, high, 2001)
        values = a * x + b * x**3 + c * x**5
        low, high = values.min(), values.max()
    return float(low), float(high)


def is_coarse(dtype: Any) -> bool:
    """Whether the steps can take their products in this dtype, to be quicker than in float32."""
    return jnp.dtype(dtype) in (jnp.bfloat16, jnp.float16)


def newton_schulz(matrix: jax.Array, steps: int, dtype: Any = None) -> jax.Array:
    """Return the polar factor of a finite matrix whose largest entry is near 1, as `plan` states.

    The singular values are measured against their 8-norm, which the first step finds at no cost.
    That is at most `rank^(1/8)` times the largest. `dtype` is that of the products' inputs.
    """
    rows, columns = matrix.shape
    if rows > columns:
        return newton_schulz(matrix.T, steps, dtype).T
    coarse = dtype is not None
    # Several steps on the Gram matrix cost less than on a wide matrix. But they multiply its
    # rounding error by the square of their slope at zero, which limits how many can share one.
    together = 1 if coarse or 2 * columns < 3 * rows else 4 if steps == 4 else 3
    x = matrix
    groups = itertools.batched(plan(steps, coarse).polynomials, together, strict=False)
    for index, polynomials in enumerate(groups):
        x = _steps_on_gram(x, polynomials, dtype, normalise=index == 0)
    return x


def _steps_on_gram(
    x: jax.Array, polynomials: tuple[Polynomial, ...], dtype: Any, normalise: bool
) -> jax.Array:
    """Apply the polynomials to a wide matrix, which is read twice however many they are."""

    def product(a: jax.Array, b: jax.Array) -> jax.Array:
        return matmul(a, b) if dtype is None else coarse_product(a, b, jnp.dtype(dtype))

    gram, scale = product(x, x.T.conj()), jnp.ones((), x.real.dtype)
    if normalise:  # by the trace first, so that the eighth powers cannot overflow
        scale = jax.lax.rsqrt(jnp.maximum(gram.trace().real, 1e-12))
        gram = multiply(gram, scale**2)
    square = product(gram, gram)
    if normalise:
        norm = jnp.maximum(dot(square, square), 1e-24) ** (1 / 8)
        gram, square, scale = multiply(gram, norm**-2), multiply(square, norm**-4), scale / norm

    identity, factors = jnp.eye(len(x), dtype=x.dtype), list[jax.Array]()
    for a, b, c in polynomials:
        if factors:
            gram = product(factors[-1], product(gram, factors[-1]))
            square = product(gram, gram)
        factors.append(a * identity + b * gram + c * square)
    return product(multiply(functools.reduce(product, reversed(factors)), scale), x)
