"""A stream's checkpoint, tied to its problem: the start, the settings and every batch so far."""

import itertools
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from ofwjax._tree import PyTree
from ofwjax.runners.checkpoint import Snapshot, Store, checksum
from ofwjax.runners.chunks import Kernel, copy, scan_chunks
from ofwjax.runners.feedback import FeedbackState
from ofwjax.runners.identity import TRIAL_ROUNDS, Identity
from ofwjax.runners.migration import read_state
from ofwjax.runners.rounds import count_rounds
from ofwjax.runners.sparse import Ragged, as_ragged, has_sparse, hold
from ofwjax.structured.low_rank import holds_low_rank


class Progress(NamedTuple):
    """How far a stream has come."""

    carry: PyTree
    played: int
    history: list[PyTree]  # each chunk's losses and metrics
    unconverged: int


def joined(history: list[PyTree]) -> PyTree:
    """The chunks' losses and metrics, end to end."""
    if not history:
        return np.zeros(0, np.float32), {}
    return jax.tree.map(lambda *parts: np.concatenate(parts), *history)


def _contents(chunk: PyTree, rounds: int) -> list[Any]:
    """The first rounds as arrays. Joined end to end, they are the same for any cuts or padding."""
    arrays = []
    for leaf in jax.tree.leaves(as_ragged(chunk)):
        part = leaf[:rounds]
        arrays += [np.diff(part.bounds), *part.arrays] if isinstance(part, Ragged) else [part]
    return arrays


class StreamCheckpoint:
    """Saves a stream's progress, and resumes from it only for the same problem."""

    def __init__(self, store: Store, kernel: Kernel, start: PyTree, chunk_size: int | None) -> None:
        self.store, self.chunk_size = store, chunk_size
        self._kernel, self._start = kernel, start
        self._first: PyTree = None  # the first round, as a chunk
        self._identity: Any = None
        self._data: list[int] = []  # a checksum for each array of the batches

    def resume(
        self,
        fresh: Progress,
        open_at: Callable[[int, int | None], Iterator[PyTree]],
        seeks: bool,
        curves: bool,
        init: Callable[[PyTree], PyTree],
        with_memory: Callable[[PyTree, PyTree], PyTree],
    ) -> tuple[Progress, Iterator[PyTree]]:
        """The saved progress, or else `fresh`, and the chunks still to play.

        `init` gives a carry a new optimiser state, for `migration.read_state`. `with_memory`
        gives it what the feedback must remember of such a chunk.
        """
        snapshot = self.store.load()
        played = snapshot.step if snapshot else 0
        if snapshot:  # the same chunks and the same compiled code give the same bits
            self.chunk_size = int(snapshot.read("chunk_size", 0))
        chunks = open_at(played if seeks else 0, self.chunk_size)
        head = list(itertools.islice(chunks, 1))
        chunks = itertools.chain(head, chunks)
        if seeks and played and not head:
            head = list(itertools.islice(open_at(0, self.chunk_size), 1))
        if not head:
            if snapshot:
                raise snapshot.foreign("batches")
            return fresh, chunks

        self._first = copy(hold(jax.tree.map(itemgetter(slice(1)), head[0])))
        self._start = with_memory(self._start, head[0])
        fresh = fresh._replace(carry=self._start)
        self._data = [0] * len(_contents(self._first, 1))
        self.chunk_size = self.chunk_size or count_rounds(head[0])
        if snapshot and seeks:
            free_axes = 2 if has_sparse(self._first) else 0  # the capacity may differ
            self._first = snapshot.read("first", self._first, free_axes)
            self._data = list(map(int, snapshot.read("data", self._data)))
        first = as_ragged(self._first)
        trial = self._curves(jax.tree.map(itemgetter(np.zeros(TRIAL_ROUNDS, int)), first))
        inputs = checksum((self._kernel, self._start[0]))
        arguments = copy((self._start, self._first, np.int32(1)))
        self._identity = Identity.of(inputs, trial[0], lambda: self._kernel(*arguments))
        if not snapshot:
            return fresh, chunks

        def replays() -> Iterator[tuple[PyTree, PyTree]]:
            if curves:
                again = self._curves(first if seeks else head[0])
                both = snapshot.read("curves", trial, leading_axes=1), again
                yield jax.tree.map(itemgetter(slice(min(played, len(again[0])))), both)

        self._identity.check(snapshot, replays)
        history = [snapshot.read("curves", trial, leading_axes=1)] if curves else []
        # An average grows in its first round, and a queue of sparse batches with their capacity.
        is_queued = isinstance(self._start[1], FeedbackState) and has_sparse(self._first)
        free_axes = 2 if holds_low_rank(self._start) or is_queued else 0
        carry = read_state(snapshot, "carry", self._start, init, free_axes)
        progress = Progress(carry, played, history, int(snapshot.read("unconverged", 0)))
        return progress, chunks if seeks else self._skip(chunks, snapshot)

    def _curves(self, chunk: PyTree) -> PyTree:
        """The losses and metrics of playing this chunk from the start."""
        played = scan_chunks(self._kernel, self._start, [chunk], self.chunk_size)
        cut = (
            jax.tree.map(itemgetter(slice(p.rounds)), jax.device_get(p.outputs[0])) for p in played
        )
        return joined(list(cut))

    def _skip(self, chunks: Iterator[PyTree], snapshot: Snapshot) -> Iterator[PyTree]:
        remaining, rest = snapshot.step, []
        while remaining and (chunk := next(chunks, None)) is not None:
            rounds = min(remaining, count_rounds(chunk))
            self.note(chunk, rounds)
            rest, remaining = (
                [jax.tree.map(itemgetter(slice(rounds, None)), chunk)],
                remaining - rounds,
            )
        if remaining or list(snapshot.read("data", self._data)) != self._data:
            raise snapshot.foreign("batches")
        return itertools.chain(rest, chunks)

    def note(self, chunk: PyTree, rounds: int) -> None:
        """Add a chunk's first rounds to the checksums."""
        arrays = _contents(chunk, rounds)
        self._data = [checksum(x, crc) for x, crc in zip(arrays, self._data, strict=True)]

    def save(self, progress: Progress) -> None:
        """Write a snapshot."""
        snapshot = self._identity.saved | {
            "first": self._first,
            "data": self._data,
            "chunk_size": self.chunk_size,
            "carry": progress.carry,
            "curves": joined(progress.history),
            "unconverged": progress.unconverged,
        }
        self.store.save(progress.played, snapshot)
