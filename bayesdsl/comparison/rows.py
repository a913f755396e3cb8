"""What leave-one-out cross-validation leaves out: the rows, each with its density as a new row would have it."""

import contextlib
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from bayesdsl.approximate.density import Density
from bayesdsl.approximate.gaps import GapIntegral
from bayesdsl.comparison.validity import frequencies
from bayesdsl.compiler.enumeration import value_counts
from bayesdsl.compiler.program import Program
from bayesdsl.errors import ModelError
from bayesdsl.graph import build
from bayesdsl.graph.algebra import add, divide, lifted, where
from bayesdsl.graph.evaluate import Values, substitute, work
from bayesdsl.graph.links import pattern
from bayesdsl.graph.node import Node, constant
from bayesdsl.language.statements import Statements, steps_of
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.planning.steps import quoted
from bayesdsl.sampling.pointwise import by_element, pointwise_terms, seen_cells
from bayesdsl.sampling.vectors import ELLIPTICAL, conditional_terms

_MOST_LABELS = 64
_MOST_WORK = 1e7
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
    density = Density(statements, priors=True)
    is_weighted = any(not each.weight.equals(1) for each in statements.factors.values())
    if is_weighted or not density.sites.keys() <= typical.keys():
        return []
    return [each for each in density.accurate_at(typical).integrals if work([each.by_group]) <= _MOST_WORK]


def _without_own_gaps(statements: Statements, terms: dict[str, Node], integral: GapIntegral) -> dict[str, Node]:
    """With the gaps that bear on one row alone integrated out."""

    def owners(name: str, shape: tuple[int, ...]) -> HostArray:
        return integral.owners.get(name, np.full(shape, -1)).astype(np.int64)

    groups = {
        name: by_element(statements, name, lambda each: constant(owners(each.name, each.shape))).value.ravel()
        for name in terms
    }
    own = {each for name in (*terms, *integral.names) for each in (name, steps_of(name))}
    others = [owner for name, owner in integral.owners.items() if name not in own]
    readers = np.bincount(1 + np.concatenate([*groups.values(), *others], axis=None))[1:]
    is_alone = np.append(readers == 1, False)
    return {
        name: where(is_alone[group], build.take(integral.by_group, np.maximum(group, 0)), terms[name])
        for name, group in groups.items()
    }


def _without_own_labels(statements: Statements, name: str) -> Node:
    """An observation's terms, with a label that belongs to its row alone summed out. A new row would not know it."""
    (terms, cells), program = pointwise_terms(statements, name), Program.of(statements)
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
            return summed if cells is None else build.take(summed, cells)
    return terms


def _log_sum(first: Array, second: Array) -> Array:
    return jnp.logaddexp(first, jnp.where(second < jnp.inf, second, -jnp.inf))


def _is_by_row(terms: Node, label: str) -> bool:
    reads = pattern(terms, {label: terms.size})
    return reads is not None and not np.subtract(*reads.nonzero()).any()
