"""A model as sites and factors, with who reads what."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from bayesdsl.graph.algebra import sum_of
from bayesdsl.graph.bounds import Range
from bayesdsl.graph.evaluate import Values, evaluate_on_host
from bayesdsl.graph.links import Layout
from bayesdsl.graph.node import Node
from bayesdsl.graph.sums import total
from bayesdsl.language.statements import Factor, Site, ranges


@dataclass(frozen=True)
class Program:
    sites: Mapping[str, Site]
    factors: Mapping[str, Factor]
    """By name, in the order declared. A site's prior has the site's name."""

    @functools.cached_property
    def ranges(self) -> dict[str, Range]:
        return ranges(self.sites)

    @functools.cached_property
    def _readers(self) -> dict[str, set[str]]:
        readers = {name: {name} for name in self.sites}
        for factor in self.factors.values():
            for name in factor.terms.reads:
                readers[name].add(factor.name)
        return readers

    def blanket(self, names: Iterable[str]) -> list[Factor]:
        """The factors that make up the conditional density of these sites."""
        wanted = set[str]().union(*(self._readers[name] for name in names))
        return [factor for name, factor in self.factors.items() if name in wanted]

    def children(self, name: str) -> list[Factor]:
        return [factor for factor in self.blanket([name]) if factor.name != name]

    def neighbours(self, name: str) -> set[str]:
        """The other sites that share a factor with this one."""
        return {other for factor in self.blanket([name]) for other in factor.terms.reads} - {name}

    def layout(self, names: Iterable[str]) -> Layout:
        return {name: self.sites[name].size for name in names}

    def is_positive(self, name: str) -> bool:
        return bool((self.ranges[name][0] > 0).all())

    def without(self, names: Iterable[str]) -> "Program":
        """Less these sites and their priors. Nothing that remains may read them."""
        gone = set(names)
        return Program(
            {name: site for name, site in self.sites.items() if name not in gone},
            {name: factor for name, factor in self.factors.items() if name not in gone},
        )

    def conditional(self, names: Iterable[str]) -> Node:
        """The log density of these sites given the rest, up to a constant."""
        names = list(names)
        return sum_of(total(factor.terms, names) for factor in self.blanket(names))

    def terms_at(self, values: Values, names: Iterable[str]) -> list[np.typing.NDArray[np.float64]]:
        """The terms of the blanket of these sites, row by row as the model wrote them."""
        return evaluate_on_host([factor.terms for factor in self.blanket(names)], values)
