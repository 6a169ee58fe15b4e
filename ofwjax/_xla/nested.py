"""The rewrites, for a program that is called inside the user's own `jit` or `vmap`.

There it is not yet known for which platform the code will be lowered, nor whether it will be
batched or differentiated. So the program becomes one primitive, which is rewritten only when it is
lowered for a CPU. A `custom_jvp` around a `custom_vmap` cannot do this: JAX takes the first rule's
results to be batched along the same axes as the second's.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ofwjax._tree import is_key
from ofwjax._xla import jaxprs
from ofwjax._xla.jaxprs import ClosedJaxpr, Equation, as_function
from ofwjax._xla.lanes import choose_lanes, map_in_lanes


class _Forms(NamedTuple):
    """One program as it was traced, and as a CPU should run it."""

    plain: ClosedJaxpr
    on_cpu: ClosedJaxpr


def evaluate(rewrite: Callable[..., list[Any]], closed: ClosedJaxpr, *inputs: Any) -> list[Any]:
    """Evaluate a jaxpr; as `rewrite(closed, *inputs)` if it is lowered for a CPU."""
    return _primitive(rewrite).bind(*inputs, forms=_Forms(closed, _for_cpu(closed)))


@functools.cache
def _primitive(rewrite: Callable[..., list[Any]]) -> Any:
    def as_traced(*inputs: Any, forms: _Forms) -> list[Any]:
        return as_function(forms.plain)(*inputs)

    def rewritten(*inputs: Any, forms: _Forms) -> list[Any]:
        return rewrite(forms.on_cpu, *inputs)

    def batched(inputs: Any, axes: Any, *, forms: _Forms) -> Any:
        lockstep = jax.make_jaxpr(jax.vmap(as_function(forms.plain), tuple(axes)))(*inputs)
        size = lockstep.out_avals[0].shape[0]
        lanes = functools.partial(_in_lanes, forms.on_cpu, size, axes)
        on_cpu = jax.make_jaxpr(lanes)(*inputs) if size else lockstep
        outputs = program.bind(*inputs, forms=_Forms(lockstep, on_cpu))
        return outputs, [0] * len(outputs)

    program = Primitive("rewritten_on_cpu")
    program.multiple_results = True
    program.def_impl(as_traced)
    program.def_abstract_eval(lambda *_, forms: forms.plain.out_avals)
    mlir.register_lowering(program, mlir.lower_fun(as_traced))
    mlir.register_lowering(program, mlir.lower_fun(rewritten), platform="cpu")
    ad.primitive_jvps[program], batching.primitive_batchers[program] = _jvp, batched
    return program


def _jvp(primals: Any, tangents: Any, *, forms: _Forms) -> Any:
    varied = {k: tangent for k, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}

    def of_varied(values: dict[int, Any]) -> list[Any]:
        return as_function(forms.plain)(*(values.get(k, x) for k, x in enumerate(primals)))

    return jax.jvp(of_varied, [{k: primals[k] for k in varied}], [varied])


def _in_lanes(closed: ClosedJaxpr, size: int, axes: Any, *inputs: Any) -> list[Any]:
    """The jaxpr under `vmap`, for as many rows at a time as is quickest."""
    mapped = [axis is not None for axis in axes]

    def play(index: jax.Array) -> list[Any]:
        def row(x: jax.Array, axis: int | None) -> jax.Array:
            return x if axis is None else jax.lax.dynamic_index_in_dim(x, index, axis, False)

        return as_function(closed)(*map(row, inputs, axes, strict=True))

    lanes = choose_lanes(
        closed, same_draws=not any(map(is_key, itertools.compress(inputs, mapped)))
    )
    return map_in_lanes(play, jnp.arange(size, dtype=jnp.int32), lanes)


def _for_cpu(closed: ClosedJaxpr) -> ClosedJaxpr:
    """The jaxpr with the CPU's form of each computation that has one for each platform."""

    def apply(equation: Equation, *inputs: Any) -> list[Any]:
        if platforms := equation.params.get("branches_platforms"):
            branch = next(k for k, names in enumerate(platforms) if not names or "cpu" in names)
            return as_function(_for_cpu(equation.params["branches"][branch]))(*inputs[1:])
        if equation.primitive.name in jaxprs.BODIES:
            equation = jaxprs.with_body(equation, _for_cpu(jaxprs.body(equation)))
        return jaxprs.bind(equation, *inputs)

    if not any("branches_platforms" in equation.params for equation, _ in jaxprs.walk(closed.eqns)):
        return closed
    return jaxprs.retrace(closed, functools.partial(jaxprs.replay, closed, closed.eqns, apply))
