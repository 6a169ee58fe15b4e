"""The user's functions, known by what they compute.

A function's trace is split into a key, which says what it does, and the values that it closes over.
Compiled code takes those values as arguments, so it serves every function with that key.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import set_current_trace, take_current_trace

from ofwjax._compile.arguments import Skeleton, split
from ofwjax._compile.descriptions import NeedsTracing, describe_equations
from ofwjax._compile.snapshots import snapshot
from ofwjax._context import settings_token
from ofwjax._xla import jaxprs


class Signature(NamedTuple):
    """One way in which a program calls a function: its place among the leaves, and its inputs."""

    place: int
    arguments: Skeleton
    types: tuple[Any, ...]
    key: Hashable  # of the arguments and their types


class Trace:
    """What a function computes for one signature.

    Attributes:
        key: Equal for two traces that differ only in their `values`.
        values: The arrays and the numbers that the function closes over.
    """

    def __init__(self, function: Callable[..., Any], signature: Signature) -> None:
        def on_arrays(*data: Any) -> list[Any]:
            args, kwargs = signature.arguments.fill(data)
            outputs, arrays = split(function(*args, **kwargs))
            self._outputs_key, self._outputs = outputs.key(), outputs
            return arrays

        self._closed = closed = _with_constants_outside(jax.make_jaxpr(on_arrays)(*signature.types))
        if not all(isinstance(v.aval, jax.core.ShapedArray) for v in closed.jaxpr.constvars):
            raise NeedsTracing  # a mutable array
        self.key = describe_equations(closed, _is_lifted, derivatives=True), self._outputs_key
        uses = [(equation, equation.invars) for equation in closed.eqns]
        self.values = list(closed.consts) + [
            atom.val
            for equation, atoms in (*uses, (None, closed.jaxpr.outvars))
            for atom in atoms
            if _is_lifted(equation, atom)
        ]

    def evaluate(self, values: list[Any], data: list[Any]) -> Any:
        """The function's result on `data`, with these in the place of its own values."""
        jaxpr = self._closed.jaxpr
        constants, literals = values[: len(jaxpr.constvars)], iter(values[len(jaxpr.constvars) :])

        def lifted(equation: Any, atoms: Iterable[Any], inputs: Iterable[Any]) -> list[Any]:
            pairs = zip(atoms, inputs, strict=True)
            return [next(literals) if _is_lifted(equation, atom) else x for atom, x in pairs]

        def apply(equation: jaxprs.Equation, *inputs: Any) -> list[Any]:
            return jaxprs.bind(equation, *lifted(equation, equation.invars, inputs))

        outputs = jaxprs.replay(self._closed, jaxpr.eqns, apply, *data, constants=constants)
        return self._outputs.fill(lifted(None, jaxpr.outvars, outputs))


# For each simple function, or its code, while that is alive: the last snapshot and its traces.
_traces: WeakKeyDictionary[Any, tuple[list[Any], dict[Hashable, Trace]]] = WeakKeyDictionary()


def current_trace(function: Callable[..., Any], signature: Signature) -> Trace:
    """The function's trace as it is now, which is an earlier one if it cannot have changed."""
    if (objects := snapshot(function)) is None:
        return Trace(function, signature)
    # Lambdas of one body share their traces, unless those would keep an array alive.
    owner: Any = function if any(isinstance(x, jax.Array) for x in objects) else objects.pop(0)
    before, traces = _traces.get(owner, ([], {}))
    if (
        not traces
        or len(before) != len(objects)
        or not all(map(operator.is_, before, objects, strict=True))
    ):
        _, traces = _traces[owner] = objects, {}
    key = settings_token(), signature.key
    if key not in traces:
        traces[key] = Trace(function, signature)
    return traces[key]


def _is_lifted(equation: jaxprs.Equation | None, atom: Any) -> bool:
    """Whether an operand is a number that compiled code takes as an argument.

    Integers and exponents stay in the code, where XLA makes much quicker operations of them.
    """
    if not jaxprs.is_literal(atom) or not jnp.issubdtype(atom.aval.dtype, jnp.inexact):
        return False
    return equation is None or equation.primitive.name != "pow"


def _with_constants_outside(closed: jaxprs.ClosedJaxpr) -> jaxprs.ClosedJaxpr:
    """The same jaxpr, with each `jit` inlined that closes over arrays and so hides them."""

    def hides(equation: jaxprs.Equation) -> bool:
        if equation.primitive.name != "jit":
            return False
        inner = jaxprs.body(equation)
        return bool(inner.consts) or any(map(hides, inner.eqns))

    def apply(equation: jaxprs.Equation, *inputs: Any) -> list[Any]:
        if not hides(equation):
            return jaxprs.bind(equation, *inputs)
        inner = jaxprs.body(equation)
        return jaxprs.replay(inner, inner.eqns, apply, *inputs)

    if not any(map(hides, closed.eqns)):
        return closed
    return jaxprs.retrace(closed, functools.partial(jaxprs.replay, closed, closed.eqns, apply))


class Recorder:
    """Notes each call that a program makes to the user's functions while the program is traced.

    It must be made inside a trace that encloses the program's. The functions' values become
    variables of that outer trace, which JAX passes into every loop and branch that uses them.

    Attributes:
        traces: One for each signature, in the order of their first calls.
        variables: The outer trace's variable for each of the traces' values.
        complete: False if the user's code also ran in a way that could not be recorded.
    """

    def __init__(self) -> None:
        self.traces: list[tuple[Signature, Trace]] = []
        self.variables: list[Any] = []
        self.complete = True
        self._settings = settings_token()
        self._functions: dict[int, Callable[..., Any]] = {}
        self._replays: dict[Hashable, Callable[[list[Any]], Any]] = {}
        with take_current_trace() as self._outer:
            pass

    def watch(self, place: int, function: Callable[..., Any]) -> Callable[..., Any]:
        """A stand-in for the function at this place among the program's leaves."""
        self._functions[place] = function
        return functools.partial(self._call, place)

    def _call(self, place: int, /, *args: Any, **kwargs: Any) -> Any:
        function, (arguments, data) = self._functions[place], split((args, kwargs))
        types = tuple(map(jax.typeof, data))
        try:
            signature = Signature(place, arguments, types, (arguments.key(), types))
            key = place, signature.key
            if settings_token() is not self._settings:
                raise NeedsTracing
            if key not in self._replays:
                trace = current_trace(function, signature)
                with set_current_trace(self._outer):
                    variables = lax.optimization_barrier(trace.values)
                self.traces.append((signature, trace))
                self.variables += variables
                self._replays[key] = functools.partial(trace.evaluate, variables)
            return self._replays[key](data)
        except NeedsTracing:
            self.complete = False
        return function(*args, **kwargs)

    def forget(self) -> None:
        """Let go of the user's functions and arrays, in case the program's jaxpr holds this."""
        vars(self).clear()
