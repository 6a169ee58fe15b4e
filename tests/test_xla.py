"""The CPU's rewrites change no result, and give XLA nothing that it cannot compile."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from ofwjax._compile import compiled
from ofwjax._context import tracing_for
from ofwjax._xla import jaxprs
from ofwjax._xla.one_pass import is_row_reduction, merge_reductions
from ofwjax.linalg.reductions import argmax_magnitude, max_magnitude

RNG = np.random.default_rng(0)


def statistics(xp, x, row):
    residual = x - row
    spread = xp.sum((residual - residual.mean()) ** 2)  # waits for another sum
    return xp.stack([residual @ residual, xp.linalg.norm(row), xp.abs(residual).sum(), spread])


@compiled
def each_row(x, rows):
    return lax.map(lambda row: (statistics(jnp, x, row), argmax_magnitude(x - row)), rows)


@settings(max_examples=6)
@given(st.sampled_from([2047, 2048, 2049, 4096, 5000, 70_001]), st.integers(0, 999))
def test_merged_sums_and_maxima_agree_with_numpy(size, seed):
    rng = np.random.default_rng(seed)
    x, *rows = rng.normal(size=(4, size)).astype("float32")
    rows[0][-1] = 50  # in the block that is left over
    sums, positions = each_row(x, np.stack(rows))
    np.testing.assert_allclose(sums, [statistics(np, x, row.astype(float)) for row in rows], 1e-5)
    np.testing.assert_array_equal(positions, np.abs(x - rows).argmax(1))


def test_the_loss_and_the_oracle_read_a_long_vector_once():
    def play(x, target):
        loss, gradient = jax.value_and_grad(lambda x: jnp.sum((x - target) ** 2))(x)
        return loss, argmax_magnitude(gradient), max_magnitude(gradient)

    with tracing_for("cpu"):
        merged = merge_reductions(jax.make_jaxpr(play)(*np.ones((2, 10_000), "float32")))
    reductions = [e for e, _ in jaxprs.walk(merged.jaxpr.eqns) if "reduce" in e.primitive.name]
    (long,) = [e for e in reductions if e.invars[0].aval.size > 5000]
    assert is_row_reduction(long) and len(long.outvars) == 3  # the sum, one maximum, and zero


MATRIX = RNG.normal(size=(70, 90)).astype("float32")
TABLE = jnp.asarray(MATRIX)
ROW, COLUMN = np.ones((1, 5000), "float32"), np.ones((5000, 1), "float32")
BODIES = {
    "products": lambda x: jnp.tanh(MATRIX @ x @ MATRIX / 90),
    "thin products": lambda x: x * (ROW @ jnp.tile(x[:50], 100) + COLUMN[:, 0] @ COLUMN) / 5e3,
    "a wide column": lambda x: x + (COLUMN @ x[:1])[:90],
    "the gradient of a long product": lambda x: x + jax.grad(curvature)(jnp.tile(x, 60))[:90],
    "row sums": lambda x: x + ((MATRIX * x[None]) ** 2).sum(1).mean() / 1e3,
    "column sums": lambda x: jnp.sin((MATRIX * x[None]).sum(0)),
    "a whole sum": lambda x: x / optax.huber_loss(MATRIX, x[None] + 0 * MATRIX).sum() * 1e3,
    "an unused result": lambda x: (
        x + lax.reduce((MATRIX * x[None], MATRIX), (0.0, 0.0), add, [0])[0]
    ),
    "a loop from constants": lambda x: lax.while_loop(
        lambda s: s[1] & (s[0].sum() < 1e3), lambda s: (2 * s[0] + s[2], False, 7), (x, True, 1)
    )[0],
    "a loop beside a sort": lambda x: lax.fori_loop(0, 3, lambda i, y: y + i * x, jnp.sort(x)),
    "a loop that ignores its start": lambda x: lax.scan(lambda _, y: (y, y), x[0], jnp.sort(x))[1],
    "a table that it closes over": lambda x: x + TABLE[(x[0] > 0).astype(int)],
    "a branch": lambda x: lax.cond(x[0] > 0, lambda: -x, lambda: jnp.ones(90)),
}


def curvature(x):
    return jnp.tanh(x @ jnp.cos(x) / 1000)


def add(a, b):
    return a[0] + b[0], a[1] + b[1]


@pytest.mark.slow(every=3)
@pytest.mark.parametrize("name", BODIES)
def test_a_rewritten_loop_gives_what_plain_jit_gives(name):
    def repeat(x):
        return lax.scan(lambda x, _: (BODIES[name](x), None), x, length=3)[0]

    x = np.random.default_rng(1).normal(size=90).astype("float32") / 10
    np.testing.assert_allclose(compiled(repeat)(x), jax.jit(repeat)(x), rtol=2e-3, atol=2e-3)


def test_a_loss_may_print():
    def total(rows):
        def add_row(total, row):
            jax.debug.callback(lambda first: seen.append(float(first)), row[0], ordered=True)
            return total + row.sum(), None

        return lax.scan(add_row, 0.0, rows)[0]

    seen = []
    assert compiled(total)(np.float32([[1] * 3000, [2] * 3000])) == 9000
    jax.effects_barrier()
    assert seen == [1, 2]
