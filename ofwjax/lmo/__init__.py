"""Linear minimisation oracles: each returns the v in its set that minimises <direction, v>.

Every oracle is a pure function that ignores the direction's scale, breaks ties toward the lowest
index, returns a feasible point for a zero direction, and returns NaN for a non-finite one.
"""

from ofwjax.lmo.matrices import nuclear_ball, nuclear_factors
from ofwjax.lmo.vectors import box, l1_ball, l2_ball, linf_ball, simplex

__all__ = ["box", "l1_ball", "l2_ball", "linf_ball", "nuclear_ball", "nuclear_factors", "simplex"]
