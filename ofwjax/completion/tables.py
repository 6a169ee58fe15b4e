"""Read ratings from files as people save them, or from a data frame."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from ofwjax.completion import cells, delimited, files, headers


def read_ratings(
    source: str | os.PathLike[str] | pd.DataFrame,
    columns: Sequence[str] | None = None,
    day_first: bool | None = None,
) -> pd.DataFrame:
    """Columns user and item, and any rating and time: in time order if there is one, else as given.

    Args:
        source: A data frame, or a delimited text, .xlsx or Parquet file, perhaps compressed, of at
            most 1 GiB uncompressed. Without a header, the columns are user, item, rating and
            perhaps time.
        columns: The names of the user, item, rating and perhaps time columns, if they are unusual.
            The rating's is empty or left out if there is none.
        day_first: How to read a date such as 01/02/2024, where the file leaves that open.
    """
    if columns is not None and not (2 <= len(columns) <= 4 and "" not in columns[:2]):
        raise ValueError(f"columns must name user, item and any rating and time; got {columns}.")
    name = "The table" if isinstance(source, pd.DataFrame) else str(source)
    data = source if isinstance(source, pd.DataFrame) else files.load(Path(source))
    table, header = (delimited.read if isinstance(data, bytes) else _select)(name, data, columns)
    del data  # It may hold a whole file.
    for role in table:
        table[role] = _trimmed(table[role])
    table = table.dropna(how="all")
    if table.empty:
        raise ValueError("There are no ratings to learn from.")
    if "time" in table and table["time"].isna().all():
        del table["time"]
    for role in table:
        cause = "is missing. Fill it in, or remove the row if it is a total or a note"
        cells.refuse(table[role], table[role].isna(), cause)
    if "time" in table and header in headers.UNNAMED:
        _refuse_row_numbers(table[:1000])
    if "rating" in table:
        table["rating"] = cells.as_numbers(table["rating"]).astype(float)
    if "time" in table:
        table["time"] = cells.as_times(table["time"], day_first)
    for role in "user", "item":
        table[role] = cells.as_ids(table[role])
    table = table.reset_index(drop=True)
    return table.sort_values("time", kind="stable", ignore_index=True) if "time" in table else table


def _select(name: str, frame: Any, columns: Sequence[str] | None) -> tuple[pd.DataFrame, list[Any]]:
    """The roles' columns of a data frame, indexed by row, and the header."""
    frame = frame.reset_index(drop=not any(frame.index.names))
    frame.index = pd.RangeIndex(1, len(frame) + 1, name=f"{name}, row")
    roles = headers.positions(name, list(frame), columns)
    return frame.iloc[:, list(roles.values())].set_axis(list(roles), axis=1), list(frame)


def _trimmed(column: pd.Series) -> pd.Series:
    """The column, with its text trimmed and its empty cells missing."""
    column = column.astype(object) if isinstance(column.dtype, pd.CategoricalDtype) else column
    is_text = pd.api.types.infer_dtype(column) == "string"
    return column.astype("string").str.strip().replace("", None) if is_text else column


def _refuse_row_numbers(table: pd.DataFrame) -> None:
    """Refuse four unnamed columns that could as well be an index, user, item and rating."""
    numbers = table.astype("string").replace(",", ".", regex=True)
    first, _, third, last = (pd.to_numeric(numbers[role], errors="coerce") for role in table)
    # An index counts up, or has no repeats. Ratings are seldom over 100, nor times under a million.
    counts = (first.diff() == 1).sum() >= len(table) / 2
    shuffled = first.nunique() == len(table) > 1 and ((last <= 100).all() or (third > 100).any())
    if (counts or shuffled) and (last.fillna(1e6) < 1e6).all() and (third % 1 == 0).all():
        cause = "could be one of the row numbers. Add a header, such as user,item,rating,time"
        cells.refuse(table["user"], first.notna(), f"{cause} or index,user,item,rating")
