"""Each contestant's dynamic regret on each problem."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import ofwjax
from benchmarks.tracking import problems
from ofwjax.methods.auto import ofw_auto
from ofwjax.methods.line_search import ofw_line_search
from ofwjax.methods.projected import projected_descent

KEYS = ["domain", "loss", "drift", "gradients", "seed"]
STEP_SIZES = 2.0 ** -np.arange(12)
RHOS = 3.0 ** -np.arange(6)
DESCENT_STEPS = 2.0 ** np.arange(-11, 4)
BOOSTS = 4.0 ** np.arange(6)
MEMBERS = [1, 2, 3, 8]
SMALL = {"L1": (30,), "L2": (30,), "simplex": (30,), "nuclear": (6, 4)}
WIDE = [
    ("L1", (300,), "squared"),
    ("L1", (300,), "logistic"),
    ("simplex", (300,), "squared"),
    ("L1", (3000,), "squared"),
    ("nuclear", (30, 40), "squared"),
    ("Birkhoff", (12, 12), "squared"),
    ("paths", (len(problems.STREETS),), "squared"),
]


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


def over_grid(make_opt, grid, domain, loss, problem):
    points = (axis.ravel() for axis in np.meshgrid(*grid))
    return jax.vmap(lambda *p: regret(make_opt(domain, *p), domain, loss, problem))(*points)


def simple(*case):
    """Standing still, and the methods of one step size, tuned in hindsight on each problem."""
    domain = case[0]
    projected = (
        over_grid(projected_descent, [DESCENT_STEPS], *case).min()
        if domain.has_projection()
        else jnp.nan
    )
    return {
        "standing still": regret(ofwjax.ofw(domain, step_size=0.0), *case),
        "best pair": over_grid(ofwjax.ofw_inexact, [STEP_SIZES, RHOS], *case).min(),
        "best projected": projected,
    }


def baselines(domain, loss, problem):
    """The methods that are told the horizon, or are tuned in hindsight on each single problem."""
    rounds, case = len(problem.seen), (domain, loss, problem)
    constants = gradient_bound(*case), rounds
    aders = over_grid(lambda d, boost: ofwjax.methods.ader(d, *constants, boost), [BOOSTS], *case)
    theorem = regret(ofwjax.ofw_inexact(domain, horizon=rounds), *case)
    return simple(*case) | {"theorem": theorem, "Ader": aders[0], "tuned Ader": aders.min()}


def main_rivals(domain, loss, problem):
    """`simple`, and `ofw_auto` on the set itself and on its oracle alone."""
    views = {"auto": domain, "auto, oracle alone": ofwjax.sets.Custom(domain.lmo)}
    autos = {name: regret(ofw_auto(view), domain, loss, problem) for name, view in views.items()}
    return simple(domain, loss, problem) | autos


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


def group(name, domain, shape, loss, seeds, rounds):
    """Problems that share one compilation: the domain, the loss, the labels and the problems."""
    cases = list(itertools.product(problems.DRIFTS, problems.GRADIENTS, seeds))
    made = [problems.make(domain, loss, *case, shape, rounds) for case in cases]
    labels = [(name, loss, *case) for case in cases]
    return problems.DOMAINS[domain], problems.LOSSES[loss], labels, made


def small_groups(quick):
    # The method's constants were chosen on seeds 0, 1, 2 and 11, at other sizes and horizons.
    seeds, rounds = ([3], 300) if quick else (range(3, 9), 1500)
    pairs = list(itertools.product(SMALL, problems.LOSSES))
    for domain, loss in pairs[::5] if quick else pairs:
        yield group(domain, domain, SMALL[domain], loss, seeds, rounds)


def wide_groups(quick):
    seeds, rounds = ([3], 100) if quick else (range(3, 6), 1000)
    for domain, shape, loss in WIDE[-2:] if quick else WIDE:
        yield group(describe(domain, shape), domain, shape, loss, seeds, rounds)


def describe(domain, shape):
    return f"{domain}, {' x '.join(f'{side:,}' for side in shape)}"


@functools.partial(jax.jit, static_argnums=(0, 2))
def play_all(contestants, domain, loss, stacked):
    return jax.lax.map(functools.partial(contestants, domain, loss), stacked)


def measure(contestants, groups):
    """A table with a row for each problem, and a column for each contestant."""
    tables = []
    for domain, loss, labels, made in groups:
        regrets = play_all(contestants, domain, loss, jax.tree.map(lambda *a: np.stack(a), *made))
        index = pd.MultiIndex.from_tuples(labels, names=KEYS)
        tables.append(pd.DataFrame(jax.device_get(regrets), index))
        print(f"{contestants.__name__}: {labels[0][0]}, {labels[0][1]}", flush=True)
    table = pd.concat(tables)
    if (table <= 0).any(axis=None):
        raise RuntimeError(f"A regret is not positive:\n{table[(table <= 0).any(axis=1)]}")
    return table
