"""A character transformer on a text file, trained by Scion beside Muon and AdamW.

    python examples/transformer.py shakespeare.txt --out loss.png

Scion runs at its defaults. The rivals' learning rates are the best that `python -m
benchmarks.training` found for this model on the "tiny Shakespeare" text.
"""

import argparse
import time
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import ofwjax
from ofwjax import layers

CONTEXT, BATCH_SIZE = 64, 16


class Transformer(nn.Module):
    characters: int
    width: int

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(self.characters, self.width, name="embed")(tokens)
        x += nn.Embed(CONTEXT, self.width, name="embed_position")(jnp.arange(CONTEXT))
        mask = nn.make_causal_mask(tokens)
        for _ in range(2):
            x += nn.MultiHeadAttention(4)(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(self.characters, name="head")(nn.LayerNorm()(x))


def problem(path, width, steps, seed):
    """The loss, the initial weights, the batches, and windows from the last tenth of the text."""
    characters, tokens = np.unique(np.fromfile(path, np.uint8), return_inverse=True)
    if len(tokens) < 20 * CONTEXT:
        raise SystemExit(f"{path} is too short: it needs {20 * CONTEXT} characters.")
    windows = np.lib.stride_tricks.sliding_window_view(np.int32(tokens), CONTEXT + 1)
    split, model = len(windows) * 9 // 10, Transformer(len(characters), width)
    starts = np.random.default_rng(seed).integers(split - CONTEXT, size=(steps, BATCH_SIZE))
    held_out = windows[np.linspace(split, len(windows) - 1, 256, dtype=int)]

    def loss_fn(params, batch):
        logits = model.apply(params, batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    params = jax.jit(model.init)(jax.random.key(seed), held_out[:1, :-1])
    return loss_fn, params, windows[starts], held_out


def muon(learning_rate):
    """Muon on each hidden kernel, read as the matrix that it is, and Adam on the rest."""

    def axes(keys, leaf):
        layer, name = (key.key for key in keys[-2:])
        if name != "kernel" or layer == "head":
            return None
        split = 1 if layer in ("query", "key", "value") else leaf.ndim - 1
        every = tuple(range(leaf.ndim))
        return optax.contrib.MuonDimensionNumbers(every[:split], every[split:])

    return optax.contrib.muon(
        learning_rate, muon_weight_dimension_numbers=lambda p: jax.tree.map_with_path(axes, p)
    )


def train(opt, loss_fn, params, batches, held_out, checks=20):
    """The steps, the seconds of training and the validation loss, at evenly spaced checks."""

    @jax.jit
    def step(params, state, batch):
        updates, state = opt.update(jax.grad(loss_fn)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    state, validate = opt.init(params), jax.jit(loss_fn)
    jax.block_until_ready(step(params, state, batches[0]))  # so that compiling is not timed
    curve, seconds = [], 0.0
    for stretch in np.array_split(range(len(batches)), min(checks, len(batches))):
        start = time.perf_counter()
        for index in stretch:
            params, state = step(params, state, batches[index])
        jax.block_until_ready(params)
        seconds += time.perf_counter() - start
        curve.append((stretch[-1] + 1, seconds, float(validate(params, held_out))))
    return np.array(curve)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--width", type=int, default=64, help="a multiple of 4")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("loss.png"))
    options = parser.parse_args()
    if options.out.exists():
        parser.error(f"{options.out} exists. Choose another name with --out.")
    steps = options.steps
    task = problem(options.text, options.width, steps, options.seed)
    optimisers = {
        "Scion": ofwjax.scion(horizon=steps, inputs=("embed",), outputs=("head",)),
        "Muon": muon(layers.trapezoid(steps, 0.02)),
        "AdamW": optax.adamw(layers.trapezoid(steps, 0.005)),
    }
    figure, (by_step, by_time) = plt.subplots(1, 2, figsize=(9, 3.5), sharey=True, layout="tight")
    for name, opt in optimisers.items():
        counts, seconds, losses = train(opt, *task).T
        print(f"{name}: validation loss {losses[-1]:.3f} after {seconds[-1]:.1f} s")
        by_step.plot(counts, losses, label=name)
        by_time.plot(seconds, losses)
    by_step.set(xlabel="Step", ylabel="Validation loss, in nats a character")
    by_time.set(xlabel="Seconds of training")
    by_step.legend()
    figure.savefig(options.out, dpi=110)


if __name__ == "__main__":
    main()
