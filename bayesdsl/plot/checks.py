"""`predictive`: the posterior predictive check.

Predictions, data and predictors are matched cell by cell, and the replicates are censored as the data were. They are
then drawn as a histogram, or as bands or bars along a predictor with the data on top.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num
from matplotlib.figure import Figure

from bayesdsl.decision.arguments import check_prob
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.plot import scalars, style
from bayesdsl.predictive.predict import bounds_of, existence_of
from bayesdsl.results.draws import columns_by_chain, is_reordering, read_draws
from bayesdsl.results.posteriors import sites_of

_MOST_REPLICATES, _FEWEST_REPLICATES = 4000, 100
_MOST_VALUES = 4_000_000

_MOST_POINTS = 5000
_MOST_STEPS = 400
_MOST_NAMED = 30
_MOST_POOLS = 30
_ROWS_POOLED = 20
_ROUGH = 0.05  # a typical kink in a band, against its width
_MARKS = {
    0: ("observed", "o", style.INK),
    1: ("right-censored", "^", style.ORANGE),
    -1: ("left-censored", "v", style.ORANGE),
}

_MOST_PANELS = 12


def predictive(
    predicted: Any, observed: Any = None, name: str | None = None, x: Any = None, *, by: Any = None, prob: float = 0.95
) -> Figure:
    """Plot the data among their replicates: as a histogram, or with bands along a predictor.

    Args:
        predicted: The result of `bd.predict`, or the draws of one outcome.
        observed: A fit, or the data, with NaN in censored or missing cells. With `x` it may be left out.
        name: The outcome, where there are several.
        x: A number, a date or a label for each cell.
        by: A label for each cell. Each label gets a panel.
        prob: The probability of the outer band.

    Returns:
        A Matplotlib figure.

    Example:
        >>> rng = np.random.default_rng()
        >>> replicates = bd.as_draws(rng.poisson(3, (200, 50)), chains=False)
        >>> bd.plot.predictive({"cases": replicates}, rng.poisson(3, 50)).axes[0].get_title("left")
        'Predicted cases'
    """
    prob, outcome = check_prob(prob), _read_outcome(predicted, observed, name)
    data, exists = outcome.data(observed), ~np.isnan(outcome.replicates[0])
    along = None if x is None else outcome.column(x, "x").replace([np.inf, -np.inf], np.nan)
    bounds = None if observed is None else outcome.bounds
    is_known = np.isfinite(data)
    if bounds is not None:
        is_known |= np.isnan(data) & np.isfinite(bounds).any(axis=0) & ~np.isnan(bounds).any(axis=0)
    usable = exists & (is_known | (along is not None and bounds is None))
    usable &= along is None or along.notna().to_numpy()
    groups = pd.Series("", range(len(data))) if by is None else outcome.column(by, "by")
    parts = [(label, part.index.to_numpy()) for label, part in groups[usable].groupby(groups[usable], observed=True)]
    if not parts:
        raise ModelError(
            f"No cell of {outcome.name!r} has data to plot. Pass observed=fit, or x= to plot the predictions alone."
        )
    if len(parts) > _MOST_PANELS:
        raise ModelError(
            f"by= has {len(parts):,} labels, and {_MOST_PANELS} panels is the most. Pass the labels as x=."
        )
    is_binary = all(((each == 0) | (each == 1) | np.isnan(each)).all() for each in (data, outcome.replicates))
    size = (6.6, 4) if len(parts) == 1 else (3.3, 3.1)
    figure, axes = style.panels(len(parts), 2 if len(parts) == 4 else 3, size, sharey=along is not None)
    intervals = 0
    for ax, (label, cells) in zip(axes, parts, strict=True):
        expected, seen, remark = _Sample.exact(outcome.replicates[:, cells]), _Sample.exact(data[cells]), ""
        if bounds is not None:
            expected, seen, count = _censored(expected.values, seen.values, *bounds[:, cells])
            remark, intervals = _censored_in_words(expected, seen, prob), intervals + count
        if along is None:
            _histogram(ax, expected, seen, prob)
            across, up = outcome.name, "count"
        else:
            (_shares_against if is_binary else _against)(ax, expected.values, seen, along[cells], prob)
            ax.grid(axis="y", color=style.FAINT)
            across, up = along.name or "x", f"share of {outcome.name}" if is_binary else outcome.name
        style.name_axes(ax, across, up if ax.get_subplotspec().is_first_col() else "")  # type: ignore[union-attr]
        style.title(ax, f"Predicted {outcome.name}" if by is None else label, remark, most=50 if by is None else 30)
    notes = [f"{intervals:,} interval-censored cells are drawn within their bounds."] if intervals else []
    if bounds is not None and (unknown := np.count_nonzero(exists & ~is_known & np.isnan(bounds).any(axis=0))):
        notes.append(f"{unknown:,} censored cells with unknown bounds are left out, so the rest are a selected sample.")
    if notes:
        figure.suptitle("\n".join(notes), size=8.5, color=style.GREY, x=0.99, ha="right")
    style.legend(figure)
    return figure


@dataclass(frozen=True, eq=False)
class _Predictions:
    name: str
    replicates: HostArray
    """(replicate, cell)"""
    cells: xr.DataArray
    """The shape and labels of one replicate."""

    @property
    def bounds(self) -> HostArray | None:
        """As (2, cell), if the model censors it."""
        if not set(names := bounds_of(self.name)) <= set(self.cells.coords):
            return None
        return np.stack([self.cells[name].broadcast_like(self.cells).to_numpy().ravel() for name in names])

    def column(self, given: Any, what: str, exactly: bool = False) -> pd.Series:
        """One value a cell. A DataArray is matched by its dims and labels, and so is a Series indexed by level."""
        levels = self.cells.indexes.get(self.cells.dims[0]) if self.cells.ndim == 1 else None
        if isinstance(given, pd.Series) and levels is not None and is_reordering(given.index, levels):
            # Whole numbers may be the row numbers of a sorted frame, which the model took in the order that it stood.
            given = given.reindex(levels) if levels.dtype.kind != "i" or given.index.name == levels.name else given
        try:
            if isinstance(given, xr.DataArray) and set(given.dims) <= set(self.cells.dims):
                given = _matched(given, self.cells)
            values = np.ma.filled(given.astype(float), np.nan) if np.ma.is_masked(given) else given
            if np.shape(values) == self.cells.shape and isinstance(values, pd.Series):
                return values.reset_index(drop=True)
            values = np.array(values, dtype=object) if isinstance(values, list) else np.asarray(values)
            if exactly and values.shape != self.cells.shape:
                raise ValueError
            return pd.Series(
                np.broadcast_to(values, self.cells.shape).ravel(), name=getattr(given, "name", None)
            ).infer_objects()
        except (ValueError, KeyError) as error:
            raise ModelError(
                f"{what} has shape {np.shape(given)}, and does not match the cells of {self.name!r}, which have shape "
                f"{self.cells.shape}. Give one value for each predicted row, with the same labels. For new rows that "
                "have no data, leave observed out."
            ) from error

    def data(self, observed: Any) -> HostArray:
        """NaN where nothing was observed."""
        if observed is None:
            return np.full(self.cells.size, np.nan)
        if (named := _observed_sites(observed)) is not None:
            if self.name not in named:
                raise ModelError(f"There are no data for {self.name!r}; there are for {list(named)}. Pick with name=.")
            observed = named[self.name]
        column = self.column(observed, "observed", exactly=True)
        try:
            return np.asarray(pd.to_numeric(column).to_numpy(float, na_value=np.nan))
        except (ValueError, TypeError) as error:
            raise ModelError(f"observed must hold numbers, as {self.name!r} does: {error}.") from error


def _matched(given: xr.DataArray, cells: xr.DataArray) -> xr.DataArray:
    if any(size != cells.sizes[dim] for dim, size in given.sizes.items()):
        raise ValueError
    reordered = {
        dim: cells.indexes[dim]
        for dim, index in given.indexes.items()
        if dim in cells.indexes and not index.equals(cells.indexes[dim])
    }
    return given.sel(reordered).broadcast_like(cells).transpose(*cells.dims)


def _observed_sites(observed: Any) -> Any:
    if not isinstance(observed, xr.DataArray | xr.Dataset | pd.DataFrame | pd.Series):
        observed = getattr(observed, "observed", getattr(observed, "observed_data", observed))
    return sites_of(observed)


def _read_outcome(predicted: Any, observed: Any, name: str | None) -> _Predictions:
    sites = sites_of(getattr(predicted, "posterior_predictive", predicted))
    if sites is not None:
        sites = columns_by_chain(sites)
        if name is None:
            named = _observed_sites(observed)
            if named is not None:
                fitting = [each for each in sites if each in named]
            else:
                fitting = [k for k in sites if observed is None or np.shape(sites[k])[2:] == np.shape(observed)]
            if len(fitting) != 1:
                raise ModelError(
                    f"Say which outcome to plot with name=, from {fitting or list(sites)}. The predictions are those "
                    "of bd.predict(m, fit)."
                )
            name = fitting[0]
        if name not in sites:
            raise ModelError(f"There are no predictions of {name!r}; there are of {list(sites)}.")
        predicted = sites[name]
    site = read_draws(predicted, name=name, finite=False)
    flat = site.values.reshape(site.count, -1)
    most = int(np.clip(_MOST_VALUES // flat.shape[1], _FEWEST_REPLICATES, _MOST_REPLICATES))
    replicates = scalars.thinned(flat, most).astype(float)
    absent = np.isnan(replicates).all(axis=0)
    if absent.all() or not np.isfinite(replicates[:, ~absent]).all():
        read_draws(predicted, name=name)  # refuses, and names the cell
    cells = xr.DataArray(np.zeros(site.shape), dims=site.dims, coords=site.coords)
    if (exists := cells.coords.get(existence_of(str(site.name)))) is not None:
        replicates[:, ~exists.broadcast_like(cells).to_numpy().ravel()] = np.nan
    return _Predictions(str(site.name or "outcome"), replicates, cells)


@dataclass(frozen=True, eq=False)
class _Sample:
    """A censored value stands at its limit. Its side is 1 if the truth is above that, and -1 if below."""

    values: HostArray
    sides: HostArray

    @classmethod
    def exact(cls, values: HostArray) -> "_Sample":
        return cls(values, np.zeros(values.shape, np.int8))


def _censored(replicates: HostArray, data: HostArray, low: HostArray, high: HostArray) -> tuple[_Sample, _Sample, int]:
    """The replicates and the data, whose NaN cells lie within their bounds; and how many of those are intervals.

    An interval depends on the value that it hides, so no replicate can be given one. The datum is drawn within it.
    """
    rng, is_hidden = np.random.default_rng(0), np.isnan(data)
    has_low, has_high = low > replicates.min(), high < replicates.max()
    # A bound that no replicate passes is as good as open, unless the cell has no other.
    has_low, has_high = has_low | (np.isfinite(low) & ~has_high), has_high | (np.isfinite(high) & ~has_low)
    sides = has_low.astype(np.int8) - has_high
    seen = _Sample(np.where(is_hidden, np.where(has_low, low, high), data), sides * is_hidden)
    for cell in (intervals := np.flatnonzero(is_hidden & has_low & has_high)):
        inside = replicates[(low[cell] <= replicates[:, cell]) & (replicates[:, cell] <= high[cell]), cell]
        seen.values[cell] = rng.choice(inside) if inside.size else (low[cell] + high[cell]) / 2
    expected = _Sample.exact(replicates.copy())
    for side, bound in ((1, low), (-1, high)):
        own = np.where(sides == side, side * bound, np.nan)
        limits = _limits(own, side * seen.values, seen.sides == side, ~is_hidden, len(replicates), rng)
        is_past = side * replicates >= limits
        np.copyto(expected.values, side * limits, where=is_past)
        expected.sides[is_past] = side
    return expected, seen, len(intervals)


def _limits(
    own: HostArray, values: HostArray, is_censored: HostArray, is_exact: HostArray, count: int, rng: np.random.Generator
) -> HostArray:
    """The upper limit of each cell, as (replicate, cell).

    The model reads no bound of an exact cell, so that may be a filler, such as the time of the event itself. Its limit
    is then drawn from the Kaplan-Meier estimate for the limits, given that it lies above the value.
    """
    room = (own - values)[is_exact]
    follows_the_value = room.size > 1 and np.allclose(room, room[0]) and np.ptp(own[is_exact]) > 0
    is_known = is_censored | (is_exact & (room > 0).all() & (not follows_the_value))
    times, ends = np.unique(values[is_censored], return_counts=True)
    at_risk = len(values) - np.searchsorted(np.sort(values), times)
    with np.errstate(divide="ignore"):
        hazard = np.append(0, -np.log1p(-ends / at_risk).cumsum())
    reached = hazard[np.searchsorted(times, values, "right")] + rng.exponential(size=(count, len(values)))
    return np.where(is_known, own, np.append(times, np.inf)[np.searchsorted(hazard[1:], reached)])


def _quantiles(values: HostArray, prob: float, axis: int | None = None) -> HostArray:
    """The median, the ends of the outer band, and those of the inner."""
    return np.asarray(
        np.quantile(values, [0.5, (1 - prob) / 2, (1 + prob) / 2, 0.25, 0.75], axis, method="inverted_cdf")
    )


def _against(ax: Axes, replicates: HostArray, data: _Sample, x: pd.Series, prob: float) -> None:
    places, are_labels = _places(ax, x)
    steps, table = _by_step(replicates, places, _pools(places, len(places) if are_labels else _MOST_STEPS), prob)
    is_rough = len(steps) > 2 and _zigzags(table)
    if are_labels or len(steps) < 3 or (is_rough and len(places) <= 3 * _ROWS_POOLED):
        _bars(ax, steps, table, prob)
    else:
        if is_rough:  # other predictors matter too, and pooling neighbours averages over them
            steps, table = _by_step(replicates, places, _pools(places, _pool_count(places)), prob)
        _bands(ax, np.r_[places.min(), steps, places.max()], np.pad(table, ((0, 0), (1, 1)), "edge"), prob)
    points = np.column_stack([places, data.values, data.sides])[np.isfinite(data.values)]
    across, up, sides = scalars.thinned(points, _MOST_POINTS).T
    if are_labels and len(across) > len(steps):
        across = across + np.random.default_rng(0).uniform(-0.2, 0.2, len(across))
    size, alpha = (12, 0.75) if len(across) < 500 else (4, 0.35)
    for side, (label, marker, colour) in _MARKS.items():
        if (own := sides == side).any():
            look: dict[str, Any] = {"marker": marker, "color": colour, "alpha": alpha, "lw": 0, "zorder": 4}
            ax.scatter(across[own], up[own], size * (1 + abs(side)), label=label, gid=label, **look)


def _shares_against(ax: Axes, replicates: HostArray, observed: _Sample, x: pd.Series, prob: float) -> None:
    """For outcomes of 0 or 1, whose own bands would run from 0 to 1: the share of ones among neighbouring rows."""
    (places, are_labels), data = _places(ax, x), observed.values
    if np.isnan(data).all():
        pools = _pools(places, len(places) if are_labels else _MOST_STEPS)
        steps, chances = np.array([(places[cells].mean(), replicates[:, cells].mean()) for cells in pools]).T
        look = "o" if are_labels or len(steps) < 3 else "-"
        ax.plot(steps, chances, look, color=style.BLUE, label="predicted", gid="chance")
        return
    replicates, places, data = (each[..., np.isfinite(data)] for each in (replicates, places, data))
    pools = _pools(places, len(places) if are_labels else _pool_count(places))
    steps, seen = np.array([(places[cells].mean(), data[cells].mean()) for cells in pools]).T
    table = np.column_stack([_quantiles(replicates[:, cells].mean(axis=1), prob) for cells in pools])
    (_bars if are_labels or len(steps) < 3 else _bands)(ax, steps, table, prob)
    ax.scatter(steps, seen, s=22, color=style.INK, lw=0, zorder=4, label="observed", gid="observed")


def _places(ax: Axes, x: pd.Series) -> tuple[HostArray, bool]:
    """Where each cell goes along the axis, and whether `x` holds labels."""
    if pd.api.types.infer_dtype(x) in ("datetime64", "datetime", "date"):
        ax.xaxis.set_major_locator(locator := AutoDateLocator())  # type: ignore[no-untyped-call]
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
        moments = pd.to_datetime(x).dt.tz_localize(None).to_numpy()
        return np.asarray(date2num(moments)), False  # type: ignore[no-untyped-call]
    if pd.api.types.is_any_real_numeric_dtype(x):
        return x.to_numpy(float), False
    codes, labels = pd.factorize(x, sort=True)
    named = np.unique(np.linspace(0, len(labels) - 1, _MOST_NAMED).astype(int))
    texts = [style.short(labels[k], 20) for k in named]
    ax.set_xticks(named, texts, rotation=90 if sum(map(len, texts)) > 36 else 0, **style.PLAIN)
    ax.set_xlim(-0.6, len(labels) - 0.4)
    return codes.astype(float), True


def _zigzags(table: HostArray) -> bool:
    """A curve, however tight, has second differences of one sign at neighbouring steps. Those of noise alternate."""
    kinks = np.diff((table[1] + table[2]) / 2, 2)
    return bool(
        np.median(np.abs(kinks)) > _ROUGH * np.median(table[2] - table[1])
        and kinks[1:] @ kinks[:-1] < -0.3 * kinks @ kinks
    )


def _pool_count(places: HostArray) -> int:
    return int(np.clip(len(places) // _ROWS_POOLED, 4, _MOST_POOLS))


def _pools(places: HostArray, most: int) -> list[HostArray]:
    """The cells at each place; or, past `most` places, in runs of neighbouring places with about as many cells each."""
    order = np.argsort(places, kind="stable")
    starts = np.unique(places[order], return_index=True)[1]
    if len(starts) > most:
        starts = starts[np.unique(starts * most // len(places), return_index=True)[1]]
    return np.split(order, starts[1:])


def _by_step(
    replicates: HostArray, places: HostArray, pools: list[HostArray], prob: float
) -> tuple[HostArray, HostArray]:
    table = np.column_stack([_quantiles(replicates[:, cells], prob) for cells in pools])
    return np.array([places[cells].mean() for cells in pools]), table


def _bands(ax: Axes, x: HostArray, table: HostArray, prob: float) -> None:
    ax.fill_between(
        x, table[1], table[2], color=style.PALE_BLUE, lw=0, label=f"{style.percent(prob)} predicted", gid="band"
    )
    ax.fill_between(x, table[3], table[4], color=style.MID_BLUE, lw=0, label="50% predicted")
    ax.plot(x, table[0], color=style.BLUE, lw=1.4, solid_capstyle="butt", label="median", gid="median")


def _bars(ax: Axes, x: HostArray, table: HostArray, prob: float) -> None:
    reach = 0.3 * (np.median(np.diff(x)) if len(x) > 1 else 1)
    sides = (x[:, None] + [-reach, reach, np.nan]).ravel()  # NaN parts each bar from the next
    _bands(ax, sides, np.repeat(table, 3, axis=1), prob)


def _censored_in_words(expected: _Sample, seen: _Sample, prob: float) -> str:
    words = []
    for side, name in ((-1, "left"), (1, "right")):
        count, (_, low, high, *_) = (seen.sides == side).sum(), _quantiles((expected.sides == side).sum(1), prob)
        if count or high:
            words.append(f"{count:,} {name}-censored, against {low:,} to {high:,} predicted")
    return "\n".join(words)


def _histogram(ax: Axes, predicted: _Sample, observed: _Sample, prob: float) -> None:
    """Of the values that are not censored."""
    data, rows = observed.values[observed.sides == 0], zip(predicted.values, predicted.sides == 0, strict=True)
    replicates = predicted.values[predicted.sides == 0] if not predicted.sides.all() else predicted.values
    low, high = scalars.window(data if data.size else observed.values)
    least, most = np.quantile(replicates, [0.005, 0.995])
    reach = high - low or np.inf
    low, high = min(low, max(least, low - reach)), max(high, min(most, high + reach))
    whole = scalars.is_whole(replicates) and scalars.is_whole(data)
    bins = 40 if whole and high - low < 40 else int(np.clip(2.5 * len(data) ** (1 / 3), 6, 40))
    edges = scalars.bin_edges(low, high, bins, whole)
    # The end bins take in the tails, so an outlier is counted without setting the scale.
    seen, *expected = (
        np.bincount(np.searchsorted(edges[1:-1], each, "right"), minlength=len(edges) - 1)
        for each in (data, *(values[is_exact] for values, is_exact in rows))
    )
    _bands(ax, np.repeat(edges, 2)[1:-1], np.repeat(_quantiles(np.array(expected), prob, 0), 2, axis=1), prob)
    middles = (edges[1:] + edges[:-1]) / 2
    ax.plot(middles, seen, "o", color=style.INK, ms=4.5, clip_on=False, zorder=4, label="observed", gid="observed")
    ax.set_ylim(bottom=0)
    if beyond := np.count_nonzero((data < edges[0]) | (data > edges[-1])):
        note = f"the end bins include {beyond:,} beyond the axis"
        ax.annotate(note, (1, 1), xycoords="axes fraction", ha="right", va="top", size=8, color=style.GREY)
    for axis in (ax.xaxis, ax.yaxis) if whole else (ax.yaxis,):
        style.whole_ticks(axis)
