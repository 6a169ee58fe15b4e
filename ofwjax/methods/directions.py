"""Rules that turn the round's gradient into the direction that the oracle minimises."""

from typing import Any, NamedTuple, Protocol

import jax

from ofwjax._tree import PyTree, pytree_class, real_like, wide_zeros
from ofwjax.linalg.products import multiply
from ofwjax.methods.rates import Rate, rate_at


class DirectionRule(Protocol):
    """Which way to go. `count` is the round, from 0, and `extra` holds optax's keywords."""

    def init(self, params: PyTree) -> PyTree:
        """The rule's first state."""

    def update(
        self, gradient: PyTree, state: PyTree, params: PyTree, count: jax.Array, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        """The direction, and the rule's next state."""


@pytree_class
class Gradient:
    """The round's gradient itself."""

    def init(self, params: PyTree) -> tuple[()]:
        return ()

    def update(
        self, gradient: PyTree, state: tuple[()], params: PyTree, count: jax.Array, **extra: Any
    ) -> tuple[PyTree, tuple[()]]:
        return gradient, state


class AverageState(NamedTuple):
    averaged_gradient: PyTree


@pytree_class
class Average:
    """`d <- (1 - rho) d + rho g`, from zero."""

    rho: Rate

    def init(self, params: PyTree) -> AverageState:
        return AverageState(wide_zeros(params))

    def update(
        self, gradient: PyTree, state: AverageState, params: PyTree, count: jax.Array, **extra: Any
    ) -> tuple[PyTree, AverageState]:
        def average(d: jax.Array, g: jax.Array) -> jax.Array:
            rho = real_like(rate_at(self.rho, count), d)
            return multiply(d, 1 - rho) + multiply(g, rho)

        direction = jax.tree.map(average, state.averaged_gradient, gradient)
        return direction, AverageState(direction)
