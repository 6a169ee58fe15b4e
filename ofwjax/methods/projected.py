"""Online gradient descent: the baseline that projects onto the domain in every round."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from ofwjax._tree import PyTree, cast_like, pytree_class, widen, working_dtype
from ofwjax.linalg.reductions import max_magnitude
from ofwjax.linalg.trees import times
from ofwjax.methods import rounding
from ofwjax.methods.interface import transformation
from ofwjax.methods.rates import Rate, check_rate, rate_at
from ofwjax.sets import Domain, Set, as_set, factors


def check_projectable(domain: Set) -> None:
    """Raise unless every factor of the domain has a projection."""
    for factor in factors.each(domain):
        if not factor.has_projection():
            raise TypeError(
                f"There is no projection onto {type(factor).__name__}. Use a projection-free "
                "method, such as ofwjax.ofw, or a subclass of the set with a `project` method."
            )


def init_threshold(domain: Set, params: PyTree) -> list[jax.Array]:
    """Return the first guess for `project`: a zero for each factor of the domain."""
    dtypes = (working_dtype(*jax.tree.leaves(part)) for _, part in factors.split(domain, params))
    return [jnp.zeros((), jnp.finfo(dtype).dtype) for dtype in dtypes]


def project(domain: Set, point: PyTree, guess: list[jax.Array]) -> tuple[PyTree, list[jax.Array]]:
    """Return the projection of a finite `point`, and the guess for the next call."""
    answers = [
        factor.project_from(part, threshold)
        for (factor, part), threshold in zip(factors.split(domain, point), guess, strict=True)
    ]
    return factors.join([part for part, _ in answers], point), [guess for _, guess in answers]


class DescentState(NamedTuple):
    """What the next round needs.

    Attributes:
        count: The rounds played.
        threshold: The last projection's threshold, from which the next one starts its search.
        is_valid: False after an infeasible start or a non-finite round; updates are then NaN.
        remainder: What rounding has dropped from params narrower than float32; else None.
    """

    count: jax.Array  # type: ignore[assignment]
    threshold: PyTree
    is_valid: jax.Array
    remainder: PyTree | None


@pytree_class
class ProjectedDescent:
    """`x <- project(x - step_size * g)`."""

    domain: Set
    step_size: Rate

    def init(self, params: PyTree) -> DescentState:
        has_leaves = bool(jax.tree.leaves(params))
        return DescentState(
            jnp.zeros((), jnp.int32),
            init_threshold(self.domain, params),
            self.domain.contains(lax.stop_gradient(params)) if has_leaves else jnp.bool_(True),
            rounding.init_remainder(params, False),
        )

    def update(
        self, gradient: PyTree, state: DescentState, params: PyTree, **extra: Any
    ) -> tuple[PyTree, DescentState]:
        point = rounding.position(params, state.remainder)
        return self.updates_to(*self.step(gradient, state, point), params)

    def step(
        self, gradient: PyTree, state: DescentState, point: PyTree
    ) -> tuple[PyTree, DescentState]:
        """Return the point and the state after one step from `point`."""
        step_size = rate_at(self.step_size, state.count, math.inf)
        scaled_gradient = times(step_size, gradient)
        finite = jnp.isfinite(max_magnitude(optax.tree.sub(point, scaled_gradient)))
        point, threshold = self.descend(point, scaled_gradient, state.threshold)
        return point, state._replace(threshold=threshold, is_valid=state.is_valid & finite)

    def descend(
        self, point: PyTree, scaled_gradient: PyTree, threshold: PyTree
    ) -> tuple[PyTree, PyTree]:
        """Return the point after the mirror step, and the projection's threshold."""
        return project(self.domain, optax.tree.sub(point, scaled_gradient), threshold)

    def updates_to(
        self, point: PyTree, state: DescentState, params: PyTree
    ) -> tuple[PyTree, DescentState]:
        """Return the updates that move the params to `point`, and the next round's state."""
        move = _move(point, params, state.is_valid)
        if state.remainder is not None:
            state = state._replace(remainder=jax.tree.map(rounding.lost_in_rounding, move, params))
        return cast_like(move, params), state._replace(count=optax.safe_increment(state.count))


def projected_descent(domain: Domain, step_size: Rate) -> optax.GradientTransformationExtraArgs:
    """Projected online gradient descent (Zinkevich, ICML 2003).

        x <- the point of the domain nearest to x - step_size g

    For convex losses with gradients of norm at most G, on a domain of diameter D, the step size
    `D / (G sqrt(T))` gives a static regret of at most D G sqrt(T).

    On the nuclear ball a round factorises the Gram matrix of the shorter side, so singular values
    below sqrt(eps) of the largest are shrunk only approximately. The result is always feasible.

    Args:
        domain: A set that has a `project` method, or a product of those. The page "Other
            online methods" lists the library's.
        step_size: A number from 0 up, a traced value, or an optax schedule (counted from 0).

    Returns:
        An optax optimiser.

    Reference: <https://cdn.aaai.org/ICML/2003/ICML03-120.pdf>

    >>> from ofwjax import sets
    >>> opt = projected_descent(sets.Simplex(), step_size=0.25)
    >>> x = jnp.array([1.0, 0.0])
    >>> updates, state = opt.update(jnp.array([3.0, 1.0]), opt.init(x), x)
    >>> optax.apply_updates(x, updates)
    Array([0.75, 0.25], dtype=float32)
    """
    domain = as_set(domain)
    check_projectable(domain)
    return transformation(ProjectedDescent(domain, check_rate("step_size", step_size, math.inf)))


def updates_to(point: PyTree, params: PyTree, is_valid: jax.Array) -> PyTree:
    """Return the updates that move the params to the point, or NaN unless `is_valid`."""
    return cast_like(_move(point, params, is_valid), params)


def _move(point: PyTree, params: PyTree, is_valid: jax.Array) -> PyTree:
    return jax.tree.map(
        lambda new, old: jnp.where(is_valid, new - old, jnp.nan), point, widen(params)
    )
