"""Agents who each see their own loss, and exchange one message a round with their neighbours.

Every leaf of the params has a leading axis of agents, and the domain is one agent's. The loss is
the sum of the agents' losses, so that row i of its gradient is agent i's own.
"""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from ofwjax import sets
from ofwjax._checks import check_range
from ofwjax._tree import PyTree, Scalar, as_float, is_traced, pytree_class, ravel, widen
from ofwjax.linalg.products import matmul
from ofwjax.methods import rounding
from ofwjax.methods.entropic import EntropicDescent
from ofwjax.methods.interface import Method, transformation
from ofwjax.methods.kernel import FrankWolfe, FrankWolfeState
from ofwjax.methods.leader import hazan_leader
from ofwjax.methods.projected import DescentState, ProjectedDescent, check_projectable
from ofwjax.methods.rates import Rate, check_rate, decay
from ofwjax.methods.steps import Scheduled
from ofwjax.sets import Domain

_STOCHASTIC_TOLERANCE = 1e-5


class _Network:
    """The base of the decentralised methods, which run one method for each agent under `vmap`."""

    agent: Method
    mixing: jax.Array | np.ndarray

    @property
    def domain(self) -> sets.Set:
        own = self.agent.domain
        return sets.Custom(jax.vmap(own.lmo), lambda x: jax.vmap(own.violation)(x).max())

    def init(self, params: PyTree) -> PyTree:
        agents, shapes = len(self.mixing), [jnp.shape(leaf) for leaf in jax.tree.leaves(params)]
        if any(shape[:1] != (agents,) for shape in shapes):
            raise ValueError(
                f"The params need a leading axis of {agents} agents, as in the mixing matrix; got "
                f"shapes {shapes}. Stack one start for each agent."
            )
        return jax.vmap(self.agent.init, axis_size=agents)(params)

    def gossip(self, messages: PyTree) -> PyTree:
        """Return each agent's weighted mean of its neighbours' messages."""
        mixing = jnp.where(_is_doubly_stochastic(self.mixing, jnp), self.mixing, jnp.nan)
        return jax.tree.map(
            lambda m: matmul(mixing.astype(m.dtype), m.reshape(len(m), -1)).reshape(m.shape),
            messages,
        )


def _is_doubly_stochastic(mixing: jax.Array | np.ndarray, xp: ModuleType) -> jax.Array | np.bool_:
    sums = xp.concatenate([mixing.sum(0), mixing.sum(1)])
    return (mixing >= 0).all() & (abs(sums - 1) <= _STOCHASTIC_TOLERANCE).all()


def _check_mixing(mixing: ArrayLike) -> jax.Array | np.ndarray:
    mixing = as_float(mixing) if isinstance(mixing, jax.Array) else np.asarray(mixing, float)
    remedy = "ofwjax.methods.graphs.metropolis makes one from any undirected graph."
    if mixing.ndim != 2 or mixing.shape[0] != mixing.shape[1] or not mixing.size:
        raise ValueError(f"mixing must be a square matrix, got shape {mixing.shape}. {remedy}")
    check_range("mixing", mixing, 0, 1, remedy=remedy)
    if not is_traced(mixing) and not _is_doubly_stochastic(np.asarray(mixing, float), np):
        raise ValueError(f"Each row and each column of mixing must sum to 1. {remedy}")
    return mixing


@pytree_class
class MirrorDescent(_Network):
    """Each agent averages its neighbours' points, takes a mirror step, and applies the dynamics."""

    agent: ProjectedDescent
    mixing: jax.Array | np.ndarray
    dynamics: Callable[[PyTree], PyTree] | None

    def update(
        self, gradient: PyTree, state: DescentState, params: PyTree, **extra: Any
    ) -> tuple[PyTree, DescentState]:
        def local(
            gradient: PyTree, state: DescentState, x: PyTree, mixed: PyTree
        ) -> tuple[PyTree, DescentState]:
            point, state = self.agent.step(gradient, state, mixed)
            if self.dynamics is not None:
                # A step on a zero gradient projects the point back onto the domain.
                zeros = jax.tree.map(jnp.zeros_like, gradient)
                point, state = self.agent.step(zeros, state, widen(self.dynamics(point)))
            return self.agent.updates_to(point, state, x)

        mixed = self.gossip(rounding.position(params, state.remainder))
        return jax.vmap(local)(gradient, state, params, mixed)


def _apply_matrix(matrix: jax.Array, point: PyTree) -> PyTree:
    vector, unravel = ravel(point)
    if matrix.shape != vector.shape * 2:
        raise ValueError(
            f"dynamics must be a function or a matrix of shape {vector.shape * 2}, got shape "
            f"{matrix.shape}. It acts on one agent's params."
        )
    return unravel(matmul(matrix.astype(vector.dtype), vector))


def decentralised_mirror_descent(
    domain: Domain,
    mixing: ArrayLike,
    step_size: Rate,
    *,
    mirror: str = "euclidean",
    dynamics: ArrayLike | Callable[[PyTree], PyTree] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Decentralised online mirror descent (Shahrampour and Jadbabaie, IEEE TAC 2018).

        y_i = sum over j of W_ij x_j
        x_i <- A (argmin over the domain of step_size <g_i, x> + divergence(x, y_i))

    Take convex losses with bounded gradients, dynamics A that expand no distance, and comparators
    that stray from the dynamics by C_T in all. With the step size tuned to those, the dynamic
    regret is O(sqrt((1 + C_T) T / spectral_gap(W))). The tests hold the rate in T, on a moving
    target. A point that the dynamics take out of the domain is projected back.

    Args:
        domain: One agent's set: any that `projected_descent` takes, or a simplex if entropic.
        mixing: W, a doubly stochastic matrix; see `ofwjax.methods.graphs`.
        step_size: A number from 0 up, a traced value, or an optax schedule (counted from 0).
        mirror: "euclidean", for a projected step, or "entropic", for exponentiated gradient.
        dynamics: A, as a matrix or as a function of one agent's params; by default the identity.

    Returns:
        An optax optimiser.

    Reference: <https://arxiv.org/abs/1609.02845>

    >>> from ofwjax.methods import graphs
    >>> opt = decentralised_mirror_descent(sets.Box(0.0, 4.0), graphs.complete(2), step_size=1.0)
    >>> x = jnp.array([[0.0], [4.0]])
    >>> updates, state = opt.update(jnp.array([[1.0], [-3.0]]), opt.init(x), x)
    >>> optax.apply_updates(x, updates).ravel()
    Array([1., 4.], dtype=float32)
    """
    domain, step_size = sets.as_set(domain), check_rate("step_size", step_size, math.inf)
    if mirror == "euclidean":
        check_projectable(domain)
        agent = ProjectedDescent(domain, step_size)
    elif mirror == "entropic":
        agent = EntropicDescent(domain, step_size)
    else:
        raise ValueError(f'mirror must be "euclidean" or "entropic", got {mirror!r}.')
    if dynamics is not None and not callable(dynamics):
        dynamics = Partial(_apply_matrix, jnp.asarray(dynamics))
    return transformation(MirrorDescent(agent, _check_mixing(mixing), dynamics))


@pytree_class
class ConditionalGradient(_Network):
    """Online conditional gradient on gossiped sums of gradients."""

    agent: FrankWolfe
    mixing: jax.Array | np.ndarray

    def init(self, params: PyTree) -> FrankWolfeState:
        state = super().init(params)
        leader = state.direction_state
        shared = jax.tree.map(lambda x: jnp.broadcast_to(x[0], x.shape), leader.anchor)
        return state._replace(direction_state=leader._replace(anchor=shared))

    def update(
        self, gradient: PyTree, state: FrankWolfeState, params: PyTree, **extra: Any
    ) -> tuple[PyTree, FrankWolfeState]:
        sums = optax.tree.add(self.gossip(state.direction_state.gradient_sum), gradient)
        updates, state = jax.vmap(self.agent.update)(gradient, state, params)
        leader = state.direction_state._replace(gradient_sum=sums)
        return updates, state._replace(direction_state=leader)


def decentralised_conditional_gradient(
    domain: Domain, mixing: ArrayLike, gradient_bound: Scalar, horizon: Scalar
) -> optax.GradientTransformationExtraArgs:
    """Decentralised online conditional gradient (Zhang et al., ICML 2017).

        d_i = eta z_i + 2 (x_i - x_1)
        x_i <- (1 - s) x_i + s LMO(d_i),  with s = 1 / sqrt(t)
        z_i <- g_i + sum over j of W_ij z_j,  from z = 0

    For convex losses on a connected graph, each agent's static regret on the sum of all their
    losses is O(T^(3/4)). Here x_1 is the first agent's start, and `eta = D / (2 G T^(3/4))` as in
    `online_conditional_gradient`, whatever the graph: raise `gradient_bound` for a smaller eta.

    Args:
        domain: One agent's set, which knows its diameter D, or a pytree of those.
        mixing: W, a doubly stochastic matrix; see `ofwjax.methods.graphs`.
        gradient_bound: G, a bound on the Euclidean norm of each agent's gradients.
        horizon: The number of rounds T.

    Returns:
        An optax optimiser.

    >>> from ofwjax import run
    >>> from ofwjax.methods import graphs
    >>> opt = decentralised_conditional_gradient(sets.Simplex(), graphs.ring(3), 1.0, horizon=200)
    >>> costs = jnp.zeros((200, 3, 2)).at[:, 0, 1].set(1.0)  # only agent 0 sees the bad entry
    >>> x = run(opt, jnp.vdot, jnp.full((3, 2), 0.5), costs).params
    >>> bool((x[:, 0] > 0.6).all())
    True
    """
    domain = sets.as_set(domain)
    direction = hazan_leader(domain, gradient_bound, horizon)
    agent = FrankWolfe(domain, direction, Scheduled.of(decay(1.0, 0.0, 0.5)))
    return transformation(ConditionalGradient(agent, _check_mixing(mixing)))
