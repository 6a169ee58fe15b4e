"""Every set, beside a description of it in NumPy that shares no code with the library."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from scipy.optimize import linprog

from ofwjax import sets

N = 5
rng = np.random.default_rng(0)


@dataclass(frozen=True)
class Entry:
    """`make(r)` is r times a set, for which the other fields hold at r = 1."""

    make: Callable
    best: Callable  # the least <g, v>
    excess: Callable  # at most zero exactly inside the set
    shape: tuple = (N,)
    exact_diameter: bool = True
    native: bool = True
    complex: bool = False


def polytope(make, A, b, A_eq=None, b_eq=None, **options):
    A = np.asarray(A, float)
    b = np.broadcast_to(b, len(A))

    def best(g):
        return linprog(g.ravel(), A, b, A_eq, b_eq, bounds=(None, None)).fun

    def excess(x):
        off = 0 if A_eq is None else np.abs(A_eq @ x.ravel() - b_eq).max()
        return max((A @ x.ravel() - b).max(), off)

    return Entry(make, best, excess, **options)


def ball(make, norm, dual, **options):
    return Entry(make, lambda g: -dual(g), lambda x: norm(x) - 1, **{"complex": True} | options)


def p_norm(p):
    return lambda x: np.abs(x).max() * np.linalg.norm(x / (np.abs(x).max() or 1), p)


def signed(rows):
    signs = np.array(list(itertools.product((-1, 1), repeat=N)))
    return np.unique((np.asarray(rows)[:, None] * signs).reshape(-1, N), axis=0)


def permuted(weights):
    return signed(list(itertools.permutations(weights)))


def spectrum(x):
    return np.linalg.eigvalsh((x + x.conj().T) / 2)


def semidefinite(make, best, trace_excess, side=4):
    def excess(x):
        return max(-spectrum(x)[0], np.abs(x - x.conj().T).max(), trace_excess(spectrum(x)))

    return Entry(make, lambda g: best(spectrum(g)), excess, (side, side), complex=True)


def as_rows(x):
    return x.reshape(-1, x.shape[-1])


def singular(x):
    return np.linalg.svd(as_rows(x), compute_uv=False)


def lengths(x, axis):
    return np.linalg.norm(as_rows(x), axis=axis)


def group_lengths(x):
    return np.array([np.linalg.norm(x[label == GROUPS]) for label in range(3)])


def hull_excess(x):
    """The least t for which some mixture of the points is within t of x in every entry."""
    A = np.block([[POINTS.T, -np.ones((N, 1))], [-POINTS.T, -np.ones((N, 1))]])
    last = np.eye(len(POINTS) + 1)[-1]
    return linprog(last, A, np.concatenate([x, -x]), [1 - last], [1]).fun


def host_simplex(radius):
    return sets.Custom(
        lambda g: radius * np.eye(N)[np.argmin(g)],
        lambda x: max(abs(x.sum() - radius), -x.min()),
        lambda x: radius * 2**0.5,
        host=True,
    )


def own_ball(radius):
    """Its oracle, as users write it, divides by zero at a zero direction."""

    def lmo(g):
        g = g / jnp.abs(g).max()
        return -jnp.asarray(radius, g.dtype) * g / jnp.linalg.norm(g)

    violation = lambda x: jnp.maximum(jnp.linalg.norm(x.astype(float)) - radius, 0)  # noqa: E731
    return sets.Custom(lmo, violation, lambda x: 2 * radius)


I, ONES = np.eye(N), np.ones((1, N))  # noqa: E741
BOX = np.vstack([I, -I])
WEIGHTS = np.array([0.5, 2.0, 1.0, 3.0, 0.75])
FALLING = np.array([2.0, 1.0, 1.0, 0.25, 0.0])
GROUPS = np.array([2, 0, 2, 1, 0])
POINTS = rng.normal(size=(9, N))
ROOT = rng.normal(size=(N, N))
METRIC = ROOT @ ROOT.T + I
FACES, LEVEL = np.vstack([BOX, rng.normal(size=(6, N))]), rng.normal(size=(1, N))
# Out of order, with a parallel edge, a dead end, and an edge into the source.
EDGES = [(2, 4), (0, 1), (1, 2), (0, 2), (1, 3), (3, 4), (2, 3), (1, 2), (2, 5), (6, 0), (6, 4)]
INCIDENCE = np.array([[(node == t) - (node == h) for t, h in EDGES] for node in range(7)])
MARGINS = np.vstack([np.kron(np.eye(4), np.ones(4)), np.kron(np.ones(4), np.eye(4))])
partial = functools.partial

SETS = {
    "l1": polytope(sets.L1Ball, signed(ONES), 1, complex=True),
    "l2": ball(sets.L2Ball, p_norm(2), p_norm(2)),
    "linf": polytope(sets.LinfBall, BOX, 1, complex=True),
    "lp_1.25": ball(partial(sets.LpBall, 1.25), p_norm(1.25), p_norm(5)),
    "lp_3": ball(partial(sets.LpBall, 3), p_norm(3), p_norm(1.5)),
    "box": polytope(lambda r: sets.Box(-r * WEIGHTS, r), BOX, np.append(ONES, WEIGHTS)),
    "simplex": polytope(sets.Simplex, -I, 0, ONES, [1]),
    "unit_simplex": polytope(sets.UnitSimplex, np.vstack([-I, ONES]), [0] * N + [1]),
    "capped_simplex": polytope(
        lambda r: sets.CappedSimplex(0.3 * r, r), BOX, [0.3] * N + [0] * N, ONES, [1]
    ),
    "weighted_l1": polytope(
        partial(sets.WeightedL1Ball, WEIGHTS), signed([WEIGHTS]), 1, complex=True
    ),
    "group_l1": ball(
        partial(sets.GroupL1Ball, GROUPS),
        lambda x: group_lengths(x).sum(),
        lambda g: group_lengths(g).max(),
    ),
    "k_sparse": polytope(
        partial(sets.KSparse, 2), np.vstack([BOX, signed(ONES / 2)]), 1, complex=True
    ),
    "k_norm": polytope(partial(sets.KNormBall, 2), permuted([1, 1, 0, 0, 0]), 1, complex=True),
    "ordered_weight": polytope(
        partial(sets.OrderedWeightBall, FALLING), permuted(FALLING), 1, complex=True
    ),
    "ellipsoid": ball(
        partial(sets.Ellipsoid, METRIC),
        lambda x: np.sqrt(x @ METRIC @ x),
        lambda g: np.sqrt(g @ np.linalg.solve(METRIC, g)),
        complex=False,
    ),
    "convex_hull": Entry(
        lambda r: sets.ConvexHull(r * POINTS), lambda g: (POINTS @ g).min(), hull_excess
    ),
    "nuclear": ball(
        sets.NuclearBall, lambda x: singular(x).sum(), lambda g: singular(g)[0], shape=(2, 3, 4)
    ),
    "spectral": ball(
        sets.SpectralBall, lambda x: singular(x)[0], lambda g: singular(g).sum(), shape=(2, 3, 4)
    ),
    "row_norm": ball(
        sets.RowNormBall, lambda x: lengths(x, 1).max(), lambda g: lengths(g, 1).sum(), shape=(3, 4)
    ),
    "column_norm": ball(
        sets.ColumnNormBall,
        lambda x: lengths(x, 0).max(),
        lambda g: lengths(g, 0).sum(),
        shape=(2, 3, 4),
    ),
    "spectraplex": semidefinite(sets.Spectraplex, min, lambda e: abs(e.sum() - 1)),
    "unit_spectraplex": semidefinite(
        sets.UnitSpectraplex, lambda e: min(e[0], 0), lambda e: e.sum() - 1, side=18
    ),
    "fantope": semidefinite(
        partial(sets.Fantope, 2), lambda e: e[:2].sum(), lambda e: max(abs(e.sum() - 2), e[-1] - 1)
    ),
    "birkhoff": polytope(sets.Birkhoff, -np.eye(16), 0, MARGINS, np.ones(8), shape=(4, 4)),
    "dag_paths": polytope(
        partial(sets.DagPaths, EDGES, 0, 4),
        -np.eye(len(EDGES)),
        0,
        INCIDENCE,
        [1, 0, 0, 0, -1, 0, 0],
        shape=(len(EDGES),),
        exact_diameter=False,
    ),
    "affine": polytope(
        lambda r: sets.Affine(sets.Simplex(), r * WEIGHTS, 2 * r),
        -I,
        -WEIGHTS,
        ONES,
        [WEIGHTS.sum() + 2],
    ),
    "custom": ball(own_ball, p_norm(2), p_norm(2), complex=None),
    "custom_on_host": polytope(host_simplex, -I, 0, ONES, [1], native=False, complex=None),
    "polytope": polytope(
        lambda r: sets.Polytope(FACES, np.full(len(FACES), r), LEVEL, [0.1 * r]),
        FACES,
        1,
        LEVEL,
        [0.1],
        exact_diameter=False,
        native=False,
    ),
    "each_matrix": ball(
        lambda r: sets.EachMatrix(sets.NuclearBall(r), batch_axis=1, in_axis=2),
        lambda x: max(singular(x[:, k]).sum() for k in range(2)),
        lambda g: sum(singular(g[:, k])[0] for k in range(2)),
        shape=(3, 2, 4),
    ),
}
NATIVE = [name for name, entry in SETS.items() if entry.native]
