"""A density that can be drawn from, fitted to posterior draws."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import gammaln, logsumexp

from bayesdsl.comparison.marginal import Points
from bayesdsl.decision.sets.mixture import growing_mixtures
from bayesdsl.numerics.arrays import HostArray

_FREEDOMS = (500.0, 12.0, 4.0)
_SHRINKAGES = (1e-9, 0.03, 0.1, 0.3, 0.6)
_WIDEST_MIXTURE = 15
_MIXTURES = 5  # each with about twice the components of the last
_MOST_MIXED_POINTS = 4000
_WIDEST_DENSE = 2000


@dataclass(frozen=True)
class Students:
    """A mixture of Student t densities."""

    weights: HostArray
    means: HostArray
    roots: HostArray
    """The Cholesky factor of each scatter matrix, or its diagonal alone."""
    freedom: float

    def log_density(self, x: HostArray) -> HostArray:
        size, half, logs = x.shape[1], self.freedom / 2, []
        for weight, mean, root in zip(self.weights, self.means, self.roots, strict=True):
            white = (x - mean) / root if root.ndim == 1 else solve_triangular(root, (x - mean).T, lower=True).T
            log_volume = np.log(root if root.ndim == 1 else np.diag(root)).sum()
            logs.append(
                np.log(weight) - log_volume - (half + size / 2) * np.log1p((white**2).sum(axis=1) / self.freedom)
            )
        return np.asarray(
            logsumexp(logs, axis=0) + gammaln(half + size / 2) - gammaln(half) - size / 2 * np.log(np.pi * self.freedom)
        )

    def sample(self, count: int, rng: np.random.Generator) -> HostArray:
        x = rng.normal(size=(count, self.means.shape[1])) / np.sqrt(
            rng.chisquare(self.freedom, (count, 1)) / self.freedom
        )
        component = rng.choice(len(self.weights), count, p=self.weights)
        for k, root in enumerate(self.roots):
            x[component == k] = self.means[k] + (
                x[component == k] * root if root.ndim == 1 else x[component == k] @ root.T
            )
        return x


@dataclass(frozen=True)
class Proposal:
    """The labels are independent of each other and of the reals."""

    reals: Students
    lowest: HostArray
    chances: HostArray
    """As (label, value above its lowest)."""

    @classmethod
    def fitted(cls, points: Points, ranges: HostArray, *, covers: bool) -> "Proposal":
        """`ranges` bounds each label. With `covers`, the tails are heavy enough for importance sampling."""
        split = 3 * len(points) // 4
        scores = [np.mean(each.log_density(points.reals[split:])) for each in _candidates(points.reals[:split])]
        finals = list(itertools.islice(_candidates(points.reals), int(np.nanargmax(scores)) + 1))
        reals = replace(finals[-1], freedom=_FREEDOMS[-1]) if covers else finals[-1]
        spread = np.ptp(points.labels, axis=0) + 2
        lowest = np.maximum(points.labels.min(axis=0) - spread, ranges[0]).astype(np.int64)
        widths = np.minimum(points.labels.max(axis=0) + spread, ranges[1]).astype(np.int64) - lowest + 1
        chances = (np.arange(widths.max(initial=1)) < widths[:, None]) / widths[:, None]
        np.add.at(chances, (np.arange(len(lowest)), points.labels - lowest), 1)
        return cls(reals, lowest, chances / chances.sum(axis=1, keepdims=True))

    def log_density(self, points: Points) -> HostArray:
        places = points.labels - self.lowest
        inside = (places >= 0) & (places < self.chances.shape[1])
        chances = np.where(inside, self.chances[np.arange(len(self.lowest)), np.where(inside, places, 0)], 0)
        return np.asarray(self.reals.log_density(points.reals) + np.log(chances).sum(axis=1))

    def sample(self, count: int, rng: np.random.Generator) -> Points:
        labels = [rng.choice(len(each), count, p=each) for each in self.chances]
        return Points(self.reals.sample(count, rng), self.lowest + np.array(labels, np.int64).reshape(-1, count).T)


def _candidates(x: HostArray) -> Iterator[Students]:
    """From the simplest on, always in one order."""
    one, mean, spread, size = np.ones(1), x.mean(axis=0), x.std(axis=0) + 1e-300, x.shape[1]
    white = (x - mean) / spread
    roots = [spread]
    if 1 < size <= _WIDEST_DENSE:
        correlation = white.T @ white / len(x)
        roots += [
            spread[:, None] * np.linalg.cholesky((1 - share) * correlation + share * np.eye(size))
            for share in _SHRINKAGES
        ]
    for root, freedom in itertools.product(roots, _FREEDOMS):
        yield Students(one, mean[None], root[None] * np.sqrt(1 - 2 / freedom), freedom)
    if 0 < size <= _WIDEST_MIXTURE:
        for each in itertools.islice(growing_mixtures(white[:: 1 + len(x) // _MOST_MIXED_POINTS]), _MIXTURES):
            scatters = each.scatters + 1e-10 * np.eye(size)
            yield Students(
                each.weights, mean + spread * each.means, spread[:, None] * np.linalg.cholesky(scatters), _FREEDOMS[1]
            )
