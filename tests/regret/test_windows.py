import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose

import ofwjax
from ofwjax import regret, sets
from ofwjax.comparison.counting import Tally, counting

rng = np.random.default_rng(0)
ROWS = np.float32(rng.normal(0.4, 1, (40, 3)))
LOSSES = np.float32(rng.uniform(3, 6, (2, 40)))
WINDOWS = sliding_window_view(np.float64(ROWS), 7, axis=0)
TOTALS = sliding_window_view(np.float64(LOSSES), 7, axis=1).sum(-1)
BOX, START = sets.Box(-0.5, 0.5), jnp.zeros(3)


def squared(x, target):
    return jnp.sum((x - target) ** 2)


def absolute(x, target):
    return jnp.sum(jnp.abs(x - target))


def at(points):
    return WINDOWS - points.clip(-0.5, 0.5)[..., None]


@pytest.mark.slow(every=2)
@pytest.mark.parametrize(
    ("loss_fn", "minima"),
    [
        (squared, (at(WINDOWS.mean(-1)) ** 2).sum((1, 2))),
        (absolute, abs(at(np.median(WINDOWS, -1))).sum((1, 2))),
        (jnp.vdot, -0.5 * abs(WINDOWS.sum(-1)).sum(1)),
    ],
)
def test_each_window_is_certified(loss_fn, minima):
    found = regret.interval(LOSSES, loss_fn, BOX, START, ROWS, length=7)
    truth = TOTALS - minima[None]
    assert (found.lower <= truth).all() and (truth <= found.upper).all() and found.tight.all()
    assert (found.upper - found.lower).max() < 0.01 * abs(truth).max()


def test_windows_of_a_generated_stream_and_a_bad_length():
    stream = ofwjax.Generated(lambda key, t: jnp.asarray(ROWS)[t], 40)
    found = regret.interval(LOSSES, jnp.vdot, BOX, START, stream, length=7, key=jax.random.key(0))
    assert_allclose(found.upper, TOTALS + 0.5 * abs(WINDOWS.sum(-1)).sum(1), rtol=1e-4)
    with pytest.raises(ValueError, match="at most the 40 rounds"):
        regret.interval(LOSSES, jnp.vdot, BOX, START, ROWS, length=41)


def test_an_affine_loss_takes_one_oracle_call_a_round():
    tally, affine = Tally(), jax.jit(lambda x, row: jnp.sum(row * (x + 1)))
    found = regret.dynamic(LOSSES[0], affine, counting(sets.L1Ball(2.0), tally), START, ROWS)
    truth = np.cumsum(LOSSES[0] - np.float64(ROWS).sum(1) + 2 * abs(ROWS).max(1))
    assert (found.lower <= truth).all() and (truth <= found.upper).all() and found.tight
    assert tally.calls == {"oracle calls": 40}
