"""A matrix set for each matrix in an array that has batch, input and output axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ofwjax._tree import PyTree, Scalar, dense, pytree_class, static
from ofwjax.linalg.reductions import max_magnitude, norm
from ofwjax.sets.base import OracleInfo, Set
from ofwjax.sets.batching import over_stack
from ofwjax.sets.combinators import as_set

type Axis = int | Sequence[int]


class Axes(NamedTuple):
    """Which axes of an array index its matrices, their rows and their columns."""

    batch: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @staticmethod
    def of(
        shape: tuple[int, ...],
        batch_axis: Axis = (),
        in_axis: Axis | None = None,
        out_axis: Axis | None = None,
    ) -> Axes:
        """Return the axes of an array of this shape, as `EachMatrix` describes them."""
        given = {"batch_axis": batch_axis, "in_axis": in_axis, "out_axis": out_axis}
        batch, inputs, outputs = (
            normalize_axis_tuple(() if axis is None else axis, len(shape), name)
            for name, axis in given.items()
        )
        rest = tuple(k for k in range(len(shape)) if k not in batch + inputs + outputs)
        if out_axis is None:
            outputs = rest[-1:] if in_axis is None else rest
        if in_axis is None:
            inputs = tuple(k for k in rest if k not in outputs)
        if not inputs or not outputs or sorted(batch + inputs + outputs) != [*range(len(shape))]:
            raise ValueError(
                f"Each axis of an array of shape {shape} must be a batch, an input or an output "
                f"axis, with at least one input and one output; got {given}."
            )
        return Axes(batch, inputs, outputs)

    def sizes(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the number of matrices, of their inputs and of their outputs."""
        return tuple(math.prod(shape[k] for k in axes) for axes in self)

    def stack(self, array: jax.Array) -> jax.Array:
        """Return the array as (matrices, inputs, outputs)."""
        return jnp.transpose(array, sum(self, ())).reshape(self.sizes(array.shape))

    def unstack(self, matrices: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Undo `stack`."""
        order = sum(self, ())
        return matrices.reshape([shape[k] for k in order]).transpose(np.argsort(order))


@pytree_class
class EachMatrix(Set):
    """`domain` for each matrix of one array, separately. A matrix's rows are its inputs.

    The axes are named as in `jax.nn.initializers`. If only one of `in_axis` and `out_axis` is
    given, the other takes all the remaining axes. If neither is, the output is the last axis.
    So a stack of attention kernels, (layers, in, heads, dim), takes `batch_axis=0, in_axis=1`.

    >>> from ofwjax.sets import NuclearBall
    >>> EachMatrix(NuclearBall(2.0), batch_axis=0).lmo(jnp.array([[[1.0]], [[-9.0]]])).ravel()
    Array([-2.,  2.], dtype=float32)
    """

    domain: Set
    batch_axis: Axis = static(default=())
    in_axis: Axis | None = static(default=None)
    out_axis: Axis | None = static(default=None)

    def __post_init__(self) -> None:
        object.__setattr__(self, "domain", as_set(self.domain))
        for name in "batch_axis", "in_axis", "out_axis":
            if isinstance(axis := getattr(self, name), Sequence):  # a list cannot be static
                object.__setattr__(self, name, tuple(axis))

    @property
    def radius(self) -> Scalar:
        """The radius of each matrix's set, if that has one."""
        return self.domain.radius  # type: ignore[attr-defined]

    @property
    def vectorises(self) -> bool:  # type: ignore[override]
        return self.domain.vectorises

    def axes(self, x: PyTree) -> Axes:
        """The axes of the one array in `x`."""
        shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(x)]
        if len(shapes) != 1:
            raise ValueError(
                f"EachMatrix needs one array, got shapes {shapes}. Give each leaf its own set, "
                "with sets.EachLeaf or a pytree of sets like the params."
            )
        return Axes.of(shapes[0], self.batch_axis, self.in_axis, self.out_axis)

    def _each(self, function: Callable[..., Any], x: PyTree, *stacked: PyTree) -> Any:
        matrices = self.axes(x).stack(jnp.asarray(*jax.tree.leaves(x)))
        return over_stack(function, self.vectorises, matrices, *stacked)

    def _shaped(self, matrices: jax.Array, like: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: self.axes(like).unstack(matrices, jnp.shape(leaf)), like)

    def lmo(self, direction: PyTree) -> PyTree:
        return self._shaped(self._each(self.domain.lmo, direction), direction)

    def project(self, x: PyTree) -> PyTree:
        return self._shaped(self._each(self.domain.project, x), x)

    def start(self, like: PyTree) -> PyTree:
        return self._shaped(self._each(self.domain.start, like), like)

    def has_projection(self) -> bool:
        return self.domain.has_projection()

    def projects_cheaply(self) -> bool:
        return self.domain.projects_cheaply()

    def may_be_distant(self) -> bool:
        return self.domain.may_be_distant()

    def min_linear(self, direction: PyTree) -> tuple[jax.Array, jax.Array]:
        values, sizes = self._each(self.domain.min_linear, direction)
        return values.sum(), sizes.sum()

    def norm(self, x: PyTree) -> jax.Array:
        """The largest of the matrices' norms, if `domain` is a norm ball."""
        return max_magnitude(self._each(self.domain.norm, x))  # type: ignore[attr-defined]

    def violation(self, x: PyTree) -> jax.Array:
        return max_magnitude(self._each(self.domain.violation, x))

    def diameter(self, x: PyTree) -> jax.Array:
        return norm(self._each(self.domain.diameter, x))

    def contains(self, x: PyTree) -> jax.Array:
        return self._each(self.domain.contains, x).all()

    def init_oracle(self, params: PyTree) -> PyTree:
        return self._each(self.domain.init_oracle, params) if jax.tree.leaves(params) else ()

    def oracle(self, direction: PyTree, oracle_state: PyTree) -> tuple[PyTree, PyTree, OracleInfo]:
        def answer(matrix: jax.Array, state: PyTree) -> tuple[PyTree, PyTree, OracleInfo]:
            vertex, state, info = self.domain.oracle(matrix, state)
            return dense(vertex), state, info

        vertices, oracle_state, info = self._each(answer, direction, oracle_state)
        info = OracleInfo(max_magnitude(info.magnitude), jnp.all(info.converged))
        return self._shaped(vertices, direction), oracle_state, info
