"""The rating model's round: predict a batch, then learn from it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ofwjax.completion.replay import (
    RANK,
    Fit,
    Items,
    Latent,
    Users,
    learn_latent,
    learn_offsets,
    learn_tastes,
)
from ofwjax.linalg.factors import add, take
from ofwjax.linalg.products import matmul
from ofwjax.linalg.small_systems import solve_each

_MOOD_DECAYS = (0.9, 0.98)  # for each rating by the same user
_BLEND_RIDGE = 20.0
_BLEND_WINDOW = 100_000  # ratings
# The blend starts as the plain model: offsets, tastes and the low-rank residual.
_BLEND_PRIOR = (1.0, 1.0, 1.0, 1.0, 0.5, 0.5) + (0.0,) * 10


class State(NamedTuple):
    """What the model has learned, with users and items as row numbers."""

    fit: Fit
    moods: jax.Array  # (users, 2, decays): decayed sums of a user's residuals, and of ones
    blend: jax.Array  # the normal equations [F'F, F'y] of the blend of the features
    limits: jax.Array  # the lowest and highest rating so far
    mean: jax.Array
    seen: jax.Array


def blank_state(rows: int, first_guess: float) -> State:
    """A model that knows nothing, in NumPy arrays, with room for so many users and items."""

    def full(*shape: int, value: Any = 0) -> Any:
        return np.full(shape, value, np.float32)

    latent, mean, one = Latent(*[full(rows, RANK)] * 3), full(value=first_guess), full(value=1)
    users = Users(full(rows, 3, 3), full(rows, 3), full(rows), latent)
    items = Items(full(rows), full(rows), full(rows), latent)
    return State(
        Fit(users, items, mean, one, one, full(), full(), full(2, value=1), full()),
        full(rows, 2, len(_MOOD_DECAYS)),
        full(len(_BLEND_PRIOR), len(_BLEND_PRIOR) + 1),
        full(2, value=[np.inf, -np.inf]),
        mean,
        full(),
    )


def _features(state: State, users: jax.Array, items: jax.Array) -> jax.Array:
    """What the blend weighs, one row for each pair. The first two are the plain offsets."""
    fit = state.fit
    ones, offset, popularity = fit.traits(items).T
    bias, contrast, mainstream = fit.tastes(users).T
    left, right = take(fit.users.latent.factors, users), take(fit.items.latent.factors, items)
    experience = take(fit.users.gram, users)[:, 0, 0]
    moods = take(state.moods, users)
    features = [
        bias,
        offset,
        contrast * offset,
        mainstream * popularity,
        (left * right).sum(-1),
        fit.users.latent.refitted(users, right, fit.ridges[0]),
        fit.items.latent.refitted(items, left, fit.ridges[1]),
        *(moods[:, 0] / (moods[:, 1] + 3)).T,
        ones,
        popularity / 3,
        jnp.log1p(experience) / 5 - 1,
        (experience == 0).astype(jnp.float32),
        (take(fit.items.counts, items) == 0).astype(jnp.float32),
        offset * (lax.rsqrt(fit.reliability(users)) - 1),
        offset * bias,
    ]
    return jnp.stack(features, -1)


def _predictions(state: State, features: jax.Array) -> jax.Array:
    """The model's prediction, the offsets' alone and the mean's, along the first axis."""
    prior = jnp.float32(_BLEND_PRIOR)
    gram = state.blend[:, :-1] + _BLEND_RIDGE * jnp.eye(len(prior), dtype=jnp.float32)
    blend = solve_each(gram, (state.blend[:, -1] + _BLEND_RIDGE * prior)[:, None])[:, 0]
    standard = jnp.stack([matmul(features, blend), features[:, 0] + features[:, 1]])
    ratings = jnp.clip(state.fit.mean + state.fit.scale * standard, *state.limits)
    means = jnp.broadcast_to(state.mean, (3, len(features)))
    return jnp.where(state.seen > 0, means.at[:2].set(ratings), means)


def predict(state: State, users: jax.Array, items: jax.Array) -> jax.Array:
    """The three predictions of each rating."""
    return _predictions(state, _features(state, users, items))


def _learn(
    state: State,
    features: jax.Array,
    users: jax.Array,
    items: jax.Array,
    ratings: jax.Array,
    used: jax.Array,
) -> State:
    fit, live = state.fit, used.astype(jnp.float32)
    target, count = fit.standardised(ratings), live.sum()
    started = (state.seen > 0).astype(jnp.float32)
    # A newcomer's first batch says more about the newcomer than about the features.
    experience = take(fit.users.gram, users)[:, 0, 0]
    trust = live * fit.reliability(users) * (experience + 0.6) / (experience + 2) * started
    equations = matmul(features.T * trust[None], jnp.column_stack([features, target]))
    blend = state.blend * jnp.exp(-count / _BLEND_WINDOW) + equations

    traits = fit.traits(items)
    fit = fit._replace(users=learn_tastes(fit.users, users, traits, target, live))
    impersonal = target - (fit.tastes(users) * traits).sum(-1)
    residual = live * (impersonal - traits[:, 1])
    fit = fit._replace(users=fit.users._replace(errors=add(fit.users.errors, users, residual**2)))
    own = impersonal - fit.popularity_effect * traits[:, 2]
    table = learn_offsets(fit.items, items, own, live * fit.reliability(users))
    fit = fit._replace(items=table._replace(counts=add(table.counts, items, live)))

    seen, (low, high) = state.seen + count, state.limits
    return State(
        learn_latent(fit, users, items, residual, live),
        _updated_moods(state.moods, users, residual * started, used),
        blend,
        jnp.stack([ratings.min(where=used, initial=low), ratings.max(where=used, initial=high)]),
        state.mean + (live * (ratings - state.mean)).sum() / seen,
        seen,
    )


def _updated_moods(
    moods: jax.Array, users: jax.Array, residual: jax.Array, used: jax.Array
) -> jax.Array:
    """Decay each user's sums once for each of their ratings, in order, and add those ratings."""
    order = jnp.argsort(jnp.where(used, users, len(moods)), stable=True)
    users, residual, used = users[order], residual[order], used[order]
    position = jnp.arange(len(users))
    is_last = jnp.append((users[1:] != users[:-1]) | ~used[1:], True)
    later = lax.cummin(jnp.where(is_last, position, len(users)), reverse=True) - position
    decays = jnp.where(used[:, None, None], jnp.float32(_MOOD_DECAYS)[None, None], 1)
    weights = decays ** later.astype(jnp.float32)[:, None, None]
    terms = jnp.stack([residual, used.astype(jnp.float32)], -1)[:, :, None] * weights
    return add(moods.at[users].multiply(decays), users, terms)


def play(state: State, batch: tuple[jax.Array, ...]) -> tuple[State, jax.Array]:
    """Predict and then learn a batch of (users, items, ratings, used)."""
    features = _features(state, *batch[:2])
    return _learn(state, features, *batch), _predictions(state, features)
