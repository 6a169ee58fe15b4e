"""`completion.track` with no settings, beside factored SGD at its best rank and rate."""

from functools import cache, partial
from typing import NamedTuple

import numba
import numpy as np
from scipy import sparse

from benchmarks.harness import Case
from ofwjax import completion


class Problem(NamedTuple):
    """A matrix of unit variance, whose factors turn by an angle in all, or walk at random."""

    shape: tuple[int, int]
    rank: int
    rounds: int
    batch: int
    skew: float  # Row k is drawn in proportion to (k + 5) ** -skew, and so are the columns.
    noise: float
    turn: float = 0.0
    walk: float = 0.0

    def __str__(self):
        drift = f"turn {self.turn:g}" if self.turn else f"walk {self.walk:g}"
        return (
            f"{self.shape[0]:,} x {self.shape[1]:,}, rank {self.rank}, {self.rounds} x "
            f"{self.batch:,}{', skewed' if self.skew else ''}, noise {self.noise:g}, {drift}"
        )


# No constant was chosen on these.
PROBLEMS = [
    Problem((100, 100), 3, 400, 600, 0, 0.1, turn=2),
    Problem((100, 100), 8, 300, 1500, 0.7, 0.8, walk=0.01),
    Problem((600, 450), 12, 250, 7000, 0, 0.9, turn=1),
    Problem((800, 1200), 4, 300, 8000, 0.9, 0.05, walk=0.015),
    Problem((1000, 1000), 20, 200, 25_000, 0, 0.2, walk=0.01),
    Problem((1000, 1000), 6, 1500, 8000, 0, 0.6, walk=0.02),
    Problem((2500, 1800), 10, 150, 40_000, 0.5, 0.4, turn=1.5),
    Problem((5000, 5000), 3, 400, 15_000, 0, 0.3, turn=1),
    Problem((5000, 5000), 20, 120, 150_000, 0, 0.5, turn=0.8),
]
HUGE = Problem((200_000, 100_000), 5, 40, 200_000, 0.5, 0.3, turn=0.5)


@cache
def entries(problem):
    """Rows, columns and noisy values, and the loss of the true matrices."""
    rng, size = np.random.default_rng(1), (problem.rounds, problem.batch)

    def draw(side):
        weights = (np.arange(side) + 5.0) ** -problem.skew
        return rng.permutation(side)[rng.choice(side, size, p=weights / weights.sum())].astype("i4")

    rows, cols = map(draw, problem.shape)
    first, last = rng.standard_normal((2, sum(problem.shape), problem.rank), np.float32)
    clean = np.empty(size, np.float32)
    for t in range(problem.rounds):
        if problem.walk:
            first = (1 - problem.walk**2) ** 0.5 * first + problem.walk * rng.normal(
                size=last.shape
            )
        angle = problem.turn * t / problem.rounds
        factors = np.cos(angle) * first + np.sin(angle) * last
        clean[t] = np.vecdot(factors[rows[t]], factors[problem.shape[0] + cols[t]])
    noise = problem.noise * rng.standard_normal(size, np.float32)
    return rows, cols, clean / problem.rank**0.5 + noise, np.sum(noise**2, dtype=float)


def excess(problem, total):
    return (total - entries(problem)[3]) / (problem.rounds * problem.batch)


def of_zero(problem):
    return excess(problem, np.sum(entries(problem)[2] ** 2, dtype=float))


def ours(problem):
    losses = completion.track(*entries(problem)[:3], shape=problem.shape).losses
    return excess(problem, np.sum(np.asarray(losses), dtype=float))


def scipy_round(left, right, rows, cols, values, rate):
    errors = np.einsum("ij,ij->i", left.take(rows, 0), right.take(cols, 0)) - values
    gradient = sparse.coo_array((rate * errors, (rows, cols)), (len(left), len(right)))
    return left - gradient @ right, right - gradient.T @ left, errors @ errors


@numba.njit(fastmath=True)
def numba_round(left, right, rows, cols, values, rate):
    new_left, new_right, loss = left.copy(), right.copy(), 0.0
    for entry in range(len(rows)):
        u, v, error = left[rows[entry]], right[cols[entry]], -values[entry]
        for k in range(len(u)):
            error += u[k] * v[k]
        loss += error * error
        new_u, new_v = new_left[rows[entry]], new_right[cols[entry]]
        for k in range(len(u)):
            new_u[k] -= rate * error * v[k]
            new_v[k] -= rate * error * u[k]
    return new_left, new_right, loss


def sgd(problem, rank, rate, play=numba_round):
    rng, total = np.random.default_rng(0), 0.0
    factors = [0.1 * rng.standard_normal((side, rank), np.float32) for side in problem.shape]
    for batch in zip(*entries(problem)[:3], strict=True):
        *factors, loss = play(*factors, *batch, np.float32(rate))
        if not (total := total + loss) < 1e30:
            return np.inf
    return excess(problem, total)


@cache
def best_rate(problem, rank):
    return min(0.4 * 2 ** (-np.arange(22) / 2), key=partial(sgd, problem, rank))


def tuned_sgd(problem, rank, play=numba_round):
    return sgd(problem, rank, best_rate(problem, rank), play)


def best_rank(problem):
    return min({problem.rank, 16, 32}, key=partial(tuned_sgd, problem))


def errors():
    for problem in PROBLEMS:
        error, best = ours(problem), tuned_sgd(problem, best_rank(problem))
        yield {
            "problem": str(problem),
            "track": error,
            "SGD": best,
            "ratio": error / best,
            "zero": of_zero(problem),
        }


def case(problem, rank=16):
    forms = {"SGD in SciPy": scipy_round, "SGD in Numba": numba_round}
    rivals = {name: partial(tuned_sgd, problem, rank, play) for name, play in forms.items()}
    job, name = partial(ours, problem), f"track, {problem}"
    return Case(name, problem.rounds, job, rivals, repeats=2, trivial=of_zero(problem))


def cases(options):
    yield from map(case, PROBLEMS[:1] if options.quick else PROBLEMS)
    if not options.quick:
        yield Case(f"track, {HUGE}", HUGE.rounds, partial(ours, HUGE), repeats=1)
