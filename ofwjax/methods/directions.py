"""Rules that turn the round's gradient into the direction that the oracle minimises."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax

from ofwjax._tree import PyTree, cast_like, is_traced, pytree_class, real_like, static, wide_zeros
from ofwjax.linalg.products import multiply
from ofwjax.methods.rates import Rate, rate_at
from ofwjax.methods.segment import each_leaf
from ofwjax.sets.arguments import shapes
from ofwjax.structured.low_rank import is_low_rank
from ofwjax.structured.memory import Memory
from ofwjax.structured.terms import Terms


class DirectionRule(Protocol):
    """Which way to go. `count` is the round, from 0, and `extra` holds optax's keywords."""

    def init(self, params: PyTree) -> PyTree:
        """Return the rule's first state."""

    def update(
        self, gradient: PyTree, state: PyTree, params: PyTree, count: jax.Array, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        """Return the direction, and the rule's next state."""


@pytree_class
class Gradient:
    """The round's gradient itself."""

    takes_low_rank = True

    def init(self, params: PyTree) -> tuple[()]:
        return ()

    def update(
        self, gradient: PyTree, state: tuple[()], params: PyTree, count: jax.Array, **extra: Any
    ) -> tuple[PyTree, tuple[()]]:
        return gradient, state


class OptimisticState(NamedTuple):
    last_hint: PyTree
    rule_state: PyTree


@pytree_class
class Optimistic:
    """Another rule, fed `g + hint - last hint`: it counts the hint now, and corrects it later.

    The hint is optax's keyword `hint`, a guess at the next gradient, or else this gradient. With
    exact hints, the rule sees each gradient one round early. The idea is that of Rakhlin and
    Sridharan, "Online Learning with Predictable Sequences" (2013), <https://arxiv.org/abs/1208.3728>.
    """

    rule: DirectionRule = Gradient()

    def init(self, params: PyTree) -> OptimisticState:
        return OptimisticState(wide_zeros(params), self.rule.init(params))

    def update(
        self,
        gradient: PyTree,
        state: OptimisticState,
        params: PyTree,
        count: jax.Array,
        **extra: Any,
    ) -> tuple[PyTree, OptimisticState]:
        hint = gradient if extra.get("hint") is None else extra["hint"]
        if shapes(hint) != shapes(gradient):
            raise ValueError(
                f"A hint needs the params' shapes, {shapes(params)}; got {shapes(hint)}."
            )
        hint = cast_like(hint, gradient)
        corrected = optax.tree.add(optax.tree.sub(gradient, state.last_hint), hint)
        direction, rule_state = self.rule.update(
            corrected, state.rule_state, params, count, **extra
        )
        return direction, OptimisticState(hint, rule_state)


class AverageState(NamedTuple):
    averaged_gradient: PyTree


@pytree_class
class Average:
    """`d <- (1 - rho) d + rho g`, from zero.

    Attributes:
        rho: The weight of the new gradient.
        memory: How d is kept for `LowRank` params.
        dtype: That in which d is stored for real arrays. By default theirs, and at least float32.
    """

    rho: Rate
    memory: Memory = static(default=Memory())
    dtype: Any = static(default=None)
    takes_low_rank = True

    def __post_init__(self) -> None:
        if self.dtype is not None and not jnp.issubdtype(self.dtype, jnp.floating):
            raise TypeError(f"dtype must be floating, such as jnp.bfloat16; got {self.dtype!r}.")

    def _stored(self, d: PyTree) -> PyTree:
        if self.dtype is None or isinstance(d, Terms) or jnp.iscomplexobj(d):
            return d
        return d.astype(self.dtype)

    def init(self, params: PyTree) -> AverageState:
        def zeros(x: PyTree) -> PyTree:
            if not is_low_rank(x):
                return self._stored(wide_zeros(x))
            known = not callable(self.rho) and not is_traced(self.rho)
            batches = self.memory.batches or (self.memory.batches_for(self.rho) if known else 0)
            return Terms.zeros(x.shape, x.dtype, batches)

        return AverageState(each_leaf(zeros, params))

    def update(
        self, gradient: PyTree, state: AverageState, params: PyTree, count: jax.Array, **extra: Any
    ) -> tuple[PyTree, AverageState]:
        def blend(x: PyTree, d: PyTree, g: PyTree) -> PyTree:
            rho = real_like(rate_at(self.rho, count), g)
            if is_low_rank(x):
                return self.memory.blend(d, g.terms, rho, x)
            return multiply(d.astype(g.dtype), 1 - rho) + multiply(g, rho)

        average = each_leaf(blend, params, state.averaged_gradient, gradient)
        direction = each_leaf(lambda x, d: d.operator() if is_low_rank(x) else d, params, average)
        return direction, AverageState(each_leaf(lambda _, d: self._stored(d), params, average))
