"""Online methods, as optax transformations over one kernel.

The names here are the methods that `ofwjax.ofw` and `ofwjax.ofw_inexact` are compared with.
"""

from ofwjax.methods import graphs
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
from ofwjax.methods.projected import projected_descent
from ofwjax.methods.stochastic import continuous_greedy, one_shot_fw, recursive_fw, stochastic_fw

__all__ = [
    "continuous_greedy",
    "decentralised_conditional_gradient",
    "decentralised_mirror_descent",
    "graphs",
    "hazan_kale_ofw",
    "meta_fw",
    "meta_fw_inexact",
    "one_shot_fw",
    "online_conditional_gradient",
    "optimised_conditional_gradient",
    "projected_descent",
    "recursive_fw",
    "stochastic_fw",
]
