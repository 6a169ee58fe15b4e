"""`run` and `update` on the L1 and nuclear balls, and on the paper's video loss."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ofwjax
from benchmarks import peers, problems
from benchmarks.harness import Case
from examples import video_loss
from ofwjax import methods, sets

# The shape, and the number of rounds.
HORIZONS = [
    ((10,), 100_000),
    ((110,), 20_000),
    ((950,), 10_000),
    ((30_000,), 2000),
    ((1_050_000,), 100),
    ((48, 52), 400),
    ((240, 320), 200),
    ((333, 281), 200),
    ((960, 1040), 60),
    ((1130, 870), 60),
]


def total_loss(opt, start, stream, loss_fn=problems.squared_error, **options):
    return np.sum(ofwjax.run(opt, loss_fn, start, stream, **options).losses, dtype=float)


def problem(shape, rounds, dtype):
    """The targets on the host and on the device, the domain, and the tuned loop for it."""
    if len(shape) == 1:
        targets, radius = problems.sparse_targets(shape[0], rounds, dtype)
        domain, tuned = sets.L1Ball(radius), ("NumPy", peers.numpy_l1)
    else:
        targets, radius = problems.low_rank_targets(shape, rounds, dtype)
        domain, tuned = sets.NuclearBall(radius), ("SciPy", peers.scipy_nuclear)
    with jax.enable_x64(dtype == "float64"):
        return (
            targets,
            jnp.asarray(targets).block_until_ready(),
            jnp.zeros(shape, dtype),
            domain,
            tuned,
        )


def describe(shape):
    return f"L1, n = {shape[0]:,}" if len(shape) == 1 else f"nuclear, {shape[0]} x {shape[1]}"


def horizon(shape, rounds, dtype="float32"):
    targets, stream, start, domain, (name, loop) = problem(shape, rounds, dtype)
    arguments = domain.radius, rounds**-0.5
    rivals = {name: partial(loop, targets, *arguments)}
    if len(shape) == 1:
        rivals["Numba"] = partial(peers.numba_l1(dtype), targets, *arguments)
        rivals["plain Numba"] = partial(peers.numba_l1_plain, targets, *arguments)
    if dtype == "float32":
        rivals["copt"] = partial(peers.copt_loop, targets, *arguments)
        if start.size < 500_000 or len(shape) == 1:
            step = peers.argmax_step if len(shape) == 1 else peers.svd_step
            rivals["JAX by hand"] = partial(peers.jax_scan, step, stream, *arguments)
    ours = partial(total_loss, ofwjax.ofw(domain, horizon=rounds), start, stream)
    if (still := np.sum(targets**2, dtype=float)) < 1.2 * loop(targets, *arguments):
        raise RuntimeError(f"On {describe(shape)}, standing still does nearly as well as learning.")
    name = f"run, {describe(shape)}"
    return Case(name, rounds, ours, rivals, dtype, input_bytes=start.nbytes, trivial=still)


def against_projection(shape, rounds):
    """The cost of a round only: projected descent is another method, with another loss."""
    _, stream, start, domain, _ = problem(shape, rounds, "float32")
    ours = partial(total_loss, ofwjax.ofw(domain, horizon=rounds), start, stream)
    rival = partial(total_loss, methods.projected_descent(domain, rounds**-0.5 / 2), start, stream)
    name = f"run against projection, {describe(shape)}"
    return Case(name, rounds, ours, {"projected_descent": rival}, repeats=3)


def own_loop(shape, rounds, dtype="float32"):
    """One jitted step for each round, called from Python."""
    targets, stream, start, domain, (name, loop) = problem(shape, rounds, dtype)
    with jax.enable_x64(dtype == "float64"):
        opt, batches = ofwjax.ofw(domain, horizon=rounds), list(stream)
    by_hand = peers.argmax_step if len(shape) == 1 else peers.svd_step

    def our_step(x, state, gradient):
        updates, state = opt.update(gradient, state, x)
        return optax.apply_updates(x, updates), state

    def their_step(x, state, gradient):
        return by_hand(x, gradient, domain.radius, rounds**-0.5), state

    @partial(jax.jit, static_argnums=0, donate_argnums=1)
    def play(step, carry, batch):
        x, state, total = carry
        loss, gradient = jax.value_and_grad(problems.squared_error)(x, batch)
        return *step(x, state, gradient), total + loss

    def drive(step, init):
        carry = jax.tree.map(jnp.copy, (start, init(start), jnp.zeros(())))
        for batch in batches:
            carry = play(step, carry, batch)
        return carry[-1]

    rivals = {name: partial(loop, targets, domain.radius, rounds**-0.5)}
    if start.size < 500_000 or len(shape) == 1:
        rivals["JAX by hand"] = partial(drive, their_step, lambda x: ())
    name, ours = f"update, {describe(shape)}", partial(drive, our_step, opt.init)
    return Case(name, rounds, ours, rivals, dtype=dtype, input_bytes=start.nbytes)


def video(folder):
    frames = video_loss.load(folder)
    stream, start = jnp.asarray(frames), jnp.zeros(frames.shape[1:])
    radius, rounds = video_loss.default_radius(frames), len(frames)
    loop = partial(peers.scipy_nuclear, frames, radius, rounds**-0.5, ridge=0.5)
    for fraction, rho in ((1.0, None), (0.25, rounds ** (-1 / 3))):
        opt, options = video_loss.learner(radius, rounds, fraction)
        ours = partial(total_loss, opt, start, stream, video_loss.loss, **options)
        rivals = {"SciPy": partial(loop, rho=rho, fraction=fraction)}
        yield Case(f"run, highway video loss, {fraction:.0%} of the gradient", rounds, ours, rivals)


def cases(options):
    if options.quick:
        yield from (horizon((110,), 2000), horizon((48, 52), 50), own_loop((48, 52), 50))
        yield against_projection((950,), 200)
        return
    for shape, rounds in HORIZONS:
        yield horizon(shape, rounds)
    for shape, rounds in HORIZONS[2::2]:
        yield horizon(shape, rounds, "float64")
    yield own_loop((240, 320), 50)
    for shape, rounds in ((950,), 2000), ((1_050_000,), 100), ((48, 52), 400), ((960, 1040), 60):
        yield own_loop(shape, rounds)
    yield own_loop((240, 320), 50, "float64")
    yield against_projection((950,), 10_000)
    yield against_projection((960, 1040), 20)
    if options.data:
        yield from video(options.data / "highway" / "input")
