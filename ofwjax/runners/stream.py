"""Streams that do not fit in memory, or never end."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from ofwjax._checks import check_count, check_floating
from ofwjax._tree import PyTree, as_array
from ofwjax.estimators import Estimator, LossFn
from ofwjax.metrics import Metrics, track_gap
from ofwjax.runners.checkpoint import Checkpoint, open_store
from ofwjax.runners.chunks import Played, copy, grouped, rounds_per_chunk, scan_chunks
from ofwjax.runners.feedback import Hint, make_feedback
from ofwjax.runners.horizon import Result, play_horizon, report
from ofwjax.runners.numbering import choose_first_round
from ofwjax.runners.rounds import OnlineProblem, count_rounds, make_problem
from ofwjax.runners.sparse import as_ragged, hold
from ofwjax.runners.stream_checkpoint import Progress, StreamCheckpoint, joined
from ofwjax.runners.vetting import check_start, starting_state

type Source = Iterable[PyTree] | Callable[[int], Iterable[PyTree]]


def run_stream(
    opt: optax.GradientTransformation,
    loss_fn: LossFn,
    params: PyTree,
    batches: Source,
    *,
    chunked: bool = False,
    chunk_size: int | None = None,
    state: PyTree = None,
    first_round: int | None = None,
    key: jax.Array | None = None,
    estimator: Estimator | None = None,
    metrics: Metrics | None = None,
    delay: ArrayLike | None = None,
    hint: Hint | None = None,
    previous: bool = False,
    curves: bool = True,
    on_chunk: Callable[[Result], bool | None] | None = None,
    checkpoint: Checkpoint | str | os.PathLike[str] | None = None,
) -> Result:
    """Play any Python iterable as `run` does, in chunks of rounds that share one compilation.

    Args:
        opt, loss_fn, params, state, first_round, key, estimator, metrics, delay, hint, previous:
            As in `run`, so params may be an `ofwjax.LowRank`.
        batches: Yields each round's batch. On resuming from a checkpoint, the rounds already
            played are read again, checked and skipped. For a source that can seek, or cannot be
            read twice, pass a function from the first round wanted to such an iterable. A batch
            may hold sparse matrices (SciPy's, BCOO or BCSR), which reach the loss as padded BCOOs.
        chunked: Each item holds several rounds, on a leading axis. Use this when a round takes
            less time than Python does to hand over a batch.
        chunk_size: The rounds in one compiled call. By default the first chunk's length, or a few
            megabytes of single batches.
        curves: If False, keep no losses or metrics, so that memory is constant for ever.
        on_chunk: Called with each chunk's result. Returning True ends the stream. The next chunk is
            read only after it returns, so the stream can be taken up where it was left.
        checkpoint: A folder in which to save progress, and from which to resume.

    Returns:
        A `Result` for all the rounds played, as from `run`.

    >>> import numpy as np
    >>> from ofwjax import ofw, sets
    >>> targets = (np.array([0.5, 0.0]) for _ in range(100))
    >>> loss_fn = lambda x, target: jnp.sum((x - target) ** 2)
    >>> run_stream(ofw(sets.L1Ball(), 0.1), loss_fn, jnp.zeros(2), targets).losses.shape
    (100,)
    """
    feedback = make_feedback(loss_fn, delay, previous, hint, None)
    problem = make_problem(opt, loss_fn, None, key, estimator, metrics, feedback)
    check_floating(params, structured=estimator is None)
    if chunk_size is not None:
        check_count("chunk_size", chunk_size)
    params = jax.tree.map(as_array, params)
    first, continued = choose_first_round(first_round, state, problem.is_random), state is not None
    state = starting_state(opt, params, state)
    check_start(opt, params, state, np.bool_(continued))
    start = params, track_gap(state) if metrics else state, first
    if feedback.slots:
        problem = replace(problem, feedback=replace(feedback, first_round=first))
    kernel = Partial(_play_chunk, problem)

    def with_memory(carry: PyTree, chunk: PyTree) -> PyTree:
        """The feedback's memory depends on the batches, so it waits for the first chunk."""
        batches = hold(jax.tree.map(itemgetter(slice(1)), chunk)) if feedback.slots else None
        like = jax.eval_shape(lambda tree: tree, batches)
        return carry[0], problem.with_memory(carry[1], carry[0], like), carry[2]

    def open_at(first_round: int, size: int | None) -> Iterator[PyTree]:
        items = batches(first_round) if callable(batches) else batches
        chunks = (
            map(as_ragged, filter(count_rounds, items))
            if chunked
            else grouped(items, size or rounds_per_chunk)
        )
        return (
            _within(chunks, len(feedback.delay) - first_round)
            if np.ndim(feedback.delay)
            else chunks
        )

    def restarted(carry: PyTree) -> PyTree:
        return carry[0], opt.init(carry[0]), carry[2]

    progress, saver = Progress(start, 0, [], 0), None
    with open_store(checkpoint) as store:
        if store is None:
            chunks = open_at(0, chunk_size)
            if feedback.has_memory and (head := next(chunks, None)) is not None:
                progress = progress._replace(carry=with_memory(start, head))
                chunks = itertools.chain([head], chunks)
        else:
            saver = StreamCheckpoint(store, kernel, start, chunk_size)
            seeks = callable(batches)
            progress, chunks = saver.resume(
                progress, open_at, seeks, curves, restarted, with_memory
            )
            chunk_size = saver.chunk_size
        # A chunk that was read ahead would be lost to a live source if `on_chunk` ended the stream.
        played = scan_chunks(kernel, progress.carry, chunks, chunk_size, on_chunk is None)
        carry, _, history, unconverged = _follow(played, progress, saver, curves, on_chunk)
    report(-1, unconverged)
    losses, records = joined(history)
    return jax.device_put(
        Result(carry[0], carry[1], losses, jnp.int32(-1), jnp.int32(unconverged), records)
    )


def _within(chunks: Iterator[PyTree], delays: int) -> Iterator[PyTree]:
    for chunk in chunks:
        if (delays := delays - count_rounds(chunk)) < 0:
            raise ValueError("The stream has more rounds than `delay` has numbers.")
        yield chunk


def _follow(
    chunks: Iterable[Played],
    progress: Progress,
    saver: StreamCheckpoint | None,
    curves: bool,
    on_chunk: Callable[[Result], bool | None] | None,
) -> Progress:
    """Check, record, save and report each chunk as it is played."""
    carry, played, history, unconverged = progress
    pieces: list[PyTree] = []
    missed: Any = 0
    for carry, outputs, chunk, rounds, ends_chunk in chunks:
        curve, first_bad_round, more = jax.device_get(outputs)
        if first_bad_round >= 0:
            report(played + first_bad_round, 0)
        pieces.append(jax.tree.map(itemgetter(slice(rounds)), curve))
        played, missed = played + rounds, missed + more
        if saver:
            saver.note(chunk, rounds)
        if not ends_chunk:  # stopping here would lose batches, and resuming would move the cuts
            continue
        losses, records = joined(pieces) if len(pieces) > 1 else pieces[0]
        unconverged += int(missed)
        history += [(losses, records)] if curves else []
        if saver and saver.store.due():
            saver.save(Progress(carry, played, history, unconverged))
        if on_chunk and on_chunk(
            Result(copy(carry[0]), copy(carry[1]), losses, first_bad_round, missed, records)
        ):
            break
        pieces, missed = [], 0
    progress = Progress(carry, played, history, unconverged)
    if saver and played:
        saver.save(progress)
    return progress


def _play_chunk(
    problem: OnlineProblem, carry: PyTree, chunk: PyTree, stop: jax.Array
) -> tuple[PyTree, PyTree]:
    params, state, first_round = carry
    result = play_horizon(problem, params, state, chunk, first_round, stop)
    outputs = (result.losses, result.metrics), result.first_bad_round, result.unconverged
    return (result.params, result.state, first_round + stop), outputs
