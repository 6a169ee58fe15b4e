"""Scion against Muon and AdamW: the update alone here, and whole trainings in `__main__`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ofwjax
from benchmarks.harness import Case
from examples.transformer import muon


def gpt2_shapes(width, depth, vocabulary, context):
    def dense(inputs, outputs):
        return {"kernel": (inputs, outputs), "bias": (outputs,)}

    norm = {"scale": (width,), "bias": (width,)}
    block = {
        "norm_1": norm,
        "attention": dense(width, 3 * width),
        "merge": dense(width, width),
        "norm_2": norm,
        "up": dense(width, 4 * width),
        "down": dense(4 * width, width),
    }
    tables = {"tokens": (vocabulary, width), "positions": (context, width)}
    blocks = {f"block_{k}": block for k in range(depth)}
    return blocks | {name: {"embedding": shape} for name, shape in tables.items()} | {"norm": norm}


def update(name, **sizes):
    rng = np.random.default_rng(0)

    def random():
        draw = lambda shape: jnp.asarray(0.02 * rng.standard_normal(shape, np.float32))  # noqa: E731
        return jax.tree.map(draw, gpt2_shapes(**sizes), is_leaf=lambda x: isinstance(x, tuple))

    def stepper(opt):
        @jax.jit(donate_argnums=(0, 1))
        def step(params, state, gradient):
            updates, state = opt.update(gradient, state, params)
            return optax.apply_updates(params, updates), state

        held = []

        def job():
            if not held:
                held[:] = (params := random()), opt.init(params)
            for _ in range(calls):
                held[:] = step(*held, gradient)
            jax.block_until_ready(held)
            return 0.0

        return job

    gradient, calls = random(), max(1, (256 // sizes["width"]) ** 3)
    ours = stepper(ofwjax.scion(horizon=5000, inputs="positions", outputs="tokens"))
    return Case(name, calls, ours, {"Muon": stepper(muon(0.02))}, target=1.5, repeats=3)


def cases(options):
    yield update("update, width 64", width=64, depth=2, vocabulary=65, context=64)
    yield update("update, width 320", width=320, depth=6, vocabulary=8000, context=256)
    if not options.quick:
        yield update("update, GPT-2 small", width=768, depth=12, vocabulary=50257, context=1024)
