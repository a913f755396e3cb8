"""How far a posterior is from its Laplace approximation, by sequential Monte Carlo from the one to the other.

Where the two are close this is one round of importance sampling. It reuses the compiled gradient, with fixed random
numbers, and works in free coordinates that are whitened by the curvature.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize
from scipy.special import logsumexp, softmax

from bayesdsl.approximate.climbing import Summit
from bayesdsl.approximate.peaks import Quadratic
from bayesdsl.approximate.target import Place, Target
from bayesdsl.numerics.arrays import HostArray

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
    """By free coordinate, the share of the mass that lies beyond about three standard deviations."""


def accuracy(target: Target, summit: Summit, peak: Quadratic) -> Accuracy | None:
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
