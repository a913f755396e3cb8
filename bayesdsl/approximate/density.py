"""The posterior density or the likelihood of the parameters, with predictions and missing data integrated out.

Gaps in the data fall into groups that no term joins. In each group, continuous gaps are integrated out by adaptive
Gauss-Hermite quadrature (Liu and Pierce, 1994), which is exact for Gaussian ones. Discrete gaps are then summed over.
"""

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import lax

from bayesdsl.errors import ModelError, quoted
from bayesdsl.graph import build
from bayesdsl.graph.algebra import add, lifted, simplify, sum_of
from bayesdsl.graph.evaluate import Values, evaluate, evaluate_on_host, hoisted, substitute, work
from bayesdsl.graph.node import Node, constant
from bayesdsl.graph.sums import by_group
from bayesdsl.language.statements import Factor, Site, Statements, missing_cells_of, steps_of
from bayesdsl.numerics import quadrature
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.elementary import finite_or_impossible
from bayesdsl.program import marginalize
from bayesdsl.program.conditionals import hmm
from bayesdsl.program.conditionals.enumeration import value_counts
from bayesdsl.program.conditionals.gaussian import is_gaussian
from bayesdsl.program.initialize import StartFinder
from bayesdsl.program.marginalize import GroupedIntegral
from bayesdsl.program.program import Program
from bayesdsl.program.transforms import ChangeOfVariables

_TOLERANCE = 0.02
"""In the log density, between one level of quadrature and the next."""
_MOST_WORK = 3e8
_MOST_POINTS = 2**20
_MOST_STATES_OF_A_RUN = 256
"""A longer run of gaps in a discrete series is summed by the forward algorithm."""


class ParameterDensity:
    """The likelihood of a model's parameters, times their prior if `priors`. A higher `level` is more accurate.

    The `labels` are discrete sites to sum out, as gaps are. Their priors are then part of the likelihood.
    """

    def __init__(self, statements: Statements, *, priors: bool, labels: Sequence[str] = (), level: int = 0) -> None:
        self.statements, self.priors, self._labels, self._level = statements, priors, labels, level
        self.program, gaps = Program.of(statements), [*labels, *_gap_sites(statements)]
        needed = {name: self.program.sites[name] for name in _needed(self.program, priors, gaps)}
        self.sites = {name: site for name, site in needed.items() if name not in gaps}
        self.gaps = [name for name in gaps if name in needed]
        dropped = self.program.sites.keys() - (needed if priors else self.gaps)
        dropped |= set(map(steps_of, dropped))
        factors = self.program.factors.items()
        self.with_gaps = Program(
            needed, {name: each for name, each in factors if name not in dropped and each.terms.reads <= set(needed)}
        )
        """The sites and the factors that matter, before anything is integrated out."""

    @functools.cached_property
    def integrals(self) -> list[GroupedIntegral]:
        """One for each set of gap sites that share factors."""
        tied = self.with_gaps.connected(self.gaps)
        return [_integrate_gaps(self.with_gaps, names, self._start, self._level) for names in tied]

    @functools.cached_property
    def factors(self) -> list[Factor]:
        """With the `integrals` in the place of the terms that read a gap."""
        program = self.with_gaps
        for integral in self.integrals:
            program = integral.put_into(program, self._start)
        return list(program.factors.values())

    @functools.cached_property
    def log(self) -> Node:
        if work([each.terms for each in self.integrals]) > _MOST_WORK:
            raise _cannot_integrate(self.gaps, "that takes too many nodes for so many rows")
        return sum_of(lifted(jnp.sum)(each.terms) for each in self.factors)

    def accurate_at(self, values: Values) -> "ParameterDensity":
        """This one, unless finer quadrature changes its value there."""
        if all(_is_exact(self.with_gaps, each.names) for each in self.integrals):
            return self
        if self._level > 2:
            raise _cannot_integrate(self.gaps, "the density is too rough in them for quadrature to settle")
        finer = ParameterDensity(self.statements, priors=self.priors, labels=self._labels, level=self._level + 1)
        own, better = (
            sum(map(np.sum, evaluate_on_host([integral.terms for integral in each.integrals], values)))
            for each in (self, finer)
        )
        return self if abs(own - better) < _TOLERANCE else finer.accurate_at(values)

    @functools.cached_property
    def _start(self) -> Values:
        return StartFinder(self.program, {}).find(np.random.default_rng(0))


def _gap_sites(statements: Statements) -> list[str]:
    """The sites that stand for data that were not seen. NumPyro writes them with `obs_mask`, or with no density."""
    if not statements.observed:
        return []
    imputed = set(map(missing_cells_of, statements.imputed))
    masked = {name.removesuffix("_observed") + "_unobserved" for name in statements.observed}
    in_data = frozenset[str]().union(*(node.reads for node in statements.observed.values()))
    return [
        name
        for name, site in statements.sites.items()
        if site.is_outcome
        or statements.parts.get(name, name) in imputed | masked
        or (name in in_data and statements.factors[name].mask.equals(0))
    ]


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


def _cannot_integrate(names: Sequence[str], why: str) -> ModelError:
    return ModelError(
        f"The unknowns in {quoted(names)} cannot be integrated out, since {why}. Use bd.fit, which samples them along "
        "with the parameters."
    )


def _integrate_gaps(program: Program, names: Sequence[str], start: Values, level: int) -> GroupedIntegral:
    """`start` is a point where the density is positive."""
    if any(program.sites[name].support.joint is not None for name in names):
        raise _cannot_integrate(names, "a constraint ties their cells together")
    if any(program.factors[name].atoms is not None for name in names):
        raise _cannot_integrate(names, "they have point masses")
    discrete = [name for name in names if program.is_discrete(name)]
    continuous = [name for name in names if name not in discrete]
    groups = marginalize.independent_groups(program, continuous + discrete)
    of_reals, of_labels = np.split(groups.group, [program.size(continuous)])
    slots, counts = _GapSlots.of(of_reals, groups.count), _value_counts(program, discrete, start, level)
    log2_states = np.bincount(of_labels, np.log2(counts), minlength=1).max()
    if len(names) == 1 and log2_states > math.log2(_MOST_STATES_OF_A_RUN) and hmm.derive(program, names[0]):
        return marginalize.sum_chains(program, names[0])
    side = 1 if _is_normal(program, continuous) else quadrature.nodes_a_side(slots.width, level)
    if log2_states + slots.width * math.log2(side) > math.log2(_MOST_POINTS):
        raise _cannot_integrate(names, f"up to {np.bincount(groups.group).max():,} of them bear on each other")
    terms = marginalize.grouped_density(program, groups)
    if continuous:
        terms = _by_quadrature(terms, [program.sites[name] for name in continuous], slots, side, start)
    if discrete:
        terms = marginalize.sum_labels(program, discrete, replace(groups, group=of_labels), terms, counts).terms
    return GroupedIntegral(tuple(names), groups, terms)


def _is_normal(program: Program, names: list[str]) -> bool:
    return all(program.sites[name].support.is_whole_line for name in names) and is_gaussian(program, names)


def _is_exact(program: Program, names: Sequence[str]) -> bool:
    """Whether each site has finitely many values, or is Gaussian."""
    return _is_normal(program, [name for name in names if np.isinf(value_counts(program, name)).any()])


def _value_counts(program: Program, names: list[str], start: Values, level: int) -> HostArray:
    """A count without a bound is cut off well beyond the data that were seen."""
    counts = [np.zeros(0)]
    for site in names:
        seen = [each.value for name, each in program.factors.items() if missing_cells_of(name) == site]
        values = [node.value for node in seen if node.is_constant] + [start[site]]
        own, cut = value_counts(program, site), 2 * 4**level * (10 + max(map(np.nanmax, values)))
        counts.append(np.where(np.isfinite(own), own, np.ceil(cut)))
    return np.concatenate(counts)


@dataclass(frozen=True)
class _GapSlots:
    """Elements laid out as (group, place in the group)."""

    group: HostArray
    place: HostArray
    index: HostArray
    """The element in each slot, or -1."""

    @classmethod
    def of(cls, group: HostArray, count: int) -> "_GapSlots":
        place = pd.Series(group).groupby(group).cumcount().to_numpy()
        index = np.full((count, place.max(initial=-1) + 1), -1)
        index[group, place] = np.arange(group.size)
        return cls(group, place, index)

    @property
    def width(self) -> int:
        return int(self.index.shape[1])

    def padded(self, elements: Array) -> Array:
        return jnp.append(elements, 0)[self.index]

    def flat(self, slots: Array) -> Array:
        return slots[self.group, self.place]


def _by_quadrature(density: Node, sites: list[Site], slots: _GapSlots, side: int, start: Values) -> Node:
    """The log integral of each group's density, in unconstrained coordinates. A Gaussian takes one node a `side`."""
    block = ChangeOfVariables.of(sites)
    parts = [build.broadcast(node, site.shape) for node, site in zip(block.log_jacobians, sites, strict=True)]
    log_jacobian = by_group(build.join(parts), constant(slots.group), density.size)
    density = add(simplify(substitute([density], block.values))[0], log_jacobian)
    is_empty = slots.index < 0

    def integrand(values: Values) -> quadrature.Integrand:
        """A slot that holds no gap is standard normal, and integrates to one."""
        at = hoisted([density], values, [block.name])
        return lambda point: (
            at({block.name: slots.flat(point)})[0] + (is_empty * jax.scipy.stats.norm.logpdf(point)).sum(axis=1)
        )

    def integrated(values: Values) -> Array:
        means = dict(values)
        for site in sites:
            has_mean = site.mean is not None and site.mean.reads <= means.keys()
            means[site.name] = evaluate([site.mean], means)[0] if site.mean and has_mean else start[site.name]
        unconstrained = lax.stop_gradient(evaluate([block.inverse], means)[0])
        first = slots.padded(jnp.where(jnp.isfinite(unconstrained), unconstrained, 0))
        if side == 1:
            return finite_or_impossible(quadrature.gaussian_integrals(integrand(values), first))
        frozen, rule = integrand(lax.stop_gradient(values)), quadrature.product_rule(slots.width, side)
        return finite_or_impossible(quadrature.adaptive_integrals(integrand(values), frozen, first, rule))

    def checkpointed(values: Values) -> Array:
        """Of a new function each time: JAX would reuse an earlier trace, which holds another program's arguments."""
        return jax.checkpoint(functools.partial(integrated))(values)

    cost = (side**slots.width + 3 * slots.width) * work([density])
    return marginalize.opaque(checkpointed, [density], [block.name], density.size, cost, key=side)
