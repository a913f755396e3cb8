"""`find_modes`: the separate modes of a posterior, each with its weight.

A round scores many candidates and climbs from the best. Around the highest ends it then scans each coordinate and
tries mirror images, and climbs from whatever stands out. Rounds go on until one confirms those before it.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from bayesdsl import thresholds
from bayesdsl.graph.evaluate import Values
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.numerics.ascent import Ends, Mode, RowObjective, ascend, mode_at
from bayesdsl.numerics.batching import batch_size
from bayesdsl.search import weights
from bayesdsl.search.candidates import Candidates
from bayesdsl.search.space import SearchSpace

_STEPS_A_CLIMB = 80  # as the budget reckons them
_WORK_OF_A_CALL, _WORK_A_COORDINATE, _WORK_OF_A_HESSIAN = 1e5, 300, 20  # of the host's share, the last by the cube
_EXPLORED_AT_ONCE = 2
_FEWEST_CLIMBS, _MOST_CLIMBS = 4, 32
_FEWEST_CLIMBS_IF_RUGGED = 12  # an oscillator leads three climbs in five astray, and all to one place
_FEWEST_POINTS, _MOST_POINTS = 128, 2**15  # of all the lines through one point
_MOST_CANDIDATES, _NUMBERS_IN_CANDIDATES = 2048, 2**21  # the host draws them, however quickly they are scored
_MOST_POINTS_THAT_MAY_STALL = 384
_FEWEST_ALONG_A_LINE, _FIRST_ALONG_A_LINE = 24, 768
_POINTS_A_PEAK = 16
_PEAKS_A_LINE = 6
_ALWAYS_WEIGHED = 2
_SAME_PLACE = 4.0  # a squared distance in standard deviations
_POINTS_BETWEEN = 16
_APART, _FEW_EFFECTS = 3.0, 12  # standard deviations, and the elements of a site
# Differences of log density:
_SAME_HEIGHT = 0.05
_GAIN = 0.5  # one that is more than rounding and early stopping
_SHALLOW = 1.5  # a dip that any kernel crosses
_VOLUME_A_COORDINATE = 4.0  # what a wider mode may make up for
_FAR_BELOW = 100.0


@dataclass(frozen=True)
class Modes:
    """What a search found."""

    space: SearchSpace
    held: Values
    """The point that it began at, which gives the held sites their values."""
    notable: tuple[Mode, ...]
    """Those with mass that matters, the heaviest first."""
    others: tuple[Mode, ...]
    """Some of the rest, in the same order."""
    nearest: Mode | None
    """The one uphill from `held`, if that was asked for and it is not notable."""
    is_confirmed: bool
    """An independent round found the heaviest again, and nothing new. If not, there may be more."""
    widths: HostArray
    """How far the prior lets each coordinate spread."""

    @property
    def shares(self) -> HostArray:
        return np.asarray(softmax([mode.log_mass for mode in self.notable]))

    @functools.cached_property
    def groups(self) -> list[int]:
        """For each notable mode, the first of those that no dip parts it from, such as the shoulders of one hill."""
        objective, found = self.space.objective(self.held), list[int]()
        for mode in self.notable:
            lines = (objective.log_density(_between(mode.point, other.point)) for other in self.notable[: len(found)])
            found.append(next((found[k] for k, heights in enumerate(lines) if not _has_dip(heights)), len(found)))
        return found

    @property
    def differ_in_few_effects(self) -> bool:
        """Such modes come and go with the held scales, and the steps of those scales carry a chain between them."""
        first, site_of = self.notable[0], self.space.site_of
        are_apart = [
            np.abs(each.point - first.point) > _APART * np.fmax(each.spread, first.spread) for each in self.notable
        ]
        counts = [
            (np.any(are_apart, axis=0)[site_of == name].sum(), (site_of == name).sum())
            for name in self.space.transforms
        ]
        return bool(self.space.held) and all(apart <= (size > _FEW_EFFECTS) * size / 4 for apart, size in counts)

    def is_reached_from(self, starts: Sequence[Values]) -> bool:
        """Whether a climb from each of these ends about as high as the heaviest mode."""
        points = np.array([self.space.point(each) for each in starts])
        with np.errstate(all="ignore"):
            ends = ascend(self.space.objective(self.held), points, self.widths)
        return bool((np.abs(ends.log_densities - self.notable[0].log_density) < 2 * _SHALLOW).all())

    def start(self, chain: int, rng: np.random.Generator) -> dict[str, HostArray]:
        """Values for a chain. The modes take turns, so that chains which cannot pass between them disagree."""
        space, is_sure = self.space, self.is_confirmed and self.space.weighs_well
        least = thresholds.NOTABLE_SHARE if is_sure else 0
        modes = [mode for mode, share in zip(self.notable, self.shares, strict=True) if share >= least]
        modes += [] if self.is_confirmed else self.others
        with np.errstate(all="ignore"):
            point = modes[chain % len(modes)].dispersed(space.objective(self.held), rng)
        if space.is_exchangeable:  # every numbering of the components is as probable, and the draws must show it
            point = space.relabelled(point, self.held, rng.permutation(len(space.keys(self.held))))
        return {name: self.held[name] for name in space.held} | space.with_labels(point, self.held, rng)


def find_modes(
    space: SearchSpace, start: Values, rng: np.random.Generator, work: float = 0.0, *, keeps_nearest: bool = False
) -> Modes | None:
    """None if the least search would take far more than `work`, or if its climbs came to no end.

    The density must be positive at `start`. The first round takes about `work`, or `thresholds.SEARCH_WORK` if that is
    more. With `keeps_nearest`, the mode uphill from `start` is weighed however low it is.
    """
    budget = max(work, thresholds.SEARCH_WORK)
    if _FEWEST_CLIMBS * _work_of_a_climb(space) > thresholds.SEARCH_OVERRUN / 2 * budget:
        return None
    with np.errstate(all="ignore"):
        search, is_confirmed = _in_rounds(space, start, rng, budget)
        nearest = search.uphill_from(start) if keeps_nearest else None
        if not search.modes or not (is_confirmed or search.modes[0].is_peak):
            return None
        notable = weights.notable(search.modes) if is_confirmed else search.notable
        notable = notable[: thresholds.MOST_MODES]
        others = [mode for mode in search.modes if mode.is_peak and mode not in notable]
        if is_confirmed and len(notable) > 1:
            notable = weights.refined(space, search.objective, notable, rng)
        nearest = nearest and weights.aligned(space, search.objective, notable[0], nearest, rng)
        return Modes(space, start, tuple(notable), tuple(others), nearest, is_confirmed, search.candidates.widths)


def high_points(
    space: SearchSpace, start: Values, rng: np.random.Generator, most: int
) -> list[tuple[float, HostArray]]:
    """For a caller that climbs on: the `most` highest peaks, and as many other ends of climbs, with their heights.

    Those are in turn the highest, as on the way up a narrow valley or at a bound; and the most often reached, since the
    highest may all lie in poles. It searches however costly the density is, since climbing on will be costly too.
    """
    with np.errstate(all="ignore"):
        search = _in_rounds(space, start, rng, max(thresholds.SEARCH_WORK, _work_of_a_climb(space)))[0]
    peaks = [(mode.log_density, mode.point) for mode in search.modes if mode.is_peak]
    found, ends = (sorted(each, key=lambda end: -end[0]) for each in (peaks, search.ends))
    del found[most:]
    for turn in range(most):
        ends = [end for end in ends if all(abs(end[0] - known) > _SAME_HEIGHT for known, _ in found)]
        if ends:
            heights = np.array([height for height, _ in ends])
            found.append(ends[(np.abs(heights - heights[:, None]) < _SAME_HEIGHT).sum(axis=0).argmax() * (turn % 2)])
    return found


def _in_rounds(space: SearchSpace, start: Values, rng: np.random.Generator, budget: float) -> "tuple[_Search, bool]":
    """The search, and whether its last round confirmed the others."""
    search = _Search(space, start, rng, budget)
    is_confirmed = search.round(budget)
    for number in range(1, thresholds.MOST_SEARCH_ROUNDS):
        if is_confirmed or search.work_left < 0:
            break
        earlier = search.notable
        search.round(budget * number)
        is_confirmed = search.has_explored and search.notable[0] in search.hits and {*search.notable} <= {*earlier}
    return search, is_confirmed


def _between(point: HostArray, other: HostArray) -> HostArray:
    return np.linspace(point, other, _POINTS_BETWEEN)


def _has_dip(heights: HostArray) -> bool:
    return bool((heights < np.minimum(np.maximum.accumulate(heights), heights[-1]) - _SHALLOW).any())


def _work_of_a_climb(space: SearchSpace) -> float:
    return _STEPS_A_CLIMB * (space.compiled.gradient_work + _WORK_A_COORDINATE * space.size)


class _Search:
    def __init__(self, space: SearchSpace, start: Values, rng: np.random.Generator, budget: float) -> None:
        self._space, self._start, self._rng, self._budget, self._spent = space, start, rng, budget, 0.0
        self.candidates, self._unmetered = Candidates(space, start, rng), space.objective(start)
        self.objective = RowObjective(self._log_density, self._value_and_grad)
        self.modes: list[Mode] = []
        """The heaviest first."""
        self.hits: set[Mode | None] = set()
        """Those that the latest round reached."""
        self.ends: list[tuple[float, HostArray]] = []
        self._explored: set[Mode] = set()
        self._resolutions: dict[int, int] = {}
        self._ranks_of: dict[Mode, tuple[int, ...]] = {}

    @property
    def work_left(self) -> float:
        overrun = thresholds.SEARCH_OVERRUN
        if weights.can_refine(self._space):
            overrun *= thresholds.MORE_FOR_FEW_UNKNOWNS
        elif self._space.size > weights.MOST_COORDINATES and not any(mode.is_peak for mode in self.notable):
            overrun = thresholds.OVERRUN_WITHOUT_A_PEAK
        return overrun * self._budget - self._spent

    @property
    def notable(self) -> list[Mode]:
        return weights.notable(self.modes, weights.margin(self._space))

    @property
    def has_explored(self) -> bool:
        return 0 < len(self.notable) <= thresholds.MOST_MODES and self._explored.issuperset(self.notable)

    def _log_density(self, points: HostArray) -> HostArray:
        self._spent += _WORK_OF_A_CALL + len(points) * self._space.compiled.value_work
        return self._unmetered.log_density(points)

    def _value_and_grad(self, points: HostArray) -> tuple[HostArray, HostArray]:
        self._spent += 4 * _WORK_OF_A_CALL + len(points) * _work_of_a_climb(self._space) / _STEPS_A_CLIMB
        return self._unmetered.value_and_grad(points)

    def round(self, budget: float) -> bool:
        """Says whether nearly all climbs led to one mode, with nothing else around it."""
        is_rugged = self._space.nonlinear and self._space.size <= weights.MOST_COORDINATES and not self._space.labels
        fewest = _FEWEST_CLIMBS_IF_RUGGED if is_rugged else _FEWEST_CLIMBS
        self._climbs = int(np.clip(budget / 2 / _work_of_a_climb(self._space), fewest, _MOST_CLIMBS))
        self._points = int(np.clip(budget / 4 / self._space.compiled.value_work, _FEWEST_POINTS, _MOST_POINTS))
        self._points = min(self._points, _MOST_POINTS_THAT_MAY_STALL) if self._space.may_stall else self._points
        starts, is_nonlinear = self._best_candidates(), np.isin(self._space.site_of, self._space.nonlinear)
        if is_nonlinear.any() and not is_nonlinear.all():
            # Or a frequency would run off to wherever a wrong amplitude does least harm.
            rest = self.objective.holding(is_nonlinear)
            starts[1:] = ascend(rest, starts[1:], self.candidates.widths, _STEPS_A_CLIMB // 4).points
        ends = self._climbed(starts)
        first, self.hits = self._absorbed(ends), set()
        self._explore(ends, first)
        shares = [mode is not None and [mode] == self.notable for mode in first]
        return bool(np.mean(shares) >= thresholds.AGREEING_CLIMBS)

    def _best_candidates(self) -> HostArray:
        """The start, and the winners of some groups. Those of small groups are diverse, and those of large ones good.

        A group is alike in one coordinate, so that a place which the prior disfavours has its winner too.
        """
        space, rng = self._space, self._rng
        most = batch_size(space.size, _MOST_CANDIDATES, _NUMBERS_IN_CANDIDATES)
        points = self.candidates.spread_out(min(self._points, max(most, _FEWEST_POINTS)))
        heights, chosen = self.objective.log_density(points), [0]
        columns = np.flatnonzero(np.isin(space.site_of, space.nonlinear or space.suspects))
        shares = (rng.permutation(self._climbs - 1) + rng.uniform()) / (self._climbs - 1)
        for size, share in zip(np.geomspace(4, len(points) / 8, len(shares)).astype(int), shares, strict=True):
            group = np.argsort(points[:, rng.choice(columns)])[int(share * (len(points) - size)) :][:size]
            chosen.append(group[heights[group].argmax()])
        return np.asarray(points[np.r_[chosen[:-1], heights.argmax()]])

    def uphill_from(self, values: Values) -> Mode | None:
        """None if it is one of the notable modes."""
        (mode,) = self._absorbed(self._climbed(self._space.point(values)[None]))
        return None if mode in self.notable else mode

    def _explore(self, ends: Ends, reached: list[Mode | None]) -> None:
        """Look around the highest end for as long as that leads higher, and around every notable mode once."""
        highest = -np.inf
        for number in range(thresholds.MOST_MODES):
            self.hits.update(reached)
            if self.work_left < 0 or (len(self.notable) > thresholds.MOST_MODES and number > 1):
                return
            new = [mode for mode in self.notable if mode not in self._explored][:_EXPLORED_AT_ONCE]
            has_risen = ends.log_densities[0] > highest + _GAIN and reached[0] not in new
            frontier = [mode.point for mode in new] + ([ends.points[0]] if has_risen else [])
            if number == 0 and self._resolutions:  # a rugged line shows its peak only where the rest is about right
                frontier += [*ends.points[1 : len(ends.points) // 2 : len(ends.points) // 4]]
            self._explored.update(new)
            highest = max(highest, ends.log_densities[0])
            if starts := [start for point in frontier for start in self._around(point)]:
                reached = self._absorbed(ends := self._climbed(np.array(starts)))
            elif not new:
                return

    def _climbed(self, starts: HostArray) -> Ends:
        """The highest end first."""
        ends = ascend(self.objective, starts, self.candidates.widths)
        if self._space.is_rough.any():  # a climb that a jump stopped goes on in the other coordinates
            ends = ascend(self.objective.holding(self._space.is_rough), ends.points, self.candidates.widths)
        self.ends += [end for end in zip(ends.log_densities, ends.points, strict=True) if end[0] > -np.inf]
        return Ends(*(each[np.argsort(-ends.log_densities)] for each in ends))

    def _around(self, point: HostArray) -> list[HostArray]:
        """The most promising starts that differ from the point in one coordinate, and its mirror images."""
        space, height = self._space, self.objective.log_density(point[None])[0]
        by_size = sorted(space.nonlinear, key=lambda name: space.program.sites[name].size)
        columns = [k for name in by_size for k in self._rng.permutation(np.flatnonzero(space.site_of == name))]
        columns = columns[: self._points // _FEWEST_ALONG_A_LINE]
        found, all_at_once = list[tuple[float, HostArray]](), point.copy()
        count = min(self._points // max(len(columns), 1), _FIRST_ALONG_A_LINE)
        for column in columns:
            peaks = self._peaks_along(point, column, self._resolutions.get(column, count))
            found += peaks
            if peaks and peaks[0][0] > height:
                all_at_once[column] = peaks[0][1][column]
        starts = [start for _, start in sorted(found, key=lambda peak: -peak[0])[: self._climbs // 2]]
        images = self.candidates.images(point)
        least = height if space.symmetry is not None else height - _FAR_BELOW
        starts += [*images[self.objective.log_density(images) > least]]
        return starts + ([all_at_once] if (all_at_once != point).sum() > 1 else [])

    def _peaks_along(self, point: HostArray, column: int, count: int) -> list[tuple[float, HostArray]]:
        """The highest few on one axis through the point, with their heights: those above it, and those beyond a dip."""
        values = self.candidates.along(column, count, point[column])
        line, here = np.tile(point, (len(values), 1)), np.searchsorted(values, point[column])
        line[:, column] = values
        heights = self.objective.log_density(line)
        lowest = np.r_[np.minimum.accumulate(heights[here::-1])[:0:-1], np.minimum.accumulate(heights[here:])]
        padded = np.r_[-np.inf, heights, -np.inf]
        stands_out = (heights > heights[here] + 0.01) | (heights > lowest + _GAIN)
        peaks = np.flatnonzero((heights > padded[:-2]) & (heights >= padded[2:]) & stands_out)
        if len(peaks) * _POINTS_A_PEAK > count and 8 * count * self._space.compiled.value_work < self.work_left:
            self._resolutions[column] = 4 * count  # they are so many that some were stepped over
            return self._peaks_along(point, column, 4 * count)
        return [(heights[k], line[k].copy()) for k in peaks[np.argsort(-heights[peaks])][:_PEAKS_A_LINE]]

    def _absorbed(self, ends: Ends) -> list[Mode | None]:
        """The mode at each end, which is added if it is new. None for an end that is too low to be worth weighing."""
        reached, weighed = list[Mode | None](), 0
        hopeless = thresholds.DOUBTFUL_LOG_MASS + min(_VOLUME_A_COORDINATE * self._space.size, _FAR_BELOW / 2)
        for row, (point, height, _, converged) in enumerate(zip(*ends, strict=True)):
            mode = self._known(point, converged) if height > -np.inf else None
            is_promising = weighed < _ALWAYS_WEIGHED or (self.modes and height > self.modes[0].log_density - hopeless)
            is_new = (is_promising and height > -np.inf) if mode is None else height > mode.log_density + _GAIN
            if is_new and (self.work_left > 0 or weighed < _ALWAYS_WEIGHED):
                mode, weighed = self._added(ends, row), weighed + 1
            reached.append(mode)
        return reached

    def _added(self, ends: Ends, row: int) -> Mode:
        space = self._space
        if space.is_exchangeable:
            ends.points[row] = space.relabelled(ends.points[row], self._start, np.arange(len(space.keys(self._start))))
        mode = mode_at(self.objective, ends, row, self.candidates.widths, space.is_rough)
        self._spent += _WORK_OF_A_HESSIAN * mode.root.size**1.5
        if mode.root.ndim == 1:  # those scales are too rough to tell volumes apart
            mode = replace(mode, log_mass=mode.log_density)
        known = self._known(mode.point, mode.is_peak)
        if known is not None and mode.log_density <= known.log_density + _GAIN:
            return known
        self.modes = weights.notable([mode, *(each for each in self.modes if each is not known)], np.inf)
        return mode

    def _known(self, point: HostArray, is_peak: bool) -> Mode | None:
        """The mode that the point belongs to, if it has been found. Components may be numbered in any way.

        A peak that is far below another is a mode of its own even with no dip between, since it may be far wider.
        """
        if not self.modes:
            return None
        space, points = self._space, [point] * len(self.modes)
        if space.sorting_site is not None:
            ranks = [self._ranks(mode) for mode in self.modes]
            by_ranks = {each: space.relabelled(point, self._start, np.array(each)) for each in set(ranks)}
            points = [by_ranks[each] for each in ranks]
        self._spent += len(self.modes) * _WORK_OF_A_CALL / 2  # plateaus give hundreds of modes
        distances = [mode.squared_distance(each) for mode, each in zip(self.modes, points, strict=True)]
        nearest, alike = self.modes[k := int(np.argmin(distances))], points[k]
        if distances[k] < _SAME_PLACE and (is_peak or nearest.is_peak):
            return nearest
        heights = self.objective.log_density(_between(alike, nearest.point))
        is_level = abs(heights[0] - heights[-1]) < 2 * _SHALLOW or not (is_peak and nearest.is_peak)
        return nearest if not _has_dip(heights) and (is_level or not np.allclose(alike, point)) else None

    def _ranks(self, mode: Mode) -> tuple[int, ...]:
        if mode not in self._ranks_of:
            keys = self._space.keys(self._space.values(mode.point, self._start))
            self._ranks_of[mode] = tuple(keys.argsort().argsort())
        return self._ranks_of[mode]
