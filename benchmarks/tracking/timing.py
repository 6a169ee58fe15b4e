"""What a round costs, and the regret when time rather than rounds is the budget."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import ofwjax
from benchmarks.harness import seconds
from benchmarks.tracking import problems, regret
from ofwjax.methods.auto import ofw_auto
from ofwjax.methods.line_search import ofw_line_search
from ofwjax.methods.projected import projected_descent

# domain, shape, rounds
RACES = [("L1", (1000,), 2000), ("L2", (1000,), 2000), ("nuclear", (200, 200), 80)]
RACES += [("Birkhoff", (12, 12), 2000), ("paths", (len(problems.STREETS),), 2000)]
RACE_STEPS, RACE_RHOS = [0.003, 0.01, 0.03, 0.1, 0.3, 1.0], [0.03, 0.2, 1.0]


def squared(x, targets):
    return problems.squared(x, {"targets": targets})


def microseconds(opts, start, stream, repeats):
    """Each optimiser's best time for a round. They take turns, to share the machine's moods."""

    def play(opt):
        return ofwjax.run(opt, squared, start, stream).losses[-1]

    times = [
        [seconds(functools.partial(play, opt))[0] for opt in opts.values()]
        for _ in range(repeats + 1)
    ]
    return pd.Series(1e6 * np.min(times[1:], axis=0) / len(stream), list(opts))


def costs(quick):
    """The time of a round on the L1 ball at n = 1,000, under the names of the regret tables."""
    domain = problems.DOMAINS["L1"]
    problem = problems.make("L1", "squared", "slow", "noisy", 3, (1000,), 20_000)
    opts = {
        "best pair": ofwjax.ofw_inexact(domain, 0.02, 0.1),
        "best projected": projected_descent(domain, 0.1),
        "line search": ofw_line_search(domain),
        **{str(k): ofw_auto(domain, members=k) for k in regret.MEMBERS},
        "auto": ofw_auto(domain),
        "auto, one gradient": ofw_auto(domain, one_gradient=True),
    }
    return microseconds(opts, jnp.zeros(1000), jnp.asarray(problem.seen), 2 if quick else 8)


@jax.jit
def excess(points, clean, best):
    return squared(points, clean) - squared(best, clean)


def regret_at_stride(opt, start, problem, stride):
    """The regret of a learner that sees every `stride`-th round, and holds its point in between."""
    seen = problem.seen[::stride]
    played = ofwjax.run(opt, squared, start, seen, metrics={"x": ofwjax.metrics.iterate})
    # What is learned from one round is ready only when the learner takes its next.
    points = played.metrics["x"][np.arange(len(problem.seen)) // stride]
    return float(excess(points, problem.clean, problem.best))


def race(name, shape, rounds):
    """Rounds arrive as fast as the quicker method plays them; the slower skips what it misses."""
    domain = problems.DOMAINS[name]
    problem = problems.make(name, "squared", "slow", "noisy", 3, shape, rounds)
    # The stream that is timed is long enough to hide the fixed cost of a call.
    copies = 10 if np.prod(shape) <= 1000 else 1
    start, stream = domain.start(jnp.zeros(shape)), jnp.concatenate([problem.seen] * copies)
    grids = {"auto": [ofw_auto(domain)]}
    grids["best pair"] = [ofwjax.ofw_inexact(domain, s, r) for s in RACE_STEPS for r in RACE_RHOS]
    if domain.has_projection():
        grids["best projected"] = [projected_descent(domain, step) for step in RACE_STEPS]

    def best(method, stride):
        candidates = grids[method]
        regrets = [regret_at_stride(opt, start, problem, stride) for opt in candidates]
        return min(regrets), candidates[np.argmin(regrets)]

    regrets, opts = zip(*(best(method, 1) for method in grids), strict=True)
    cost = microseconds(dict(zip(grids, opts, strict=True)), start, stream, 3)
    for rival, theirs in list(zip(grids, regrets, strict=True))[1:]:
        pair = cost[["auto", rival]]
        ours, slowed = (best(method, round(time / pair.min()))[0] for method, time in pair.items())
        yield {
            "Problem": regret.describe(name, shape),
            "Rival": rival,
            "`ofw_auto`, µs": cost["auto"],
            "Rival, µs": cost[rival],
            "Regret ratio, equal rounds": regrets[0] / theirs,
            "Regret ratio, equal time": ours / slowed,
        }


def races(quick):
    rows = [row for case in RACES[: 1 if quick else None] for row in race(*case)]
    return pd.DataFrame(rows).set_index("Problem")
