"""Projection-free online optimisation in JAX."""

from typing import TYPE_CHECKING

from ofwjax import estimators, linalg, lmo, methods, metrics, sets
from ofwjax._lazy import on_first_use
from ofwjax.methods.auto import ofw_auto
from ofwjax.methods.line_search import ofw_line_search
from ofwjax.methods.ofw import ofw, ofw_inexact
from ofwjax.runners.horizon import Result
from ofwjax.runners.rounds import Generated
from ofwjax.runners.run import run
from ofwjax.structured.low_rank import LowRank

if TYPE_CHECKING:
    from ofwjax import background, completion, layers, plots, regret
    from ofwjax.comparison.compare import Comparison, compare
    from ofwjax.layers.scion import scion
    from ofwjax.offline.solution import Solution
    from ofwjax.offline.solve import solve
    from ofwjax.runners.checkpoint import Checkpoint, CheckpointError
    from ofwjax.runners.learner import Learner
    from ofwjax.runners.stream import run_stream
    from ofwjax.runners.sweep import sweep
    from ofwjax.runners.sweep_result import SweepResult

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "Comparison",
    "Generated",
    "Learner",
    "LowRank",
    "Result",
    "Solution",
    "SweepResult",
    "background",
    "compare",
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
    "scion",
    "sets",
    "solve",
    "sweep",
]

__getattr__, __dir__ = on_first_use(
    __name__,
    __all__,
    {
        "Checkpoint": "runners.checkpoint",
        "CheckpointError": "runners.checkpoint",
        "Comparison": "comparison.compare",
        "Learner": "runners.learner",
        "compare": "comparison.compare",
        "Solution": "offline.solution",
        "SweepResult": "runners.sweep_result",
        "run_stream": "runners.stream",
        "scion": "layers.scion",
        "solve": "offline.solve",
        "sweep": "runners.sweep",
    },
)
