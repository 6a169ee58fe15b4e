"""What a second call of `run` costs, on a horizon too short to take any time; and an update."""

from functools import partial

import jax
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


def serving(name, opt, size):
    """`Learner.update` beside a jitted call that only takes a batch and hands the state back."""
    start, batch = jnp.zeros(size), np.linspace(-1, 1, size, dtype=np.float32)
    learner, state = ofwjax.Learner(opt, squared_error, start), opt.init(start)
    empty = jax.jit(lambda *held, batch: held, keep_unused=True)

    def repeated(call):
        for _ in range(20 * CALLS):
            call()
        return 0.0

    ours = partial(repeated, lambda: learner.update(batch))
    theirs = partial(repeated, lambda: jax.block_until_ready(empty(start, state, batch=batch)))
    name = f"Learner.update, {name}, n = {size}"
    return Case(name, 20 * CALLS, ours, {"An empty call": theirs})


def cases(options):
    for size in (20,) if options.quick else (20, 1000):
        yield serving("ofw_inexact", ofwjax.ofw_inexact(sets.L1Ball(), 0.1, 0.5), size)
        yield serving("ofw_auto", ofwjax.ofw_auto(sets.L1Ball()), size)
    opt = ofwjax.ofw(sets.L1Ball(), 0.1)
    yield call("the same loss", opt, lambda: squared_error)
    yield call("in an optax chain", optax.chain(optax.clip(1.0), opt), lambda: squared_error)
    yield call("a new lambda each time", opt, lambda: lambda x, t: jnp.sum((x - t) ** 2))
    yield call("a subclass of Set", ofwjax.ofw(OwnBall(), 0.1), lambda: squared_error)
