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
            help="CSV, TSV, .xlsx, .gz, .zip or Parquet: user, item, rating and perhaps time.",
            exists=True,
            dir_okay=False,
        ),
    ],
    out: Annotated[Path, Option(help="The folder for the predictions, the curve and the model.")],
    batch_size: Annotated[int, Option(help="Ratings predicted before each update.", min=1)] = 100,
    model: Annotated[Path | None, Option(help="An earlier model.npz to continue.")] = None,
    columns: Annotated[
        str | None, Option(help="Column names: USER,ITEM,RATING or USER,ITEM,RATING,TIME.")
    ] = None,
    day_first: Annotated[
        bool | None, Option("--day-first/--month-first", help="How to read a date like 01/02/2024.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier output.")] = False,
) -> None:
    """Predict each batch of ratings, then learn from it."""
    if ratings.resolve() in [path.resolve() for path in claim(out, job.OUTPUTS, overwrite)]:
        raise ValueError(f"The output would replace the input, {ratings}. Choose another folder.")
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
    table, rmse = report.table, report.rmse
    print(
        f"{len(table):,} ratings by {table['user'].nunique():,} users of "
        f"{table['item'].nunique():,} items, in {'time' if 'time' in table else 'file'} order"
    )
    print(
        f"RMSE {rmse['model']:.4f} (offsets alone {rmse['offsets']:.4f}, mean {rmse['mean']:.4f})"
    )
    print(f"Wrote {', '.join(job.OUTPUTS)} to {out}")


def recommend(
    model: Annotated[Path, Argument(help="A model.npz that `complete` wrote.")],
    user: Annotated[str, Argument(help="The user's id.")],
    count: Annotated[int, Option("--count", "-k", help="How many items.", min=1)] = 10,
) -> None:
    """Print, as CSV, the best items that a user has not rated."""
    import pandas as pd

    loaded = RatingModel.load(model)
    if not loaded.knows(user):
        print(f"The model has no ratings by {user!r}, so these are for anyone.", file=sys.stderr)
    table = pd.DataFrame(loaded.recommend(user, count), columns=["item", "prediction"])
    table.assign(item=job.as_text(table["item"])).to_csv(
        sys.stdout, index=False, float_format="%.3f"
    )
