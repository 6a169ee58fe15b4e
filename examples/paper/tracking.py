"""Agents who track a moving target together, after Shahrampour and Jadbabaie (2018).

The target has a position and a nearly constant velocity in the plane. Each agent measures one of
those four numbers, with noise, so none can follow it alone.
"""

import jax.numpy as jnp
import numpy as np

import ofwjax
from examples.paper.common import Findings, panels
from ofwjax import methods, sets
from ofwjax.methods import graphs

SIDE, AGENTS, STEP_SIZE = 5, 25, 0.25
DYNAMICS = np.kron(np.eye(2), [[1, 0.1], [0, 1]])  # on (east, its speed, north, its speed)
MEASURED = np.eye(4, dtype="float32")[np.arange(AGENTS) * 4 // AGENTS]  # neighbours tend to agree


def flight(rng, rounds):
    """The target's states, and each agent's readings."""
    states = [np.array([0.0, 1.0, 0.0, 1.0])]
    for kick in rng.normal(size=(rounds - 1, 4)) * [0.005, 0.1, 0.005, 0.1]:
        states.append(DYNAMICS @ states[-1] + kick)
    readings = states @ MEASURED.T + rng.uniform(-1, 1, (rounds, AGENTS))
    return np.float32(states), np.float32(readings)


def loss(estimates, batch):
    return jnp.sum((jnp.sum(MEASURED * estimates, axis=1) - batch[1]) ** 2)


def network_regret(round):
    """The agents' mean excess of the whole network's expected loss, which the target minimises."""
    return jnp.mean((round.params - round.batch[0][None]) ** 2 @ MEASURED.mean(axis=0))


def experiment(rounds=1000, seeds=5):
    streams = [flight(np.random.default_rng(seed), rounds) for seed in range(seeds)]
    domain = sets.LinfBall(2 * max(float(np.abs(states).max()) for states, _ in streams))
    metrics = {"regret": network_regret, "estimates": ofwjax.metrics.iterate}
    networks = {
        "Complete": graphs.complete(AGENTS),
        "Grid": graphs.grid(SIDE, SIDE),
        "Ring": graphs.ring(AGENTS),
        "No edges": np.eye(AGENTS),
    }
    figure, (plane, axis) = panels(columns=2)
    plane.plot(*streams[0][0][:, ::2].T, "k--", label="target", zorder=3, linewidth=1)
    rows = []
    for name, mixing in networks.items():
        opt = methods.decentralised_mirror_descent(domain, mixing, STEP_SIZE, dynamics=DYNAMICS)
        start = jnp.zeros((AGENTS, 4))
        runs = [ofwjax.run(opt, loss, start, stream, metrics=metrics).metrics for stream in streams]
        curve = np.mean([np.cumsum(run["regret"]) for run in runs], axis=0)
        axis.semilogy(curve, label=name)
        plane.plot(*np.asarray(runs[0]["estimates"])[:, 0, ::2].T)
        gap = round(graphs.spectral_gap(mixing), 4)
        rows.append({"Graph": name, "Spectral gap": gap, "Regret a round": curve[-1] / rounds})
    plane.set(xlabel="east", ylabel="north", title="An agent that measures only east")
    axis.set(xlabel="round", ylabel="dynamic regret")
    figure.legend(loc="outside upper center", ncols=5, fontsize=9, frameon=False)
    return Findings(rows, figure)
