"""The symmetric completion experiment of Mokhtari, Hassani and Karbasi (JMLR 2020)."""

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

import ofwjax
from examples.paper.common import Findings, panels
from ofwjax import sets

# batch, whether gradients are averaged, published error
SETTINGS = [(10, True, 0.25), (1000, True, 2.3e-3), (1000, False, 0.55)]


def loss(x, batch):
    places, values = batch
    return jnp.sum((x.ravel()[places] - values) ** 2)


def relative_error(observed, matrix, round):
    return jnp.sum(observed * (round.params - matrix) ** 2) / jnp.sum(observed * matrix**2)


def step_size(count):
    return 1 / (count + 2)


def rho(count):
    return (count.astype(float) + 2) ** (-2 / 3)


def experiment(side=200, rounds=10_000, settings=SETTINGS):
    rng = np.random.default_rng(0)
    factor, noise = rng.normal(size=(side, 10)), rng.normal(size=(side, side))
    matrix = np.float32(factor @ factor.T + (noise + noise.T) / 10)
    observed = np.triu(rng.random((side, side)) < 0.8)
    observed |= observed.T
    domain, start = sets.UnitSpectraplex(float(np.sum(factor**2))), jnp.zeros((side, side))
    metrics = {"error": Partial(relative_error, np.float32(observed), matrix)}

    figure, axis = panels(size=(5.5, 3.6))
    rows = []
    for batch, averaged, published in settings:
        places = rng.choice(np.flatnonzero(observed).astype("int32"), (rounds, batch))
        opt = (
            ofwjax.ofw_inexact(domain, step_size, rho)
            if averaged
            else ofwjax.ofw(domain, step_size)
        )
        result = ofwjax.run(opt, loss, start, (places, matrix.ravel()[places]), metrics=metrics)
        errors = np.asarray(result.metrics["error"])
        name = f"Batch {batch:,}" + ("" if averaged else ", no averaging")
        (line,) = axis.semilogy(errors, label=name)
        axis.plot(rounds, published, "*", color=line.get_color(), markersize=10)
        rows.append({"Setting": name, "Error": errors[-1], "Published": published})
    axis.set(xlabel="round", ylabel="relative squared error", title="Stars are published figures")
    axis.legend(fontsize=9)
    return Findings(rows, figure)
