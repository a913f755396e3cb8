"""What `risk` returns."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr
from scipy.stats import norm

from bayesdsl.errors import ModelError

_FALSE_VERDICTS = 1e-3
_ROUNDING = 1e-9


@dataclass(frozen=True, eq=False, repr=False)
class Risk:
    """Arrays by estimator and point. The points are labelled by their values where a single number sets each."""

    risk: xr.DataArray
    mcse: xr.DataArray
    bias: xr.DataArray
    """By element of the target too."""
    bias_mcse: xr.DataArray
    mse: xr.DataArray
    """The mean squared error, summed over elements, whatever the loss."""
    mse_mcse: xr.DataArray
    paired_mcse: xr.DataArray
    """Of the difference in risk between an estimator and a rival."""
    target: str
    loss: Any
    at: tuple[str, ...]
    """The sites that the points fix: none for the integrated risk."""
    method: Literal["summation", "simulation"]
    seed: int
    unconverged: int = 0
    """How many refits of the Bayes rule did not converge."""
    problems: tuple[str, ...] = ()

    def dominates(self, a: Hashable, b: Hashable) -> bool:
        """Whether `a` is better than `b` at some of these points and worse at none, beyond the paired error."""
        labels = self.risk.indexes["estimator"].tolist()
        for label in (a, b):
            if label not in labels:
                raise ModelError(f"There is no estimator {label!r}; there are {labels}.")
        i, j = labels.index(a), labels.index(b)
        own, rival = self.risk.to_numpy()[[i, j]]
        errors = norm.isf(_FALSE_VERDICTS / len(own)) * self.paired_mcse.to_numpy()[i, j]
        margin = np.nan_to_num(errors + _ROUNDING * np.minimum(abs(own), abs(rival)), posinf=0)
        return bool((own <= rival + margin).all() and (own < rival - margin).any())

    def to_frame(self) -> pd.DataFrame:
        """One row for each estimator and point. The bias is there for a scalar target."""
        columns = {"risk": self.risk, "mcse": self.mcse, "bias": self.bias, "mse": self.mse}
        return pd.DataFrame({name: each.to_series() for name, each in columns.items() if each.ndim == 2})

    def __repr__(self) -> str:
        name = getattr(self.loss, "__name__", None) or repr(self.loss)
        kind = f"Risk at values of {', '.join(self.at)}" if self.at else "Integrated risk"
        frame = self.to_frame() if self.at else self.to_frame().droplevel("point")
        table = frame.to_string(float_format="{:.4g}".format, max_rows=40)
        return "\n".join([f"{kind}, for '{self.target}' under {name}, by {self.method}", table, *self.problems])
