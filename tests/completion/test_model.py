from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from river import evaluate, metrics

from ofwjax.completion import RatingModel, complete
from ofwjax.completion.observed import BLOCK


def tastes(count=12_000, seed=0):
    """Ratings from offsets and two tastes, with noise of 0.3."""
    rng = np.random.default_rng(seed)
    users, items = rng.integers(120, size=count), rng.integers(120, size=count)
    left, right = rng.normal(size=(2, 120, 3))
    clean = (
        3
        + 0.3 * (left[users, 0] + right[items, 0])
        + 0.5 * (left[users, 1:] * right[items, 1:]).sum(1)
    )
    return users, items, clean + 0.3 * rng.normal(size=count)


USERS, ITEMS, RATINGS = tastes()


def rmse(predictions, ratings):
    return np.sqrt(np.mean((predictions - ratings) ** 2))


@pytest.fixture(scope="module")
def learned():
    model = RatingModel()
    return model, model.learn(USERS, ITEMS, RATINGS)


@pytest.mark.slow
def test_the_low_rank_residual_learns_what_offsets_cannot(learned):
    model, predictions = learned
    late = slice(8000, None)
    assert rmse(predictions.offsets[late], RATINGS[late]) > 0.7
    assert rmse(predictions.model[late], RATINGS[late]) < 0.45
    np.testing.assert_allclose(predictions.mean[500:600], RATINGS[:500].mean(), rtol=1e-5)
    assert model.radius > 0


@pytest.mark.slow
def test_a_prediction_sees_no_rating_of_its_own_batch_or_later(learned):
    changed = RatingModel().learn(USERS, ITEMS, np.r_[RATINGS[:5000], 9 - RATINGS[5000:]]).model
    np.testing.assert_array_equal(changed[:5100], learned[1].model[:5100])
    assert not np.allclose(changed[5100:5200], learned[1].model[5100:5200])


def test_the_rating_scale_and_the_ids_do_not_matter(learned):
    names = np.char.add("user ", USERS.astype(str))
    scaled = RatingModel().learn(names, -ITEMS, 1000 + 20 * RATINGS).model
    assert rmse((scaled[1000:] - 1000) / 20, learned[1].model[1000:]) < 0.03


def test_a_saved_model_continues_exactly_and_takes_newcomers(tmp_path, learned):
    first = RatingModel()
    first.learn(USERS[:9000], ITEMS[:9000], RATINGS[:9000])
    first.save(tmp_path / "model.npz")
    model = RatingModel.load(tmp_path / "model.npz")
    rest = model.learn(USERS[9000:].astype(str), ITEMS[9000:], RATINGS[9000:])
    np.testing.assert_array_equal(rest.model, learned[1].model[9000:])

    before, stranger = model.predict(USERS[:50], ITEMS[:50]), model.predict("new 0", 3)
    model.learn([f"new {n // 5}" for n in range(100)], ITEMS[:100], np.full(100, 5.0))
    assert rmse(model.predict(USERS[:50], ITEMS[:50]), before) < 0.1
    assert model.predict("new 0", 3) > stranger + 0.5


def test_where_users_choose_at_random_the_recommendations_are_the_best_rated(learned):
    model, unrated = learned[0], np.setdiff1d(ITEMS, ITEMS[USERS == 7])
    items, ratings = zip(*model.recommend(7, 5), strict=True)
    assert set(items) <= set(unrated)
    np.testing.assert_allclose(ratings, model.predict(7, list(items)), rtol=1e-6)
    assert np.mean(ratings) > np.quantile(model.predict(7, unrated), 0.6)


def test_without_ratings_it_recommends_what_users_of_the_same_kind_chose(tmp_path):
    rng = np.random.default_rng(0)
    users = rng.integers(200, size=3000)
    items = 40 * (users % 4) + rng.integers(40, size=3000)
    complete(pd.DataFrame({"user": users, "item": items})).save(tmp_path)
    model = RatingModel.load(tmp_path / "model.npz")
    assert model.ratings_seen == 0 and [path.name for path in tmp_path.iterdir()] == ["model.npz"]
    for user in range(20):
        chosen = [item for item, _ in model.recommend(user, 5)]
        assert {item // 40 for item in chosen} == {user % 4}
        assert not set(chosen) & set(items[users == user])
    assert model.recommend("a stranger", 1)[0][0] == np.bincount(items).argmax()


def test_one_rating_at_a_time_is_a_batch_of_one_and_compiles_nothing(compilations, tmp_path):
    count, model, made = 600, RatingModel(), []
    batch = RatingModel().learn(USERS[:count], ITEMS[:count], RATINGS[:count], batch_size=1)
    for k, (user, item, rating) in enumerate(zip(USERS[:count], ITEMS, RATINGS, strict=False)):
        if k % 3:
            made.append(model.predict_one(user=user, item=item))
            model.learn_one({"user": user, "item": item}, rating)
        else:
            made.append(model.learn([user], [item], [rating]).model[0])
        if k == 300:
            model.save(tmp_path / "model.npz")
            model = RatingModel.load(tmp_path / "model.npz")
        if not k:
            compilations.clear()
    assert rmse(np.array(made), batch.model) < 0.01 and not compilations


def test_river_drives_it():
    stream = [({"user": u, "item": i}, r) for u, i, r in zip(USERS, ITEMS, RATINGS, strict=True)]
    score = evaluate.progressive_val_score(stream, RatingModel(), metrics.RMSE()).get()
    assert 0.3 < score < 0.75 * RATINGS.std()


def test_an_interrupted_call_leaves_the_model_as_it_was(learned):
    def interrupt(done):
        if model.ratings_seen > 11_000:
            raise KeyboardInterrupt

    model = RatingModel()
    model.learn(USERS[:6000], ITEMS[:6000], RATINGS[:6000])
    with pytest.raises(KeyboardInterrupt):
        model.learn(USERS + 60, ITEMS, -RATINGS, on_progress=interrupt)
    rest = model.learn(USERS[6000:], ITEMS[6000:], RATINGS[6000:])
    np.testing.assert_array_equal(rest.model, learned[1].model[6000:])
    assert not model.knows(150)


def test_format_1_opens():
    model = RatingModel.load(Path(__file__).parent / "format_1.npz")
    assert model.ratings_seen == 60 and [item for item, _ in model.recommend("bo")] == ["gin"]
    # These are what release 0.2.0 predicts from the file.
    predictions = model.predict(["ann", "ann", "bo", "cy"], ["tea", "gin", "gin", "tea"])
    np.testing.assert_allclose(predictions, [5.0, 1.171161, 1.514816, 3.954814], rtol=1e-4)
    model.learn(["bo"] * 30, ["gin"] * 30, [5] * 30)
    assert model.ratings_seen == 90 and model.predict("bo", "gin") > predictions[2] + 1


def test_bad_files_and_input_change_nothing(tmp_path, learned):
    model, path = learned[0], tmp_path / "model.npz"
    model.save(path)
    with pytest.raises(FileExistsError):
        model.save(path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="damaged"):
        RatingModel.load(path)
    with pytest.raises(ValueError, match="missing id"):
        model.learn(["x", "y"], [1, None], [3, 4])
    with pytest.raises(ValueError, match="Each rating"):
        model.learn([1], [1], [np.nan])
    assert model.ratings_seen == len(RATINGS) and not model.knows("x")


@pytest.mark.slow
@pytest.mark.parametrize(("shuffled", "limit"), [(False, 0.9015), (True, 0.867)])
def test_movielens(data, shuffled, limit):
    table = pd.read_csv(data / "movielens" / "ratings.csv")
    table = table.drop(columns="timestamp").sample(frac=1, random_state=1) if shuffled else table
    assert complete(table).rmse["model"] < limit


@pytest.mark.slow
def test_movielens_recall_is_far_above_that_of_the_most_popular(data):
    table = pd.read_csv(data / "movielens" / "ratings.csv").sort_values("timestamp", kind="stable")
    by_user = table.groupby("userId")
    late = by_user.cumcount() >= (0.8 * by_user["userId"].transform("size")).astype(int)
    model, liked = complete(table[~late]).model, table[late & (table["rating"] >= 4)]
    recalls = [
        rows["movieId"].isin([item for item, _ in model.recommend(user)]).mean()
        for user, rows in liked.groupby("userId")
    ]
    assert np.mean(recalls) > 1.6 * 0.051


@pytest.mark.slow
def test_no_rated_item_is_recommended_once_its_rating_has_left_the_memory(monkeypatch, tmp_path):
    monkeypatch.setattr("ofwjax.completion.model.MEMORY", BLOCK)
    model, others = RatingModel(), np.arange(BLOCK) % 50
    model.learn(np.append(99, others[:199]), np.append(0, others[:199]), np.ones(200))
    model.learn(np.r_[99, others, 99], np.r_[1, others, 2], np.ones(BLOCK + 2))
    model.save(tmp_path / "model.npz")
    for one in model, RatingModel.load(tmp_path / "model.npz"):
        assert {item for item, _ in one.recommend(99, k=50)} == set(range(3, 50))
