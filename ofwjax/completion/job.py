"""From a table of ratings to predictions, a learning curve and a model."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ofwjax._output import claim, staged
from ofwjax.completion.model import Predictions, RatingModel

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes

OUTPUTS = ("predictions.csv", "learning_curve.png", "model.npz")


@dataclass(frozen=True)
class Report:
    """What `complete` found.

    Attributes:
        table: The ratings in the order they were learned.
        predictions: For each of them, what was predicted before its batch was learned. They are NaN
            for a table that has no ratings.
        model: The model after all of them.
    """

    table: pandas.DataFrame
    predictions: Predictions
    model: RatingModel

    @property
    def rmse(self) -> dict[str, float]:
        """The root mean squared error of the model, of the offsets alone and of the mean."""
        return {name: float(curve[-1]) for name, curve in self._curves().items()}

    @property
    def outputs(self) -> tuple[str, ...]:
        """The files that `save` writes. Without ratings, there is only the model."""
        return OUTPUTS if "rating" in self.table else OUTPUTS[-1:]

    def _curves(self) -> dict[str, np.ndarray]:
        if "rating" not in self.table:
            raise ValueError("The table has no ratings, so there is no error in them to measure.")
        ratings = self.table["rating"].to_numpy()
        counts = np.arange(1, len(ratings) + 1)
        errors = {name: (p - ratings) ** 2 for name, p in self.predictions._asdict().items()}
        return {name: np.sqrt(error.cumsum() / counts) for name, error in errors.items()}

    def plot(self, axis: Axes) -> None:
        """Draw the RMSE so far against the ratings seen."""
        count = len(self.table)
        shown = np.unique(np.linspace(count // 50, count - 1, 500).astype(int))
        for name, curve in self._curves().items():
            axis.plot(shown + 1, curve[shown], label=f"{name}: {curve[-1]:.4f}")
        axis.set(xlabel="ratings seen", ylabel="RMSE so far, predicting before learning")
        axis.legend()

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write predictions.csv, learning_curve.png and model.npz: all of them, or none."""
        claim(Path(folder), self.outputs, overwrite)
        with staged(Path(folder)) as scratch:
            predictions, curve, model = (scratch / name for name in OUTPUTS)
            if "rating" in self.table:
                self._save_predictions(predictions, curve)
            self.model.save(model)

    def _save_predictions(self, predictions: Path, curve: Path) -> None:
        from matplotlib.figure import Figure

        ids = {role: as_text(self.table[role]) for role in ("user", "item")}
        table = self.table[["user", "item", "rating"]].assign(**ids)
        table.assign(prediction=self.predictions.model).to_csv(predictions, index=False)
        figure = Figure(figsize=(7, 4), layout="constrained")
        self.plot(figure.subplots())
        figure.savefig(curve)


def as_text(ids: pandas.Series) -> pandas.Series:
    """Ids for a CSV file: an apostrophe keeps a spreadsheet from running one as a formula."""
    text = ids.astype("string")
    return text.mask(text.str.match(r"[-=+@\t\r]") & ~text.str.fullmatch(r"-\d+"), "'" + text)


def _shared(ids: pandas.Series) -> np.ndarray:
    """The ids as an array that holds one Python object for each id, not one for each rating."""
    codes, distinct = ids.factorize()
    return distinct.to_numpy(object)[codes]


def complete(
    ratings: Any,
    *,
    batch_size: int = 100,
    model: RatingModel | None = None,
    columns: Sequence[str] | None = None,
    day_first: bool | None = None,
    progress: bool = False,
) -> Report:
    """Predict each batch of a table of ratings, then learn from it. Needs the `apps` extra.

    Args:
        ratings: A data frame, or the path of a CSV, TSV, .xlsx or Parquet file, perhaps compressed,
            with user and item, and any rating and time. For arrays, call `RatingModel.learn`.
        batch_size: How many ratings are predicted before any of them is learned.
        model: A model to continue, in place.
        columns: The names of those columns, if they are unusual. An empty one skips the rating.
        day_first: How to read a date such as 01/02/2024, where the table leaves that open.
        progress: Show a bar, if standard error is a terminal or this is a notebook.
    """
    from tqdm.auto import tqdm

    from ofwjax.completion.tables import read_ratings

    table, model = read_ratings(ratings, columns, day_first), model or RatingModel()
    disable = None if progress else True  # With None, tqdm writes nothing to a pipe or a file.
    with tqdm(total=len(table), unit=" ratings", unit_scale=True, disable=disable) as bar:
        predictions = model.learn(
            _shared(table["user"]),
            _shared(table["item"]),
            table.get("rating"),
            batch_size=batch_size,
            on_progress=bar.update,
        )
    return Report(table, predictions, model)
