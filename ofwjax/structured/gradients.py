"""The gradient of a loss at `LowRank` params, in the form that the loss's own reads give it.

Reading entries gives a sparse gradient, and reading products gives one of low rank. The loss is
traced on a stand-in whose reads stay visible in the jaxpr, also under the loss's own `vmap`. The
jaxpr is evaluated with a zero added to each read, and differentiated with respect to those zeros.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching

from ofwjax._tree import PyTree, pytree_class, static
from ofwjax._xla import jaxprs
from ofwjax._xla.jaxprs import ClosedJaxpr, Equation
from ofwjax.structured.low_rank import LowRank, holds_low_rank, is_low_rank
from ofwjax.structured.matrix import Matrix
from ofwjax.structured.terms import Terms

# A product is known by the axis of the matrix that it sums over.
type Kind = Literal["entries", "dense", 0, 1]
type Read = tuple[jax.Array, ...]  # its result, and then its operands


def value_and_gradient(
    function: Callable[[PyTree], jax.Array], params: PyTree
) -> tuple[jax.Array, PyTree]:
    """Return the value and optax's form of the gradient, with an `Operator` for each `LowRank`."""
    if not holds_low_rank(params):
        value, gradient = jax.value_and_grad(function)(params)
        return value, optax.tree.conj(gradient)
    nodes, structure = jax.tree.flatten(params, is_leaf=is_low_rank)
    matrices = {k: x for k, x in enumerate(nodes) if is_low_rank(x)}
    arrays = {k: x for k, x in enumerate(nodes) if k not in matrices}

    def on_stand_ins(arrays: dict[int, jax.Array]) -> jax.Array:
        token = jax.random.key(0)
        shown = {k: _StandIn(token, k, x.shape, x.dtype) for k, x in matrices.items()} | arrays
        return function(jax.tree.unflatten(structure, (shown[k] for k in sorted(shown))))

    try:
        closed = jax.make_jaxpr(on_stand_ins)(arrays)
    except (TypeError, ValueError) as error:
        error.add_note(
            "A loss may read x[rows, cols], x @ v, v @ x, x.T and x.dense() of a LowRank."
        )
        raise

    def evaluate(arrays: dict[int, jax.Array], zeros: list[Any]) -> tuple[jax.Array, list[Read]]:
        (value,), reads = _replay(matrices, closed, zeros, *jax.tree.leaves(arrays))
        return value, reads

    shapes = jax.eval_shape(evaluate, arrays, [0] * len(_reads_in(closed.eqns)))[1]
    zeros = [jnp.zeros_like(read[0]) for read in shapes]
    (value, reads), (gradients, slopes) = jax.value_and_grad(evaluate, (0, 1), True)(arrays, zeros)
    gradients = optax.tree.conj(gradients)
    found = zip(_reads_in(closed.eqns), reads, slopes, strict=True)
    terms = {k: Terms.zeros(x.shape, x.dtype, 1) for k, x in matrices.items()}
    for equation, (_, *operands), slope in found:
        k, kind = equation.params["matrix"], equation.params["kind"]
        terms[k] = _with_read(terms[k], kind, slope, *operands)
    gradients |= {k: gradient.operator() for k, gradient in terms.items()}
    return value, jax.tree.unflatten(structure, (gradients[k] for k in sorted(gradients)))


def _with_read(terms: Terms, kind: Kind, slope: jax.Array, *operands: jax.Array) -> Terms:
    """The terms, plus the gradient that flows through one read."""
    if kind == "dense":
        slope = slope.reshape(-1, *terms.shape).sum(0)
        return terms._replace(matrix=terms.matrix + slope if terms.matrix.size else slope)
    if kind == "entries":
        pairs = zip(terms[:3], (*operands, slope), strict=True)
        rows, cols, values = (jnp.append(old, new)[None] for old, new in pairs)
        return terms._replace(rows=rows, cols=cols, values=values, weights=jnp.ones(1, slope.dtype))
    pairs = zip((terms.left, terms.right), (slope, *operands)[:: 1 if kind else -1], strict=True)
    left, right = (jnp.vstack([old, new.reshape(-1, old.shape[1])]) for old, new in pairs)
    return terms._replace(left=left, right=right)


@pytree_class
class _StandIn(Matrix):
    """What the loss is traced on. Its leaf takes no arithmetic, so no use of it goes unseen."""

    token: jax.Array
    number: int = static()
    sides: tuple[int, int] = static()
    precision: np.dtype = static()

    shape = property(lambda self: self.sides)
    dtype = property(lambda self: self.precision)

    def entries(self, rows: jax.Array, cols: jax.Array) -> jax.Array:
        return self._read("entries", rows.shape, rows, cols)

    def contract(self, vectors: jax.Array, axis: Any) -> jax.Array:
        return self._read(axis, (*vectors.shape[:-1], self.shape[1 - axis]), vectors)

    def dense(self) -> jax.Array:
        return self._read("dense", self.shape)

    def _read(self, kind: Kind, shape: tuple[int, ...], *operands: jax.Array) -> jax.Array:
        return _READ.bind(*operands, matrix=self.number, kind=kind, shape=shape, dtype=self.dtype)


def _batched_read(operands: Any, axes: Any, *, shape: tuple[int, ...], **params: Any) -> Any:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    operands = jax.vmap(lambda *xs: xs, tuple(axes))(*operands)  # each with the axis in front
    return _READ.bind(*operands, shape=(size, *shape), **params), 0


# This primitive marks a read. It is never compiled, as `_replay` takes its place.
_READ = Primitive("read_low_rank")
_READ.def_abstract_eval(lambda *_, shape, dtype, **__: jax.core.ShapedArray(shape, dtype))
batching.primitive_batchers[_READ] = _batched_read


def _reads_in(equations: list[Equation]) -> list[Equation]:
    return [equation for equation, _ in jaxprs.walk(equations) if equation.primitive is _READ]


def _replay(
    matrices: dict[int, LowRank], closed: ClosedJaxpr, zeros: list[Any], *inputs: Any
) -> tuple[list[Any], list[Read]]:
    """Evaluate a jaxpr with one of `zeros` added to each read. Also return the reads, in order."""
    reads: list[Read] = []
    remaining: Iterator[Any] = iter(zeros)

    def bound(inner: ClosedJaxpr) -> Callable[..., Any]:
        own = list(itertools.islice(remaining, len(_reads_in(inner.eqns))))
        return functools.partial(_replay, matrices, jaxprs.close(inner), own)

    def apply(equation: Equation, *inputs: Any) -> list[Any]:
        name, params = equation.primitive.name, equation.params
        if not _reads_in([equation]):
            return jaxprs.bind(equation, *inputs)
        if equation.primitive is _READ:
            x, kind = matrices[params["matrix"]], params["kind"]
            result = x.contract(inputs[0], kind) if kind in (0, 1) else getattr(x, kind)(*inputs)
            reads.append((result, *inputs))
            return [result + next(remaining)]
        if name == "scan":
            outputs, found = _replay_scan(equation, bound(jaxprs.body(equation)), *inputs)
        elif name == "cond":
            outputs, found = _replay_cond(list(map(bound, params["branches"])), *inputs)
        elif name == "while":
            raise ValueError("A loss cannot be differentiated through a while loop. Use lax.scan.")
        else:  # a call
            outputs, found = bound(params.get("jaxpr") or params["call_jaxpr"])(*inputs)
        reads.extend(found)
        return outputs

    return jaxprs.replay(closed, closed.eqns, apply, *inputs), reads


def _replay_scan(equation: Equation, body: Any, *inputs: Any) -> tuple[list[Any], list[Read]]:
    """Each turn takes a slice of the zeros, and its reads are stacked."""
    *fixed, zeros = body.args
    zeros = [
        jnp.broadcast_to(z, equation.params["length"]) if not jnp.ndim(z) else z for z in zeros
    ]

    def turn(*inputs: Any) -> list[Any]:
        outputs, reads = body.func(*fixed, inputs[-1], *inputs[:-1])
        return [*outputs, reads]

    *outputs, reads = jaxprs.scan_like(equation, turn, *inputs, zeros)
    return outputs, reads


def _replay_cond(branches: list[Any], index: jax.Array, *inputs: Any) -> tuple[list, list[Read]]:
    """A branch that is not taken reads zeros."""

    def if_taken(k: int, branch: Callable[..., Any]) -> Any:
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(branch, *inputs))
        return lax.cond(index == k, branch, lambda *_: blank, *inputs)

    outputs, reads = zip(*itertools.starmap(if_taken, enumerate(branches)), strict=True)
    chosen = [lax.select_n(index, *options) for options in zip(*outputs, strict=True)]
    return chosen, list(itertools.chain(*reads))
