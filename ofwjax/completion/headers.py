"""Which columns of a table are the user, the item, the rating and the time."""

import re
from collections.abc import Sequence
from typing import Any, NoReturn

ROLES = ("user", "item", "rating", "time")
# Whole names, in lower case and without punctuation. A `runtime` or a `release_date` is no time.
_EVENT = "(rating|rated|review|reviewed|created|creation|updated|submitted|event|interaction)"
_NAMES = {
    "user": r"(user|customer|reviewer|member|u)(id|name)?",
    "item": r"(item|movie|product|book|film|song|track|anime|game|i)(id)?|isbn|asin",
    "rating": r"(user|book|movie)?(ratings?|score|stars|value|overall)",
    "time": rf"(unix|epoch|utc)?{_EVENT}?(timestamp|tstamp|time|date|datetime|ts)"
    rf"(s|sec|seconds|ms|millis|us|ns|utc|unix|epoch)?|{_EVENT}(at|on)|(date|time)(of)?{_EVENT}",
}
_NAME_THEM = "Name the columns, as in --columns USER,ITEM,RATING or USER,ITEM,RATING,TIME."


def find_roles(header: Sequence[Any], columns: Sequence[str] | None) -> dict[str, int] | None:
    """Where each role is, if this is a header."""
    ignored = r"[\W_]" if columns else r"[(\[].*[)\]]|[\W_]"  # Brackets hold units.

    def plain(name: Any) -> str:
        return re.sub(ignored, "", str(name)).casefold()

    patterns = dict(zip(ROLES, map(plain, columns), strict=False)) if columns else _NAMES
    found = {
        role: [i for i, name in enumerate(header) if re.fullmatch(pattern, plain(name))]
        for role, pattern in patterns.items()
    }
    if not all(found[role] for role in (found if columns else ROLES[:3])):
        return None
    for role, matches in found.items():
        if len(matches) > 1:
            raise ValueError(
                f"The {role} could be any of {[header[i] for i in matches]}. {_NAME_THEM}"
            )
    return {role: matches[0] for role, matches in found.items() if matches}


def no_header(name: str, seen: Any) -> NoReturn:
    """Raise, and show what was seen in place of a header."""
    raise ValueError(
        f"{name}: found no user, item and rating columns in {seen}. {_NAME_THEM} "
        "If there is no header, add one."
    )
