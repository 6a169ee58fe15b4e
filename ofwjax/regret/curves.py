"""Dynamic, static and interval regret: the public functions, which check and warn."""

import warnings
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ofwjax._checks import check_count, check_range
from ofwjax._tree import PyTree, Scalar, is_traced
from ofwjax.estimators import LossFn
from ofwjax.regret.intervals import (
    Regret,
    check_comparator,
    dynamic_interval,
    static_interval,
)
from ofwjax.regret.losses import Losses, prepare, real_dtype
from ofwjax.regret.windows import window_intervals
from ofwjax.runners.numbering import recall_first_round
from ofwjax.runners.rounds import Generated
from ofwjax.sets import Domain


def dynamic(
    losses: ArrayLike,
    loss_fn: LossFn,
    domain: Domain,
    params: PyTree,
    stream: PyTree,
    *,
    comparators: Callable[[PyTree], PyTree] | PyTree | None = None,
    tolerance: Scalar = 0.01,
    max_steps: int = 3000,
    key: jax.Array | None = None,
    first_round: Scalar | None = None,
) -> Regret:
    """An interval that holds the regret against each round's own minimiser.

    Each round's minimum is bracketed in turn, starting from the last minimiser. The interval holds
    for any convex loss, smooth or not, and allows for rounding. If it ends wider than `tolerance`,
    `tight` is False and, outside JAX transformations, there is a warning. A linear loss takes one
    oracle call a round.

    Args:
        losses: The losses suffered, with rounds on the last axis. Any leading axes, such as those
            of a sweep, share one search for the comparators.
        loss_fn: `loss_fn(params, batch)`, convex in the params.
        domain: A set, or a pytree of sets. An oracle of your own must be exact.
        params: Any feasible point.
        stream: The stream that `run` was given.
        comparators: The minimisers, if they are known: a pytree like the params with a leading
            axis of rounds, or a function of the batch. They are taken on trust.
        tolerance: The width to aim for, as a share of the regret.
        max_steps: The most gradients to spend on one round.
        key: The key that `run` was given, if the stream is generated.
        first_round: The number of a generated stream's first round. By default it is the one at
            which a direct call of `run` began these losses, or else 0.

    Returns:
        A `Regret`, with lower and upper bounds on the cumulative regret after each round.

    >>> from ofwjax import sets
    >>> loss_fn = lambda x, target: jnp.sum((x - target) ** 2)
    >>> targets = jnp.array([[2.0], [-3.0]])  # the minima on [-1, 1] are 1 and 4
    >>> regret = dynamic(jnp.array([4.0, 9.0]), loss_fn, sets.Box(-1, 1), jnp.zeros(1), targets)
    >>> regret.lower.round(2), regret.upper.round(2)
    (Array([3., 8.], dtype=float32), Array([3., 8.], dtype=float32))
    """
    rounds = _rounds_of(losses, stream, key, first_round, loss_fn)
    if comparators is not None and not callable(comparators):
        check_comparator(comparators, params, rounds.rounds)
    return _measure(
        dynamic_interval, losses, rounds, domain, params, comparators, tolerance, max_steps
    )


def static(
    losses: ArrayLike,
    loss_fn: LossFn,
    domain: Domain,
    params: PyTree,
    stream: PyTree,
    *,
    comparator: PyTree = None,
    tolerance: Scalar = 0.01,
    max_steps: int = 3000,
    key: jax.Array | None = None,
    first_round: Scalar | None = None,
) -> Regret:
    """An interval that holds the regret against the best fixed point of the whole horizon.

    The last entry is certified as in `dynamic`. No gap can certify the earlier ones, since points
    that tie over the horizon can differ over a part of it. They are measured against the best
    point found, and widened on both sides by the last entry's width.

    The arguments are those of `dynamic`, but `comparator` is one point like the params, and each
    of the `max_steps` gradients reads the whole stream.

    Returns:
        A `Regret`, with lower and upper bounds on the cumulative regret after each round.

    >>> from ofwjax import sets
    >>> loss_fn = lambda x, target: jnp.sum((x - target) ** 2)
    >>> targets = jnp.array([[2.0], [-3.0]])  # the best point is -0.5, and loses 6.25 twice
    >>> regret = static(jnp.array([4.0, 9.0]), loss_fn, sets.Box(-1, 1), jnp.zeros(1), targets)
    >>> regret.upper.round(2)
    Array([-2.25,  0.5 ], dtype=float32)
    """
    if comparator is not None:
        check_comparator(comparator, params)
    rounds = _rounds_of(losses, stream, key, first_round, loss_fn)
    return _measure(
        static_interval, losses, rounds, domain, params, comparator, tolerance, max_steps
    )


def interval(
    losses: ArrayLike,
    loss_fn: LossFn,
    domain: Domain,
    params: PyTree,
    stream: PyTree,
    *,
    length: int,
    tolerance: Scalar = 0.01,
    max_steps: int = 3000,
    key: jax.Array | None = None,
    first_round: Scalar | None = None,
) -> Regret:
    """Bounds on the static regret of every window of `length` consecutive rounds.

    Each window is measured against its own best fixed point, and certified as in `dynamic`. The
    largest of these regrets is the adaptive regret at that length. The other arguments are those
    of `dynamic`, but `tolerance` is a share of the largest regret in size, and each of a window's
    `max_steps` gradients reads all its rounds.

    Returns:
        A `Regret` whose entry k is for the rounds from k to `k + length - 1`. Its
        `comparator_losses` bound each window's least total loss from below.

    >>> from ofwjax import sets
    >>> costs = jnp.array([[1.0], [1.0], [-1.0]])  # the best points of two rounds lose -2 and 0
    >>> regret = interval(jnp.ones(3), jnp.vdot, sets.Box(-1, 1), jnp.zeros(1), costs, length=2)
    >>> regret.upper.round(2)
    Array([4., 2.], dtype=float32)
    """
    rounds = _rounds_of(losses, stream, key, first_round, loss_fn)
    if check_count("length", length) > rounds.rounds:
        raise ValueError(f"length must be at most the {rounds.rounds} rounds, got {length}.")
    windows = partial(window_intervals, length=int(length))
    return _measure(windows, losses, rounds, domain, params, None, tolerance, max_steps)


def _rounds_of(
    losses: ArrayLike,
    stream: PyTree,
    key: jax.Array | None,
    first_round: Scalar | None,
    loss_fn: LossFn,
) -> Losses:
    if first_round is None and isinstance(stream, Generated):
        first_round = recall_first_round(jnp.asarray(losses))
    return Losses(stream, key, first_round, loss_fn)


def _measure(
    interval_fn: Callable[..., Regret],
    losses: ArrayLike,
    rounds: Losses,
    domain: Domain,
    params: PyTree,
    comparator: Callable[[PyTree], PyTree] | PyTree | None,
    tolerance: Scalar,
    max_steps: int,
) -> Regret:
    """Check the arguments, find the interval, and warn if it is too wide."""
    check_range("tolerance", tolerance, 0, 1, remedy="It is a share of the regret.")
    domain, params = prepare(domain, params)
    losses = jnp.asarray(losses, real_dtype(params))
    if losses.shape[-1:] != (rounds.rounds,):
        raise ValueError(
            f"losses needs one entry for each of the stream's {rounds.rounds} rounds on its last "
            f"axis, got shape {losses.shape}."
        )
    if not rounds.rounds:
        return Regret(losses, losses, jnp.ones(losses.shape[:-1], bool), jnp.zeros(0, losses.dtype))
    max_steps = check_count("max_steps", max_steps)
    regret = interval_fn(losses, rounds, domain, params, comparator, 1.0 * tolerance, max_steps)
    if not is_traced(regret):
        _report(regret, tolerance, solved=comparator is None)
    return regret


def _report(regret: Regret, tolerance: Scalar, solved: bool) -> None:
    broken = np.isnan(np.asarray(regret.comparator_losses))
    if broken.any():
        raise FloatingPointError(
            f"The loss of round {broken.argmax()} (counted from 0) or its gradient is not finite "
            "at the points tried. Check that round's batch, and pass params well inside the domain."
        )
    lower, upper = np.asarray(regret.lower)[..., -1], np.asarray(regret.upper)[..., -1]
    loose = ~np.asarray(regret.tight) & ~np.isnan(lower)  # a sweep has flagged its own bad points
    if solved and loose.any():
        low, high = lower[loose].flat[0], upper[loose].flat[0]
        cause = (
            "The loss is not convex, or the oracle is not exact."
            if np.isneginf(low)
            else "Raise max_steps, or use float64 if the regret is near the losses' rounding error."
        )
        warnings.warn(
            f"The regret is in [{low:.6g}, {high:.6g}], which is wider than {100 * tolerance:g}% "
            f"of it. {cause}",
            stacklevel=4,
        )
