"""A convolutional network on scikit-learn's digits, by Scion, by chosen constraints and by Adam.

    python examples/digits.py

Under "Frank-Wolfe", each kernel stays in a ball set by its initial weights; Adam trains the biases.
"""

import argparse
from functools import partial

import flax.linen as nn
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import ofwjax
from ofwjax import layers, sets

BATCH_SIZE = 64


class Network(nn.Module):
    @nn.compact
    def __call__(self, images):
        features = nn.relu(nn.Conv(8, (3, 3), padding="VALID")(images[..., None]))
        hidden = nn.relu(nn.Dense(64)(features.reshape(len(images), -1)))
        return nn.Dense(10, name="head")(hidden)


def loss(params, batch):
    images, labels = batch
    logits = Network().apply({"params": params}, images)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def problem(rounds, seed):
    """The loss, the initial weights, the batches and the test set."""
    digits = load_digits()
    images, test_images, labels, test_labels = train_test_split(
        np.float32(digits.images / 16), digits.target, random_state=seed, stratify=digits.target
    )
    batches = np.random.default_rng(seed).integers(len(labels), size=(rounds, BATCH_SIZE))
    params = jax.jit(Network().init)(jax.random.key(seed), images[:1])["params"]
    return loss, params, (images[batches], labels[batches]), (test_images, test_labels)


def compare(rounds=1000, seed=0):
    """Each optimiser's test accuracy, and each kernel's final norm as a share of its radius."""
    _, params, batches, (test_images, test_labels) = problem(rounds, seed)
    domains = layers.balls_around(params, sets.ColumnNormBall, factor=2.0)
    step_size = optax.linear_schedule(0.02, 0.0, rounds)
    adam = optax.adam(optax.linear_schedule(1e-2, 0.0, rounds))
    method = partial(ofwjax.ofw_inexact, step_size=step_size, rho=0.1)
    optimisers = {
        "Adam": adam,
        "Frank-Wolfe": layers.constrain(domains, method, adam),
        "Scion": ofwjax.scion(horizon=rounds, outputs=("head",)),
    }

    accuracies, trained = {}, {}
    for name, opt in optimisers.items():
        trained[name] = ofwjax.run(opt, loss, params, batches).params
        logits = jax.jit(Network().apply)({"params": trained[name]}, test_images)
        accuracies[name] = np.mean(np.argmax(logits, 1) == test_labels)
    balls = {name: layer["kernel"] for name, layer in domains.items()}
    shares = {
        name: float(ball.norm(trained["Frank-Wolfe"][name]["kernel"]) / ball.radius)
        for name, ball in balls.items()
    }
    return accuracies, shares


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    accuracies, shares = compare(**vars(parser.parse_args()))
    for name, accuracy in accuracies.items():
        print(f"{name}: test accuracy {accuracy:.1%}")
    for name, share in shares.items():
        print(f"{name}'s kernel ends at {share:.0%} of its radius")


if __name__ == "__main__":
    main()
