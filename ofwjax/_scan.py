"""`lax.scan`, arranged so that XLA's CPU backend compiles a small loop into one kernel.

Otherwise each operation of a round is a task for a scheduler, which costs ten times the
arithmetic of a round on a hundred entries.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, jaxprs_in_params

from ofwjax._compile import is_outermost
from ofwjax._tree import PyTree

_SMALL_SLICE = 16_384
_SMALL_REDUCTION = 4096  # from here on XLA hands a reduction to a library
_SMALL_ARRAY = 65_536

# What the one-kernel emitter of jax 0.10 can compile. It fails on anything else.
_REDUCTIONS = frozenset(
    "argmax argmin reduce reduce_and reduce_max reduce_min reduce_or reduce_sum".split()  # noqa: SIM905
)
_SIMPLE = _REDUCTIONS | frozenset(
    """abs add add_any and bitcast_convert_type broadcast_in_dim clamp concatenate cond
    convert_element_type cos custom_jvp_call div dot_general dynamic_slice dynamic_update_slice eq
    exp expm1 gather ge gt integer_pow iota is_finite jit le log log1p logistic lt max min mul ne
    neg not optimization_barrier or pad platform_index pow reshape rsqrt scan select_n shift_left
    shift_right_logical sign sin slice split sqrt square squeeze stop_gradient sub tanh transpose
    while xor""".split()  # noqa: SIM905
)


def scan(body: Callable[[Any, Any], tuple[Any, Any]], init: PyTree, xs: PyTree) -> tuple[Any, Any]:
    """`lax.scan(body, init, xs)`. Call it outside any `vmap` of this library's own."""

    @jax.jit
    def step(carry: PyTree, x: PyTree) -> tuple[Any, Any]:
        # Two operations that each read the whole stream look like work for two threads.
        return body(carry, jax.tree.map(_copy_if_small, x))

    loop = jax.jit(lambda init, xs: lax.scan(step, init, xs))
    # Later versions of jax merge small loops by themselves.
    must_ask = jax.__version_info__ < (0, 11) and is_outermost() and jax.device_count() == 1
    first = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), xs)
    if not (must_ask and _is_simple(step.trace(init, first).jaxpr.jaxpr)):
        return loop(init, xs)
    (head, *rest), structure = jax.tree.flatten(loop(init, xs))
    head = set_xla_metadata(head, xla_cpu_small_call="true", inlineable="false")
    return jax.tree.unflatten(structure, [head, *rest])


def _copy_if_small(x: jax.Array) -> jax.Array:
    return lax.optimization_barrier(x) if x.size <= _SMALL_SLICE else x


def _is_simple(jaxpr: Jaxpr) -> bool:
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        arrays: list[Any] = [v.aval for v in (*equation.invars, *equation.outvars)]
        limit = _SMALL_REDUCTION if name in _REDUCTIONS | {"dot_general"} else _SMALL_ARRAY
        if (
            name not in _SIMPLE
            or any(math.prod(a.shape) >= limit or not _is_native(a.dtype) for a in arrays)
            or (name == "dot_general" and min(a.ndim for a in arrays[:2]) > 1)
            or not all(map(_is_simple, jaxprs_in_params(equation.params)))
        ):
            return False
    return True


def _is_native(dtype: Any) -> bool:
    return dtype in (jnp.float32, jnp.float64, jnp.bool_) or jnp.issubdtype(dtype, jnp.integer)
