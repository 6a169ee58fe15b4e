"""Follow-the-perturbed-leader, on the oracle alone."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from ofwjax._checks import check_count, check_range, check_real
from ofwjax._tree import PyTree, Scalar, pytree_class, ravel, real_like, static, wide_zeros, widen
from ofwjax.linalg.reductions import max_magnitude
from ofwjax.methods.interface import transformation
from ofwjax.methods.kernel import FrankWolfeState, apply_step, call_oracle, init_state
from ofwjax.methods.rates import check_horizon
from ofwjax.methods.segment import Segment
from ofwjax.sets import Domain, Set, as_set


@pytree_class
class PerturbedLeader:
    """At the end of each block, the mean of as many vertices as the block has rounds."""

    domain: Set
    gradient_bound: Scalar
    horizon: Scalar
    seed: Scalar
    block: int = static()

    def init(self, params: PyTree) -> FrankWolfeState:
        check_real("Follow-the-perturbed-leader", params)
        return init_state(self.domain, params, wide_zeros(params))._replace(remainder=None)

    def update(
        self, gradient: PyTree, state: FrankWolfeState, params: PyTree, **extra: Any
    ) -> tuple[PyTree, FrankWolfeState]:
        total = optax.tree.add(state.direction_state, gradient)
        leader, unravel = ravel(total)
        size = real_like(
            self.gradient_bound * (leader.size * self.block * self.horizon) ** 0.5 / 2, leader
        )
        key = jax.random.fold_in(jax.random.key(self.seed), state.count)

        def sample(k: jax.Array, loop: tuple[PyTree, FrankWolfeState]) -> tuple:
            # The first n entries of a point on the sphere in n + 2 dimensions fill the ball evenly.
            normal = jax.random.normal(jax.random.fold_in(key, k), (leader.size + 2,), leader.dtype)
            direction = unravel(leader + size * normal[2:] / jnp.linalg.norm(normal))
            segment, state = call_oracle(self.domain, direction, loop[0], loop[1])
            return segment.at(1 / real_like(k + 1, leader)), state

        samples = jnp.where((state.count + 1) % self.block == 0, self.block, 0)
        is_valid = state.is_valid & jnp.isfinite(max_magnitude(total)) & (size > 0)
        start = widen(params), state._replace(direction_state=total, is_valid=is_valid)
        mean, state = lax.fori_loop(0, samples, sample, start)
        segment = Segment.between(self.domain, widen(params), mean)
        return apply_step(segment, 1.0, params, state, coarse=True)


def perturbed_leader(
    domain: Domain, gradient_bound: Scalar, horizon: int, block: int | None = None, seed: Scalar = 0
) -> optax.GradientTransformationExtraArgs:
    """Follow-the-perturbed-leader in blocks (Hazan and Minasyan, COLT 2020).

        every k rounds:  x <- the mean over k samples u of LMO(g_1 + ... + g_t + u)

    Each u is uniform in the ball of radius `G sqrt(n k T) / 2`, in n dimensions. That is one oracle
    call a round on average. With k = T^(1/3), the expected static regret on smooth convex losses is
    O(T^(2/3)). On linear losses, k = 1 gives O(D G sqrt(n T)). The first block plays the start.

    Args:
        domain: A set, or a pytree of sets for their product.
        gradient_bound: G, a bound on the Euclidean norm of the gradients.
        horizon: The number of rounds T.
        block: k. By default, the nearest whole number to T^(1/3).
        seed: That of the perturbations.

    Reference: <https://arxiv.org/abs/2001.11568>

    >>> from ofwjax import run, sets
    >>> opt = perturbed_leader(sets.Box(0.0, 1.0), gradient_bound=1.0, horizon=64)
    >>> float(run(opt, jnp.vdot, jnp.zeros(1), -jnp.ones((64, 1))).losses[-1])
    -1.0
    """
    check_range("gradient_bound", gradient_bound, open_low=True)
    rounds = check_horizon(horizon)
    block = check_count(
        "block", round(check_count("horizon", horizon) ** (1 / 3)) if block is None else block
    )
    return transformation(PerturbedLeader(as_set(domain), gradient_bound, rounds, seed, block))
