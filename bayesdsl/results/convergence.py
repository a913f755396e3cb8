"""Whether draws can be trusted: the figures of `diagnostics.py` against their limits, and the problems that follow."""

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from bayesdsl.errors import Problem, listed
from bayesdsl.numerics.arrays import HostArray, Shape, element_name
from bayesdsl.results.compact import column_blocks, flattened
from bayesdsl.results.diagnostics import Diagnostics, can_be_judged, diagnose
from bayesdsl.results.nested_rhat import GROUPS, are_many, largest_z_by_chance
from bayesdsl.results.records import Arrays, StepReport

LARGEST_R_HAT = 1.01
LEAST_ESS = 400.0  # below this, R-hat and the ESS itself are unreliable
LONGER_WARMUP = (
    "Give a longer warmup= (burn-in). If that does not help, the posterior may have several modes or be improper."
)
_FAR_APART = 1.1
_DIVERGENCES_AN_EFFECTIVE_DRAW = 0.002  # in a funnel, 5 in 1,000 hid 6% of the mass
_CHANCE_DIVERGENCES = 4
_BY_CHANCE = 1e-3
_SMALL = 2**16  # numbers in all draws
_SCREENED = 10_000  # of more elements, only those that look worst are diagnosed in full
_LONG_CHAIN = 200  # among thousands of shorter ones, a few may refuse every move by chance

WorstElements = Mapping[str, str]
"""By quantity, the scalar of it that a message names, such as `theta[3]`."""

_SHORTEST = 5  # a chain may begin with a few draws far in a tail by chance
_MARGIN = 0.15  # of the range of the later draws, which puts a Normal's limit at about 5.5 sd
_FEWEST_VALUES = 5  # of an integer: a rare label is no outlier
_FEWEST_LATER_DRAWS = 100


@dataclass(frozen=True)
class Naming:
    """How a message names the scalars of each quantity."""

    labels: Mapping[str, Sequence[Sequence[object]]] = field(default_factory=dict)
    """Along each axis; empty for an axis that has none."""
    cells: Arrays = field(default_factory=dict)
    """For a quantity of which only some elements are judged: which."""

    def worst(self, name: str, scores: HostArray) -> str:
        cells, place = self.cells.get(name), np.argmax(scores)
        shape, place = (scores.shape, place) if cells is None else (cells.shape, np.flatnonzero(cells)[place])
        index, axes = [int(at) for at in np.unravel_index(place, shape)], self.labels.get(name, ())
        if len(axes) != len(index):
            return element_name(name, tuple(index))
        places = zip(index, axes, shape, strict=True)
        return element_name(name, tuple(str(levels[at]) if len(levels) == size else at for at, levels, size in places))


@dataclass(frozen=True)
class _Worst:
    """The worst figures among one quantity's scalars. An undefined figure counts as sound."""

    ess: float
    bulk_ess: float
    ess_at: str
    r_hat: float
    apart: str | None
    """A scalar whose R-hat is too large, and for many chains not by chance; with that figure."""
    frozen_at: str | None
    """A scalar that should vary, and never moved in some chain."""
    is_finite: bool
    drift: float
    drift_at: str
    is_partial: bool


@dataclass(frozen=True)
class Assessment:
    worst: Mapping[str, _Worst]
    chains: int
    length: int
    scalars: int
    sorted_by: str | None = None
    """Set if the components of a mixture changed places, and were sorted by this site for judging."""

    @classmethod
    def of(
        cls,
        draws: Arrays,
        continuous: Collection[str],
        naming: Naming | None = None,
        prepare: Callable[[str, HostArray], HostArray] = lambda name, block: block,
        ess: float | None = None,
    ) -> "Assessment":
        """`continuous` names the sites that have a density, and so cannot be certain.

        Labels and large quantities go in blocks, each after `prepare`. Given an `ess`, they end at one that fails.
        """
        scalars, worst = sum(array[0, 0].size for array in draws.values()), {}
        small = _diagnosed_together(draws)
        for name, array in draws.items():
            blocks, is_screened = [], array[0, 0].size > _SCREENED
            for block in column_blocks(array) if array.size else ():
                diagnostics = small.get(name) or diagnose(prepare(name, block), only_the_worst=is_screened)
                blocks.append(found := _figures(block, diagnostics, name in continuous))
                if ess is not None and (found["ess"].min() < ess or found["r_hat"].max() > LARGEST_R_HAT):
                    break
            if blocks:
                worst[name] = _worst(name, array.shape[2:], blocks, scalars, naming or Naming())
        chains, length = next((array.shape[:2] for array in draws.values()), (1, _LONG_CHAIN))
        return cls(worst, chains, length, scalars)

    @property
    def ess(self) -> float:
        return min((each.ess for each in self.worst.values()), default=np.inf)

    @property
    def bulk_ess(self) -> float:
        return min((each.bulk_ess for each in self.worst.values()), default=np.inf)

    @property
    def r_hat(self) -> float:
        return max((each.r_hat for each in self.worst.values()), default=1.0)

    @property
    def is_partial(self) -> bool:
        return any(each.is_partial for each in self.worst.values())

    @property
    def is_frozen(self) -> bool:
        return any(each.frozen_at for each in self.worst.values())

    @property
    def drifting(self) -> WorstElements:
        return {
            name: each.drift_at
            for name, each in self.worst.items()
            if each.drift > largest_z_by_chance(2 * self.scalars)
        }

    def meets(self, ess: float) -> bool:
        return self.ess >= ess and self.r_hat <= LARGEST_R_HAT and not self.is_frozen and not self.drifting

    def problems(self, ess: float, more: str) -> list[Problem]:
        """`more` says how to get more draws."""
        if not can_be_judged(self.chains, self.length):
            return [
                Problem(
                    "too_few_draws", f"With {self.length} draws a chain, there are too few to judge convergence. {more}"
                )
            ]
        found = []
        if self.sorted_by is not None:
            message = (
                "Label switching: the components of the mixture change places between draws or chains, so a summary of "
                f"one component blends several. Use bd.relabel(m, fit, by={self.sorted_by!r})."
            )
            found.append(Problem("label_switching", message, [self.sorted_by]))
        if stuck := {name: each.frozen_at for name, each in self.worst.items() if each.frozen_at}:
            message = (
                f"{listed(stuck.values())} never moved in at least one chain, so the draws do not describe the "
                "posterior. If you chose the kernel yourself, correct its proposal or remove it from kernels=. "
                "Otherwise, look for a point at which the density is infinite."
            )
            found.append(Problem("stuck", message, stuck))
        if broken := [name for name, each in self.worst.items() if not each.is_finite]:
            message = (
                f"{listed(broken)} has draws that are NaN or infinite. Look for an overflow or a log of a negative "
                "number."
            )
            found.append(Problem("not_finite", message, broken))
        moving = {name: each for name, each in self.worst.items() if name not in stuck}
        if apart := {name: each.apart for name, each in moving.items() if each.apart}:
            found.append(self._disagreement(apart, max(each.r_hat for each in moving.values()), more))
        found += drift_problems(self.drifting)
        if scarce := {name: f"{each.ess_at} ({each.ess:.0f})" for name, each in moving.items() if each.ess < ess}:
            message = f"The effective sample size (ESS) is below {ess:,.0f} for {listed(scarce.values())}. {more}"
            found.append(Problem("ess", message, scarce))
        return found

    def _disagreement(self, apart: WorstElements, r_hat: float, more: str) -> Problem:
        statistic, advice = "R-hat", more
        if are_many(self.chains):
            statistic, advice = "nested R-hat", f"The chains have not forgotten their starting values. {LONGER_WARMUP}"
        elif r_hat > _FAR_APART and self.length >= 100:
            advice = (
                "The posterior may have several modes or be improper, or the data may not identify some parameters. "
                f"Compare the chains with bd.plot.trace, and tighten the priors or order the parameters. {more}"
            )
        message = f"The chains disagree: {statistic} is above {LARGEST_R_HAT} for {listed(apart.values())}. {advice}"
        return Problem("r_hat", message, apart)


def _diagnosed_together(draws: Arrays) -> dict[str, Diagnostics]:
    """Of the small continuous quantities, for which a call of its own would cost more than the work in it."""
    small = {name: flattened(each) for name, each in draws.items() if each.dtype == float and 0 < each.size < _SMALL}
    if not small:
        return {}
    found = vars(diagnose(np.concatenate(list(small.values()), axis=2))).values()
    spans = itertools.pairwise(np.cumsum([0, *(each.shape[2] for each in small.values())]))
    return {name: Diagnostics(*(each[a:b] for each in found)) for name, (a, b) in zip(small, spans, strict=True)}


def _figures(draws: HostArray, found: Diagnostics, is_continuous: bool) -> Arrays:
    """Of each scalar of (chain, draw, scalar)."""
    never = np.zeros(draws.shape[2], bool)
    bulk = np.where(np.isnan(found.ess_bulk), np.inf, found.ess_bulk)
    return {
        "bulk": bulk,
        "ess": np.fmin(bulk, found.ess_tail),
        "r_hat": np.where(np.isnan(found.r_hat), 1.0, found.r_hat),
        "agreement": found.agreement,
        "drift": found.drift,
        "frozen": _frozen(draws) if is_continuous and draws.shape[1] > 1 else never,
        "broken": np.asarray(~np.isfinite(draws).all(axis=(0, 1))) if draws.dtype.kind == "f" else never,
    }


def _worst(name: str, shape: Shape, blocks: Sequence[Arrays], scalars: int, naming: Naming) -> _Worst:
    found = {key: np.concatenate([each[key] for each in blocks]) for key in blocks[0]}
    ess, r_hat, frozen, drift = found["ess"], found["r_hat"], found["frozen"], found["drift"]
    clear_r_hat = np.where(found["agreement"] * scalars < _BY_CHANCE, r_hat, 1)

    def at(scores: HostArray) -> str:
        return naming.worst(name, np.resize(scores, shape))  # what it repeats comes after the first of the worst

    return _Worst(
        ess.min(),
        found["bulk"].min(),
        at(-ess),
        r_hat.max(),
        f"{at(clear_r_hat)} ({clear_r_hat.max():.3f})" if clear_r_hat.max() > LARGEST_R_HAT else None,
        at(frozen) if frozen.any() else None,
        not found["broken"].any(),
        drift.max(),
        at(drift),
        len(ess) < math.prod(shape),
    )


def drift_problems(drifting: WorstElements) -> list[Problem]:
    message = (
        f"The chains have not forgotten their starting values: {listed(drifting.values())} still drifts. "
        f"{LONGER_WARMUP}"
    )
    return [Problem("drift", message, drifting)] if drifting else []


def _frozen(draws: HostArray) -> HostArray:
    if not (is_still := draws[:, 0] == draws[:, -1]).any():
        return np.asarray(is_still[0])
    is_still = (draws == draws[:, :1]).all(axis=1)
    if are_many(len(draws)) and draws.shape[1] < _LONG_CHAIN:
        starts_alike = (draws[:, 0] == draws[np.arange(len(draws)) % GROUPS, 0]) & is_still
        is_still = np.stack([starts_alike[group::GROUPS].all(axis=0) for group in range(GROUPS)])
    return np.asarray(is_still.any(axis=0))


def diverged_too_often(step: StepReport, ess: float) -> bool:
    """Each divergence may be a refused visit that would have been worth an effective draw, however long the run."""
    return (step.divergences or 0) > max(_DIVERGENCES_AN_EFFECTIVE_DRAW * ess, _CHANCE_DIVERGENCES)


def step_problems(steps: Sequence[StepReport], sweeps: int, ess: float) -> list[Problem]:
    """What the kernels themselves saw, over this many sweeps of all chains, which gave this many effective draws."""
    found = []
    for step in steps:
        if step.acceptance_rate == 0:
            message = (
                f"The step for {listed(step.sites)} never accepted a move. Correct its proposal, or remove it from "
                "kernels= so that a sampler is chosen for you."
            )
            found.append(Problem("never_accepted", message, step.sites))
        if diverged_too_often(step, ess):
            method = "Hamiltonian Monte Carlo" if step.kind == "hmc" else "NUTS"
            message = (
                f"{method} diverged in {step.divergences:,} of {sweeps:,} steps for {listed(step.sites)}, so the "
                "draws may miss part of the posterior. Divergent transitions usually come from a funnel or a hard "
                "boundary. Reparametrise the model to remove it, or sample these sites with Slice() in kernels=."
            )
            found.append(Problem("divergences", message, step.sites))
    return found


def burn_in(draws: HostArray) -> HostArray:
    """By scalar, how long some chain stays, from its start, far outside the range of the second half of all chains.

    Ranks hide how far off such draws are, so a long run passes R-hat while they still spoil its means and variances.
    """
    chains, length = draws.shape[:2]
    flat = flattened(draws)
    later, longest = flat[:, length // 2 :], np.zeros(draws.shape[2:], int)
    if length < 2 * _SHORTEST or chains * later.shape[1] < _FEWEST_LATER_DRAWS or draws.dtype == bool:
        return longest
    low, high, first = later.min(axis=(0, 1)).astype(float), later.max(axis=(0, 1)).astype(float), flat[:, :_SHORTEST]
    is_suspect = ((first < low) | (first > high)).all(axis=1).any(axis=0)
    for k in np.flatnonzero(is_suspect & (high - low > (0 if draws.dtype.kind == "f" else _FEWEST_VALUES))):
        lower, median, upper = np.quantile(later[..., k].astype(float), [0.25, 0.5, 0.75])
        # On this scale heavy tails are light.
        series, least, most = (
            np.arcsinh((each - median) / (upper - lower or high[k] - low[k]))
            for each in (flat[..., k], low[k], high[k])
        )
        is_far = np.abs(series - (least + most) / 2) > (0.5 + _MARGIN) * (most - least)
        is_outside = (series < least) | (series > most)
        longest.flat[k] = is_outside.argmin(axis=1)[is_far[:, :_SHORTEST].all(axis=1)].max(initial=0)
    return longest
