"""Bayes estimates: the action that minimises the posterior expected loss."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike, NDArray

from bayesdsl.decision.display import element_frame, rounded
from bayesdsl.decision.loss import Absolute, Linear, Quadratic
from bayesdsl.decision.quantiles import Method, quantile, zero_if_certain
from bayesdsl.errors import ModelError
from bayesdsl.results.diagnostics import mcse_mean
from bayesdsl.results.draws import ByElement, Draws, read_draws

_QUADRATIC = Quadratic()


@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """A Bayes action, one an element."""

    value: ByElement
    expected_loss: ByElement
    """The posterior mean of the loss at `value`."""
    mcse: ByElement
    """The Monte Carlo standard error of `value`."""
    loss: Callable[[Any, Any], Any]

    def to_frame(self) -> pd.DataFrame:
        """One row an element."""
        return element_frame(value=self.value, mcse=self.mcse, expected_loss=self.expected_loss)

    def __repr__(self) -> str:
        if isinstance(self.value, xr.DataArray):
            return f"Estimates under {self.loss!r}\n{self.to_frame()!r}"
        return (
            f"Estimate under {self.loss!r}: {rounded(self.value, float(self.mcse))} "
            f"(mcse {self.mcse:.2g}, expected loss {self.expected_loss:.4g})"
        )


class _Action(NamedTuple):
    value: NDArray[Any]
    expected_loss: NDArray[Any]
    mcse: NDArray[Any]


def estimate(draws: ArrayLike, loss: Callable[[Any, Any], Any] = _QUADRATIC) -> Estimate:
    """The action with the least posterior expected loss, for each element of a site.

    `draws` is a DataArray with dims chain and draw, or a 1-D array. `loss` is one of `bd.loss`.
    """
    rule = _RULES.get(type(loss))
    if rule is None:
        if isinstance(loss, type) and loss in _RULES:
            raise ModelError(
                f"loss is the class {loss.__name__}. Call it to make a loss: bd.loss.{loss.__name__}(...)."
            )
        known = ", ".join(f"bd.loss.{kind.__name__}" for kind in _RULES)
        raise ModelError(f"estimate cannot minimise the loss {loss!r}. Use one of {known}.")
    site = read_draws(draws)
    action = rule(site, loss)
    return Estimate(site.label(action.value), site.label(action.expected_loss), site.label(action.mcse), loss)


def _mean(site: Draws, loss: Quadratic) -> _Action:
    theta = site.values.astype(np.float64)
    weight = np.broadcast_to(1.0, theta.shape) if loss.weight is None else _weights(site, loss.weight)
    total = weight.mean(axis=(0, 1))
    # Summing from a draw, not from 0, keeps the digits of a site with a large offset.
    value = theta[0, 0] + (weight * (theta - theta[0, 0])).mean(axis=(0, 1)) / total
    residual = theta - value
    # To first order, the error of a ratio of means is the mean of these terms.
    mcse = mcse_mean(weight * residual / total)
    with np.errstate(over="ignore"):
        expected_loss = (weight * residual**2).mean(axis=(0, 1))
    return _Action(value, expected_loss, zero_if_certain(mcse, theta))


def _weights(site: Draws, function: Callable[[Any], Any]) -> NDArray[np.float64]:
    theta = site.values.astype(np.float64)
    # Outside this context a weight written in jax.numpy would be rounded to float32.
    in_float64 = sys.modules["jax"].enable_x64(True) if "jax" in sys.modules else nullcontext()
    with in_float64, np.errstate(all="ignore"):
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


def _quantile(site: Draws, loss: Absolute | Linear) -> _Action:
    prob = loss.under / (loss.under + loss.over) if isinstance(loss, Linear) else 0.5
    # Unlike interpolation, both minimise the mean loss over the draws exactly; the second keeps integers whole.
    method: Method = "averaged_inverted_cdf" if site.values.dtype.kind == "f" else "inverted_cdf"
    value, mcse = quantile(site.values, prob, method)
    return _Action(value, loss(site.values.astype(np.float64), value).mean(axis=(0, 1)), mcse)


_RULES: dict[type, Callable[[Draws, Any], _Action]] = {Quadratic: _mean, Absolute: _quantile, Linear: _quantile}
