"""Regret intervals beside tuned NumPy loops, and the comparison methods beside their peers."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.linalg import eigh

import ofwjax
from benchmarks import peers
from benchmarks.harness import Case
from benchmarks.horizons import describe, problem, total_loss
from benchmarks.problems import squared_error
from ofwjax import methods, regret

TOLERANCE = 0.01


def onto_l1(y, radius):
    """Michelot's method, which is faster than sorting."""
    kept = np.abs(y)
    if kept.sum() <= radius:
        return y
    while True:
        threshold = (kept.sum() - radius) / kept.size
        fewer = kept[kept > threshold]
        if fewer.size == kept.size:
            return y - y.clip(-threshold, threshold)
        kept = fewer


def numpy_project(y, radius):
    if y.ndim == 1:
        return onto_l1(y, radius)
    left, values, right = np.linalg.svd(y, full_matrices=False)
    values = onto_l1(values, radius)
    rank = np.count_nonzero(values)
    return left[:, :rank] * values[:rank] @ right[:rank]


def dual_norm(g):
    if g.ndim == 1:
        return np.abs(g).max()
    gram = g @ g.T if len(g) < len(g.T) else g.T @ g
    top = [len(gram) - 1] * 2
    try:
        return eigh(gram, eigvals_only=True, subset_by_index=top, check_finite=False)[0] ** 0.5
    except np.linalg.LinAlgError:  # LAPACK cannot always pick one of several equal eigenvalues
        return np.linalg.eigvalsh(gram)[-1] ** 0.5


def numpy_bracket(value_and_grad, x, length, radius, suffered):
    """Projected Barzilai-Borwein steps, until the Frank-Wolfe gap is within the tolerance."""
    before = None
    for _ in range(100):
        value, g = value_and_grad(x)
        gap = np.vdot(g, x) + radius * dual_norm(g)
        if gap <= TOLERANCE * abs(suffered - value):
            break
        if before is not None and (curvature := np.vdot(g - before[1], x - before[0])) > 0:
            length = np.vdot(x - before[0], x - before[0]) / curvature
        before, x = (x, g), numpy_project(x - length * g, radius)
    return x, length, value - gap


def numpy_squared_error(targets, x):
    residual = x - targets
    return np.vdot(residual, residual), 2 * residual


def numpy_dynamic(losses, targets, radius):
    x, length, upper = np.zeros_like(targets[0]), 1.0, 0.0
    for loss, target in zip(losses, targets, strict=True):
        objective = partial(numpy_squared_error, target)
        x, length, least = numpy_bracket(objective, x, length, radius, loss)
        upper += float(loss - least)
    return upper


def numpy_static(losses, targets, radius):
    chunks = np.array_split(targets, min(len(targets), 1 + targets.size // 2**17))

    def objective(x):
        value, gradient = 0.0, np.zeros_like(x)
        for chunk in chunks:
            residuals = x - chunk
            value += float(np.vdot(residuals, residuals))
            gradient += residuals.sum(axis=0)
        return value, 2 * gradient

    suffered = losses.sum(dtype=float)
    x, _, least = numpy_bracket(objective, np.zeros_like(targets[0]), 1.0, radius, suffered)
    curve = np.cumsum(
        losses - np.concatenate([((x - c) ** 2).reshape(len(c), -1).sum(1) for c in chunks])
    )
    return max(curve[-1], suffered - least)


def interval(measure, loop, shape, rounds, dtype="float32"):
    """The figure of quality is the interval's upper end."""
    targets, stream, start, domain, _ = problem(shape, rounds, dtype)
    with jax.enable_x64(dtype == "float64"):
        losses = ofwjax.run(ofwjax.ofw(domain, horizon=rounds), squared_error, start, stream).losses

    def ours():
        return np.asarray(measure(losses, squared_error, domain, start, stream).upper)[-1]

    rivals = {"NumPy": partial(loop, np.asarray(losses), targets, domain.radius)}
    name = f"regret.{measure.__name__}, {describe(shape)}"
    return Case(name, rounds, ours, rivals, dtype, TOLERANCE, start.nbytes, repeats=3)


def numpy_descent(targets, scored, radius, step_size):
    """Projected descent, whose loss is measured against the `scored` targets."""
    x, total, step_size = np.zeros_like(targets[0]), 0.0, float(step_size)
    for t, target in enumerate(targets):
        value, g = numpy_squared_error(target, x)
        if scored is not targets:
            value, _ = numpy_squared_error(scored[t], x)
        x, total = numpy_project(x - step_size * g, radius), total + float(value)
    return total


@jax.jit
def optax_descent(stream, radius, step_size):
    def play(x, target):
        value, g = jax.value_and_grad(squared_error)(x, target)
        if x.ndim == 1:
            return optax.projections.projection_l1_ball(x - step_size * g, radius), value
        left, values, right = jnp.linalg.svd(x - step_size * g, full_matrices=False)
        return left * optax.projections.projection_l1_ball(values, radius) @ right, value

    return jax.lax.scan(play, jnp.zeros_like(stream[0]), stream)[1].sum()


def descent(shape, rounds):
    targets, stream, start, domain, _ = problem(shape, rounds, "float32")
    arguments = domain.radius, rounds**-0.5
    ours = partial(total_loss, methods.projected_descent(domain, rounds**-0.5), start, stream)
    rivals = {
        "NumPy": partial(numpy_descent, targets, targets, *arguments),
        "optax.projections": partial(optax_descent, stream, *arguments),
    }
    if len(shape) == 1:
        rivals["Numba"] = partial(peers.numba_descent, targets, targets, *arguments)
    return Case(f"projected_descent, {describe(shape)}", rounds, ours, rivals, repeats=3)


def numpy_conditional_gradient(targets, radius, bound):
    x, gradients, total = np.zeros_like(targets[0]), np.zeros_like(targets[0]), 0.0
    eta = radius / (bound * len(targets) ** 0.75)
    for t, target in enumerate(targets, 1):
        value, g = numpy_squared_error(target, x)
        direction = eta * gradients + 2 * x
        index, step_size = np.abs(direction).argmax(), min(1, 2 / t**0.5)
        x *= 1 - step_size
        x[index] -= step_size * radius * np.sign(direction[index])
        gradients += g
        total += float(value)
    return total


def numpy_meta(targets, radius, learners):
    """Meta-Frank-Wolfe from zero, following the leader, with all of its learners in one array."""
    linear_losses, each = np.zeros((learners, targets.shape[1]), targets.dtype), np.arange(learners)
    weights = np.tri(learners + 1, learners, -1, targets.dtype)
    weights /= np.arange(3, learners + 4, dtype=targets.dtype)[:, None]
    total = 0.0
    for target in targets:
        indices, vertices = np.abs(linear_losses).argmax(axis=1), np.zeros_like(linear_losses)
        vertices[each, indices] = -radius * np.sign(linear_losses[each, indices])
        residuals = weights @ vertices - target
        linear_losses += 2 * residuals[:-1]
        total += float(residuals[-1] @ residuals[-1])
    return total


def projection_free(size, rounds):
    targets, stream, start, domain, _ = problem((size,), rounds, "float32")
    for name, opt, loop in (
        (
            "online_conditional_gradient",
            methods.online_conditional_gradient(domain, 2.0, rounds),
            partial(numpy_conditional_gradient, targets, domain.radius, 2.0),
        ),
        (
            "meta_fw, 16 learners",
            methods.meta_fw(domain, 16, perturbation=0.0),
            partial(numpy_meta, targets, domain.radius, 16),
        ),
    ):
        ours = partial(total_loss, opt, start, stream)
        yield Case(f"{name}, {describe((size,))}", rounds, ours, {"NumPy": loop}, repeats=3)


def cases(options):
    yield interval(regret.dynamic, numpy_dynamic, (110,), 2000)
    yield descent((950,), 200 if options.quick else 5000)
    if options.quick:
        return
    yield interval(regret.dynamic, numpy_dynamic, (110,), 2000, "float64")
    yield interval(regret.dynamic, numpy_dynamic, (100_000,), 100)
    yield interval(regret.dynamic, numpy_dynamic, (120, 160), 40)
    yield interval(regret.static, numpy_static, (110,), 20_000)
    yield interval(regret.static, numpy_static, (100_000,), 200)
    yield descent((100_000,), 30)
    yield descent((240, 320), 20)
    yield from projection_free(950, 2000)
