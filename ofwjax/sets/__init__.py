"""Convex sets, as immutable pytrees that bind an oracle to its radius or bounds."""

from ofwjax.sets.base import OracleInfo, Set
from ofwjax.sets.combinators import Custom, Product, as_set
from ofwjax.sets.matrices import NuclearBall
from ofwjax.sets.vectors import Box, L1Ball, L2Ball, LinfBall, Simplex

__all__ = [
    "Box",
    "Custom",
    "L1Ball",
    "L2Ball",
    "LinfBall",
    "NuclearBall",
    "OracleInfo",
    "Product",
    "Set",
    "Simplex",
    "as_set",
]
