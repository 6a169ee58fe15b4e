"""`sweep` and `run_stream`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import ofwjax
from benchmarks import horizons, peers, problems
from benchmarks.harness import Case
from ofwjax import sets


def numpy_grid(targets, radius, steps):
    """The L1 loop, vectorised over the grid and in place."""
    x = np.zeros((len(steps), targets.shape[1]), targets.dtype)
    residual, sizes, points, total = x.copy(), x.copy(), np.arange(len(steps)), 0.0
    keep, push = (1 - steps)[:, None], steps * radius
    for target in targets:
        np.subtract(x, target, out=residual)
        total = total + np.vecdot(residual, residual)
        index = np.abs(residual, out=sizes).argmax(1)
        x *= keep
        x[points, index] -= push * np.sign(residual[points, index])
    return total.sum()


@partial(jax.jit, static_argnums=0)
def vmapped_scan(step, stream, radius, steps):
    return jax.vmap(partial(peers.jax_scan, step, stream, radius))(steps).sum()


def grid(shape, rounds, points, dtype="float32"):
    targets, stream, start, domain, (name, loop) = horizons.problem(shape, rounds, dtype)
    steps, make_opt = np.geomspace(0.003, 0.3, points, dtype=dtype), partial(ofwjax.ofw, domain)

    def ours():
        arguments = make_opt, problems.squared_error, start, stream, {"step_size": steps}
        return np.sum(np.asarray(ofwjax.sweep(*arguments, progress=False).total_loss))

    def one_by_one():
        return sum(loop(targets, domain.radius, float(step)) for step in steps)

    vector = len(shape) == 1
    step = peers.argmax_step if vector else peers.svd_step
    rivals = {
        name: partial(numpy_grid, targets, domain.radius, steps) if vector else one_by_one,
        "vmap of scan": partial(vmapped_scan, step, stream, domain.radius, steps),
    }
    if vector:
        rivals["Numba"] = partial(peers.numba_l1_grid(dtype), targets, domain.radius, steps)
    still = points * np.sum(targets**2, dtype=float)
    name = f"sweep, {points} points, {horizons.describe(shape)}"
    return Case(name, rounds * points, ours, rivals, dtype, repeats=3, trivial=still)


def huge_grid(points=10_000, rounds=10_000, size=100):
    """Summaries only, on a stream that is never stored."""

    def make_batch(key, t):
        return 0.1 * jax.random.normal(key, (size,)) + jnp.sin(t / 1000) * jnp.eye(1, size)[0]

    side = int(points**0.5)
    values = {"step_size": np.geomspace(1e-3, 0.5, side), "rho": np.geomspace(0.01, 1, side)}
    sweep = partial(
        ofwjax.sweep,
        partial(ofwjax.ofw_inexact, sets.L1Ball()),
        problems.squared_error,
        jnp.zeros(size),
        ofwjax.Generated(make_batch, rounds),
        values,
        key=jax.random.key(0),
        curves=False,
        progress=False,
    )
    name = f"sweep, {points:,} points x {rounds:,} generated rounds, L1, n = {size}"
    return Case(name, points * rounds, lambda: sweep().total_loss.min(), repeats=1)


def streamed(shape, rounds, chunk, dtype="float32"):
    """NumPy data in chunks or single rounds, beside `run` on all of it."""
    targets, stream, start, domain, _ = horizons.problem(shape, rounds, dtype)
    opt = ofwjax.ofw(domain, horizon=rounds)

    def ours():
        items = (targets[i : i + chunk] for i in range(0, rounds, chunk)) if chunk else targets
        result = ofwjax.run_stream(opt, problems.squared_error, start, items, chunked=bool(chunk))
        return np.sum(np.asarray(result.losses), dtype=float)

    name = f"run_stream, {f'chunks of {chunk:,}' if chunk else 'single rounds'}, "
    rivals = {"run": partial(horizons.total_loss, opt, start, targets)}
    rivals["run, its data on the device already"] = partial(horizons.total_loss, opt, start, stream)
    name += horizons.describe(shape)
    return Case(name, rounds, ours, rivals, dtype, input_bytes=start.nbytes, repeats=3)


def cases(options):
    if options.quick:
        yield from (grid((110,), 400, 24), streamed((110,), 10_000, 4096), huge_grid(16, 100))
        return
    yield grid((110,), 4000, 250)
    yield grid((950,), 1000, 250)
    yield grid((110,), 4000, 250, "float64")
    yield grid((30_000,), 300, 24)
    yield grid((48, 52), 100, 24)
    yield huge_grid()
    yield streamed((950,), 100_000, 4096)
    yield streamed((110,), 500_000, 32_768)
    yield streamed((110,), 500_000, 32_768, "float64")
    yield streamed((240, 320), 1000, 0)
