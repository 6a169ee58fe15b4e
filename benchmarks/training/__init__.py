"""Scion against Muon and AdamW: the update alone here, and whole trainings in `__main__`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ofwjax
from benchmarks.harness import Case
from examples import transformer
from examples.transformer import muon
from ofwjax.layers import trapezoid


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


def jitted_step(opt, gradient_fn):
    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, batch):
        updates, state = opt.update(gradient_fn(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    return step


def to_a_loss(text):
    """Scion and Muon get the fewest steps, in 25s, that match AdamW's 600 to within 0.01."""
    loss_fn, start, batches, held_out = transformer.problem(text, 96, 600, seed=7)

    def trainer(opt, steps):
        step = jitted_step(opt, jax.grad(loss_fn))

        def job():
            params, state = jax.tree.map(jnp.copy, (start, opt.init(start)))
            for batch in batches[:steps]:
                params, state = step(params, state, batch)
            return params

        return job

    ours = trainer(ofwjax.scion(horizon=275, inputs="embed", outputs="head"), 275)
    rivals = {
        "Muon": trainer(muon(trapezoid(325, 0.02)), 325),
        "AdamW": trainer(optax.adamw(trapezoid(600, 0.005)), 600),
    }
    score = lambda params: float(loss_fn(params, held_out))  # noqa: E731
    guessing = np.log(len(start["params"]["embed"]["embedding"]))
    return Case("", 1, ours, rivals, repeats=2, score=score, trivial=guessing)


def update(name, **sizes):
    rng = np.random.default_rng(0)

    def random():
        draw = lambda shape: jnp.asarray(0.02 * rng.standard_normal(shape, np.float32))  # noqa: E731
        return jax.tree.map(draw, gpt2_shapes(**sizes), is_leaf=lambda x: isinstance(x, tuple))

    def stepper(opt):
        step, held = jitted_step(opt, lambda _, gradient: gradient), []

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
    return Case(name, calls, ours, {"Muon": stepper(muon(0.02))}, repeats=3)


def cases(options):
    yield update("update, width 64", width=64, depth=2, vocabulary=65, context=64)
    if not options.quick:
        yield update("update, width 320", width=320, depth=6, vocabulary=8000, context=256)
        yield update("update, GPT-2 small", width=768, depth=12, vocabulary=50257, context=1024)
