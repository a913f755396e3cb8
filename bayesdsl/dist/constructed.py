"""Distributions built from a scalar one: order statistics, zero inflation and Neyman's (1937) smooth alternatives."""

import math
import numbers
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from jax import lax
from numpyro.distributions import Distribution, constraints

from bayesdsl.dist import variates
from bayesdsl.dist.densities import real, side_by_side
from bayesdsl.dist.masses import log_cdf
from bayesdsl.dist.scoring import log_part, log_terms, support_conditions, unwrap
from bayesdsl.dist.supports import Derived, End, ends_of, support_of, with_zero
from bayesdsl.dist.variates import draw
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import Array, Shape
from bayesdsl.numerics.random import RandomStream

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(128)
_MOST_TRIES = 100_000


class Ordered(Derived):
    """Independent draws from one distribution, sorted along a last axis: their order statistics.

    Args:
        d: A continuous scalar distribution with no mask. A batch of them gives a batch.
        size: The number of draws.

    Example:
        >>> pair = dist.Ordered(dist.Uniform(0, 1), 2)
        >>> [round(float(np.exp(pair.log_prob(np.array(x)))), 3) for x in ([0.2, 0.7], [0.7, 0.2])]
        [2.0, 0.0]
    """

    support = constraints.ordered_vector

    def __init__(self, d: Distribution, size: int) -> None:
        if not isinstance(d, Distribution) or d.event_dim or d.is_discrete or unwrap(d).mask is not None:
            raise ModelError(
                "Ordered takes a continuous scalar distribution with no mask, as in Ordered(Normal(0, 5), 3); got "
                f"{type(d).__name__}."
            )
        if not isinstance(size, numbers.Integral | np.ndarray) or np.ndim(size) or size % 1 or size < 1:
            raise ModelError(f"Ordered's size must be a whole number of at least 1; got {size!r}.")
        self.base_dist = unwrap(d).base
        super().__init__(d.batch_shape, (int(size),), validate_args=False)

    @property
    def ends(self) -> tuple[End, End]:
        """Of the base's support, aligned with a value."""
        low, high = (
            None if end is None else jnp.asarray(end)[..., None] for end in ends_of(support_of(self.base_dist))
        )
        return low, high

    def _by_rank(self, value: Array) -> Array:
        return jnp.moveaxis(jnp.broadcast_to(value, np.broadcast_shapes(np.shape(value), self.shape())), -1, 0)

    def support_conditions(self, value: Array) -> list[Array]:
        inside = [test.all(0) for test in support_conditions(self.base_dist, self._by_rank(value))]
        return [*inside, (value[..., 1:] >= value[..., :-1]).all(-1)]

    def log_prob(self, value: Array) -> Array:
        value = jnp.asarray(value, float)
        terms = log_terms(self.base_dist, self._by_rank(value)).sum(0) + math.lgamma(self.event_shape[0] + 1)
        return jnp.where(self.support_conditions(value)[-1], terms, -jnp.inf)

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        each = self.base_dist.expand(self.event_shape + sample_shape + self.batch_shape)
        return jnp.sort(jnp.moveaxis(variates.sample(key, each), 0, -1), axis=-1)

    def rough_moment(self, name: str) -> Array:
        """Means spread over about one sd on each side of the base's."""
        mean, variance = (Derived.rough_moment(self, each)[..., None] for each in ("mean", "variance"))
        places = np.linspace(-1, 1, self.event_shape[0] + 2)[1:-1]
        return mean + jnp.sqrt(variance) * places if name == "mean" else variance


def ZeroInflatedDistribution(
    base_dist: nd.Distribution, *, gate: Array = None, gate_logits: Array = None, validate_args: Any = None
) -> nd.Distribution:
    """Zero with probability `gate`, and otherwise a draw from `base_dist`. Unlike NumPyro's, that may be continuous."""
    if base_dist.is_discrete or (gate is None) == (gate_logits is None):
        return nd.ZeroInflatedDistribution(base_dist, gate=gate, gate_logits=gate_logits, validate_args=validate_args)
    if gate is None:
        label = nd.CategoricalLogits(side_by_side(real(gate_logits), 0.0))
    else:
        label = nd.CategoricalProbs(side_by_side(real(gate), 1 - real(gate)))
    return nd.MixtureGeneral(label, [nd.Delta(0.0), base_dist], support=with_zero(base_dist))


class ZeroOneInflatedBeta(nd.MixtureGeneral):  # type: ignore[misc]
    """A proportion that may be exactly 0 or 1, and otherwise has a Beta distribution. The parameters are brms's.

    Args:
        mean: The mean of the Beta part, between 0 and 1: brms's `mu`.
        concentration: The precision of the Beta part, which is the sum of its two shapes: brms's `phi`.
        zoi: The probability that the value is exactly 0 or 1.
        coi: The probability that it is 1, given that it is 0 or 1.

    Example:
        >>> round(float(dist.ZeroOneInflatedBeta(0.5, 4.0, zoi=0.2, coi=0.25).mean), 3)
        0.45
    """

    _plain_family = nd.MixtureGeneral  # a model sees the mixture, which every rule for point masses knows

    def __init__(self, mean: Array, concentration: Array, zoi: Array, coi: Array) -> None:
        mean, zoi, coi = real(mean), real(zoi), real(coi)
        label = nd.CategoricalProbs(side_by_side(zoi * (1 - coi), zoi * coi, 1 - zoi), validate_args=False)
        parts = [nd.Delta(0.0), nd.Delta(1.0), nd.Beta(mean * concentration, (1 - mean) * concentration)]
        super().__init__(label, parts, support=constraints.unit_interval, validate_args=False)

    def log_prob(self, value: Array) -> Array:
        return log_part(self, real(value))

    def cdf(self, value: Array) -> Array:
        return jnp.exp(log_cdf(self, value))

    @property
    def mean(self) -> Array:
        weights = self.mixing_distribution.probs
        return weights[..., 1] + weights[..., 2] * self.component_distributions[2].mean

    @property
    def variance(self) -> Array:
        weights, inner = self.mixing_distribution.probs, self.component_distributions[2]
        spread = inner.variance + (inner.mean - self.mean) ** 2
        return weights[..., 0] * self.mean**2 + weights[..., 1] * (1 - self.mean) ** 2 + weights[..., 2] * spread


def tilt(coefficients: Array, u: Array, xp: Any = jnp) -> Array:
    """The log density on [0, 1] that is a sum of orthonormal Legendre polynomials. `xp` is NumPy or `jax.numpy`."""

    def unnormalised(x: Array) -> Array:
        total, before, latest = 0.0, 1.0, x
        for j in range(1, coefficients.shape[-1] + 1):
            total = total + coefficients[..., j - 1] * (2 * j + 1) ** 0.5 * latest
            before, latest = latest, ((2 * j + 1) * x * latest - j * before) / (j + 1)
        return total

    at_nodes = unnormalised(_NODES.reshape(-1, *[1] * (coefficients.ndim - 1)))
    highest = at_nodes.max(axis=0)
    return unnormalised(2 * u - 1) - highest - xp.log(xp.tensordot(_WEIGHTS / 2, xp.exp(at_nodes - highest), 1))


class SmoothEmbedding(Distribution):  # type: ignore[misc]
    """Neyman's smooth alternative to a continuous distribution: its density times a smooth function of its cdf."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    pytree_data_fields = ("base_dist", "coefficients")

    def __init__(self, base: Distribution, coefficients: Array) -> None:
        self.base_dist, self.coefficients = base, jnp.asarray(coefficients)
        super().__init__(base.batch_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return support_of(self.base_dist)

    def _tilt(self, value: Array) -> Array:
        return tilt(self.coefficients, jnp.exp(log_cdf(self.base_dist, value)))

    def log_prob(self, value: Array) -> Array:
        return log_terms(self.base_dist, value) + self._tilt(value)

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        """By rejection from the base."""
        shape, stream = self.shape(sample_shape), RandomStream.from_key(key)
        ceiling = tilt(self.coefficients, jnp.linspace(0, 1, 1001)).max() + 0.01

        def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
            random = stream.at(state[0])
            value = draw(random, self.base_dist.expand(shape))
            is_taken = jnp.isnan(state[1]) & (jnp.log(random.uniform(shape)) < self._tilt(value) - ceiling)
            return state[0] + 1, jnp.where(is_taken, value, state[1])

        def is_waiting(state: tuple[Array, Array]) -> Array:
            return jnp.isnan(state[1]).any() & (state[0] < _MOST_TRIES)

        return lax.while_loop(is_waiting, attempt, (0, jnp.full(shape, jnp.nan)))[1]
