"""From the brackets on a comparator's losses to an interval that holds the regret."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ofwjax._compile import compiled, constant
from ofwjax._scan import scan
from ofwjax._tree import PyTree, Scalar, cast_like, real_like
from ofwjax.corrective.active_set import ActiveSet
from ofwjax.regret.losses import Linearisation, Losses
from ofwjax.regret.rounding import rounding_error
from ofwjax.regret.solver import SLOTS, Bracket, Solver, linear_minimum, start_and_extent
from ofwjax.sets import Set

# Every entry of a static regret curve depends on the one comparator, so it is found more precisely.
_POLISH = 1e-3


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


@compiled
def dynamic_interval(
    losses: jax.Array,
    rounds: Losses,
    domain: Set,
    params: PyTree,
    comparator: Callable[[PyTree], PyTree] | PyTree | None,
    tolerance: Scalar,
    max_steps: int,
) -> Regret:
    """`dynamic`, on checked arguments."""
    error = rounding_error(params, rounds.width(params))
    if comparator is None and rounds.is_linear(params):
        lower, upper = linear_minima(
            lambda t: rounds.linearise(params, rounds.batch(t)),
            rounds.rounds,
            domain,
            params,
            error,
        )
    elif comparator is None:
        best_losses = jnp.nanmin(losses.reshape(-1, rounds.rounds), axis=0)
        arguments = constant((best_losses, domain, params, tolerance))
        lower, upper = _minima(rounds, *arguments, error, max_steps)
    else:

        def comparator_loss(_: None, t: jax.Array) -> tuple[None, tuple[jax.Array, jax.Array]]:
            batch = rounds.batch(t)
            if callable(comparator):
                point = comparator(batch)
            else:
                point = jax.tree.map(lambda a: a[t], comparator)
            check_comparator(point, params)
            return None, _value_and_magnitude(rounds, cast_like(point, params), batch)

        _, (values, sizes) = scan(comparator_loss, None, jnp.arange(rounds.rounds, dtype=jnp.int32))
        lower, upper = values - error * sizes, values + error * sizes
    return _regret(_accumulate(losses, upper, -1), _accumulate(losses, lower, 1), lower, tolerance)


def linear_minima(
    linearise: Callable[[jax.Array], Linearisation],
    count: int,
    domain: Set,
    x: PyTree,
    error: float,
) -> tuple[jax.Array, jax.Array]:
    """Lower and upper bounds on the minima of so many linear losses, each linearised at x."""

    def bounds(_: None, index: jax.Array) -> tuple[None, tuple[jax.Array, jax.Array]]:
        lowest, rounding = linear_minimum(*constant((domain, x, linearise(index))), error)
        return None, (lowest - rounding, lowest + rounding)

    return scan(bounds, None, jnp.arange(count, dtype=jnp.int32))[1]


def _minima(
    rounds: Losses,
    losses: jax.Array,
    domain: Set,
    params: PyTree,
    tolerance: Scalar,
    error: float,
    max_steps: int,
) -> tuple[jax.Array, jax.Array]:
    """Lower and upper bounds on each round's minimum.

    Each round adds a budget for the interval's width, in proportion to its regret, and may spend
    half of it. The rest is saved and spread over the later rounds, so that those with little
    regret need not be solved to the last digit.
    """
    x0, extent = start_and_extent(domain, params)

    def solve_round(carry: tuple, row: tuple[jax.Array, jax.Array]) -> tuple[tuple, tuple]:
        (iterate, step_size, saved), (t, loss) = carry, row
        batch = lax.stop_gradient(rounds.batch(t))

        def round_budget(bracket: Bracket) -> jax.Array:
            regret = loss - bracket.upper
            return 0.9 * tolerance * jnp.where(regret > 0, regret, 0)

        def target_width(bracket: Bracket) -> jax.Array:
            rounds_left = real_like(rounds.rounds - t, saved)
            return round_budget(bracket) / 2 + jnp.maximum(saved, 0) / rounds_left

        linearise = lambda x: rounds.linearise(x, batch)  # noqa: E731
        solver = Solver(domain, x0, extent, linearise, target_width, error, max_steps)
        search = solver.solve(iterate, step_size)
        bracket = search.bracket
        unspent = jnp.nan_to_num(saved + round_budget(bracket) - bracket.width, posinf=0, neginf=0)
        bounds = ordered_bounds(bracket, target_width(bracket))
        return (search.iterate, search.step_size, unspent), bounds

    zero = jnp.zeros((), losses.dtype)
    numbers = jnp.arange(rounds.rounds, dtype=jnp.int32)
    start = ActiveSet.start(domain, x0, SLOTS)
    return scan(solve_round, (start, zero, zero), (numbers, losses))[1]


@compiled
def static_interval(
    losses: jax.Array,
    rounds: Losses,
    domain: Set,
    params: PyTree,
    comparator: PyTree,
    tolerance: Scalar,
    max_steps: int,
) -> Regret:
    """`static`, on checked arguments."""
    error = rounding_error(params, rounds.width(params))
    if comparator is None:
        totals = lax.stop_gradient(losses).sum(-1)
        domain, params = constant((domain, params))

        def target_width(bracket: Bracket) -> jax.Array:
            sizes = distance_from_zero(totals - bracket.upper, totals - bracket.lower)
            return 0.9 * tolerance * jnp.where(jnp.isnan(sizes), jnp.inf, sizes).min()

        x0, extent = start_and_extent(domain, params)
        solver = Solver(
            domain, x0, extent, rounds.linearise_total, target_width, error, max_steps, _POLISH
        )
        start = ActiveSet.start(domain, x0, SLOTS)
        bracket = solver.solve(start, jnp.zeros((), losses.dtype)).bracket
        low, high = ordered_bounds(bracket, target_width(bracket))
        values = rounds.values(bracket.best)
        above = jnp.full_like(values, high - low)
        below = above.at[-1].set(jnp.where(jnp.isfinite(high), bracket.upper_rounding, high))
        # If the search failed, blame the rounds whose loss is not finite, or else all of them.
        finite = jnp.isfinite(values)
        comparator_losses = jnp.where(finite & ~(finite.all() & jnp.isnan(high)), values, jnp.nan)
    else:
        point, numbers = cast_like(comparator, params), jnp.arange(rounds.rounds, dtype=jnp.int32)
        values, sizes = lax.map(
            lambda t: _value_and_magnitude(rounds, point, rounds.batch(t)), numbers
        )
        comparator_losses = values
        above = below = error * jnp.cumsum(sizes)
    lower = _accumulate(losses, values, -1) - jnp.broadcast_to(below, losses.shape)
    upper = _accumulate(losses, values, 1) + jnp.broadcast_to(above, losses.shape)
    return _regret(lower, upper, comparator_losses, tolerance)


def _value_and_magnitude(rounds: Losses, x: PyTree, batch: PyTree) -> tuple[jax.Array, jax.Array]:
    return rounds.value(x, batch), rounds.magnitude(*lax.stop_gradient((x, batch)))


def _accumulate(losses: jax.Array, comparator_losses: jax.Array, sign: int) -> jax.Array:
    """A bound on the cumulative regret, from below if `sign` is -1 and from above if it is 1."""
    terms = losses - jnp.broadcast_to(comparator_losses, losses.shape)
    error = 16 * jnp.finfo(terms.dtype).eps * jnp.cumsum(jnp.abs(terms), -1)
    return jnp.cumsum(terms, -1) + sign * error


def distance_from_zero(lower: jax.Array, upper: jax.Array) -> jax.Array:
    return jnp.maximum(jnp.maximum(lower, -upper), 0)


def _regret(
    lower: jax.Array, upper: jax.Array, comparator_losses: jax.Array, tolerance: Scalar
) -> Regret:
    low, high = lower[..., -1], upper[..., -1]
    tight = high - low <= tolerance * distance_from_zero(low, high)
    return Regret(lower, upper, tight, comparator_losses)


def ordered_bounds(bracket: Bracket, target_width: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The bounds in order. If they cross by more than rounding explains, they are infinite."""
    lower, upper = bracket.lower, bracket.upper
    crossed = lower - upper > target_width + 1000 * bracket.rounding
    widening = jnp.where(jnp.isfinite(bracket.width), jnp.where(crossed, jnp.inf, 0), jnp.nan)
    return jnp.minimum(lower, upper) - widening, jnp.maximum(lower, upper) + widening


def check_comparator(comparator: PyTree, params: PyTree, *leading: int) -> None:
    """Raise unless `comparator` is like the params, after these leading axes."""
    wanted = [(*leading, *jnp.shape(leaf)) for leaf in jax.tree.leaves(params)]
    given = [jnp.shape(leaf) for leaf in jax.tree.leaves(comparator)]
    structures = {jax.tree.structure(tree) for tree in (comparator, params)}
    if given != wanted or len(structures) > 1:
        raise ValueError(
            f"A comparator must be a pytree like the params, with shapes {wanted}; got {given}."
        )
