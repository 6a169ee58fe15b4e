"""What a domain offers to the methods."""

import abc
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ofwjax._checks import check_range
from ofwjax._tree import PyTree, Scalar, cast_like, inexact, promote, size, widen, working_dtype
from ofwjax.linalg.products import absolute_inner, inner
from ofwjax.linalg.reductions import max_magnitude
from ofwjax.sets.arguments import one_number
from ofwjax.structured.vertices import OneHot

SHORT = 128  # up to here, computing every entry of a vertex is quicker than waiting for its index


class OracleInfo(NamedTuple):
    """What an oracle learned on the way to its vertex.

    Attributes:
        magnitude: Any norm of the direction. At zero the iterate stays where it is, and if it is
            not finite the update is NaN. A product gives a pytree, with one for each factor.
        converged: False if an iteration stopped short of its tolerance.
    """

    magnitude: PyTree
    converged: Scalar = True


# Each of these methods may bypass those that it stands for, to be quicker or more exact.
_SHORTCUTS = {
    "oracle": ["lmo"],
    "min_linear": ["lmo"],
    "project": ["lmo"],
    "project_from": ["lmo", "project"],
    "has_projection": ["lmo", "project"],
    "projects_cheaply": ["lmo", "project"],
    "contains": ["violation", "norm"],
    "vectorises": ["lmo", "oracle"],
    "takes_low_rank": ["lmo", "oracle", "violation", "norm"],
}


def _owner(cls: type, name: str) -> type:
    return next(base for base in cls.__mro__ if name in vars(base))


def _is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("ofwjax.sets.")


class Set(abc.ABC):
    """A compact convex set. A subclass needs only `lmo`."""

    takes_low_rank = False  # whether the params may be a `LowRank`
    vectorises = False  # whether to batch the oracle over arrays of the same shape

    def __init_subclass__(cls, **options: Any) -> None:
        """A subclass that redefines its set does not inherit this library's shortcuts for it."""
        super().__init_subclass__(**options)
        if _is_built_in(cls):
            return
        for shortcut, definitions in _SHORTCUTS.items():
            owner = _owner(cls, shortcut)
            redefined = (hasattr(cls, d) and not _is_built_in(_owner(cls, d)) for d in definitions)
            if _is_built_in(owner) and any(redefined):
                setattr(cls, shortcut, getattr(Set, shortcut))

    @abc.abstractmethod
    def lmo(self, direction: PyTree) -> PyTree:
        """The point v of the set that minimises <direction, v>."""

    def violation(self, x: PyTree) -> jax.Array:
        """How far `x` breaks the set's constraints, in their own units; zero inside the set."""
        raise NotImplementedError(f"{type(self).__name__} was given no violation(x). Supply one.")

    def diameter(self, x: PyTree) -> jax.Array:
        """The largest Euclidean distance between two points of the set that are shaped like `x`.

        A set for which that is hard to find gives an upper bound, and says so.
        """
        raise NotImplementedError(f"{type(self).__name__} was given no diameter(x). Supply one.")

    def start(self, like: PyTree) -> PyTree:
        """A feasible point with the structure, shapes and dtypes of `like`."""
        return self.lmo(full_like(like, 0.0))

    def project(self, x: PyTree) -> PyTree:
        """The point of the set nearest to a finite `x`. Only the projected methods need one."""
        raise NotImplementedError(f"There is no projection onto {type(self).__name__}.")

    def has_projection(self) -> bool:
        """Whether `project` works."""
        return type(self).project is not Set.project

    def projects_cheaply(self) -> bool:
        """Whether `project` costs about what the oracle does, so that `ofw_auto` may use it."""
        return False

    def project_from(self, x: PyTree, guess: jax.Array) -> tuple[PyTree, jax.Array]:
        """`project` as the methods call it, with a number that speeds up the next call."""
        return self.project(x), guess

    def min_linear(self, direction: PyTree) -> tuple[jax.Array, jax.Array]:
        """The minimum of <direction, v> over the set, and the size of the terms that gave it.

        Certificates rest on it, so a set whose oracle is only nearly exact must override it.
        """
        vertex = self.lmo(direction)
        return inner(direction, vertex), absolute_inner(direction, vertex)

    def contains(self, x: PyTree) -> jax.Array:
        """Whether `x` is feasible to rounding. A set with no `violation` takes it on trust."""
        try:
            violation, extent = promote(self.violation(x), self._extent(x))
            return jnp.isfinite(violation) & (violation <= slack(x) * extent)
        except NotImplementedError:
            return jnp.isfinite(max_magnitude(x))

    def explain_outside(self, x: PyTree) -> str:
        """Why the set does not contain `x`, and the remedy."""
        try:
            reason = f"its violation is {float(self.violation(x)):.6g}"
        except NotImplementedError:
            reason = "it is not finite"
        return f"{reason}. Start from a feasible point, such as domain.start(params)."

    def _extent(self, x: PyTree) -> jax.Array:
        """The size against which a violation counts as small."""
        try:  # a point near the origin is no measure of the set
            return jnp.maximum(*promote(max_magnitude(x), self.diameter(x) / math.sqrt(size(x))))
        except NotImplementedError:
            return max_magnitude((x, self.start(x)))

    def may_be_distant(self) -> bool:
        """Whether the set may lie so far from the origin that ordinary steps are rounded away."""
        return False

    def init_oracle(self, params: PyTree) -> PyTree:
        """The first `oracle_state`."""
        return ()

    def oracle(self, direction: PyTree, oracle_state: PyTree) -> tuple[PyTree, PyTree, OracleInfo]:
        """`lmo` as the methods call it: `(vertex, oracle_state, info)`.

        Override it to keep state between rounds, to report convergence, or to return a vertex
        whose nodes keep their structure until their `dense()` is called.
        """
        vertex = self.lmo(direction)
        magnitude = max_magnitude(direction)
        return vertex, oracle_state, OracleInfo(magnitude + 0 * max_magnitude(vertex))


class ClosedFormSet(Set):
    """A set whose vertex is finite whenever its direction is, which saves a pass over it."""

    def oracle(self, direction: PyTree, oracle_state: PyTree) -> tuple[PyTree, PyTree, OracleInfo]:
        return self.lmo(direction), oracle_state, OracleInfo(max_magnitude(direction))

    def projects_cheaply(self) -> bool:
        return self.has_projection() and not self.takes_low_rank


class ScaledSet(ClosedFormSet):
    """A set that grows in proportion to its `radius`."""

    radius: Scalar

    def __post_init__(self) -> None:
        check_range("radius", self.radius)

    def _radius(self, x: PyTree) -> jax.Array:
        """The radius, in the dtype that `x` is worked in."""
        return one_number("radius", self.radius, np.zeros((), working_dtype(*jax.tree.leaves(x))))

    def _extent(self, x: PyTree) -> jax.Array:
        return self._radius(x)


class ThresholdSet(ScaledSet):
    """A set whose projection subtracts a threshold, for which the last one is a good guess."""

    @abc.abstractmethod
    def _threshold(self, x: PyTree, guess: jax.Array) -> tuple[PyTree, jax.Array]:
        """The nearest point, and its threshold."""

    def project(self, x: PyTree) -> PyTree:
        return self._threshold(x, jnp.zeros_like(self._radius(x)))[0]

    def project_from(self, x: PyTree, guess: jax.Array) -> tuple[PyTree, jax.Array]:
        return self._threshold(x, guess)


class OneHotSet(ScaledSet):
    """A set whose vertices have one nonzero entry."""

    @abc.abstractmethod
    def _nonzero(self, g: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The index and the value of that entry, for a direction that is one vector."""

    def oracle(self, direction: PyTree, oracle_state: PyTree) -> tuple[PyTree, PyTree, OracleInfo]:
        """For one array that is not short, the vertex is a `OneHot`."""
        if len(jax.tree.leaves(direction)) > 1 or size(direction) <= SHORT:
            return super().oracle(direction, oracle_state)
        vertex = jax.tree.map(
            lambda g: OneHot(*self._nonzero(g.ravel()), g.shape), widen(direction)
        )
        return vertex, oracle_state, OracleInfo(max_magnitude(direction))


class Ball(ScaledSet):
    """The points whose `norm` is at most `radius`."""

    @abc.abstractmethod
    def norm(self, x: PyTree) -> jax.Array:
        """The norm that defines the ball."""

    def violation(self, x: PyTree) -> jax.Array:
        return jnp.maximum(self.norm(widen(x)) - self._radius(x), 0)

    def diameter(self, x: PyTree) -> jax.Array:
        return 2 * self._radius(x) * self._reach(x)

    def _reach(self, x: PyTree) -> Scalar:
        """The largest Euclidean length at norm 1."""
        return 1.0

    def start(self, like: PyTree) -> PyTree:
        return full_like(like, 0.0)


def full_like(like: PyTree, value: Scalar) -> PyTree:
    """A floating tree like `like`, filled with `value`."""
    return cast_like(jax.tree.map(lambda leaf: jnp.full(jnp.shape(leaf), value), like), like)


def epsilon(x: PyTree) -> float:
    """The spacing of the coarsest dtype in `x`."""
    return max(float(jnp.finfo(inexact(jnp.result_type(leaf))).eps) for leaf in jax.tree.leaves(x))


def slack(x: PyTree) -> float:
    """The relative violation that rounding can explain, in a start or after a long run."""
    return max(2e-3, 4 * epsilon(x))
