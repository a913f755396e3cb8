"""`expect`: the mean of each outcome given each draw of a fit, and contrasts between two such results."""

import contextlib
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import xarray as xr

from bayesdsl.errors import ModelError
from bayesdsl.language.model import Model, as_model
from bayesdsl.language.outcomes import categories_of
from bayesdsl.language.statements import Statements
from bayesdsl.numerics.arrays import float64
from bayesdsl.predictive.averaging_out import Averager
from bayesdsl.predictive.mixing import ModelAverage
from bayesdsl.predictive.predict import as_asked, for_each_draw, prepared
from bayesdsl.results.angles import ORIGIN, origin_of, wrap
from bayesdsl.results.draws import SAMPLE_DIMS, is_reordering
from bayesdsl.results.fit import Draws, Fit, in_groups
from bayesdsl.sampling.options import chosen_seed


@dataclass(frozen=True, eq=False, repr=False)
class Expected(Draws):
    """Draws of expected values. `a - b` and `a / b` compare two of them, draw by draw.

    A contrast has the outcomes, and the deterministic quantities that differ between its two sides.

    Attributes:
        dataset: All the draws, as an `xarray.Dataset`.
        seed: The seed that gives them again.
        outcomes: The names of the outcomes.
        origin: What tells apart the fits that the draws may come from.
        derived: The names of the deterministic quantities.
    """

    outcomes: tuple[str, ...] = ()
    origin: tuple[Any, ...] = ()
    derived: tuple[str, ...] = ()

    def __sub__(self, other: "Expected") -> "Expected":
        return self._compared(operator.sub, other) if isinstance(other, Expected) else NotImplemented

    def __truediv__(self, other: "Expected") -> "Expected":
        return self._compared(operator.truediv, other) if isinstance(other, Expected) else NotImplemented

    def _compared(self, operation: Callable[[Any, Any], Any], other: "Expected") -> "Expected":
        are_paired = all(self.dataset.indexes[dim].equals(other.dataset.indexes[dim]) for dim in SAMPLE_DIMS)
        if not are_paired or (self.origin, self.outcomes) != (other.origin, other.outcomes):
            raise ModelError(
                "A contrast pairs the draws of its two sides, so both must come from the same model and fit, with the "
                "same draws=."
            )
        found = {name: _contrast(operation, name, self[name], other[name]) for name in self.outcomes}
        for name in [name for name in self.derived if name in self and name in other]:
            if not self[name].equals(other[name]):
                with contextlib.suppress(ModelError, ValueError), np.errstate(all="ignore"):  # its rows have no pairs
                    contrast = _contrast(operation, name, self[name].astype(float), other[name].astype(float))
                    xr.align(contrast, *found.values(), join="exact", copy=False)
                    found[name] = contrast
        return replace(self, dataset=xr.Dataset(found))


def expect(
    m: Model | Mapping[Any, Model],
    fit: Fit | ModelAverage,
    *,
    draws: int | None = None,
    new_levels: Literal["raise", "sample"] = "raise",
    seed: int | None = None,
) -> Expected:
    """The expected value of each outcome given each posterior draw, like `posterior_epred` in brms.

    A categorical or ordinal outcome gives the probability of each category, along a last axis, and an angle gives its
    mean direction. Censoring is ignored. Unknowns that belong to new rows, and outcomes that feed later ones, are
    averaged out.

    Args:
        m: The model, bound to the fitted rows or to new ones. Its outcomes may be `None`. For a model average, pass
            `{label: model}`.
        fit: The posterior draws, from `bd.fit`, `bd.load` or `bd.model_average`.
        draws: How many of the fit's draws to use in all, evenly spread. By default all are used.
        new_levels: What to do with a level that the fit has not seen: refuse it, or with `"sample"`, draw its random
            effect from the prior given each draw.
        seed: Fixes what must be simulated, such as the effects of new levels. By default it is the fit's seed, so the
            two sides of a contrast get the same random numbers.

    Returns:
        `Draws` in the order of the fit's, of the outcomes' means and of the sites and deterministics. Two results can
        be subtracted or divided, which gives the contrast of each outcome and of each deterministic that differs.

    Example:
        >>> @bd.model
        ... def counts(dose, y=None):
        ...     b = bd.sample("b", dist.Normal(0, 1))
        ...     bd.observe("y", dist.Poisson(10 * 2 ** (b * dose)), y)
        >>> fit = bd.fit(counts(np.array([1.0, 2, 3]), [20, 40, 80]), seed=0, progress=False)
        >>> contrast = bd.expect(counts(2.0), fit) - bd.expect(counts(1.0), fit)
        >>> round(float(contrast["y"].mean()))
        20
    """
    if isinstance(fit, ModelAverage):
        result = fit.of_each_model(expect, m, draws, new_levels, chosen_seed(fit.seed if seed is None else seed))
        outcomes = tuple(name for name in result.outcomes if name in result)
        return replace(result, outcomes=outcomes, origin=(*result.origin, fit.seed, *fit.probabilities.values()))
    with float64():
        found, fit = prepared("expect", m, fit, draws, new_levels)
        seed, statements = chosen_seed(fit.seed if seed is None else seed), found.statements
        fresh = [name for name in statements.sites if name not in found.held or name in found.known]
        averager = Averager(found.body, statements, seed, found.known, fresh, found.by_row)
        nodes = {
            name: averager.nodes.get(name, node)
            for name, node in statements.quantities.items()
            if name in averager.nodes or not node.reads & (found.lacking | averager.noisy)
        }
        chances = [name for name, node in nodes.items() if node.shape != statements.quantities[name].shape]
        dims = {**statements.dims, **{name: (*statements.dims[name], f"{name}_category") for name in chances}}
        dataset = for_each_draw(averager, replace(found, statements=replace(statements, dims=dims)), nodes, fit)
    dataset = as_asked(found, dataset, fit).assign_coords(_categories(as_model(m).statements, fit, chances, dataset))
    outcomes = tuple(averager.nodes)
    origin, derived = (fit.fingerprint, fit.seed), tuple(statements.deterministics)
    return Expected(in_groups(dataset, (), "", "predictions"), seed, outcomes, origin, derived)


def _categories(statements: Statements, fit: Fit, outcomes: list[str], dataset: xr.Dataset) -> dict[str, Any]:
    """The labels of each outcome that was fitted as ordered categories, or whose data are codes from `bd.index`."""
    found = {}
    for name in outcomes:
        data, labels = statements.observed.get(name), fit.dataset.indexes.get(categories_of(name))
        for axis in statements.axes.values():
            if data is not None and any(np.array_equal(codes, data.value) for codes in axis.codes):
                labels = axis.levels
        if labels is not None and len(labels) == dataset.sizes[f"{name}_category"]:
            found[f"{name}_category"] = labels.to_numpy()
    return found


def _contrast(operation: Callable[[Any, Any], Any], name: str, left: xr.DataArray, right: xr.DataArray) -> xr.DataArray:
    """The difference of two angles is the shorter turn from one to the other."""
    found: xr.DataArray = operation(*_paired(name, left, right))
    if operation is operator.sub and origin_of(left) is not None:
        found = found.copy(data=wrap(found.to_numpy(), -np.pi))
        found.encoding[ORIGIN] = -np.pi
    return found


def _paired(name: str, left: xr.DataArray, right: xr.DataArray) -> tuple[xr.DataArray, xr.DataArray]:
    """By label where both sides have the same ones, and otherwise by position. One row stands for all."""
    for dim in [dim for dim in left.dims[2:] if dim in right.dims]:
        ours, theirs = left.indexes[dim], right.indexes[dim]
        if len(ours) == len(theirs):
            right = right.sel({dim: ours}) if is_reordering(theirs, ours) else right.assign_coords({dim: ours})
        elif len(theirs) == 1:
            right = right.squeeze(dim, drop=True)
        elif len(ours) == 1:
            left = left.squeeze(dim, drop=True)
        else:
            raise ModelError(
                f"'{name}' has {len(ours)} rows on one side of the contrast and {len(theirs)} on the other. Give both "
                "sides the same number of rows, or give one side a single row to compare the others with."
            )
    order = max(left, right, key=lambda each: (each.ndim, each.size)).dims
    left, right = (each.transpose(*order, ...) for each in xr.broadcast(left, right))
    return left, right
