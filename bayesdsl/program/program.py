"""A model as sites and factors, with who reads what."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np

from bayesdsl.errors import ModelError
from bayesdsl.graph.algebra import sum_of
from bayesdsl.graph.bounds import Bounds, Range
from bayesdsl.graph.evaluate import Values, evaluate_on_host
from bayesdsl.graph.jacobian import Layout
from bayesdsl.graph.node import Node
from bayesdsl.graph.sums import total
from bayesdsl.language.statements import Factor, Site, Statements, ranges, steps_of
from bayesdsl.program.chains import as_chain, as_start_and_steps
from bayesdsl.program.simplify import in_parts, tidied, with_idle_cells_unmasked

Recipe = TypeVar("Recipe")


class NotApplicableError(Exception):
    """A derivation does not apply. The message says why, in words fit for a plan."""


@dataclass(frozen=True)
class Program:
    sites: Mapping[str, Site]
    factors: Mapping[str, Factor]
    """By name, in the order declared. A site's prior has the site's name."""
    given: frozenset[str] = frozenset()
    """Sites that never move: data that differ from one chain to another."""
    lumped: frozenset[str] = frozenset()
    """Sites whose priors `underflow.py` has changed at the ends of their ranges."""

    @classmethod
    def of(cls, statements: Statements, given: Iterable[str] = ()) -> "Program":
        """The program for sites that are within their `ranges`, where every kernel keeps them."""
        return cls.of_parts(statements.sites, statements.factors, given)

    @classmethod
    def of_parts(cls, sites: Mapping[str, Site], declared: Mapping[str, Factor], given: Iterable[str]) -> "Program":
        tidy = functools.partial(tidied, bounds := Bounds(ranges(sites)))
        factors = [part for factor in declared.values() for part in in_parts(factor.rewritten(tidy))]
        # Padding may stay flat among a few states, where it does not hold the table of transitions still.
        padded = [name for name, site in sites.items() if site.is_scanned and site.support.is_finite]
        unmasked = [each if each.name in padded else with_idle_cells_unmasked(each, factors) for each in factors]
        by_name = {part.name: part for factor in unmasked for part in as_start_and_steps(factor, bounds)}
        sites = {
            name: as_chain(site, by_name[name]) if steps_of(name) in by_name else site for name, site in sites.items()
        }
        return cls(sites, by_name, frozenset(given))

    @functools.cached_property
    def ranges(self) -> dict[str, Range]:
        return ranges(self.sites)

    @functools.cached_property
    def bounds(self) -> Bounds:
        return Bounds(self.ranges)

    @functools.cached_property
    def _readers(self) -> dict[str, set[str]]:
        readers = {name: {name} for name in self.sites}
        for factor in self.factors.values():
            for name in factor.terms.reads:
                readers.setdefault(name, set()).add(factor.name)
        return readers

    def blanket(self, names: Iterable[str]) -> list[Factor]:
        """The factors that make up the conditional density of these sites."""
        wanted = set[str]().union(*(self._readers[name] for name in names))
        return [factor for name, factor in self.factors.items() if name in wanted]

    def children(self, name: str) -> list[Factor]:
        return [factor for factor in self.blanket([name]) if factor.name != name]

    def neighbours(self, name: str) -> set[str]:
        """The other sites that share a factor with this one."""
        return {other for factor in self.blanket([name]) for other in factor.terms.reads} - {name} - self.given

    def discrete_neighbours(self, names: Iterable[str]) -> list[str]:
        return sorted({other for name in names for other in self.neighbours(name) if self.is_discrete(other)})

    def connected(self, names: Sequence[str]) -> list[list[str]]:
        """The names in groups that no factor joins, each in the order given."""
        groups, left = [], set(names)
        for name in names:
            if name in left:
                found, edge = set[str](), {name}
                while edge:
                    found |= edge
                    edge = set[str]().union(*map(self.neighbours, edge)) & (left - found)
                left -= found
                groups.append([each for each in names if each in found])
        return groups

    def is_discrete(self, name: str) -> bool:
        return self.sites[name].support.is_discrete

    def size(self, names: Iterable[str]) -> int:
        return sum(self.sites[name].size for name in names)

    def layout(self, names: Iterable[str]) -> Layout:
        return {name: self.sites[name].size for name in names}

    def with_site(self, site: Site) -> "Program":
        return replace(self, sites={**self.sites, site.name: site})

    def with_factor(self, factor: Factor) -> "Program":
        """In the place of the factor of that name, if there is one."""
        return replace(self, factors={**self.factors, factor.name: factor})

    def without(self, names: Iterable[str]) -> "Program":
        """Less these sites and their priors. Nothing that remains may read them."""
        gone = set(names)
        return Program(
            {name: site for name, site in self.sites.items() if name not in gone},
            {name: factor for name, factor in self.factors.items() if name not in gone},
            self.given,
            self.lumped - gone,
        )

    def refuse_unreachable_atoms(self) -> None:
        """A continuous unknown never lands on a point mass, nor puts one on a given value."""
        moving = {name for name, site in self.sites.items() if not site.support.is_discrete} - self.given
        for name, factor in self.factors.items():
            if factor.atoms is not None and (culprits := sorted(factor.atoms.reads & moving)):
                raise ModelError(
                    f"'{name}' has a point mass, at {factor.line}, and whether it is at that point depends on the "
                    f"continuous unknown '{culprits[0]}', which no sampler would move onto it. Declare a Bernoulli "
                    "switch and a continuous site, and combine them with jnp.where."
                )

    def conditional(self, names: Iterable[str]) -> Node:
        """The log density of these sites given the rest, up to a constant."""
        names = list(names)
        return sum_of(total(factor.terms, names) for factor in self.blanket(names))

    def change(self, before: Values, moved: Values) -> tuple[float, float]:
        """What moving some sites adds to the joint density, row by row as the model wrote it; and a rounding bound."""
        terms = [factor.terms for factor in self.blanket(moved)]
        old, new = (np.concatenate(evaluate_on_host(terms, at), axis=None) for at in (before, {**before, **moved}))
        return float((new - old).sum()), float(1e-11 * (np.abs(old).sum() + np.abs(new).sum()))


@dataclass(frozen=True)
class Rewrite(Generic[Recipe]):
    """Another program with the same posterior for the sites that both have, and how to draw the others."""

    program: Program
    reason: str
    before: tuple[Recipe, ...] = ()
    """The sites that it added. They are drawn first, given the rest."""
    after: tuple[Recipe, ...] = ()
    """The sites that it removed. They are drawn next, in this order, before anything reads them."""
