"""A prior that is a product of one factor for each side of the box. A standard family keeps its exact steps."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from numpyro.distributions import constraints

from bayesdsl.dist.improper import Flat, ImproperPrior, LogFlat, PowerLaw
from bayesdsl.numerics.arrays import Array, HostArray, Shape
from bayesdsl.priors.objective.curves import Samples, Spline
from bayesdsl.priors.objective.densities import Density
from bayesdsl.priors.objective.metric import Metric
from bayesdsl.priors.objective.space import Range, Space


def product_prior(metric: Metric, log_density: Callable[[HostArray], float]) -> Any:
    space, base = metric.space, metric.base
    factors, powers = [], []
    for j, side in enumerate(space.ranges):

        def along(x: float, j: int = j) -> float:
            return log_density(np.where(np.arange(len(base)) == j, x, base))

        samples = Samples(along, side, 30 if metric.is_cheap else 12, base[j])
        if not metric.is_simulated:
            samples.extend()
        powers.append(samples.powers(metric.tolerance))
        standard = None if powers[-1] is None else _standard(side, powers[-1])
        factors.append(standard or _tabulated(Spline(samples, 0.02 if metric.is_simulated else metric.tolerance)))
    if not space.shape:
        return factors[0]
    if space.is_box and powers[0] is not None and len(set(space.ranges)) == 1 and powers == powers[:1] * len(powers):
        return factors[0].expand(space.shape).to_event(1)
    if space.is_simplex and all(type(factor) is nd.Beta for factor in factors):
        own, rest = np.array(powers).T + 1
        if np.allclose(rest[:-1], (own + rest)[1:]):
            return nd.Dirichlet(np.append(own, rest[-1])[np.argsort(space.order)])
    return _product(space, factors)


def _standard(side: Range, powers: list[float]) -> Any:
    if not any(powers):
        return Flat(_constraint(side))
    if (side.low, side.high) == (0, np.inf):
        return LogFlat() if powers == [-1] else PowerLaw(powers[0])
    if (side.low, side.high) == (0, 1) and min(powers) > -1:
        return nd.Beta(powers[0] + 1, powers[1] + 1)
    return None


def _constraint(side: Range) -> Any:
    if len(side.ends) == 1:
        return constraints.greater_than(side.low) if side.low in side.ends else constraints.less_than(side.high)
    return constraints.interval(side.low, side.high) if side.ends else constraints.real


def _tabulated(spline: Spline) -> Any:
    space = Space(_constraint(spline.side), (), [spline.side], (0,))
    mass = spline.mass()
    if mass is None:
        return Density(space, lambda point: spline(point[..., 0]), None).distribution()
    u, below, log_total = mass

    def draw(key: Array, shape: Shape) -> Array:
        return spline.side.at(jnp.interp(jax.random.uniform(key, (*shape, 1)), below, u))

    return Density(space, lambda point: spline(point[..., 0]) - log_total, draw).distribution()


def _product(space: Space, factors: list[Any]) -> Any:
    def log(point: Array) -> Array:
        return sum(factor.log_prob(point[..., j]) for j, factor in enumerate(factors))

    def draw(key: Array, shape: Shape) -> Array:
        keys = jax.random.split(key, len(factors))
        return jnp.stack([factor.sample(own, shape) for factor, own in zip(factors, keys, strict=True)], -1)

    is_improper = any(isinstance(factor, ImproperPrior) for factor in factors)
    return Density(space, log, None if is_improper else draw).distribution()
