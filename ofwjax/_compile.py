"""`jax.jit` for functions whose arguments mix arrays with functions and other objects."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from ofwjax._xla import call_tuned, on_cpu

P = ParamSpec("P")
R = TypeVar("R")

# This pass turns each sum of over 32 entries into a cascade of unvectorised window sums, which
# makes a round on 100 to 1,000 entries five times slower.
_CPU_OPTIONS = {"xla_disable_hlo_passes": "tree_reduction_rewriter"}

_DATA = (float, complex, np.ndarray, np.generic, jax.Array)


class _Identity:
    """An unhashable object as a cache key."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _key(leaf: Any) -> Hashable:
    try:
        hash(leaf)
    except TypeError:
        return _Identity(leaf)
    return leaf


def at_top_level() -> bool:
    """Whether no JAX transformation is tracing the caller."""
    from jax.extend.core import get_opaque_trace_state  # too slow to import with the package

    current = get_opaque_trace_state()
    with jax.core.eval_context():
        return current == get_opaque_trace_state()


def is_tuned() -> bool:
    """Whether a `compiled` function that is called from here gets the CPU's rewrites."""
    return at_top_level() and on_cpu()


def in_this_context(function: Callable[P, R]) -> Callable[P, R]:
    """`function` for another thread, with the JAX settings that the calling thread has now."""
    x64, device = jax.config.jax_enable_x64, jax.config.jax_default_device  # type: ignore[attr-defined]

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with jax.enable_x64(x64), jax.default_device(device):
            return function(*args, **kwargs)

    return call


def compiled(function: Callable[P, R], *, donate_first: bool = False) -> Callable[P, R]:
    """Compile `function`, tracing the arrays and floats among its arguments' leaves.

    Every other leaf (a function, an int, a string) is part of the cache key. So an optimiser that
    is rebuilt with another step size or radius reuses the compiled code. With `donate_first`, the
    buffers of the first argument are given up to the result.
    """
    # JAX takes compiler options only on the outermost jit.
    plain, tuned = _jit(function), _jit(function, compiler_options=_CPU_OPTIONS)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        outermost = is_tuned()
        donated = len(jax.tree.leaves(args[0])) if donate_first else 0
        return (tuned if outermost else plain)(outermost, *_split((args, kwargs), donated))

    return call


def inspected(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `compiled`, but a call only returns the cached trace: its `jaxpr` and `out_info`."""
    jitted = _jit(function)
    return lambda *args: jitted.trace(False, *_split((args, {}), 0))


def is_data(leaf: Any) -> bool:
    """Whether `compiled` traces this leaf."""
    return isinstance(leaf, _DATA)


def _split(arguments: Any, donated: int) -> tuple[Any, tuple[Hashable, ...], list, list]:
    leaves, structure = jax.tree.flatten(arguments)
    data = [leaf if is_data(leaf) else None for leaf in leaves]
    fixed = tuple(None if a is b else _key(a) for a, b in zip(leaves, data, strict=True))
    return structure, fixed, data[:donated], data[donated:]


def _jit(function: Callable[..., Any], **options: Any) -> Any:
    def traced(outermost: bool, structure: Any, fixed: tuple, donated: list, kept: list) -> Any:
        objects = (key.value if isinstance(key, _Identity) else key for key in fixed)
        leaves = (b if a is None else a for a, b in zip(donated + kept, objects, strict=True))
        args, kwargs = structure.unflatten(leaves)
        call = lambda: function(*args, **kwargs)  # noqa: E731
        return call_tuned(call) if outermost else call()

    traced.__name__ = function.__name__
    return jax.jit(traced, static_argnums=(0, 1, 2), donate_argnums=3, **options)
