"""From the brackets on a comparator's losses to an interval that holds the regret."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ofwjax._compile import compiled, constant
from ofwjax._scan import scan
from ofwjax._tree import PyTree, Scalar, cast_like, real_like
from ofwjax.regret.losses import Losses
from ofwjax.regret.rounding import rounding_error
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


@compiled
def dynamic_interval(
    losses: jax.Array,
    rounds: Losses,
    domain: Set,
    params: PyTree,
    known: Any,
    tolerance: Scalar,
    max_steps: int,
) -> Regret:
    """`dynamic`, on checked arguments."""
    error = rounding_error(params, rounds.width(params))
    if known is None:
        best_losses = jnp.nanmin(losses.reshape(-1, rounds.rounds), axis=0)
        arguments = constant((best_losses, domain, params, tolerance))
        least, most = _minima(rounds, *arguments, error, max_steps)
    else:

        def known_loss(_: None, t: jax.Array) -> tuple[None, tuple[jax.Array, jax.Array]]:
            batch = rounds.batch(t)
            point = known(batch) if callable(known) else jax.tree.map(lambda a: a[t], known)
            check_comparator(point, params)
            return None, _value_and_magnitude(rounds, cast_like(point, params), batch)

        _, (values, sizes) = scan(known_loss, None, jnp.arange(rounds.rounds, dtype=jnp.int32))
        least, most = values - error * sizes, values + error * sizes
    return _regret(_accumulate(losses, most, -1), _accumulate(losses, least, 1), least, tolerance)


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
def static_interval(
    losses: jax.Array,
    rounds: Losses,
    domain: Set,
    params: PyTree,
    known: PyTree,
    tolerance: Scalar,
    max_steps: int,
) -> Regret:
    """`static`, on checked arguments."""
    error = rounding_error(params, rounds.width(params))
    if known is None:
        totals = lax.stop_gradient(losses).sum(-1)
        domain, params = constant((domain, params))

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
        point, numbers = cast_like(known, params), jnp.arange(rounds.rounds, dtype=jnp.int32)
        values, sizes = lax.map(
            lambda t: _value_and_magnitude(rounds, point, rounds.batch(t)), numbers
        )
        theirs, above, below = values, error * jnp.cumsum(sizes), error * jnp.cumsum(sizes)
    lower = _accumulate(losses, values, -1) - jnp.broadcast_to(below, losses.shape)
    upper = _accumulate(losses, values, 1) + jnp.broadcast_to(above, losses.shape)
    return _regret(lower, upper, theirs, tolerance)


def _value_and_magnitude(rounds: Losses, x: PyTree, batch: PyTree) -> tuple[jax.Array, jax.Array]:
    return rounds.value(x, batch), rounds.magnitude(*lax.stop_gradient((x, batch)))


def _accumulate(losses: jax.Array, theirs: jax.Array, sign: int) -> jax.Array:
    """A bound on the running sums of `losses - theirs`, from below (-1) or from above (+1)."""
    terms = losses - jnp.broadcast_to(theirs, losses.shape)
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


def check_comparator(known: PyTree, params: PyTree, *leading: int) -> None:
    """Raise unless `known` is like the params, after these leading axes."""
    wanted = [(*leading, *jnp.shape(leaf)) for leaf in jax.tree.leaves(params)]
    given = [jnp.shape(leaf) for leaf in jax.tree.leaves(known)]
    structures = {jax.tree.structure(tree) for tree in (known, params)}
    if given != wanted or len(structures) > 1:
        raise ValueError(
            f"A comparator must be a pytree like the params, with shapes {wanted}; got {given}."
        )
