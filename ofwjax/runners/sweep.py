"""A grid of horizons, compiled once and spread over every core, device and process."""

import importlib.util
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from ofwjax._checks import check_range
from ofwjax._compile import Bound, compiled
from ofwjax._context import at_top_level, in_this_context
from ofwjax._tree import PyTree, is_key, working_dtype
from ofwjax.estimators import Estimator, LossFn
from ofwjax.metrics import Metrics
from ofwjax.runners.checkpoint import Checkpoint, Snapshot, Store, checksum, open_store
from ofwjax.runners.feedback import Hint, make_feedback
from ofwjax.runners.grid import ProblemFamily, make_grid
from ofwjax.runners.horizon import Result, report
from ofwjax.runners.host import aligned_empty, from_host, to_host
from ofwjax.runners.identity import TRIAL_ROUNDS, Identity
from ofwjax.runners.layout import (
    Layout,
    choose_layout,
    chunk_player,
    play_point,
    play_points,
    thread_count,
)
from ofwjax.runners.migration import read_state
from ofwjax.runners.rounds import count_rounds
from ofwjax.runners.sparse import hold
from ofwjax.runners.sweep_result import SweepResult
from ofwjax.runners.vetting import raise_for

_REPLAYED_POINTS = 4


class _Keep(NamedTuple):
    curves: bool
    iterates: bool


def sweep(
    make_opt: Callable[..., optax.GradientTransformation],
    loss_fn: LossFn,
    params: PyTree,
    stream: PyTree,
    grid: Mapping[str | tuple[str, ...], Any],
    *,
    key: jax.Array | None = None,
    estimator: Estimator | None = None,
    metrics: Metrics | None = None,
    delay: ArrayLike | None = None,
    hint: Hint | None = None,
    previous: bool = False,
    curves: bool = True,
    iterates: bool = True,
    memory: float = 1e9,
    progress: bool | None = None,
    checkpoint: Checkpoint | str | os.PathLike[str] | None = None,
) -> SweepResult:
    """Play the stream as `run` does at every point of a grid, in one compilation.

    A point that fails is flagged in the result, and does not affect the others.

    Args:
        make_opt: Builds the optimiser from a point's values, given as keywords.
        loss_fn, params, stream, key, estimator, metrics, delay, hint, previous: As in `run`, so
            params may be an `ofwjax.LowRank` and the stream may hold sparse matrices. `params` may
            also be a function of a point's values.
        grid: Each key is an axis of the result, in the order written. A tuple of names, with a
            list of tuples, varies them together. A value goes to whichever of `make_opt`,
            `loss_fn`, the estimator, a `params` function and a `Generated` stream's `make_batch`
            names it. "params" and "stream" replace those arguments, and so does "delay" if no
            function names it. "seed" sets the key.
        curves: If False, keep each point's summaries but not its curves.
        iterates: If False, drop the final params and states.
        memory: The bytes to work in, on each device. The result that is kept comes on top.
        progress: Show a bar. By default one appears for long work in a terminal or a notebook, if
            tqdm is installed.
        checkpoint: A folder in which to save finished points, and from which to resume.

    Returns:
        A `SweepResult`, whose arrays have the grid's axes first.

    >>> from ofwjax import ofw, sets
    >>> loss_fn = lambda x, target: jnp.sum((x - target) ** 2)
    >>> make_opt = lambda step_size: ofw(sets.L1Ball(), step_size)
    >>> grid = {"step_size": [0.001, 0.05, 0.9]}
    >>> sweep(make_opt, loss_fn, jnp.zeros(2), jnp.full((200, 2), 0.4), grid).best()
    {'step_size': 0.05}
    """
    check_range("memory", memory, open_low=True, remedy="It is a number of bytes.")
    feedback = make_feedback(
        loss_fn,
        delay,
        previous,
        hint,
        None if stream is None or delay is None else count_rounds(stream),
    )
    family = ProblemFamily(
        make_grid(grid), make_opt, loss_fn, params, hold(stream), key, estimator, metrics, feedback
    )
    keep = _Keep(curves, iterates)
    trace = play_point.bind(family, np.int32(0))
    layout = choose_layout(family, trace, memory)
    if at_top_level():
        with open_store(checkpoint) as store:
            flat = _play_on_host(family, trace, layout, keep, progress, store)
        if (flat["first_bad_round"] == 0).all():
            raise_for(_fault(family, 0))
        report(-1, flat["unconverged"].sum())
    elif checkpoint is not None:
        raise ValueError("A sweep inside jit, vmap or grad cannot use a checkpoint.")
    else:
        flat = _summarise(play_points(family, jnp.arange(family.grid.size), layout.lanes), keep)
    shaped = jax.tree.map(lambda x: x.reshape(family.grid.shape + x.shape[1:]), flat)
    if at_top_level():
        shaped = jax.device_put(shaped)
        like = trace.out_info.state
        shaped["state"] = jax.tree.map(from_host, shaped["state"], like) if iterates else None
    return SweepResult(**shaped, grid=family.grid)


def _summarise(results: Result, keep: _Keep) -> dict[str, PyTree]:
    """The fields of a `SweepResult`, for points along one axis."""
    losses, metrics = results.losses, results.metrics
    return {
        "params": results.params if keep.iterates else None,
        "state": results.state if keep.iterates else None,
        "losses": losses if keep.curves else None,
        "total_loss": losses.sum(1, dtype=working_dtype(losses)),
        "final_loss": losses[:, -1:].sum(1),
        "first_bad_round": results.first_bad_round,
        "unconverged": results.unconverged,
        "metrics": metrics if keep.curves else jax.tree.map(lambda x: x.mean(1), metrics),
    }


def _play_on_host(
    family: ProblemFamily,
    trace: Bound,
    layout: Layout,
    keep: _Keep,
    progress: bool | None,
    store: Store | None,
) -> dict[str, PyTree]:
    """Play chunk after chunk, and gather what is kept in the host's memory."""
    size, done = family.grid.size, 0
    snapshot = store.load() if store else None
    if snapshot:  # the same compiled code gives the same bits
        layout = Layout(*map(int, snapshot.read("layout", list(layout))))
    play = chunk_player(family, layout)

    blank = jax.tree.map(
        lambda x: (jnp if is_key(x) else np).zeros((1, *x.shape), x.dtype),
        trace.out_info,
    )
    gathered = jax.tree.map(
        lambda x: aligned_empty((size, *x.shape[1:]), x.dtype), _summarise(to_host(blank), keep)
    )

    def so_far() -> PyTree:
        return jax.tree.map(lambda whole: whole[:done], gathered)

    def gather(first: int, points: PyTree) -> int:
        last = min(first + len(points["total_loss"]), size)
        for whole, part in zip(jax.tree.leaves(gathered), jax.tree.leaves(points), strict=True):
            whole[first:last] = part[: last - first]
        return last

    def restarted(points: PyTree) -> PyTree:
        return points | {"state": jax.vmap(family.init)(np.arange(done), points["params"])}

    if store:
        rounds = min(TRIAL_ROUNDS, trace.out_info.losses.size)
        inputs, probe = checksum((family, family.grid.shape)), np.asarray(_trial(family, rounds))
        identity = Identity.of(inputs, probe, lambda: family.play(jnp.int32(0)))
    if snapshot:
        done = snapshot.step
        identity.check(snapshot, lambda: _replays(snapshot, play, keep, so_far()))
        gather(0, read_state(snapshot, "points", so_far(), restarted))

    def play_and_gather(first: int) -> int:
        return gather(first, _summarise(play(first), keep))

    firsts = range(done, size, layout.chunk * jax.device_count())
    # XLA runs a small loop on one core, so each core of a CPU takes chunks of its own.
    pool = ThreadPoolExecutor(thread_count(), "ofwjax-sweep")
    try:
        with _progress_bar(progress, size, done) as bar:
            for done in pool.map(in_this_context(play_and_gather), firsts):
                if bar is not None:
                    bar.update(done - bar.n)
                if store and (done == size or store.due()):
                    store.save(done, identity.saved | {"layout": list(layout), "points": so_far()})
    finally:
        pool.shutdown(cancel_futures=True)
    return gathered


_fault = compiled(ProblemFamily.fault)


@compiled
def _trial(family: ProblemFamily, rounds: int) -> jax.Array:
    return family.play(0, stop=jnp.int32(rounds) if rounds else None).losses[:rounds]


def _replays(
    snapshot: Snapshot, play: Callable[[int], Result], keep: _Keep, like: PyTree
) -> Iterator[tuple[PyTree, PyTree]]:
    """For a few of the saved points, their curves as saved and as played again."""

    def curves(points: PyTree, index: int) -> PyTree:
        metrics = jax.tree.map(lambda x: x if keep.curves else x[:, None], points["metrics"])
        return jax.tree.map(lambda x: x[index], (points["total_loss"][:, None], metrics))

    saved = snapshot.read("points", like)
    for index in np.unique(np.linspace(0, snapshot.step - 1, _REPLAYED_POINTS, dtype=int)).tolist():
        yield curves(saved, index), curves(_summarise(play(index), keep), 0)


def _progress_bar(progress: bool | None, total: int, done: int) -> AbstractContextManager[Any]:
    wanted = importlib.util.find_spec("tqdm") is not None if progress is None else progress
    if not wanted or jax.process_index():
        return nullcontext()
    from tqdm.auto import tqdm

    return tqdm(
        total=total,
        initial=done,
        unit="point",
        delay=0 if progress else 2,
        disable=False if progress else None,
    )
