"""Turn columns of cells into ids, ratings and times, or name the first row that is none.

A column is named for its role. Its index numbers the rows as the user sees them, and the index's
name says what those numbers count, as in "ratings.csv, line".
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ofwjax.completion import ids

_SLICE = 2**16
_GROUPED = "[0-9]{1,3}(?:[., '\u00a0\u202f][0-9]{3}){2,}"
_COMMA = r"[-+]?[1-9]\d{0,2},\d{3}"
_UNCLEAR = "has a comma that could mark decimals or thousands. Write it without one"
# A date such as 01/02/24, perhaps after a weekday or a time of day.
_DATE = r"^((?:\D|\d\d?:[\d:]+\s)*)(\d\d?)[-/. ]+(\d\d?)[-/., ]+(\d{4}|\d\d)(?:T|,|\b)"
_EPOCH = pd.Timestamp("1970-01-01", tz="UTC")
_ORDERS = {"day": "%d/%m/%Y", "month": "%m/%d/%Y", "year": "%y/%m/%d"}
# What else a column of numbers may mean, and the weights of its parts in that reading.
_LOOKALIKES = {
    "month.year": (r"(0?[1-9]|1[0-2])[.,](\d\d)", [1, 100]),
    "day.month": (r"([0-2]?\d|3[01])[.,](0[1-9]|1[0-2])", [1, 100]),
    "year.month": (r"(19\d\d|20\d\d)[.,](0?[1-9]|1[0-2])", [100, 1]),
    "MMYYYY": (r"(0?[1-9]|1[0-2])(19\d\d|20\d\d)", [1, 100]),
    "DDMMYY": (r"([0-2]\d|3[01])(0[1-9]|1[0-2])(\d\d)", [1, 100, 10_000]),
}


def refuse(column: pd.Series, bad: pd.Series, cause: str) -> None:
    """Raise for the first of the bad rows, if there is one."""
    if bad.any():
        row = bad.idxmax()
        shown = "" if pd.isna(column[row]) else f" {str(column[row])[:60]!r}"
        others = f" {bad.sum() - 1:,} later rows have the same fault." if bad.sum() > 1 else ""
        raise ValueError(f"{column.index.name} {row}: the {column.name}{shown} {cause}.{others}")


def _sliced(convert: Callable[[pd.Series], Any], column: pd.Series) -> Any:
    """`convert(column)`, in slices and once for equal cells, to keep its copies of them small."""

    def part(start: int) -> Any:
        codes, distinct = column.iloc[start : start + _SLICE].factorize()
        return convert(pd.Series(distinct, name=column.name)).take(codes)

    parts = map(part, range(0, len(column), _SLICE))
    return pd.concat(parts, ignore_index=True).set_axis(column.index)


def as_ids(column: pd.Series) -> pd.Series:
    """A column with integers as it is, and any other as text, with one spelling for each id."""
    if pd.api.types.infer_dtype(column) in ("integer", "mixed-integer"):
        return column
    codes, distinct = column.factorize()
    rounded = np.array([ids.is_rounded(id_) for id_ in distinct.to_numpy()])
    refuse(column, pd.Series(rounded[codes], column.index), ids.ROUNDED)
    spellings = pd.array([ids.canonical(id_) for id_ in distinct.to_numpy()], "string")
    return pd.Series(spellings.take(codes), column.index)


def as_numbers(column: pd.Series) -> pd.Series:
    """The column as numbers, with a decimal comma allowed. Any other cell is missing."""

    def convert(text: pd.Series) -> pd.Series:
        text = text.astype("string").str.replace(",", ".")
        if text.str.fullmatch("[0-9]{1,18}").all():  # Arrow parses these many times as fast.
            return text.astype("Int64")
        return pd.to_numeric(text, errors="coerce", dtype_backend="numpy_nullable")

    return column if pd.api.types.is_numeric_dtype(column) else _sliced(convert, column)


def as_ratings(column: pd.Series) -> pd.Series:
    """The column as finite floats."""
    if not pd.api.types.is_numeric_dtype(column):
        refuse(column, column.astype("string").str.fullmatch(_COMMA), _UNCLEAR)
    ratings = as_numbers(column).astype(float)
    refuse(column, ~np.isfinite(ratings), "is not a finite number")
    return ratings


def as_times(column: pd.Series, day_first: bool | None) -> pd.Series:
    """Numbers or dates. Where the column has two readings, they must give the same order."""
    if column.dtype.kind in "Mm":
        return column
    text = column if column.dtype == "string" else _sliced(lambda x: x.astype("string"), column)
    if text.str.fullmatch(r"[0-3]?\d[0-3]\d(?:19|20)\d\d").all():  # 31012024 has its year last.
        return _dates(text.str.replace(r"(\d\d)(\d{4})$", r"/\1/\2", regex=True), day_first)
    if (grouped := text.str.fullmatch(_GROUPED)).any():
        text = text.mask(grouped, text.str.replace(r"\D", "", regex=True))
    if text.str.fullmatch(r"[-+]?\d*[.,]?\d*(?:[eE][-+]?\d+)?").mean() <= 0.5:
        return _dates(text, day_first)
    numbers = as_numbers(column if pd.api.types.is_numeric_dtype(column) else text)
    refuse(column, numbers.isna(), "is not a number, as the other times are")
    if (commas := text.str.fullmatch(_COMMA)).any():
        refuse(column, commas & _reordered(numbers, numbers.mask(commas, numbers * 1000)), _UNCLEAR)

    if numbers.between(1, 13).all():  # 11.2023 is November 2023, and so is the float.
        month, year = divmod((numbers.astype(float) * 1e4).round(2), 1e4)
        if year.isin(range(1900, 2100)).all():
            return pd.to_datetime({"year": year, "month": month, "day": 1})
    for meaning, (pattern, weights) in _LOOKALIKES.items():
        if text.str.fullmatch(pattern).all():
            parts = text.str.extract(pattern + "$").astype(float)
            cause = f"could be a number or {meaning}. Write dates as 2024-01-31, or count from 1"
            refuse(column, _reordered(numbers, parts @ weights), cause)
    return numbers


def _readings(text: pd.Series) -> pd.DataFrame:
    """The times in UTC, with the day, the month or the year first in a date such as 01/02/24."""

    def parse(cells: pd.Series, format: str) -> pd.Series:
        return _sliced(partial(pd.to_datetime, format=format, utc=True, errors="coerce"), cells)

    # pandas would guess the order row by row, so such a date is left out here and added below.
    rest = text.str.replace(_DATE + r"\s*", r"1970-01-01 \1", regex=True)
    # dateutil would read GMT+1 as -01:00, and it puts a date that has no year in the year 1.
    times = parse(rest.str.replace(r"(?:GMT|UTC)([-+])", r"\1", regex=True), "mixed")
    times = times.where(times.dt.year > 1).dt.as_unit("us")
    readings = pd.DataFrame(dict.fromkeys(_ORDERS, times))
    if (rows := text.str.match(_DATE)).any():
        dates = text[rows].str.replace(_DATE + ".*", r"\2/\3/\4", regex=True)
        for first, format in _ORDERS.items():
            days = parse(dates, format).fillna(parse(dates, format.lower()))  # %y has two digits.
            readings[first] = times.mask(rows, times + (days - _EPOCH))
    return readings


def _dates(text: pd.Series, day_first: bool | None) -> pd.Series:
    """The reading that fits the most rows, if it fits all and no other gives another order."""
    readings = _sliced(_readings, text)
    refuse(text, readings.isna().all(axis=1), "is not a date with a year, such as 2024-01-31")
    if day_first is not None:
        readings = readings[["day" if day_first else "month"]]
    best = readings.count().idxmax()
    times = readings.pop(best)
    refuse(text, times.isna(), f"is not a date with the {best} first")
    for first, other in readings.items():
        if other.notna().all() and not other.equals(times):
            remedy = "Pass --day-first or --month-first, or write dates as 2024-01-31"
            cause = f"could have the {best} or the {first} first. {remedy}"
            refuse(text, _reordered(times, other), cause)
    return times


def _reordered(one: pd.Series, other: pd.Series) -> pd.Series:
    return one.rank(method="first") != other.rank(method="first")
