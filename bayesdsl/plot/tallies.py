"""The data among their replicates with no predictor: as a histogram, a bar for each value, or one statistic."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from bayesdsl.errors import ModelError, quoted
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.plot import scalars, style
from bayesdsl.plot.bands import bands
from bayesdsl.plot.censoring import Sample
from bayesdsl.plot.scalars import quantiles

Statistic = Callable[[HostArray], Any]

_MOST_BARS = 60
_BINS = 40
_HEAVY = 12  # the range of a statistic against that of its lower half
_STATISTICS: dict[str, Statistic] = {
    "mean": np.mean,
    "median": np.median,
    "sd": lambda values: np.std(values, ddof=1),
    "var": lambda values: np.var(values, ddof=1),
    "min": np.min,
    "max": np.max,
    "zeros": lambda values: np.count_nonzero(values == 0),
}


def histogram(ax: Axes, predicted: Sample, observed: Sample, prob: float, labels: list[Any] | None) -> None:
    """Of the values that are not censored. `labels` are those of an ordered outcome."""
    data, rows = observed.values[observed.sides == 0], zip(predicted.values, predicted.sides == 0, strict=True)
    replicates = predicted.values[predicted.sides == 0] if not predicted.sides.all() else predicted.values
    whole = scalars.is_whole(replicates) and scalars.is_whole(data)
    low, high = (0, len(labels) - 1) if labels else _range(data if data.size else observed.values, replicates, whole)
    has_bars = whole and (high - low <= _MOST_BARS or bool(labels))
    bins = int(high - low) + 2 if has_bars else int(np.clip(2.5 * len(data) ** (1 / 3), 6, 40))
    edges = scalars.bin_edges(low, high, bins, whole)
    # The end bins take in the tails, so an outlier is counted without setting the scale.
    seen, *expected = (
        np.bincount(np.searchsorted(edges[1:-1], each, "right"), minlength=len(edges) - 1)
        for each in (data, *(values[is_exact] for values, is_exact in rows))
    )
    table, middles = quantiles(np.array(expected), prob, 0), (edges[1:] + edges[:-1]) / 2
    if has_bars:
        _bars(ax, middles, seen, table, prob)
    else:
        bands(ax, np.repeat(edges, 2)[1:-1], np.repeat(table, 2, axis=1), prob)
        ax.plot(middles, seen, "o", color=style.INK, ms=4.5, clip_on=False, zorder=4, label="observed", gid="observed")
    ax.set_ylim(bottom=0)
    if beyond := np.count_nonzero((data < edges[0]) | (data > edges[-1])):
        _note(ax, f"the end {'bars' if has_bars else 'bins'} include {beyond:,} beyond the axis")
    for axis in (ax.xaxis, ax.yaxis) if whole else (ax.yaxis,):
        style.whole_ticks(axis)
    if labels:
        style.name_columns(ax, labels)
    elif has_bars and max(data.max(initial=0), replicates.max()) > edges[-1]:
        ax.xaxis.set_major_formatter(lambda x, _: f"{x:.0f}{'+' if x == middles[-1] else ''}")
        ax.set_xlim(right=edges[-1] + 0.4)


def _range(data: HostArray, replicates: HostArray, whole: bool) -> tuple[float, float]:
    low, high = scalars.window(data)
    least, most = np.quantile(replicates, [0.005, 0.995], method="inverted_cdf")
    reach = high - low or np.inf
    low, high = min(low, max(least, low - reach)), max(high, min(most, high + reach))
    if not whole:
        return low, high
    if max(high, data.max()) - min(low, data.min()) < _MOST_BARS / 2:  # there is room for every value
        low, high = min(low, data.min()), max(high, data.max())
    low, last = np.floor(low), (np.floor(low) + _MOST_BARS) // 10 * 10
    # A long tail would otherwise merge the zeros with their neighbours.
    return low, min(np.ceil(high), last) if np.quantile(data, 0.9) < last else np.ceil(high)


def _bars(ax: Axes, values: HostArray, seen: HostArray, table: HostArray, prob: float) -> None:
    weight = 1 if len(values) <= 25 else 0.6
    ax.bar(values, seen, 0.8, color=style.SILVER, label="observed", gid="observed")
    ax.vlines(
        values, table[1], table[2], style.BLUE, lw=1.2 * weight, label=f"{style.percent(prob)} predicted", gid="band"
    )
    ax.vlines(values, table[3], table[4], style.BLUE, lw=3.5 * weight, label="50% predicted")
    dot: dict[str, Any] = {"color": style.BLUE, "mfc": "white", "ms": 5.5 * weight, "clip_on": False, "zorder": 4}
    ax.plot(values, table[0], "o", label="median", gid="median", **dot)


def _note(ax: Axes, text: str) -> None:
    ax.annotate(text, (1, 1), xycoords="axes fraction", ha="right", va="top", size=8, color=style.GREY)


def is_built_in(function: Statistic) -> bool:
    return function in _STATISTICS.values()


def _on_codes(function: Statistic, labels: list[Any]) -> Statistic:
    """It gets codes that can be compared with their labels. NumPy would find that no code equals any text."""

    def code_of(given: Any) -> Any:
        if isinstance(given, list | tuple):
            return [code_of(each) for each in given]
        if isinstance(given, str) and given not in labels:
            raise ModelError(f"The statistic compares the data with {given!r}, which is not among {labels}.")
        return (
            labels.index(given) if isinstance(given, str) else given.view(np.ndarray) if type(given) is Codes else given
        )

    class Codes(np.ndarray):
        def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **options: Any) -> Any:
            plain = {key: tuple(code_of(each)) if key == "out" else each for key, each in options.items()}
            return getattr(ufunc, method)(*code_of(inputs), **plain)

        def __array_function__(self, called: Any, types: Any, inputs: Any, options: Any) -> Any:
            return (
                called(*code_of(inputs), **options)
                if called is np.isin
                else super().__array_function__(called, types, inputs, options)
            )

    return lambda values: function(values.view(Codes))


def statistics(stat: Any, labels: list[Any] | None) -> dict[str, Statistic]:
    """By name, from one statistic, a list of them or a mapping. `labels` are those of an ordered outcome."""
    found: dict[str, Statistic] = {}
    given = stat if isinstance(stat, list | tuple) else [stat]
    for name, each in stat.items() if isinstance(stat, dict) else ((None, each) for each in given):
        function = _STATISTICS.get(each) if isinstance(each, str) else each
        if not callable(function):
            raise ModelError(
                f"stat must be a function from the data to one number, or one of {quoted(_STATISTICS, 7)}, but it "
                f"is {each!r}."
            )
        name = name or (each if isinstance(each, str) else getattr(each, "__name__", "<lambda>"))
        name = str(name).replace("<lambda>", "statistic")
        found[name if name not in found else f"{name} {len(found) + 1}"] = (
            _on_codes(function, labels) if labels else function
        )
    if not found:
        raise ModelError("stat is empty. Name at least one statistic, as in stat='sd'.")
    return found


def statistic(ax: Axes, name: str, function: Statistic, replicates: HostArray, data: HostArray) -> str:
    """Draws it for the replicates and for the data, and gives the posterior predictive p-value in words."""
    with np.errstate(all="ignore"):
        found = [np.asarray(function(each.copy()), float) for each in (data, *replicates)]
    if found[0].size != 1 or not np.isfinite(found[0]):
        raise ModelError(f"The statistic {name!r} must give one finite number, but for the data it gives {found[0]}.")
    own, values = found[0].item(), np.ravel(found[1:])
    if not (values := values[~np.isnan(values)]).size or not np.isfinite(values).any():
        raise ModelError(f"The statistic {name!r} is NaN or infinite in every replicate. Check the function.")
    finite = values[np.isfinite(values)]
    low, high = scalars.window(finite)
    if (
        is_heavy := min(finite.min(), own) > 0
        and high - low > _HEAVY * (np.median(finite) - low) > 0
        and high > 50 * low
    ):
        edges = np.exp(scalars.bin_edges(*scalars.window(np.log(finite)), _BINS, whole=False))
    else:
        edges = _edges(finite, low, high)
    ax.stairs(
        np.histogram(finite, edges)[0], edges, fill=True, color=style.MID_BLUE, label="replicates", gid="replicates"
    )
    ax.axvline(own, color=style.INK, lw=2, label="observed", gid="observed")
    ax.set_yticks([])
    ax.spines["left"].set_visible(False)
    if is_heavy:
        style.log_axis(ax, min(edges[0], own), max(edges[-1], own))
    else:
        ax.locator_params(axis="x", nbins=5, integer=scalars.is_whole(finite))
    if (beyond := 1 - np.count_nonzero((edges[0] <= finite) & (finite <= edges[-1])) / len(replicates)) >= 0.005:
        _note(ax, f"{beyond:.1%} are not shown")
    is_tie = np.isclose(values, own, 1e-12, 0)
    above, ties = np.mean((values > own) & ~is_tie), is_tie.mean()
    return f"observed {own:,.5g}; {above:.1%} of replicates above" + (f",\n{ties:.1%} equal" if ties >= 0.0005 else "")


def _edges(values: HostArray, low: float, high: float) -> HostArray:
    """A count or a share lies on a lattice. Bins that held unequal numbers of its points would look jagged."""
    distinct = np.unique(values)
    gaps = np.diff(distinct)
    step = gaps[gaps > 1e-9 * (high - low)].min(initial=high - low or 1.0)
    places = (np.array([low, high, *distinct]) - distinct[0]) / step
    if not np.allclose(places[2:], places[2:].round(), 0, 1e-6):
        return scalars.bin_edges(low, high, _BINS, whole=False)
    first, last = places[:2].round(6)
    return np.asarray(distinct[0] + step * scalars.bin_edges(first, last, _BINS, whole=True))
