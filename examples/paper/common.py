"""What the experiments share: a timed run, and the form of their findings."""

import time
from typing import NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure

import ofwjax

SEGMENTS = 10


class Findings(NamedTuple):
    """A table with one dict for each row, and a figure."""

    rows: list[dict]
    figure: Figure


class Timed(NamedTuple):
    losses: np.ndarray
    snapshots: list  # the params after each segment
    seconds: float


def timed_run(opt, loss_fn, params, stream, **options):
    """`ofwjax.run` in equal segments, so that compiling on the first can be left off the clock."""
    segments = [
        jax.tree.map(lambda a, k=k: a.reshape(SEGMENTS, -1, *a.shape[1:])[k], stream)
        for k in range(SEGMENTS)
    ]
    segments, state = jax.device_put(segments), opt.init(params)
    ofwjax.run(opt, loss_fn, params, segments[0], state=state, **options)
    losses, snapshots, began = [], [], time.perf_counter()
    for segment in segments:
        result = ofwjax.run(opt, loss_fn, params, segment, state=state, **options)
        params, state = result.params, result.state
        losses.append(result.losses)
        snapshots.append(params)
    return Timed(np.concatenate(losses), snapshots, time.perf_counter() - began)


def sampled(fraction, seed=0):
    """The options of `run` that show a learner this share of each gradient's entries."""
    return {"estimator": ofwjax.estimators.random_entries(fraction), "key": jax.random.key(seed)}


def panels(rows=1, columns=1, size=(4.6, 3.4)):
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    return figure, figure.subplots(rows, columns)


def markdown(rows):
    def cell(value):
        if isinstance(value, str):
            return value
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"

    lines = [list(rows[0]), ["---"] * len(rows[0]), *(map(cell, row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
