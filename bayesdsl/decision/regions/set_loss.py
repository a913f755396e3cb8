"""The verb `bayes_set`: the set that best trades its size against the chance of missing the truth.

Whatever the loss on size, the best set of a given size is a highest density region, so the search is over their mass.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit, logit

from bayesdsl.decision.arguments import check_cost, each_draw
from bayesdsl.decision.monte_carlo_error import BATCHES, HALF_SAMPLES, batch_of_each, spread
from bayesdsl.decision.regions import hpd
from bayesdsl.decision.regions.exact import exact_sets
from bayesdsl.decision.regions.region import Region
from bayesdsl.dist.scalar_law import is_distribution
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.results.draws import as_draws, read_draws

_LOG_ODDS = np.array([-20, -14, -10, -7, *np.arange(-5, 8, 0.5), 8, 10, 12, 15, 18, 22, 27])
_MOST_SEARCHED = 50_000
_FEWEST_DRAWS = 100


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BayesSet(Region):
    """The region of least expected loss. It has the fields of a `Region`, and may be empty.

    Attributes:
        expected_loss: The loss on its size, plus the cost of a miss times the chance of one.
        expected_loss_mcse: The Monte Carlo error of `expected_loss`, which is 0 for a distribution.
    """

    expected_loss: float
    expected_loss_mcse: float

    @property
    def values(self) -> NDArray[np.int64] | None:
        return np.empty(0, np.int64) if self.integer and not self.intervals else super().values

    def contains(self, x: ArrayLike) -> Any:
        if self.intervals:
            return super().contains(x)
        return np.zeros(np.shape(x), dtype=bool) if np.ndim(x) else False

    def __repr__(self) -> str:
        pieces = super().__repr__().partition(": ")[2] if self.intervals else "empty"
        return f"Bayes set: {pieces}, with expected loss {self.expected_loss:.4g} ± {self.expected_loss_mcse:.2g}"


def bayes_set(draws: Any, *, cost_of_miss: float, size_loss: Callable[[Any], Any] | None = None) -> BayesSet:
    """The set of least expected loss: `size_loss(size)`, plus `cost_of_miss` if the truth lies outside it.

    Args:
        draws: The draws of a scalar site, or a scalar distribution.
        cost_of_miss: The loss when the set misses the truth, a positive number.
        size_loss: A rising function of the set's length, or of its number of integers. By default, the size itself.

    Returns:
        A `BayesSet`, with the fields of a `Region`, and `.expected_loss` and `.expected_loss_mcse`.

    Example:
        >>> from scipy import stats
        >>> np.round(bd.bayes_set(stats.norm(), cost_of_miss=20).intervals, 3).tolist()
        [[-2.038, 2.038]]
    """
    if size_loss is not None and not callable(size_loss):
        raise ModelError(f"size_loss must be a function, such as lambda v: v / (1 + v), and is {size_loss!r}.")
    loss = _Loss(check_cost("cost_of_miss", cost_of_miss), size_loss or (lambda size: size))
    with float64(needs_jax=False):
        return _of_distribution(draws, loss) if is_distribution(draws) else _of_draws(draws, loss)


@dataclass(frozen=True)
class _Loss:
    cost_of_miss: float
    size_loss: Callable[[Any], Any]

    def __call__(self, size: ArrayLike, mass: ArrayLike) -> HostArray:
        sizes = np.ravel(size).astype(np.float64)
        losses = each_draw(lambda pick: self.size_loss(pick(sizes)), len(sizes), "size_loss").astype(np.float64)
        if losses.shape != sizes.shape or np.isnan(losses).any() or (losses == -np.inf).any():
            raise ModelError("size_loss must return one finite number for every size from 0 up, as v / (1 + v) does.")
        ordered = losses[np.argsort(sizes)]
        if (np.diff(ordered) < -1e-9 * np.abs(ordered[1:])).any():
            raise ModelError("size_loss falls as the size grows. Give a rising function, such as v / (1 + v).")
        return np.asarray(losses.reshape(np.shape(size)) + self.cost_of_miss * (1 - np.asarray(mass)))

    def of(self, region: Region) -> float:
        return float(self(region.size, region.mass))


def _of_distribution(distribution: Any, loss: _Loss) -> BayesSet:
    holding = functools.cache(exact_sets(distribution, None, None).holding)
    regions = _candidates(holding, expit(_LOG_ODDS), loss)
    place = int(np.argmin([loss.of(region) for region in regions]))
    best = regions[place]
    if not best.integer:
        bounds = logit([regions[max(place - 1, 0)].mass, regions[min(place + 1, len(regions) - 1)].mass])
        found = scipy.optimize.minimize_scalar(
            lambda odds: loss.of(holding(expit(odds))), bounds=bounds, options={"xatol": 1e-8}
        )
        best = min(best, holding(float(expit(found.x))), key=loss.of)
    return _result(best, best.mcse, loss, 0.0) if loss.of(best) < loss(0, 0) else _empty(best, loss)


def _of_draws(draws: ArrayLike, loss: _Loss) -> BayesSet:
    site = read_draws(draws)
    if site.shape or site.count < _FEWEST_DRAWS:
        raise ModelError(
            f"A Bayes set needs at least {_FEWEST_DRAWS} draws of one scalar, and got {site.count} of shape "
            f"{site.shape}. Draw more, or select one element."
        )
    flat = site.values.ravel()
    some = flat[:: math.ceil(site.count / _MOST_SEARCHED)]
    probs = expit(np.arange(logit(2 / math.sqrt(len(some))), logit(1 - 2.5 / len(some)), 0.25))
    regions = _candidates(functools.partial(_region, some, site.origin), np.append(probs, 1 - 2.5 / len(some)), loss)
    # Each half sample weighs the same sets afresh, which shows how firm the choice among them is.
    batch, weights = batch_of_each(site.count), np.vstack([np.ones(BATCHES), HALF_SAMPLES])
    held = np.column_stack([np.bincount(batch, region.contains(flat), BATCHES) for region in regions])
    masses = weights @ held / (weights @ np.bincount(batch))[:, None]
    losses = loss([region.size for region in regions], masses)
    places = losses.argmin(axis=1)
    error = float(spread(losses[1:, places[0]]))
    # The densest stretch of a sample is denser than the truth, so a set must beat the empty one clearly.
    if losses[0, places[0]] + (0 if regions[0].integer else 3 * error) >= loss(0, 0):
        return _empty(regions[0], loss)
    mass = masses[0, places[0]]
    if not regions[0].integer and regions[places[0]].size > 0:
        # Noise picks among sets that are all but equal; their middle is steadier.
        gaps = losses - losses[:, places[:1]]
        near = masses[0, gaps[0] <= spread(gaps[1:])].clip(probs[0], regions[-1].prob)
        mass = float(expit(logit([near.min(), near.max()]).mean()))
    best = _region(
        as_draws(site.values, chains=True),
        site.origin,
        min(mass, 1 - (0.5 if regions[0].integer else 2.5) / site.count),
    )
    at_the_limit = masses[0, places[0]] > 1 - 5 / len(some)
    if at_the_limit and loss.cost_of_miss * (1 - best.mass) > 0.1 * (loss.of(best) - loss(0, 1)):
        raise ModelError(
            f"With cost_of_miss={loss.cost_of_miss:g} the best set reaches past the {site.count} draws, which cannot "
            "show where it ends. Draw more, or pass a distribution."
        )
    rivals = [regions[place].intervals for place in places[1:] if len(regions[place].intervals) == len(best.intervals)]
    return _result(best, np.hypot(best.mcse, spread(np.array(rivals, float)) if rivals else 0), loss, error)


def _candidates(holding: Callable[[float], Region], probs: HostArray, loss: _Loss) -> list[Region]:
    """Regions by rising mass, closer together round the best one."""
    found = {float(prob): holding(float(prob)) for prob in probs}
    integer = found[probs[0]].integer
    for _ in range(16 if integer else 2):
        asked = sorted(found)
        losses = loss([found[prob].size for prob in asked], [found[prob].mass for prob in asked])
        ties = np.flatnonzero(losses == losses.min())
        for left in (ties[0] - 1, ties[-1]):
            if 0 <= left < len(asked) - 1:
                middle = (asked[left] + asked[left + 1]) / 2
                found[middle] = holding(middle)
    return [found[prob] for prob in sorted(found)]


def _region(draws: ArrayLike, origin: float | None, prob: float) -> Region:
    region = hpd(draws, prob, circular=origin is not None)
    assert isinstance(region, Region)
    return region


def _result(region: Region, mcse: HostArray, loss: _Loss, error: float) -> BayesSet:
    return BayesSet(**{**vars(region), "mcse": mcse}, expected_loss=loss.of(region), expected_loss_mcse=error)


def _empty(like: Region, loss: _Loss) -> BayesSet:
    nothing = Region((), np.empty((0, 2)), 0.0, math.inf, 0.0, integer=like.integer)
    return _result(nothing, nothing.mcse, loss, 0.0)
