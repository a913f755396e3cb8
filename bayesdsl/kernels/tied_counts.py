"""Counts that an equality ties together, such as an observed sum, move by slices along directions that keep it."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from bayesdsl.errors import quoted
from bayesdsl.graph.algebra import lifted
from bayesdsl.graph.evaluate import Values
from bayesdsl.graph.node import variable
from bayesdsl.kernels.gibbs import ConjugateDraw
from bayesdsl.kernels.protocol import InOrder, Kernel, State, States, Updates, for_chains
from bayesdsl.kernels.rules import WON_THE_RACE, AlternativeDraft, Candidate, Draft, in_parallel
from bayesdsl.kernels.slice import SliceSampler
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program import moves
from bayesdsl.program.conditionals import enumeration, hmm
from bayesdsl.program.conditionals.conjugate_pairs import NORMAL, PARETO, Conditional
from bayesdsl.program.constraints import Constraint, Sums, equalities_on, loose_ties, tied_groups
from bayesdsl.program.followers import Follower, followers
from bayesdsl.program.lattice_moves import Lattice
from bayesdsl.program.marginalize import closed_forms, compatible, marginalize

_FIRST_ROUND = "\0first round"
_WIDTH_IN_REACHES = 6.0
_Sums = TypeVar("_Sums", bound=Sums)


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


@dataclass(frozen=True)
class SummedOut(InOrder):
    """A move with some sites summed out, and then their exact draws. It reports for the move."""

    @property
    def main(self) -> Kernel:
        return self.kernels[0]

    def for_many_chains(self) -> Kernel:
        return SummedOut(tuple(kernel.for_many_chains() for kernel in self.kernels))

    def report(self, states: States) -> dict[str, Any]:
        return self.main.report(states[0])


def counts_under_equalities(draft: Draft) -> Iterator[Candidate]:
    """No element of them can change alone. Those that a later rule draws jointly and exactly are left to it."""
    equalities = equalities_on(draft.program, draft.open)
    for names in tied_groups(draft.program, equalities):
        if not _has_an_exact_draw(draft, names):
            own = _reading(equalities, names)
            kernel, words = _slices(draft, names, own)
            factors = quoted(dict.fromkeys(each.factor for each in own))
            yield Candidate.of(names, kernel, words, f"no count can change alone under the constraint of {factors}")


def joint_counts(draft: Draft) -> AlternativeDraft | None:
    """Moves along narrow ridges: of a count that is nearly all of another, a measured sum, or a count and its rate."""
    program, fresh = draft.program, draft.restarted(draft.program)
    loose, equalities = loose_ties(program, fresh.open), equalities_on(program, fresh.open)
    inexact = [name for step in draft.steps if not step.exact for name in step.sites if name in fresh.open]
    moved: list[tuple[list[str], list[Follower]]] = []
    for names in tied_groups(program, [*loose, *equalities]):
        moved += [(names, [])] if _reading(loose, names) and not _has_an_exact_draw(fresh, names) else []
        moved += [(names, found)] if (found := list(followers(program, names, inexact, draft.points[0]))) else []

    def step(names: list[str], following: list[Follower]) -> Candidate:
        own = _reading(equalities, names)
        if not following:
            return Candidate.of(names, *_slices(fresh, names, own, _reading(loose, names)), WON_THE_RACE)
        lattice = Lattice.of(
            program, names, own, _spreads(draft, names), loose=_reading(loose, names), followers=following
        )
        words = f"{_words(lattice)}; with {quoted(each.site.name for each in following)} following"
        return Candidate.of(names, LatticeSlices.of(lattice), words, WON_THE_RACE)

    def with_the_moves() -> Draft:
        return replace(draft, steps=(*itertools.starmap(step, moved), *draft.steps))

    return AlternativeDraft("joint_counts", "moving counts together", with_the_moves) if moved else None


def _words(lattice: Lattice) -> str:
    return f"integer slice along directions that keep the sums{in_parallel(lattice.width)}"


def _reading(sums: Sequence[_Sums], names: list[str]) -> list[_Sums]:
    return [each for each in sums if not each.matrices.keys().isdisjoint(names)]


def _slices(
    draft: Draft, names: list[str], equalities: Sequence[Constraint], loose: Sequence[Sums] = ()
) -> tuple[Kernel, str]:
    marginal, forms = draft.program, _parents_to_sum_out(draft, names)
    for form in forms:
        marginal = marginalize(marginal, form, draft.points[0]).program
    lattice = Lattice.of(draft.program, names, equalities, _spreads(draft, names), loose=loose, marginal=marginal)
    if not forms:
        return LatticeSlices.of(lattice), _words(lattice)
    kernel = SummedOut((LatticeSlices.of(lattice), *map(ConjugateDraw, forms)))
    return kernel, f"{_words(lattice)}, with {quoted(form.site.name for form in forms)} summed out"


def _parents_to_sum_out(draft: Draft, names: list[str]) -> list[Conditional]:
    """A large count and its own rate pin each other down. One that rows share stays, so that they move in parallel."""
    program, found = draft.program, []
    for parent in [name for name in draft.open if not program.is_discrete(name) and name not in program.lumped]:
        rows = [factor.terms.size for factor in program.children(parent) if factor.name in names]
        if rows and max(rows) <= program.sites[parent].size:
            found += closed_forms(program, [parent], draft.points)
    conjugate = [form for form in found if isinstance(form, Conditional) and form.family not in (PARETO, NORMAL)]
    return [form for form in compatible(program, conjugate) if isinstance(form, Conditional)]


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
