"""How much a problem changes. Each measure is cumulative, with a zero for the first round."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.typing import DTypeLike

from ofwjax._checks import check_count
from ofwjax._compile import compiled
from ofwjax._scan import scan
from ofwjax._tree import PyTree, Scalar, as_array, is_traced, widen
from ofwjax.estimators import Estimator, LossFn
from ofwjax.linalg.products import absolute_inner, inner
from ofwjax.linalg.trees import toward, tree_norm
from ofwjax.regret.losses import Batches, Linearisation, Losses, prepare, real_dtype
from ofwjax.regret.rounding import rounding_error
from ofwjax.regret.solver import random_vertex, start_and_extent
from ofwjax.runners.rounds import Carry, OnlineProblem, make_problem
from ofwjax.sets import Domain, Set


def loss_variation(
    loss_fn: LossFn,
    domain: Domain,
    params: PyTree,
    stream: PyTree,
    *,
    key: jax.Array | None = None,
    first_round: Scalar = 0,
) -> jax.Array:
    """The function variation V_T: the sum of `sup over the domain of |F_t(x) - F_(t-1)(x)|`.

    It is exact, and needs consecutive losses to differ by an affine function, as linear losses do,
    and quadratics that share their curvature. The arguments are those of `dynamic`.

    Returns:
        The sum up to each round, with a zero for the first.

    Raises:
        ValueError: A difference is not affine at the points tried, so use `loss_variation_lower`.
            Under a JAX transformation the result is NaN from that round on.

    >>> from ofwjax import sets
    >>> costs = jnp.array([[1.0, 0.0], [1.0, 2.0], [-2.0, 2.0]])
    >>> loss_variation(jnp.vdot, sets.L1Ball(1.0), jnp.zeros(2), costs)
    Array([0., 2., 5.], dtype=float32)
    """
    variation = _variation(
        Losses(stream, key, first_round, loss_fn), *prepare(domain, params), None
    )
    if not is_traced(variation) and (unknown := np.isnan(np.asarray(variation))).any():
        raise ValueError(
            f"The loss of round {unknown.argmax()} (counted from 0) does not differ from the one "
            "before by a finite, affine function, so V_T has no closed form. "
            "ofwjax.regret.loss_variation_lower estimates it from below."
        )
    return variation


def loss_variation_lower(
    loss_fn: LossFn,
    domain: Domain,
    params: PyTree,
    stream: PyTree,
    *,
    steps: int = 16,
    key: jax.Array | None = None,
    first_round: Scalar = 0,
) -> jax.Array:
    """A lower estimate of V_T, for any losses. A regret bound built on it may not hold.

    A difference of convex losses is neither convex nor concave, so its supremum is intractable.
    This takes the largest change met in `steps` Frank-Wolfe steps of ascent and as many of descent.
    The other arguments are those of `dynamic`.

    Returns:
        The estimate up to each round, with a zero for the first.
    """
    rounds = Losses(stream, key, first_round, loss_fn)
    return _variation(rounds, *prepare(domain, params), check_count("steps", steps))


@compiled
def _variation(rounds: Losses, domain: Set, params: PyTree, steps: int | None) -> jax.Array:
    x0, _ = start_and_extent(domain, params)
    vertices = [random_vertex(domain, params, 1, sign) for sign in (1, -1)]
    error = rounding_error(params, rounds.width(params)) if rounds.rounds else 0.0

    def change_in_round(t: jax.Array) -> jax.Array:
        batches = rounds.batch(t), rounds.batch(t - 1)

        def change(x: PyTree) -> Linearisation:
            now, before = (rounds.linearise(x, batch) for batch in batches)
            size = sum(f.magnitude + absolute_inner(f.gradient, x) for f in (now, before))
            return optax.tree.sub(now, before)._replace(magnitude=size)

        if steps is None:
            return _affine_supremum(change, domain, x0, vertices, error)
        return _local_supremum(change, domain, x0, steps)

    return _cumulative(change_in_round, rounds.rounds, real_dtype(params))


def _cumulative(term: Callable[[jax.Array], jax.Array], rounds: int, dtype: DTypeLike) -> jax.Array:
    """Zero, then the running sums of `term(t)` from t = 1."""
    if rounds < 2:
        return jnp.zeros(rounds, dtype)
    _, terms = scan(lambda _, t: (None, term(t)), None, jnp.arange(1, rounds, dtype=jnp.int32))
    return jnp.pad(jnp.cumsum(terms), (1, 0))


def _affine_supremum(
    change: Callable[[PyTree], Linearisation],
    domain: Set,
    x0: PyTree,
    vertices: list[PyTree],
    error: float,
) -> jax.Array:
    """The largest magnitude of an affine function, or NaN if a test point shows curvature."""
    value, gradient, size = change(x0)
    gradients = gradient, jax.tree.map(jnp.negative, gradient)
    offset = value - inner(gradient, x0)
    fall, rise = (-domain.min_linear(direction)[0] for direction in gradients)

    def is_curved_at(x: PyTree) -> jax.Array:
        there = change(x)
        residual = jnp.abs(there.value - offset - inner(gradient, x))
        return ~(residual <= 4 * error * (size + there.magnitude))

    points = [*vertices, *map(domain.lmo, gradients)]
    curved = lax.map(is_curved_at, jax.tree.map(lambda *leaves: jnp.stack(leaves), *points)).any()
    return jnp.where(curved, jnp.nan, jnp.maximum(offset + rise, fall - offset))


def _local_supremum(
    change: Callable[[PyTree], Linearisation], domain: Set, x0: PyTree, steps: int
) -> jax.Array:
    """The largest magnitude of `change` along Frank-Wolfe ascent and descent from x0."""

    def step(k: jax.Array, carry: tuple[PyTree, jax.Array]) -> tuple[PyTree, jax.Array]:
        x, largest = carry
        value, gradient, _ = change(x)
        downhill, k = jnp.divmod(k, steps + 1)
        vertex = domain.lmo(jax.tree.map(lambda g: jnp.where(downhill, g, -g), gradient))
        x = toward(x, vertex, 2 / (k.astype(float) + 2))
        x = jax.tree.map(lambda x, x0: jnp.where(k == steps, x0, x), x, x0)
        return x, jnp.fmax(largest, jnp.abs(value))

    return lax.fori_loop(0, 2 * steps + 2, step, (x0, jnp.full((), jnp.nan, real_dtype(x0))))[1]


def gradient_variation(
    opt: optax.GradientTransformation,
    loss_fn: LossFn,
    params: PyTree,
    stream: PyTree,
    *,
    key: jax.Array | None = None,
    estimator: Estimator | None = None,
) -> jax.Array:
    """The gradient variation D_T: the sum of `|grad F_t(x_t) - grad F_(t-1)(x_(t-1))|^2`.

    It runs the learner as `run` does, with the same arguments, so the iterates need not be stored.
    The gradients are the true ones even if the learner sees estimates.

    Returns:
        The sum up to each round, with a zero for the first.

    >>> from ofwjax import ofw, sets
    >>> costs = jnp.array([[1.0, 0.0], [1.0, 2.0], [-2.0, 2.0]])
    >>> gradient_variation(ofw(sets.L1Ball(1.0), 0.5), jnp.vdot, jnp.zeros(2), costs)
    Array([ 0.,  4., 13.], dtype=float32)
    """
    rounds = Losses(stream, key, 0, loss_fn)
    problem = make_problem(opt, loss_fn, stream, key, estimator, None)
    params = jax.tree.map(as_array, params)
    variation = _gradient_variation(problem, rounds, params, opt.init(params))
    if not is_traced(variation) and (bad := ~np.isfinite(np.asarray(variation))).any():
        raise FloatingPointError(
            f"The gradient variation is not finite from round {bad.argmax()} (counted from 0). "
            "Check the batches and the learner up to there with ofwjax.run."
        )
    return variation


@compiled
def _gradient_variation(
    problem: OnlineProblem, rounds: Losses, params: PyTree, state: PyTree
) -> jax.Array:
    def play(carry: tuple[Carry, PyTree], t: jax.Array) -> tuple[tuple[Carry, PyTree], jax.Array]:
        learner, before = carry
        batch = rounds.batch(t)
        gradient = rounds.linearise(widen(learner.params), batch).gradient
        jump = optax.tree.sub(gradient, before)
        return (problem.step(learner, (t, batch))[0], gradient), inner(jump, jump) * jnp.where(
            t > 0, 1, 0
        )

    if not rounds.rounds:
        return jnp.zeros(0, real_dtype(widen(params)))
    learner = Carry(params, jax.tree.map(jnp.asarray, state), jnp.int32(0))
    start = learner, jax.tree.map(jnp.zeros_like, widen(params))
    return jnp.cumsum(scan(play, start, jnp.arange(rounds.rounds, dtype=jnp.int32))[1])


def path_length(
    points: Callable[[PyTree], PyTree] | PyTree,
    stream: PyTree = None,
    *,
    key: jax.Array | None = None,
    first_round: Scalar = 0,
) -> jax.Array:
    """The sum of the Euclidean distances between consecutive comparators.

    Args:
        points: A pytree with a leading axis of rounds; or a function of the batch, with `stream`.
        stream: The stream, if `points` is a function.
        key: The key that `run` was given, if the stream is generated.
        first_round: The number of a generated stream's first round.

    Returns:
        The sum up to each round, with a zero for the first.

    >>> path_length(jnp.array([[0.0, 0.0], [3.0, 4.0], [3.0, 5.0]]))
    Array([0., 5., 6.], dtype=float32)
    """
    if callable(points) == (stream is None):
        raise TypeError("Give either the points alone, or a function of the batch and the stream.")
    point_of, stream = (points, stream) if callable(points) else (widen, points)
    return _path_length(Batches(stream, key, first_round), point_of)


@compiled
def _path_length(rounds: Batches, point_of: Callable[[PyTree], PyTree]) -> jax.Array:
    def distance(t: jax.Array) -> jax.Array:
        return tree_norm(optax.tree.sub(*(widen(point_of(rounds.batch(s))) for s in (t, t - 1))))

    return _cumulative(distance, rounds.rounds, float)
