"""The methods that the paper compares with, for the contract suite."""

from ofwjax import methods

ONE_GRADIENT = {
    "one_shot_fw": methods.one_shot_fw,
    "stochastic_fw": methods.stochastic_fw,
    "continuous_greedy": lambda domain: methods.continuous_greedy(domain, 50),
    "optimistic": lambda domain: methods.frank_wolfe(domain, methods.Optimistic(), 0.1),
    "hazan_kale_ofw": lambda domain: methods.hazan_kale_ofw(domain, 1.0),
    "online_conditional_gradient": lambda d: methods.online_conditional_gradient(d, 1.0, 60),
    "optimised_conditional_gradient": lambda d: methods.optimised_conditional_gradient(d, 1.0, 60),
}
VALUE_FN = {
    "recursive_fw": methods.recursive_fw,
    "meta_fw": lambda domain: methods.meta_fw(domain, 4),
    "meta_fw_inexact": lambda domain: methods.meta_fw_inexact(domain, 4),
}
