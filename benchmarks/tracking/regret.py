"""Each contestant's dynamic regret on each problem."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import ofwjax
from benchmarks.tracking import problems
from benchmarks.tracking.ader import ader
from ofwjax.methods.auto import ofw_auto
from ofwjax.methods.line_search import ofw_line_search
from ofwjax.methods.projected import projected_descent

KEYS = ["domain", "loss", "drift", "gradients", "seed"]
STEP_SIZES = 2.0 ** -np.arange(12)
RHOS = 3.0 ** -np.arange(6)
DESCENT_STEPS = 2.0 ** np.arange(-11, 4)
BOOSTS = 4.0 ** np.arange(6)
MEMBERS = [1, 2, 4, 12]


def regret(opt, domain, loss, problem):
    """The summed excess of the clean loss over its minimum in each round."""

    def loss_fn(x, targets):
        return loss(x, {"features": problem.features, "targets": targets})

    def excess(round):
        _, clean, best = round.batch
        return loss_fn(round.params, clean) - loss_fn(best, clean)

    start, stream = domain.start(problem.best[0]), problem[1:]
    result = ofwjax.run(opt, lambda x, b: loss_fn(x, b[0]), start, stream, metrics={"": excess})
    return result.metrics[""].sum()


def gradient_bound(domain, loss, problem):
    """The largest gradient norm over the rounds, each at the far side from its minimiser."""

    def norm(targets, best):
        batch = {"features": problem.features, "targets": targets}
        return jnp.linalg.norm(jax.grad(loss)(domain.lmo(best), batch))

    return jax.vmap(norm)(problem.seen, problem.best).max()


def baselines(domain, loss, problem):
    """The methods that are told the horizon, or are tuned in hindsight on each single problem."""
    rounds = len(problem.seen)

    def each(make_opt, *grid):
        points = (axis.ravel() for axis in np.meshgrid(*grid))
        return jax.vmap(lambda *p: regret(make_opt(domain, *p), domain, loss, problem))(*points)

    constants = rounds, gradient_bound(domain, loss, problem), domain.diameter(problem.best[0])
    aders = each(lambda domain, boost: ader(domain, *constants, boost), BOOSTS)
    return {
        "theorem": regret(ofwjax.ofw_inexact(domain, horizon=rounds), domain, loss, problem),
        "best pair": each(ofwjax.ofw_inexact, STEP_SIZES, RHOS).min(),
        "best projected": each(projected_descent, DESCENT_STEPS).min(),
        "Ader": aders[0],
        "tuned Ader": aders.min(),
    }


def adaptive(domain, loss, problem):
    """The methods that are told nothing."""
    opts = {
        "auto": ofw_auto(domain),
        "auto, one gradient": ofw_auto(domain, one_gradient=True),
        "line search": ofw_line_search(domain),
    }
    return {name: regret(opt, domain, loss, problem) for name, opt in opts.items()}


def sizes(domain, loss, problem):
    """`ofw_auto` with other numbers of members."""
    return {str(k): regret(ofw_auto(domain, members=k), domain, loss, problem) for k in MEMBERS}


def groups(quick, data):
    """Problems that share one compilation: the domain, the loss, the labels and the problems."""
    # The method was designed on seeds 0 to 2, and on other sizes and horizons.
    seeds, rounds = ([3], 300) if quick else (range(3, 9), 1500)
    cases = list(itertools.product(problems.DRIFTS, problems.GRADIENTS, seeds))
    pairs = list(itertools.product(problems.DOMAINS, problems.LOSSES))
    for domain, loss in pairs[::5] if quick else pairs:
        shape = (6, 4) if domain == "nuclear" else (30,)
        labels = [(domain, loss, *case) for case in cases]
        made = [problems.make(*label, shape, rounds) for label in labels]
        yield problems.DOMAINS[domain], problems.LOSSES[loss], labels, made
    for file in sorted((data / "prices").glob("*.npz")) if data else ():
        labels = [("simplex", "prices", file.stem, "exact", 0)]
        yield problems.DOMAINS["simplex"], problems.log_wealth, labels, [problems.prices(file)]


@functools.partial(jax.jit, static_argnums=(0, 2))
def play_all(contestants, domain, loss, stacked):
    # The baselines' grids are wide enough to fill the vector units, and would not fit if batched.
    batch_size = None if contestants is baselines else len(stacked.seen)
    return jax.lax.map(functools.partial(contestants, domain, loss), stacked, batch_size=batch_size)


def measure(contestants, quick, data):
    """A table with a row for each problem, and a column for each contestant."""
    tables = []
    for domain, loss, labels, made in groups(quick, data):
        regrets = play_all(contestants, domain, loss, jax.tree.map(lambda *a: np.stack(a), *made))
        index = pd.MultiIndex.from_tuples(labels, names=KEYS)
        tables.append(pd.DataFrame(jax.device_get(regrets), index))
        print(f"{contestants.__name__}: {labels[0][0]}, {labels[0][1]}", flush=True)
    table = pd.concat(tables)
    if not (table > 0).all(axis=None):
        raise RuntimeError(f"A regret is not positive:\n{table[~(table > 0).all(axis=1)]}")
    return table
