import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental import sparse

from ofwjax import lmo
from ofwjax.linalg import Operator, reductions, top_eigenpair, top_singular_triplet
from ofwjax.linalg.tridiagonal import LooplessTridiagonal, Top, Tridiagonal

RNG = np.random.default_rng(0)
LEFT, RIGHT = (np.linalg.qr(RNG.normal(size=(side, 90)))[0] for side in (120, 90))
SPECTRA = {
    "two close values": np.r_[1, 0.9985, np.linspace(0.5, 0, 88)],
    "a cluster": np.r_[1, 1 - 0.03 * RNG.random(9), np.linspace(0.7, 0, 80)],
    "just above a plateau": np.r_[1, np.full(89, 0.998)],
    "flat": np.linspace(1, 0.99, 90),
    "linear": np.linspace(1, 0, 90),
    "rank one": np.eye(90)[0],
    "identity": np.ones(90),
    "geometric": 0.5 ** np.arange(90),
}


@jax.jit
def triplets(matrix):
    return jax.lax.map(lambda seed: top_singular_triplet(matrix, seed=seed), jnp.arange(40))


@pytest.mark.parametrize("name", SPECTRA)
@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_the_top_value_is_within_the_tolerance(name, scale):
    matrix = LEFT * SPECTRA[name] @ RIGHT.T
    left, value, right, converged = triplets(jnp.asarray(scale * matrix))
    assert converged.all()
    np.testing.assert_allclose(np.einsum("si,ij,sj->s", left, matrix, right), 1, rtol=1e-3)
    np.testing.assert_allclose(value, scale, rtol=1e-3)
    np.testing.assert_allclose(
        np.linalg.norm(left, axis=1) * np.linalg.norm(right, axis=1), 1, rtol=1e-5
    )


def test_a_large_gaussian_matrix_as_an_operator():
    matrix = jnp.asarray(RNG.normal(size=(500, 700)), "float32")
    operator = Operator(lambda v: matrix @ v, lambda u: u @ matrix, matrix.shape)
    assert top_singular_triplet(operator).value == pytest.approx(
        np.linalg.norm(matrix, 2), rel=1e-3
    )


def test_sparse_and_complex_matrices():
    matrix = RNG.normal(size=(40, 30)) * (RNG.random((40, 30)) < 0.1)
    for given_, dense in (
        (sparse.BCOO.fromdense(matrix), matrix),
        (jnp.asarray(matrix + 1j * matrix[::-1]),) * 2,
    ):
        assert jax.jit(top_singular_triplet)(given_).value == pytest.approx(
            np.linalg.norm(dense, 2), rel=1e-3
        )


@pytest.mark.parametrize("shift", [0.0, -3.0, -0.999])
def test_the_top_eigenvalue_of_an_indefinite_matrix(shift):
    matrix = RIGHT * (np.linspace(1, -1, 90) + shift) @ RIGHT.T
    value, _, converged = jax.jit(top_eigenpair)(matrix)
    assert converged and value == pytest.approx(1 + shift, rel=1e-3, abs=1e-4)


def test_a_loop_over_the_pure_oracle_reaches_every_direction_of_a_tie():
    oracle, x = jax.jit(functools.partial(lmo.nuclear_ball, radius=20.0)), jnp.zeros((20, 20))
    for _ in range(20):
        x += oracle(x - jnp.eye(20)) / 20
    np.testing.assert_allclose(x, np.eye(20), atol=0.02)


def test_the_accelerators_tridiagonal_solver_agrees_with_the_cpus():
    matrix = Tridiagonal(
        jnp.array([1.0, -2, 3, 9, 9]), jnp.array([0.0, 1, 2, 9, 9, 9]), jnp.int32(3)
    )
    forms = matrix, LooplessTridiagonal(*matrix)
    truth = np.linalg.eigvalsh([[1, 1, 0], [1, -2, 2], [0, 2, 3]])[-1]
    tops = [
        form.top(Top(jnp.float32(-6), matrix.alpha), jnp.float32(6), 1e-6).value for form in forms
    ]
    np.testing.assert_allclose(tops, truth, atol=1e-4)
    # At 5 the recurrence gives the polynomials 1, 4, 27 / 2 and 19 / 9.
    growths = [form.growth(jnp.float32(5)) for form in forms]
    np.testing.assert_allclose(growths, 1 + 4**2 + 13.5**2 + (19 / 9) ** 2, rtol=1e-5)


@given(st.sampled_from([1, 33, 20_000]), st.integers(0, 999))
def test_positions_agree_with_numpy_at_ties(size, seed):
    x = np.round(np.random.default_rng(seed).normal(size=size)).astype("float32")
    assert jax.jit(reductions.argmax_magnitude)(x) == np.abs(x).argmax()
    assert jax.jit(reductions.argmin)(x) == x.argmin()
    x[-1 - seed % size] = np.nan
    assert np.isnan(jax.jit(reductions.max_magnitude)(x))
