"""The mean of estimates given a statistic, from data sets at one value of the unknowns.

Each is called with values of the statistic. It returns which of them it covers, and for those the means and their
Monte Carlo errors, as (2, value, ...). `sources` numbers the values alike whose means come from the same data sets.
"""

import numpy as np
from scipy.spatial import KDTree

from bayesdsl.numerics.arrays import HostArray

_LEAST_HITS = 500
_RIM_SHARE = 1e-5
_NEIGHBOURS = 0.02
_REACH = 4
_MOST_CURVED = 6
_NUMBERS_AT_ONCE = 2**22


def keys_of(statistics: HostArray) -> HostArray:
    """One for each row, equal for rows that differ only by rounding."""
    fraction, power = np.frexp(statistics)
    rounded = np.ascontiguousarray(np.ldexp(np.round(fraction * 2.0**36), power - 36) + 0.0)
    return (rounded if rounded.shape[1] == 1 else rounded.view(f"V{rounded[0].nbytes}")).ravel()


class Grouped:
    """Over the data sets with the very same statistic: listed with their `chances`, or else simulated."""

    def __init__(
        self,
        statistics: HostArray,
        estimates: HostArray,
        chances: HostArray | None = None,
        is_rim: HostArray | bool = False,
    ) -> None:
        keys, group = np.unique(keys_of(statistics), return_inverse=True)
        weights = np.ones(len(group)) if chances is None else chances
        totals, columns = np.bincount(group, weights), estimates.reshape(len(group), -1)

        def means_of(columns: HostArray) -> HostArray:
            return np.column_stack([np.bincount(group, weights * each) / totals for each in columns.T])

        means = means_of(columns)
        if chances is None:
            is_sure, errors = totals >= _LEAST_HITS, np.sqrt(means_of((columns - means[group]) ** 2) / totals[:, None])
        else:
            is_sure, errors = np.bincount(group, chances * is_rim) <= _RIM_SHARE * totals, np.zeros(means.shape)
        self._keys = keys[is_sure]
        self._figures = np.stack([means, errors]).reshape(2, len(keys), *estimates.shape[1:])[:, is_sure]

    def __call__(self, values: HostArray) -> tuple[HostArray, HostArray]:
        keys = keys_of(values)
        is_covered = np.isin(keys, self._keys)
        return is_covered, self._figures[:, np.searchsorted(self._keys, keys[is_covered])]

    def sources(self, values: HostArray) -> HostArray:
        return np.arange(len(values))


class Smoothed:
    """By a polynomial fit to the nearest simulated data sets. It covers values about as crowded as the `anchor`."""

    def __init__(self, statistics: HostArray, estimates: HostArray, anchor: HostArray) -> None:
        spread = statistics.std(axis=0)
        self._scale, self._shape = np.where(spread > 0, spread, 1.0), estimates.shape[1:]
        self._tree, self._estimates = KDTree(statistics / self._scale), estimates.reshape(len(estimates), -1)
        self._count = int(_NEIGHBOURS * len(estimates))
        self._reach = _REACH ** (1 / len(anchor)) * self._tree.query(anchor / self._scale, [self._count])[0].item()

    def __call__(self, values: HostArray) -> tuple[HostArray, HostArray]:
        values = values / self._scale
        is_covered = self._tree.query_ball_point(values, self._reach, return_length=True) >= self._count
        near, numbers = values[is_covered], self._count * (values.shape[1] ** 2 + self._estimates.shape[1])
        size = max(_NUMBERS_AT_ONCE // numbers, 1)
        parts = [self._fitted(near[first : first + size]) for first in range(0, len(near), size)]
        return is_covered, np.concatenate([np.empty((2, 0, *self._shape)), *parts], axis=1)

    def sources(self, values: HostArray) -> HostArray:
        """The nearest of a few centres, whose cells hold about as many data sets as one fit uses."""
        return np.asarray(KDTree(self._tree.data[: round(1 / _NEIGHBOURS)]).query(values / self._scale)[1])

    def _fitted(self, values: HostArray) -> HostArray:
        rows = self._tree.query(values, self._count)[1]
        offsets, estimates = self._tree.data[rows] - values[:, None], self._estimates[rows]
        design = np.concatenate([np.ones((*rows.shape, 1)), offsets / (self._reach or 1.0)], axis=2)
        if 1 < values.shape[1] <= _MOST_CURVED:  # the neighbours then reach far enough for a plane to be biased
            first, second = np.triu_indices(design.shape[2])
            design = design[..., first] * design[..., second]
        inverse = np.linalg.pinv(design.mT @ design, hermitian=True)
        lines = inverse @ (design.mT @ estimates)
        errors = np.sqrt(((estimates - design @ lines) ** 2).mean(axis=1) * inverse[:, 0, :1])
        return np.stack([lines[:, 0], errors]).reshape(2, len(values), *self._shape)
