"""Delays, hints, previous points and bandits, against plain NumPy loops."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import ofwjax
from ofwjax import estimators, methods, metrics, sets

T, rng = 30, np.random.default_rng(0)
TARGETS = np.float32(rng.normal(0.3, 0.5, (T, 3)))
DELAYS = rng.integers(0, 7, T)
START, BALL = np.zeros(3, np.float32), sets.L2Ball()
OPT = ofwjax.ofw_inexact(BALL, 0.2, 0.5)


def squared(x, target):
    return jnp.sum((x - target) ** 2)


def switching(x, target, previous):
    return squared(x, target) + 3 * squared(x, previous)


def by_hand(delays, cost=0):
    x, previous, d, inbox, losses = np.zeros(3), np.zeros(3), np.zeros(3), {}, []
    for t, delay in enumerate(np.broadcast_to(delays, T)):
        losses.append(((x - TARGETS[t]) ** 2).sum() + cost * ((x - previous) ** 2).sum())
        inbox.setdefault(t + delay, []).append(2 * (x - TARGETS[t]) + 2 * cost * (x - previous))
        previous = x
        for gradient in inbox.get(t, []):
            d = (d + gradient) / 2
            x = x + 0.2 * (-d / np.linalg.norm(d) - x)
    return losses


@pytest.mark.parametrize("delay", [0, 3, T + 5, DELAYS])
def test_each_gradient_arrives_after_its_delay(delay):
    result = ofwjax.run(OPT, squared, START, TARGETS, delay=delay)
    assert_allclose(result.losses, by_hand(delay), rtol=1e-4)


def test_the_loss_sees_the_previous_point():
    result = ofwjax.run(OPT, switching, START, TARGETS, previous=True)
    assert_allclose(result.losses, by_hand(0, cost=3), rtol=1e-4)


@pytest.mark.slow(every=4)
@pytest.mark.parametrize("runner", ["halves", "stream", "checkpoint", "sweep"])
def test_every_runner_carries_the_feedback_across_its_cuts(runner, tmp_path):
    problem, options = (OPT, switching, START), {"previous": True, "delay": DELAYS}
    stream = partial(ofwjax.run_stream, *problem, chunk_size=4, **options)
    if runner == "halves":  # the second half needs a longer queue
        delays = np.where(np.arange(T) < 11, DELAYS % 3, DELAYS)
        first = ofwjax.run(*problem, TARGETS[:11], previous=True, delay=delays[:11])
        options |= {"state": first.state, "delay": delays[11:]}
        second = ofwjax.run(OPT, switching, first.params, TARGETS[11:], **options)
        assert_allclose(np.append(first.losses, second.losses), by_hand(delays, 3), rtol=1e-4)
        return
    if runner == "checkpoint":
        stream(TARGETS[:12], checkpoint=tmp_path)
        losses = stream(TARGETS, checkpoint=tmp_path).losses
    elif runner == "stream":
        losses = stream(TARGETS).losses
    else:
        make_opt = partial(ofwjax.ofw_inexact, BALL, 0.2)
        losses = ofwjax.sweep(make_opt, *problem[1:], TARGETS, {"rho": [0.5]}, **options).losses[0]
    assert_allclose(losses, by_hand(DELAYS, 3), rtol=1e-4)


def test_a_sweep_over_delays_gives_its_best_curve():
    result = ofwjax.sweep(lambda: OPT, squared, START, TARGETS, {"delay": [9, 1, 4]})
    expected = np.array([by_hand(delay) for delay in (9, 1, 4)])
    assert_allclose(result.losses, expected, rtol=1e-4)
    assert_allclose(result.best_result().losses, expected[expected.sum(1).argmin()], rtol=1e-4)


@pytest.mark.slow
def test_sparse_batches_of_growing_size_can_be_delayed():
    rows = np.float32(
        rng.normal(size=(T, 200)) * (rng.random((T, 200)) < np.linspace(0.02, 1, T)[:, None])
    )
    problem = OPT, lambda x, row: (row @ x - 1) ** 2, np.zeros(200, np.float32)
    chunks = (sparse.csr_array(part) for part in np.split(rows, 6))
    streamed = ofwjax.run_stream(*problem, chunks, chunked=True, delay=7)
    assert_allclose(
        streamed.losses, ofwjax.run(*problem, rows, delay=7).losses, rtol=1e-2, atol=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_opt", [partial(ofwjax.ofw_inexact, step_size=0.2, rho=0.5), ofwjax.ofw_auto]
)
def test_low_rank_params_can_be_delayed(make_opt):
    cells = rng.integers(20, size=(200, 2, 30))
    loss_fn = lambda x, cells: jnp.mean((x[cells[0], cells[1]] - 1) ** 2)  # noqa: E731
    start = ofwjax.LowRank.zeros((20, 20), 4)
    losses = ofwjax.run(make_opt(sets.NuclearBall(20.0)), loss_fn, start, cells, delay=2).losses
    assert (losses[:3] == 1).all() and losses[-20:].mean() < 0.5


@pytest.mark.slow
def test_a_delayed_run_has_a_derivative():
    def total(step_size):
        return ofwjax.run(
            ofwjax.ofw(BALL, step_size), squared, START, TARGETS, delay=2
        ).losses.sum()

    assert_allclose(jax.grad(total)(0.1), (total(0.101) - total(0.099)) / 0.002, rtol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("pace", [0.002, 0.06])
def test_ofw_auto_is_within_twice_the_best_projected_descent_at_any_delay(pace):
    targets = np.float32(0.1 * np.sin(pace * np.arange(2000)[:, None] + np.arange(8)))
    domain, delays = sets.L1Ball(), {"delay": [1, 5, 20, 50]}
    problem = squared, np.zeros(8, np.float32), targets
    grid = delays | {"step_size": np.geomspace(1e-4, 1, 17)}
    best = ofwjax.sweep(partial(methods.projected_descent, domain), *problem, grid).total_loss.min(
        1
    )
    assert (
        ofwjax.sweep(partial(ofwjax.ofw_auto, domain), *problem, delays).total_loss < 2 * best
    ).all()


def test_an_exact_hint_gives_the_next_rounds_vertex():
    opt = methods.frank_wolfe(BALL, methods.Optimistic(), 1.0)
    stream = TARGETS[:-1], TARGETS[1:]
    result = ofwjax.run(opt, lambda x, b: x @ b[0], START, stream, hint=lambda x, b: b[1])
    assert_allclose(result.losses[2:], -np.linalg.norm(TARGETS[2:-1], axis=1), rtol=1e-5)


def test_with_no_hint_the_optimistic_rule_extrapolates():
    opt = methods.frank_wolfe(BALL, methods.Optimistic(), 1.0)
    direction = 2 * TARGETS[-1] - TARGETS[-2]
    params = ofwjax.run(opt, jnp.vdot, START, TARGETS).params
    assert_allclose(params, -direction / np.linalg.norm(direction), rtol=1e-4)


@pytest.mark.slow(every=5)
@pytest.mark.parametrize("make", [estimators.two_point, estimators.one_point])
@pytest.mark.parametrize(
    ("domain", "shape"),
    [
        (sets.Simplex(), 4),
        (sets.L1Ball(2.0), 4),
        (sets.Birkhoff(), (3, 3)),
        (sets.NuclearBall(), (2, 3)),
    ],
)
def test_bandit_queries_are_feasible_and_unbiased_along_the_domain(make, domain, shape):
    cost = np.float32(np.random.default_rng(1).normal(size=shape))
    x, y = domain.lmo(-cost), domain.lmo(cost)  # a vertex leaves no room around it
    estimator, keys = make(domain, x, exploration=0.5), jax.random.split(jax.random.key(0), 40_000)
    draw = jax.jit(
        lambda f, keys: jax.lax.map(partial(estimator, f, x, cost), keys), static_argnums=0
    )
    assert draw(lambda x, _: domain.violation(x), keys[:99]).loss.max() < 1e-5
    slopes = np.tensordot(draw(jnp.vdot, keys).gradient, y - x, x.ndim)
    assert slopes.mean() == pytest.approx(np.vdot(cost, y - x), rel=0.1)


def test_a_bandit_is_charged_for_its_queries_and_learns():
    box, start = sets.Box(-1.0, 1.0), jnp.zeros(1)
    options = {"estimator": estimators.two_point(box, start), "key": jax.random.key(0)}
    problem = partial(ofwjax.ofw, box, 0.02), squared, start, jnp.full((200, 1), 0.3)
    grid = {"exploration": [0.5]}
    result = ofwjax.sweep(*problem, grid, metrics={"x": metrics.iterate}, **options)
    centres = 0.5 * result.metrics["x"][0, :, 0]
    assert_allclose(result.losses[0], (centres - 0.3) ** 2 + 0.25, rtol=1e-5)
    assert abs(centres[-1] - 0.3) < 0.02
    with pytest.raises(TypeError, match="bandit feedback"):
        ofwjax.run(ofwjax.ofw_auto(box), squared, start, jnp.ones((3, 1)), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delay": -1}, "delay must be in"),
        ({"delay": 1.5}, "whole number"),
        ({"delay": [1, 2]}, "each of the 30 rounds"),
        ({"hint": TARGETS}, "function of"),
        ({"previous": True}, r"loss_fn\(params, batch, previous\)"),
    ],
)
def test_bad_feedback(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ofwjax.run(OPT, squared, START, TARGETS, **options)


@pytest.mark.usefixtures("standard_promotion")
def test_pending_gradients_and_wrong_chains_are_not_passed_over():
    first = ofwjax.run(OPT, squared, START, TARGETS, delay=3)
    with pytest.raises(ValueError, match=r"state\.learner"):
        ofwjax.run(OPT, squared, first.params, TARGETS, state=first.state)
    with pytest.raises(ValueError, match="negates"):
        ofwjax.run(optax.chain(optax.sgd(0.1), OPT), squared, START, TARGETS, delay=3)
    with pytest.raises(ValueError, match="more rounds"):
        ofwjax.run_stream(OPT, squared, START, TARGETS, delay=[1, 2])


@pytest.mark.parametrize("opt", [OPT, optax.sgd(0.1)], ids=["ofw", "sgd"])
def test_a_traced_negative_delay_is_flagged(opt):
    play = jax.jit(lambda delay: ofwjax.run(opt, squared, START, TARGETS, delay=delay))
    assert play(2).first_bad_round == -1
    assert play(-1).first_bad_round == 0
