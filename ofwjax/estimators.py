"""Gradient estimators, for partial feedback.

An estimator is any function `estimator(loss_fn, params, batch, key) -> gradient`. The runners
record the true loss, and show the learner only the estimate. A bandit estimator returns a
`Queried` instead, and the runners record the loss of the points that it queried.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from ofwjax._checks import check_range, check_real
from ofwjax._compile import compiled
from ofwjax._tree import PyTree, Scalar, as_float, ravel, real_like, size, widen
from ofwjax.linalg import noise
from ofwjax.linalg.products import dot, matmul
from ofwjax.linalg.reductions import norm, unit
from ofwjax.sets import Domain, Set, as_set

type LossFn = Callable[[PyTree, PyTree], jax.Array]
type Estimator = Callable[[LossFn, PyTree, PyTree, jax.Array], PyTree]


MAX_BANDIT_SIZE = 4096


class Queried(NamedTuple):
    """An estimate of the gradient, and the mean loss of the points that were played to get it."""

    gradient: PyTree
    loss: jax.Array


def random_entries(fraction: Scalar) -> Estimator:
    """Return an unbiased estimator that keeps each gradient entry with probability `fraction`."""
    check_range("fraction", fraction, 0, 1, open_low=True)
    return Partial(_random_entries, fraction)


def _random_entries(
    fraction: Scalar, loss_fn: LossFn, params: PyTree, batch: PyTree, key: jax.Array
) -> PyTree:
    leaves, structure = jax.tree.flatten(jax.grad(loss_fn)(params, batch))
    fraction = as_float(fraction)
    weight = jnp.where((fraction > 0) & (fraction <= 1), 1 / fraction, jnp.nan)
    share = jnp.asarray(fraction, jnp.float32)
    seeds = jax.random.bits(key, (len(leaves),), jnp.uint32)
    sampled = [
        g * jnp.where(noise.uniform(seed, g.shape) < share, weight, 0).astype(g.dtype)
        for g, seed in zip(leaves, seeds, strict=True)
    ]
    return jax.tree.unflatten(structure, sampled)


def one_point(domain: Domain, params: PyTree, exploration: Scalar = 0.1) -> Estimator:
    """Return a bandit estimator that sees one value of the loss a round. See `two_point`.

    Its variance grows as the square of the loss over `exploration`, so it needs a small `rho`. It
    follows Flaxman, Kalai and McMahan (2005), <https://arxiv.org/abs/cs/0408007>.
    """
    return _bandit(_one_end, domain, params, exploration)


def two_point(domain: Domain, params: PyTree, exploration: Scalar = 0.01) -> Estimator:
    """Return a bandit estimator that sees two values of the loss a round, both in the domain.

    The oracle gives a chord across the domain for each of its dimensions. A round draws one chord,
    and plays the points that are the share `exploration` of the way from the params to its ends.
    So every query is feasible, on any set, even one with no interior. For a linear loss the
    estimate is unbiased along the domain, and for a smooth one its bias is of order `exploration`.
    It follows Agarwal, Dekel and Xiao (COLT 2010), with the chords in place of a ball.

    Args:
        domain: The learner's domain.
        params: Any point of it, with at most 4,096 entries.
        exploration: A number in (0, 1]. A sweep's grid may name it.

    >>> from ofwjax import sets
    >>> estimator = two_point(sets.Box(0.0, 1.0), jnp.zeros(1), exploration=0.5)
    >>> estimator(jnp.vdot, jnp.zeros(1), jnp.array([4.0]), jax.random.key(0))
    Queried(gradient=Array([4.], dtype=float32), loss=Array(1., dtype=float32))
    """
    return _bandit(_both_ends, domain, params, exploration)


class _Chords(NamedTuple):
    """The ends (chord, 2, entries) of the first `count` chords, and their dual basis."""

    ends: jax.Array
    duals: jax.Array
    count: jax.Array  # type: ignore[assignment]


def _bandit(query: Callable, domain: Domain, params: PyTree, exploration: Scalar) -> Estimator:
    check_range("exploration", exploration, 0, 1, open_low=True)
    check_real("A bandit estimator", params)
    if size(params) > MAX_BANDIT_SIZE:
        raise ValueError(f"A bandit takes up to {MAX_BANDIT_SIZE} entries, got {size(params)}.")
    return Partial(query, _find_chords(as_set(domain), widen(params)), exploration=exploration)


@compiled
def _find_chords(domain: Set, params: PyTree) -> _Chords:
    """Take each chord across the directions that the earlier ones leave (Kumar and Yildirim)."""
    vector, unravel = ravel(params)
    rounding = 1000 * jnp.finfo(vector.dtype).eps

    def add_chord(rest: jax.Array, _: None) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        across = unit(rest[jnp.argmax(rest.diagonal())])
        ends = jnp.stack([ravel(domain.lmo(unravel(sign * across)))[0] for sign in (-1, 1)])
        is_wide = dot(across, ends[0] - ends[1]) > rounding * dot(
            abs(across), abs(ends).sum(0)
        ) + 1e-4 * norm(ends[0] - ends[1])
        done = jnp.where(is_wide, unit(matmul(rest, ends[0] - ends[1])), across)
        return rest - jnp.outer(done, done), (ends, is_wide)

    ends, is_wide = lax.scan(
        add_chord, jnp.eye(len(vector), dtype=vector.dtype), length=len(vector)
    )[1]
    order = jnp.argsort(~is_wide, stable=True)
    ends, is_wide = ends[order], is_wide[order]
    chords = jnp.where(is_wide[:, None], ends[:, 0] - ends[:, 1], 0)
    lengths = jnp.where(is_wide, jax.vmap(norm)(chords), 1)[:, None]
    duals = jnp.linalg.pinv(chords / lengths, rtol=1e-5).T / lengths
    return _Chords(ends, duals, jnp.maximum(is_wide.sum(dtype=jnp.int32), 1))


def _queries(
    chords: _Chords, loss_fn: LossFn, params: PyTree, batch: PyTree, key: jax.Array, share: Scalar
) -> tuple[Callable[[Scalar], jax.Array], Callable[[jax.Array], PyTree]]:
    """Draw a chord. Return the loss toward either end, and the gradient for their difference."""
    (x, unravel), index = ravel(params), jax.random.randint(key, (), 0, chords.count, jnp.int32)
    share = real_like(share, x)
    share = jnp.where((share > 0) & (share <= 1), share, jnp.nan)
    dual = chords.duals[index] * (real_like(chords.count, x) / share)
    return (
        lambda end: loss_fn(unravel(x + share * (chords.ends[index, end] - x)), batch),
        lambda rise: unravel(real_like(rise, x) * dual),
    )


def _both_ends(
    chords: _Chords,
    loss_fn: LossFn,
    params: PyTree,
    batch: PyTree,
    key: Any,
    *,
    exploration: Scalar,
) -> Queried:
    toward, gradient = _queries(chords, loss_fn, params, batch, key, exploration)
    first, second = toward(0), toward(1)
    return Queried(gradient(first - second), (first + second) / 2)


def _one_end(
    chords: _Chords,
    loss_fn: LossFn,
    params: PyTree,
    batch: PyTree,
    key: Any,
    *,
    exploration: Scalar,
) -> Queried:
    key, coin = jax.random.split(key)
    toward, gradient = _queries(chords, loss_fn, params, batch, key, exploration)
    loss = toward(end := jax.random.randint(coin, (), 0, 2, jnp.int32))
    return Queried(gradient(jnp.where(end == 0, 2 * loss, -2 * loss)), loss)
