"""Criteria from posterior draws: leave-one-out prediction, and the deviance information criterion."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from bayesdsl.approximate.density import Density
from bayesdsl.comparison.rows import rows_of
from bayesdsl.comparison.validity import ambiguous, frequencies, irregularity
from bayesdsl.errors import ModelError
from bayesdsl.graph.evaluate import evaluate_on_host, work
from bayesdsl.graph.node import Node
from bayesdsl.language.statements import Statements
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.planning.steps import quoted
from bayesdsl.results.fit import Draws
from bayesdsl.sampling.pointwise import active_factors, in_each_draw, site_draws

_MOST_TERMS = 2**27
_MOST_WORK = 1e10
_FEWEST_DRAWS = 400
_FEWEST_FOR_A_TAIL = 25
_HIGHEST_K = 0.7
_LEAST_PARAMETERS = -1.0


class LeftOut(NamedTuple):
    elpd: float
    se: float
    """From the finite number of rows, not of draws."""
    notes: list[str]


def leave_one_out(statements: Statements, fit: Draws, split: list[str]) -> LeftOut:
    """By Pareto-smoothed importance sampling (Vehtari, Gelman and Gabry, 2017). `split` vectors go cell by cell."""
    from arviz_stats.base import array_stats  # it takes a second to import

    notes = [f"LOO leaves out single cells of {quoted(split)}, each predicted from all others."] if split else []
    if apart := _refuse_factors(statements, fit, "LOO"):
        notes.append(f"LOO takes the factor {quoted(apart)} as part of the prior.")
    stored = site_draws(statements, fit, frozenset(name for name in statements.sites if name in fit))
    rows = rows_of(statements, split, {name: each[-1] for name, each in stored.items()})
    if rows.frequencies.sum() < 2:
        raise ModelError("LOO needs two rows or more, and the data are a single one.")
    logs = _in_draws(statements, fit, rows.terms)
    varies = np.ptp(logs, axis=0) > 1e-12
    by_row = logs[0].copy()
    if varies.any():
        if len(logs) < _FEWEST_FOR_A_TAIL:
            raise ModelError(f"LOO needs at least {_FEWEST_FOR_A_TAIL} draws, and the fit has {len(logs)}.")
        log_weights, k = array_stats.psislw(logs[:, varies].T, axis=-1)  # it negates the terms itself
        by_row[varies] = logsumexp(log_weights + logs[:, varies].T, axis=1)
        if unreliable := int(rows.frequencies[varies] @ (k > _HIGHEST_K)):
            notes.append(f"LOO is unreliable in {unreliable:,} rows, whose Pareto k is above 0.7.")
    elpd = float(rows.frequencies @ by_row)
    return LeftOut(elpd, float(np.sqrt(rows.frequencies @ (by_row - elpd / rows.frequencies.sum()) ** 2)), notes)


def deviance_criterion(statements: Statements, fit: Draws) -> float:
    """Twice the mean deviance, less the deviance at the posterior mean. Missing data are integrated out."""
    likelihood = Density(statements, priors=False)
    if why := irregularity(likelihood):
        raise ModelError(f"DIC needs a posterior mean that stands for the draws, and {why}.")
    for name in statements.observed:
        frequencies(statements.factors[name])
    if _refuse_factors(statements, fit, "DIC"):
        observed = {name: each for name, each in statements.factors.items() if each.role != "factor"}
        likelihood = Density(replace(statements, factors=observed), priors=False)
    means = {name: each.mean(axis=0) for name, each in site_draws(statements, fit, frozenset(likelihood.sites)).items()}
    log_likelihood = likelihood.accurate_at(means).log
    at_the_mean, on_average = evaluate_on_host([log_likelihood], means)[0], _in_draws(statements, fit, log_likelihood)
    if not np.isfinite(at_the_mean):
        raise ModelError("DIC needs the data to be possible at the posterior mean, and they are not.")
    if (parameters := 2 * (at_the_mean - on_average.mean())) < _LEAST_PARAMETERS:
        raise ModelError("DIC needs a posterior mean that stands for the draws, and it fits far worse than they do.")
    return float(2 * (parameters - at_the_mean))


def _refuse_factors(statements: Statements, fit: Draws, what: str) -> list[str]:
    """Gives the factors that cannot be part of a row's density, since they read a site that no row does."""
    doubtful, apart = active_factors(statements, fit)
    if doubtful:
        raise ambiguous(statements.factors[doubtful[0]], what)
    return apart


def _in_draws(statements: Statements, fit: Draws, node: Node) -> HostArray:
    """As (draw, ...), thinned if it is large or costly."""
    count = fit.dataset.sizes["chain"] * fit.dataset.sizes["draw"]
    excess = count * max(node.size / _MOST_TERMS, work([node]) / _MOST_WORK)
    stride = max(1, min(1 + int(excess), count // _FEWEST_DRAWS))
    draws = {name: each[::stride] for name, each in site_draws(statements, fit, node.reads).items()}
    return in_each_draw([node], draws, len(range(0, count, stride)))[0]
