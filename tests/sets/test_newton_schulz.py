import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from ofwjax import sets


def matrices(shape, rng):
    """Flat, decaying, spiked and deficient spectra, and entries that all round the same way."""
    rank = min(shape)
    left, right = (np.linalg.qr(rng.normal(size=(side, rank)))[0] for side in shape)
    spike = np.eye(rank)[0]
    for _ in range(5):
        decaying = np.geomspace(1, 10 ** -rng.uniform(0, 6), rank)
        for values in np.ones(rank), decaying, spike, spike + rng.uniform(0, 0.02, rank):
            yield 10 ** rng.uniform(-25, 25) * (left * values) @ right.T
        yield np.outer(*(rng.uniform(size=side) ** 8 for side in shape))
    yield np.ones(shape)


@pytest.mark.slow(every=7)
@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
@pytest.mark.parametrize("steps", [4, 3, 5, 6, 8])
@pytest.mark.parametrize("shape", [(96, 24), (1, 5), (2, 4), (40, 40)])
def test_the_vertex_is_inside_the_ball_and_as_accurate_as_stated(shape, steps, dtype):
    ball = sets.SpectralBall(3.0, steps, dtype)
    lmo, (floor, least) = jax.jit(ball.lmo), ball.accuracy()
    assert least > 0.6
    for g in map(np.float32, matrices(shape, np.random.default_rng(steps))):
        vertex = np.float64(lmo(g))
        left, values, right = np.linalg.svd(np.float64(g), full_matrices=False)
        lifted = -np.diag(left.T @ vertex @ right.T) / 3
        values /= values[0]
        assert np.linalg.norm(vertex, 2) <= 3
        assert lifted[values >= floor * np.linalg.norm(values, 8)].min() >= least


def test_it_needs_only_products_and_batches_equal_shapes():
    domain = sets.EachLeaf(sets.SpectralBall(steps=4))

    def program(count):
        g = [jnp.ones((8, 32))] * count
        return jax.jit(domain.oracle).lower(g, domain.init_oracle(g)).as_text()

    assert "custom_call" not in program(6)
    assert program(6).count("dot_general") == program(2).count("dot_general")


def test_batched_leaves_keep_their_own_radii_and_faults():
    g = np.float32(np.random.default_rng(0).normal(size=(4, 3, 9)))
    g[2], g[3, 0, 0] = 0, np.nan
    domain = sets.Product([sets.SpectralBall(radius, 8) for radius in (1.0, 2.0, 3.0, 4.0)])
    vertices, _, info = jax.jit(domain.oracle)(list(g), [()] * 4)
    for k in range(2):
        left, _, right = np.linalg.svd(g[k], full_matrices=False)
        assert_allclose(vertices[k], -(k + 1) * left @ right, atol=0.01)
    assert not vertices[2].any() and info.magnitude[2] == 0
    assert np.isnan(vertices[3]).all()


def test_a_certificate_takes_the_exact_value():
    g = np.diag(np.float32([1, 0.1, 1e-4]))
    assert_allclose(sets.SpectralBall(2.0, steps=3).min_linear(g)[0], -2.2002, rtol=1e-6)


def test_a_complex_direction():
    g = np.complex64(np.random.default_rng(0).normal(size=(3, 7, 2)) @ [1, 1j])
    left, _, right = np.linalg.svd(g, full_matrices=False)
    assert_allclose(jax.jit(sets.SpectralBall(steps=7).lmo)(g), -left @ right, atol=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 2}, ">= 3"),
        ({"dtype": "bfloat16"}, "with steps"),
        ({"steps": 4, "dtype": int}, "bfloat16"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        sets.SpectralBall(**options)
