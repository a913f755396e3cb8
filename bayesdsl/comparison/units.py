"""The units that cross-validation leaves out: single rows, or the groups of rows that `by=` names."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from bayesdsl.comparison.validity import frequencies
from bayesdsl.errors import ModelError, quoted
from bayesdsl.graph.jacobian import sparsity
from bayesdsl.language.binding import is_rows
from bayesdsl.language.checks import rows_in_words
from bayesdsl.language.model import Model
from bayesdsl.language.statements import Statements, steps_of
from bayesdsl.numerics.arrays import HostArray, Shape
from bayesdsl.numerics.sparse import row_of_entries
from bayesdsl.predictive.pointwise import ELLIPTICAL, has_data, in_order, row_labels, seen_cells
from bayesdsl.results.draws import is_reordering


class Pairs(NamedTuple):
    """Units of two models that hold the same data, and how many copies each pair stands for."""

    own: HostArray
    other: HostArray
    copies: HostArray


@dataclass(frozen=True)
class Units:
    """A partition of the rows. Units are numbered from 0, and -1 marks a term or a cell that is not data."""

    of_terms: dict[str, HostArray]
    """For each factor of the likelihood, the unit of each term."""
    of_cells: dict[str, HostArray]
    """The same by cell, for a multivariate outcome whose vectors are split between units."""
    copies: xr.DataArray
    """How many identical units each one stands for, of which one is left out. It also carries their labels."""
    totals: HostArray
    """The sum of each unit's data, by which the units of two models are matched."""
    is_by_row: bool
    columns: dict[str, HostArray] = field(default_factory=dict)
    """Where the units are the rows of one outcome: the model's inputs that have a value for each, by name."""

    @property
    def count(self) -> int:
        return self.copies.size

    def named(self, chosen: HostArray) -> list[Any]:
        """The labels of some units."""
        places = zip(self.copies.dims, np.unravel_index(chosen, self.copies.shape), strict=True)
        axes = [self.copies[dim].to_numpy()[at].tolist() for dim, at in places]
        return list(axes[0]) if len(axes) == 1 else list(zip(*axes, strict=True))

    def paired_with(self, other: "Units") -> Pairs | None:
        """With the units of another model that hold the same data: by label, by their values if those tell the rows
        of one model apart, or else in order."""
        orders = [(np.arange(self.count), np.arange(other.count))]
        if not self.is_by_row:
            orders.insert(
                0, (orders[0][0], other.copies.get_index(*other.copies.dims).get_indexer(self.named(orders[0][0])))
            )
        shared = [name for name in self.columns if name in other.columns and self._has_alike(other, name)]
        kinds = _kinds(self, other, shared)
        if any(len(np.unique(each)) == len(each) for each in kinds):
            orders.insert(0 if shared else len(orders), (np.argsort(kinds[0]), np.argsort(kinds[1])))
        for ours, theirs in orders:
            # A row with a frequency weight pairs with as many rows that are written out.
            own_ends, other_ends = (
                self.copies.to_numpy().ravel()[ours].cumsum(),
                other.copies.to_numpy().ravel()[theirs].cumsum(),
            )
            if theirs.min() >= 0 and own_ends[-1] == other_ends[-1]:
                ends = np.union1d(own_ends, other_ends)
                pairs = Pairs(
                    ours[own_ends.searchsorted(ends)], theirs[other_ends.searchsorted(ends)], np.diff(ends, prepend=0)
                )
                if np.allclose(self.totals[pairs.own], other.totals[pairs.other], 1e-10, 1e-10):
                    return pairs
        return None

    def _has_alike(self, other: "Units", column: str) -> bool:
        """Whether each value of the column goes with each outcome as often in both."""
        kinds = _kinds(self, other, [column])
        size = 1 + max(each.max() for each in kinds)
        ours, theirs = (np.bincount(kind, each.copies, size) for kind, each in zip(kinds, (self, other), strict=True))
        return np.array_equal(ours, theirs)


def _kinds(own: Units, other: Units, columns: Sequence[str]) -> list[HostArray]:
    """A number for each unit of both, which is the same where their data and these columns are."""
    both = [pd.DataFrame(dict(enumerate([each.totals, *map(each.columns.get, columns)]))) for each in (own, other)]
    rows = pd.concat(both)
    return np.split(rows.groupby(list(rows), sort=False, dropna=False).ngroup().to_numpy(), [own.count])


def units_of_model(m: Model, by: Any, rivals: Sequence[Model] = ()) -> Units:
    """With what the model's arguments tell of its rows."""
    statements = m.declared.statements
    for labels in by.values() if isinstance(by, Mapping) else [by]:
        if isinstance(labels, pd.Series | pd.DataFrame):
            _refuse_another_order(labels.index, m)
    units = units_of(statements, by, [each.declared.statements for each in rivals])
    exists = [has_data(statements, name) for name in statements.observed]
    if by is not None or len(exists) > 1 or exists[0].ndim > 1 or units.of_cells:
        return units
    columns = {
        name[max(name.rfind("["), 0) :].strip("[']"): np.asarray(leaf)[exists[0]]
        for name, leaf in m.body.arguments.leaves.items()
        if is_rows(leaf) and np.shape(leaf) == exists[0].shape
    }
    return replace(units, columns=columns)


def _refuse_another_order(index: pd.Index, m: Model) -> None:
    indexes = {
        name: pd.RangeIndex(len(table)) if table.index is None else table.index
        for name, table in m.body.arguments.tables.items()
    }
    if moved := [name for name, each in indexes.items() if is_reordering(index, each)]:
        raise ModelError(
            f"by= and the model's '{moved[0]}' have the same index labels in different orders, so the rows would be "
            "put in the wrong units. Take by= from the frame that the model was given, or align it with .reindex. If "
            "it is already in the order of the rows, pass its .to_numpy()."
        )


def units_of(statements: Statements, by: Any, rivals: Sequence[Statements] = ()) -> Units:
    """The `rivals` are the other models of a comparison, which may call for finer rows."""
    if not statements.observed:
        raise ModelError("LOO needs observed data, and the model has none. Bind its outcomes to data.")
    labels = {} if by is None else _labels(statements, by)
    split = _long_vectors(statements, rivals) if by is None else _cut_vectors(statements, labels)
    rows = {name: _Rows.of(statements, name, name in split) for name in statements.observed}
    weights = np.concatenate([each.weights[each.exists] for each in rows.values()])
    data = np.concatenate([each.data[each.exists] for each in rows.values()])
    if by is None:
        unit, copies, totals = np.arange(len(data)), _by_row(statements, rows, weights), data
    else:
        unit, levels = _numbered(statements, by, labels, rows)
        copies, totals = xr.DataArray(np.ones(len(levels)), [levels]), np.bincount(unit, weights * data)
    of_terms, of_cells, start = {}, {}, 0
    for name, each in rows.items():
        grid = np.full(each.exists.shape, -1)
        grid[each.exists] = unit[start : (start := start + int(each.exists.sum()))]
        if name in split:
            of_cells[name] = grid
        elif (steps := statements.factors.get(steps_of(name))) is not None:
            in_time = np.moveaxis(grid, steps.time_axis, 0)
            of_terms[name], of_terms[steps.name] = in_time[0, ...], in_time[1:]
        else:
            of_terms[name] = grid
    return Units(of_terms, of_cells, copies, totals, by is None)


@dataclass(frozen=True)
class _Rows:
    """Of one outcome, laid out as its data are."""

    exists: HostArray
    weights: HostArray
    data: HostArray

    @classmethod
    def of(cls, statements: Statements, name: str, is_split: bool) -> "_Rows":
        factor, node = statements.factors[name], statements.observed[name]
        exists = seen_cells(statements, factor) if is_split else has_data(statements, name)
        data = np.nan_to_num(node.value.astype(float)) if node.is_constant else np.zeros(node.shape)
        steps = statements.factors.get(steps_of(name))
        weights = frequencies(factor) if steps is None else np.expand_dims(frequencies(factor), steps.time_axis)
        weights = _spread(weights, exists.shape)
        return cls(exists, weights, data.reshape(*exists.shape, -1).sum(axis=-1))


def _spread(array: HostArray, shape: Shape) -> HostArray:
    """Over the first axes of the shape. Any further axes of the array are constant, and are dropped."""
    array = array.reshape(*array.shape[: len(shape)], -1)[..., 0]
    return np.broadcast_to(array.reshape(array.shape + (1,) * (len(shape) - array.ndim)), shape)


def _by_row(statements: Statements, rows: Mapping[str, _Rows], weights: HostArray) -> xr.DataArray:
    if len(rows) == 1:
        ((name, only),) = rows.items()
        coords = row_labels(statements, name, only.exists)
        return xr.DataArray(weights.reshape([len(each) for each in coords.values()]), coords, list(coords))
    cells = [np.flatnonzero(each.exists) for each in rows.values()]
    outcomes = np.repeat(np.arange(len(rows)), list(map(len, cells)))
    levels = [list(rows), np.arange(max(each.exists.size for each in rows.values()))]
    index = pd.MultiIndex(levels, [outcomes, np.concatenate(cells)], names=["outcome", "cell"])
    return xr.DataArray(weights, xr.Coordinates.from_pandas_multiindex(index, "row"))


def _long_vectors(statements: Statements, rivals: Sequence[Statements]) -> list[str]:
    """The multivariate outcomes whose cells are left out singly: a few long vectors are a series or a field, not rows.

    So are vectors for each of which a rival with more rows may have an effect, as it would be scored within them.
    """
    finer = [each for each in rivals if _row_count(each) > _row_count(statements)]
    effects = max((site.size for each in finer for site in each.sites.values() if site.name in each.dims), default=0)
    vectors = [statements.factors[name] for name in statements.observed if _can_be_split(statements, name)]
    split = [each.name for each in vectors if each.terms.size <= max(each.value.shape[-1] - 1, effects)]
    if split and any(steps_of(name) in each.factors for each in finer for name in each.observed):
        raise ModelError(
            f"LOO would predict each cell of {quoted(split)} from the cells on both sides, but each step of another "
            "model's series from the previous step alone, so the scores would not be comparable. Write both models "
            "with dist.Markov, or leave out whole series with by=."
        )
    return split


def _row_count(statements: Statements) -> int:
    return sum(int(has_data(statements, name).sum()) for name in statements.observed)


def _can_be_split(statements: Statements, name: str) -> bool:
    return statements.factors[name].family in ELLIPTICAL and steps_of(name) not in statements.factors


def _cut_vectors(statements: Statements, labels: Mapping[str, HostArray]) -> list[str]:
    """The multivariate outcomes that have different labels within a vector."""
    split = []
    for name, own in labels.items():
        axes = has_data(statements, name).ndim
        if own.ndim <= axes or not np.ptp(pd.factorize(own.ravel())[0].reshape(*own.shape[:axes], -1), axis=-1).any():
            continue
        if not _can_be_split(statements, name):
            raise ModelError(
                f"by= puts the cells of one vector of '{name}' in different units, but its "
                f"{statements.factors[name].family_name} distribution scores each vector as a whole. Give one label "
                "for each vector."
            )
        split.append(name)
    return split


def _labels(statements: Statements, by: Any) -> dict[str, HostArray]:
    """For each outcome, labels along the first axes of its data. Those of a named axis are positions along it."""
    names = list(statements.observed)
    if isinstance(by, str):
        return {name: _along(statements, name, by) for name in names}
    if isinstance(by, Mapping):
        if set(by) != set(names):
            raise ModelError(f"by= must give labels for each of the outcomes {names}, and it names {list(by)}.")
        return {name: _fitted(statements, name, _as_labels(by[name])) for name in names}
    labels, shapes = _as_labels(by), [has_data(statements, name).shape for name in names]
    if not labels.ndim:
        raise ModelError(f"by= takes the name of an axis, or a label for each row; got {by!r}.")
    sizes = list(map(math.prod, shapes))
    if labels.shape == (sum(sizes),):
        parts = np.split(labels, np.cumsum(sizes)[:-1])
        return {name: part.reshape(shape) for name, part, shape in zip(names, parts, shapes, strict=True)}
    return {name: _fitted(statements, name, labels) for name in names}


def _as_labels(given: Any) -> HostArray:
    """NumPy would turn a NaN among text into the label 'nan'."""
    if isinstance(given, list | tuple):
        return np.array(given, object)
    labels = np.asarray(given)
    return np.asarray(pd.Series(labels.ravel()), object).reshape(labels.shape) if labels.dtype.kind in "mM" else labels


def _leads(shape: Shape, data: Shape) -> bool:
    """Whether it is that of the first axes of the data. With several axes, it may have length 1 along some."""
    pairs = zip(shape, data, strict=False)
    return len(shape) <= len(data) and all(own == size or (own == 1 and len(shape) > 1) for own, size in pairs)


def _fitted(statements: Statements, name: str, labels: HostArray) -> HostArray:
    if not _leads(labels.shape, shape := statements.observed[name].shape):
        several = " For outcomes with different rows, pass {outcome: labels}." if len(statements.observed) > 1 else ""
        raise ModelError(
            f"by= has labels of shape {labels.shape}, and '{name}' has shape {shape}. Give one label for each row, or "
            f"the name of an axis.{several}"
        )
    return labels


def _axis_lengths(statements: Statements) -> dict[str, int]:
    lengths = {dim: len(levels) for dim, levels in statements.coords.items()}
    for name, node in statements.quantities.items():
        lengths |= dict(zip(statements.dims[name], node.shape, strict=True))
    return lengths


def _along(statements: Statements, name: str, dim: str) -> HostArray:
    """Each row's position on an axis: of the data themselves, of `bd.index`, or of the effects that the row reads."""
    dims, shape = statements.dims[name], statements.observed[name].shape
    if dim not in (known := _axis_lengths(statements)):
        raise ModelError(
            f"by={dim!r} is not an axis of the model, whose axes are {list(known)}. Name an axis with dims= or "
            "bd.index, or pass a label for each row."
        )
    if dim in dims:
        return np.asarray(np.indices(shape[: dims.index(dim) + 1])[-1])
    codes = statements.axes[dim].codes if dim in statements.axes else []
    codes = [np.asarray(each) for each in codes if np.ndim(each) and _leads(np.shape(each), shape)]
    if codes and all(np.array_equal(each, codes[0]) for each in codes):
        return codes[0]
    exists = has_data(statements, name)
    terms, rows, levels = (
        in_order(statements, name, lambda factor: factor.terms),
        [np.zeros(0, int)],
        [np.zeros(0, int)],
    )
    for site in (statements.sites[each] for each in sorted(terms.reads) if dim in statements.dims.get(each, ())):
        if (reads := sparsity(terms, {site.name: site.size})) is not None:
            rows.append(row_of_entries(reads))
            levels.append(np.unravel_index(reads.indices, site.shape)[statements.dims[site.name].index(dim)])
    found = np.full(exists.size, -1)
    found[np.concatenate(rows)] = np.concatenate(levels)
    is_in_several = (found[np.concatenate(rows)] != np.concatenate(levels)).any()
    if is_in_several or (found[exists.ravel()] < 0).any():
        raise ModelError(
            f"by={dim!r} does not partition the rows of '{name}': some rows belong to "
            f"{'several levels' if is_in_several or codes else 'no level'} of that axis. Pass a label for each row."
        )
    return found.reshape(exists.shape)


def _numbered(
    statements: Statements, by: Any, labels: Mapping[str, HostArray], rows: Mapping[str, _Rows]
) -> tuple[HostArray, pd.Index]:
    """The unit of each row that has data, and the labels of the units."""
    parts = []
    for name, each in rows.items():
        own = _spread(labels[name], each.exists.shape)
        if (unlabelled := pd.isna(own) & each.exists).any():
            raise ModelError(
                f"by= has no label for {rows_in_words(unlabelled)} of '{name}'. Every row must belong to one unit."
            )
        parts.append(pd.Series(own[each.exists]))
    try:
        unit, levels = pd.factorize(pd.concat(parts).infer_objects(), sort=True)
    except TypeError as error:
        raise ModelError(f"by= takes one label for each row, such as text or a number: {error}.") from None
    if isinstance(by, str) and by in statements.coords:
        levels = statements.coords[by][levels]
    return unit, pd.Index(levels, name=by if isinstance(by, str) else "unit")
