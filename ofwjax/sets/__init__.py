"""Convex sets, as immutable pytrees that bind an oracle to its radius or bounds."""

from ofwjax.sets.balls import L1Ball, L2Ball, LinfBall, LpBall
from ofwjax.sets.base import OracleInfo, Set
from ofwjax.sets.birkhoff import Birkhoff
from ofwjax.sets.box import Box
from ofwjax.sets.combinators import Affine, Domain, EachLeaf, Product, as_set
from ofwjax.sets.convex_hull import ConvexHull
from ofwjax.sets.custom import Custom
from ofwjax.sets.dag_paths import DagPaths
from ofwjax.sets.each_matrix import EachMatrix
from ofwjax.sets.ellipsoid import Ellipsoid
from ofwjax.sets.fantope import Fantope
from ofwjax.sets.nuclear import NuclearBall
from ofwjax.sets.operator_norms import ColumnNormBall, RowNormBall, SpectralBall
from ofwjax.sets.polytope import Polytope
from ofwjax.sets.simplices import CappedSimplex, Simplex, UnitSimplex
from ofwjax.sets.sparse import GroupL1Ball, WeightedL1Ball
from ofwjax.sets.spectraplex import Spectraplex, UnitSpectraplex
from ofwjax.sets.top_k import KNormBall, KSparse, OrderedWeightBall
from ofwjax.structured.vertices import OneHot, RankOne

__all__ = [
    "Affine",
    "Birkhoff",
    "Box",
    "CappedSimplex",
    "ColumnNormBall",
    "ConvexHull",
    "Custom",
    "DagPaths",
    "Domain",
    "EachLeaf",
    "EachMatrix",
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
    "OneHot",
    "OracleInfo",
    "OrderedWeightBall",
    "Polytope",
    "Product",
    "RankOne",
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
