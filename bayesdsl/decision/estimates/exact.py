"""The Bayes estimate of a known scalar distribution, by quadrature in place of draws."""

from collections.abc import Callable

import numpy as np

from bayesdsl.decision.estimates.formulas import Action, Estimate, Loss, quantile_of, weights_of
from bayesdsl.decision.estimates.functions import on_arrays
from bayesdsl.decision.known_law import KnownLaw
from bayesdsl.decision.loss import Absolute, Intrinsic, Linear, Linex, LogQuadratic, Quadratic, Relative, Stein, ZeroOne
from bayesdsl.decision.search import minimise
from bayesdsl.errors import ModelError, Problem
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.results.angles import circular_mean, wrap
from bayesdsl.results.draws import DrawArray

_QUANTILES = 20_000
_NEAR = np.array([-0.1, -0.01, 0, 0.01, 0.1])[:, None]  # of the distribution's width


def exact_estimate(known: KnownLaw, loss: Loss, of_draws: Callable[[DrawArray, Loss], Action]) -> Estimate:
    """`of_draws` searches for the action of a loss that has no formula."""
    points, name = known.quadrature[0], known.law.name
    if (value := _by_formula(known, loss)) is None:
        value, expected = _by_search(known, loss, of_draws)
    elif not np.isfinite(value):
        raise ModelError(
            f"This {name} has no Bayes estimate under {loss!r}, because every action has an infinite expected loss. "
            "Use a loss that grows more slowly, such as bd.loss.Absolute(), or a bounded one."
        )
    elif isinstance(loss, Quadratic) and loss.weight is not None:
        expected = known.mean(weights_of(_as_site(known, points), loss.weight)[0] * (points - value) ** 2)
    else:
        expected = known.mean(loss(points, value))
    message = f"The expected loss is infinite, because the tail of this {name} is too heavy. Use a bounded loss."
    problems = () if expected < np.inf else (Problem("infinite_loss", message),)
    value = value if known.origin is None else float(wrap(np.array(value), known.origin))
    return Estimate(value, expected, 0.0, loss, problems)


def _as_site(known: KnownLaw, values: HostArray) -> DrawArray:
    return DrawArray(values[None], (), {}, known.law.name)


def _by_formula(known: KnownLaw, loss: Loss) -> float | None:
    (x, masses), middle = known.quadrature, float(known.quantile(0.5))

    def weighted_mean(values: HostArray, weight: HostArray | float = 1.0, origin: float = middle) -> float:
        total = known.mean(weight * np.ones(len(x)))
        return origin + known.mean(weight * (values - origin)) / total if total < np.inf else np.nan

    if isinstance(loss, Stein | LogQuadratic) and x[0] <= 0:
        raise ModelError(f"{loss!r} needs a positive quantity, and this {known.law.name} has mass at or below 0.")
    match loss:
        case Quadratic():
            weight = 1.0 if loss.weight is None else weights_of(_as_site(known, x), loss.weight)[0]
            if known.origin is not None:
                return float(circular_mean(x[None], known.law.low, (weight * masses)[None]))
            return weighted_mean(x, weight)
        case Absolute() | Linear():
            return float(known.quantile(quantile_of(loss)))
        case ZeroOne() if known.law.discrete:
            return float(x[masses.argmax()])
        case ZeroOne():
            raise ModelError(
                f"This {known.law.name} is continuous, so every action has a ZeroOne() loss of 1. For its mode, take "
                "the middle of a small region: bd.hpd(distribution, 0.001)."
            )
        case Relative():
            return known.mean(middle / x) / _finite_or_nan(known.mean((middle / x) ** 2)) * middle
        case Stein():
            return 1 / _finite_or_nan(known.mean(1 / x))
        case LogQuadratic():
            return float(np.exp(weighted_mean(np.log(x), origin=np.log(middle))))
        case Linex():
            return middle - float(np.log1p(known.mean(np.expm1(-loss.c * (x - middle))))) / loss.c
    return None


def _finite_or_nan(number: float) -> float:
    return number if number < np.inf else np.nan


def _by_search(known: KnownLaw, loss: Loss, of_draws: Callable[[DrawArray, Loss], Action]) -> tuple[float, float]:
    """Evenly spaced quantiles stand in for draws, and the quadrature then corrects for the tails beyond them."""
    quantiles = known.quantile((np.arange(_QUANTILES) + 0.5) / _QUANTILES)
    site = _as_site(known, np.random.default_rng(0).permutation(quantiles))
    action = of_draws(site, loss)
    value = float(np.ravel(action.value)[0])
    if isinstance(loss, Intrinsic):  # each of its values may cost an integral
        return value, float(action.losses.mean())
    losses, (points, masses) = on_arrays(site, loss), known.quadrature

    def at(action: HostArray) -> HostArray:
        """A loss may overflow, or be undefined, where there is next to no mass."""
        values = losses(points[:, None], action)[:, 0]
        return np.where(np.isfinite(values) | (masses > 1e-30), values, 0)

    if (expected := known.mean(at(np.array([value])))) == np.inf:
        raise ModelError(
            f"The expected loss is infinite under this {known.law.name}, so no action is best. Use a loss that grows "
            "more slowly, or a bounded one."
        )
    width = quantiles[-_QUANTILES // 10] - quantiles[_QUANTILES // 10] or 1.0
    found = minimise(lambda action: (masses @ at(action))[None], value + width * _NEAR, beyond=True, valleys=1)
    is_better = found.value[0] < expected - 1e-14 * abs(expected) and not found.unbounded[0]
    return (float(found.point[0]), float(found.value[0])) if is_better else (value, expected)
