"""Split R-hat, the effective sample size and rank normalisation, for many series at once.

The methods are those of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), with Geyer's (1992) initial monotone
sequence for the sum of the autocorrelations.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import fft
from scipy.special import ndtri

Floats = NDArray[np.floating[Any]]

DRAWS_IN_CACHE = 2**16
"""With so many at once, the working arrays stay in cache."""

DIRECT_LAGS = 12
"""A chain that mixes well is done within this many lags, which cost less one by one than by FFT."""

_TAIL_PROBS = (0.05, 0.95)


def halves(draws: NDArray[Any]) -> NDArray[Any]:
    """A view of (chain, draw, ...) as (chain, half, draw, ...). An odd draw in the middle is left out."""
    (chains, length, *shape), (by_chain, by_draw, *others) = draws.shape, draws.strides
    strides = by_chain, by_draw * (length - length // 2), by_draw, *others
    return np.lib.stride_tricks.as_strided(draws, (chains, 2, length // 2, *shape), strides, writeable=False)


class SplitChains:
    """The moments of some scalars in half chains of one `length`. A constant scalar gives NaN throughout."""

    def __init__(
        self, means: Floats, autocovariances: Floats, length: int, series: Callable[[NDArray[np.intp]], Floats]
    ) -> None:
        """`means` are (scalar, half chain), and `autocovariances` (scalar, lag) for the first lags.

        `series` gives the draws of some scalars, as (scalar, half chain, draw), if they need more lags.
        """
        self._halves, self._length, self._first, self._series = means.shape[1], length, autocovariances, series
        variance = np.maximum(autocovariances[:, 0], 0)
        self._within = variance * length / (length - 1)
        self._pooled = variance + np.var(means - means[:, :1], axis=1, ddof=1)

    @classmethod
    def of(cls, series: Floats, lags: int = DIRECT_LAGS) -> "SplitChains":
        """From (scalar, half chain, draw). R-hat needs only one lag."""
        (_, count, length), (centred, means) = series.shape, _centred(series)
        products = [np.vecdot(centred[:, :, lag:], centred[:, :, : length - lag]) for lag in range(min(lags, length))]
        return cls(means, np.sum(products, axis=2, dtype=np.float64).T / (count * length), length, series.__getitem__)

    def r_hat(self) -> Floats:
        """The potential scale reduction: infinite where the halves are constant at different values."""
        with np.errstate(divide="ignore", invalid="ignore"):
            r_hat: Floats = np.sqrt(self._pooled / self._within)
        return r_hat

    def effective_size(self, *, is_rough: bool = False) -> Floats:
        """The number of independent draws that would give the mean as precisely. Roughly: from the first lags alone."""
        rows = np.flatnonzero(self._pooled > 0)
        time = np.full(len(self._pooled), np.nan)
        time[rows], finished = self._correlation_time(self._first[rows], rows)
        rows = rows[~finished]
        if rows.size and not is_rough:
            time[rows], _ = self._correlation_time(self._autocovariances(rows), rows)
        total = self._halves * self._length
        size: Floats = total / np.maximum(time, 1 / np.log10(total))
        return size

    def _autocovariances(self, rows: NDArray[np.intp]) -> Floats:
        padded = fft.next_fast_len(2 * self._length, real=True)
        spectrum = fft.rfft(_centred(self._series(rows))[0], padded)
        power = (spectrum.real**2 + spectrum.imag**2).mean(axis=1)
        autocovariances: Floats = fft.irfft(power, padded)[:, : self._length] / self._length
        return autocovariances

    def _correlation_time(self, autocovariances: Floats, rows: NDArray[np.intp]) -> tuple[Floats, NDArray[np.bool_]]:
        """Geyer's initial monotone sum, and whether it ended within the lags given."""
        correlation = 1 - (self._within[rows, None] - autocovariances) / self._pooled[rows, None]
        correlation[:, 0] = 1
        count = min(correlation.shape[1] // 2, (self._length - 1) // 2)
        even = correlation[:, : 2 * count : 2]
        pairs = even + correlation[:, 1 : 2 * count : 2]
        ended = pairs <= 0
        finished = ended.any(axis=1)
        ended[:, -1] = True
        last = ended.argmax(axis=1)
        kept = np.arange(count) < last[:, None]
        total = np.sum(np.minimum.accumulate(pairs, axis=1), axis=1, where=kept)
        return 2 * total - 1 + np.maximum(even[np.arange(len(rows)), last], 0), finished


def _centred(series: Floats) -> tuple[Floats, Floats]:
    """And the means. Measuring from the first value makes the variance of a constant exactly 0."""
    centred = series - series[:, :, :1]
    shift = centred.mean(axis=2, keepdims=True)
    centred -= shift
    return centred, series[:, :, 0].astype(np.float64) + shift[:, :, 0]


class Ranked(NamedTuple):
    """One row a scalar. Scores are float32, which is ample for a diagnostic and twice as fast."""

    bulk: NDArray[np.float32]
    folded: NDArray[np.float32]  # scores of the distance from the median
    tail_cuts: NDArray[Any]  # the draws at the 5% and 95% quantiles


@functools.lru_cache(2)
def score_table(total: int) -> NDArray[np.float32]:
    """Blom's normal scores. Entry i + j is the score of a tie that fills the sorted places i to j."""
    rank = np.arange(2 * total - 1) / 2 + 1
    return np.asarray(ndtri((rank - 3 / 8) / (total + 1 / 4)), dtype=np.float32)


def rank_rows(rows: NDArray[Any], table: NDArray[np.float32]) -> Ranked:
    """Score each row of `rows`, which is (scalar, draw) and free of NaN."""
    if rows.dtype.kind in "iu":
        low = rows.min(axis=1, keepdims=True)
        span = max(int(top) - int(bottom) for top, bottom in zip(rows.max(axis=1), low[:, 0], strict=True))
        if span < rows.shape[1] // 4:
            ranked = _rank_by_counting(np.subtract(rows, low, dtype=np.intp, casting="unsafe"), span + 1, table)
            return ranked._replace(tail_cuts=ranked.tail_cuts.astype(rows.dtype) + low)
    return _rank_by_sorting(rows, table)


def rank_levels(levels: NDArray[Any], at_most: NDArray[np.intp], table: NDArray[np.float32]) -> Ranked:
    """Score the rising `levels` (scalar, level), given how many draws are `at_most` each. The cuts are their places."""
    total, counts = int(at_most[0, -1]), np.diff(at_most, prepend=0)
    places = (at_most[:, :, None] <= np.array([(total - 1) // 2, total // 2, *_tail_places(total)])).sum(axis=1)
    levels = levels.astype(np.float64)
    distance = np.abs(2 * levels - np.take_along_axis(levels, places[:, :2], axis=1).sum(axis=1, keepdims=True))
    twice_nearer = np.vecdot(1 + np.sign(distance[:, :, None] - distance[:, None]), counts[:, None]).astype(np.intp)
    return Ranked(_scores_of_counts(counts, table), table.take(twice_nearer - 1, mode="clip"), places[:, 2:])


def places_from_each_end(values: NDArray[Any]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Along the last axis: how many values are at most each one, and how many are at least it."""
    order, total = np.argsort(values, axis=-1), values.shape[-1]
    ordered = np.take_along_axis(values, order, axis=-1)
    opens_a_tie = ordered != np.roll(ordered, 1, axis=-1)
    below = np.maximum.accumulate(opens_a_tie * np.arange(total), axis=-1)
    above = np.maximum.accumulate(np.roll(opens_a_tie, -1, axis=-1)[..., ::-1] * np.arange(total), axis=-1)[..., ::-1]
    at_most, at_least = np.empty((2, *values.shape), np.intp)
    np.put_along_axis(at_most, order, total - above, axis=-1)
    np.put_along_axis(at_least, order, total - below, axis=-1)
    return at_most, at_least


def _tail_places(total: int) -> list[int]:
    return [int(prob * (total - 1)) for prob in _TAIL_PROBS]


def _row_starts(rows: int, width: int) -> NDArray[np.intp]:
    return np.arange(rows)[:, None] * width


def _rank_by_sorting(rows: NDArray[Any], table: NDArray[np.float32]) -> Ranked:
    count, total = rows.shape
    starts = _row_starts(count, total)
    order = np.argsort(rows, axis=1) + starts
    ordered = rows.take(order)
    # Clipping keeps infinite draws in order without making inf - inf.
    finite = np.clip(ordered.astype(np.float64, copy=False), -1e307, 1e307)
    median = (finite[:, [(total - 1) // 2]] + finite[:, [total // 2]]) / 2
    distance = np.abs(finite - median)
    # The distances fall and then rise, so a stable sort has only two runs to merge.
    folded_order = np.argsort(distance, axis=1, kind="stable") + starts
    bulk = _unsort_scores(ordered, order, table)
    folded = _unsort_scores(distance.take(folded_order), order.take(folded_order), table)
    return Ranked(bulk, folded, ordered[:, _tail_places(total)])


def _unsort_scores(ordered: NDArray[Any], order: NDArray[np.intp], table: NDArray[np.float32]) -> NDArray[np.float32]:
    """The scores of sorted rows, put back at the flat places that `order` took them from."""
    count, total = ordered.shape
    scores = np.tile(table[::2], count)
    repeats = np.zeros(ordered.shape, dtype=bool)
    np.equal(ordered[:, 1:], ordered[:, :-1], out=repeats[:, 1:])
    tied = np.flatnonzero(repeats)
    if tied.size:
        opens = np.flatnonzero(np.diff(tied, prepend=-2) > 1)
        lengths = np.diff(opens, append=tied.size)
        first = tied[opens] - 1
        shared = table[2 * (first % total) + lengths]
        scores[first] = shared
        scores[tied] = np.repeat(shared, lengths)
    unsorted = np.empty(ordered.size, dtype=np.float32)
    unsorted[order.ravel()] = scores
    return unsorted.reshape(ordered.shape)


def _rank_by_counting(codes: NDArray[np.intp], width: int, table: NDArray[np.float32]) -> Ranked:
    """For rows of integers in range(width): rank the values, then look the draws up."""
    count, total = codes.shape
    cells = codes + _row_starts(count, width)
    counts = np.bincount(cells.ravel(), minlength=count * width).reshape(count, width)
    places = np.array([(total - 1) // 2, total // 2, *_tail_places(total)])
    at_places = (counts.cumsum(axis=1)[:, None, :] <= places[:, None]).sum(axis=2)
    twice_distance = np.abs(2 * np.arange(width) - at_places[:, :2].sum(axis=1, keepdims=True))
    folded_cells = twice_distance + _row_starts(count, 2 * width)
    folded_counts = np.bincount(folded_cells.ravel(), counts.ravel(), minlength=2 * count * width)
    folded = _scores_of_counts(folded_counts.astype(np.intp).reshape(count, -1), table).take(folded_cells)
    return Ranked(_scores_of_counts(counts, table).take(cells), folded.take(cells), at_places[:, 2:])


def _scores_of_counts(counts: NDArray[np.intp], table: NDArray[np.float32]) -> NDArray[np.float32]:
    # Only values that were never drawn fall outside the table.
    return np.asarray(table.take(2 * counts.cumsum(axis=1) - counts - 1, mode="clip"))
