"""Each oracle, small and large, beside the same job in copt, NumPy or SciPy.

Every contestant forms the vertex for each of a stream of directions, and returns the sum of
<direction, vertex>. Ours is one compiled scan, as in `run`, and a peer is called from Python for
each direction. So on small inputs the ratio shows Python's overhead, which the table points out.
"""

import math
from functools import partial

import copt
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from scipy.optimize import linear_sum_assignment, linprog
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra
from scipy.sparse.linalg import eigsh, svds

from benchmarks.harness import Case
from ofwjax import sets
from ofwjax._compile import compiled
from ofwjax._scan import scan
from ofwjax._tree import dense
from ofwjax.linalg.products import dot

P = 1.7  # no special case of a power
K = 10


@compiled
def our_total(domain, directions):
    def call(state, g):
        vertex, state, _ = domain.oracle(g, state)
        return state, dot(g, dense(vertex))

    return scan(call, domain.init_oracle(directions[0]), directions)[1].sum()


def peer_total(oracle, directions):
    return sum(float(np.vdot(g, oracle(g))) for g in directions)


def only(g, index, value):
    vertex = np.zeros(g.shape, g.dtype)
    vertex[index] = value
    return vertex


def l1(g):
    index = scipy.linalg.blas.isamax(g)
    return only(g, index, -1 if g[index] > 0 else 1)


def lp(g):
    magnitudes = np.abs(g)
    magnitudes /= magnitudes.max()
    weights = magnitudes ** np.float32(1 / (P - 1))
    return np.copysign(weights, g) * -((weights @ magnitudes) ** (-1 / P))


def unit_simplex(g):
    index = g.argmin()
    return only(g, index, g[index] < 0)


def k_sparse(k, g):
    index = np.argpartition(np.abs(g), -k)[-k:]
    return only(g, index, -np.sign(g[index]))


def k_norm(g):
    magnitudes = np.abs(g)
    return np.sign(g) / -K if magnitudes.sum() > K * magnitudes.max() else l1(g)


def against(axis, g):
    return g / -np.sqrt(np.einsum(("ij,ij->j", "ij,ij->i")[axis], g, g)).reshape(
        (1, -1) if axis == 0 else (-1, 1)
    )


def rank_one(left, _, right):
    return np.outer(-left[:, 0], right[0])


def polar(g):
    left, _, right = scipy.linalg.svd(g, full_matrices=False, check_finite=False)
    return -left @ right


def lowest(k, g):
    return scipy.linalg.eigh(g + g.T, subset_by_index=(0, k - 1), check_finite=False)


def lowest_by_lanczos(g):
    return eigsh(g + g.T, k=1, which="SA", tol=0.01, v0=np.ones(len(g), g.dtype))


def projector(solve, slack, g):
    values, vectors = solve(g)
    return np.zeros_like(g) if slack and values[0] > 0 else vectors @ vectors.T


def copt_oracle(constraint, shape):
    """copt takes the negated gradient, and returns the way from x to the vertex."""
    x = np.zeros(math.prod(shape), np.float32)
    return lambda g: constraint.lmo(-g.ravel(), x)[0]


def vector_oracles(n, rng):
    weights = rng.uniform(0.5, 2, n).astype(np.float32)
    falling = np.linspace(2, 0, n, dtype=np.float32) ** 4
    budget, labels, tenth = falling.cumsum(), rng.integers(n // 10, size=n), n // 10

    def weighted_l1(g):
        index = scipy.linalg.blas.isamax(g / weights)
        return only(g, index, -np.sign(g[index]) / weights[index])

    def group_l1(g):
        squares = np.bincount(labels, g * g)
        index = np.flatnonzero(labels == squares.argmax())
        return only(g, index, g[index] / -np.sqrt(squares.max()))

    def ordered_weight(g):
        magnitudes = np.abs(g)
        descending = np.sort(magnitudes)[::-1]
        best = np.argmax(descending.cumsum() / budget)
        return np.sign(g) * (magnitudes >= descending[best]) / -budget[best]

    yield "L1", sets.L1Ball(), {"NumPy": l1, "copt": copt_oracle(copt.constraint.L1Ball(1), (n,))}
    yield "simplex", sets.Simplex(), {"NumPy": lambda g: only(g, g.argmin(), 1)}
    for name, domain, oracle in (
        ("L2", sets.L2Ball(), lambda g: g * -((g @ g) ** -0.5)),
        ("Linf", sets.LinfBall(), lambda g: np.copysign(np.float32(1), -g)),
        (f"Lp, p = {P}", sets.LpBall(P), lp),
        ("box", sets.Box(-1.0, 2.0), lambda g: (g < 0) * np.float32(3) - 1),
        ("unit simplex", sets.UnitSimplex(), unit_simplex),
        (
            "hypersimplex, k = n / 10",
            sets.CappedSimplex(1.0, float(tenth)),
            lambda g: only(g, np.argpartition(g, tenth)[:tenth], 1),
        ),
        ("weighted L1", sets.WeightedL1Ball(jnp.asarray(weights)), weighted_l1),
        ("group L1", sets.GroupL1Ball(jnp.asarray(labels)), group_l1),
        (f"K-sparse, k = {K}", sets.KSparse(K), partial(k_sparse, K)),
        ("K-sparse, k = n / 4", sets.KSparse(n // 4), partial(k_sparse, n // 4)),
        ("K-norm", sets.KNormBall(K), k_norm),
        ("ordered weight", sets.OrderedWeightBall(jnp.asarray(falling)), ordered_weight),
    ):
        yield name, domain, {"NumPy": oracle}


def described_oracles(n, rng):
    points = rng.normal(size=(2 * n, n)).astype(np.float32)
    metric = points.T @ points / n
    inverse = np.linalg.inv(metric)

    def ellipsoid(g):
        image = inverse @ g
        return image * -((g @ image) ** -0.5)

    yield "ellipsoid", sets.Ellipsoid(metric), {"NumPy": ellipsoid}
    hull = sets.ConvexHull(jnp.asarray(points))
    yield "convex hull of 2n points", hull, {"NumPy": lambda g: points[(points @ g).argmin()]}


def lanczos_oracles(n, rng):
    peers = {
        "SciPy": lambda g: rank_one(*svds(g, k=1, tol=0.1, rng=rng)),
        "copt": copt_oracle(copt.constraint.TraceBall(1, (n, n)), (n, n)),
    }
    dense = {"NumPy": lambda g: rank_one(*np.linalg.svd(g))} if n < 100 else {}
    yield "nuclear", sets.NuclearBall(), peers | dense
    solvers = {"SciPy eigh": partial(lowest, 1), "SciPy eigsh": lowest_by_lanczos}
    for slack, name, domain in (
        (False, "spectraplex", sets.Spectraplex()),
        (True, "unit spectraplex", sets.UnitSpectraplex()),
    ):
        yield name, domain, {peer: partial(projector, f, slack) for peer, f in solvers.items()}


def line_oracles(n, rng):
    yield "row norm", sets.RowNormBall(), {"NumPy": partial(against, 1)}
    yield "column norm", sets.ColumnNormBall(), {"NumPy": partial(against, 0)}


def cubic_oracles(n, rng):
    yield "spectral", sets.SpectralBall(), {"SciPy": polar}
    yield "Birkhoff", sets.Birkhoff(), {"SciPy": lambda g: only(g, linear_sum_assignment(g), 1)}


def fantope_oracles(n, rng):
    fantope = partial(projector, partial(lowest, 5), False)
    yield "Fantope, k = 5", sets.Fantope(5), {"SciPy": fantope}


def path_oracles(n, rng):
    """Across a square grid with n edges. Every path is equally long, so costs may be shifted."""
    side = math.isqrt(n // 2) + 1
    nodes = np.arange(side**2).reshape(side, side)
    tails = np.concatenate([nodes[:, :-1].ravel(), nodes[:-1].ravel()])
    heads = np.concatenate([nodes[:, 1:].ravel(), nodes[1:].ravel()])
    edges = sorted(zip(tails.tolist(), heads.tolist(), strict=True))
    number = {edge: index for index, edge in enumerate(edges)}
    graph = csr_array((np.ones(n), tuple(np.int32(edges).T)), (side**2,) * 2)

    def path(g):
        graph.data[:] = g - g.min() + 1
        _, previous = dijkstra(graph, indices=0, return_predecessors=True)
        vertex, node = np.zeros_like(g), side**2 - 1
        while node:
            vertex[number[previous[node], node]], node = 1, previous[node]
        return vertex

    yield "paths in a grid", sets.DagPaths(edges, 0, side**2 - 1), {"SciPy": path}


def host_oracles(n, rng):
    A, b = np.vstack([np.eye(n), -np.eye(n), rng.normal(size=(n, n))]), np.ones(3 * n)
    solve = {"SciPy": lambda g: linprog(g, A, b, bounds=(None, None)).x}
    yield "polytope of 3n faces, on the host", sets.Polytope(A, b), solve


# Each family's shapes, small and large, with the number of directions for each.
FAMILIES = {
    vector_oracles: {(100,): 2000, (200_000,): 20},
    described_oracles: {(20,): 2000, (1000,): 200, (2500,): 200},
    lanczos_oracles: {(24, 24): 50, (500, 500): 3},
    line_oracles: {(24, 24): 2000, (500, 500): 20},
    cubic_oracles: {(24, 24): 100, (250, 250): 3},
    fantope_oracles: {(24, 24): 100, (250, 250): 10, (520, 520): 4, (1000, 1000): 2},
    path_oracles: {(2 * 8 * 7,): 200, (2 * 100 * 99,): 10},
    host_oracles: {(5,): 20, (60,): 4},
}


def cases(options):
    for family, shapes in FAMILIES.items():
        for shape, calls in list(shapes.items())[: 1 if options.quick else None]:
            rng = np.random.default_rng(0)
            directions = rng.standard_normal((calls, *shape), np.float32)
            stream, size = jnp.asarray(directions), " x ".join(f"{side:,}" for side in shape)
            for name, domain, oracles in family(shape[0], rng):
                peers = {peer: partial(peer_total, f, directions) for peer, f in oracles.items()}
                ours = partial(our_total, domain, stream)
                name, nbytes = f"lmo, {name}, {size}", directions[0].nbytes
                yield Case(name, calls, ours, peers, input_bytes=nbytes, repeats=3)
