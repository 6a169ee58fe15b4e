"""Online Frank-Wolfe with nothing to tune."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ofwjax._checks import check_count
from ofwjax._tree import PyTree, pytree_class, real_like, static, widen, working_dtype
from ofwjax.linalg.products import inner
from ofwjax.linalg.reductions import max_magnitude, safe_scale
from ofwjax.methods.kernel import FrankWolfeState, advance, aim, init_state, transformation
from ofwjax.methods.line_search import along, gradient_fn, short_step
from ofwjax.methods.mixture import Mixture, init_mixture, reweigh
from ofwjax.sets import Set, as_set


def ofw_auto(
    domain: Any, *, members: int = 6, one_gradient: bool = False
) -> optax.GradientTransformationExtraArgs:
    """Online Frank-Wolfe with nothing to tune."""
    return transformation(Auto(as_set(domain), check_count("members", members), one_gradient))


class Member(NamedTuple):
    point: PyTree
    forecast: PyTree
    trend: PyTree
    kernel: FrankWolfeState


class AutoState(NamedTuple):
    members: Member
    mixture: Mixture
    length: jax.Array
    rise: jax.Array
    run: jax.Array


@pytree_class
class Auto:
    domain: Set
    members: int = static()
    one_gradient: bool = static()

    def init(self, params: PyTree) -> FrankWolfeState:
        point = widen(params)
        zeros = jax.tree.map(jnp.zeros_like, point)
        zero = jnp.zeros((), jnp.finfo(working_dtype(*jax.tree.leaves(point))).dtype)
        state = init_state(self.domain, params)._replace(remainder=None)
        members = jax.tree.map(
            lambda x: jnp.stack([x] * self.members), Member(point, zeros, zeros, state)
        )
        return state._replace(
            direction_state=AutoState(
                members, init_mixture(self.members, zero.dtype), zero, zero, zero
            )
        )

    def update(
        self,
        gradient: PyTree,
        state: FrankWolfeState,
        params: PyTree,
        value_fn: Any = None,
        **extra: Any,
    ) -> tuple[PyTree, FrankWolfeState]:
        members, mixture, length, rise, run = state.direction_state
        x = widen(params)
        way, state = aim(self.domain, gradient, params, state)
        length = jnp.where(length > 0, length, max_magnitude(way))
        unit = safe_scale(length)
        squared = lambda w: inner(*[jax.tree.map(lambda a: a / unit, w)] * 2)  # noqa: E731
        if self.one_gradient:
            new = -2 * inner(gradient, way)
        else:
            there = gradient_fn(value_fn, params)(along(x, way, jnp.float32(0.3)))
            new = inner(jax.tree.map(jnp.subtract, there, gradient), way) / 0.3
        rise, run = 0.98 * rise + jnp.maximum(new, 0), 0.98 * run + squared(way)
        curvature = rise / safe_scale(run)
        index = jnp.arange(self.members)
        rhos = jnp.maximum(0.8 * 2.5**-index, 1 / (state.count + 1)).astype(rise.dtype)

        def follow(member: Member, rho: jax.Array) -> tuple[Member, jax.Array]:
            offset = jax.tree.map(jnp.subtract, member.point, x)
            error = jax.tree.map(
                lambda g, o, d: g + curvature / unit * (o / unit) - 0.5 * d,
                gradient,
                offset,
                member.forecast,
            )
            trend = along(member.trend, error, 0.3 * rho**2 * (state.count > 0))
            forecast = jax.tree.map(jnp.add, along(member.forecast, error, rho), trend)
            way, kernel = aim(self.domain, forecast, member.point, member.kernel)
            step = short_step(-inner(forecast, way), curvature * squared(way))
            forecast = jax.tree.map(
                lambda d, w: d + curvature / unit * step * (w / unit), forecast, way
            )
            return Member(along(member.point, way, step), forecast, trend, kernel), inner(
                gradient, offset
            )

        members, losses = jax.vmap(follow)(members, rhos)
        mixture = reweigh(mixture, losses)
        weights = mixture.weights()
        move = jax.tree.map(
            lambda p, x: jnp.tensordot(real_like(weights, x), p - x, 1), members.point, x
        )
        state = state._replace(direction_state=AutoState(members, mixture, length, rise, run))
        return advance(move, jnp.ones(()), params, state)
