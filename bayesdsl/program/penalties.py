"""Effects whose prior is written as a quadratic penalty, as those of P-splines and of random walks often are.

In the eigenvectors of the penalty they are independent, with a common scale. Any basis and scale give a valid change
of variables, so neither need be exact.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from bayesdsl import thresholds
from bayesdsl.graph.algebra import lifted, sum_of
from bayesdsl.graph.evaluate import evaluate_on_host, substitute
from bayesdsl.graph.jacobian import is_affine
from bayesdsl.graph.node import Node, constant
from bayesdsl.language.statements import Factor, Site
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.program.conditionals.gaussian import gradient
from bayesdsl.program.program import Program
from bayesdsl.program.transforms import transform_of

_ROUNDING = 1e-12  # of the largest eigenvalue
_VAGUE = 1e3  # the sd that stands for no penalty


@dataclass(frozen=True)
class Penalty:
    factors: tuple[Factor, ...]
    terms: Node
    """Their sum."""
    basis: HostArray
    """Orthonormal columns."""
    scales: Node
    """The sd that it gives to each."""


def penalty_on(program: Program, site: Site) -> Penalty | None:
    """The terms that draw the site towards zero as firmly as some scalar sites say, if its own prior is fixed."""
    if not site.support.is_whole_line or not thresholds.FEWEST_WHITENED <= site.size <= thresholds.LARGEST_GROUP:
        return None
    if program.factors[site.name].terms.reads - {site.name}:
        return None
    factors = tuple(each for each in program.children(site.name) if _may_penalise(program, each, site))
    terms = sum_of(lifted(jnp.sum)(each.terms) for each in factors)
    if not (others := [program.sites[name] for name in terms.reads - {site.name}]):
        return None
    slope = gradient(terms, [site.variable])
    if slope.reads <= {site.name} or not is_affine(slope, program.layout([site.name])):
        return None
    typical = {each.name: _centre(each) for each in others}
    points = np.eye(site.size + 1, site.size).reshape(-1, *site.shape)
    *slopes, at_zero = (evaluate_on_host([slope], typical | {site.name: point})[0] for point in points)
    if at_zero.any() or not np.isfinite(slopes).all():
        return None
    sizes, basis = np.linalg.eigh(-np.array(slopes))
    if sizes[-1] <= 0:
        return None
    (pull,) = substitute([slope], {site.variable: constant(basis[:, -1].reshape(site.shape))})
    return Penalty(factors, terms, basis, lifted(_scales)(pull, basis[:, -1], sizes / sizes[-1]))


def _may_penalise(program: Program, factor: Factor, site: Site) -> bool:
    """A factor of the user's, or zeros that are observed for the same purpose."""
    others = [program.sites[name] for name in factor.terms.reads - {site.name}]
    return (factor.role == "factor" or factor.value.equals(0)) and all(
        each.size == 1
        and not each.support.is_discrete
        and each.name not in program.given
        and len(transform_of(each).value.reads) == 1
        for each in others
    )


def _centre(site: Site) -> HostArray:
    """Not quite, since a scale on the whole line would be 0 there."""
    own = transform_of(site)
    return evaluate_on_host([own.value], {min(own.unconstrained.reads): np.full(own.unconstrained.shape, 0.5)})[0]


def _scales(pull: Array, direction: Array, shares: Array) -> Array:
    firmest = -pull @ direction
    is_penalised = (shares > _ROUNDING) & (firmest > 0)
    return jnp.where(is_penalised, jnp.where(is_penalised, firmest * shares, 1) ** -0.5, _VAGUE)
