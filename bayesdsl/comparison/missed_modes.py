"""A search for posterior mass that the chains never visited, by many random walks from far away."""

from collections.abc import Callable

import numpy as np

from bayesdsl.numerics.arrays import HostArray

MOST_REALS = 15  # in more, a short random walk finds nothing
_STEPS = 150
_KEPT_EVERY = 10
_FARTHEST = 4.0  # in powers of ten of the posterior's spread
_NEGLIGIBLE = 12.0  # below the log density of a typical draw, besides one for each coordinate

Density = Callable[[HostArray], HostArray]


def find_missed_modes(
    density: Density, is_unvisited: Density, draws: HostArray, walkers: int, rng: np.random.Generator
) -> HostArray | None:
    """Points spread over whatever mass is unvisited, if there is any. All points are (point, coordinate)."""
    spread, some = draws.std(axis=0), draws[rng.integers(len(draws), size=walkers)]
    ends = _walk(density, _far_from(some, spread, rng), spread, rng)[-1]
    is_missed = is_unvisited(ends) & (density(ends) > np.median(density(some)) - _NEGLIGIBLE - len(spread))
    if not is_missed.any():
        return None
    starts = rng.choice(ends[is_missed], walkers)
    paths = _walk(lambda x: np.where(is_unvisited(x), density(x), -np.inf), starts, spread, rng)
    return rng.permutation(paths[_STEPS // 2 :: _KEPT_EVERY].reshape(-1, len(spread)))


def _far_from(draws: HostArray, spread: HostArray, rng: np.random.Generator) -> HostArray:
    """Equal shares of draws thrown outwards, mirrored, with some signs changed, and of points about the origin."""
    noise, reach = rng.normal(size=draws.shape), rng.uniform(size=(len(draws), 1))
    kinds = [draws + spread * noise * 10 ** (_FARTHEST * reach), -draws, draws * np.sign(noise), noise * 10**reach]
    return np.asarray(np.choose(np.arange(len(draws))[:, None] % len(kinds), kinds))


def _walk(density: Density, x: HostArray, spread: HostArray, rng: np.random.Generator) -> HostArray:
    """Metropolis, as (step, walker, coordinate). Each walker tunes its stride to accept about a quarter."""
    logs, strides, path = density(x), np.ones((len(x), 1)), []
    for _ in range(_STEPS):
        trial = x + strides * spread * rng.normal(size=x.shape)
        trial_logs = density(trial)
        is_taken = trial_logs > logs - rng.exponential(size=len(x))
        x, logs = np.where(is_taken[:, None], trial, x), np.where(is_taken, trial_logs, logs)
        strides *= np.where(is_taken, 1.5, 0.87)[:, None]
        path.append(x)
    return np.array(path)
