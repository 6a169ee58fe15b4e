"""Rewrites of a finished trace that XLA's CPU backend needs and does not make itself.

They change nothing but the order of a sum. They lean on details of XLA, so they apply only on the
versions of JAX that their tests have passed on.
"""

import os
from typing import Any

import jax

from ofwjax._xla import nested
from ofwjax._xla.jaxprs import ClosedJaxpr, as_function, walk
from ofwjax._xla.one_pass import LONG, merge_reductions

TESTED_VERSIONS = {"0.10.2", "0.11.0", "0.11.2", "0.12.0", "0.12.1", "0.12.2"}


def rewrites_enabled() -> bool:
    """Whether this JAX was tested, and the user has not set `OFWJAX_REWRITES=0`."""
    switch = os.environ.get("OFWJAX_REWRITES", "1")
    if switch not in ("0", "1"):
        raise ValueError(f"OFWJAX_REWRITES must be 0 (off) or 1 (on), got {switch!r}.")
    return switch == "1" and jax.__version__ in TESTED_VERSIONS


def compiler_options(closed: ClosedJaxpr) -> dict[str, Any]:
    """The options to compile a jaxpr with.

    One pass turns each sum of over 32 entries into a cascade of unvectorised window sums, which
    makes a round on 100 to 1,000 entries five times slower. A long sum of real numbers is accurate
    without it, but a long complex one would be added a term at a time.
    """
    for equation, _ in walk(closed.eqns):
        if equation.primitive.name == "reduce_sum":
            terms, total = equation.invars[0].aval, equation.outvars[0].aval
            if total.dtype.kind == "c" and terms.size >= LONG * total.size:
                return {}
    return {"xla_disable_hlo_passes": "tree_reduction_rewriter"}


def evaluate_rewritten(closed: ClosedJaxpr, *inputs: Any) -> list[Any]:
    """Evaluate a jaxpr, in a trace that is compiled as it is, with no later `vmap` or `grad`."""
    return as_function(closed if jax.device_count() > 1 else merge_reductions(closed))(*inputs)


def evaluate_nested(closed: ClosedJaxpr, *inputs: Any) -> list[Any]:
    """`evaluate_rewritten`, in a trace that any transformation may follow."""
    has_rounds = any(equation.primitive.name == "scan" for equation, _ in walk(closed.eqns))
    if jax.device_count() > 1 or closed.effects:
        return as_function(closed)(*inputs)
    # XLA takes seconds to fold a reduction of an array that the user's function closed over.
    inputs = jax.lax.optimization_barrier(inputs)
    if not has_rounds:
        return as_function(closed)(*inputs)
    return nested.evaluate(evaluate_rewritten, closed, *inputs)
