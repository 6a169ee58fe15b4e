"""`fill` and `Filler`: the gaps in arrays and data frames, a table or a row at a time."""

import os
import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ofwjax import _archive as archive
from ofwjax._checks import check_count, check_range
from ofwjax._compile import compiled
from ofwjax.completion import headers
from ofwjax.completion.gaps import rounds
from ofwjax.completion.gaps.rounds import BLOCK

FORMAT = 1
MAX_SERIES = 2**16

_LARGEST = 1e15
_CHUNK_CELLS = 2**17  # in one compiled call, which is then the same for any number of rows

_start = jax.jit(rounds.start, static_argnums=(0, 1))
_play: Any = compiled(rounds.play)


def fill(table: Any, *, max_rank: int = 10) -> Any:
    """Return a table of rounds by series with its gaps filled. Observed cells are untouched.

    A row depends only on itself and on earlier rows. A gap before a series' first reading gets the
    mean of the row's other series, or zero. A series stays at or above zero until a reading is not.

    Args:
        table: An array with NaN for gaps, or a data frame. A vector is one series. A frame keeps
            its index, and any column that holds no numbers or is named as a time.
        max_rank: The most factors that the series may share. With 0, each has only its own past.

    >>> fill(np.array([[1.0, 5.0], [np.nan, 6.0]]), max_rank=0).tolist()
    [[1.0, 5.0], [1.0, 6.0]]
    """
    return Filler(max_rank=max_rank).fill(table)


class Filler:
    """`fill` for a table that is still growing. However it is cut up, the result is the same.

    The first call fixes the series. After that, named ones are matched by name.
    """

    def __init__(self, *, max_rank: int = 10) -> None:
        self._max_rank = check_count("max_rank", max_rank, 0)
        self._names: list[str] | None = None
        self._state: Any = None
        self._pending = np.zeros((0, 0), np.float32)  # the rows of a block that is not yet whole
        # Each series' first reading. Taking it off lets single precision hold the others.
        self._origins = np.zeros(0)
        self._signed = np.zeros(0, bool)  # whether it has had a negative one

    def fill(self, table: Any) -> Any:
        """Return these further rows with their gaps filled, and learn from them."""
        pandas: Any = sys.modules.get("pandas")
        if pandas and isinstance(table, pandas.Series):
            return self.fill(table.to_frame()).iloc[:, 0].rename(table.name)
        if pandas and isinstance(table, pandas.DataFrame):
            return self._fill_frame(table)
        cells = _as_floats(table)
        if cells.ndim not in (1, 2):
            raise ValueError(f"table must have the shape (rounds, series), got {cells.shape}.")
        return self._fill(cells if cells.ndim == 2 else cells[:, None]).reshape(cells.shape)

    def fill_one(self, row: Any) -> Any:
        """Return the next row with its gaps filled, and learn from it.

        The row is a vector, a pandas Series or a dictionary. None, NaN or an absent name is a gap.
        """
        if not hasattr(row, "keys"):
            if np.ndim(row) != 1:
                raise ValueError(f"A row must be a vector, got the shape {np.shape(row)}.")
            return self._fill(_as_floats(row)[None])[0]
        cells = dict(row)
        names = [name for name, cell in cells.items() if _is_series(name, cell)]
        names += [name for name in self._names or () if name not in map(str, names)]
        readings = [np.nan if _is_gap(cells.get(name)) else cells[name] for name in names]
        cells |= zip(names, self._fill(_as_floats([readings]), names)[0].tolist(), strict=True)
        return cells if isinstance(row, Mapping) else type(row)(cells, name=row.name)

    def _fill_frame(self, frame: Any) -> Any:
        places, cells = series_of(frame)
        filled, frame = self._fill(cells, list(frame.columns[places])), frame.copy()
        for k in np.flatnonzero(np.isnan(cells).any(0)):
            dtype = frame.iloc[:, places[k]].dtype
            column = frame.iloc[:, places[k]].astype(dtype if dtype.kind == "f" else float)
            frame.isetitem(
                places[k], column.mask(np.isnan(cells[:, k]), filled[:, k]).astype(column.dtype)
            )
        return frame

    def _fill(self, cells: np.ndarray, names: list[Any] | None = None) -> np.ndarray:
        """Fill a matrix. Nothing changes unless all goes well."""
        labels = None if names is None else list(map(str, names))
        if labels and self._names and labels != self._names:
            if sorted(labels) != sorted(set(self._names)):
                other = sorted(set(labels) ^ set(self._names))[:10]
                raise ValueError(f"The series must be those of the first call, but {other} differ.")
            order = np.argsort(labels)[np.argsort(np.argsort(self._names))]
            return self._fill(cells[:, order])[:, np.argsort(order)]
        series, gaps = cells.shape[1], np.isnan(cells)
        check_range("The number of series", series, 1, MAX_SERIES, remedy="Rows are rounds.")
        if self._state and series != len(self._origins):
            raise ValueError(
                f"A row must have {len(self._origins)} series, as before; got {series}."
            )
        if (large := np.abs(cells) > np.float64(_LARGEST)).any():
            check_range(
                "Each cell", cells[large], -_LARGEST, _LARGEST, remedy="Write NaN for a gap."
            )
        if not len(cells):
            return cells.copy()
        state = self._state or _start(series, min(self._max_rank, series - 1))
        known = self._origins if self._state else np.full(series, np.nan)
        signed = self._signed if self._state else np.zeros(series, bool)

        first, negative = gaps.argmin(0), cells < 0
        origins = np.where(np.isnan(known), cells[first, np.arange(series)], known)
        rows = np.concatenate(
            [self._pending.reshape(-1, series), cells - origins], dtype=np.float32
        )
        state, estimates = _play_rows(state, rows)
        estimates = estimates[-len(cells) :] + origins

        places, ever = np.arange(len(cells))[:, None], negative.any(0)
        unsigned_until = np.where(signed, 0, np.where(ever, negative.argmax(0), len(cells)))
        estimates *= (estimates > 0) | (places >= unsigned_until)
        estimates = np.where(gaps, estimates + 0, cells)  # Adding zero turns -0.0 into 0.0.
        starts = np.where(np.isnan(origins), len(cells), np.where(np.isnan(known), first, 0))
        _guess_before(starts, estimates)

        self._state, self._pending = state, rows[len(rows) // BLOCK * BLOCK :].copy()
        self._origins, self._signed, self._names = origins, signed | ever, self._names or labels
        return estimates.astype(cells.dtype, copy=False)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the filler as an `.npz` archive of plain arrays, atomically."""
        arrays = {
            **archive.named(self._state),
            "filler_format": FORMAT,
            "max_rank": self._max_rank,
            "names": archive.to_json(self._names),
            "pending": self._pending,
            "origins": self._origins,
            "signed": self._signed,
        }
        archive.write(path, arrays, overwrite)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Filler:
        """Read a filler that `save` wrote."""
        with archive.reading(path, "filler", "filler_format", FORMAT) as arrays:
            filler = cls(max_rank=int(arrays["max_rank"]))
            filler._names, filler._pending = archive.from_json(arrays["names"]), arrays["pending"]
            filler._origins, filler._signed = arrays["origins"], arrays["signed"]
            if len(filler._origins):
                filler._state = archive.as_tree(arrays, _start.eval_shape(1, 0))
        return filler


def series_of(frame: Any) -> tuple[list[int], np.ndarray]:
    """Return the positions of a data frame's series, and their cells."""
    from pandas.api.types import infer_dtype

    numeric = "floating", "integer", "mixed-integer-float", "decimal", "empty"
    kinds = [infer_dtype(frame.iloc[:, k]) for k in range(frame.shape[1])]
    places = [k for k, name in enumerate(frame.columns) if not headers.is_time(name)]
    for k in places:
        if kinds[k].startswith("mixed") and kinds[k] not in numeric:
            raise ValueError(
                f"The column {frame.columns[k]!r} mixes numbers with other things. Convert it with "
                "pandas.to_numeric."
            )
    if not (places := [k for k in places if kinds[k] in numeric]):
        raise ValueError(f"No column holds a series of numbers: {list(frame.columns)[:10]}.")
    return places, frame.iloc[:, places].to_numpy(na_value=np.nan).astype(float)


def _is_gap(cell: Any) -> bool:
    return cell is None or str(cell) == "<NA>"


def _is_series(name: Any, cell: Any) -> bool:
    return not headers.is_time(name) and (_is_gap(cell) or np.asarray(cell).dtype.kind in "fiu")


def _as_floats(table: Any) -> np.ndarray:
    cells: Any = np.ma.asarray(table)
    if cells.dtype.kind not in "fiuO":
        raise TypeError(f"A table must hold real numbers, got the dtype {cells.dtype}.")
    return cells.astype(cells.dtype if cells.dtype.kind == "f" else float, copy=False).filled(
        np.nan
    )


def _play_rows(state: rounds.State, rows: np.ndarray) -> tuple[rounds.State, np.ndarray]:
    """Return the state after the whole blocks among these rows, and an estimate of every cell."""
    series, parts = rows.shape[1], []
    size = BLOCK * min(max(_CHUNK_CELLS // (BLOCK * series), 1), 32)
    for start in range(0, len(rows), size):
        chunk, count = np.full((size, series), np.nan, np.float32), min(len(rows) - start, size)
        chunk[:count] = rows[start : start + size]
        state, estimates = _play(state, chunk.reshape(-1, BLOCK, series), np.int32(count))
        parts.append(estimates)
    return state, np.concatenate(jax.device_get(parts)).reshape(-1, series)[: len(rows)]


def _guess_before(starts: np.ndarray, filled: np.ndarray) -> None:
    """Give each series, in the rows before its start, the mean of those that have started."""
    early = filled[: starts.max()]
    started = np.arange(len(early))[:, None] >= starts
    means = early.sum(1, where=started) / np.maximum(started.sum(1), 1)
    np.copyto(early, means[:, None], where=~started)
