"""`log_likelihood`: the log density of each row in each draw, for the fitted rows or for held-out ones."""

import math
from dataclasses import replace
from typing import Literal

import numpy as np
import xarray as xr

from bayesdsl.comparison.local_unknowns import Dependencies
from bayesdsl.comparison.sensitivity import log_priors
from bayesdsl.comparison.unit_densities import UnitDensities
from bayesdsl.comparison.units import units_of
from bayesdsl.errors import ModelError, quoted, warn
from bayesdsl.graph.node import Node
from bayesdsl.language.model import Model, as_model
from bayesdsl.language.statements import Statements, missing_cells_of, steps_of
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.predictive.held_out import continued_fields, held_out_terms
from bayesdsl.predictive.matching import Matched, matched_with_tied_rows
from bayesdsl.predictive.pointwise import ELLIPTICAL, active_factors, has_data, pointwise_terms, row_labels
from bayesdsl.predictive.subset import evenly_spread
from bayesdsl.results.compact import Compact, as_compact
from bayesdsl.results.draws import SAMPLE_DIMS
from bayesdsl.results.fit import Fit
from bayesdsl.sampling.each_draw import held_draws, in_each_draw
from bayesdsl.sampling.identity import require_same_model
from bayesdsl.sampling.options import Budget

_USE_LOO = "Fit these rows together with the others, and leave them out as one unit with bd.loo(m, fit, by=...)."


def log_likelihood(
    m: Model, fit: Fit, *, draws: int | None = None, new_levels: Literal["raise", "sample"] = "raise"
) -> Fit:
    """The fit, with the pointwise log likelihood of the fitted rows or of held-out ones as `.log_likelihood`.

    Args:
        m: The model, bound to the rows that were fitted or to held-out ones. The unknowns of each held-out row are
            integrated out, and new points of a Gaussian process are scored given the fitted ones.
        fit: Draws of the model. It must hold every site that the observations read.
        draws: How many of the fit's draws to use in all, evenly spread. By default all are used.
        new_levels: What to do with a level that the fit has not seen: refuse it, or with `"sample"`, average over its
            random effect.

    Returns:
        A `Fit` whose `.log_likelihood` has an array (chain, draw, ...) for each outcome. Missing cells have no term; if
        there are any, the other cells lie along one axis, labelled by their flat positions. A row's term includes its
        weight. For the fitted rows, `.log_prior` has the log density of each top-level prior.

    Example:
        >>> @bd.model
        ... def coin(tosses):
        ...     p = bd.sample("p", dist.Beta(1, 1))
        ...     bd.observe("tosses", dist.Bernoulli(p), tosses)
        >>> fit = bd.fit(coin([1, 0, 1]), seed=0, progress=False)
        >>> held_out = bd.log_likelihood(coin([1, 1]), fit).log_likelihood["tosses"]
        >>> np.allclose(held_out[..., 0], np.log(fit["p"]))
        True
    """
    statements = as_model(m).declared.statements
    if not statements.observed:
        raise ModelError(f"'{m.name}' has no observed data, so it has no likelihood. Bind its outcomes to data.")
    if new_levels not in ("raise", "sample"):
        raise ModelError(f"new_levels= must be 'raise' or 'sample'; got {new_levels!r}.")
    is_held_out = isinstance(fit, Fit) and fit.fingerprint != m.fingerprint and _has_other_data(m, fit)
    if not is_held_out:
        require_same_model(m, fit, "log_likelihood")
    fit = evenly_spread(fit, draws)
    sizes, priors = [fit.dataset.sizes[dim] for dim in SAMPLE_DIMS], {}
    with float64():
        rows = {name: row_labels(statements, name, has_data(statements, name)) for name in statements.observed}
        shapes = {name: [len(each) for each in coords.values()] for name, coords in rows.items()}
        Budget({name: 8 * math.prod(shape) for name, shape in shapes.items()}).require_of_a_fit(*sizes)
        if is_held_out:
            scored = _of_new_rows(m, fit, math.prod(sizes), may_add_levels=new_levels == "sample")
            terms = {name: each for name, (each, _) in scored.items()}
            rows = {name: row_labels(statements, name, exists) for name, (_, exists) in scored.items()}
        else:
            nodes = {name: each for name, each in log_priors(statements).items() if each.reads <= {*fit}}
            nodes |= _terms(statements)
            terms = _in_each_draw(nodes, held_draws(statements, fit, _reads(nodes)), math.prod(sizes))
            priors = {name: (SAMPLE_DIMS, each.reshape(sizes)) for name, each in terms.items() if name not in rows}
            _warn_of_factors(active_factors(statements, fit)[0])
    arrays = {
        name: xr.DataArray(terms[name].reshape(*sizes, *map(len, coords.values())), coords, (*SAMPLE_DIMS, *coords))
        for name, coords in rows.items()
    }
    numbers = {dim: fit.dataset[dim] for dim in SAMPLE_DIMS}
    return replace(fit, log_likelihood=xr.Dataset(arrays, numbers), log_prior=xr.Dataset(priors, numbers) or None)


def _has_other_data(m: Model, fit: Fit) -> bool:
    arguments, outcomes = m.body.arguments.digests.items(), m.statements.observed.items()
    return any(fit.arguments.get(name, digest) != digest for name, digest in arguments) or any(
        node.value.shape != fit.observed[name].shape or not np.allclose(node.value, fit.observed[name], equal_nan=True)
        for name, node in outcomes
        if node.is_constant and name in fit.observed
    )


def _terms(statements: Statements) -> dict[str, Node]:
    return {name: pointwise_terms(statements, name) for name in statements.observed}


def _reads(nodes: dict[str, Node]) -> frozenset[str]:
    return frozenset[str]().union(*(node.reads for node in nodes.values()))


def _in_each_draw(nodes: dict[str, Node], draws: dict[str, Compact], count: int) -> dict[str, HostArray]:
    return dict(zip(nodes, in_each_draw(list(nodes.values()), draws, count), strict=True))


def _warn_of_factors(names: list[str]) -> None:
    warn(
        f"The factor '{name}' is in no row's term, so scores from these terms are right only if it is part of the "
        "prior. If it belongs to the likelihood, write it as a distribution."
        for name in names
    )


def _of_new_rows(m: Model, fit: Fit, count: int, may_add_levels: bool) -> dict[str, tuple[HostArray, HostArray]]:
    """By outcome, its terms as (draw, ...), and which rows have one."""
    found = matched_with_tied_rows(m, fit, may_add_levels=True)
    statements = Model(replace(found.body, freed=frozenset()), expands=False).statements
    _refuse_what_is_not_held_out(statements, found, fit, may_add_levels)
    of_old_data = {*found.outcomes, *map(missing_cells_of, statements.imputed), *found.lacking}
    draws = {name: as_compact(each) for name, each in found.held.items() if name not in of_old_data}
    nodes = _terms(statements)
    _warn_of_factors(
        [
            name
            for name, each in statements.factors.items()
            if each.role == "factor" and each.terms.reads <= _reads(nodes)
        ]
    )
    if found.added or continued_fields(found, statements):
        return held_out_terms(found, statements, fit, count)
    exists = {name: has_data(statements, name) for name in nodes}
    if _reads(nodes) <= draws.keys() - found.known.keys():
        plain = _in_each_draw(nodes, {name: draws[name] for name in sorted(_reads(nodes))}, count)
        return {name: (plain[name], exists[name]) for name in nodes}
    units = units_of(statements, np.arange(sum(each.size for each in exists.values())))
    dependencies = Dependencies(statements, units, draws)
    new = {
        name: ~found.known.get(name, np.full(site.shape, name in draws))
        for name, site in statements.sites.items()
        if name not in found.lacking
    }
    choice, shared = dependencies.choice_of_own(new)
    if shared:
        return held_out_terms(found, statements, fit, count)
    densities = UnitDensities(dependencies, choice, draws)
    terms = np.concatenate(list(densities.in_batches(draws, count)))
    if densities.is_unsettled.any():
        warn(
            [f"The unknowns of {densities.is_unsettled.sum():,} held-out rows could not be integrated out accurately."]
        )
    ends = np.cumsum([each.sum() for each in exists.values()])
    return {name: (each, exists[name]) for name, each in zip(nodes, np.split(terms, ends[:-1], axis=1), strict=True)}


def _refuse_what_is_not_held_out(statements: Statements, found: Matched, fit: Fit, may_add_levels: bool) -> None:
    unfitted = [name for name in found.unfitted if name in statements.sites and name in statements.dims]
    if missing := [name for name in unfitted if not statements.sites[name].is_outcome]:
        raise ModelError(f"The fit has no site '{missing[0]}', so this is not the model that it was made from.")
    if extra := [name for step in fit.steps for name in step.sites if name in fit and name not in statements.dims]:
        raise ModelError(f"The model has no site '{extra[0]}', so it is not the one that the fit was made from.")
    for dim, axis in () if may_add_levels else statements.axes.items():
        fitted = fit.dataset.indexes.get(dim, axis.levels)
        names_rows = any(len(fitted) in each.shape[:1] for each in fit.observed.values())
        is_read = any(dim in statements.dims.get(name, ()) for name in statements.sites)
        if (new := axis.levels[axis.is_used & ~axis.levels.isin(fitted)].tolist()) and is_read and not names_rows:
            raise ModelError(
                f"The fit has never seen {quoted(new)} on the axis '{dim}'. Check the spelling. For a new level, "
                "pass new_levels='sample' to average over its random effect."
            )
    for name, seen in fit.observed.items():
        if (factor := statements.factors.get(str(name))) is None or factor.family not in ELLIPTICAL:
            continue
        if name in found.known:
            continue
        is_one_field = seen.size == seen.shape[-1] and steps_of(factor.name) not in statements.factors
        if is_one_field or factor.value.shape[-1] != seen.shape[-1]:
            raise ModelError(
                f"The cells of '{name}' are correlated with the fitted ones, so they cannot be scored apart. {_USE_LOO}"
            )
