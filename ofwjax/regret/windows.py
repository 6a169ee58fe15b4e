"""The static regret of each window of consecutive rounds."""

import jax
import jax.numpy as jnp
from jax import lax

from ofwjax._compile import compiled, constant
from ofwjax._scan import scan
from ofwjax._tree import PyTree, Scalar
from ofwjax.corrective.active_set import ActiveSet
from ofwjax.regret.intervals import Regret, distance_from_zero, linear_minima, ordered_bounds
from ofwjax.regret.losses import Linearisation, Losses
from ofwjax.regret.rounding import rounding_error
from ofwjax.regret.solver import SLOTS, Bracket, Solver, start_and_extent
from ofwjax.sets import Set


@compiled
def window_intervals(
    losses: jax.Array,
    rounds: Losses,
    domain: Set,
    params: PyTree,
    comparator: None,
    tolerance: Scalar,
    max_steps: int,
    *,
    length: int,
) -> Regret:
    """`interval`, on checked arguments. Each window's search starts from the last one's point."""
    error = rounding_error(params, rounds.width(params))
    starts = jnp.arange(rounds.rounds - length + 1, dtype=jnp.int32)

    def sums(start: jax.Array) -> tuple[jax.Array, jax.Array]:
        part = lax.dynamic_slice_in_dim(losses, start, length, losses.ndim - 1)
        return part.sum(-1), 16 * jnp.finfo(part.dtype).eps * abs(part).sum(-1)

    def linearise(start: jax.Array, x: PyTree) -> Linearisation:
        return constant(rounds).window(start, length).linearise_total(x)

    def solve_window(carry: tuple, row: tuple[jax.Array, jax.Array]) -> tuple[tuple, tuple]:
        (iterate, step_size, largest), (start, total) = carry, row

        def sizes(bracket: Bracket) -> jax.Array:
            size = distance_from_zero(total - bracket.upper, total - bracket.lower)
            return jnp.maximum(largest, size)

        def target_width(bracket: Bracket) -> jax.Array:
            known = sizes(bracket)
            return 0.8 * tolerance * jnp.where(jnp.isnan(known), jnp.inf, known).min()

        solver = Solver(
            fixed, x0, extent, lambda x: linearise(start, x), target_width, error, max_steps
        )
        search = solver.solve(iterate, step_size)
        bounds = ordered_bounds(search.bracket, target_width(search.bracket))
        return (search.iterate, search.step_size, sizes(search.bracket)), bounds

    totals, rounding = lax.map(sums, starts)
    if rounds.is_linear(params):
        low, high = linear_minima(
            lambda k: linearise(k, params), len(starts), domain, params, error
        )
    else:
        fixed, point = constant((domain, params))
        x0, extent = start_and_extent(fixed, point)
        zeros = jnp.zeros((), losses.dtype), jnp.zeros(losses.shape[:-1], losses.dtype)
        first = ActiveSet.start(fixed, x0, SLOTS), *zeros
        low, high = scan(solve_window, first, (starts, lax.stop_gradient(totals)))[1]
    totals, rounding = (jnp.moveaxis(x, 0, -1) for x in (totals, rounding))
    lower = totals - rounding - jnp.broadcast_to(high, totals.shape)
    upper = totals + rounding - jnp.broadcast_to(low, totals.shape)
    tight = (upper - lower).max(-1) <= tolerance * distance_from_zero(lower, upper).max(-1)
    return Regret(lower, upper, tight, low)
