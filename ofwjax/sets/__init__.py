"""Convex sets, as immutable pytrees that bind an oracle to its radius or bounds."""

from ofwjax.sets.base import OracleInfo, Set
from ofwjax.sets.combinators import Affine, EachLeaf, Product, as_set
from ofwjax.sets.custom import Custom
from ofwjax.sets.graphs import Birkhoff, DagPaths
from ofwjax.sets.matrices import NuclearBall, Spectraplex, UnitSpectraplex
from ofwjax.sets.operator_norms import ColumnNormBall, Fantope, RowNormBall, SpectralBall
from ofwjax.sets.polytope import Polytope
from ofwjax.sets.shapes import ConvexHull, Ellipsoid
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
    "Affine",
    "Birkhoff",
    "Box",
    "CappedSimplex",
    "ColumnNormBall",
    "ConvexHull",
    "Custom",
    "DagPaths",
    "EachLeaf",
    "Ellipsoid",
    "Fantope",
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
    "Polytope",
    "Product",
    "RowNormBall",
    "Set",
    "Simplex",
    "SpectralBall",
    "Spectraplex",
    "UnitSimplex",
    "UnitSpectraplex",
    "WeightedL1Ball",
    "as_set",
]
