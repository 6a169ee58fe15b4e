"""The losses of a horizon, stored or generated, as functions of a point."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ofwjax._checks import check_floating
from ofwjax._compile import compiled
from ofwjax._scan import slice_at
from ofwjax._tree import PyTree, as_array, is_traced, pytree_class, size, widen
from ofwjax.estimators import LossFn
from ofwjax.linalg.trees import add, conjugate, difference
from ofwjax.runners.rounds import Generated, count_rounds, round_keys
from ofwjax.sets import Set, as_set

_CHUNK_ENTRIES = 2**18  # what a chunk of rounds may hold, so that it stays in the cache
_CHUNK_ROUNDS = 256
_GROUP = 32  # wide rounds that are added plainly, since a compensated sum costs four passes


class Linearisation(NamedTuple):
    """A loss at a point. `magnitude` is the size of what was summed to give `value`."""

    value: jax.Array
    gradient: PyTree
    magnitude: jax.Array


@pytree_class
class Batches:
    """The rounds of a stream, in any order."""

    stream: PyTree
    key: jax.Array | None

    def __post_init__(self) -> None:
        count_rounds(self.stream)
        if isinstance(self.stream, Generated) and self.key is None:
            raise ValueError("A generated stream needs a key: pass the one that `run` was given.")

    @property
    def rounds(self) -> int:
        return count_rounds(self.stream)

    def batch(self, t: jax.Array) -> PyTree:
        """Round t's batch, as `run` sees it."""
        if isinstance(self.stream, Generated):
            assert self.key is not None
            return self.stream.make_batch(round_keys(self.key, t)[1], t)
        return slice_at(self.stream, t)


@pytree_class
class Losses(Batches):
    """`loss_fn(x, batch)` for each round of a stream."""

    loss_fn: LossFn

    def width(self, x: PyTree) -> int:
        """About how many entries one round's loss reads."""
        batch = jax.tree.leaves(jax.eval_shape(self.batch, jnp.int32(0)))
        return max(size(x), sum(math.prod(leaf.shape) for leaf in batch), 1)

    def value(self, x: PyTree, batch: PyTree) -> jax.Array:
        """The loss, in the real dtype of the point."""
        value = self.loss_fn(x, batch)
        if jnp.ndim(value):
            raise TypeError(f"loss_fn must return one number, got shape {jnp.shape(value)}.")
        return jnp.asarray(value, real_dtype(x))

    def linearise(self, x: PyTree, batch: PyTree) -> Linearisation:
        """One round's loss at x."""
        value, gradient = jax.value_and_grad(self.value)(x, batch)
        return Linearisation(value, conjugate(gradient), jnp.abs(value))

    def linearise_total(self, x: PyTree) -> Linearisation:
        """The sum of all the losses at x, a chunk of rounds at a time."""

        def chunk_loss(x: PyTree, first: jax.Array) -> tuple[jax.Array, jax.Array]:
            values = self._chunk(x, first)
            return values.sum(), jnp.abs(values).sum()

        def add_chunk(chunk: jax.Array, total: Linearisation) -> Linearisation:
            first = chunk * self._chunk_length(x)
            (value, magnitude), gradient = jax.value_and_grad(chunk_loss, has_aux=True)(x, first)
            term = Linearisation(value, conjugate(gradient), magnitude)
            return add(total, term)

        def add_group(carry: tuple[PyTree, PyTree], first: jax.Array) -> tuple[Any, None]:
            term = lax.fori_loop(first, jnp.minimum(first + group, chunks), add_chunk, nothing)
            # Kahan's summation: regret is a small difference of long sums.
            before, excess = carry
            term = difference(term, excess)
            after = add(before, term)
            return (after, difference(difference(after, before), term)), None

        zero = jnp.zeros((), real_dtype(x))
        nothing = Linearisation(zero, jax.tree.map(jnp.zeros_like, x), zero)
        chunks, group = len(self._chunk_starts(x)), _GROUP if self._chunk_length(x) == 1 else 1
        firsts = jnp.arange(0, chunks, group, jnp.int32)
        return lax.scan(add_group, (nothing, nothing), firsts)[0][0]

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
        """A chunk's losses. The last reaches back to be full, with zeros for what it repeats."""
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


def real_dtype(x: PyTree) -> Any:
    """The dtype of a loss at x, which has been widened."""
    return jnp.finfo(jnp.result_type(*jax.tree.leaves(x))).dtype


def prepare(domain: Any, params: PyTree) -> tuple[Set, PyTree]:
    """The domain as a set, and a checked point of it in at least float32."""
    check_floating(params)
    domain, params = as_set(domain), jax.tree.map(as_array, params)
    feasible = _admits(domain, params)
    if not is_traced(feasible) and not feasible:
        raise ValueError(
            "params is outside the domain. Pass any feasible point, such as domain.start(params)."
        )
    return domain, widen(params)


@compiled
def _admits(domain: Set, params: PyTree) -> jax.Array:
    return domain.admits(lax.stop_gradient(params))
