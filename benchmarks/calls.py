"""What a second call of `run` costs, on a horizon too short to take any time."""

import jax.numpy as jnp
import numpy as np
import optax

import ofwjax
from benchmarks.harness import Case
from benchmarks.problems import squared_error
from ofwjax import sets

CALLS = 50


class OwnBall(sets.Set):
    def lmo(self, direction):
        return ofwjax.lmo.l1_ball(direction)


def call(name, opt, make_loss):
    start, stream = jnp.zeros(5), jnp.ones((10, 5))

    def ours():
        results = [ofwjax.run(opt, make_loss(), start, stream) for _ in range(CALLS)]
        return np.sum(np.asarray(results[-1].losses))

    return Case(f"a call of run, {name}", CALLS, ours)


def cases(options):
    opt = ofwjax.ofw(sets.L1Ball(), 0.1)
    yield call("the same loss", opt, lambda: squared_error)
    yield call("in an optax chain", optax.chain(optax.clip(1.0), opt), lambda: squared_error)
    yield call("a new lambda each time", opt, lambda: lambda x, t: jnp.sum((x - t) ** 2))
    yield call("a subclass of Set", ofwjax.ofw(OwnBall(), 0.1), lambda: squared_error)
