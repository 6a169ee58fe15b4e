"""What a sweep returns."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ofwjax._tree import PyTree, pytree_class
from ofwjax.runners.grid import Grid
from ofwjax.runners.horizon import Result

if TYPE_CHECKING:
    import pandas
    import xarray
    from matplotlib.axes import Axes

_REPETITIONS = ("seed", "stream")


@pytree_class
class SweepResult:
    """The fields of a `Result`, each with one leading axis for each key of the grid.

    Attributes:
        params, state: Where each point ended; None with `iterates=False`.
        losses: Each point's loss in each round; None with `curves=False`.
        total_loss, final_loss: Each point's summed loss, and that of its last round.
        first_bad_round, unconverged: As in a `Result`.
        metrics: Each metric's curves, or with `curves=False` its mean over the rounds.
        grid: The grid that was swept.
    """

    params: PyTree
    state: PyTree
    losses: Any
    total_loss: Any
    final_loss: Any
    first_bad_round: Any
    unconverged: Any
    metrics: dict[str, PyTree]
    grid: Grid

    @property
    def failed(self) -> Any:
        """Which points had a bad setting, an infeasible start, or a non-finite iterate or loss."""
        return (self.first_bad_round >= 0) | ~(abs(self.total_loss) < np.inf)

    @property
    def best_index(self) -> tuple[int, ...]:
        """The position of the lowest total loss among the points that did not fail."""
        return tuple(map(int, np.unravel_index(self._lowest(self._scores()), self.grid.shape)))

    def best(self, over: str | Iterable[str] | None = None) -> dict[str, Any]:
        """The grid's values with the lowest total loss, averaged over the axes named in `over`.

        By default those are the seeds and the streams. A setting that failed anywhere along them
        is out.
        """
        index, averaged = self._best_setting(over)
        point = self.grid.point(index)
        skipped = {name for axis in averaged for name in self.grid.axes[axis]}
        plain = jax.tree.map(lambda x: x.item() if x.ndim == 0 else x, point)
        return {name: plain[name] for name in point if name not in skipped}

    def best_result(self, over: str | Iterable[str] | None = None) -> Result:
        """The curves, params and state at `best(over)`, with the averaged axes still in front."""
        index, averaged = self._best_setting(over)
        position = np.unravel_index(index, self.grid.shape)
        place = tuple(slice(None) if k in averaged else int(i) for k, i in enumerate(position))
        fields = (getattr(self, name) for name in Result._fields)
        return Result(*jax.tree.map(lambda x: x[place], tuple(fields)))

    def _best_setting(self, over: str | Iterable[str] | None) -> tuple[int, tuple[int, ...]]:
        """The flat index of a point with the best mean, and the axes of that mean."""
        names = _REPETITIONS if over is None else (over,) if isinstance(over, str) else tuple(over)
        averaged = self._averaged(names)
        usable = {*_REPETITIONS, *(name for axis in averaged for name in self.grid.axes[axis])}
        if unusable := [name for name in names if name not in usable]:
            raise ValueError(
                f"over must name whole axes of the grid, which are {list(self.grid.axes)}; "
                f"got {unusable}."
            )
        scores = self._scores().mean(averaged, keepdims=True)
        return self._lowest(np.broadcast_to(scores, self.grid.shape)), averaged

    def to_xarray(self) -> xarray.Dataset:
        """The summaries, the losses and the scalar metrics, labelled by the grid."""
        import xarray

        dims = ["_".join(names) for names in self.grid.axes]
        coords = {
            name: (dim, self._labels(name))
            for dim, names in zip(dims, self.grid.axes, strict=True)
            for name in names
        }
        fields = ("total_loss", "final_loss", "failed", "first_bad_round", "unconverged", "losses")
        columns = {name: getattr(self, name) for name in fields} | self.metrics
        axes = dims if self.losses is None else [*dims, "round"]
        variables = {
            name: (axes[: column.ndim], np.asarray(column))
            for name, column in columns.items()
            if 0 < getattr(column, "ndim", 0) <= len(axes)
        }
        return xarray.Dataset(variables, coords)

    def to_pandas(self) -> pandas.DataFrame:
        """One row for each point: its values and its summaries."""
        dataset = self.to_xarray().drop_dims("round", errors="ignore")
        table = dataset.to_dataframe(["_".join(names) for names in self.grid.axes]).reset_index()
        return table[[*(name for names in self.grid.axes for name in names), *dataset.data_vars]]

    def heatmap(
        self, axis: Axes | None = None, *, y: str | None = None, x: str | None = None
    ) -> Axes:
        """Draw the total loss over two names of the grid, by default its first two settings.

        Seeds and streams are averaged, other axes take their best, and failed points are grey.
        """
        from matplotlib import colors, pyplot

        where = {name: index for index, names in enumerate(self.grid.axes) for name in names}
        averaged = self._averaged(_REPETITIONS)
        free = sorted(
            (
                i
                for i in range(len(self.grid.axes))
                if i not in (where.get(x or ""), where.get(y or ""))
            ),
            key=lambda i: i in averaged,
        )
        y, x = (name or (self.grid.axes[free.pop(0)][0] if free else "") for name in (y, x))
        if y not in where or x not in where or where[x] == where[y]:
            raise ValueError(
                f"A heat map needs two different axes of the grid, which has {list(where)}."
            )
        scores = self._scores().mean(tuple(i for i in free if i in averaged), keepdims=True)
        scores = scores.min(tuple(free))
        cells = np.ma.masked_invalid(scores if where[y] < where[x] else scores.T)
        best = np.unravel_index(self._lowest(cells.filled(np.inf)), cells.shape)

        axis = axis or pyplot.subplots(layout="constrained")[1]
        wide_range = cells.min() > 0 and cells.max() > 10 * cells.min()
        image = axis.imshow(
            cells,
            pyplot.get_cmap("viridis").with_extremes(bad="lightgrey"),
            colors.LogNorm() if wide_range else None,
            origin="lower",
            aspect="auto",
        )
        axis.plot(best[1], best[0], "w*", markersize=12)
        for name, side in (x, axis.xaxis), (y, axis.yaxis):
            labels = self._labels(name)
            ticks = range(0, len(labels), -(-len(labels) // 8))
            side.set_ticks(ticks, [f"{labels[i]:.3g}" for i in ticks])
            side.set_label_text(name)
        axis.figure.colorbar(image, ax=axis, label="total loss")
        return axis

    def _scores(self) -> np.ndarray:
        return np.where(self.failed, np.inf, np.asarray(self.total_loss, float))

    def _averaged(self, over: tuple[str, ...]) -> tuple[int, ...]:
        return tuple(i for i, names in enumerate(self.grid.axes) if set(names) <= set(over))

    def _labels(self, name: str) -> np.ndarray:
        """An axis's values if they are numbers, else their positions."""
        values = self.grid.values[name]
        if getattr(values, "ndim", None) == 1:
            return np.asarray(values)
        return np.arange(len(jax.tree.leaves(values)[0]))

    @staticmethod
    def _lowest(scores: np.ndarray) -> int:
        if np.isinf(scores).all():
            raise ValueError("Every point of the sweep failed. See first_bad_round.")
        return int(scores.argmin())
