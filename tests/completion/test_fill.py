"""`fill`, mostly on twenty series, so that one compiled program serves."""

import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ofwjax.completion import Filler, fill

ROUNDS, SERIES, NOISE = 700, 20, 0.1
NAMES = [f"s{k}" for k in range(SERIES)]


def sensors(rounds=ROUNDS):
    """Mixes of two wandering factors, and a copy with 30% of it hidden."""
    rng = np.random.default_rng(0)
    factors = np.array(
        list(itertools.accumulate(rng.normal(size=(rounds, 2)), lambda a, b: 0.8 * a + b))
    )
    table = factors @ rng.normal(size=(2, SERIES)) + NOISE * rng.normal(size=(rounds, SERIES))
    return table, np.where(rng.random(table.shape) < 0.3, np.nan, table)


TRUTH, SHOWN = sensors()


def rmse(filled, truth=TRUTH, shown=SHOWN):
    start = len(truth) // 5
    return np.sqrt(np.mean((filled - truth)[start:][np.isnan(shown[start:])] ** 2))


@pytest.fixture
def filled():
    return fill(SHOWN)


def test_gaps_are_filled_nearly_to_the_noise_and_readings_are_untouched(filled):
    assert rmse(filled) < 1.5 * NOISE < rmse(pd.DataFrame(SHOWN).ffill().to_numpy()) / 8
    np.testing.assert_array_equal(filled[~np.isnan(SHOWN)], SHOWN[~np.isnan(SHOWN)])
    assert np.isfinite(filled).all() and fill(np.float32(SHOWN)).dtype == np.float32


@given(cut=st.integers(1, ROUNDS - 1))
def test_a_row_depends_on_no_later_row(filled, cut):
    changed = fill(np.r_[SHOWN[:cut], 50 - SHOWN[: cut - 1 : -1]])
    np.testing.assert_array_equal(changed[:cut], filled[:cut])


@given(cuts=st.lists(st.integers(0, ROUNDS), max_size=4))
def test_any_pieces_give_the_same_table(filled, cuts):
    filler = Filler()
    pieces = [filler.fill(piece) for piece in np.split(SHOWN, sorted(cuts))]
    np.testing.assert_array_equal(np.concatenate(pieces), filled)


def test_a_saved_filler_goes_on_a_row_at_a_time(filled, tmp_path):
    Filler().save(tmp_path / "new.npz")
    filler = Filler.load(tmp_path / "new.npz")
    filler.fill(pd.DataFrame(SHOWN[:300], columns=NAMES))
    filler.save(tmp_path / "filler.npz")
    filler = Filler.load(tmp_path / "filler.npz")
    np.testing.assert_array_equal([filler.fill_one(row) for row in SHOWN[300:340]], filled[300:340])
    row = pd.Series(SHOWN[340], NAMES, name="noon").iloc[::-1]
    pd.testing.assert_series_equal(
        filler.fill_one(row), pd.Series(filled[340], NAMES, name="noon").iloc[::-1]
    )
    readings = {"time": 5, "note": "ok", **pd.Series(SHOWN[341], NAMES).dropna()}
    assert filler.fill_one(readings) == readings | dict(zip(NAMES, filled[341], strict=True))


def test_units_and_offsets_do_not_matter(filled):
    scales = 10.0 ** np.linspace(-9, 8, SERIES)
    # The signs are kept, as a series that has never been negative is not filled below zero.
    restored = fill((SHOWN - 1e6) * scales) / scales + 1e6
    assert rmse(restored, filled) < 0.1 * NOISE


def test_series_that_start_late_go_silent_or_never_change():
    truth, shown = sensors(2500)
    shown[:600, 0] = shown[600:, 1] = shown[:, 2] = shown[900:920] = np.nan
    shown[:, 3] = np.where(np.isnan(shown[:, 3]), np.nan, 7)
    filled = fill(shown)
    assert np.isfinite(filled).all() and (filled[10:, 3] == 7).all()
    errors = (filled - truth)[-500:, :2]
    assert (np.sqrt(np.mean(errors**2, 0)) < NOISE + 0.25 * truth[:, :2].std(0)).all()
    np.testing.assert_allclose(filled[700, 2], np.delete(filled[700], 2).mean())


def test_a_season_carries_a_series_through_an_outage_of_all():
    rng = np.random.default_rng(0)
    truth = np.tile(rng.exponential(size=(25, SERIES)), (28, 1))
    shown = truth + NOISE * rng.normal(size=truth.shape)
    shown[600:620] = np.nan
    assert rmse(fill(shown), truth, shown) < 2 * NOISE


def test_counts_are_not_filled_below_zero():
    assert fill(np.maximum(SHOWN, 0)).min() == 0


def test_a_frame_keeps_its_labels_and_its_other_columns(filled):
    frame = pd.DataFrame(SHOWN, pd.date_range("2024-01-01", periods=ROUNDS, freq="h"), NAMES)
    frame = frame.astype({"s1": "Float64", "s2": object})
    frame.insert(0, "Timestamp", np.arange(ROUNDS) + 2**60)
    frame.insert(5, "site", ["=north", None] * (ROUNDS // 2))
    before, result = frame.copy(), fill(frame)
    pd.testing.assert_frame_equal(frame, before)
    pd.testing.assert_frame_equal(result.drop(columns=NAMES), frame.drop(columns=NAMES))
    assert list(result) == list(frame) and result["s1"].dtype == "Float64"
    np.testing.assert_array_equal(result[NAMES].to_numpy(float), filled)


def test_bad_input_changes_nothing(filled):
    filler, frame = Filler(), pd.DataFrame(SHOWN, columns=NAMES)
    filler.fill(frame[:100])
    for bad, message in [
        (SHOWN[:5, :3], "20 series, as before"),
        (SHOWN[:5] * np.inf, "Write NaN"),
        (SHOWN[None], "shape"),
        (frame.rename(columns={"s3": "other"}), "'other', 's3'"),
        (frame.assign(s3=["x", 1.0] * (ROUNDS // 2)), "mixes numbers"),
        (np.zeros((1, 70_000)), "number of series"),
    ]:
        with pytest.raises(ValueError, match=message):
            filler.fill(bad)
    np.testing.assert_array_equal(filler.fill(frame[100:]), filled[100:])


@pytest.mark.slow
def test_one_series_and_no_low_rank_still_beat_the_last_value():
    last = pd.DataFrame(SHOWN).ffill().to_numpy()
    assert 5 * NOISE < rmse(fill(SHOWN, max_rank=0)) < rmse(last)
    alone = fill(pd.Series(SHOWN[:, 0], name="a"))
    assert alone.name == "a"
    assert rmse(alone.to_numpy(), TRUTH[:, 0], SHOWN[:, 0]) < rmse(
        last[:, 0], TRUTH[:, 0], SHOWN[:, 0]
    )


@pytest.mark.slow
def test_the_hangzhou_metro_is_filled_as_well_as_published_offline_methods(data):
    truth = pd.read_csv(data / "sensors" / "hangzhou.csv").to_numpy()
    shown = np.where(np.random.default_rng(0).random(truth.shape) < 0.4, np.nan, truth)
    scored = np.where(np.isnan(truth), 0, shown)
    assert rmse(fill(shown), truth, scored) < 32  # BTMF has 30.0, and BPMF 41.8.
