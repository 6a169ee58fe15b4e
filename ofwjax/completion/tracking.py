"""`track`: follow a matrix from batches of its entries, untuned or by the paper's algorithms."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.typing import ArrayLike

from ofwjax._checks import check_count, check_range, check_shape
from ofwjax._compile import compiled
from ofwjax._tree import PyTree, Scalar, is_traced, working_dtype
from ofwjax.completion import tracker
from ofwjax.completion.batches import checked_batches, checked_indices
from ofwjax.linalg.products import dot
from ofwjax.linalg.spectral import TOLERANCE
from ofwjax.methods.directions import Average
from ofwjax.methods.kernel import FrankWolfeState, frank_wolfe
from ofwjax.methods.rates import Rate, choose_rate, rate_at
from ofwjax.runners.chunks import copy
from ofwjax.runners.horizon import Result, report
from ofwjax.runners.host import to_device
from ofwjax.runners.run import run
from ofwjax.sets import NuclearBall
from ofwjax.structured.low_rank import LowRank
from ofwjax.structured.memory import DENSE_LIMIT, Memory

_USUAL_RANK = 32
_SCALES = (1e-12, 1e12)


class TrackState(NamedTuple):
    """What `track` continues from."""

    iterate: LowRank
    learner: FrankWolfeState | tracker.Tracker


class Tracked(NamedTuple):
    """The outcome of `track`. Its fields are as in the result of `run`."""

    state: TrackState
    losses: jax.Array
    first_bad_round: jax.Array
    unconverged: jax.Array

    @property
    def params(self) -> jax.Array:
        """The whole matrix. At large sizes use `predict`, `top_k` or `factors` instead."""
        return self.state.iterate.dense()

    @property
    def discarded(self) -> jax.Array:
        """The nuclear norm that keeping the rank bounded has dropped, summed over all rounds."""
        return self.state.iterate.discarded

    def predict(self, rows: ArrayLike, cols: ArrayLike) -> jax.Array:
        """The matrix's entries at these indices."""
        height, width = self.state.iterate.shape
        rows, good_rows = checked_indices("rows", rows, height)
        cols, good_cols = checked_indices("cols", cols, width)
        entries = self.state.iterate.entries(*jnp.broadcast_arrays(rows, cols))
        return jnp.where(good_rows & good_cols, entries, jnp.nan)

    def top_k(self, row: ArrayLike, k: int = 10) -> tuple[jax.Array, jax.Array]:
        """The columns of a row's k largest entries, best first, and those entries."""
        height, width = self.state.iterate.shape
        check_range("k", check_count("k", k), 1, width)
        row, good = checked_indices("row", row, height)
        values, cols = lax.top_k(self.state.iterate[row], k)
        return cols, jnp.where(jnp.expand_dims(good, -1), values, jnp.nan)

    def factors(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The singular value decomposition `u, s, vt`, less the values that are only rounding."""
        u, values, vt = self.state.iterate.svd()
        rank = int((values > 16 * jnp.finfo(values.dtype).eps * values[0]).sum())
        return u[:, :rank], values[:rank], vt[:rank]


def track(
    rows: ArrayLike,
    cols: ArrayLike,
    values: ArrayLike,
    *,
    shape: tuple[int, int],
    radius: Scalar | None = None,
    step_size: Rate | None = None,
    rho: Rate | None = None,
    horizon: Scalar | None = None,
    weights: ArrayLike | None = None,
    state: TrackState | None = None,
    max_rank: int | None = None,
    forget_below: float = 1e-2,
    tolerance: float | None = None,
) -> Tracked:
    """Track a drifting matrix of low rank from batches of its entries, starting at zero.

    Each round's loss is `sum weights * (x[rows, cols] - values)**2`. With no `radius`, the
    rank, the regularisation and the rate of forgetting are estimated from the data. With one, this
    is the paper's `ofw_inexact` on the nuclear ball, or its `ofw` without `rho` or `horizon`.

    Args:
        rows, cols, values: Arrays of shape (rounds, batch). Entries may repeat, and a value of
            NaN means that its entry was not observed.
        shape: The matrix's.
        radius: The bound on its nuclear norm.
        step_size, rho, horizon: As in `ofw_inexact`. They need a `radius`, as do `forget_below`
            and `tolerance`.
        weights: Of each entry. An entry of weight zero is ignored, so it can pad a short batch.
        state: An earlier result's state, to continue from.
        max_rank: The rank that the matrix never passes; by default 32. With a `radius`, the
            default keeps it dense up to 2**26 entries, and of rank 64 beyond.
        forget_below: Old batches leave a sparse average once they together weigh less than this.
        tolerance: The oracle's, as in `sets.NuclearBall`. By default 1e-3, or `forget_below` if
            that is larger and the average is sparse.

    >>> rows, cols = np.random.default_rng(0).integers(20, size=(2, 300, 50))
    >>> result = track(rows, cols, rows + cols, shape=(20, 20), max_rank=4)
    >>> round(float(result.predict(3, 4)), 1)
    7.0
    """
    shape = check_shape(shape)
    if not isinstance(state, TrackState | None):
        raise TypeError(f"state must be an earlier result's .state, got {type(state).__name__}.")
    if state and state.iterate.shape != shape:
        raise ValueError(f"The state's matrix has shape {state.iterate.shape}, not {shape}.")
    if state and isinstance(state.learner, tracker.Tracker) != (radius is None):
        had = "a radius" if radius is None else "no radius"
        raise ValueError(f"The state is from a call with {had}. Continue it in the same way.")
    stream = checked_batches(rows, cols, values, weights, shape)
    if radius is None:
        settings = {"step_size": step_size, "rho": rho, "horizon": horizon, "tolerance": tolerance}
        if given := [name for name, value in settings.items() if value is not None]:
            raise ValueError(
                f"{given[0]} is a setting of the paper's method, which also needs a radius. Give "
                "one, or leave the settings out and let the data set them."
            )
        return _track_untuned(stream, shape, state, max_rank)

    step_size = choose_rate("step_size", step_size, horizon, -1 / 2)
    rho = 1.0 if rho is None and horizon is None else choose_rate("rho", rho, horizon, -1 / 3)
    check_range("forget_below", forget_below, 0, 0.5)
    rounds, batch = stream[0].shape
    learner: Any = state.learner if state else None
    played: Scalar = learner.count if state else np.int32(0)
    least = _least_rate(rho, played, rounds) if callable(rho) else rho
    memory = Memory(float(forget_below), dense_up_to=2**15)
    kept = None if is_traced(least) else memory.batches_for(float(least))
    if kept and kept * batch > 2**20 and not is_traced(played):  # those rounds may never come
        kept = min(kept, 2 ** math.ceil(math.log2(max(int(played) + rounds, 1))))
    if tolerance is None:
        exact = memory.is_dense(shape, kept, batch)
        tolerance = TOLERANCE if exact else max(TOLERANCE, forget_below)
    average = Average(rho, memory._replace(batches=kept))
    opt = frank_wolfe(NuclearBall(radius, tolerance), average, step_size)
    if state:
        result = run(opt, _squared_error, state.iterate, stream, state=learner)
    else:
        usual = max(shape) if math.prod(shape) <= DENSE_LIMIT else 64
        rank = usual if max_rank is None else check_count("max_rank", max_rank)
        result = _run_from_zero(opt, to_device(stream), shape, rank)
        report(result.first_bad_round, result.unconverged)
    state = TrackState(result.params, result.state)
    return Tracked(state, result.losses, result.first_bad_round, result.unconverged)


def _track_untuned(
    stream: tracker.Stream, shape: tuple[int, int], state: Any, max_rank: int | None
) -> Tracked:
    rank = min(_USUAL_RANK if max_rank is None else check_count("max_rank", max_rank), *shape)
    check_range("The number of entries", stream[0].size, 0, 2**31 - 1, remedy="Pass them in parts.")
    if not is_traced(stream) and working_dtype(stream[2]) == np.float32:
        _check_scale(stream[2], stream[3], is_first=not state)
    start = copy(state.learner) if state else _blank_tracker(shape, rank, working_dtype(stream[2]))
    result = _play(start, to_device(stream))
    if not is_traced(result) and (bad := int(result.first_bad_round)) >= 0:
        raise FloatingPointError(
            f"The loss of round {bad} (counted from 0) overflowed. Scale the values down."
        )
    return result


def _check_scale(values: Any, weights: Any, is_first: bool) -> None:
    """Raise if sums of these values' squares would leave the range of single precision."""
    used = values if weights is None else np.where(weights > 0, values, 0)
    size = max(np.fmax.reduce(used, None, initial=0), -float(np.fmin.reduce(used, None, initial=0)))
    if size > _SCALES[1] or (is_first and 0 < size < _SCALES[0]):
        raise ValueError(
            f"The largest value is {size:g}, outside {_SCALES[0]:g} to {_SCALES[1]:g}. Scale the "
            "values, or use float64."
        )


_blank_tracker = jax.jit(tracker.start, static_argnums=range(3))


@partial(compiled, donate_first=True)
def _play(start: tracker.Tracker, stream: tracker.Stream) -> Tracked:
    end, losses = tracker.play(start, stream)
    left, right = end.learned.factors
    iterate = LowRank.from_factors(left, right, left.shape[1])
    bad = jnp.append(~jnp.isfinite(losses), True).argmax().astype(jnp.int32)
    first_bad_round = jnp.where(bad == len(losses), -1, bad)
    return Tracked(TrackState(iterate, end), losses, first_bad_round, jnp.int32(0))


@compiled
def _run_from_zero(
    opt: optax.GradientTransformation, stream: PyTree, shape: tuple[int, int], max_rank: int
) -> Result:
    """Zeros that are made inside the compiled code need no copy."""
    start = LowRank.zeros(shape, max_rank, working_dtype(stream[2]))
    return run(opt, _squared_error, start, stream)


def _squared_error(x: LowRank, batch: tuple[jax.Array, ...]) -> jax.Array:
    rows, cols, values, weights = batch
    ignored = jnp.isnan(values) if weights is None else jnp.isnan(values) | (weights == 0)
    error = jnp.where(ignored, 0, x.entries(rows, cols) - values.astype(x.dtype))
    return dot(error if weights is None else weights.astype(x.dtype) * error, error)


@compiled
def _least_rate(rate: Rate, first: Scalar, rounds: int) -> jax.Array:
    counts = first + jnp.arange(rounds, dtype=jnp.int32)
    return jax.vmap(lambda count: rate_at(rate, count))(counts).min(initial=1)
