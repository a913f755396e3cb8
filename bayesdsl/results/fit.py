"""Draws by name, and the fit that holds them with all that is known of how they were made."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import pandas as pd
import xarray as xr

from bayesdsl.errors import ModelError, Problem, listed
from bayesdsl.numerics.arrays import HostArray, element_name
from bayesdsl.results.diagnostics import diagnose, mcse_mean
from bayesdsl.results.display import fit_html, with_problems
from bayesdsl.results.draws import SAMPLE_DIMS
from bayesdsl.results.files import PathName
from bayesdsl.results.records import Identity, SamplerState, StepReport

_GROUP = "arviz_group"


@dataclass(frozen=True, eq=False, repr=False)
class Draws(Mapping[str, xr.DataArray]):
    """Draws by name, as `bd.simulate` and `bd.predict` give them.

    It is a mapping: `draws[name]` is an `xarray.DataArray` with the axes (chain, draw, ...).

    Attributes:
        dataset: All the draws, as an `xarray.Dataset`.
        seed: The seed that gives them again.
    """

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
        return pd.concat([_summary(name, draws) for name, draws in self.items()])

    def save(self, path: PathName) -> None:
        """Write a netCDF file for `bd.load`. A file that is there is replaced only once the new one is whole."""
        from bayesdsl.results.storage import save

        save(self, path)

    def to_arviz(self) -> xr.DataTree:
        """The tree that ArviZ's functions take."""
        return _to_datatree(self)

    def _repr_html_(self) -> str | None:
        return fit_html(self) if self.dataset.sizes["draw"] else None

    def _size_in_words(self) -> str:
        chains, draws = self.dataset.sizes["chain"], self.dataset.sizes["draw"]
        names = ", ".join(name + (str(list(each.shape[2:])) if each.ndim > 2 else "") for name, each in self.items())
        return f"{chains} chain{'s' if chains > 1 else ''} of {draws:,} draws (seed {self.seed}) of {names}"

    def __repr__(self) -> str:
        return f"Draws: {self._size_in_words()}"


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Draws):
    """Posterior draws by name, with their problems and all that is known of how they were made.

    `fit[name]` is an `xarray.DataArray` with the axes (chain, draw, ...). A fit is data only, and holds nothing of the
    model but the means to recognise it.

    Attributes:
        dataset: All the draws, as an `xarray.Dataset`.
        seed: The seed that gives them again.
        observed: The data, by site.
        fingerprint: A digest of the model and its data.
        steps: A `StepReport` for each step of a sweep.
        problems: Each `Problem` says what is wrong and what to do about it. There is none when the draws are sound.
        warmup: The sweeps of each chain before the first draw.
        run_problems: Those of the problems that the draws alone would not show.
        interrupted: Whether the run is unfinished, after Ctrl-C or in a checkpoint.
        device: Where the chains ran.
        arguments: A digest of each argument of the model, by which `predict` tells new rows from the fitted ones.
        log_likelihood: The term of each observation in each draw, once `bd.log_likelihood` has added it.
        timings: Seconds for `compile`, `warmup`, `sample` and `diagnose`, which add up to the call.
        identity: How the model behaves at a few points, by which another version recognises it.
        state: What `resume=` goes on from. A relabelled fit has none.
    """

    observed: xr.Dataset
    fingerprint: str
    steps: tuple[StepReport, ...]
    problems: list[Problem]
    warmup: int
    run_problems: tuple[Problem, ...] = ()
    interrupted: bool = False
    device: str = "cpu"
    arguments: Mapping[str, str] = field(default_factory=dict)
    log_likelihood: xr.Dataset | None = None
    timings: dict[str, float] = field(default_factory=dict)
    identity: Identity | None = None
    state: SamplerState | None = None

    def summary(self) -> pd.DataFrame:
        """A row for each scalar: mean, sd, quantiles, the Monte Carlo error of the mean, and diagnostics.

        Of an imputed observation, only the cells that were missing have rows, and they come last.
        """
        names = sorted(self, key=lambda name: name in self.observed)
        return pd.concat([_summary(name, self[name], self._imputed_cells(name)) for name in names])

    @property
    def modes(self) -> dict[tuple[str, ...], tuple[float, ...]]:
        """For each group of sites whose draws visit separate modes, the share of each mode, from the largest down."""
        visited = {step.sites: sorted(filter(None, step.shares), reverse=True) for step in self.steps if step.shares}
        return {sites: tuple(shares) for sites, shares in visited.items() if len(shares) > 1}

    def _imputed_cells(self, name: str) -> HostArray | slice:
        if name not in self.observed:
            return slice(None)
        return np.flatnonzero(
            np.isnan(self.observed[name].to_numpy()) & ~np.isnan(self[name].to_numpy()[0, :1]).all(axis=0)
        )

    def __repr__(self) -> str:
        heading = f"Fit: {self._size_in_words()}, in {sum(self.timings.values()):.1f} s"
        lines = [heading, *(_modes_in_words(sites, shares) for sites, shares in self.modes.items())]
        return with_problems(lines if self.problems else [*lines, "No problems."], self.problems)


def _modes_in_words(sites: tuple[str, ...], shares: tuple[float, ...]) -> str:
    words = listed(f"{100 * share:.2g}%" if share < 0.99 else f"{share:.1%}" for share in shares)
    return f"The posterior of {listed(sites)} has {len(shares)} modes, with {words} of the draws."


def _summary(name: str, site: xr.DataArray, cells: HostArray | slice = slice(None)) -> pd.DataFrame:
    if not site.sizes["draw"]:
        raise ModelError("There are no draws yet. Call bd.fit again with the same checkpoint= to make them.")
    draws = site.to_numpy().reshape(*site.shape[:2], -1)[:, :, cells]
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
    index = [
        element_name(name, at) for at in itertools.product(*(site.indexes[dim].astype(str) for dim in site.dims[2:]))
    ]
    return pd.DataFrame({label: column.ravel() for label, column in columns.items()}, index=pd.Index(index)[cells])


def in_groups(draws: xr.Dataset, outcomes: Collection[str], theirs: str, others: str) -> xr.Dataset:
    """Simulated draws, each marked with the group that it belongs in."""
    return draws.assign(
        {name: each.assign_attrs({_GROUP: theirs if name in outcomes else others}) for name, each in draws.items()}
    )


def _to_datatree(draws: Any) -> xr.DataTree:
    """The groups of a `Fit` or `Draws`. They share its arrays."""
    group_of = {name: each.attrs.get(_GROUP, "posterior") for name, each in draws.items()}
    groups = {group: draws.dataset[[name for name in draws if group_of[name] == group]] for group in group_of.values()}
    if isinstance(draws, Fit):
        groups |= {"observed_data": draws.observed, "log_likelihood": draws.log_likelihood}
    return xr.DataTree.from_dict({name: _tidy(group) for name, group in groups.items() if group})


def _tidy(group: xr.Dataset) -> xr.Dataset:
    """Without the axes that no array has, and with truth values as numbers, which ArviZ can subtract."""
    used = {dim for array in group.values() for dim in array.dims}
    truths = {name: array.astype("int8") for name, array in group.items() if array.dtype == bool}
    return group.drop_dims(set(group.dims) - used).assign(truths).assign_attrs(inference_library="bayesdsl")


class _HasDims(Protocol):
    """How a model names the axes of its sites, and labels some of them."""

    @property
    def dims(self) -> Mapping[str, tuple[str, ...]]: ...

    @property
    def coords(self) -> Mapping[str, pd.Index]: ...


def labelled(arrays: Mapping[str, HostArray], layout: _HasDims, leading: tuple[str, ...] = SAMPLE_DIMS) -> xr.Dataset:
    """Every labelled axis is kept, even one that no array has."""
    dataset = xr.Dataset({name: ((*leading, *layout.dims[name]), array) for name, array in arrays.items()})
    numbered = {dim: np.arange(length) for dim, length in dataset.sizes.items()}
    return dataset.assign_coords(numbered | {dim: levels.to_numpy() for dim, levels in layout.coords.items()})
