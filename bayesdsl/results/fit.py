"""Draws by name, and the fit that holds them with all that is known of how they were made."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import xarray as xr

from bayesdsl.numerics.arrays import HostArray, element_name
from bayesdsl.results.diagnostics import diagnose, mcse_mean
from bayesdsl.results.steps import StepReport


def labelled(
    arrays: Mapping[str, HostArray], dims: Mapping[str, tuple[str, ...]], leading: tuple[str, ...]
) -> xr.Dataset:
    dataset = xr.Dataset({name: ((*leading, *dims[name]), array) for name, array in arrays.items()})
    return dataset.assign_coords({dim: np.arange(length) for dim, length in dataset.sizes.items()})


@dataclass(frozen=True, eq=False, repr=False)
class Draws(Mapping[str, xr.DataArray]):
    """`draws[name]` is a `DataArray` with the axes (chain, draw, ...)."""

    dataset: xr.Dataset
    seed: int

    def __getitem__(self, name: str) -> xr.DataArray:
        if name not in self.dataset.data_vars:
            raise KeyError(f"There are no draws of {name!r}; there are draws of {list(self)}.")
        return self.dataset[name]

    def __iter__(self) -> Iterator[str]:
        return map(str, self.dataset.data_vars)

    def __len__(self) -> int:
        return len(self.dataset.data_vars)

    def summary(self) -> pd.DataFrame:
        """A row for each scalar: mean, sd, quantiles, the Monte Carlo error of the mean, and diagnostics."""
        return pd.concat([_summary(name, draws.to_numpy()) for name, draws in self.items()])

    def _size_in_words(self) -> str:
        chains, draws = self.dataset.sizes["chain"], self.dataset.sizes["draw"]
        names = ", ".join(name + (str(list(each.shape[2:])) if each.ndim > 2 else "") for name, each in self.items())
        return f"{chains} chain{'s' * (chains > 1)} of {draws:,} draws (seed {self.seed}) of {names}"

    def __repr__(self) -> str:
        return f"Draws: {self._size_in_words()}"


def _summary(name: str, draws: HostArray) -> pd.DataFrame:
    flat, diagnostics = draws.reshape(draws.shape[0] * draws.shape[1], -1).astype(float, copy=False), diagnose(draws)
    with np.errstate(all="ignore"):
        columns = {"mean": flat.mean(axis=0), "sd": flat.std(axis=0, ddof=min(1, len(flat) - 1))}
        columns |= dict(zip(("q05", "median", "q95"), np.quantile(flat, [0.05, 0.5, 0.95], axis=0), strict=True))
    columns |= {
        "mcse": mcse_mean(draws),
        "ess_bulk": diagnostics.ess_bulk,
        "ess_tail": diagnostics.ess_tail,
        "r_hat": diagnostics.r_hat,
    }
    index = [element_name(name, at) for at in np.ndindex(draws.shape[2:])]
    return pd.DataFrame({label: column.ravel() for label, column in columns.items()}, index=index)


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Draws):
    """Posterior draws. It is data only, and holds nothing of the model but a fingerprint."""

    observed: xr.Dataset
    fingerprint: str
    steps: tuple[StepReport, ...]
    problems: list[str]
    """What is wrong and what to do about it; empty when the draws are sound."""
    warmup: int
    """The sweeps of each chain before the first draw."""
    run_problems: tuple[str, ...] = ()
    """Those of the problems that the draws alone would not show."""
    interrupted: bool = False
    device: str = "cpu"
    timings: dict[str, float] = field(default_factory=dict)
    """Seconds for `compile`, `warmup`, `sample` and `diagnose`, which add up to the call."""

    def __repr__(self) -> str:
        verdict = [f"Problem: {problem}" for problem in self.problems] or ["No problems."]
        return "\n".join([f"Fit: {self._size_in_words()}, in {sum(self.timings.values()):.1f} s", *verdict])
