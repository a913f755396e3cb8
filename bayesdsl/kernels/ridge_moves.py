"""Moves along a ridge: a coefficient goes up, the effects that it is confounded with go down, and the fit stays."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from bayesdsl.graph import build
from bayesdsl.graph.algebra import add, lifted, multiply, sum_of
from bayesdsl.graph.element_dependence import dependence
from bayesdsl.graph.evaluate import Values, substitute
from bayesdsl.graph.jacobian import is_affine
from bayesdsl.graph.linear import linear_form
from bayesdsl.graph.node import Node, constant, reading, variable
from bayesdsl.graph.sums import total
from bayesdsl.language.statements import Site, Support
from bayesdsl.numerics.arrays import HostArray, positions
from bayesdsl.program.conditionals import gaussian
from bayesdsl.program.conditionals.gaussian import GaussianBlock, residuals
from bayesdsl.program.moves import Move, point
from bayesdsl.program.program import Program

_MOST_RIDGES = 4
_SHIFT = "\0shift"


def against_effects(program: Program, name: str, effects_name: str) -> list[Move]:
    """One move for each element whose predictor, as for an intercept, is constant within the effects' groups."""
    site, effects = program.sites[name], program.sites[effects_name]
    names = {name, effects_name}
    if not (site.support.is_whole_line and effects.support.is_whole_line):
        return []
    shared = [factor for factor in program.blanket(names) if factor.name not in names and names <= factor.terms.reads]
    predictor = _meeting_point(program, [factor.terms for factor in shared], names)
    if predictor is None:
        return []
    matrices = linear_form(predictor).matrices
    features = [feature for feature in matrices if feature.reads & names and feature is not site.variable]
    if site.variable not in matrices or len(features) != 1 or name in features[0].reads:
        return []
    slope = _own_slope(features[0], effects)
    if slope is None:
        return []
    others = [factor for factor in program.blanket(names) if factor not in shared]
    conditional = sum_of(total(factor.terms, names) for factor in others)
    moves, shift = [], build.reshape(point((1,)), ())
    for element, direction in _ridges(matrices[site.variable], matrices[features[0]])[:_MOST_RIDGES]:
        along = (positions(site.shape) == element).astype(float)
        against = lifted(lambda direction, slope: -direction / slope)(direction.reshape(effects.shape), slope)
        moved = {
            site.variable: add(site.variable, multiply(shift, along)),
            effects.variable: add(effects.variable, multiply(shift, against)),
        }
        density = build.broadcast(substitute([conditional], moved)[0], (1,))
        moves.append(
            Move(constant(np.zeros(1)), density, {name: moved[site.variable], effects_name: moved[effects.variable]})
        )
    return moves


def _meeting_point(program: Program, roots: list[Node], names: set[str]) -> Node | None:
    """The one affine node through which these terms read the sites."""
    live = reading(roots, names)
    affine = {node for node in live if is_affine(node, program.layout(names))}
    edge = {source for node in live if node not in affine for source in node.inputs if source in affine}
    edge |= affine.intersection(roots)
    joint = [node for node in live if node in affine and names <= node.reads]
    for node in joint:  # inputs come first, so this finds the earliest that will do
        if not any(each.reads & names for each in substitute(list(edge), {node: constant(np.zeros(node.shape))})):
            return node if node.size > 1 else None
    return None


def _own_slope(feature: Node, effects: Site) -> Node | None:
    found = dependence(feature, effects.variable)
    if found is None or found.form is None or feature.shape != effects.shape:
        return None
    return (
        found.form.slope
        if found.source_index.is_constant and (found.source_index.value == positions(effects.shape)).all()
        else None
    )


def _ridges(design: sparse.csr_array, groups: sparse.csr_array) -> list[tuple[int, HostArray]]:
    """The columns of the design that the groups' columns add up to, with the weights."""
    if np.diff(groups.indptr).max() > 1:
        return []
    squares, found = np.asarray(groups.power(2).sum(axis=0)), []
    for element in range(design.shape[1]):
        column = design[:, [element]].toarray().ravel()
        direction = groups.T @ column / np.where(squares > 0, squares, 1)
        if column.any() and np.allclose(groups @ direction, column, rtol=1e-12, atol=0):
            found.append((element, direction))
    return found


def common_shifts(program: Program, names: Sequence[str], points: Sequence[Values]) -> GaussianBlock:
    """For the sites of a Gaussian block: an exact draw of one shift for each, added to all its elements."""
    shift = variable(_SHIFT, (len(names),))
    variables = [program.sites[name].variable for name in names]
    moved = {node: add(node, build.take(shift, np.array(k))) for k, node in enumerate(variables)}
    factors = {
        factor.name: factor.rewritten(lambda roots: substitute(roots, moved))
        for factor, _, _ in residuals(program, names)
    }
    site = Site(_SHIFT, shift, (), Support(is_discrete=False), is_proper=True, law=None, mean=None, variance=None)
    still = np.zeros(len(names))
    block = gaussian.derive(
        Program({**program.sites, _SHIFT: site}, factors), [_SHIFT], [{**at, _SHIFT: still} for at in points]
    )
    (drawn,) = substitute([block.drawn[_SHIFT]], {shift: constant(still)})
    return dataclasses.replace(
        block, drawn=dict(zip(names, substitute(list(moved.values()), {shift: drawn}), strict=True))
    )
