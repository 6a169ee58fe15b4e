"""Reading and replaying jaxprs."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend import core

# JAX's own classes for these differ from version to version.
type Jaxpr = Any
type ClosedJaxpr = Any
type Equation = Any

BODIES = {"scan": "jaxpr", "while": "body_jaxpr", "jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}
LOOPS = {"scan", "while"}


def walk(equations: Iterable[Equation], looped: bool = False) -> Iterator[tuple[Equation, bool]]:
    """Every equation, and whether it is inside a loop."""
    for equation in equations:
        yield equation, looped
        for inner in core.jaxprs_in_params(equation.params):
            yield from walk(inner.eqns, looped or equation.primitive.name in LOOPS)


def body(equation: Equation) -> ClosedJaxpr:
    """What a loop repeats, or a call calls."""
    return equation.params[BODIES[equation.primitive.name]]


def with_body(equation: Equation, closed: ClosedJaxpr) -> Equation:
    """The same loop or call, of another body."""
    return equation.replace(params=equation.params | {BODIES[equation.primitive.name]: closed})


def is_literal(atom: Any) -> bool:
    """Whether an operand is a number that is written into the jaxpr."""
    return hasattr(atom, "val")


def variables(atoms: Iterable[Any]) -> list[Any]:
    """The atoms that are not literals."""
    return [atom for atom in atoms if not is_literal(atom)]


def repeats(equation: Equation) -> bool:
    """Whether it is a loop, and not an `only_if`, which runs once at most."""
    if equation.primitive.name != "while":
        return equation.primitive.name in LOOPS
    return bool(equation.params["cond_jaxpr"].eqns or variables(body(equation).jaxpr.outvars[:1]))


def needed(jaxpr: Jaxpr) -> list[Equation]:
    """The equations that the outputs depend on."""
    wanted, kept = set(variables(jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if wanted.intersection(equation.outvars):
            wanted.update(variables(equation.invars))
            kept.append(equation)
    return kept[::-1]


def bind(equation: Equation, *inputs: Any) -> list[Any]:
    """Apply an equation's primitive to new inputs."""
    primitive = equation.primitive
    with equation.ctx.manager:
        outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return outputs if primitive.multiple_results else [outputs]


def remembering(apply: Callable[..., list]) -> Callable[..., list]:
    """`apply`, but an equation that repeats an earlier one gets the same outputs."""
    seen: dict[Any, tuple[tuple, list]] = {}

    def once(equation: Equation, *inputs: Any) -> list:
        pairs = zip(equation.invars, inputs, strict=True)
        names = tuple(
            (v.aval, np.asarray(x).tobytes() if is_literal(v) else id(x)) for v, x in pairs
        )
        key = equation.primitive, tuple(equation.params.items()), equation.ctx, names
        if key not in seen:  # keeping the inputs keeps their ids from being used again
            seen[key] = inputs, apply(equation, *inputs)
        return seen[key][1]

    return once


def replay(
    closed: ClosedJaxpr,
    equations: Iterable[Equation],
    apply: Callable[..., list],
    *inputs: Any,
    constants: Iterable[Any] | None = None,
) -> list[Any]:
    """Evaluate a jaxpr as these equations, each by `apply(equation, *its inputs)`."""
    jaxpr, constants = closed.jaxpr, closed.consts if constants is None else constants
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *inputs), strict=True))

    def read(atom: Any) -> Any:
        return atom.val if is_literal(atom) else values[atom]

    for equation in equations:
        outputs = apply(equation, *map(read, equation.invars))
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def as_function(closed: ClosedJaxpr) -> Callable[..., list]:
    """The function that a jaxpr computes."""
    return partial(jax.core.eval_jaxpr, closed.jaxpr, closed.consts)


def retrace(closed: ClosedJaxpr, function: Callable[..., list]) -> ClosedJaxpr:
    """The jaxpr of a function that has the same inputs as `closed`."""
    return jax.make_jaxpr(function)(*closed.in_avals)


def close(jaxpr: Jaxpr | ClosedJaxpr) -> ClosedJaxpr:
    """A closed jaxpr, from one that may be open but has no constants."""
    return jaxpr if hasattr(jaxpr, "consts") else core.ClosedJaxpr(jaxpr, ())


def scan_like(equation: Equation, function: Callable[..., list], *inputs: Any) -> list[Any]:
    """The loop of a scan's equation, with `function` as its body.

    The function may take further stacked inputs after the scan's own, and return further outputs.
    """
    inner, length = body(equation), equation.params["length"]
    # A scan's operands are its constants, its carry, and the arrays whose slices the body sees.
    whole = sum(x.aval.ndim == y.ndim for x, y in zip(equation.invars, inner.in_avals, strict=True))
    carried = sum(
        x.aval.ndim == y.ndim for x, y in zip(equation.outvars, inner.out_avals, strict=True)
    )

    def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        outputs = function(*inputs[: whole - carried], *carry, *slices)
        return outputs[:carried], outputs[carried:]

    start, xs = list(inputs[whole - carried : whole]), list(inputs[whole:])
    carry, ys = jax.lax.scan(step, start, xs, length, equation.params["reverse"])
    return carry + ys
