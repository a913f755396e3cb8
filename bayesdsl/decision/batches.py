"""Monte Carlo error from batches of consecutive draws, which keep the autocorrelation within them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

BATCHES = 31


def _balanced_halves() -> NDArray[np.float64]:
    signs = np.ones((1, 1))
    while len(signs) <= BATCHES:
        signs = np.block([[signs, signs], [signs, -signs]])
    return 1 + signs[1:, 1:]


HALF_SAMPLES = _balanced_halves()
"""Weights (half sample, batch) of 0 or 2, from a Hadamard matrix.

A statistic varies over these half samples about as it would over fresh runs, and no random numbers are needed.
"""


def batch_of_each(count: int) -> NDArray[np.intp]:
    """The batch of each of `count` draws, with the chains laid end to end."""
    return np.arange(count) * BATCHES // count


def spread(by_half_sample: NDArray[Any]) -> NDArray[np.float64]:
    """The standard deviation over the first axis, with no square that could overflow."""
    deviations = by_half_sample - by_half_sample[0]
    return np.asarray(np.hypot.reduce(deviations - deviations.mean(axis=0)) / np.sqrt(len(deviations)))
