"""`completion.fill` beside the last value, and GROUSE and PETRELS at their best settings."""

from functools import cache, partial
from itertools import product

import numpy as np
import pandas as pd

from benchmarks.harness import Case
from ofwjax import completion

SEEDS = range(10, 13)  # Constants were chosen with other masks.


@cache
def hide(path, length, seed):
    """A table, and a copy with 40% of it hidden in runs of this length."""
    table, rng = pd.read_csv(path).to_numpy(float), np.random.default_rng(seed)
    rounds, series = table.shape
    runs = (np.arange(rounds)[:, None] + rng.integers(length, size=series)) // length
    hidden = np.take_along_axis(rng.random((rounds // length + 2, series)), runs, 0) < 0.4
    return table, np.where(hidden, np.nan, table)


def rmse(table, shown, filled):
    """The error on the hidden cells after the first fifth."""
    errors = (filled - table)[len(table) // 5 :]
    return np.nanmean(errors[np.isnan(shown[len(table) // 5 :])] ** 2) ** 0.5


def last_value(shown):
    return pd.DataFrame(shown).ffill().fillna(0).to_numpy()


def grouse(shown, rank, share):
    """Balzano, Nowak and Recht (2010), turning by a share of the angle that would fit the row."""
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(shown.shape[1], rank)))[0]
    estimates, ridge = np.empty_like(shown), 1e-3 * np.eye(rank)
    for t, (row, seen) in enumerate(zip(shown, ~np.isnan(shown), strict=True)):
        part = basis[seen]
        weights = np.linalg.solve(part.T @ part + ridge, row[seen] @ part)
        estimates[t] = fit = basis @ weights
        residual = np.where(seen, row - fit, 0)
        missed, size = (residual @ residual) ** 0.5, (weights @ weights) ** 0.5
        if missed * size > 0:
            angle = share * np.arctan(missed / size)
            turn = (np.cos(angle) - 1) / size * fit + np.sin(angle) / missed * residual
            basis += turn[:, None] * (weights / size)
    return estimates


def petrels(shown, rank, decay):
    """Chi, Eldar and Calderbank (2013): recursive least squares for each series."""
    basis, identity = np.random.default_rng(0).normal(size=(shown.shape[1], rank)), np.eye(rank)
    estimates, energy = np.empty_like(shown), np.nanmean(shown**2)
    grams = np.tile(1e-2 * energy * identity, (len(basis), 1, 1))
    for t, (row, seen) in enumerate(zip(shown, ~np.isnan(shown), strict=True)):
        part = basis[seen]
        weights = np.linalg.solve(part.T @ part + 1e-2 * identity, row[seen] @ part)
        estimates[t] = basis @ weights
        grams *= decay
        grams[seen] += np.outer(weights, weights)
        gains = np.linalg.solve(grams[seen] + 1e-6 * energy * identity, weights)
        basis[seen] += (row - estimates[t])[seen, None] * gains
    return estimates


@cache
def tuned(method, *mask):
    """The method at the rank and rate that are best on these very cells."""
    table, shown = hide(*mask)
    ranks = [rank for rank in (1, 2, 5, 10) if rank < table.shape[1] / 2]
    rates = (0.03, 0.1, 0.3, 1) if method is grouse else (0.9, 0.98, 0.998)
    forms = [lambda shown, s=s: method(shown, *s) for s in product(ranks, rates)]
    return min(forms, key=lambda form: np.nan_to_num(rmse(table, shown, form(shown)), nan=np.inf))


def errors(path):
    for name, length in ("random", 1), ("outages", 12):
        rows = []
        for seed in SEEDS:
            methods = {
                "fill": completion.fill,
                "no low rank": partial(completion.fill, max_rank=0),
                "last value": last_value,
                "GROUSE": tuned(grouse, path, length, seed),
                "PETRELS": tuned(petrels, path, length, seed),
            }
            table, shown = hide(path, length, seed)
            row = {key: rmse(table, shown, method(shown)) for key, method in methods.items()}
            rows.append(row | {"ratio": row["fill"] / min(list(row.values())[2:])})
        frame = pd.DataFrame(rows)
        yield {"table": path.stem, "gaps": name, **frame.mean(), "worst": frame["ratio"].max()}


def case(path):
    mask = path, 1, SEEDS[0]
    table, shown = hide(*mask)
    rivals = {"GROUSE in NumPy": lambda: tuned(grouse, *mask)(shown)}
    score = partial(rmse, table, shown)
    name, ours = f"fill, {path.stem}, {table.shape[1]} series", partial(completion.fill, shown)
    return Case(name, len(table), ours, rivals, score=score, trivial=score(last_value(shown)))


def cases(options):
    yield from map(case, sorted(options.data.glob("sensors/*.csv")) if options.data else ())
