"""`solve` beside a tuned blended-pairwise loop in NumPy, copt, scikit-learn and Clarabel.

Each runs in float64 to a gap of 1e-7, and its quality is the loss that it reaches.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit

import ofwjax
from benchmarks import solvers
from benchmarks.harness import Case
from ofwjax import sets


class Problem(NamedTuple):
    """The loss `link(matrix @ x, data)` on a domain. With no matrix, it is `link(x, data)`."""

    name: str
    link: str
    matrix: np.ndarray | None
    data: np.ndarray
    domain: sets.Set
    start: np.ndarray


def squared(x, matrix, data):
    return jnp.sum(((x if matrix is None else matrix @ x) - data) ** 2) / 2


def log_loss(x, matrix, labels):
    return jnp.mean(jax.nn.softplus(-labels * (matrix @ x)))


LOSSES = {"squared": squared, "logistic": log_loss}


def sparse_weights(size, nonzero, rng):
    weights = np.zeros(size)
    weights[rng.choice(size, nonzero, replace=False)] = rng.normal(size=nonzero)
    return weights


def lasso(rows, size, rng):
    matrix, truth = rng.normal(size=(rows, size)) / rows**0.5, sparse_weights(size, size // 40, rng)
    data = matrix @ truth + 0.02 * rng.normal(size=rows)
    domain = sets.L1Ball(0.9 * np.abs(truth).sum())
    return Problem(f"lasso, {rows:,} x {size:,}", "squared", matrix, data, domain, np.zeros(size))


def logistic(rows, size, rng):
    matrix, truth = rng.normal(size=(rows, size)), sparse_weights(size, size // 20, rng)
    labels = np.where(rng.random(rows) < expit(matrix @ truth), 1.0, -1.0)
    name, domain = f"logistic, {rows:,} x {size:,}", sets.L1Ball(np.abs(truth).sum() / 2)
    return Problem(name, "logistic", matrix, labels, domain, np.zeros(size))


def simplex(rows, size, rng):
    matrix, truth = rng.normal(size=(rows, size)), np.abs(sparse_weights(size, size // 20, rng))
    data = matrix @ truth / truth.sum() + 0.1 * rng.normal(size=rows)
    name = f"simplex least squares, {rows:,} x {size:,}"
    return Problem(
        name, "squared", matrix / rows**0.5, data / rows**0.5, sets.Simplex(), np.eye(size)[0]
    )


def birkhoff(side, rng):
    name, data = f"Birkhoff, {side} x {side}", rng.random((side, side))
    return Problem(name, "squared", None, data, sets.Birkhoff(), np.eye(side))


def problems(quick):
    rng = np.random.default_rng(1)
    if quick:
        yield from (lasso(40, 90, rng), logistic(100, 40, rng), birkhoff(8, rng))
        return
    yield from (lasso(300, 1000, rng), logistic(1000, 400, rng), simplex(400, 600, rng))
    yield from (birkhoff(20, rng), lasso(40, 90, rng), lasso(1200, 5000, rng), birkhoff(8, rng))


def ours(problem, domain):
    with jax.enable_x64(True):
        arrays = jax.device_put((problem.start, problem.matrix, problem.data))
    loss_fn = LOSSES[problem.link]

    def job():
        solution = ofwjax.solve(loss_fn, domain, *arrays, tolerance=solvers.TOLERANCE)
        assert solution.converged
        return solution.value

    return job


def case(problem, with_clarabel=True):
    peers = {"NumPy": partial(solvers.blended_pairwise, problem)}
    if with_clarabel and problem.start.size <= 1000:
        peers["Clarabel"] = solvers.clarabel(problem)
    if problem.matrix is not None:
        peers["copt"] = partial(solvers.copt_projected, problem)
    if problem.name.startswith("lasso"):
        peers["scikit-learn, told the penalty"] = solvers.coordinate_descent(problem)
    scores = problem.start if problem.matrix is None else problem.matrix @ problem.start
    job, first = ours(problem, problem.domain), solvers.value_and_slopes(problem, scores)[0]
    return Case(f"solve, {problem.name}", 1, job, peers, "float64", 1e-5, repeats=3, trivial=first)


def cases(options):
    for problem in problems(options.quick):
        yield (whole := case(problem, with_clarabel=not options.quick))
        if not options.quick or problem.matrix is None:
            yield replace(
                whole,
                name=f"solve from the oracle alone, {problem.name}",
                ours=ours(problem, sets.Custom(problem.domain.lmo)),
                peers={"NumPy": whole.peers["NumPy"]},
            )
