"""`laplace`: the normal approximation at the posterior mode, and its ellipsoids."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, special, stats
from scipy.special import logsumexp, softmax

from bayesdsl.approximate.estimates import (
    NormalApproximation,
    described,
    element_names,
    quadratic,
    refuse_if_too_wide,
    reported,
    warned,
)
from bayesdsl.approximate.mode import LocalMaximum, Multistart, search
from bayesdsl.approximate.target import ModeTarget, Place
from bayesdsl.errors import ModelError
from bayesdsl.language.model import Model, as_model
from bayesdsl.numerics.arrays import HostArray, float64

# How far a posterior is from its Laplace approximation, by sequential Monte Carlo from the one to the other.
#
# Where the two are close this is one round of importance sampling. It reuses the compiled gradient, with fixed random
# numbers, and works in unconstrained coordinates that are whitened by the curvature.

_PARTICLES = 200
_MOST_STAGES = 15
_NEARLY_EVEN = 0.95
_LAST_MOVES = 3
_LEAPFROG_STEPS = 3
_WIDEST_TURN = np.pi / 6
_DISTANCES = 4 * 2.0 ** np.arange(24)
"""In standard deviations. Each stands for a stretch from 0.71 to 1.41 times as far."""
_NO_TAIL = -25.0


class Particles(NamedTuple):
    points: HostArray
    excess: HostArray
    """The log of the posterior density over the approximation's, which is 0 at the mode."""
    gradient: HostArray

    def at(self, rows: HostArray) -> "Particles":
        return Particles(*(each[rows] for each in self))


class Accuracy(NamedTuple):
    log_ratio: float
    """Of the posterior's mass to the approximation's."""
    draws: HostArray
    """Of the posterior, with the sites flattened end to end."""
    tails: HostArray
    """By unconstrained coordinate, the share of the mass that lies beyond about three standard deviations."""


def accuracy(target: ModeTarget, summit: LocalMaximum, peak: NormalApproximation) -> Accuracy | None:
    """None if the posterior is too far away to be reached."""
    centre, rng = summit.place.free, np.random.default_rng(0)
    density = target.surface(summit.place, 0.0, target.widths(summit.place), jacobian=True).slope
    height = density(centre)[0]

    def scored(points: HostArray) -> Particles:
        logs, gradients = map(np.array, zip(*map(density, centre + points @ peak.free_root.T), strict=True))
        is_possible = np.isfinite(logs) & np.isfinite(gradients).all(axis=1)
        excess = np.where(is_possible, logs - height + (points**2).sum(axis=1) / 2, -np.inf)
        return Particles(points, excess, np.where(is_possible[:, None], gradients @ peak.free_root + points, 0))

    half = rng.normal(size=(_PARTICLES // 2, centre.size))
    particles, power, log_ratio, turn = scored(np.vstack([half, -half])), 0.0, 0.0, _WIDEST_TURN
    if not np.isfinite(particles.excess).any():
        return None
    moves = 0 if _share_effective(particles.excess) > _NEARLY_EVEN else _LAST_MOVES
    for _ in range(_MOST_STAGES):
        step = _longest_step(particles.excess, 1 - power)
        is_last, power = step == 1 - power, power + step
        log_ratio += float(logsumexp(step * particles.excess) - np.log(_PARTICLES))
        running = np.cumsum(softmax(step * particles.excess))
        particles = particles.at(np.searchsorted(running, (np.arange(_PARTICLES) + rng.uniform()) / _PARTICLES))
        for _ in range(moves if is_last else 1):
            particles, accepted = _moved(scored, particles, power, turn, rng)
            turn = min(turn * (0.4 + accepted), _WIDEST_TURN)
        if is_last:
            values = (target.values(Place(free, {})) for free in centre + particles.points @ peak.free_root.T)
            draws = np.array([np.concatenate(list(each.values()), axis=None) for each in values])
            tails = _tails(lambda offset: density(centre + offset)[0] - height, peak.free_root)
            return Accuracy(log_ratio + float(np.log1p(tails.max())), draws, tails / (1 + tails))
    return None


def _tails(fall: Callable[[HostArray], float], root: HostArray) -> HostArray:
    """The far mass along the axis of each coordinate, over the normal's whole mass. No particle gets out there."""
    axes = root @ root.T / np.linalg.norm(root, axis=1, keepdims=True)

    def mass(axis: HostArray) -> float:
        logs = itertools.takewhile(lambda log: _NO_TAIL < log < np.inf, (fall(far * axis) for far in _DISTANCES))
        return float(sum(np.exp(log) * far for log, far in zip(logs, _DISTANCES, strict=False)))

    return np.array([(mass(axis) + mass(-axis)) * np.log(2) / np.sqrt(2 * np.pi) for axis in axes])


def _share_effective(log_weights: HostArray) -> float:
    return float(1 / (softmax(log_weights) ** 2).sum() / log_weights.size)


def _longest_step(excess: HostArray, left: float) -> float:
    """The rise in the power that halves the effective number of particles."""
    possible = excess[np.isfinite(excess)]

    def spare(log_step: float) -> float:
        return _share_effective(np.exp(log_step) * possible) - 0.5

    return left if spare(np.log(left)) >= 0 else float(np.exp(optimize.brentq(spare, -740, np.log(left), xtol=0.01)))


def _moved(
    scored: Callable[[HostArray], Particles], old: Particles, power: float, turn: float, rng: np.random.Generator
) -> tuple[Particles, float]:
    """A Hamiltonian move in which the normal part is a rotation, so that only the excess costs acceptance."""

    def log_joint(at: Particles, momentum: HostArray) -> HostArray:
        return np.asarray(power * at.excess - (at.points**2 + momentum**2).sum(axis=1) / 2)

    new, momentum = old, rng.normal(size=old.points.shape)
    before, angle = log_joint(old, momentum), turn * rng.uniform(0.5, 1.5, (_PARTICLES, 1))
    for _ in range(_LEAPFROG_STEPS):
        turned = (new.points + 1j * (momentum + angle * power / 2 * new.gradient)) * np.exp(-1j * angle)
        new = scored(turned.real)
        momentum = turned.imag + angle * power / 2 * new.gradient
    accepts = log_joint(new, momentum) - before > -rng.exponential(size=_PARTICLES)
    both = Particles(*(np.concatenate(pair) for pair in zip(old, new, strict=True)))
    return both.at(np.arange(_PARTICLES) + _PARTICLES * accepts), float(accepts.mean())


_WHAT = "The Laplace approximation"
_RIVAL = 3.0
"""A second mode within this of the first, in log mass, holds a twentieth of the posterior."""
_HEAVIEST_TAIL = 0.25
_LEAST_COVERAGE = 0.6
LARGEST_ERROR = 1.0
"""In a log evidence or a log Bayes factor. Less than a factor of e changes no verdict."""


@dataclass(frozen=True, eq=False, repr=False)
class Ellipsoid:
    prob: float
    centre: HostArray
    radius_squared: float
    log_size: float
    _peak: NormalApproximation

    @property
    def size(self) -> float:
        """The length, area or volume. A simplex is measured without its last element, as its density is."""
        with np.errstate(over="ignore"):
            return float(np.exp(self.log_size))

    def contains(self, points: Any) -> HostArray:
        """For points (n, k), or one point (k,), with the sites flattened in the order declared."""
        points, size = np.asarray(points, float), self.centre.size
        if size == 1 and points.ndim < 2:
            points = points[..., None]
        if points.shape[-1:] != (size,):
            raise ModelError(f"The points must have shape (n, {size}), a column an element; got {points.shape}.")
        offsets, root = points - self.centre, self._peak.root
        white = offsets @ self._peak.whitening.T
        slack = 1e-3 * np.linalg.norm(root, axis=1) + 1e-6 * np.abs(self.centre)
        is_in_plane = (np.abs(white @ root.T - offsets) <= slack).all(-1)
        return np.asarray(is_in_plane & ((white**2).sum(-1) <= self.radius_squared))[()]

    def __repr__(self) -> str:
        return f"{100 * self.prob:g}% ellipsoid in {self._peak.root.shape[1]} dimensions, of size {self.size:.4g}"


@dataclass(frozen=True, eq=False, repr=False)
class Laplace:
    mode: Mapping[str, HostArray]
    covariance: HostArray
    names: tuple[str, ...]
    """Of the rows of `covariance`."""
    log_density: float
    log_evidence: float | None
    """None where a prior is improper."""
    problems: list[str]
    _centre: HostArray
    _peak: NormalApproximation

    def region(self, prob: float = 0.95) -> Ellipsoid:
        """The smallest set that holds `prob` of the normal approximation."""
        if not (isinstance(prob, Real) and 0 < prob < 1):
            raise ModelError(f"prob must be a number between 0 and 1, such as 0.95; got {prob!r}.")
        half = self._peak.root.shape[1] / 2
        squared = float(stats.chi2.ppf(prob, 2 * half))
        log_size = half * np.log(np.pi * squared) - special.gammaln(half + 1) - self._peak.log_determinant / 2
        return Ellipsoid(float(prob), self._centre, squared, float(log_size), self._peak)

    def __repr__(self) -> str:
        evidence = "" if self.log_evidence is None else f", with log evidence {self.log_evidence:.6g}"
        spread = np.array2string(np.sqrt(np.diag(self.covariance)), precision=4, threshold=12)
        return described(
            f"Laplace approximation{evidence}", self.mode, self.problems, [f"Standard deviations: {spread}"]
        )


def laplace(m: Model) -> Laplace:
    """The normal distribution with the posterior's mode and curvature, in the coordinates that the user wrote.

    It is checked against the posterior, and what it gets wrong is among its `problems`.
    """
    found = checked_laplace(as_model(m)).approximation
    warned(found.problems)
    return found


class Checked(NamedTuple):
    approximation: Laplace
    log_evidence: float | None
    """As the check estimates it, to a few tenths. None where it cannot tell."""


def checked_laplace(m: Model) -> Checked:
    with float64():
        target, found = search(m, priors=True, check=lambda target: refuse_if_too_wide(target, _WHAT))
        peak = quadratic(target, found.best, _WHAT)
        centre, names = np.concatenate(list(found.best.contact.values.values()), axis=None), element_names(target)
        is_proper = all(site.is_proper for site in target.sites.values())
        problems = [*found.problems, *_other_modes(target, found, peak)]
        check = accuracy(target, found.best, peak)
        approximation = Laplace(
            mode=reported(target, found.best),
            covariance=peak.root @ peak.root.T,
            names=names,
            log_density=peak.height,
            log_evidence=peak.log_mass if is_proper else None,
            problems=problems + _inaccuracies(check, target, peak, centre),
            _centre=centre,
            _peak=peak,
        )
        return Checked(approximation, None if check is None or problems else peak.log_mass + check.log_ratio)


def _other_modes(target: ModeTarget, found: Multistart, peak: NormalApproximation) -> list[str]:
    """They are weighed by their mass, since a low one may be wide."""
    for other in found.others:
        try:
            shortfall = peak.log_mass - quadratic(target, other, _WHAT).log_mass
        except ModelError:
            shortfall = peak.height - other.height
        if shortfall < _RIVAL:
            return [
                f"There is another mode, with log density {other.height:.6g} against {peak.height:.6g}, and the "
                "approximation leaves its mass out. Use bd.fit."
            ]
    return []


def _inaccuracies(
    check: Accuracy | None, target: ModeTarget, peak: NormalApproximation, centre: HostArray
) -> list[str]:
    if check is None:
        faults = ["draws of the approximation could not be reweighted to it"]
    else:
        faults = []
        is_inside = np.abs(check.draws - centre) <= 2 * np.linalg.norm(peak.root, axis=1) + 1e-9 * np.abs(centre)
        shares = is_inside.mean(axis=0)
        if shares[worst := shares.argmin()] < _LEAST_COVERAGE:
            faults.append(
                f"about {shares[worst]:.0%} of it lies within two standard deviations of the mode of "
                f"{element_names(target)[worst]}, not 95%"
            )
        elif check.tails[worst := check.tails.argmax()] > _HEAVIEST_TAIL:
            faults.append(f"about {check.tails[worst]:.0%} of it lies in the far tails of '{target.owners[worst]}'")
        if abs(check.log_ratio) > LARGEST_ERROR:
            way = "low" if check.log_ratio > 0 else "high"
            faults.append(
                f"the log of its mass, which is the evidence, is too {way} by about {abs(check.log_ratio):.1f}"
            )
    advice = "Use bd.fit, and bd.evidence with method='auto'."
    return [f"The posterior is far from normal: {'; '.join(faults)}. {advice}"] if faults else []
