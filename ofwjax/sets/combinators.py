"""Sets made from other sets, or from the user's own functions."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ofwjax._tree import PyTree, pytree_class
from ofwjax.sets.base import OracleInfo, Set


def _is_set(node: Any) -> bool:
    return hasattr(node, "lmo")


def as_set(domain: Any) -> Set:
    """A `Set` from a set, from any object with an `lmo` method, or from a pytree of those."""
    if isinstance(domain, Set):
        return domain
    if _is_set(domain):
        return Custom(
            domain.lmo, getattr(domain, "violation", None), getattr(domain, "diameter", None)
        )
    factors = jax.tree.leaves(domain, is_leaf=_is_set)
    if not factors or not all(map(_is_set, factors)):
        raise TypeError(
            f"domain must be a set, such as sets.L1Ball(1.0), or a pytree of sets; got {domain!r}. "
            "Wrap an oracle of your own in sets.Custom."
        )
    return Product(domain)


@pytree_class
class Custom(Set):
    """The set of a user's oracle, `lmo_fn(direction) -> vertex`, written in JAX."""

    lmo_fn: Callable[[PyTree], PyTree]
    violation_fn: Callable[[PyTree], jax.Array] | None = None
    diameter_fn: Callable[[PyTree], jax.Array] | None = None

    def lmo(self, direction: PyTree) -> PyTree:
        return self.lmo_fn(direction)

    def violation(self, x: PyTree) -> jax.Array:
        return (self.violation_fn or super().violation)(x)

    def diameter(self, x: PyTree) -> jax.Array:
        return (self.diameter_fn or super().diameter)(x)


@pytree_class
class Product(Set):
    """A set for each part of the params: `factors` is a pytree of sets that is their prefix."""

    factors: PyTree

    def __post_init__(self) -> None:
        object.__setattr__(self, "factors", jax.tree.map(as_set, self.factors, is_leaf=_is_set))

    def _each(self, method: str, *trees: PyTree) -> PyTree:
        return jax.tree.map(
            lambda factor, *parts: getattr(factor, method)(*parts),
            self.factors,
            *trees,
            is_leaf=_is_set,
        )

    def lmo(self, direction: PyTree) -> PyTree:
        return self._each("lmo", direction)

    def violation(self, x: PyTree) -> jax.Array:
        return functools.reduce(jnp.maximum, jax.tree.leaves(self._each("violation", x)))

    def diameter(self, x: PyTree) -> jax.Array:
        return functools.reduce(jnp.hypot, jax.tree.leaves(self._each("diameter", x)))

    def start(self, like: PyTree) -> PyTree:
        return self._each("start", like)

    def admits(self, x: PyTree) -> jax.Array:
        return functools.reduce(jnp.logical_and, jax.tree.leaves(self._each("admits", x)))

    def init_oracle(self, params: PyTree) -> PyTree:
        return self._each("init_oracle", params)

    def oracle(self, direction: PyTree, oracle_state: PyTree) -> tuple[PyTree, PyTree, OracleInfo]:
        structure: Any = jax.tree.structure(self.factors, is_leaf=_is_set)
        answers = structure.flatten_up_to(self._each("oracle", direction, oracle_state))
        vertices, states, infos = zip(*answers, strict=True)
        info = OracleInfo(
            jax.tree.unflatten(structure, [info.magnitude for info in infos]),
            functools.reduce(jnp.logical_and, (info.converged for info in infos)),
        )
        return jax.tree.unflatten(structure, vertices), jax.tree.unflatten(structure, states), info
