"""What surrounds a call: JAX's transformations, its settings, and the platform."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import jax
from jax import lax

# Importing this adds to the key of JAX's caches. Done later, it would make every function that had
# been compiled by then compile again.
from jax.extend.core import get_opaque_trace_state

# The platform that is being traced for, or None. JAX's own caches are keyed on it.
_platform = jax.make_user_context(None)


def at_top_level() -> bool:
    """Whether no JAX transformation is tracing the caller."""
    current = get_opaque_trace_state()
    with jax.core.eval_context():
        return current == get_opaque_trace_state()


def default_platform() -> str:
    """Where new arrays go, such as "cpu" or "gpu"."""
    device = jax.default_device.value
    return getattr(device, "platform", device or jax.default_backend())


def on_cpu() -> bool:
    """Whether to take the CPU's form of a computation. The forms differ only in speed."""
    return (_platform.value or default_platform()) == "cpu"


def tracing_for(platform: str | None) -> AbstractContextManager[Any]:
    """A block whose traces will be lowered for this platform. None changes nothing."""
    return _platform(_platform.value or platform)


def per_platform[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Mark a function that asks `on_cpu` and returns arrays.

    Inside the user's own `jit` the platform is not known until the code is lowered, perhaps for
    export. There both forms are traced, and the lowering keeps one.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        def form(platform: str) -> R:
            with tracing_for(platform):
                return function(*args, **kwargs)

        if _platform.value:
            return function(*args, **kwargs)
        return lax.platform_dependent(cpu=lambda: form("cpu"), default=lambda: form("accelerator"))

    return call


@jax.tree_util.register_static
class _Token:
    """An object that equals only itself."""


@jax.jit
def settings_token() -> _Token:
    """One object for each combination of the settings that make `jax.jit` trace again."""
    return _Token()


def in_this_context[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """`function` for another thread, with the JAX settings that the calling thread has now."""
    kind = type(jax.default_device)
    values = [(setting, setting.value) for setting in vars(jax).values() if type(setting) is kind]

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with ExitStack() as stack:
            for setting, value in values:
                if setting.value != value:
                    stack.enter_context(setting(value))
            return function(*args, **kwargs)

    return call
