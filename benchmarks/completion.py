"""`completion.track` beside a tuned SciPy loop, and the rating model beside river."""

import subprocess
import sys
import tempfile
from collections import deque
from functools import partial

import numpy as np
import pandas as pd
from river import optim, reco
from scipy import sparse
from scipy.linalg import get_blas_funcs
from scipy.sparse.linalg import svds

from benchmarks.harness import Case
from ofwjax import completion
from ofwjax.completion.averages import slots_needed

RHO = 0.2


def skewed_entries(shape, rounds, batch, seed=0):
    """Entries of a rank-5 matrix of ratings, drawn by Zipf popularity; and a radius."""
    rng = np.random.default_rng(seed)
    left, right = (np.c_[np.full(n, 3**0.5), 0.5 * rng.normal(size=(n, 4))] for n in shape)

    def popular(size):
        weights = 1 / np.arange(1, size + 1)
        return rng.permutation(size)[rng.choice(size, (rounds, batch), p=weights / weights.sum())]

    rows, cols = (popular(size).astype(np.int32) for size in shape)
    values = np.stack([np.vecdot(left[i], right[j]) for i, j in zip(rows, cols, strict=True)])
    return rows, cols, values.astype(np.float32), 0.3 * (shape[0] * shape[1]) ** 0.5


def scipy_loop(rows, cols, values, shape, radius, step_size):
    """The iterate is scaled lazily and updated by BLAS. The average forgets as ofwjax's does."""
    x, scale, total = np.zeros(shape, np.float32), 1.0, 0.0
    ger, rng = get_blas_funcs("ger", (x,)), np.random.default_rng(0)
    recent, slots = deque(), slots_needed(RHO, 1e-2)
    small = x.size <= 2**16  # a dense average is then the faster
    average = np.zeros(shape, np.float32) if small else sparse.csr_array(shape, dtype=np.float32)
    for i, j, value in zip(rows, cols, values, strict=True):
        error = np.float32(scale) * x[i, j] - value
        total += float(error @ error)
        average *= np.float32(1 - RHO)
        if small:
            np.add.at(average, (i, j), error)
        else:
            average = average + sparse.csr_array((error, (i, j)), shape)
            recent.append(np.median(np.abs(error)))
            if len(recent) > slots:
                average.data[np.abs(average.data) < 1e-2 * recent.popleft()] = 0
                average.eliminate_zeros()
        left, _, right = svds(average, k=1, tol=0.1, rng=rng)
        scale *= 1 - step_size
        ger(-step_size * radius / scale, right[0], left[:, 0], a=x.T, overwrite_a=True)
    return total


def tracking(shape, rounds, batch, target=None):
    *entries, radius = skewed_entries(shape, rounds, batch)
    settings = {"shape": shape, "radius": radius, "step_size": 0.02 if target else 0.001}

    def ours():
        total = np.sum(completion.track(*entries, rho=RHO, **settings).losses, dtype=float)
        if target and 1.2 * total > np.sum(entries[2] ** 2, dtype=float):
            raise RuntimeError(f"At {shape}, standing still does nearly as well as learning.")
        return total

    name = f"track, {shape[0]:,} x {shape[1]:,}, batch {batch:,}"
    if target is None:
        return Case(name, rounds, ours, repeats=1)
    return Case(
        name, rounds, ours, {"SciPy": partial(scipy_loop, *entries, **settings)}, target, repeats=3
    )


def river_rmse(users, items, ratings, batch=100):
    model = reco.BiasedMF(10, optim.SGD(0.025), optim.SGD(0.05), seed=0)
    rows, total = list(zip(users.tolist(), items.tolist(), ratings.tolist(), strict=True)), 0.0
    for start in range(0, len(rows), batch):
        total += sum((model.predict_one(u, i) - r) ** 2 for u, i, r in rows[start : start + batch])
        for row in rows[start : start + batch]:
            model.learn_one(*row)
    return (total / len(rows)) ** 0.5


def ratings(name, table):
    columns = [table[column].to_numpy() for column in ("userId", "movieId", "rating")]

    def ours():
        return np.mean((completion.RatingModel().learn(*columns).model - columns[2]) ** 2) ** 0.5

    rivals = {"river": partial(river_rmse, *columns)}
    return Case(f"RatingModel, MovieLens {name}", len(table), ours, rivals, 1, repeats=2)


def command(*arguments):
    """Run `ofwjax` in a new process, so that imports and compilation count."""
    with tempfile.TemporaryDirectory() as out:
        script = "from ofwjax.commands import main; main()"
        line = [sys.executable, "-c", script, *map(str, arguments), "--out", out]
        subprocess.run(line, check=True, capture_output=True)
    return np.nan


def cases(options):
    yield tracking((50, 50), 500, 100, 20)
    if options.quick:
        return
    yield tracking((943, 1682), 300, 1000, 8)
    yield tracking((6040, 3706), 128, 10_000, 5)
    yield tracking((200_000, 100_000), 64, 20_000)
    yield tracking((2_000_000, 1_000_000), 32, 200_000)
    if options.data:
        path = options.data / "movielens" / "ratings.csv"
        table = pd.read_csv(path)
        yield ratings("in time order", table.sort_values("timestamp", kind="stable"))
        yield ratings("shuffled", table.sample(frac=1, random_state=0))
        yield Case(
            "ofwjax complete, MovieLens", len(table), partial(command, "complete", path), repeats=1
        )
