"""The top eigenspace of a small positive semidefinite matrix, by squaring it again and again.

After k squarings, an eigenvalue that is short of the top by the share e has lost the factor
exp(-e 2^k). So a dozen products do for any spectrum, with no random start and no test.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from ofwjax._xla import on_cpu
from ofwjax.linalg.products import dot, matmul
from ofwjax.linalg.reductions import unit


def high_power(matrix: jax.Array, tolerance: float) -> jax.Array:
    """A multiple of a power of the matrix, in which only eigenvalues near the top are left.

    The column with the largest diagonal entry is a top eigenvector, to the relative `tolerance`
    in its value. The matrix must be of moderate scale.
    """
    eps = float(jnp.finfo(matrix.dtype).eps)
    tolerance = max(tolerance, eps)
    squarings = math.ceil(math.log2(math.log(2 * len(matrix) / tolerance) / tolerance))
    power = unit(matrix)
    if not on_cpu():  # there a test would cost a round trip to the host, and a norm two kernels
        for k in range(1, squarings + 1):
            power = matmul(power, power) if k % 3 else unit(matmul(power, power))
        return unit(power)

    def square(loop: tuple) -> tuple:
        power, _, count = loop
        power = matmul(power, power)
        return unit(power), 1 - dot(power, power), count + 1  # zero only at rank one

    start = power, jnp.ones((), power.real.dtype), jnp.int32(0)
    return lax.while_loop(lambda s: (s[1] > 16 * eps) & (s[2] < squarings), square, start)[0]
