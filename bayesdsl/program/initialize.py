"""A point where the density is positive: near the centre of the prior, unless that is wild. It is found in NumPy."""

import functools
from collections.abc import Mapping

import numpy as np
import scipy
from scipy import sparse

from bayesdsl.errors import ModelError
from bayesdsl.graph.evaluate import Values, evaluate_on_host, work
from bayesdsl.graph.jacobian import sparsity
from bayesdsl.graph.node import Node, ordered
from bayesdsl.language.checks import rows_in_words
from bayesdsl.language.statements import Factor, Site
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.numerics.stopwatch import phase
from bayesdsl.program.conditionals import hmm
from bayesdsl.program.conditionals.enumeration import value_counts
from bayesdsl.program.data_scale import shrinkage
from bayesdsl.program.feasible import FeasibleSet, is_settled
from bayesdsl.program.program import Program
from bayesdsl.program.rolling import Rolling
from bayesdsl.program.summing import Summation
from bayesdsl.program.transforms import Transform, transform_of, unconstrained_name

_CHECK_POINTS = 2
_MOST_TRIES = 1500
_MOST_ROWS_TRIED = 2e8
_TRIES_THAT_SOLVE = (20, 25, 29)
_ROWS_FOR_A_SOLVED_ONE = 1000
_WIDEST_START = 2.0
_FEW_VALUES = 200
_WORK_TO_SHRINK_ONCE = 1e6  # past it, the first start's factors serve all
_ROWS_TO_CLUSTER = 2000
_ROUNDING = 1e-9
_COMPARISONS = ("lt", "le", "gt", "ge")


class StartFinder:
    """Each site is placed by an offset from its prior's centre, so a child follows when its parent moves."""

    rolling = Rolling()

    def __init__(self, program: Program, given: Mapping[str, HostArray]) -> None:
        self.program, self._given = program, given
        self._patterns: dict[tuple[str, str], sparse.csr_array | None] = {}
        self._shrinkage: dict[str, float] | None = None
        self._chains: dict[str, hmm.StateChain | None] = {}
        self._terms = [factor.terms for factor in program.factors.values()]
        for name, value in given.items():
            low, high = program.ranges[name]
            if (outside := (value < low) | (value > high)).any():
                place = f" in {rows_in_words(outside)}" if value.ndim else ""
                raise ModelError(f"init puts '{name}' outside its support, or on its edge{place}.")

    @property
    def rolled(self) -> "StartFinder":
        """The finder for the program that is sampled."""
        return self

    @functools.cached_property
    def _transforms(self) -> dict[str, Transform]:
        return {name: transform_of(site) for name, site in self.program.sites.items() if not site.support.is_discrete}

    @functools.cached_property
    def labelled(self) -> dict[str, tuple[HostArray, int]]:
        return _labelled_data(self.program)

    @functools.cached_property
    def _feasible(self) -> FeasibleSet:
        return FeasibleSet(self.program, self._given)

    @functools.cached_property
    def _comparisons(self) -> list[Node]:
        factors = self.program.factors.values()
        checks = [check.holds for factor in factors for check in (factor.support, *factor.requirements)]
        checks += [factor.terms for factor in factors if factor.role == "factor"]
        return [node for node in ordered(checks) if node.op in _COMPARISONS]

    @functools.cached_property
    def points(self) -> list[Values]:
        """The same few feasible points every time, at which to check a derived conditional."""
        rng = np.random.default_rng(0)
        with phase("warmup"):
            return [self.find(rng) for _ in range(_CHECK_POINTS)]

    @functools.cached_property
    def summation(self) -> Summation:
        return Summation(self.program)

    def find(self, rng: np.random.Generator) -> dict[str, HostArray]:
        shapes = {
            name: self._transforms[name].unconstrained.shape if name in self._transforms else site.shape
            for name, site in self.program.sites.items()
        }
        offsets = {name: rng.uniform(-1, 1, shape) for name, shape in shapes.items()}
        solves = self._feasible.is_thin
        values = self._solved(offsets, rng) if solves else self._placed(offsets)
        if self._given.keys().isdisjoint(self.summation.names) and self.summation.pays and self.summation.rewrite:
            with np.errstate(all="ignore"):  # single changes would seldom find a history that the data allow
                values |= self.summation.rewrite.after[0].trellis.draw_on_host(values, rng)
        impossible, score = self._judged(values)
        if impossible and (tame := self._drawn_in(values)) is not values:
            values, impossible = tame, {}
        is_tame = not impossible and bool(score[0])
        rows = sum(terms.size for terms in self._terms) * (_ROWS_FOR_A_SOLVED_ONE if solves else 1)
        tries = int(min(_MOST_TRIES, 30 + _MOST_ROWS_TRIED / (1 + rows)))
        for attempt in range(tries):
            culprits = self._culprits(impossible)
            if not culprits:
                break
            trial, reach = dict(offsets), 10 ** rng.uniform(-3 if attempt % 3 == 2 else 0, min(0.3 + attempt / 30, 12))
            for name in rng.permutation(list(culprits))[: rng.integers(1, len(culprits) + 1)]:
                fresh = rng.uniform(-1, 1, shapes[name]) * reach + (offsets[name] if attempt % 3 else 0)
                trial[name] = np.where(culprits[name], fresh, offsets[name])
                if (chain := self._chain(name)) is not None:  # single changes cannot repair a path
                    trial[name] = (2 * chain.feasible(values, rng) + 1) / chain.states - 1
            trial_values = self._solved(trial, rng) if solves else self._placed(trial)
            if attempt in _TRIES_THAT_SOLVE and not self._judged(solved := self._solved(trial, rng))[0]:
                trial_values = solved
            trial_impossible, trial_score = self._judged(trial_values)
            if trial_score <= score:
                offsets, values, impossible, score = trial, trial_values, trial_impossible, trial_score
        if impossible:
            raise self._refusal(impossible, values)
        values = values if is_tame else self._drawn_in(values)
        tasks = {name: task for name, task in self.labelled.items() if name not in self._given}
        clustered = values | {name: _clusters(*task, rng).reshape(values[name].shape) for name, task in tasks.items()}
        return values if not tasks or self._judged(clustered)[0] else clustered

    def _drawn_in(self, values: dict[str, HostArray]) -> dict[str, HostArray]:
        """The very same values if none is wild, or if drawing them in makes them impossible."""
        known = self._shrinkage
        factors = shrinkage(self.program, values, values.keys() - self._given) if known is None else known
        tame = values | {name: np.asarray(factor * values[name]) for name, factor in factors.items()}
        is_possible = not self._judged(tame)[0] if factors or known is None else False
        if is_possible and work(self._terms) * len(values) > _WORK_TO_SHRINK_ONCE:
            self._shrinkage = factors
        return tame if is_possible and factors else values

    def _chain(self, name: str) -> hmm.StateChain | None:
        if name not in self._chains:
            is_short = value_counts(self.program, name).max() <= _FEW_VALUES
            self._chains[name] = hmm.derive(self.program, name) if is_short else None
        return self._chains[name]

    def _solved(self, offsets: Mapping[str, HostArray], rng: np.random.Generator) -> dict[str, HostArray]:
        """With the discrete sites moved to where they meet their linear constraints."""
        values = self._placed(offsets)
        return self._placed(offsets, solved) if (solved := self._feasible.nearest(values, rng)) else values

    def _placed(self, offsets: Mapping[str, HostArray], solved: Values | None = None) -> dict[str, HostArray]:
        values, fixed = dict[str, HostArray](), {**self._given, **(solved or {})}
        for name, site in self.program.sites.items():
            if name in fixed:
                values[name] = fixed[name]
            elif is_settled(self.program, name):
                values[name] = _known(site.mean, values, 0.0)
            elif site.support.is_discrete:
                values[name] = _discrete(site, offsets[name], values)
            else:
                values[name] = _continuous(site, self._transforms[name], offsets[name], values)
        return values

    def _judged(self, values: Values) -> tuple[dict[str, HostArray], tuple[int, float]]:
        """The impossible rows by factor, and a score: their count, then how far the failed comparisons are off."""
        rows = zip(self.program.factors, evaluate_on_host(self._terms, values), strict=True)
        impossible = {name: ~np.isfinite(terms) for name, terms in rows if not np.isfinite(terms).all()}
        if not impossible:
            return {}, (0, 0.0)
        parts = evaluate_on_host([part for node in self._comparisons for part in (node, *node.inputs)], values)
        gaps = [
            np.where(held, 0, np.log1p(np.abs(a * 1.0 - b)))
            for held, a, b in zip(*(parts[k::3] for k in range(3)), strict=True)
        ]
        return impossible, (
            sum(int(bad.sum()) for bad in impossible.values()),
            float(sum(np.nan_to_num(gap, nan=1e3).sum() for gap in gaps)),
        )

    def _culprits(self, impossible: Mapping[str, HostArray]) -> dict[str, HostArray]:
        """The elements that the impossible rows read, and the sites that those are placed by."""
        found: dict[str, HostArray] = {}
        for factor, rows in impossible.items():
            terms = self.program.factors[factor].terms
            for name in sorted(terms.reads - set(self._given)):
                site = self.program.sites[name]
                if (factor, name) not in self._patterns:
                    self._patterns[factor, name] = (
                        sparsity(terms, {name: site.size}) if site.support.joint is None else None
                    )
                reads = self._patterns[factor, name]
                touched = np.array(True) if reads is None else (reads.T @ rows.ravel() > 0).reshape(site.shape)
                found[name] = found.get(name, np.False_) | touched
        for name in list(found):
            support = self.program.sites[name].support
            for parent in sorted(
                set[str]().union(*(end.reads for end in (support.low, support.high) if end)) - set(self._given)
            ):
                found.setdefault(parent, np.array(True))
        return found

    def _refusal(self, impossible: Mapping[str, HostArray], values: Values) -> ModelError:
        name, rows = next(iter(impossible.items()))
        factor = self.program.factors[name]
        place = f" in {rows_in_words(rows)}" if rows.ndim else ""
        reads = ", ".join(f"'{site}'" for site in sorted(factor.terms.reads))
        advice = f" Check the data against the priors of {reads}, or give init=." if reads else ""
        if continuous := _equated(self.program, factor):
            advice = (
                f" It needs an exact equality, which the continuous '{continuous[0]}' meets with probability zero. "
                f"Write '{continuous[0]}' as a function of the data and the other unknowns, and observe that value."
            )
        kept = " The values in init= were kept as given." if self._given else ""
        return ModelError(
            f"No start was found where the density is positive: '{name}' stays impossible{place}, at {factor.line}"
            f"{_cause(factor, values)}.{advice}{kept}"
        )


class UnrolledFinder(StartFinder):
    """It gives, by the user's names, the starts that another finds for the rolled program."""

    def __init__(self, program: Program, rolled: StartFinder, rolling: Rolling) -> None:
        super().__init__(program, {})
        self._rolled, self.rolling = rolled, rolling

    @property
    def rolled(self) -> StartFinder:
        return self._rolled

    @property
    def agrees(self) -> bool:
        """Whether the two programs have the same density at a feasible point."""
        point = self._rolled.points[0]
        own, other = (
            np.concatenate([[0.0], *evaluate_on_host(terms, at)], axis=None)
            for terms, at in ((self._terms, self.rolling.split(point)), (self._rolled._terms, point))
        )
        return bool(abs(own.sum() - other.sum()) <= _ROUNDING * (1 + np.abs(own).sum()))

    def find(self, rng: np.random.Generator) -> dict[str, HostArray]:
        return self.rolling.split(self._rolled.find(rng))


def _labelled_data(program: Program) -> dict[str, tuple[HostArray, int]]:
    """The sites that pick a component for each row of some data, with those rows and the number of components."""
    found = {}
    for name, site in program.sites.items():
        counts = value_counts(program, name)
        if site.size > 1 and 1 < counts.min() == counts.max() <= _FEW_VALUES and not program.ranges[name][0].any():
            for child in program.children(name):
                picks = any(
                    node.op == "take" and name in node.inputs[1].reads and node.inputs[0].reads
                    for node in ordered(child.parameters.values())
                )
                if picks and child.value.is_constant and child.value.shape[: len(site.shape)] == site.shape:
                    found[name] = child.value.value.reshape(site.size, -1).astype(float), int(counts[0])
    return found


def _clusters(rows: HostArray, count: int, rng: np.random.Generator) -> HostArray:
    scaled = (rows - rows.mean(axis=0)) / (rows.std(axis=0) + 1e-300)
    sample = scaled[rng.permutation(len(scaled))[:_ROWS_TO_CLUSTER]]
    vq = scipy.cluster.vq
    return np.asarray(vq.vq(scaled, vq.kmeans(sample, min(count, len(sample)), iter=5, rng=rng)[0])[0], np.int64)


def _equated(program: Program, factor: Factor) -> list[str]:
    """The continuous sites in an equality of a `Delta` or a `factor`."""
    is_exact = factor.role == "factor" or factor.family_name == "Delta"
    tests = [node for node in ordered([factor.terms]) if node.op == "eq"] if is_exact else []
    reads = set[str]().union(*(test.reads for test in tests)) - program.given
    return sorted(name for name in reads if not program.is_discrete(name))


def _cause(factor: Factor, values: Values) -> str:
    checks = (*factor.requirements, factor.support)
    for check, holds in zip(checks, evaluate_on_host([check.holds for check in checks], values), strict=True):
        if not holds.all():
            return f"; its {check.subject} must be {check.must_be}"
    return ""


def _known(node: Node | None, values: Values, otherwise: float) -> HostArray:
    found = np.array(np.nan) if node is None else evaluate_on_host([node], values)[0]
    return np.asarray(np.where(np.isfinite(found), found, otherwise))


def _continuous(site: Site, coordinates: Transform, offset: HostArray, values: Values) -> HostArray:
    def unconstrained(value: HostArray) -> HostArray:
        return evaluate_on_host([coordinates.inverse], {**values, site.name: np.broadcast_to(value, site.shape)})[0]

    mean = _known(site.mean, values, np.nan)
    centre, width = np.zeros(offset.shape), np.full(offset.shape, _WIDEST_START)
    if site.support.joint is None or np.isfinite(mean).all():
        centre = unconstrained(mean)
    if site.support.joint is None:
        width = np.fmin(
            2 * np.abs(unconstrained(mean + np.sqrt(_known(site.variance, values, np.nan))) - centre), width
        )
    is_usable = np.abs(centre) < (np.inf if site.support.low is site.support.high else 600)
    point = np.where(is_usable, centre, 0) + offset * np.where(is_usable & (width > 0), width, 1)
    return np.array(evaluate_on_host([coordinates.stored], {**values, unconstrained_name(site.name): point})[0])


def _discrete(site: Site, offset: HostArray, values: Values) -> HostArray:
    low, high = _known(site.support.low, values, -np.inf), _known(site.support.high, values, np.inf)
    mean = _known(site.mean, values, 0.0)
    if site.support.joint is not None:  # counts with a fixed total
        shares = np.cumsum(np.maximum(mean, 1e-300) * np.exp(np.clip(offset, -30, 30) / 2), axis=-1)
        running = np.round(shares / shares[..., -1:] * mean.sum(-1, keepdims=True))
        return np.asarray(np.diff(running, prepend=0), np.int64)
    anywhere = low + np.floor((offset + 1) / 2 % 1 * (high - low + 1))
    nearby = np.round(mean + offset * (1 + np.sqrt(_known(site.variance, values, 1.0))))
    chosen = np.clip(
        np.where(high - low < _FEW_VALUES, anywhere, nearby), np.maximum(low, -(2.0**53)), np.minimum(high, 2.0**53)
    )
    return np.asarray(chosen).astype(np.int64)
