"""The rating model beside river's, and its recommendations beside the most popular films."""

import subprocess
import sys
import tempfile
from functools import partial
from itertools import product

import numba
import numpy as np
import pandas as pd
from river import optim, reco

from benchmarks.harness import Case
from ofwjax.completion import RatingModel

RATES = 0.1 * 2.0 ** -np.arange(0, 5, 0.5)


def in_time_order(path):
    table = pd.read_csv(path).set_axis(["user", "item", "rating", "time"], axis=1)
    return table.sort_values("time", kind="stable")


def rmse(predictions, table):
    return np.mean((np.asarray(predictions) - table["rating"].to_numpy()) ** 2) ** 0.5


def in_batches(table, **options):
    return RatingModel(**options).learn(table["user"], table["item"], table["rating"])


def one_at_a_time(table):
    model, predictions = RatingModel(), []
    for user, item, rating in table[["user", "item", "rating"]].itertuples(index=False):
        predictions.append(model.predict_one(pair := {"user": user, "item": item}))
        model.learn_one(pair, rating)
    return rmse(predictions, table)


def with_river(table, batch=100):
    model, predictions = reco.BiasedMF(10, optim.SGD(0.025), optim.SGD(0.05), seed=0), []
    rows = list(table[["user", "item", "rating"]].itertuples(index=False, name=None))
    for start in range(0, len(rows), batch):
        predictions += [model.predict_one(*row[:2]) for row in rows[start : start + batch]]
        for row in rows[start : start + batch]:
            model.learn_one(*row)
    return rmse(predictions, table)


@numba.njit(fastmath=True)
def numba_sgd(users, items, ratings, batch, bias_rate, factor_rate):
    """The same model as river's, on ids that count from zero."""
    np.random.seed(0)
    left = np.random.normal(0, 0.1, (users.max() + 1, 10))
    right = np.random.normal(0, 0.1, (items.max() + 1, 10))
    user_bias, item_bias, mean = np.zeros(len(left)), np.zeros(len(right)), 3.0
    predictions = np.empty(len(ratings))
    for start in range(0, len(ratings), batch):
        for learns in False, True:
            for t in range(start, min(start + batch, len(ratings))):
                u, v = left[users[t]], right[items[t]]
                guess = mean + user_bias[users[t]] + item_bias[items[t]]
                for k in range(10):
                    guess += u[k] * v[k]
                if not learns:
                    predictions[t] = guess
                    continue
                error, mean = 2 * (guess - ratings[t]), mean + (ratings[t] - mean) / (t + 1)
                user_bias[users[t]] -= bias_rate * error
                item_bias[items[t]] -= bias_rate * error
                step = factor_rate * error
                for k in range(10):
                    u[k], v[k] = u[k] - step * v[k], v[k] - step * u[k]
    return predictions


def with_numba(table, *rates):
    users, items = (pd.factorize(table[column])[0] for column in ("user", "item"))
    return rmse(numba_sgd(users, items, table["rating"].to_numpy(), 100, *rates), table)


def errors(path):
    """RMSE in two orders, and recall of the ratings of 4 or more in each user's last fifth."""
    table = in_time_order(path)
    by_user = table.groupby("user")
    late = by_user.cumcount() >= (0.8 * by_user["user"].transform("size")).astype(int)
    known, liked = table[~late], table[late & (table["rating"] >= 4)].groupby("user")["item"]

    def recall(recommend):
        return np.mean([items.isin(recommend(user)).mean() for user, items in liked])

    def model_recall(ratings, **options):
        model = RatingModel(**options)
        model.learn(known["user"], known["item"], ratings)
        return recall(lambda user: [item for item, _ in model.recommend(user)])

    for name, ordered in ("by time", table), ("shuffled", table.sample(frac=1, random_state=0)):
        made = in_batches(ordered)
        yield {
            "measure": f"RMSE, {name}",
            "model": rmse(made.model, ordered),
            "no low rank": rmse(in_batches(ordered, low_rank=False).model, ordered),
            "trivial": rmse(made.mean, ordered),
            "offsets": rmse(made.offsets, ordered),
            "river": with_river(ordered),
        }
    popular, had = known["item"].value_counts().index, known.groupby("user")["item"]
    trivial = recall(lambda user: popular[~popular.isin(had.get_group(user))][:10])
    for name, ratings in ("with ratings", known["rating"]), ("without", None):
        yield {
            "measure": f"recall@10, {name}",
            "model": model_recall(ratings),
            "no low rank": model_recall(ratings, low_rank=False),
            "trivial": trivial,
        }


def command(*arguments):
    """Run `ofwjax` in a new process, so that imports and compilation count."""
    with tempfile.TemporaryDirectory() as out:
        script = "from ofwjax.commands import main; main()"
        line = [sys.executable, "-c", script, *map(str, arguments), "--out", out]
        subprocess.run(line, check=True, capture_output=True)
    return np.nan


def case(name, table):
    def ours():
        return rmse(in_batches(table).model, table)

    rates = min(product(RATES, RATES), key=lambda r: np.nan_to_num(with_numba(table, *r), nan=9))
    peers = {
        "river": partial(with_river, table),
        "SGD in Numba": partial(with_numba, table, *rates),
    }
    trivial = rmse(table["rating"].expanding().mean().shift(fill_value=3), table)
    return Case(f"RatingModel, {name}", len(table), ours, peers, repeats=2, trivial=trivial)


def cases(options):
    if options.quick or not options.data:
        return
    path = options.data / "movielens" / "ratings.csv"
    table = in_time_order(path)
    yield case("MovieLens in time order", table)
    yield case("MovieLens shuffled", table.sample(frac=1, random_state=0))
    ours, peers = partial(one_at_a_time, table), {"river": partial(with_river, table, 1)}
    yield Case("RatingModel, one at a time", len(table), ours, peers, repeats=1)
    job = partial(command, "complete", path)
    yield Case("ofwjax complete, MovieLens", len(table), job, repeats=1)
