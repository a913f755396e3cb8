"""`loo`: leave-one-out cross-validation, by Pareto-smoothed importance sampling (Vehtari, Gelman and Gabry, 2017).

A unit is scored as a new one would be, with its own unknowns integrated out. Where the weights still fail, the unknowns
that it shares with a few other units are integrated out too; and where that does not help, the model is refitted.
"""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

from bayesdsl.comparison.criteria import factors_in_the_prior
from bayesdsl.comparison.left_out_fits import Refitter, columns
from bayesdsl.comparison.local_unknowns import Choice, Dependencies, Stored, stored_draws
from bayesdsl.comparison.unit_densities import UnitDensities
from bayesdsl.comparison.units import Units, units_of_model
from bayesdsl.errors import ModelError, Problem, quoted, warn
from bayesdsl.graph.evaluate import evaluate_on_host
from bayesdsl.language.model import Model, as_model
from bayesdsl.language.statements import Statements
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.results.display import card, rounded, with_problems
from bayesdsl.results.fit import Draws, Fit
from bayesdsl.results.left_out import left_out_densities, numbers_a_row
from bayesdsl.sampling.identity import require_same_model
from bayesdsl.sampling.options import Budget, chosen_seed

MOST_REFITS = 20
_HIGHEST_K = 0.7
_DOUBTFUL_K = 0.4
"""Once some of a few units have failed, mending these too costs little more."""
_SMALL_SHARE, _SMALL_WEIGHT, _FEW_DRAWS = 0.004, 4, 400
"""The tail of the weights does not matter if no draw has more than this share, or this many times the mean weight."""
_FEW_UNITS = 500
"""Smoothing trades variance for bias. Over more units than this, their biases add up to more than the noise saved."""
_FEWEST_FOR_A_TAIL = 25
_PUSHED_DRAWS, _PUSHES = 40, (0.3, 1, 3)


@dataclass(frozen=True, eq=False, repr=False)
class Loo:
    """The result of leave-one-out cross-validation.

    Attributes:
        elpd: The expected log predictive density, summed over the units. Higher is better.
        se: Its standard error, which comes from the finite number of units.
        p_loo: The effective number of parameters. Unknowns that belong to one unit do not count.
        pointwise: The log predictive density of each unit, as a labelled `xarray.DataArray`.
        pareto_k: The Pareto k of each unit's importance weights. It is 0 for a unit that was refitted, and for one
            whose weights are all about equal.
        weights: The frequency weight of each row, or 1 for each unit of `by=`. `elpd` is `(weights * pointwise).sum()`.
        refitted: The labels of the units for which the model was refitted.
        notes: Remarks on what was left out, and how.
        problems: Reasons to doubt the result, such as units whose Pareto k is still above 0.7.
        seed: The seed that gives the same refits again.
    """

    elpd: float
    se: float
    p_loo: float
    pointwise: xr.DataArray
    pareto_k: xr.DataArray
    weights: xr.DataArray
    refitted: list[Any]
    notes: list[str]
    problems: list[Problem]
    seed: int
    _units: Units = field(repr=False)

    def __repr__(self) -> str:
        what = "rows" if self._units.is_by_row else "units"
        lines = [
            f"LOO: elpd {rounded(self.elpd, 0.1)}, with standard error {self.se:.3g}, over "
            f"{int(self.weights.sum()):,} {what}",
            f"p_loo is {self.p_loo:.1f}, and the largest Pareto k is {float(self.pareto_k.max()):.2f}.",
        ]
        if self.refitted:
            lines.append(f"The model was refitted without each of {quoted(self.refitted)}.")
        return with_problems([*lines, *self.notes], self.problems)

    def _repr_html_(self) -> str:
        return card(repr(self).splitlines())


def loo(m: Model, fit: Fit, *, by: Any = None, seed: int | None = None) -> Loo:
    """Leave-one-out cross-validation (PSIS-LOO), by row or by group.

    Unknowns that belong to one unit, such as its random effect or latent class, are integrated out. If the importance
    weights of a unit still fail, the model is refitted without that unit, for at most 20 units.

    Args:
        m: The model, with the data that were fitted.
        fit: Its fit.
        by: What to leave out at a time. By default it is one row. Give the name of an axis, a label for each row, or
            `{outcome: labels}`, to leave out all the rows of one subject, site or fold together.
        seed: Fixes any refits. Left out, one is drawn.

    Returns:
        A `Loo`, with `.elpd`, its standard error `.se`, `.p_loo`, and `.pointwise` and `.pareto_k` for each unit.

    Example:
        >>> @bd.model
        ... def coin(tosses):
        ...     p = bd.sample("p", dist.Beta(1, 1))
        ...     bd.observe("tosses", dist.Bernoulli(p), tosses)
        >>> m = coin([1] * 6 + [0] * 4)
        >>> round(bd.loo(m, bd.fit(m, seed=0, progress=False)).elpd)
        -8
    """
    require_same_model(as_model(m), fit, "loo")
    with float64():
        found = leave_one_out(m, fit, units_of_model(m, by), chosen_seed(seed))
    warn(found.problems)
    return found


def leave_one_out(m: Model, fit: Draws, units: Units, seed: int) -> Loo:
    """Use it within `float64`."""
    statements, notes = m.declared.statements, []
    if units.copies.sum() < 2:
        cause = "the data have at most one row" if units.is_by_row else "by= puts all the rows in one unit"
        raise ModelError(f"LOO needs at least two units, so that one can be predicted from the others, and {cause}.")
    if units.of_cells and units.is_by_row:
        notes.append(f"LOO leaves out single cells of {quoted(units.of_cells)}, each predicted from all the others.")
    if apart := factors_in_the_prior(statements, fit, "LOO"):
        notes.append(f"LOO takes the factor {quoted(apart)} as part of the prior.")
    scores = _Scores(statements, fit, units)
    refitted, problems = scores.refit(m, seed)
    problems += scores.problems()
    problems += [each for each in getattr(fit, "problems", ()) if each.kind != "label_switching"]
    pointwise, k = (units.copies.copy(data=each.reshape(units.copies.shape)) for each in (scores.log, scores.k))
    elpd, se = _sum_with_error(scores.log, units.copies.to_numpy().ravel())
    p_loo = float(units.copies.to_numpy().ravel() @ scores.fitted) - elpd
    return Loo(elpd, se, p_loo, pointwise, k, units.copies, units.named(refitted), notes, problems, seed, units)


def _sum_with_error(pointwise: HostArray, copies: HostArray) -> tuple[float, float]:
    """The sum over the units, and its standard error."""
    total = float(copies @ pointwise)
    return total, float(np.sqrt(copies @ (pointwise - total / copies.sum()) ** 2))


def paired_error(own: Loo, other: Loo) -> float | None:
    """The standard error of the difference of two models' elpd; None if their units cannot be matched."""
    ours, theirs = (each.pointwise.to_numpy().ravel() for each in (own, other))
    if (pairs := own._units.paired_with(other._units)) is None:
        return None
    return _sum_with_error(ours[pairs.own] - theirs[pairs.other], pairs.copies)[1]


class _Scores:
    """The best estimate so far for each unit."""

    def __init__(self, statements: Statements, fit: Draws, units: Units) -> None:
        self._draws, self._units = stored_draws(statements, fit), units
        if statements.sites and self._draws[1] < _FEWEST_FOR_A_TAIL:
            raise ModelError(f"LOO needs at least {_FEWEST_FOR_A_TAIL} draws, and the fit has {self._draws[1]}.")
        self._dependencies = Dependencies(statements, units, self._draws[0])
        self.log, self.k = np.zeros(units.count), np.full(units.count, np.inf)
        self._is_unsettled = np.zeros(units.count, bool)
        self.fitted = np.zeros(units.count)
        """The log density of each unit, given all the data."""
        self._densities: list[tuple[Choice, UnitDensities]] = []
        self._source = np.full(units.count, -1)
        """Which of the `_densities` each estimate comes from."""
        first = self._dependencies.first_choices()
        for choice in first:
            self._try(choice)
        for choice in first:
            if (self.k[choice.units] > _HIGHEST_K).any():
                lowest = _DOUBTFUL_K if units.count <= _FEW_UNITS else _HIGHEST_K
                for further in self._dependencies.further_choices(choice, choice.units & (self.k > lowest)):
                    self._try(further)
        self.k[_bounding_units(statements, units, *self._draws)] = np.inf

    def _try(self, choice: Choice) -> None:
        densities = UnitDensities(self._dependencies, choice, self._draws[0])
        (draws, count), units = densities.thinned(*self._draws), densities.units
        Budget({"LOO": 8 * len(units)}).require(numbers_a_row(count), "Leave out larger units with by=.")
        found = left_out_densities(densities.in_batches(draws, count), count, len(units))
        is_even = found.share < max(_SMALL_SHARE, _SMALL_WEIGHT / max(count, _FEW_DRAWS))
        k = np.where((found.k == -np.inf) | ((found.k > _HIGHEST_K) & is_even), 0, np.nan_to_num(found.k, nan=np.inf))
        log = np.where((k <= _HIGHEST_K) & (self._units.count > _FEW_UNITS), found.unsmoothed, found.smoothed)
        is_first = self._source[units] < 0
        self.fitted[units[is_first]] = found.fitted[is_first]
        is_better = is_first | ~densities.is_unsettled
        units = units[is_better]
        self.log[units], self.k[units], self._source[units] = log[is_better], k[is_better], len(self._densities)
        self._is_unsettled[units] = densities.is_unsettled[is_better]
        self._densities.append((choice, densities))

    def refit(self, m: Model, seed: int) -> tuple[HostArray, list[Problem]]:
        """The worst units first. Gives those that were refitted, and the problems of their fits."""
        failed = np.flatnonzero(self.k > _HIGHEST_K)
        failed = failed[np.argsort(-self.k[failed], kind="stable")][:MOST_REFITS]
        refitter, refitted, problems = Refitter(m, self._draws, self._dependencies, seed), [], []
        for source in np.unique(self._source[failed]):
            (choice, densities), own = self._densities[source], failed[self._source[failed] == source]
            if densities.is_costly and 2 * len(own) < len(densities.units):
                choice = choice._replace(units=np.isin(np.arange(self._units.count), own))
                densities = UnitDensities(self._dependencies, choice, self._draws[0])
            for unit, in_full_fit in zip(own, columns(densities, self._draws, own).T, strict=True):
                try:
                    self.log[unit], doubts = refitter.density(unit, densities, in_full_fit)
                except ModelError as error:
                    doubts = [str(error)]
                else:
                    self.k[unit] = 0
                    refitted.append(unit)
                if doubts:
                    name = quoted(self._units.named(np.array([unit])))
                    problems.append(
                        Problem(
                            "refit", f"LOO refitted the model without {name}, and that fit is unreliable. {doubts[0]}"
                        )
                    )
        return np.array(sorted(refitted), int), problems

    def problems(self) -> list[Problem]:
        found, what = [], "rows" if self._units.is_by_row else "units"
        if (failed := np.flatnonzero(self.k > _HIGHEST_K)).size:
            message = (
                f"LOO is unreliable for {failed.size:,} of {self._units.count:,} {what} "
                f"({quoted(self._units.named(failed))}), whose Pareto k is above 0.7, so the elpd is probably too "
                f"high. The model is refitted for at most {MOST_REFITS} {what}. For K-fold cross-validation, pass by= "
                f"with at most {MOST_REFITS} folds."
            )
            found.append(Problem("pareto_k", message))
        if (rough := np.flatnonzero(self._is_unsettled)).size:
            message = (
                f"LOO could not integrate out the unknowns of {rough.size:,} {what} "
                f"({quoted(self._units.named(rough))}) accurately, so their log densities may be off by 0.1 or more."
            )
            found.append(Problem("integration", message))
        return found


def _bounding_units(statements: Statements, units: Units, draws: Stored, count: int) -> list[int]:
    """Those that alone bound an unknown, as the largest row does for a Uniform. Their weights fail with a low k.

    They are found by pushing draws away from their mean, until the data of one unit leave the support.
    """
    inside = {name: statements.factors[name].support.holds for name in units.of_terms}
    inside = {name: node for name, node in inside.items() if node.reads and node.reads <= draws.keys()}
    reads = frozenset[str]().union(*(node.reads for node in inside.values()))
    some = {name: draws[name][:: math.ceil(count / _PUSHED_DRAWS)] for name in reads}
    centres = {
        name: each.mean(axis=0)
        for name, each in some.items()
        if each.dtype.kind == "f" and 2 * each[0].size < units.count
    }
    found = set[int]()
    for row, push in itertools.product(range(len(some[min(centres)])), _PUSHES) if centres else ():
        point = {name: each[row] + push * (each[row] - centres.get(name, each[row])) for name, each in some.items()}
        with np.errstate(all="ignore"):
            holds = dict(zip(inside, evaluate_on_host(list(inside.values()), point), strict=True))
        outside = np.concatenate([np.where(holds[name], -1, units.of_terms[name]) for name in holds], None)
        if outside.max() >= 0 and np.isin(outside, [-1, outside.max()]).all():
            found.add(int(outside.max()))
    return [unit for unit in found if units.copies.to_numpy().flat[unit] == 1]
