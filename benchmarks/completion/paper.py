"""`completion.track` with a radius and rates, beside the same algorithm in SciPy."""

from functools import partial

import numpy as np
from scipy import sparse
from scipy.linalg import get_blas_funcs
from scipy.sparse.linalg import svds

from benchmarks.harness import Case
from ofwjax import completion
from ofwjax.structured.memory import Memory


def skewed_entries(shape, rounds, batch, seed=0):
    """Entries of a rank-5 matrix of ratings, drawn by a power law of popularity; and a radius."""
    rng = np.random.default_rng(seed)
    left, right = (np.c_[np.full(n, 3**0.5), 0.5 * rng.normal(size=(n, 4))] for n in shape)

    def popular(size):
        weights = (np.arange(size) + size / 50) ** -2
        return rng.permutation(size)[rng.choice(size, (rounds, batch), p=weights / weights.sum())]

    rows, cols = (popular(size).astype(np.int32) for size in shape)
    values = np.stack([np.vecdot(left[i], right[j]) for i, j in zip(rows, cols, strict=True)])
    return rows, cols, values.astype(np.float32), 0.6 * (shape[0] * shape[1]) ** 0.5


def scipy_loop(form, rows, cols, values, shape, radius, step_size, rho):
    """The iterate is scaled lazily and updated by BLAS. The average forgets as ofwjax's does."""
    x, scale, total = np.zeros(shape, np.float32), 1.0, 0.0
    ger, rng = get_blas_funcs("ger", (x,)), np.random.default_rng(0)
    slots = Memory(forget_below=1e-2).batches_for(rho)
    dense, errors = np.zeros(shape if form == "dense" else 0, np.float32), np.zeros_like(values)
    for t, (i, j) in enumerate(zip(rows, cols, strict=True)):
        errors[t] = np.float32(scale) * x[i, j] - values[t]
        total += float(errors[t] @ errors[t])
        if form == "dense":
            dense *= np.float32(1 - rho)
            np.add.at(dense, (i, j), errors[t])
            average = dense
        else:
            recent = slice(max(t + 1 - slots, 0), t + 1)
            errors[recent][:-1] *= np.float32(1 - rho)
            entries = errors[recent].ravel(), (rows[recent].ravel(), cols[recent].ravel())
            average = sparse.coo_array(entries, shape).asformat(form)
        left, _, right = svds(average, k=1, tol=0.1, rng=rng)
        scale *= 1 - step_size
        ger(-step_size * radius / scale, right[0], left[:, 0], a=x.T, overwrite_a=True)
    return total


def tracking(shape, rounds, batch, rho, with_peers=True):
    *entries, radius = skewed_entries(shape, rounds, batch)
    settings = {"shape": shape, "radius": radius, "step_size": 0.01, "rho": rho}

    def ours():
        total = np.sum(np.asarray(completion.track(*entries, **settings).losses), dtype=float)
        if with_peers and 1.2 * total > np.sum(entries[2] ** 2, dtype=float):
            raise RuntimeError(f"At {shape}, standing still does nearly as well as learning.")
        return total

    name = f"track with a radius, {shape[0]:,} x {shape[1]:,}, batch {batch:,}, rho = {rho:g}"
    forms = [] if not with_peers else ["dense"] if np.prod(shape) < 2**16 else ["coo", "csr"]
    rivals = {f"SciPy, {form}": partial(scipy_loop, form, *entries, **settings) for form in forms}
    return Case(name, rounds, ours, rivals, repeats=2 if with_peers else 1)


def cases(options):
    yield tracking((50, 50), 500, 100, 0.2)
    if options.quick:
        return
    for rho in 1.0, 0.2:
        yield tracking((943, 1682), 192, 1000, rho)
        yield tracking((6040, 3706), 128, 10_000, rho)
        yield tracking((4700, 5300), 128, 8000, rho)
    yield tracking((200_000, 100_000), 64, 20_000, 0.2, with_peers=False)
    yield tracking((2_000_000, 1_000_000), 32, 200_000, 0.2, with_peers=False)
