"""`ofwjax complete` and `ofwjax recommend`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ofwjax._output import claim
from ofwjax.completion import RatingModel, job


def complete(
    ratings: Annotated[
        Path,
        Argument(
            help="CSV, TSV, .xlsx, .gz, .zip or Parquet: user, item, and any rating and time.",
            exists=True,
            dir_okay=False,
        ),
    ],
    out: Annotated[Path, Option(help="The folder for the predictions, the curve and the model.")],
    batch_size: Annotated[int, Option(help="Ratings predicted before each update.", min=1)] = 100,
    model: Annotated[Path | None, Option(help="An earlier model.npz to continue.")] = None,
    columns: Annotated[
        str | None, Option(help="Column names: USER,ITEM[,RATING[,TIME]]. RATING may be empty.")
    ] = None,
    day_first: Annotated[
        bool | None, Option("--day-first/--month-first", help="How to read a date like 01/02/2024.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier output.")] = False,
) -> None:
    """Predict each batch of ratings, then learn from it."""
    claim(out, job.OUTPUTS, overwrite, ratings)
    report = job.complete(
        ratings,
        batch_size=batch_size,
        model=RatingModel.load(model) if model else None,
        columns=columns.split(",") if columns else None,
        day_first=day_first,
        progress=True,
    )
    try:
        report.save(out, overwrite=overwrite)
    except OSError as error:
        raise OSError(f"Nothing in {out} was replaced: {error}") from error
    table, rated = report.table, "rating" in report.table
    print(
        f"{len(table):,} {'ratings' if rated else 'choices'} by {table['user'].nunique():,} users "
        f"of {table['item'].nunique():,} items, in {'time' if 'time' in table else 'file'} order"
    )
    if rated:
        line = "RMSE {model:.4f} (offsets alone {offsets:.4f}, mean {mean:.4f})"
        print(line.format(**report.rmse))
    print(f"Wrote {', '.join(report.outputs)} to {out}")


def recommend(
    model: Annotated[Path, Argument(help="A model.npz that `complete` wrote.")],
    user: Annotated[str, Argument(help="The user's id.")],
    count: Annotated[int, Option("--count", "-k", help="How many items.", min=1)] = 10,
) -> None:
    """Print, as CSV, the new items that a user is likeliest to choose and like."""
    import pandas as pd

    loaded = RatingModel.load(model)
    if not loaded.knows(user):
        print(f"The model has not seen {user!r}, so these are for anyone.", file=sys.stderr)
    names = ["item", "prediction" if loaded.ratings_seen else "share"]
    table = pd.DataFrame(loaded.recommend(user, count), columns=names)
    table.assign(item=job.as_text(table["item"])).to_csv(
        sys.stdout, index=False, float_format="%.3f" if loaded.ratings_seen else "%.3g"
    )
