"""Which unknowns belong to one unit of cross-validation, or to a few, and so are to be integrated out.

The density of a unit given the other units and some of the unknowns gives valid importance weights, whichever unknowns
are integrated out (Li and others, 2016). The choice decides only whether those weights work: they cannot where leaving
a unit out frees an unknown to take values that no draw has.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from bayesdsl.comparison.units import Units
from bayesdsl.graph.jacobian import sparsity
from bayesdsl.graph.node import Node, constant
from bayesdsl.language.noiseless import Subspace
from bayesdsl.language.statements import Factor, Site, Statements, missing_cells_of, steps_of
from bayesdsl.language.tracing import IMPROPER
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.numerics.sparse import indicator, row_of_entries, selection
from bayesdsl.predictive.pointwise import terms_of_seen_cells
from bayesdsl.program.conditionals import hmm
from bayesdsl.program.conditionals.enumeration import value_counts
from bayesdsl.program.independence import Coupling
from bayesdsl.program.program import Program
from bayesdsl.program.rewrites import masked
from bayesdsl.program.rolling import Rolling, roll
from bayesdsl.program.transforms import transform_of
from bayesdsl.results.compact import Compact, as_compact
from bayesdsl.results.fit import Draws
from bayesdsl.sampling.each_draw import held_draws

_FEW_VALUES = 64
"""A discrete unknown with more values than this, in order, is summed over a window around its draws."""
_MOST_STATES = 4096
_WIDEST, _WIDEST_SHARED = 64, 8
_MOST_SHARED_TERMS = 256
_MOST_SHARED_SCORES = 2**17
_MOST_PASSES = 64
_MOST_COLOURS = 8
_LARGEST_DENSE = 10**6
_DRAWS_FOR_A_WINDOW = 500

Stored = dict[str, Compact]
"""The draws of some sites, with the chains end to end."""


def stored_draws(statements: Statements, fit: Draws) -> tuple[Stored, int]:
    """Those of all the sites that the fit kept, and their number."""
    kept = {*fit, *(missing_cells_of(name) for name in statements.imputed if name in fit)}
    count = fit.dataset.sizes["chain"] * fit.dataset.sizes["draw"]
    return held_draws(statements, fit, frozenset(statements.sites.keys() & kept)), count


class Choice(NamedTuple):
    """Some units, and the elements to integrate out of their densities."""

    units: HostArray
    elements: HostArray


@dataclass(frozen=True)
class Groups:
    """Of chosen elements, such that no term reads two groups. Whatever is in none has -1."""

    of_elements: HostArray
    of_terms: HostArray
    count: int


@dataclass(frozen=True)
class Windows:
    """The values that the elements of discrete sites are summed over. A continuous element has the one value 0."""

    low: HostArray
    high: HostArray
    least_drawn: HostArray
    most_drawn: HostArray

    def at(self, level: int) -> tuple[HostArray, HostArray]:
        """The lowest value and the number of values. Each level reaches three times as far beyond the draws."""
        margin = (2 + (self.most_drawn - self.least_drawn).clip(max=2**40) // 4) * 3**level
        low, high = np.maximum(self.low, self.least_drawn - margin), np.minimum(self.high, self.most_drawn + margin)
        return low, high - low + 1


class Dependencies:
    """Which elements of the sites each term of the joint density reads, and which units depend on each element.

    Terms and elements are each numbered end to end. A vector that a constraint ties together is one element.
    """

    def __init__(self, statements: Statements, units: Units, stored: Stored) -> None:
        program, self._rolling = _rolled(statements, units, stored)
        self.program, self.units, self.stored = program, units, self.joined(stored)
        members = {name: self._rolling.factors.get(name, [name]) for name in program.factors}
        self.rows = {
            name: np.concatenate([units.of_terms[each] for each in own], None)
            for name, own in members.items()
            if own[0] in units.of_terms
        }
        """For each factor of the likelihood, the unit of each term."""
        factors = self.program.factors.values()
        self.terms = _slices({each.name: each.terms.size for each in factors})
        self.unit = np.concatenate([self.rows.get(each.name, np.full(each.shape, -1)) for each in factors], None)
        """Of each term that is a row."""
        self.sites = {name: site for name, site in program.sites.items() if _has_a_plain_prior(program, site)}
        self.elements = _slices({name: site.size // _cells(site) for name, site in self.sites.items()})
        self._is_eligible = np.ones(max((each.stop for each in self.elements.values()), default=0), bool)
        self._is_opaque = ~self._is_eligible
        self.subjects = sparse.vstack([self._subjects(each) for each in factors], format="csr")
        """For a term of a prior, the elements whose density it is."""
        reads = sparse.vstack([self._pattern(each.terms) for each in factors], format="csr") + self.subjects
        self._direct, (least, most) = self._owners(reads)
        self.is_barren = least > most
        """No data depend on it, so it integrates to one."""
        self.is_kept = (np.diff(self.subjects.indptr) == 0) | (self.subjects @ ~self.is_barren > 0)
        self.reads = sparse.csr_array(sparse.diags_array(self.is_kept.astype(float)) @ reads)
        self.reads.eliminate_zeros()
        self._owner = np.where(least == most, least, -1)
        self.widths = self._widths()
        self._is_eligible &= ~self.is_barren & ~self._is_opaque & (self.subjects.sum(axis=0) > 0)
        for name, site in program.sites.items():  # moving a bound would move the site that it bounds
            if not site.support.is_discrete and not (name in self.sites and self.is_barren[self.elements[name]].all()):
                for bound in (each for end in (site.support.low, site.support.high) if end for each in end.reads):
                    self._is_eligible[self.elements.get(bound, slice(0))] = False
        self.chain = next(filter(self._is_a_chain, self.sites), None)
        """A site of hidden Markov states, which the forward algorithm sums out."""
        self.is_in_chain = np.zeros_like(self._is_eligible)
        self.is_in_chain[self.elements.get(self.chain or "", slice(0))] = True
        self.windows = self._windows()

    def joined(self, draws: Stored) -> Stored:
        """By the names of the program, in which the sites of a Python loop are one vector."""
        members = self._rolling.members
        return {
            name: as_compact(self._rolling.joined({each: draws[each][:] for each in members[name]})[name])
            if name in members
            else draws[name]
            for name in self._rolling.vectors(draws)
        }

    def first_choices(self) -> list[Choice]:
        """Each unit's own unknowns, and all discrete ones that can be summed. No Pareto k would show that they fail."""
        own = self._grown(self.is_in_chain & self._is_eligible, self._owner >= 0)
        return self._choices(np.ones(self.units.count, bool), own, self.widths == 0)

    def further_choices(self, earlier: Choice, failed: HostArray) -> list[Choice]:
        """For the units whose weights failed, the continuous unknowns that they share with a few others too."""
        wanted = (self.widths > 0) & (self._is_row_of(failed) @ self.reads > 0)
        choices = self._choices(failed, earlier.elements, wanted)
        return [
            Choice(gains, elements)
            for units, elements in choices
            if (gains := units & self.units_reading(elements & ~earlier.elements)).any()
        ]

    def choice_of_own(self, cells: dict[str, HostArray]) -> tuple[Choice, list[str]]:
        """To integrate out these cells of each site, unit by unit; and the sites for which that cannot be done."""
        wanted, cells = np.zeros_like(self._is_eligible), self._rolling.joined(cells)
        for name in cells.keys() & self.sites.keys():
            site = self.sites[name]
            wanted[self.elements[name]] = cells[name].reshape(-1, _cells(site)).any(axis=1)
        chosen = self._grown(np.zeros_like(wanted), wanted & (self._owner >= 0))
        left = wanted & ~chosen & ~self.is_barren
        names = [name for name in cells if (left[self.elements[name]] if name in self.sites else cells[name]).any()]
        return Choice(np.ones(self.units.count, bool), chosen), list(self._rolling.names(names))

    def groups(self, elements: HostArray) -> Groups:
        chosen = np.flatnonzero(elements)
        found = np.full(len(elements), -1)
        if not chosen.size:
            return Groups(found, np.full(len(self.unit), -1), 0)
        parts = Coupling({"": self.reads[:, chosen]}, {"": self.unit.shape}).components()
        found[chosen] = parts.group
        return Groups(found, parts.source_indices[""].value.astype(int), parts.count)

    def groups_for(self, choice: Choice) -> Groups:
        """Less those that the chosen units do not read."""
        groups = self.groups(choice.elements)
        needed = np.isin(groups.of_elements, groups.of_terms[self._is_row_of(choice.units)])
        return self.groups(choice.elements & needed)

    def units_reading(self, elements: HostArray) -> HostArray:
        return np.isin(np.arange(self.units.count), self.unit[self.reads @ elements > 0])

    def _is_row_of(self, units: HostArray) -> HostArray:
        return np.asarray(np.append(units, False)[self.unit])

    def _choices(self, units: HostArray, elements: HostArray, wanted: HostArray) -> list[Choice]:
        """Site by site, from the largest. States that their prior ties together take turns, given their neighbours."""
        wanted = wanted & self._is_eligible
        for place in sorted(self.elements.values(), key=lambda each: each.start - each.stop):
            if (wanted[place] & ~elements[place]).any():
                extra = np.zeros_like(wanted)
                extra[place] = wanted[place]
                elements = self._grown(elements, extra)
        if not (wanted & ~elements & (self._direct >= 0)).any():
            return [Choice(units, elements)]
        holder = np.where((wanted | elements) & ~self.is_in_chain, np.maximum(self._direct, self._owner), -1)
        held = np.flatnonzero(holder >= 0)
        by_unit = self.reads[:, held] @ selection(holder[held], self.units.count)
        colours = Coupling({"": by_unit}, {"": self.unit.shape}).colours()
        if colours is None or len(colours) > _MOST_COLOURS:
            return [Choice(units, elements)]
        turns = [units & (colour.group >= 0) for colour in colours]
        common = elements & (holder < 0)
        return [Choice(each, self._grown(common, np.append(each, False)[holder])) for each in turns if each.any()]

    def _grown(self, elements: HostArray, extra: HostArray) -> HostArray:
        """With the extra elements, wherever their groups stay small enough to integrate."""
        both = elements | (extra & self._is_eligible)
        groups = self.groups(both)

        def sums(group: HostArray, values: HostArray) -> HostArray:
            return np.bincount(group + 1, values, groups.count + 1)[1:]

        width = sums(groups.of_elements, self.widths)
        states = np.exp(sums(groups.of_elements, np.log(self.windows.at(0)[1])).clip(max=100)).round()
        terms, rows = (sums(groups.of_terms, each) for each in (self.is_kept, self.unit >= 0))
        is_local = (width <= _WIDEST_SHARED) & (terms <= _MOST_SHARED_TERMS) & (2 * rows <= (self.unit >= 0).sum())
        may_be_shared = (states * terms <= _MOST_SHARED_SCORES) & ((width == 0) | is_local)
        fits = (width <= _WIDEST) & (states <= _MOST_STATES) & (may_be_shared | (self._unit_counts(groups) <= 1))
        return np.asarray(elements | np.append(fits, False)[groups.of_elements])

    def _unit_counts(self, groups: Groups) -> HostArray:
        rows = (groups.of_terms >= 0) & (self.unit >= 0)
        pairs = indicator(groups.of_terms[rows], self.unit[rows], (groups.count, self.units.count))
        return np.asarray(np.diff(pairs.indptr))

    def _is_a_chain(self, name: str) -> bool:
        """One that has too many paths to list, and few enough units to leave each out in a pass of its own."""
        own = np.zeros_like(self._is_eligible)
        own[self.elements[name]] = ~self.is_barren[self.elements[name]]
        if not self.program.is_discrete(name) or not own.any() or not self._is_eligible[own].all():
            return False
        groups = self.groups(own)
        log_paths = np.bincount(groups.of_elements[own]).max() * np.log(value_counts(self.program, name).max())
        if log_paths <= np.log(_FEW_VALUES) or self._unit_counts(groups).max() > _MOST_PASSES:
            return False
        factors = {
            key: masked(each, constant(self.is_kept[self.terms[key]].reshape(each.shape)))
            for key, each in self.program.factors.items()
        }
        return hmm.derive(replace(self.program, factors=factors), name) is not None

    def _pattern(self, node: Node) -> sparse.csr_array:
        rows, columns = [np.zeros(0, int)], [np.zeros(0, int)]
        for name in node.reads & self.sites.keys():
            site = self.sites[name]
            reads = None if site.size == 1 and node.size > _LARGEST_DENSE else sparsity(node, {name: site.size})
            if reads is None and node.size * site.size > _LARGEST_DENSE:
                self._is_opaque[self.elements[name]] = True
                continue
            reads = sparse.csr_array(np.ones((node.size, site.size))) if reads is None else reads
            rows.append(row_of_entries(reads))
            columns.append(self.elements[name].start + reads.indices // _cells(site))
        return indicator(np.concatenate(rows), np.concatenate(columns), (node.size, len(self._is_eligible)))

    def _subjects(self, factor: Factor) -> sparse.csr_array:
        """A missing step of an observed series is a term of the likelihood, and acts as the prior of its cell."""
        is_prior = factor.role == "prior" and factor.name.removesuffix(steps_of("")) in self.sites
        is_open = self.unit[self.terms[factor.name]] < 0
        if not (is_prior or (factor.name in self.rows and factor.mask.is_constant)) or not is_open.any():
            return sparse.csr_array((factor.terms.size, len(self._is_eligible)))
        cells = self._pattern(factor.value)
        terms = row_of_entries(cells) // (factor.value.size // factor.terms.size)
        kept = (is_open & factor.mask.value.ravel())[terms]
        return indicator(terms[kept], cells.indices[kept], (factor.terms.size, cells.shape[1]))

    def _owners(self, reads: sparse.csr_array) -> tuple[HostArray, tuple[HostArray, HostArray]]:
        """The one unit that reads each element, or -1; and the first and last units that depend on it at any remove."""
        count, is_prior = self.units.count, np.diff(self.subjects.indptr) > 0
        of_rows = sparse.csr_array(reads[~is_prior].T)
        unit = self.unit[~is_prior]  # any other term, such as a `factor`, ties an element to all units
        least = np.where(self._is_opaque, -1, _least(of_rows, unit, count))
        most = np.where(self._is_opaque, count, -_least(of_rows, -np.where(unit < 0, count, unit), 1))
        direct = np.where(least == most, least, -1)
        subjects, parents = self.subjects[is_prior], sparse.csr_array(reads[is_prior].T)
        while True:
            lower = np.minimum(least, _least(parents, _least(subjects, least, count), count))
            higher = np.maximum(most, -_least(parents, _least(subjects, -most, 1), 1))
            if np.array_equal(lower, least) and np.array_equal(higher, most):
                return direct, (least, most)
            least, most = lower, higher

    def _widths(self) -> HostArray:
        """The number of unconstrained coordinates of each element."""
        widths = np.zeros(len(self._is_eligible), int)
        for name, site in self.sites.items():
            place = self.elements[name]
            if site.support.joint is None:
                widths[place] = not site.support.is_discrete
            elif site.size == _cells(site) and self._owner[place.start] < 0:
                widths[place], self._is_eligible[place] = site.size, False  # a global one need not be traced
            else:
                widths[place] = transform_of(site).unconstrained.size * _cells(site) // site.size
        return widths

    def _windows(self) -> Windows:
        ends = np.zeros((4, len(self._is_eligible)))
        for name, site in self.sites.items():
            if site.support.is_discrete and name != self.chain:
                low, high = (np.broadcast_to(end, site.shape).ravel() for end in self.program.ranges[name])
                least, most = low, high
                has_order = "Categorical" not in self.program.factors[name].family_name
                if name in self.stored and has_order and (high - low).max() >= _FEW_VALUES:
                    stride = math.ceil(len(self.stored[name]) / _DRAWS_FOR_A_WINDOW)
                    drawn = self.stored[name][::stride].reshape(-1, site.size)
                    least, most = drawn.min(axis=0), drawn.max(axis=0)
                ends[:, self.elements[name]] = low, high, least, most
        return Windows(*ends)


def _rolled(statements: Statements, units: Units, stored: Stored) -> tuple[Program, Rolling]:
    """With its loops rolled, and with the density of only the cells that were seen in each row."""
    program, kept = Program.of(statements), list(units.of_cells)
    for factor in [program.factors[name] for name in units.of_terms]:
        if (terms := terms_of_seen_cells(statements, factor)) is not factor.terms:
            program, kept = program.with_factor(replace(factor, terms=terms)), [*kept, factor.name]
    return roll(program, kept, pinned=stored) or (program, Rolling())


def _cells(site: Site) -> int:
    """In one element."""
    return 1 if site.support.joint is None else math.prod(site.event_shape)


def _has_a_plain_prior(program: Program, site: Site) -> bool:
    prior, joint = program.factors[site.name], site.support.joint
    has_coordinates = joint is None or not (site.support.is_discrete or isinstance(joint, Subspace))
    is_plain = prior.atoms is None and prior.weight.equals(1) and prior.mask.is_constant
    return has_coordinates and is_plain and not issubclass(prior.family, IMPROPER)


def _slices(sizes: dict[str, int]) -> dict[str, slice]:
    ends = np.cumsum(list(sizes.values()), dtype=int).tolist()
    return {name: slice(end - size, end) for (name, size), end in zip(sizes.items(), ends, strict=True)}


def _least(pattern: sparse.csr_array, values: HostArray, of_none: int) -> HostArray:
    """For each row of the pattern, the least of the values in its columns."""
    found, filled = np.full(pattern.shape[0], of_none), np.diff(pattern.indptr) > 0
    found[filled] = np.minimum.reduceat(values[pattern.indices], pattern.indptr[:-1][filled])
    return found
