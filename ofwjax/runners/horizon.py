"""The scan under every runner, and what it reports."""

import warnings
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ofwjax._scan import scan
from ofwjax._tree import PyTree, Scalar, is_traced, padded_like
from ofwjax.metrics import kernel_states, track_gap
from ofwjax.runners.feedback import learner_state
from ofwjax.runners.iterates import is_finite, is_long_array, params_of
from ofwjax.runners.rounds import Carry, Generated, OnlineProblem, count_rounds
from ofwjax.structured.low_rank import holds_low_rank
from ofwjax.structured.scaled import Scaled


class Result(NamedTuple):
    """The outcome of a horizon.

    Attributes:
        params: The point after the last round.
        state: The optimiser's state, to continue from.
        losses: `losses[t]` is the loss suffered in round t, before its update.
        first_bad_round: The first round that made the params non-finite, or -1.
        unconverged: How many oracle calls stopped short of their tolerance.
        metrics: Each requested metric, with one entry for each round.
    """

    params: PyTree
    state: PyTree
    losses: jax.Array
    first_bad_round: jax.Array
    unconverged: jax.Array
    metrics: dict[str, PyTree]


def play_horizon(
    problem: OnlineProblem,
    params: PyTree,
    state: PyTree,
    stream: PyTree,
    first_round: Scalar = 0,
    stop: jax.Array | None = None,
) -> Result:
    """Play all the rounds of `stream`, or only the first `stop`."""
    params, state = problem.feedback.checked(params), jax.tree.map(jnp.asarray, state)
    length = count_rounds(stream)
    batches = None if isinstance(stream, Generated) else stream
    inputs = first_round + jnp.arange(length, dtype=jnp.int32), batches
    state = problem.with_memory(state, params, batches)
    start = Carry(params, track_gap(state) if problem.metrics else state, jnp.int32(0))
    start = _in_lasting_form(problem, start, inputs, whole=stop is None)
    end, (losses, records) = scan(problem.step, start, inputs, stop)

    rounds = length if stop is None else stop
    finite = is_finite(params := params_of(end.params))
    good_rounds = jnp.where(finite, end.good_rounds, jnp.minimum(end.good_rounds, rounds - 1))
    return Result(
        params,
        end.state,
        losses,
        jnp.where(good_rounds == rounds, -1, good_rounds),
        count_unconverged(end.state) - count_unconverged(state),
        records,
    )


def _in_lasting_form(problem: OnlineProblem, start: Carry, inputs: PyTree, whole: bool) -> Carry:
    """The first carry, in the form and with the room that a trace of one round shows it to need."""

    first = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), inputs)
    if holds_low_rank(start.params):  # an average's room depends on what the loss reads
        return _with_room(problem, start, first)
    # A scaled iterate's rounding depends on where the rounds are cut, which a stream's must not.
    if whole and not problem.feedback.has_memory and is_long_array(start.params):
        scaled = start._replace(params=Scaled.of(start.params))
        after = jax.eval_shape(problem.step, scaled, first)[0]
        return scaled if isinstance(after.params, Scaled) else start
    return start


def _with_room(problem: OnlineProblem, start: Carry, first: PyTree) -> Carry:
    if not problem.feedback.slots:
        return padded_like(start, jax.eval_shape(problem.step, start, first)[0])
    # A late update is made inside a loop, where the state cannot grow.
    prompt = replace(problem, feedback=replace(problem.feedback, delay=None, slots=0))
    state = start.state._replace(queue=None) if prompt.feedback.previous else start.state.learner
    grown = _with_room(prompt, start._replace(state=state), first).state
    return start._replace(state=start.state._replace(learner=learner_state(grown)))


def count_unconverged(state: PyTree) -> jax.Array:
    """The oracle calls so far that stopped short of their tolerance."""
    return sum((s.unconverged.sum(dtype=jnp.int32) for s in kernel_states(state)), jnp.int32(0))


def report(first_bad_round: Scalar, unconverged: Scalar) -> None:
    """Raise or warn about what went wrong, if that is known yet."""
    if is_traced((first_bad_round, unconverged)):
        return
    if int(first_bad_round) >= 0:
        raise FloatingPointError(
            f"Round {int(first_bad_round)} (counted from 0) made the params non-finite. Check that "
            "round's batch and gradient, and that step_size and rho stay in [0, 1]. "
            "optax.apply_if_finite skips rounds whose gradient is not finite."
        )
    if int(unconverged):
        warnings.warn(
            f"{int(unconverged)} oracle calls stopped short of their tolerance. The params are "
            "feasible; raise the set's max_steps for more accurate vertices.",
            RuntimeWarning,
            stacklevel=3,
        )
