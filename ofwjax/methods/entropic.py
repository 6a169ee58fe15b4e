"""Exponentiated gradient: mirror descent on the simplex, under the entropy."""

import math

import jax
import jax.numpy as jnp
import optax

from ofwjax import sets
from ofwjax._tree import PyTree, pytree_class, ravel, real_like
from ofwjax.methods.interface import transformation
from ofwjax.methods.projected import ProjectedDescent
from ofwjax.methods.rates import Rate, check_rate


@pytree_class
class EntropicDescent(ProjectedDescent):
    """`x <- x exp(-step_size g)`, scaled back onto the simplex."""

    def __post_init__(self) -> None:
        if not (isinstance(self.domain, sets.Simplex) and self.domain.has_projection()):
            raise TypeError(
                f"An entropic step needs sets.Simplex, got {type(self.domain).__name__}."
            )

    def descend(
        self, point: PyTree, scaled_gradient: PyTree, threshold: PyTree
    ) -> tuple[PyTree, PyTree]:
        weights, unravel = ravel(point)
        # A weight that has rounded to zero could never grow again.
        logits = (
            jnp.log(jnp.maximum(weights, jnp.finfo(weights.dtype).tiny)) - ravel(scaled_gradient)[0]
        )
        radius = real_like(self.domain.radius, weights)  # type: ignore[attr-defined]
        return unravel(radius * jax.nn.softmax(logits)), threshold


def exponentiated_gradient(
    domain: sets.Simplex, step_size: Rate
) -> optax.GradientTransformationExtraArgs:
    """Exponentiated gradient (Kivinen and Warmuth, 1997; for portfolios, Helmbold et al., 1998).

        x <- x exp(-step_size g),  scaled back onto the simplex

    Take convex losses whose gradients have entries of at most G, and the uniform start in n
    dimensions. The step size `sqrt(2 log(n) / T) / G` gives a static regret of at most
    G sqrt(2 T log n). A weight that starts at zero stays near zero for a long time.

    Args:
        domain: A `Simplex`.
        step_size: A number from 0 up, a traced value, or an optax schedule.

    >>> opt, x = exponentiated_gradient(sets.Simplex(), math.log(3)), jnp.array([0.5, 0.5])
    >>> opt.update(jnp.array([1.0, 0.0]), opt.init(x), x)[0].round(4)
    Array([-0.25,  0.25], dtype=float32)
    """
    return transformation(EntropicDescent(domain, check_rate("step_size", step_size, math.inf)))
