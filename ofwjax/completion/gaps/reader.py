"""Read a table of rounds by series from a file, as people save them."""

import csv
import io
import re
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from ofwjax.completion import cells, files, headers
from ofwjax.completion.gaps.filler import MAX_SERIES

_SEPARATORS = "\t;,| "
_GAP = r"(?i)|#?n/?a|-?nan|<na>|null|none|missing|-+|\?"
# Numbers whose thousands are marked beyond doubt, and those marks.
_GROUPED = {
    r"[-+]?\d{1,3}((,\d{3})+\.\d+|(,\d{3}){2,})": ",",
    r"[-+]?\d{1,3}((\.\d{3})+,\d+|(\.\d{3}){2,})": r"\.",
    "[-+]?\\d{1,3}([ '\u00a0\u202f]\\d{3})+([.,]\\d+)?": "[ '\u00a0\u202f]",
}


def read_table(path: Path, header: bool | None = None) -> pd.DataFrame:
    """Return the file's table, with its series as floats and any other column as text.

    Args:
        path: Delimited text, .xlsx or Parquet, perhaps compressed, of at most 1 GiB uncompressed.
        header: Whether the first row has names, where the file leaves that open.
    """
    data = files.load(path)
    if isinstance(data, pd.DataFrame):
        return data.reset_index(drop=isinstance(data.index, pd.RangeIndex))
    separator, title, width = _layout(data)
    if width > MAX_SERIES + 100:
        raise ValueError(f"{path} has {width:,} columns, and the limit is {MAX_SERIES:,} series.")
    try:
        options = {"dtype": "string", "na_filter": False, "skipinitialspace": True}
        text = pd.read_csv(io.BytesIO(data), sep=separator, skiprows=title, header=None, **options)
    except pd.errors.ParserError as error:
        raise ValueError(f"{path} is not a table: {error}") from error
    del data  # It may hold a whole file.
    if header is None:
        header = _has_header(path, text.head(50), titled=title > 0)
    names = list(text.iloc[0].fillna("").str.strip()) if header else list(range(text.shape[1]))
    table = _converted(path, text.iloc[int(header) :].reset_index(drop=True), names)
    # A separator at the end of each line makes a column with no name and no cells.
    table = table.iloc[:, :-1] if names[-1] == "" and table.iloc[:, -1].isna().all() else table
    labelled = any(table.dtypes == "string")  # Without labels, an empty row is a round.
    table = table.dropna(how="all", ignore_index=True) if labelled else table
    if table.empty:
        raise ValueError(f"{path} has no rows below its header.")
    if labelled:
        labels = table.select_dtypes("string").iloc[:, 0].dropna()
        labels.index = pd.Index(labels.index + 1, name=f"{path}, row")
        if (dated := labels.str.contains(r"\d")).mean() > 0.8:
            cause = "is unlike the others. Remove the row if it is a total or a note"
            cells.refuse(labels.rename("label"), ~dated & (labels.index == len(table)), cause)
    return table


def is_newest_first(table: pd.DataFrame) -> bool:
    """Return whether the table has a column of times that falls from row to row."""
    for name, column in table.head(100).items():
        if headers.is_time(name) or column.dtype.kind == "M":
            with suppress(ValueError):  # Times that cannot be read leave the order as it is.
                times = cells.as_times(column.dropna(), None)
                return times.is_monotonic_decreasing and times.nunique() > 1
    return False


def _layout(data: bytes) -> tuple[str, int, int]:
    """Return the separator, the number of lines above the table, and the number of its columns."""
    head = list(islice(io.TextIOWrapper(io.BytesIO(data), "utf-8"), 50))
    for separator in _SEPARATORS:
        rows = [
            next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in head
        ]
        width = (
            Counter(len(row) for row in rows[::-1] if row).most_common(1)[0][0] if any(rows) else 0
        )
        if width > 1:
            # A title has fewer fields than the table, or one field and then empty ones.
            named = (len(row) >= width and not _is_title(row) for row in rows)
            return separator, next((k for k, found in enumerate(named) if found), 0), width
    return "\t", 0, 1


def _is_title(row: list[str]) -> bool:
    return not row or (
        not any(row[1:]) and not re.fullmatch(f"{cells.NUMBER}|[-/.:T\\d ]+", row[0])
    )


def _has_header(path: Path, head: pd.DataFrame, titled: bool) -> bool:
    head = head.fillna("")
    first, below = head.iloc[0].str.strip(), head.iloc[1:].to_numpy(str)
    numbers, digits = first.str.fullmatch(cells.NUMBER), first.str.match(r"\d")
    numeric = [any(re.fullmatch(cells.NUMBER, cell) for cell in column) for column in below.T]
    words = ~numbers & ~first.str.fullmatch(_GAP)
    # A word above numbers is a name, and so is one above dates.
    if (words & (pd.Series(numeric) | ~digits & head.iloc[-1].str.match(r"\d"))).any():
        return True
    labels = list(first[numbers])
    if labels == list(map(str, range(len(labels)))) and len(labels) > 2:
        return True
    could_be_names = all(map(str.isdigit, labels)) and len(set(labels)) == len(labels) > 1
    if titled or (
        could_be_names and any(re.search(r"\d[.,]\d", x) for x in below[:, numbers].flat)
    ):
        raise ValueError(
            f"{path}: the row {list(first)[:5]} could be names or readings. Pass --header or "
            "--no-header."
        )
    return not any(numeric)


def _converted(path: Path, text: pd.DataFrame, names: list) -> pd.DataFrame:
    """Return the columns that mostly hold numbers as floats. All cells are parsed as one column."""
    shape = text.shape[::-1]
    flat = (
        pd.concat([column for _, column in text.items()], ignore_index=True).fillna("").str.strip()
    )
    for grouped, marks in _GROUPED.items():
        flat = flat.mask(flat.str.fullmatch(grouped), flat.str.replace(marks, "", regex=True))
    gaps, numbers = (flat.str.fullmatch(p).to_numpy(bool) for p in (_GAP, cells.NUMBER))
    others = (~gaps & ~numbers).reshape(shape)
    is_series = others.sum(1) <= numbers.reshape(shape).sum(1)
    # A column with no name is a data frame's index.
    is_series &= [not headers.is_time(n) and (k > 0 or n != "") for k, n in enumerate(names)]

    def refuse(bad: np.ndarray, cause: str) -> None:
        if (bad := bad.reshape(shape) & is_series[:, None]).any():
            row, column = np.argwhere(bad.T)[0]
            cell = text.iat[row, column][:60]
            raise ValueError(f"{path}, row {row + 1}, column {names[column]}: {cell!r} {cause}.")

    refuse(others, "is not a number. Leave the cell empty if it is a gap")
    commas = flat.str.contains(",", regex=False).to_numpy(bool) & numbers
    if not (commas & ~flat.str.fullmatch(cells.THOUSANDS).to_numpy(bool)).any():
        refuse(commas, "has a comma that could mark decimals or thousands. Write it without one")
    values = flat.where(numbers).str.replace(",", ".").astype("double[pyarrow]")
    floats = values.to_numpy(float, na_value=np.nan).reshape(shape)
    columns = {k: floats[k] if is_series[k] else text[k].replace("", None) for k in text}
    return pd.DataFrame(columns).set_axis(names, axis=1)
