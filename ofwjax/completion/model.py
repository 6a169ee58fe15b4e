"""A predictor of ratings and a recommender that learn online, for users and items with any ids."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ofwjax import _archive as archive
from ofwjax._checks import check_count, check_range
from ofwjax.completion import packed, predictor, ranking
from ofwjax.completion.choices import Choices
from ofwjax.completion.ids import Ids, as_array, check_exact

FORMAT = 3
MEMORY = 2**24  # the most ratings that a refit goes over

_LARGEST = 1e15
_GROWTH = 0.25  # A refit comes when the ratings have grown by this share,
_LEAST_WAIT = 2048  # but not before they have doubled or grown by this many.
_LIKING = 1.0  # the rise in an item's log score for each standard deviation of predicted rating


class Predictions(NamedTuple):
    """For each rating, what was predicted before its batch was learned.

    Attributes:
        model: The model's prediction.
        offsets: The mean plus the user's and the item's offset.
        mean: The mean of the earlier ratings.
    """

    model: np.ndarray
    offsets: np.ndarray
    mean: np.ndarray


class RatingModel:
    """Predicts ratings from offsets, a low-rank residual and drift, and recommends items.

    It needs no rating scale, rank, radius or list of ids. The ids 7, 7.0, "7" and "7.0" are one
    id, and "007" is another.

    Args:
        first_guess: The prediction for the first batch, before anything is known of the ratings.
        low_rank: Without it, the model has offsets and drift, and recommends by popularity.

    >>> model = RatingModel()
    >>> _ = model.learn(["ann", "ann", "bo"] * 20, ["tea", "gin", "tea"] * 20)
    >>> [item for item, score in model.recommend("bo")]
    ['gin']
    """

    _supervised = True  # river asks

    def __init__(self, first_guess: float = 3.0, *, low_rank: bool = True) -> None:
        check_range("first_guess", first_guess, -_LARGEST, _LARGEST)
        self._users, self._items, self._choices = Ids([]), Ids([]), Choices()
        self._tables = packed.pack(predictor.blank_state(1, first_guess))
        self._seen, self._next_replay, self._low_rank = 0, 1, bool(low_rank)
        self._ranked: tuple[int, ranking.Affinities] | None = None
        # A single rating waits, to be learned in the same call as the next prediction is made.
        self._waiting: tuple[int, int, float] | None = None
        self._predicted: tuple[tuple[int, int], np.ndarray] | None = None
        if river := sys.modules.get("river.base"):  # Its metrics take only its own regressors.
            river.Regressor.register(RatingModel)

    @property
    def ratings_seen(self) -> int:
        """How many ratings the model has learned."""
        return self._seen

    @property
    def radius(self) -> float:
        """The radius that the data chose for the residual, in its weighted nuclear norm."""
        return float(packed.unpack(self._settle()).fit.radius)

    def learn(
        self,
        users: Any,
        items: Any,
        ratings: Any = None,
        *,
        batch_size: int = 100,
        on_progress: Callable[[int], Any] | None = None,
    ) -> Predictions:
        """Take the ratings in order: predict each batch, then learn from it.

        Without `ratings`, it learns only who chose what, and the predictions are NaN. `on_progress`
        is called with the number done since its last call. If this raises, the model is as it was.
        """
        users, items = as_array(users), as_array(items)
        values = np.full(users.shape, np.nan) if ratings is None else np.asarray(ratings, float)
        if not (values.ndim == 1 and users.shape == items.shape == values.shape):
            shapes = users.shape, items.shape, values.shape
            raise ValueError(
                f"users, items and ratings must be vectors of one length, got {shapes}."
            )
        count = len(values)
        batch_size = min(check_count("batch_size", batch_size), packed.room(count, 128))
        if count == 1 and ratings is not None and not on_progress:
            made = self._predictions(self._rows(users[0], items[0]))[:, None].copy()
            self.learn_one({"user": users[0], "item": items[0]}, values[0])
            return Predictions(*made)
        if ratings is not None:
            _check_ratings(values)
        check_range("batch_size", batch_size, 1, MEMORY)

        predictions = np.full((3, count), np.nan, np.float32)
        with self._admitting(users, items) as rows:
            done, values = 0, values.astype(np.float32)
            while done < count:
                batches = -(-(self._next_replay - self._seen) // batch_size)
                size = max(min(batches, packed.CHUNK // batch_size), 1) * batch_size
                part = slice(done, count if ratings is None else done + size)
                chunk = rows[0][part], rows[1][part], values[part]
                self._choices.extend(*chunk)
                if ratings is not None:
                    predictions[:, part] = packed.play_chunk(self._tables, *chunk, batch_size)
                    self._count(len(chunk[0]))
                done += len(chunk[0])
                if on_progress:
                    on_progress(len(chunk[0]))
        return Predictions(*predictions)

    @contextmanager
    def _admitting(self, users: np.ndarray, items: np.ndarray) -> Iterator[list[np.ndarray]]:
        """Give the ids rows. If the block raises, undo that and all that it did to those rows."""
        self._settle()
        self._predicted = None
        before, sizes = dict(vars(self)), (len(self._users.ids), len(self._items.ids))
        count, kept = self._choices.count, []
        try:
            rows = [
                self._users.rows("users", users, admit=True),
                self._items.rows("items", items, admit=True),
            ]
            self._make_room()
            touched = *map(np.unique, rows), [0]
            kept = [(t, index, t[index]) for t, index in zip(self._tables, touched, strict=True)]
            yield rows
        except BaseException:
            for table, index, values in kept:
                table[index] = values
            vars(self).update(before)
            self._users, self._items = (
                Ids(self._users.ids[: sizes[0]]),
                Ids(self._items.ids[: sizes[1]]),
            )
            self._choices.count = count
            raise

    def _make_room(self) -> None:
        """Keep a row for every id, and a blank one for strangers."""
        users, items, shared = self._tables
        if len(self._users.ids) >= len(users):
            users = packed.resized(users, 2 * len(self._users.ids))
        if len(self._items.ids) >= len(items):
            items = packed.resized(items, 2 * len(self._items.ids))
        self._tables = packed.Tables(users, items, shared)

    def _count(self, ratings: int) -> None:
        self._seen += ratings
        if self._seen >= self._next_replay:
            memory = self._choices.latest_rated(MEMORY)
            self._tables = packed.replayed(self._settle(), memory, self._low_rank)
            self._predicted = None
            stored = len(memory[0])
            self._next_replay = self._seen + max(int(_GROWTH * stored), min(stored, _LEAST_WAIT))

    def learn_one(self, x: Mapping[str, Any], y: float, **ids: Any) -> None:
        """Learn that `x["user"]` gave `x["item"]` the rating `y`. It is called as in river."""
        (user, item), rating = _pair(x, ids), float(y)
        if not abs(rating) <= _LARGEST:
            _check_ratings(rating)
        rows = self._rows(user, item)
        self._settle()
        if rows[0] == len(self._users.ids) or rows[1] == len(self._items.ids):
            check_exact("items", item)  # before the user is admitted
            self._users.row("users", user, admit=True)
            self._items.row("items", item, admit=True)
            self._make_room()
        self._waiting, self._predicted = (*rows, rating), None
        self._choices.append(*rows, rating)
        self._count(1)

    def _settle(self) -> packed.Tables:
        """Return the tables, once they have learned any rating that was left waiting."""
        if self._waiting:
            self._predictions(self._waiting[:2])
        return self._tables

    def _predictions(self, rows: tuple[int, int]) -> np.ndarray:
        if not self._predicted or self._predicted[0] != rows:
            self._predicted = rows, packed.learn_and_predict(self._tables, self._waiting, *rows)
            self._waiting = None
        return self._predicted[1]

    def _rows(self, user: Any, item: Any) -> tuple[int, int]:
        return self._users.row("users", user, admit=False), self._items.row(
            "items", item, admit=False
        )

    def predict_one(self, x: Mapping[str, Any] | None = None, **ids: Any) -> float:
        """The rating that `x["user"]` would give `x["item"]`. The ids may also be keywords."""
        return float(self._predictions(self._rows(*_pair(x, ids)))[0])

    def predict(self, users: Any, items: Any) -> np.ndarray:
        """The ratings that these users would give these items. Either may be new."""
        users, items = as_array(users), as_array(items)
        if users.size == items.size == 1:
            rating = self.predict_one(user=users.item(), item=items.item())
            return np.array(rating, np.float32, ndmin=max(users.ndim, items.ndim))
        users, items = np.broadcast_arrays(users, items)
        rows = (
            self._users.rows("users", users, admit=False),
            self._items.rows("items", items, admit=False),
        )
        return packed.predict(self._settle(), *rows).reshape(users.shape)

    def recommend(self, user: Any, k: int = 10) -> list[tuple[Any, float]]:
        """Up to k items that are new to the user, with the likeliest to be chosen and liked first.

        Each comes with its predicted rating or, if the model has seen no ratings, with its share of
        the user's next choice.
        """
        check_count("k", k)
        row, items = self._users.row("user", user, admit=False), self._choices["items"]
        chosen = items[self._choices["users"] == row]
        counts = np.bincount(items, minlength=len(self._items.ids))
        candidates = np.setdiff1d(np.arange(len(counts)), chosen)
        if not len(candidates):
            return []
        shown = self._affinities().of(chosen, counts)[candidates]
        scores = np.log(np.maximum(shown, 1e-300))
        if self._seen:
            shown = packed.predict(self._settle(), np.full(len(candidates), row), candidates)
            scores += _LIKING * shown / packed.unpack(self._tables).fit.scale
        best = np.argsort(-scores, kind="stable")[:k]
        return [(self._items.ids[candidates[i]], float(shown[i])) for i in best]

    def _affinities(self) -> ranking.Affinities:
        """A fit to all but at most the last 3% of the choices. It depends on nothing but them."""
        step = 2 ** max(self._choices.count.bit_length() - 6, 0)
        end = self._choices.count // step * step
        if self._ranked is None or self._ranked[0] != end:
            users, items = (self._choices[name][:end][-MEMORY:] for name in ("users", "items"))
            self._ranked = end, ranking.fit(users, items, ranking.RANK * self._low_rank)
        return self._ranked[1]

    def knows(self, user: Any) -> bool:
        """Whether the model has seen this user."""
        return self._users.row("user", user, admit=False) < len(self._users.ids)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the model as an `.npz` archive of plain arrays, atomically."""
        arrays = {
            **archive.named(packed.unpack(self._settle())),
            **self._choices.to_arrays(),
            "format": FORMAT,
            "ids": archive.to_json({"users": self._users.ids, "items": self._items.ids}),
            "seen": self._seen,
            "next_replay": self._next_replay,
            "low_rank": self._low_rank,
        }
        archive.write(path, arrays, overwrite)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> RatingModel:
        """Read a model that `save` wrote, in this release or an earlier one."""
        with archive.reading(path, "model", "format", FORMAT) as arrays:
            model = cls(low_rank=arrays.get("low_rank", True))
            ids = archive.from_json(arrays["ids"])
            model._users, model._items = Ids(ids["users"]), Ids(ids["items"])
            model._tables = packed.pack(archive.as_tree(arrays, packed.unpack(model._tables)))
            model._choices = Choices.from_arrays(arrays)
            model._seen, model._next_replay = int(arrays["seen"]), int(arrays["next_replay"])
        return model


def _check_ratings(ratings: Any) -> None:
    check_range("Each rating", ratings, -_LARGEST, _LARGEST, remedy="Drop or fill missing ratings.")


def _pair(x: Mapping[str, Any] | None, ids: dict[str, Any]) -> tuple[Any, Any]:
    ids = {**(x or {}), **ids}
    if "user" not in ids or "item" not in ids:
        raise ValueError(f"x must have the keys 'user' and 'item', got {list(ids)}.")
    return ids["user"], ids["item"]
