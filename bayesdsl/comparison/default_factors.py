"""Bayes factors under improper priors: a part of the data makes the priors proper, and the rest compares the models.

The fractional factor is O'Hagan's (1995), and the intrinsic ones are Berger and Pericchi's (1996).
"""

import dataclasses
import functools
import itertools
import math
from typing import Any

import numpy as np
from scipy.special import logsumexp

from bayesdsl.comparison.bridge import WANTED_ERROR, Integral
from bayesdsl.comparison.evidence import Integrator
from bayesdsl.comparison.training import Training
from bayesdsl.comparison.validity import improper_sites, scored_data
from bayesdsl.errors import ModelError
from bayesdsl.language.model import Model
from bayesdsl.numerics.arrays import HostArray

AVERAGES = ("arithmetic", "geometric", "median")
_TRIAL_SETS = 1000
_FEW_TRIAL_SETS = 40  # where each must be simulated
_FIRST_SETS = 200
_MOST_SETS = 20_000
_MOST_WORK = 4e10


def ratio(top: Any, bottom: Any) -> Integral:
    return Integral(top.log - bottom.log, math.hypot(top.mcse, bottom.mcse), top.problems + bottom.problems)


class Pair:
    """Two models of the same rows."""

    def __init__(self, top: Integrator, bottom: Integrator, seed: int) -> None:
        self._integrators, self._rng = (top, bottom), np.random.default_rng(seed)

    @functools.cached_property
    def whole(self) -> Integral:
        """The log of the ratio of their integrals, with the priors' arbitrary constants in it."""
        return ratio(*(each.evidence() for each in self._integrators))

    @functools.cached_property
    def _trainings(self) -> list[Training]:
        trainings = [Training(each) for each in self._integrators]
        data = [scored_data(each.model.statements)[0] for each in self._integrators]
        if trainings[0].rows != trainings[1].rows or not np.array_equal(data[0], data[1], equal_nan=True):
            raise ModelError(
                "Training sets need both models to observe the same rows in the same order. Declare them alike."
            )
        return trainings

    @property
    def rows(self) -> int:
        return self._trainings[0].rows

    @functools.cached_property
    def minimal_size(self) -> int:
        """The fewest rows of which some set makes both posteriors proper."""
        sizes = [
            sum(each.model.statements.sites[name].size for name in improper_sites(each.model.statements))
            for each in self._integrators
        ]
        if not max(sizes):
            return 0
        numbers_a_row = len(scored_data(self._integrators[0].model.statements)[0]) / self.rows
        trials = _TRIAL_SETS if all(each.is_exact for each in self._trainings) else _FEW_TRIAL_SETS
        for size in range(math.ceil(max(sizes) / numbers_a_row), min(self.rows, 4 * max(sizes) + 10)):
            sets = self._sets(size, trials)
            if any(
                np.isfinite(self._log_ratios(some)).any()
                for some in np.split(sets, [min(10, len(sets) - 1)])
                if len(some)
            ):
                return size
        raise ModelError(
            f"No set of fewer than {min(self.rows, 4 * max(sizes) + 10)} rows was found that makes both posteriors "
            "proper. Name one in training=, or give proper priors."
        )

    def fractional(self, fraction: float) -> Integral:
        if not fraction:
            return self.whole
        whole = self.whole
        try:
            tempered = [
                Integrator(Model(dataclasses.replace(each.model.unchanged_body(), power=fraction)), each.seed + 2)
                for each in self._integrators
            ]
            return ratio(whole, ratio(*(each.evidence() for each in tempered)))
        except ModelError as error:
            raise ModelError(
                f"A fraction of {fraction:g} of the likelihood is too little. Give a larger one. {error}"
            ) from None

    def intrinsic(self, average: str, given: HostArray | None) -> tuple[Integral, int]:
        """Also the number of training sets."""
        whole = self.whole
        if given is None and not self.minimal_size:
            return whole, 0
        logs, is_whole = self._trained(average, given)
        log, mcse = _averaged(logs, average, self._sign)
        is_exact = all(each.is_exact for each in self._trainings)
        mcse = mcse if not is_whole else 0.0 if is_exact else self._simulation_error(average, given, logs)
        return Integral(whole.log + log, math.hypot(whole.mcse, mcse), whole.problems), len(logs)

    @property
    def _sign(self) -> int:
        """An arithmetic mean or an even median is not reciprocal, so it is taken with the larger model on top."""
        top, bottom = (sum(site.size for site in each.draft.program.sites.values()) for each in self._integrators)
        return 1 if top >= bottom else -1

    def _trained(self, average: str, given: HostArray | None) -> tuple[HostArray, bool]:
        """The log correction of each proper training set, and whether they are all that there are."""
        if given is not None:
            logs = self._log_ratios(given)
            if np.isnan(logs).any():
                raise ModelError(
                    f"The training rows {given[np.isnan(logs)][0].tolist()} leave a posterior improper. Give more "
                    "rows, or others."
                )
            return logs, True
        most = int(np.clip(_MOST_WORK / sum(each.work_a_set for each in self._trainings), _FIRST_SETS, _MOST_SETS))
        if math.comb(self.rows, self.minimal_size) <= most:
            logs = self._log_ratios(self._sets(self.minimal_size, most))
            return logs[np.isfinite(logs)], True
        logs, tried = np.zeros(0), 0
        while tried < most and (
            len(logs) < min(_FIRST_SETS, most // 4) or _averaged(logs, average, self._sign)[1] > WANTED_ERROR
        ):
            more = self._log_ratios(
                self._sets(self.minimal_size, max(_FIRST_SETS, min(tried, most - tried)), at_random=True)
            )
            logs, tried = np.r_[logs, more[np.isfinite(more)]], tried + len(more)
        if len(logs) < 2:
            raise ModelError(
                f"Hardly any of {tried:,} random sets of {self.minimal_size} rows make both posteriors proper. Name "
                "some in training=."
            )
        return logs, False

    def _simulation_error(self, average: str, given: HostArray | None, logs: HostArray) -> float:
        """From simulating the same sets again."""
        again = [self._trained(average, given)[0] for _ in range(3 if len(logs) > _FEW_TRIAL_SETS else 8)]
        return float(np.std([_averaged(each, average, self._sign)[0] for each in (logs, *again)], ddof=1))

    def _log_ratios(self, sets: HostArray) -> HostArray:
        top, bottom = (each.log_mass(sets, self._rng) for each in self._trainings)
        return np.asarray(bottom - top)

    def _sets(self, size: int, most: int, *, at_random: bool = False) -> HostArray:
        if not at_random and math.comb(self.rows, size) <= most:
            return self._rng.permutation(np.array(list(itertools.combinations(range(self.rows), size))))
        return np.array([self._rng.choice(self.rows, size, replace=False) for _ in range(most)])


def _averaged(logs: HostArray, average: str, sign: int) -> tuple[float, float]:
    """The log of the average, and its error if the sets are a random sample."""
    logs, count = np.sort(sign * logs), len(logs)
    if average == "geometric":
        return sign * float(logs.mean()), float(logs.std() / math.sqrt(count))
    if average == "median":
        low, high = np.quantile(logs, 0.5 + np.array([-1, 1]) / max(2, math.sqrt(count)))
        return sign * float(np.logaddexp(logs[(count - 1) // 2], logs[count // 2]) - math.log(2)), float(high - low) / 4
    log_mean = float(logsumexp(logs) - math.log(count))
    return sign * log_mean, float(np.exp(logs - log_mean).std() / math.sqrt(count))
