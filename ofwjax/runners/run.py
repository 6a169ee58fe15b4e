"""A whole horizon as one compiled scan."""

import jax
import optax

from ofwjax._checks import check_floating
from ofwjax._compile import compiled, is_tuned
from ofwjax._tree import PyTree, as_array
from ofwjax.estimators import Estimator, LossFn
from ofwjax.metrics import Metrics
from ofwjax.runners.horizon import Result, play_horizon, report
from ofwjax.runners.host import to_device
from ofwjax.runners.rounds import count_rounds, make_game

_play_horizon = compiled(play_horizon)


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
            optimiser's count, so a run that is continued with the same key draws what an unbroken
            one does.
        estimator: Gives the learner an estimate of the gradient; see `ofwjax.estimators`.
        metrics: Functions of a round, by name, to record; see `ofwjax.metrics`.

    Raises:
        FloatingPointError: A round made the params non-finite. Under a JAX transformation, read
            `first_bad_round` instead.

    >>> import jax.numpy as jnp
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
