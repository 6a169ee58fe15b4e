"""Linear minimisation oracles: each returns the v in its set that minimises <direction, v>.

Every oracle is a pure function that ignores the direction's scale, breaks ties toward the lowest
index, returns a feasible point for a zero direction, and returns NaN for a non-finite one.
"""

from ofwjax.lmo.graphs import birkhoff, dag_paths
from ofwjax.lmo.matrices import (
    nuclear_ball,
    nuclear_factors,
    spectraplex,
    spectraplex_factors,
    unit_spectraplex,
)
from ofwjax.lmo.operator_norms import column_norm_ball, fantope, row_norm_ball, spectral_ball
from ofwjax.lmo.polytopes import polytope
from ofwjax.lmo.shapes import convex_hull, ellipsoid
from ofwjax.lmo.sparse import (
    group_l1_ball,
    k_norm_ball,
    k_sparse,
    ordered_weight_ball,
    weighted_l1_ball,
)
from ofwjax.lmo.vectors import (
    box,
    capped_simplex,
    l1_ball,
    l2_ball,
    linf_ball,
    lp_ball,
    simplex,
    unit_simplex,
)

__all__ = [
    "birkhoff",
    "box",
    "capped_simplex",
    "column_norm_ball",
    "convex_hull",
    "dag_paths",
    "ellipsoid",
    "fantope",
    "group_l1_ball",
    "k_norm_ball",
    "k_sparse",
    "l1_ball",
    "l2_ball",
    "linf_ball",
    "lp_ball",
    "nuclear_ball",
    "nuclear_factors",
    "ordered_weight_ball",
    "polytope",
    "row_norm_ball",
    "simplex",
    "spectral_ball",
    "spectraplex",
    "spectraplex_factors",
    "unit_simplex",
    "unit_spectraplex",
    "weighted_l1_ball",
]
