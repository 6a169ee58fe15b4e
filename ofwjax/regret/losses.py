"""The losses of a horizon, stored or generated, as functions of a point."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.interpreters.partial_eval import dce_jaxpr
from jax.typing import DTypeLike

from ofwjax._checks import check_floating
from ofwjax._compile import compiled, constant
from ofwjax._scan import only_if, slice_at
from ofwjax._tree import PyTree, Scalar, as_array, is_traced, pytree_class, size, widen
from ofwjax.corrective.active_set import nearest_feasible
from ofwjax.estimators import LossFn
from ofwjax.linalg.products import absolute_inner
from ofwjax.regret.rounding import with_cancellation
from ofwjax.runners.numbering import choose_first_round
from ofwjax.runners.rounds import Generated, count_rounds, round_keys
from ofwjax.runners.sparse import as_bcoo, hold
from ofwjax.sets import Domain, Set, as_set, factors

_CHUNK_ENTRIES = 2**18  # the most entries in a chunk of rounds, so that it stays in the cache
_CHUNK_ROUNDS = 256
# Large rounds are added in uncompensated groups, since a compensated addition costs four passes.
_GROUP = 32


class Linearisation(NamedTuple):
    """The value and the gradient of a loss at a point.

    Its value's rounding error is in proportion to `magnitude + absolute_inner(gradient, point)`.
    """

    value: jax.Array
    gradient: PyTree
    magnitude: jax.Array


class _Sums(NamedTuple):
    """Sums over some rounds: of the losses, gradients, absolute losses and cancelled terms."""

    value: jax.Array
    gradient: PyTree
    size: jax.Array
    cancelled: jax.Array

    @staticmethod
    def of(losses: Callable[[PyTree], jax.Array], x: PyTree) -> _Sums:
        values, gradient, cancelled = with_cancellation(losses, x)
        return _Sums(values.sum(), optax.tree.conj(gradient), jnp.abs(values).sum(), cancelled)

    def linearisation(self, x: PyTree) -> Linearisation:
        beyond = jnp.fmax(self.cancelled - absolute_inner(self.gradient, x), 0)
        return Linearisation(self.value, self.gradient, self.size + beyond)


@pytree_class
class Batches:
    """Random access to the batches of a stream."""

    stream: PyTree
    key: jax.Array | None
    first_round: Scalar

    def __post_init__(self) -> None:
        count_rounds(self.stream)
        object.__setattr__(self, "stream", hold(self.stream))
        object.__setattr__(self, "first_round", choose_first_round(self.first_round, None, True))
        if isinstance(self.stream, Generated) and self.key is None:
            raise ValueError("A generated stream needs a key: pass the one that `run` was given.")

    @property
    def rounds(self) -> int:
        return count_rounds(self.stream)

    def batch(self, t: jax.Array) -> PyTree:
        """Round t's batch, as `run` sees it."""
        if isinstance(self.stream, Generated):
            assert self.key is not None
            t += self.first_round
            return self.stream.make_batch(round_keys(self.key, t)[1], t)
        return as_bcoo(slice_at(self.stream, t))


@pytree_class
class Losses(Batches):
    """`loss_fn(x, batch)` for each round of a stream."""

    loss_fn: LossFn

    def window(self, start: jax.Array, length: int) -> Losses:
        """The losses of so many rounds, from this one on."""
        if isinstance(self.stream, Generated):
            stream = Generated(self.stream.make_batch, length)
            return replace(self, stream=stream, first_round=self.first_round + start)
        rows = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, length), self.stream)
        return replace(self, stream=rows)

    def is_linear(self, x: PyTree) -> bool:
        """Whether the program of a loss's gradient never reads the point."""

        def gradient(x: PyTree, t: jax.Array) -> PyTree:
            return jax.grad(self.value)(x, self.batch(t))

        jaxpr = jax.make_jaxpr(gradient)(x, jnp.int32(0)).jaxpr
        _, is_read = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        return not any(is_read[:-1])

    def width(self, x: PyTree) -> int:
        """About how many entries one round's loss reads."""
        batch = jax.tree.leaves(jax.eval_shape(self.batch, jnp.int32(0)))
        return max(size(x), sum(math.prod(leaf.shape) for leaf in batch), 1)

    def value(self, x: PyTree, batch: PyTree) -> jax.Array:
        """The loss, in the real dtype of the point."""
        value = self.loss_fn(x, as_bcoo(batch))
        if jnp.ndim(value):
            raise TypeError(f"loss_fn must return one number, got shape {jnp.shape(value)}.")
        return jnp.asarray(value, real_dtype(x))

    def linearise(self, x: PyTree, batch: PyTree) -> Linearisation:
        """One round's loss at x."""
        return _Sums.of(lambda x: self.value(x, batch), x).linearisation(x)

    def magnitude(self, x: PyTree, batch: PyTree) -> jax.Array:
        """The size to which the loss's rounding error is in proportion. It needs no gradient."""
        try:
            sums = _Sums.of(lambda x: self.value(x, batch), x)
            return sums.size + sums.cancelled
        except ValueError, NotImplementedError:  # what JAX raises for a missing derivative
            return jnp.abs(self.value(x, batch))

    def linearise_total(self, x: PyTree) -> Linearisation:
        """The sum of all the losses at x, a chunk of rounds at a time."""

        def add_chunk(chunk: jax.Array, total: _Sums) -> _Sums:
            first = chunk * self._chunk_length(x)
            return optax.tree.add(total, _Sums.of(lambda x: self._chunk(x, first), x))

        def add_group(carry: tuple[PyTree, PyTree], first: jax.Array) -> tuple[tuple, None]:
            term = lax.fori_loop(first, jnp.minimum(first + group, chunks), add_chunk, zeros)
            # Kahan's summation: regret is a small difference of long sums.
            before, compensation = carry
            term = optax.tree.sub(term, compensation)
            after = optax.tree.add(before, term)
            return (after, optax.tree.sub(optax.tree.sub(after, before), term)), None

        zero = jnp.zeros((), real_dtype(x))
        zeros = _Sums(zero, jax.tree.map(jnp.zeros_like, x), zero, zero)
        chunks, group = len(self._chunk_starts(x)), _GROUP if self._chunk_length(x) == 1 else 1
        firsts = jnp.arange(0, chunks, group, jnp.int32)
        return lax.scan(add_group, (zeros, zeros), firsts)[0][0].linearisation(x)

    def values(self, x: PyTree) -> jax.Array:
        """Every round's loss at x."""
        chunks = lax.map(lambda first: self._chunk(x, first), self._chunk_starts(x))
        return jnp.append(chunks[:-1], chunks[-1, chunks.size - self.rounds :])

    def _chunk_length(self, x: PyTree) -> int:
        length = _CHUNK_ENTRIES // self.width(x)
        # XLA sums a few long rows far more slowly than it adds them one by one.
        return max(1, min(length, _CHUNK_ROUNDS, self.rounds)) if length >= 8 else 1

    def _chunk_starts(self, x: PyTree) -> jax.Array:
        return jnp.arange(0, self.rounds, self._chunk_length(x), dtype=jnp.int32)

    def _chunk(self, x: PyTree, first: jax.Array) -> jax.Array:
        """A chunk's losses. The last chunk overlaps the one before, with zeros in the overlap."""
        length = self._chunk_length(x)
        if length == 1:
            return self.value(x, self.batch(first))[None]
        start = jnp.minimum(first, self.rounds - length)
        numbers = start + jnp.arange(length, dtype=jnp.int32)
        if isinstance(self.stream, Generated):
            batches = jax.vmap(self.batch)(numbers)
        else:
            batches = jax.tree.map(
                lambda a: lax.dynamic_slice_in_dim(a, start, length), self.stream
            )
        return jnp.where(numbers >= first, jax.vmap(self.value, (None, 0))(x, batches), 0)


def real_dtype(x: PyTree) -> DTypeLike:
    """The dtype of a loss at x, which has been widened."""
    return jnp.finfo(jnp.result_type(*jax.tree.leaves(x))).dtype


def prepare(domain: Domain, params: PyTree) -> tuple[Set, PyTree]:
    """The domain as a set, and a point of it at or near the params, in at least float32."""
    check_floating(params)
    domain, params = as_set(domain), jax.tree.map(as_array, params)
    feasible, is_exact = _feasibility(domain, params)
    if not is_traced(feasible) and not feasible:
        raise ValueError(
            "params is outside the domain. Pass any feasible point, such as domain.start(params)."
        )
    if is_traced(is_exact) or not is_exact:
        return domain, _repaired(domain, widen(params), is_exact)
    return domain, widen(params)


@compiled
def _feasibility(domain: Set, params: PyTree) -> tuple[jax.Array, jax.Array]:
    """Whether the params are feasible to rounding, and whether they are exactly feasible."""
    params = lax.stop_gradient(params)

    def is_inside(factor: Set, part: PyTree) -> jax.Array:
        try:
            return factor.violation(part) <= 0
        except NotImplementedError:
            return jnp.bool_(True)

    inside = [is_inside(*pair) for pair in factors.split(domain, widen(params))]
    return domain.contains(params), jnp.stack(inside).all()


@compiled
def _repaired(domain: Set, params: PyTree, is_exact: jax.Array) -> PyTree:
    """The params moved into the domain, since just outside it a loss can be below its minimum."""
    domain, params = constant((domain, params))

    def repair(x: PyTree) -> PyTree:
        return nearest_feasible(domain, x, domain.start(x), slots=64, steps=256).point(x)

    return only_if(~is_exact, repair, params)
