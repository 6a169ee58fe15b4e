"""`ofwjax fill`."""

from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Option

from ofwjax._output import claim
from ofwjax.completion import Filler

_OUTAGE = 12


def fill(
    table: Annotated[
        Path,
        Argument(
            help="CSV, TSV, .xlsx, .gz, .zip or Parquet: a row for each round, in time order.",
            exists=True,
            dir_okay=False,
        ),
    ],
    out: Annotated[Path, Option(help="The folder for the table, the picture and the filler.")],
    filler: Annotated[Path | None, Option(help="An earlier filler.npz to continue.")] = None,
    header: Annotated[
        bool | None, Option("--header/--no-header", help="Whether a first row of numbers is names.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier output.")] = False,
) -> None:
    """Fill the gaps in a table of series, each from its own row and earlier ones."""
    from ofwjax.completion.gaps import job, reader

    claim(out, job.OUTPUTS, overwrite, table)
    frame, state = reader.read_table(table, header), Filler.load(filler) if filler else Filler()
    order = slice(None, None, -1 if reader.is_newest_first(frame) else 1)
    frame = frame[order]
    trials = {
        "at random": job.trial(frame, state, 1),
        f"in outages of {_OUTAGE} rows": job.trial(frame, state, _OUTAGE),
    }
    filled = state.fill(frame)
    try:
        job.save(out, frame[order], filled[order], state)
    except OSError as error:
        raise OSError(f"Nothing in {out} was replaced: {error}") from error

    places, cells = job.series_of(frame)
    gaps = np.isnan(cells)
    print(f"Filled {gaps.sum():,} gaps in {len(frame):,} rows of {len(places):,} series")
    if others := [str(name) for name in frame.columns.delete(places)]:
        print(f"Copied as they were: {', '.join(others)}")
    if not filler and (early := np.logical_and.accumulate(gaps).sum()):
        print(
            f"{early:,} of the gaps come before their series' first reading, and are only guesses"
        )
    for name, trial in trials.items():
        if trial.cells:
            print(
                f"RMSE on {trial.cells:,} cells hidden {name}: {trial.filled:.4g} "
                f"(the last value: {trial.last_value:.4g})"
            )
    print(f"Wrote {', '.join(job.OUTPUTS)} to {out}")
