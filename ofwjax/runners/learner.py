"""A learner to keep in a service: one observation at a time, saved and loaded whole."""

import functools
import math
import os
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ofwjax import _archive as archive
from ofwjax._checks import check_floating
from ofwjax._scan import only_if
from ofwjax._tree import PyTree, as_array
from ofwjax.estimators import Estimator, LossFn
from ofwjax.linalg.reductions import max_magnitude
from ofwjax.runners.chunks import copy
from ofwjax.runners.feedback import Hint, make_feedback
from ofwjax.runners.host import from_host, to_host
from ofwjax.runners.iterates import is_finite
from ofwjax.runners.rounds import Carry, OnlineProblem, make_problem
from ofwjax.runners.vetting import check_start
from ofwjax.structured.low_rank import holds_low_rank

FORMAT = 1
_SMALL = 2048  # entries, up to which copying an array costs less than passing it separately
_ONE_KERNEL = 2**16  # entries in a state, up to which a round is worth compiling as a loop


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _Layout:
    """How a tree's small leaves share one buffer for each dtype, as a call costs time per buffer.

    Equal layouts are one object, so that a compiled call finds its code by identity.
    """

    structure: Any
    forms: tuple[tuple[tuple[int, ...], Any], ...]

    @functools.cached_property
    def groups(self) -> list[list[int]]:
        """The leaves in each buffer."""
        groups = defaultdict(list)
        for index, (shape, dtype) in enumerate(self.forms):
            is_small = math.prod(shape) <= _SMALL and isinstance(dtype, np.dtype)
            groups[str(dtype) if is_small else index].append(index)
        return list(groups.values())

    def unpack(self, buffers: list[jax.Array]) -> PyTree:
        leaves: dict[int, jax.Array] = {}
        for group, buffer in zip(self.groups, buffers, strict=True):
            ends = np.cumsum([math.prod(self.forms[k][0]) for k in group])
            parts = jnp.split(buffer, ends[:-1]) if len(group) > 1 else [buffer]
            leaves |= {k: x.reshape(self.forms[k][0]) for k, x in zip(group, parts, strict=True)}
        return jax.tree.unflatten(self.structure, [leaves[k] for k in range(len(leaves))])


_layout = functools.cache(_Layout)
type _Held = tuple[_Layout, list[jax.Array]]


def _pack(tree: PyTree) -> tuple[_Layout, list[jax.Array]]:
    leaves, structure = jax.tree.flatten(tree)
    layout = _layout(structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves))
    joined = (
        jnp.concatenate([leaves[k].ravel() for k in group]) if group[1:] else leaves[group[0]]
        for group in layout.groups
    )
    return layout, list(joined)


@jax.jit(static_argnums=2)
def _part(layout: _Layout, buffers: list[jax.Array], field: int) -> PyTree:
    return layout.unpack(buffers)[field]


def _step(problem: OnlineProblem, held: _Held, batch: PyTree) -> tuple[_Held, jax.Array]:
    """Play a round. Its loss is NaN unless the batch, that loss and the next params are finite."""

    def play(loop: tuple[_Held, Any]) -> tuple[_Held, jax.Array]:
        layout, buffers = loop[0]
        before = layout.unpack(buffers)
        after, (loss, _) = problem.step(before, (before.good_rounds, batch))
        floats = [x for x in jax.tree.leaves(batch) if jnp.issubdtype(x.dtype, jnp.inexact)]
        is_good = (after.good_rounds > before.good_rounds) & is_finite(after.params)
        is_good &= jnp.isfinite(max_magnitude([loss, floats]))
        return _pack(after), jnp.where(is_good, loss, jnp.nan)

    (layout, _), loss = jax.eval_shape(play, (held, None))
    if layout is not held[0] or sum(buffer.size for buffer in held[1]) > _ONE_KERNEL:
        return play((held, None))
    # XLA makes one kernel of a small loop, where each operation would otherwise be a task.
    once = held[1][0].ravel()[0] != -jnp.inf  # true, but not in a way that XLA could prove
    return only_if(once, play, (held, jnp.full((), jnp.nan, loss.dtype)))


class Learner:
    """An optimiser, its loss and its current point, which learns from one batch at a time.

    Its updates are the rounds of `run`, and its arguments are as there. The loss is compiled at the
    first update, so later changes to variables that it reads are not seen.

    >>> from ofwjax import ofw, sets
    >>> loss_fn = lambda x, target: jnp.sum((x - target) ** 2)
    >>> learner = Learner(ofw(sets.L1Ball(1.0), step_size=0.5), loss_fn, jnp.zeros(2))
    >>> learner.update(np.array([0.0, 3.0]))
    9.0
    >>> learner.params, learner.rounds
    (Array([0. , 0.5], dtype=float32), 1)
    """

    def __init__(
        self,
        opt: optax.GradientTransformation,
        loss_fn: LossFn,
        params: PyTree,
        *,
        key: jax.Array | None = None,
        estimator: Estimator | None = None,
        hint: Hint | None = None,
        previous: bool = False,
    ) -> None:
        feedback = make_feedback(loss_fn, None, previous, hint, None)
        problem = make_problem(opt, loss_fn, None, key, estimator, None, feedback)
        check_floating(params, structured=estimator is None)
        params = jax.tree.map(as_array, params)
        state = problem.with_memory(opt.init(params), params, None)
        check_start(opt, params, state)
        self._opt, self._step = opt, jax.jit(functools.partial(_step, problem))
        self._held = _pack(copy(Carry(params, state, jnp.int32(0))))

    @property
    def params(self) -> PyTree:
        """The point to play now."""
        return _part(*self._held, 0)

    @property
    def state(self) -> PyTree:
        """The optimiser's state, from which `run` can continue."""
        return _part(*self._held, 1)

    @property
    def rounds(self) -> int:
        """The number of updates so far."""
        return int(_part(*self._held, 2))

    def update(self, batch: PyTree) -> float:
        """Suffer the batch's loss at the current point, learn from it, and return that loss.

        Raises:
            FloatingPointError: The batch, its loss or its gradient is not finite. The learner is
                then as it was.
        """
        held, loss = self._step(self._held, batch)
        if math.isnan(value := float(np.asarray(loss))):
            raise FloatingPointError(
                "This batch, its loss or its gradient is not finite, so the learner ignored it."
            )
        self._held = held
        return value

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the point, the state and the round to one file: whole, or not at all."""
        arrays = archive.named(to_host(self._carry()))
        dtypes = archive.to_json({name: array.dtype.name for name, array in arrays.items()})
        archive.write(path, arrays | {"learner_format": FORMAT, "dtypes": dtypes}, overwrite)

    def load(self, path: str | os.PathLike[str]) -> Learner:
        """Take up what a learner with this method and these shapes saved, and return self."""
        like = self._carry()
        with archive.reading(path, "learner", "learner_format", FORMAT) as arrays:
            dtypes = archive.from_json(arrays["dtypes"])
            saved = {name: arrays[name].view(jnp.dtype(dtypes[name])) for name in dtypes}

        def forms(arrays: dict[str, np.ndarray]) -> dict[str, tuple]:
            grows = holds_low_rank(like.params)  # an average takes its room in the first round
            return {
                name: (x.dtype, x.ndim if grows and name.startswith("state") else x.shape)
                for name, x in arrays.items()
            }

        if differing := forms(saved).items() ^ forms(archive.named(to_host(like))).items():
            raise ValueError(
                f"{path} is from a learner with another method, or with params of another shape or "
                f"dtype: they differ in {min(differing)[0]}."
            )
        carry = jax.tree.map(from_host, archive.as_tree(saved, like), like)
        check_start(self._opt, carry.params, carry.state, np.True_)
        self._held = _pack(copy(carry))
        return self

    def _carry(self) -> Carry:
        return self._held[0].unpack(self._held[1])
