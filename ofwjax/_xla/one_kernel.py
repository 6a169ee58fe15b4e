"""Ask XLA's CPU backend to compile a small loop into one kernel.

Otherwise each operation of a round is a task for a scheduler, which costs ten times the
arithmetic of a round on a hundred entries. From jax 0.11 on, XLA is left to decide.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from ofwjax._tree import is_key
from ofwjax._xla.jaxprs import LOOPS, ClosedJaxpr, Equation, walk
from ofwjax._xla.one_pass import BLOCK

_SMALL_REDUCTION = 4096  # from here on XLA hands a plain reduction to a library
_SMALL_ARRAY = 65_536  # from here on a second thread pays

# What the one-kernel emitter can compile. It fails on anything else.
_FREE = {*LOOPS, "broadcast_in_dim", "cond", "custom_jvp_call", "dynamic_update_slice", "jit"}
_REDUCING = {"argmax", "argmin", "dot_general", "reduce"} | {
    f"reduce_{name}" for name in ("and", "max", "min", "or", "sum")
}
_ELEMENTWISE = set(
    """abs add add_any and bitcast_convert_type clamp concatenate
    convert_element_type cos div dynamic_slice eq erf_inv exp expm1 gather ge gt integer_pow iota
    is_finite le log log1p logistic lt max min mul ne neg not optimization_barrier or pad
    platform_index pow random_bits random_fold_in random_seed random_split random_unwrap
    random_wrap rem reshape rsqrt select_n shift_left shift_right_logical sign sin slice split sqrt
    square squeeze stop_gradient sub tanh transpose unstack xor""".split()  # noqa: SIM905
)


def evaluate_as_one_kernel(closed: ClosedJaxpr) -> list[Any]:
    """Evaluate a jaxpr, marked as one kernel if it is a small loop of simple operations."""
    evaluate = partial(jax.core.eval_jaxpr, closed.jaxpr)
    equations = list(walk(closed.jaxpr)) if jax.__version_info__ < (0, 11) else []
    if any(looped for _, looped in equations) and all(_is_simple(*pair) for pair in equations):
        return _marked_call(evaluate, closed.consts)
    return evaluate(closed.consts)


def _marked_call(evaluate: Callable[[list], list], inputs: list) -> list:
    # The emitter aborts on an input that XLA has found to be unused, so the call also returns
    # each input. The barriers keep JAX from pruning those.
    def call(inputs: list) -> Any:
        return lax.optimization_barrier((jnp.int32(0), evaluate(inputs), inputs))

    handle, outputs, inputs = jax.jit(call)(inputs)
    handle = set_xla_metadata(handle, xla_cpu_small_call="true", inlineable="false")
    return lax.optimization_barrier((handle, outputs, inputs))[1]


def _is_simple(equation: Equation, looped: bool) -> bool:
    name = equation.primitive.name
    inputs: list[Any] = [variable.aval for variable in equation.invars]
    outputs: list[Any] = [variable.aval for variable in equation.outvars]
    if name not in _FREE | _REDUCING | _ELEMENTWISE:
        return False
    if not all(_is_native(array) for array in inputs + outputs):
        return False
    if name == "dot_general" and min(array.ndim for array in inputs) > 1:
        return False
    if name in _REDUCING:
        blockwise = name == "reduce" and len(outputs) > 1
        limit = _SMALL_ARRAY if blockwise else _SMALL_REDUCTION
        return all(math.prod(array.shape) < limit for array in inputs)
    sizes = (math.prod(array.shape) for array in outputs)
    return name in _FREE or not looped or all(size < _SMALL_ARRAY for size in sizes)


def _is_native(array: Any) -> bool:
    plain = (jnp.float32, jnp.float64, jnp.bool_, jnp.integer)
    return is_key(array) or any(jnp.issubdtype(array.dtype, kind) for kind in plain)
