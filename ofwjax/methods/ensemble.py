"""Ader: projected descent at several step sizes, under exponential weights."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from ofwjax._checks import check_count, check_range
from ofwjax._tree import PyTree, Scalar, pytree_class, real_like, static, widen
from ofwjax.linalg.trees import weighted_mean
from ofwjax.methods.interface import transformation
from ofwjax.methods.kernel import contains_all
from ofwjax.methods.projected import DescentState, ProjectedDescent, check_projectable, updates_to
from ofwjax.methods.value_fn import checked_value_fn
from ofwjax.sets import Domain, Set, as_set
from ofwjax.structured.gradients import value_and_gradient


class AderState(NamedTuple):
    """The rounds played and the validity, and for each expert its point, state and log weight."""

    count: jax.Array  # type: ignore[assignment]
    is_valid: jax.Array
    points: PyTree
    experts: DescentState
    log_weights: jax.Array


@pytree_class
class Ader:
    domain: Set
    gradient_bound: Scalar
    boost: Scalar
    horizon: int = static()

    @property
    def ranks(self) -> jax.Array:
        """The experts' numbers, from 1."""
        return jnp.arange(1.0, math.ceil(math.log2(1 + 4 * self.horizon / 7) / 2) + 2)

    def init(self, params: PyTree) -> AderState:
        wide, ranks = widen(params), self.ranks
        first = ProjectedDescent(self.domain, 0.0).init(wide)
        points, experts = jax.vmap(lambda _: (wide, first))(ranks)
        log_weights = jax.nn.log_softmax(-jnp.log(ranks * (ranks + 1)))
        return AderState(first.count, first.is_valid, points, experts, log_weights)

    def can_continue(self, state: AderState, params: PyTree) -> jax.Array:
        return contains_all(self.domain, state.points, params)

    def update(
        self, gradient: PyTree, state: AderState, params: PyTree, **extra: Any
    ) -> tuple[PyTree, AderState]:
        loss_fn = checked_value_fn(extra.get("value_fn"), params)
        diameter, bound = (
            real_like(x, state.log_weights)
            for x in (self.domain.diameter(params), self.gradient_bound)
        )
        step_sizes = 2 ** (self.ranks - 1) * diameter / bound * math.sqrt(3.5 / self.horizon)

        def descend(row: tuple) -> tuple:
            step_size, point, expert = row
            loss, slope = value_and_gradient(loss_fn, point)
            method = ProjectedDescent(self.domain, step_size)
            return *method.step(widen(slope), expert, point), real_like(loss, step_size)

        points, experts, losses = lax.map(descend, (step_sizes, state.points, state.experts))
        rate = self.boost * math.sqrt(8 / self.horizon) / (bound * diameter)
        log_weights = jax.nn.log_softmax(state.log_weights - rate * losses)
        is_valid = state.is_valid & experts.is_valid.all() & jnp.isfinite(log_weights).all()
        after = AderState(optax.safe_increment(state.count), is_valid, points, experts, log_weights)
        return updates_to(weighted_mean(points, jnp.exp(log_weights)), params, is_valid), after


def ader(
    domain: Domain, gradient_bound: Scalar, horizon: int, boost: Scalar = 1.0
) -> optax.GradientTransformationExtraArgs:
    """Ader (Zhang, Lu and Zhou, NeurIPS 2018), in the form where each expert has its own gradient.

    Expert i, from 1, is `projected_descent` at the step size `2^(i-1) (D / G) sqrt(3.5 / T)`. Its
    weight starts at a multiple of `1 / (i (i + 1))`, and is multiplied in each round by
    `exp(-sqrt(8 / T) loss / (G D))`. For convex losses, the dynamic regret against comparators of
    path length P is O(G sqrt(T D (D + P))). It needs optax's `value_fn`.

    Args:
        domain: A set that has a projection and a diameter D, or a pytree of those.
        gradient_bound: G, a bound on the Euclidean norm of the gradients.
        horizon: The number of rounds T.
        boost: A factor on the rate of the weights. The bound is for 1.

    Reference: <https://arxiv.org/abs/1810.10815>

    >>> from ofwjax import run, sets
    >>> opt = ader(sets.Box(0.0, 1.0), gradient_bound=1.0, horizon=50)
    >>> losses = run(opt, jnp.vdot, jnp.zeros(1), -jnp.ones((50, 1))).losses
    >>> round(float(losses[-1]), 3)
    -1.0
    """
    check_projectable(domain := as_set(domain))
    check_range("gradient_bound", gradient_bound, open_low=True)
    check_range("boost", boost)
    return transformation(Ader(domain, gradient_bound, boost, check_count("horizon", horizon)))
