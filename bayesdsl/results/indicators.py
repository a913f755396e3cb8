"""The moments of series that take a few values, such as labels, or whether a draw is in a tail.

Such a series is a weighted sum of indicators. They are held as bits, so one operation multiplies 64 pairs of draws.
"""

import math

import numpy as np

from bayesdsl.numerics.arrays import HostArray
from bayesdsl.numerics.batching import batch_size, batches
from bayesdsl.results.split_chains import DIRECT_LAGS, DRAWS_IN_CACHE, SplitChains, halves

_WORD = 64


class Indicators:
    """Whether `draws`, which are (chain, draw, scalar), are above each of the `cuts`, which are (cut, scalar)."""

    def __init__(self, draws: HostArray, cuts: HostArray, lags: int = DIRECT_LAGS) -> None:
        self._above, words = (_along_draws if draws.strides[1] == draws.itemsize else _across_scalars)(draws, cuts)
        (_, count, n, scalars), following = self._above.shape, np.zeros_like(words)
        following[:, :, :-1] = words[:, :, 1:]
        self._means, lags = np.bitwise_count(words).sum(axis=2) / n, min(lags, n)
        products = np.empty((lags, len(cuts), len(cuts), scalars))
        for batch in batches(lags, batch_size(len(cuts) * words.size, lags, DRAWS_IN_CACHE)):
            lag = np.arange(lags, dtype=np.uint64)[batch].reshape(-1, 1, 1, 1, 1, 1)
            later = (words >> lag) | (following << (_WORD - lag))
            products[batch] = np.bitwise_count(words[:, None] & later).sum(axis=(3, 4), dtype=np.uint32)
        # What centring each half chain takes off, given that the first and the last draws lack a partner.
        ends, by_draw = np.zeros((lags, *self._means.shape)), np.moveaxis(self._above, 2, 0).view(np.uint8)
        ends[1:] = (by_draw[: lags - 1] + by_draw[:-lags:-1]).cumsum(axis=0, dtype=np.uint8)
        ends -= (n + np.arange(lags))[:, None, None, None] * self._means
        self._covariances = (products + np.einsum("lahs,bhs->labs", ends, self._means)) / (count * n)

    @property
    def at_most(self) -> HostArray:
        """How many draws are at most each cut, and then how many there are, as (cut, scalar)."""
        _, count, length, scalars = self._above.shape
        return np.asarray(np.rint(length * (count - np.vstack([self._means.sum(axis=1), np.zeros(scalars)]))), np.intp)

    def weighted(self, weights: HostArray) -> SplitChains:
        """Their sum, with `weights` (cut, scalar) or (cut, 1)."""
        weights = np.broadcast_to(weights, self._means[:, 0].shape)

        def series(rows: HostArray) -> HostArray:
            return np.asarray(np.einsum("ahts,as->sht", self._above[..., rows], weights[:, rows].astype(np.float32)))

        autocovariances = np.einsum("labs,abs->sl", self._covariances, weights[:, None] * weights)
        return SplitChains(np.einsum("ahs,as->sh", self._means, weights), autocovariances, self._above.shape[2], series)


def _along_draws(draws: HostArray, cuts: HostArray) -> tuple[HostArray, HostArray]:
    """The indicators as (cut, half chain, draw, scalar), and the same with 64 draws in a word."""
    chains, length, scalars = draws.shape
    above = np.zeros((len(cuts), scalars, chains, 2, _WORD * math.ceil(length // 2 / _WORD)), bool)
    np.greater(np.moveaxis(halves(draws), 3, 0), cuts[..., None, None, None], out=above[..., : length // 2])
    above = above.reshape(len(cuts), scalars, 2 * chains, -1)
    words = np.packbits(above, axis=3, bitorder="little").view("<u8")
    return np.moveaxis(above[..., : length // 2], 1, 3), np.ascontiguousarray(np.moveaxis(words, 1, 3))


def _across_scalars(draws: HostArray, cuts: HostArray) -> tuple[HostArray, HostArray]:
    """The same, where the scalars of a draw lie side by side. The flags of eight are shifted at once."""
    chains, length, scalars = draws.shape
    count, eights = math.ceil(length // 2 / _WORD), math.ceil(scalars / 8)
    above = np.zeros((len(cuts), chains, 2, _WORD * count, 8 * eights), bool)
    np.greater(halves(draws), cuts[:, None, None, None], out=above[..., : length // 2, :scalars])
    above = above.reshape(len(cuts), 2 * chains, _WORD * count, -1)
    flags = above.view(np.uint64).reshape(-1, 8, eights)
    octets = np.einsum("...ks,k->...s", flags, 1 << np.arange(8, dtype=np.uint64), order="C").view(np.uint8)
    words = np.ascontiguousarray(octets.reshape(len(cuts), 2 * chains, count, 8, -1).swapaxes(3, 4)).view("<u8")
    return above[..., : length // 2, :scalars], words[..., :scalars, 0]
