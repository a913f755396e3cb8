"""Two rewrites of a program: tempering, which raises the likelihood to a power, and fixing sites at constants.

Both keep each factor's family and parameters, so a conjugate or Gaussian conditional is derived as it was before.
"""

import functools
from collections.abc import Mapping
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from bayesdsl.graph import build
from bayesdsl.graph.algebra import lifted, multiply, where
from bayesdsl.graph.evaluate import Values, substitute
from bayesdsl.graph.node import Node, constant
from bayesdsl.language.statements import Factor, Site, steps_of
from bayesdsl.numerics.arrays import positions
from bayesdsl.program.program import Program

POWER = Site.auxiliary("power", ()).name
"""The `given` site that `temper` adds."""


def temper(program: Program, *, by_row: bool = False) -> Program:
    """The program with its likelihood to the power of a new `given` site, `POWER`.

    The power is one positive number; or with `by_row`, a vector with an element for each term of the `likelihoods`, end
    to end. A row whose power is 0 is left out, even where its density is 0.
    """
    factors, start = likelihoods(program), 0
    # A lower bound of 0 would prove that every power is positive, so a vector of them has none.
    rows = sum(factor.terms.size for factor in factors)
    site = Site.auxiliary("power", (rows,)) if by_row else Site.auxiliary("power", (), low=0.0)
    for factor in factors:
        power = build.take(site.variable, start + positions(factor.shape)) if by_row else site.variable
        factor = replace(factor, terms=multiply(power, factor.terms), weight=multiply(power, factor.weight))
        program = program.with_factor(masked(factor, lifted(jnp.greater)(power, 0)) if by_row else factor)
        start += factor.terms.size
    return replace(program.with_site(site), given=program.given | {POWER})


def fix(program: Program, values: Values) -> Program:
    """The program with these sites held at constants, and their priors dropped. The model's body is not run again."""
    priors = {*values, *map(steps_of, values)}
    factors = {name: factor for name, factor in program.factors.items() if name not in priors}
    return with_constants(replace(program, factors=factors), values)


def with_constants(program: Program, values: Values) -> Program:
    """The program with constants in the place of these sites. Their priors stay, as factors."""
    variables = {name: program.sites[name].variable for name in values}
    constants = {
        node: constant(np.broadcast_to(np.array(values[name], node.dtype), node.shape))
        for name, node in variables.items()
    }
    sites = {name: site for name, site in program.sites.items() if name not in values}
    rest = Program(sites, program.factors, program.given.difference(values), program.lumped.difference(values))
    return substituted(rest, constants)


def substituted(program: Program, replacements: Mapping[Node, Node]) -> Program:
    """With some nodes replaced by others, wherever a site or a factor reads them."""
    rewrite = functools.partial(substitute, replacements=replacements)
    sites = {name: site.rewritten(rewrite) for name, site in program.sites.items()}
    factors = {
        name: replace(factor.rewritten(rewrite), atoms=factor.atoms and rewrite([factor.atoms])[0])
        for name, factor in program.factors.items()
    }
    return replace(program, sites=sites, factors=factors)


def likelihoods(program: Program) -> list[Factor]:
    """The factors of the observations, in the order declared."""
    return [factor for factor in program.factors.values() if factor.role == "likelihood"]


def masked(factor: Factor, keeps: Node) -> Factor:
    """The factor, less the terms where `keeps` is false."""
    terms, mask = where(keeps, factor.terms, 0.0), lifted(jnp.logical_and)(factor.mask, keeps)
    return replace(factor, terms=build.broadcast(terms, factor.shape), mask=build.broadcast(mask, factor.shape))
