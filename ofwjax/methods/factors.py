"""A domain as a flat list of sets that are not products, each with its part of a pytree."""

import jax

from ofwjax import sets
from ofwjax._tree import PyTree
from ofwjax.sets.combinators import Factored


def _is_set(node: PyTree) -> bool:
    return isinstance(node, sets.Set)


def each(domain: sets.Set) -> list[sets.Set]:
    """The sets from which the domain is made."""
    if isinstance(domain, sets.EachLeaf):
        return each(domain.domain)
    if isinstance(domain, sets.Product):
        return [s for f in jax.tree.leaves(domain.factors, is_leaf=_is_set) for s in each(f)]
    return [domain]


def split(domain: sets.Set, tree: PyTree) -> list[tuple[sets.Set, PyTree]]:
    """Each factor that holds any of the tree's leaves, and its subtree, in the leaves' order."""
    if not isinstance(domain, Factored):
        return [(domain, tree)] if jax.tree.leaves(tree) else []
    pairs: list[tuple[sets.Set, PyTree]] = []
    domain.each(lambda factor, part: pairs.extend(split(factor, part)), tree)
    return pairs


def join(parts: list[PyTree], like: PyTree) -> PyTree:
    """Undo `split`."""
    return jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(parts))
