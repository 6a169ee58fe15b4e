"""From a table with gaps to the filled table, a picture, and a measure of the error."""

from copy import copy
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ofwjax._output import staged
from ofwjax.completion.gaps.filler import Filler, series_of
from ofwjax.completion.job import as_text

OUTPUTS = ("filled.csv", "filled.png", "filler.npz")

_HIDDEN_SHARE = 0.1
_SHOWN_SERIES, _SHOWN_ROWS = 4, 400


class Trial(NamedTuple):
    """The root mean squared errors on some observed cells that were hidden."""

    cells: int
    filled: float
    last_value: float


def trial(table: pd.DataFrame, filler: Filler, length: int) -> Trial:
    """Hide a tenth of the series in runs of this length, and score them after the first fifth."""
    places, cells = series_of(table)
    rng, (rounds, series) = np.random.default_rng(0), cells.shape
    runs = (np.arange(rounds)[:, None] + rng.integers(length, size=series)) // length
    hidden = np.take_along_axis(rng.random((rounds // length + 2, series)), runs, 0) < _HIDDEN_SHARE
    shown = pd.DataFrame(np.where(hidden, np.nan, cells), columns=table.columns[places])
    errors = np.stack([copy(filler).fill(shown), shown.ffill()]) - cells
    scored = hidden & ~np.isnan(errors[1]) & (np.arange(rounds) >= rounds // 5)[:, None]
    count = int(scored.sum())
    return Trial(count, *np.sqrt((errors[:, scored] ** 2).sum(1) / max(count, 1)))


def picture(table: pd.DataFrame, filled: pd.DataFrame) -> Figure:
    """Draw where the gaps were, and the latest of them in the series that had the most."""
    (places, cells), (_, values) = series_of(table), series_of(filled)
    gaps = np.isnan(cells)
    most = np.argsort(-np.where(gaps.all(0), -1, gaps.sum(0)), kind="stable")[:_SHOWN_SERIES]
    figure = Figure(figsize=(10, 2.5 + 1.6 * len(most)), layout="constrained")
    top, *axes = figure.subplots(1 + len(most), height_ratios=[1.4] + [1] * len(most))
    rounds, series = cells.shape
    sample = gaps[:: -(-rounds // 4000), :: -(-series // 1000)].T
    top.imshow(sample, "Oranges", aspect="auto", vmin=0, vmax=1.5, extent=(0, rounds, series, 0))
    top.set(title=f"{gaps.sum():,} gaps, in orange", ylabel="series")
    for axis, k in zip(axes, most, strict=True):
        end = min(rounds - int(gaps[::-1, k].argmax()) + 20, rounds)
        rows = np.arange(max(end - _SHOWN_ROWS, 0), end)
        holes = rows[gaps[rows, k]]
        axis.plot(rows, cells[rows, k], ".-", linewidth=0.8, markersize=2, label="observed")
        axis.plot(holes, values[holes, k], ".", markersize=4, label="filled")
        axis.set_title(str(table.columns[places[k]])[:80], loc="left", parse_math=False)
    axes[0].legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, borderpad=0)
    axes[-1].set_xlabel("row")
    return figure


def save(folder: Path, table: pd.DataFrame, filled: pd.DataFrame, filler: Filler) -> None:
    """Write the `OUTPUTS`: all of them, or none."""
    written = filled.set_axis(as_text(filled.columns.to_series()), axis=1)
    for k, dtype in enumerate(filled.dtypes):
        if dtype.kind in "OU":
            written.isetitem(k, as_text(filled.iloc[:, k]))
    with staged(folder) as scratch:
        text, image, state = (scratch / name for name in OUTPUTS)
        written.to_csv(text, index=False, float_format=lambda x: str(x).removesuffix(".0"))
        picture(table, filled).savefig(image)
        filler.save(state)
