"""Sets made from other sets."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeGuard

import jax
import jax.numpy as jnp
from jax import lax

from ofwjax._checks import check_range
from ofwjax._tree import (
    PyTree,
    Scalar,
    cast_like,
    dense,
    is_structured,
    promote,
    pytree_class,
    ravel,
    unboxed,
    widen,
)
from ofwjax.linalg.products import absolute_inner, divide, inner, multiply, total
from ofwjax.linalg.reductions import norm
from ofwjax.sets.arguments import check_finite, one_number, shapes, spread
from ofwjax.sets.base import OracleInfo, Set, epsilon
from ofwjax.sets.batching import call_oracles
from ofwjax.sets.custom import Custom


class SupportsLmo(Protocol):
    """Any object with a linear minimisation oracle."""

    def lmo(self, direction: PyTree, /) -> PyTree:
        """The point v of the set that minimises <direction, v>."""


type Domain = Set | SupportsLmo | Mapping[Any, Domain | None] | Sequence[Domain | None]
"""A set, any object with an `lmo` method, or a pytree of those that is a prefix of the params."""


def is_set(node: object) -> TypeGuard[SupportsLmo]:
    """Whether a node of a pytree is a set, ours or the user's."""
    return hasattr(node, "lmo")


def as_set(domain: Domain) -> Set:
    """A `Set` from a set, from any object with an `lmo` method, or from a pytree of those."""
    if isinstance(domain, Set):
        return domain
    if is_set(domain) and not isinstance(domain, type):
        return Custom(
            domain.lmo, getattr(domain, "violation", None), getattr(domain, "diameter", None)
        )
    return Product(domain)


class ProductSet(Set):
    """A product of sets. Parts of the params with no arrays, as under a mask, are passed over."""

    @abc.abstractmethod
    def factors_for(self, x: PyTree) -> PyTree:
        """The pytree of sets that is a prefix of `x`."""

    def each(self, function: Callable[..., Any], x: PyTree, *others: PyTree) -> PyTree:
        """`function(factor, its part of x, ...)` in place of each factor."""
        factors, structure = jax.tree.flatten(
            self.factors_for(x), is_leaf=lambda node: node is None or is_set(node)
        )
        try:
            parts = [structure.flatten_up_to(tree) for tree in (x, *others)]  # type: ignore[attr-defined]
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"A pytree of sets must be a prefix of the params; got {structure} for params of "
                f"shapes {shapes(x)}."
            ) from error

        def apply(factor: Set | None, part: PyTree, *rest: PyTree) -> PyTree:
            if not jax.tree.leaves(part):
                return part
            if factor is None:
                raise ValueError(
                    f"The params of shapes {shapes(part)} have no set. Give them one, or train "
                    "them with another optimiser through ofwjax.layers.constrain."
                )
            return function(factor, part, *rest)

        return jax.tree.unflatten(structure, map(apply, factors, *parts, strict=True))

    def lmo(self, direction: PyTree) -> PyTree:
        return self.each(lambda factor, part: factor.lmo(part), direction)

    def project(self, x: PyTree) -> PyTree:
        return self.each(lambda factor, part: factor.project(part), x)

    def min_linear(self, direction: PyTree) -> tuple[jax.Array, jax.Array]:
        pairs = self.each(lambda factor, part: factor.min_linear(part), direction)
        numbers = jax.tree.leaves(pairs)
        return total(numbers[::2]), total(numbers[1::2])

    def violation(self, x: PyTree) -> jax.Array:
        return _combine(jnp.maximum, self.each(lambda factor, part: factor.violation(part), x))

    def diameter(self, x: PyTree) -> jax.Array:
        return _combine(jnp.hypot, self.each(lambda factor, part: factor.diameter(part), x))

    def start(self, like: PyTree) -> PyTree:
        return self.each(lambda factor, part: factor.start(part), like)

    def contains(self, x: PyTree) -> jax.Array:
        inside = jax.tree.leaves(self.each(lambda factor, part: factor.contains(part), x))
        return jnp.asarray(functools.reduce(jnp.logical_and, inside or [True]))

    def init_oracle(self, params: PyTree) -> PyTree:
        if not jax.tree.leaves(params):
            # `optax.tree.map_params` probes with a placeholder. A leaf stands for any real state.
            return jnp.zeros((), jnp.int32)
        return self.each(lambda factor, part: factor.init_oracle(part), params)

    def oracle(self, direction: PyTree, oracle_state: PyTree) -> tuple[PyTree, PyTree, OracleInfo]:
        pending = self.each(lambda *call: _Call(call), direction, oracle_state)
        calls, structure = jax.tree.flatten(pending)
        replies = call_oracles([call.arguments for call in calls])
        answers = jax.tree.unflatten(structure, [_Answer(*reply) for reply in replies])
        flags = (answer.info.converged for answer in jax.tree.leaves(answers))
        info = OracleInfo(
            jax.tree.map(lambda answer: answer.info.magnitude, answers),
            functools.reduce(jnp.logical_and, flags, jnp.bool_(True)),
        )
        vertex = jax.tree.map(lambda answer: answer.vertex, answers)
        return vertex, jax.tree.map(lambda answer: answer.state, answers), info


def _combine(function: Callable[..., jax.Array], numbers: PyTree) -> jax.Array:
    """The factors' numbers reduced by `function` in a common dtype, or zero if there are none."""
    return jnp.asarray(functools.reduce(function, promote(*(jax.tree.leaves(numbers) or [0.0]))))


@dataclasses.dataclass
class _Call:
    """One factor, with its parts of the direction and of the state, as a single leaf."""

    arguments: tuple


@dataclasses.dataclass
class _Answer:
    """One factor's answer, as a single leaf."""

    vertex: PyTree
    state: PyTree
    info: OracleInfo


@pytree_class
class Product(ProductSet):
    """A set for each part of the params: `factors` is a pytree of sets that is their prefix."""

    factors: PyTree

    def __post_init__(self) -> None:
        factors = unboxed(self.factors, keep=lambda node: isinstance(node, Set))
        leaves = jax.tree.leaves(factors, is_leaf=is_set)
        if not leaves or not all(is_set(leaf) and not isinstance(leaf, type) for leaf in leaves):
            raise TypeError(
                "domain must be a set, such as sets.L1Ball(1.0), or a pytree of sets; got "
                f"{self.factors!r}. Wrap an oracle of your own in sets.Custom."
            )
        object.__setattr__(self, "factors", jax.tree.map(as_set, factors, is_leaf=is_set))

    def factors_for(self, x: PyTree) -> PyTree:
        return self.factors

    def has_projection(self) -> bool:
        return all(f.has_projection() for f in jax.tree.leaves(self.factors, is_leaf=is_set))

    def may_be_distant(self) -> bool:
        return any(f.may_be_distant() for f in jax.tree.leaves(self.factors, is_leaf=is_set))


@pytree_class
class EachLeaf(ProductSet):
    """`domain` for each array of the params, separately.

    >>> from ofwjax.sets import L1Ball
    >>> EachLeaf(L1Ball(2.0)).lmo([jnp.array([1.0, -3.0]), jnp.array([0.1])])
    [Array([0., 2.], dtype=float32), Array([-2.], dtype=float32)]
    """

    domain: Set

    def __post_init__(self) -> None:
        object.__setattr__(self, "domain", as_set(self.domain))

    def factors_for(self, x: PyTree) -> PyTree:
        return jax.tree.map(lambda _: self.domain, x, is_leaf=is_structured)

    def has_projection(self) -> bool:
        return self.domain.has_projection()

    def may_be_distant(self) -> bool:
        return self.domain.may_be_distant()


@pytree_class
class Affine(Set):
    """`shift + scale * domain`, for a positive scale and a shift that broadcasts as a bound does.

    `Affine(L2Ball(0.1), shift=params)` keeps the params near where they are now.
    """

    domain: Set
    shift: PyTree = 0.0
    scale: Scalar = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "domain", as_set(self.domain))
        check_finite("shift", self.shift, complex_allowed=True)
        check_range("scale", self.scale, open_low=True)

    def _scale(self, like: jax.Array) -> jax.Array:
        scale = one_number("scale", self.scale, like, positive=True)
        return jnp.where(scale > 0, scale, jnp.nan)

    def _map(self, function: Callable[..., jax.Array], x: PyTree) -> PyTree:
        x = widen(x)
        shift = spread(self.shift, x, "shift")
        return jax.tree.map(lambda leaf, s: function(leaf, s, self._scale(leaf)), x, shift)

    def _outward(self, y: PyTree) -> PyTree:
        return self._map(lambda y, shift, scale: shift + multiply(y, scale), y)

    def _inward(self, x: PyTree) -> PyTree:
        return self._map(lambda x, shift, scale: divide(x - shift, scale), x)

    def lmo(self, direction: PyTree) -> PyTree:
        return cast_like(self._outward(self.domain.lmo(widen(direction))), direction)

    def project(self, x: PyTree) -> PyTree:
        return cast_like(self._outward(self.domain.project(self._inward(x))), x)

    def has_projection(self) -> bool:
        return self.domain.has_projection()

    def projects_cheaply(self) -> bool:
        return self.domain.projects_cheaply()

    def project_from(self, x: PyTree, guess: jax.Array) -> tuple[PyTree, jax.Array]:
        nearest, guess = self.domain.project_from(self._inward(x), guess)
        return cast_like(self._outward(nearest), x), guess

    def min_linear(self, direction: PyTree) -> tuple[jax.Array, jax.Array]:
        value, size = self.domain.min_linear(direction)
        shift, scale = spread(self.shift, direction), self._scale(value)
        value = scale * value + inner(direction, shift)
        return value, scale * size + absolute_inner(direction, shift)

    def violation(self, x: PyTree) -> jax.Array:
        violation = self.domain.violation(self._inward(x))
        return violation * self._scale(widen(violation))

    def diameter(self, x: PyTree) -> jax.Array:
        diameter = widen(self.domain.diameter(x))
        return diameter * self._scale(diameter)

    def start(self, like: PyTree) -> PyTree:
        return cast_like(self._outward(self.domain.start(widen(like))), like)

    def contains(self, x: PyTree) -> jax.Array:
        def explained_by_rounding() -> jax.Array:
            """A distant shift coarsens `x`, which the inner set cannot know."""
            shift, _ = ravel(spread(self.shift, widen(x), "shift"))
            try:
                return self.violation(x) <= (4 * epsilon(x)) * norm(shift)
            except NotImplementedError:
                return jnp.bool_(False)

        inside = self.domain.contains(cast_like(self._inward(x), x))
        return lax.cond(inside, lambda: inside, explained_by_rounding)

    def may_be_distant(self) -> bool:
        return True

    def init_oracle(self, params: PyTree) -> PyTree:
        return self.domain.init_oracle(params)

    def oracle(self, direction: PyTree, oracle_state: PyTree) -> tuple[PyTree, PyTree, OracleInfo]:
        vertex, oracle_state, info = self.domain.oracle(direction, oracle_state)
        return self._outward(dense(vertex)), oracle_state, info
