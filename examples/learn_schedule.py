"""Learn a step-size schedule by differentiating the cumulative loss through whole horizons.

python examples/learn_schedule.py
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from matplotlib.figure import Figure

import ofwjax

ROUNDS, SIZE, KNOTS = 200, 10, 21


def draw_stream(key):
    """Noisy sightings of a target that jumps once, halfway."""
    target_key, noise_key = jax.random.split(key)
    targets = jax.random.ball(target_key, SIZE, shape=(2,)).repeat(ROUNDS // 2, axis=0)
    return targets, 0.2 * jax.random.normal(noise_key, targets.shape)


def loss(x, batch):
    target, noise = batch
    return jnp.sum((x - target) ** 2) + 2 * x @ noise  # the noise shows only in the gradient


def schedule(knots):
    return lambda t: jax.nn.sigmoid(
        jnp.interp(t.astype(float), jnp.linspace(0, ROUNDS, KNOTS), knots)
    )


def expected_loss(knots, key):
    opt = ofwjax.ofw(ofwjax.sets.L2Ball(1.0), schedule(knots))

    def total(key):
        return ofwjax.run(opt, loss, jnp.zeros(SIZE), draw_stream(key)).losses.sum()

    return jax.vmap(total)(jax.random.split(key, 32)).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("schedule.png"))
    out = parser.parse_args().out

    theorem = jnp.full(KNOTS, jax.scipy.special.logit(ROUNDS**-0.5))
    adam, evaluate = optax.adam(0.1), jax.jit(jax.value_and_grad(expected_loss))
    knots, state = theorem, adam.init(theorem)
    for key in jax.random.split(jax.random.key(0), 100):
        updates, state = adam.update(evaluate(knots, key)[1], state)
        knots = optax.apply_updates(knots, updates)

    figure = Figure(figsize=(7, 4), layout="constrained")
    axis = figure.subplots()
    for name, values in ("The theorem's step", theorem), ("The learned schedule", knots):
        print(
            f"{name}: cumulative loss {evaluate(values, jax.random.key(1))[0]:.2f} on new streams"
        )
        axis.semilogy(schedule(values)(jnp.arange(ROUNDS)), label=name)
    axis.set(xlabel="round", ylabel="step size", title="The target jumps at round 100")
    axis.legend()
    figure.savefig(out)
    print(f"Saved {out}")


if __name__ == "__main__":
    main()
