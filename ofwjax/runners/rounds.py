"""One round of an online problem, as every runner plays it."""

import functools
from collections.abc import Callable
from dataclasses import field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from ofwjax._checks import check_count
from ofwjax._tree import PyTree, is_same, keep_dtypes, pytree_class, static
from ofwjax.estimators import Estimator, LossFn, Queried
from ofwjax.linalg.products import inner
from ofwjax.methods.value_fn import Late, ValueFn
from ofwjax.metrics import Metrics, Round, kernel_states
from ofwjax.runners.feedback import Feedback, FeedbackState, Pending, learner_state
from ofwjax.runners.iterates import explaining_links, is_finite, move, params_of
from ofwjax.runners.sparse import as_bcoo, is_sparse
from ofwjax.structured.gradients import value_and_gradient


class Carry(NamedTuple):
    """What passes from one round to the next."""

    params: PyTree  # or a `Scaled`
    state: PyTree
    good_rounds: jax.Array  # the rounds after which the params were finite


@pytree_class
class Generated:
    """A stream that is made inside the scan and never stored: `batch = make_batch(key, t)`.

    Round t, counted from 0, gets a key of its own, derived from the runner's `key`.
    """

    make_batch: Callable[..., PyTree]
    rounds: int = static()

    def __post_init__(self) -> None:
        check_count("rounds", self.rounds, 0)


def round_keys(key: jax.Array, t: jax.Array) -> tuple[Any, Any]:
    """Round t's keys: the estimator's, and a generated batch's."""
    return jax.random.fold_in(key, 2 * t), jax.random.fold_in(key, 2 * t + 1)


@pytree_class
class OnlineProblem:
    """A learner, its loss, and what it may see of that loss."""

    opt: optax.GradientTransformation
    loss_fn: LossFn
    estimator: Estimator | None = None
    metrics: Metrics = field(default_factory=dict)
    key: jax.Array | None = None
    make_batch: Callable[..., PyTree] | None = None
    feedback: Feedback = Feedback()

    @property
    def is_random(self) -> bool:
        """Whether a round depends on its number, through a key or a generated batch."""
        return self.estimator is not None or self.make_batch is not None

    def with_memory(self, state: PyTree, params: PyTree, batches: PyTree) -> PyTree:
        """The state, with what the feedback must remember of such batches (None if generated)."""

        def blank() -> Pending:
            batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), batches)
            previous = params if self.feedback.previous else None
            return jax.eval_shape(_pending, 0, params, previous, batch, learner_state(state))

        return self.feedback.wrap(state, params, blank)

    def step(
        self, carry: Carry, round: tuple[jax.Array, PyTree]
    ) -> tuple[Carry, tuple[jax.Array, dict[str, PyTree]]]:
        """Suffer the loss of a round, given as its number and its batch, then learn from it."""
        (iterate, state, good_rounds), (t, given) = carry, round
        params, learner = params_of(iterate), learner_state(state)
        previous = state.previous if self.feedback.previous else None
        seen = self._observe(t, params, previous, given)
        hints = {"hint": self.feedback.hint(params, seen.batch)} if self.feedback.hint else {}

        def learn_late(carry: Carry, sent: Pending) -> Carry:
            late = self._observe(sent.round, sent.point, sent.previous, sent.batch, sent.memos)
            return self._learn(carry, late, hints)

        after, queue = Carry(iterate, learner, jnp.int32(1)), None
        if self.feedback.slots:
            after = after._replace(good_rounds=is_finite(params).astype(jnp.int32))
            queue = self.feedback.post(state, _pending(t, params, previous, given, learner))
            after = self.feedback.deliver(learn_late, after, queue, state.count)
        else:
            after = self._learn(after, seen, hints, params)

        played = Round(params, seen.batch, seen.loss, seen.gradient, after.state)
        records = {name: metric(played) for name, metric in self.metrics.items()}
        if self.feedback.has_memory:
            previous = params if self.feedback.previous else None
            after = after._replace(
                state=FeedbackState(state.count + 1, after.state, previous, queue)
            )
        return after._replace(good_rounds=good_rounds + after.good_rounds), (seen.loss, records)

    def _learn(
        self, carry: Carry, seen: _Seen, hints: dict[str, Any], params: PyTree = None
    ) -> Carry:
        """One update. The carry's last field is 1 if the params are still valid, and else 0."""
        iterate, state, _ = carry
        params = iterate if params is None else params
        update = optax.with_extra_args_support(self.opt).update
        extra = {"value": seen.value, "grad": seen.gradient, "value_fn": seen.value_fn} | hints
        with explaining_links(self.opt, params):
            updates, new_state = update(seen.gradient, state, params, **extra)
        step = next((step for step in seen.value_fn.steps if is_same(step.updates, updates)), None)
        moved = move(iterate, params, updates, step, seen.loss)
        # This library's own methods know, which saves a pass over the params.
        known = step or new_state
        is_valid = known.is_valid if hasattr(known, "is_valid") else is_finite(moved)
        return Carry(moved, keep_dtypes(new_state, state), is_valid.all().astype(jnp.int32))

    def _observe(
        self, t: jax.Array, params: PyTree, previous: PyTree, batch: PyTree, memos: Any = None
    ) -> _Seen:
        """Round t's loss at the params. `memos` is None unless it is being delivered late."""
        key, batch_key = (None, None) if self.key is None else round_keys(self.key, t)
        batch = as_bcoo(batch) if self.make_batch is None else self.make_batch(batch_key, t)
        loss_fn: Callable[..., jax.Array] = self.loss_fn
        if previous is not None:
            loss_fn = functools.partial(loss_fn, previous=previous)

        def estimate(point: PyTree) -> PyTree:
            assert self.estimator is not None and key is not None
            return self.estimator(loss_fn, point, batch, key)

        value_fn: Callable[[PyTree], jax.Array]
        if self.estimator is None:
            value_fn = lambda point: loss_fn(point, batch)  # noqa: E731
            loss, gradient = value_and_gradient(value_fn, params)
            value = loss
        elif isinstance(gradient := estimate(params), Queried):
            gradient, loss = optax.tree.conj(gradient.gradient), gradient.loss
            value, value_fn = loss, _no_further_queries
        else:
            loss = loss_fn(params, batch)
            value, value_fn = jnp.zeros_like(loss), _surrogate(estimate, params, gradient, loss)
            gradient = optax.tree.conj(gradient)  # optax's convention for complex params
        late = None if memos is None else Late(params, memos)
        return _Seen(batch, loss, value, gradient, ValueFn(value_fn, gradient, late=late))


class _Seen(NamedTuple):
    """A round's batch and true loss, and the value, gradient and function that the learner sees."""

    batch: PyTree
    loss: jax.Array
    value: jax.Array
    gradient: PyTree
    value_fn: ValueFn


def _pending(t: Any, params: PyTree, previous: PyTree, batch: PyTree, state: PyTree) -> Pending:
    rules = (kernel.direction_state for kernel in kernel_states(state))
    memos = [rule.memo() for rule in rules if hasattr(rule, "memo")]
    return Pending(jnp.int32(0), jnp.asarray(t, jnp.int32), params, previous, batch, memos)


def _no_further_queries(point: PyTree) -> jax.Array:
    raise TypeError(
        "Under bandit feedback, a method cannot evaluate the loss anywhere else. Use one that "
        "takes one gradient, such as ofw_inexact or ofw_auto(domain, one_gradient=True)."
    )


def _surrogate(
    estimate: Callable[[PyTree], PyTree], params: PyTree, gradient: PyTree, like: jax.Array
) -> Callable[[PyTree], jax.Array]:
    """A `value_fn` that knows only the estimator.

    Its gradient is the estimate. Its value is the change in loss from `params` by the trapezoid
    rule, which is unbiased for a quadratic loss.
    """

    def value_fn(point: PyTree) -> jax.Array:
        here, there = optax.tree.conj((gradient, estimate(point)))
        offset = optax.tree.sub(point, params)
        change = (inner(here, offset) + inner(there, offset)) / 2
        linear = inner(lax.stop_gradient(there), offset)
        return (lax.stop_gradient(change - linear) + linear).astype(like.dtype)

    return value_fn


def count_rounds(stream: PyTree) -> int:
    """The length of the stream's leading axis, on which its leaves must agree."""
    if isinstance(stream, Generated):
        return stream.rounds
    shapes = {
        f"stream{jax.tree_util.keystr(path)}": jnp.shape(leaf)
        for path, leaf in jax.tree.leaves_with_path(stream, is_leaf=is_sparse)
    }
    lengths = {shape[:1] for shape in shapes.values()}
    if len(lengths) != 1 or lengths == {()}:
        shown = dict(list(shapes.items())[:10])
        raise ValueError(
            f"The stream's arrays need one leading axis of rounds, of equal length; got {shown}. "
            "For a loss that takes no data, pass jnp.arange(T)."
        )
    return lengths.pop()[0]


def make_problem(
    opt: optax.GradientTransformation,
    loss_fn: LossFn,
    stream: PyTree,
    key: jax.Array | None,
    estimator: Estimator | None,
    metrics: Metrics | None,
    feedback: Feedback | None = None,
) -> OnlineProblem:
    """Check the arguments that every runner shares."""
    if not (hasattr(opt, "init") and hasattr(opt, "update")):
        raise TypeError(f"opt must be an optax optimiser, such as ofwjax.ofw(...); got {opt!r}.")
    make_batch = stream.make_batch if isinstance(stream, Generated) else None
    if key is None and (estimator is not None or make_batch is not None):
        raise ValueError(
            "An estimator or a generated stream needs a key: pass key=jax.random.key(0)."
        )
    if metrics is not None and not (
        hasattr(metrics, "values") and all(map(callable, metrics.values()))
    ):
        raise TypeError(
            f'metrics must map names to functions, like {{"gap": metrics.gap}}; got {metrics!r}.'
        )
    feedback = feedback or Feedback()
    return OnlineProblem(opt, loss_fn, estimator, dict(metrics or {}), key, make_batch, feedback)
