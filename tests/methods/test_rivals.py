"""The rivals against published figures, general solvers, and their bounds on hard losses."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import lsq_linear

import ofwjax
from ofwjax import methods, metrics, sets
from ofwjax.methods import graphs

rng = np.random.default_rng(0)
BALL = sets.L2Ball()  # D = 2


def squared(x, target):
    return jnp.sum((x - target) ** 2) / 2


def hard_costs(rounds, kind, n=4):
    """Unit gradients that defeat the leader, random signs, or a best point that changes sides."""
    t, first = np.arange(rounds), np.eye(n)[0]
    costs = {
        "alternating": np.outer(np.where(t == 0, 0.5, (-1.0) ** t), first),
        "random": np.random.default_rng(rounds).choice([-1, 1], (rounds, n)) / n**0.5,
        "turning": np.outer(np.where(t < rounds // 3, 1, -1), first),
    }
    return np.float32(costs[kind])


def static_regret(opt, costs):
    losses = ofwjax.run(opt, jnp.vdot, jnp.zeros(costs.shape[1]), costs).losses
    return float(losses.sum()) + np.linalg.norm(costs.sum(0))


@pytest.mark.slow(every=4)
@pytest.mark.parametrize(
    ("make_opt", "bound"),
    [
        (lambda T: methods.perturbed_leader(BALL, 1.0, T, block=1), lambda T: 2 * (4 * T) ** 0.5),
        (lambda T: methods.perturbed_leader(BALL, 1.0, T), lambda T: 2 * 4**0.5 * T ** (2 / 3)),
        (lambda T: methods.hazan_kale_ofw(BALL, 1.0), lambda T: 2 * T**0.75),
        (lambda T: methods.ader(BALL, 1.0, T), lambda T: 0.75 * 2 * (14 * T) ** 0.5 + 4 * T**0.5),
    ],
)
def test_static_regret_on_hard_linear_losses(make_opt, bound):
    rounds = 20_000  # here every bound is under a quarter of what the leader or a fixed point loses
    assert bound(rounds) < rounds / 4
    for kind in "alternating", "random", "turning":
        assert static_regret(make_opt(rounds), hard_costs(rounds, kind)) < bound(rounds)


@pytest.mark.slow
def test_one_shot_fw_has_its_rate_on_noisy_losses():
    targets = np.float32(rng.normal(0.2, 1, (64_000, 4)))
    result = ofwjax.run(
        methods.one_shot_fw(BALL), squared, jnp.zeros(4), targets, metrics={"x": metrics.iterate}
    )
    regret = np.cumsum(((np.float64(result.metrics["x"]) - 0.2) ** 2).sum(1) / 2)
    assert np.log(regret[-1] / regret[999]) / np.log(64) < 2 / 3


@pytest.mark.slow
def test_decentralised_mirror_descent_has_its_rate_on_a_target_that_follows_the_dynamics():
    turn = np.float32([[np.cos(0.1), -np.sin(0.1)], [np.sin(0.1), np.cos(0.1)]])

    def regret(rounds):
        path = 0.7 * np.stack([np.cos(0.1 * np.arange(rounds)), np.sin(0.1 * np.arange(rounds))], 1)
        seen = np.float32(path[:, None] + rng.normal(size=(rounds, 6, 2)))
        opt = methods.decentralised_mirror_descent(
            BALL, graphs.ring(6), rounds**-0.5, dynamics=turn
        )
        points = ofwjax.run(
            opt, squared, jnp.zeros((6, 2)), seen, metrics={"x": metrics.iterate}
        ).metrics["x"]
        return ((np.float64(points) - path[:, None]) ** 2).sum()

    assert 0.35 < np.log(regret(40_000) / regret(400)) / np.log(100) < 0.6


def test_ader_is_its_experts_under_exponential_weights():
    rounds, targets = 30, np.float32(rng.normal(size=(30, 2)))
    ranks = np.arange(1, 5)
    steps = 2.0 ** (ranks - 1) * 2 / 3 * (3.5 / rounds) ** 0.5
    points, weights = np.zeros((4, 2)), 1 / (ranks * (ranks + 1))
    for target in targets:
        weights *= np.exp(-((8 / rounds) ** 0.5) / 6 * ((points - target) ** 2).sum(1) / 2)
        points -= steps[:, None] * (points - target)
        points /= np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1)
    result = ofwjax.run(methods.ader(BALL, 3.0, rounds), squared, jnp.zeros(2), targets)
    assert_allclose(result.params, weights @ points / weights.sum(), atol=1e-5)


def test_online_newton_step_projects_in_its_own_norm():
    rows = np.float32(rng.normal(size=(40, 5)) * np.geomspace(3, 0.1, 5))
    x, metric = np.zeros(5), 0.5 * np.eye(5)
    for row in np.float64(rows):
        gradient = (row @ x - 1) * row
        metric += np.outer(gradient, gradient)
        root = np.linalg.cholesky(metric).T
        x = lsq_linear(
            root, root @ (x - np.linalg.solve(metric, gradient) / 0.3), (-0.4, 0.4), "bvls"
        ).x
    opt = methods.online_newton_step(sets.Box(-0.4, 0.4), gamma=0.3, epsilon=0.5)
    result = ofwjax.run(opt, lambda x, row: (row @ x - 1) ** 2 / 2, jnp.zeros(5), rows)
    assert_allclose(result.params, x, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "wealths"), [("msci", (0.9260, 0.86)), ("nyse-o", (27.0949, 109.19))]
)
def test_the_wealths_of_the_olps_toolbox(data, name, wealths):
    relatives, simplex = np.load(data / "prices" / f"{name}.npz")["relatives"], sets.Simplex()
    start = simplex.start(jnp.zeros(relatives.shape[1]))
    opts = methods.exponentiated_gradient(simplex, 0.05), methods.portfolio_newton_step(simplex)
    for opt, wealth, tolerance in zip(opts, wealths, (1e-4, 6e-3), strict=True):
        losses = ofwjax.run(opt, lambda x, r: -jnp.log(r @ x), start, np.float32(relatives)).losses
        assert np.exp(-np.sum(losses, dtype=float)) == pytest.approx(wealth, rel=tolerance)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: methods.exponentiated_gradient(BALL, 0.1), "needs sets.Simplex"),
        (lambda: methods.portfolio_newton_step(BALL), "needs a Simplex"),
        (lambda: methods.online_newton_step(BALL, 0.0), "gamma"),
        (lambda: methods.ader(sets.SpectralBall(), 1.0, 9), "no projection"),
        (lambda: methods.perturbed_leader(BALL, 1.0, 9, block=0), "block"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
