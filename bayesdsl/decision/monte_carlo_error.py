"""Monte Carlo errors of statistics that are not means.

Most come from balanced half samples (McCarthy, 1969) of batches of consecutive draws, which keep the autocorrelation
within them.
"""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import hadamard

from bayesdsl.results.diagnostics import mcse_quantile

BATCHES = 31

HALF_SAMPLES = 1 + hadamard(BATCHES + 1, float)[1:, 1:]
"""Weights (half sample, batch) of 0 or 2.

A statistic varies over these half samples about as it would over fresh runs, and no random numbers are needed.
"""

PAIRED_HALVES = np.concatenate([HALF_SAMPLES, 2 - HALF_SAMPLES])
"""The half samples, and then the other half of each."""

Method = Literal["linear", "inverted_cdf", "averaged_inverted_cdf"]


def batch_of_each(count: int) -> NDArray[np.intp]:
    """The batch of each of `count` draws, with the chains laid end to end."""
    return np.arange(count) * BATCHES // count


def spread(by_half_sample: NDArray[Any]) -> NDArray[np.float64]:
    """The standard deviation over the first axis, with no square that could overflow."""
    deviations = by_half_sample - by_half_sample[0]
    return np.asarray(np.hypot.reduce(deviations - deviations.mean(axis=0)) / np.sqrt(len(deviations)))


def spread_of_average(by_paired_half: NDArray[Any]) -> NDArray[np.float64]:
    """The standard error of a statistic's average over `PAIRED_HALVES`, which run along the first axis.

    Averaging removes the roughness of a statistic such as the place of a minimum. What is left shows as opposite halves
    erring in opposite directions: its variance is minus their covariance. That estimate is noisy, so it has a floor.
    """
    first, second = np.split(by_paired_half - by_paired_half[0], 2)
    whole, shared = spread(by_paired_half), spread(first / 2 + second / 2)
    return np.asarray(whole * np.sqrt(np.maximum(1 - 2 * (shared / np.where(whole > 0, whole, 1)) ** 2, 0.2)))


def quantile(values: NDArray[Any], prob: float, method: Method) -> tuple[NDArray[Any], NDArray[Any]]:
    """The `prob` quantile of each element of (chain, draw, ...), and its Monte Carlo error."""
    value = np.quantile(values.astype(np.float64, copy=False), prob, axis=(0, 1), method=method)
    return value, zero_if_certain(mcse_quantile(values, prob), values)


def zero_if_certain(mcse: NDArray[Any], values: NDArray[Any]) -> NDArray[Any]:
    """A constant has no effective sample size, but it has no error either. One draw alone does not show a constant."""
    certain = (values == values[0, 0]).all(axis=(0, 1)) & (values.shape[1] > 1)
    return np.where(certain, 0.0, mcse)
