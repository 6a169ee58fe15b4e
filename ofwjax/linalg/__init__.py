"""The linear algebra under the oracles: matrix-free, compiled, and with no call to the host."""

from ofwjax.linalg.operators import Operator
from ofwjax.linalg.spectral import Eigenpair, SingularTriplet, top_eigenpair, top_singular_triplet

__all__ = ["Eigenpair", "Operator", "SingularTriplet", "top_eigenpair", "top_singular_triplet"]
