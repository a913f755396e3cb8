"""What a model says, as graphs."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpyro.distributions import constraints

from bayesdsl.dist.improper import ConstantDensity
from bayesdsl.graph import build
from bayesdsl.graph.bounds import Range, bounds
from bayesdsl.graph.node import Node, constant, variable
from bayesdsl.numerics.arrays import BELOW_ONE, TINY, HostArray, Shape


@dataclass(frozen=True)
class Check:
    """Something that must hold of a value or a parameter, by element."""

    subject: str
    must_be: str
    holds: Node


@dataclass(frozen=True)
class Components:
    """What a mixture of one family is made of."""

    chooser: type
    weights: Mapping[str, Node]
    """The one parameter of that Categorical."""
    family: type
    parameters: Mapping[str, Node]
    """Each has the axes of the mixture's terms, then that of the components, then its own. Any may have length 1."""


@dataclass(frozen=True)
class Factor:
    """One statement's share of the joint density."""

    name: str
    line: str
    role: Literal["prior", "likelihood", "factor"]
    family: type
    value: Node
    parameters: Mapping[str, Node]
    terms: Node
    """The log density of each independent element, mask and weight applied."""
    mask: Node
    weight: Node
    requirements: tuple[Check, ...]
    support: Check
    is_discrete: bool = False
    atoms: Node | None = None
    """For a distribution with point masses on a continuous support: whether each element is at one."""
    components: Components | None = None
    """As the model declared them, so they serve only a program that has not been rewritten."""
    origin: tuple[Any, ...] = ()
    """Where in the user's code it was declared. The turns of a loop have the same one."""
    time_axis: int = 0
    """For the steps of a `Markov` chain, whose own first axis is time: the axis of the whole chain that time is."""

    @classmethod
    def of(cls, name: str, family: type, value: Node, terms: Node, **parameters: Node) -> "Factor":
        """One that the compiler adds. Its parameters are valid, and its value is within the support."""
        everywhere, ones = (build.broadcast(constant(each), terms.shape) for each in (True, 1.0))
        return cls(
            name, "", "likelihood", family, value, parameters, terms, everywhere, ones, (), Check("", "", everywhere)
        )

    @property
    def shape(self) -> Shape:
        return self.terms.shape

    @property
    def family_name(self) -> str:
        """As the user wrote it: `Bernoulli`, not `BernoulliLogits`."""
        if self.family is ConstantDensity:
            return "Flat"
        name = self.family.__name__.removesuffix("Probs").removesuffix("Logits")
        return "truncated" if name.endswith("TruncatedDistribution") else name

    @property
    def is_plain(self) -> bool:
        return self.mask.equals(1) and self.weight.equals(1)

    def rewritten(self, rewrite: Callable[[Sequence[Node]], list[Node]]) -> "Factor":
        """With all its nodes put through one rewrite."""
        checks = (self.support, *self.requirements)
        own = [self.value, self.terms, self.mask, self.weight]
        nodes = iter(rewrite([*own, *self.parameters.values(), *(check.holds for check in checks)]))
        value, terms, mask, weight = (next(nodes) for _ in own)
        parameters = {name: next(nodes) for name in self.parameters}
        support, *requirements = (replace(check, holds=next(nodes)) for check in checks)
        return replace(
            self,
            value=value,
            parameters=parameters,
            terms=terms,
            mask=mask,
            weight=weight,
            requirements=tuple(requirements),
            support=support,
        )


@dataclass(frozen=True)
class Support:
    """The values that a site can take."""

    is_discrete: bool
    low: Node | None = None
    high: Node | None = None
    joint: Any = None
    """The NumPyro constraint, where it ties elements together, as a simplex does."""

    @property
    def is_finite(self) -> bool:
        return self.is_discrete and None not in (self.low, self.high)

    @property
    def is_whole_line(self) -> bool:
        return not self.is_discrete and self.low is self.high is self.joint is None


@dataclass(frozen=True)
class Law:
    """A distribution that can be built again from the values of some nodes."""

    leaves: tuple[Node, ...]
    build: Callable[[Any], Any]


@dataclass(frozen=True)
class Site:
    """An unknown."""

    name: str
    variable: Node
    event_shape: Shape
    support: Support
    is_proper: bool
    law: Law | None
    mean: Node | None
    variance: Node | None
    is_outcome: bool = False
    """It was declared by `observe`, with no data."""
    is_scanned: bool = False
    """It was declared inside NumPyro's `scan`."""

    @classmethod
    def auxiliary(cls, name: str, shape: Shape, low: float | None = None, high: float | None = None) -> "Site":
        """A continuous one that the compiler adds. Its variable's name is one that no user's site can have."""
        ends = (None if end is None else constant(end) for end in (low, high))
        return cls(f"\0{name}", variable(f"\0{name}", shape), (), Support(False, *ends), True, None, None, None)

    def rewritten(self, rewrite: Callable[[Sequence[Node]], list[Node]]) -> "Site":
        """With all that it reads put through one rewrite."""
        low, high, mean, variance = (node and rewrite([node])[0] for node in self._summaries)
        law = self.law and replace(self.law, leaves=tuple(rewrite(self.law.leaves)))
        return replace(self, support=replace(self.support, low=low, high=high), law=law, mean=mean, variance=variance)

    def given_only(self, earlier: Set[str]) -> "Site":
        """Less what reads any site but these. In a loop, a site may read itself and later ones."""
        low, high, mean, variance = (node if node and node.reads <= earlier else None for node in self._summaries)
        law = self.law if self.law and all(leaf.reads <= earlier for leaf in self.law.leaves) else None
        return replace(self, support=replace(self.support, low=low, high=high), law=law, mean=mean, variance=variance)

    @property
    def _summaries(self) -> tuple[Node | None, ...]:
        return self.support.low, self.support.high, self.mean, self.variance

    @property
    def shape(self) -> Shape:
        return self.variable.shape

    @property
    def size(self) -> int:
        return self.variable.size


@dataclass(frozen=True)
class Axis:
    """One that `index` defined."""

    levels: pd.Index
    is_used: HostArray
    """By level: some row has it."""
    has_given_order: bool
    is_alphabetical: bool
    """Its levels are text, and nobody chose their order."""
    codes: list[HostArray]
    """What each call of `index` gave."""

    def is_listed_by(self, codes: HostArray) -> bool:
        """Whether these name each level once."""
        return codes.shape == self.levels.shape and len(np.unique(codes)) == len(codes)


@dataclass(frozen=True)
class Statements:
    sites: Mapping[str, Site]
    factors: Mapping[str, Factor]
    deterministics: Mapping[str, Node]
    observed: Mapping[str, Node]
    dims: Mapping[str, tuple[str, ...]]
    """The names of the axes of each site, deterministic and observation, in the order declared."""
    axes: Mapping[str, Axis]
    repeats: Mapping[str, str]
    """For each name that stands for a further use of an axis in one array, as in a correlation matrix: that axis."""
    imputed: Mapping[str, HostArray]
    """For an observation with unknown cells: which they are. Its completed array is among the deterministics."""
    censored: Mapping[str, HostArray]
    """For an observation with censored cells: (low, high) of each. A bound that is unknown counts as open."""
    limits: Mapping[str, HostArray]
    """For an outcome with `censored=`, even one without data: the bounds of all its cells, as (2, ...)."""
    parts: Mapping[str, str]
    """For each site that a site with point masses was expanded into: the name of that one, now a deterministic."""

    @property
    def quantities(self) -> dict[str, Node]:
        """Every site, deterministic and observation that has `dims`, in the order declared."""
        nodes = {name: site.variable for name, site in self.sites.items()} | {**self.observed, **self.deterministics}
        return {name: nodes[name] for name in self.dims}

    def scores_imputed_cells(self, name: str) -> bool:
        """Whether an observation's own factor holds the density of its imputed cells, as in a series."""
        return (cells := self.factors.get(missing_cells_of(name))) is not None and cells.mask.equals(0)

    @property
    def coords(self) -> dict[str, pd.Index]:
        own = {dim: axis.levels for dim, axis in self.axes.items()}
        return own | {new: own[dim] for new, dim in self.repeats.items() if dim in own}

    @property
    def angles(self) -> dict[str, float]:
        """For each quantity whose range is one whole turn, as a von Mises site's is: where that turn starts."""
        found = {name: -np.pi for name, factor in self.factors.items() if factor.family_name == "VonMises"}
        for name, site in self.sites.items():
            low, high = site.support.low, site.support.high
            if low is not None and high is not None and low.is_constant and high.is_constant and site.size:
                start = float(np.min(low.value))
                if np.allclose(low.value, start) and np.allclose(high.value, start + 2 * np.pi):
                    found[name] = start
        return found


def axis_names(dims: str | Sequence[str] | None) -> tuple[str, ...]:
    """Those that `dims=` gives."""
    return () if dims is None else (dims,) if isinstance(dims, str) else tuple(dims)


def missing_cells_of(observation: str) -> str:
    """The name of the site that holds its imputed cells. It has no `dims`, and is stored in the completed array."""
    return f"{observation} (missing)"


def completed(observation: str) -> str:
    return f"{observation} (completed)"


def steps_of(chain: str) -> str:
    """The name of the factor that holds all of a Markov chain but its first state."""
    return f"{chain} (steps)"


def label_of(site: str) -> str:
    """The name of the site that says which part of a prior with point masses each element comes from."""
    return f"{site} (label)"


def ranges(sites: Mapping[str, Site]) -> dict[str, Range]:
    """Bounds on every site, those that are other sites included."""
    found: dict[str, Range] = {}
    for name, site in sites.items():
        support = site.support
        low = np.array(-np.inf) if support.low is None else bounds(support.low, found)[0]
        high = np.array(np.inf) if support.high is None else bounds(support.high, found)[1]
        if isinstance(support.joint, type(constraints.simplex)):
            low, high = np.array(TINY), np.array(1.0)
        elif not support.is_discrete:
            low, high = np.where(low == 0, TINY, low), np.where(high == 1, BELOW_ONE, high)
        found[name] = low, high
    return found
