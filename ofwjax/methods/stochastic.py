"""Frank-Wolfe on samples of one fixed loss, with steps that decay. Rounds t count from 1."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ofwjax._tree import PyTree, Scalar, cast_like, pytree_class, widen
from ofwjax.linalg.products import inner, multiply
from ofwjax.linalg.reductions import max_magnitude
from ofwjax.linalg.trees import toward
from ofwjax.methods import rounding
from ofwjax.methods.directions import Average
from ofwjax.methods.interface import transformation
from ofwjax.methods.kernel import (
    FrankWolfeState,
    apply_step,
    call_oracle,
    frank_wolfe,
    init_state,
)
from ofwjax.methods.rates import Rate, check_horizon, check_rate, decay, rate_at
from ofwjax.methods.value_fn import gradient_fn
from ofwjax.sets import Domain, Set, as_set


def _mokhtari_average() -> Average:
    return Average(decay(4.0, 8.0, 2 / 3))


def stochastic_fw(domain: Domain) -> optax.GradientTransformationExtraArgs:
    """Stochastic conditional gradient (Mokhtari, Hassani and Karbasi, JMLR 2020).

    It is `ofw_inexact` with `step_size = 2 / (t + 8)` and `rho = 4 / (t + 8)^(2/3)`. Given unbiased
    gradients of one smooth convex loss, with bounded variance, its expected suboptimality after t
    rounds is O(t^(-1/3)).

    Returns:
        An optax optimiser.

    Reference: <https://arxiv.org/abs/1804.09554>

    >>> from ofwjax import sets
    >>> opt, x = stochastic_fw(sets.Box(0.0, 9.0)), jnp.zeros(1)
    >>> opt.update(jnp.array([-1.0]), opt.init(x), x)[0].round(4)
    Array([2.], dtype=float32)
    """
    return frank_wolfe(domain, _mokhtari_average(), decay(2.0, 8.0, 1.0))


def one_shot_fw(domain: Domain) -> optax.GradientTransformationExtraArgs:
    """One-Shot Frank-Wolfe (Chen, Harshaw, Hassani and Karbasi, ICML 2018).

    It is `ofw_inexact` with `step_size = 1 / (t + 3)` and `rho = 2 / (t + 3)^(2/3)`. On smooth
    convex losses drawn independently from one distribution, the expected regret against the best
    point for their mean is O(T^(2/3)). The step size is the one of that paper's Meta-Frank-Wolfe,
    and the tests hold that rate on noisy losses.

    Returns:
        An optax optimiser.

    Reference: <https://arxiv.org/abs/1802.08183>

    >>> from ofwjax import sets
    >>> opt, x = one_shot_fw(sets.Box(0.0, 1.0)), jnp.zeros(1)
    >>> opt.update(jnp.array([-1.0]), opt.init(x), x)[0].round(4)
    Array([0.25], dtype=float32)
    """
    return frank_wolfe(domain, Average(decay(2.0, 3.0, 2 / 3)), decay(1.0, 3.0, 1.0))


class RecursiveState(NamedTuple):
    averaged_gradient: PyTree
    previous_params: PyTree


@pytree_class
class Recursive:
    """The direction rule `d <- g(x) + (1 - rho) (d - g(previous x))`, starting from `d = g(x)`."""

    rho: Rate

    def init(self, params: PyTree) -> RecursiveState:
        wide = widen(params)
        return RecursiveState(jax.tree.map(jnp.zeros_like, wide), jax.tree.map(jnp.copy, wide))

    def update(
        self,
        gradient: PyTree,
        state: RecursiveState,
        params: PyTree,
        count: jax.Array,
        **extra: Any,
    ) -> tuple[PyTree, RecursiveState]:
        before = gradient_fn(extra.get("value_fn"), params)(state.previous_params)
        memory = (1 - rate_at(self.rho, count)) * jnp.where(count > 0, 1, 0)
        direction = jax.tree.map(
            lambda g, d, b: g + multiply(d - b, memory),
            gradient,
            state.averaged_gradient,
            before,
        )
        return direction, RecursiveState(direction, widen(params))


def recursive_fw(
    domain: Domain, step_size: Rate | None = None, rho: Rate | None = None
) -> optax.GradientTransformationExtraArgs:
    """Frank-Wolfe with a recursive gradient estimate (ORGFW; Xie et al., AAAI 2020).

        d <- g(x) + (1 - rho) (d - g(previous x)),  from d = g(x)
        x <- (1 - step_size) x + step_size LMO(d)

    Both gradients are of the round's loss, so `update` needs optax's `value_fn` keyword. On smooth
    convex losses drawn independently from one distribution, the regret is O(sqrt(T)) up to
    logarithms.

    Args:
        domain: A set, or a pytree of sets for their product.
        step_size: A number in [0, 1], a traced value or a schedule; by default 1 / (t + 1).
        rho: The weight of the new gradient, in the same forms; by default 1 / (t + 1).

    Returns:
        An optax optimiser.

    Reference: <https://doi.org/10.1609/aaai.v34i04.6116>

    >>> from ofwjax import sets
    >>> opt, x = recursive_fw(sets.Box(0.0, 1.0)), jnp.zeros(1)
    >>> value_fn = lambda x: jnp.sum((x - 1) ** 2)
    >>> opt.update(jax.grad(value_fn)(x), opt.init(x), x, value_fn=value_fn)[0].round(4)
    Array([0.5], dtype=float32)
    """
    harmonic = decay(1.0, 1.0, 1.0)
    step_size = harmonic if step_size is None else check_rate("step_size", step_size)
    rho = harmonic if rho is None else check_rate("rho", rho)
    return frank_wolfe(domain, Recursive(rho), step_size)


class GreedyState(NamedTuple):
    average: PyTree
    anchor: PyTree


@pytree_class
class ContinuousGreedy:
    """`x <- x + (LMO(d) - first x) / horizon`, until the horizon."""

    domain: Set
    average: Average
    horizon: Scalar

    def init(self, params: PyTree) -> FrankWolfeState:
        memory = GreedyState(self.average.init(params), jax.tree.map(jnp.copy, widen(params)))
        # Equal small steps toward one vertex have equal rounding errors, which would add up.
        state = init_state(self.domain, params, memory, fine_steps=True)
        return state._replace(is_valid=state.is_valid | (max_magnitude(params) == 0))

    def can_continue(self, state: FrankWolfeState, params: PyTree) -> jax.Array:
        # Before the horizon the params may be infeasible, so check their extrapolation to it.
        anchor, rounds = state.direction_state.anchor, state.count.astype(float)
        stretch = jnp.maximum(self.horizon / jnp.maximum(rounds, 1), 1)
        goal = toward(anchor, rounding.position(params, state.remainder), stretch)
        return self.init(cast_like(goal, params)).is_valid

    def update(
        self, gradient: PyTree, state: FrankWolfeState, params: PyTree, **extra: Any
    ) -> tuple[PyTree, FrankWolfeState]:
        average, anchor = state.direction_state
        direction, average = self.average.update(gradient, average, params, state.count)
        segment, after = call_oracle(self.domain, direction, anchor, state._replace(remainder=None))
        state = after._replace(
            direction_state=GreedyState(average, anchor), remainder=state.remainder
        )
        if state.gap is not None:
            travelled = inner(direction, optax.tree.sub(widen(params), anchor))
            state = state._replace(gap=state.gap + travelled.astype(state.gap.dtype))
        step_size = jnp.clip(self.horizon - state.count.astype(float), 0, 1) / self.horizon
        return apply_step(segment, jnp.where(self.horizon >= 1, step_size, jnp.nan), params, state)


def continuous_greedy(domain: Domain, horizon: Scalar) -> optax.GradientTransformationExtraArgs:
    """Stochastic continuous greedy (Mokhtari, Hassani and Karbasi, JMLR 2020).

        d <- (1 - rho) d + rho g,  with rho = 4 / (t + 8)^(2/3)
        x <- x + LMO(d) / horizon,  from x = 0

    It maximises a smooth, monotone, DR-submodular function F: give it the loss -F. After `horizon`
    rounds the expected value is at least (1 - 1/e) of the optimum, less O(horizon^(-1/3)).

    Zero is accepted as a start even if it is outside the domain, which is then reached in the last
    round. Unlike the paper's, this method stops at the horizon, stays put while d is zero, and
    takes any feasible start x_1, from which it adds `(LMO(d) - x_1) / horizon`.

    Returns:
        An optax optimiser.

    Reference: <https://arxiv.org/abs/1804.09554>

    >>> from ofwjax import run, sets
    >>> coverage_loss = lambda x, _: jnp.prod(1 - x) - 1
    >>> opt = continuous_greedy(sets.Simplex(), horizon=64)
    >>> run(opt, coverage_loss, jnp.zeros(2), jnp.arange(64)).params.round(4)
    Array([1., 0.], dtype=float32)
    """
    return transformation(
        ContinuousGreedy(as_set(domain), _mokhtari_average(), check_horizon(horizon))
    )
