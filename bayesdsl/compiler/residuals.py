"""Gaussian factors in one form: independent residuals, each with its precision."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpyro.distributions as nd
from jax import lax

from bayesdsl.compiler.program import MissError, Program
from bayesdsl.dist.densities import whiten
from bayesdsl.dist.improper import ConstantDensity
from bayesdsl.graph import build
from bayesdsl.graph.algebra import lifted, subtract
from bayesdsl.graph.links import is_affine
from bayesdsl.graph.node import Node
from bayesdsl.language.statements import Factor

_FLAT = (ConstantDensity, nd.ImproperUniform)
_GAUSSIAN = (nd.Normal, nd.LogNormal, nd.MultivariateNormal)


class Residuals(NamedTuple):
    """The factor is -precision * residual² / 2 on the rows of its mask, as far as the sites in question go."""

    factor: Factor
    residual: Node
    precision: Node


def has_normal_prior(program: Program, name: str) -> bool:
    """Whether the site is Normal, or flat, on the whole line."""
    return program.sites[name].support.is_whole_line and program.factors[name].family in (*_FLAT, *_GAUSSIAN)


def residuals(program: Program, names: Sequence[str]) -> list[Residuals]:
    """The whole blanket of these sites, if it is Gaussian in them jointly; else a `MissError`."""
    found = []
    for factor in program.blanket(names):
        if factor.terms.reads.isdisjoint(names) or (factor.name in names and factor.family in _FLAT):
            continue
        if factor.role == "factor":
            raise MissError(f"the factor '{factor.name}' reads it")
        if factor.family not in _GAUSSIAN:
            raise MissError(f"it is read by '{factor.name}', a {factor.family_name}, which is no conjugate pair")
        others = {**factor.parameters, "mask": factor.mask, "weight": factor.weight}
        for role, node in others.items():
            if role != "loc" and not node.reads.isdisjoint(names):
                raise MissError(f"the {role} of '{factor.name}' reads it")
        residual, precision = standard_form(factor)
        if not is_affine(residual, program.layout(names)):
            raise MissError(f"the mean of '{factor.name}' is not linear in it")
        found.append(Residuals(factor, residual, precision))
    return found


def standard_form(factor: Factor) -> tuple[Node, Node]:
    value = lifted(jnp.log)(factor.value) if factor.family is nd.LogNormal else factor.value
    deviation = build.broadcast(subtract(value, factor.parameters["loc"]), value.shape)
    if factor.family is nd.MultivariateNormal:
        white = lifted(whiten)(factor.parameters["scale_tril"], deviation)
        return white, build.broadcast(build.reshape(factor.weight, (*factor.shape, 1)), white.shape)
    precision = lifted(lambda scale, weight: weight * lax.integer_pow(scale, -2))(
        factor.parameters["scale"], factor.weight
    )
    return deviation, precision
