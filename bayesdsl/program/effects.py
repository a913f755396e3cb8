"""Random effects and the scalars that set their mean or scale, and the change from the centred form to the other."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd

from bayesdsl import thresholds
from bayesdsl.dist.densities import whiten
from bayesdsl.dist.icar import ICAR
from bayesdsl.errors import ModelError
from bayesdsl.graph import build
from bayesdsl.graph.algebra import add, lifted
from bayesdsl.graph.evaluate import Values, evaluate_on_host, substitute
from bayesdsl.graph.linear import linear_form
from bayesdsl.graph.node import Node, constant, reading, variable
from bayesdsl.language.statements import Factor, Site, steps_of
from bayesdsl.numerics.arrays import HUGE, TINY, Array
from bayesdsl.program.chains import first_states
from bayesdsl.program.conditionals.gaussian import has_normal_prior
from bayesdsl.program.moves import POINT, SHIFT, along, shift_of
from bayesdsl.program.program import Program
from bayesdsl.program.transforms import ChangeOfVariables, transform_of

_LOCATION_SCALE = (nd.Normal, nd.StudentT, nd.Laplace, nd.Cauchy, nd.Logistic, ICAR)
_FEWEST_EFFECTS = 2


def effects_of(program: Program, name: str, role: str) -> list[str]:
    """The sites whose prior reads this scalar site in its `loc`, or in its `scale`."""
    site = program.sites[name]
    if site.size > 1 or site.support.is_discrete:
        return []
    placed = [
        child
        for child in program.children(name)
        if is_location_scale(child) or (is_location_scale(child, [nd.LogNormal]) and child.name not in program.given)
    ]
    found = [child.name for child in placed if name in _part(child, role).reads]
    for chain in program.neighbours(name):
        if (steps := _normal_steps(program, chain)) is not None:
            sets_the_mean = name in _part(program.factors[chain], "loc").reads
            is_read = (
                sets_the_mean and not _is_random_walk(steps, chain)
                if role == "loc"
                else name in steps.parameters["scale"].reads
            )
            found += [chain] if is_read else []
    return found if sum(program.sites[each].size for each in found) >= _FEWEST_EFFECTS else []


def scaled_by(program: Program, name: str) -> set[str]:
    """The effects whose scale this site sets, in either form."""
    return {*effects_of(program, name, "scale"), *(z.name for _, _, z in _products(program, name))}


def has_a_bare_funnel(program: Program, name: str) -> bool:
    """Whether other sites set the spread or the shape of this one's prior, and none of them has it for its effects."""
    shapes = [node.reads for role, node in program.factors[name].parameters.items() if role != "loc"]
    parents = set[str]().union(*shapes) - program.given - {name}
    return bool(parents) and not any(name in scaled_by(program, parent) for parent in parents)


def is_long_gaussian_chain(program: Program, name: str) -> bool:
    site = program.sites[name]
    is_a_chain = program.factors[name].value is not site.variable
    return is_a_chain and site.size > thresholds.LONG_CHAIN and has_normal_prior(program, name)


def non_centred(program: Program, name: str, effects: Sequence[str]) -> ChangeOfVariables | None:
    """For a centred model: the site moves, and each effect keeps its distance from its mean in units of its scale."""
    if not effects:
        return None
    value, stored, log_jacobian = _shifted(program.sites[name])
    moved, cancelled = {program.sites[name].variable: value}, []
    for effect in effects:
        site, prior = program.sites[effect], program.factors[effect]
        if prior.family is nd.MultivariateNormal:
            placing = [prior.parameters["loc"], prior.parameters["scale_tril"]]
            moved[site.variable] = lifted(_recoloured)(site.variable, *placing, *substitute(placing, moved))
            cancelled.append(effect)
            continue
        loc, scale, count = _placing(program, site)
        new_loc, new_scale = substitute([loc, scale], moved)
        shift = _shifted_on_log_scale if prior.family is nd.LogNormal else _shifted_on_line
        moved[site.variable] = lifted(shift)(site.variable, loc, scale, new_loc, new_scale)
        shapes = [node for role, node in prior.parameters.items() if role not in ("loc", "scale")]
        if prior.value is site.variable and all(node.reads.isdisjoint([name, *effects]) for node in shapes):
            cancelled.append(effect)  # its prior and the Jacobian cancel
        else:
            log_jacobian = add(
                log_jacobian, lifted(lambda scale, count=count: count * jnp.log(scale).mean())(new_scale)
            )
    results = {name: stored} | {effect: moved[program.sites[effect].variable] for effect in effects}
    return shift_of(moved, results, [log_jacobian], cancelled)


def centred(program: Program, name: str) -> ChangeOfVariables | None:
    """For a non-centred model, `scale * z`: the scale moves, and z moves against it so that their product stays."""
    site, products = program.sites[name], _products(program, name)
    if len({(scale, z) for _, scale, z in products}) != 1:
        return None
    _, scale, z = products[0]
    count = transform_of(z).unconstrained.size
    value, stored, log_jacobian = _shifted(site)
    ratio = lifted(lambda old, new: (old / new).reshape(()))(scale, substitute([scale], {site.variable: value})[0])
    moved = {site.variable: value, z.variable: lifted(jnp.multiply)(z.variable, ratio)}
    log_jacobian = add(log_jacobian, lifted(lambda ratio: count * jnp.log(jnp.abs(ratio)))(ratio))
    unchanged = {node: variable("\0product", node.shape) for node, _, _ in products}
    blanket = program.blanket([name, z.name])
    cancelled = [
        each.name for each in blanket if substitute([each.terms], unchanged)[0].reads.isdisjoint([name, z.name])
    ]
    return shift_of(moved, {name: stored, z.name: moved[z.variable]}, [log_jacobian], cancelled)


def refuse_improper_scale(program: Program, name: str, points: Sequence[Values]) -> None:
    """As a scale of effects goes to zero the likelihood levels off, so its prior must have finite mass there."""
    correlated = [
        child.name
        for child in program.children(name)
        if is_location_scale(child, [nd.MultivariateNormal]) and name in child.parameters["scale_tril"].reads
    ]
    effects = effects_of(program, name, "scale") + (correlated if program.sites[name].size == 1 else [])
    if (change := non_centred(program, name, effects)) is None:
        return
    move = along(program, change)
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


def _part(prior: Factor, role: str) -> Node:
    return prior.parameters.get(role, constant(0.0))


def is_location_scale(factor: Factor, families: Sequence[type] = _LOCATION_SCALE) -> bool:
    if factor.role != "prior" or factor.family not in families or not factor.is_plain:
        return False
    return factor.value.op == "variable" and not any(factor.name in node.reads for node in factor.parameters.values())


def _normal_steps(program: Program, chain: str) -> Factor | None:
    """The steps of a site that is a Normal Markov chain with one scale."""
    steps = program.factors.get(steps_of(chain))
    if steps is None or steps.family is not nd.Normal or not has_normal_prior(program, chain):
        return None
    scale = build.core(steps.parameters["scale"])
    return steps if scale.size == 1 and chain not in scale.reads else None


def _is_random_walk(steps: Factor, chain: str) -> bool:
    return steps.parameters["loc"].op == "take" and steps.parameters["loc"].reads == {chain}


def _shifted_on_line(x: Array, loc: Array, scale: Array, new_loc: Array, new_scale: Array) -> Array:
    return new_loc + new_scale * ((x - loc) / scale)


def _shifted_on_log_scale(x: Array, *placing: Array) -> Array:
    return jnp.clip(jnp.exp(_shifted_on_line(jnp.log(x), *placing)), TINY, HUGE)


def _recoloured(x: Array, loc: Array, tril: Array, new_loc: Array, new_tril: Array) -> Array:
    return new_loc + jnp.einsum("...ij,...j->...i", new_tril, whiten(tril, x - loc))


def _placing(program: Program, site: Site) -> tuple[Node, Node, int]:
    """The point about which a site is stretched, its scale, and how many of its elements that moves."""
    prior = program.factors[site.name]
    if prior.value is site.variable:
        scale = prior.parameters["scale"]
        return _part(prior, "loc"), build.reshape(scale, scale.shape + (1,) * len(site.event_shape)), site.size
    steps, start = program.factors[steps_of(site.name)], first_states(prior, site.variable)
    if _is_random_walk(steps, site.name):
        return start, build.core(steps.parameters["scale"]), site.size - start.size
    mean = build.reshape(build.broadcast(_part(prior, "loc"), prior.shape), start.shape)
    return mean, build.core(steps.parameters["scale"]), site.size


def _products(program: Program, name: str) -> list[tuple[Node, Node, Site]]:
    if program.sites[name].size > 1 or program.sites[name].support.is_discrete:
        return []
    nodes = reading([child.terms for child in program.children(name)], [name])
    return [found for node in nodes if (found := _product(program, node, name))]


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
        or not is_location_scale(program.factors[z.name])
        or not (program.bounds.of(scale)[0] > 0).all()
    ):
        return None
    form = linear_form(effects)
    return (node, scale, z) if list(form.matrices) == [z.variable] and not form.offset.any() else None


def _shifted(site: Site) -> tuple[Node, Node, Node]:
    """The site, the site as stored, and the log Jacobian, once `SHIFT` is added to its unconstrained coordinate."""
    coordinates = transform_of(site)
    unconstrained = add(coordinates.inverse, build.reshape(SHIFT, site.shape))
    value, stored, log_jacobian = substitute(
        [coordinates.value, coordinates.stored, coordinates.log_jacobian], {coordinates.unconstrained: unconstrained}
    )
    return value, stored, build.reshape(log_jacobian, ())
