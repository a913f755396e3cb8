"""Where doubtful elements can have an effect."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from bayesdsl.graph.bounds import Bounds
from bayesdsl.graph.links import reach
from bayesdsl.graph.matrix import TooLargeError
from bayesdsl.graph.node import Node, reading
from bayesdsl.numerics.arrays import HostArray

Cycles = Mapping[Node, Sequence[Node]]
"""Variables that stand for the carries of loops, each with the nodes that it comes from, which may read it in turn."""


def spread(roots: Sequence[Node], doubt: Node, cycles: Cycles) -> list[HostArray]:
    """The elements of each root that may depend on the variable `doubt`."""
    seeds, bounds = {doubt}, Bounds({})
    while True:
        found: dict[Node, HostArray] = {}
        for node in reading([*roots, *itertools.chain(*cycles.values())], [min(seed.reads) for seed in seeds]):
            found[node] = np.full(node.size, node.operation is None)
            for position, source in enumerate(node.inputs):
                if source in found and found[source].any():
                    found[node] |= _passed_on(node, position, found[source]) & ~_is_cut(node, position, bounds)
        more = {each for each, nodes in cycles.items() if any(node in found and found[node].any() for node in nodes)}
        if more <= seeds:
            return [found.get(root, np.zeros(root.size, bool)).reshape(root.shape) for root in roots]
        seeds |= more


def _passed_on(node: Node, position: int, flags: HostArray) -> HostArray:
    try:
        links = None if node.dtype is None else reach(node, position)
    except TooLargeError:
        links = None
    return np.asarray(links is None or links @ flags.astype(float) > 0)


def _is_cut(node: Node, position: int, bounds: Bounds) -> HostArray:
    """Where the other input settles the result, as 0 does that of a product."""
    if node.op not in ("mul", "and") and not (node.op == "or" and node.dtype == np.bool_):
        return np.array(False)
    (low, high), settling = bounds.of(node.inputs[1 - position]), node.op == "or"
    return np.broadcast_to((low == settling) & (high == settling), node.shape).ravel()
