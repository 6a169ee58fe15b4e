"""Convex sets, as immutable pytrees that bind an oracle to its radius or bounds."""

from ofwjax.sets.base import OracleInfo, Set
from ofwjax.sets.combinators import Custom, Product, as_set
from ofwjax.sets.matrices import NuclearBall, Spectraplex, UnitSpectraplex
from ofwjax.sets.sparse import GroupL1Ball, KNormBall, KSparse, OrderedWeightBall, WeightedL1Ball
from ofwjax.sets.vectors import (
    Box,
    CappedSimplex,
    L1Ball,
    L2Ball,
    LinfBall,
    LpBall,
    Simplex,
    UnitSimplex,
)

__all__ = [
    "Box",
    "CappedSimplex",
    "Custom",
    "GroupL1Ball",
    "KNormBall",
    "KSparse",
    "L1Ball",
    "L2Ball",
    "LinfBall",
    "LpBall",
    "NuclearBall",
    "OracleInfo",
    "OrderedWeightBall",
    "Product",
    "Set",
    "Simplex",
    "Spectraplex",
    "UnitSimplex",
    "UnitSpectraplex",
    "WeightedL1Ball",
    "as_set",
]
