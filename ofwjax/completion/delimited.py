"""Split delimited text into fields, below whatever title stands above its table."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from itertools import islice, product
from operator import itemgetter
from typing import Any

import pandas as pd

from ofwjax.completion import cells, headers

_SEPARATORS = ("\t", "::", ";", ",", "|", " ")


def _reader(lines: Iterable[str], separator: str, **options: Any) -> Any:
    if separator == "::":  # The csv module takes one character.
        lines, separator = (line.replace("::", "\x1f") for line in lines), "\x1f"
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, **options)


def _is_rating(row: list[str], position: int | None = 2, width: int = 3) -> bool:
    """Whether the row is wide enough, and has a number at any position that is given."""
    return len(row) >= width and (
        position is None or bool(re.fullmatch(cells.NUMBER, row[position].strip()))
    )


def _is_pair(row: list[str]) -> bool:
    return len(row) == 2 and all(re.search(r"\d", cell) for cell in row)


def _layout(data: bytes, columns: Sequence[str] | None) -> tuple[str, int, list[Any]]:
    """The separator, the number of lines above the first rating, and the header."""
    lines = io.TextIOWrapper(io.BytesIO(data), "utf-8")
    head = [line[:100_000].removeprefix("# ") for line in islice(lines, 50)]  # NumPy writes "# ".
    splits = {s: [next(_reader([line], s)) for line in head] for s in _SEPARATORS}
    for separator, number in product(splits, range(len(head))):
        if headers.matches(header := splits[separator][number], columns):
            return separator, number + 1, header
    found = (
        (s, row)
        for fits in (_is_rating, _is_pair)
        for s in splits
        for row in splits[s]
        if fits(row)
    )
    separator, rating = next(found, (",", [""]))
    rows = splits[separator]
    labels = list(range(max((i + 1 for i, cell in enumerate(rating) if cell.strip()), default=0)))
    # Above the first rating, only a title may be passed over, and nothing like a row.
    number = next((i for i, row in enumerate(rows) if sum(map(bool, row)) > 1), 0)
    named = columns or not re.search(r"\d", head[number]) or rows[number] == list(map(str, labels))
    return separator, number, rows[number] if named or labels not in headers.UNNAMED else labels


def read(
    name: str, data: bytes, columns: Sequence[str] | None, quote: str | None = '"'
) -> tuple[pd.DataFrame, list[Any]]:
    """The roles' columns as text, indexed by line, and the header."""
    separator, skipped, header = _layout(data, columns)
    roles, width, line = headers.positions(name, header, columns), len(header), skipped + 1
    # A strict reader finds stray quotes, but it would also refuse spaces after a closing one.
    data = re.sub(rb'" +(?=%b|\r|\n|\Z)' % re.escape(separator).encode(), b'"', data)
    lines = islice(io.TextIOWrapper(io.BytesIO(data), "utf-8"), skipped, None)
    reader = _reader(lines, separator, quotechar=quote, strict=True)
    pick, blanks, delimiter = itemgetter(*roles.values()), [""] * width, reader.dialect.delimiter

    def record(row: list[str]) -> tuple[Any, ...]:
        nonlocal line
        if skipped + reader.line_num > line:  # A review may span lines, but they are no ratings.
            parts = [part.split(delimiter) for part in delimiter.join(row).split("\n")]
            if sum(_is_rating(part, roles.get("rating"), width) for part in parts) > 1:
                raise csv.Error("a quoted field holds several ratings")
        if len(row) > width and "".join(row[width:]).strip():
            cause = f"there are more than {width} fields. Quote any that holds the separator"
            raise ValueError(f"{name}, line {line}: {cause}.")
        first, line = line, skipped + reader.line_num + 1
        return first, *pick(row + blanks)

    chunks = [pd.DataFrame(columns=list(roles), dtype="string")]
    try:
        while rows := list(map(record, islice(reader, 2**14))):  # Python strings are large.
            chunks.append(pd.DataFrame(rows, columns=["", *roles]).set_index("").astype("string"))
    except csv.Error as error:
        if quote and separator not in ",; ":  # Many programs write these without quoting.
            return read(name, data, columns, quote=None)
        cause = f"a quote is out of place, or a field is too long ({error}). Mend that field"
        raise ValueError(f"{name}, line {line}: {cause}.") from error
    return pd.concat(chunks).rename_axis(f"{name}, line"), header
