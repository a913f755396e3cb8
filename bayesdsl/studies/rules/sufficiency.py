"""A statistic is sufficient when likelihood ratios depend on the data only through it."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from scipy.spatial import KDTree
from scipy.stats import rankdata

from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.studies.design import Design
from bayesdsl.studies.rules.conditional_means import keys_of
from bayesdsl.studies.rules.functions import ByRow, Data, as_table, in_words, rows_of
from bayesdsl.studies.rules.lattice import PILOT, Density

_POINTS, _SLOPES = 3, 8
_TOLERANCE = 1e-6
_MOST_DIMENSIONS = 2  # in which few data sets lie along an edge
_MEND = "Its conditional mean would depend on the unknowns, and so be no estimator. Add what is missing to it."

Statistic = Callable[[Mapping[str, Array]], Array]


def require_sufficient(design: Design, density: Density, statistic: Statistic, plausible: Data, seed: int) -> None:
    """Refuses a statistic that is seen not to be. To pass is no proof."""
    if not plausible:
        raise ModelError("The data depend on no unknown, so there is nothing to estimate. Declare one with bd.sample.")
    rng, count, by_row = np.random.default_rng(seed), len(next(iter(plausible.values()))), ByRow(statistic)

    def log_ratio(data: Data, point: Data, other: Data) -> Array:
        return density.of_one({**data, **other}) - density.of_one({**data, **point})

    slopes_of = jax.jit(
        jax.vmap(lambda data, *pair: (jax.grad(log_ratio)(data, *pair), jax.jacrev(statistic)(data)), (0, None, None))
    )
    for _ in range(_POINTS):
        point, other = (rows_of(plausible, row) for row in rng.integers(count, size=2))
        data = design.simulated(point, PILOT, seed, design.outcomes)
        moved = {name: _nudged(design, name, each, rng) for name, each in point.items()}
        for rival in (other, moved):
            statistics, ratios = by_row(data), density(data, rival) - density(data, point)
            _compare_ties(data, statistics, ratios)
            _compare_supports(statistics, ratios > -np.inf)
            with contextlib.suppress(
                TypeError
            ):  # whole numbers have no slope, nor has a function that JAX cannot trace
                _compare_slopes(*slopes_of(rows_of(data, slice(_SLOPES)), point, rival))


def _nudged(design: Design, name: str, value: HostArray, rng: np.random.Generator) -> HostArray:
    support = design.statements.sites[name].support
    if support.is_discrete or support.joint is not None:
        return value
    return np.asarray(np.where(value == 0, 1.0, value) * rng.uniform(0.7, 0.95, value.shape))


def _compare_ties(data: Data, statistics: HostArray, ratios: HostArray) -> None:
    _, first, group = np.unique(keys_of(statistics), return_index=True, return_inverse=True)
    differs = ~np.isclose(ratios, ratios[first[group]], _TOLERANCE, _TOLERANCE, equal_nan=True)
    if differs.any():
        row = int(differs.argmax())
        raise ModelError(
            f"The statistic is not sufficient: it is {statistics[row]} both for {in_words(data, row)} and for "
            f"{in_words(data, first[group[row]])}, whose likelihoods are not proportional. {_MEND}"
        )


def _compare_supports(statistics: HostArray, is_possible: HostArray) -> None:
    """The statistic must tell which data a rival value rules out. So neighbours agree on that, but along an edge."""
    fewer = min(is_possible.sum(), (~is_possible).sum())
    if statistics.shape[1] > _MOST_DIMENSIONS or fewer < len(is_possible) / 10 or np.isnan(statistics).any():
        return
    ranks = rankdata(statistics, axis=0)
    nearest = KDTree(ranks).query(ranks, [2])[1][:, 0]
    if (is_possible != is_possible[nearest]).sum() > fewer / 2:
        raise ModelError(
            f"The statistic is not sufficient: it does not tell which values of the unknowns the data rule out. {_MEND}"
        )


def _compare_slopes(of_ratio: Any, of_statistic: Any) -> None:
    """Along any change of the data that keeps the statistic, the ratio must stay as it is."""
    for row, slope in enumerate(as_table(of_ratio)):
        directions = as_table(rows_of(of_statistic, row)).T
        if np.isfinite(slope).all() and np.isfinite(directions).all():
            directions = directions / np.maximum(np.linalg.norm(directions, axis=0), 1e-300)
            rest = slope - directions @ np.linalg.lstsq(directions, slope)[0]
            if np.linalg.norm(rest) > _TOLERANCE * np.linalg.norm(slope):
                raise ModelError(
                    "The statistic is not sufficient: likelihood ratios change with the data while it stays the same. "
                    f"{_MEND}"
                )
