"""A distribution as a list of arrays, in an order that is the same in every process.

NumPyro's own order follows Python's hashes of the names, so no compiled program would be found twice.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpyro.distributions as nd


class _Place(int):
    """A leaf, which a plain attribute such as a length is not."""


def flattened(distribution: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """Its leaves, and how to make it again from others."""
    leaves, structure = jax.tree.flatten(distribution)
    places = [*map(_Place, range(len(leaves)))]
    try:
        order = list(dict.fromkeys([*_by_name(jax.tree.unflatten(structure, places)), *places]))
        template = jax.tree.unflatten(structure, [*map(order.index, places)])
    except Exception:  # a class of the user's may compute with its leaves as it is made
        return leaves, functools.partial(jax.tree.unflatten, structure)
    return [leaves[k] for k in order], lambda others: jax.tree.map(others.__getitem__, template)


def _by_name(tree: Any) -> Iterator[int]:
    for leaf in jax.tree.leaves(tree, is_leaf=lambda each: isinstance(each, nd.Distribution)):
        if isinstance(leaf, nd.Distribution):
            yield from _by_name(vars(leaf))
        elif isinstance(leaf, _Place):
            yield leaf
