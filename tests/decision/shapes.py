"""Distributions whose smallest sets are known, and chains that draw from them."""

from functools import cached_property

import numpy as np
from scipy import stats
from scipy.signal import lfilter


class Shape:
    """A mixture of SciPy distributions, given as (weight, distribution), whose 95% set has this many pieces."""

    def __init__(self, *parts, pieces=1):
        self.parts = parts if isinstance(parts[0], tuple) else ((1.0, parts[0]),)
        self.pieces = pieces

    def cdf(self, x):
        return sum(weight * part.cdf(x) for weight, part in self.parts)

    @cached_property
    def grid(self):
        levels = np.linspace(1e-7, 1 - 1e-7, 20_001)
        points = np.unique([part.ppf(levels) for _, part in self.parts])
        return points, self.cdf(points)

    def ppf(self, levels):
        points, cdf = self.grid
        return np.interp(levels, cdf, points)

    def draw(self, rng, count):
        return self.ppf(rng.random(count))

    def mass(self, region):
        return float(np.diff(self.cdf(np.array(region.intervals))).sum())

    def least_size(self, mass):
        """By brute force: the densest cells of a fine grid, until they hold `mass`."""
        widths, masses = np.diff(self.grid)
        order = np.argsort(-masses / widths)
        return np.interp(mass, masses[order].cumsum(), widths[order].cumsum())


def normals(*parts, pieces):
    return Shape(*[(weight, stats.norm(mean, sd)) for weight, mean, sd in parts], pieces=pieces)


SHAPES = {
    "normal": Shape(stats.norm()),
    "two modes": normals((0.5, -4, 1), (0.5, 4, 1), pieces=2),
    "exponential": Shape(stats.expon()),
    "arcsine": Shape(stats.beta(0.5, 0.5), pieces=2),
    "cauchy": Shape(stats.cauchy()),
    "log-normal": Shape(stats.lognorm(1.5)),
    "uniform": Shape(stats.uniform()),
    "pole at 0": Shape(stats.gamma(0.1)),
    "pareto": Shape(stats.pareto(1)),
    "heavier than cauchy": Shape(stats.t(0.5)),
    "narrow and wide modes": normals((0.3, 0, 0.01), (0.7, 20, 3), pieces=2),
    "spike on a slab": normals((0.5, 0, 0.01), (0.5, 0, 3), pieces=1),
    "shallow valley": normals((0.5, -1.5, 1), (0.5, 1.5, 1), pieces=1),
    "close modes": normals((0.5, -2.8, 1), (0.5, 2.8, 1), pieces=2),
    "small far mode": normals((0.97, 0, 1), (0.03, 50, 0.1), pieces=2),
    "low far mode": normals((0.98, 0, 1), (0.02, 30, 3), pieces=1),
    "five modes": normals(*[(0.2, 10 * k, 0.2 + 0.3 * k) for k in range(5)], pieces=5),
    "two plateaus": Shape((0.7, stats.uniform(0, 1)), (0.3, stats.uniform(3, 1)), pieces=2),
    "needle beside a mode": normals((0.95, 0, 1), (0.05, 3, 1e-4), pieces=2),
    "two poles": Shape((0.5, stats.gamma(0.3)), (0.5, stats.gamma(0.3, 5)), pieces=2),
    "twenty modes": normals(*[(0.05, 8 * k, 1) for k in range(20)], pieces=20),
    "cliffs on a heavy tail": Shape(
        (0.3, stats.cauchy(-24, 4)), (0.4, stats.expon(7, 0.01)), (0.3, stats.norm(0, 0.01)), pieces=3
    ),
    "plateau on a floor": Shape((0.96, stats.uniform(0, 1)), (0.04, stats.uniform(-20, 100))),
}


def autoregression(rng, rho, shape):
    """Stationary standard normal chains along the last axis."""
    noise = rng.normal(size=shape)
    noise[..., 1:] *= np.sqrt(1 - rho**2)
    return lfilter([1], [1, -rho], noise)


def random_walk(rng, step, shape):
    """Stationary Metropolis chains on a standard normal, along the last axis."""
    moves, thresholds = step * rng.normal(size=shape[::-1]), 2 * rng.exponential(size=shape[::-1])
    chains, current = np.empty(shape[::-1]), rng.normal(size=shape[-2::-1])
    for index, (move, threshold) in enumerate(zip(moves, thresholds, strict=True)):
        proposal = current + move
        current = chains[index] = np.where(proposal**2 - current**2 < threshold, proposal, current)
    return chains.T
