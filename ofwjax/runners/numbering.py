"""The number of a horizon's first round, on which its keys and generated batches depend."""

import hashlib
from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ofwjax._checks import check_count
from ofwjax._tree import PyTree, Scalar, is_traced

# The wrappers that call what they wrap once in every round.
_EVERY_ROUND = (tuple, list, dict, OrderedDict, optax.MaskedState, optax.PartitionState)

_MOST_REMEMBERED = 100_000
_first_rounds: dict[bytes, int] = {}


def choose_first_round(first_round: Scalar | None, state: PyTree, is_used: bool) -> Any:
    """`first_round` if it is given, else the rounds that `state` has played, if there is one."""
    if first_round is not None:
        if is_traced(first_round):
            return jnp.asarray(first_round, jnp.int32)
        return np.int32(check_count("first_round", first_round, 0))
    if state is None or not is_used:
        return np.int32(0)
    if (played := _rounds_played(state)) is None:
        raise ValueError(
            "This optimiser's state does not count the rounds, so the run would repeat earlier "
            "random draws or batches. Pass first_round=, the number of rounds played so far."
        )
    return played


def _rounds_played(state: PyTree) -> Any:
    if "count" in getattr(state, "_fields", ()):
        count = state.count if is_traced(state.count) else np.asarray(state.count)
        return count.max().astype(np.int32)
    if isinstance(state, optax.ApplyIfFiniteState):
        accepted = _rounds_played(state.inner_state)
        return None if accepted is None else accepted + state.total_notfinite
    if type(state) not in _EVERY_ROUND:
        return None
    counts = map(_rounds_played, state.values() if isinstance(state, dict) else state)
    return next((count for count in counts if count is not None), None)


def remember_first_round(losses: jax.Array, first_round: Scalar) -> None:
    """Note where the losses of a generated stream began.

    A continued run takes its first round from the state, which `ofwjax.regret` never sees. Without
    this note it would compare those losses with the minima of other rounds.
    """
    if is_traced((losses, first_round)) or not (first_round or _first_rounds):
        return
    name = _name(losses)
    _first_rounds.pop(name, None)
    if first_round:
        _first_rounds[name] = int(first_round)
    if len(_first_rounds) > _MOST_REMEMBERED:
        del _first_rounds[next(iter(_first_rounds))]


def recall_first_round(losses: jax.Array) -> int:
    """The round at which these losses began, as far as `remember_first_round` was told."""
    if not _first_rounds or is_traced(losses) or not losses.size or not losses.ndim:
        return 0
    rows = np.asarray(losses).reshape(-1, losses.shape[-1])
    firsts = {_first_rounds.get(_name(row), 0) for row in rows}
    if len(firsts) > 1:
        raise ValueError(
            f"These losses began at different rounds, {sorted(firsts)}. Measure each by itself."
        )
    return firsts.pop()


def _name(losses: Any) -> bytes:
    with np.errstate(over="ignore"):
        return hashlib.sha256(np.asarray(losses).astype(np.float32).tobytes()).digest()
