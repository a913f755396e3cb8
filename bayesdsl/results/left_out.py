"""The density of each row when it is left out, by Pareto-smoothed importance sampling (Vehtari and others, 2024).

Only the largest importance ratios of a row are smoothed, and of the others only the sum matters. So the draws pass
through in batches, and no table of all draws and rows is ever made.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from bayesdsl.numerics.arrays import HostArray
from bayesdsl.numerics.batching import batch_size, batches
from bayesdsl.results.pareto import smoothed_tail

_NUMBERS_IN_CACHE = 2**17


class LeftOut(NamedTuple):
    """By row."""

    smoothed: HostArray
    """The log density given the other rows."""
    unsmoothed: HostArray
    """The same from the raw weights, which has more variance and less bias."""
    k: HostArray
    share: HostArray
    """The largest normalised weight."""
    fitted: HostArray
    """The log density given all the rows."""


def numbers_a_row(draws: int) -> int:
    """That are held at once: the tail, the ratio below it, and as many new ones."""
    return 2 * (1 + int(min(draws / 5, 3 * math.sqrt(draws))))


def left_out_densities(terms: Iterable[HostArray], draws: int, rows: int) -> LeftOut:
    """From batches (draw, row) of log likelihoods."""
    held, size = np.full((numbers_a_row(draws), rows), -np.inf), numbers_a_row(draws) // 2
    blocks = list(batches(rows, batch_size(len(held), rows, _NUMBERS_IN_CACHE)))
    (others, fitted), filled = np.full((2, rows), -np.inf), 0

    def sift(count: int) -> None:
        """After `count` new draws, the largest log ratios go in the second half of `held`, and the rest into a sum."""
        for block in blocks:
            if count:
                fitted[block] = np.logaddexp(fitted[block], logsumexp(-held[:count, block], axis=0))
            ordered = np.sort(held[:, block].T, axis=1)
            others[block] = np.logaddexp(others[block], logsumexp(ordered[:, :size], axis=1))
            held[:size, block], held[size:, block] = -np.inf, ordered[:, size:].T

    densities, raw, k = np.empty((3, rows))
    with np.errstate(all="ignore"):
        for of_a_draw in (each for batch in terms for each in batch):
            held[filled], filled = -of_a_draw, (filled + 1) % size
            if not filled:
                sift(size)
        sift(filled)
        for block in blocks:
            largest = held[-1, block]
            ratios = np.ascontiguousarray((held[size:, block] - largest).T)
            weights, k[block] = smoothed_tail(ratios)
            # A weight that was not smoothed cancels its likelihood.
            weighted = np.logaddexp(np.log(draws - size), logsumexp(weights - ratios, axis=1))
            densities[block] = weighted - np.logaddexp(others[block], largest + logsumexp(weights, axis=1))
            total = np.logaddexp(others[block], largest + logsumexp(ratios, axis=1))
            # The log of a mean is too low by half its relative variance. The weights below the tail count as equal.
            squares = np.exp(2 * (ratios + (largest - total)[:, None])).sum(axis=1)
            squares += np.exp(2 * (others[block] - total)) / (draws - size)
            raw[block] = np.log(draws) - total - (squares - 1 / draws) / 2
        return LeftOut(densities, raw, k, np.exp(held[-1] + densities) / draws, fitted - np.log(draws))
