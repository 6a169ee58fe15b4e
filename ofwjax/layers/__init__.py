"""Training a network with a constraint on each layer."""

from ofwjax.layers.constraints import balls_around, constrain, rescaled_ofw
from ofwjax.layers.scion import describe, trapezoid

__all__ = ["balls_around", "constrain", "describe", "rescaled_ofw", "trapezoid"]
