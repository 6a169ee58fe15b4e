"""The methods that choose their own step, for the contract suite."""

from ofwjax.methods.auto import ofw_auto
from ofwjax.methods.line_search import ofw_line_search

ONE_GRADIENT = {
    "ofw_auto, one gradient": lambda domain: ofw_auto(domain, one_gradient=True),
    "ofw_line_search, given smoothness": lambda domain: ofw_line_search(domain, 2.0),
}
VALUE_FN = {
    "ofw_auto": ofw_auto,
    "ofw_line_search": ofw_line_search,
    "ofw_line_search, three steps": lambda domain: ofw_line_search(domain, steps=3),
}
