import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ofwjax
from ofwjax import methods, sets
from ofwjax.methods import graphs

AGENTS, T = 4, 20
rng = np.random.default_rng(0)
TARGETS = rng.normal(0.3, 1.0, (T, AGENTS, 3))
# Not symmetric, so that a transposed matrix shows.
MIXING = 0.7 * np.eye(AGENTS) + 0.3 * np.roll(np.eye(AGENTS), 1, axis=1)


def squared_error(x, targets):
    return jnp.sum((x - targets) ** 2) / 2


def test_graphs_have_their_known_spectra():
    assert graphs.spectral_gap(graphs.complete(7)) == pytest.approx(1)
    assert graphs.spectral_gap(graphs.ring(9)) == pytest.approx(2 / 3 * (1 - np.cos(2 * np.pi / 9)))
    assert graphs.spectral_gap(np.eye(3)) == pytest.approx(0)
    grid = graphs.grid(2, 3)
    assert [np.flatnonzero(row).tolist() for row in grid[:2]] == [[0, 1, 3], [0, 1, 2, 4]]
    for mixing in (grid, graphs.ring(1), graphs.ring(2), graphs.grid(5, 5)):
        np.testing.assert_allclose([mixing.sum(0), mixing.sum(1)], 1)
    with pytest.raises(ValueError, match="symmetric"):
        graphs.metropolis([[0, 1], [0, 0]])


def test_euclidean_mirror_descent_matches_numpy(x64):
    dynamics, x = np.array([[1, 0.4, 0], [0, 1, 0], [0.2, 0, 0.9]]), np.zeros((AGENTS, 3))
    opt = methods.decentralised_mirror_descent(sets.Box(-0.5, 0.5), MIXING, 0.3, dynamics=dynamics)
    ours = ofwjax.run(opt, squared_error, x, TARGETS).params
    for targets in TARGETS:
        x = ((MIXING @ x - 0.3 * (x - targets)).clip(-0.5, 0.5) @ dynamics.T).clip(-0.5, 0.5)
    np.testing.assert_allclose(ours, x, atol=1e-12)


def test_entropic_mirror_descent_matches_numpy(x64):
    x = np.full((AGENTS, 3), 2 / 3)
    opt = methods.decentralised_mirror_descent(
        sets.Simplex(2.0), MIXING, 0.3, mirror="entropic", dynamics=lambda x: jnp.roll(x, 1)
    )
    ours = ofwjax.run(opt, squared_error, x, TARGETS).params
    for targets in TARGETS:
        x = MIXING @ x * np.exp(-0.3 * (x - targets))
        x = np.roll(2 * x / x.sum(1, keepdims=True), 1, axis=1)
    np.testing.assert_allclose(ours, x, atol=1e-12)


def test_an_entropic_weight_comes_back_from_underflow():
    costs = np.float32([[[200, 0]]] + [[[0, 100]]] * 3)
    opt = methods.decentralised_mirror_descent(sets.Simplex(), [[1]], 1.0, mirror="entropic")
    assert ofwjax.run(opt, jnp.vdot, jnp.full((1, 2), 0.5), costs).params[0, 0] > 0.99


@pytest.mark.parametrize(("name", "wealth"), [("msci", 0.9260), ("nyse-o", 27.0949)])
def test_one_entropic_agent_is_exponentiated_gradient(data, name, wealth):
    relatives = np.load(data / "prices" / f"{name}.npz")["relatives"]
    opt = methods.decentralised_mirror_descent(sets.Simplex(), [[1]], 0.05, mirror="entropic")
    start = sets.Simplex().start(relatives[:1])
    losses = ofwjax.run(opt, lambda x, r: -jnp.log(x[0] @ r), start, relatives).losses
    assert np.exp(-np.sum(losses, dtype=float)) == pytest.approx(wealth, rel=1e-3)


def test_conditional_gradient_matches_numpy(x64):
    x = start = rng.uniform(-0.5, 0.5, (AGENTS, 3))
    opt, sums = methods.decentralised_conditional_gradient(sets.L2Ball(), MIXING, 3.0, T), 0 * x
    ours = ofwjax.run(opt, squared_error, start, TARGETS).params
    for t, targets in enumerate(TARGETS, 1):
        d = 2 / (2 * 3.0 * T**0.75) * sums + 2 * (x - start[0])
        lengths = np.linalg.norm(d, axis=1, keepdims=True)
        sums = MIXING @ sums + (x - targets)
        x = x + (lengths > 0) * (-d / np.maximum(lengths, 1e-300) - x) / np.sqrt(t)
    np.testing.assert_allclose(ours, x, atol=1e-8)


def mirror_descent(domain, mixing=MIXING):
    return methods.decentralised_mirror_descent(domain, mixing, 0.2)


def conditional_gradient(domain, mixing=MIXING):
    return methods.decentralised_conditional_gradient(domain, mixing, 1.0, T)


each_network = pytest.mark.parametrize("make", [mirror_descent, conditional_gradient])
and_projection = pytest.mark.parametrize(
    "make", [mirror_descent, conditional_gradient, lambda d: methods.projected_descent(d, 0.2)]
)


@pytest.mark.slow(every=3)
@and_projection
@pytest.mark.usefixtures("standard_promotion")
def test_wrappers_dtypes_and_bad_rounds(make):
    """Masked, injected, accumulated and guarded at once, in bfloat16, with a NaN to skip."""
    inner = optax.inject_hyperparams(lambda radius: make(sets.EachLeaf(sets.L1Ball(radius))))(0.5)
    opt = optax.MultiSteps(optax.masked(inner, {"a": True, "b": False}), 2)
    opt = optax.apply_if_finite(opt.gradient_transformation(), 3)
    x = {"a": jnp.zeros((AGENTS, 3), jnp.bfloat16), "b": jnp.zeros(2, jnp.bfloat16)}
    targets = jnp.asarray(TARGETS + 2, jnp.bfloat16).at[3].set(jnp.nan)
    end = ofwjax.run(opt, lambda x, t: squared_error(x["a"], t), x, targets).params["a"]
    assert end.dtype == jnp.bfloat16 and end.sum() > 0.1 and jnp.abs(end).sum(1).max() <= 0.51


@pytest.mark.slow(every=3)
@and_projection
def test_a_continued_run_is_the_same_and_a_bad_round_is_named(make):
    opt, start, targets = make(sets.L1Ball()), jnp.zeros((AGENTS, 3)), np.float32(TARGETS)
    play = lambda x, stream, **state: ofwjax.run(opt, squared_error, x, stream, **state)  # noqa: E731
    half = play(start, targets[:10])
    rest = play(half.params, targets[10:], state=jax.tree.map(np.asarray, half.state))
    np.testing.assert_allclose(rest.params, play(start, targets).params, atol=1e-6)
    np.testing.assert_array_equal(play(start, 0 * targets).params, start)
    targets[7, 2, 0] = np.inf
    with pytest.raises(FloatingPointError, match="Round 7"):
        play(start, targets)


@each_network
def test_bad_arguments(make):
    ball = sets.L1Ball()
    with pytest.raises(ValueError, match="sum to 1"):
        make(ball, [[1, 0], [1, 0]])
    with pytest.raises(ValueError, match="square"):
        make(ball, np.ones(3) / 3)
    with pytest.raises(ValueError, match="leading axis of 4 agents"):
        make(ball).init(jnp.zeros(3))
    with pytest.raises(ValueError, match=r"violation is 1\b"):
        make(ball).init(jnp.zeros((AGENTS, 2)).at[1].set(1.0))
    start, targets = jnp.zeros((AGENTS, 3)), np.float32(TARGETS)
    traced = jax.jit(lambda w: ofwjax.run(make(ball, w), squared_error, start, targets))
    assert traced(2 * MIXING).first_bad_round in (0, 1)


def test_bad_mirrors_and_dynamics():
    make = methods.decentralised_mirror_descent
    with pytest.raises(ValueError, match="mirror must be"):
        make(sets.Simplex(), MIXING, 0.1, mirror="convex")
    with pytest.raises(TypeError, match="entropic step needs"):
        make(sets.L1Ball(), MIXING, 0.1, mirror="entropic")
    opt, x = make(sets.L1Ball(), MIXING, 0.1, dynamics=np.eye(2)), jnp.zeros((AGENTS, 3))
    with pytest.raises(ValueError, match=r"shape \(3, 3\)"):
        opt.update(x, opt.init(x), x)


SHARDED = """
import jax, numpy as np
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
import ofwjax
from ofwjax import methods, sets
mesh = jax.sharding.Mesh(np.array(jax.devices()), ["agents"])
rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("agents"))
x, costs = np.zeros((4, 3), "f"), np.random.default_rng(0).normal(size=(9, 4, 3)).astype("f")
for opt in (
    methods.decentralised_mirror_descent(sets.L2Ball(), methods.graphs.ring(4), 0.1),
    methods.decentralised_conditional_gradient(sets.L2Ball(), methods.graphs.ring(4), 1.0, 9),
):
    play = lambda x: ofwjax.run(opt, lambda x, c: (x * c).sum(), x, costs).params
    split = play(jax.device_put(x, rows))
    assert split.sharding.shard_shape(x.shape) == (2, 3), split.sharding
    np.testing.assert_allclose(split, play(x), atol=1e-4)
"""


@pytest.mark.slow
def test_agents_can_be_spread_over_devices():
    subprocess.run([sys.executable, "-c", SHARDED], check=True)
