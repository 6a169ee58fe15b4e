"""Projection-free online optimisation in JAX."""

from ofwjax import estimators, linalg, lmo, metrics, sets
from ofwjax.methods.ofw import ofw, ofw_inexact
from ofwjax.runners.run import Result, run

__all__ = [
    "Result",
    "estimators",
    "linalg",
    "lmo",
    "metrics",
    "ofw",
    "ofw_inexact",
    "run",
    "sets",
]
