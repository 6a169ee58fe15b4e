"""Read ratings from files as people save them, or from a data frame."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from ofwjax.completion import cells, delimited, files
from ofwjax.completion.headers import ROLES, find_roles, no_header


def read_ratings(
    source: str | os.PathLike[str] | pd.DataFrame,
    columns: Sequence[str] | None = None,
    day_first: bool | None = None,
) -> pd.DataFrame:
    """Columns user, item, rating and perhaps time: in time order if there is one, else as given.

    Args:
        source: A data frame, or a delimited text, .xlsx or Parquet file, perhaps compressed, of at
            most 1 GiB uncompressed. Without a header, the columns are user, item, rating and
            perhaps time.
        columns: The names of the user, item, rating and perhaps time columns, if they are unusual.
        day_first: How to read a date such as 01/02/2024, where the file leaves that open.
    """
    if columns is not None and len(columns) not in (3, 4):
        raise ValueError(f"columns must name user, item, rating and perhaps time; got {columns}.")
    table, has_header = _cells(source, columns)
    if table.empty:
        raise ValueError("There are no ratings to learn from.")
    if "time" in table and table["time"].isna().all():
        del table["time"]
    for role in table:
        cause = "is missing. Fill it in, or remove the row if it is a total or a note"
        cells.refuse(table[role], table[role].isna(), cause)
    if "time" in table and not has_header:
        _refuse_row_numbers(table)
    table["rating"] = cells.as_ratings(table["rating"])
    if "time" in table:
        table["time"] = cells.as_times(table["time"], day_first)
    for role in "user", "item":
        table[role] = cells.as_ids(table[role])
    if "time" in table:
        table = table.sort_values("time", kind="stable")
    return table.reset_index(drop=True)


def _cells(source: Any, columns: Sequence[str] | None) -> tuple[pd.DataFrame, bool]:
    """The roles' columns, as `cells` takes them, and whether a header named them."""
    is_frame = isinstance(source, pd.DataFrame)
    name, data = ("The table", source) if is_frame else (str(source), files.load(Path(source)))
    if isinstance(data, bytes):
        layout = delimited.find_layout(name, data, columns)
        chunks = delimited.split(name, data, layout)
        table = pd.concat(_select(chunk, layout.positions) for chunk in chunks)
        return table.rename_axis(f"{name}, line"), layout.has_header
    frame = data.reset_index(drop=not any(data.index.names))
    header = list(frame.columns)
    named = find_roles(header, columns)
    if not named and (columns or header not in ([0, 1, 2], [0, 1, 2, 3])):
        no_header(name, header)
    frame.index = pd.RangeIndex(1, len(frame) + 1, name=f"{name}, row")
    return _select(frame, named or dict(zip(ROLES, header, strict=False))), bool(named)


def _select(frame: pd.DataFrame, positions: dict[str, int]) -> pd.DataFrame:
    """The roles' columns, with text trimmed, empty cells missing, and empty rows gone."""

    def tidy(column: pd.Series) -> pd.Series:
        column = column.astype(object) if isinstance(column.dtype, pd.CategoricalDtype) else column
        if pd.api.types.infer_dtype(column) != "string":
            return column
        trimmed = column.astype("string").str.strip()
        return trimmed.mask(trimmed == "")

    tidied = {role: tidy(frame.iloc[:, position]) for role, position in positions.items()}
    return pd.DataFrame(tidied).dropna(how="all")


def _refuse_row_numbers(table: pd.DataFrame) -> None:
    """Refuse four unnamed columns that could as well be an index, user, item and rating."""
    first, third, last = (cells.as_numbers(table[role][:1000]) for role in ("user", *ROLES[2:]))
    if len(table) < 2 or any(column.isna().any() for column in (first, third, last)):
        return
    # An index counts up, or has no repeats. Ratings are seldom over 100, nor times under a million.
    counts = (first.diff() == 1).mean() > 0.5
    shuffled = first.is_unique and (last.max() <= 100 or third.max() > 100)
    if (counts or shuffled) and last.max() < 1e6 and (third % 1 == 0).all():
        raise ValueError(
            f"{table.index.name} {table.index[0]}: the first column could be users or row numbers. "
            "Add a header, such as user,item,rating,time or index,user,item,rating."
        )
