"""The rating model's state as three NumPy tables, and the compiled calls that change them.

A call is given only the rows of the users and items that it concerns. So its cost and its compiled
code are the same for a model of any size, and a single rating travels as one short vector.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ofwjax import _archive as archive
from ofwjax._compile import compiled
from ofwjax._scan import only_if, scan
from ofwjax._tree import padded
from ofwjax.completion import predictor, replay
from ofwjax.completion.observed import BLOCK
from ofwjax.completion.predictor import State

CHUNK = 4096  # ratings in one call

_LIKE = predictor.blank_state(1, 0.0)
_OWNERS = {"fit.users": 0, "moods": 0, "fit.items": 1}  # All else is shared.
_LAYOUT = [
    (next((k for start, k in _OWNERS.items() if name.startswith(start)), 2), leaf)
    for name, leaf in archive.named(_LIKE).items()
]


class Tables(NamedTuple):
    """A row of numbers for each user and for each item, and one row of those that all share."""

    users: Any
    items: Any
    shared: Any


def pack(state: State, xp: Any = np) -> Tables:
    """Return the state as tables, in the array library `xp`."""
    columns: tuple[list[Any], ...] = [], [], []
    for leaf, (owner, like) in zip(jax.tree.leaves(state), _LAYOUT, strict=True):
        columns[owner].append(xp.asarray(leaf, np.float32).reshape(-1, like.size))
    return Tables(*map(xp.hstack, columns))


def unpack(tables: Tables) -> State:
    """Undo `pack`."""
    leaves, ends = [], [0, 0, 0]
    for owner, like in _LAYOUT:
        ends[owner] += like.size
        columns = tables[owner][:, ends[owner] - like.size : ends[owner]]
        leaves.append(columns.reshape(like.shape if owner == 2 else (-1, *like.shape[1:])))
    return jax.tree.unflatten(jax.tree.structure(_LIKE), leaves)


def resized(array: np.ndarray, size: int) -> np.ndarray:
    """Return a copy that is cut to so many rows, or that has rows of zeros added."""
    result = np.zeros((size, *array.shape[1:]), array.dtype)
    result[: len(array)] = array[:size]
    return result


def room(count: int, least: int) -> int:
    """Return a power of two above `count`, so that growing seldom compiles again."""
    return max(2 ** count.bit_length(), least)


_ENDS = np.cumsum([table.size for table in pack(_LIKE)]).tolist()


def learn_and_predict(
    tables: Tables, rated: tuple[int, int, float] | None, user: int, item: int
) -> np.ndarray:
    """Learn any (user, item, rating) in place, and then return the three predictions for a pair.

    A call costs more than the arithmetic of one rating, so one call does both.
    """
    users, items, shared = tables
    rater, had, rating = rated or (user, item, 0)
    flags = rating, rated is not None, user == rater, item == had
    parts = users[rater], items[had], shared[0], users[user], items[item], flags
    result = np.asarray(_learn_and_predict(np.concatenate(parts, dtype=np.float32)))
    if rated:
        users[rater], items[had] = result[: _ENDS[0]], result[_ENDS[0] : _ENDS[1]]
        shared[0] = result[_ENDS[1] : _ENDS[2]]
    return result[_ENDS[2] : _ENDS[2] + 3]


@jax.jit
def _learn_and_predict(numbers: jax.Array) -> jax.Array:
    def work(numbers: jax.Array) -> jax.Array:
        ends = [*_ENDS, _ENDS[2] + _ENDS[0], _ENDS[2] + _ENDS[1]]
        *rows, user, item, flags = jnp.split(numbers[None], ends, 1)
        (rating, is_rated, same_user, same_item), first = flags.T, jnp.zeros(1, jnp.int32)
        old = Tables(*rows)
        state, _ = predictor.play(unpack(old), (first, first, rating, first == 0))
        new = jax.tree.map(partial(jnp.where, is_rated[0] > 0), pack(state, jnp), old)
        user = jnp.where(same_user[0] > 0, new.users, user)
        item = jnp.where(same_item[0] > 0, new.items, item)
        predictions = predictor.predict(unpack(Tables(user, item, new.shared)), first, first)
        return padded(jnp.hstack([*new, predictions.T])[0], numbers.shape)

    # A small loop becomes one kernel, where each of sixty operations would be a task for a thread.
    return only_if(numbers[-1] >= 0, work, numbers)


def play_chunk(
    tables: Tables, users: np.ndarray, items: np.ndarray, ratings: np.ndarray, batch_size: int
) -> np.ndarray:
    """Predict and learn, in place, at most a `CHUNK` of ratings or else one batch."""
    count, size = len(ratings), max(CHUNK // batch_size, 1) * batch_size
    (users, user_places), (items, item_places) = np.unique_inverse(users), np.unique_inverse(items)
    own = resized(tables.users[users], size), resized(tables.items[items], size), tables.shared
    columns = (
        user_places.astype(np.int32),
        item_places.astype(np.int32),
        ratings,
        np.ones(count, bool),
    )
    batches = tuple(resized(column, size).reshape(-1, batch_size) for column in columns)
    new, predictions = jax.device_get(
        _play_batches(Tables(*own), batches, np.int32(-(-count // batch_size)))
    )
    tables.users[users], tables.items[items] = new.users[: len(users)], new.items[: len(items)]
    tables.shared[:] = new.shared
    return predictions.swapaxes(0, 1).reshape(3, -1)[:, :count]


@compiled
def _play_batches(tables: Tables, batches: tuple, stop: Any) -> tuple[Tables, jax.Array]:
    state, predictions = scan(predictor.play, unpack(tables), batches, stop)
    return pack(state, jnp), predictions


def predict(tables: Tables, users: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Return the predicted rating of each pair."""
    parts, size = [np.zeros(0, np.float32)], CHUNK // 4
    for start in range(0, len(users), size):
        rows, cols = (resized(index[start : start + size], size) for index in (users, items))
        own = Tables(tables.users[rows], tables.items[cols], tables.shared)
        parts.append(np.asarray(_predict(own)))
    return np.concatenate(parts)[: len(users)]


@jax.jit
def _predict(tables: Tables) -> jax.Array:
    places = jnp.arange(len(tables.users), dtype=jnp.int32)
    return predictor.predict(unpack(tables), places, places)[0]


def replayed(tables: Tables, memory: tuple[np.ndarray, ...], low_rank: bool) -> Tables:
    """Return new tables, fitted afresh to these users, items and ratings.

    The arrays are padded to sizes that start large and grow fourfold, so it seldom compiles.
    """
    height, width, stored = int(memory[0].max()) + 1, int(memory[1].max()) + 1, len(memory[0])
    rows = _fourfold(max(height, width), 2**14)
    own = resized(tables.users[:height], rows), resized(tables.items[:width], rows), tables.shared
    blocks: Any = (
        resized(column, _fourfold(stored, 2**17)).reshape(-1, BLOCK) for column in memory
    )
    new = jax.device_get(_replay(Tables(*own), replay.Memory(*blocks), np.int32(stored), low_rank))
    return Tables(
        np.vstack([new.users[:height], tables.users[height:]]),
        np.vstack([new.items[:width], tables.items[width:]]),
        new.shared.copy(),
    )


def _fourfold(count: int, least: int) -> int:
    return least if count <= least else _fourfold(count, 4 * least)


@compiled
def _replay(tables: Tables, memory: replay.Memory, stored: Any, low_rank: bool) -> Tables:
    state = unpack(tables)
    return pack(state._replace(fit=replay.replay(state.fit, memory, stored, low_rank)), jnp)
