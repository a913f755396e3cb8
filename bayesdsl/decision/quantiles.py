"""Quantiles of draws, with their Monte Carlo errors."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from bayesdsl.results.diagnostics import mcse_quantile

Method = Literal["linear", "inverted_cdf", "averaged_inverted_cdf"]


def quantile(values: NDArray[Any], prob: float, method: Method) -> tuple[NDArray[Any], NDArray[Any]]:
    """The `prob` quantile of each element of (chain, draw, ...), and its Monte Carlo error."""
    value = np.quantile(values.astype(np.float64, copy=False), prob, axis=(0, 1), method=method)
    return value, zero_if_certain(mcse_quantile(values, prob), values)


def zero_if_certain(mcse: NDArray[Any], values: NDArray[Any]) -> NDArray[Any]:
    """A constant has no effective sample size, but it has no error either. One draw alone does not show a constant."""
    certain = (values == values[0, 0]).all(axis=(0, 1)) & (values.shape[1] > 1)
    return np.where(certain, 0.0, mcse)
