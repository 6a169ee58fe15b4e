"""When the tracker refits.

Refits come often while the rank is growing, and ever more seldom once it has stopped. A rise in
the loss brings the next one forward, and a jump starts the schedule again.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ofwjax.completion.learner import ratio

_WAIT_GROWING, _WAIT_SETTLED = 0.3, 2.0  # as shares of the entries since the last jump
_LONGEST_WAIT = 8  # times the memory's size
_RECENT, _USUAL = 256, 4096  # the entries that two averages of the loss span
# The loss has jumped when this share of the errors is over twice the usual, which outliers are not.
_JUMP = 0.25
_RISE, _HASTE = 1.15, 30.0  # above this rise in the loss, each further 1% speeds the wait by 30%


class Clock(NamedTuple):
    """The tracker's schedule, with times counted in entries.

    Attributes:
        age: Since the loss last jumped.
        wait: Until the next refit.
        batch: The size of the latest batch.
        horizon: How far back the filters remember.
        recent, usual: Two averages of an entry's loss.
        lowest: The least that `usual` has lately been.
        surprises: The recent share of entries with a large error.
        growing: Whether the last refit added to the rank.
        refits: How many there have been.
    """

    age: jax.Array
    wait: jax.Array
    batch: jax.Array
    horizon: jax.Array
    recent: jax.Array
    usual: jax.Array
    lowest: jax.Array
    surprises: jax.Array
    growing: jax.Array
    refits: jax.Array

    @staticmethod
    def start(dtype: DTypeLike) -> Clock:
        """Return a clock whose first refit follows the first batch."""
        zero, never = jnp.zeros((), dtype), jnp.full((), jnp.inf, dtype)
        return Clock(zero, zero, zero, never, zero, zero, never, zero, zero > 0, jnp.int32(0))

    @property
    def is_due(self) -> jax.Array:
        """Whether a refit comes before the next batch."""
        return self.wait < 0

    def after_batch(
        self, errors: jax.Array, size: jax.Array, energy: jax.Array
    ) -> tuple[Clock, jax.Array]:
        """Return the clock after these weighted squared errors, and the loss's jump, or zero.

        `size` counts the observed ones, and `energy` is what one would be for a matrix of zeros.
        """
        batch = len(errors)

        def averaged(old: jax.Array, total: jax.Array, span: int) -> jax.Array:
            spanned = jnp.maximum(jnp.minimum(self.age + size, span), size)
            return old + ratio(total - size * old, spanned)

        rounding = (100 * jnp.finfo(errors.dtype).eps) ** 2 * energy
        large = (errors > 4 * (self.usual + rounding)).sum(dtype=jnp.int32).astype(size.dtype)
        recent = averaged(self.recent, errors.sum(), _RECENT)
        surprises = jnp.where(self.age < _RECENT, 0, averaged(self.surprises, large, _RECENT))
        jumped = (surprises > _JUMP) & (recent > self.usual)
        usual = jnp.minimum(averaged(self.usual, size * recent, _USUAL), 1.5 * recent)
        usual = jnp.where(jumped, recent, usual)
        lowest = jnp.where(jumped | (self.age < _RECENT), usual, jnp.minimum(self.lowest, usual))
        haste = _HASTE * jnp.clip(ratio(usual, lowest + rounding) - _RISE, 0, 1)
        clock = self._replace(
            age=jnp.where(jumped, 0, self.age) + batch,
            wait=jnp.where(jumped, 0, self.wait) - batch * (1 + haste),
            batch=jnp.full_like(size, batch),
            recent=recent,
            usual=usual,
            lowest=lowest,
            surprises=jnp.where(jumped, 0, surprises),
            growing=self.growing & ~jumped,
        )
        return clock, jnp.where(jumped, recent - self.usual, 0)

    def after_refit(self, grew: jax.Array, empty: jax.Array, kept: int) -> Clock:
        """Return the clock after a refit that may have added to the rank, or left it at zero."""
        wait = jnp.where(grew | empty, _WAIT_GROWING * self.age, _WAIT_SETTLED * self.age)
        return self._replace(
            wait=jnp.minimum(wait, _LONGEST_WAIT * kept),
            lowest=(self.lowest + self.usual) / 2,
            growing=grew,
            refits=self.refits + 1,
        )
