"""Data augmentation (Tanner and Wong, 1987): a table of families that are Gaussian given an auxiliary variable.

The auxiliary variable is drawn first, given all else, and its own density is left out of the rewritten program. So that
program serves only the sites that this density does not read.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from jax import lax

from bayesdsl.dist import variates
from bayesdsl.dist.improper import ConstantDensity
from bayesdsl.dist.scoring import log_terms
from bayesdsl.errors import quoted
from bayesdsl.graph.algebra import lifted, where
from bayesdsl.graph.evaluate import Values, evaluate
from bayesdsl.graph.jaxprs import apply
from bayesdsl.graph.node import Node, constant
from bayesdsl.language.statements import Factor, Site
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program.conditionals.conjugate_pairs import Parameters, with_parameters
from bayesdsl.program.program import Program, Rewrite


@dataclass(frozen=True)
class Augmentation:
    draw: Callable[[RandomStream, Array, Parameters], Array]
    """The auxiliary variable of each term, given the factor's value and parameters."""
    gaussian: Callable[[Array, Array, Parameters], tuple[Array, Array, Array]]
    """The value, mean and sd of the Normal that takes the factor's place, given that variable and the same."""
    held: tuple[str, ...] = ()
    """The parameters that the variable's own density reads."""


def _scale_mixture(precision: Callable[[RandomStream, Array, Parameters], Array], *held: str) -> Augmentation:
    """Andrews and Mallows (1974). `precision` draws that of a standardised value, given the value."""
    return Augmentation(
        lambda random, y, d: precision(random, (y - d.loc) / d.scale, d),
        lambda w, y, d: (y, d.loc, d.scale * lax.rsqrt(w)),
        held,
    )


AUGMENTATIONS: dict[type, Augmentation] = {
    nd.StudentT: _scale_mixture(
        lambda random, z, d: variates.gamma(random, (d.df + 1) / 2 + 0 * z, (d.df + z**2) / 2), "df"
    ),
    nd.Cauchy: _scale_mixture(lambda random, z, d: -2 * jnp.log(random.uniform(z.shape)) / (1 + z**2)),
    nd.Laplace: _scale_mixture(lambda random, z, d: _inverse_gaussian(random, jnp.abs(z))),
}


@dataclass(frozen=True)
class Auxiliary:
    """The variable that was added for one factor."""

    site: Site
    factor: Factor

    @property
    def inputs(self) -> list[Node]:
        return [self.factor.mask, self.factor.value, *self.factor.parameters.values()]

    @property
    def held(self) -> frozenset[str]:
        """The sites that must stay still while it is in use."""
        roles = AUGMENTATIONS[self.factor.family].held
        return frozenset[str]().union(*(self.factor.parameters[role].reads for role in roles))

    def draw(self, values: Values, random: RandomStream) -> Array:
        mask, value, *parameters = evaluate(self.inputs, values)
        given = Parameters(**dict(zip(self.factor.parameters, parameters, strict=True)))
        drawn = AUGMENTATIONS[self.factor.family].draw(random, jnp.broadcast_to(value, self.site.shape), given)
        return jnp.where(mask, drawn, 1.0)


def augmentable(program: Program) -> list[Factor]:
    """The factors that the table has. A weighted term is no longer of its family."""
    return [each for each in program.factors.values() if each.family in AUGMENTATIONS and each.weight.equals(1)]


def augment(program: Program) -> Rewrite[Auxiliary]:
    """The program with a Normal in the place of each such factor."""
    factors = augmentable(program)
    added = tuple(Auxiliary(Site.auxiliary(f"auxiliary of {each.name}", each.shape, low=0.0), each) for each in factors)
    for each in added:
        name, auxiliary = each.site.name, each.site.variable
        left_out = Factor.of(name, ConstantDensity, auxiliary, constant(np.zeros(auxiliary.shape)))
        program = program.with_site(each.site).with_factor(left_out).with_factor(_as_normal(each.factor, auxiliary))
    reason = f"given an auxiliary variable, each term of {quoted(each.name for each in factors)} is Gaussian"
    return Rewrite(program, reason, before=added)


def _as_normal(factor: Factor, auxiliary: Node) -> Factor:
    row = with_parameters(AUGMENTATIONS[factor.family].gaussian)
    value, loc, scale = apply(row, auxiliary, factor.value, dict(factor.parameters))
    terms = lifted(lambda y, loc, scale: log_terms(nd.Normal(loc, scale, validate_args=False), y))(value, loc, scale)
    normal = Factor.of(factor.name, nd.Normal, value, where(factor.mask, terms, 0.0), loc=loc, scale=scale)
    return replace(normal, role=factor.role, line=factor.line, mask=factor.mask)


def _inverse_gaussian(random: RandomStream, inverse_mean: Array) -> Array:
    """Of shape 1, by Michael, Schucany and Haas (1976), in a form that holds where the mean is infinite."""
    half = random.normal(inverse_mean.shape) ** 2 / 2
    smaller = 1 / (inverse_mean + half + jnp.sqrt(half * (half + 2 * inverse_mean)))
    is_smaller = random.uniform(inverse_mean.shape) * (1 + smaller * inverse_mean) < 1
    return jnp.where(is_smaller, smaller, 1 / (inverse_mean**2 * smaller))
