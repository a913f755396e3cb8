"""`predictive`: what the model expects, against the data."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bayesdsl.decision.arguments import check_prob
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.plot import bands, shapes, style
from bayesdsl.plot.outcomes import read_outcome

_MOST_PANELS = 12


def predictive(
    predicted: Any, observed: Any = None, name: str | None = None, x: Any = None, *, by: Any = None, prob: float = 0.95
) -> Figure:
    """A predictive check: the histogram of the data among those of its replicates, or bands along `x`.

    Args:
        predicted: The result of `bd.predict`, or the draws of one outcome.
        observed: A fit, or the data, whose NaN cells are skipped. With `x` it may be left out, as for new rows.
        name: The outcome, where there are several.
        x: A number, date or label for each cell.
        by: A label for each cell, which gets a panel.
    """
    prob, outcome = check_prob(prob), read_outcome(predicted, observed, name)
    data, exists = outcome.data(observed), ~np.isnan(outcome.replicates[0])
    along = None if x is None else outcome.column(x, "x").replace([np.inf, -np.inf], np.nan)
    usable = exists & (np.isfinite(data) if along is None else along.notna().to_numpy())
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
    for ax, (label, cells) in zip(axes, parts, strict=True):
        if along is None:
            _histogram(ax, outcome.replicates[:, cells], data[cells], prob)
        else:
            draw = bands.shares_against if is_binary else bands.against
            draw(ax, outcome.replicates[:, cells], data[cells], along[cells], prob)
            ax.grid(axis="y", color=style.FAINT)
        across, up = (
            (outcome.name, "count") if along is None else (along.name or "x", "share of " * is_binary + outcome.name)
        )
        style.name_axes(ax, across, up if ax.get_subplotspec().is_first_col() else "")  # type: ignore[union-attr]
        style.title(ax, f"Predicted {outcome.name}" if by is None else label, most=50 if by is None else 30)
    style.legend(figure)
    return figure


def _histogram(ax: Axes, replicates: HostArray, data: HostArray, prob: float) -> None:
    (low, high), (least, most) = shapes.window(data), np.quantile(replicates, [0.005, 0.995])
    reach = high - low or np.inf
    low, high = min(low, max(least, low - reach)), max(high, min(most, high + reach))
    whole = shapes.is_whole(replicates) and shapes.is_whole(data)
    bins = 40 if whole and high - low < 40 else int(np.clip(2.5 * len(data) ** (1 / 3), 6, 40))
    edges = shapes.bin_edges(low, high, bins, whole)
    # The end bins take in the tails, so an outlier is counted without setting the scale.
    seen, *expected = (
        np.bincount(np.searchsorted(edges[1:-1], each, "right"), minlength=len(edges) - 1)
        for each in (data, *replicates)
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
