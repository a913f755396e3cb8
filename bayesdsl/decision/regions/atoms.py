"""Which values among real draws carry probability of their own.

A Metropolis chain repeats a value while it rejects, but never comes back to it. Rounded or resampled draws come back to
every value about as often as to its neighbours. An atom is visited far more often than its neighbours are.
"""

import numpy as np
from numpy.typing import NDArray

from bayesdsl.decision.regions.tally import Tally

_MOST_VALUES = 50  # of a site that is taken to have no density at all
_NEIGHBOURS = 64
_SURPRISE = 25  # minus the log of the chance that an ordinary value stands out
_LONG_RUN = 10


def find_atoms(tally: Tally) -> NDArray[np.bool_]:
    """Whether each distinct value is an atom."""
    repeated = tally.counts > 1
    if not repeated.any():
        return repeated
    revisited = tally.visits > 1
    atoms = _stands_out(tally.visits)
    # A chain that is slow to leave an atom makes few visits, but long ones.
    atoms |= revisited & (tally.counts >= tally.total / 100) & _stands_out(tally.counts)
    in_runs = tally.run_length[tally.run_length > 1]
    if in_runs.size and in_runs.min() >= _LONG_RUN and 2 * repeated.sum() < max(len(repeated), _NEIGHBOURS):
        # Rejections would have left short runs too: these are blocks of draws put end to end.
        atoms |= tally.counts >= _LONG_RUN
    if len(tally.values) <= _MOST_VALUES and tally.counts[atoms | revisited].sum() >= 0.99 * tally.total:
        atoms[:] = True
    return atoms


def _stands_out(counts: NDArray[np.intp]) -> NDArray[np.bool_]:
    """Whether each count is far beyond a geometric law, that of repeats, fitted to its neighbours."""
    if len(counts) == 1:
        return np.ones(1, dtype=bool)
    width = min(_NEIGHBOURS, len(counts))
    starts = np.minimum(np.arange(0, len(counts), width), len(counts) - width)
    blocks = counts[starts[:, None] + np.arange(width)]
    # The ceiling keeps one atom from hiding another.
    ceiling = 10 * np.sort(blocks, axis=1)[:, width // 2]
    block = np.arange(len(counts)) // width
    others = np.minimum(blocks, ceiling[:, None]).sum(axis=1)[block] - np.minimum(counts, ceiling[block])
    chance_of_another = 1 - (width - 1) / (others + 0.5)
    return np.asarray((counts - 1) * -np.log(chance_of_another) > _SURPRISE)
