"""Criteria from the maximum of the likelihood."""

import math
from typing import NamedTuple

import numpy as np
import numpyro.distributions as nd

from bayesdsl.approximate.density import ParameterDensity
from bayesdsl.approximate.estimates import hyperparameters
from bayesdsl.approximate.mode import NoModeError, search
from bayesdsl.comparison.validity import ambiguous, frequencies, irregularity
from bayesdsl.dist.supports import describe
from bayesdsl.errors import ModelError, quoted
from bayesdsl.graph.evaluate import Values, evaluate_on_host
from bayesdsl.graph.node import Node, constant
from bayesdsl.language.model import Model
from bayesdsl.language.statements import Factor, Statements, steps_of
from bayesdsl.numerics.arrays import float64
from bayesdsl.predictive.log_likelihood import by_element, seen_cells

_IRREGULAR = "BIC and AIC hold for regular models only"


class Maximised(NamedTuple):
    log_likelihood: float
    parameters: int
    observations: float

    @property
    def bic(self) -> float:
        if self.parameters and self.observations < 2:
            raise ModelError("BIC is undefined for a single observation, where it has no penalty.")
        return -2 * self.log_likelihood + self.parameters * math.log(max(self.observations, 1))

    @property
    def aic(self) -> float:
        return -2 * self.log_likelihood + 2 * self.parameters


def maximised(m: Model) -> Maximised:
    """With missing data integrated out. Refused where the model is not regular."""
    statements = m.statements
    with float64():
        likelihood, counts = ParameterDensity(statements, priors=False), _observations(statements)
        observations = sum(counts.values())
        if why := irregularity(likelihood):
            raise ModelError(f"{_IRREGULAR}, and {why}.")
        if above := hyperparameters(likelihood.program, [*likelihood.sites, *likelihood.gaps]):
            raise ModelError(
                f"{_IRREGULAR}, and this is a hierarchy: the effects are pooled through {quoted(above)}, so they "
                "cannot be counted as free parameters."
            )
        if incidental := _incidental(likelihood, counts):
            raise ModelError(f"{_IRREGULAR}, and {quoted(incidental)} has a value for every observation.")
        if not likelihood.sites:
            _refuse_factors(likelihood, {})
            return Maximised(float(evaluate_on_host([likelihood.accurate_at({}).log], {})[0]), 0, observations)
        try:
            found = search(m, priors=False)
        except NoModeError as error:
            raise ModelError(f"{_IRREGULAR}. {error.cause}.") from None
        _refuse_factors(likelihood, found.target.values(found.best.position))
    if found.best.ridge:
        raise ModelError(
            f"{_IRREGULAR}, and the likelihood alone does not determine {quoted(found.best.ridge)}, as in a hierarchy "
            "or with a redundant predictor."
        )
    if found.best.boundary:
        raise ModelError(f"{_IRREGULAR}, and the maximum is on the boundary for {quoted(found.best.boundary)}.")
    if found.problems:
        raise ModelError(f"{_IRREGULAR}. {found.problems[0]}")
    return Maximised(found.best.log_density, found.target.site_of.size, observations)


def _refuse_factors(likelihood: ParameterDensity, maximum: Values) -> None:
    """All but a constraint, which is 0 where it holds."""
    for factor in likelihood.statements.factors.values():
        is_known = factor.terms.reads <= maximum.keys()
        if factor.role == "factor" and (not is_known or evaluate_on_host([factor.terms], maximum)[0].any()):
            raise ambiguous(factor, "BIC and AIC")


def _incidental(likelihood: ParameterDensity, counts: dict[str, float]) -> list[str]:
    """The sites that more data would lengthen, and not settle."""
    factors = likelihood.statements.factors

    def rows(site: str) -> float:
        readers = (
            name for name in counts for each in {name, steps_of(name)} & {*factors} if site in factors[each].terms.reads
        )
        return max(map(counts.__getitem__, readers), default=math.inf)

    return [name for name, site in likelihood.sites.items() if 1 < rows(name) <= site.size]


def _observations(statements: Statements) -> dict[str, float]:
    """As many as the data would be if they were written one number, or one trial, to a row."""

    def counts(factor: Factor) -> Node:
        cells = seen_cells(statements, factor).reshape(*factor.shape, -1).sum(axis=-1)
        if (trials := _trials(factor)) is not None:
            cells = (cells > 0) * trials.value
        elif factor.family is nd.Dirichlet:
            cells = np.maximum(cells - 1, 0)
        return constant(np.broadcast_to(cells * frequencies(factor), factor.shape).astype(float))

    return {name: float(by_element(statements, name, counts).value.sum()) for name in statements.observed}


def _trials(factor: Factor) -> Node | None:
    """Of a Binomial or Multinomial, however it is wrapped. Those of an overdispersed count are not independent."""
    whole = describe(nd.constraints.nonnegative_integer)
    is_whole = any((each.subject, each.must_be) == ("total_count", whole) for each in factor.requirements)
    trials = factor.parameters.get("total_count")
    return trials if trials and is_whole and trials.is_constant and {"probs", "logits"} & {*factor.parameters} else None
