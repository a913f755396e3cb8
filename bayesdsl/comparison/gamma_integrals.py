"""A marginal's integral in closed form: where nothing continuous is left, or only scales whose marginal is a Gamma.

The Gamma's shape and rate are read off the log density at three points, and the form is checked at others. This covers
the normal-gamma models, in which no site is conjugate on its own.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import gammaln, logsumexp

from bayesdsl.comparison.marginal import BatchedDensity, Marginal, Points
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.program.conditionals.conjugate_pairs import GAMMA_PRIORS

_MOST_WORK = 3e9
_MOST_SCALES = 100
_POWERS = (-2.0, -1.0, 1.0, 2.0)  # a standard deviation, a variance, a precision, and its root
_MOST_CENTRINGS = 30
_CHECKS = 6
_LEAST_SHAPE = 1e-6
STRICT = 1e-8


@dataclass(frozen=True)
class Gammas:
    """In each of several integrals, exp(power * coordinate) is Gamma(shape, rate) for each unconstrained coordinate."""

    powers: HostArray
    shapes: HostArray
    log_rates: HostArray
    log_mass: HostArray
    """Infinite where the integral diverges, and NaN where the density is not of this form."""

    @property
    def modes(self) -> HostArray:
        return np.asarray((np.log(self.shapes) - self.log_rates) / self.powers)


@dataclass(frozen=True)
class GammaIntegral:
    """A marginal whose density has the form of independent Gammas in each of its discrete states."""

    marginal: Marginal
    scorer: BatchedDensity
    powers: HostArray
    start: HostArray
    slack: float
    """How far the log density may be from the Gamma's."""

    def by_state(self, given: HostArray) -> Gammas:
        """An integral for each row of `given` and each state."""
        rows, states = np.divmod(np.arange(len(given) * self.scorer.states), self.scorer.states)

        def density(points: HostArray) -> HostArray:
            repeats = len(points)
            flat = Points.of(points.reshape(repeats * len(rows), -1))
            logs = self.scorer.in_states(flat, np.tile(states, repeats), given[np.tile(rows, repeats)])
            return logs.reshape(repeats, -1)

        return _gammas(density, self.powers, np.broadcast_to(self.start, (len(rows), len(self.start))), self.slack)

    def log_mass(self, given: HostArray) -> HostArray:
        return np.asarray(logsumexp(self.by_state(given).log_mass.reshape(len(given), -1), axis=1))


def gamma_integral(
    candidates: Sequence[Marginal], given: ArrayLike = (), slack: float = STRICT
) -> tuple[GammaIntegral, Gammas] | None:
    """The first candidate of this form, with its integrals at this value of the program's given site."""
    for candidate in candidates:
        marginal = candidate.enumerating(_MOST_WORK / (1 + 8 * candidate.reals))
        if marginal.enumerates and marginal.reals <= _MOST_SCALES:
            scorer = marginal.scorer()
            for powers in _trial_powers(marginal):
                form = GammaIntegral(marginal, scorer, powers, np.zeros(marginal.reals), slack)
                if not np.isnan((found := form.by_state(np.array([given], float))).log_mass).any():
                    mode = found.modes[found.log_mass.argmax()]
                    return replace(form, start=np.nan_to_num(mode, posinf=0, neginf=0)), found
    return None


def _trial_powers(marginal: Marginal) -> Iterator[HostArray]:
    """A Gamma or inverse Gamma prior sets the power. Under a flat one it may be any."""
    powers = []
    for name in marginal.continuous:
        site, family = marginal.program.sites[name], marginal.program.factors[name].family
        low, high, joint = site.support.low, site.support.high, site.support.joint
        if family not in GAMMA_PRIORS or high or joint is not None or (low and not low.equals(0)):
            return
        powers += [GAMMA_PRIORS[family][0] or np.nan] * site.size
    for trial in _POWERS if np.isnan(powers).any() else _POWERS[:1]:
        yield np.nan_to_num(np.array(powers, float), nan=trial)


def _gammas(density: Callable[[HostArray], HostArray], powers: HostArray, start: HostArray, slack: float) -> Gammas:
    """Fit `shape * s - rate * exp(s)` in each s = power * coordinate from three points, and check it at others.

    `density` takes (point, integral, coordinate). The fit is made again near the mode, where no digits are lost.
    """
    size, centre = len(powers), start * powers
    steps = np.vstack([np.zeros((1, size)), np.eye(size), -np.eye(size)])[:, None]
    for _ in range(_MOST_CENTRINGS):
        logs = density((centre + steps) / powers)
        here, up, down = logs[0], logs[1 : 1 + size].T, logs[1 + size :].T
        rounding = 1e-12 * (1 + np.abs(logs).max(axis=0))
        rate_term = (2 * here[:, None] - up - down) / (2 * np.cosh(1) - 2)  # the rate times exp(centre)
        shapes = (up - down) / 2 + rate_term * np.sinh(1)
        move = np.nan_to_num(
            np.log(np.maximum(shapes, rounding[:, None] + 0.01) / np.maximum(rate_term, rounding[:, None]))
        )
        if not (is_off := (np.abs(move) > 1).any(axis=1)).any():
            break
        centre = centre + np.where(is_off[:, None], move, 0)
    else:
        centre = centre - np.where(is_off[:, None], move, 0)
    trials = np.random.default_rng(0).uniform(-3, 3, (_CHECKS if size else 1, 1, size))
    expected = here + (shapes * trials - rate_term * np.expm1(trials)).sum(axis=2)
    fits = (np.abs(density((centre + trials) / powers) - expected) <= slack + 30 * rounding).all(axis=0)
    log_mass = here + (rate_term + gammaln(shapes) - shapes * np.log(rate_term) - np.log(np.abs(powers))).sum(axis=1)
    log_mass = np.where(is_off | (shapes < _LEAST_SHAPE).any(axis=1), np.inf, log_mass)
    log_mass = np.where(here == -np.inf, -np.inf, np.where(fits, log_mass, np.nan))
    return Gammas(powers, shapes, np.log(rate_term) - centre, log_mass)
