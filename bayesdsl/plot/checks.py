"""`predictive`: what the model expects, against the data."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bayesdsl.decision.arguments import check_prob
from bayesdsl.errors import ModelError
from bayesdsl.plot import bands, shapes, style
from bayesdsl.plot.censoring import Sample, censored
from bayesdsl.plot.outcomes import read_outcome

_MOST_PANELS = 12


def predictive(
    predicted: Any, observed: Any = None, name: str | None = None, x: Any = None, *, by: Any = None, prob: float = 0.95
) -> Figure:
    """A predictive check: the histogram of the data among those of its replicates, or bands along `x`.

    Args:
        predicted: The result of `bd.predict`, or the draws of one outcome.
        observed: A fit, or the data, with NaN in censored or missing cells. With `x` it may be left out.
        name: The outcome, where there are several.
        x: A number, date or label for each cell.
        by: A label for each cell, which gets a panel.
    """
    prob, outcome = check_prob(prob), read_outcome(predicted, observed, name)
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
        expected, seen, remark = Sample.exact(outcome.replicates[:, cells]), Sample.exact(data[cells]), ""
        if bounds is not None:
            expected, seen, count = censored(expected.values, seen.values, *bounds[:, cells])
            remark, intervals = _censored_in_words(expected, seen, prob), intervals + count
        if along is None:
            _histogram(ax, expected, seen, prob)
        else:
            if is_binary:
                bands.shares_against(ax, expected.values, seen.values, along[cells], prob)
            else:
                bands.against(ax, expected.values, seen, along[cells], prob)
            ax.grid(axis="y", color=style.FAINT)
        across, up = (
            (outcome.name, "count") if along is None else (along.name or "x", "share of " * is_binary + outcome.name)
        )
        style.name_axes(ax, across, up if ax.get_subplotspec().is_first_col() else "")  # type: ignore[union-attr]
        style.title(ax, f"Predicted {outcome.name}" if by is None else label, remark, most=50 if by is None else 30)
    notes = [f"{intervals:,} interval-censored cells are drawn within their bounds."] * bool(intervals)
    if bounds is not None and (unknown := np.count_nonzero(exists & ~is_known & np.isnan(bounds).any(axis=0))):
        notes.append(f"{unknown:,} censored cells with unknown bounds are left out, so the rest are a selected sample.")
    if notes:
        figure.suptitle("\n".join(notes), size=8.5, color=style.GREY, x=0.99, ha="right")
    style.legend(figure)
    return figure


def _censored_in_words(expected: Sample, seen: Sample, prob: float) -> str:
    words = []
    for side, name in ((-1, "left"), (1, "right")):
        count, (_, low, high, *_) = (seen.sides == side).sum(), bands.quantiles((expected.sides == side).sum(1), prob)
        if count or high:
            words.append(f"{count:,} {name}-censored, against {low:,} to {high:,} predicted")
    return "\n".join(words)


def _histogram(ax: Axes, predicted: Sample, observed: Sample, prob: float) -> None:
    """Of the values that are not censored."""
    data, rows = observed.values[observed.sides == 0], zip(predicted.values, predicted.sides == 0, strict=True)
    replicates = predicted.values[predicted.sides == 0] if not predicted.sides.all() else predicted.values
    (low, high), (least, most) = (
        shapes.window(data if data.size else observed.values),
        np.quantile(replicates, [0.005, 0.995]),
    )
    reach = high - low or np.inf
    low, high = min(low, max(least, low - reach)), max(high, min(most, high + reach))
    whole = shapes.is_whole(replicates) and shapes.is_whole(data)
    bins = 40 if whole and high - low < 40 else int(np.clip(2.5 * len(data) ** (1 / 3), 6, 40))
    edges = shapes.bin_edges(low, high, bins, whole)
    # The end bins take in the tails, so an outlier is counted without setting the scale.
    seen, *expected = (
        np.bincount(np.searchsorted(edges[1:-1], each, "right"), minlength=len(edges) - 1)
        for each in (data, *(values[is_exact] for values, is_exact in rows))
    )
    bands.bands(ax, np.repeat(edges, 2)[1:-1], np.repeat(bands.quantiles(np.array(expected), prob, 0), 2, axis=1), prob)
    ax.plot(
        (edges[1:] + edges[:-1]) / 2,
        seen,
        "o",
        color=style.INK,
        ms=4.5,
        clip_on=False,
        zorder=4,
        label="observed",
        gid="observed",
    )
    ax.set_ylim(bottom=0)
    if beyond := np.count_nonzero((data < edges[0]) | (data > edges[-1])):
        note = f"the end bins include {beyond:,} beyond the axis"
        ax.annotate(note, (1, 1), xycoords="axes fraction", ha="right", va="top", size=8, color=style.GREY)
    for axis in (ax.xaxis, ax.yaxis) if whole else (ax.yaxis,):
        axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
