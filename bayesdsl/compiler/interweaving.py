"""Moves of a scale together with the effects that it scales (Yu and Meng, 2011).

With effects held fixed, a scale crawls when the data say little about each effect; with standardised effects held
fixed, it crawls when they say much. A model is written in one of the two forms, and these moves supply the other.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd

from bayesdsl.compiler.coordinates import chart
from bayesdsl.compiler.moves import POINT, Move, point
from bayesdsl.compiler.program import Program
from bayesdsl.errors import ModelError
from bayesdsl.graph import build
from bayesdsl.graph.algebra import add, lifted, simplify, sum_of
from bayesdsl.graph.evaluate import Values, evaluate_on_host, substitute
from bayesdsl.graph.linear import linear_form
from bayesdsl.graph.node import Node, constant, reading, variable
from bayesdsl.graph.sums import total
from bayesdsl.language.statements import Factor, Site

_LOCATION_SCALE = (nd.Normal, nd.StudentT, nd.Laplace, nd.Cauchy, nd.Logistic)
_FEWEST_EFFECTS = 2


def scaled_effects(program: Program, name: str) -> list[str]:
    """The sites whose prior scale reads this scalar site."""
    site = program.sites[name]
    if site.size > 1 or site.support.is_discrete:
        return []
    found = [
        child.name
        for child in program.children(name)
        if _is_location_scale(child) and name in child.parameters["scale"].reads
    ]
    return found if sum(program.sites[each].size for each in found) >= _FEWEST_EFFECTS else []


def _is_location_scale(factor: Factor) -> bool:
    if factor.role != "prior" or factor.family not in _LOCATION_SCALE or not factor.is_plain:
        return False
    return not any(factor.name in node.reads for node in factor.parameters.values())


def with_standardised_effects(program: Program, name: str) -> Move | None:
    """For a centred model: the scale moves, and each effect keeps its distance from its mean in units of that scale."""
    effects = scaled_effects(program, name)
    if not effects:
        return None
    value, stored, log_jacobian, current = _scalar_chart(program.sites[name])
    moved, cancelled = {program.sites[name].variable: value}, []
    for effect in effects:
        prior = program.factors[effect]
        old = prior.parameters["loc"], prior.parameters["scale"]
        shifted = lifted(lambda x, loc, scale, new_loc, new_scale: new_loc + new_scale * ((x - loc) / scale))
        moved[prior.value] = shifted(prior.value, *old, *substitute(old, moved))
        if all(
            node.reads.isdisjoint([name, *effects])
            for role, node in prior.parameters.items()
            if role not in ("loc", "scale")
        ):
            cancelled.append(effect)  # its prior and the Jacobian cancel
        else:
            log_jacobian = add(
                log_jacobian, total(build.broadcast(lifted(jnp.log)(substitute(old, moved)[1]), prior.shape))
            )
    factors = [factor for factor in program.blanket([name, *effects]) if factor.name not in cancelled]
    results = {name: stored} | {effect: moved[program.sites[effect].variable] for effect in effects}
    return _move(factors, moved, log_jacobian, current, results)


def refuse_if_improper(program: Program, name: str, points: Sequence[Values]) -> None:
    """As a scale of effects goes to zero the likelihood levels off, so its prior must have finite mass there."""
    move = None if program.sites[name].is_proper else with_standardised_effects(program, name)
    if move is None:
        return
    for direction in (-1, 1):
        near, far = (
            np.array(
                [evaluate_on_host([move.density], {**at, POINT: np.array([direction * shift])})[0] for at in points]
            )
            for shift in (100.0, 200.0)
        )
        if (np.isfinite(near) & (far > near - 1e-6 * (1 + np.abs(near)))).all():
            raise ModelError(
                f"The posterior is improper: '{name}' sets the scale of effects, and its improper prior has infinite "
                "mass where that scale is near zero. Give the scale a proper prior, such as HalfNormal."
            )


def with_effects_fixed(program: Program, name: str) -> Move | None:
    """For a non-centred model, `scale * z`: the scale moves, and z moves against it so that their product stays."""
    site = program.sites[name]
    if site.size > 1 or site.support.is_discrete:
        return None
    products = [
        found
        for node in reading([child.terms for child in program.children(name)], [name])
        if (found := _product(program, node, name))
    ]
    if len({(scale, z) for _, scale, z in products}) != 1:
        return None
    _, scale, z = products[0]
    value, stored, log_jacobian, current = _scalar_chart(site)
    ratio = lifted(lambda old, new: (old / new).reshape(()))(scale, substitute([scale], {site.variable: value})[0])
    moved = {site.variable: value, z.variable: lifted(jnp.multiply)(z.variable, ratio)}
    log_jacobian = add(log_jacobian, lifted(lambda ratio: z.size * jnp.log(jnp.abs(ratio)))(ratio))
    unchanged = {node: variable("\0product", node.shape) for node, _, _ in products}
    blanket = program.blanket([name, z.name])
    factors = [
        factor for factor in blanket if not substitute([factor.terms], unchanged)[0].reads.isdisjoint([name, z.name])
    ]
    return _move(factors, moved, log_jacobian, current, {name: stored, z.name: moved[z.variable]})


def _product(program: Program, node: Node, name: str) -> tuple[Node, Node, Site] | None:
    """The node as (a positive scalar function of the site) * (a linear function of one location-scale site)."""
    if node.op != "mul":
        return None
    scale, effects = sorted(node.inputs, key=lambda factor: name not in factor.reads)
    if scale.size > 1 or scale.reads != {name} or len(effects.reads) != 1 or name in effects.reads:
        return None
    z = program.sites[min(effects.reads)]
    if (
        z.size < _FEWEST_EFFECTS
        or not _is_location_scale(program.factors[z.name])
        or not (program.bounds.of(scale)[0] > 0).all()
    ):
        return None
    form = linear_form(effects)
    return (node, scale, z) if list(form.matrices) == [z.variable] and not form.offset.any() else None


def _scalar_chart(site: Site) -> tuple[Node, Node, Node, Node]:
    """The site, the site as stored, and the log Jacobian, after a shift of its free coordinate; and no shift."""
    coordinates = chart(site)
    free = add(coordinates.inverse, build.reshape(point((1,)), site.shape))
    value, stored, log_jacobian = substitute(
        [coordinates.value, coordinates.stored, coordinates.log_jacobian], {coordinates.free: free}
    )
    return value, stored, build.reshape(log_jacobian, ()), constant(np.zeros(1))


def _move(
    factors: list[Factor], moved: dict[Node, Node], log_jacobian: Node, current: Node, results: dict[str, Node]
) -> Move:
    conditional = sum_of(total(factor.terms, results) for factor in factors)
    (density,) = simplify(substitute([conditional], moved))
    return Move(current, build.reshape(add(density, log_jacobian), (1,)), results)
