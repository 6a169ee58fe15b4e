"""A whole horizon as one compiled scan."""

from dataclasses import replace

import jax
import numpy as np
import optax
from jax.typing import ArrayLike

from ofwjax._checks import check_floating
from ofwjax._compile import compiled
from ofwjax._tree import PyTree, Scalar, as_array
from ofwjax.estimators import Estimator, LossFn
from ofwjax.metrics import Metrics
from ofwjax.runners.feedback import Hint, make_feedback
from ofwjax.runners.horizon import Result, play_horizon, report
from ofwjax.runners.host import to_device
from ofwjax.runners.numbering import choose_first_round, remember_first_round
from ofwjax.runners.rounds import OnlineProblem, count_rounds, make_problem
from ofwjax.runners.sparse import hold
from ofwjax.runners.vetting import find_fault, raise_for, spoil, starting_state


def run(
    opt: optax.GradientTransformation,
    loss_fn: LossFn,
    params: PyTree,
    stream: PyTree,
    *,
    state: PyTree = None,
    first_round: Scalar | None = None,
    key: jax.Array | None = None,
    estimator: Estimator | None = None,
    metrics: Metrics | None = None,
    delay: ArrayLike | None = None,
    hint: Hint | None = None,
    previous: bool = False,
) -> Result:
    """Play every round of `stream` with any optax optimiser, in one `lax.scan`.

    It compiles once for given shapes and for what the functions compute, and it works under `jit`,
    `vmap` and `grad`.

    Args:
        opt: The learner.
        loss_fn: `loss_fn(params, batch)` returns the round's loss.
        params: The first point to play. A matrix may be an `ofwjax.LowRank`, if there is no
            estimator.
        stream: A pytree of arrays with a leading axis of rounds; each slice is a `batch`. Or a
            `Generated` stream. It may hold sparse matrices (SciPy's, BCOO or BCSR), whose slices
            reach the loss as BCOOs.
        state: An earlier result's state, to continue from.
        first_round: The number of the stream's first round. By default it is the number of rounds
            that `state` has played; give it if the optimiser does not count them.
        key: The PRNG key of the estimator and of a generated stream. Each round folds in its
            number, so a run that is continued with the same key draws what an unbroken one does.
        estimator: Gives the learner an estimate of the gradient; see `ofwjax.estimators`.
        metrics: Functions of a round, by name, to record; see `ofwjax.metrics`.
        delay: Round t's gradient reaches the learner at the end of round `t + delay`. One whole
            number, or one for each round. The learner takes a step for each gradient that arrives.
        hint: `hint(params, batch)` guesses the next round's gradient. The optimiser gets it as the
            keyword `hint`, which `methods.Optimistic` reads.
        previous: If True, the loss is `loss_fn(params, batch, previous)`, and also sees the params
            of the round before. In the first round those are the start.

    Returns:
        A `Result`, with the final params and state, and each round's loss and metrics.

    Raises:
        ValueError: The params or the state are outside the domain, or a link of an optax chain
            negates the gradient before the Frank-Wolfe step or changes the step after it.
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
    feedback = make_feedback(loss_fn, delay, previous, hint, count_rounds(stream))
    problem = make_problem(opt, loss_fn, stream, key, estimator, metrics, feedback)
    check_floating(params, structured=estimator is None)
    params = jax.tree.map(as_array, params)
    first_round = choose_first_round(first_round, state, problem.is_random)
    problem = replace(problem, feedback=feedback.from_round(first_round, state))
    continued = np.bool_(state is not None)
    state = starting_state(opt, params, state)
    stream = to_device(hold(stream))
    result, fault = _play(problem, params, state, stream, first_round, continued)
    raise_for(fault)
    report(result.first_bad_round, result.unconverged)
    if problem.make_batch is not None:
        remember_first_round(result.losses, first_round)
    return result


@compiled
def _play(
    problem: OnlineProblem,
    params: PyTree,
    state: PyTree,
    stream: PyTree,
    first_round: Scalar,
    continued: Scalar,
) -> tuple[Result, jax.Array]:
    fault = find_fault(problem.opt, params, state, continued)
    state = spoil(state, fault)
    return play_horizon(problem, params, state, stream, first_round), fault
