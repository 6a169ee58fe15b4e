"""Every choice that the rating model has seen, in order: who, what, and any rating."""

import numpy as np

from ofwjax._archive import Arrays
from ofwjax.completion.packed import resized

_ENTRY = np.dtype([("users", np.int32), ("items", np.int32), ("ratings", np.float32)])


class Choices:
    """A list with room to grow. A choice that came with no rating has NaN for one."""

    def __init__(self) -> None:
        self._entries, self.count = np.zeros(0, _ENTRY), 0

    def __getitem__(self, column: str) -> np.ndarray:
        return self._entries[column][: self.count]

    def extend(self, users: np.ndarray, items: np.ndarray, ratings: np.ndarray | float) -> None:
        """Add these to the end."""
        new = self._add(len(users))
        new["users"], new["items"], new["ratings"] = users, items, ratings

    def append(self, user: int, item: int, rating: float) -> None:
        """Add one to the end."""
        self._add(1)[0] = user, item, rating

    def _add(self, count: int) -> np.ndarray:
        if self.count + count > len(self._entries):
            self._entries = resized(self._entries, max(2 * self.count, self.count + count))
        self.count += count
        return self._entries[self.count - count : self.count]

    def latest_rated(self, most: int) -> tuple[np.ndarray, ...]:
        """Return the users, items and ratings of the latest choices that have a rating."""
        places = np.flatnonzero(~np.isnan(self["ratings"]))[-most:]
        return tuple(self[column][places] for column in ("users", "items", "ratings"))

    def to_arrays(self) -> Arrays:
        """Return what `from_arrays` reads."""
        return {f"memory.{column}": self[column] for column in ("users", "items", "ratings")}

    @staticmethod
    def from_arrays(arrays: Arrays) -> Choices:
        """Read the choices of a saved model, of any format."""
        choices, seen = Choices(), int(arrays["seen"])
        columns = [arrays[f"memory.{column}"].ravel() for column in ("users", "items", "ratings")]
        if arrays["format"] < 3:  # These kept the latest ratings in a ring.
            columns = [np.roll(x, -seen) if seen > len(x) else x[:seen] for x in columns]
        if arrays["format"] == 2:
            choices.extend(arrays["older"][0], arrays["older"][1], np.nan)
        choices.extend(*columns)
        return choices
