"""Online Newton step: the rival for exp-concave losses, such as a portfolio's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from ofwjax._checks import check_range, check_real
from ofwjax._tree import PyTree, Scalar, pytree_class, ravel, real_like, size, widen
from ofwjax.linalg.products import dot, matmul
from ofwjax.linalg.reductions import safe_scale
from ofwjax.methods.interface import transformation
from ofwjax.methods.projected import check_projectable, updates_to
from ofwjax.sets import Domain, Set, Simplex, as_set

MAX_SIZE = 8192
_MAX_STEPS = 500
_TOLERANCE = 1e-6  # of a round's decrease, below which a step of its search ends that search


class NewtonState(NamedTuple):
    """The rounds played, the validity, and the sum of the gradients' outer products."""

    count: jax.Array  # type: ignore[assignment]
    is_valid: jax.Array
    outer_products: jax.Array


@pytree_class
class NewtonStep:
    domain: Set
    gamma: Scalar
    epsilon: Scalar

    def init(self, params: PyTree) -> NewtonState:
        check_real("Online Newton step", params)
        if size(params) > MAX_SIZE:
            raise ValueError(
                f"Online Newton step takes up to {MAX_SIZE} entries, got {size(params)}."
            )
        x, _ = ravel(params)
        is_valid = self.domain.contains(lax.stop_gradient(params))
        return NewtonState(jnp.int32(0), is_valid, jnp.zeros((x.size, x.size), x.dtype))

    def update(
        self, gradient: PyTree, state: NewtonState, params: PyTree, **extra: Any
    ) -> tuple[PyTree, NewtonState]:
        (x, unravel), (g, _) = ravel(widen(params)), ravel(gradient)
        gamma, epsilon = (real_like(number, x) for number in (self.gamma, self.epsilon))
        products = state.outer_products + jnp.outer(g, g)
        is_valid = state.is_valid & jnp.isfinite(products.trace()) & (gamma > 0) & (epsilon > 0)
        metric = gamma * (products + epsilon * jnp.eye(x.size, dtype=x.dtype))
        point = _minimise(lambda y: ravel(self.domain.project(unravel(y)))[0], metric, g, x)
        after = NewtonState(optax.safe_increment(state.count), is_valid, products)
        return updates_to(unravel(point), params, is_valid), after


class PortfolioState(NamedTuple):
    """The rounds played, the validity, and the two terms of the quadratic to minimise."""

    count: jax.Array  # type: ignore[assignment]
    is_valid: jax.Array
    metric: jax.Array
    linear: jax.Array


@pytree_class
class PortfolioNewtonStep:
    domain: Simplex
    beta: Scalar
    delta: Scalar

    def init(self, params: PyTree) -> PortfolioState:
        count, is_valid, zeros = NewtonStep(self.domain, 1.0, 1.0).init(params)
        return PortfolioState(count, is_valid, jnp.eye(len(zeros), dtype=zeros.dtype), zeros[0])

    def update(
        self, gradient: PyTree, state: PortfolioState, params: PyTree, **extra: Any
    ) -> tuple[PyTree, PortfolioState]:
        (x, unravel), (g, _) = ravel(widen(params)), ravel(gradient)
        # On the simplex a gradient's mean is a constant, which would swamp the rest in float32.
        centred = g - g.mean()
        weight = g.mean() * self.domain.radius + self.delta * (1 + 1 / self.beta)
        metric = state.metric + jnp.outer(centred, centred)
        linear = state.linear + real_like(weight, x) * centred
        is_valid = state.is_valid & jnp.isfinite(metric.trace() + linear.sum())
        point = _minimise(self.domain.project, metric, matmul(metric, x) + linear, x)
        after = PortfolioState(optax.safe_increment(state.count), is_valid, metric, linear)
        return updates_to(unravel(point), params, is_valid), after


def _minimise(
    project: Callable[[jax.Array], jax.Array], metric: jax.Array, g: jax.Array, x: jax.Array
) -> jax.Array:
    """The feasible y with the least `<g, y - x> + (y - x)' metric (y - x) / 2`.

    It takes projected gradient steps of Barzilai and Borwein's lengths, each with an exact line
    search. A short step can stall, so it stops after three in a row that gain almost nothing.
    """

    def step(loop: tuple) -> tuple:
        y, slope, length, gained, stalls, steps = loop
        move = project(y - length * slope) - y
        change = matmul(metric, move)
        descent, curvature = -dot(slope, move), safe_scale(dot(move, change))
        share = jnp.clip(descent / curvature, 0, 1)
        gain = share * descent / 2
        stalls = jnp.where(gain > _TOLERANCE * gained, 0, stalls + 1)
        length = dot(move, move) / curvature
        return y + share * move, slope + share * change, length, gained + gain, stalls, steps + 1

    start = x, g, 1 / metric.diagonal().mean(), real_like(0, x), jnp.int32(0), jnp.int32(0)
    return lax.while_loop(lambda loop: (loop[4] < 3) & (loop[5] < _MAX_STEPS), step, start)[0]


def online_newton_step(
    domain: Domain, gamma: Scalar, epsilon: Scalar = 1.0
) -> optax.GradientTransformationExtraArgs:
    """Online Newton step (Hazan, Agarwal and Kale, Machine Learning 2007).

        A <- A + g g',  from A = epsilon I
        x <- the point of the domain nearest to x - A^-1 g / gamma, in the norm of A

    For alpha-exp-concave losses in n dimensions, `gamma = min(1 / (4 G D), alpha) / 2` and
    `epsilon = 1 / (gamma D)^2` give a static regret of at most 5 (1 / alpha + G D) n log T. The
    state is an n x n matrix. The nearest point comes from an iteration, so reverse-mode derivatives
    do not pass through it.

    Args:
        domain: A set that has a projection, or a pytree of those, with up to 8,192 real entries.
        gamma: A positive number. A smaller one takes longer steps.
        epsilon: A positive number.

    Reference: <https://doi.org/10.1007/s10994-007-5016-8>

    >>> from ofwjax import sets
    >>> opt, x = online_newton_step(sets.Box(-1.0, 1.0), gamma=1.0), jnp.zeros(1)
    >>> opt.update(jnp.array([1.0]), opt.init(x), x)[0]
    Array([-0.5], dtype=float32)
    """
    check_projectable(domain := as_set(domain))
    check_range("gamma", gamma, open_low=True)
    check_range("epsilon", epsilon, open_low=True)
    return transformation(NewtonStep(domain, gamma, epsilon))


def portfolio_newton_step(
    domain: Simplex, beta: Scalar = 1.0, delta: Scalar = 0.125
) -> optax.GradientTransformationExtraArgs:
    """The ONS of the portfolio literature (Agarwal, Hazan, Kale and Schapire, ICML 2006).

        A = I + sum of g g',  b = -(1 + 1 / beta) sum of g
        x <- the point of the simplex nearest to delta A^-1 b, in the norm of A

    The loss is `-log(relatives @ x)`. The defaults are those of the paper's experiments and of the
    OLPS toolbox. They favour assets that have fallen, and are not those of its regret bound.

    >>> opt, x = portfolio_newton_step(Simplex()), jnp.array([0.5, 0.5])
    >>> bool(opt.update(jnp.array([-1.1, -0.9]), opt.init(x), x)[0][0] < 0)
    True
    """
    if not isinstance(domain, Simplex):
        raise TypeError(f"A portfolio needs a Simplex, got {type(domain).__name__}.")
    check_range("beta", beta, open_low=True)
    check_range("delta", delta, open_low=True)
    return transformation(PortfolioNewtonStep(domain, beta, delta))
