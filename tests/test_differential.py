"""`run` against a plain loop over `update`, on generated losses, around every size threshold."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ofwjax
from ofwjax import _xla, sets
from ofwjax._compile import is_tuned
from ofwjax._scan import _CHEAP_COPY, _SMALL_SLICE
from ofwjax._xla.one_pass import LONG, LONGEST_ROW, SHORTEST_ROW
from ofwjax.linalg.reductions import _FEW
from ofwjax.runners.iterates import _SCALED_FROM
from ofwjax.sets.base import SHORT

ROUNDS = 4
LAST_BELOW = _FEW, _CHEAP_COPY, SHORT, _SCALED_FROM - 1, LONG - 1, _SMALL_SLICE
LAST_BELOW += 2**12 - 1, 2**16 - 1  # XLA's own: a library for sums, and a second thread
VECTORS = [(n + step,) for n in LAST_BELOW for step in (0, 1)]
MATRICES = [
    *((70, SHORTEST_ROW + step) for step in (-1, 0)),
    *((2, LONGEST_ROW + step) for step in (0, 1)),
    *((512, 512 + step) for step in (-1, 0)),
]

UNARY = [jnp.sin, jnp.tanh, jnp.abs, jnp.square, jax.nn.softplus, jax.nn.relu, lambda r: r[::-1]]
BINARY = [jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, lambda a, b: jnp.where(a > b, a, -b)]
REDUCTIONS = [
    jnp.sum,
    lambda r: r.size * r.mean(),
    lambda r: jnp.vdot(r, r),
    lambda r: jnp.sum((r - r.mean()) ** 2),  # one sum waits for another
    lambda r: jnp.tanh(r.sum(-1) / r.shape[-1]).sum() * r.shape[-1],
    lambda r: jnp.sum(r @ jnp.cos(jnp.arange(r.shape[-1], dtype=r.dtype))),
    lambda r: r.size * jax.nn.logsumexp(r),
]


def generated_loss(rng):
    """A sum of random terms, in twins whose constants agree to three decimals."""

    def expression(depth):
        if not depth:
            return [lambda x, t: x, lambda x, t: t, lambda x, t: x - t][rng.integers(3)]
        unary, binary = UNARY[rng.integers(len(UNARY))], BINARY[rng.integers(len(BINARY))]
        left, right = expression(depth - 1), expression(depth - 1)
        return lambda x, t: binary(unary(left(x, t)), right(x, t))

    terms = [(expression(2), REDUCTIONS[k]) for k in rng.choice(len(REDUCTIONS), 2, replace=False)]

    def loss_fn(x, t):
        total = jnp.sum((x - t) ** 2)
        for term, reduce in terms:
            r = term(x, t)
            # Constants inside a jit stay in the code, where the others become its arguments.
            total += jax.jit(lambda r, reduce=reduce: reduce(1e3 * (4e-4 * r - 1e-4 * r)))(r)
        return total

    return loss_fn


def plain_loop(opt, loss_fn, x, stream):
    @jax.jit
    def step(x, state, target):
        loss, gradient = jax.value_and_grad(loss_fn)(x, target)
        updates, state = opt.update(gradient, state, x)
        return optax.apply_updates(x, updates), state, loss

    state, losses = opt.init(x), []
    for target in stream:
        x, state, loss = step(x, state, target)
        losses.append(loss)
    return x, np.array(losses)


def compare(shape, seed):
    rng = np.random.default_rng([seed, *shape])
    domain = [sets.L1Ball(9.0), sets.Simplex(9.0), sets.L2Ball(9.0)][rng.integers(3)]
    opt = ofwjax.ofw_inexact(domain, 0.3, 0.6) if rng.random() < 0.5 else ofwjax.ofw(domain, 0.3)
    with jax.enable_x64(bool(rng.random() < 0.3)), np.printoptions(precision=3, suppress=True):
        stream = jnp.asarray(rng.normal(size=(ROUNDS, *shape)))
        problem = opt, generated_loss(rng), domain.start(stream[0]), stream
        result, (x, losses) = ofwjax.run(*problem), plain_loop(*problem)
    tolerance = 300 * np.finfo(x.dtype).eps
    np.testing.assert_allclose(result.losses, losses, rtol=tolerance, atol=tolerance * x.size)
    np.testing.assert_allclose(result.params, x, atol=tolerance)


@pytest.mark.slow(every=5)
@pytest.mark.parametrize("shape", VECTORS + MATRICES, ids=str)
def test_run_equals_a_plain_loop(shape):
    compare(shape, seed=0)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jitted"])
def test_constants_that_differ_in_the_ninth_digit_stay_apart(wrap, x64):
    loss_fn = wrap(lambda x, t: 1e9 * jnp.sum((x + t) * (1 + 1e-9) - (x + t) * 1.0))
    result = ofwjax.run(optax.sgd(0.0), loss_fn, jnp.zeros(LONG), jnp.ones((1, LONG)))
    assert result.losses[0] == pytest.approx(LONG, rel=1e-6)


@pytest.mark.slow(every=3)
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("shape", [(2**19,), (2**17, 3), (3, 2**17), (2**13, 64)], ids=str)
def test_a_long_sum_loses_no_digits(shape, dtype):
    def loss_fn(x, terms):
        return x + jnp.stack([terms.sum(), terms.sum(0).sum(), terms.sum(-1).sum()]).real.mean()

    result = ofwjax.run(optax.sgd(0.0), loss_fn, 0.0, jnp.full((1, *shape), 0.1, dtype))
    assert float(result.losses[0]) == pytest.approx(0.1 * np.prod(shape), rel=2e-5)


def test_the_switch_and_an_untested_version_turn_the_rewrites_off(monkeypatch):
    monkeypatch.setattr(_xla, "evaluate_rewritten", None)  # a call would fail
    monkeypatch.setenv("OFWJAX_REWRITES", "0")
    compare((LONG,), seed=1)
    monkeypatch.setenv("OFWJAX_REWRITES", "off")
    with pytest.raises(ValueError, match="must be 0"):
        _xla.rewrites_enabled()
    monkeypatch.delenv("OFWJAX_REWRITES")
    monkeypatch.setattr(jax, "__version__", "0.99.0")
    assert not is_tuned()
