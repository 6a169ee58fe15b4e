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
RACE_STEPS = [0.01, 0.03, 0.1, 0.3, 1.0]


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
    problem = problems.make("L1", "squared", "slow", "noisy", 3, (1000,), 4000)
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


def regret_at_stride(opt, problem, stride):
    """The regret of a learner that sees every `stride`-th round, and holds its point in between."""
    start, seen = jnp.zeros(problem.seen.shape[1:]), problem.seen[::stride]
    played = ofwjax.run(opt, squared, start, seen, metrics={"x": ofwjax.metrics.iterate})
    # What is learned from one round is ready only when the learner takes its next.
    points = played.metrics["x"][np.arange(len(problem.seen)) // stride]
    return float(excess(points, problem.clean, problem.best))


def race(name, shape, rounds):
    """Rounds arrive as fast as the quicker method plays them; the slower skips what it misses."""
    domain = problems.DOMAINS[name]
    problem = problems.make(name, "squared", "slow", "noisy", 3, shape, rounds)
    opts = {"auto": ofw_auto(domain), "projected": projected_descent(domain, 0.1)}
    cost = microseconds(opts, jnp.zeros(shape), jnp.asarray(problem.seen[: rounds // 4]), 3)
    strides = (cost / cost.min()).round().astype(int)

    @functools.cache
    def regret_of(method, stride):
        tuned = [projected_descent(domain, step) for step in RACE_STEPS]
        candidates = [opts["auto"]] if method == "auto" else tuned
        return min(regret_at_stride(opt, problem, stride) for opt in candidates)

    auto, projected = (regret_of(method, int(stride)) for method, stride in strides.items())
    return {
        "Problem": f"{name}, {' x '.join(f'{side:,}' for side in shape)}",
        "`ofw_auto`, µs": cost["auto"],
        "Projected, µs": cost["projected"],
        "Regret ratio, equal rounds": regret_of("auto", 1) / regret_of("projected", 1),
        "Regret ratio, equal time": auto / projected,
    }


def races(quick):
    return pd.DataFrame(race(*case) for case in RACES[: 1 if quick else None]).set_index("Problem")
