"""Make the sums and maxima of long vectors share one pass over memory.

A round on a long vector is bound by memory. XLA gives the loss and the oracle's maximum a pass
each, and a third to store the residual that both read. As one reduction with several results, they
read the params and the batch once and store nothing.
"""

import math
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ofwjax._xla import jaxprs
from ofwjax._xla.jaxprs import ClosedJaxpr, Equation

BLOCK = 256
LONG = 2048  # the length from which passes over memory are what a round costs

_CALLS = {"custom_jvp_call": "call_jaxpr", "jit": "jaxpr"}
_BODIES = {"scan": "jaxpr", "while": "body_jaxpr"}


def reduce_blocks(vector: jax.Array, identity: Any, combine: Any) -> jax.Array:
    """Reduce each block of a long vector; the last has what is left. These are what is merged."""
    count, rest = divmod(vector.size, BLOCK)
    last = jnp.where(lax.iota(jnp.int32, BLOCK) < BLOCK - rest, identity, vector[-BLOCK:])
    parts = vector[: count * BLOCK].reshape(count, BLOCK), last[None]
    return jnp.concatenate([reduce_rows(rows, identity, combine) for rows in parts])


def reduce_rows(rows: jax.Array, identity: Any, combine: Any) -> jax.Array:
    """Reduce the last axis in one vectorised loop, which also computes the entries.

    XLA splits a plain reduction into slow pieces, but leaves one with two results alone, and LLVM
    then finds that the twins are the same.
    """
    start = rows.dtype.type(identity)
    both = lambda a, b: tuple(map(combine, a, b))  # noqa: E731
    return lax.reduce((rows, rows), (start, start), both, [rows.ndim - 1])[0]


def merge_reductions(closed: ClosedJaxpr) -> ClosedJaxpr:
    """The same program, with the long reductions in each loop body merged."""
    if closed.effects or not _has_long_sum(closed):
        return closed
    flat = jaxprs.retrace(closed, partial(_flatten, closed))
    steps = _merged(jaxprs.needed(flat.jaxpr))
    return jaxprs.retrace(flat, partial(jaxprs.replay, flat, steps, _take_step))


def _is_long_sum(equation: Equation) -> bool:
    if equation.primitive.name not in ("dot_general", "reduce_sum"):
        return False
    terms, total = equation.invars[0].aval, equation.outvars[0].aval
    alike = all(v.aval.dtype == total.dtype and v.aval.ndim == 1 for v in equation.invars)
    native = total.dtype in (jnp.float32, jnp.float64)
    return alike and native and not total.shape and math.prod(terms.shape) >= LONG


def _has_long_sum(closed: ClosedJaxpr) -> bool:
    return any(_is_long_sum(equation) for equation, _ in jaxprs.walk(closed.jaxpr))


def _flatten(closed: ClosedJaxpr, *inputs: Any) -> list[Any]:
    """Evaluate with calls inlined, long sums taken by blocks, and loop bodies merged."""

    def apply(equation: Equation, *inputs: Any) -> list[Any]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS and _has_long_sum(params[_CALLS[name]]):
            return _flatten(params[_CALLS[name]], *inputs)
        if name in _BODIES:
            body = {_BODIES[name]: merge_reductions(params[_BODIES[name]])}
            return jaxprs.bind(equation.replace(params=params | body), *inputs)
        if _is_long_sum(equation):
            terms = math.prod(inputs[1:], start=inputs[0])
            return [reduce_rows(reduce_blocks(terms, 0, lax.add), 0, lax.add)]
        return jaxprs.bind(equation, *inputs)

    return jaxprs.replay(closed, closed.jaxpr.eqns, apply, *inputs)


class _Siblings(NamedTuple):
    """Reductions over the rows of one shape, of which none waits for another."""

    members: list[Equation]

    @property
    def invars(self) -> list[Any]:
        halves = [_halves(member.invars) for member in self.members]
        return [atom for side in zip(*halves, strict=True) for half in side for atom in half]

    @property
    def outvars(self) -> list[Any]:
        return [variable for member in self.members for variable in member.outvars]

    def combine(self, left: tuple, right: tuple) -> tuple:
        results: list[Any] = []
        for member in self.members:
            part = slice(len(results), len(results) + len(member.outvars))
            results += jax.core.eval_jaxpr(member.params["jaxpr"], (), *left[part], *right[part])
        return tuple(results)


def _halves(items: Any) -> tuple[tuple, tuple]:
    """A reduction's inputs as its operands and their identities."""
    return tuple(items[: len(items) // 2]), tuple(items[len(items) // 2 :])


def _merged(equations: list[Equation]) -> list[Equation | _Siblings]:
    """The equations in stages, each of which ends with all the reductions that can be made."""
    ready: dict[Any, int] = defaultdict(int)  # the stage in which each variable can be read
    steps: list[tuple[int, bool, Any]] = []
    groups: dict[Any, _Siblings] = {}
    for equation in equations:
        stage = max((ready[v] for v in jaxprs.variables(equation.invars)), default=0)
        shape = equation.invars[0].aval.shape if equation.primitive.name == "reduce" else ()
        blockwise = shape[1:] == (BLOCK,) and tuple(equation.params["dimensions"]) == (1,)
        ready.update(dict.fromkeys(equation.outvars, stage + blockwise))
        if blockwise:
            groups.setdefault((stage, shape), _Siblings([])).members.append(equation)
        else:
            steps.append((stage, False, equation))
    steps += [(stage, True, group) for (stage, _), group in groups.items()]
    return [step for *_, step in sorted(steps, key=lambda step: step[:2])]


def _take_step(step: Equation | _Siblings, *inputs: Any) -> list[Any]:
    if isinstance(step, _Siblings):
        return list(lax.reduce(*_halves(inputs), step.combine, [1]))
    return jaxprs.bind(step, *inputs)
