"""Track a drifting matrix with nothing to tune: filter every batch, and refit now and then.

A refit gives the latest entries to the low-rank learner, which adds the components that are
missing. While the rank is growing, it also fits all of them afresh.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from ofwjax._scan import only_if, slice_at
from ofwjax.completion import kalman, learner
from ofwjax.completion.clock import Clock
from ofwjax.completion.kalman import Filter
from ofwjax.completion.learner import Fit, column_means, ratio
from ofwjax.completion.observed import BLOCK, Scattered, at_rank, rank_of
from ofwjax.linalg.factors import Factors, take
from ofwjax.linalg.products import dot

_KEPT_PER_LINE = 48  # entries in memory, for each row and each column
_KEPT_RANGE = (2**14, 2**23)
_SWEEPS = 3

type Batch = tuple[jax.Array, ...]  # rows, cols, values and weights
type Stream = tuple[jax.Array, jax.Array, jax.Array, jax.Array | None]


class Learned(NamedTuple):
    """What the rounds change.

    Attributes:
        filters: Of the rows' factor and of the columns'.
        counts: The weight that each row and each column has had so far.
    """

    filters: tuple[Filter, ...]
    counts: tuple[jax.Array, jax.Array]
    clock: Clock

    @property
    def shape(self) -> tuple[int, int]:
        """The matrix's."""
        return len(self.counts[0]), len(self.counts[1])

    @property
    def factors(self) -> Factors:
        """The matrix that the next round plays."""
        return Factors(self.filters[0].factor, self.filters[1].factor)


class Tracker(NamedTuple):
    """The state of `track` when it is given no radius. Its memory has the newest entry first."""

    learned: Learned
    memory: Batch


def start(shape: tuple[int, int], max_rank: int, dtype: DTypeLike) -> Tracker:
    """Return a tracker of the zero matrix."""

    def zeros(*shape: int) -> jax.Array:
        return jnp.zeros(shape, dtype)

    def blank(size: int) -> Filter:
        return Filter(*[zeros(size, max_rank)] * 3, *[zeros(max_rank)] * 3)

    kept = sorted([_KEPT_PER_LINE * sum(shape), *_KEPT_RANGE])[1] // BLOCK * BLOCK
    index, (height, width) = jnp.zeros(kept, jnp.int32), shape
    memory = index, index, zeros(kept), zeros(kept)
    filters, counts = (blank(height), blank(width)), (zeros(height), zeros(width))
    return Tracker(Learned(filters, counts, Clock.start(dtype)), memory)


def play(state: Tracker, stream: Stream) -> tuple[Tracker, jax.Array]:
    """Play each batch of the stream. Return the state after them, and each one's loss."""
    dtype, rounds = state.memory[2].dtype, len(stream[0])
    learned, losses = state.learned, jnp.zeros(rounds, dtype)
    if not rounds:
        return state, losses

    def play_round(loop: tuple[Learned, jax.Array, jax.Array]) -> tuple:
        learned, t, losses = loop
        learned, loss = _play_round(learned, _as_batch(slice_at(stream, t), dtype))
        return learned, t + 1, losses.at[t].set(loss)

    def play_and_refit(loop: tuple[Learned, jax.Array, jax.Array]) -> tuple:
        def until_due(filters: tuple[Filter, ...]) -> tuple:
            return lax.while_loop(
                lambda loop: (loop[1] < rounds) & ~loop[0].clock.is_due,
                play_round,
                (loop[0]._replace(filters=filters), *loop[1:]),
            )

        learned, t, losses = at_rank(until_due, loop[0].filters, rank_of(loop[0].factors.right))
        refit = lambda learned: _refit(learned, _latest(state.memory, stream, t))  # noqa: E731
        return only_if(learned.clock.is_due, refit, learned), t, losses

    first = learned, jnp.int32(0), losses
    learned, t, losses = lax.while_loop(lambda loop: loop[1] < rounds, play_and_refit, first)
    return Tracker(learned, _latest(state.memory, stream, t)), losses


def _as_batch(entries: Stream, dtype: DTypeLike) -> Batch:
    """Return the entries with a weight for each, and with zeros for those that are not observed."""
    rows, cols, values, weights = entries
    weights = jnp.where(jnp.isnan(values), 0, 1 if weights is None else weights).astype(dtype)
    return rows, cols, jnp.where(weights > 0, values.astype(dtype), 0), weights


def _latest(memory: Batch, stream: Stream, played: jax.Array) -> Batch:
    """Return the memory after so many rounds of the stream. No round has to write to it."""
    places = played * stream[0].shape[1] - 1 - jnp.arange(len(memory[0]), dtype=jnp.int32)
    new = jax.tree.map(lambda x: take(x.ravel(), jnp.maximum(places, 0)), stream)
    return tuple(
        jnp.where(places >= 0, x, take(old, jnp.maximum(-1 - places, 0)))
        for x, old in zip(_as_batch(new, memory[2].dtype), memory, strict=True)
    )


def _play_round(state: Learned, batch: Batch) -> tuple[Learned, jax.Array]:
    size, factors, shape = len(batch[0]), state.factors, state.shape
    blocks = -(-size // BLOCK)
    rows, cols, values, weights = (
        jnp.pad(x, (0, -size % blocks)).reshape(blocks, -1) for x in batch
    )
    data = Scattered(weights, rows, cols, jnp.int32(blocks), shape, skips_unused=False)
    residual = values - data.entries(factors)
    errors = weights * residual**2
    news = [
        kalman.Innovation(
            data.sums(weights * residual, axis, factors[1 - axis]),
            data.counts[axis],
            data.sums(errors, axis),
        )
        for axis in (0, 1)
    ]
    counts = state.counts[0] + news[0].weights, state.counts[1] + news[1].weights
    squares = [column_means(f**2, count) for f, count in zip(factors, counts, strict=True)]
    energy = dot(*squares) * ratio(data.counts[0].sum(), data.size)
    clock, jump = state.clock.after_batch(errors.ravel()[:size], data.size, energy)
    # After a jump, the estimates are as doubtful as it takes to explain the new loss.
    doubt = jnp.minimum(ratio(jump, 2 * energy), 1)
    filters, gains = [], []
    for axis, old in enumerate(state.filters):
        old = old._replace(variance=old.variance + doubt * squares[axis][None])
        scaled = kalman.Innovation(*(x * ratio(1, clock.recent) for x in news[axis]))
        new, gain = kalman.update(old, scaled, counts[axis], squares[axis], squares[1 - axis])
        filters.append(new)
        gains.append(gain)

    gain = ratio((gains[0] + gains[1]).sum(), 2 * jnp.sign(squares[0]).sum())
    clock = clock._replace(horizon=jnp.where(gain > 0, ratio(size, gain), clock.horizon))
    return Learned(tuple(filters), counts, clock), errors.sum()


def _refit(state: Learned, memory: Batch) -> Learned:
    clock, kept = state.clock, len(memory[0])
    size = jnp.minimum(jnp.fmin(clock.age, 2 * clock.horizon), kept).astype(jnp.int32)
    ages = jnp.arange(kept, dtype=jnp.int32).reshape(-1, BLOCK)
    rows, cols, values, weights = (x.reshape(ages.shape) for x in memory)
    data = Scattered(jnp.where(ages < size, weights, 0), rows, cols, -(-size // BLOCK), state.shape)

    old_rank = rank_of(state.factors.right)
    fit = learner.grow(Fit(state.factors, values - data.entries(state.factors)), data, clock.refits)
    rank = rank_of(fit.factors.right)
    # Where the filters know more than the memory holds, a fit to the memory would lose that.
    covered = jnp.minimum(clock.age, clock.horizon) <= 2 * kept
    afresh = covered & ((rank > old_rank) | clock.growing)
    fit = only_if(afresh, lambda fit: learner.correct(fit, data, _SWEEPS), fit)

    noise = learner.noise_of(data, fit.residual)
    filters = _restarted(state, fit.factors, data, noise, jnp.where(afresh, 0, old_rank))
    maps, _ = learner.balance(fit.factors, state.counts, noise)
    clock = clock.after_refit(rank > old_rank, rank == 0, kept)
    return state._replace(
        filters=tuple(map(Filter.mapped, filters, maps, strict=True)), clock=clock
    )


def _restarted(
    state: Learned, factors: Factors, data: Scattered, noise: jax.Array, first: jax.Array
) -> list[Filter]:
    """Return the filters, with the components from `first` on known from `data` alone."""
    counts, size = data.counts, data.size
    squares = [column_means(f**2, count) for f, count in zip(factors, counts, strict=True)]
    # A fit hides some of the noise, by the share of the entries that its parameters could match.
    rank = rank_of(factors.right).astype(noise.dtype)
    fitted = sum(jnp.minimum(count * ratio(size, count.sum()), rank).sum() for count in counts)
    noise = noise / jnp.maximum(1 - ratio(fitted, size), 0.3)
    strengths = jnp.sqrt(squares[0]) * jnp.sqrt(squares[1])
    prior = ratio(1, learner.unshrunk(strengths, learner.least_strength(counts, noise)))
    restart = jnp.arange(len(strengths), dtype=first.dtype) >= first

    filters = []
    for axis, old in enumerate(state.filters):
        precision = counts[axis][:, None] * squares[1 - axis][None] + noise * prior[None]
        variance = jnp.where(strengths[None] > 0, ratio(noise, precision), 0)
        new = Filter.start(
            factors[axis], variance, counts[axis], jnp.maximum(size / state.clock.batch, 1)
        )
        learned = jnp.where(old.drift > 0, old.drift, column_means(old.drift, jnp.sign(old.drift)))
        new = new._replace(drift=jnp.maximum(new.drift, learned))
        choose = lambda a, b: jnp.where(jnp.broadcast_to(restart, a.shape), a, b)  # noqa: E731
        filters.append(jax.tree.map(choose, new, old))
    return filters
