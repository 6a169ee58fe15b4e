"""Ader (Zhang, Lu and Zhou, NeurIPS 2018), in the form where each expert has its own gradient."""

import math

import jax
import jax.numpy as jnp
import optax

from ofwjax.methods.projected import projected_descent


def ader(domain, horizon, gradient_bound, diameter, boost=1.0):
    """Projected descent at doubling step sizes, under exponential weights on the experts' losses.

    The losses' range is taken as `gradient_bound * diameter`. `boost` multiplies the rate of the
    weights. The constants were not checked against the paper. The params are one array.
    """
    count = math.ceil(math.log2(1 + 4 * horizon / 7) / 2) + 1
    ranks = jnp.arange(1, count + 1)
    step_sizes = 2.0 ** (ranks - 1) * diameter / gradient_bound * math.sqrt(3.5 / horizon)
    rate = boost * math.sqrt(8 / horizon) / (gradient_bound * diameter)

    def init(params):
        states = jax.vmap(lambda s: projected_descent(domain, s).init(params))(step_sizes)
        return jnp.stack([params] * count), states, -jnp.log(ranks * (ranks + 1.0))

    def update(_, state, params, *, value_fn, **extra):
        def descend(step_size, point, state):
            loss, gradient = jax.value_and_grad(value_fn)(point)
            move, state = projected_descent(domain, step_size).update(gradient, state, point)
            return point + move, state, loss

        points, states, losses = jax.vmap(descend)(step_sizes, *state[:2])
        log_weights = jax.nn.log_softmax(state[2] - rate * losses)
        mixture = jnp.tensordot(jnp.exp(log_weights), points, 1)
        return mixture - params, (points, states, log_weights)

    return optax.GradientTransformationExtraArgs(init, update)
