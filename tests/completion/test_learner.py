import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ofwjax.completion import learner
from ofwjax.completion.observed import BLOCK, Scattered, Table, rank_of
from ofwjax.linalg.factors import Factors
from ofwjax.linalg.small_systems import solve_each

SHAPE, WIDTH = (128, 96), 6


def blank():
    return Factors(*(jnp.zeros((side, WIDTH)) for side in SHAPE))


def matrix(values, seed):
    """A matrix with these singular values, over the root of its size."""
    rng = np.random.default_rng(seed)
    left, right = (np.linalg.qr(rng.normal(size=(side, len(values))))[0] for side in SHAPE)
    return np.float32((left * values) @ right.T * np.prod(SHAPE) ** 0.5)


@jax.jit
def fit_table(weights, values):
    return learner.refit(blank(), Table(weights), values, jnp.int32(0), 12)


def product(factors):
    return np.asarray(factors.left) @ np.asarray(factors.right).T


@given(seed=st.integers(0, 999), rank=st.integers(1, 4), scale=st.sampled_from([1e-9, 1, 1e9]))
def test_it_finds_a_matrix_from_half_of_its_noisy_entries(seed, rank, scale):
    rng, truth = np.random.default_rng(seed), matrix(0.7 ** np.arange(rank), seed)
    seen = np.float32(rng.random(SHAPE) < 0.5)
    values = np.float32(scale * seen * (truth + 0.1 * rng.normal(size=SHAPE)))
    factors, residual = fit_table(seen, values)
    # No estimate can do better than the noise times the parameters for each observation.
    least = 0.1**2 * rank * (sum(SHAPE) - rank) / seen.sum()
    assert np.mean((product(factors) / scale - truth) ** 2) < 1.6 * least
    assert rank <= rank_of(factors.right) <= rank + 1
    np.testing.assert_allclose(residual, values - product(factors), atol=2e-3 * scale)


def test_noise_alone_gets_next_to_no_weight():
    for seed in range(5):
        noise = np.random.default_rng(seed).standard_normal(SHAPE, np.float32)
        assert np.mean(product(fit_table(np.ones_like(noise), noise).factors) ** 2) < 0.005


def test_singular_values_are_shrunk_as_gavish_and_donoho_advise():
    noisy = matrix([0.3, 0.18], 0) + np.random.default_rng(1).standard_normal(SHAPE, np.float32)
    fitted = product(fit_table(np.ones_like(noisy), noisy).factors)
    seen, kept = (np.linalg.svdvals(x)[:2] / SHAPE[0] ** 0.5 for x in (noisy, fitted))
    aspect = SHAPE[1] / SHAPE[0]
    best = np.sqrt((seen**2 - aspect - 1) ** 2 - 4 * aspect) / seen
    np.testing.assert_allclose(kept, best, rtol=0.06)


@pytest.mark.parametrize("rank", [3, 11, 27])
def test_scattered_entries_are_read_as_their_table_is(rank):
    rng = np.random.default_rng(rank)
    rows, cols = (rng.integers(side, size=(3, BLOCK), dtype=np.int32) for side in SHAPE)
    values = rng.standard_normal(rows.shape, np.float32)
    used = np.float32(np.arange(32) < rank)
    factors = Factors(*(rng.standard_normal((side, 32), np.float32) * used for side in SHAPE))
    entries, sums = read(rows, cols, values, factors)
    table = np.zeros(SHAPE)
    np.add.at(table, (rows[:2], cols[:2]), values[:2])
    np.testing.assert_allclose(entries[:2], product(factors)[rows[:2], cols[:2]], atol=1e-4)
    np.testing.assert_allclose(sums, table.T @ factors.left, atol=1e-4)


@jax.jit
def read(rows, cols, values, factors):
    data = Scattered(jnp.ones_like(values), rows, cols, jnp.int32(2), SHAPE)
    return data.entries(factors), data.sums(values, 1, factors.left)


def test_small_systems_agree_with_lapack():
    rng = np.random.default_rng(0)
    roots, targets = rng.normal(size=(20, 7, 12)), rng.normal(size=(20, 7, 2))
    grams = roots @ roots.mT
    solved = solve_each(*(np.moveaxis(np.float32(x), 0, -1) for x in (grams, targets)))
    np.testing.assert_allclose(
        np.moveaxis(solved, -1, 0), np.linalg.solve(grams, targets), atol=1e-4
    )
