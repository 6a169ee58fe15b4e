"""Feedback that needs a memory: a loss that arrives late, or that sees the previous point."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ofwjax._checks import check_range
from ofwjax._scan import slice_at
from ofwjax._tree import PyTree, is_traced, padded_like, pytree_class, static
from ofwjax.linalg.trees import times
from ofwjax.methods.value_fn import parameters_of

type Hint = Callable[[PyTree, PyTree], PyTree]

_MAX_QUEUE_BYTES = 2**34
_NEVER = np.int32(-1)


class Pending(NamedTuple):
    """A round whose loss has not reached the learner. In a queue, each field has an axis of slots.

    Attributes:
        due: The value of `FeedbackState.count` at which it arrives, or -1 for an empty slot.
        round: Its number, from which its key comes.
        point: The params that were played.
        previous: Those of the round before, if the loss sees them.
        batch: Its slice of the stream.
        memos: What the methods wanted to remember of that moment.
    """

    due: jax.Array
    round: jax.Array
    point: PyTree
    previous: PyTree
    batch: PyTree
    memos: list[PyTree]


class FeedbackState(NamedTuple):
    """A run's state under such feedback.

    Attributes:
        count: The rounds played.
        learner: The optimiser's state.
        previous: The last round's params, or None if the loss does not see them.
        queue: The latest rounds, or None if there is no delay.
    """

    count: jax.Array  # type: ignore[assignment]
    learner: PyTree
    previous: PyTree
    queue: Pending | None


def learner_state(state: PyTree) -> PyTree:
    """Return the optimiser's own part of a run's state."""
    return state.learner if isinstance(state, FeedbackState) else state


@pytree_class
class Feedback:
    """What the learner is told, and when.

    Attributes:
        delay: None, one number, or one for each round from `first_round` on.
        hint: None, or a function of the params and the batch that guesses the next gradient.
        first_round: The number of the round to which the first delay belongs.
        slots: The length of the queue, which is more than any delay.
        previous: Whether the loss takes the previous point.
        one_at_a_time: Whether it is known that no two rounds arrive together.
    """

    delay: Any = None
    hint: Hint | None = None
    first_round: Any = None
    slots: int = static(default=0)
    previous: bool = static(default=False)
    one_at_a_time: bool = static(default=False)

    def from_round(self, first_round: Any, state: PyTree) -> Feedback:
        """Return the feedback of a whole run that starts in this round, from this state."""
        if not self.slots:
            return self
        single = not jnp.ndim(self.delay) and not isinstance(state, FeedbackState)
        return replace(self, first_round=first_round, one_at_a_time=single)

    @property
    def has_memory(self) -> bool:
        """Whether the run's state is a `FeedbackState`."""
        return self.previous or self.delay is not None

    def checked(self, params: PyTree) -> PyTree:
        """Return the params, as NaN if a delay that was traced has turned out to be negative."""
        if not self.slots:
            return params
        factor = jnp.where(jnp.all(self.delay >= 0), 1.0, jnp.nan)
        return times(factor, params)

    def wrap(self, state: PyTree, params: PyTree, blank: Callable[[], Pending]) -> PyTree:
        """Return the state in the form for this feedback. `blank` gives the shapes of a round."""
        if not isinstance(state, FeedbackState):
            if not self.has_memory:
                return state
            previous = jax.tree.map(jnp.copy, params) if self.previous else None
            state = FeedbackState(jnp.int32(0), state, previous, None)
        elif (state.previous is not None, state.queue is not None) != (
            self.previous,
            bool(self.slots),
        ):
            raise ValueError(
                "This state comes from a run with another `delay` or `previous`. Pass the same "
                "ones, or pass state.learner to drop the feedback that is still on its way."
            )
        return state._replace(queue=self._queue(state, blank())) if self.slots else state

    def _queue(self, state: FeedbackState, blank: Pending) -> Pending:
        """The state's queue, with room for the longest delay and for this stream's batches."""
        old = 0 if state.queue is None else len(state.queue.due)
        slots = max(self.slots, old)
        if (
            size := slots * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(blank))
        ) > _MAX_QUEUE_BYTES:
            raise ValueError(
                f"A delay of {slots - 1} needs {size / 1e9:.0f} GB. Use a shorter one."
            )
        empty = jax.tree.map(lambda x: jnp.zeros((slots, *x.shape), x.dtype), blank)
        empty = empty._replace(due=jnp.full(slots, _NEVER))
        if state.queue is None:
            return empty
        # A round's slot is its count modulo the length, so a longer queue must move them.
        counts = state.count - 1 - jnp.arange(old, dtype=jnp.int32)
        kept = jax.tree.map(lambda x: x[counts % old], state.queue)
        return jax.tree.map(
            lambda new, x: padded_like(new, x).at[counts % slots].set(_widened(x, new)), empty, kept
        )

    def post(self, state: FeedbackState, sent: Pending) -> Pending:
        """Return the queue with this round in it, due after its delay."""
        assert state.queue is not None
        delay = jnp.asarray(self.delay, jnp.int32)
        delay = delay[sent.round - self.first_round] if delay.ndim else delay
        slot = state.count % len(state.queue.due)
        return jax.tree.map(
            lambda slots, x: lax.dynamic_update_index_in_dim(
                slots, _widened(x[None], slots), slot, 0
            ),
            state.queue,
            sent._replace(due=state.count + delay),
        )

    def deliver(
        self, learn: Callable[[PyTree, Pending], PyTree], carry: PyTree, queue: Pending, now: Any
    ) -> PyTree:
        """Return the carry after it has learned from each round that is due, oldest first."""
        slots = len(queue.due)
        ages = (now - jnp.arange(slots, dtype=jnp.int32)) % slots

        def oldest(below: jax.Array) -> jax.Array:
            return jnp.where((queue.due == now) & (ages < below), ages, -1).max()

        def arrive(loop: tuple[PyTree, jax.Array]) -> tuple[PyTree, jax.Array]:
            carry, age = loop
            return learn(carry, slice_at(queue, (now - age) % slots)), oldest(age)

        start = carry, oldest(jnp.int32(slots))
        if not self.one_at_a_time:
            return lax.while_loop(lambda loop: loop[1] >= 0, arrive, start)[0]
        # Unlike a loop of unknown length, this has a derivative.
        return lax.cond(start[1] >= 0, arrive, lambda loop: loop, start)[0]


def _widened(rows: jax.Array, like: jax.Array) -> jax.Array:
    """The rows, padded as sparse batches are, to the width of those of `like`."""
    return padded_like(rows, jax.ShapeDtypeStruct((len(rows), *like.shape[1:]), like.dtype))


def make_feedback(
    loss_fn: Callable[..., Any], delay: Any, previous: bool, hint: Hint | None, rounds: int | None
) -> Feedback:
    """Check a runner's arguments. `rounds` is the stream's length, if that is known."""
    if hint is not None and not callable(hint):
        raise TypeError(f"hint must be a function of (params, batch), got {type(hint).__name__}.")
    if not isinstance(previous, bool | np.bool_):
        raise TypeError(f"previous must be True or False, got {previous!r}.")
    if previous and "previous" not in parameters_of(loss_fn):
        raise TypeError("With previous=True, write the loss as loss_fn(params, batch, previous).")
    if delay is None:
        return Feedback(hint=hint, previous=bool(previous))
    delay = delay if is_traced(delay) else np.asarray(delay)
    if not jnp.issubdtype(delay.dtype, jnp.integer):
        raise TypeError(f"delay must be a whole number of rounds, got dtype {delay.dtype}.")
    check_range("delay", delay, 0, 2**24)
    if delay.ndim > 1 or (delay.ndim and rounds not in (None, len(delay))):
        raise ValueError(
            f"delay must be one number, or one for each of the {rounds} rounds; got shape "
            f"{delay.shape}."
        )
    if is_traced(delay) and rounds is None:
        raise TypeError("A stream's delay must be known before it is compiled.")
    longest = rounds if is_traced(delay) else int(delay.max(initial=0))
    return Feedback(delay.astype(np.int32), hint, np.int32(0), 1 + (longest or 0), bool(previous))
