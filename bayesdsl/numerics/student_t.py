"""A mixture of Student t densities, grown by splitting its components and fitted by EM."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri
from scipy.stats import qmc

from bayesdsl.numerics.arrays import HostArray

_FREEDOM = 12  # even, so that a chi-squared variate is a sum of logs; low enough that far draws have little pull
_MOST_COMPONENTS = 64
_STEPS = 30
_CHUNK = 4096


@dataclass(frozen=True, eq=False)
class Mixture:
    weights: HostArray
    means: HostArray  # (component, k)
    scatters: HostArray  # (component, k, k)

    def log_density(self, z: HostArray) -> HostArray:
        logs = np.empty(len(z))
        for start in range(0, len(z), _CHUNK):
            logs[start : start + _CHUNK] = np.log(self.parts(_moments(z[start : start + _CHUNK]))[0].sum(axis=0))
        return logs

    def parts(self, moments: HostArray) -> tuple[HostArray, HostArray]:
        """By (component, point): the weighted density, and the point's weight in that component's fit."""
        k = self.means.shape[1]
        precision = np.linalg.inv(self.scatters) / _FREEDOM
        pull = np.einsum("cij,cj->ci", precision, self.means)
        form = np.column_stack([1 + (pull * self.means).sum(axis=1), -2 * pull, precision.reshape(-1, k * k)])
        nearness = 1 / np.maximum(form @ moments, 1)
        constant = math.gamma((_FREEDOM + k) / 2) / math.gamma(_FREEDOM / 2) / (_FREEDOM * math.pi) ** (k / 2)
        peaks = constant * self.weights / np.sqrt(np.linalg.det(self.scatters))
        return peaks[:, None] * nearness ** ((_FREEDOM + k) / 2), nearness * (1 + k / _FREEDOM)

    def even_sample(self, count: int) -> HostArray:
        """A quasi-random sample, the same on every call. `count` is a power of two."""
        k = self.means.shape[1]
        u = qmc.Sobol(1 + k + _FREEDOM // 2, scramble=False).random(count) + 0.5 / count
        component = np.searchsorted(self.weights.cumsum()[:-1], u[:, 0])
        noise = ndtri(u[:, 1 : 1 + k]) / np.sqrt(-np.log(u[:, 1 + k :]).mean(axis=1, keepdims=True))
        return np.asarray(
            self.means[component] + np.einsum("nij,nj->ni", np.linalg.cholesky(self.scatters)[component], noise)
        )


def growing_mixtures(z: HostArray) -> Iterator[Mixture]:
    """Fits to the points `z` with about 1, 2, 4, ... components, for as long as the points can bear them."""
    count, k = z.shape
    moments, fewest = _moments(z), 4 * (k + 1)
    mixture = Mixture(np.ones(1), np.zeros((1, k)), np.eye(k)[None])
    for _ in range(_MOST_COMPONENTS.bit_length()):
        for _ in range(_STEPS):
            mixture = _fitted(moments, *_shares(mixture, moments), k, fewest)
        yield mixture
        large = mixture.weights * count > 4 * fewest
        if not large.any():
            return
        axes = np.linalg.eigh(mixture.scatters[large])[1][..., -1]
        beyond = axes @ z.T > (axes * mixture.means[large]).sum(axis=1, keepdims=True)
        shares, pulls = _shares(mixture, moments)
        halves = np.vstack([shares[~large], shares[large] * beyond, shares[large] * ~beyond])
        mixture = _fitted(moments, halves, np.vstack([pulls[~large], pulls[large], pulls[large]]), k, fewest)


def _moments(z: HostArray) -> HostArray:
    """Rows of 1, z and z z', in which both steps of EM are matrix products."""
    rows = np.clip(z.T, -1e100, 1e100)
    return np.vstack([np.ones(len(z)), rows, (rows[:, None] * rows).reshape(-1, len(z))])


def _shares(mixture: Mixture, moments: HostArray) -> tuple[HostArray, HostArray]:
    parts, pulls = mixture.parts(moments)
    parts /= parts.sum(axis=0) + 1e-300
    return parts, pulls


def _fitted(moments: HostArray, shares: HostArray, pulls: HostArray, k: int, fewest: int) -> Mixture:
    counts = shares.sum(axis=1)
    kept = counts >= min(fewest, counts.max())
    sums = ((shares * pulls) @ moments.T)[kept]
    means, squares = sums[:, 1 : 1 + k] / sums[:, :1], (sums[:, 1 + k :] / sums[:, :1]).reshape(-1, k, k)
    rounding = 1e-14 * np.trace(squares, axis1=1, axis2=2)[:, None, None] * np.eye(k)
    return Mixture(counts[kept] / counts[kept].sum(), means, squares - means[:, :, None] * means[:, None] + rounding)
