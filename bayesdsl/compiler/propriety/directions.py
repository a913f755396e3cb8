"""Flat coefficients go off together, along a line on which no row of the data objects: collinearity and separation."""

from collections.abc import Sequence

import numpy as np
from scipy import optimize

from bayesdsl.compiler.program import MissError, Program
from bayesdsl.compiler.residuals import residuals
from bayesdsl.errors import ModelError
from bayesdsl.graph.evaluate import Values, evaluate_on_host, substitute
from bayesdsl.graph.links import Layout, is_linear, jacobian
from bayesdsl.graph.matrix import TooLargeError
from bayesdsl.graph.node import Node, constant, reading
from bayesdsl.language.statements import Factor
from bayesdsl.numerics.arrays import HostArray

_MOST_WORK = 2e9  # rows times columns squared
_MOST_COLUMNS = 300
_ROUNDS = 20
_SLACK = 1e-9


def check(program: Program, names: Sequence[str], point: Values) -> None:
    layout = program.layout(names)
    columns = sum(layout.values())
    factors = [factor for factor in program.blanket(names) if factor.name not in names]
    if not 1 < columns <= _MOST_COLUMNS or sum(factor.terms.size for factor in factors) * columns**2 > _MOST_WORK:
        return
    try:
        residuals(program, names)
        return  # their Gaussian step finds the rank itself
    except MissError:
        others = {
            site.variable: constant(np.asarray(point[name], site.variable.dtype))
            for name, site in program.sites.items()
            if name not in names
        }
    try:
        parts = [part for factor in factors for part in _predictors(factor, layout, others)]
    except TooLargeError:
        return
    if not parts:
        return
    design, rises, falls = (np.concatenate(each) for each in zip(*parts, strict=True))
    lengths = np.linalg.norm(design, axis=0)
    if not np.isfinite(lengths).all():
        return
    basis, values, turn = np.linalg.svd(design / np.where(lengths, lengths, 1), full_matrices=len(design) < columns)
    if len(values) < columns or values[-1] <= 1e-14 * values[0]:
        raise _refusal(program, layout, turn[-1], "the data determine only a combination of them")
    direction = _separating(basis, rises, falls)
    if direction is not None:
        raise _refusal(
            program,
            layout,
            turn.T @ (direction / values),
            "the predictors separate the outcomes, so the fit only gains as they grow",
        )


def _predictors(
    factor: Factor, layout: Layout, others: dict[Node, Node]
) -> list[tuple[HostArray, HostArray, HostArray]]:
    """The design of each linear predictor in a factor, and the rows that level off as it rises, and as it falls."""
    terms, *parameters = substitute([factor.terms, *factor.parameters.values()], others)
    own = _largest_affine(parameters or [terms], layout)
    if len(own) == 1 and own[0].shape == factor.shape:
        far = [substitute([terms], {own[0]: constant(np.full(factor.shape, x))})[0] for x in (1e20, 1e40, -1e20, -1e40)]
        if all(node.is_constant for node in far) and _is_by_row(terms, own[0], layout):
            up, higher, down, lower = (each.ravel() for each in evaluate_on_host(far, {}))
            return [(jacobian(own[0], layout).layout.toarray(), abs(higher - up) < _SLACK, abs(lower - down) < _SLACK)]
    fixed = _largest_affine([terms], layout)
    return [(jacobian(node, layout).layout.toarray(), *np.zeros((2, node.size), bool)) for node in fixed]


def _is_by_row(terms: Node, predictor: Node, layout: Layout) -> bool:
    within = set(reading([predictor], layout))
    return all(node.is_elementwise for node in reading([terms], layout) if node not in within)


def _largest_affine(roots: Sequence[Node], layout: Layout) -> list[Node]:
    """The affine nodes through which the roots read the variables."""
    nodes, affine = reading(roots, layout), set[Node]()
    for node in nodes:
        moving = [k for k, source in enumerate(node.inputs) if source.reads]
        if not node.inputs or (all(node.inputs[k] in affine for k in moving) and is_linear(node, moving)):
            affine.add(node)
    used = [*roots, *(source for node in nodes if node not in affine for source in node.inputs)]
    return [node for node in dict.fromkeys(used) if node in affine]


def _separating(design: HostArray, rises: HostArray, falls: HostArray) -> HostArray | None:
    """A direction in which rows move only the way that they may, by linear programming on the rows that object."""
    gain = (rises.astype(float) - falls) @ design
    limits = np.concatenate([design[~rises], -design[~falls]])
    lengths = np.linalg.norm(limits, axis=1)
    limits = limits[lengths > 1e-14] / lengths[lengths > 1e-14, None]
    batch = 10 * design.shape[1]
    used = np.arange(len(limits))[:: 1 + len(limits) // batch]
    for _ in range(_ROUNDS if gain.any() and len(limits) else 0):
        found = optimize.linprog(-gain, limits[used], np.zeros(len(used)), bounds=(-1, 1))
        if not found.success or -found.fun < 1e-6:
            break
        excess = limits @ found.x
        if excess.max() < _SLACK:
            return np.asarray(found.x)
        used = np.union1d(used, np.argsort(-excess)[:batch])
    return None


def _refusal(program: Program, layout: Layout, direction: HostArray, cause: str) -> ModelError:
    parts = np.split(np.abs(direction), np.cumsum(list(layout.values()))[:-1])
    names = [name for name, part in zip(layout, parts, strict=True) if part.max() > 1e-6 * np.abs(direction).max()]
    return ModelError(
        f"The posterior is improper: the elements of {', '.join(map(repr, names))} have a flat prior, and {cause}. "
        f"Give them a proper prior, such as a Normal, at {program.factors[names[0]].line}."
    )
