"""The posterior density or the likelihood of the parameters, with predictions and missing data integrated out."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import lax

from bayesdsl.errors import ModelError, quoted
from bayesdsl.graph import build
from bayesdsl.graph.algebra import lifted, simplify, sum_of, where
from bayesdsl.graph.compiled import compiled
from bayesdsl.graph.evaluate import Values, evaluate, evaluate_on_host, hoisted, substitute, work
from bayesdsl.graph.node import Node, Operation, constant, digest_of
from bayesdsl.graph.sums import by_group
from bayesdsl.language.statements import Factor, Statements, missing_cells_of, steps_of
from bayesdsl.numerics import quadrature
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.elementary import finite_or_impossible, log_sum
from bayesdsl.program.conditionals import hmm
from bayesdsl.program.conditionals.enumeration import value_counts
from bayesdsl.program.conditionals.gaussian import is_gaussian
from bayesdsl.program.independence import Coupling
from bayesdsl.program.initialize import StartFinder
from bayesdsl.program.program import Program
from bayesdsl.program.transforms import Block

# Missing data integrated out: the gaps fall into groups that no term joins, and each is summed on its own.

_MOST_POINTS = 2**20
_MOST_STATES_OF_A_RUN = 256
"""A longer run of gaps in a discrete series is summed by the forward algorithm."""


def gap_sites(statements: Statements) -> list[str]:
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


def cannot_integrate(names: Sequence[str], why: str) -> ModelError:
    return ModelError(
        f"The gaps in {quoted(names)} cannot be integrated out, since {why}. bd.fit draws them with the rest."
    )


class GapIntegral:
    """Over gap sites that share factors. `start` is a feasible point; a higher `level` is more accurate."""

    def __init__(self, program: Program, names: Sequence[str], start: Values, level: int) -> None:
        self.names, self._program, self._start = names, program, start
        sites = [program.sites[name] for name in names]
        if any(site.support.joint is not None for site in sites):
            raise cannot_integrate(names, "a constraint ties their cells together")
        if any(program.factors[name].atoms is not None for name in names):
            raise cannot_integrate(names, "they have point masses")
        self._continuous = [site for site in sites if not site.support.is_discrete]
        self._discrete = [site for site in sites if site.support.is_discrete]
        group, self.owners = _groups(program, [site.name for site in self._continuous + self._discrete])
        """For each factor that reads a gap: the group of each term, or -1."""
        count, reals = group.max() + 1, sum(site.size for site in self._continuous)
        self._reals, self._labels = _GapSlots.of(group[:reals], count), _GapSlots.of(group[reals:], count)
        self._block = Block.of(self._continuous) if self._continuous else None
        self._density = self._grouped_density(count)
        self._radices = self._labels.padded(self._value_counts(level), 1)
        states, size = self._radices.prod(axis=1).max(), self._reals.width
        is_normal = all(site.support.is_whole_line for site in self._continuous) and (
            not size or is_gaussian(program, [site.name for site in self._continuous])
        )
        self.is_exact = is_normal and all(np.isfinite(value_counts(program, s.name)).all() for s in self._discrete)
        side = 1 if is_normal else quadrature.nodes_a_side(size, level)
        chain = hmm.derive(program, names[0]) if len(names) == 1 and states > _MOST_STATES_OF_A_RUN else None
        if chain is not None:
            function, points = functools.partial(self._forward, chain), float(chain.states**2)
            self.owners, count = {name: np.minimum(owner, 0) for name, owner in self.owners.items()}, 1
        elif states > _MOST_POINTS or side**size > _MOST_POINTS // states:
            raise cannot_integrate(names, f"up to {np.bincount(group).max():,} of them bear on each other")
        else:
            function = functools.partial(self._summed, None if is_normal else quadrature.product_rule(size, side))
            points = states * (side**size + 3 * size)
        reads = sorted(self._density.reads & program.sites.keys() - set(names))
        self.by_group = _as_node(
            function,
            {name: program.sites[name].variable for name in reads},
            count,
            digest_of(self._density.digest, level),
            points * work([self._density]),
        )
        """The log integral, over each group, of all the terms that read it."""

    def _grouped_density(self, count: int) -> Node:
        """In the unconstrained coordinates of the continuous gaps."""
        factors = self._program.factors
        density = sum_of(by_group(factors[name].terms, constant(owner), count) for name, owner in self.owners.items())
        if self._block is None:
            return density
        parts = [
            build.broadcast(node, site.shape)
            for node, site in zip(self._block.log_jacobians, self._continuous, strict=True)
        ]
        log_jacobian = by_group(build.join(parts), constant(self._reals.group), count)
        return sum_of([simplify(substitute([density], self._block.values))[0], log_jacobian])

    def _value_counts(self, level: int) -> HostArray:
        """A count without a bound is cut off well beyond the data that were seen."""
        counts = [np.zeros(0)]
        for site in self._discrete:
            seen = [each.value for name, each in self._program.factors.items() if missing_cells_of(name) == site.name]
            values = [node.value for node in seen if node.is_constant] + [self._start[site.name]]
            own, cut = value_counts(self._program, site.name), 2 * 4**level * (10 + max(map(np.nanmax, values)))
            counts.append(np.where(np.isfinite(own), own, np.ceil(cut)))
        return np.concatenate(counts)

    def _summed(self, rule: quadrature.Rule | None, values: Values) -> Array:
        radices = self._radices.astype(np.int64)
        strides, states = radices.cumprod(axis=1) // radices, radices.prod(axis=1)

        @jax.checkpoint
        def in_state(state: Array) -> Array:
            digits, at = self._labels.flat(state // strides % radices), dict(values)
            for site in self._discrete:
                lowest = self._program.ranges[site.name][0].astype(np.int64)
                at[site.name], digits = lowest + digits[: site.size].reshape(site.shape), digits[site.size :]
            return jnp.where(state < states, finite_or_impossible(self._integrated(rule, at)), -jnp.inf)

        return log_sum(lax.map(in_state, np.arange(states.max())).T) if self._discrete else in_state(0)

    def _integrated(self, rule: quadrature.Rule | None, values: Values) -> Array:
        if (block := self._block) is None:
            return evaluate([self._density], values)[0]

        def integrand(values: Values) -> quadrature.Integrand:
            """A slot that holds no gap is standard normal, and integrates to one."""
            density = hoisted([self._density], values, [block.name])
            is_empty = self._reals.padded(np.zeros(block.free.size), 1)
            return lambda point: (
                density({block.name: self._reals.flat(point)})[0]
                + (is_empty * jax.scipy.stats.norm.logpdf(point)).sum(axis=1)
            )

        means = dict(values)
        for site in self._continuous:
            has_mean = site.mean is not None and site.mean.reads <= means.keys()
            means[site.name] = evaluate([site.mean], means)[0] if site.mean and has_mean else self._start[site.name]
        free = lax.stop_gradient(evaluate([block.inverse], means)[0])
        start = self._reals.padded(jnp.where(jnp.isfinite(free), free, 0), 0)
        if rule is None:
            return quadrature.gaussian_integrals(integrand(values), start)
        return quadrature.adaptive_integrals(integrand(values), integrand(lax.stop_gradient(values)), start, rule)

    def _forward(self, chain: hmm.StateChain, values: Values) -> Array:
        """By Chib's identity, at the path that was given as the start."""
        name = chain.site.name
        values = {**values, name: self._start[name]}
        return evaluate([self._density], values)[0].sum(keepdims=True) - chain.log_conditional(values)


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

    def padded(self, elements: Array, filler: float) -> Array:
        return (np if isinstance(elements, np.ndarray) else jnp).append(elements, filler)[self.index]

    def flat(self, slots: Array) -> Array:
        return slots[self.group, self.place]


def _groups(program: Program, names: Sequence[str]) -> tuple[HostArray, dict[str, HostArray]]:
    """The group of each element of the sites, and of each term that reads one."""
    if (coupling := Coupling.of(program, names)) is None:
        owners = {factor.name: np.zeros(factor.shape, np.int32) for factor in program.blanket(names)}
        return np.zeros(sum(program.layout(names).values()), int), owners
    turn = coupling.components()
    owners = {name: owner.value for name, owner in turn.source_indices.items()}
    for name, group in zip(names, np.split(turn.group, np.cumsum([*program.layout(names).values()])), strict=False):
        if owners[name].size == group.size:  # a uniform density does not read its own gap, but belongs with it
            owners[name] = np.where(owners[name] < 0, group.reshape(owners[name].shape), owners[name])
    return turn.group, owners


def _as_node(function: Callable[[Values], Array], inputs: dict[str, Node], size: int, key: bytes, cost: float) -> Node:
    """One operation that the analyses do not look into, and that is compiled once for the host."""

    def traced(*arrays: Array) -> Array:
        return function(dict(zip(inputs, arrays, strict=True)))

    program = functools.cache(lambda: compiled(traced, *(np.zeros(each.shape, each.dtype) for each in inputs.values())))
    operation = Operation("integral", key, traced, lambda *arrays: np.asarray(program()(*arrays)), work=cost)
    return build.make(operation, list(inputs.values()), (int(size),), np.dtype(np.float64))


_TOLERANCE = 0.02
"""In the log density, between one level of quadrature and the next."""
_MOST_WORK = 3e8


class ParameterDensity:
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
        groups = self._kept.connected(self.gaps)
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

    def accurate_at(self, values: Values) -> "ParameterDensity":
        """This one, unless finer quadrature changes its value there."""
        if all(each.is_exact for each in self.integrals):
            return self
        if self._level > 2:
            raise cannot_integrate(self.gaps, "the density is too rough in them for quadrature to settle")
        finer = ParameterDensity(self.statements, priors=self.priors, level=self._level + 1)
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
