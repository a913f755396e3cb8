"""Draws at the start of a chain that were still burn-in.

Ranks hide how far off such draws are, so a long run passes R-hat while they still spoil its means and variances.
"""

import numpy as np

from bayesdsl.numerics.arrays import HostArray

_SHORTEST = 5  # a chain may begin with a few draws far in a tail by chance
_MARGIN = 0.15  # of the range of the later draws, which puts a Normal's limit at about 5.5 sd
_FEWEST_VALUES = 5  # of an integer: a rare label is no outlier
_FEWEST_LATER_DRAWS = 100


def burn_in(draws: HostArray) -> int:
    """For how many draws some chain stays, from its start, far outside the range of the second half of all chains."""
    chains, length = draws.shape[:2]
    flat = draws.reshape(chains, length, -1)
    later = flat[:, length // 2 :]
    if length < 2 * _SHORTEST or chains * later.shape[1] < _FEWEST_LATER_DRAWS or draws.dtype == bool:
        return 0
    low, high, first = later.min(axis=(0, 1)), later.max(axis=(0, 1)), flat[:, :_SHORTEST]
    is_suspect = ((first < low) | (first > high)).all(axis=1).any(axis=0)
    longest = 0
    for k in np.flatnonzero(is_suspect & (high - low > (0 if draws.dtype.kind == "f" else _FEWEST_VALUES))):
        lower, median, upper = np.quantile(later[..., k], [0.25, 0.5, 0.75])
        # On this scale heavy tails are light.
        series, least, most = (
            np.arcsinh((each - median) / (upper - lower or high[k] - low[k]))
            for each in (flat[..., k], low[k], high[k])
        )
        is_far = np.abs(series - (least + most) / 2) > (0.5 + _MARGIN) * (most - least)
        is_outside = (series < least) | (series > most)
        longest = max(longest, int(is_outside.argmin(axis=1)[is_far[:, :_SHORTEST].all(axis=1)].max(initial=0)))
    return longest
