"""Online portfolio selection on the simplex, with and without transaction costs.

    python examples/portfolio.py nyse-o.npz

The file holds `relatives`, days x assets: each day's closing price over the day before's. NYSE(O)
and MSCI are published with the OLPS toolbox (Li, Sahoo and Hoi), at github.com/OLPS/OLPS.
"""

import argparse
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import ofwjax
from ofwjax import methods


def log_loss(weights, relatives):
    return -jnp.sum(jnp.log(relatives @ weights))


def loss_after_costs(cost, weights, days, previous):
    """The day's loss, after paying the share `cost` of all that is bought and sold."""
    yesterday, today = days
    held = previous * yesterday / (previous @ yesterday)  # prices have moved the last portfolio
    return log_loss(weights, today) - jnp.log1p(-cost * jnp.abs(weights - held).sum())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prices", type=Path)
    parser.add_argument("--cost", type=float, default=0.0025)
    parser.add_argument("--out", type=Path, default=Path("portfolio.png"))
    arguments = parser.parse_args()

    relatives, simplex = jnp.asarray(np.load(arguments.prices)["relatives"]), ofwjax.sets.Simplex()
    days = jnp.vstack([jnp.ones_like(relatives[:1]), relatives[:-1]]), relatives
    uniform = simplex.start(relatives[0])
    solution = ofwjax.solve(log_loss, simplex, uniform, relatives)
    strategies = {
        "Online Frank-Wolfe": (ofwjax.ofw(simplex, horizon=len(relatives)), uniform),
        "ofw_auto": (ofwjax.ofw_auto(simplex), uniform),
        "Exponentiated gradient": (methods.exponentiated_gradient(simplex, 0.05), uniform),
        "Online Newton step": (methods.portfolio_newton_step(simplex), uniform),
        "Uniform, rebalanced daily": (optax.set_to_zero(), uniform),
        "Best constant-rebalanced, in hindsight": (optax.set_to_zero(), solution.params),
    }

    figure = Figure(figsize=(11, 4.5), layout="constrained")
    axes = dict(zip((0.0, arguments.cost), figure.subplots(1, 2, sharey=True), strict=True))
    for name, (opt, start) in strategies.items():
        finals = []
        for cost, axis in axes.items():
            losses = ofwjax.run(
                opt, partial(loss_after_costs, cost), start, days, previous=True
            ).losses
            wealth = np.exp(-np.cumsum(np.asarray(losses, float)))
            axis.semilogy(wealth, label=name, linewidth=1)
            axis.set(xlabel="trading day", title=f"{arguments.prices.stem}, costs of {cost:.2%}")
            finals.append(wealth[-1])
        print(f"{name}: final wealth {finals[0]:.4f}, and {finals[-1]:.4f} after costs")
    print(f"The Frank-Wolfe gap puts the last within {float(solution.gap):.2%} of the true best.")
    axes[0].set_ylabel("wealth")
    axes[0].legend()
    figure.savefig(arguments.out)
    print(f"Saved {arguments.out}")


if __name__ == "__main__":
    main()
