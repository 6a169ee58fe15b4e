"""A sweep's grid, and how each of its points becomes a problem to run."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ofwjax._checks import check_floating
from ofwjax._tree import PyTree, as_array, is_traced, pytree_class, static
from ofwjax.estimators import Estimator, LossFn
from ofwjax.methods.value_fn import parameters_of
from ofwjax.metrics import Metrics
from ofwjax.runners.feedback import Feedback, make_feedback
from ofwjax.runners.horizon import Result, play_horizon
from ofwjax.runners.rounds import Generated, OnlineProblem, make_problem
from ofwjax.runners.sparse import has_sparse
from ofwjax.runners.vetting import find_fault, spoil

_RESERVED = ("seed", "params", "stream")


@pytree_class
class Grid:
    """Named values along axes. `values[name]` has its axis's length as its leading size."""

    values: dict[str, PyTree]
    axes: tuple[tuple[str, ...], ...] = static()  # the names that vary together, axis by axis
    shape: tuple[int, ...] = static()

    @property
    def size(self) -> int:
        """The number of points."""
        return math.prod(self.shape)

    def point(self, index: Any) -> dict[str, PyTree]:
        """The values at a flat index, in the order written."""
        found = {}
        for axis, names in enumerate(self.axes):
            position = index // math.prod(self.shape[axis + 1 :]) % self.shape[axis]
            for name in names:
                found[name] = jax.tree.map(lambda x, i=position: x[i], self.values[name])
        return found


def make_grid(grid: Mapping[str | tuple[str, ...], Any]) -> Grid:
    """Check and stack what the user wrote."""
    if not isinstance(grid, Mapping) or not grid:
        raise ValueError(f'grid must be a dict such as {{"step_size": [0.01, 0.1]}}, got {grid!r}.')
    values, axes, shape = {}, [], []
    for key, entries in grid.items():
        names = (key,) if isinstance(key, str) else tuple(key)
        if (
            isinstance(entries, str | Mapping)
            or np.isscalar(entries)
            or getattr(entries, "ndim", 1) == 0
        ):
            raise TypeError(f"grid[{key!r}] must be a list or an array of values, got {entries!r}.")
        entries = entries if hasattr(entries, "ndim") else list(entries)
        if not len(entries):
            raise ValueError(f"grid[{key!r}] is empty. Give it at least one value.")
        if not isinstance(key, str) and any(
            np.isscalar(e) or len(e) != len(names) for e in entries
        ):
            raise ValueError(f"Each entry of grid[{key!r}] must hold {len(names)} values.")
        columns = [entries] if isinstance(key, str) else list(zip(*entries, strict=True))
        for name, column in zip(names, columns, strict=True):
            if name in values:
                raise ValueError(f"The grid names {name!r} twice.")
            values[name] = _stacked(name, column)
        axes.append(names)
        shape.append(len(entries))
    return Grid(values, tuple(axes), tuple(shape))


def _stacked(name: str, column: Any) -> PyTree:
    if name == "stream" and has_sparse(column):
        raise TypeError("A grid cannot hold sparse streams. Run one sweep for each, as its stream.")

    def stack(*leaves: Any) -> Any:
        on_device = is_traced(leaves) or any(isinstance(x, jax.Array) for x in leaves)
        return jnp.stack(leaves) if on_device else np.stack(leaves)

    try:
        stacked = (
            column if isinstance(column, jax.Array | np.ndarray) else jax.tree.map(stack, *column)
        )
        jax.tree.map(jax.typeof, stacked)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"grid[{name!r}] must hold numbers, or pytrees of arrays with one structure and shape. "
            "To compare methods or sizes, run one sweep for each."
        ) from error
    return stacked


def _is_function(value: Any) -> bool:
    return inspect.isroutine(value) or isinstance(value, functools.partial)


def _wanted(function: Callable[..., Any], names: Any, skip: int = 0) -> tuple[str, ...]:
    """The grid's names that `function` takes, after its first `skip` arguments."""
    parameters = list(parameters_of(function).values())[skip:]
    takes_any = not skip and any(p.kind is p.VAR_KEYWORD for p in parameters)
    named = {parameter.name for parameter in parameters}
    return tuple(name for name in names if name in named or (takes_any and name not in _RESERVED))


class _Wanted(NamedTuple):
    """The grid's names that each of a sweep's functions takes."""

    make_opt: tuple[str, ...]
    loss_fn: tuple[str, ...]
    params: tuple[str, ...]
    make_batch: tuple[str, ...]
    estimator: tuple[str, ...]


@pytree_class
class ProblemFamily:
    """The arguments of `run`, as functions of a grid's point."""

    grid: Grid
    make_opt: Callable[..., Any]
    loss_fn: LossFn
    params: PyTree
    stream: PyTree
    key: jax.Array | None
    estimator: Estimator | None
    metrics: Metrics | None
    feedback: Feedback
    wanted: _Wanted = static(init=False)

    def __post_init__(self) -> None:
        if not callable(self.make_opt):
            raise TypeError(
                "make_opt must be a function from the grid's values to an optimiser, such as "
                "functools.partial(ofwjax.ofw, domain)."
            )
        names, generated = self.grid.values, isinstance(self.stream, Generated)
        wanted = _Wanted(
            _wanted(self.make_opt, names),
            _wanted(self.loss_fn, names, 2),
            _wanted(self.params, names) if _is_function(self.params) else (),
            _wanted(self.stream.make_batch, names, 2) if generated else (),
            _wanted(self.estimator, names, 4) if self.estimator else (),
        )
        object.__setattr__(self, "wanted", wanted)
        used = {name for taken in wanted for name in taken}
        if self.sweeps_delay:
            used.add("delay")
            longest = make_feedback(self.loss_fn, np.ravel(names["delay"]), False, None, None).slots
            feedback = replace(self.feedback, delay=0, first_round=0, slots=longest)
            object.__setattr__(self, "feedback", feedback)
        if unused := [name for name in names if name not in {*used, *_RESERVED}]:
            raise TypeError(
                f"Nothing takes the grid's {unused}. Name each as an argument of make_opt, of "
                f"loss_fn, of a params function or of make_batch, or use one of {_RESERVED}."
            )
        if "seed" in names and not (self.estimator is not None or generated or "seed" in used):
            raise ValueError(
                "The grid has seeds, but nothing is random. Pass an estimator or a Generated "
                "stream, or take `seed` as an argument."
            )

    @property
    def sweeps_delay(self) -> bool:
        """Whether the grid's "delay" is the runner's, as none of the functions takes it."""
        return "delay" in self.grid.values and not any("delay" in taken for taken in self.wanted)

    def play(self, index: Any, **options: Any) -> Result:
        """Run the point at a flat index. The options are those of `play_horizon`."""
        problem, params, state, stream = self._problem(index)
        state = spoil(state, find_fault(problem.opt, params, state))
        return play_horizon(problem, params, state, stream, **options)

    def fault(self, index: Any) -> jax.Array:
        """What is wrong with the optimiser of the point at a flat index."""
        problem, params, state, _ = self._problem(index)
        return find_fault(problem.opt, params, state)

    def init(self, index: Any, params: PyTree) -> PyTree:
        """The state in which the optimiser of the point at a flat index starts from the params."""
        return self._problem(index)[0].opt.init(params)

    def _problem(self, index: Any) -> tuple[OnlineProblem, PyTree, PyTree, PyTree]:
        point = jax.tree.map(jnp.asarray, self.grid).point(index)

        def bind(function: Callable[..., Any], names: tuple[str, ...]) -> Callable[..., Any]:
            return functools.partial(function, **{name: point[name] for name in names})

        params = point.get("params", self.params)
        params = bind(params, self.wanted.params)() if _is_function(params) else params
        check_floating(params, structured=self.estimator is None)
        stream = point.get("stream", self.stream)
        if isinstance(stream, Generated):
            stream = Generated(bind(stream.make_batch, self.wanted.make_batch), stream.rounds)
        key = self.key
        if "seed" in point:
            seed = point["seed"]
            key = jax.random.key(seed) if key is None else jax.random.fold_in(key, seed)
        opt = bind(self.make_opt, self.wanted.make_opt)()
        loss_fn = bind(self.loss_fn, self.wanted.loss_fn)
        estimator, feedback = self.estimator, self.feedback
        if estimator and self.wanted.estimator:
            estimator = bind(estimator, self.wanted.estimator)
        if self.sweeps_delay:
            feedback = replace(feedback, delay=point["delay"])
        feedback = feedback.from_round(0, None)
        problem = make_problem(opt, loss_fn, stream, key, estimator, self.metrics, feedback)
        params = jax.tree.map(as_array, params)
        return problem, params, opt.init(params), stream
