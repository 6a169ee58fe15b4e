"""Ask XLA's CPU backend to compile a small loop into one kernel.

Otherwise each operation of a round is a task for a scheduler, which costs ten times the
arithmetic of a round on a hundred entries. From jax 0.11 on, XLA is left to decide.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from ofwjax._tree import is_key

if TYPE_CHECKING:
    from jax.extend.core import Jaxpr, JaxprEqn

R = TypeVar("R")

_SMALL_REDUCTION = 4096  # from here on XLA hands a reduction to a library
_SMALL_ARRAY = 65_536  # from here on a second thread pays

# What the one-kernel emitter can compile. It fails on anything else.
_LOOPS = {"scan", "while"}
_FREE = {*_LOOPS, "broadcast_in_dim", "cond", "custom_jvp_call", "dynamic_update_slice", "jit"}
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


def call_as_one_kernel(function: Callable[[], R]) -> R:
    """`function()`, marked as one kernel if it is a small loop of simple operations.

    The caller's trace must be compiled as it stands: a later `vmap` would change the operations.
    """
    if jax.__version_info__ >= (0, 11) or jax.device_count() > 1:
        return function()
    closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    evaluate = partial(jax.core.eval_jaxpr, closed.jaxpr)
    equations = list(walk(closed.jaxpr))
    if any(looped for _, looped in equations) and all(_is_simple(*pair) for pair in equations):
        leaves = _marked_call(evaluate, closed.consts)
    else:
        leaves = evaluate(closed.consts)
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def _marked_call(evaluate: Callable[[list], list], inputs: list) -> list:
    # The emitter aborts on an input that XLA has found to be unused, so the call also returns
    # each input. The barriers keep JAX from pruning those.
    def call(inputs: list) -> Any:
        return lax.optimization_barrier((jnp.int32(0), evaluate(inputs), inputs))

    handle, outputs, inputs = jax.jit(call)(inputs)
    handle = set_xla_metadata(handle, xla_cpu_small_call="true", inlineable="false")
    return lax.optimization_barrier((handle, outputs, inputs))[1]


def walk(jaxpr: "Jaxpr", looped: bool = False) -> Iterator[tuple["JaxprEqn", bool]]:
    """Every equation, and whether it is inside a loop."""
    from jax.extend.core import jaxprs_in_params

    for equation in jaxpr.eqns:
        yield equation, looped
        for inner in jaxprs_in_params(equation.params):
            yield from walk(inner, looped or equation.primitive.name in _LOOPS)


def _is_simple(equation: "JaxprEqn", looped: bool) -> bool:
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
        return all(math.prod(array.shape) < _SMALL_REDUCTION for array in inputs)
    sizes = (math.prod(array.shape) for array in outputs)
    return name in _FREE or not looped or all(size < _SMALL_ARRAY for size in sizes)


def _is_native(array: Any) -> bool:
    plain = (jnp.float32, jnp.float64, jnp.bool_, jnp.integer)
    return is_key(array) or any(jnp.issubdtype(array.dtype, kind) for kind in plain)
