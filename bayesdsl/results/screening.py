"""Which of thousands of scalars may be the worst, found in a fraction of the time that ranking their draws takes.

Each draw is reduced to the side that it lies on of four quantiles, which keeps most of what its rank tells. R-hat and
the ESS of those rough scores pick the suspects, and only these are diagnosed in full.
"""

import math

import numpy as np

from bayesdsl.numerics.arrays import HostArray
from bayesdsl.results.indicators import Indicators

_QUANTILES = np.array([0.05, 0.27, 0.73, 0.95])
_SCORE_STEPS = np.array([[1.0, 1.0, 1.0, 1.0], [-1.0, -1.3, 1.3, 1.0], [1.0, 0, 0, 0], [0, 0, 0, 1.0]])[:, :, None]
"""At each quantile: for the ranks, for their distance from the middle, and for the two tails."""
_DRAWS_FOR_QUANTILES = 500
_LAGS = 6  # what is correlated for longer also shows in R-hat, and in the spread of the half chains' means
_SHARE = 0.015
"""Of the scalars, for each of the three figures."""
_FEWEST = 2


def suspects(draws: HostArray) -> HostArray:
    """Whether each scalar of (chain, draw, scalar) is among the worst in some figure, or cannot be told."""
    chains, length, scalars = draws.shape
    some = draws[:, :: math.ceil(chains * length / _DRAWS_FOR_QUANTILES)].reshape(-1, scalars)
    ordered = np.ascontiguousarray(some.T)
    ordered.sort(axis=1)
    cuts = np.ascontiguousarray(ordered[:, (len(some) * _QUANTILES).astype(int)].T)
    indicators = Indicators(draws, cuts, _LAGS)
    bulk, folded, lower, upper = map(indicators.weighted, _SCORE_STEPS)
    sizes = [-each.effective_size(is_rough=True) for each in (bulk, lower, upper)]
    badness = np.array([sizes[0], np.maximum(*sizes[1:]), np.maximum(bulk.r_hat(), folded.r_hat())])
    is_suspect = np.isnan(badness).any(axis=0) | (cuts[1:] == cuts[:-1]).any(axis=0)
    badness[:, is_suspect] = -np.inf
    is_suspect[np.argsort(badness, axis=1)[:, -max(math.ceil(_SHARE * scalars), _FEWEST) :]] = True
    return np.asarray(is_suspect)
