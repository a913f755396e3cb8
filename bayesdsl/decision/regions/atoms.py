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
_MANY_VISITS = 8


def find_atoms(tally: Tally) -> NDArray[np.bool_]:
    """Whether each distinct value is an atom."""
    repeated = tally.counts > 1
    if not repeated.any():
        return repeated
    revisited = tally.visits > 1
    atoms = _stands_out(tally.visits)
    # A chain that is slow to leave an atom makes few visits, but long ones.
    atoms |= revisited & (tally.counts >= tally.total / 100) & _stands_out(tally.counts)
    atoms |= _blocks(tally) | _off_the_grid(tally)
    if len(tally.values) <= _MOST_VALUES and tally.counts[atoms | revisited].sum() >= 0.99 * tally.total:
        atoms[:] = True
    return atoms


def _off_the_grid(tally: Tally) -> NDArray[np.bool_]:
    """Atoms whose neighbours are atoms too: they stand out from all values, and lie too far apart to be rounded."""
    often = tally.visits >= _MANY_VISITS
    if not often.any() or np.mean(tally.visits == 1) < 0.75:
        return np.zeros(len(often), dtype=bool)
    if np.count_nonzero((tally.visits > 1) & ~often) > max(often.sum(), len(often) / 100):
        return np.zeros(len(often), dtype=bool)  # resampled draws, which repeat to every degree
    gaps = np.diff(tally.values)
    nearest = np.minimum(np.append(gaps[0], gaps), np.append(gaps, gaps[-1]))
    # Rounding keeps a number of decimals, or a number of digits.
    relative = nearest / np.maximum(np.abs(tally.values), nearest)
    return np.asarray(often & (nearest > 100 * nearest.min()) & (relative > 100 * relative.min()))


def _blocks(tally: Tally) -> NDArray[np.bool_]:
    """Values in long runs that are blocks of draws put end to end: rejections would have left short runs too."""
    alone = np.count_nonzero(tally.run_length == 1)
    in_short_runs = np.count_nonzero(tally.run_length < _LONG_RUN) - alone
    if alone == 0 or in_short_runs > alone / 50:
        return np.zeros(len(tally.values), dtype=bool)
    longest_run = np.maximum.reduceat(tally.run_length, np.cumsum(tally.counts) - tally.counts)
    # A few short runs may be chance ties or rare rejections, so beside them a block must be very long.
    return np.asarray(longest_run >= max(_LONG_RUN, tally.total / 20 if in_short_runs else 0))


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
