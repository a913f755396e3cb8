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
from bayesdsl.numerics.batching import batch_size, batches, each_in_threads
from bayesdsl.results.compact import flattened
from bayesdsl.results.indicators import Indicators
from bayesdsl.results.nested_rhat import GroupedChains, are_many
from bayesdsl.results.screening import suspects
from bayesdsl.results.split_chains import DRAWS_IN_CACHE, SplitChains, rank_levels, rank_rows, score_table

_FEWEST_DRAWS = 8  # a chain
_FEW_LEVELS = 6  # the work on indicators grows with the square of their number
_INTEGERS_AT_ONCE = 2**21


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


def diagnose(draws: ArrayLike, *, only_the_worst: bool = False) -> Diagnostics:
    """Bulk and tail effective sample sizes and rank-normalised split R-hat.

    For `only_the_worst`, scalars that a quick look shows to be better than many others may be left undefined.
    """
    array = _as_chains(draws)
    chains, length, *shape = array.shape
    figures, flat = np.zeros((5, prod(shape))), flattened(array)
    figures[:3] = np.nan
    if array.size and can_be_judged(chains, length):
        table = score_table(chains * (length if are_many(chains) else length - length % 2))
        is_screened = only_the_worst and array.dtype.kind == "f" and not are_many(chains)
        left = suspects(flat) if is_screened else np.ones(flat.shape[2], bool)
        for columns, block, levels in _with_few_levels(flat):
            figures[:3, columns], left[columns] = _level_diagnostics(block, levels, table), False

        def judge(columns: NDArray[np.intp], chunk: NDArray[Any]) -> None:
            varies = chunk.min(axis=(1, 2)) < chunk.max(axis=(1, 2))  # false for NaN too
            if varies.any():
                figures[:, columns[varies]] = _rank_diagnostics(chunk if varies.all() else chunk[varies], table)

        each_in_threads(judge, _chunks(flat, left))
    return Diagnostics(*(each.reshape(shape) for each in figures))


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
        left = np.ones(len(error), bool)
        for columns, block, levels in _with_few_levels(flattened(array)):
            left[columns] = False
            if len(levels) > 1:
                size = Indicators(block, levels[:-1]).weighted(np.diff(levels.astype(float), axis=0)).effective_size()
                error[columns] = block.std(axis=(0, 1), ddof=1) / np.sqrt(size)
        for columns, chunk in _chunks(array, left):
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


def _chunks(array: NDArray[Any], chosen: Any = True) -> Iterator[tuple[NDArray[np.intp], NDArray[Any]]]:
    """A few of the chosen scalars at a time: their flat indices, and their draws as (scalar, chain, draw)."""
    if array.size == 0:
        return
    flat = flattened(array)
    indices = np.flatnonzero(np.broadcast_to(chosen, flat.shape[2]))
    for batch in batches(len(indices), batch_size(flat[..., 0].size, len(indices), DRAWS_IN_CACHE)):
        columns = indices[batch]
        near = flat[:, :, batch].copy() if len(indices) == flat.shape[2] else flat[:, :, columns]
        yield columns, np.ascontiguousarray(near.transpose(2, 0, 1))


def _with_few_levels(flat: NDArray[Any]) -> Iterator[tuple[NDArray[np.intp], NDArray[Any], NDArray[Any]]]:
    """Integer scalars that take equally few values: their indices, their draws, and those values as (level, scalar)."""
    if flat.dtype.kind == "f" or are_many(len(flat)):
        return
    for batch in batches(flat.shape[2], batch_size(flat[..., 0].size, flat.shape[2], _INTEGERS_AT_ONCE)):
        block = flat[:, :, batch].copy()
        levels, highest = [block.min(axis=(0, 1))], block.max(axis=(0, 1))
        unsigned = np.dtype(f"u{block.itemsize}")
        while len(levels) < _FEW_LEVELS and (levels[-1] < highest).any():
            following = levels[-1] + (levels[-1] < highest)  # values below it wrap round, and so are far above
            levels.append(following + (block - following).view(unsigned).min(axis=(0, 1)).astype(block.dtype))
        counts = 1 + (np.array(levels) < highest).sum(axis=0)
        for count in np.unique(counts[counts <= _FEW_LEVELS]):
            own = np.flatnonzero(counts == count)
            yield batch.start + own, block.take(own, axis=2), np.array(levels)[:count, own]


def _level_diagnostics(draws: NDArray[Any], levels: NDArray[Any], table: NDArray[np.float32]) -> NDArray[Any]:
    """Bulk ESS, tail ESS and R-hat of (chain, draw, scalar). The scores of its ranks are sums of indicators."""
    if len(levels) == 1:
        return np.full((3, 1), np.nan)
    indicators = Indicators(draws, levels[:-1])
    ranked = rank_levels(levels.T, indicators.at_most.T, table)
    bulk, folded = (indicators.weighted(np.diff(each.astype(float)).T) for each in (ranked.bulk, ranked.folded))
    lower, upper = (
        indicators.weighted(1.0 * (np.arange(len(levels) - 1)[:, None] == cut)).effective_size()
        for cut in ranked.tail_cuts.T
    )
    return np.array([bulk.effective_size(), np.fmin(lower, upper), np.fmax(bulk.r_hat(), folded.r_hat())])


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
    return (GroupedChains(chunk) if are_many(chunk.shape[1]) else SplitChains.of(_split(chunk))).effective_size()


def _rank_diagnostics(chunk: NDArray[Any], table: NDArray[np.float32]) -> tuple[NDArray[Any], ...]:
    """Bulk ESS, tail ESS, R-hat, drift and agreement of (scalar, chain, draw)."""
    series = chunk if are_many(chunk.shape[1]) else _split(chunk)
    ranked = rank_rows(series.reshape(len(series), -1), table)
    scores, distances = ranked.bulk.reshape(series.shape), ranked.folded.reshape(series.shape)
    bulk: SplitChains | GroupedChains
    folded: SplitChains | GroupedChains
    tails: list[SplitChains] | list[GroupedChains]
    if are_many(chunk.shape[1]):
        bulk, folded = GroupedChains(scores), GroupedChains(distances)
        tails = [GroupedChains((series <= cut[:, None, None]).astype(np.float32)) for cut in ranked.tail_cuts.T]
        drift, agreement = np.maximum(bulk.drift(), folded.drift()), np.fmin(bulk.agreement(), folded.agreement())
    else:
        bulk, folded = SplitChains.of(scores), SplitChains.of(distances, lags=1)
        indicators = Indicators(chunk.transpose(1, 2, 0), ranked.tail_cuts.T)
        tails = [indicators.weighted(each[:, None]) for each in np.eye(2)]
        drift = agreement = np.zeros(len(chunk))
    ess_tail = np.fmin(*(each.effective_size() for each in tails))
    return bulk.effective_size(), ess_tail, np.fmax(bulk.r_hat(), folded.r_hat()), drift, agreement
