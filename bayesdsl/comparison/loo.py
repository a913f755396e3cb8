"""Leave-one-out cross-validation, by Pareto-smoothed importance sampling (Vehtari, Gelman and Gabry, 2017).

Each row is scored as a new row would be: a label or a gap that belongs to it alone is summed out.
"""

import contextlib
from typing import NamedTuple

import numpy as np

from bayesdsl.approximate.density import ParameterDensity
from bayesdsl.comparison.criteria import factors_in_the_prior, thinned_draws
from bayesdsl.comparison.validity import frequencies
from bayesdsl.errors import ModelError, quoted
from bayesdsl.graph import build
from bayesdsl.graph.algebra import divide, where
from bayesdsl.graph.evaluate import Values, work
from bayesdsl.graph.node import Node, constant
from bayesdsl.language.statements import Factor, Statements, steps_of
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.predictive.log_likelihood import (
    ELLIPTICAL,
    by_element,
    conditional_terms,
    pointwise_terms,
    seen_cells,
)
from bayesdsl.program.conditionals.enumeration import value_counts
from bayesdsl.program.marginalize import GroupedIntegral, independent_groups, sum_labels
from bayesdsl.program.program import Program
from bayesdsl.results.fit import Draws
from bayesdsl.results.left_out import left_out_densities, numbers_a_row
from bayesdsl.sampling.each_draw import held_draws, in_batches
from bayesdsl.sampling.options import Budget

_MOST_LABELS = 64
_MOST_ROW_WORK = 1e7
"""For the integral over gaps in one draw. Past this their draws are used, as those of any other site."""
_FEWEST_FOR_A_TAIL = 25
_HIGHEST_K = 0.7


class LeftOut(NamedTuple):
    """The expected log predictive density, summed over the rows."""

    elpd: float
    se: float
    """From the finite number of rows, not of draws."""
    notes: list[str]


def leave_one_out(statements: Statements, fit: Draws, split: list[str]) -> LeftOut:
    """The vectors of the `split` outcomes are left out cell by cell."""
    notes = [f"LOO leaves out single cells of {quoted(split)}, each predicted from all others."] if split else []
    if apart := factors_in_the_prior(statements, fit, "LOO"):
        notes.append(f"LOO takes the factor {quoted(apart)} as part of the prior.")
    stored = held_draws(statements, fit, frozenset(name for name in statements.sites if name in fit))
    terms, counts = _rows(statements, split, {name: each[-1] for name, each in stored.items()})
    if counts.sum() < 2:
        raise ModelError("LOO needs two rows or more, and the data are a single one.")
    draws, count = thinned_draws(statements, fit, terms)
    if count < _FEWEST_FOR_A_TAIL and terms.reads:
        raise ModelError(f"LOO needs at least {_FEWEST_FOR_A_TAIL} draws, and the fit has {count}.")
    Budget.of_plain({"LOO": terms}).require(numbers_a_row(count), "Compare the models on fewer rows.")
    by_row, k = left_out_densities((each for (each,) in in_batches([terms], draws, count)), count, terms.size)
    if unreliable := int(counts @ (k > _HIGHEST_K)):
        notes.append(f"LOO is unreliable in {unreliable:,} rows, whose Pareto k is above 0.7.")
    elpd = float(counts @ by_row)
    return LeftOut(elpd, float(np.sqrt(counts @ (by_row - elpd / counts.sum()) ** 2)), notes)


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


def _rows(statements: Statements, split: list[str], typical: Values) -> tuple[Node, HostArray]:
    """The log density of each row, and how many rows it stands for. Quadrature is checked at the `typical` draw."""
    program, terms, counts = Program.of(statements), {}, []
    for name in statements.observed:
        factor = statements.factors[name]
        if name in split:
            seen = seen_cells(statements, factor)
            terms[name] = build.take(conditional_terms(factor, seen), np.flatnonzero(seen))
            counts.append(np.broadcast_to(frequencies(factor)[..., None], seen.shape)[seen])
            continue
        own = {name: build.flatten(pointwise_terms(statements, name))}
        if (labels := _labels_by_row(program, name)) is not None:
            own = _with_integral(statements, own, labels)
        counts.append(by_element(statements, name, lambda each: constant(frequencies(each))).value.ravel())
        terms[name] = divide(own[name], counts[-1])
    with contextlib.suppress(ModelError):  # gaps that have no integral keep their draws
        for integral in _gap_integrals(statements, typical) if not split else ():
            terms = _with_integral(statements, terms, integral)
    return build.join(list(terms.values())), np.concatenate(counts)


def _labels_by_row(program: Program, name: str) -> GroupedIntegral | None:
    """The sum over a discrete site that has an element for each row of an observation, and that nothing else reads."""
    likelihood = program.factors[name].terms
    for label in sorted(likelihood.reads):
        is_own = [child.name for child in program.children(label)] == [name]
        if (
            is_own
            and program.sites[label].shape == likelihood.shape
            and value_counts(program, label).max() <= _MOST_LABELS
        ):
            groups = independent_groups(program, [label])
            if groups.count == likelihood.size:
                return sum_labels(program, [label], groups)
    return None


def _gap_integrals(statements: Statements, typical: Values) -> list[GroupedIntegral]:
    density = ParameterDensity(statements, priors=True)
    is_weighted = any(not each.weight.equals(1) for each in statements.factors.values())
    if is_weighted or not density.sites.keys() <= typical.keys():
        return []
    return [each for each in density.accurate_at(typical).integrals if work([each.terms]) <= _MOST_ROW_WORK]


def _with_integral(statements: Statements, terms: dict[str, Node], integral: GroupedIntegral) -> dict[str, Node]:
    """The terms, with the integral of its group for each row that is alone in reading one."""
    indices = integral.groups.source_indices
    if not all(index.is_constant for index in indices.values()):
        return terms

    def group_of_terms(factor: Factor) -> Node:
        return constant(np.broadcast_to(indices.get(factor.name, constant(-1)).value.astype(np.int64), factor.shape))

    groups = {name: by_element(statements, name, group_of_terms).value.ravel() for name in terms}
    own = {each for name in (*terms, *integral.names) for each in (name, steps_of(name))}
    others = [index.value for name, index in indices.items() if name not in own]
    readers = np.bincount(1 + np.concatenate([*groups.values(), *others], axis=None))[1:]
    is_alone = np.append(readers == 1, False)
    return {
        name: where(is_alone[group], build.take(integral.terms, np.maximum(group, 0)), terms[name])
        for name, group in groups.items()
    }
