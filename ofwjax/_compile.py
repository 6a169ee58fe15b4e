"""`jax.jit` for functions whose arguments mix arrays with functions and other objects."""

import contextvars
import functools
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

P = ParamSpec("P")
R = TypeVar("R")

# This pass turns each sum of over 32 entries into a cascade of unvectorised window sums, which
# makes a round on 100 to 1,000 entries five times slower.
_CPU_OPTIONS = {"xla_disable_hlo_passes": "tree_reduction_rewriter"}

_outermost = contextvars.ContextVar("outermost", default=False)


class _Identity:
    """An unhashable object as a cache key."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _is_data(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | float | complex)


def _key(leaf: Any) -> Hashable:
    try:
        hash(leaf)
    except TypeError:
        return _Identity(leaf)
    return leaf


def at_top_level() -> bool:
    """Whether no JAX transformation is tracing the caller."""
    current = get_opaque_trace_state()
    with jax.core.eval_context():
        return current == get_opaque_trace_state()


def is_outermost() -> bool:
    """Whether the code being traced will be compiled for the CPU as it stands, untransformed."""
    return _outermost.get()


def compiled(function: Callable[P, R], *, donate_first: bool = False) -> Callable[P, R]:
    """Compile `function`, tracing the arrays and floats among its arguments' leaves.

    Every other leaf (a function, an int, a string) is part of the cache key. So an optimiser that
    is rebuilt with another step size or radius reuses the compiled code. With `donate_first`, the
    buffers of the first argument are given up to the result.
    """

    def traced(
        outermost: bool, structure: Any, fixed: tuple[Any, ...], donated: list, kept: list
    ) -> R:
        objects = (key.value if isinstance(key, _Identity) else key for key in fixed)
        leaves = (b if a is None else a for a, b in zip(donated + kept, objects, strict=True))
        args, kwargs = structure.unflatten(leaves)
        token = _outermost.set(outermost)
        try:
            return function(*args, **kwargs)
        finally:
            _outermost.reset(token)

    traced.__name__ = function.__name__
    jit = functools.partial(jax.jit, traced, static_argnums=(0, 1, 2), donate_argnums=3)
    # JAX takes compiler options only on the outermost jit.
    plain, tuned = jit(), jit(compiler_options=_CPU_OPTIONS)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        leaves, structure = jax.tree.flatten((args, kwargs))
        data = [leaf if _is_data(leaf) else None for leaf in leaves]
        fixed = tuple(None if _is_data(leaf) else _key(leaf) for leaf in leaves)
        cut = len(jax.tree.leaves(args[0])) if donate_first else 0
        on_cpu = at_top_level() and jax.default_backend() == "cpu"
        return (tuned if on_cpu else plain)(on_cpu, structure, fixed, data[:cut], data[cut:])

    return call
