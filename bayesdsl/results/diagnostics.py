"""Convergence diagnostics and Monte Carlo errors (Vehtari, Gelman, Simpson, Carpenter and Bürkner, 2021).

Every function takes draws of shape (chain, draw, ...) and returns arrays of the trailing shape. A statistic that is
undefined (a constant scalar, NaN draws, fewer than 4 draws a half chain) is NaN, without a warning. Many chains are
judged as in `nested_rhat.py`, at any length.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import betaincinv, ndtr

from bayesdsl.errors import ModelError
from bayesdsl.numerics.batching import batch_size, batches
from bayesdsl.results.nested_rhat import GroupedChains, are_many
from bayesdsl.results.split_chains import DRAWS_IN_CACHE, SplitChains, rank_rows, score_table

_FEWEST_DRAWS = 8  # a chain


@dataclass(frozen=True, eq=False)
class Diagnostics:
    """One entry a scalar."""

    ess_bulk: NDArray[np.float64]
    """Effective sample size of the normal scores of the ranks."""
    ess_tail: NDArray[np.float64]
    """The smaller effective sample size of the 5% and 95% quantiles, of those that are defined."""
    r_hat: NDArray[np.float64]
    """The larger split or nested R-hat of the ranks and the folded ranks, of those that are defined."""
    drift: NDArray[np.float64]
    """For many chains, the z-score of their common change in place or spread; else 0."""
    agreement: NDArray[np.float64]
    """For many chains, the chance that sound groups would differ as much; else 0."""


def diagnose(draws: ArrayLike) -> Diagnostics:
    """Bulk and tail effective sample sizes and rank-normalised split R-hat."""
    array = _as_chains(draws)
    chains, length, *shape = array.shape
    ess_bulk, ess_tail, r_hat = np.full((3, prod(shape)), np.nan)
    drift, agreement = np.zeros((2, prod(shape)))
    table = score_table(chains * (length if are_many(chains) else length - length % 2))
    for columns, chunk in _chunks(array):
        varies = chunk.min(axis=(1, 2)) < chunk.max(axis=(1, 2))  # false for NaN too
        if can_be_judged(chains, length) and varies.any():
            live = columns[varies]
            figures = _rank_diagnostics(chunk[varies], table)
            ess_bulk[live], ess_tail[live], r_hat[live], drift[live], agreement[live] = figures
    return Diagnostics(*(each.reshape(shape) for each in (ess_bulk, ess_tail, r_hat, drift, agreement)))


def can_be_judged(chains: int, length: int) -> bool:
    return length >= (1 if are_many(chains) else _FEWEST_DRAWS)


def effective_size(draws: ArrayLike) -> NDArray[np.float64]:
    """The split-chain effective sample size of the mean, without ranks."""
    array = _as_chains(draws)
    size = np.full(prod(array.shape[2:]), np.nan)
    for columns, chunk in _chunks(array):
        size[columns] = _effective_size(_standardise(chunk)[0])
    return size.reshape(array.shape[2:])


def mcse_mean(draws: ArrayLike) -> NDArray[np.float64]:
    """The Monte Carlo standard error of the mean."""
    array = _as_chains(draws)
    error = np.full(prod(array.shape[2:]), np.nan)
    if can_be_judged(*array.shape[:2]):
        for columns, chunk in _chunks(array):
            scaled, unit = _standardise(chunk)
            error[columns] = unit * scaled.std(axis=(1, 2), ddof=1) / np.sqrt(_effective_size(scaled))
    return error.reshape(array.shape[2:])


def mcse_quantile(draws: ArrayLike, prob: float) -> NDArray[np.float64]:
    """The Monte Carlo standard error of the `prob` quantile: half the width of its 68% interval of sorted draws."""
    if not 0 < prob < 1:
        raise ModelError(f"prob must lie strictly between 0 and 1, and is {prob!r}. For the median, give 0.5.")
    array = _as_chains(draws)
    error = np.full(prod(array.shape[2:]), np.nan)
    for columns, chunk in _chunks(array):
        ordered = np.sort(chunk.reshape(len(chunk), -1), axis=1)
        total = ordered.shape[1]
        cut = ordered[:, int(prob * (total - 1)), None, None]
        # Where the quantile is the largest value, "at most" is constant but "below" is not.
        below = np.where(cut == ordered[:, -1, None, None], chunk < cut, chunk <= cut)
        size = _effective_size(below.astype(np.float32))
        live = np.flatnonzero(np.isfinite(size) & np.isfinite(ordered[:, [0, -1]]).all(axis=1))
        size = size[live, None]
        places = total * betaincinv(size * prob + 1, size * (1 - prob) + 1, ndtr([-1.0, 1.0])) - 1
        low = ordered[live, np.floor(places[:, 0]).clip(0).astype(np.intp)]
        high = ordered[live, np.ceil(places[:, 1]).astype(np.intp)]
        error[columns[live]] = high / 2 - low / 2
    return error.reshape(array.shape[2:])


def _as_chains(draws: ArrayLike) -> NDArray[Any]:
    array = np.asarray(draws)
    if array.ndim < 2 or array.dtype.kind not in "biuf":
        raise ModelError(
            f"Diagnostics need real numbers of shape (chain, draw, ...), and got {array.dtype} of shape {array.shape}. "
            "For a single chain, pass draws[None]."
        )
    return array.view(np.uint8) if array.dtype == bool else array


def _chunks(array: NDArray[Any]) -> Iterator[tuple[NDArray[np.intp], NDArray[Any]]]:
    """A few scalars at a time: their flat indices, and their draws as (scalar, chain, draw)."""
    if array.size == 0:
        return
    chains, length = array.shape[:2]
    flat = array.reshape(chains, length, -1)
    for batch in batches(flat.shape[2], batch_size(chains * length, flat.shape[2], DRAWS_IN_CACHE)):
        yield np.arange(batch.start, batch.stop), np.ascontiguousarray(flat[:, :, batch].transpose(2, 0, 1))


def _split(chunk: NDArray[Any]) -> NDArray[Any]:
    count, chains, length = chunk.shape
    if length % 2:
        chunk = np.delete(chunk, length // 2, axis=2)
    return chunk.reshape(count, 2 * chains, length // 2)


def _standardise(chunk: NDArray[Any]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Each scalar moved into [-1, 1], so that no square overflows, and its unit. One that is not finite becomes 0."""
    scaled = chunk.astype(np.float64)
    scaled[~np.isfinite(scaled).all(axis=(1, 2))] = 0
    scaled -= scaled[:, :1, :1].copy()
    unit = np.abs(scaled).max(axis=(1, 2))
    scaled /= np.where(unit > 0, unit, 1)[:, None, None]
    return scaled, unit


def _effective_size(chunk: NDArray[Any]) -> NDArray[Any]:
    if not can_be_judged(*chunk.shape[1:]):
        return np.full(len(chunk), np.nan)
    return (GroupedChains(chunk) if are_many(chunk.shape[1]) else SplitChains(_split(chunk))).effective_size()


def _rank_diagnostics(chunk: NDArray[Any], table: NDArray[np.float32]) -> tuple[NDArray[Any], ...]:
    """Bulk ESS, tail ESS, R-hat, drift and agreement of (scalar, chain, draw)."""
    moments: Any = GroupedChains if are_many(chunk.shape[1]) else SplitChains
    series = _split(chunk) if moments is SplitChains else chunk
    ranked = rank_rows(series.reshape(len(series), -1), table)
    bulk, folded = moments(ranked.bulk.reshape(series.shape)), moments(ranked.folded.reshape(series.shape))
    lower, upper = (
        moments((series <= cut[:, None, None]).astype(np.float32)).effective_size() for cut in ranked.tail_cuts.T
    )
    drift = agreement = np.zeros(len(chunk))
    if moments is GroupedChains:
        drift, agreement = np.maximum(bulk.drift(), folded.drift()), np.fmin(bulk.agreement(), folded.agreement())
    return bulk.effective_size(), np.fmin(lower, upper), np.fmax(bulk.r_hat(), folded.r_hat()), drift, agreement
