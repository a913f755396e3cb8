"""The multivariate Student's t on the host: its density, draws of it, and mixtures of it fitted by EM.

The fit is that of Peel and McLachlan (2000), with the degrees of freedom fixed.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy
from scipy.linalg.blas import dtrsm
from scipy.special import gammaln, ndtri

from bayesdsl.numerics.arrays import HostArray, Shape
from bayesdsl.numerics.batching import batches

_FITTED_DF = 12  # low enough that far points have little influence, and even, for `quasi_random_sample`
_MOST_COMPONENTS = 64
_EM_STEPS = 30
_CAUCHY_STEPS = 20
_POINTS_A_BATCH = 8192  # few enough to stay in the cache


def standard_log_density(z: HostArray, df: float) -> HostArray:
    """Of points on the last axis, for a mean of zero and the identity as the scatter matrix."""
    size = z.shape[-1]
    constant = gammaln((df + size) / 2) - gammaln(df / 2) - size / 2 * np.log(np.pi * df)
    return np.asarray(constant - (df + size) / 2 * np.log1p(np.einsum("...i,...i", z, z) / df))


def standard_sample(rng: np.random.Generator, shape: Shape, df: float) -> HostArray:
    """Draws of that density. The last axis holds the coordinates of one point."""
    return np.asarray(rng.normal(size=shape) / np.sqrt(rng.chisquare(df, (*shape[:-1], 1)) / df))


@dataclass(frozen=True, eq=False)
class StudentMixture:
    weights: HostArray
    means: HostArray
    choleskys: HostArray
    """The Cholesky factor of each component's scatter matrix, or its diagonal alone."""
    df: float

    def log_density(self, x: HostArray) -> HostArray:
        total, x = np.empty(len(x)), np.asfortranarray(x)
        for rows in batches(len(x), _POINTS_A_BATCH):
            logs = np.array([self._log_component(k, x[rows]) for k in range(len(self.weights))])
            largest = np.nan_to_num(logs.max(axis=0))
            total[rows] = largest + np.log(np.exp(logs - largest).sum(axis=0))
        return total

    def component_of(self, x: HostArray) -> HostArray:
        """The one that most probably gave each point."""
        return np.asarray(np.argmax([self._log_component(k, x) for k in range(len(self.weights))], axis=0))

    def sample(self, count: int, rng: np.random.Generator) -> HostArray:
        z = standard_sample(rng, (count, self.means.shape[1]), self.df)
        return self._unwhitened(z, rng.choice(len(self.weights), count, p=self.weights))

    def quasi_random_sample(self, count: int) -> HostArray:
        """The same on every call. `count` is a power of two, and `df` is even: its chi-square is a sum of logs."""
        size = self.means.shape[1]
        u = scipy.stats.qmc.Sobol(1 + size + int(self.df) // 2, scramble=False).random(count) + 0.5 / count
        z = ndtri(u[:, 1 : 1 + size]) / np.sqrt(-np.log(u[:, 1 + size :]).mean(axis=1, keepdims=True))
        return self._unwhitened(z, np.searchsorted(self.weights.cumsum()[:-1], u[:, 0]))

    def _log_component(self, k: int, x: HostArray) -> HostArray:
        offsets, cholesky = x - self.means[k], self.choleskys[k]
        if cholesky.ndim == 1:
            z, diagonal = offsets / cholesky, cholesky
        else:  # solving from the right runs along the points, and is quicker than SciPy's solve_triangular
            z, diagonal = dtrsm(1.0, cholesky, offsets, side=1, lower=1, trans_a=1), cholesky.diagonal()
        return np.asarray(np.log(self.weights[k]) - np.log(diagonal).sum() + standard_log_density(z, self.df))

    def _unwhitened(self, z: HostArray, component: HostArray) -> HostArray:
        for k, cholesky in enumerate(self.choleskys):
            own = z[component == k]
            z[component == k] = self.means[k] + (own * cholesky if cholesky.ndim == 1 else own @ cholesky.T)
        return z


def fit_cauchy(x: HostArray) -> tuple[HostArray, HostArray]:
    """The centre and the Cholesky factor of the scatter, with one degree of freedom: far points cannot sway them."""
    count, size = x.shape
    centre, cholesky = np.median(x, axis=0), np.eye(size)
    for _ in range(_CAUCHY_STEPS):
        z = np.linalg.solve(cholesky, (x - centre).T).T
        weights = (1 + size) / (1 + (z**2).sum(axis=1))
        centre = weights @ x / weights.sum()
        cholesky = cholesky @ np.linalg.cholesky((z.T * weights) @ z / count + 1e-12 * np.eye(size))
    return centre, cholesky


def growing_mixtures(z: HostArray) -> Iterator[StudentMixture]:
    """Fits to standardised points with about 1, 2, 4, ... components, for as long as each has points enough."""
    count, size = z.shape
    # With rows of 1, z and z z', both steps of EM are matrix products.
    rows = np.clip(z.T, -1e100, 1e100)
    moments, fewest = np.vstack([np.ones(count), rows, (rows[:, None] * rows).reshape(-1, count)]), 4 * (size + 1)
    mixture = StudentMixture(np.ones(1), np.zeros((1, size)), np.eye(size)[None], _FITTED_DF)
    for _ in range(_MOST_COMPONENTS.bit_length()):
        for _ in range(_EM_STEPS):
            mixture = _m_step(moments, *_e_step(mixture, moments), size, fewest)
        yield mixture
        large = mixture.weights * count > 4 * fewest
        if not large.any():
            return
        # Each large component is cut in two across its longest axis.
        axes = np.linalg.eigh((mixture.choleskys @ mixture.choleskys.mT)[large])[1][..., -1]
        beyond = axes @ z.T > (axes * mixture.means[large]).sum(axis=1, keepdims=True)
        shares, scales = _e_step(mixture, moments)
        halves = np.vstack([shares[~large], shares[large] * beyond, shares[large] * ~beyond])
        mixture = _m_step(moments, halves, np.vstack([scales[~large], scales[large], scales[large]]), size, fewest)


def _e_step(mixture: StudentMixture, moments: HostArray) -> tuple[HostArray, HostArray]:
    """By (component, point): the responsibility, and the expected latent precision up to a constant."""
    means, inverse = mixture.means, np.linalg.inv(mixture.choleskys)
    precision = inverse.mT @ inverse / mixture.df
    linear = np.einsum("cij,cj->ci", precision, means)
    form = np.column_stack([1 + (linear * means).sum(axis=1), -2 * linear, precision.reshape(len(means), -1)])
    scales = 1 / np.maximum(form @ moments, 1)
    shares = (mixture.weights * np.linalg.det(inverse))[:, None] * scales ** ((mixture.df + means.shape[1]) / 2)
    shares /= shares.sum(axis=0) + 1e-300
    return shares, scales


def _m_step(moments: HostArray, shares: HostArray, scales: HostArray, size: int, fewest: int) -> StudentMixture:
    """A component with fewer than `fewest` points is dropped."""
    counts = shares.sum(axis=1)
    kept = counts >= min(fewest, counts.max())
    sums = ((shares * scales) @ moments.T)[kept]
    means, squares = sums[:, 1 : 1 + size] / sums[:, :1], (sums[:, 1 + size :] / sums[:, :1]).reshape(-1, size, size)
    scatters = squares - means[:, :, None] * means[:, None]
    # A component that has shrunk onto copies of one point is singular, or after rounding even negative.
    jitter = 1e-14 * np.trace(squares, axis1=1, axis2=2) + 1e-30 - np.minimum(np.linalg.eigvalsh(scatters)[:, 0], 0)
    choleskys = np.linalg.cholesky(scatters + jitter[:, None, None] * np.eye(size))
    return StudentMixture(counts[kept] / counts[kept].sum(), means, choleskys, _FITTED_DF)
