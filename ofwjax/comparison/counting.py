"""Counting the calls that compiled code makes to a set."""

import copy
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax

from ofwjax._tree import PyTree
from ofwjax.sets import EachLeaf, Product, Set
from ofwjax.sets.combinators import is_set

_COUNTED = {
    "lmo": "oracle calls",
    "oracle": "oracle calls",
    "project": "projections",
    "project_from": "projections",
    "project_near": "projections",
}


class Tally:
    """The calls of each kind so far.

    The compile cache would take a bare `Counter` for a value, and reuse code that adds to an
    earlier, equal one. It knows this object by its identity.
    """

    def __init__(self) -> None:
        self.calls = Counter[str]()


def counting(domain: Set, tally: Tally) -> Set:
    """Return the domain, made to add each of its calls to the tally as it runs.

    In a product, every factor's calls count.
    """
    if isinstance(domain, Product):
        return Product(jax.tree.map(lambda f: counting(f, tally), domain.factors, is_leaf=is_set))
    if isinstance(domain, EachLeaf):
        return EachLeaf(counting(domain.domain, tally))
    kind, depth = type(domain), 0

    def counted(name: str) -> Callable[..., Any]:
        def method(self: Set, argument: PyTree, *others: Any) -> Any:
            nonlocal depth
            depth += 1
            try:
                answer = getattr(kind, name)(self, argument, *others)
            finally:
                depth -= 1
            if not depth:  # Under vmap, an argument from the answer makes it run for each row.
                corner = jax.tree.leaves(answer)[0].ravel()[:1]
                jax.debug.callback(lambda _: tally.calls.update([_COUNTED[name]]), corner)
            return answer

        return method

    # A subclass of the same module keeps the set's shortcuts, so each method runs as it would.
    methods = {name: counted(name) for name in _COUNTED if hasattr(kind, name)}
    same = {"has_projection": lambda self: domain.has_projection(), "vectorises": False}
    subclass = type(kind.__name__, (kind,), methods | same | {"__module__": Set.__module__})
    twin = copy.copy(domain)
    object.__setattr__(twin, "__class__", subclass)
    return twin
