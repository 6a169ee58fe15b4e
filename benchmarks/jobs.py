"""Whole jobs, each beside the best thing that a user would otherwise pick.

A peer that has settings gets the best of them, and the search for them is not timed.
"""

from dataclasses import replace
from functools import cache, partial

import jax.numpy as jnp
import numpy as np

import ofwjax
from benchmarks import horizons, peers, regret, solve, sweeps, training, video
from benchmarks.completion import drift, gaps, ratings
from benchmarks.harness import Case
from benchmarks.problems import squared_error
from benchmarks.tracking import problems
from ofwjax.methods import projected_descent

STEP_SIZES = 2.0 ** -np.arange(1, 12)


def job(name, measure, case):
    return replace(case, name=name, measure=measure, units=1)


def tracking(kind, shape, rounds):
    """`ofw_auto` follows a noisy target, beside projected descent at its best step size."""
    _, seen, clean, _ = problems.make(kind, "squared", "slow", "noisy", 14, shape, rounds)
    domain, stream = problems.DOMAINS[kind], (jnp.asarray(seen), jnp.asarray(clean))
    metrics = {"regret": lambda round: squared_error(round.params, round.batch[1])}

    def played(opt):
        loss_fn = lambda x, batch: squared_error(x, batch[0])  # noqa: E731
        result = ofwjax.run(opt, loss_fn, jnp.zeros(shape), stream, metrics=metrics)
        return np.sum(result.metrics["regret"], dtype=float)

    best = cache(lambda: min(STEP_SIZES, key=lambda s: played(projected_descent(domain, s))))
    name, loop = ("Numba", peers.numba_descent) if kind == "L1" else ("NumPy", regret.numpy_descent)
    rivals = {
        f"projected descent in {name}": lambda: loop(seen, clean, domain.radius, best()),
        "ofwjax's projected descent": lambda: played(projected_descent(domain, best())),
    }
    ours, still = partial(played, ofwjax.ofw_auto(domain)), np.sum(clean**2, dtype=float)
    case = Case("", rounds, ours, rivals, repeats=3, trivial=still)
    return job(f"Track, {horizons.describe(shape)}, {rounds:,} rounds", "regret", case)


def on_generated_data():
    rng = np.random.default_rng(2)
    for problem in (
        solve.lasso(700, 2500, rng),
        solve.logistic(2000, 700, rng),
        solve.birkhoff(30, rng),
    ):
        yield job(f"Solve, {problem.name}", "loss", solve.case(problem))
    yield tracking("L1", (2000,), 3000)
    yield tracking("nuclear", (300, 260), 150)
    for shape, rounds in ((2000,), 10_000), ((500, 430), 200):
        name = f"Algorithm 1, {horizons.describe(shape)}, {rounds:,} rounds"
        yield job(name, "total loss", horizons.horizon(shape, rounds))
    for shape, rounds, points in ((500,), 2000, 200), ((70, 60), 100, 32):
        name = f"Sweep {points} step sizes, {horizons.describe(shape)}, {rounds:,} rounds"
        yield job(name, "total loss", sweeps.grid(shape, rounds, points))
    problem = drift.PROBLEMS[6]
    name = "Complete a drifting 2,500 x 1,800 matrix from six million entries"
    yield job(name, "excess squared error", drift.case(problem, drift.best_rank(problem)))


def on_real_data(folder):
    table = ratings.in_time_order(folder / "movielens" / "ratings.csv")
    yield job("Predict 100,836 MovieLens ratings", "RMSE", ratings.case("", table))
    case = gaps.case(folder / "sensors" / "hangzhou.csv")
    yield job("Fill 40% of Hangzhou's 2,700 x 80 table", "RMSE", case)
    case = training.to_a_loss(folder / "text" / "shakespeare.txt")
    yield job("Train a transformer of width 96", "validation loss", case)
    for clip, unscored in (folder / "highway", 0), (folder / "clips" / "IBMtest2", 20):
        frames, truth = video.sequence(clip, unscored)
        case = video.speed("", frames, truth, video.SUBTRACTORS)
        yield job(f"Mark motion in {clip.name}, {len(frames):,} frames", "1 - F", case)


def cases(options):
    if options.quick:
        yield tracking("L1", (100,), 300)
        return
    yield from on_generated_data()
    if options.data:
        yield from on_real_data(options.data)
