"""Constraints of the user's choice on some layers of a network, and steps that suit them."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

from ofwjax._checks import check_range
from ofwjax._tree import (
    PyTree,
    Scalar,
    as_float,
    is_traced,
    path_of,
    pytree_class,
    static,
    unboxed,
    widen,
)
from ofwjax.linalg.trees import tree_norm
from ofwjax.methods.directions import Average
from ofwjax.methods.kernel import frank_wolfe
from ofwjax.methods.rates import Rate, check_rate
from ofwjax.methods.segment import Segment, for_each_leaf
from ofwjax.sets import Domain, L2Ball, Set, as_set
from ofwjax.sets.arguments import one_number
from ofwjax.sets.base import Ball
from ofwjax.sets.combinators import ProductSet


def balls_around(
    params: PyTree,
    ball: Callable[[Scalar], Ball] = L2Ball,
    factor: Scalar = 4.0,
    *,
    where: Callable[[str, jax.Array], bool] = lambda path, leaf: jnp.ndim(leaf) >= 2,
) -> PyTree:
    """Return a pytree like the params, with a ball for each chosen array and None for the others.

    A ball's radius is `factor` times the norm of its array.

    Args:
        params: The initial weights, which are then a feasible start.
        ball: Makes a ball from a radius, as `sets.L2Ball` or `partial(sets.KSparse, 10)` does.
        factor: How far the weights may grow, at least 1.
        where: Chooses an array by its path, such as "Dense_0/kernel", and its value. By default,
            those with two or more axes, which leaves out biases and scales.

    >>> balls_around({"w": jnp.array([[3.0, 4.0]]), "b": jnp.zeros(2)}, factor=2.0)
    {'b': None, 'w': L2Ball(radius=Array(10., dtype=float32))}
    """
    check_range("factor", factor, 1, remedy="Below 1 the weights would start outside the ball.")
    unit_ball = ball(1.0)
    if not hasattr(unit_ball, "norm"):
        raise TypeError(f"ball must make a norm ball, such as sets.L2Ball; got {unit_ball!r}.")

    def around(keys: jax.tree_util.KeyPath, leaf: jax.Array) -> Ball | None:
        path = path_of(keys)
        if not where(path, leaf):
            return None
        length = unit_ball.norm(widen(leaf))
        if not is_traced(length) and length == 0:
            raise ValueError(
                f"{path} starts at zero, so its ball would be one point. Leave it out with "
                "`where`, or give it a radius yourself."
            )
        return ball(factor * length)

    return jax.tree.map_with_path(around, unboxed(params))


def constrain(
    domains: PyTree,
    method: Callable[[Set], optax.GradientTransformation],
    rest: optax.GradientTransformation,
) -> optax.GradientTransformationExtraArgs:
    """Return an optimiser that trains the params that have a set by `method`, the rest by `rest`.

    Args:
        domains: A prefix of the params, with a set or None at each leaf.
        method: Makes a one-gradient optimiser from a domain, as `partial(ofw, step_size=0.1)` does.
        rest: The optimiser of the parts marked None, such as `optax.adam(1e-3)`.
    """
    domain = as_set(domains)
    labels = jax.tree.map(
        lambda factor: "free" if factor is None else "constrained",
        domain.factors if hasattr(domain, "factors") else domain,
        is_leaf=lambda node: node is None or isinstance(node, Set),
    )
    return optax.partition(
        {"constrained": method(domain), "free": rest},
        lambda params: for_each_leaf(labels, params),
    )


def rescaled_ofw(
    domain: Domain,
    learning_rate: Rate,
    rho: Rate = 0.1,
    *,
    rescale: Literal["diameter", "gradient"] = "diameter",
) -> optax.GradientTransformationExtraArgs:
    """`ofw_inexact` with a step size for each factor of the domain, set by one learning rate.

        "diameter":  step_size = min(1, learning_rate / diameter)
        "gradient":  step_size = min(1, learning_rate |d| / |v - x|)

    Here d is the averaged gradient. A plain step moves a layer in proportion to its radius. The
    first rule moves it by at most the learning rate, and the second as far as SGD with momentum
    would, so a radius can change without retuning.

    The rules follow Pokutta, Spiegel and Zimmer, "Deep Neural Network Training with Frank-Wolfe"
    (2020). They are heuristics, with no regret bound.

    Args:
        domain: A set, or a pytree of sets for their product.
        learning_rate: A number of at least 0, a traced value, or an optax schedule.
        rho: The weight of the new gradient in the direction, in (0, 1].
        rescale: Which rule to use.

    Returns:
        An optax optimiser.

    Reference: <https://arxiv.org/abs/2010.07243>

    >>> opt, x = rescaled_ofw(L2Ball(100.0), 0.5, 1.0, rescale="gradient"), jnp.zeros(2)
    >>> updates, _ = opt.update(jnp.array([3.0, 4.0]), opt.init(x), x)
    >>> [round(float(entry), 4) for entry in updates]
    [-1.5, -2.0]
    """
    if rescale not in ("diameter", "gradient"):
        raise ValueError(f'rescale must be "diameter" or "gradient", got {rescale!r}.')
    if not callable(learning_rate):
        one_number("learning_rate", learning_rate, jnp.zeros(()))
    average = Average(check_rate("rho", rho))
    return frank_wolfe(domain, average, _Rescaled(learning_rate, rescale))


@pytree_class
class _Rescaled:
    """The step rule of `rescaled_ofw`."""

    learning_rate: Rate
    rescale: str = static()
    fine_steps = True  # the wider a set is, the smaller are its steps

    @property
    def takes_low_rank(self) -> bool:
        return self.rescale == "diameter"

    def choose_step(
        self, segment: Segment, direction: PyTree, params: PyTree, count: jax.Array, **extra: Any
    ) -> PyTree:
        rate = self.learning_rate
        rate = as_float(rate(count) if callable(rate) else rate)

        def step_size(factor: Set, fw_direction: PyTree, direction: PyTree) -> PyTree:
            if isinstance(factor, ProductSet):
                return factor.each(step_size, fw_direction, direction)
            if self.rescale == "diameter":
                wanted, full = rate, factor.diameter(fw_direction)
            else:
                wanted, full = rate * tree_norm(direction), tree_norm(fw_direction)
            share = jnp.where(wanted < full, wanted / jnp.where(full > 0, full, 1), 1)
            return jnp.where(jnp.isfinite(rate) & (rate >= 0), share, jnp.nan)

        has_leaves = jax.tree.leaves(params)
        return step_size(segment.domain, segment.fw_direction, direction) if has_leaves else 0.0
