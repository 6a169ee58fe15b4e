"""Which items a user is likely to choose next, from who has chosen what.

Every entry of that matrix is known, as a one or a zero. Its best fit of low rank is then the
nuclear ball's leading vertices, which subspace iteration finds together, and nothing is left for
corrective steps to do. A user is placed among the items by their latest choices and by all of them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ofwjax._compile import compiled
from ofwjax.completion.observed import BLOCK, Scattered
from ofwjax.completion.packed import resized, room
from ofwjax.linalg import noise
from ofwjax.linalg.subspaces import singular_step

RANK = 32
SPANS = np.array([2, 8, 32, 2**30])  # A user's place is a mix of the means of so many last choices.

_STEPS = 8
_SMOOTHING = 10.0  # added to the counts that scale the rows and the columns
_SAMPLE = 2**15  # choices that the mix is fitted to
_POPULARITY = 0.02  # the share of an affinity that is the same for all users


class Affinities(NamedTuple):
    """A fit to the choices.

    Attributes:
        vectors: Each item's row of the right singular vectors.
        scales: What each item's column was multiplied by.
        mix: The weight of each of the `SPANS`.
    """

    vectors: np.ndarray
    scales: np.ndarray
    mix: np.ndarray

    def of(self, chosen: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Return each item's share of the next choice, after these ones, the latest last.

        `counts` says how often each item has been chosen, and may cover more items than the fit.
        """
        chosen = chosen[chosen < len(self.scales)]
        places = self.vectors[chosen] * self.scales[chosen, None]
        means = [places[-span:].sum(0) / max(min(span, len(chosen)), 1) for span in SPANS]
        personal = np.maximum(self.vectors @ (self.mix @ means) / self.scales, 0)
        personal = resized(personal / (personal.sum() or 1), len(counts))
        return (1 - _POPULARITY) * personal + _POPULARITY * counts / counts.sum()


def fit(users: np.ndarray, items: np.ndarray, rank: int) -> Affinities:
    """Fit these choices, which are in time order. At rank zero only popularity is left."""
    size = int(items.max()) + 1
    _, firsts = np.unique(users.astype(np.int64) * size + items, return_index=True)
    once = np.sort(firsts)  # An item that one user chooses daily says no more about its neighbours.
    counts = np.bincount(users[once]), np.bincount(items[once])
    # Without these scales, the busiest users and the most popular items would take every vertex.
    scales = (counts[0] + _SMOOTHING) ** -0.5, (counts[1] + _SMOOTHING) ** -0.25
    # With a vertex for every item, the fit would only repeat what each user has already chosen.
    rank = min(rank, min(map(len, counts)) // 4)
    if not rank:
        return Affinities(np.zeros((size, 0)), scales[1], np.zeros(len(SPANS)))
    columns = (scales[0][users] * scales[1][items]).astype(np.float32), users, items
    blocks = [resized(x[once], room(len(once), BLOCK)).reshape(-1, BLOCK) for x in columns]
    shape = room(len(counts[0]), RANK), room(size, RANK)
    vectors = np.asarray(_leading(blocks, np.int32(-(-len(once) // BLOCK)), shape))[:size, :rank]
    return Affinities(vectors, scales[1], _mix(users, items, vectors * scales[1][:, None]))


class _Matrix(NamedTuple):
    data: Scattered
    axis: int = 0

    @property
    def T(self) -> _Matrix:
        return _Matrix(self.data, 1 - self.axis)

    def __matmul__(self, block: jax.Array) -> jax.Array:
        return self.data.sums(self.data.weights, self.axis, block)


@compiled
def _leading(blocks: list, used: np.int32, shape: tuple[int, int]) -> jax.Array:
    matrix = _Matrix(Scattered(blocks[0], blocks[1], blocks[2], jnp.asarray(used), shape))
    start = noise.uniform(0, (shape[1], RANK)) - 0.5
    return lax.fori_loop(0, _STEPS, lambda _, basis: singular_step(matrix, basis)[2], start)


def _mix(users: np.ndarray, items: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Regress the place of each choice on the means of the same user's earlier ones.

    Where the order of the choices means nothing, the short spans get no weight.
    """
    order = np.argsort(users, kind="stable")[-_SAMPLE:]
    users, chosen = users[order], places[items[order]]
    steps, starts = np.arange(len(users)), np.searchsorted(users, users)
    sums = np.vstack([0 * chosen[:1], chosen.cumsum(0, float)])
    lengths = np.minimum(steps - starts, SPANS[:, None])
    means = (sums[steps] - sums[steps - lengths]) / np.maximum(lengths, 1)[..., None]
    roots = np.bincount(users)[users, None] ** -0.5  # Each user counts alike.
    features, targets = (means * roots).reshape(len(SPANS), -1), (chosen * roots).ravel()
    # With no evidence, as where each user has one choice, the mean of all of them is used.
    prior, gram = np.eye(len(SPANS))[-1], features @ features.T
    ridge = 1e-3 * np.trace(gram) / len(SPANS) + 1e-30
    mix = np.linalg.solve(gram + ridge * np.eye(len(SPANS)), features @ targets + ridge * prior)
    return np.maximum(mix, 0) if (mix > 0).any() else prior
