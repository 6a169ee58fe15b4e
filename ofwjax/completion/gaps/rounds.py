"""The filler's round: estimate a block of rows, then learn from it.

The rows of a block share their models, so they are estimated together. Each estimate still depends
only on its own row and on earlier ones.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ofwjax._scan import only_if, scan
from ofwjax._tree import padded
from ofwjax.completion.gaps import blend, history, loadings, season
from ofwjax.completion.gaps.blend import LAGS, Blend
from ofwjax.completion.gaps.history import History
from ofwjax.completion.gaps.loadings import Loadings

BLOCK = 32
WINDOW = 1024  # the latest rows, which the factors and the season are fitted to


class State(NamedTuple):
    """All that the filler has learned.

    Attributes:
        window, scores: The latest rows and their scores, with row t at `t % WINDOW`.
        histories: The stacked `History` after each row of the last block.
    """

    window: jax.Array
    scores: jax.Array
    loadings: Loadings
    period: jax.Array
    histories: jax.Array
    blend: Blend
    rounds: jax.Array
    next_refit: jax.Array
    next_solve: jax.Array


def start(series: int, max_rank: int) -> State:
    """Return the state before the first row."""

    def zeros(*shape: int) -> jax.Array:
        return jnp.zeros(shape, jnp.float32)

    model = Loadings(zeros(series), zeros(series), zeros(max_rank, series), zeros(series) + 1)
    window, scores, zero = zeros(WINDOW, series) + jnp.nan, zeros(WINDOW, max_rank), jnp.int32(0)
    histories = zeros(BLOCK, len(History._fields), series)
    return State(window, scores, model, zero, histories, Blend.start(series), zero, zero, zero)


class _Estimates(NamedTuple):
    blended: jax.Array
    common: jax.Array
    seasonal: jax.Array
    scores: jax.Array
    histories: jax.Array  # of the last block and of this one


def _estimate(state: State, rows: jax.Array) -> _Estimates:
    common, scores = loadings.estimate(state.loadings, rows)
    seasonal = season.estimate(state.window, state.period, state.rounds, BLOCK)
    following = history.follow(state.histories[-1], rows, common, seasonal)
    histories = jnp.concatenate([state.histories, following])
    past = History(*_before(histories, 1).swapaxes(0, 1))
    blended = blend.predict(state.blend, past, common, seasonal)
    return _Estimates(blended, common, seasonal, scores, histories)


def _before(histories: jax.Array, lag: int) -> jax.Array:
    return histories[BLOCK - lag : -lag]


def _learn(state: State, rows: jax.Array, estimates: _Estimates) -> State:
    _, common, seasonal, scores, histories = estimates
    rounds, place = state.rounds + BLOCK, state.rounds % WINDOW
    past = History(*jnp.stack([_before(histories, lag) for lag in LAGS], 2).swapaxes(0, 1))
    # A series that stays silent would leave the window, so its estimates stand in for it.
    kept = jnp.where(
        History(*histories[-1]).gap[None] > WINDOW // 2,
        jnp.where(jnp.isnan(rows), common, rows),
        rows,
    )
    return state._replace(
        window=lax.dynamic_update_slice_in_dim(state.window, kept, place, 0),
        scores=lax.dynamic_update_slice_in_dim(state.scores, scores, place, 0),
        histories=histories[BLOCK:],
        blend=blend.learn(state.blend, past, common, seasonal, rows, rounds),
        rounds=rounds,
    )


def _refit(state: State) -> State:
    miss = History(*state.histories[-1]).miss

    def fit(size: int) -> tuple[Loadings, jax.Array, jax.Array]:
        rows, scores = state.window[:size], state.scores[:size]
        model, scores, values = loadings.refit(state.loadings, rows, scores, miss, state.rounds)
        return model, padded(scores, state.scores.shape), season.find_period(values, state.rounds)

    # Half of the refits, and most calls of the oracle, come while the window is nearly empty.
    early = WINDOW // 4
    model, scores, period = lax.cond(state.rounds <= early, lambda: fit(early), lambda: fit(WINDOW))
    next_refit = state.rounds + jnp.minimum(state.rounds // 2, WINDOW // 3)
    return state._replace(scores=scores, loadings=model, period=period, next_refit=next_refit)


def _solve(state: State) -> State:
    next_solve = state.rounds + jnp.minimum(state.rounds // 8, WINDOW // 8)
    return state._replace(blend=blend.solve(state.blend), next_solve=next_solve)


def play(state: State, blocks: jax.Array, rows: jax.Array) -> tuple[State, jax.Array]:
    """Estimate the first `rows` rows of these blocks, and learn from each block that is whole."""

    def play_block(state: State, inputs: tuple[jax.Array, jax.Array]) -> tuple[State, jax.Array]:
        block, is_whole = inputs
        estimates = _estimate(state, block)
        state = only_if(is_whole, lambda state: _learn(state, block, estimates), state)
        state = only_if(is_whole & (state.rounds >= state.next_refit), _refit, state)
        state = only_if(is_whole & (state.rounds >= state.next_solve), _solve, state)
        return state, estimates.blended

    whole = jnp.arange(len(blocks), dtype=jnp.int32) < rows // BLOCK
    return scan(play_block, state, (blocks, whole), -(-rows // BLOCK))
