"""`laplace`: the normal approximation at the posterior mode (Tierney and Kadane, 1986), and a check of its accuracy.

The check is sequential Monte Carlo from the approximation to the posterior (Del Moral, Doucet and Jasra, 2006). Where
the two are close, it is one round of importance sampling. It reuses the compiled gradient and fixed random numbers, in
unconstrained coordinates that are whitened by the Hessian.
"""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import scipy
from scipy.special import gammaln, logsumexp

from bayesdsl.approximate.estimates import NormalApproximation, described, element_names, refuse_if_too_wide, reported
from bayesdsl.approximate.importance import effective_count, systematic_resample
from bayesdsl.approximate.local_search import LocalMaximum
from bayesdsl.approximate.mode import Multistart, search
from bayesdsl.approximate.target import ModeTarget, Position
from bayesdsl.errors import ModelError, Problem, warn
from bayesdsl.language.model import Model, as_model
from bayesdsl.numerics.arrays import HostArray, float64

_WHAT = "The Laplace approximation"
_NOTABLE_MODE = 3.0
"""A second mode within this of the first, in log mass, holds a twentieth of the posterior."""
_HEAVIEST_TAIL = 0.25
_LEAST_COVERAGE = 0.6
LARGEST_ERROR = 1.0
"""In a log evidence or a log Bayes factor. Less than a factor of e changes no verdict."""
_PARTICLES = 200
_MOST_STAGES = 15
_NEARLY_EVEN = 0.95
_LAST_MOVES = 3
_LEAPFROG_STEPS = 3
_LONGEST_STEP_SIZE = np.pi / 6
_DISTANCES = 4 * 2.0 ** np.arange(24)
"""In standard deviations. Each stands for a stretch from 0.71 to 1.41 times as far."""
_NO_TAIL = -25.0


def laplace(m: Model, *, init: Mapping[str, Any] | None = None) -> "Laplace":
    """The normal distribution with the posterior's mode and Hessian, in the coordinates that the model is written in.

    It is checked against the posterior, and what it gets wrong is among its `problems`.

    Args:
        m: A model with its data bound. Arrays of labels are summed out. Its other unknowns must be continuous, with a
            smooth mode inside their support.
        init: A start for some sites, which is tried along with those of the search.

    Returns:
        A `Laplace`, with `mode`, `covariance` with rows `names`, `log_density`, `log_evidence`, `problems` and the
        method `region(prob)`.

    Example:
        >>> @bd.model
        ... def mean(y):
        ...     bd.observe("y", dist.Normal(bd.sample("mu", dist.Normal(0, 1)), 1), y)
        >>> found = bd.laplace(mean([1.0, 2.0, 3.0]))
        >>> print(found.mode["mu"].round(6), found.covariance.round(6))
        1.5 [[0.25]]
    """
    found, _ = checked_laplace(m := as_model(m), init)
    warn(found.problems)
    is_proper = all(site.is_proper for name, site in m.statements.sites.items() if name in found.mode)
    return found if is_proper else replace(found, log_evidence=None)


@dataclass(frozen=True, eq=False, repr=False)
class Ellipsoid:
    """What `Laplace.region` returns.

    Attributes:
        prob: The mass that the normal approximation gives it.
        centre: The mode, with the sites flattened in the order declared.
        radius_squared: The squared Mahalanobis distance of its edge from the centre.
        log_size: The log of `size`, which cannot overflow.
    """

    prob: float
    centre: HostArray
    radius_squared: float
    log_size: float
    _normal: NormalApproximation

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
            raise ModelError(
                f"The points must have shape (n, {size}), with one column for each parameter; got {points.shape}."
            )
        offsets, root = points - self.centre, self._normal.root
        white = offsets @ self._normal.whitening.T
        slack = 1e-3 * np.linalg.norm(root, axis=1) + 1e-6 * np.abs(self.centre)
        is_in_plane = (np.abs(white @ root.T - offsets) <= slack).all(-1)
        return np.asarray(is_in_plane & ((white**2).sum(-1) <= self.radius_squared))[()]

    def __repr__(self) -> str:
        return f"{100 * self.prob:g}% ellipsoid in {self._normal.root.shape[1]} dimensions, of size {self.size:.4g}"


@dataclass(frozen=True, eq=False, repr=False)
class Laplace:
    """What `bd.laplace` returns.

    Attributes:
        mode: The sites and deterministic quantities at the posterior mode.
        covariance: Of the sites, flattened in the order declared. It is singular for a simplex.
        names: The element of each row of `covariance`.
        log_density: The log of the prior times the likelihood at the mode.
        log_evidence: Its approximation, or None where a prior is improper.
        problems: The reasons to doubt it.
    """

    mode: Mapping[str, HostArray]
    covariance: HostArray
    names: tuple[str, ...]
    log_density: float
    log_evidence: float | None
    problems: list[Problem]
    _centre: HostArray
    _normal: NormalApproximation

    def region(self, prob: float = 0.95) -> Ellipsoid:
        """The smallest set that holds `prob` of the normal approximation."""
        if not (isinstance(prob, Real) and 0 < prob < 1):
            raise ModelError(f"prob must be a number between 0 and 1, such as 0.95; got {prob!r}.")
        half = self._normal.root.shape[1] / 2
        squared = float(scipy.stats.chi2.ppf(prob, 2 * half))
        log_size = half * np.log(np.pi * squared) - gammaln(half + 1) - self._normal.log_determinant / 2
        return Ellipsoid(float(prob), self._centre, squared, float(log_size), self._normal)

    def __repr__(self) -> str:
        evidence = "" if self.log_evidence is None else f", with log evidence {self.log_evidence:.6g}"
        spread = np.array2string(np.sqrt(np.diag(self.covariance)), precision=4, threshold=12)
        return described(
            f"Laplace approximation{evidence}", self.mode, self.problems, [f"Standard deviations: {spread}"]
        )


class CheckedLaplace(NamedTuple):
    approximation: Laplace
    """Its `log_evidence` holds the arbitrary constant of any improper prior."""
    log_evidence: float | None
    """As the check estimates it, to a few tenths. None where it cannot tell."""


@float64()
def checked_laplace(m: Model, init: Mapping[str, Any] | None = None) -> CheckedLaplace:
    found = search(m, priors=True, init=init, most_states=1, check=lambda target: refuse_if_too_wide(target, _WHAT))
    target, normal = found.target, NormalApproximation.at(found.target, found.best, _WHAT)
    centre = np.concatenate(list(found.best.active.values.values()), axis=None)
    problems, check = found.problems + _other_modes(found, normal), _accuracy(target, found.best, normal)
    approximation = Laplace(
        mode=reported(target, found.best),
        covariance=normal.root @ normal.root.T,
        names=element_names(target),
        log_density=normal.log_density,
        log_evidence=normal.log_mass,
        problems=problems + _inaccuracies(check, target, normal, centre),
        _centre=centre,
        _normal=normal,
    )
    return CheckedLaplace(approximation, None if check is None or problems else normal.log_mass + check.log_ratio)


def _other_modes(found: Multistart, normal: NormalApproximation) -> list[Problem]:
    """They are weighed by their mass, since a low one may be wide."""
    for other in found.others:
        try:
            shortfall = normal.log_mass - NormalApproximation.at(found.target, other, _WHAT).log_mass
        except ModelError:
            shortfall = normal.log_density - other.log_density
        if shortfall < _NOTABLE_MODE:
            message = (
                f"The posterior has another mode, with log density {other.log_density:.6g} against "
                f"{normal.log_density:.6g} at the highest, and the Laplace approximation ignores it. Use bd.fit."
            )
            return [Problem("other_mode", message)]
    return []


def _inaccuracies(
    check: "_Accuracy | None", target: ModeTarget, normal: NormalApproximation, centre: HostArray
) -> list[Problem]:
    faults, sites = [], []
    if check is None:
        faults.append("draws of the approximation could not be reweighted to it")
    else:
        is_inside = np.abs(check.draws - centre) <= 2 * np.linalg.norm(normal.root, axis=1) + 1e-9 * np.abs(centre)
        shares = is_inside.mean(axis=0)
        if shares[worst := shares.argmin()] < _LEAST_COVERAGE:
            sites.append([name for name, site in target.continuous.items() for _ in range(site.size)][worst])
            faults.append(
                f"about {shares[worst]:.0%} of it lies within two standard deviations of the mode of "
                f"{element_names(target)[worst]}, not 95%"
            )
        elif check.tails[worst := check.tails.argmax()] > _HEAVIEST_TAIL:
            sites.append(str(target.site_of[worst]))
            faults.append(f"about {check.tails[worst]:.0%} of it lies in the far tails of '{sites[0]}'")
        if abs(check.log_ratio) > LARGEST_ERROR:
            way = "low" if check.log_ratio > 0 else "high"
            faults.append(
                f"the log of its mass, which is the evidence, is too {way} by about {abs(check.log_ratio):.1f}"
            )
    message = f"The posterior is far from normal: {'; '.join(faults)}. Use bd.fit, and bd.evidence with method='auto'."
    return [Problem("not_normal", message, sites)] if faults else []


class _Particles(NamedTuple):
    points: HostArray
    excess: HostArray
    """The log of the posterior density over the approximation's, which is 0 at the mode."""
    gradient: HostArray

    def at(self, rows: HostArray) -> "_Particles":
        return _Particles(*(each[rows] for each in self))


class _Accuracy(NamedTuple):
    log_ratio: float
    """Of the posterior's mass to the approximation's."""
    draws: HostArray
    """Of the posterior, with the sites flattened end to end."""
    tails: HostArray
    """By unconstrained coordinate, the share of the mass that lies beyond about three standard deviations."""


def _accuracy(target: ModeTarget, mode: LocalMaximum, normal: NormalApproximation) -> _Accuracy | None:
    """None if the posterior is too far away to be reached."""
    centre, rng = mode.position.unconstrained, np.random.default_rng(0)
    objective, root = target.objective(mode.position, jacobian=True), normal.unconstrained_root
    at_mode = objective.log_density(centre)

    def scored(points: HostArray) -> _Particles:
        _, logs, gradients = map(np.array, zip(*map(objective.at, centre + points @ root.T), strict=True))
        excess = np.where(logs > -np.inf, logs - at_mode + (points**2).sum(axis=1) / 2, -np.inf)
        return _Particles(points, excess, np.where(logs[:, None] > -np.inf, gradients @ root + points, 0))

    half = rng.normal(size=(_PARTICLES // 2, centre.size))
    particles, power, log_ratio, step_size = scored(np.vstack([half, -half])), 0.0, 0.0, _LONGEST_STEP_SIZE
    if not np.isfinite(particles.excess).any():
        return None
    moves = 0 if effective_count(particles.excess) > _NEARLY_EVEN * _PARTICLES else _LAST_MOVES
    for _ in range(_MOST_STAGES):
        increment = _next_increment(particles.excess, 1 - power)
        is_last, power = increment == 1 - power, power + increment
        log_ratio += float(logsumexp(increment * particles.excess) - np.log(_PARTICLES))
        particles = particles.at(systematic_resample(increment * particles.excess, _PARTICLES, rng))
        for _ in range(moves if is_last else 1):
            particles, accepted = _moved(scored, particles, power, step_size, rng)
            step_size = min(step_size * (0.4 + accepted), _LONGEST_STEP_SIZE)
        if is_last:
            values = (target.values(Position(point, {})) for point in centre + particles.points @ root.T)
            draws = np.array([np.concatenate(list(each.values()), axis=None) for each in values])
            tails = _tails(lambda offset: objective.log_density(centre + offset) - at_mode, root)
            return _Accuracy(log_ratio + float(np.log1p(tails.max())), draws, tails / (1 + tails))
    return None


def _tails(log_density: Callable[[HostArray], float], root: HostArray) -> HostArray:
    """The far mass along the axis of each coordinate, over the normal's whole mass. No particle gets out there."""
    axes = root @ root.T / np.linalg.norm(root, axis=1, keepdims=True)

    def mass(axis: HostArray) -> float:
        along = (log_density(far * axis) for far in _DISTANCES)
        logs = itertools.takewhile(lambda log: _NO_TAIL < log < np.inf, along)
        return float(sum(np.exp(log) * far for log, far in zip(logs, _DISTANCES, strict=False)))

    return np.array([(mass(axis) + mass(-axis)) * np.log(2) / np.sqrt(2 * np.pi) for axis in axes])


def _next_increment(excess: HostArray, left: float) -> float:
    """The rise in the power that halves the effective number of particles."""
    possible = excess[np.isfinite(excess)]

    def spare(log_increment: float) -> float:
        return effective_count(np.exp(log_increment) * possible) / len(possible) - 0.5

    if spare(np.log(left)) >= 0:
        return left
    return float(np.exp(scipy.optimize.brentq(spare, -740, np.log(left), xtol=0.01)))


def _moved(
    scored: Callable[[HostArray], _Particles], old: _Particles, power: float, step_size: float, rng: np.random.Generator
) -> tuple[_Particles, float]:
    """A Hamiltonian move in which the normal part is a rotation, so that only the excess costs acceptance."""

    def log_joint(at: _Particles, momentum: HostArray) -> HostArray:
        return np.asarray(power * at.excess - (at.points**2 + momentum**2).sum(axis=1) / 2)

    new, momentum = old, rng.normal(size=old.points.shape)
    before, angle = log_joint(old, momentum), step_size * rng.uniform(0.5, 1.5, (_PARTICLES, 1))
    for _ in range(_LEAPFROG_STEPS):
        turned = (new.points + 1j * (momentum + angle * power / 2 * new.gradient)) * np.exp(-1j * angle)
        new = scored(turned.real)
        momentum = turned.imag + angle * power / 2 * new.gradient
    accepts = log_joint(new, momentum) - before > -rng.exponential(size=_PARTICLES)
    both = _Particles(*(np.concatenate(pair) for pair in zip(old, new, strict=True)))
    return both.at(np.arange(_PARTICLES) + _PARTICLES * accepts), float(accepts.mean())
