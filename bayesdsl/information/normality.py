"""How far a scalar posterior is from a Normal: the distance that the Bernstein-von Mises theorem sends to 0."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpyro.distributions as nd
import scipy

from bayesdsl.dist.scalar_law import is_distribution, read_law
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.numerics.quadrature import gauss_legendre
from bayesdsl.results.draws import read_draws

_BATCHES, _FEWEST_DRAWS = 20, 200


@dataclass(frozen=True, repr=False)
class NormalityGap:
    """How far a posterior is from a Normal. `float(gap)` is the total variation.

    Attributes:
        total_variation: The most by which the two differ on the probability of any set.
        mcse: Its Monte Carlo error, which is 0 for a distribution.
        mean: That of the Normal.
        sd: That of the Normal.
    """

    total_variation: float
    mcse: float
    mean: float
    sd: float

    def __float__(self) -> float:
        return self.total_variation

    def __repr__(self) -> str:
        error = f" (mcse {self.mcse:.2g})" if self.mcse else ""
        return f"Total variation from Normal({self.mean:.4g}, {self.sd:.4g}): {self.total_variation:.3g}{error}"


def normality_gap(draws_or_distribution: Any, *, normal: Any = None) -> NormalityGap:
    """The total variation distance between a scalar posterior and a Normal.

    Args:
        draws_or_distribution: At least 200 draws of one continuous scalar, or a NumPyro or frozen SciPy distribution.
        normal: The Normal to compare with. By default, the one with the posterior's mean and variance.

    Returns:
        A `NormalityGap`, with `.total_variation`, its `.mcse`, and the Normal's `.mean` and `.sd`.

    Example:
        >>> round(bd.normality_gap(dist.Normal(1, 1), normal=dist.Normal(0, 1)).total_variation, 3)
        0.383
    """
    given = None if normal is None else _parameters_of(normal)
    with float64(needs_jax=False):
        if is_distribution(draws_or_distribution):
            return _of_distribution(draws_or_distribution, given)
        return _of_draws(draws_or_distribution, given)


def _parameters_of(normal: Any) -> tuple[float, float]:
    if isinstance(normal, nd.Normal) or getattr(getattr(normal, "dist", None), "name", None) == "norm":
        mean, sd = (normal.loc, normal.scale) if isinstance(normal, nd.Normal) else (normal.mean(), normal.std())
        if np.size(mean) == np.size(sd) == 1 and np.isfinite([mean, sd]).all() and sd > 0:
            return float(np.ravel(mean)[0]), float(np.ravel(sd)[0])
    raise ModelError(f"normal must be one Normal with a positive scale, such as dist.Normal(0, 1), and is {normal!r}.")


def _discrete() -> ModelError:
    return ModelError("This posterior is discrete, so its total variation from any Normal is 1. Give a continuous one.")


def _of_distribution(distribution: Any, given: tuple[float, float] | None) -> NormalityGap:
    law = read_law(distribution)
    if law.discrete:
        raise _discrete()
    mean, sd = given or _moments(distribution)
    # The Normal's excess is all that need be added up, and it lies within a few of its own standard deviations.
    ladder = np.geomspace(1e-9, 1, 400) * sd
    marks = np.r_[law.centres, law.breaks][:, None] + np.r_[-ladder, 0, ladder]
    edges = np.union1d(np.linspace(-8, 8, 16_001), np.clip((marks - mean) / sd, -8, 8))
    z, weights = gauss_legendre(edges[:-1], edges[1:], 3)
    excess = np.maximum(np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi) - sd * np.exp(law.log_density(mean + sd * z)), 0)
    return NormalityGap(float(np.sum(excess * weights)), 0.0, mean, sd)


def _moments(distribution: Any) -> tuple[float, float]:
    try:
        is_numpyro = isinstance(distribution, nd.Distribution)
        mean, variance = (distribution.mean, distribution.variance) if is_numpyro else distribution.stats()
    except NotImplementedError:
        mean = variance = np.nan
    if not np.isfinite([mean, variance]).all():
        raise ModelError(
            "This distribution has no known, finite variance, so no Normal can be matched to it. Give the Normal in "
            "normal=, or pass draws."
        )
    return float(mean), float(np.sqrt(variance))


def _of_draws(draws: Any, given: tuple[float, float] | None) -> NormalityGap:
    """The set on which the draws exceed the Normal is chosen without the batch that measures it, lest noise count."""
    site = read_draws(draws)
    if site.values.size != site.count or site.count < _FEWEST_DRAWS:
        raise ModelError(
            f"normality_gap needs at least {_FEWEST_DRAWS} draws of one scalar, and got {site.count} of shape "
            f"{site.shape}. Draw more, or give one element at a time."
        )
    values: HostArray = site.values.ravel().astype(float)
    if np.ptp(values) == 0 or ((values % 1 == 0).all() and len(np.unique(values)) < len(values) / 2):
        raise _discrete()
    mean, sd = given or (float(values.mean()), float(values.std()))
    z = (values - mean) / sd
    shares = np.linspace(0, 1, round(len(z) ** (1 / 3)) + 1)
    own = np.quantile(z, np.r_[0, shares[1:-1:2], 1])
    edges = np.union1d(scipy.special.ndtri(shares), own)
    seen = np.stack([np.histogram(batch, edges)[0] / len(batch) for batch in np.array_split(z, _BATCHES)])
    excess = seen - np.diff(scipy.special.ndtr(edges))
    gaps = (excess * (excess.sum(0) - excess > 0)).sum(1)
    return NormalityGap(max(float(gaps.mean()), 0.0), float(gaps.std(ddof=1) / np.sqrt(_BATCHES)), mean, sd)
