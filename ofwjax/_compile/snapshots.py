"""Everything that a simple Python function can read, which shows that it has not changed.

Even a small loss takes half a millisecond to trace. Most read only JAX, numbers and JAX arrays,
which never change in place. Such a function computes the same as long as its names are bound to
the same objects.
"""

import builtins
import contextlib
import dis
import functools
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax

_IMMUTABLE = (type(None), bool, int, float, complex, str, jax.Array)
_PURE_MODULES = {"jax", "math", "ofwjax", "optax"}  # NumPy has a random state, and reads files
_PURE_BUILTINS = abs, dict, enumerate, float, int, len, list, max, min, range, sum, tuple, zip
_MOST_OBJECTS = 256  # which also ends the walk through a function that calls itself


def snapshot(function: Any) -> list[Any] | None:
    """A function's code and all that it reaches, or None if it could change while those do not."""
    objects = [function]
    for value in objects:
        parts = _parts(value)
        if parts is None or len(objects) > _MOST_OBJECTS:
            return None
        objects += parts
    return objects[1:] if type(function) is FunctionType else None


def closure(function: FunctionType) -> list[Any]:
    """What a function's free variables hold, less itself and those that are not yet assigned."""
    values = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            values.append(cell.cell_contents)
    return [value for value in values if value is not function]


def _parts(value: Any) -> list[Any] | None:
    if isinstance(value, jax.core.Tracer):
        return None
    if isinstance(value, (*_IMMUTABLE, CodeType)) or any(value is b for b in _PURE_BUILTINS):
        return []
    if type(value) is ModuleType:
        return [] if value.__name__.partition(".")[0] in _PURE_MODULES else None
    if type(value) is tuple:
        return list(value)
    if type(value) is not FunctionType or vars(value):
        return None
    if (names := _global_names(value.__code__)) is None:
        return None
    named = (value.__globals__.get(name, getattr(builtins, name, None)) for name in names)
    defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
    return [value.__code__, *named, *closure(value), *defaults]


@functools.lru_cache(maxsize=256)
def _global_names(code: CodeType) -> tuple[str, ...] | None:
    """The global names that this code and its inner functions read; None if they import any."""
    inner = [_global_names(value) for value in code.co_consts if isinstance(value, CodeType)]
    steps = list(dis.get_instructions(code))
    if None in inner or any(step.opname in ("IMPORT_NAME", "LOAD_NAME") for step in steps):
        return None
    own = tuple(step.argval for step in steps if step.opname == "LOAD_GLOBAL")
    return sum(filter(None, inner), own)
