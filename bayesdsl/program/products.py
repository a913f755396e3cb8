"""Products of unknowns, such as `slope * (x - middle)`, and the curves along which they stay as they are.

Where the data fix little more than the product, one factor can grow while the other shrinks, which makes a long tail.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bayesdsl import thresholds
from bayesdsl.graph import build
from bayesdsl.graph.element_dependence import dependence
from bayesdsl.graph.linear import linear_form
from bayesdsl.graph.node import Node, reading
from bayesdsl.language.statements import Site
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.program.program import Program
from bayesdsl.program.transforms import transform_of

_Places = Mapping[Node, tuple[Site, HostArray]]
"""By its variable: each site of a block, and the rows of the identity that pick its coordinates."""


class Product(NamedTuple):
    """In a block's unconstrained coordinates. As one element is multiplied by k, its factor goes as k ** power."""

    scaled: HostArray
    """Picks the element, if its coordinate is the element itself."""
    shifted: HostArray
    """Picks it, if its coordinate is its log."""
    power: float
    projection: HostArray
    """Onto the directions that change the other factor, which is affine."""
    origin: HostArray
    """Where that factor is least."""


def multiplications(program: Program, names: Sequence[str]) -> list[Node]:
    """The products, ratios and powers in the parameters of the model that read these sites on both sides."""
    parameters = [node for factor in program.blanket(names) for node in factor.parameters.values()]
    return [
        node
        for node in reading(parameters, names)
        if node.op in ("mul", "div", "pow") and not any(source.reads.isdisjoint(names) for source in node.inputs)
    ]


def products(program: Program, names: Sequence[str]) -> list[Product]:
    """Those within a block of continuous sites that have a scalar for one factor, and an affine one for the other."""
    sites = [site for name, site in program.sites.items() if name in names]
    ends = np.cumsum([transform_of(site).unconstrained.size for site in sites])
    rows = np.split(np.eye(ends[-1]), ends[:-1])
    places = {site.variable: (site, own) for site, own in zip(sites, rows, strict=True)}
    found = []
    for node in multiplications(program, names):
        if node.op != "pow" and node.reads <= set(names):
            first, second = map(build.core, node.inputs)
            if node.op == "div":
                found.append(_product(second, -1, first, places))
            else:
                found.append(_product(first, 1, second, places) or _product(second, 1, first, places))
    return list(filter(None, found))[: thresholds.MOST_PRODUCTS]


def _product(scalar: Node, exponent: int, affine: Node, places: _Places) -> Product | None:
    if (growth := _growth(scalar, places)) is None:
        return None
    form, (scaled, shifted, power) = linear_form(affine), growth
    if not all(feature in places and places[feature][0].support.is_whole_line for feature in form.matrices):
        return None
    design, rows = form.matrix(), np.vstack([places[feature][1] for feature in form.matrices])
    sizes, axes = np.linalg.eigh((design.T @ design).toarray())
    is_changed = sizes > 1e-10 * sizes[-1]
    sizes, axes = sizes[is_changed], axes[:, is_changed]
    basis = rows.T @ axes
    if not len(sizes) or np.abs((scaled + shifted) @ basis).max() > 1e-12:
        return None
    origin = -basis @ (axes.T @ (design.T @ form.offset) / sizes)
    return Product(scaled, shifted, exponent * power, basis @ basis.T, origin)


def _growth(scalar: Node, places: _Places) -> tuple[HostArray, HostArray, float] | None:
    """For a multiple of one element, a power of a positive one, or the exponential of one."""
    if scalar.size > 1 or len(scalar.reads) > 1:
        return None
    site, rows = next(place for variable, place in places.items() if variable.reads == scalar.reads)
    support, is_exponential = site.support, scalar.op == "exp"
    is_positive = support.low is not None and support.low.equals(0) and support.high is support.joint is None
    found = dependence(scalar.inputs[0] if is_exponential else scalar, site.variable, positive=is_positive)
    if found is None or (form := found.form) is None or not found.source_index.is_constant:
        return None
    row = rows[found.source_index.value.item()] if support.joint is None else np.zeros(0)
    if is_positive and form.is_monomial and not is_exponential:
        return 0 * row, row, form.power
    if not support.is_whole_line or form.power != 1:
        return None
    if is_exponential:
        return (0 * row, row, form.slope.value.item()) if form.slope.is_constant else None
    return (row, 0 * row, 1.0) if form.is_monomial else None
