"""The reference measure in which a region of draws is smallest: a user's density, summed or integrated."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesdsl.decision.arguments import each_draw
from bayesdsl.decision.regions.region import MeasuredRegion, Region
from bayesdsl.errors import ModelError
from bayesdsl.numerics.quadrature import gauss_legendre, subdivide
from bayesdsl.results.angles import wrap

_CURVED = 1e-3  # the midpoint rule's relative error; that of Gauss's rule is about its cube
_MOST_ROUNDS = 30
_MOST_SPLITS = 2**16
_MOST_TERMS = 2**20
_SIZE_PARTS = 256
_DECADES = np.outer([-1, 1], 10.0 ** np.arange(-300, 301))


@dataclass(frozen=True)
class Reference:
    """With an `origin`, the density is one of angles, and is asked only about the turn that starts there."""

    density: Callable[[Any], Any]
    origin: float | None = None

    def measured(self, region: Region) -> MeasuredRegion:
        """The same region, with its size in this measure."""
        ends = np.array(region.intervals)
        if region.integer:
            return MeasuredRegion(**vars(region), measure=float(self.sums(ends[:, 0], ends[:, 1]).sum()))
        ends = ends.clip(-_DECADES.max(), _DECADES.max())
        knots = np.union1d(np.linspace(ends[:, 0], ends[:, 1], _SIZE_PARTS), _DECADES)
        held = np.searchsorted(ends.ravel(), knots[:-1], side="right") % 2 == 1
        parts = replace(self, origin=region.origin).integrals(knots[:-1][held], knots[1:][held]) if held.any() else 0
        return MeasuredRegion(**vars(region), measure=float(np.sum(parts)))

    def at(self, points: NDArray[Any]) -> NDArray[np.float64]:
        """The density at each of `points`."""
        flat = points.ravel() if self.origin is None else wrap(points.ravel(), self.origin)
        padded = _padded(flat)
        try:
            found = self._apply(padded.astype(np.float64))
        except (IndexError, TypeError):
            if points.dtype.kind == "f":
                raise
            found = self._apply(padded)  # a table of weights
        if found.size != padded.size:
            raise ModelError(
                f"measure must return one number for one value, and returned shape {found.shape[1:]}. For a vector "
                "site, it is called on each element in turn. To give each element its own measure, call bd.hpd on "
                "each element's draws."
            )
        return found.ravel()[: len(flat)].astype(np.float64).reshape(points.shape)

    def at_draws(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """The density at drawn values. Reals may have rounded onto a pole or a zero, but no integer can have."""
        found = self.at(values)
        bad = ~(found >= 0) if values.dtype.kind == "f" else ~((found > 0) & (found < np.inf))
        if bad.any() or not ((found > 0) & (found < np.inf))[1:-1].all():
            first = np.argmax(bad) if bad.any() else 1 + np.argmax((found[1:] == 0) | (found[1:] == np.inf))
            raise ModelError(
                f"measure must be positive and finite where there are draws, and is {found[first]} at {values[first]}. "
                "Give the reference density itself, not its log, as in measure=lambda x: 1 / x for positive draws."
            )
        return found

    def integrals(self, low: NDArray[Any], high: NDArray[Any]) -> NDArray[np.float64]:
        """The measure of each stretch of reals, by Gauss's rule on parts split until the density is straight."""

        def evaluate(left: NDArray[Any], right: NDArray[Any]) -> NDArray[np.float64]:
            """Gauss's sum, and how far the midpoint rule is from it."""
            nodes, weights = gauss_legendre(left, right, 3)
            densities = self._between_draws(nodes)
            sums = (densities * weights).sum(1)
            return np.column_stack([sums, np.abs(sums - densities[:, 1] * weights.sum(1))])

        def is_curved(*panels: NDArray[Any]) -> NDArray[np.bool_]:
            return np.asarray(panels[-1][:, 1] > _CURVED * panels[-1][:, 0])

        first = evaluate(low, high)
        totals, curved = first[:, 0], is_curved(first)
        if curved.any():  # few are, so the rest are spared the rounds
            limits = {"most_splits": _MOST_SPLITS, "most_rounds": _MOST_ROUNDS}
            parts = subdivide(low[curved], high[curved], evaluate, is_curved, cuts=_quartiles, **limits)
            totals[curved] = np.bincount(parts.origin, parts.values[:, 0])
        return totals

    def sums(self, low: NDArray[np.int64], high: NDArray[np.int64], step: int = 1) -> NDArray[np.float64]:
        """The measure of every `step`th integer from each `low` to its `high`. The longest sums are integrals."""
        terms = (high - low) // step + 1
        long = terms > _MOST_TERMS // len(terms) if terms.sum() > _MOST_TERMS else np.zeros(len(terms), dtype=bool)
        terms[long] = 0
        owner = np.repeat(np.arange(len(terms)), terms)
        points = low[owner] + step * (np.arange(len(owner)) - (terms.cumsum() - terms)[owner])
        totals = np.zeros(len(terms))
        if len(points):
            totals += np.bincount(owner, self._between_draws(points), len(terms))
        if long.any():
            totals[long] = self.integrals(low[long] - step / 2, high[long] + step / 2) / step
        return totals

    def _between_draws(self, points: NDArray[Any]) -> NDArray[np.float64]:
        """Where nothing was drawn the density may be undefined, and such places take up no room."""
        found = self.at(points)
        return np.where((found > 0) & (found < np.inf), found, 0)

    def _apply(self, points: NDArray[Any]) -> NDArray[Any]:
        return each_draw(lambda pick: self.density(pick(points)), len(points), "measure")


def check_measure(measure: Any) -> None:
    if measure is not None and not callable(measure):
        raise ModelError(
            f"measure must be a function that gives the reference density, such as lambda x: 1 / x, and is {measure!r}."
        )


def joint_log_measure(
    measure: Callable[..., Any], draws: NDArray[Any], names: tuple[str, ...]
) -> Callable[[NDArray[Any]], NDArray[Any]]:
    """The log of a reference density of several scalars, as a function of points (n, k). It is NaN where undefined."""
    try:
        inspect.signature(measure).bind(draws[0])
        takes_a_point = True
    except (TypeError, ValueError) as error:  # a built-in function may have no signature
        takes_a_point = isinstance(error, ValueError)

    def of_one(point: Any) -> Any:
        try:
            return measure(point) if takes_a_point else measure(*point)
        except (ArithmeticError, ValueError):  # how `math` says NaN
            return np.nan

    def log_measure(points: NDArray[Any]) -> NDArray[Any]:
        padded = _padded(points)
        found = each_draw(lambda pick: of_one(pick(padded)), len(padded), "measure")
        if found.size != len(padded):
            raise ModelError(
                f"measure must return one number for a point ({', '.join(names)}), and returned shape "
                f"{found.shape[1:]}. For a density that is a product, write lambda x: np.prod(1 / x)."
            )
        return np.asarray(np.log(found.ravel()[: len(points)].astype(np.float64)))

    if not (is_sound := np.isfinite(log_measure(draws))).all():
        raise ModelError(
            f"measure must be positive and finite where there are draws, and is not at {draws[is_sound.argmin()]}. "
            "Give the reference density itself, not its log."
        )
    return log_measure


def _padded(points: NDArray[Any]) -> NDArray[Any]:
    """JAX compiles afresh for each new length, so only a few lengths are used."""
    return np.resize(points, (max(64, 1 << (len(points) - 1).bit_length()), *points.shape[1:]))


def _quartiles(low: NDArray[Any], high: NDArray[Any]) -> list[NDArray[Any]]:
    middle = _middle(low, high)
    return [_middle(low, middle), middle, _middle(middle, high)]


def _middle(low: NDArray[Any], high: NDArray[Any]) -> NDArray[Any]:
    """Geometric on one side of zero, so that a stretch over many powers of ten needs few splits."""
    geometric = np.sign(low) * np.sqrt(np.abs(low)) * np.sqrt(np.abs(high))
    return np.asarray(np.where(np.sign(low) * np.sign(high) > 0, geometric.clip(low, high), low / 2 + high / 2))
