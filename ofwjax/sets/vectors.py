"""Sets that treat a whole pytree as one vector."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from ofwjax import lmo
from ofwjax._checks import check_range, check_real
from ofwjax._tree import PyTree, Scalar, is_traced, pytree_class, ravel, size, widen
from ofwjax.linalg.reductions import max_magnitude, norm
from ofwjax.lmo.vectors import spread
from ofwjax.sets.base import Ball, ClosedFormSet, epsilon, full_like, slack


@pytree_class
class L1Ball(Ball):
    """`sum |x| <= radius`. Each round adds at most one nonzero entry."""

    radius: Scalar = 1.0

    def lmo(self, direction: PyTree) -> PyTree:
        return lmo.l1_ball(direction, self.radius)

    def norm(self, x: PyTree) -> jax.Array:
        return jnp.abs(ravel(x)[0]).sum()


@pytree_class
class L2Ball(Ball):
    """`sqrt(sum |x|^2) <= radius`."""

    radius: Scalar = 1.0

    def lmo(self, direction: PyTree) -> PyTree:
        return lmo.l2_ball(direction, self.radius)

    def norm(self, x: PyTree) -> jax.Array:
        return norm(ravel(x)[0])


@pytree_class
class LinfBall(Ball):
    """`max |x| <= radius`."""

    radius: Scalar = 1.0

    def lmo(self, direction: PyTree) -> PyTree:
        return lmo.linf_ball(direction, self.radius)

    def norm(self, x: PyTree) -> jax.Array:
        return max_magnitude(x)

    def diameter(self, x: PyTree) -> jax.Array:
        return super().diameter(x) * math.sqrt(size(x))


@pytree_class
class Simplex(ClosedFormSet):
    """`x >= 0` and `sum x = radius`. It starts at its centre."""

    radius: Scalar = 1.0

    def __post_init__(self) -> None:
        check_range("radius", self.radius)

    def lmo(self, direction: PyTree) -> PyTree:
        return lmo.simplex(direction, self.radius)

    def violation(self, x: PyTree) -> jax.Array:
        check_real("The simplex", x)
        vector, _ = ravel(x)
        return jnp.maximum(jnp.abs(vector.sum() - self.radius), jnp.maximum(-vector, 0).sum())

    def diameter(self, x: PyTree) -> jax.Array:
        return jnp.asarray(self.radius) * (math.sqrt(2) if size(x) > 1 else 0.0)

    def start(self, like: PyTree) -> PyTree:
        return full_like(like, self.radius / size(like))

    def _extent(self, x: PyTree) -> jax.Array:
        return jnp.asarray(self.radius)


@pytree_class
class Box(ClosedFormSet):
    """`lower <= x <= upper`, for numbers, arrays that broadcast, or pytrees like the params."""

    lower: PyTree
    upper: PyTree

    def __post_init__(self) -> None:
        if is_traced(self):
            return
        for bound in jax.tree.leaves(self):
            check_range("A box's bound", bound, -math.inf, open_low=True, remedy="Make it finite.")

        def check_order(lower: PyTree, upper: PyTree) -> None:
            for low in jax.tree.leaves(lower):
                for high in jax.tree.leaves(upper):
                    if np.any(np.greater(low, high)):
                        raise ValueError(f"lower must be at most upper, got {low} > {high}.")

        if len(jax.tree.leaves(self.lower)) <= len(jax.tree.leaves(self.upper)):
            jax.tree.map(check_order, self.lower, self.upper)
        else:
            jax.tree.map(lambda upper, lower: check_order(lower, upper), self.upper, self.lower)

    def _bounds(self, x: PyTree) -> tuple[jax.Array, jax.Array]:
        check_real("A box", x)
        return ravel(spread(self.lower, widen(x)))[0], ravel(spread(self.upper, widen(x)))[0]

    def lmo(self, direction: PyTree) -> PyTree:
        return lmo.box(direction, self.lower, self.upper)

    def violation(self, x: PyTree) -> jax.Array:
        (lower, upper), (vector, _) = self._bounds(x), ravel(x)
        return max_magnitude(jnp.maximum(jnp.maximum(lower - vector, vector - upper), 0))

    def diameter(self, x: PyTree) -> jax.Array:
        lower, upper = self._bounds(x)
        return norm(upper - lower)

    def admits(self, x: PyTree) -> jax.Array:
        # Entry by entry, since the bounds may differ by orders of magnitude.
        (lower, upper), (vector, _) = self._bounds(x), ravel(x)
        margin = slack(x) * (upper - lower) + 2 * epsilon(x) * jnp.abs(vector)
        return jnp.all((lower - margin <= vector) & (vector <= upper + margin) & (lower <= upper))
