"""A `ZeroSumNormal` site as independent Normals, whose means are taken off wherever they are read.

The density then has more dimensions, but the centred values have the same law (Liu and Wu, 1999). As plain effects,
they get every step that such effects have, and do not hold their scale in a funnel.
"""

import functools
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import numpyro.distributions as nd

from bayesdsl.dist.scoring import log_terms
from bayesdsl.graph import build
from bayesdsl.graph.algebra import lifted, multiply
from bayesdsl.graph.node import Node, constant
from bayesdsl.language.statements import Factor, Law, Site, Support
from bayesdsl.numerics.arrays import Array, Shape
from bayesdsl.program.program import Program
from bayesdsl.program.rewrites import substituted


def without_zero_sums(program: Program, kept: Collection[str]) -> tuple[Program, dict[Node, Node]]:
    """The rewritten program; and for the variable of each site that was rewritten, the value that the model means."""
    names = [name for name in program.sites if name not in kept and _can_be_freed(program, name)]
    centred = {
        site.variable: lifted(functools.partial(_centred, len(site.event_shape)))(site.variable)
        for site in map(program.sites.__getitem__, names)
    }
    if not centred:
        return program, {}
    program = substituted(program, centred)
    sites, factors = dict(program.sites), dict(program.factors)
    for factor in program.blanket(names):  # its components would still read the sites as they were
        factors[factor.name] = replace(factor, components=None)
    for name in names:
        sites[name], factors[name] = _independent(sites[name], factors[name])
    return replace(program, sites=sites, factors=factors), centred


def _can_be_freed(program: Program, name: str) -> bool:
    site, prior = program.sites[name], program.factors[name]
    is_own = prior.value is site.variable and prior.is_plain and not site.is_scanned and name not in program.given
    return prior.family is nd.ZeroSumNormal and is_own and build.core(prior.parameters["scale"]).size == 1


def _centred(axes: int, array: Array) -> Array:
    for axis in range(-axes, 0):
        array = array - array.mean(axis, keepdims=True)
    return array


def _independent(site: Site, prior: Factor) -> tuple[Site, Factor]:
    scale, zero = build.reshape(build.core(prior.parameters["scale"]), ()), constant(0.0)
    terms = lifted(lambda x, scale: log_terms(nd.Normal(0.0, scale, validate_args=False), x))(site.variable, scale)
    normal = Factor.of(site.name, nd.Normal, site.variable, terms, loc=zero, scale=scale)
    site = replace(
        site,
        event_shape=(),
        support=Support(is_discrete=False),
        law=Law((scale,), functools.partial(_normal, site.shape)),
        mean=constant(np.zeros(site.shape)),
        variance=build.broadcast(multiply(scale, scale), site.shape),
    )
    return site, replace(normal, role=prior.role, line=prior.line, requirements=prior.requirements, origin=prior.origin)


def _normal(shape: Shape, leaves: list[Array]) -> nd.Distribution:
    return nd.Normal(0.0, leaves[0], validate_args=False).expand(shape)
