"""Online Frank-Wolfe as a careful user would write it without ofwjax.

Every loop tracks `targets` under the loss |x - target|^2 + ridge |x|^2, from zero, and returns the
cumulative loss.
"""

import functools

import copt
import jax
import jax.numpy as jnp
import numba
import numpy as np
import scipy.linalg.blas
from scipy.linalg import get_blas_funcs
from scipy.sparse.linalg import svds


def numpy_l1(targets, radius, step_size):
    """In place, through BLAS."""
    x, residual, total = np.zeros_like(targets[0]), np.empty_like(targets[0]), 0.0
    dot, scal = get_blas_funcs(("dot", "scal"), (x,))
    iamax = getattr(scipy.linalg.blas, f"i{dot.typecode}amax")
    for target in targets:
        np.subtract(x, target, out=residual)
        total += dot(residual, residual)
        index = iamax(residual)
        scal(1 - step_size, x)
        x[index] -= step_size * radius if residual[index] > 0 else -step_size * radius
    return total


@numba.njit(fastmath=True)
def numba_l1_plain(targets, radius, step_size):
    """One pass for the loss and the largest entry, and one for the step."""
    x, keep = np.zeros_like(targets[0]), targets.dtype.type(1 - step_size)
    total, zero = 0.0, targets.dtype.type(0)
    for t in range(len(targets)):
        target, loss, largest, index = targets[t], zero, zero, 0
        for i in range(len(x)):
            residual = x[i] - target[i]
            loss += residual * residual
            if abs(residual) > largest:
                largest, index = abs(residual), i
        push = -step_size * radius if x[index] > target[index] else step_size * radius
        x *= keep
        x[index] += push
        total += loss
    return total


@functools.cache
def numba_l1(dtype):
    """A loop for this dtype. Every pass is vectorised, as magnitudes are compared by their bits."""
    real, whole = np.dtype(dtype).type, np.dtype(dtype.replace("float", "int")).type
    magnitude = np.iinfo(whole).max

    @numba.njit(fastmath=True)
    def loop(targets, radius, step_size):
        size, keep, total = targets.shape[1], real(1 - step_size), 0.0
        x, residual = np.zeros(size, real), np.empty(size, real)
        bits = residual.view(whole)
        for t in range(len(targets)):
            target, loss, largest, index = targets[t], real(0), whole(0), whole(size)
            for i in range(size):
                difference = x[i] - target[i]
                residual[i] = difference
                loss += difference * difference
                x[i] *= keep
            for i in range(size):
                largest = max(largest, whole(bits[i] & magnitude))
            for i in range(size):
                found = whole(bits[i] & magnitude) == largest
                index = min(index, whole(i) if found else whole(size))
            x[index] -= step_size * radius if residual[index] > 0 else -step_size * radius
            total += loss
        return total

    return loop


@functools.cache
def numba_l1_grid(dtype):
    """That loop for each of many step sizes, on every core."""
    loop = numba_l1(dtype)

    @numba.njit(parallel=True)
    def grid(targets, radius, step_sizes):
        total = 0.0
        for point in numba.prange(len(step_sizes)):
            total += loop(targets, radius, np.float64(step_sizes[point]))
        return total

    return grid


@numba.njit(fastmath=True)
def numba_descent(targets, scored, radius, step_size):
    """Projected descent on the L1 ball, whose loss is measured against the `scored` targets.

    Newton's method finds the projection's threshold, starting from that of the round before.
    """
    real = targets.dtype.type
    x, rate, threshold, total = np.zeros_like(targets[0]), real(2 * step_size), real(0), 0.0
    for t in range(len(targets)):
        target, truth, loss, last = targets[t], scored[t], real(0), np.int32(-1)
        for i in range(len(x)):
            loss += (x[i] - truth[i]) * (x[i] - truth[i])
            x[i] -= rate * (x[i] - target[i])
        for _ in range(50):
            mass, count = real(0), np.int32(0)
            for i in range(len(x)):
                above = abs(x[i]) > threshold
                mass += abs(x[i]) if above else real(0)
                count = np.int32(count + np.int32(above))
            if count == last:
                break
            threshold, last = real(max(mass - radius, 0) / max(count, 1)), count
        for i in range(len(x)):
            x[i] -= min(max(x[i], -threshold), threshold)
        total += loss
    return total


def scipy_nuclear(targets, radius, step_size, ridge=0.0, rho=None, fraction=1.0):
    """`svds` at a loose tolerance, and a rank-one BLAS update in place."""
    x = np.zeros(targets.shape[1:], np.result_type(targets.dtype, np.float32))
    gradient, average, total = np.empty_like(x), np.zeros_like(x), 0.0
    dot, scal, axpy, ger = get_blas_funcs(("dot", "scal", "axpy", "ger"), (x,))
    flat, flat_gradient, flat_average = x.ravel(), gradient.ravel(), average.ravel()
    rng = np.random.default_rng(0)
    for target in targets:
        np.subtract(x, target, out=gradient)
        total += dot(flat_gradient, flat_gradient)
        if ridge:
            total += ridge * dot(flat, flat)
            axpy(flat, flat_gradient, a=ridge)
        if fraction < 1:
            bits = rng.bit_generator.random_raw(x.size // 8 + 1).view(np.uint8)[: x.size]
            flat_gradient *= bits < round(256 * fraction)
        if rho is not None:
            scal(1 - rho, flat_average)
            axpy(flat_gradient, flat_average, a=rho / fraction)
        left, _, right = svds(gradient if rho is None else average, k=1, tol=0.1, rng=rng)
        scal(1 - step_size, flat)
        ger(-step_size * radius, right[0], left[:, 0], a=x.T, overwrite_a=True)
    return total


def copt_loop(targets, radius, step_size):
    """copt's oracles, which return the way to the vertex. Its solver itself is offline."""
    shape = targets.shape[1:]
    constraint = copt.constraint
    ball = constraint.L1Ball(radius) if len(shape) == 1 else constraint.TraceBall(radius, shape)
    x, total = np.zeros(targets[0].size, targets.dtype), 0.0
    for target in targets:
        residual = target.ravel() - x
        total += residual @ residual
        x += step_size * ball.lmo(residual, x)[0]
    return total


@functools.partial(jax.jit, static_argnums=0)
def jax_scan(step, targets, radius, step_size):
    def play(x, target):
        loss, gradient = jax.value_and_grad(lambda x: jnp.sum((x - target) ** 2))(x)
        return step(x, gradient, radius, step_size), loss

    return jax.lax.scan(play, jnp.zeros_like(targets[0]), targets)[1].sum()


def argmax_step(x, gradient, radius, step_size):
    index = jnp.argmax(jnp.abs(gradient))
    return ((1 - step_size) * x).at[index].add(-step_size * radius * jnp.sign(gradient[index]))


def svd_step(x, gradient, radius, step_size):
    left, _, right = jnp.linalg.svd(gradient, full_matrices=False)
    return (1 - step_size) * x - step_size * radius * jnp.outer(left[:, 0], right[0])
