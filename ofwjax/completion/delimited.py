"""Split delimited text into fields, below whatever title stands above its table."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pandas as pd

from ofwjax.completion.headers import ROLES, find_roles, no_header

_SEPARATORS = ("\t", "::", ";", ",", "|", " ")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")
_LINES_SEARCHED = 50  # for the header


class Layout(NamedTuple):
    """How the text is divided, and which fields have which role."""

    separator: str
    skipped: int  # the lines above the first rating
    width: int
    positions: dict[str, int]
    has_header: bool


def _fields(line: str, separator: str) -> list[str]:
    if separator == "::":
        return line.split("::")
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def find_layout(name: str, data: bytes, columns: Sequence[str] | None) -> Layout:
    """The first header in the text, or else the first line that is a rating."""
    lines = itertools.islice(io.BytesIO(data), _LINES_SEARCHED)
    head = [line.decode().rstrip("\n")[:100_000] for line in lines]
    for separator, (number, line) in itertools.product(_SEPARATORS, enumerate(head)):
        header = _fields(line.removeprefix("# "), separator)  # NumPy writes it as a comment.
        if positions := find_roles(header, columns):
            return Layout(separator, number + 1, len(header), positions, True)
    for separator in _SEPARATORS if columns is None else ():
        rows = [[cell.strip() for cell in _fields(line, separator)] for line in head]
        for row in rows:
            width = max((i + 1 for i, cell in enumerate(row) if cell), default=0)
            if width in (3, 4) and _NUMBER.fullmatch(row[2]):
                # Above the first rating, only a title may be passed over, and nothing like a row.
                first = next(i for i, r in enumerate(rows) if r is row or sum(map(bool, r)) > 1)
                if not re.search(r"\d", head[first]):
                    no_header(name, f"line {first + 1}, {head[first].strip()[:100]!r}")
                positions = dict(zip(ROLES, range(width), strict=False))
                return Layout(separator, first, len(row), positions, False)
    if not "".join(head).strip():
        raise ValueError(f"{name} is empty.")
    no_header(name, f"its first lines, such as {head[0].strip()[:100]!r}")


def _quoting(name: str, data: bytes, start: int, layout: Layout) -> int:
    """Whether quotes enclose fields, or are plain text as in `"Great Shows` and `Single 12"`.

    CSV always has quoting. With tabs, bars or `::`, some programs quote and others do not.
    """

    def is_rating(line: bytes) -> bool:
        row = line.decode(errors="ignore").split(layout.separator)
        rating = row[layout.positions["rating"]] if len(row) >= layout.width else ""
        return bool(_NUMBER.fullmatch(rating.strip(' "')))

    # A field that opens with a quote. Group 1 is a quote at its end, and group 2 one before that.
    edge = re.escape(layout.separator) + r"\n"
    field = re.compile(rf'(?<![^{edge}]) *+"(?:[^"]++|"")*+(" *(?![^{edge}])|("))?'.encode())
    for match in field.finditer(data, start):
        runs_on = not match[1]
        # A review may span lines, but they do not look like ratings.
        if breaks := min(match[0].count(b"\n"), 9):
            lines = data[data.rfind(b"\n", 0, match.start()) + 1 : match.end() + 1000].split(b"\n")
            runs_on |= sum(map(is_rating, lines[: breaks + 1])) > 1
        if layout.separator not in ",; " and (runs_on or match[2]):
            return csv.QUOTE_NONE
        if runs_on:
            line = 1 + data.count(b"\n", 0, match.start())
            raise ValueError(f"{name}, line {line}: a quote is not closed. Close or remove it.")
    return csv.QUOTE_MINIMAL


def split(name: str, data: bytes, layout: Layout) -> Iterator[pd.DataFrame]:
    """The fields as text, indexed by line. They come in chunks, as Python strings are large."""
    if layout.separator == "::":  # pandas' fast parser takes one character.
        data, layout = data.replace(b"::", b"\x1f"), layout._replace(separator="\x1f")
    file, line, has_quotes = io.BytesIO(data), 1 + layout.skipped, b'"' in data
    start = file.seek(sum(map(len, itertools.islice(file, layout.skipped))))
    too_wide = f"there are more than {layout.width} fields. Quote any that holds the separator."
    first = data[start : start + 10_000].decode(errors="ignore").partition("\n")[0]
    if len(_fields(first, layout.separator)) > layout.width + 1:
        raise ValueError(f"{name}, line {line}: {too_wide}")  # pandas would cut a first row short.
    try:
        for chunk in pd.read_csv(
            file,
            sep=layout.separator,
            quoting=_quoting(name, data, start, layout) if has_quotes else csv.QUOTE_NONE,
            names=range(layout.width + 1),  # The spare field takes a trailing separator.
            index_col=False,
            dtype="string",
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            chunksize=2**16,
        ):
            ones = pd.Series(1, chunk.index)
            heights = sum((chunk[i].str.count("\n") for i in chunk if has_quotes), ones)
            chunk.index = pd.Index(line + heights.cumsum() - heights, int)
            line += heights.sum()
            if (surplus := chunk[layout.width].str.strip() != "").any():
                raise ValueError(f"{name}, line {surplus.idxmax()}: {too_wide}")
            yield chunk
    except pd.errors.ParserError as error:
        if row := re.search(r"fields in line (\d+)", str(error)):
            raise ValueError(f"{name}, line {layout.skipped + int(row[1])}: {too_wide}") from error
        raise
