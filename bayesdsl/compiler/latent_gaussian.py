"""A Gaussian chain seen through a likelihood that is not Gaussian, as in stochastic volatility."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd

from bayesdsl.compiler import gaussian
from bayesdsl.compiler.gaussian import GaussianBlock
from bayesdsl.compiler.program import MissError, Program
from bayesdsl.compiler.residuals import has_normal_prior
from bayesdsl.compiler.smoothness import roughness
from bayesdsl.graph import build
from bayesdsl.graph.algebra import lifted, sum_of
from bayesdsl.graph.evaluate import Values
from bayesdsl.graph.node import Node, constant, variable
from bayesdsl.graph.sums import total
from bayesdsl.language.statements import Site, steps_of

PSEUDO_DATA, PSEUDO_ERROR = "\0pseudo data", "\0pseudo error"


@dataclass(frozen=True)
class LatentGaussian:
    site: Site
    likelihood: Node
    block: GaussianBlock
    """The draw from the prior given `PSEUDO_DATA`, which see each element with sd `PSEUDO_ERROR`."""


def derive(program: Program, name: str, points: Sequence[Values]) -> LatentGaussian:
    site, first = program.sites[name], program.factors[name]
    if first.value is site.variable or not has_normal_prior(program, name) or roughness(program, [name]):
        raise MissError("it is not a Gaussian chain with a smooth likelihood")
    prior = {name: first, steps_of(name): program.factors.get(steps_of(name), first)}
    data, error, ones = (
        variable(PSEUDO_DATA, site.shape),
        variable(PSEUDO_ERROR, site.shape),
        constant(np.ones(site.shape)),
    )
    seen = dataclasses.replace(
        first,
        name=PSEUDO_DATA,
        family=nd.Normal,
        value=data,
        parameters={"loc": site.variable, "scale": error},
        terms=lifted(lambda data, x, error: -0.5 * error**-2 * jnp.square(data - x))(data, site.variable, error),
        mask=build.broadcast(constant(True), site.shape),
        weight=ones,
    )
    at = [{**point, PSEUDO_DATA: point[name], PSEUDO_ERROR: ones.value} for point in points]
    block = gaussian.derive(Program(program.sites, prior | {PSEUDO_DATA: seen}), [name], at)
    likelihood = sum_of(total(factor.terms, [name]) for factor in program.blanket([name]) if factor.name not in prior)
    return LatentGaussian(site, likelihood, block)
