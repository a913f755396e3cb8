"""Information criteria, and the approximations of the evidence by BIC and by Laplace's method.

AIC is Akaike's (1974), BIC is Schwarz's (1978), and DIC is that of Spiegelhalter and others (2002).
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import numpyro.distributions as nd

from bayesdsl.approximate.density import ParameterDensity
from bayesdsl.approximate.estimates import hyperparameters
from bayesdsl.approximate.laplace import LARGEST_ERROR, checked_laplace
from bayesdsl.approximate.mode import NoModeError, search
from bayesdsl.comparison.validity import ambiguous, frequencies, irregularity
from bayesdsl.dist.supports import describe
from bayesdsl.errors import ModelError, Problem, quoted
from bayesdsl.graph.evaluate import Values, evaluate_on_host, work
from bayesdsl.graph.node import Node, constant
from bayesdsl.language.model import Model
from bayesdsl.language.statements import Factor, Statements, steps_of
from bayesdsl.numerics.arrays import float64
from bayesdsl.predictive.pointwise import active_factors, by_element, seen_cells
from bayesdsl.results.compact import Compact
from bayesdsl.results.fit import Draws
from bayesdsl.sampling.each_draw import held_draws, in_each_draw, site_draws

APPROXIMATIONS = ("laplace", "bic")
_IRREGULAR = "BIC and AIC hold for regular models only"
_LEAST_PARAMETERS = -1.0
_MOST_TERMS = 2**27
_MOST_WORK = 1e10
_FEWEST_DRAWS = 400


class Maximised(NamedTuple):
    """The maximum of a likelihood, with what BIC and AIC count."""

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


def deviance_criterion(statements: Statements, fit: Draws) -> float:
    """Twice the mean deviance, less the deviance at the posterior mean. Missing data are integrated out."""
    likelihood = ParameterDensity(statements, priors=False)
    if why := irregularity(likelihood):
        raise ModelError(f"DIC needs a posterior that its mean summarises well, and {why}. Use LOO instead.")
    for name in statements.observed:
        frequencies(statements.factors[name])
    if factors_in_the_prior(statements, fit, "DIC"):
        observed = {name: each for name, each in statements.factors.items() if each.role != "factor"}
        likelihood = ParameterDensity(replace(statements, factors=observed), priors=False)
    means = {name: each.mean(axis=0) for name, each in site_draws(statements, fit, frozenset(likelihood.sites)).items()}
    log_likelihood = likelihood.accurate_at(means).log
    (at_the_mean,) = evaluate_on_host([log_likelihood], means)
    if not np.isfinite(at_the_mean):
        raise ModelError("DIC is undefined, because the data are impossible at the posterior mean. Use LOO instead.")
    (by_draw,) = in_each_draw([log_likelihood], *_thinned_draws(statements, fit, log_likelihood))
    if (parameters := 2 * (at_the_mean - by_draw.mean())) < _LEAST_PARAMETERS:
        raise ModelError(
            "DIC needs a posterior that its mean summarises well, but the mean fits the data far worse than the "
            "draws do. Use LOO instead."
        )
    return float(2 * (parameters - at_the_mean))


class Approximation(NamedTuple):
    """Of the log evidence, with a second estimate to check it by."""

    method: str
    log: float
    check: float
    """What `log` should be, to a few tenths. It is `log` itself where the `doubts` say why that is not known."""
    doubts: tuple[Problem, ...] = ()

    def over(self, other: "Approximation") -> "Approximation":
        """Errors that both share cancel."""
        return Approximation(self.method, self.log - other.log, self.check - other.check, self.doubts + other.doubts)

    def problems(self, what: str) -> tuple[Problem, ...]:
        if self.doubts or not abs(self.log - self.check) > LARGEST_ERROR:
            return self.doubts
        why = (
            "BIC takes each prior to be worth one observation, and needs many observations"
            if self.method == "bic"
            else "The posterior is far from normal"
        )
        message = (
            f"method={self.method!r} gives {self.log:.1f} for the {what}, and a check gives about {self.check:.1f}. "
            f"{why}. Use method='auto'."
        )
        return (Problem("poor_approximation", message),)


def approximated(m: Model, method: str, in_full: Callable[[], float]) -> Approximation:
    """`in_full` gives the log evidence by the usual means. It checks BIC where the posterior has no normal form."""
    posterior = ParameterDensity(m.statements, priors=True)
    if why := irregularity(posterior):
        raise ModelError(f"method={method!r} holds for regular models only, and {why}. Use method='auto'.")
    if not posterior.sites:
        log = maximised(m).log_likelihood
        return Approximation(method, log, log)
    if method == "laplace":
        normal, check = checked_laplace(m)
        log = float(normal.log_evidence or 0.0)
        if check is None:
            return Approximation(method, log, log, tuple(normal.problems))
        return Approximation(method, log, check)
    log = -maximised(m).bic / 2
    try:
        check = checked_laplace(m).log_evidence
    except ModelError:
        check = None
    return Approximation(method, log, in_full() if check is None else check)


def factors_in_the_prior(statements: Statements, fit: Draws, what: str) -> list[str]:
    """The factors that read a site that no row does. Any other may be part of a row's density, and is refused."""
    doubtful, apart = active_factors(statements, fit)
    if doubtful:
        raise ambiguous(statements.factors[doubtful[0]], what)
    return apart


def stride_for(draws: int, size: int, cost: float) -> int:
    """One in how many of the draws to use, for a result of this size and counted work in each."""
    excess = draws * max(size / _MOST_TERMS, cost / _MOST_WORK)
    return max(1, min(1 + int(excess), draws // _FEWEST_DRAWS))


def _thinned_draws(statements: Statements, fit: Draws, node: Node) -> tuple[dict[str, Compact], int]:
    """Those that the node reads, and their number. They are thinned if it is large or costly."""
    count = fit.dataset.sizes["chain"] * fit.dataset.sizes["draw"]
    stride = stride_for(count, node.size, work([node]))
    draws = {name: each.every(stride, axis=0) for name, each in held_draws(statements, fit, node.reads).items()}
    return draws, len(range(0, count, stride))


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
