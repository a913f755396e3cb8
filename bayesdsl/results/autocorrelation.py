"""R-hat and the effective sample size of many series at once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft

Floats = NDArray[np.floating[Any]]

# A chain that mixes well is done within this many lags, which cost less one by one than by FFT.
_DIRECT_LAGS = 12


class SplitChains:
    """The moments of `series`, which is (scalar, half chain, draw). A constant scalar gives NaN throughout."""

    def __init__(self, series: Floats) -> None:
        _, self._halves, self._length = series.shape
        # Measuring from the first value makes the variance of a constant exactly 0.
        self._centred = series - series[:, :, :1]
        shift = self._centred.mean(axis=2, keepdims=True)
        self._centred -= shift
        means = series[:, :, 0].astype(np.float64) + shift[:, :, 0]
        self._variance = self._autocovariance_at(0)
        self._within = self._variance * self._length / (self._length - 1)
        self._pooled = self._variance + np.var(means - means[:, :1], axis=1, ddof=1)

    def r_hat(self) -> Floats:
        """The potential scale reduction: infinite where the halves are constant at different values."""
        with np.errstate(divide="ignore", invalid="ignore"):
            r_hat: Floats = np.sqrt(self._pooled / self._within)
        return r_hat

    def effective_size(self) -> Floats:
        """The number of independent draws that would give the mean as precisely."""
        rows = np.flatnonzero(self._pooled > 0)
        lags = [self._variance, *map(self._autocovariance_at, range(1, min(_DIRECT_LAGS, self._length)))]
        time = np.full(len(self._pooled), np.nan)
        time[rows], finished = self._correlation_time(np.stack(lags, axis=1)[rows], rows)
        rows = rows[~finished]
        if rows.size:
            time[rows], _ = self._correlation_time(self._autocovariances(rows), rows)
        total = self._halves * self._length
        size: Floats = total / np.maximum(time, 1 / np.log10(total))
        return size

    def _autocovariance_at(self, lag: int) -> Floats:
        products = np.vecdot(self._centred[:, :, lag:], self._centred[:, :, : self._length - lag])
        autocovariance: Floats = products.mean(axis=1, dtype=np.float64) / self._length
        return autocovariance

    def _autocovariances(self, rows: NDArray[np.intp]) -> Floats:
        padded = fft.next_fast_len(2 * self._length, real=True)
        spectrum = fft.rfft(self._centred[rows], padded)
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
