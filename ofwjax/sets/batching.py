"""One call of an oracle for many arrays of the same shape."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ofwjax._scan import slice_at
from ofwjax._tree import PyTree
from ofwjax.sets.base import Set


def over_stack(function: Callable[..., Any], vectorises: bool, *stacked: PyTree) -> Any:
    """Return `jax.vmap(function)(*stacked)`.

    A function that does not vectorise runs in a loop: LAPACK's batched factorisations can deadlock
    inside a larger computation.
    """
    if len(jax.tree.leaves(stacked)[0]) == 1:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], function(*slice_at(stacked, 0)))
    if vectorises:
        return jax.vmap(function)(*stacked)
    return lax.map(lambda arguments: function(*arguments), stacked)


def call_oracles(calls: list[tuple[Set, PyTree, PyTree]]) -> list[tuple]:
    """Return the answer to each `(domain, direction, oracle_state)`, with equal shapes batched."""
    groups = defaultdict(list)
    for index, call in enumerate(calls):
        leaves, structure = jax.tree.flatten(call)
        alike = structure, tuple((jnp.shape(leaf), jnp.result_type(leaf)) for leaf in leaves)
        groups[alike if call[0].vectorises else index].append(index)

    def oracle(domain: Set, direction: PyTree, state: PyTree) -> tuple:
        return domain.oracle(direction, state)

    answers = {}
    for indices in groups.values():
        if len(indices) == 1:
            answers[indices[0]] = oracle(*calls[indices[0]])
            continue
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *(calls[k] for k in indices))
        together = over_stack(oracle, True, *stacked)
        answers |= {index: slice_at(together, k) for k, index in enumerate(indices)}
    return [answers[index] for index in range(len(calls))]
