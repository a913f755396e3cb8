"""The weights and the shapes of several modes, beyond their normal approximations."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import log_softmax, logsumexp

from bayesdsl import thresholds
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.numerics.ascent import Mode, RowObjective, log_volume
from bayesdsl.numerics.student_t import standard_log_density, standard_sample
from bayesdsl.search.space import SearchSpace

MOST_COORDINATES = 20  # with more, a few draws would carry all the weight
_DRAWS_A_MODE = 256
_STAGES = 3
_FREEDOM = 6.0
_TRIAL_DRAWS = 16
_GOOD_MATCH = 0.7  # the spread of the log ratio at which most jumps are still accepted
_FAIR_MATCH = 5.0  # what priors may add to a mirror; among many unknowns, no other map is accepted away from the peak
_NEARER = 25.0


def can_refine(space: SearchSpace) -> bool:
    return space.weighs_well and space.size <= MOST_COORDINATES


def margin(space: SearchSpace) -> float:
    """How much lighter than the heaviest a mode may seem, and still be worth a look around it."""
    return thresholds.NEGLIGIBLE_LOG_MASS + 2 if can_refine(space) else thresholds.DOUBTFUL_LOG_MASS


def notable(modes: Sequence[Mode], margin: float = thresholds.DOUBTFUL_LOG_MASS) -> list[Mode]:
    """Those that are not too light, the heaviest first."""
    ordered = sorted(modes, key=lambda mode: -mode.log_mass)
    return [mode for mode in ordered if mode.log_mass > ordered[0].log_mass - margin]


def refined(space: SearchSpace, objective: RowObjective, modes: list[Mode], rng: np.random.Generator) -> list[Mode]:
    """Those that still matter when weighed better, with roots that match each other's coordinates."""
    if can_refine(space):
        for _ in range(_STAGES):
            modes = _by_importance_sampling(objective, modes, rng)
        modes = notable(modes, thresholds.NEGLIGIBLE_LOG_MASS)
    return [modes[0], *(aligned(space, objective, modes[0], mode, rng) for mode in modes[1:])]


def aligned(space: SearchSpace, objective: RowObjective, first: Mode, mode: Mode, rng: np.random.Generator) -> Mode:
    """The mode, with that root of its covariance under which a point keeps its place best in a jump from the first.

    A mirror image is mapped exactly, however far it is from normal. Otherwise the map is the least distortion from the
    one shape to the other (Olkin and Pukelsheim, 1982), which leaves alone what both share.
    """
    white = rng.normal(size=(_TRIAL_DRAWS, mode.point.size))
    heights = objective.log_density(first.unwhitened(white))

    def mirrored(signs: HostArray) -> Mode:
        return replace(mode, point=signs * first.point, root=(signs * first.root.T).T)

    def distorted(signs: HostArray) -> Mode:
        if (base := mirrored(signs).root).ndim == 1:
            return replace(mode, root=base)
        axes, lengths, _ = np.linalg.svd(np.linalg.solve(base, mode.root))
        return replace(mode, root=base @ (axes * lengths) @ axes.T)

    def mismatch(trial: Mode) -> float:
        changes = np.nan_to_num(objective.log_density(trial.unwhitened(white)) - heights, nan=0)
        return float(np.abs(changes - np.median(changes)).clip(max=100).mean())

    products = mode.point * first.point
    by_site = np.array([products[space.site_of == name].sum() for name in space.site_of])
    signs = [np.where(each < 0, -1.0, 1.0) for each in (by_site, products)]
    for image in map(mirrored, signs):
        is_there = mode.squared_distance(image.point) < mode.squared_distance(first.point) / _NEARER
        if is_there and mismatch(image) < (_GOOD_MATCH if can_refine(space) else _FAIR_MATCH):
            return image
    return min(map(distorted, (np.ones(len(products)), *signs)), key=mismatch)


def _by_importance_sampling(objective: RowObjective, modes: list[Mode], rng: np.random.Generator) -> list[Mode]:
    """One stage of population Monte Carlo for a mixture (Cappé and others, 2008), shrunk to the old shapes."""
    size = modes[0].point.size
    points = np.vstack([mode.unwhitened(standard_sample(rng, (_DRAWS_A_MODE, size), _FREEDOM)) for mode in modes])
    logs = np.array([standard_log_density(mode.whitened(points), _FREEDOM) - log_volume(mode.root) for mode in modes])
    shares = log_softmax(logs + np.array([[mode.log_mass] for mode in modes]), axis=0)
    found = []
    for mode, log_weights in zip(modes, shares + objective.log_density(points) - logsumexp(logs, axis=0), strict=True):
        if not np.isfinite(log_mass := float(logsumexp(log_weights))):
            continue
        chances, white = np.exp(log_weights - log_mass), mode.whitened(points).clip(-1e50, 1e50)
        trust = 1 / (1 + size**2 * (chances @ chances))
        mean = trust * chances @ white
        covariance = trust * ((white - mean).T * chances) @ (white - mean) + max(1 - trust, 0.01) * np.eye(size)
        values, axes = np.linalg.eigh(covariance)
        root = mode.root @ (axes * np.sqrt(values.clip(0.01, 100)))
        found.append(replace(mode, point=mode.unwhitened(mean), root=root, log_mass=log_mass))
    return found or modes
