"""An iterate that is a weighted sum of a few matrices of rank one."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from ofwjax._checks import check_count, check_shape
from ofwjax._scan import seldom
from ofwjax._tree import PyTree, promote, pytree_class
from ofwjax.linalg.factors import Factors, take
from ofwjax.linalg.products import dot, matmul
from ofwjax.linalg.reductions import norm, safe_scale
from ofwjax.structured.matrix import Matrix
from ofwjax.structured.vertices import RankOne


@pytree_class
class LowRank(Matrix):
    """A matrix that is kept as factors: params for the nuclear ball and the spectraplexes.

    Pass one to `run`, `sweep` or `run_stream`. The loss may read `x[rows, cols]`, `x @ v`, `v @ x`,
    `x.T` and `x.dense()`, and a round costs what those reads cost.

    Each step adds a term of rank one. A step that would pass `max_rank` drops the smallest singular
    value, and up to a quarter of the others if they are smaller than the new term. The result is
    feasible; on the spectraplex the other eigenvalues grow to keep the trace.

    Attributes:
        left, weights, right: The terms `(left * weights) @ right.T`, in columns of unit length. A
            column of weight zero is free.
        base: None, unless `max_rank` is no limit. The terms are then added to this array a block
            at a time, and nothing is dropped.
        decay: The share of `base` that the steps have taken away since the last block.
        base_norm: An upper bound on the nuclear norm of `base`.
        discarded: The sum of all the singular values that have been dropped.

    >>> import ofwjax
    >>> x = LowRank.zeros((50_000, 20_000), max_rank=4)
    >>> loss_fn = lambda x, t: (x[7, 9] - 1) ** 2
    >>> opt = ofwjax.ofw(ofwjax.sets.NuclearBall(1.0), step_size=0.5)
    >>> ofwjax.run(opt, loss_fn, x, jnp.arange(3)).losses.round(4)
    Array([1.    , 0.25  , 0.0625], dtype=float32)
    """

    left: jax.Array
    weights: jax.Array
    right: jax.Array
    base: jax.Array | None
    decay: jax.Array
    base_norm: jax.Array
    discarded: jax.Array

    @staticmethod
    def zeros(shape: tuple[int, int], max_rank: int = 64, dtype: DTypeLike = float) -> LowRank:
        """Return the zero matrix, with room for `max_rank` terms.

        That takes `(rows + columns) * (max_rank + 1)` numbers. If `max_rank` is at least the
        shorter side, the matrix is kept whole.
        """
        rows, cols = check_shape(shape)
        if (dtype := jnp.result_type(dtype)) not in (jnp.float32, jnp.float64):
            raise TypeError(f"A LowRank matrix holds float32 or float64, got {dtype}.")
        whole = check_count("max_rank", max_rank) >= min(rows, cols)
        # Each term slows the reads, and each block of terms costs a pass over the whole matrix.
        terms = (16 if rows * cols < 2**20 else 64) if whole else int(max_rank) + 1
        return _zeros(rows, cols, terms, whole, dtype)

    @staticmethod
    def from_factors(left: ArrayLike, right: ArrayLike, max_rank: int = 64) -> LowRank:
        """Return `left @ right.T`, for two matrices that have at most `max_rank` columns."""
        left, right = promote(left, right)
        if not (left.ndim == right.ndim == 2 and 0 < left.shape[1] == right.shape[1] <= max_rank):
            raise ValueError(
                f"left and right must be matrices with the same number of columns, from 1 to "
                f"max_rank = {max_rank}; got shapes {left.shape} and {right.shape}."
            )
        x = LowRank.zeros((len(left), len(right)), max_rank, left.dtype)
        u, values, v = Factors(left, right).svd()
        if x.base is not None:
            return replace(x, base=matmul(left, right.T), base_norm=values.sum())
        return x._with_terms(u, values, v)

    @property
    def shape(self) -> tuple[int, int]:
        return self.left.shape[-2], self.right.shape[-2]

    @property
    def dtype(self) -> np.dtype:
        return self.left.dtype

    @property
    def max_rank(self) -> int:
        """The rank that the matrix never passes."""
        return self.weights.shape[-1] - 1 if self.base is None else min(self.shape)

    def __repr__(self) -> str:
        if not hasattr(self.left, "shape"):  # JAX builds pytrees around other objects too
            return f"LowRank({self.left!r}, ...)"
        return f"LowRank(shape={self.shape}, max_rank={self.max_rank}, dtype={self.dtype})"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.dense(), dtype)

    def entries(self, rows: jax.Array, cols: jax.Array) -> jax.Array:
        left = take(self._single().left, rows)
        terms = (left * jnp.broadcast_to(self.weights, left.shape) * take(self.right, cols)).sum(-1)
        return terms if self.base is None else terms + self._kept(take(self.base, (rows, cols)))

    def contract(self, vectors: jax.Array, axis: int) -> jax.Array:
        near, far = (self._single().left, self.right)[:: -1 if axis else 1]
        inner = matmul(vectors, near)
        terms = matmul(inner * jnp.broadcast_to(self.weights, inner.shape), far.T)
        if self.base is None:
            return terms
        return terms + self._kept(matmul(vectors, self.base.T if axis else self.base))

    def dense(self) -> jax.Array:
        """Return the whole matrix. From a sweep, it has the grid's axes in front."""
        terms = matmul(self.left * self.weights[..., None, :], self.right.mT)
        return terms if self.base is None else terms + (1 - self.decay[..., None, None]) * self.base

    def svd(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return `u, s, vt` with `max_rank` singular values, largest first."""
        if self._single().base is not None:
            u, values, vt = jnp.linalg.svd(self.dense(), full_matrices=False)
            return u, values, vt
        u, values, v = self.decomposed()
        return u[:, :-1], values[:-1], v[:, :-1].T

    def decomposed(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return `left`, `weights` and `right` of the same terms, as a sorted SVD."""
        u, values, v = self._terms().svd()
        return u, values.at[-1].set(0), v

    def holding(self, matrix: jax.Array) -> LowRank:
        """Return this array, in the form of a `LowRank` that is kept whole."""
        bound = jnp.linalg.norm(lax.stop_gradient(matrix), axis=0).sum()
        zeros = jax.tree.map(jnp.zeros_like, self)
        return replace(zeros, base=matrix, base_norm=bound)

    def nuclear_bound(self) -> jax.Array:
        """Return an upper bound on the nuclear norm, which steps keep within their set's radius."""
        lengths = jnp.linalg.norm(self.left, axis=0) * jnp.linalg.norm(self.right, axis=0)
        return dot(jnp.abs(self.weights), lengths) + self._kept(self.base_norm)

    def frobenius_norm(self) -> jax.Array:
        """Return the root of the sum of the squared entries."""
        if self.base is not None:
            return norm(self.dense())
        length = norm(self.weights)
        weights = self.weights / safe_scale(length)
        cosines = matmul(self.left.T, self.left) * matmul(self.right.T, self.right)
        return length * jnp.sqrt(jnp.maximum(dot(weights, matmul(cosines, weights)), 0))

    def combine(self, shrink: jax.Array, vertex: RankOne, share: jax.Array) -> LowRank:
        """Return `(1 - shrink) self + share vertex`, which may have used the last free column."""
        free = lax.argmax(self.weights == 0, 0, jnp.int32)
        left, right = (side / safe_scale(norm(side)) for side in vertex)
        weights = self.weights - shrink * self.weights
        return replace(
            self,
            left=lax.dynamic_update_index_in_dim(self.left, left, free, 1),
            weights=lax.dynamic_update_index_in_dim(
                weights, share * vertex.nuclear_norm(), free, 0
            ),
            right=lax.dynamic_update_index_in_dim(self.right, right, free, 1),
            decay=self.decay + shrink * (1 - self.decay),
        )

    def mix(self, vertex: RankOne, step_size: jax.Array) -> LowRank:
        """Return `(1 - step_size) self + step_size vertex`, with a column free for the next."""
        mixed = self.combine(step_size, vertex, step_size)
        if self.base is not None:
            return seldom(mixed._is_full(), LowRank._folded, mixed)
        # LAPACK wants matrices in column order, so XLA would transpose the factors there and back
        # in every round. A vector has only one order.
        flat = seldom(
            mixed._is_full(), LowRank._truncated_if_full, mixed._reshaped(-1), vertex, step_size
        )
        return flat._reshaped(-1, len(self.weights))

    def _reshaped(self, *shape: int) -> LowRank:
        return replace(self, left=self.left.reshape(shape), right=self.right.reshape(shape))

    def _is_full(self) -> jax.Array:
        return (jnp.abs(self.weights) > 0).all()  # and never with a NaN

    def _truncated_if_full(self, vertex: RankOne, step_size: jax.Array) -> LowRank:
        """A derivative calls this in every round, and with a free column an SVD has none."""
        x = self._reshaped(-1, len(self.weights))
        x = lax.cond(x._is_full(), LowRank._truncated, lambda x, *_: x, x, vertex, step_size)
        return x._reshaped(-1)

    def _folded(self) -> LowRank:
        assert self.base is not None
        base = self._terms().added_to(self.base, self.decay)
        folded = replace(self, weights=0 * self.weights, base=base, decay=0 * self.decay)
        return replace(folded, base_norm=self.nuclear_bound())

    def _truncated(self, vertex: RankOne, step_size: jax.Array) -> LowRank:
        u, values, v = vertex.decompose(self._terms())
        # Freeing several columns at once makes the factorisation rare.
        place, rank = jnp.arange(len(values)), self.max_rank
        large = values > step_size * vertex.nuclear_norm()
        kept = (place < rank - rank // 4) | (large & (place < rank))
        truncated = self._with_terms(u, vertex.restore(jnp.where(kept, values, 0)), v)
        return replace(truncated, discarded=self.discarded + jnp.where(kept, 0, values).sum())

    def _terms(self) -> Factors:
        return Factors(self.left * self.weights[None], self.right)

    def _with_terms(self, left: jax.Array, weights: jax.Array, right: jax.Array) -> LowRank:
        free = (0, len(self.weights) - len(weights))
        left, right = (jnp.pad(side, ((0, 0), free)) for side in (left, right))
        return replace(self, left=left, weights=jnp.pad(weights, free), right=right)

    def _kept(self, of_base: jax.Array) -> jax.Array:
        return (1 - self.decay) * of_base

    def _single(self) -> LowRank:
        if self.weights.ndim > 1:
            raise ValueError(
                f"This LowRank holds a matrix for each point of a grid of shape "
                f"{self.weights.shape[:-1]}. Pick one with jax.tree.map(lambda a: a[index], x)."
            )
        return self


@jax.jit(static_argnums=range(5))
def _zeros(rows: int, cols: int, terms: int, whole: bool, dtype: np.dtype) -> LowRank:
    left, weights, right = (jnp.zeros(s, dtype) for s in ((rows, terms), terms, (cols, terms)))
    base, zero = jnp.zeros((rows, cols), dtype) if whole else None, jnp.zeros((), dtype)
    return LowRank(left, weights, right, base, zero, zero, zero)


def is_low_rank(node: PyTree) -> bool:
    """Return whether a node of a pytree is a `LowRank`."""
    return isinstance(node, LowRank)


def holds_low_rank(tree: PyTree) -> bool:
    """Return whether any node of the tree is a `LowRank`."""
    return any(map(is_low_rank, jax.tree.leaves(tree, is_leaf=is_low_rank)))


def core(x: PyTree) -> PyTree:
    """Return, for a `LowRank`, a small matrix with the same nonzero singular values; else x.

    A square matrix has one basis for both sides, so its eigenvalues are kept as well.
    """
    if not is_low_rank(x):
        return x
    if x.base is not None:
        return x.dense().T  # LAPACK reads a transpose without a copy
    if x.shape[0] == x.shape[1]:
        left, right = jnp.hsplit(jnp.linalg.qr(jnp.hstack([x.left, x.right]), "r"), 2)
        return matmul(left * x.weights[None], right.T)
    left, right = (jnp.linalg.qr(side, "r") for side in (x.left, x.right))
    return jnp.pad(matmul(left * x.weights[None], right.T), ((0, 1), (0, 0)))  # it is not square
