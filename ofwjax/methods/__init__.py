"""Online methods, as optax transformations over one kernel.

Here are the methods that `ofwjax.ofw` and `ofwjax.ofw_inexact` are compared with, and the parts
from which to make another: `frank_wolfe`, its direction rules and step rules, and its two halves.
"""

from typing import TYPE_CHECKING

from ofwjax._lazy import on_first_use
from ofwjax.methods.directions import Average, DirectionRule, Gradient, Optimistic
from ofwjax.methods.interface import transformation
from ofwjax.methods.kernel import FrankWolfeState, apply_step, call_oracle, frank_wolfe, init_state
from ofwjax.methods.line_search import LineSearch
from ofwjax.methods.segment import Segment
from ofwjax.methods.steps import StepRule

if TYPE_CHECKING:
    from ofwjax.methods import graphs
    from ofwjax.methods.ensemble import ader
    from ofwjax.methods.entropic import exponentiated_gradient
    from ofwjax.methods.leader import (
        hazan_kale_ofw,
        online_conditional_gradient,
        optimised_conditional_gradient,
    )
    from ofwjax.methods.meta import meta_fw, meta_fw_inexact
    from ofwjax.methods.networks import (
        decentralised_conditional_gradient,
        decentralised_mirror_descent,
    )
    from ofwjax.methods.newton import online_newton_step, portfolio_newton_step
    from ofwjax.methods.perturbed import perturbed_leader
    from ofwjax.methods.projected import projected_descent
    from ofwjax.methods.stochastic import (
        continuous_greedy,
        one_shot_fw,
        recursive_fw,
        stochastic_fw,
    )

__all__ = [
    "Average",
    "DirectionRule",
    "FrankWolfeState",
    "Gradient",
    "LineSearch",
    "Optimistic",
    "Segment",
    "StepRule",
    "ader",
    "apply_step",
    "call_oracle",
    "continuous_greedy",
    "decentralised_conditional_gradient",
    "decentralised_mirror_descent",
    "exponentiated_gradient",
    "frank_wolfe",
    "graphs",
    "hazan_kale_ofw",
    "init_state",
    "meta_fw",
    "meta_fw_inexact",
    "one_shot_fw",
    "online_conditional_gradient",
    "online_newton_step",
    "optimised_conditional_gradient",
    "perturbed_leader",
    "portfolio_newton_step",
    "projected_descent",
    "recursive_fw",
    "stochastic_fw",
    "transformation",
]

__getattr__, __dir__ = on_first_use(
    __name__,
    __all__,
    {
        "continuous_greedy": "stochastic",
        "decentralised_conditional_gradient": "networks",
        "decentralised_mirror_descent": "networks",
        "ader": "ensemble",
        "exponentiated_gradient": "entropic",
        "online_newton_step": "newton",
        "perturbed_leader": "perturbed",
        "hazan_kale_ofw": "leader",
        "meta_fw": "meta",
        "meta_fw_inexact": "meta",
        "one_shot_fw": "stochastic",
        "online_conditional_gradient": "leader",
        "optimised_conditional_gradient": "leader",
        "portfolio_newton_step": "newton",
        "projected_descent": "projected",
        "recursive_fw": "stochastic",
        "stochastic_fw": "stochastic",
    },
)
