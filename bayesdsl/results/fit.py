"""Draws by name, and the fit that holds them with all that is known of how they were made."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd
import xarray as xr

from bayesdsl.errors import ModelError, Problem, listed
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.results.angles import ORIGIN, origin_of, sides_of_the_cut
from bayesdsl.results.compact import Rows, as_held, deep_copy, for_xarray
from bayesdsl.results.display import fit_html, with_problems
from bayesdsl.results.draws import SAMPLE_DIMS
from bayesdsl.results.files import PathName
from bayesdsl.results.records import Identity, SamplerState, StepReport
from bayesdsl.results.summary import summary

THINNED_FOR_MEMORY = "thinned_for_memory"
"""An attribute of a fit's dataset, unless it is 1."""

_GROUP = "arviz_group"
_PART = re.compile(r"(.*) \((?:free|restricted)(?: \d+)?\)")
"""The sites that `bd.fix` and `bd.restrict` sample in place of one whose elements they change."""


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

    def summary(self, names: str | Iterable[str] | None = None) -> pd.DataFrame:
        """A table with a row for each scalar: its mean, sd, quantiles, Monte Carlo error, ESS and R-hat.

        The diagonal and the mirrored half of a correlation matrix have no rows, and nor do the constant cells of a
        Cholesky factor. An angle gets its circular mean and sd, and quantiles that may pass the end of its range.

        Args:
            names: The sites to show, elements such as `"effect[Oak]"`, or slices such as `"u[:, slope]"`. By
                default, all sites.
        """
        return summary(self, self._summarised if names is None else names, self._cells_with_draws)

    @property
    def _summarised(self) -> list[str]:
        return [name for name in self if not ((part := _PART.fullmatch(name)) and part[1] in self)]

    def _cells_with_draws(self, name: str) -> HostArray:
        return np.ones(self[name].shape[2:], bool)

    def thinned(self, every: int) -> Self:
        """A copy with one draw in `every` of each chain, starting from the first."""
        return replace(self, dataset=_thinned(self.dataset, every))

    def save(self, path: PathName) -> None:
        """Write a netCDF file for `bd.load`. An existing file is replaced only once the new one is complete."""
        from bayesdsl.results.storage import save

        save(self, path)

    def to_arviz(self) -> xr.DataTree:
        """The tree that ArviZ's functions take."""
        return _to_datatree(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return deep_copy(self, self.dataset, memo)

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
        warmup: The number of warm-up (burn-in) iterations of each chain.
        run_problems: The problems that the draws alone would not show, such as divergences.
        interrupted: Whether the run is unfinished, after Ctrl-C or in a checkpoint.
        device: Where the chains ran.
        arguments: A digest of each argument of the model, by which `predict` tells new rows from the fitted ones.
            A model with a covariance matrix over its rows, such as a Gaussian process, also keeps those rows'
            values here.
        log_likelihood: The term of each observation in each draw, once `bd.log_likelihood` has added it.
        log_prior: The log density of each top-level prior in each draw, which `bd.log_likelihood` adds too.
        timings: Seconds for `compile`, `warmup`, `sample` and `diagnose`, which add up to the call.
        identity: The model's log density at a few points, by which another version of bayesdsl recognises the model.
        state: The sampler's state, from which `resume=` continues. A relabelled or thinned fit has none.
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
    log_prior: xr.Dataset | None = None

    def thinned(self, every: int) -> Self:
        """One draw in `every` of each chain, from the first. It keeps the fit's problems, and cannot be resumed."""
        terms, priors = (each and _thinned(each, every) for each in (self.log_likelihood, self.log_prior))
        return replace(self, dataset=_thinned(self.dataset, every), log_likelihood=terms, log_prior=priors, state=None)

    @property
    def thinned_for_memory(self) -> int:
        """The run stored one in this many of the draws that `thin=` asked for, to save memory."""
        return int(self.dataset.attrs.get(THINNED_FOR_MEMORY, 1))

    @property
    def modes(self) -> dict[tuple[str, ...], tuple[float, ...]]:
        """For each group of sites whose draws visit separate modes, the share of each mode, from the largest down."""
        visited = {step.sites: sorted(filter(None, step.shares), reverse=True) for step in self.steps if step.shares}
        return {sites: tuple(shares) for sites, shares in visited.items() if len(shares) > self._parts_of_a_mode(sites)}

    def _parts_of_a_mode(self, sites: Iterable[str]) -> int:
        """A sampler sees an angle near ±π as two modes, one at each end of its range."""
        origins = {name: origin_of(self[name]) for name in sites if name in self and self[name].size}
        sides = [sides_of_the_cut(self[name].to_numpy(), at) for name, at in origins.items() if at is not None]
        return len(np.unique(np.hstack(sides), axis=0)) if any(each.size for each in sides) else 1

    @property
    def _summarised(self) -> list[str]:
        return sorted(super()._summarised, key=lambda name: name in self.observed)

    def _cells_with_draws(self, name: str) -> HostArray:
        """Of an imputed observation, only those that were missing."""
        if name not in self.observed:
            return super()._cells_with_draws(name)
        is_drawn = ~np.isnan(self[name].variable[0, :1].to_numpy()).all(axis=0)
        return np.asarray(np.isnan(self.observed[name].to_numpy()) & is_drawn)

    def __repr__(self) -> str:
        heading = f"Fit: {self._size_in_words()}, in {sum(self.timings.values()):.1f} s"
        lines = [heading, *(_modes_in_words(sites, shares) for sites, shares in self.modes.items())]
        if self.thinned_for_memory > 1:
            lines.append(
                f"The draws were thinned to one in {self.thinned_for_memory:,}, to save memory. To store more of "
                "them, leave the largest sites out with keep=."
            )
        return with_problems(lines if self.problems else [*lines, "No problems."], self.problems)


def _modes_in_words(sites: tuple[str, ...], shares: tuple[float, ...]) -> str:
    words = listed(f"{100 * share:.2g}%" if share < 0.99 else f"{share:.1%}" for share in shares)
    return f"The posterior of {listed(sites)} has {len(shares)} modes, with {words} of the draws."


def _thinned(dataset: xr.Dataset, every: int) -> xr.Dataset:
    if isinstance(every, bool) or not isinstance(every, Integral) or every < 1:
        raise ModelError(f"thinned needs a whole number of at least 1; got {every!r}.")
    kept = {
        name: (each.dims, for_xarray(as_held(each).every(every, axis=1)), each.attrs, each.encoding)
        for name, each in dataset.items()
    }
    thinned = dataset.isel(draw=slice(None, None, every)).assign(kept)
    return thinned.assign_coords(draw=np.arange(thinned.sizes["draw"]))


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
        groups |= {
            "observed_data": draws.observed,
            "log_likelihood": draws.log_likelihood,
            "log_prior": draws.log_prior,
        }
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

    @property
    def angles(self) -> Mapping[str, float]: ...


def labelled(arrays: Mapping[str, Rows], layout: _HasDims, leading: tuple[str, ...] = SAMPLE_DIMS) -> xr.Dataset:
    """Every labelled axis is kept, even one that no array has."""
    variables = {name: xr.Variable((*leading, *layout.dims[name]), for_xarray(each)) for name, each in arrays.items()}
    for name, origin in layout.angles.items() if leading == SAMPLE_DIMS else ():
        if name in variables:
            variables[name].encoding[ORIGIN] = origin
    numbered = {dim: np.arange(length) for each in variables.values() for dim, length in each.sizes.items()}
    return xr.Dataset(variables, numbered | {dim: levels.to_numpy() for dim, levels in layout.coords.items()})
