"""Projection-free online optimisation in JAX."""

from ofwjax import estimators, linalg, lmo, metrics, sets
from ofwjax.methods.ofw import ofw, ofw_inexact
from ofwjax.runners.checkpoint import Checkpoint, CheckpointError
from ofwjax.runners.rounds import Generated
from ofwjax.runners.run import Result, run
from ofwjax.runners.stream import run_stream
from ofwjax.runners.sweep import sweep

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "Generated",
    "Result",
    "estimators",
    "linalg",
    "lmo",
    "metrics",
    "ofw",
    "ofw_inexact",
    "run",
    "run_stream",
    "sets",
    "sweep",
]
