"""The distinct values among the draws, and how the chains came by each."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesdsl.decision.monte_carlo_error import BATCHES, batch_of_each


@dataclass(frozen=True, eq=False)
class Tally:
    """A run is a stretch of consecutive equal draws: one visit to a value, however many rejections follow it."""

    values: NDArray[Any]  # distinct and sorted
    counts: NDArray[np.intp]  # by value
    visits: NDArray[np.intp]  # by value
    batch: NDArray[np.intp]  # by draw, sorted by value
    run_length: NDArray[np.intp]  # by draw, sorted by value

    @classmethod
    def of(cls, chains: NDArray[Any]) -> "Tally":
        """Tally draws of shape (chain, draw)."""
        draws = chains.ravel()
        if (draws[1:] >= draws[:-1]).all() or (draws[1:] <= draws[:-1]).all():
            # Sorting has destroyed the order of drawing, so all that can be assumed is independence.
            draws = draws[_shuffle(len(draws))]
        order = np.argsort(draws)
        ordered = draws[order]
        firsts = np.flatnonzero(_opens_run(ordered))
        if len(firsts) < len(draws):
            # Ties get an order that is unrelated to time, and the same on every machine.
            order = order[np.argsort(_opens_run(ordered).cumsum() * len(draws) + _shuffle(len(draws))[order])]
        opens = _opens_run(draws)
        lengths = np.diff(np.flatnonzero(opens), append=len(draws))
        # Chains that share a starting point have not found it independently.
        starts = np.arange(0, len(draws), chains.shape[1])
        opens[starts[1:][draws[starts[1:]] == draws[0]]] = False
        return cls(
            values=ordered[firsts],
            counts=np.diff(firsts, append=len(draws)),
            visits=np.add.reduceat(opens[order], firsts, dtype=np.intp),
            batch=batch_of_each(len(draws))[order],
            run_length=np.repeat(lengths, lengths)[order],
        )

    @property
    def total(self) -> int:
        return len(self.batch)

    def take(self, places: NDArray[np.intp]) -> "Tally":
        """The tally of the values at `places`, in that order."""
        counts = self.counts[places]
        shift = np.cumsum(self.counts)[places] - np.cumsum(counts)
        draws = np.arange(counts.sum()) + np.repeat(shift, counts)
        return Tally(self.values[places], counts, self.visits[places], self.batch[draws], self.run_length[draws])

    def counts_by_batch(self) -> NDArray[np.intp]:
        """Counts of shape (batch, value)."""
        return count_by_batch(self.batch, self.counts)


def count_by_batch(batch: NDArray[np.intp], sizes: NDArray[np.intp]) -> NDArray[np.intp]:
    """Cut the draws into consecutive cells of these sizes, and count them by (batch, cell)."""
    cell = np.repeat(np.arange(len(sizes)), sizes)
    return np.bincount(batch * len(sizes) + cell, minlength=BATCHES * len(sizes)).reshape(BATCHES, -1)


def _opens_run(draws: NDArray[Any]) -> NDArray[np.bool_]:
    return np.concatenate([[True], draws[1:] != draws[:-1]])


@lru_cache(maxsize=1)  # the elements of a site all need the same one
def _shuffle(count: int) -> NDArray[np.intp]:
    return np.random.default_rng(0).permutation(count)
