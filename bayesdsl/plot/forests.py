"""`forest`: a row a scalar, with its median and its region."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bayesdsl.decision.arguments import check_prob
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.plot import style
from bayesdsl.plot.marginals import region_of
from bayesdsl.plot.scalars import Names, read_scalars

_ROOMY_ROWS = 40
_LONGEST_COLUMN = 100
_MOST_LABELLED = 500
_LABELS_OF_A_CROWD = 40


def forest(draws: Any, prob: float = 0.95, *, names: Names = None, sort: bool = False) -> Figure:
    """The median and every piece of the HPD region of each element, by label. `sort` orders the rows by median.

    Past 500 rows, the intervals are equal-tailed and only some rows are labelled.
    """
    prob, scalars = check_prob(prob), read_scalars(draws, names)
    sites = {each.site for each in scalars}
    labels = [", ".join(each.labels) if len(sites) == 1 and each.labels else each.name for each in scalars]
    quantiles = np.array(
        [np.quantile(each.chains.astype(float), [0.5, (1 - prob) / 2, (1 + prob) / 2]) for each in scalars]
    )
    medians = quantiles[:, 0]
    order = np.argsort(-medians, kind="stable") if sort else np.arange(len(scalars))
    if len(scalars) > _MOST_LABELLED:
        figure, axes = style.panels(size=(7.5, 7.5))
        _crowd(axes[0], [labels[k] for k in order], quantiles[order])
        kind = "equal-tailed interval"
    else:
        columns = 1 if len(order) <= 1.5 * _ROOMY_ROWS else max(2, math.ceil(len(order) / _LONGEST_COLUMN))
        rows = math.ceil(len(order) / columns)
        pitch, text = (0.26, 9.0) if rows <= _ROOMY_ROWS else (0.135, 7.0)
        width = (5.4 if columns == 1 else 2.5) + text / 125 * max(len(style.short(label)) for label in labels)
        figure, axes = style.panels(columns, columns, (width, 0.8 + pitch * rows), sharex=True)
        for ax, start in zip(axes, range(0, len(order), rows), strict=True):
            own = order[start : start + rows]
            _rows(ax, [region_of(scalars[k], prob).intervals for k in own], medians[own], text / 9)
            style.name_rows(ax, range(len(own)), [labels[k] for k in own], text)
            ax.set_ylim(rows - 0.4, -0.6)
        kind = "HPD region"
    heading = sites.pop() if len(sites) == 1 else "Posterior"
    style.title(
        axes[0],
        heading,
        f"median and {style.percent(prob)} {kind}" + f" of {len(order):,}" * (len(order) > _ROOMY_ROWS),
    )
    return figure


def _rows(ax: Axes, regions: list[tuple[tuple[float, float], ...]], medians: HostArray, weight: float) -> None:
    rows, lows, highs = np.array([(row, *piece) for row, pieces in enumerate(regions) for piece in pieces], float).T
    ax.hlines(rows, lows, highs, color=style.MID_BLUE, lw=3.5 * weight, gid="hpd")
    ax.plot(lows[lows == highs], rows[lows == highs], "s", color=style.MID_BLUE, ms=6 * weight, gid="atoms")
    ax.plot(medians, np.arange(len(medians)), "o", color=style.BLUE, ms=4.5 * weight, gid="medians")
    if lows.min() < 0 < highs.max():
        ax.axvline(0, color=style.GREY, lw=0.8, zorder=1)


def _crowd(ax: Axes, labels: list[str], quantiles: HostArray) -> None:
    rows = np.arange(len(labels))
    ax.hlines(rows, quantiles[:, 1], quantiles[:, 2], color=style.MID_BLUE, lw=0.4, rasterized=True, gid="intervals")
    ax.plot(quantiles[:, 0], rows, ".", color=style.BLUE, ms=1.5, rasterized=True, gid="medians")
    named = np.linspace(0, len(labels) - 1, _LABELS_OF_A_CROWD).astype(int)
    style.name_rows(ax, named, [labels[k] for k in named], 7.5)
    ax.tick_params(axis="y", length=3)
    ax.set_ylim(1.01 * len(labels), -0.01 * len(labels))
