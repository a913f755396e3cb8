"""A Markov chain whose steps have no noise in some components, as in a smooth trend or a dummy seasonal.

Those components are linear in the state before, so the chain lies in a subspace. That becomes its support, with a
sparse basis, and their terms are masked.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from scipy import sparse

from bayesdsl.dist.scoring import log_terms
from bayesdsl.errors import ModelError
from bayesdsl.graph import build
from bayesdsl.graph.algebra import lifted, subtract, where
from bayesdsl.graph.evaluate import evaluate_on_host, substitute
from bayesdsl.graph.jacobian import sparsity
from bayesdsl.graph.linear import linear_form
from bayesdsl.graph.node import Node, constant
from bayesdsl.language.statements import Factor, Site, Statements, steps_of
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.numerics.sparse import selection

_SCALED = (nd.Normal, nd.StudentT, nd.Cauchy, nd.Laplace, nd.Logistic)


@dataclass(frozen=True, eq=False)
class Subspace:
    """The values `offset + basis @ coordinates`, flattened. The map keeps the volume of the components with noise."""

    basis: sparse.csr_array
    offset: HostArray
    inverse: sparse.csr_array
    """From a value to its coordinates."""

    def feasible_like(self, value: HostArray) -> HostArray:
        return np.asarray(self.offset + self.basis @ (self.inverse @ value.ravel())).reshape(value.shape)


def with_noiseless_states(statements: Statements) -> Statements:
    sites, factors = dict(statements.sites), dict(statements.factors)
    for name, site in statements.sites.items():
        steps = factors.get(steps_of(name))
        if steps is None or steps.family not in _SCALED or not site.support.is_whole_line or not steps.is_plain:
            continue
        if (is_exact := np.broadcast_to(_zeros(steps.parameters["scale"], sites), steps.shape)).any():
            sites[name] = replace(site, support=replace(site.support, joint=_subspace(site, steps, is_exact, sites)))
            factors[steps.name] = _without(steps, is_exact)
    return replace(statements, sites=sites, factors=factors)


def _zeros(node: Node, sites: Mapping[str, Site]) -> HostArray:
    """The elements that are 0 whatever the unknowns are."""
    small = build.core(node)
    is_zero = evaluate_on_host([small], _anywhere(small.reads, sites))[0] == 0
    if is_zero.any():
        is_zero = is_zero & ~_reading(small, small.reads, sites).reshape(small.shape)
    return np.broadcast_to(is_zero, node.shape)


def _anywhere(names: Set[str], sites: Mapping[str, Site]) -> dict[str, HostArray]:
    return {name: np.full(sites[name].shape, 0.5).astype(sites[name].variable.dtype) for name in names}


def _reading(node: Node, names: Set[str], sites: Mapping[str, Site]) -> HostArray:
    """Flat, whether each element may read any of these sites."""
    reads = sparsity(node, {name: sites[name].size for name in sorted(names)})
    return np.ones(node.size, bool) if reads is None else np.asarray(reads.count_nonzero(axis=1) > 0)


def _without(steps: Factor, is_exact: HostArray) -> Factor:
    parameters = {**steps.parameters, "scale": where(is_exact, 1.0, steps.parameters["scale"])}
    terms = lifted(lambda x, given: log_terms(steps.family(**given, validate_args=False), x))
    is_positive = lifted(jnp.greater)(parameters["scale"], 0)
    return replace(
        steps,
        parameters=parameters,
        terms=where(is_exact, 0.0, terms(steps.value, parameters)),
        mask=constant(~is_exact),
        requirements=tuple(
            replace(need, holds=is_positive) if need.subject == "scale" else need for need in steps.requirements
        ),
    )


def _subspace(site: Site, steps: Factor, is_exact: HostArray, sites: Mapping[str, Site]) -> Subspace:
    residuals, rows = subtract(steps.value, steps.parameters["loc"]), np.flatnonzero(is_exact)
    residuals, others = build.broadcast(residuals, steps.shape), residuals.reads - {site.name}
    if others and not _reading(residuals, others, sites)[rows].any():
        # One matrix may hold both the unknown coefficients of an autoregression and the known ones of its lags.
        fixed = {sites[name].variable: constant(value) for name, value in _anywhere(others, sites).items()}
        (residuals,) = substitute([residuals], fixed)
    form = linear_form(residuals)
    if any(matrix[rows].count_nonzero() for feature, matrix in form.matrices.items() if feature is not site.variable):
        raise ModelError(
            f"'{site.name}' has steps with a scale of 0, at {steps.line}. The mean of an element with no noise must be "
            "a linear function of the previous state, with no unknown coefficient. Move the unknowns into an element "
            "that has noise, or declare only the noise as a site and build the states from it with jnp.cumsum or a "
            "scan."
        )
    equations = sparse.csr_array(form.matrices[site.variable][rows])
    equations.eliminate_zeros()
    rounds = _pivots(equations)
    free = np.setdiff1d(np.arange(site.size), np.concatenate([columns for _, columns in rounds]))
    # The last column is the offset.
    solved = sparse.hstack([selection(free, site.size).T, sparse.csr_array((site.size, 1))], format="csr")
    sides = sparse.hstack([sparse.csr_array((rows.size, free.size)), form.offset[rows, None]], format="csr")
    log_volume = 0.0
    for own, columns in reversed(rounds):
        pivots = equations[own, columns]
        found = sparse.diags_array(-1 / pivots) @ (equations[own] @ solved + sides[own])
        solved, log_volume = solved + selection(columns, site.size).T @ found, log_volume + np.log(abs(pivots)).sum()
    unit = np.exp(log_volume / free.size)
    basis = sparse.csr_array(solved[:, :-1]) * unit
    return Subspace(basis, solved[:, [-1]].toarray().ravel(), selection(free, site.size) / unit)


def _pivots(equations: sparse.csr_array) -> list[tuple[HostArray, HostArray]]:
    """Rounds of equations, each with an element that no other one left reads. Solving for those keeps the basis sparse.

    For a smooth trend they are the slopes, each a difference of two levels; a level would be a sum of many slopes.
    """
    left, rounds = np.arange(equations.shape[0]), []
    while left.size:
        entries = equations[left].tocoo()
        alone = np.flatnonzero(np.bincount(entries.col)[entries.col] == 1)
        alone = alone[np.argsort(-np.abs(entries.data[alone]), kind="stable")]
        rows, first = np.unique(entries.row[alone], return_index=True)
        rounds.append((left[rows], entries.col[alone[first]]))
        left = np.delete(left, rows)
    return rounds
