"""Criteria from posterior draws: leave-one-out prediction, and the deviance information criterion."""

import contextlib
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp

from bayesdsl.approximate.density import GapIntegral, ParameterDensity
from bayesdsl.comparison.validity import ambiguous, frequencies, irregularity
from bayesdsl.errors import ModelError, quoted
from bayesdsl.graph import build
from bayesdsl.graph.algebra import add, divide, lifted, where
from bayesdsl.graph.evaluate import Values, evaluate_on_host, substitute, work
from bayesdsl.graph.jacobian import sparsity
from bayesdsl.graph.node import Node, constant
from bayesdsl.language.statements import Statements, steps_of
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.predictive.log_likelihood import (
    ELLIPTICAL,
    active_factors,
    by_element,
    conditional_terms,
    pointwise_terms,
    seen_cells,
)
from bayesdsl.program.conditionals.enumeration import value_counts
from bayesdsl.program.program import Program
from bayesdsl.results.fit import Draws
from bayesdsl.sampling.each_draw import in_each_draw, site_draws

# What leave-one-out cross-validation leaves out: the rows, each with its density as a new row would have it.

_MOST_LABELS = 64
_MOST_ROW_WORK = 1e7
"""For the integral over gaps in one draw. Past this their draws are used, as those of any other site."""


class Rows(NamedTuple):
    terms: Node
    """The log density of each, counted once."""
    frequencies: HostArray


def split_vectors(statements: Statements, rivals: list[Statements]) -> list[str]:
    """The multivariate outcomes whose cells are left out singly: a few long vectors are a series or a field, not rows.

    So are vectors for each of which a rival with more rows may have an effect, as it would be scored within them.
    """
    finer = [each for each in rivals if _row_count(each) > _row_count(statements)]
    effects = max((site.size for each in finer for site in each.sites.values() if site.name in each.dims), default=0)
    factors = [statements.factors[name] for name in statements.observed if steps_of(name) not in statements.factors]
    vectors = [each for each in factors if each.family in ELLIPTICAL]
    split = [each.name for each in vectors if each.terms.size <= max(each.value.shape[-1] - 1, effects)]
    if split and any(steps_of(name) in each.factors for each in finer for name in each.observed):
        raise ModelError(
            f"LOO would predict each cell of {quoted(split)} from both sides, and each step of another model's series "
            "from the last alone. Write both with dist.Markov."
        )
    return split


def _row_count(statements: Statements) -> int:
    return sum(by_element(statements, name, lambda each: each.terms).size for name in statements.observed)


def rows_of(statements: Statements, split: list[str], typical: Values) -> Rows:
    """`typical` is a posterior draw, at which quadrature is checked."""
    terms, counts = {}, []
    for name in statements.observed:
        factor = statements.factors[name]
        if name in split:
            seen = seen_cells(statements, factor)
            terms[name] = build.take(conditional_terms(factor, seen), np.flatnonzero(seen))
            counts.append(np.broadcast_to(frequencies(factor)[..., None], seen.shape)[seen])
        else:
            counts.append(by_element(statements, name, lambda each: constant(frequencies(each))).value.ravel())
            terms[name] = divide(build.flatten(_without_own_labels(statements, name)), counts[-1])
    with contextlib.suppress(ModelError):  # gaps that have no integral keep their draws
        for integral in _gap_integrals(statements, typical) if not split else ():
            terms = _without_own_gaps(statements, terms, integral)
    return Rows(build.join(list(terms.values())), np.concatenate(counts))


def _gap_integrals(statements: Statements, typical: Values) -> list[GapIntegral]:
    density = ParameterDensity(statements, priors=True)
    is_weighted = any(not each.weight.equals(1) for each in statements.factors.values())
    if is_weighted or not density.sites.keys() <= typical.keys():
        return []
    return [each for each in density.accurate_at(typical).integrals if work([each.by_group]) <= _MOST_ROW_WORK]


def _without_own_gaps(statements: Statements, terms: dict[str, Node], integral: GapIntegral) -> dict[str, Node]:
    """With the gaps that bear on one row alone integrated out."""

    def source_indices(name: str, shape: tuple[int, ...]) -> HostArray:
        return integral.owners.get(name, np.full(shape, -1)).astype(np.int64)

    groups = {
        name: by_element(statements, name, lambda each: constant(source_indices(each.name, each.shape))).value.ravel()
        for name in terms
    }
    own = {each for name in (*terms, *integral.names) for each in (name, steps_of(name))}
    others = [source_index for name, source_index in integral.owners.items() if name not in own]
    readers = np.bincount(1 + np.concatenate([*groups.values(), *others], axis=None))[1:]
    is_alone = np.append(readers == 1, False)
    return {
        name: where(is_alone[group], build.take(integral.by_group, np.maximum(group, 0)), terms[name])
        for name, group in groups.items()
    }


def _without_own_labels(statements: Statements, name: str) -> Node:
    """An observation's terms, with a label that belongs to its row alone summed out. A new row would not know it."""
    terms, program = pointwise_terms(statements, name), Program.of(statements)
    likelihood = statements.factors[name].terms
    for label in sorted(likelihood.reads):
        site, prior, counts = statements.sites[label], statements.factors[label].terms, value_counts(program, label)
        is_alone = [child.name for child in program.children(label)] == [name] and counts.max() <= _MOST_LABELS
        if is_alone and site.shape == likelihood.shape and _is_by_row(likelihood, label) and _is_by_row(prior, label):
            lowest = np.broadcast_to(program.ranges[label][0], site.shape).astype(np.int64)
            joint = add(prior, likelihood)
            summed = constant(np.array(-np.inf))
            for step in range(int(counts.max())):
                (term,) = substitute([joint], {site.variable: constant(lowest + step)})
                summed = lifted(_log_sum)(summed, term)
            return by_element(statements, name, lambda _, summed=summed: summed)  # type: ignore[misc]
    return terms


def _log_sum(first: Array, second: Array) -> Array:
    return jnp.logaddexp(first, jnp.where(second < jnp.inf, second, -jnp.inf))


def _is_by_row(terms: Node, label: str) -> bool:
    reads = sparsity(terms, {label: terms.size})
    return reads is not None and not np.subtract(*reads.nonzero()).any()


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
    likelihood = ParameterDensity(statements, priors=False)
    if why := irregularity(likelihood):
        raise ModelError(f"DIC needs a posterior mean that stands for the draws, and {why}.")
    for name in statements.observed:
        frequencies(statements.factors[name])
    if _refuse_factors(statements, fit, "DIC"):
        observed = {name: each for name, each in statements.factors.items() if each.role != "factor"}
        likelihood = ParameterDensity(replace(statements, factors=observed), priors=False)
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
