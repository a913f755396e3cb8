"""`bayes_factor`: how far the data shift the odds between two models.

An improper prior that both models share cancels. Under any other, a part of the data makes the priors proper, and the
rest compares the models. The fractional factor is O'Hagan's (1995), and the intrinsic ones are Berger and
Pericchi's (1996).
"""

import functools
import itertools
import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from scipy.special import logsumexp

from bayesdsl.comparison.bridge import WANTED_ERROR, Integral
from bayesdsl.comparison.criteria import APPROXIMATIONS
from bayesdsl.comparison.evidence import METHODS, Integrator
from bayesdsl.comparison.normalisers import (
    improper_sites,
    refuse_if_improper,
    refuse_unknown_normalisers,
    shared_improper,
)
from bayesdsl.comparison.training import Training
from bayesdsl.comparison.validity import refuse_different_data, scored_data
from bayesdsl.errors import ModelError, Problem, warn
from bayesdsl.language.model import Model, as_model
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.sampling.options import chosen_seed

_FOR_IMPROPER_PRIORS = ("fractional", "intrinsic")
_AVERAGES = ("arithmetic", "geometric", "median")
_TRIAL_SETS = 1000
_FEW_TRIAL_SETS = 40  # where each must be simulated
_FIRST_SETS = 200
_MOST_SETS = 20_000
_MOST_WORK = 4e10


@dataclass(frozen=True, repr=False)
class BayesFactor:
    """The ratio of two models' evidences, as `bayes_factor` gives it. `.value` is the factor itself.

    Attributes:
        log: Its logarithm.
        mcse: The Monte Carlo error of `log`.
        method: The one that was used; or both, as `"exact over bridge"`.
        seed: The seed that gives this result again.
        problems: The reasons to doubt it.
        training_size: The rows in a training set: the fewest that make both posteriors proper, unless you chose.
        training_sets: How many sets an intrinsic factor averages over.
        fraction: The power of the likelihood that trained a fractional factor.
    """

    log: float
    mcse: float
    method: str
    seed: int
    problems: tuple[Problem, ...] = ()
    training_size: int | None = None
    training_sets: int | None = None
    fraction: float | None = None

    @property
    def value(self) -> float:
        """Infinite or 0 beyond the range of a float, where `log` is still right."""
        with np.errstate(over="ignore"):
            return float(np.exp(self.log))

    def __repr__(self) -> str:
        decades = self.log / math.log(10)
        value = (
            f"{self.value:.4g}"
            if not 300 <= abs(decades) < math.inf
            else f"{10 ** (decades % 1):.3f}e{math.floor(decades):+d}"
        )
        details = [f"log {self.log:.4f}", *([f"mcse {self.mcse:.2g}"] if self.mcse else []), self.method]
        details += [f"fraction {self.fraction:.4g}"] if self.fraction is not None else []
        details += [f"training sets of {self.training_size} rows"] if self.training_size is not None else []
        return "\n".join(
            [f"Bayes factor: {value} ({', '.join(details)})", *(f"Problem: {each}" for each in self.problems)]
        )


def bayes_factor(
    m1: Model,
    *,
    against: Model,
    method: str = "auto",
    fraction: float | None = None,
    average: str = "arithmetic",
    training: Any = None,
    seed: int | None = None,
) -> BayesFactor:
    """The Bayes factor for `m1` against another model: the ratio of their marginal likelihoods.

    An improper prior is allowed if both models have it on the same site, as in the default (JZS) t test.

    Args:
        m1: A model with its data bound.
        against: Another model of the same data, such as `bd.fix(m1, mu=0)`.
        method: Any method of `bd.evidence`; or `"fractional"` or `"intrinsic"`, which allow any improper prior.
        fraction: For a fractional factor, the power of the likelihood that makes the priors proper. By default it is
            the smallest share of the rows that does so.
        average: How an intrinsic factor averages its training sets: `"arithmetic"`, `"geometric"` or `"median"`.
        training: The row numbers of one training set, or a list of such sets. By default, the smallest sets are used.
        seed: Makes the result reproducible. By default one is chosen, and kept in the result.

    Returns:
        A `BayesFactor`, with `.value`, `.log`, the Monte Carlo error `.mcse` of the log, `.method`, `.seed` and
        `.problems`. A fractional or intrinsic factor also has `.training_size`, and `.training_sets` or `.fraction`.

    Example:
        >>> @bd.model
        ... def coin(heads, tosses):
        ...     p = bd.sample("p", dist.Beta(1, 1))
        ...     bd.observe("heads", dist.Binomial(tosses, p), heads)
        >>> m = coin(15, 20)
        >>> bd.bayes_factor(m, against=bd.fix(m, p=0.5))
        Bayes factor: 3.221 (log 1.1696, exact)
    """
    models, seed = {"m1": as_model(m1), "against": as_model(against)}, chosen_seed(seed)
    _check_choices(method, fraction, average, training)
    trains = method in _FOR_IMPROPER_PRIORS
    shared = [] if trains else shared_improper(list(models.values()))
    for m in models.values():
        refuse_unknown_normalisers(m, shared)
        if not trains:
            refuse_if_improper(m, shared)
    refuse_different_data(models)
    top, bottom = (Integrator(m, 4 * seed + k) for k, m in enumerate(models.values()))
    details: dict[str, Any] = {}
    with float64():
        pair = _ModelPair(top, bottom, seed)
        if method == "fractional":
            details = (
                {"fraction": fraction}
                if fraction
                else {"fraction": pair.minimal_size / pair.rows, "training_size": pair.minimal_size}
            )
            found = pair.fractional(details["fraction"])
        elif method == "intrinsic":
            sets = None if training is None else _training_sets(training, pair.rows)
            found, count = pair.intrinsic(average, sets)
            details = {"training_size": pair.minimal_size if sets is None else sets.shape[1], "training_sets": count}
        elif method in APPROXIMATIONS:
            rough = top.approximation(method).over(bottom.approximation(method))
            found = Integral(rough.log, 0.0, rough.problems("log Bayes factor"))
        else:
            both = top.evidence(method), bottom.evidence(method)
            found, method = _ratio(*both), " over ".join(dict.fromkeys(each.method for each in both))
    if math.isnan(found.log):
        raise ModelError("The data are impossible under both models, so there is no Bayes factor.")
    warn(found.problems)
    return BayesFactor(found.log, found.mcse, method, seed, found.problems, **details)


def _check_choices(method: str, fraction: Any, average: str, training: Any) -> None:
    if method not in METHODS + _FOR_IMPROPER_PRIORS:
        raise ModelError(f"method must be one of {[*METHODS, *_FOR_IMPROPER_PRIORS]}; got {method!r}.")
    if average not in _AVERAGES:
        raise ModelError(f"average must be one of {list(_AVERAGES)}; got {average!r}.")
    if fraction is not None and (
        method != "fractional" or not isinstance(fraction, Real) or not 0 < float(fraction) < 1
    ):
        raise ModelError(f"fraction= goes with method='fractional', and lies between 0 and 1; got {fraction!r}.")
    if training is not None and method != "intrinsic":
        raise ModelError("training= goes with method='intrinsic'.")


def _training_sets(training: Any, rows: int) -> HostArray:
    try:
        sets = np.atleast_2d(training)
    except ValueError:
        sets = np.zeros((0, 0))
    is_valid = sets.ndim == 2 and sets.size and sets.dtype.kind in "iu" and ((sets >= 0) & (sets < rows)).all()
    if not is_valid or sets.shape[1] >= rows or (np.diff(np.sort(sets), axis=1) == 0).any():
        raise ModelError(
            f"training= must be a list of distinct row numbers, a subset of the rows 0 to {rows - 1}, or several such "
            f"lists of the same length; got {training!r}."
        )
    return sets


def _ratio(top: Any, bottom: Any) -> Integral:
    return Integral(top.log - bottom.log, math.hypot(top.mcse, bottom.mcse), top.problems + bottom.problems)


class _ModelPair:
    """Two models of the same rows."""

    def __init__(self, top: Integrator, bottom: Integrator, seed: int) -> None:
        self._integrators, self._rng = (top, bottom), np.random.default_rng(seed)

    @functools.cached_property
    def whole(self) -> Integral:
        """The log of the ratio of their integrals, with the priors' arbitrary constants in it."""
        return _ratio(*(each.evidence() for each in self._integrators))

    @functools.cached_property
    def _trainings(self) -> list[Training]:
        trainings = [Training(each) for each in self._integrators]
        scored = [scored_data(each.model.statements) for each in self._integrators]
        data = [(each.values, each.frequencies) for each in scored]
        if trainings[0].rows != trainings[1].rows or not np.array_equal(data[0], data[1], equal_nan=True):
            raise ModelError(
                "For training sets, both models must observe the same rows in the same order. Declare their outcomes "
                "in the same way."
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
        numbers_a_row = scored_data(self._integrators[0].model.statements).frequencies.sum() / self.rows
        trials = _TRIAL_SETS if all(each.is_exact for each in self._trainings) else _FEW_TRIAL_SETS
        for size in range(math.ceil(max(sizes) / numbers_a_row), min(self.rows, 4 * max(sizes) + 10)):
            sets = self._sets(size, trials)
            if any(len(some) and np.isfinite(self._log_ratios(some)).any() for some in (sets[:10], sets[10:])):
                return size
        raise ModelError(
            f"No training set of fewer than {min(self.rows, 4 * max(sizes) + 10)} rows was found that makes both "
            "posteriors proper. Give the rows of one in training=, or use proper priors."
        )

    def fractional(self, fraction: float) -> Integral:
        if not fraction:
            return self.whole
        whole = self.whole
        try:
            tempered = [Integrator(each.model, each.seed + 2, power=fraction) for each in self._integrators]
            return _ratio(whole, _ratio(*(each.evidence() for each in tempered)))
        except ModelError as error:
            raise ModelError(
                f"A fraction of {fraction:g} of the likelihood is too little to make both posteriors proper. Give a "
                f"larger fraction=. {error}"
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
        top, bottom = (each.program.size(each.program.sites) for each in self._integrators)
        return 1 if top >= bottom else -1

    def _trained(self, average: str, given: HostArray | None) -> tuple[HostArray, bool]:
        """The log correction of each proper training set, and whether they are all that there are."""
        if given is not None:
            logs = self._log_ratios(given)
            if np.isnan(logs).any():
                raise ModelError(
                    f"The training rows {given[np.isnan(logs)][0].tolist()} leave a posterior improper. Add rows to "
                    "that training set, or choose different ones."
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
                f"Hardly any of {tried:,} random training sets of {self.minimal_size} rows make both posteriors "
                "proper. Give suitable sets of rows in training=."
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
