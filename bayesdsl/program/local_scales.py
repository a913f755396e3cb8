"""Global-local shrinkage priors, such as the horseshoe: Normal coefficients that each have a scale of their own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd

from bayesdsl import thresholds
from bayesdsl.graph import build
from bayesdsl.graph.algebra import divide, lifted, multiply, subtract
from bayesdsl.graph.element_dependence import dependence
from bayesdsl.graph.evaluate import Values, evaluate_on_host, substitute
from bayesdsl.graph.node import Node, constant, reading
from bayesdsl.language.statements import Site
from bayesdsl.program import moves
from bayesdsl.program.moves import Move
from bayesdsl.program.program import Program


def local_scales(program: Program, name: str) -> list[str]:
    """The sites that scale each element of this Normal one by an element of theirs, in its prior or in a product."""
    site, prior = program.sites[name], program.factors[name]
    is_normal = prior.family is nd.Normal and prior.value is site.variable and prior.is_plain
    if not is_normal or site.size < thresholds.FEWEST_EFFECTS_TO_MOVE:
        return []
    near = program.neighbours(name) - program.lumped
    return [
        other.name
        for other in program.sites.values()
        if other.name in near
        and other.shape == site.shape
        and program.factors[other.name].value is other.variable
        and other.support.low is not None
        and not other.support.is_discrete
        and (_is_centred(program, site, other) or _product(program, site, other) is not None)
    ]


def with_coefficients_held(program: Program, name: str, scales: str) -> Move:
    """A move of all the local scales at once. In the non-centred form, the site moves so that the product stays."""
    site, prior = program.sites[name], program.factors[name]
    if (found := _product(program, site, program.sites[scales])) is None:
        return moves.by_element(program, scales)[0][0]
    product, scale = found
    (terms,) = substitute([prior.terms], {site.variable: divide(site.variable, scale)})
    factors = {scales: program.factors[scales], name: replace(prior, terms=subtract(terms, lifted(jnp.log)(scale)))}
    (move,), _ = moves.by_element(Program(program.sites, factors), scales)
    (new_scale,) = substitute([scale], {program.sites[scales].variable: move.results[scales]})
    moved = lifted(lambda old, new: jnp.where(jnp.isfinite(new), new, old))(site.variable, divide(product, new_scale))
    (density,) = substitute([move.density], {site.variable: product})
    return replace(move, density=density, results=move.results | {name: moved})


def against_local_scales(program: Program, name: str, scales: str, points: Sequence[Values]) -> Iterator[Move]:
    """The global scale grows as all the local ones shrink. Under the coefficients alone it would be pinned by them."""
    site, local = program.sites[name], program.sites[scales]
    found = _product(program, site, local)
    scale = program.factors[name].parameters["scale"] if found is None else found[1]
    stretch = lifted(jnp.exp)(moves.SHIFT)
    for other in [each for each in program.sites.values() if each.name in scale.reads - program.given - program.lumped]:
        is_on_half_line = all(
            each.support.low is not None and each.support.low.equals(0) and each.support.high is None
            for each in (other, local)
        )
        children = {factor.name for factor in program.children(other.name)}
        if other.size > 1 or not is_on_half_line or not children <= {each.name for each in program.children(scales)}:
            continue
        moved = {other.variable: multiply(other.variable, stretch), local.variable: divide(local.variable, stretch)}
        (new_scale,) = substitute([scale], moved)
        old, new = evaluate_on_host([scale, new_scale], {**points[0], moves.POINT: np.ones(1)})
        if not np.allclose(old, new, atol=0):
            continue
        log_jacobians, cancelled = [multiply(1.0 - local.size, moves.SHIFT)], []
        if found is not None:  # the product stays, whatever the test above has missed
            ratio = divide(scale, new_scale)
            moved[site.variable] = multiply(site.variable, ratio)
            log_jacobians.append(lifted(jnp.log)(ratio))
            blank = {found[0]: constant(np.ones(site.shape))}
            cancelled = [
                each for each in children if other.name not in substitute([program.factors[each].terms], blank)[0].reads
            ]
        stored = {min(node.reads): value for node, value in moved.items()}
        yield moves.along(program, moves.shift_of(moved, stored, log_jacobians, cancelled))
        return


def _is_centred(program: Program, site: Site, scales: Site) -> bool:
    prior = program.factors[site.name]
    is_only_child = [child.name for child in program.children(scales.name)] == [site.name]
    is_in_mean = scales.name in prior.parameters["loc"].reads
    return is_only_child and not is_in_mean and _goes_by_element(prior.parameters["scale"], scales)


def _product(program: Program, site: Site, scales: Site) -> tuple[Node, Node] | None:
    """The one node through which the model reads both sites, and its positive factor."""
    names = {site.name, scales.name}
    if any(program.factors[name].terms.reads >= names for name in names):
        return None
    terms = [factor.terms for factor in program.blanket(names) if factor.name not in names]
    for node in reading(terms, names):
        if node.op != "mul" or node.shape != site.shape or not names <= node.reads or not _goes_by_element(node, site):
            continue
        found = dependence(node, site.variable)
        if found is None or (form := found.form) is None or form.power != 1 or not form.is_monomial:
            return None
        is_all = all(each.reads.isdisjoint(names) for each in substitute(terms, {node: constant(np.ones(node.shape))}))
        is_scale = _goes_by_element(form.slope, scales) and (program.bounds.of(form.slope)[0] >= 0).all()
        if is_all and is_scale and _goes_by_element(program.factors[scales.name].terms, scales):
            return node, build.broadcast(form.slope, site.shape)
    return None


def _goes_by_element(node: Node, site: Site) -> bool:
    found = dependence(node, site.variable)
    index = None if found is None or not found.source_index.is_constant else found.source_index.value
    return index is not None and np.array_equal(index.ravel(), np.arange(site.size))
