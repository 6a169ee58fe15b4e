"""The small tridiagonal matrix T that Lanczos builds, in buffers of fixed length."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ofwjax.linalg.reductions import entry


class Tridiagonal(NamedTuple):
    """Row j < size has `alpha[j]` on the diagonal, and `beta[j]` joins it to row j - 1."""

    alpha: jax.Array
    beta: jax.Array  # beta[0] is 0, and beta[size] is the norm of the Lanczos residual
    size: jax.Array

    def _pivot(self, j: jax.Array, shift: jax.Array, previous: jax.Array) -> jax.Array:
        """Pivot j in the LDL' factorisation of `shift - T`."""
        return shift - entry(self.alpha, j) - entry(self.beta, j) ** 2 / previous

    def _bisect(self, low: jax.Array, high: jax.Array, width: jax.Array) -> jax.Array:
        def halve(bracket: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            low, high = bracket
            middle = (low + high) / 2
            # The shift is above every eigenvalue exactly when every pivot is positive.
            _, pivot = lax.while_loop(
                lambda row: (row[0] < self.size) & (row[1] > 0),
                lambda row: (row[0] + 1, self._pivot(row[0], middle, row[1])),
                (jnp.zeros_like(self.size), jnp.ones_like(middle)),
            )
            return jnp.where(pivot > 0, low, middle), jnp.where(pivot > 0, middle, high)

        return lax.while_loop(lambda b: b[1] - b[0] > width, halve, (low, high))[0]

    def _factorise(self, low: jax.Array, high: jax.Array, width: jax.Array) -> jax.Array:
        diagonal, coupling = self._padded(fill=low)
        return jnp.linalg.eigvalsh(jnp.diag(diagonal) + 2 * jnp.diag(coupling[1:], 1))[-1]

    def _padded(self, fill: jax.Array) -> tuple[jax.Array, jax.Array]:
        used = jnp.arange(self.alpha.size) < self.size
        return jnp.where(used, self.alpha, fill), jnp.where(used, self.beta[:-1], 0)

    def top_eigenvalue(self, low: jax.Array, high: jax.Array, width: jax.Array) -> jax.Array:
        """The largest eigenvalue, known to be in [low, high], from below and to within `width`."""
        # A scalar loop is the cheapest way on a CPU; elsewhere each turn would launch a kernel.
        return lax.platform_dependent(low, high, width, cpu=self._bisect, default=self._factorise)

    def growth(self, shift: jax.Array) -> jax.Array:
        """The sum of the squared Lanczos polynomials at a shift above every eigenvalue."""

        def extend(j: jax.Array, row: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            pivot, polynomial, total = row
            pivot = self._pivot(j, shift, pivot)
            polynomial *= pivot / entry(self.beta, j + 1)
            return pivot, polynomial, total + polynomial**2

        return lax.fori_loop(0, self.size, extend, (jnp.ones_like(shift),) * 3)[2]

    def top_eigenvector(self, eigenvalue: jax.Array, margin: jax.Array) -> jax.Array:
        """The top eigenvector, unnormalised, by inverse iteration from `margin` above it.

        Starting from the first coordinate gives the right signs to the copies of an eigenvalue
        that rounding adds once it has converged.
        """
        diagonal, coupling = self._padded(fill=eigenvalue)
        beside = -coupling / margin
        bands = beside, (eigenvalue - diagonal) / margin + 1, jnp.roll(beside, -1)
        vector = jnp.eye(diagonal.size, 1, dtype=diagonal.dtype)
        for _ in range(3):
            vector = lax.linalg.tridiagonal_solve(*bands, vector)
        return vector[:, 0]
