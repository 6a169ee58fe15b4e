"""Meta-Frank-Wolfe (Chen, Harshaw, Hassani and Karbasi, ICML 2018), with its learners batched."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from ofwjax._checks import check_count, check_range
from ofwjax._tree import PyTree, Scalar, is_traced, pytree_class, ravel, static, widen
from ofwjax.linalg import noise
from ofwjax.linalg.products import divide, inner, matmul, multiply
from ofwjax.linalg.reductions import max_magnitude
from ofwjax.linalg.trees import tree_norm
from ofwjax.methods.directions import Average
from ofwjax.methods.interface import transformation
from ofwjax.methods.kernel import (
    FrankWolfeState,
    apply_step,
    call_oracle,
    contains_all,
    init_state,
)
from ofwjax.methods.rates import check_horizon, decay
from ofwjax.methods.segment import Segment
from ofwjax.methods.value_fn import gradient_fn
from ofwjax.sets import Domain, Set, as_set, factors


class Learner(NamedTuple):
    """Follow-the-perturbed-leader. In the state, each field has a leading axis of learners."""

    vertex: PyTree
    cumulative_loss: PyTree
    loss_scale: jax.Array  # for each factor, the root of the summed squared norms of the losses


class MetaState(NamedTuple):
    learners: Learner
    anchor: PyTree


@pytree_class
class MetaFrankWolfe:
    """K Frank-Wolfe steps from the first point, each toward the vertex of its own learner."""

    domain: Set
    average: Average | None
    perturbation: Scalar
    seed: Scalar
    learners: int = static()

    def init(self, params: PyTree) -> FrankWolfeState:
        wide = widen(params)
        sizes = jnp.zeros(len(factors.split(self.domain, params)), float)
        learner = Learner(wide, jax.tree.map(jnp.zeros_like, wide), sizes)
        memory = MetaState(self._for_each(learner), jax.tree.map(jnp.copy, wide))
        state = init_state(self.domain, params, memory)
        # Each round computes its point afresh, so rounding errors do not add up.
        return state._replace(oracle_state=self._for_each(state.oracle_state), remainder=None)

    def can_continue(self, state: FrankWolfeState, params: PyTree) -> jax.Array:
        learners, anchor = state.direction_state
        return contains_all(self.domain, learners.vertex, anchor, params)

    def update(
        self, gradient: PyTree, state: FrankWolfeState, params: PyTree, **extra: Any
    ) -> tuple[PyTree, FrankWolfeState]:
        learners, anchor = state.direction_state
        gradient_at = gradient_fn(extra.get("value_fn"), params)
        linear_losses = jax.vmap(gradient_at)(_path(anchor, learners.vertex))
        if self.average is not None:
            linear_losses = _averaged(self.average, linear_losses)

        order = jnp.arange(self.learners, dtype=jnp.uint32)
        seeds = order + self.learners * state.count.astype(jnp.uint32) + self._first_seed()
        each = self._for_each(state._replace(direction_state=(), oracle_state=(), gap=None))
        learners, each = jax.vmap(self._learn)(
            learners, linear_losses, seeds, each._replace(oracle_state=state.oracle_state)
        )

        def last_point(first: jax.Array, vertices: jax.Array) -> jax.Array:
            # As a product, unlike a sum over rows, this lets the round compile into one kernel.
            rows = (vertices - first[None]).reshape(self.learners, -1)
            total = matmul(jnp.ones(self.learners, rows.dtype), rows).reshape(first.shape)
            return first + total / (self.learners + 3)

        state = state._replace(
            direction_state=MetaState(learners, anchor),
            oracle_state=each.oracle_state,
            is_valid=each.is_valid.all() & jnp.isfinite(max_magnitude(gradient)),
            unconverged=state.unconverged + (each.unconverged - state.unconverged).sum(dtype="i4"),
            gap=None if state.gap is None else self._gap(gradient, params).astype(state.gap.dtype),
        )
        step_size = jnp.where(self.perturbation >= 0, 1.0, jnp.nan)
        end = jax.tree.map(last_point, anchor, learners.vertex)
        return apply_step(
            Segment.between(self.domain, widen(params), end), step_size, params, state
        )

    def _learn(
        self, learner: Learner, linear_loss: PyTree, seed: jax.Array, state: FrankWolfeState
    ) -> tuple[Learner, FrankWolfeState]:
        """Return one learner, with its next vertex, and its state after a linear loss."""
        cumulative_loss = optax.tree.add(learner.cumulative_loss, linear_loss)
        norms = [tree_norm(part) for _, part in factors.split(self.domain, linear_loss)]
        lengths = lax.stop_gradient(jnp.asarray(norms, learner.loss_scale.dtype))
        loss_scale = jnp.hypot(learner.loss_scale, lengths)
        parts = [
            _perturbed(part, self.perturbation * loss_scale[k], seed * len(loss_scale) + k)
            for k, (_, part) in enumerate(factors.split(self.domain, cumulative_loss))
        ]
        direction = factors.join(parts, cumulative_loss)
        segment, state = call_oracle(self.domain, direction, learner.vertex, state)
        return Learner(segment.at(1.0), cumulative_loss, loss_scale), state

    def _gap(self, gradient: PyTree, params: PyTree) -> jax.Array:
        return inner(gradient, optax.tree.sub(widen(params), self.domain.lmo(gradient)))

    def _first_seed(self) -> jax.Array:
        # A large odd stride keeps the runs of nearby seeds apart.
        return jnp.asarray(self.seed).astype(jnp.uint32) * jnp.uint32(0x9E3779B1)

    def _for_each(self, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda a: jnp.broadcast_to(a, (self.learners, *jnp.shape(a))), tree)


def _perturbed(tree: PyTree, size: jax.Array, seed: jax.Array) -> PyTree:
    """Return the tree plus uniform noise on a cube, with a mean squared norm of `size**2`."""
    vector, unravel = ravel(tree)
    side = size * math.sqrt(12 / vector.size)
    return unravel(vector + multiply(noise.uniform(seed, vector.shape, vector.dtype) - 0.5, side))


def _path(anchor: PyTree, vertices: PyTree) -> PyTree:
    """Return the points x_1 to x_K from which the K steps start."""

    def step(point: PyTree, row: tuple[jax.Array, PyTree]) -> tuple[PyTree, PyTree]:
        k, vertex = row
        return jax.tree.map(lambda x, v: x + divide(v - x, k + 3), point, vertex), point

    return lax.scan(step, anchor, (1 + _order(vertices), vertices))[1]


def _averaged(average: Average, gradients: PyTree) -> PyTree:
    """Return the running averages of the gradients along the path."""

    def step(state: PyTree, row: tuple[jax.Array, PyTree]) -> tuple[PyTree, PyTree]:
        return average.update(row[1], state, row[1], row[0])[::-1]

    start = average.init(jax.tree.map(lambda g: g[0], gradients))
    return lax.scan(step, start, (_order(gradients), gradients))[1]


def _order(batch: PyTree) -> jax.Array:
    return jnp.arange(len(jax.tree.leaves(batch)[0]))


def meta_fw(
    domain: Domain,
    learners: int | None = None,
    *,
    horizon: int | None = None,
    perturbation: Scalar = 1.0,
    seed: Scalar = 0,
) -> optax.GradientTransformationExtraArgs:
    """Meta-Frank-Wolfe, for exact gradients (Chen, Harshaw, Hassani and Karbasi, ICML 2018).

        x_(k+1) = x_k + (v_k - x_k) / (k + 3) for k = 1..K, from the first point x_1
        play x_(K+1), then give learner k the linear loss l_k = g(x_k)
        v_k = LMO(the sum of learner k's linear losses + noise)

    For smooth convex losses and K = sqrt(T), the expected static regret is O(sqrt(T)). A round
    takes K gradients, so `update` needs optax's `value_fn` keyword, and K oracle calls. The state
    holds 2K copies of the params.

    The noise is uniform on a cube, and fresh in each round. In each factor of the domain its norm
    is about `sqrt(sum of |l_k|^2)`, which stands in for the theory's G sqrt(T) and needs neither
    constant. A learner's vertex is x_1 until it has had a loss that is not zero.

    Args:
        domain: A set, or a pytree of sets for their product.
        learners: K, a Python integer.
        horizon: The number of rounds T, to take the theorem's K if that is not given.
        perturbation: A factor on the noise. Zero follows the leader, with no guarantee.
        seed: An integer that picks the noise.

    Returns:
        An optax optimiser.

    Reference: <https://arxiv.org/abs/1802.08183>

    >>> from ofwjax import sets
    >>> opt, x = meta_fw(sets.Box(0.0, 1.0), learners=3, perturbation=0.0), jnp.zeros(1)
    >>> value_fn = lambda x: jnp.sum((x - 1) ** 2)
    >>> opt.update(jax.grad(value_fn)(x), opt.init(x), x, value_fn=value_fn)[0].round(4)
    Array([0.5], dtype=float32)
    """
    return _meta(domain, None, _choose_learners(learners, horizon, 0.5), perturbation, seed)


def meta_fw_inexact(
    domain: Domain,
    learners: int | None = None,
    *,
    horizon: int | None = None,
    perturbation: Scalar = 1.0,
    seed: Scalar = 0,
) -> optax.GradientTransformationExtraArgs:
    """Meta-Frank-Wolfe for noisy gradients: `meta_fw`, with gradients averaged along the path.

        l_k = (1 - rho_k) l_(k-1) + rho_k g(x_k),  with rho_k = 2 / (k + 3)^(2/3)

    With K = T^(3/2) and independent noise in the K gradients, the expected static regret is
    O(sqrt(T)). That K is rarely affordable, so give `learners`. Unlike the paper's, all K gradients
    come from the round's one `value_fn`: under an estimator they share its key, and so its noise.

    Returns:
        An optax optimiser.

    Reference: <https://arxiv.org/abs/1802.08183>

    >>> from ofwjax import sets
    >>> opt = meta_fw_inexact(sets.L1Ball(1.0), horizon=4)
    >>> optax.tree.get(opt.init(jnp.zeros(5)), "cumulative_loss").shape
    (8, 5)
    """
    average = Average(decay(2.0, 3.0, 2 / 3))
    return _meta(domain, average, _choose_learners(learners, horizon, 1.5), perturbation, seed)


def _choose_learners(learners: int | None, horizon: int | None, exponent: float) -> int:
    if is_traced((learners, horizon)):
        raise TypeError(
            "learners and horizon set the state's shape, so they cannot be traced. Under "
            'optax.inject_hyperparams, pass static_args=("learners", "horizon").'
        )
    if horizon is not None:
        check_horizon(horizon)
    if learners is not None:
        return check_count("learners", learners)
    if horizon is None:
        raise TypeError(f"Give learners, or give horizon=T to use T**{exponent} of them.")
    return math.ceil(float(horizon) ** exponent)


def _meta(
    domain: Domain, average: Average | None, learners: int, perturbation: Scalar, seed: Scalar
) -> optax.GradientTransformationExtraArgs:
    check_range("perturbation", perturbation)
    if not is_traced(seed):  # as data, so that a new seed does not compile again
        seed = np.uint32(check_count("seed", seed, 0) % 2**32)
    return transformation(MetaFrankWolfe(as_set(domain), average, perturbation, seed, learners))
