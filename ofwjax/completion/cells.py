"""Turn columns of cells into ids, ratings and times, or name the first row that is none.

A column is named for its role. Its index numbers the rows as the user sees them, and the index's
name says what those numbers count, as in "ratings.csv, line".
"""

import numpy as np
import pandas as pd

from ofwjax.completion import ids

NUMBER = r"[-+]?(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?"
THOUSANDS = r"[-+]?[1-9]\d{0,2},\d{3}"  # or else three decimals
_GROUPED = "[0-9]{1,3}(?:[., '\u00a0\u202f][0-9]{3}){2,}"
_D, _M, _Y = r"(0?[1-9]|[12]\d|3[01])", "(0[1-9]|1[0-2])", r"(19|20)\d\d"
# Dates that sort wrongly as numbers: 11.2023, 11.23, 31.01, 2023.9, 122023, 31012024 and 301223.
_LOOKALIKE = (
    rf"(0?[1-9]|1[0-2])[.,]((19|20)\d\d?|\d\d|2)|{_D}[.,]{_M}|{_Y}[.,]([1-9]|1[0-2])"
    rf"|{_D}([0-3]\d)?{_Y}|[0-3]\d{_M}\d\d"
)
# A date such as 01/02/24, perhaps after a weekday or a time of day.
_DATE = r"^((?:\D|\d\d?:[\d:]+\s)*)(\d\d?)[-/. ]+(\d\d?)[-/., ]+(\d{4}|\d\d)(?:T|,|\b)"
_EPOCH = pd.Timestamp("1970-01-01", tz="UTC")
_ORDERS = {"day": "%d/%m/%Y", "month": "%m/%d/%Y", "year": "%y/%m/%d"}


def refuse(column: pd.Series, bad: pd.Series, cause: str) -> None:
    """Raise for the first of the bad rows, if there is one."""
    if bad.any():
        row = bad.idxmax()
        shown = "" if pd.isna(column[row]) else f" {str(column[row])[:60]!r}"
        others = f" {bad.sum() - 1:,} later rows have the same fault." if bad.sum() > 1 else ""
        raise ValueError(f"{column.index.name} {row}: the {column.name}{shown} {cause}.{others}")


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
    """The column as finite numbers. Text may have a decimal comma, or groups of three digits."""
    numbers = column
    if not pd.api.types.is_numeric_dtype(column):
        text = column.astype("string")
        cause = "has a comma that could mark decimals or thousands. Write it without one"
        refuse(text, text.str.fullmatch(THOUSANDS), cause)
        text = text.mask(text.str.fullmatch(_GROUPED), text.str.replace(r"\D", "", regex=True))
        # Times in nanoseconds have more digits than a float keeps.
        dtype = "uint64[pyarrow]" if text.str.fullmatch("[0-9]{1,19}").all() else "double[pyarrow]"
        numbers = text.where(text.str.fullmatch(NUMBER)).str.replace(",", ".").astype(dtype)
    refuse(column, ~np.isfinite(numbers.astype(float)), "is not a finite number")
    return numbers


def as_times(column: pd.Series, day_first: bool | None) -> pd.Series:
    """Numbers or dates. Where a column of dates has two readings, they must give the same order."""
    if column.dtype.kind in "Mm":
        return column
    text = column.astype("string")
    if (lookalikes := text.str.fullmatch(_LOOKALIKE)).all() and text.nunique() > 1:
        refuse(text, lookalikes, "could be a number or a date. Write 2024-01-31, or count from 1")
    if text.str.fullmatch(f"{NUMBER}|{_GROUPED}").mean() > 0.5:
        return as_numbers(column)
    readings = pd.concat(_readings(text.iloc[i : i + 2**16]) for i in range(0, len(text), 2**16))
    refuse(text, readings.isna().all(axis=1), "is not a date with a year, such as 2024-01-31")
    readings = readings if day_first is None else readings[["day" if day_first else "month"]]
    times = readings.pop(best := readings.count().idxmax())
    refuse(text, times.isna(), f"is not a date with the {best} first")
    for first, other in readings.dropna(axis=1).items():
        if not other.equals(times):
            remedy = "Pass --day-first or --month-first, or write dates as 2024-01-31"
            reordered = times.rank(method="first") != other.rank(method="first")
            refuse(text, reordered, f"could have the {best} or the {first} first. {remedy}")
    return times


def _parse(text: pd.Series, format: str) -> pd.Series:
    codes, distinct = text.factorize()  # Parsing is slow, and dates repeat.
    times = pd.to_datetime(distinct, format=format, utc=True, errors="coerce").as_unit("us")
    return pd.Series(times.take(codes), text.index)


def _readings(text: pd.Series) -> pd.DataFrame:
    """The times in UTC, with the day, the month or the year first in a date such as 01/02/24."""
    # pandas would guess the order row by row, so such a date is left out here and added below.
    rest = text.str.replace(_DATE + r"\s*", r"1970-01-01 \1", regex=True)
    # dateutil would read GMT+1 as -01:00, and it puts a date that has no year in the year 1.
    times = _parse(rest.str.replace(r"(?:GMT|UTC)([-+])", r"\1", regex=True), "mixed")
    times, readings = times.where(times.dt.year > 1), {}
    dates = text[text.str.match(_DATE)].str.replace(_DATE + ".*", r"\2/\3/\4", regex=True)
    for first, format in _ORDERS.items():
        days = _parse(dates, format).fillna(_parse(dates, format.lower()))  # %y has two digits.
        readings[first] = times + (days.reindex(text.index, fill_value=_EPOCH) - _EPOCH)
    return pd.DataFrame(readings)
