"""Sets of matrices. An array with more axes is the matrix (all other axes, last axis)."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from ofwjax import lmo
from ofwjax._checks import check_count, check_range
from ofwjax._tree import PyTree, Scalar, pytree_class, static
from ofwjax.linalg import Operator
from ofwjax.linalg.reductions import max_magnitude, safe_scale
from ofwjax.linalg.spectral import TOLERANCE
from ofwjax.lmo.matrices import as_matrix, from_matrix
from ofwjax.sets.base import Ball, OracleInfo, epsilon, slack


@pytree_class
class NuclearBall(Ball):
    """`sum of singular values <= radius`. Each round adds at most one to the rank.

    Attributes:
        radius: The bound on the nuclear norm.
        tolerance: The vertex's value is within this share of the optimum.
        max_steps: A limit on the Lanczos steps of a round; by default, enough for any spectrum.
            A round that reaches it still gets a feasible vertex, and is counted as unconverged.
    """

    radius: Scalar = 1.0
    tolerance: float = static(default=TOLERANCE)
    max_steps: int | None = static(default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("tolerance", self.tolerance, 0, 0.5, open_low=True)
        if self.max_steps is not None:
            check_count("max_steps", self.max_steps, 2)

    def lmo(self, direction: PyTree) -> PyTree:
        return lmo.nuclear_ball(direction, self.radius, tolerance=self.tolerance)

    def norm(self, x: PyTree) -> jax.Array:
        return jnp.linalg.svdvals(as_matrix(x)).sum()

    def admits(self, x: PyTree) -> jax.Array:
        matrix = as_matrix(x)
        # Rounding the entries adds a matrix of full rank.
        limit = self.radius * (1 + slack(x) + epsilon(x) * math.sqrt(min(matrix.shape)))
        scale = safe_scale(max_magnitude(matrix))
        bound = (
            scale
            * jnp.linalg.norm(matrix / scale, axis=int(matrix.shape[0] < matrix.shape[1])).sum()
        )
        # Factorise only if the cheap bound fails. Under vmap a cond would always do so.
        _, norm = lax.while_loop(
            lambda state: state[0],
            lambda state: (False, self.norm(jnp.where(state[0], matrix, 0))),
            (jnp.isfinite(bound) & (bound > limit), bound),
        )
        return norm <= limit

    def init_oracle(self, params: PyTree) -> jax.Array:
        """A seed, so that each round's Lanczos iteration has a start vector of its own."""
        return jnp.zeros((), jnp.uint32)

    def oracle(self, direction: PyTree, seed: jax.Array) -> tuple[PyTree, jax.Array, OracleInfo]:
        """For a `linalg.Operator`, the vertex stays in its two factors."""
        matrix_free = isinstance(direction, Operator)
        vertex, value, converged = lmo.nuclear_factors(
            direction if matrix_free else as_matrix(direction),
            self.radius,
            tolerance=self.tolerance,
            max_steps=self.max_steps,
            seed=seed,
        )
        info = OracleInfo(value, converged)
        return vertex if matrix_free else from_matrix(vertex.dense(), direction), seed + 1, info
