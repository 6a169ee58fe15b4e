"""Train by Scion, Muon and AdamW, and print their validation losses and times."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import optax

import ofwjax
from examples import digits, transformer
from ofwjax import layers
from ofwjax.layers.scion import PEAK

SEEDS = range(3)


def compare(name, problem, steps, **names):
    """Every optimiser has the same shape of schedule, and its peak is tuned by the mean loss."""
    tasks = [problem(steps, seed) for seed in SEEDS]

    def measure(label, opt, horizon=steps):
        ends = [transformer.train(opt, f, x, b[:horizon], v, 1)[-1] for f, x, b, v in tasks]
        _, seconds, losses = np.transpose(ends)
        spread = f"{losses.min():.3f} to {losses.max():.3f}"
        print(
            f"| {name} | {label} | {horizon} | {losses.mean():.3f} | {spread} | {min(seconds):.2f}",
            flush=True,
        )
        return losses.mean()

    def tuned(label, make_opt, start, losses):
        """Walk by factors of two until the loss is higher on both sides."""
        best = 0
        while untried := [k for k in (best, best - 1, best + 1) if k not in losses]:
            peak = start * 2.0 ** untried[0]
            losses[untried[0]] = measure(
                f"{label}, {peak:.3g}", make_opt(layers.trapezoid(steps, peak))
            )
            best = min(losses, key=losses.get)
        return losses[best]

    scion = partial(ofwjax.scion, **names)
    default = measure("Scion", scion(horizon=steps))
    tuned(
        "Scion",
        lambda step: scion(horizon=steps, step_size=step),
        PEAK / (steps + PEAK),
        {0: default},
    )
    tuned("Muon", transformer.muon, 0.01, {})
    goal = tuned("AdamW", optax.adamw, 0.01, {})
    horizon = steps // 4
    while measure("Scion", scion(horizon=horizon), horizon) > goal and horizon < steps:
        horizon += steps // 12


def digits_problem(steps, seed):
    loss_fn, params, batches, held_out = digits.problem(steps, seed)
    return loss_fn, params, list(zip(*batches, strict=True)), held_out


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("text", type=Path, nargs="?", help="without it, only the digits are run")
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 128])
    parser.add_argument("--steps", type=int, default=600)
    options = parser.parse_args()
    print(
        "| Network | Optimiser, peak | Steps | Mean loss | Range | Seconds |\n" + "|---" * 6 + "|"
    )
    compare("Digits", digits_problem, options.steps, outputs="head")
    for width in options.widths if options.text else ():
        problem = partial(transformer.problem, options.text, width)
        compare(f"Width {width}", problem, options.steps, inputs="embed", outputs="head")


if __name__ == "__main__":
    main()
