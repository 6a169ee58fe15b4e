"""The two theorems: how dynamic regret grows with T, when the loss variation V_T does not."""

import jax.numpy as jnp
import numpy as np

import ofwjax
from examples.paper.common import Findings, panels, sampled
from ofwjax import regret, sets

SIZE = 20


def loss(x, target):
    return jnp.sum((x - target) ** 2)


def moving_target(rounds):
    """The same arc whatever the horizon, a little outside the unit L1 ball."""
    first, last = np.random.default_rng(0).normal(0, 1.5 / SIZE, (2, SIZE))
    angles = np.linspace(0, np.pi / 2, rounds)[:, None]
    return np.float32(np.cos(angles) * first + np.sin(angles) * last)


def measure(rounds, seeds):
    """V_T, OFW's regret and its bound, and OFW-inexact's mean regret: each from above."""
    domain, start, stream = sets.L1Ball(1.0), jnp.zeros(SIZE), moving_target(rounds)
    exact, inexact = ofwjax.ofw(domain, horizon=rounds), ofwjax.ofw_inexact(domain, horizon=rounds)
    runs = [ofwjax.run(exact, loss, start, stream)]
    runs += [ofwjax.run(inexact, loss, start, stream, **sampled(0.25, s)) for s in range(seeds)]
    losses = np.stack([run.losses for run in runs])
    measured = regret.dynamic(losses, loss, domain, start, stream)
    variation = regret.loss_variation(loss, domain, start, stream)
    bound = regret.constant_step_bound(
        losses[0],
        measured.comparator_losses,
        variation,
        step_size=rounds**-0.5,
        smoothness=2.0,
        diameter=domain.diameter(start),
    )
    final = np.asarray(measured.upper)[:, -1]
    return np.asarray(variation)[-1], final[0], np.asarray(bound)[-1], final[1:].mean()


def experiment(horizons=(250, 1000, 4000, 16_000, 64_000), seeds=5):
    variation, exact, bound, inexact = np.array([measure(T, seeds) for T in horizons]).T
    figure, axis = panels(size=(5.5, 3.6))
    rows = []
    for name, curve, style, theorem in (
        ("OFW", exact, "C0o-", "0.5"),
        ("OFW's explicit bound", bound, "C0--", "0.5"),
        ("OFW-inexact, 25%", inexact, "C1o-", "5/6"),
        ("V_T", variation, "k:", "held fixed"),
    ):
        exponent = round(np.polyfit(np.log(horizons), np.log(curve), 1)[0], 3) + 0.0
        axis.loglog(horizons, curve, style, label=f"{name}: slope {exponent:.2f}")
        ends = {f"T = {horizons[k]:,}": curve[k] for k in (0, -1)}
        rows.append({"Curve": name} | ends | {"Fitted exponent": exponent, "Theory": theorem})
    axis.set(xlabel="horizon T", ylabel="dynamic regret")
    axis.legend(fontsize=9)
    return Findings(rows, figure)
