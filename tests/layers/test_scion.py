import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import ofwjax
from ofwjax import layers, sets

SHAPES = {"embed": (7, 4), "mix": (2, 4, 12), "bias": (12,), "head": (12, 7)}
NAMES = {"inputs": ("embed",), "outputs": ("head",)}
RADII = {"input": 2.0, "hidden": 3.0, "output": 9.0, "vector": 1.5}


def draw(seed, scale=0.1, dtype=jnp.float32):
    rng = np.random.default_rng(seed)
    return {name: jnp.asarray(rng.normal(0, scale, shape), dtype) for name, shape in SHAPES.items()}


def play(opt, params, gradients):
    @jax.jit
    def step(params, state, gradient):
        updates, state = opt.update(gradient, state, params)
        return optax.apply_updates(params, updates), state

    state = opt.init(params)
    for gradient in gradients:
        params, state = step(params, state, gradient)
    return params, state


def unit_vertex(name, d):
    if name == "mix":
        left, _, right = np.linalg.svd(d, full_matrices=False)
        return "hidden", -np.sqrt(12 / 4) * left @ right
    if name == "head":
        return "output", -np.sign(d) / 12
    return "input" if name == "embed" else "vector", -d / np.sqrt((d**2).mean(-1, keepdims=True))


def test_it_is_algorithm_2_with_the_published_norms_and_any_schedules():
    step, rho, growth = (lambda t: 0.3 / (1 + t)), (lambda t: 0.5 - 0.1 * t), (lambda t: 1 + t)
    floating = lambda schedule, by=1: lambda t: by * schedule(t.astype(float))  # noqa: E731
    opt = ofwjax.scion(
        horizon=3,
        step_size=floating(step),
        rho=floating(rho),
        radii={role: floating(growth, radius) for role, radius in RADII.items()},
        spectral=sets.SpectralBall(steps=8),
        **NAMES,
    )
    gradients = [draw(seed) for seed in (1, 2, 3)]
    params, _ = play(opt, draw(0), gradients)
    for name, x in draw(0).items():
        x, d = np.float64(x), 0
        for t, gradient in enumerate(gradients):
            d = (1 - rho(t)) * d + rho(t) * np.float64(gradient[name])
            role, vertex = unit_vertex(name, d)
            x += step(t) * (RADII[role] * growth(t) * vertex - x)
        assert_allclose(params[name], x, atol=0.006 * np.abs(x).max())


@pytest.mark.slow(every=3)
@pytest.mark.parametrize("scale", [100.0, 0.0, 0.1])
def test_any_initial_weights_are_a_feasible_start_and_stay_feasible(scale):
    opt, start = ofwjax.scion(horizon=10, step_size=0.5, **NAMES), draw(0, scale)
    params, state = play(opt, start, [draw(1)] * 20)
    balls = layers.describe(opt, params, state)
    assert_allclose(*(jax.tree.leaves(dict(b)) for b in (balls, layers.describe(opt, start))), 1e-6)
    for x in start, params:
        assert np.linalg.norm(x["mix"], 2, axis=(1, 2)).max() <= balls["mix"].radius * 1.0001
        assert np.linalg.norm(x["embed"], axis=1).max() <= balls["embed"].radius * 1.0001
        assert np.abs(x["head"]).max() <= balls["head"].radius * 1.0001
    assert np.abs(params["head"]).min() > 0.99 * balls["head"].radius


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("params_dtype", [jnp.float32, jnp.bfloat16])
def test_the_state_is_one_copy_of_the_params(dtype, params_dtype):
    opt = ofwjax.scion(horizon=10**6, step_size=1e-6, dtype=dtype, **NAMES)
    params = draw(0, dtype=params_dtype)
    state = jax.eval_shape(opt.init, params)
    updates, after = jax.eval_shape(opt.update, params, state, params)
    large = [leaf for leaf in jax.tree.leaves(after) if leaf.size > len(SHAPES)]
    assert [(x.shape, x.dtype) for x in large] == [(SHAPES[k], dtype) for k in sorted(SHAPES)]
    assert updates["mix"].dtype == params_dtype


def test_bfloat16_params_take_steps_far_below_their_spacing():
    opt = ofwjax.ofw_inexact(sets.LinfBall(4.0), 1e-4, 0.5, dtype=jnp.bfloat16)
    start = jnp.linspace(1, 2, 128, endpoint=False).astype(jnp.bfloat16)
    x, _ = play(opt, start, [-jnp.ones_like(start)] * 1000)
    error = np.float64(x) - (4 + (np.float64(start) - 4) * (1 - 1e-4) ** 1000)
    assert abs(error.mean()) < 0.03 and np.abs(error).max() < 0.2  # they move by about 0.24


def test_the_default_step_is_positive_to_the_horizon_and_beyond():
    steps = layers.trapezoid(100, 0.5)(jnp.array([0, 4, 50, 75, 99, 500]))
    assert_allclose(steps, [0.1, 0.5, 0.5, 0.25, 0.01, 0.01], rtol=1e-5)


@pytest.mark.parametrize(
    ("shapes", "readings"),
    [
        ({"stem": {"kernel": (3, 3, 2, 5)}}, "18 -> 5"),
        ({"stem": {"kernel": (3, 2, 5), "bias": (5,)}}, "6 -> 5"),
        ({"Conv_0": {"kernel": (3, 2, 5)}}, "6 -> 5"),
        ({"convs": {"kernel": (6, 3, 3, 2, 5)}}, "6 x 18 -> 5"),
        ({"Dense_0": {"kernel": (3, 2, 5), "bias": (3, 5)}}, "3 x 2 -> 5"),
        ({"general": {"kernel": (3, 2, 5), "bias": (2, 5)}}, "3 -> 10"),
        ({"experts": {"kernel": (2, 2, 3, 5)}}, "4 x 3 -> 5"),
        ({"query": {"kernel": (2, 32, 4, 8)}}, "2 x 32 -> 32"),
        ({"out": {"kernel": (2, 4, 8, 32)}}, "2 x 32 -> 32"),
        ({"q_proj": {"kernel": (2, 32, 32)}}, "2 x 32 -> 32"),
        ({"wq": (32, 4, 8)}, "32 -> 32"),
        ({"wo": (2, 32, 32)}, "2 x 32 -> 32"),
    ],
)
def test_layouts(shapes, readings):
    params = jax.tree.map(np.zeros, shapes, is_leaf=lambda node: isinstance(node, tuple))
    opt = ofwjax.scion(horizon=9)
    (layer,) = (x for x in opt.update.args[0].domain.layers(params) if x.role == "hidden")
    count, fan_in, fan_out = layer.layout.axes.sizes(layer.layout.shape)
    assert f"{count} x " * (count > 1) + f"{fan_in} -> {fan_out}" == readings


def test_names_choose_the_layers_nearest_the_root_and_axes_can_be_given():
    dense = {"kernel": jnp.zeros((4, 2))}
    params = {"Dense_1": dense, "Dense_10": dense, "block": {"Dense_1": dense}}
    opt = ofwjax.scion(horizon=9, outputs="Dense_1", axes={"block": {"out_axis": 0}})
    lines = [line.split() for line in str(layers.describe(opt, params)).splitlines()[1:]]
    assert [(line[3], line[-1]) for line in lines] == [
        ("output", "2"),
        ("hidden", "2"),
        ("hidden", "4"),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": "hed"}, "outputs names 'hed'.*'head'"),
        ({"radii": {"hidden": 0.01}}, "mix needs a hidden radius of 0.30"),
        ({"radii": {"hiden": 1.0}}, "keys among"),
        ({"radii": 3.0}, "must be a dict"),
        ({"radii": {"hidden": -1.0}}, r"radii\['hidden'\] must be in"),
        ({"axes": {"mix": {"in_axis": 0, "out_axis": 2}}}, "Each axis"),
        ({"dtype": int}, "dtype must be floating"),
        ({"step_size": 2.0}, "step_size must be in"),
        ({"horizon": 0}, "horizon must be in"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ofwjax.scion(**{"horizon": 9} | NAMES | options).init(draw(0))


@pytest.mark.slow
def test_it_runs_in_a_chain_and_sweeps_over_its_step_and_radii():
    def loss_fn(params, target):
        return sum(jnp.sum((params[name] - target[name]) ** 2) for name in params)

    def make_opt(peak, radius):
        step_size = layers.trapezoid(5, peak)
        scion = ofwjax.scion(horizon=5, step_size=step_size, radii={"hidden": radius}, **NAMES)
        return optax.chain(optax.clip_by_global_norm(1.0), scion)

    stream = jax.tree.map(lambda x: jnp.stack([x] * 5), draw(1))
    grid = {"peak": [0.01, 0.1], "radius": [1.0, 2.0]}
    swept = ofwjax.sweep(make_opt, loss_fn, draw(0), stream, grid)
    alone = ofwjax.run(make_opt(0.01, 2.0), loss_fn, draw(0), stream)
    assert_allclose(swept.params["mix"][0, 1], alone.params["mix"], atol=1e-4)
