"""`rao_blackwell`: an estimator's mean given a sufficient statistic (Rao, 1945; Blackwell, 1947).

That mean is the same at any value of the unknowns. So it is found at one that makes the data likely, from data sets
that are listed or simulated there.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from bayesdsl.errors import ModelError
from bayesdsl.graph.jit import Jitted
from bayesdsl.language.model import Model
from bayesdsl.numerics.arrays import Array, HostArray, float64
from bayesdsl.numerics.batching import batch_size, batches
from bayesdsl.sampling.options import chosen_seed, whole_number
from bayesdsl.studies.design import Design
from bayesdsl.studies.estimators import (
    ByRow,
    Data,
    Estimator,
    as_table,
    called,
    in_words,
    one_data_set,
    real_numbers,
    rows_of,
)
from bayesdsl.studies.lattice import DEPTHS, PILOT, Lattice, OutcomeDensity

_LEAST_HITS = 500
_RIM_SHARE = 1e-5
_NEIGHBOURS = 0.02
_REACH = 4
_MOST_CURVED = 6
_POINTS, _GRADIENTS = 3, 8
_TOLERANCE = 1e-6
_MOST_DIMENSIONS = 2  # in which few data sets lie along an edge
_ADVICE = (
    "The estimator's mean given this statistic would depend on the parameters. Add the missing summaries of the data "
    "to the statistic."
)
_Statistic = Callable[[Mapping[str, Array]], Array]
_MOST_SIMULATED_NUMBERS = 2**23
_MOST_REFERENCES = 60


def rao_blackwell(
    m: Model,
    estimator: Any,
    statistic: Any,
    *,
    at: Mapping[str, Any] | None = None,
    replicates: int = 200_000,
    seed: int | None = None,
) -> "RaoBlackwell":
    """An estimator's mean given a sufficient statistic: it has the same bias, and no more risk under a convex loss.

    Args:
        m: The model. Its own data give only the shapes.
        estimator: A function of `{observed site: value}`.
        statistic: The sufficient statistic, as a function of the same data. It is checked for sufficiency.
        at: `{site: points}`, some plausible values of the unknowns. Only those with improper priors need them.
        replicates: How many data sets to simulate, where they cannot be summed over.
        seed: Fixes those data sets.

    Returns:
        A `RaoBlackwell`. Call it with `{observed site: value}`, or give it to `bd.risk`. Its `mcse(data)` is the
        Monte Carlo error of the estimate.

    Example:
        >>> @bd.model
        ... def tosses():
        ...     bd.observe("x", dist.Bernoulli(bd.sample("p", dist.Beta(1, 1))), shape=4)
        >>> improved = bd.rao_blackwell(tosses(), lambda data: data["x"][0], lambda data: data["x"].sum())
        >>> print(improved({"x": [1, 0, 0, 0]}).round(6))
        0.25
    """
    if not callable(statistic):
        raise ModelError(f"statistic must be a function, as in lambda data: data['x'].sum(); got {statistic!r}.")
    return RaoBlackwell(m, estimator, statistic, at, whole_number("replicates", replicates, 10_000), chosen_seed(seed))


class RaoBlackwell:
    """What `bd.rao_blackwell` returns. Call it with `{observed site: value}`, or give it to `bd.risk`.

    Attributes:
        seed: The seed that repeats its estimates.
    """

    @float64()
    def __init__(self, m: Model, estimator: Any, statistic: Any, at: Any, replicates: int, seed: int) -> None:
        self._arguments, design = (m, estimator, statistic, at, replicates, seed), Design(m)
        self._design, self._estimator, self.seed = design, Estimator(estimator, None, "The estimator"), seed
        self._lattice = lattice = Lattice(design.statements, design.outcomes)
        self._replicates = min(
            replicates, max(_MOST_SIMULATED_NUMBERS // sum(site.size for site in lattice.sites), 10_000)
        )
        self._unknowns = [name for name in design.unknowns if name in lattice.density.reads]

        def flat(data: Mapping[str, Array]) -> Array:
            parts = jax.tree.leaves(called(statistic, data)) or [None]
            return jnp.concatenate([1.0 * real_numbers(part, "The statistic").ravel() for part in parts])

        self._statistic, self._log_likelihood = ByRow(flat), Jitted(lattice.density.of_one)
        self._plausible = self._plausible_values(at)
        self._references: list[_Grouped | _Smoothed] = []
        _require_sufficient(design, lattice.density, flat, self._plausible, seed)

    def __reduce__(self) -> tuple[Any, ...]:
        return RaoBlackwell, self._arguments

    def __call__(self, data: Mapping[str, Any]) -> Any:
        return self._of_one(data)[0]

    def mcse(self, data: Mapping[str, Any]) -> Any:
        """The Monte Carlo error of the estimate for these data: 0 where it was summed."""
        return self._of_one(data)[1]

    def for_each(self, data: Data) -> HostArray:
        """The estimates for many data sets, given as `{observed site: (data set, ...)}`."""
        return self.with_errors(data)[0]

    def __repr__(self) -> str:
        return f"Rao-Blackwell estimator: a function of {self._design.outcomes}"

    def _of_one(self, data: Mapping[str, Any]) -> list[HostArray]:
        return [each[0] for each in self.with_errors(rows_of(one_data_set(self._design, data), None))]

    @float64()
    def with_errors(self, data: Data) -> tuple[HostArray, HostArray, HostArray]:
        """The estimates, their Monte Carlo errors, and a number that is the same for rows that share an error."""
        statistics = self._statistic(data)
        _, first, group = np.unique(_keys_of(statistics), return_index=True, return_inverse=True)
        values, found, left = statistics[first], None, np.arange(len(first))
        sources = np.zeros(len(first), int)
        for number in range(_MOST_REFERENCES):
            if is_new := number == len(self._references):
                anchor = left[len(left) // 2]
                self._references.append(self._reference(rows_of(data, first[anchor]), values[anchor]))
            is_covered, figures = self._references[number](values[left])
            if is_new and not is_covered[len(left) // 2]:
                self._references.pop()
                break
            found = np.empty((2, len(values), *figures.shape[2:])) if found is None else found
            found[:, left[is_covered]] = figures
            sources[left[is_covered]] = sources.max() + 1 + self._references[number].sources(values[left[is_covered]])
            if not (left := left[~is_covered]).size:
                return found[0, group.ravel()], found[1, group.ravel()], sources[group.ravel()]
        raise ModelError(
            f"Too few simulated data sets have a statistic near {values[left[len(left) // 2]]}. Give a statistic with "
            "fewer elements, or more replicates=."
        )

    def _reference(self, data: Data, value: HostArray) -> "_Grouped | _Smoothed":
        design, point = self._design, self._likeliest(data)
        pilot = design.simulated(point, PILOT, self.seed, design.outcomes)
        if (states := self._lattice.at(point, pilot, DEPTHS[0])) is not None:
            exact = _Grouped(self._statistic(states.values), self._means(states.values), states.chances, states.is_rim)
            if not self._estimator.draws_actions and exact(value[None])[0].all():
                return exact
        sample = design.simulated(point, self._replicates, self.seed + len(self._references), design.outcomes)
        statistics, estimates = self._statistic(sample), self._means(sample)
        grouped = _Grouped(statistics, estimates)
        return grouped if grouped(value[None])[0].all() else _Smoothed(statistics, estimates, value)

    def _means(self, data: Data) -> HostArray:
        actions, chances = self._estimator(data, self.seed)
        return np.asarray(np.einsum("nk,nk...->n...", chances, 1.0 * actions))

    def _plausible_values(self, at: Any) -> dict[str, HostArray]:
        design = self._design
        if at is None and (improper := [n for n in design.unknowns if not design.statements.sites[n].is_proper]):
            raise ModelError(
                f"'{improper[0]}' has an improper prior, so no plausible values can be drawn. Give a few, as in "
                f"at={{'{improper[0]}': [1, 2]}}."
            )
        parts = [design.simulated(point, PILOT, self.seed, self._unknowns) for point in design.points(at)]
        return {name: np.concatenate([part[name] for part in parts]) for name in self._unknowns}

    def _likeliest(self, data: Data) -> dict[str, HostArray]:
        logs = self._lattice.density(self._plausible, data)
        start = rows_of(self._plausible, logs.argmax())
        sites = self._design.statements.sites
        moving = {
            name: each for name, each in start.items() if each.dtype.kind == "f" and not sites[name].support.joint
        }
        sizes = np.cumsum([each.size for each in moving.values()])[:-1]

        def point(flat: HostArray) -> dict[str, HostArray]:
            parts = zip(moving.items(), np.split(flat, sizes), strict=False)
            return {**start, **{name: part.reshape(each.shape) for (name, each), part in parts}}

        def cost(flat: HostArray) -> float:
            return -float(self._log_likelihood({**data, **point(flat)}))

        flat = np.concatenate([np.empty(0), *(each.ravel() for each in moving.values())])
        flat = _first_possible(cost, flat)
        return point(scipy.optimize.minimize(cost, flat, method="Nelder-Mead").x if moving else flat)


def _keys_of(statistics: HostArray) -> HostArray:
    """One for each row, equal for rows that differ only by rounding."""
    fraction, power = np.frexp(statistics)
    rounded = np.ascontiguousarray(np.ldexp(np.round(fraction * 2.0**36), power - 36) + 0.0)
    return (rounded if rounded.shape[1] == 1 else rounded.view(f"V{rounded[0].nbytes}")).ravel()


class _Grouped:
    """The mean over the data sets with the very same statistic: listed with their `chances`, or else simulated."""

    def __init__(
        self,
        statistics: HostArray,
        estimates: HostArray,
        chances: HostArray | None = None,
        is_rim: HostArray | bool = False,
    ) -> None:
        keys, group = np.unique(_keys_of(statistics), return_inverse=True)
        weights = np.ones(len(group)) if chances is None else chances
        totals, columns = np.bincount(group, weights), estimates.reshape(len(group), -1)

        def means_of(columns: HostArray) -> HostArray:
            return np.column_stack([np.bincount(group, weights * each) / totals for each in columns.T])

        means = means_of(columns)
        if chances is None:
            is_sure, errors = totals >= _LEAST_HITS, np.sqrt(means_of((columns - means[group]) ** 2) / totals[:, None])
        else:
            is_sure, errors = np.bincount(group, chances * is_rim) <= _RIM_SHARE * totals, np.zeros(means.shape)
        self._keys = keys[is_sure]
        self._figures = np.stack([means, errors]).reshape(2, len(keys), *estimates.shape[1:])[:, is_sure]

    def __call__(self, values: HostArray) -> tuple[HostArray, HostArray]:
        """Which values of the statistic it covers; and their means and Monte Carlo errors, as (2, value, ...)."""
        keys = _keys_of(values)
        is_covered = np.isin(keys, self._keys)
        return is_covered, self._figures[:, np.searchsorted(self._keys, keys[is_covered])]

    def sources(self, values: HostArray) -> HostArray:
        """A number that is the same for values whose means come from the same data sets."""
        return np.arange(len(values))


class _Smoothed:
    """The mean by local polynomial regression. It covers values whose neighbours are about as near as the anchor's."""

    def __init__(self, statistics: HostArray, estimates: HostArray, anchor: HostArray) -> None:
        spread = statistics.std(axis=0)
        self._scale, self._shape = np.where(spread > 0, spread, 1.0), estimates.shape[1:]
        self._tree = scipy.spatial.KDTree(statistics / self._scale)
        self._estimates = estimates.reshape(len(estimates), -1)
        self._count = int(_NEIGHBOURS * len(estimates))
        self._reach = _REACH ** (1 / len(anchor)) * self._tree.query(anchor / self._scale, [self._count])[0].item()

    def __call__(self, values: HostArray) -> tuple[HostArray, HostArray]:
        values = values / self._scale
        is_covered = self._tree.query_ball_point(values, self._reach, return_length=True) >= self._count
        near, numbers = values[is_covered], self._count * (values.shape[1] ** 2 + self._estimates.shape[1])
        parts = [self._fitted(near[rows]) for rows in batches(len(near), batch_size(numbers, len(near)))]
        return is_covered, np.concatenate([np.empty((2, 0, *self._shape)), *parts], axis=1)

    def sources(self, values: HostArray) -> HostArray:
        """The nearest of a few centres, whose cells hold about as many data sets as one fit uses."""
        centres = scipy.spatial.KDTree(self._tree.data[: round(1 / _NEIGHBOURS)])
        return np.asarray(centres.query(values / self._scale)[1])

    def _fitted(self, values: HostArray) -> HostArray:
        rows = self._tree.query(values, self._count)[1]
        offsets, estimates = self._tree.data[rows] - values[:, None], self._estimates[rows]
        design = np.concatenate([np.ones((*rows.shape, 1)), offsets / (self._reach or 1.0)], axis=2)
        if 1 < values.shape[1] <= _MOST_CURVED:  # the neighbours then reach far enough for a plane to be biased
            first, second = np.triu_indices(design.shape[2])
            design = design[..., first] * design[..., second]
        inverse = np.linalg.pinv(design.mT @ design, hermitian=True)
        coefficients = inverse @ (design.mT @ estimates)
        errors = np.sqrt(((estimates - design @ coefficients) ** 2).mean(axis=1) * inverse[:, 0, :1])
        return np.stack([coefficients[:, 0], errors]).reshape(2, len(values), *self._shape)


def _require_sufficient(
    design: Design, density: OutcomeDensity, statistic: _Statistic, plausible: Data, seed: int
) -> None:
    """Refuses a statistic if likelihood ratios are seen to depend on more of the data. To pass is no proof."""
    if not plausible:
        raise ModelError("The data depend on no unknown, so there is nothing to estimate. Declare one with bd.sample.")
    rng, count, by_row = np.random.default_rng(seed), len(next(iter(plausible.values()))), ByRow(statistic)

    def log_ratio(data: Data, point: Data, other: Data) -> Array:
        return density.of_one({**data, **other}) - density.of_one({**data, **point})

    gradients_of = Jitted(
        jax.vmap(lambda data, *pair: (jax.grad(log_ratio)(data, *pair), jax.jacrev(statistic)(data)), (0, None, None))
    )
    for _ in range(_POINTS):
        point, other = (rows_of(plausible, row) for row in rng.integers(count, size=2))
        data = design.simulated(point, PILOT, seed, design.outcomes)
        moved = {name: _perturbed(design, name, each, rng) for name, each in point.items()}
        for rival in (other, moved):
            statistics, ratios = by_row(data), density(data, rival) - density(data, point)
            _compare_ties(data, statistics, ratios)
            _compare_supports(statistics, ratios > -np.inf)
            # Whole numbers have no gradient, nor has a function that JAX cannot trace.
            with contextlib.suppress(TypeError):
                _compare_gradients(*gradients_of(rows_of(data, slice(_GRADIENTS)), point, rival))


def _perturbed(design: Design, name: str, value: HostArray, rng: np.random.Generator) -> HostArray:
    support = design.statements.sites[name].support
    if support.is_discrete or support.joint is not None:
        return value
    return np.asarray(np.where(value == 0, 1.0, value) * rng.uniform(0.7, 0.95, value.shape))


def _compare_ties(data: Data, statistics: HostArray, ratios: HostArray) -> None:
    _, first, group = np.unique(_keys_of(statistics), return_index=True, return_inverse=True)
    differs = ~np.isclose(ratios, ratios[first[group]], _TOLERANCE, _TOLERANCE, equal_nan=True)
    if differs.any():
        row = int(differs.argmax())
        raise ModelError(
            f"The statistic is not sufficient: it is {statistics[row]} both for {in_words(data, row)} and for "
            f"{in_words(data, first[group[row]])}, whose likelihoods are not proportional. {_ADVICE}"
        )


def _compare_supports(statistics: HostArray, is_possible: HostArray) -> None:
    """The statistic must tell which data a rival value rules out. So neighbours agree on that, but along an edge."""
    fewer = min(is_possible.sum(), (~is_possible).sum())
    if statistics.shape[1] > _MOST_DIMENSIONS or fewer < len(is_possible) / 10 or np.isnan(statistics).any():
        return
    ranks = scipy.stats.rankdata(statistics, axis=0)
    nearest = scipy.spatial.KDTree(ranks).query(ranks, [2])[1][:, 0]
    if (is_possible != is_possible[nearest]).sum() > fewer / 2:
        raise ModelError(
            "The statistic is not sufficient: it does not tell which values of the unknowns the data rule out. "
            f"{_ADVICE}"
        )


def _compare_gradients(of_ratio: Any, of_statistic: Any) -> None:
    """Along any change of the data that keeps the statistic, the ratio must stay as it is."""
    for row, gradient in enumerate(as_table(of_ratio)):
        directions = as_table(rows_of(of_statistic, row)).T
        if np.isfinite(gradient).all() and np.isfinite(directions).all():
            directions = directions / np.maximum(np.linalg.norm(directions, axis=0), 1e-300)
            rest = gradient - directions @ np.linalg.lstsq(directions, gradient)[0]
            if np.linalg.norm(rest) > _TOLERANCE * np.linalg.norm(gradient):
                raise ModelError(
                    "The statistic is not sufficient: likelihood ratios change with the data while it stays the same. "
                    f"{_ADVICE}"
                )


def _first_possible(cost: Callable[[HostArray], float], start: HostArray) -> HostArray:
    """A support that moves with the unknowns may hold the data only at larger or smaller values."""
    for power in range(40):
        for trial in (start * 2.0**power, start / 2.0**power, start - 2.0**power, start + 2.0**power):
            if np.isfinite(cost(trial)):
                return trial
    raise ModelError(
        "None of the parameter values that were tried can give these data. Check the data, or give plausible "
        "parameter values in at=."
    )
