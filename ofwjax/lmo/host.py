"""Oracles that run on the host, outside the compiled code."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ofwjax._checks import check_real
from ofwjax._tree import PyTree, is_traced, ravel, widen
from ofwjax.lmo.arguments import check_finite, check_vertex, nan_unless_finite, rescale


def on_host(function: Callable[[PyTree], PyTree], tree: PyTree, result: PyTree = None) -> PyTree:
    """Call a pure function of NumPy arrays, whose answer is shaped like `result` or `tree`."""
    tree = widen(lax.stop_gradient(tree))
    result = tree if result is None else result
    dtypes = jax.tree.map(lambda leaf: leaf.dtype, tree)
    blank = jax.tree.map(lambda leaf: np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape), result)

    def call(arrays: PyTree) -> PyTree:
        answer = function(arrays)
        check_vertex(answer, blank)
        return jax.tree.map(lambda leaf, like: np.asarray(leaf, like.dtype), answer, blank)

    if not is_traced(tree):  # so that an error arrives as itself
        return jax.tree.map(jnp.asarray, call(jax.tree.map(np.array, tree)))

    # Arrays cross as 32-bit words. The callback's thread does not see `jax.enable_x64`, and would
    # round float64 to float32.
    def call_on_words(words: PyTree) -> PyTree:
        arrays = jax.tree.map(lambda w, dtype: np.array(w).view(dtype)[..., 0], words, dtypes)
        return jax.tree.map(_as_words, call(arrays))

    words = jax.pure_callback(
        call_on_words,
        jax.eval_shape(lambda: jax.tree.map(_as_words, jax.tree.map(jnp.asarray, blank))),
        jax.tree.map(_as_words, tree),
        vmap_method="sequential",
    )
    return jax.tree.map(lambda w, like: w.view(like.dtype)[..., 0], words, blank)


def _as_words(array: Any) -> Any:
    return array[..., None].copy().view(np.uint32)


class LinearProgram:
    """The constraints `A x <= b` and `A_eq x = b_eq`, checked to leave a polytope.

    HiGHS's tolerances are absolute, so it is shown rows of length 1, and a polytope that is neither
    tiny nor vast.
    """

    def __init__(self, A: Any, b: Any, A_eq: Any, b_eq: Any) -> None:
        if is_traced((A, b, A_eq, b_eq)):
            raise TypeError("A polytope must be known before tracing. Build the set outside jit.")
        blocks = [_read_rows("A", A, "b", b), _read_rows("A_eq", A_eq, "b_eq", b_eq)]
        given = [block for block in blocks if block is not None]
        if len({matrix.shape[1] for matrix, _ in given}) != 1:
            raise ValueError(
                "Give A and b, A_eq and b_eq, or both with the same number of columns; got shapes "
                f"{[matrix.shape for matrix, _ in given]}."
            )
        self.matrix, self.upper = (np.concatenate(part) for part in zip(*given, strict=True))
        self.size = self.matrix.shape[1]
        self.equality = np.arange(len(self.upper)) >= (len(blocks[0][1]) if blocks[0] else 0)
        lengths = np.linalg.norm(self.matrix, axis=1)
        lengths[lengths == 0] = 1
        self._rows = self.matrix / lengths[:, None]
        reach = np.abs(self.upper / lengths).max(initial=0) or 1.0
        self._unit = reach / np.clip(reach, 1, 1e9)
        upper = self.upper / lengths / self._unit
        self._constraints = self._rows, np.where(self.equality, upper, -np.inf), upper
        self._check()

    def _check(self) -> None:
        if not _highs(np.zeros(self.size), self._constraints).success:
            raise ValueError("The polytope is empty: no x meets every constraint.")
        # It is bounded exactly when its normals span the space, and some positive mix cancels.
        weights = np.where(self.equality, -np.inf, 1.0), np.inf
        cancels = _highs(np.zeros(len(self._rows)), (self._rows.T, 0, 0), weights).success
        if not cancels or np.linalg.matrix_rank(self._rows) < self.size:
            raise ValueError(
                "The polytope is unbounded. Add rows that bound every entry; x >= 0 is not implied."
            )

    def solve(self, cost: np.ndarray) -> np.ndarray:
        """A vertex of least cost; NaN if HiGHS fails."""
        outcome = _highs(np.asarray(cost, float), self._constraints)
        return self._unit * outcome.x if outcome.success else np.full(self.size, math.nan)

    @functools.cached_property
    def samples(self) -> np.ndarray:
        """A few vertices, from opposite sides."""
        costs = np.random.default_rng(0).normal(size=(2, self.size))
        return np.array([self.solve(cost) for cost in (*costs, *-costs)])

    @functools.cached_property
    def widths(self) -> np.ndarray:
        """The sides of the smallest box around the polytope."""
        return np.array([(self.solve(-e) - self.solve(e)) @ e for e in np.eye(self.size)])

    def vector(self, tree: PyTree) -> tuple[jax.Array, Any]:
        """`ravel`, for a tree that must have one real entry for each column."""
        check_real("A polytope", tree)
        vector, unravel = ravel(tree)
        if vector.size != self.size:
            raise ValueError(
                f"The polytope has {self.size} columns, but got {vector.size} entries."
            )
        return vector, unravel

    def lmo(self, direction: PyTree) -> PyTree:
        """`solve`, from compiled code."""
        g, unravel = self.vector(direction)
        cost, peak = rescale(g)
        return unravel(nan_unless_finite(peak, on_host(self.solve, cost)))


def polytope(
    direction: PyTree, A: Any = None, b: Any = None, A_eq: Any = None, b_eq: Any = None
) -> PyTree:
    """A vertex of `A v <= b, A_eq v = b_eq`, from SciPy's HiGHS on the host.

    This checks the polytope at every call; `sets.Polytope` does so once.
    """
    return LinearProgram(A, b, A_eq, b_eq).lmo(direction)


def _read_rows(name: str, matrix: Any, side_name: str, side: Any) -> tuple[Any, Any] | None:
    if matrix is None and side is None:
        return None
    if matrix is None or side is None:
        raise ValueError(f"Give {name} and {side_name} together.")
    matrix = matrix.toarray() if hasattr(matrix, "toarray") else np.asarray(matrix)
    check_finite(f"{name} and {side_name}", (matrix, side))
    if matrix.ndim != 2 or np.shape(side) != matrix.shape[:1]:
        raise ValueError(
            f"{name} must be a matrix, and {side_name} must have an entry for each of its rows; "
            f"got shapes {matrix.shape} and {np.shape(side)}."
        )
    return matrix.astype(float), np.asarray(side, float)


def _highs(cost: np.ndarray, constraints: tuple, bounds: tuple = (-np.inf, np.inf)) -> Any:
    from scipy.optimize import milp  # it comes with JAX, but is slow to import

    # With no integer variable this is the LP solver, without linprog's checks at every call.
    return milp(cost, constraints=constraints, bounds=bounds)
