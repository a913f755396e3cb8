"""Priors with mass nearer to 0 or 1 than a float can be, as a Gamma, Beta or Dirichlet has at a small concentration.

Such draws are clipped, so their density would tell the concentration that they are far less extreme than they are. The
cure is to spread the exact mass of each tail evenly over a band at its end that floats can hold. That leaves the
posterior of everything else as it was.
"""

import dataclasses
from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd

from bayesdsl.graph.algebra import add, lifted, multiply, subtract
from bayesdsl.graph.node import Node
from bayesdsl.numerics.arrays import BELOW_ONE, TINY, Array, HostArray
from bayesdsl.program.program import Program

_BANDS = {0: 100 * TINY, 1: 1e-14}
"""How near to each end a value is lumped."""
_NEVER_UNDERFLOWS = 0.5
_NOTICEABLE_BIAS = 0.02  # in posterior standard deviations of the concentration


def tail_powers(program: Program, name: str) -> dict[int, Node]:
    """For each end, 0 or 1, at which the site may underflow: the power of the distance that the mass within it has."""
    prior, (low, high) = program.factors[name], program.ranges[name]
    given, found = prior.parameters, {}
    if prior.value is not program.sites[name].variable or not prior.is_plain:
        return {}
    if {"concentration1", "concentration0"} <= given.keys() and not prior.is_discrete:
        found = {0: given["concentration1"], 1: given["concentration0"]}
    elif prior.family is nd.BetaProportion:
        successes = multiply(given["mean"], given["concentration"])
        found = {0: successes, 1: subtract(given["concentration"], successes)}
    elif prior.family is nd.Dirichlet or ("concentration" in given and "rate" in given):
        found = {} if prior.family is nd.InverseGamma or prior.is_discrete else {0: given["concentration"]}
    reaches = {0: (low <= TINY).any(), 1: (1 - high < _BANDS[1]).any()}
    return {
        end: power
        for end, power in found.items()
        if reaches[end] and (program.bounds.of(power)[0] < _NEVER_UNDERFLOWS).any()
    }


def with_lumped_tails(program: Program, names: Iterable[str]) -> Program:
    factors = dict(program.factors)
    for name in (names := frozenset(names)):
        site, terms = program.sites[name], factors[name].terms
        for end, power in tail_powers(program, name).items():

            def lumped(x: Array, power: Array, end: int = end, axes: int = len(site.event_shape)) -> Array:
                depth = np.log(_BANDS[end]) - (jnp.log1p(-x) if end else jnp.log(x))
                return jnp.where(depth > 0, (power - 1) * depth - jnp.log(power), 0).sum(tuple(range(-axes, 0)))

            terms = add(terms, lifted(lumped)(site.variable, power))
        factors[name] = dataclasses.replace(factors[name], terms=terms)
    return dataclasses.replace(program, factors=factors, lumped=names)


def spread_over_bands(drawn: Array, ends: Iterable[int], uniform: Array) -> Array:
    """Draws from a prior as draws from its lumped form."""
    for end in ends:
        inside = jnp.clip(jnp.abs(end - _BANDS[end] * uniform), TINY, BELOW_ONE)
        drawn = jnp.where(jnp.abs(drawn - end) < _BANDS[end], inside, drawn)
    return drawn


def would_underflow(draws: HostArray, ends: Iterable[int]) -> bool:
    """Whether enough of these few draws, (draw, ...), come near enough to an end for clipping to bias the rest.

    The chance of being past an end is the square of that of being halfway to it on a log scale, which is easier to see.
    """
    is_halfway = np.any([np.abs(draws - end) < np.sqrt(_BANDS[end]) for end in ends], axis=0).reshape(len(draws), -1)
    return bool((is_halfway.mean(axis=1) ** 2).mean() * np.sqrt(is_halfway.shape[1]) > _NOTICEABLE_BIAS)


def at_an_end(draws: HostArray, low: HostArray, high: HostArray) -> HostArray:
    """Which draws stand for any value between them and an end of their range, or of the floats."""
    low, high = np.maximum(low, -1 / TINY), np.minimum(high, 1 / TINY)
    least, most = (np.maximum(_BANDS[1] * np.abs(end), _BANDS[0]) for end in (low, high))
    return np.asarray((draws < low + least) | (draws > high - most))
