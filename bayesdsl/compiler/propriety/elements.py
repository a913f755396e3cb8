"""A vector site as scalar sites, so that a proof about one scale serves each element of a vector of them."""

from dataclasses import replace

import numpy as np

from bayesdsl.compiler.program import Program
from bayesdsl.dist.improper import ConstantDensity
from bayesdsl.graph import build
from bayesdsl.graph.evaluate import Values, evaluate_on_host, substitute
from bayesdsl.graph.links import pattern
from bayesdsl.graph.node import Node, constant, variable
from bayesdsl.graph.sums import total
from bayesdsl.language.statements import Site, Support
from bayesdsl.numerics.arrays import HostArray, element_name

_MOST_ELEMENTS = 16


def is_vector_of_scales(program: Program, name: str) -> bool:
    site = program.sites[name]
    ends = [end for end in (site.support.low, site.support.high) if end is not None]
    is_box = site.support.joint is None and not site.support.is_discrete and all(end.is_constant for end in ends)
    scales = [child.parameters.get(role) for child in program.children(name) for role in ("scale", "scale_tril")]
    return site.size > 1 and is_box and any(node is not None and name in node.reads for node in scales)


def as_scalars(program: Program, name: str, point: Values) -> tuple[Program, dict[str, HostArray]]:
    """The program with a site for each of some elements, and their values at the point. The rest stay there."""
    site, prior, at = program.sites[name], program.factors[name], np.asarray(point[name], float)
    chosen = {
        element_name(name, tuple(map(int, np.unravel_index(k, site.shape)))): k for k in _least_read(program, name)
    }
    scalars = {each: _element(site, each, k) for each, k in chosen.items()}

    def moving(*names: str) -> dict[Node, Node]:
        place = np.arange(site.size)
        place[[chosen[each] for each in names]] = site.size + np.arange(len(names))
        source = build.join([constant(at), *(scalars[each].variable for each in names)])
        return {site.variable: build.take(source, place.reshape(site.shape))}

    priors = {}
    for each, k in chosen.items():
        (terms,) = substitute([total(prior.terms)], moving(each))
        here, there = (evaluate_on_host([terms], {**point, each: at.flat[k] + step})[0] for step in (0.0, 1e3))
        family = ConstantDensity if abs(here - there) < 1e-9 else prior.family
        priors[each] = replace(prior, name=each, family=family, value=scalars[each].variable, terms=terms)
    rest, together = program.without([name]), moving(*chosen)
    factors = {key: factor.rewritten(lambda nodes: substitute(nodes, together)) for key, factor in rest.factors.items()}
    values = {each: np.array(at.flat[k]) for each, k in chosen.items()}
    return Program({**scalars, **rest.sites}, priors | factors, program.given), values


def _least_read(program: Program, name: str) -> list[int]:
    """The elements with the fewest rows are the likeliest to have too few."""
    size = program.sites[name].size
    patterns = [pattern(child.terms, {name: size}) for child in program.children(name)]
    rows = sum((np.bincount(each.indices, minlength=size) for each in patterns if each is not None), np.zeros(size))
    return sorted(np.argsort(rows, kind="stable")[:_MOST_ELEMENTS].tolist())


def _element(site: Site, name: str, k: int) -> Site:
    def end(node: Node | None) -> Node | None:
        value = np.inf if node is None else np.broadcast_to(node.value, site.shape).flat[k]
        return constant(value) if np.isfinite(value) else None

    support = Support(False, end(site.support.low), end(site.support.high))
    return replace(
        site, name=name, variable=variable(name, ()), event_shape=(), support=support, mean=None, variance=None
    )
