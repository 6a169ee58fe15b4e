"""Methods that take one Frank-Wolfe step a round toward the regularised leader.

The leader minimises all the linearised losses so far, plus a multiple of the squared distance from
the first point x_1. Below, t counts from 1, D is the domain's diameter, and G bounds the gradients'
Euclidean norm.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial

from ofwjax._checks import check_range
from ofwjax._tree import PyTree, Scalar, is_traced, pytree_class, static, widen
from ofwjax.linalg.products import divide, multiply
from ofwjax.methods.kernel import frank_wolfe
from ofwjax.methods.rates import check_horizon, decay
from ofwjax.sets import Domain, Set, as_set


class LeaderState(NamedTuple):
    gradient_sum: PyTree
    anchor: PyTree
    regulariser: jax.Array


@pytree_class
class Leader:
    """The direction rule `d = (D / G) (sum of gradients) + regulariser (x - x_1)`.

    Attributes:
        regulariser: `regulariser(previous, t)` is the regulariser's weight in round t, given its
            weight in the round before, or zero in the first round.
        lagged: Whether the sum leaves out the round's own gradient.
    """

    domain: Set
    gradient_bound: Scalar
    regulariser: Partial
    lagged: bool = static(default=False)

    def __post_init__(self) -> None:
        remedy = "It bounds the Euclidean norm of the gradients."
        check_range("gradient_bound", self.gradient_bound, open_low=True, remedy=remedy)

    def init(self, params: PyTree) -> LeaderState:
        wide = widen(params)
        zeros, anchor = jax.tree.map(jnp.zeros_like, wide), jax.tree.map(jnp.copy, wide)
        return LeaderState(zeros, anchor, jnp.zeros((), float))

    def update(
        self, gradient: PyTree, state: LeaderState, params: PyTree, count: jax.Array, **extra: Any
    ) -> tuple[PyTree, LeaderState]:
        regulariser = jnp.asarray(
            self.regulariser(state.regulariser, count.astype(float) + 1), state.regulariser.dtype
        )
        bound = jnp.where(self.gradient_bound > 0, self.gradient_bound, jnp.nan)
        diameter = self.domain.diameter(params)

        def direction(g: jax.Array, past: jax.Array, x: jax.Array, first: jax.Array) -> jax.Array:
            # With 0 * g, a non-finite gradient is caught in its own round even when the sum lags.
            total = past + (0 * g if self.lagged else g)
            scaled = multiply(divide(total, bound), diameter)
            return scaled + multiply(x - first, regulariser)

        return (
            jax.tree.map(direction, gradient, state.gradient_sum, widen(params), state.anchor),
            LeaderState(optax.tree.add(state.gradient_sum, gradient), state.anchor, regulariser),
        )


def _hazan_regulariser(horizon: Scalar, previous: jax.Array, t: jax.Array) -> jax.Array:
    return 4 * horizon**0.75


def _weibel_regulariser(horizon: Scalar | None, previous: jax.Array, t: jax.Array) -> jax.Array:
    return 2 * ((t if horizon is None else horizon) / 3) ** 0.75


def _hazan_kale_regulariser(previous: jax.Array, t: jax.Array) -> jax.Array:
    return previous + 2 * t**-0.25


def hazan_leader(domain: Set, gradient_bound: Scalar, horizon: Scalar) -> Leader:
    """Return the direction rule of online conditional gradient, divided by `eta G / D`."""
    return Leader(
        domain, gradient_bound, Partial(_hazan_regulariser, check_horizon(horizon)), lagged=True
    )


def online_conditional_gradient(
    domain: Domain, gradient_bound: Scalar, horizon: Scalar
) -> optax.GradientTransformationExtraArgs:
    """Online conditional gradient (Hazan, Introduction to Online Convex Optimization, chapter 7).

        d = eta (g_1 + ... + g_(t-1)) + 2 (x - x_1),  with eta = D / (2 G T^(3/4))
        x <- (1 - s) x + s LMO(d),  with s = min(1, 2 / sqrt(t))

    For any convex losses, the static regret is at most 8 D G T^(3/4). As in the book, a gradient
    counts only from the round after its own. Unlike the book's, this step stays put when d is zero,
    as it is in the first round.

    Args:
        domain: A set that knows its diameter D, or a pytree of those.
        gradient_bound: G, a bound on the Euclidean norm of the gradients.
        horizon: The number of rounds T.

    Returns:
        An optax optimiser.

    Reference: <https://arxiv.org/abs/1909.05207>

    >>> from ofwjax import run, sets
    >>> opt = online_conditional_gradient(sets.Box(0.0, 1.0), gradient_bound=1.0, horizon=3)
    >>> run(opt, jnp.vdot, jnp.zeros(1), -jnp.ones((3, 1))).losses
    Array([-0., -0., -1.], dtype=float32)
    """
    direction = hazan_leader(as_set(domain), gradient_bound, horizon)
    return frank_wolfe(domain, direction, decay(2.0, 0.0, 0.5))


def optimised_conditional_gradient(
    domain: Domain, gradient_bound: Scalar, horizon: Scalar | None = None
) -> optax.GradientTransformationExtraArgs:
    """Online conditional gradient as tuned by Weibel, Gaillard, Koolen and Taylor (2025).

        d = eta (g_1 + ... + g_t) + (x - x_1),  with eta = (D / 2G) (3 / T)^(3/4)
        x <- (1 - s) x + s LMO(d),  with s = min(1, sqrt(3 / T))

    For any convex losses, the static regret is at most 1.755 G D T^(3/4). Without a horizon, t
    takes the place of T, and the regret is at most 2.193 G D t^(3/4) in every round. The arguments
    are those of `online_conditional_gradient`.

    Returns:
        An optax optimiser.

    Reference: <https://arxiv.org/abs/2506.05855>

    >>> from ofwjax import sets
    >>> opt = optimised_conditional_gradient(sets.Box(0.0, 1.0), gradient_bound=1.0, horizon=12)
    >>> x = jnp.zeros(1)
    >>> opt.update(jnp.array([-1.0]), opt.init(x), x)[0]
    Array([0.5], dtype=float32)
    """
    if horizon is None:
        step_size = decay(3**0.5, 0.0, 0.5)
    else:
        horizon = check_horizon(horizon)
        step_size = (jnp.minimum if is_traced(horizon) else min)(1.0, (3 / horizon) ** 0.5)
    direction = Leader(as_set(domain), gradient_bound, Partial(_weibel_regulariser, horizon))
    return frank_wolfe(domain, direction, step_size)


def hazan_kale_ofw(domain: Domain, gradient_bound: Scalar) -> optax.GradientTransformationExtraArgs:
    """Online Frank-Wolfe for adversarial losses (Hazan and Kale, ICML 2012).

        d = the gradient at x of the mean over r <= t of <g_r, x> + (G / D) r^(-1/4) |x - x_1|^2
        x <- (1 - s) x + s LMO(d),  with s = 1 / sqrt(t)

    For any convex losses, the static regret is O(T^(3/4)), and it needs no horizon. The constants
    are this library's, and the tests hold that rate on hard losses.
    The arguments are those of `online_conditional_gradient`.

    Returns:
        An optax optimiser.

    Reference: <https://arxiv.org/abs/1206.4657>

    >>> from ofwjax import sets
    >>> opt, x = hazan_kale_ofw(sets.Box(0.0, 1.0), gradient_bound=1.0), jnp.zeros(1)
    >>> opt.update(jnp.array([-1.0]), opt.init(x), x)[0]
    Array([1.], dtype=float32)
    """
    direction = Leader(as_set(domain), gradient_bound, Partial(_hazan_kale_regulariser))
    return frank_wolfe(domain, direction, decay(1.0, 0.0, 0.5))
