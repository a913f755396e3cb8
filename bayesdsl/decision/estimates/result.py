"""What `estimate` returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from bayesdsl.decision.display import element_frame, rounded
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.results.draws import ByElement

Loss = Callable[[Any, Any], Any]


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


@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """A Bayes action, one an element."""

    value: ByElement
    expected_loss: ByElement
    """The posterior mean of the loss at `value`: one number for a loss on the whole site, and inf if it looks so."""
    mcse: ByElement
    """The Monte Carlo standard error of `value`."""
    loss: Loss
    problems: tuple[str, ...] = ()
    """Why an expected loss is given as inf."""

    def to_frame(self) -> pd.DataFrame:
        """One row an element."""
        frame = element_frame(value=self.value, mcse=self.mcse)
        by_element = isinstance(self.expected_loss, xr.DataArray)
        return frame.assign(expected_loss=np.ravel(self.expected_loss) if by_element else self.expected_loss)

    def __float__(self) -> float:
        if np.size(self.value) != 1:
            raise ModelError(f"This estimate has {np.size(self.value)} elements, so it is no one number. Use .value.")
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
        return "\n".join([text, *self.problems])
