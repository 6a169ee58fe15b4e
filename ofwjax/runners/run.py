"""A whole horizon as one compiled scan."""

import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from ofwjax._checks import check_floating
from ofwjax._compile import compiled, is_tuned
from ofwjax._scan import scan
from ofwjax._tree import PyTree, Scalar, is_traced
from ofwjax.estimators import Estimator, LossFn
from ofwjax.linalg.reductions import max_magnitude
from ofwjax.methods.scaled import Scaled
from ofwjax.metrics import Metrics, kernel_states, track_gap
from ofwjax.runners.host import to_device
from ofwjax.runners.rounds import Carry, Game, Generated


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


def run(
    opt: optax.GradientTransformation,
    loss_fn: LossFn,
    params: PyTree,
    stream: PyTree,
    *,
    state: PyTree = None,
    key: jax.Array | None = None,
    estimator: Estimator | None = None,
    metrics: Metrics | None = None,
) -> Result:
    """Play every round of `stream` with any optax optimiser, in one `lax.scan`.

    It compiles once for given functions and shapes, and works under `jit`, `vmap` and `grad`.

    Args:
        opt: The learner.
        loss_fn: `loss_fn(params, batch)` returns the round's loss.
        params: The first point to play.
        stream: A pytree of arrays with a leading axis of rounds; each slice is a `batch`. Or a
            `Generated` stream.
        state: An earlier result's state, to continue from.
        key: The PRNG key of the estimator and of a generated stream. Each round folds in the
            optimiser's count, so a run that is continued with the same key equals an unbroken one.
        estimator: Gives the learner an estimate of the gradient; see `ofwjax.estimators`.
        metrics: Functions of a round, by name, to record; see `ofwjax.metrics`.

    Raises:
        FloatingPointError: A round made the params non-finite. Under a JAX transformation, read
            `first_bad_round` instead.

    >>> from ofwjax import ofw, sets
    >>> targets = jnp.tile(jnp.array([0.25, 0.75]), (400, 1))
    >>> loss_fn = lambda x, target: jnp.sum((x - target) ** 2)
    >>> result = run(ofw(sets.Simplex(), horizon=400), loss_fn, jnp.array([1.0, 0.0]), targets)
    >>> bool(result.losses[-1] < 0.01 < result.losses[0])
    True
    """
    count_rounds(stream)
    game = make_game(opt, loss_fn, stream, key, estimator, metrics)
    check_floating(params)
    params = jax.tree.map(as_array, params)
    state = opt.init(params) if state is None else state
    result = _play_horizon(game, params, state, to_device(stream), may_scale=is_tuned())
    report(result.first_bad_round, result.unconverged)
    return result


def as_array(leaf: PyTree) -> jax.Array:
    """An array that is not weakly typed, so that a result can be fed back without compiling."""
    if isinstance(leaf, jax.Array) and not leaf.weak_type:
        return leaf
    return jnp.asarray(leaf, jnp.result_type(leaf))


def count_rounds(stream: PyTree) -> int:
    """The length of the stream's leading axis, on which its leaves must agree."""
    if isinstance(stream, Generated):
        return stream.rounds
    shapes = {
        f"stream{jax.tree_util.keystr(path)}": jnp.shape(leaf)
        for path, leaf in jax.tree.leaves_with_path(stream)
    }
    lengths = {shape[:1] for shape in shapes.values()}
    if len(lengths) != 1 or lengths == {()}:
        shown = dict(list(shapes.items())[:10])
        raise ValueError(
            f"The stream's arrays need one leading axis of rounds, of equal length; got {shown}. "
            "For a loss that takes no data, pass jnp.arange(T)."
        )
    return lengths.pop()[0]


def make_game(
    opt: optax.GradientTransformation,
    loss_fn: LossFn,
    stream: PyTree,
    key: jax.Array | None,
    estimator: Estimator | None,
    metrics: Metrics | None,
) -> Game:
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
    return Game(opt, loss_fn, estimator, dict(metrics or {}), key, make_batch)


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


def rounds_played(state: PyTree) -> jax.Array:
    """The optimiser's outermost count, or zero if it keeps none."""
    counts = [
        (len(path), leaf)
        for path, leaf in jax.tree.leaves_with_path(state)
        if path and getattr(path[-1], "name", None) == "count"
    ]
    return jnp.max(min(counts, key=lambda count: count[0])[1]) if counts else jnp.int32(0)


def count_unconverged(state: PyTree) -> jax.Array:
    """The oracle calls so far that stopped short of their tolerance."""
    return sum((s.unconverged.sum(dtype=jnp.int32) for s in kernel_states(state)), jnp.int32(0))


def play_horizon(
    game: Game,
    params: PyTree,
    state: PyTree,
    stream: PyTree,
    first_round: jax.Array | None = None,
    stop: jax.Array | None = None,
    may_scale: bool = False,
) -> Result:
    """The scan under every runner: all the rounds of `stream`, or only the first `stop`.

    `may_scale` allows a `Scaled` iterate. That is quicker on a CPU, but has no reverse derivative,
    and its rounding depends on where a stream is cut.
    """
    state = jax.tree.map(jnp.asarray, state)
    length = count_rounds(stream)
    numbers = jnp.arange(length, dtype=jnp.int32)
    numbers += rounds_played(state) if first_round is None else first_round
    scaled = may_scale and Scaled.suits(game.opt, params, state)
    iterate = Scaled.of(params) if scaled else params
    start = Carry(iterate, track_gap(state) if game.metrics else state, jnp.int32(0))
    batches = None if isinstance(stream, Generated) else stream
    end, (losses, records) = scan(game.play, start, (numbers, batches), stop)

    rounds = length if stop is None else stop
    params = end.params.dense() if scaled else end.params
    finite = jnp.isfinite(max_magnitude(params))
    good_rounds = jnp.where(finite, end.good_rounds, jnp.minimum(end.good_rounds, rounds - 1))
    return Result(
        params,
        end.state,
        losses,
        jnp.where(good_rounds == rounds, -1, good_rounds),
        count_unconverged(end.state) - count_unconverged(state),
        records,
    )


_play_horizon = compiled(play_horizon)
