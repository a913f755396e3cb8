"""The posterior density or the likelihood of the parameters, with predictions and missing data integrated out."""

import functools
from collections.abc import Collection
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from bayesdsl.approximate.gaps import GapIntegral, cannot_integrate, gap_sites
from bayesdsl.compiler.program import Program
from bayesdsl.compiler.starts import StartFinder
from bayesdsl.graph.algebra import lifted, sum_of, where
from bayesdsl.graph.evaluate import Values, evaluate_on_host, substitute, work
from bayesdsl.graph.node import Node, constant
from bayesdsl.language.statements import Factor, Statements, steps_of
from bayesdsl.planning.steps import connected

_TOLERANCE = 0.02
"""In the log density, between one level of quadrature and the next."""
_MOST_WORK = 3e8


class Density:
    def __init__(self, statements: Statements, *, priors: bool, level: int = 0) -> None:
        self.statements, self.priors, self._level = statements, priors, level
        self.program, gaps = Program.of(statements), gap_sites(statements)
        needed = {name: self.program.sites[name] for name in _needed(self.program, priors, gaps)}
        self.sites = {name: site for name, site in needed.items() if name not in gaps}
        self.gaps = [name for name in gaps if name in needed]
        dropped = self.program.sites.keys() - (needed if priors else self.gaps)
        dropped |= set(map(steps_of, dropped))
        factors = self.program.factors.items()
        self._kept = Program(
            needed, {name: each for name, each in factors if name not in dropped and each.terms.reads <= set(needed)}
        )

    @functools.cached_property
    def integrals(self) -> list[GapIntegral]:
        groups = connected(self.gaps, self._kept.neighbours)
        return [GapIntegral(self._kept, names, self._start, self._level) for names in groups]

    @functools.cached_property
    def factors(self) -> list[Factor]:
        """With 0 for each term that reads a gap, and so is in one of the `integrals`."""
        factors = dict(self._kept.factors)
        for integral in self.integrals:
            filled = {self.program.sites[name].variable: constant(self._start[name]) for name in integral.names}
            for name, owner in integral.owners.items():
                factor = factors.pop(name)
                if (owner < 0).any():
                    (terms,) = substitute([where(owner < 0, factor.terms, 0.0)], filled)
                    checks = tuple(each for each in factor.requirements if each.holds.reads.isdisjoint(self.gaps))
                    support = factor.support
                    if not support.holds.reads.isdisjoint(self.gaps):
                        support = replace(support, holds=constant(True))
                    factors[name] = replace(factor, terms=terms, requirements=checks, support=support)
        return list(factors.values())

    @functools.cached_property
    def log(self) -> Node:
        terms = [each.terms for each in self.factors] + [each.by_group for each in self.integrals]
        if work([each.by_group for each in self.integrals]) > _MOST_WORK:
            raise cannot_integrate(self.gaps, "that takes too many nodes for so many rows")
        return sum_of(map(lifted(jnp.sum), terms))

    def accurate_at(self, values: Values) -> "Density":
        """This one, unless finer quadrature changes its value there."""
        if all(each.is_exact for each in self.integrals):
            return self
        if self._level > 2:
            raise cannot_integrate(self.gaps, "the density is too rough in them for quadrature to settle")
        finer = Density(self.statements, priors=self.priors, level=self._level + 1)
        own, better = (
            sum(map(np.sum, evaluate_on_host([integral.by_group for integral in each.integrals], values)))
            for each in (self, finer)
        )
        return self if abs(own - better) < _TOLERANCE else finer.accurate_at(values)

    @functools.cached_property
    def _start(self) -> Values:
        return StartFinder(self.program, {}).find(np.random.default_rng(0))


def _needed(program: Program, priors: bool, gaps: Collection[str]) -> list[str]:
    """The sites that matter. A prediction or a gap that no data depend on integrates to one, and is left out."""
    data = [each for each in program.factors.values() if each.role != "prior"]
    has_data = any(each.role == "likelihood" for each in data)
    needed = {name for each in data for name in each.terms.reads}
    for name, site in reversed(list(program.sites.items())):
        own = [program.factors[each] for each in (name, steps_of(name)) if each in program.factors]
        parents = {parent for each in own for parent in each.terms.reads} - {name}
        is_prediction = name in gaps or (has_data and site.is_proper and (bool(parents) or site.support.is_discrete))
        if (priors or name in gaps) and (name in needed or not is_prediction):
            needed |= {name, *parents}
        if name in needed:
            needed = needed.union(*(end.reads for end in (site.support.low, site.support.high) if end))
    return [name for name in program.sites if name in needed]
