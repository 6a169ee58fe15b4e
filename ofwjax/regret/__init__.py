"""Regret with a certificate, the measures of change that bound it, and the bound itself."""

from ofwjax.regret.bounds import constant_step_bound
from ofwjax.regret.curves import dynamic, interval, static
from ofwjax.regret.intervals import Regret
from ofwjax.regret.variation import (
    gradient_variation,
    loss_variation,
    loss_variation_lower,
    path_length,
)

__all__ = [
    "Regret",
    "constant_step_bound",
    "dynamic",
    "gradient_variation",
    "interval",
    "loss_variation",
    "loss_variation_lower",
    "path_length",
    "static",
]
