"""`rao_blackwell`: an estimator's mean given a sufficient statistic."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize

from bayesdsl.errors import ModelError
from bayesdsl.language.model import Model
from bayesdsl.numerics.arrays import Array, HostArray, float64
from bayesdsl.sampling.options import chosen_seed, whole_number
from bayesdsl.studies.design import Design
from bayesdsl.studies.rules.conditional_means import Grouped, Smoothed, keys_of
from bayesdsl.studies.rules.functions import ByRow, Data, Estimator, called, one_data_set, real_numbers, rows_of
from bayesdsl.studies.rules.lattice import DEPTHS, PILOT, Lattice
from bayesdsl.studies.rules.sufficiency import require_sufficient

_NUMBERS_AT_ONCE = 2**23
_MOST_REFERENCES = 60


def rao_blackwell(
    m: Model,
    estimator: Any,
    statistic: Any,
    *,
    at: Mapping[str, Any] | None = None,
    replicates: int = 200_000,
    seed: int | None = None,
) -> "Improved":
    """The estimator's mean given the statistic: it has the same bias, and no more risk under a convex loss.

    Both are functions of `{observed site: value}`. `at={site: points}` gives plausible values of the unknowns, and is
    needed only for those with improper priors. `replicates` are simulated where the data cannot be summed over.
    """
    if not callable(statistic):
        raise ModelError(f"statistic must be a function, as in lambda data: data['x'].sum(); got {statistic!r}.")
    return Improved(m, estimator, statistic, at, whole_number("replicates", replicates, 10_000), chosen_seed(seed))


class Improved:
    """Call it with `{observed site: value}`, or give it to `bd.risk`.

    The conditional mean is the same at any value of the unknowns, so it is found at one that makes the data likely.
    """

    @float64()
    def __init__(self, m: Model, estimator: Any, statistic: Any, at: Any, replicates: int, seed: int) -> None:
        self._arguments, design = (m, estimator, statistic, at, replicates, seed), Design(m)
        self._design, self._estimator, self.seed = design, Estimator(estimator, None, "The estimator"), seed
        self._lattice = lattice = Lattice(design.statements, design.outcomes)
        self._replicates = min(replicates, max(_NUMBERS_AT_ONCE // sum(site.size for site in lattice.sites), 10_000))
        self._unknowns = [name for name in design.unknowns if name in lattice.density.reads]

        def flat(data: Mapping[str, Array]) -> Array:
            parts = jax.tree.leaves(called(statistic, data)) or [None]
            return jnp.concatenate([1.0 * real_numbers(part, "The statistic").ravel() for part in parts])

        self._statistic, self._log_likelihood = ByRow(flat), jax.jit(lattice.density.of_one)
        self._plausible = self._plausible_values(at)
        self._references: list[Grouped | Smoothed] = []
        require_sufficient(design, lattice.density, flat, self._plausible, seed)

    def __reduce__(self) -> tuple[Any, ...]:
        return Improved, self._arguments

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
        _, first, group = np.unique(keys_of(statistics), return_index=True, return_inverse=True)
        values, found, left = statistics[first], None, np.arange(len(first))
        sources = np.zeros(len(first), int)
        for turn in range(_MOST_REFERENCES):
            if is_new := turn == len(self._references):
                anchor = left[len(left) // 2]
                self._references.append(self._reference(rows_of(data, first[anchor]), values[anchor]))
            is_covered, figures = self._references[turn](values[left])
            if is_new and not is_covered[len(left) // 2]:
                self._references.pop()
                break
            found = np.empty((2, len(values), *figures.shape[2:])) if found is None else found
            found[:, left[is_covered]] = figures
            sources[left[is_covered]] = sources.max() + 1 + self._references[turn].sources(values[left[is_covered]])
            if not (left := left[~is_covered]).size:
                return found[0, group.ravel()], found[1, group.ravel()], sources[group.ravel()]
        raise ModelError(
            f"Too few simulated data sets have a statistic near {values[left[len(left) // 2]]}. Give a statistic with "
            "fewer elements, or more replicates=."
        )

    def _reference(self, data: Data, value: HostArray) -> Grouped | Smoothed:
        design, point = self._design, self._likeliest(data)
        pilot = design.simulated(point, PILOT, self.seed, design.outcomes)
        if (states := self._lattice.at(point, pilot, DEPTHS[0])) is not None:
            exact = Grouped(self._statistic(states.values), self._means(states.values), states.chances, states.is_rim)
            if not self._estimator.draws_actions and exact(value[None])[0].all():
                return exact
        sample = design.simulated(point, self._replicates, self.seed + len(self._references), design.outcomes)
        statistics, estimates = self._statistic(sample), self._means(sample)
        grouped = Grouped(statistics, estimates)
        return grouped if grouped(value[None])[0].all() else Smoothed(statistics, estimates, value)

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
        moving = {
            name: each for name, each in start.items() if self._design.statements.sites[name].support.joint is None
        }
        moving = {name: each for name, each in moving.items() if each.dtype.kind == "f"}
        sizes = np.cumsum([each.size for each in moving.values()])[:-1]

        def point(flat: HostArray) -> dict[str, HostArray]:
            parts = zip(moving.items(), np.split(flat, sizes), strict=False)
            return {**start, **{name: part.reshape(each.shape) for (name, each), part in parts}}

        def cost(flat: HostArray) -> float:
            return -float(self._log_likelihood({**data, **point(flat)}))

        flat = np.concatenate([np.empty(0), *(each.ravel() for each in moving.values())])
        flat = _first_possible(cost, flat)
        return point(minimize(cost, flat, method="Nelder-Mead").x if moving else flat)


def _first_possible(cost: Callable[[HostArray], float], start: HostArray) -> HostArray:
    """A support that moves with the unknowns may hold the data only at larger or smaller values."""
    for power in range(40):
        for trial in (start * 2.0**power, start / 2.0**power, start - 2.0**power, start + 2.0**power):
            if np.isfinite(cost(trial)):
                return trial
    raise ModelError("No value of the unknowns that was tried can give these data. Check them, or give one in at=.")
