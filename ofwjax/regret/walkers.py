"""Gradient steps that stay in the domain, for the search for a comparator.

The oracle is enough: a `Hull` keeps a few of its vertices and steps within their convex hull. That
converges linearly where plain Frank-Wolfe steps zigzag. A factor with a closed-form projection
takes that as a shortcut. Certificates do not depend on which is used.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ofwjax._tree import PyTree, ravel, size
from ofwjax.linalg.products import matmul, multiply
from ofwjax.linalg.reductions import argmin
from ofwjax.linalg.trees import difference, times
from ofwjax.methods.projected import init_threshold, project
from ofwjax.sets import Set, factors

_MAX_ATOMS = 64
_MAX_HULL_ENTRIES = 2**24


class Projector(NamedTuple):
    """A point that steps by projection."""

    point: PyTree
    threshold: PyTree

    def learn(self, factor: Set, gradient: PyTree) -> "Projector":
        return self

    def step(self, factor: Set, slope: PyTree) -> "Projector":
        return Projector(*project(factor, difference(self.point, slope), self.threshold))

    def go_home(self, home: PyTree) -> "Projector":
        return self._replace(point=home)


class Hull(NamedTuple):
    """A point as a convex combination of feasible atoms, of which the first is always home."""

    point: PyTree
    weights: jax.Array
    atoms: jax.Array
    distances: jax.Array  # squared, between each pair of atoms
    newest: jax.Array  # the place of the last vertex to be added

    def learn(self, factor: Set, gradient: PyTree) -> "Hull":
        """Add the oracle's vertex, in the place of the lightest atom, which joins its nearest.

        Atoms of no weight leave in turn. At a kink the gradient alternates, so a new vertex may be
        of use only some steps later.
        """
        _, weights, atoms, distances, newest = self
        places = jnp.arange(len(weights), dtype=jnp.int32)
        light = 1 + (newest + argmin(jnp.roll(weights[1:], -newest))) % (len(weights) - 1)
        near = argmin(jnp.where((places == 0) | (places == light), jnp.inf, distances[light]))
        both = weights[light] + weights[near]
        share = weights[light] / jnp.where(both > 0, both, 1)
        merged = atoms[near] + multiply(atoms[light] - atoms[near], share)
        vertex, _ = ravel(factor.lmo(gradient))
        atoms = atoms.at[near].set(merged).at[light].set(vertex)
        for place, atom in (near, merged), (light, vertex):
            row = (jnp.abs(atoms - atom[None]) ** 2).sum(1)
            distances = distances.at[place].set(row).at[:, place].set(row)
        weights = weights.at[near].set(both).at[light].set(0)
        return Hull(self.point, weights, atoms, distances, light)

    def step(self, factor: Set, slope: PyTree) -> "Hull":
        """Project `point - slope` onto the hull."""
        (x, unravel), (slope, _) = ravel(self.point), ravel(slope)
        costs = (slope.conj()[None] * (self.atoms - x[None])).real.sum(1)
        weights = _shift_weights(self.weights, costs, self.distances)
        x = matmul(weights.astype(x.dtype), self.atoms)
        return self._replace(point=unravel(x), weights=weights)

    def go_home(self, home: PyTree) -> "Hull":
        return self._replace(point=home, weights=jnp.zeros_like(self.weights).at[0].set(1))


def _shift_weights(weights: jax.Array, costs: jax.Array, distances: jax.Array) -> jax.Array:
    """Minimise `<costs, change> + |the move that it makes|^2 / 2`, a pair of atoms at a time."""

    def shift(search: tuple) -> tuple:
        weights, costs, _, gained, turn = search
        receiver = argmin(costs)
        excess, apart = costs - costs[receiver], distances[receiver]
        amounts = jnp.where(
            excess < weights * apart, excess / apart, jnp.where(excess > 0, weights, 0)
        )
        gains = amounts * (2 * excess - amounts * apart)
        donor = argmin(-gains)
        places = jnp.arange(len(weights), dtype=jnp.int32)
        weights += amounts[donor] * (
            jnp.where(places == receiver, 1, 0) - jnp.where(places == donor, 1, 0)
        )
        costs -= amounts[donor] / 2 * (apart - distances[donor])
        return weights, costs, gains[donor], gained + gains[donor], turn + 1

    zero = jnp.zeros((), costs.dtype)
    weights, *_ = lax.while_loop(
        lambda search: (search[2] > 1e-4 * search[3]) & (search[4] < 4 * len(weights)),
        shift,
        (weights, costs, zero + 1, zero, jnp.int32(0)),
    )
    return weights / weights.sum()


def _start(factor: Set, home: PyTree) -> Projector | Hull:
    if factor.has_projection():
        return Projector(home, init_threshold(factor, home))
    x, _ = ravel(home)
    count = max(4, min(_MAX_ATOMS, 2 * size(home) + 16, _MAX_HULL_ENTRIES // size(home)))
    zeros = jnp.zeros((count, count), x.real.dtype)
    return Hull(home, zeros[0].at[0].set(1), jnp.tile(x, (count, 1)), zeros, jnp.int32(0))


class Walker(NamedTuple):
    """A point of the domain, as one `Projector` or `Hull` for each factor."""

    parts: list[Projector | Hull]

    @classmethod
    def start(cls, domain: Set, home: PyTree) -> "Walker":
        return cls([_start(*pair) for pair in factors.split(domain, home)])

    def point(self, like: PyTree) -> PyTree:
        return factors.join([part.point for part in self.parts], like)

    def learn(self, domain: Set, gradient: PyTree) -> "Walker":
        """The same point, ready to step along this gradient."""
        return Walker([part.learn(*pair) for part, pair in self._with(domain, gradient)])

    def step(self, domain: Set, gradient: PyTree, length: jax.Array) -> "Walker":
        """A projected gradient step, or the best that the known vertices allow."""
        slope = times(length, gradient)
        return Walker([part.step(*pair) for part, pair in self._with(domain, slope)])

    def go_home(self, domain: Set, home: PyTree) -> "Walker":
        return Walker([part.go_home(pair[1]) for part, pair in self._with(domain, home)])

    def _with(self, domain: Set, tree: PyTree) -> zip:
        return zip(self.parts, factors.split(domain, tree), strict=True)


def nearest(domain: Set, target: PyTree) -> PyTree:
    """A point of the domain near `target`: the nearest, if its factors have projections."""
    one = jnp.ones((), jnp.float32)

    def step(_: jax.Array, walker: Walker) -> Walker:
        gradient = difference(walker.point(target), target)
        return walker.learn(domain, gradient).step(domain, gradient, one)

    start = Walker.start(domain, domain.start(target))
    steps = 1 if domain.has_projection() else 4 * _MAX_ATOMS
    return lax.fori_loop(0, steps, step, start).point(target)
