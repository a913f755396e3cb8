"""`relabel`: a mixture's draws with its components in one order."""

import dataclasses
from collections.abc import Mapping

import jax
import numpy as np

from bayesdsl.errors import ModelError
from bayesdsl.graph.compiled import compiled
from bayesdsl.graph.evaluate import Values, evaluate, evaluate_on_host
from bayesdsl.graph.node import Node
from bayesdsl.language.model import Model, as_model
from bayesdsl.language.statements import Statements
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.planning.planner import first_draft
from bayesdsl.program import symmetry
from bayesdsl.results.convergence import LEAST_ESS, Assessment
from bayesdsl.results.fit import Fit, labelled
from bayesdsl.results.label_switching import Symmetry
from bayesdsl.sampling.identity import require_same_model

_DRAWS_AT_ONCE = 256


def relabel(m: Model, fit: Fit, by: str) -> Fit:
    """The fit with each draw's components sorted by the site `by`. Weights, labels and derived quantities follow."""
    statements = as_model(m).statements
    if not isinstance(fit, Fit):
        raise ModelError(f"relabel needs a fit of this very model and data; got {type(fit).__name__}.")
    require_same_model(m, fit, "relabel")
    draws = {name: fit[name].to_numpy() for name in fit}
    with float64():
        draft = first_draft(statements, {}, {})[0]
        found = symmetry.find(draft.program, draft.points)
        if found is None:
            raise ModelError(
                "No mixture was found in the model: no renumbering of components leaves its likelihood as it is. Hold "
                "each parameter of the components in one site, with an axis for them."
            )
        sortable = [name for name, renaming in found.renamings.items() if renaming.axes and name in draws]
        if by not in sortable:
            raise ModelError(
                f"by= must name a stored site with a value for each component, one of {sortable}; got {by!r}."
            )
        draws = found.sorted_by(draws, by)
        point = {name: array[0, 0] for name, array in draws.items()} | dict(draft.points[0])
        for name in changed_by(
            found, {name: node for name, node in statements.deterministics.items() if name in draws}, point
        ):
            draws[name] = _recomputed(name, statements.deterministics[name], draws)
    convergence = Assessment.of(
        {name: without_data(statements, name, each) for name, each in draws.items()}, continuous_sites(statements)
    ).problems(LEAST_ESS, "Fit the model again, with more draws.")
    dataset = labelled(draws, statements)
    return dataclasses.replace(fit, dataset=dataset, problems=[*fit.run_problems, *convergence], state=None)


def without_data(statements: Statements, name: str, draws: HostArray) -> HostArray:
    """A completed array may hold NaN in cells that do not exist, which is no fault of the draws."""
    return np.where(statements.imputed[name], draws, 0) if name in statements.imputed else draws


def continuous_sites(statements: Statements) -> list[str]:
    """The sites of which every element must move."""
    return [
        name for name, site in statements.sites.items() if not site.support.is_discrete and site.support.joint is None
    ]


def changed_by(found: Symmetry, derived: Mapping[str, Node], point: Values) -> list[str]:
    """The derived quantities that depend on how the components are numbered."""
    changed = []
    for name, node in derived.items():
        if not node.reads <= point.keys():
            changed += [name] * bool(node.reads & found.renamings.keys())
            continue
        turned = {**point, **found.apply(point, np.roll(np.arange(found.count), 1), np)}
        before, after = (evaluate_on_host([node], at)[0] for at in (point, turned))
        changed += [name] * (not np.allclose(before, after, rtol=1e-9, atol=0, equal_nan=True))
    return changed


def _recomputed(name: str, node: Node, draws: Mapping[str, HostArray]) -> HostArray:
    if missing := sorted(node.reads - draws.keys()):
        raise ModelError(
            f"'{name}' must be computed again from {missing}, which the fit did not store. Add them to keep=."
        )
    chains, length = draws[name].shape[:2]
    sites = {site: draws[site].reshape(chains * length, *draws[site].shape[2:]) for site in node.reads}
    program = compiled(
        lambda sites: jax.lax.map(lambda at: evaluate([node], at)[0], sites, batch_size=_DRAWS_AT_ONCE), sites
    )
    return np.array(program(sites)).reshape(draws[name].shape)
