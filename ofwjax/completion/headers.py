"""Which columns of a table are the user, the item, the rating and the time."""

import re
from collections.abc import Sequence
from typing import Any

# Whole names, in lower case and without punctuation. A `runtime` or a `release_date` is no time.
_EVENT = "(rating|rated|review|reviewed|created|creation|updated|submitted|event|interaction)"
_NAMES = {
    "user": r"(user|customer|reviewer|member|u)(id|name)?",
    "item": r"(item|movie|product|book|film|song|track|anime|game|i)(id)?|isbn|asin",
    "rating": r"(user|book|movie)?(ratings?|score|stars|value|overall)",
    "time": rf"(unix|epoch|utc)?{_EVENT}?(timestamp|tstamp|time|date|datetime|ts)"
    rf"(s|sec|seconds|ms|millis|us|ns|utc|unix|epoch)?|{_EVENT}(at|on)|(date|time)(of)?{_EVENT}",
}
_UNITS = re.compile(r"[(\[].*[)\]]|[\W_]")  # Brackets hold units, and punctuation is ignored.
UNNAMED = ([0, 1], [0, 1, 2], [0, 1, 2, 3])  # the labels of a table that has no header


def matches(header: list[Any], columns: Sequence[str] | None) -> list[list[int]]:
    """For each role, the positions whose names fit it. The list is empty if this is no header."""
    ignored = re.compile(r"[\W_]") if columns else _UNITS
    names = [ignored.sub("", str(name)).casefold() for name in header]
    patterns = [ignored.sub("", str(name)).casefold() for name in columns or ()] or _NAMES.values()
    found = [[i for i, name in enumerate(names) if re.fullmatch(p, name)] for p in patterns]
    if columns:  # An empty name stands for a role that the table lacks.
        found = [places if name else [] for name, places in zip(patterns, found, strict=True)]
        return found if sum(map(bool, found)) == sum(map(bool, patterns)) else []
    # A column of an unknown name could be the rating, so a table that has one must name its own.
    all_known = sum(map(len, found)) == sum(map(bool, names))
    return found if all(found[:2]) and (found[2] or all_known) else []


def is_time(name: Any) -> bool:
    """Whether this is a name for a column of times."""
    return bool(re.fullmatch(_NAMES["time"], _UNITS.sub("", str(name)).casefold()))


def positions(name: str, header: list[Any], columns: Sequence[str] | None) -> dict[str, int]:
    """The one position of each role that the table has."""
    found = [[i] for i in header] if header in UNNAMED and not columns else matches(header, columns)
    remedy = (
        "Name the columns, as in --columns USER,ITEM,RATING or USER,ITEM,RATING,TIME. Without "
        "ratings, write USER,ITEM or USER,ITEM,,TIME."
    )
    if not found:
        cause = f"found no user, item and rating columns in {str(header)[:200]}"
        raise ValueError(f"{name}: {cause}. {remedy} If there is no header, add one.")
    for role, places in zip(_NAMES, found, strict=False):
        if len(places) > 1:
            raise ValueError(f"The {role} could be any of {[header[i] for i in places]}. {remedy}")
    return {role: places[0] for role, places in zip(_NAMES, found, strict=False) if places}
