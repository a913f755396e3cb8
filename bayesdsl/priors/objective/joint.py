"""A prior that ties its elements together: worked out inside the sampler, and normalised by importance sampling."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

from bayesdsl.numerics.arrays import Array, HostArray, Shape
from bayesdsl.priors.objective.densities import Density
from bayesdsl.priors.objective.space import Space

_REACH = 30.0  # in stretched coordinates
_RADII = np.array([6.0, 9.0, 12.0])
_ROUNDS, _FEW, _MANY, _FREEDOM = 30, 2**11, 2**16, 3
_BLOCK = 256


def joint_prior(space: Space, log_density: Callable[[Array], Array]) -> Any:
    """`log_density` is a JAX function of one point of the box."""
    log = jax.jit(jnp.vectorize(log_density, signature="(k)->()"))

    def log_mass(u: HostArray) -> HostArray:
        blocks = np.pad(space.point(u), ((0, -len(u) % _BLOCK), (0, 0)), "edge").reshape(-1, _BLOCK, u.shape[1])
        logs = np.concatenate([log(block) for block in blocks])[: len(u)]
        logs += sum(side.log_slope(u[:, j]) for j, side in enumerate(space.ranges))
        return np.where(np.isfinite(logs) & (np.abs(u).max(1) < _REACH), logs, -np.inf)

    size = len(space.ranges)
    weighted = None if _escapes(log_mass, size) else _weighted_points(log_mass, size)
    if weighted is None:
        return Density(space, log, None).distribution()
    u, logs = weighted
    points, below = space.point(u.clip(-_REACH, _REACH)), np.cumsum(special.softmax(logs))
    log_total = float(special.logsumexp(logs) - np.log(len(logs)))

    def draw(key: Array, shape: Shape) -> Array:
        return jnp.asarray(points)[jnp.searchsorted(below[:-1], jax.random.uniform(key, shape))]

    return Density(space, lambda point: log(point) - log_total, draw).distribution()


def _escapes(log_mass: Callable[[HostArray], HostArray], size: int) -> bool:
    """Whether the mass fails to thin out along some axis or diagonal."""
    axes = np.r_[np.eye(size), -np.eye(size)]
    ways = np.array([*axes, *map(sum, itertools.combinations(axes, 2)), np.ones(size), -np.ones(size)])
    ways = ways[ways.any(1)]
    logs = log_mass((ways[:, None] * _RADII[:, None] + 0.1).reshape(-1, size)).reshape(len(ways), -1)
    return bool((np.isfinite(logs).all(1) & (np.diff(logs) > -0.1 * np.diff(_RADII)).all(1)).any())


def _weighted_points(log_mass: Callable[[HostArray], HostArray], size: int) -> tuple[HostArray, HostArray] | None:
    """Quasi-random points from a Student t that is fitted in rounds, and their log weights; None if no t will fit."""
    shares = stats.qmc.Sobol(size + 1, seed=0).random(_MANY) + 2.0**-31
    standard = special.ndtri(shares[:, 1:]) / np.sqrt(stats.chi2.ppf(shares[:, :1], _FREEDOM) / _FREEDOM)
    proposal = stats.multivariate_t(np.zeros(size), df=_FREEDOM).logpdf(standard)
    centre, root = np.zeros(size), np.eye(size)

    def weighed(count: int) -> tuple[HostArray, HostArray]:
        u = centre + standard[:count] @ root.T
        return u, log_mass(u) - proposal[:count] + np.log(root.diagonal()).sum()

    for _ in range(_ROUNDS):
        u, logs = weighed(_FEW)
        if np.isfinite(logs).sum() < 10 * size:
            root = root / 10
            continue
        is_settled = _effective(logs) > _FEW / 10
        while _effective(logs) < min(_FEW / 10, np.isfinite(logs).sum() / 2):  # a few points must not decide the fit
            logs = logs / 2
        weights = special.softmax(logs)
        centre, root = weights @ u, np.linalg.cholesky(np.cov(u.T, aweights=weights))
        if is_settled:
            break
    u, logs = weighed(_MANY)
    far = special.softmax(logs) @ (np.abs(u).max(1) > _REACH * 2 / 3)
    return (u, logs) if _effective(logs) > _MANY / 200 and far < 0.01 else None


def _effective(logs: HostArray) -> float:
    return float(1 / np.sum(special.softmax(logs) ** 2))
