"""Online methods, as optax transformations over one kernel.

The names here are the methods that `ofwjax.ofw` and `ofwjax.ofw_inexact` are compared with.
"""

from typing import TYPE_CHECKING

from ofwjax._lazy import on_first_use

if TYPE_CHECKING:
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
    from ofwjax.methods.stochastic import (
        continuous_greedy,
        one_shot_fw,
        recursive_fw,
        stochastic_fw,
    )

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

__getattr__, __dir__ = on_first_use(
    __name__,
    __all__,
    {
        "continuous_greedy": "stochastic",
        "decentralised_conditional_gradient": "networks",
        "decentralised_mirror_descent": "networks",
        "hazan_kale_ofw": "leader",
        "meta_fw": "meta",
        "meta_fw_inexact": "meta",
        "one_shot_fw": "stochastic",
        "online_conditional_gradient": "leader",
        "optimised_conditional_gradient": "leader",
        "projected_descent": "projected",
        "recursive_fw": "stochastic",
        "stochastic_fw": "stochastic",
    },
)
