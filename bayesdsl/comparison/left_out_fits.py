"""A model less one unit of its data, and that unit's density from a fit of it."""

import contextlib
import itertools
import math
import warnings
from dataclasses import replace

import numpy as np
import numpyro.distributions as nd

from bayesdsl.comparison.bridge import Integral, bridged
from bayesdsl.comparison.group_integrals import IMPOSSIBLE
from bayesdsl.comparison.local_unknowns import Choice, Dependencies, Stored, stored_draws
from bayesdsl.comparison.unit_densities import UnitDensities
from bayesdsl.comparison.units import Units
from bayesdsl.errors import FitWarning, ModelError
from bayesdsl.graph import build
from bayesdsl.graph.algebra import multiply
from bayesdsl.graph.node import Node, constant
from bayesdsl.language.model import Model
from bayesdsl.language.statements import Factor, Statements
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.predictive.pointwise import conditional_terms, terms_of_seen_cells
from bayesdsl.program.rewrites import masked
from bayesdsl.sampling.fit import fit

_LARGE_ERROR, _UNRELIABLE_ERROR = 0.1, 0.5
_MOST_FITS_BETWEEN = 20


class _Restated(Model):
    """A model with other statements than its body gives. It serves for a fit on the CPU, which runs no body."""

    def __init__(self, m: Model, statements: Statements) -> None:
        vars(self).update(name=m.name, body=m.body, _unmatched=None, _unexpanded=m.declared, statements=statements)


def columns(densities: UnitDensities, draws: tuple[Stored, int], units: HostArray) -> HostArray:
    """The densities of some units, as (draw, unit)."""
    places, found = np.searchsorted(densities.units, units), densities.in_batches(*densities.thinned(*draws))
    return np.concatenate([np.fmax(batch[:, places], IMPOSSIBLE) for batch in found])


class Refitter:
    """The density of a unit given the others is the ratio of the normalisers of the posteriors with and without it.

    Bridge sampling takes that ratio from the draws of both. Where they hardly overlap, as for a gross outlier, it goes
    through posteriors in which the unit has a power between 0 and 1.
    """

    def __init__(self, m: Model, full_fit: tuple[Stored, int], dependencies: Dependencies, seed: int) -> None:
        self._model, self._full_fit, self._dependencies = m, full_fit, dependencies
        self._seeds, self._spare = itertools.count(seed + 1), _MOST_FITS_BETWEEN

    def density(self, unit: int, densities: UnitDensities, in_full_fit: HostArray) -> tuple[float, list[str]]:
        """The unit's log density, and any reasons to doubt it."""
        refit, doubts = self._fit(unit, 0.0)
        in_refit = columns(densities, refit, np.array([unit]))[:, 0]
        if not (is_possible := in_refit > IMPOSSIBLE / 2).any():
            raise ModelError("The data that were left out are impossible in all of its draws, so they have no score.")
        found = bridged(in_full_fit[None], in_refit)[0]
        if found.mcse > _LARGE_ERROR and self._spare and is_possible.all():  # a power does not widen a support
            with contextlib.suppress(ModelError):  # the fit may not have stored the unit's own unknowns
                found = min(found, self._by_steps(unit, refit), key=lambda each: each.mcse)
        if found.mcse > _UNRELIABLE_ERROR:
            doubts.append("Its posterior is so far from that of all the data that the score is only rough.")
        return found.log, doubts

    def _by_steps(self, unit: int, refit: tuple[Stored, int]) -> Integral:
        on = self._dependencies
        choice = Choice(np.arange(on.units.count) == unit, np.zeros_like(on.is_barren))
        densities = UnitDensities(on, choice, refit[0])

        def terms(draws: tuple[Stored, int]) -> HostArray:
            return columns(densities, draws, densities.units)[:, 0]

        at = {1.0: terms(self._full_fit), 0.0: terms(refit)}
        while True:
            pairs = list(itertools.pairwise(sorted(at)))
            steps = [bridged((high - low) * at[high][None], (high - low) * at[low])[0] for low, high in pairs]
            errors = [each.mcse for each in steps]
            if max(errors) <= _LARGE_ERROR or not self._spare:
                return Integral(sum(each.log for each in steps), math.hypot(*errors))
            power = float(np.cbrt(pairs[np.argmax(errors)]).mean() ** 3)  # the posterior changes fastest near 0
            at[power], self._spare = terms(self._fit(unit, power)[0]), self._spare - 1

    def _fit(self, unit: int, power: float) -> tuple[tuple[Stored, int], list[str]]:
        """Its draws and its problems."""
        m = _Restated(self._model, _with_power(self._model.statements, self._dependencies.units, unit, power))
        with warnings.catch_warnings(action="ignore", category=FitWarning):
            found = fit(m, seed=next(self._seeds), device="cpu", progress=False)
        problems: list[str] = [each for each in found.problems if each.kind != "label_switching"]
        return stored_draws(self._model.declared.statements, found), problems


def _with_power(statements: Statements, units: Units, unit: int, power: float) -> Statements:
    """With the density of one unit raised to a power. Of a row with a frequency weight, that is one copy."""
    factors = dict(statements.factors)
    for name, own in (units.of_terms | units.of_cells).items():
        factor = factors[name]
        if not (own == unit).any():
            continue
        weight = np.maximum(factor.weight.value, 1)
        removed = (1 - power) * (np.ones(factor.shape) if units.is_by_row else weight)
        if name in units.of_cells:
            terms, cells = conditional_terms(factor, own)
            blocks = np.flatnonzero(own.ravel()[cells] == unit)
            terms = multiply(build.take(terms, blocks), removed.ravel()[cells[blocks] // own.shape[-1]])
        elif (seen := terms_of_seen_cells(statements, factor)) is not factor.terms:  # its imputed cells keep a density
            terms = multiply(build.take(seen, np.flatnonzero(own == unit)), (removed / weight)[own == unit])
        else:
            factors[name] = _reweighted(factor, weight, weight - removed * (own == unit))
            continue
        factors[f"{name} (left out)"] = _divisor(f"{name} (left out)", terms)
    return replace(statements, factors=factors)


def _reweighted(factor: Factor, old: HostArray, new: HostArray) -> Factor:
    weight = np.where(new > 0, new, 1)
    factor = replace(factor, terms=multiply(factor.terms, weight / old), weight=constant(weight))
    return factor if new.all() else masked(factor, constant(new > 0))


def _divisor(name: str, terms: Node) -> Factor:
    return replace(Factor.of(name, nd.Unit, constant(np.zeros(terms.shape)), multiply(-1.0, terms)), role="factor")
