"""Rewrites of a finished trace that XLA's CPU backend needs and does not make itself."""

from collections.abc import Callable
from typing import TypeVar

import jax

from ofwjax._xla.one_kernel import mark_small_loops
from ofwjax._xla.one_pass import merge_reductions

R = TypeVar("R")


def on_cpu() -> bool:
    """Whether new arrays go to a CPU. This chooses between forms that differ only in speed."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return getattr(device, "platform", device or jax.default_backend()) == "cpu"


def call_tuned(function: Callable[[], R]) -> R:
    """`function()`, in a trace that is compiled as it stands, with no later `vmap` or `grad`."""
    if jax.device_count() > 1:
        return function()
    closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    leaves = mark_small_loops(merge_reductions(closed))
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)
