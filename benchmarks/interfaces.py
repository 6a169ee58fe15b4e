"""`run` inside the user's `jit`, chain and `vmap`, beside a direct call and `sweep`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ofwjax
from benchmarks import horizons, problems
from benchmarks.harness import Case


def nested(shape, rounds):
    _, stream, start, domain, _ = horizons.problem(shape, rounds, "float32")
    opt, name = ofwjax.ofw(domain, horizon=rounds), horizons.describe(shape)
    alone = {"run": partial(horizons.total_loss, opt, start, stream)}
    jitted = jax.jit(partial(ofwjax.run, opt, problems.squared_error))
    in_jit = lambda: np.sum(jitted(start, stream).losses, dtype=float)  # noqa: E731
    yield Case(f"run inside jit, {name}", rounds, in_jit, alone)
    chained = partial(horizons.total_loss, optax.chain(optax.identity(), opt), start, stream)
    yield Case(f"run in a chain, {name}", rounds, chained, alone)


def mapped(shape, rounds, points):
    _, stream, start, domain, _ = horizons.problem(shape, rounds, "float32")
    steps, make_opt = jnp.geomspace(0.003, 0.3, points), partial(ofwjax.ofw, domain)

    def losses(step_size, stream):
        return ofwjax.run(make_opt(step_size), problems.squared_error, start, stream).losses

    def sweep():
        arguments = make_opt, problems.squared_error, start, stream, {"step_size": steps}
        return np.sum(np.asarray(ofwjax.sweep(*arguments, progress=False).total_loss))

    grid = jax.jit(jax.vmap(losses, (0, None)))
    name = f"run under vmap, {points} points, {horizons.describe(shape)}"
    return Case(name, rounds * points, lambda: grid(steps, stream).sum(), {"sweep": sweep})


def cases(options):
    yield from nested((130,), 50_000)
    yield mapped((130,), 2000, 64)
    if options.quick:
        return
    for shape, rounds in ((1100,), 10_000), ((700_001,), 100), ((60, 50), 400):
        yield from nested(shape, rounds)
    yield mapped((1100,), 1000, 16)
    yield mapped((1100,), 1000, 250)
    yield mapped((30_000,), 300, 24)
    yield mapped((60, 50), 100, 24)
