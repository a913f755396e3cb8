"""Points to climb from: spread as widely as each prior, over many orders of magnitude, and where the data point."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpyro.distributions import constraints
from scipy.special import ndtri

from bayesdsl.graph.evaluate import Values, evaluate_on_host
from bayesdsl.graph.node import Node
from bayesdsl.numerics.arrays import HostArray, compact
from bayesdsl.numerics.ascent import LOG_WIDTH, UNKNOWN_WIDTH
from bayesdsl.numerics.transforms import IntervalMap
from bayesdsl.results.label_switching import Renaming, Symmetry
from bayesdsl.search.space import SearchSpace

_NEAR, _LINEAR, _LOGARITHMIC, _MAGNITUDE, _DATA = range(5)
_CHANCES = np.array([0.15, 0.3, 0.15, 0.15, 0.25])
_PRIOR_SPREADS = 3.0
_DECADES = 9.0  # below the prior's own scale, and on each side of 1 where it has none
_CAREFUL_REACH = 4.0
_VALUES_OF_AN_ARRAY = 64
_FEW_ELEMENTS = 12  # each of which is drawn in its own way
_ORDERED_POOL = 48
_MOST_EXCHANGED = 6


@dataclass(frozen=True)
class _Coordinates:
    """What the prior says of each coordinate. It is NaN where that is not known."""

    low: HostArray
    high: HostArray
    mean: HostArray
    spread: HostArray
    is_plain: HostArray
    """It is one element of a site, between those ends. Otherwise only its unconstrained value has a meaning."""


class Candidates:
    def __init__(self, space: SearchSpace, start: Values, rng: np.random.Generator) -> None:
        """`start` is a point where the density is positive. The held sites keep its values."""
        self._space, self._start, self._rng, self.origin = space, start, rng, space.point(start)
        parts = [self._described(name) for name in space.transforms]
        self._prior = prior = _Coordinates(*(np.concatenate(each) for each in zip(*parts, strict=True)))
        self._is_whole_line = np.isinf(prior.low) & np.isinf(prior.high) & prior.is_plain
        spread = np.nan_to_num(prior.spread, nan=UNKNOWN_WIDTH)
        self.widths = np.where(space.block.is_unbounded | self._is_whole_line, spread, LOG_WIDTH)
        """How far the posterior can spread in each coordinate, and so a step too."""
        if space.may_stall:
            self.widths = np.fmin(self.widths, np.where(self._is_whole_line, 1 + np.abs(self.origin), 1) / 2)
        self._data = _samples_of_data(space, start, rng)

    def _described(self, name: str) -> tuple[HostArray, ...]:
        site, transform = self._space.program.sites[name], self._space.transforms[name]
        size, prior = transform.unconstrained.size, self._space.program.factors[name]

        def known(node: Node | None, otherwise: float) -> HostArray:
            is_known = node is not None and node.reads <= self._start.keys() and site.support.joint is None
            found = evaluate_on_host([node], self._start)[0] if node and is_known else np.array(otherwise)
            return np.broadcast_to(found, transform.unconstrained.shape if is_known else size).ravel().astype(float)

        low, high = known(site.support.low, -np.inf), known(site.support.high, np.inf)
        mean, spread = known(site.mean, np.nan), np.sqrt(known(site.variance, np.nan))
        if site.support.is_whole_line and prior.value is site.variable and not site.event_shape:  # heavy tails
            mean = np.where(np.isfinite(mean), mean, known(prior.parameters.get("loc"), np.nan))
            spread = np.where(np.isfinite(spread), spread, 3 * known(prior.parameters.get("scale"), np.nan))
        if transform.inverse.op == "sub" and transform.inverse.reads != {name} and site.support.high is None:
            scale = spread if site.support.is_whole_line else known(prior.parameters.get("scale"), np.nan)
            low, mean, spread = np.full(size, -np.inf), np.zeros(size), scale  # an offset from its mean
        is_plain = (site.support.joint is None) & (np.isfinite(low) | np.isinf(high))
        mean[np.isinf(mean)], spread[np.isinf(spread) | (spread == 0)] = np.nan, np.nan
        return low, high, mean, spread, is_plain

    def spread_out(self, count: int) -> HostArray:
        """Whole points, the first of which is the start."""
        space, rng = self._space, self._rng
        kinds = rng.choice(len(_CHANCES), (count, space.size), p=_CHANCES)
        points = self._drawn(np.arange(space.size), kinds, rng.uniform(size=kinds.shape))
        centre = np.where(self._is_whole_line, np.nan_to_num(self._prior.mean), 0)
        for name in space.transforms:
            if (is_own := space.site_of == name).sum() > _FEW_ELEMENTS:
                points[:, is_own] = self._together(np.flatnonzero(is_own), centre[is_own], count)
            if isinstance(space.program.sites[name].support.joint, type(constraints.ordered_vector)):
                rows = rng.uniform(size=count) < 0.7
                points[np.ix_(rows, space.site_of == name)] = rng.choice(self._in_order(name), rows.sum())
        return np.vstack([self.origin, points[1:]])

    def _together(self, columns: HostArray, centre: HostArray, count: int) -> HostArray:
        """Among many independent elements some would always be wild. So most rows are drawn in, or have one value."""
        rng, shape = self._rng, (count, len(columns))
        kinds, way = np.broadcast_to(rng.choice([_NEAR, _LINEAR], (count, 1)), shape), rng.uniform(size=(count, 1))
        points = self._drawn(columns, kinds, rng.uniform(size=shape))
        common = self._drawn(columns[:1], rng.choice(len(_CHANCES), (count, 1)), rng.uniform(size=(count, 1)))
        drawn_in = (points - points.mean(axis=0)) * 1e-4 ** rng.uniform(size=(count, 1))
        return np.where(
            way < 0.2, points, drawn_in + np.where((way < 0.5) | ~self._is_whole_line[columns], common, centre)
        )

    def along(self, coordinate: int, count: int, now: float) -> HostArray:
        """Values of one coordinate in rising order, `now` among them. Those of each kind are evenly spread."""
        kinds = np.resize([_LINEAR, _LOGARITHMIC, _LINEAR, _MAGNITUDE, _LINEAR, _DATA], count)
        shares = (np.arange(count) + self._rng.uniform()) / count
        found = self._drawn(np.array([coordinate]), kinds[:, None], shares[:, None])[:, 0]
        nearby = self._rng.normal(size=count // 6) * 1e-4 ** self._rng.uniform(size=count // 6)
        return np.unique(np.r_[found, now + min(self.widths[coordinate], 3 + abs(now)) * nearby, now])

    def images(self, point: HostArray) -> HostArray:
        """The point with some sites changed in sign, and with two components of a mixture exchanged."""
        space, values = self._space, {**self._start, **self._space.values(point, self._start)}
        names = [name for name in space.suspects if self._is_whole_line[space.site_of == name].all()]
        flipped = [[name] for name in names[:_FEW_ELEMENTS]] + [names] * (len(names) > 1)
        found = [np.where(np.isin(space.site_of, some), -point, point) for some in flipped]
        found += [space.point(values | each) for each in self._exchanges(values)] if not space.is_exchangeable else []
        return np.reshape(found, (-1, space.size))

    def _exchanges(self, values: Values) -> Iterator[dict[str, HostArray]]:
        """Where something else tells the components apart, as a pinned first state does, their order matters."""
        sites = [self._space.program.sites[name] for name in self._space.transforms]
        for count in {length for site in sites for length in site.shape if 1 < length <= _MOST_EXCHANGED}:
            axes = {site.name: tuple(np.flatnonzero(np.equal(site.shape, count)).tolist()) for site in sites}
            renaming = Symmetry(count, {name: Renaming(each) for name, each in axes.items() if each})
            for pair in map(list, itertools.combinations(range(count), 2)):
                order = np.arange(count)
                order[pair] = pair[::-1]
                yield renaming.apply(values, order, np)

    def _drawn(self, columns: HostArray, kinds: HostArray, shares: HostArray) -> HostArray:
        """Unconstrained values. `shares` say how far through its range each lies."""
        rng, origin, is_whole_line = self._rng, self.origin[columns], self._is_whole_line[columns]
        low, high, mean, spread, is_plain = (each[columns] for each in vars(self._prior).values())
        reach = _PRIOR_SPREADS * spread
        first, last = np.fmax(mean - reach, low), np.fmin(mean + reach, high)
        log_spread = np.sqrt(np.log1p((spread / (mean - low)) ** 2))
        largest = np.where(is_whole_line, np.abs(mean) + reach, last - low)
        decades = np.where(np.isfinite(largest), np.log10(largest) - _DECADES * shares, _DECADES * (2 * shares - 1))
        signs = np.where(is_whole_line, rng.choice([-1, 1], kinds.shape), 1)
        by_kind: list[HostArray] = [
            np.array(np.nan),
            first + shares * (last - first),
            np.where(
                is_whole_line,
                mean + spread * ndtri(shares),
                low + (mean - low) * np.exp(log_spread * (1.3 * ndtri(shares) - log_spread / 2)),
            ),
            np.where(is_whole_line, 0, low) + signs * 10**decades,
            self._implied_by_data(kinds.shape, signs),
        ]
        values = np.select([kinds == kind for kind in range(len(by_kind))], by_kind)
        points = np.where(is_whole_line, values, IntervalMap(low, high).unconstrain(values))
        is_remote = is_whole_line & (np.abs(values - mean) > 2 * reach)
        near = origin + np.where(is_plain, np.fmin(self.widths[columns], 2), 1 + (kinds != _NEAR)) * ndtri(shares)
        points = np.where(np.isfinite(points) & is_plain & ~is_remote, points, near)
        if self._space.may_stall:
            return np.where(np.abs(points - origin) < _CAREFUL_REACH, points, near)
        return points

    def _implied_by_data(self, shape: tuple[int, ...], signs: HostArray) -> HostArray:
        """A place among the data, a rate or a slope in their units, or the log of one of these."""
        one, other = (self._data[self._rng.integers(self._data.size, size=shape)] for _ in range(2))
        forms = [one, one, one, signs / np.abs(one), signs * np.abs(one / other), signs * np.log(np.abs(one))]
        return np.asarray(np.choose(self._rng.integers(len(forms), size=shape), forms))

    def _in_order(self, name: str) -> HostArray:
        """Some unconstrained values of an ordered site."""
        site, rng, found = self._space.program.sites[name], self._rng, []
        inverse, (low, high) = self._space.transforms[name].inverse, self._space.program.ranges[name]
        for _ in range(_ORDERED_POOL):
            value = rng.choice(rng.choice(self._data.reshape(-1, _VALUES_OF_AN_ARRAY)), site.shape)
            value = value + 0.01 * value.std() * rng.normal(size=site.shape)
            value = np.where((value > low) & (value < high), value, low + (high - low) * rng.uniform(size=site.shape))
            found.append(evaluate_on_host([inverse], {**self._start, name: np.sort(value)})[0].ravel())
        own = self.origin[self._space.site_of == name]
        return np.where(np.isfinite(found).all(axis=1, keepdims=True), found, own)


def _samples_of_data(space: SearchSpace, start: Values, rng: np.random.Generator) -> HostArray:
    """Equally many numbers from each outcome and each predictor, end to end. A few of them are its spread."""
    arrays = {node: node.value for node in space.data if node.is_constant}
    arrays |= {node: start[min(node.reads)] for node in space.data if node.op == "variable"}
    found = []
    for array in map(compact, map(np.asarray, arrays.values())):
        if array.size > 1:
            some = array.flat[rng.integers(array.size, size=_VALUES_OF_AN_ARRAY)].astype(float)
            some[: _VALUES_OF_AN_ARRAY // 8] = some.std() * 10 ** rng.uniform(-1, 0.5, _VALUES_OF_AN_ARRAY // 8)
            found.append(some)
    return np.concatenate(found or [np.ones(_VALUES_OF_AN_ARRAY)])
