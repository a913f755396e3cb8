"""The region of real draws: their atoms, which take up no room, and then the densest part of the rest.

An atom is visited far more often than its neighbours are. A Metropolis chain repeats a value while it rejects, but
never comes back to it. Rounded or resampled draws come back to every value about as often as to its neighbours.
"""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from bayesdsl.decision.arguments import draws_needed
from bayesdsl.decision.monte_carlo_error import BATCHES, PAIRED_HALVES
from bayesdsl.decision.regions.grenander import Spacings, level_set
from bayesdsl.decision.regions.optimism import surely_frequent
from bayesdsl.decision.regions.reference import Reference
from bayesdsl.decision.regions.region import Pieces, Region
from bayesdsl.decision.regions.tally import Tally
from bayesdsl.results.angles import TURN, wrap

_MOST_VALUES = 50  # of a site that is taken to have no density at all
_NEIGHBOURS = 64
_SURPRISE = 25  # minus the log of the chance that an ordinary value stands out
_LONG_RUN = 10
_MANY_VISITS = 8
_TOUCHING_GAPS = 10  # an atom this many mean gaps beyond the last draw of a density is its edge


def real_region(chains: NDArray[np.float64], prob: float, origin: float | None, reference: Reference | None) -> Region:
    """The region of draws of shape (chain, draw). With an `origin`, they are angles."""
    reference = reference and replace(reference, origin=origin)
    tally = Tally.of(chains if origin is None else wrap(chains, origin))
    needed = draws_needed(prob, tally.total)
    atoms = find_atoms(tally)
    if np.count_nonzero(~atoms) < 2:
        atoms[:] = True
    if tally.counts[atoms].sum() >= needed:
        chosen = surely_frequent(tally.take(np.flatnonzero(atoms)), needed, tally.total)
        pieces, level = Pieces.points(tally.values[atoms][chosen]), math.inf
    else:
        pieces, level = _beside_atoms(tally, atoms, prob, origin is not None, reference)
    region = Region(pieces.pairs(), pieces.mcse, math.nan, level, prob, origin=origin)
    return replace(region, mass=float(tally.counts[region.contains(tally.values)].sum() / tally.total))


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


def _beside_atoms(
    tally: Tally, atoms: NDArray[np.bool_], prob: float, circular: bool, reference: Reference | None
) -> tuple[Pieces, float]:
    rest = tally.take(np.flatnonzero(~atoms)) if atoms.any() else tally
    needed = max(2, draws_needed(prob, tally.total) - (tally.total - rest.total))
    # Whatever the atoms weigh in a half sample, what it may leave out is a share 1 - prob of all its draws.
    left_out = (1 - prob) * np.bincount(tally.batch, minlength=BATCHES)
    needed_by_half = PAIRED_HALVES @ (np.bincount(rest.batch, minlength=BATCHES) - left_out)
    if circular:
        rest = _open_circle(rest, max(1, (rest.total - needed) // 2), reference)
    found = level_set(_spacings(rest, circular, reference), needed, needed_by_half)
    ordered = np.repeat(rest.values, rest.counts)
    unrolled = ordered + TURN * (ordered < ordered[0]) if circular else ordered
    ends, mcse = ordered[_widened(found.ends, ordered)], found.mcse(unrolled)
    points = tally.values[atoms]
    if circular:
        ends[:, 1] += TURN * (ends[:, 1] < ends[:, 0])
        points = points[points + TURN > ends.max()]  # the others lie in the arc that passes the end of the turn
    _reach_touching_atoms(Pieces(ends, mcse), points, rest.values, reference)
    return Pieces(ends, mcse).union(Pieces.points(points)), found.level / tally.total


def _open_circle(tally: Tally, span: int, reference: Reference | None) -> Tally:
    before = np.append(tally.values[-1] - TURN, tally.values[:-1])
    gaps = _widths(before, tally.values, reference)
    return tally.take(np.roll(np.arange(len(tally.values)), -_emptiest_place(gaps, tally.counts, span)))


def _widths(low: NDArray[np.float64], high: NDArray[np.float64], reference: Reference | None) -> NDArray[np.float64]:
    return reference.integrals(low, high) if reference else high - low


def _spacings(tally: Tally, circular: bool, reference: Reference | None) -> Spacings:
    between = np.diff(tally.values) % TURN if circular else np.diff(tally.values)
    before, after = np.append(between[0], between), np.append(between, between[-1])
    room = np.minimum(before, after)
    # Evenly spaced values are rounded, and their ties are separate draws. Any other ties are copies of one draw.
    rounded = np.maximum(before, after) - room < room / 1000
    rounded[[0, -1]] = rounded[[1, -2]]
    repeats = np.where(np.repeat(rounded, tally.counts), tally.run_length, np.repeat(tally.counts, tally.counts))
    if reference:
        reference.at_draws(tally.values)
        low, high = tally.values[:-1], tally.values[1:]
        between = reference.integrals(low, high + TURN * (high < low))
        room = np.minimum(np.append(between[0], between), np.append(between, between[-1]))
    return Spacings.of(tally, between, room, repeats)


def _widened(ends: NDArray[np.intp], ordered: NDArray[np.float64]) -> NDArray[np.intp]:
    """A lone piece within one run of repeats reaches to the next value, so that it does not pass for an atom."""
    low, high = ends[0]
    if len(ends) > 1 or ordered[low] != ordered[high]:
        return ends
    run = np.flatnonzero(ordered == ordered[low])
    return np.array([[low, run[-1] + 1] if run[-1] + 1 < len(ordered) else [run[0] - 1, high]])


def _reach_touching_atoms(
    pieces: Pieces, atoms: NDArray[np.float64], values: NDArray[np.float64], reference: Reference | None
) -> None:
    """Extend, in place, a piece that stops short of an atom only because the draws do, as with a censored value."""
    if atoms.size == 0:
        return
    values = np.sort(values)
    for (piece, side), end in np.ndenumerate(pieces.ends):
        place = int(np.searchsorted(values, end))
        if place == len(values):  # past the end of the turn
            continue
        inwards = 1 - 2 * side
        inner, outer = int(np.clip(place + 10 * inwards, 0, len(values) - 1)), place - inwards
        distance = (end - atoms) * inwards
        beyond = atoms[(distance > 0) & (distance < (abs(values[outer] - end) if 0 <= outer < len(values) else np.inf))]
        others = np.append(values[inner], beyond)
        widths = _widths(np.minimum(others, end), np.maximum(others, end), reference)
        touching = beyond[widths[1:] < _TOUCHING_GAPS * widths[0] / max(abs(inner - place), 1)]
        if touching.size:
            pieces.ends[piece, side], pieces.mcse[piece, side] = touching[-side], 0


def _emptiest_place(gaps: NDArray[np.float64], counts: NDArray[np.intp], span: int) -> int:
    """Which of the distinct, sorted angles follows the widest gap within the longest arc of `span` draws.

    `gaps` holds the room before each angle.
    """
    owner = np.repeat(np.arange(len(gaps)), counts)
    places = gaps.cumsum()[owner]
    twice_round = np.concatenate([places, places + places[-1]])
    start = int(np.argmax(twice_round[span : span + len(owner)] - places))
    candidates = owner.take(np.arange(start + 1, start + span + 1), mode="wrap")
    return int(candidates[np.argmax(gaps[candidates])])
