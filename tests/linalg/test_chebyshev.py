"""The lowest eigenvectors of matrices with chosen spectra, beside NumPy's eigenvalues."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import ofwjax
from ofwjax.linalg import chebyshev
from ofwjax.linalg.reductions import unit

SIZE, K = 150, 5
BULK = np.linspace(-1, 1, SIZE)


def below(*values, bulk=BULK):
    return np.r_[values, bulk[len(values) :]]


SPECTRA = {
    "flat": BULK,
    "spikes": below(-300, -100),
    "a cascade": below(-1e4, -1e3, -1e2, -10),
    "tied across the cut": below(*[-2] * 8),
    "of lower rank than k": below(-1, -1e-3, bulk=np.zeros(SIZE)),
    "the identity": np.ones(SIZE),
    "zero": np.zeros(SIZE),
    "positive": BULK + 30,
}
CROWDED = {
    "a far top": np.r_[BULK[:-2], 1e3, 2e3],
    "decaying": 0.9 ** np.arange(SIZE),
    "more ties than the block holds": below(*[-2] * 40),
}
lowest = jax.jit(chebyshev.lowest_eigenvectors, static_argnums=1)
iterate = jax.jit(lambda matrix: chebyshev._iterate(unit(matrix), K, 16, 7))


def rotated(spectrum, dtype, seed=0):
    rng, shape = np.random.default_rng(seed), (len(spectrum),) * 2
    entries = rng.normal(size=shape) + (1j * rng.normal(size=shape) if "complex" in dtype else 0)
    basis = np.linalg.qr(entries)[0]
    return ((basis * spectrum) @ basis.conj().T).astype(dtype)


def assert_lowest(vectors, matrix):
    eps = np.finfo(matrix.dtype).eps
    vectors, matrix = np.asarray(vectors, complex), matrix.astype(complex)
    values = np.linalg.eigvalsh(matrix)
    np.testing.assert_allclose(vectors.conj().T @ vectors, np.eye(K), atol=30 * eps)
    trace = np.vdot(vectors, matrix @ vectors).real
    assert abs(trace - values[:K].sum()) <= 20 * K * eps * abs(values).max()


@pytest.mark.parametrize("name", SPECTRA)
def test_the_iteration_converges_to_rounding(name):
    matrix = rotated(SPECTRA[name], "float32")
    vectors, converged = iterate(matrix)
    assert converged
    assert_lowest(vectors, matrix)


@pytest.mark.parametrize("spike", [3, 30, 1e3, 1e5])
def test_a_spike_in_one_block_hides_nothing_in_another(spike):
    first = rotated(np.r_[-spike, np.linspace(-0.5, 1, 99)], "float32")
    matrix = scipy.linalg.block_diag(first, rotated(np.linspace(-2, 1, 50), "float32"))
    assert_lowest(lowest(matrix, K), matrix)


@pytest.mark.parametrize(
    "dtype",
    ["float32", *(pytest.param(d, marks=pytest.mark.slow) for d in ("float64", "complex64"))],
)
def test_any_spectrum_gets_the_lowest_trace(dtype):
    with jax.enable_x64(dtype == "float64"):
        for seed, spectrum in enumerate((SPECTRA | CROWDED).values()):
            for matrix in rotated(spectrum, dtype, seed), np.diag(spectrum).astype(dtype):
                assert_lowest(lowest(matrix, K), matrix)


@pytest.mark.slow
def test_frank_wolfe_spreads_over_a_tie_that_is_wider_than_the_block():
    """Each vertex is orthogonal to the last ones, which a start that never changed would miss."""
    target, domain = jnp.diag(jnp.arange(SIZE) < 60).astype("float32") / 12, ofwjax.sets.Fantope(K)
    opt = ofwjax.ofw(domain, step_size=lambda t: 1 / (t.astype("float32") + 1))
    result = ofwjax.run(
        opt, lambda x, _: jnp.sum((x - target) ** 2), domain.start(target), jnp.arange(12)
    )
    np.testing.assert_allclose(result.params, target, atol=2e-3)
