"""A bound on the regret against the start x0, for any learner.

The point played is `x0 + trust * (y - x0)`, where y is the learner's. The trust is what the gains
so far can pay for, as in constant-proportion portfolio insurance.

Let r be a round's regret to x0, and `risk` at least every `r / trust` so far. With
`trust <= cushion / risk`, a round can lose more than the cushion only by as much as the risk grows.
So the regret is at most the final risk, plus all that was ever granted to the cushion, which is at
most twice that. For convex losses, `r / trust <= G D`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ofwjax.linalg.reductions import norm, safe_scale

_GRANT_ROUNDS = 10  # half of the grant comes within so many rounds


class Safeguard(NamedTuple):
    """The gains over the start that may be lost again, and how much a round could lose."""

    cushion: jax.Array
    risk: jax.Array

    def trust(self) -> jax.Array:
        """Return the share of the way from the start to the learner's point that may be played."""
        return jnp.where(self.cushion < self.risk, self.cushion / safe_scale(self.risk), 1)

    def after(
        self, regret: jax.Array, linearised: jax.Array, rounds: jax.Array, trust: jax.Array
    ) -> Safeguard:
        """Return the state after a round played at this trust. The risk is at most G D."""
        # By convexity the linearised regret is the larger, unless rounding has spoilt the other.
        regret = jnp.where(jnp.isfinite(regret), jnp.minimum(regret, linearised), linearised)
        risk = jnp.maximum(self.risk, regret / safe_scale(trust))
        share = _GRANT_ROUNDS / (rounds + _GRANT_ROUNDS) / (rounds + _GRANT_ROUNDS + 1)
        return Safeguard(jnp.maximum(self.cushion - regret, 0) + 2 * share * risk, risk)

    def after_linearised(self, regret: jax.Array, trust: jax.Array) -> Safeguard:
        """Return `after`, for a regret that is only `<gradient, x - x0>`.

        That has mean zero at a minimum, so the cushion must absorb its noise. The risk is a root of
        a sum of squares, so at most G D sqrt(T).
        """
        risk = norm(jnp.stack([self.risk, regret / safe_scale(trust)]))
        return Safeguard(jnp.maximum(self.cushion - regret, 0) + 2 * (risk - self.risk), risk)
