"""`relabel`: a mixture's draws with its components in one order."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from bayesdsl.errors import ModelError
from bayesdsl.graph.evaluate import Values, evaluate_on_host
from bayesdsl.graph.node import Node
from bayesdsl.language.model import Model, as_model
from bayesdsl.language.statements import Statements
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.planning.planner import make_plan
from bayesdsl.program.program import Program
from bayesdsl.results.angles import unwrapped
from bayesdsl.results.compact import Compact, as_held
from bayesdsl.results.convergence import LEAST_ESS, Assessment, Naming
from bayesdsl.results.fit import Fit, labelled
from bayesdsl.results.label_switching import Symmetry
from bayesdsl.sampling.each_draw import in_each_draw
from bayesdsl.sampling.identity import require_same_model


def relabel(m: Model, fit: Fit, by: str) -> Fit:
    """Sort the components of a mixture in each draw, to undo label switching.

    Args:
        m: The model that was fitted.
        fit: Its fit.
        by: The name of the parameter to sort by, such as the means. It must have one value for each component. The
            weights, the labels and any derived quantities are put in the same order.

    Returns:
        A `Fit` with the sorted draws, whose convergence is checked again. The sorted fit cannot be resumed.

    Example:
        >>> @bd.model
        ... def mixture(y):
        ...     mu = bd.sample("mu", dist.Normal(0, 10), shape=2)
        ...     z = bd.sample("z", dist.Bernoulli(0.5), shape=len(y))
        ...     bd.observe("y", dist.Normal(mu[z], 1), y)
        >>> m = mixture([-5.1, -4.9, -5.0, 4.8, 5.0, 5.2])
        >>> import warnings
        >>> with warnings.catch_warnings(action="ignore"):  # it may warn of label switching
        ...     fit = bd.fit(m)
        >>> bd.relabel(m, fit, by="mu")["mu"].mean(["chain", "draw"]).values.round()
        array([-5.,  5.])
    """
    statements = as_model(m).statements
    require_same_model(m, fit, "relabel")
    stored = {name: as_held(fit[name]) for name in fit}
    draws = {name: each.held for name, each in stored.items()}
    with float64():
        plan, finder = make_plan(Program.of(statements))
        if (found := plan.symmetry) is None:
            raise ModelError(
                "relabel found no mixture components that can be exchanged without changing the likelihood. Declare "
                "each parameter of the components as one vector, as in bd.sample('mu', ..., shape=K)."
            )
        sortable = [name for name, renaming in found.renamings.items() if renaming.axes and name in draws]
        if by not in sortable:
            raise ModelError(
                f"by= must name a stored parameter with a value for each component, one of {sortable}; got {by!r}."
            )
        stored = {
            name: dataclasses.replace(stored[name], held=each) for name, each in found.sorted_by(draws, by).items()
        }
        point = {name: each[0, 0] for name, each in stored.items()} | dict(finder.points[0])
        derived = {name: node for name, node in statements.deterministics.items() if name in stored}
        for name in changed_by(found, derived, point):
            stored[name] = _recomputed(name, derived[name], stored)
    judged = as_judged(statements, {name: each.held for name, each in stored.items()})
    assessment = Assessment.of(judged, continuous_sites(statements), Naming(cells=statements.imputed))
    convergence = assessment.problems(LEAST_ESS, "Fit the model again, with more draws.")
    dataset = labelled(stored, statements).assign_attrs(fit.dataset.attrs)
    return dataclasses.replace(fit, dataset=dataset, problems=[*fit.run_problems, *convergence], state=None)


def as_judged(statements: Statements, draws: Mapping[str, HostArray]) -> dict[str, HostArray]:
    """Without the observed cells, and with angles unwrapped, so that crossing ±π is no jump."""
    angles, own = statements.angles, {name: without_data(statements, name, each) for name, each in draws.items()}
    return {name: unwrapped(each, angles[name]) if name in angles else each for name, each in own.items()}


def without_data(statements: Statements, name: str, draws: HostArray) -> HostArray:
    """Of a completed array only the imputed cells, unless that is all that it holds already."""
    cells = statements.imputed.get(name)
    return (
        draws
        if cells is None or draws.shape[2:] != cells.shape or cells.shape == (cells.sum(),)
        else draws[:, :, cells]
    )


def continuous_sites(statements: Statements) -> list[str]:
    """The sites of which every element must move."""
    return [
        name for name, site in statements.sites.items() if not site.support.is_discrete and site.support.joint is None
    ]


def changed_by(found: Symmetry, derived: Mapping[str, Node], point: Values) -> list[str]:
    """The derived quantities that depend on how the components are numbered."""

    def is_changed(node: Node) -> bool:
        if not node.reads <= point.keys():
            return not node.reads.isdisjoint(found.renamings)
        renumbered = {**point, **found.apply(point, np.roll(np.arange(found.count), 1), np)}
        before, after = (evaluate_on_host([node], at)[0] for at in (point, renumbered))
        return not np.allclose(before, after, rtol=1e-9, atol=0, equal_nan=True)

    return [name for name, node in derived.items() if is_changed(node)]


def _recomputed(name: str, node: Node, draws: Mapping[str, Compact]) -> Compact:
    if missing := sorted(node.reads - draws.keys()):
        raise ModelError(
            f"'{name}' must be computed again from {missing}, which the fit did not store. Fit the model again "
            "with those names in keep=."
        )
    chains, length = draws[name].shape[:2]
    (values,) = in_each_draw([node], {site: draws[site].end_to_end() for site in node.reads}, chains * length)
    return Compact(values.reshape(draws[name].shape), values.dtype)
