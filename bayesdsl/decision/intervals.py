"""Credible intervals: always one piece, from any number of draws."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from bayesdsl.decision.arguments import check_prob, draws_needed
from bayesdsl.decision.known_law import KnownLaw
from bayesdsl.decision.monte_carlo_error import BATCHES, HALF_SAMPLES, Method, batch_of_each, quantile, spread
from bayesdsl.decision.search import minimise
from bayesdsl.dist.scalar_law import is_distribution
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import float64
from bayesdsl.results.angles import unwrapped
from bayesdsl.results.display import element_frame, rounded
from bayesdsl.results.draws import ByElement, read_draws

_End = tuple[NDArray[Any], NDArray[Any]]  # its place and its Monte Carlo error


@dataclass(frozen=True, eq=False, repr=False)
class Interval:
    """A credible interval, for each element of a site.

    It unpacks as `low, high`. These are floats for a scalar site, and DataArrays with its labels for any other.

    Attributes:
        low: The lower end.
        high: The upper end.
        mcse: The Monte Carlo standard errors of `low` and `high`; NaN where the draws are too few to tell.
        prob: The posterior probability of the interval.
        kind: `"equal-tailed"`, `"shortest"` or `"upper"`.
    """

    low: ByElement
    high: ByElement
    mcse: tuple[ByElement, ByElement]
    prob: float
    kind: str

    def to_frame(self) -> pd.DataFrame:
        """One row an element."""
        return element_frame(low=self.low, high=self.high, mcse_low=self.mcse[0], mcse_high=self.mcse[1])

    def __iter__(self) -> Iterator[ByElement]:
        return iter((self.low, self.high))

    def __repr__(self) -> str:
        title = f"{100 * self.prob:g}% {self.kind} interval"
        if isinstance(self.low, xr.DataArray):
            return f"{title}s\n{self.to_frame()!r}"
        high = float(self.high)
        resolution = (high - self.low) / 100 if np.isfinite(self.low) else float(self.mcse[1])
        ends = f"{rounded(self.low, resolution)}, {rounded(high, resolution)}"
        return f"{title}: [{ends}] (mcse {self.mcse[0]:.2g}, {self.mcse[1]:.2g})"


def interval(
    draws: Any,
    prob: float = 0.95,
    kind: Literal["equal-tailed", "shortest", "upper"] = "equal-tailed",
    *,
    circular: bool | None = None,
) -> Interval:
    """An equal-tailed, shortest or one-sided credible interval, for each element of a site.

    Args:
        draws: A DataArray with the axes chain and draw, such as `fit["name"]`, or a 1-D array. A scalar NumPyro or
            frozen SciPy distribution gives its exact interval.
        prob: The posterior probability of the interval.
        kind: `"equal-tailed"` leaves as much out on each side. `"shortest"` is the narrowest; with several modes,
            `bd.hpd` is smaller still. `"upper"` is everything below the `prob` quantile, so its `low` is `-inf`.
        circular: Whether the values are angles in radians. By default, a fit's angles and a von Mises distribution
            are. The interval is then an arc round the circular mean, so one end may lie beyond ±π.

    Returns:
        An `Interval`, with `.low`, `.high`, and their Monte Carlo errors in `.mcse`.

    Example:
        >>> low, high = bd.interval(np.random.default_rng().normal(size=200_000))
        >>> round(low), round(high)
        (-2, 2)
    """
    prob = check_prob(prob)
    if not isinstance(kind, str) or kind not in _KINDS:
        raise ModelError(f"kind must be one of {', '.join(map(repr, _KINDS))}, and is {kind!r}.")
    if is_distribution(draws):
        with float64():
            return Interval(*_exact_ends(KnownLaw(draws, circular), prob, kind), (0.0, 0.0), prob, kind)
    site = read_draws(draws, circular=circular)
    values = site.values if site.origin is None else unwrapped(site.values, site.origin)
    (low, low_mcse), (high, high_mcse) = _KINDS[kind](values, prob)
    return Interval(site.label(low), site.label(high), (site.label(low_mcse), site.label(high_mcse)), prob, kind)


def _exact_ends(known: KnownLaw, prob: float, kind: str) -> tuple[float, float]:
    if kind == "upper":
        return -np.inf, float(known.quantile(prob))
    if kind == "equal-tailed":
        low, high = known.quantile([(1 - prob) / 2, (1 + prob) / 2])
    elif known.law.discrete:
        points, masses = known.quadrature
        below = np.append(0, masses.cumsum())
        last = np.searchsorted(below[1:], below[:-1] + prob * (1 - 1e-12))
        first, last = np.flatnonzero(last < len(points)), last[last < len(points)]
        best = np.lexsort((below[first] - below[last + 1], points[last] - points[first]))[0]  # the most mass wins a tie
        low, high = points[first[best]], points[last[best]]
    else:

        def ends(share: NDArray[Any]) -> NDArray[Any]:
            """With this share of the mass that is left out lying below them."""
            return known.quantile([share * (1 - prob), 1 - (1 - share) * (1 - prob)])

        found = minimise(lambda share: np.diff(ends(share), axis=0)[0], np.linspace(0, 1, 41)[:, None])
        central = ends(np.array(0.5))  # it wins a tie, as under a flat density
        low, high = central if np.ptp(central) < (1 + 1e-10) * found.value[0] else ends(found.point[0])
    return float(low), float(high)


def _quantile_end(values: NDArray[Any], prob: float) -> _End:
    # An end between two integers would leave out one of them, and with it some of the mass.
    method: Method = "linear" if values.dtype.kind == "f" else "inverted_cdf"
    return quantile(values, prob, method)


def _equal_tailed(values: NDArray[Any], prob: float) -> tuple[_End, _End]:
    return _quantile_end(values, (1 - prob) / 2), _quantile_end(values, (1 + prob) / 2)


def _upper(values: NDArray[Any], prob: float) -> tuple[_End, _End]:
    return (np.full(values.shape[2:], -np.inf), np.zeros(values.shape[2:])), _quantile_end(values, prob)


def _shortest(values: NDArray[Any], prob: float) -> tuple[_End, _End]:
    columns = values.reshape(values.shape[0] * values.shape[1], -1).T
    batch = batch_of_each(columns.shape[1])
    ends, mcse = np.full((2, len(columns), 2), np.nan)
    for element, column in enumerate(columns):
        order = np.argsort(column)
        ordered = column[order].astype(np.float64)
        ends[element] = _narrowest_window(ordered, prob)
        if len(column) >= BATCHES:
            halves = (HALF_SAMPLES > 0).take(batch[order], axis=1)
            windows = np.array([_narrowest_window(ordered.compress(half), prob) for half in halves])
            mcse[element] = spread(windows)
    return (ends[:, 0], mcse[:, 0]), (ends[:, 1], mcse[:, 1])


def _narrowest_window(ordered: NDArray[np.float64], prob: float) -> tuple[float, float]:
    span = draws_needed(prob, len(ordered)) - 1
    start = int(np.argmin(ordered[span:] - ordered[: len(ordered) - span]))
    return ordered[start], ordered[start + span]


_KINDS: dict[str, Callable[[NDArray[Any], float], tuple[_End, _End]]] = {
    "equal-tailed": _equal_tailed,
    "shortest": _shortest,
    "upper": _upper,
}
