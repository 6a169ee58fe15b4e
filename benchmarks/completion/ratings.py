"""The rating model beside river's, and its recommendations beside the most popular films."""

import subprocess
import sys
import tempfile
from functools import partial

import numpy as np
import pandas as pd
from river import optim, reco

from benchmarks.harness import Case
from ofwjax.completion import RatingModel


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


def cases(options):
    if options.quick or not options.data:
        return
    path = options.data / "movielens" / "ratings.csv"
    table = in_time_order(path)
    case = partial(Case, units=len(table), target=1, repeats=2)
    for name, ordered in (
        ("in time order", table),
        ("shuffled", table.sample(frac=1, random_state=0)),
    ):
        yield case(
            f"RatingModel, MovieLens {name}",
            ours=lambda ordered=ordered: rmse(in_batches(ordered).model, ordered),
            peers={"river": partial(with_river, ordered)},
        )
    peers = {"river": partial(with_river, table, 1)}
    yield case("RatingModel, one at a time", ours=partial(one_at_a_time, table), peers=peers)
    yield case("ofwjax complete, MovieLens", ours=partial(command, "complete", path), repeats=1)
