"""Projection-free online optimisation in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from ofwjax import estimators, linalg, lmo, methods, metrics, sets
from ofwjax.methods.auto import ofw_auto
from ofwjax.methods.line_search import ofw_line_search
from ofwjax.methods.ofw import ofw, ofw_inexact
from ofwjax.runners.horizon import Result
from ofwjax.runners.rounds import Generated
from ofwjax.runners.run import run

if TYPE_CHECKING:
    from ofwjax import background, completion, layers, plots, regret
    from ofwjax.runners.checkpoint import Checkpoint, CheckpointError
    from ofwjax.runners.stream import run_stream
    from ofwjax.runners.sweep import sweep
    from ofwjax.runners.sweep_result import SweepResult

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "Generated",
    "Result",
    "SweepResult",
    "background",
    "completion",
    "estimators",
    "layers",
    "linalg",
    "lmo",
    "methods",
    "metrics",
    "ofw",
    "ofw_auto",
    "ofw_inexact",
    "ofw_line_search",
    "plots",
    "regret",
    "run",
    "run_stream",
    "sets",
    "sweep",
]

_RUNNERS = {
    "Checkpoint": "checkpoint",
    "CheckpointError": "checkpoint",
    "SweepResult": "sweep_result",
    "run_stream": "stream",
    "sweep": "sweep",
}


def __getattr__(name: str) -> Any:
    """Import what is built on the core when it is first used."""
    if name in _RUNNERS:
        return getattr(importlib.import_module(f"ofwjax.runners.{_RUNNERS[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"ofwjax.{name}")
    raise AttributeError(f"module 'ofwjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
