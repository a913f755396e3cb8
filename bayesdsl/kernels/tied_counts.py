"""Counts that an equality ties together, such as an observed sum, move by slices along directions that keep it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesdsl.errors import quoted
from bayesdsl.graph.algebra import lifted
from bayesdsl.graph.evaluate import Values
from bayesdsl.graph.node import variable
from bayesdsl.kernels.protocol import Kernel, State, States, Updates, for_chains
from bayesdsl.kernels.rules import Candidate, Draft, in_parallel
from bayesdsl.kernels.slice import SliceSampler
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program import moves
from bayesdsl.program.conditionals import enumeration, hmm
from bayesdsl.program.constraints import equalities_on, tied_groups
from bayesdsl.program.lattice_moves import Lattice

_FIRST_ROUND = "\0first round"
_WIDTH_IN_REACHES = 6.0


@dataclass(frozen=True, eq=False)
class LatticeSlices(Kernel):
    """Slices in a few rounds of a `Lattice`, from one that is picked at random. Each direction has its own width."""

    slices: SliceSampler
    widths: HostArray
    """To begin with, by round and direction."""
    kind = SliceSampler.kind
    warmup = SliceSampler.warmup

    @classmethod
    def of(cls, lattice: Lattice) -> "LatticeSlices":
        first = variable(_FIRST_ROUND, (), np.int64)
        which = lifted(lambda first, at: (first + at) % len(lattice.rounds))(first, moves.position)
        return cls(SliceSampler(moves.on_lattice(lattice, which)), 1 + _WIDTH_IN_REACHES * lattice.reaches)

    def init(self, chains: Sequence[Values]) -> tuple[list[Updates], States]:
        updates, states = replace(self.slices, move=replace(self.slices.move, repeats=len(self.widths))).init(chains)
        return updates, states | for_chains(len(chains), width=self.widths)

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        count, repeats = len(self.widths), self.slices.move.repeats
        if count == repeats:
            return self.slices.step({**values, _FIRST_ROUND: 0}, state, random, adaptation_rate)
        first = (count * random.uniform()).astype(int)
        rows = (first + np.arange(repeats)) % count
        own = jax.tree.map(lambda each: jnp.asarray(each)[rows], state)
        updates, own = self.slices.step({**values, _FIRST_ROUND: first}, own, random.fork(), adaptation_rate)
        return updates, jax.tree.map(lambda each, new: jnp.asarray(each).at[rows].set(new), state, own)

    def adapt(self, states: States, *, reshape: bool) -> States:
        return self.slices.adapt(states, reshape=reshape)

    def for_many_chains(self) -> Kernel:
        return replace(self, slices=self.slices.for_many_chains())

    def work(self, states: States) -> float:
        return self.slices.work(states)

    def report(self, states: States) -> dict[str, Any]:
        return self.slices.report(states)


def counts_under_equalities(draft: Draft) -> Iterator[Candidate]:
    """No element of them can change alone. Those that a later rule draws jointly and exactly are left to it."""
    program = draft.program
    equalities = equalities_on(program, draft.open)
    for names in tied_groups(program, equalities):
        if _has_an_exact_draw(draft, names):
            continue
        own = [each for each in equalities if not each.matrices.keys().isdisjoint(names)]
        lattice = Lattice.of(program, names, own, _spreads(draft, names))
        reason = f"no count can change alone under the constraint of {quoted(dict.fromkeys(e.factor for e in own))}"
        words = f"integer slice along directions that keep the sums{in_parallel(lattice.width)}"
        yield Candidate.of(names, LatticeSlices.of(lattice), words, reason)


def _has_an_exact_draw(draft: Draft, names: list[str]) -> bool:
    program = draft.program
    if len(names) == 1 and hmm.derive(program, names[0]) is not None:
        return True
    groups = program.connected([name for name in draft.open if enumeration.is_finite(program, name)])
    return any(set(names) <= set(group) and enumeration.jointly(program, group) is not None for group in groups)


def _spreads(draft: Draft, names: list[str]) -> HostArray:
    """As for Poisson counts of the sizes that they start at."""
    sizes = [np.concatenate([np.ravel(point[name]) for name in names]) for point in draft.points]
    return np.asarray(np.sqrt(0.25 + np.abs(sizes).mean(axis=0)))
