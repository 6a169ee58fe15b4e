from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import ofwjax
from ofwjax import layers, sets

rng = np.random.default_rng(0)
SHAPES = {"conv": {"kernel": (2, 2, 3, 4), "bias": (4,)}, "dense": {"kernel": (4, 3), "bias": (3,)}}
PARAMS, GRADIENT = (
    {
        name: {key: np.float32(rng.normal(size=shape)) for key, shape in layer.items()}
        for name, layer in SHAPES.items()
    }
    for _ in range(2)
)


def first_update(opt, params=PARAMS, gradient=GRADIENT):
    return jax.jit(opt.update)(gradient, opt.init(params), params)[0]


def test_radii_are_multiples_of_the_initial_norms():
    domains = layers.balls_around(PARAMS, sets.SpectralBall, 3.0)
    assert domains["conv"]["bias"] is None
    expected = 3 * np.linalg.norm(PARAMS["conv"]["kernel"].reshape(12, 4), 2)
    assert_allclose(domains["conv"]["kernel"].radius, expected, rtol=1e-5)
    chosen = layers.balls_around(PARAMS, where=lambda path, _: path == "dense/bias")
    assert_allclose(jax.tree.leaves(chosen), [4 * np.linalg.norm(PARAMS["dense"]["bias"])], 1e-5)


@pytest.mark.parametrize("whole_layer", [False, True])
@pytest.mark.usefixtures("standard_promotion")
def test_constrained_parts_take_frank_wolfe_steps_and_the_rest_adam(whole_layer):
    ball = sets.LinfBall(5.0)
    domains = {"conv": None, "dense": ball if whole_layer else {"kernel": ball, "bias": None}}
    opt = layers.constrain(domains, partial(ofwjax.ofw, step_size=0.1), optax.adam(0.01))
    for (layer, key), update in jax.tree.leaves_with_path(first_update(opt)):
        x, g = PARAMS[layer.key][key.key], GRADIENT[layer.key][key.key]
        ours = layer.key == "dense" and (whole_layer or key.key == "kernel")
        assert_allclose(update, 0.1 * (-5 * np.sign(g) - x) if ours else -0.01 * np.sign(g), 1e-4)


@pytest.mark.parametrize("rescale", ["diameter", "gradient"])
def test_each_factor_gets_its_own_step_size(rescale):
    radii = {"narrow": 0.01, "wide": 50.0}
    x, g = np.float32([0.005, 0]), np.float32([3, 4])
    opt = layers.rescaled_ofw(jax.tree.map(sets.L2Ball, radii), lambda _: 0.1, rescale=rescale)
    updates = first_update(opt, dict.fromkeys(radii, x), dict.fromkeys(radii, g))
    for name, radius in radii.items():
        way = -radius * g / 5 - x
        # The averaged gradient is rho times the first gradient, so its length is 0.5.
        step_size = 0.1 / (2 * radius) if rescale == "diameter" else 0.05 / np.linalg.norm(way)
        assert_allclose(updates[name], min(step_size, 1) * way, rtol=1e-5)


def test_a_negative_schedule_gives_nan():
    opt = layers.rescaled_ofw(sets.L2Ball(), lambda _: -0.1)
    assert np.isnan(first_update(opt, jnp.zeros(2), jnp.ones(2))).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: layers.balls_around({"w": jnp.zeros((2, 2))}), "w starts at zero"),
        (lambda: layers.balls_around(PARAMS, factor=0.5), r"\[1, inf\)"),
        (lambda: layers.balls_around(PARAMS, sets.Simplex), "norm ball"),
        (lambda: layers.rescaled_ofw(sets.L2Ball(), -1.0), "learning_rate"),
        (lambda: layers.rescaled_ofw(sets.L2Ball(), 1.0, rescale="norm"), '"diameter" or'),
        (lambda: ofwjax.ofw(layers.balls_around(PARAMS), 0.1).init(PARAMS), "layers.constrain"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
