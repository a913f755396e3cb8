"""The result of `estimate`, and the Bayes actions that have a formula: a mean, a quantile or a mode of the draws."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from bayesdsl.decision.loss import Absolute, Linear, Linex, LogQuadratic, Quadratic, Relative, Stein, ZeroOne
from bayesdsl.decision.monte_carlo_error import (
    BATCHES,
    HALF_SAMPLES,
    Method,
    batch_of_each,
    quantile,
    spread,
    zero_if_certain,
)
from bayesdsl.errors import ModelError, Problem
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.results.angles import circular_mean, wrap
from bayesdsl.results.diagnostics import mcse_mean
from bayesdsl.results.display import element_frame, rounded, with_problems
from bayesdsl.results.draws import ByElement, DrawArray

Loss = Callable[[Any, Any], Any]

_RIVAL_MODES = 100


@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """A Bayes estimate, for each element of a site.

    The figures are floats for a scalar site. For any other they are DataArrays with its labels.

    Attributes:
        value: The action with the least posterior expected loss.
        expected_loss: That loss: one number for a loss on the whole site, and `inf` if it looks infinite.
        mcse: The Monte Carlo standard error of `value`.
        loss: The loss that was minimised.
        problems: Why an expected loss is given as `inf`.
    """

    value: ByElement
    expected_loss: ByElement
    mcse: ByElement
    loss: Loss
    problems: tuple[Problem, ...] = ()

    def to_frame(self) -> pd.DataFrame:
        """One row an element."""
        frame = element_frame(value=self.value, mcse=self.mcse)
        by_element = isinstance(self.expected_loss, xr.DataArray)
        return frame.assign(expected_loss=np.ravel(self.expected_loss) if by_element else self.expected_loss)

    def __float__(self) -> float:
        if np.size(self.value) != 1:
            raise ModelError(
                f"This estimate has {np.size(self.value)} elements, so it cannot be converted to one number. Use "
                ".value."
            )
        return float(np.asarray(self.value).item())

    def __repr__(self) -> str:
        name = getattr(self.loss, "__name__", None) or repr(self.loss)
        if isinstance(self.value, xr.DataArray):
            text = f"Estimates under {name}\n{self.to_frame()!r}"
        else:
            text = (
                f"Estimate under {name}: {rounded(self.value, float(self.mcse))} "
                f"(mcse {self.mcse:.2g}, expected loss {self.expected_loss:.4g})"
            )
        return with_problems([text], self.problems)


class Action(NamedTuple):
    """A Bayes action, before its expected loss is judged."""

    value: HostArray
    mcse: HostArray
    losses: HostArray
    """At `value`, as (chain, draw, ...); or (chain, draw) for a loss on the whole site."""
    source: HostArray | None = None
    """What the losses grow with, where that is not the draws themselves."""
    steepest: HostArray | None = None
    """The term of the losses that decides whether their mean is finite, where the others would hide its tail."""


def _weighted_mean(theta: HostArray, weight: HostArray) -> tuple[HostArray, HostArray]:
    total = weight.mean(axis=(0, 1))
    # Summing from a draw, not from 0, keeps the digits of a site with a large offset.
    heaviest = weight.reshape(-1, *weight.shape[2:]).argmax(axis=0)
    origin = np.take_along_axis(theta.reshape(-1, *theta.shape[2:]), heaviest[None], axis=0)[0]
    value = origin + (weight * (theta - origin)).mean(axis=(0, 1)) / total
    # To first order, the error of a ratio of means is the mean of these terms.
    return value, zero_if_certain(mcse_mean(weight * (theta - value) / total), theta)


def _mean(theta: HostArray) -> tuple[HostArray, HostArray]:
    return _weighted_mean(theta, np.ones(theta.shape))


def _quadratic(site: DrawArray, loss: Quadratic) -> Action:
    theta = site.values.astype(np.float64)
    weight = np.ones(theta.shape) if loss.weight is None else weights_of(site, loss.weight)
    if site.origin is not None:
        value = circular_mean(theta, site.origin, weight)
        errors = wrap(theta - value, -np.pi)
        mcse = mcse_mean(weight * np.sin(errors)) / (weight * np.cos(errors)).mean(axis=(0, 1))
        return Action(value, zero_if_certain(mcse, theta), weight * errors**2)
    value, mcse = _weighted_mean(theta, weight)
    return Action(value, mcse, weight * (theta - value) ** 2)


def weights_of(site: DrawArray, function: Callable[[Any], Any]) -> HostArray:
    theta = site.values.astype(np.float64)
    try:
        weight = np.asarray(function(theta), dtype=np.float64)
    except (TypeError, ValueError):  # written for one number, with `math` or `if`
        weight = np.vectorize(function, otypes=[np.float64])(theta)
    if weight.shape not in ((), theta.shape):
        raise ModelError(
            f"weight returned shape {weight.shape} for draws of shape {theta.shape}. "
            "It must work element by element, giving one weight for each value of theta."
        )
    weight = np.broadcast_to(weight, theta.shape)
    bad = ~(np.isfinite(weight) & (weight >= 0))
    if bad.any():
        raise ModelError(
            f"{site.title} include {theta[bad][0]:g}, where weight is {weight[bad][0]:g}. "
            "Give a weight that is finite and not negative on every draw."
        )
    if not weight.any(axis=(0, 1)).all():
        raise ModelError(
            f"{site.title} all have weight 0 (in some element), so every action is as good as any other. "
            "Give a weight that is positive where the posterior lies."
        )
    return weight


def quantile_of(loss: Absolute | Linear) -> float:
    return loss.under / (loss.under + loss.over) if isinstance(loss, Linear) else 0.5


def _quantile(site: DrawArray, loss: Absolute | Linear) -> Action:
    # Unlike interpolation, both minimise the mean loss over the draws exactly; the second keeps integers whole.
    method: Method = "averaged_inverted_cdf" if site.values.dtype.kind == "f" else "inverted_cdf"
    value, mcse = quantile(site.values, quantile_of(loss), method)
    return Action(value, mcse, loss(site.values.astype(np.float64), value))


def _within(site: DrawArray, loss: Any, allowed: HostArray, need: str) -> HostArray:
    if not allowed.all():
        raise ModelError(
            f"{site.title} include {site.values[~allowed][0]:g}, and {loss!r} is defined only where theta is {need}. "
            "Use it on a positive quantity, such as a scale, or use a loss on differences, such as Quadratic()."
        )
    return site.values.astype(np.float64)


def _relative(site: DrawArray, loss: Relative) -> Action:
    theta = _within(site, loss, site.values != 0, "not 0")
    inverse = np.abs(theta).min(axis=(0, 1)) / theta
    value, mcse = _weighted_mean(theta, inverse**2)
    return Action(value, mcse, loss(theta, value), inverse, steepest=inverse**2)


def _stein(site: DrawArray, loss: Stein) -> Action:
    theta = _within(site, loss, site.values > 0, "positive")
    inverse = theta.min(axis=(0, 1)) / theta
    value, mcse = _weighted_mean(theta, inverse)
    return Action(value, mcse, loss(theta, value), inverse, steepest=inverse)


def _geometric_mean(site: DrawArray, loss: LogQuadratic) -> Action:
    theta = _within(site, loss, site.values > 0, "positive")
    logs = np.log(theta)
    centre, mcse = _mean(logs)
    value = np.exp(centre).clip(theta.min(axis=(0, 1)), theta.max(axis=(0, 1)))
    return Action(value, value * mcse, (logs - centre) ** 2, logs)


def _linex(site: DrawArray, loss: Linex) -> Action:
    theta = site.values.astype(np.float64)
    # From the draw with the largest term, no exponent is positive.
    origin = theta.min(axis=(0, 1)) if loss.c > 0 else theta.max(axis=(0, 1))
    exponent = -loss.c * (theta - origin)
    mean, mcse = _mean(np.expm1(exponent))
    value = origin - np.log1p(mean) / loss.c
    return Action(value, mcse / ((1 + mean) * abs(loss.c)), loss(theta, value), steepest=np.exp(exponent))


def _mode(site: DrawArray, loss: ZeroOne) -> Action:
    batch = batch_of_each(site.count)
    modes, errors = [], []
    for element in np.ndindex(site.shape):
        theta = site.values[(..., *element)].ravel()
        levels, level_of, counts = np.unique(theta, return_inverse=True, return_counts=True)
        rivals = np.argsort(-counts, kind="stable")[:_RIVAL_MODES]
        if theta.dtype.kind == "f" and (levels != np.round(levels)).any() and not _is_atom(level_of == rivals[0]):
            which = f" in element {site.name_of(element)}" if element else ""
            raise ModelError(
                f"{site.title} are continuous{which}, so every action has a ZeroOne() loss of 1. For the mode of a "
                "density use bd.map_estimate(m), or allow a margin: lambda theta, action: abs(theta - action) > margin."
            )
        rank = np.full(len(levels), len(rivals))
        rank[rivals] = np.arange(len(rivals))
        table = np.bincount(rank[level_of] * BATCHES + batch, minlength=(len(rivals) + 1) * BATCHES)
        winners = (table.reshape(-1, BATCHES)[:-1] @ HALF_SAMPLES.T).argmax(axis=0)
        modes.append(levels[rivals[0]])
        errors.append(spread(levels[rivals[winners]].astype(np.float64)) if site.count >= BATCHES else np.nan)
    value, mcse = np.array([modes, errors], dtype=np.float64).reshape(2, *site.shape)
    return Action(value, zero_if_certain(mcse, site.values), loss(site.values.astype(np.float64), value))


def _is_atom(hits: HostArray) -> bool:
    """A rejected proposal repeats a value too, but the chain never comes back to it."""
    visits = hits[0] + (hits[1:] & ~hits[:-1]).sum()
    return bool((visits >= 3 and hits.mean() >= 0.002) or (hits.sum() > 1 and hits.mean() >= 0.25) or hits.all())


FORMULAS: dict[type, Callable[[DrawArray, Any], Action]] = {
    Quadratic: _quadratic,
    Absolute: _quantile,
    Linear: _quantile,
    ZeroOne: _mode,
    Relative: _relative,
    Stein: _stein,
    LogQuadratic: _geometric_mean,
    Linex: _linex,
}
