"""Random effects in standard form, whichever way they were written: as multiples of their scale, from their mean."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd

from bayesdsl import thresholds
from bayesdsl.dist.densities import whiten
from bayesdsl.graph import build
from bayesdsl.graph.algebra import add, divide, lifted, multiply, subtract, where
from bayesdsl.graph.evaluate import substitute
from bayesdsl.graph.node import Node, constant, reading, variable
from bayesdsl.language.statements import Factor, Site
from bayesdsl.numerics.arrays import Array, HostArray, positions
from bayesdsl.program.effects import is_location_scale
from bayesdsl.program.penalties import Penalty, penalty_on
from bayesdsl.program.program import Program
from bayesdsl.program.transforms import Transform, transform_of, unconstrained_name

_GAUSSIAN = (nd.Normal, nd.LogNormal, nd.MultivariateNormal)
_OTHERS = (nd.StudentT, nd.Laplace, nd.Cauchy, nd.Logistic)
_ADDITIVE = ("add", "sub", "neg")
_MIXING = ("matvec", "dot_general", "reduce_sum", "cumsum", "join")


@dataclass(frozen=True)
class Effect:
    site: Site
    transform: Transform
    """Its coordinates are standard, as (group, member). The log Jacobian includes the prior."""
    root: Node
    """As (group or 1, member, member). It turns the standard coordinates into what the rest of the model sees.

    The members are in reverse, which makes a Cholesky factor upper triangular. Whitening then adds no rotation.
    """
    penalties: tuple[Factor, ...] = ()
    """Factors that act as its prior. The log Jacobian then includes these, in the place of the site's own."""

    @property
    def priors(self) -> list[str]:
        return [each.name for each in self.penalties] or [self.site.name]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.transform.unconstrained.shape


def effects_among(program: Program, names: Sequence[str]) -> tuple[dict[str, Effect], set[str]]:
    """The effects, and the hyperparameters: the sites that any root reads. None is both."""
    penalties = {name: found for name in names if (found := penalty_on(program, program.sites[name]))}
    placed = [name for name in names if name not in penalties and _is_placed(program, program.sites[name])]
    pooled = {name for name in placed if any(node.reads for node in program.factors[name].parameters.values())}
    effects = [_effect(program, program.sites[name], pooled) for name in placed]
    gaussian = {name for name in placed if program.factors[name].family in _GAUSSIAN}
    effects = [
        each
        for each in effects
        if each.root.reads or (each.site.name in gaussian and each.shape[0] >= thresholds.FEWEST_GROUPS)
    ]
    effects += [_penalised(program.sites[name], penalty) for name, penalty in penalties.items()]
    hyperparameters = set[str]().union(*(each.root.reads for each in effects))
    for name in reversed(names):
        hyperparameters |= transform_of(program.sites[name]).inverse.reads if name in hyperparameters else set()
    return {each.site.name: each for each in effects if each.site.name not in hyperparameters}, hyperparameters


def _is_placed(program: Program, site: Site) -> bool:
    prior = program.factors[site.name]
    is_free = site.support.is_whole_line or (prior.family is nd.LogNormal and site.support.high is None)
    is_small = math.prod(site.event_shape) <= thresholds.LARGEST_GROUP or prior.family is not nd.MultivariateNormal
    return is_location_scale(prior, _GAUSSIAN + _OTHERS) and prior.shape in _batches(site) and is_free and is_small


def _batches(site: Site) -> tuple[tuple[int, ...], ...]:
    return site.shape, site.shape[:-1]


def _effect(program: Program, site: Site, pooled: Collection[str]) -> Effect:
    prior, own = program.factors[site.name], transform_of(site)
    loc = prior.parameters.get("loc", constant(0.0))
    is_vector = prior.family is nd.MultivariateNormal
    order = positions(site.shape).reshape(-1, site.shape[-1] if is_vector else 1)
    order, outer = _multiplier(program, site, order, pooled)
    standard = variable(unconstrained_name(site.name), order.shape)
    white = build.take(standard, np.argsort(order[:, ::-1], axis=None).reshape(site.shape))
    if is_vector:
        scale = prior.parameters["scale_tril"]
        deviation, back = lifted(_times)(scale, white), lifted(whiten)(scale, subtract(own.inverse, loc))
        inner = _by_group(scale, site.shape[:-1])
        root = lifted(jnp.matmul)(outer, inner)
    else:
        scale = prior.parameters["scale"]
        deviation, back = multiply(scale, white), divide(subtract(own.inverse, loc), scale)
        root = multiply(outer, build.core(build.take(build.broadcast(scale, site.shape), order[:, None, :])))
    placed = {own.unconstrained: build.broadcast(add(loc, deviation), site.shape)}
    value, stored = substitute([own.value, own.stored], placed)
    inverse = build.take(build.broadcast(back, site.shape), order[:, ::-1])
    transform = Transform(standard, value, stored, _standard_prior(prior, white, value, scale), inverse)
    root = build.core(root)
    root = build.broadcast(root, np.broadcast_shapes(root.shape, (1, *order.shape[1:] * 2)))
    return Effect(site, transform, build.take(root, positions(root.shape)[:, ::-1, ::-1]))


def _penalised(site: Site, penalty: Penalty) -> Effect:
    standard, scales = variable(unconstrained_name(site.name), (site.size, 1)), penalty.scales
    value = build.reshape(lifted(jnp.matmul)(penalty.basis, multiply(scales, build.flatten(standard))), site.shape)
    inverse = divide(lifted(jnp.matmul)(penalty.basis.T.copy(), build.flatten(site.variable)), scales)
    (terms,) = substitute([penalty.terms], {site.variable: value})
    log_jacobian = add(terms, lifted(lambda scales: jnp.log(scales).sum())(scales))
    transform = Transform(standard, value, value, log_jacobian, build.reshape(inverse, standard.shape))
    return Effect(site, transform, build.reshape(scales, (site.size, 1, 1)), penalty.factors)


def _times(matrices: Array, vectors: Array) -> Array:
    return jnp.einsum("...ij,...j->...i", matrices, vectors)


def _by_group(matrices: Node, batch: tuple[int, ...]) -> Node:
    matrices, size = build.core(matrices), matrices.shape[-1]
    batch = batch if len(matrices.shape) > 2 else ()
    return build.reshape(build.broadcast(matrices, (*batch, size, size)), (math.prod(batch), size, size))


def _standard_prior(prior: Factor, white: Node, value: Node, scale: Node) -> Node:
    if prior.family not in _GAUSSIAN:
        return add(substitute([prior.terms], {prior.value: value})[0], lifted(jnp.log)(scale))
    # Written afresh, since the prior's own terms lose the effect's digits where its scale is small.
    found = lifted(lambda white: -jnp.square(white).sum() / 2)(white)
    for check in prior.requirements:
        found = found if check.holds.equals(1) else where(lifted(jnp.all)(check.holds), found, -np.inf)
    return found


def _multiplier(program: Program, site: Site, order: HostArray, pooled: Collection[str]) -> tuple[HostArray, Node]:
    """What the site is multiplied by on its way into a predictor, as in `scale * z` or `z @ root.T`.

    Returns the site's elements as (group, member), and a matrix for the members of each group. Any matrix would be
    valid, so this need not be exact.
    """
    name, ends, users = site.name, list[Node](), defaultdict(set)
    for child in program.children(name):
        ends += [node for node in child.parameters.values() if name in node.reads] or [child.terms]
    for node in reading(ends, [name]):
        for source in node.inputs:
            users[source].add(node)
    node, origin, is_alone = site.variable, positions(site.shape), True
    by_element, matrix = constant(1.0), constant(np.eye(order.shape[1])[None])
    while node not in ends and len(users[node]) == 1:
        (user,) = users[node]
        other = next((source for source in user.inputs if name not in source.reads), None)
        is_factor = other is not None and not other.is_constant and other.reads.isdisjoint(pooled)
        if user.op == "mul" or (user.op == "div" and user.inputs[0] is node):
            if other is None:
                break
            origin = np.broadcast_to(origin, user.shape)
            if is_factor and (own := _for_each_element(program, other, origin if is_alone else None, site)):
                by_element = (multiply if user.op == "mul" else divide)(by_element, own)
        elif (sources := build.sources(user)) is not None:
            origin = origin.ravel()[sources]
        elif is_factor and is_alone and by_element.is_constant and (mixed := _mixed(user, node, origin, order)):
            order, origin, matrix = mixed
        elif user.op in _ADDITIVE + _MIXING:
            origin, is_alone = np.zeros(user.shape, int), False
        else:
            break
        node = user
    by_row = build.take(build.broadcast(by_element, (site.size,)), order[:, :, None])
    return order, multiply(build.core(by_row), matrix)


def _for_each_element(program: Program, factor: Node, origin: HostArray | None, site: Site) -> Node | None:
    """A positive factor, if it is the same for all the copies that `origin` shows of each element of the site."""
    factor = build.core(factor)
    if not (program.bounds.of(factor)[0] > 0).all():
        return None
    if factor.size == 1:
        return build.reshape(factor, ())
    if origin is None:
        return None
    cells = build.sources(factor)
    table, cells = (factor, positions(factor.shape)) if cells is None else (factor.inputs[0], cells)
    chosen, cells = np.zeros(site.size, int), np.broadcast_to(cells, origin.shape)
    chosen[origin] = cells
    return build.take(table, chosen) if (chosen[origin] == cells).all() else None


def _mixed(product: Node, node: Node, origin: HostArray, order: HostArray) -> tuple[HostArray, HostArray, Node] | None:
    """For the product of the whole site and a square matrix: its groups, the product's origins, and the matrix."""
    if product.op != "dot_general" or order.shape[1] > 1 or not origin.size == order.size == len(np.unique(origin)):
        return None
    side, (contracted, batch) = product.inputs.index(node), product.params["dimension_numbers"]
    matrix = product.inputs[1 - side]
    if batch[0] or len(contracted[0]) != 1 or len(matrix.shape) != 2 or len(set(matrix.shape)) > 1:
        return None
    if (size := matrix.shape[0]) > thresholds.LARGEST_GROUP:
        return None
    grouped = np.moveaxis(origin, contracted[side][0], -1)
    cells = np.moveaxis(positions(matrix.shape), contracted[1 - side][0], -1)
    return grouped.reshape(-1, size), np.moveaxis(grouped, -1, 0) if side else grouped, build.take(matrix, cells[None])
