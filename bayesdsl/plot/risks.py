"""`risk`: each estimator's risk across the points."""

import itertools

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.plot import style
from bayesdsl.studies.rules.result import Risk

_MOST_MARKERS = 15


def risk(result: Risk, *, x: object = None, xlabel: str | None = None) -> Figure:
    """The result of `bd.risk`: a curve for each estimator, or a row for each if there is one point.

    `x` gives a number to place each point by, such as the length of a vector, and `xlabel` names it.
    """
    if not isinstance(result, Risk):
        raise ModelError(f"plot.risk takes the result of bd.risk, and got a {type(result).__name__}.")
    labels, points = result.risk.indexes["estimator"], result.risk["point"].to_numpy()
    risks = np.where(np.isfinite(result.risk), result.risk, np.nan)
    errors, what = 2 * np.nan_to_num(result.mcse.to_numpy()), "risk" if result.at else "integrated risk"
    if len(points) == 1:
        figure, (ax,) = style.panels(size=(6.4, 1.2 + 0.32 * len(labels)))
        rows = np.arange(len(labels))
        ax.barh(rows, risks[:, 0], 0.55, color=style.MID_BLUE)
        ax.hlines(rows, (risks - errors)[:, 0], (risks + errors)[:, 0], color=style.INK, lw=1.4)
        style.name_rows(ax, rows, labels)
        style.name_axes(ax, what)
        ax.set_ylim(len(labels) - 0.4, -0.6)
    else:
        places = points if x is None else np.asarray(x, float)
        if places.shape != points.shape:
            raise ModelError(f"x must hold one number for each of the {len(points)} points; got shape {places.shape}.")
        figure, (ax,) = style.panels()
        _curves(ax, places, risks, errors, list(labels))
        site = next((name for name in result.at if np.array_equal(result.risk.coords.get(name, ()), places)), None)
        if site is None and x is None:
            ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        style.name_axes(ax, xlabel or site or "point" * (x is None), what)
        style.legend(figure)
    remark = "± 2 Monte Carlo errors" if errors.any() else "summed over the data"
    remark += "; infinite risks are left out" * bool(np.isnan(risks).any())
    style.title(ax, f"Estimators of {result.target}", remark, 48)
    return figure


def _curves(ax: Axes, places: HostArray, risks: HostArray, errors: HostArray, labels: list[object]) -> None:
    order, marker = np.argsort(places, kind="stable"), "o" * (len(places) <= _MOST_MARKERS)
    looks = itertools.cycle(itertools.product(("-", "--", ":"), style.SERIES))
    for label, curve, error, (dashes, colour) in zip(labels, risks[:, order], errors[:, order], looks, strict=False):
        ax.fill_between(places[order], curve - error, curve + error, color=colour, alpha=0.2, lw=0)
        text = " " + style.short(label).replace("$", r"\$")  # a legend would hide "_a" and typeset "$a$"
        ax.plot(places[order], curve, ls=dashes, color=colour, lw=1.6, marker=marker, ms=3.5, label=text)
    if not (risks < 0).any():
        ax.set_ylim(bottom=0)
    ax.grid(axis="y", color=style.FAINT)
