"""The corrective step: move toward a target, within what is kept of the vertices seen so far.

A Frank-Wolfe step mixes in one vertex and can never take an old one back. This step corrects the
weights of all the kept ones, which converges linearly where those steps zigzag. Each factor of the
domain keeps them in the form that suits it:

- `Mixture`: any set. It keeps vertices from the oracle, and weighs them.
- `Core` and `Block`: sets of matrices with vertices of rank one. They keep bases.
- `Projected`: a set with a projection, which weighs all its vertices at once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from ofwjax._scan import slice_at
from ofwjax._tree import PyTree, ravel, real_like, size
from ofwjax.corrective import hull
from ofwjax.corrective.bases import Block, Core
from ofwjax.corrective.hull import Atoms, Mixture
from ofwjax.linalg.reductions import max_magnitude
from ofwjax.linalg.trees import weighted_mean
from ofwjax.sets import Set, factors
from ofwjax.sets.arguments import as_matrix
from ofwjax.sets.base import epsilon
from ofwjax.structured.arithmetic import combination
from ofwjax.structured.low_rank import is_low_rank

_MAX_ENTRIES = 2**24  # in all the vertices that one factor keeps
_MIN_SLOTS = 4
_SMALL_SIDE = 14  # up to here, projecting a matrix costs no more than a step on some of its bases


class Projected(NamedTuple):
    """A point of a set that has a projection, and the threshold of its last projection."""

    point: PyTree
    threshold: jax.Array

    def moved(self, factor: Set, atoms: None, target: PyTree, exact: bool) -> Projected:
        """Return the point of the set that is nearest to the target."""
        return Projected(*factor.project_from(target, self.threshold))


type Part = Mixture | Core | Block | Projected


def slots_for(x: PyTree, most: int) -> int:
    """Return how many vertices to keep. A point needs at most one more than its dimension."""
    slots = max(_MIN_SLOTS, min(most, 2 * size(x) + 16, _MAX_ENTRIES // size(x)))
    return slots if slots < hull.BLOCK else slots - slots % hull.BLOCK


class ActiveSet(NamedTuple):
    """A point of the domain, with a part for each factor, and the vertices that the parts keep.

    The parts may be stacked, for several points that share those vertices.
    """

    parts: list[Part]
    atoms: list[Atoms | None]

    @staticmethod
    def start(domain: Set, x0: PyTree, slots: int, rank: int | None = None) -> ActiveSet:
        """Return the point x0, with room for up to `slots` vertices of each factor.

        With a `rank`, only the projections that cost about as much as an oracle call are used, and
        a dense matrix keeps bases of at most that rank.
        """

        def start(factor: Set, x: PyTree) -> tuple[Part, Atoms | None]:
            if is_low_rank(x):
                return Core.start(x), None
            if rank and factor.takes_low_rank:
                if (side := min(as_matrix(x).shape)) > _SMALL_SIDE:
                    return Block.start(x, min(rank, side // 3)), None
            elif not (factor.projects_cheaply() if rank else factor.has_projection()):
                return hull.start(x, slots_for(x, slots))
            return Projected(x, real_like(0, jax.tree.leaves(x)[0])), None

        return _gathered([start(*pair) for pair in factors.split(domain, x0)])

    def point(self, like: PyTree) -> PyTree:
        """Return the point, in the structure of `like`."""
        return factors.join([part.point for part in self.parts], like)

    def needs_vertices(self) -> bool:
        """Return whether any part depends on the oracle for its vertices."""
        return any(isinstance(part, Mixture) for part in self.parts)

    def with_vertex(self, domain: Set, vertex: PyTree) -> ActiveSet:
        """Return the same point, with this vertex of the domain among those that are kept."""
        vertices = [part for _, part in factors.split(domain, vertex)]
        return self._each_mixture(hull.add_vertex, vertices)

    def with_vertex_for(self, domain: Set, direction: PyTree) -> ActiveSet:
        """Return `with_vertex` of the oracle's answer, which only the mixtures ask for."""

        def add(mixture: Mixture, atoms: Atoms, pair: tuple[Set, PyTree]) -> tuple[Mixture, Atoms]:
            return hull.add_vertex(mixture, atoms, pair[0].lmo(pair[1]))

        return self._each_mixture(add, factors.split(domain, direction))

    def moved(self, domain: Set, target: PyTree, exact: bool = True) -> ActiveSet:
        """Return the point nearest to the target. Without `exact`, the search has a fixed cost."""
        rows: Any = zip(self.parts, self.atoms, factors.split(domain, target), strict=True)
        parts = [part.moved(factor, atoms, goal, exact) for part, atoms, (factor, goal) in rows]
        return self._replace(parts=parts)

    def mixed(self, domain: Set, weights: jax.Array, x0: PyTree, share: jax.Array) -> PyTree:
        """Return `x0 + share * (y - x0)`, where y is the weighted mean of the stacked points.

        A `LowRank` is cut back to its rank, on bases that improve on those of the heaviest point.
        """

        def mix(part: Part, factor: Set, start: PyTree) -> PyTree:
            if not isinstance(part, Core):
                return combination((share, weighted_mean(part.point, weights)), (1 - share, start))
            points = ((share * w, slice_at(part.point, k)) for k, w in enumerate(weights))
            target = combination(*points, (1 - share, start))
            return slice_at(part, jnp.argmax(weights)).moved(factor, None, target, False).point

        pairs = zip(self.parts, factors.split(domain, x0), strict=True)
        return factors.join([mix(part, *pair) for part, pair in pairs], x0)

    def has_feasible_vertices(self, domain: Set, like: PyTree) -> jax.Array:
        """Return whether the domain contains the kept vertices."""

        def are_inside(atoms: Atoms, factor: Set, x: PyTree) -> jax.Array:
            return atoms.all(lambda vertex: factor.contains(ravel(x)[1](vertex)))

        pairs = zip(self.atoms, factors.split(domain, like), strict=True)
        return jnp.array([are_inside(atoms, *pair) for atoms, pair in pairs if atoms], bool).all()

    def _each_mixture(self, function: Callable[..., Any], arguments: list[Any]) -> ActiveSet:
        return _gathered([
            function(part, atoms, argument) if isinstance(part, Mixture) else (part, atoms)
            for part, atoms, argument in zip(self.parts, self.atoms, arguments, strict=True)
        ])  # fmt: skip


def _gathered(pairs: list[tuple[Part, Atoms | None]]) -> ActiveSet:
    return ActiveSet([part for part, _ in pairs], [atoms for _, atoms in pairs])


def nearest_feasible(domain: Set, target: PyTree, x0: PyTree, slots: int, steps: int) -> ActiveSet:
    """Return the point nearest to the target that a search from x0 finds in so many steps."""

    def step(loop: tuple[ActiveSet, jax.Array, jax.Array]) -> tuple:
        iterate, count, _ = loop
        x = iterate.point(target)
        iterate = iterate.with_vertex_for(domain, optax.tree.sub(x, target)).moved(domain, target)
        moved = max_magnitude(optax.tree.sub(iterate.point(target), x))
        return iterate, count + 1, moved > 16 * epsilon(x) * max_magnitude(x)

    start = ActiveSet.start(domain, x0, slots), jnp.int32(0), jnp.bool_(True)
    return lax.while_loop(lambda loop: (loop[1] < steps) & loop[2], step, start)[0]
