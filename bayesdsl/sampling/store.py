"""Where draws are gathered: one compact array a quantity, which grows and shrinks in place, so none is held twice."""

import math
from collections.abc import Mapping

import numpy as np

from bayesdsl.graph.bounds import Bounds
from bayesdsl.graph.node import Node
from bayesdsl.language.statements import Statements, missing_cells_of, ranges
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.numerics.batching import batch_size, batches
from bayesdsl.results.compact import Compact, narrowest
from bayesdsl.results.records import Arrays


def bytes_by_name(nodes: Mapping[str, Node], statements: Statements, cells: Arrays) -> dict[str, int]:
    """The most that one draw of each can take in a `Store`."""
    bounds, sizes = Bounds(ranges(statements.sites)), {}
    for name, node in nodes.items():
        size, dtype = int(cells[name].sum()) if name in cells else node.size, node.dtype
        if name in cells and missing_cells_of(name) in statements.sites:
            node = statements.sites[missing_cells_of(name)].variable
        if dtype.kind == "i" and size:
            low, high = bounds.of(node)
            dtype = narrowest(np.nan_to_num([np.min(low), np.max(high)], nan=2**62).clip(-(2**62), 2**62).astype(int))
        sizes[name] = size * dtype.itemsize
    return sizes


class Store:
    """Draws as (chain, draw, ...), with `room` for so many in each chain."""

    def __init__(self, nodes: Mapping[str, Node | HostArray], cells: Arrays, chains: int) -> None:
        """The `nodes` give the shape and type of a draw. Of the quantities in `cells`, only those elements vary."""
        self._quantities = {name: _Quantity(node, cells.get(name)) for name, node in nodes.items()}
        self._chains, self.room = chains, 0

    def draws(self, length: int) -> dict[str, Compact]:
        """The first of each chain. They are views, which `keep` and `resize` spoil."""
        return {
            name: Compact(self._by_chain(each)[:, :length], each.dtype, each.cells, each.fixed)
            for name, each in self._quantities.items()
        }

    def write(self, block: Arrays, start: int) -> None:
        for name, each in self._quantities.items():
            if block[name].size:
                held = each.admitted(block[name])
                self._by_chain(each)[:, start : start + held.shape[1]] = held

    def keep(self, draws: HostArray) -> None:
        """Move these draws, which are in rising order, to the start of each chain."""
        for each in self._quantities.values():
            each.move(self._rows(self.room, draws), self._rows(self.room, np.arange(len(draws))))

    def resize(self, room: int, length: int) -> None:
        """The first `length` draws of each chain are kept."""
        old, new = (self._rows(each, np.arange(length)) for each in (self.room, room))
        for each in self._quantities.values():
            if room > self.room:
                each.resize(self._chains * room)
                each.move(old[::-1], new[::-1])
            elif room < self.room:
                each.move(old, new)
                each.resize(self._chains * room)
        self.room = room

    def _rows(self, room: int, draws: HostArray) -> HostArray:
        return (room * np.arange(self._chains)[:, None] + draws).ravel()

    def _by_chain(self, quantity: "_Quantity") -> HostArray:
        return quantity.rows.reshape(self._chains, self.room, *quantity.rows.shape[1:])


class _Quantity:
    """Its `rows` are the draws of all chains end to end. Integers take the fewest bytes that all so far have needed."""

    def __init__(self, node: Node | HostArray, cells: HostArray | None) -> None:
        self.dtype, self.cells = np.dtype(node.dtype), cells
        self.fixed = None if cells is None else np.zeros(node.shape, self.dtype)
        shape = node.shape if cells is None else (int(cells.sum()),)
        self.rows = np.empty((0, *shape), narrowest(np.empty(0, self.dtype)))

    def admitted(self, block: HostArray) -> HostArray:
        """What is to be held of it, once the rows can hold that."""
        if self.cells is not None:
            self.fixed, block = np.array(block[0, 0]), block[:, :, self.cells]
        self.rows = self.rows.astype(np.promote_types(self.rows.dtype, narrowest(block)), copy=False)
        return block

    def move(self, sources: HostArray, targets: HostArray) -> None:
        """In their order, so no target may be a later source."""
        for batch in batches(len(sources), batch_size(math.prod(self.rows.shape[1:]), len(sources))):
            self.rows[targets[batch]] = self.rows[sources[batch]]

    def resize(self, count: int) -> None:
        """The system maps the same pages anew. It could not for a large `np.empty`, which asks for huge pages."""
        shape = (count, *self.rows.shape[1:])
        try:
            self.rows.resize(shape)
        except ValueError:  # something still has a view of it
            old, self.rows = self.rows, np.empty(shape, self.rows.dtype)
            self.rows[: len(old)] = old[:count]
