"""Where doubtful elements can have an effect."""

from collections.abc import Mapping, Sequence

import numpy as np

from bayesdsl.graph.links import reach
from bayesdsl.graph.matrix import TooLargeError
from bayesdsl.graph.node import Node, reading
from bayesdsl.numerics.arrays import HostArray


def spread(roots: Sequence[Node], doubt: Node, cycles: Mapping[Node, Node]) -> list[HostArray]:
    """The elements of each root that may depend on the variable `doubt`.

    `cycles` are variables that stand for nodes which may read them in turn, as the carries of a loop do.
    """
    seeds = {doubt}
    while True:
        found: dict[Node, HostArray] = {}
        for node in reading([*roots, *cycles.values()], [name for seed in seeds for name in seed.reads]):
            flags = np.full(node.size, node.operation is None)
            for position, source in enumerate(node.inputs):
                if source in found and found[source].any():
                    flags |= _passed_on(node, position, found[source])
            found[node] = flags
        more = {each for each, node in cycles.items() if node in found and found[node].any()}
        if more <= seeds:
            return [found.get(root, np.zeros(root.size, bool)).reshape(root.shape) for root in roots]
        seeds |= more


def _passed_on(node: Node, position: int, flags: HostArray) -> HostArray | bool:
    try:
        links = None if node.dtype is None else reach(node, position)
    except TooLargeError:
        links = None
    passed = True if links is None else links @ flags.astype(float) > 0
    if node.op in ("and", "or") and node.dtype == np.bool_ and (other := node.inputs[1 - position]).is_constant:
        return np.asarray(passed & np.broadcast_to(other.value == (node.op == "and"), node.shape).ravel())
    return passed
