"""When two spellings of a user or an item are the same id."""

import re
import unicodedata
from decimal import Decimal
from typing import Any

import numpy as np

ROUNDED = "was stored as a float, which lost its last digits. Keep ids as integers or text"

_WHOLE = re.compile(r"(0|-?[1-9][0-9]*)[.,]00?")  # In 3.000 the point may mark thousands.
_SCIENTIFIC = re.compile(r"-?[0-9]([.,][0-9]+)?[eE]\+[0-9][0-9]")


def canonical(id_: Any) -> str:
    """The id as text. A whole number loses its float's spelling, and accents are composed.

    >>> [canonical(id_) for id_ in (7, 7.0, "7.0", "7.000000e+00", "007", "7.5")]
    ['7', '7', '7', '7', '007', '7.5']
    """
    text = str(id_)
    if type(id_) is int:
        return text
    if whole := _WHOLE.fullmatch(text):
        return whole[1]
    if _SCIENTIFIC.fullmatch(text) and (number := float(text.replace(",", "."))).is_integer():
        return str(int(number))
    return unicodedata.normalize("NFC", text)


def is_rounded(id_: Any) -> bool:
    """Whether the id has too few digits left to tell it from its neighbours."""
    if isinstance(id_, float | np.floating):
        return bool(abs(id_) >= 2 ** (np.finfo(type(id_)).nmant + 1))
    if not (isinstance(id_, str) and _SCIENTIFIC.fullmatch(id_)):
        return False
    # From twelve digits on, a spreadsheet saves a number as it shows it: 1.23457E+11.
    number = abs(Decimal(id_.replace(",", ".")))
    return number >= 2**53 or (
        number >= 10**11 and len(number.as_tuple().digits) <= number.adjusted()
    )


def check_exact(name: str, id_: Any) -> None:
    """Raise if the id is rounded."""
    if is_rounded(id_):
        raise ValueError(f"In {name}, the id {id_} {ROUNDED}.")


def as_array(ids: Any) -> np.ndarray:
    """The ids, unchanged. NumPy would turn a list with both 1 and 2**63 into floats."""
    return np.asarray(ids, None if hasattr(ids, "dtype") else object)


class Ids:
    """Row numbers for ids, in order of first appearance."""

    def __init__(self, ids: list[Any]) -> None:
        self.ids = list(ids)
        # A saved model may have a row for "7" and another for "7.0". Each keeps its own.
        self._rows = {canonical(known): row for row, known in enumerate(ids)}
        self._rows |= {str(known): row for row, known in enumerate(ids)}

    def rows(self, name: str, ids: Any, *, admit: bool) -> np.ndarray:
        """The ids' rows. Unless admitted, unknown ids share the first spare row."""
        array = as_array(ids)
        given, typed = array.ravel().tolist(), array.dtype.type
        rows = {
            id_: self.row(name, typed(id_) if array.dtype.kind == "f" else id_, admit=admit)
            for id_ in dict.fromkeys(given)
        }
        return np.fromiter(map(rows.__getitem__, given), np.int32, len(given))

    def row(self, name: str, id_: Any, *, admit: bool) -> int:
        """One id's row."""
        if type(id_) in (int, str) and (row := self._rows.get(str(id_))) is not None:
            return row
        if str(id_) in ("None", "nan", "<NA>", "NaT") and not isinstance(id_, str):
            raise ValueError(f"{name} holds a missing id, {id_}. Drop or fill those rows.")
        if admit:
            check_exact(name, id_)
        plain = id_.item() if isinstance(id_, np.generic) else id_
        plain = int(plain) if isinstance(plain, float) and plain.is_integer() else plain
        key = str(plain) if str(plain) in self._rows else canonical(plain)
        row = self._rows.get(key, len(self.ids))
        if admit and row == len(self.ids):
            self._rows[key] = row
            self.ids.append(plain if isinstance(plain, int) else str(plain))
        return row
