"""Dynamic and static regret, as intervals."""

import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ofwjax._checks import check_count, check_range
from ofwjax._compile import compiled
from ofwjax._scan import scan
from ofwjax._tree import PyTree, Scalar, cast_like, is_traced, real_like
from ofwjax.estimators import LossFn
from ofwjax.regret.arithmetic import rounding_error
from ofwjax.regret.losses import Losses, prepare, real_dtype
from ofwjax.regret.solver import Bracket, Solver, survey
from ofwjax.regret.walkers import Walker
from ofwjax.sets import Set

_POLISH = 1e-3  # a static comparator draws the whole curve, so it is solved for more closely


class Regret(NamedTuple):
    """Cumulative regret, as an interval. Leading axes are those of the losses.

    Attributes:
        lower, upper: The bounds after each round.
        tight: Whether the last interval's width is within the tolerance, relative to the regret.
        comparator_losses: The comparator's loss in each round; for `dynamic`, a lower bound on it.
    """

    lower: jax.Array
    upper: jax.Array
    tight: jax.Array
    comparator_losses: jax.Array


def dynamic(
    losses: jax.Array,
    loss_fn: LossFn,
    domain: Any,
    params: PyTree,
    stream: PyTree,
    *,
    comparators: Any = None,
    tolerance: Scalar = 0.01,
    max_steps: int = 3000,
    key: jax.Array | None = None,
) -> Regret:
    """An interval that holds the regret against each round's own minimiser.

    Each round's minimum is bracketed in turn, starting from the last minimiser. The interval holds
    for any convex loss, smooth or not, and allows for rounding. If it ends wider than `tolerance`,
    `tight` is False and, outside JAX transformations, there is a warning.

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

    >>> from ofwjax import sets
    >>> loss_fn = lambda x, target: jnp.sum((x - target) ** 2)
    >>> targets = jnp.array([[2.0], [-3.0]])  # the minima on [-1, 1] are 1 and 4
    >>> regret = dynamic(jnp.array([4.0, 9.0]), loss_fn, sets.Box(-1, 1), jnp.zeros(1), targets)
    >>> regret.lower.round(2), regret.upper.round(2)
    (Array([3., 8.], dtype=float32), Array([3., 8.], dtype=float32))
    """
    rounds = Losses(stream, key, loss_fn)
    if comparators is not None and not callable(comparators):
        _check_like(comparators, params, rounds.rounds)
    return _measure(_dynamic, losses, rounds, domain, params, comparators, tolerance, max_steps)


def static(
    losses: jax.Array,
    loss_fn: LossFn,
    domain: Any,
    params: PyTree,
    stream: PyTree,
    *,
    comparator: PyTree = None,
    tolerance: Scalar = 0.01,
    max_steps: int = 3000,
    key: jax.Array | None = None,
) -> Regret:
    """An interval that holds the regret against the best fixed point of the whole horizon.

    The last entry is certified as in `dynamic`. No gap can certify the earlier ones, since points
    that tie over the horizon can differ over a part of it. They are measured against the best
    point found, and widened on both sides by the last entry's width.

    The arguments are those of `dynamic`, but `comparator` is one point like the params, and each
    of the `max_steps` gradients reads the whole stream.

    >>> from ofwjax import sets
    >>> loss_fn = lambda x, target: jnp.sum((x - target) ** 2)
    >>> targets = jnp.array([[2.0], [-3.0]])  # the best point is -0.5, and loses 6.25 twice
    >>> regret = static(jnp.array([4.0, 9.0]), loss_fn, sets.Box(-1, 1), jnp.zeros(1), targets)
    >>> regret.upper.round(2)
    Array([-2.25,  0.5 ], dtype=float32)
    """
    if comparator is not None:
        _check_like(comparator, params)
    rounds = Losses(stream, key, loss_fn)
    return _measure(_static, losses, rounds, domain, params, comparator, tolerance, max_steps)


def _check_like(known: PyTree, params: PyTree, *leading: int) -> None:
    wanted = [(*leading, *jnp.shape(leaf)) for leaf in jax.tree.leaves(params)]
    given = [jnp.shape(leaf) for leaf in jax.tree.leaves(known)]
    structures = {jax.tree.structure(tree) for tree in (known, params)}
    if given != wanted or len(structures) > 1:
        raise ValueError(
            f"A comparator must be a pytree like the params, with shapes {wanted}; got {given}."
        )


def _measure(
    method: Any,
    losses: Any,
    rounds: Losses,
    domain: Any,
    params: PyTree,
    known: Any,
    tolerance: Scalar,
    max_steps: int,
) -> Regret:
    """Check the arguments, find the interval, and say what is wrong with it."""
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
    regret = method(losses, rounds, domain, params, known, 1.0 * tolerance, max_steps)
    if not is_traced(regret):
        _report(regret, tolerance, solved=known is None)
    return regret


def _report(regret: Regret, tolerance: Scalar, solved: bool) -> None:
    broken = np.isnan(regret.comparator_losses)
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


def _accumulate(terms: jax.Array, sign: int) -> jax.Array:
    """A bound on the running sums, from below (-1) or from above (+1)."""
    error = 16 * jnp.finfo(terms.dtype).eps * jnp.cumsum(jnp.abs(terms), -1)
    return jnp.cumsum(terms, -1) + sign * error


def _distance_from_zero(lower: jax.Array, upper: jax.Array) -> jax.Array:
    return jnp.maximum(jnp.maximum(lower, -upper), 0)


def _regret(lower: jax.Array, upper: jax.Array, theirs: jax.Array, tolerance: Scalar) -> Regret:
    low, high = lower[..., -1], upper[..., -1]
    return Regret(lower, upper, high - low <= tolerance * _distance_from_zero(low, high), theirs)


def _settle(bracket: Bracket, allowed: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The bounds in order. If they cross by more than rounding explains, nothing is known."""
    lower, upper = bracket.lower, bracket.upper
    refuted = lower - upper > allowed + 1000 * bracket.rounding
    spoil = jnp.where(jnp.isfinite(bracket.width), jnp.where(refuted, jnp.inf, 0), jnp.nan)
    return jnp.minimum(lower, upper) - spoil, jnp.maximum(lower, upper) + spoil


@compiled
def _dynamic(
    losses: jax.Array,
    rounds: Losses,
    domain: Set,
    params: PyTree,
    known: Any,
    tolerance: Scalar,
    max_steps: int,
) -> Regret:
    error = rounding_error(params, rounds.width(params))
    if known is None:
        best_losses = jnp.nanmin(losses.reshape(-1, rounds.rounds), axis=0)
        arguments = lax.stop_gradient((best_losses, domain, params, tolerance))
        least, most = _minima(rounds, *arguments, error, max_steps)
    else:

        def known_loss(_: None, t: jax.Array) -> tuple[None, jax.Array]:
            batch = rounds.batch(t)
            point = known(batch) if callable(known) else jax.tree.map(lambda a: a[t], known)
            _check_like(point, params)
            return None, rounds.value(cast_like(point, params), batch)

        _, values = scan(known_loss, None, jnp.arange(rounds.rounds, dtype=jnp.int32))
        least, most = values - error * jnp.abs(values), values + error * jnp.abs(values)
    return _regret(_accumulate(losses - most, -1), _accumulate(losses - least, 1), least, tolerance)


def _minima(
    rounds: Losses,
    losses: jax.Array,
    domain: Set,
    params: PyTree,
    tolerance: Scalar,
    error: float,
    max_steps: int,
) -> tuple[jax.Array, jax.Array]:
    """Bounds on each round's minimum.

    A round may use half of the width that its own regret earns. The rest is saved, and spread over
    the rounds to come, so that those with little regret need not be solved to the last digit.
    """
    home, reach = survey(domain, params)

    def solve_round(carry: tuple, row: tuple[jax.Array, jax.Array]) -> tuple[tuple, tuple]:
        (walker, length, saved), (t, loss) = carry, row
        batch = lax.stop_gradient(rounds.batch(t))

        def earned(bracket: Bracket) -> jax.Array:
            regret = loss - bracket.upper
            return 0.9 * tolerance * jnp.where(regret > 0, regret, 0)

        def allowed(bracket: Bracket) -> jax.Array:
            return earned(bracket) / 2 + jnp.maximum(saved, 0) / real_like(rounds.rounds - t, saved)

        linearise = lambda x: rounds.linearise(x, batch)  # noqa: E731
        solver = Solver(domain, home, reach, linearise, allowed, error, max_steps)
        search = solver.solve(walker, length)
        bracket = search.bracket
        left = jnp.nan_to_num(saved + earned(bracket) - bracket.width, posinf=0, neginf=0)
        return (search.walker, search.length, left), _settle(bracket, allowed(bracket))

    zero = jnp.zeros((), losses.dtype)
    numbers = jnp.arange(rounds.rounds, dtype=jnp.int32)
    return scan(solve_round, (Walker.start(domain, home), zero, zero), (numbers, losses))[1]


@compiled
def _static(
    losses: jax.Array,
    rounds: Losses,
    domain: Set,
    params: PyTree,
    known: PyTree,
    tolerance: Scalar,
    max_steps: int,
) -> Regret:
    error = rounding_error(params, rounds.width(params))
    if known is None:
        totals = lax.stop_gradient(losses).sum(-1)
        domain, params = lax.stop_gradient((domain, params))

        def allowed(bracket: Bracket) -> jax.Array:
            sizes = _distance_from_zero(totals - bracket.upper, totals - bracket.lower)
            return 0.9 * tolerance * jnp.where(jnp.isnan(sizes), jnp.inf, sizes).min()

        home, reach = survey(domain, params)
        solver = Solver(
            domain, home, reach, rounds.linearise_total, allowed, error, max_steps, _POLISH
        )
        bracket = solver.solve(Walker.start(domain, home), jnp.zeros((), losses.dtype)).bracket
        least, most = _settle(bracket, allowed(bracket))
        values = rounds.values(bracket.best)
        above = jnp.full_like(values, most - least)
        below = above.at[-1].set(jnp.where(jnp.isfinite(most), bracket.upper_rounding, most))
        # If the search failed, blame the rounds whose loss is not finite, or else all of them.
        finite = jnp.isfinite(values)
        theirs = jnp.where(finite & ~(finite.all() & jnp.isnan(most)), values, jnp.nan)
    else:
        theirs = values = rounds.values(cast_like(known, params))
        above = below = error * jnp.cumsum(jnp.abs(values))
    lower, upper = _accumulate(losses - values, -1), _accumulate(losses - values, 1)
    return _regret(lower - below, upper + above, theirs, tolerance)
