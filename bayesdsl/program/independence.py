"""Which elements share no factor, so that they may be updated at the same time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from bayesdsl.graph.element_dependence import NONE, dependence
from bayesdsl.graph.jacobian import sparsity
from bayesdsl.graph.matrix import MOST_ENTRIES
from bayesdsl.graph.node import Node, constant
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.numerics.sparse import product_work, row_of_entries
from bayesdsl.program.program import Program
from bayesdsl.thresholds import MOST_COLOURS


@dataclass(frozen=True)
class ColourClass:
    """Groups of elements that may all be updated at once."""

    group: HostArray
    """The group of each element of the sites, laid end to end; -1 for one that waits."""
    count: int
    source_indices: dict[str, Node]
    """For each factor of the blanket, the group that each of its terms reads, or -1."""


def all_at_once(program: Program, name: str) -> ColourClass | None:
    """Each element as its own group, if no term reads two of them."""
    site = program.sites[name]
    source_indices = {}
    for factor in program.blanket([name]):
        found = dependence(factor.terms, site.variable)
        if found is None:
            return None
        source_indices[factor.name] = found.source_index
    return ColourClass(np.arange(site.size), site.size, source_indices)


class Coupling:
    """Which elements of some sites each term of their blanket reads."""

    def __init__(self, patterns: dict[str, sparse.csr_array], shapes: dict[str, tuple[int, ...]]) -> None:
        self.patterns, self._shapes = patterns, shapes
        self._reads = sparse.vstack(list(patterns.values()), format="csr")

    @classmethod
    def of(cls, program: Program, names: Sequence[str], most: float = math.inf) -> "Coupling | None":
        """None if some term may read them all, or is soon seen to read more than `most`."""
        patterns = {}
        for factor in program.blanket(names):
            found = sparsity(factor.terms, program.layout(names), most)
            if found is None:
                return None
            patterns[factor.name] = found
        return cls(patterns, {name: program.factors[name].shape for name in patterns})

    def components(self) -> ColourClass:
        """The smallest groups that no term reads two of."""
        terms, size = self._reads.shape
        joined = sparse.block_array(
            [[sparse.csr_array((size, size)), self._reads.T], [None, sparse.csr_array((terms, terms))]]
        )
        labels = connected_components(joined, directed=False)[1][:size]
        return self.in_groups(np.unique(labels, return_inverse=True)[1])

    def colours(self) -> list[ColourClass] | None:
        """A few colour classes that between them update every element, each on its own; None if it takes many."""
        transposed = sparse.csr_array(self._reads.T)
        if np.diff(self._reads.indptr).max() > MOST_COLOURS or product_work(transposed, self._reads) > MOST_ENTRIES:
            return None
        neighbours = transposed @ self._reads
        colour = np.full(neighbours.shape[0], -1)
        for element in range(colour.size):
            taken = set(
                colour[neighbours.indices[neighbours.indptr[element] : neighbours.indptr[element + 1]]].tolist()
            )
            colour[element] = next(k for k in range(MOST_COLOURS + 1) if k not in taken)
            if colour[element] == MOST_COLOURS:
                return None
        return [self.in_groups(np.where(colour == k, np.cumsum(colour == k) - 1, -1)) for k in range(colour.max() + 1)]

    def in_groups(self, group: HostArray) -> ColourClass:
        """With this group for each element, or -1. No term may read two groups."""
        source_indices = {}
        for name, reads in self.patterns.items():
            met = group[reads.indices]
            source_index = np.full(reads.shape[0], NONE)
            source_index[row_of_entries(reads)[met >= 0]] = met[met >= 0]
            source_indices[name] = constant(source_index.reshape(self._shapes[name]))
        return ColourClass(group, int(group.max()) + 1, source_indices)


def components(program: Program, names: Sequence[str]) -> ColourClass:
    """The smallest groups of the sites' elements that no term is known to read two of."""
    coupling = Coupling.of(program, names)
    return one_group(program, names) if coupling is None else coupling.components()


def one_group(program: Program, names: Sequence[str]) -> ColourClass:
    indices = {factor.name: constant(np.broadcast_to(np.int32(0), factor.shape)) for factor in program.blanket(names)}
    return ColourClass(np.zeros(program.size(names), int), 1, indices)


def colouring(program: Program, name: str, most: int = MOST_COLOURS) -> list[ColourClass] | None:
    """All elements at once, or by colours; None if they must go one at a time."""
    if (colour := all_at_once(program, name)) is not None:
        return [colour]
    coupling = Coupling.of(program, [name], most)
    return None if coupling is None else coupling.colours()


def is_elementwise(program: Program, name: str) -> bool:
    """Whether all the site's elements can be updated at once, each on its own."""
    return program.sites[name].support.joint is None and len(colouring(program, name, 1) or ()) == 1
