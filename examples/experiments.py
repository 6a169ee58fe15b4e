"""A paper's experiments: for each of three problems, a table and a figure in a PNG file."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import ofwjax
from ofwjax import methods, sets

T, rng = 500, np.random.default_rng(0)
weights, matrix = np.arange(50) < 5, np.outer(*rng.normal(size=(2, 30)))
streets = [(k, k + 6) for k in range(30)] + [(k, k + 1) for k in range(36) if k % 6 < 5]


def examples(key, t):  # Each row is its features times its label. The weights move on halfway.
    features = jax.random.normal(key, (64, 50))
    return features * jnp.sign(features @ jnp.roll(1.0 * weights, t // 250))[:, None]


def entries(key, t):  # A tenth of a matrix that slowly fades.
    return jax.random.bernoulli(key, 0.1, (30, 30)), matrix * jnp.cos(t / 500)


def costs(key, t):  # Noisy travel times on a 6 x 6 grid.
    return 2 + jnp.sin(t / 100 + np.arange(60)) + jax.random.uniform(key, (60,))


nuclear = sets.NuclearBall(30)
problems = {
    "logistic": (examples, lambda x, rows: jax.nn.softplus(-rows @ x).mean(), sets.L1Ball(5), 50),
    "completion": (entries, lambda x, b: jnp.mean(b[0] * (x - b[1]) ** 2), nuclear, (30, 30)),
    "paths": (costs, jnp.vdot, sets.DagPaths(streets, 0, 35), 60),
}
rates, bounds = np.geomspace(1e-3, 1, 7), {"gradient_bound": np.geomspace(1e-5, 10, 7)}
rivals = {
    "ofw_auto": ofwjax.ofw_auto,
    "OFW, inexact": (ofwjax.ofw_inexact, {"step_size": rates, "rho": rates}),
    "Conditional gradient": (partial(methods.optimised_conditional_gradient, horizon=T), bounds),
    "Perturbed leader": (partial(methods.perturbed_leader, horizon=T), bounds),
}
for name, (make_batch, loss_fn, domain, shape) in problems.items():
    start, stream = domain.start(jnp.zeros(shape)), ofwjax.Generated(make_batch, T)
    comparison = ofwjax.compare(rivals, loss_fn, domain, start, stream, seeds=3)
    print(f"\n{name}\n{comparison.table.to_string(float_format='{:.3g}'.format)}")
    comparison.plot(name).savefig(f"{name}.png")
