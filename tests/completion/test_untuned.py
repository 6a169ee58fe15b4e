"""`track` with no settings. Most tests share one size, and so one compiled program."""

import jax
import numpy as np
import pytest

from ofwjax.completion import track

SHAPE, ROUNDS, BATCH, NOISE = (60, 50), 100, 300, 0.1
SIZE = ROUNDS, BATCH
LATE = slice(-20, None)


def turning(rank=3, angle=0.8, seed=0, shape=SHAPE, size=SIZE):
    """Entries of a matrix whose factors turn by this angle, with and without noise."""
    rng = np.random.default_rng(seed)
    rows, cols = (rng.integers(side, size=size) for side in shape)
    angles = np.linspace(0, angle, size[0])[:, None, None]
    left, right = (
        np.cos(angles) * ends[0][index] + np.sin(angles) * ends[1][index]
        for index, ends in (
            (i, rng.normal(size=(2, n, rank))) for i, n in zip((rows, cols), shape, strict=True)
        )
    )
    clean = np.float32((left * right).sum(-1) / rank**0.5)
    return rows, cols, clean + NOISE * rng.standard_normal(size, np.float32), clean


ROWS, COLS, VALUES, CLEAN = turning()


def play(values, rows=ROWS, cols=COLS, **options):
    return track(rows, cols, values, shape=SHAPE, max_rank=8, **options)


def late_error(result):
    return float(result.losses[LATE].mean()) / BATCH


def sgd_loss(rows, cols, values, shape, rank, rate):
    rng, total = np.random.default_rng(0), 0
    left, right = (0.1 * rng.normal(size=(side, rank)) for side in shape)
    for i, j, y in zip(rows, cols, values, strict=True):
        errors = (left[i] * right[j]).sum(1) - y
        gradient, total = np.zeros(shape), total + errors @ errors
        if total > 1e9:
            break
        np.add.at(gradient, (i, j), rate * errors)
        left, right = left - gradient @ right, right - gradient.T @ left
    return total


def share_of_sgds_excess(result, rows, cols, values, clean, shape, ranks):
    rates, noise = 0.3 * 0.7 ** np.arange(10), np.sum((values - clean) ** 2)
    best = min(sgd_loss(rows, cols, values, shape, k, rate) for k in ranks for rate in rates)
    return (float(result.losses.sum()) - noise) / (best - noise)


@pytest.fixture
def result():
    return play(VALUES)


def test_it_has_under_half_the_excess_error_of_tuned_sgd(result):
    assert share_of_sgds_excess(result, ROWS, COLS, VALUES, CLEAN, SHAPE, (3, 16)) < 0.5
    assert result.losses[0] == pytest.approx(np.sum(VALUES[0] ** 2), rel=1e-5)
    assert len(result.factors()[1]) == 3
    assert np.mean((result.predict(ROWS[-1], COLS[-1]) - CLEAN[-1]) ** 2) < NOISE**2


def test_a_round_sees_no_later_one(result):
    changed = play(np.r_[VALUES[:40], -VALUES[40:]])
    np.testing.assert_array_equal(changed.losses[:40], result.losses[:40])


@pytest.mark.parametrize("scale", [1e-12, 1e-4, 1e11])
def test_the_scale_does_not_matter(result, scale):
    assert late_error(play(VALUES * np.float32(scale))) == pytest.approx(
        late_error(result) * scale**2, rel=0.05, abs=0
    )


@pytest.mark.parametrize(
    "values",
    [
        VALUES + 1000,
        np.r_[0 * VALUES[:50], VALUES[50:]],
        np.r_[-VALUES[:50], VALUES[50:]],
        VALUES + np.float32(0.4 * np.sin(ROWS) * np.cos(COLS) * (np.arange(ROUNDS) > 30)[:, None]),
        np.where(np.arange(VALUES.size).reshape(SIZE) == 12_345, np.float32(300), VALUES),
    ],
    ids=["a large mean", "a silent start", "a jump", "a new component", "an outlier"],
)
def test_it_ends_near_the_noise_after(values):
    assert late_error(play(values)) < 1.7 * NOISE**2


def test_nan_is_not_observed():
    hidden = np.random.default_rng(0).random(SIZE) < 0.3
    hidden[10:15] = True
    result = play(np.where(hidden, np.nan, VALUES))
    assert not result.losses[10:15].any() and late_error(result) < 0.7 * 2 * NOISE**2
    assert not play(VALUES * np.nan).params.any()


def test_exact_and_degenerate_data():
    assert late_error(play(turning(angle=0)[3])) < 1e-9
    assert late_error(play(0 * VALUES + 2, 0 * ROWS, 0 * COLS)) < 1e-9
    assert late_error(play(VALUES - CLEAN)) < 1.03 * NOISE**2


def test_bad_input_is_refused(result):
    with pytest.raises(ValueError, match=r"step_size .* needs a radius"):
        play(VALUES, step_size=0.1)
    with pytest.raises(ValueError, match="from a call with no radius"):
        play(VALUES, radius=1.0, step_size=0.1, state=result.state)
    for scale in 1e-14, 1e14:
        with pytest.raises(ValueError, match="Scale the values"):
            play(VALUES * np.float32(scale))


@pytest.mark.slow
def test_two_halves_equal_the_whole(result):
    first = play(VALUES[:50], ROWS[:50], COLS[:50])
    second = play(VALUES[50:], ROWS[50:], COLS[50:], state=first.state)
    np.testing.assert_allclose(second.losses, result.losses[50:], rtol=1e-4)


@pytest.mark.slow
def test_weights_count_and_it_runs_under_jit_and_vmap(result):
    spoilt = np.random.default_rng(0).random(SIZE) < 0.2
    values = np.stack([VALUES, VALUES + 3 * np.float32(spoilt) * CLEAN[::-1], VALUES])
    weights = np.float32([np.ones(SIZE), np.where(spoilt, 1e-4, 1), np.ones(SIZE)])
    values[2, 7, 3] = np.inf
    results = jax.jit(jax.vmap(lambda y, w: play(y, weights=w)))(values, weights)
    assert list(results.first_bad_round) == [-1, -1, 7]
    assert float(results.losses[0].sum()) == pytest.approx(float(result.losses.sum()), rel=0.02)
    assert np.mean((results.params[1] - results.params[0]) ** 2) < NOISE**2 / 2


@pytest.mark.slow
def test_a_rank_of_twenty_at_the_defaults_in_double_precision(x64):
    shape = 150, 130
    rows, cols, values, clean = turning(20, shape=shape, size=(120, 3000))
    result = track(rows, cols, np.float64(values), shape=shape)
    assert result.losses.dtype == np.float64 and 20 <= len(result.factors()[1]) <= 22
    assert share_of_sgds_excess(result, rows, cols, values, clean, shape, (20, 32)) < 0.5
