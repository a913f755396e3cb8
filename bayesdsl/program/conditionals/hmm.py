"""Discrete sites whose elements form chains along the last axis: no term reads more than two neighbours."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from bayesdsl.graph import build
from bayesdsl.graph.algebra import lifted, sum_of
from bayesdsl.graph.element_dependence import NONE
from bayesdsl.graph.evaluate import Values, evaluate_on_host, substitute
from bayesdsl.graph.jacobian import sparsity
from bayesdsl.graph.node import Node, constant, variable
from bayesdsl.graph.sums import by_group
from bayesdsl.language.statements import Site
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.program.conditionals.enumeration import value_counts
from bayesdsl.program.program import Program

EVEN, ODD = "\0even", "\0odd"
_MOST_TRANSITIONS = 50_000_000


@dataclass(frozen=True)
class StateChain:
    site: Site
    lowest: int
    states: int
    single: Node
    """(chain, time): the terms that read one element, with all in the state `EVEN`."""
    pair: Node
    """(chain, time): those that read it and the next, with even times in the state `EVEN` and odd ones in `ODD`."""

    def feasible(self, values: Values, rng: np.random.Generator) -> HostArray:
        """A random path through each chain that meets as few impossible terms as it can, found on the host."""
        states = range(self.states)

        def faults(node: Node, even: int, odd: int) -> HostArray:
            return ~np.isfinite(evaluate_on_host([node], {**values, EVEN: even, ODD: odd})[0])

        single = (
            np.array([faults(self.single, state, 0) for state in states])
            + rng.uniform(size=(self.states, *self.single.shape)) / self.site.size
        )
        pair = np.array([[faults(self.pair, even, odd) for odd in states] for even in states])
        cost, pointers = single[..., 0], []
        for time in range(single.shape[-1] - 1):
            through = cost[:, None] + (pair[..., time].swapaxes(0, 1) if time % 2 else pair[..., time])
            cost = through.min(axis=0) + single[..., time + 1]
            pointers.append(through.argmin(axis=0))
        path = [cost.argmin(axis=0)]
        for pointer in reversed(pointers):
            path.append(np.take_along_axis(pointer, path[-1][None], axis=0)[0])
        return np.stack(path[::-1], axis=-1).reshape(self.site.shape)


def derive(program: Program, name: str) -> StateChain | None:
    site, (low, high) = program.sites[name], program.ranges[name]
    states = value_counts(program, name).max()
    if not site.shape or site.shape[-1] < 3 or np.ptp(low) or np.ptp(high) or site.size * states**2 > _MOST_TRANSITIONS:
        return None
    length = site.shape[-1]
    sums: tuple[list[Node], list[Node]] = ([], [])
    for factor in program.blanket([name]):
        reads = sparsity(factor.terms, {name: site.size})
        if reads is None:
            return None
        reads.sort_indices()
        counts, padded = np.diff(reads.indptr), np.r_[reads.indices, 0, 0]
        first, second = padded[reads.indptr[:-1]], padded[reads.indptr[:-1] + 1]
        if (counts > 2).any() or ((counts == 2) & ((second != first + 1) | (second % length == 0))).any():
            return None
        for count, parts in enumerate(sums, 1):
            if (counts == count).any():
                source_index = constant(np.where(counts == count, first, NONE).astype(np.int32).reshape(factor.shape))
                parts.append(by_group(factor.terms, source_index, site.size, [name]))
    if not sums[1]:
        return None
    lowest = int(low.min())
    even, odd = (
        lifted(lambda state: lowest + state.astype(np.int64))(variable(key, (), np.int32)) for key in (EVEN, ODD)
    )
    alternating = lifted(lambda even, odd: jnp.where(np.arange(length) % 2 == 0, even, odd))(even, odd)
    single, pair = (
        build.reshape(
            build.broadcast(
                substitute([sum_of(parts)], {site.variable: build.broadcast(value, site.shape)})[0], (site.size,)
            ),
            (site.size // length, length),
        )
        for parts, value in zip(sums, (even, alternating), strict=True)
    )
    return StateChain(site, lowest, int(states), single, pair)
