"""Online completion of a drifting low-rank matrix, with both algorithms of Kalhan et al.

python examples/drifting_completion.py
"""

import argparse
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import ofwjax

SIDE, RANK, ROUNDS, BATCH = 50, 3, 5000, 500


def drifting_stream(rng):
    """Random entries of a matrix whose factors turn a quarter circle, and a bound on its norm."""
    first, last, right = rng.normal(size=(3, SIDE, RANK))
    angles = np.linspace(0, np.pi / 2, ROUNDS)[:, None, None]
    matrices = (np.cos(angles) * first + np.sin(angles) * last) @ right.T
    rows, cols = rng.integers(SIDE, size=(2, ROUNDS, BATCH))
    values = matrices[np.arange(ROUNDS)[:, None], rows, cols]
    radius = 1.01 * np.linalg.norm(matrices[::50], "nuc", axis=(1, 2)).max()
    return jax.tree.map(jnp.asarray, (rows, cols, values)), radius


def loss(x, batch):
    rows, cols, values = batch
    return jnp.sum((x[rows, cols] - values) ** 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("regret.png"))
    out = parser.parse_args().out

    stream, radius = drifting_stream(np.random.default_rng(0))
    domain, start = ofwjax.sets.NuclearBall(radius), jnp.zeros((SIDE, SIDE))
    sampled = {"estimator": ofwjax.estimators.random_entries(0.25), "key": jax.random.key(0)}
    learners = {
        "OFW, exact gradient": (ofwjax.ofw(domain, horizon=ROUNDS), {}),
        "OFW-inexact, 25% of the gradient": (ofwjax.ofw_inexact(domain, horizon=ROUNDS), sampled),
    }

    figure = Figure(figsize=(7, 4), layout="constrained")
    axis = figure.subplots()
    print(f"{ROUNDS:,} rounds, {BATCH} entries each, of a {SIDE} x {SIDE} rank-{RANK} matrix")
    print(f"{'Standing still':34} dynamic regret {jnp.sum(stream[2] ** 2):>11,.0f}")
    for name, (opt, options) in learners.items():
        ofwjax.run(opt, loss, start, stream, **options)  # compile
        began = time.perf_counter()
        result = ofwjax.run(opt, loss, start, stream, **options)
        rate = ROUNDS / (time.perf_counter() - began)
        # The true matrix is in the domain and has no loss, so all of the loss is regret.
        regret = np.cumsum(result.losses)
        print(f"{name:34} dynamic regret {regret[-1]:>11,.0f}   {rate:,.0f} rounds a second")
        axis.plot(regret, label=name)
    axis.set(xlabel="round", ylabel="dynamic regret", title="Online matrix completion under drift")
    axis.legend()
    figure.savefig(out)
    print(f"Saved {out}")


if __name__ == "__main__":
    main()
