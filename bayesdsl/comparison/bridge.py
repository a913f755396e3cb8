"""The integral of a density from draws of it: by bridge sampling (Meng and Wong, 1996), or by importance sampling."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy
from scipy.special import expit, logsumexp

from bayesdsl.comparison.marginal import BatchedDensity, Marginal, Points
from bayesdsl.errors import ModelError, Problem
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.numerics.student_t import StudentMixture, growing_mixtures
from bayesdsl.results.diagnostics import effective_size, mcse_mean
from bayesdsl.results.pareto import pareto_k

WANTED_ERROR = 0.02
_FEWEST_DRAWS = 200
_MOST_DRAWS = 100_000
_FIRST_PROPOSALS = 8192
_MOST_PROPOSALS = 2**20
_MOST_WORK = 5e10
_HIGHEST_K = 0.7
_UNVISITED = 8.0  # the log of the posterior over the proposal, beyond which the chains' draws say nothing
_FREEDOMS = (500.0, 12.0, 4.0)
_SHRINKAGES = (1e-9, 0.03, 0.1, 0.3, 0.6)
_WIDEST_MIXTURE = 15
_MIXTURES = 5  # each with about twice the components of the last
_MOST_MIXED_POINTS = 4000
_WIDEST_DENSE = 2000
_MOST_SPLIT = 5
_FEWEST_IN_A_MODE = 10
_GAIN_OF_A_SPLIT = 0.05  # in the mean log density; a normal coordinate loses by any cut


class Integral(NamedTuple):
    """The log of one, with its Monte Carlo error."""

    log: float
    mcse: float
    problems: tuple[Problem, ...] = ()
    misses_a_mode: bool = False


def from_draws(
    marginal: Marginal,
    draws: Mapping[str, HostArray],
    rng: np.random.Generator,
    *,
    bridges: bool,
    modes: Mapping[str, HostArray] | None = None,
) -> Integral:
    """`draws` are (chain, draw, ...). A proposal is fitted to some of them, and a bridge is built to the others.

    `modes` are points, laid out in the same way, that the draws should have come near.
    """
    chains, length = next(iter(draws.values())).shape[:2]
    if chains * length < _FEWEST_DRAWS:
        raise ModelError(
            f"Bridge sampling needs at least {_FEWEST_DRAWS} draws, and the fit has {chains * length}. Fit with more "
            "draws, or leave fit= out."
        )
    thinned = {name: each[:, :: 1 + chains * length // _MOST_DRAWS] for name, each in draws.items()}
    points = marginal.points(thinned, rng)
    places = np.arange(len(points)).reshape(chains, -1)
    fitting, held_out = np.array_split(places, 2, axis=int(chains < places.shape[1])) if bridges else (places, places)
    proposal = _Proposal.fitted(points[fitting.ravel()], marginal.ranges(marginal.labelled), covers=not bridges)
    scorer = marginal.scorer()
    at_draws = _log_ratios(scorer, proposal, points[held_out.ravel()]).reshape(held_out.shape) if bridges else None
    most = min(_MOST_PROPOSALS, _MOST_WORK / (marginal.work * marginal.states + marginal.reals**2))
    at_proposals = np.zeros(0)
    while True:
        more = proposal.sample(min(max(len(at_proposals), _FIRST_PROPOSALS), _MOST_DRAWS), rng)
        at_proposals = np.r_[at_proposals, _log_ratios(scorer, proposal, more)]
        if not np.isfinite(at_proposals).any():
            raise ModelError(
                "The posterior density is zero at every point that bridge sampling proposed, so the evidence cannot "
                "be estimated. Check the model for constraints that tie its parameters together."
            )
        found, of_proposals = (by_weights(at_proposals), None) if at_draws is None else bridged(at_draws, at_proposals)
        if (found.mcse if of_proposals is None else 2 * of_proposals) <= WANTED_ERROR or len(at_proposals) >= most:
            break
        if at_draws is not None and len(at_proposals) > 8 * at_draws.size:
            break
    is_missed = (
        modes is not None and _log_ratios(scorer, proposal, marginal.points(modes, rng)).max() > found.log + _UNVISITED
    )
    return found._replace(misses_a_mode=bool(is_missed))


def by_weights(log_weights: HostArray) -> Integral:
    """The log of their mean."""
    log_mean = float(logsumexp(log_weights) - np.log(len(log_weights)))
    weights = np.exp(log_weights - log_mean)
    mcse, k = float(weights.std() / np.sqrt(len(weights))), float(pareto_k(np.round(weights, 8)))
    message = (
        f"A few draws carry nearly all the importance weight (Pareto k {k:.2f}), so the error of the evidence may be "
        "larger than stated. Use method='auto'."
    )
    return Integral(
        log_mean, mcse, (Problem("pareto_k", message),) if k > _HIGHEST_K and mcse > WANTED_ERROR / 4 else ()
    )


@dataclass(frozen=True)
class _Proposal:
    """A density that is fitted to posterior draws. Its labels are independent of each other and of the reals."""

    reals: StudentMixture
    lowest: HostArray
    chances: HostArray
    """As (label, value above its lowest)."""

    @classmethod
    def fitted(cls, points: Points, ranges: HostArray, *, covers: bool) -> "_Proposal":
        """`ranges` bounds each label. With `covers`, the tails are heavy enough for importance sampling."""
        split = 3 * len(points) // 4
        scores = [np.mean(each.log_density(points.reals[split:])) for each in _candidates(points.reals[:split])]
        finals = list(itertools.islice(_candidates(points.reals), int(np.nanargmax(scores)) + 1))
        reals = replace(finals[-1], df=_FREEDOMS[-1]) if covers else finals[-1]
        spread = np.ptp(points.labels, axis=0) + 2
        lowest = np.maximum(points.labels.min(axis=0) - spread, ranges[0]).astype(np.int64)
        widths = np.minimum(points.labels.max(axis=0) + spread, ranges[1]).astype(np.int64) - lowest + 1
        chances = (np.arange(widths.max(initial=1)) < widths[:, None]) / widths[:, None]
        np.add.at(chances, (np.arange(len(lowest)), points.labels - lowest), 1)
        return cls(reals, lowest, chances / chances.sum(axis=1, keepdims=True))

    def log_density(self, points: Points) -> HostArray:
        places = points.labels - self.lowest
        inside = (places >= 0) & (places < self.chances.shape[1])
        chances = np.where(inside, self.chances[np.arange(len(self.lowest)), np.where(inside, places, 0)], 0)
        return np.asarray(self.reals.log_density(points.reals) + np.log(chances).sum(axis=1))

    def sample(self, count: int, rng: np.random.Generator) -> Points:
        labels = [rng.choice(len(each), count, p=each) for each in self.chances]
        return Points(self.reals.sample(count, rng), self.lowest + np.array(labels, np.int64).reshape(-1, count).T)


def _candidates(x: HostArray) -> Iterator[StudentMixture]:
    """From the simplest on, always in one order."""
    mean, spread, size = x.mean(axis=0), x.std(axis=0) + 1e-300, x.shape[1]
    white, stride = (x - mean) / spread, 1 + len(x) // _MOST_MIXED_POINTS
    yield from _one_component_each([x])
    if 0 < size <= _WIDEST_MIXTURE:
        for each in itertools.islice(growing_mixtures(white[::stride]), _MIXTURES):
            choleskys = np.linalg.cholesky(each.choleskys @ each.choleskys.mT + 1e-10 * np.eye(size))
            yield replace(each, means=mean + spread * each.means, choleskys=spread[:, None] * choleskys)
    elif size and (telling := _split_coordinates(white[::stride])).size:
        # EM in all the coordinates would need too many draws, so it sorts them by those that tell modes apart.
        for each in itertools.islice(growing_mixtures(white[::stride, telling]), 1, _MIXTURES):
            nearest = each.component_of(white[:, telling])
            yield from _one_component_each([x[nearest == k] for k in np.flatnonzero(np.bincount(nearest) > 1)])


def _one_component_each(groups: list[HostArray]) -> Iterator[StudentMixture]:
    """With no correlations, and then with theirs shrunk ever more. A small group among several is shrunk the most."""
    size, counts = groups[0].shape[1], np.array([len(x) for x in groups])
    means, spreads = np.array([x.mean(axis=0) for x in groups]), np.array([x.std(axis=0) + 1e-300 for x in groups])
    roots = [spreads]
    if size > 1 and size**2 * len(groups) <= _WIDEST_DENSE**2:
        whites = [(x - mean) / spread for x, mean, spread in zip(groups, means, spreads, strict=True)]
        correlations = np.array([white.T @ white / len(white) for white in whites])
        least = np.where(counts < counts.max(), np.minimum(size / counts, 1) ** 2, 0)[:, None, None]
        for share in (np.maximum(each, least) for each in _SHRINKAGES):
            roots.append(spreads[..., None] * np.linalg.cholesky((1 - share) * correlations + share * np.eye(size)))
    for root, freedom in itertools.product(roots, _FREEDOMS):
        yield StudentMixture(counts / counts.sum(), means, root * np.sqrt(1 - 2 / freedom), freedom)


def _split_coordinates(white: HostArray) -> HostArray:
    """The few standardised coordinates that gain most from a normal density on each side of some cut, if any do."""
    ordered, counts = np.sort(white, axis=0), np.arange(1, len(white) + 1)[:, None]

    def gains(x: HostArray) -> HostArray:
        """In the mean log density, from the points up to each."""
        variances = (x**2).cumsum(axis=0) / counts - (x.cumsum(axis=0) / counts) ** 2
        shares = counts / len(x)
        return np.asarray(shares * (np.log(shares) - np.log(variances.clip(1e-12)) / 2))

    best = (gains(ordered)[:-1] + gains(ordered[::-1])[-2::-1])[_FEWEST_IN_A_MODE:-_FEWEST_IN_A_MODE].max(axis=0)
    return np.argsort(-best)[: min((best > _GAIN_OF_A_SPLIT).sum(), _MOST_SPLIT)]


def _log_ratios(scorer: BatchedDensity, proposal: _Proposal, points: Points) -> HostArray:
    logs = scorer(points)
    return np.where(logs > -np.inf, logs - proposal.log_density(points), -np.inf)


def bridged(at_draws: HostArray, at_proposals: HostArray) -> tuple[Integral, float]:
    """With the part of its error that more proposals would remove. Dependent draws count by their effective number."""
    finite = np.r_[at_draws[np.isfinite(at_draws)], at_proposals[np.isfinite(at_proposals)]]
    effective = np.fmin(effective_size(at_draws.clip(finite.min(), finite.max())), at_draws.size)
    odds = np.log(effective / len(at_proposals))

    def sides(log_mass: float) -> tuple[HostArray, HostArray]:
        return expit(at_proposals - log_mass + odds) * np.exp(-odds), expit(log_mass - at_draws - odds)

    def gap(log_mass: float) -> float:
        return float(np.subtract(*(side.mean() for side in sides(log_mass))))

    log_mass = float(scipy.optimize.brentq(gap, finite.min() - 50, finite.max() + 50, xtol=1e-10))
    proposed, drawn = sides(log_mass)
    of_proposals = float(proposed.std() / proposed.mean() / np.sqrt(len(proposed)))
    of_draws = np.nan_to_num(mcse_mean(drawn)) / drawn.mean()
    return Integral(log_mass, float(np.hypot(of_proposals, of_draws))), of_proposals
