"""Read ratings from files as people save them, or from a data frame."""

import csv
import io
import itertools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import charset_normalizer
import numpy as np
import pandas as pd

MAX_BYTES = 2**30

_ROLES = ("user", "item", "rating", "time")
_NAMES = {
    "user": r"(user|customer|reviewer|member|u)(id|name)?",
    "item": r"(item|movie|product|book|film|song|track|anime|game|i)(id)?|isbn|asin",
    "rating": r"(user|book|movie)?(ratings?|score|stars|value|overall)",
    "time": r".*(timestamp|time|date).*|ts|(rated|created)(at|on)",
}
_SEPARATORS = ("\t", "::", ";", ",", "|", " ")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")
_LINES_SEARCHED = 50  # for the header


class _Table(NamedTuple):
    """The columns by role, and how to name a row in a message."""

    columns: pd.DataFrame
    where: Callable[[Any], str]

    def refuse(self, role: str, bad: pd.Series, cause: str) -> None:
        if bad.any():
            label = bad.idxmax()
            value = self.columns[role][label]
            shown = "" if pd.isna(value) else f" {str(value)[:60]!r}"
            others = f" {bad.sum() - 1:,} later rows have the same fault." if bad.sum() > 1 else ""
            raise ValueError(f"{self.where(label)}: the {role}{shown} {cause}.{others}")


def read_ratings(
    source: str | os.PathLike[str] | pd.DataFrame,
    columns: Sequence[str] | None = None,
    day_first: bool | None = None,
) -> pd.DataFrame:
    """Columns user, item, rating and perhaps time: in time order if there is one, else as given.

    Args:
        source: A data frame, or a Parquet or delimited text file of at most 1 GiB. Without a
            header, the columns are user, item, rating and perhaps time.
        columns: The names of the user, item, rating and perhaps time columns, if they are unusual.
        day_first: How to read a date such as 01/02/2024, where the file leaves that open.
    """
    if columns is not None and len(columns) not in (3, 4):
        raise ValueError(f"columns must name user, item, rating and perhaps time; got {columns}.")
    if isinstance(source, pd.DataFrame):
        table = _from_frame(source, columns, "The table")
    else:
        path = Path(source)
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(
                f"{path} is over the limit of 1 GiB. Split it, and continue the model."
            )
        if path.suffix.lower() in (".parquet", ".pq"):
            table = _from_frame(pd.read_parquet(path), columns, str(path))
        else:
            table = _from_text(path, columns)
    if table.columns.empty:
        raise ValueError("There are no ratings to learn from.")
    if "time" in table.columns and table.columns["time"].isna().all():
        del table.columns["time"]
    for role in table.columns:
        table.refuse(role, table.columns[role].isna(), "is missing")
    ratings = table.columns.assign(
        rating=_ratings(table), **{role: _ids(table.columns[role]) for role in _ROLES[:2]}
    )
    if "time" in ratings:
        ratings = ratings.assign(time=_times(table, day_first)).sort_values("time", kind="stable")
    return ratings.reset_index(drop=True)


def _plain(name: Any) -> str:
    return re.sub(r"[\W_]", "", str(name)).casefold()


def _positions(header: Sequence[Any], columns: Sequence[str] | None) -> dict[str, int] | None:
    """Where each role is, if this is a header."""
    names = [_plain(name) for name in header]
    patterns = _NAMES if columns is None else dict(zip(_ROLES, map(_plain, columns), strict=False))
    found = {
        role: [i for i, name in enumerate(names) if re.fullmatch(pattern, name)]
        for role, pattern in patterns.items()
    }
    if not all(found[role] for role in (_ROLES[:3] if columns is None else found)):
        return None
    for role, matches in found.items():
        if len(matches) > 1:
            raise ValueError(
                f"The {role} could be any of {[header[i] for i in matches]}. {_NAME_THEM}"
            )
    return {role: matches[0] for role, matches in found.items() if matches}


_NAME_THEM = "Name the columns, as in --columns USER,ITEM,RATING or USER,ITEM,RATING,TIME."


def _no_header(source: Any, seen: Any) -> NoReturn:
    raise ValueError(f"{source}: found no user, item and rating columns in {seen}. {_NAME_THEM}")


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


def _from_frame(frame: pd.DataFrame, columns: Sequence[str] | None, name: str) -> _Table:
    frame = frame.reset_index(drop=not any(frame.index.names))
    positions = _positions(list(frame.columns), columns)
    if positions is None and columns is None and list(frame.columns) in ([0, 1, 2], [0, 1, 2, 3]):
        positions = dict(zip(_ROLES, frame.columns, strict=False))
    if positions is None:
        _no_header(name, list(frame.columns))
    return _Table(_select(frame, positions), lambda row: f"{name}, row {row + 1}")


def _from_text(path: Path, columns: Sequence[str] | None) -> _Table:
    decoded = charset_normalizer.from_path(
        path, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1
    ).best()
    if decoded is None or "\0" in (text := str(decoded)):
        raise ValueError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV.")
    lines = io.StringIO(text, newline=None)
    head = list(itertools.islice(lines, _LINES_SEARCHED))
    separator, skipped, width, positions = _layout(path, head, columns)
    body = "".join(head[skipped:]) + lines.read()
    if not skipped and len(_cells(head[0], separator)) > width + 1:  # pandas would cut this one
        raise ValueError(f"{path}, line 1: there are more than {width} fields.")
    if separator == "::":  # pandas' fast parser takes one character
        body, separator = body.replace("::", "\t"), "\t"
    try:
        # Blank lines stand in for those skipped, so that pandas counts lines as the file does.
        frame = pd.read_csv(
            io.StringIO("\n" * skipped + body),
            sep=separator,
            names=range(width + 1),
            index_col=False,
            dtype="string",
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        raise ValueError(
            f"{path} has a malformed row: {str(error).rpartition(': ')[2].strip()}."
        ) from error

    def where(row: int) -> str:
        breaks = sum(frame[column][:row].str.count("\n").sum() for column in frame)
        return f"{path}, line {row + 1 + breaks}"

    if (surplus := frame[width].fillna("").str.strip() != "").any():
        raise ValueError(f"{where(surplus.idxmax())}: there are more than {width} fields.")
    return _Table(_select(frame, positions), where)


def _cells(line: str, separator: str) -> list[str]:
    if separator == "::":
        return line.rstrip("\n").split("::")
    return next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])


def _layout(
    path: Path, head: list[str], columns: Sequence[str] | None
) -> tuple[str, int, int, dict[str, int]]:
    """The separator, the lines above the first rating, the number of fields, and the roles'."""
    for separator, (number, line) in itertools.product(_SEPARATORS, enumerate(head)):
        if positions := _positions(header := _cells(line, separator), columns):
            return separator, number + 1, len(header), positions
    for separator, (number, line) in itertools.product(_SEPARATORS, enumerate(head)):
        row = [cell.strip() for cell in _cells(line, separator)]
        width = len(row) - sum(1 for _ in itertools.takewhile(lambda cell: not cell, reversed(row)))
        if columns is None and width in (3, 4) and _NUMBER.fullmatch(row[2]):
            # Above the first rating, only a title may be passed over, and nothing like a row.
            titles = [
                sum(bool(cell.strip()) for cell in _cells(above, separator)) <= 1
                for above in head[:number]
            ]
            first = titles.index(False) if False in titles else number
            if first < number and not re.search(r"\d", head[first]):
                _no_header(path, f"line {first + 1}, {head[first].strip()[:100]!r}")
            return separator, first, len(row), dict(zip(_ROLES, range(width), strict=False))
    if not "".join(head).strip():
        raise ValueError(f"{path} is empty.")
    _no_header(path, f"its first lines, such as {head[0].strip()[:100]!r}")


def _ids(column: pd.Series) -> pd.Series:
    """The ids, less the ".0" that a table of floats gives to every one."""
    if pd.api.types.is_integer_dtype(column):
        return column
    text = column.astype("string")
    return text.str[:-2] if text.str.fullmatch(r"-?\d+\.0").all() else column


def _numbers(column: pd.Series) -> pd.Series:
    """The column as numbers, with a decimal comma allowed; NaN where it is none."""
    if pd.api.types.is_string_dtype(column):
        column = column.str.replace(r"^([-+]?\d+),(\d+)$", r"\1.\2", regex=True)
    return pd.to_numeric(column, errors="coerce")


def _ratings(table: _Table) -> pd.Series:
    column = table.columns["rating"]
    if pd.api.types.is_string_dtype(column):
        unclear = column.str.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}")
        table.refuse("rating", unclear, "has a comma that could mark decimals or thousands")
    ratings = _numbers(column).astype(float)
    table.refuse("rating", ~np.isfinite(ratings), "is not a finite number")
    return ratings


def _times(table: _Table, day_first: bool | None) -> pd.Series:
    column = table.columns["time"]
    if pd.api.types.is_datetime64_any_dtype(column) or pd.api.types.is_numeric_dtype(column):
        return column
    text = column.astype("string")
    grouped = text.str.fullmatch("[0-9]{1,3}(?:[., '\u00a0\u202f][0-9]{3}){2,}")
    numbers = _numbers(text.mask(grouped, text.str.replace(r"\D", "", regex=True)))
    if numbers.notna().mean() > 0.5:
        table.refuse("time", numbers.isna(), "is not a number, as the other times are")
        return numbers

    iso = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
    parts = text.str.extract(r"^(\d\d?)[-/.](\d\d?)[-/.]\d").astype(float)

    def read(day_first: bool) -> pd.Series:
        times = iso.copy()
        for rows, order in (parts[0].notna(), day_first), (parts[0].isna() & iso.isna(), False):
            others = pd.to_datetime(
                text[rows], format="mixed", dayfirst=order, utc=True, errors="coerce"
            )
            times = times.mask(rows, others.reindex(times.index)) if rows.any() else times
        table.refuse("time", times.isna(), "is not a date")
        month = parts[1] if day_first else parts[0]
        table.refuse(
            "time", month > 12, f"does not have the {'day' if day_first else 'month'} first"
        )
        return times

    if day_first is not None or parts[0].isna().all() or (parts > 12).any(axis=None):
        return read(bool((parts[0] > 12).any()) if day_first is None else day_first)
    one, other = read(True), read(False)
    reordered = one.rank(method="first") != other.rank(method="first")
    table.refuse(
        "time",
        reordered,
        "could have the day or the month first. Pass --day-first or --month-first",
    )
    return one
