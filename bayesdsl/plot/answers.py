"""Pictures of results: a decision, a test of fit, a calibration and a study of risk."""

import itertools

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy import stats

from bayesdsl.comparison.goodness import GoodnessOfFit
from bayesdsl.decision.choices import Decision
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.plot import style
from bayesdsl.results.display import rounded
from bayesdsl.studies.calibration import RANKED_DRAWS, Calibration
from bayesdsl.studies.risk import Risk

_MOST_ROWS = 25
_ERRORS = "± 2 paired Monte Carlo errors"

_MOST_PANELS = 12
_MOST_LINES = 40

_MOST_MARKERS = 15


def decision(result: Decision) -> Figure:
    """The result of `bd.decide`: a row for each listed action, or the expected loss along a range of numbers."""
    if not isinstance(result, Decision):
        raise ModelError(f"plot.decision takes the result of bd.decide, and got a {type(result).__name__}.")
    is_range = len(result.table) > _MOST_ROWS and pd.api.types.is_any_real_numeric_dtype(result.table.index)
    figure = _curve(result) if result.action_mcse is not None or is_range else _rows(result)
    action = result.action if result.action_mcse is None else rounded(result.action, result.action_mcse)
    remark = f"expected loss {rounded(result.expected_loss, result.mcse)}"
    remark += "" if result.resolved else "; its lead is within Monte Carlo error"
    style.title(figure.axes[0], f"Best: {style.short(action)}", remark, 40)
    return figure


def _rows(result: Decision) -> Figure:
    table = result.table.sort_values("regret", kind="stable").head(_MOST_ROWS)
    figure, (ax,) = style.panels(size=(7, 1.1 + 0.32 * len(table)))
    regret, error, rows = table["regret"].to_numpy(), 2 * table["regret_mcse"].to_numpy(), np.arange(len(table))
    allowed, known = np.isfinite(regret), np.isfinite(regret + error)
    ax.barh(rows[allowed], regret[allowed], 0.55, color=style.MID_BLUE)
    ax.hlines(
        rows[known], (regret[known] - error[known]), (regret + error)[known], color=style.INK, lw=1.4, gid="errors"
    )
    ax.plot(0, 0, "o", color=style.ORANGE, ms=7, clip_on=False, zorder=4)
    for row, chance in enumerate(table["prob_best"]):
        words = (
            "forbidden" if not allowed[row] else f"best in {chance:.0%} of draws" + "; error unknown" * (not known[row])
        )
        ax.annotate(
            words,
            (1, row),
            (8, 0),
            ("axes fraction", "data"),
            "offset points",
            va="center",
            size=8.5,
            color=style.GREY,
            **style.PLAIN,
        )
    style.name_rows(ax, rows, table.index)
    style.name_axes(ax, f"expected loss above the best, {_ERRORS}")
    ax.set_ylim(len(table) - 0.4, -0.6)
    if len(table) < len(result.table):
        style.footnote(figure, f"The best {len(table)} of {len(result.table):,} actions.")
    return figure


def _curve(result: Decision) -> Figure:
    table = result.table.sort_index().replace([np.inf, -np.inf], np.nan)
    figure, (ax,) = style.panels(size=(6.4, 3.8))
    actions, loss, error = table.index.to_numpy(float), table["expected_loss"], 2 * table["regret_mcse"]
    ax.fill_between(actions, loss - error, loss + error, color=style.PALE_BLUE, lw=0, label=_ERRORS)
    ax.plot(actions, loss, color=style.BLUE, lw=1.6, gid="loss")
    ax.plot(result.action, result.expected_loss, "o", color=style.ORANGE, ms=7, label="best action", gid="best")
    if loss.isna().any():
        ax.fill_between(
            actions, 0, 1, where=loss.isna(), transform=ax.get_xaxis_transform(), color=style.FAINT, label="forbidden"
        )
    ax.grid(axis="y", color=style.FAINT)
    style.name_axes(ax, "action", "expected loss")
    style.legend(figure)
    return figure


def goodness_of_fit(result: GoodnessOfFit) -> Figure:
    """The density of the data over the model's, along the model's cdf. A right model stays near 1."""
    if not isinstance(result, GoodnessOfFit):
        raise ModelError(f"This picture takes the result of bd.goodness_of_fit, and got a {type(result).__name__}.")
    figure, (ax,) = style.panels()
    band, values = result.departure, result.cdf_values
    edges = np.linspace(0, 1, 1 + int(np.clip(np.sqrt(len(values)), 4, 25)))
    ax.fill_between(band.index, band["low"], band["high"], color=style.PALE_BLUE, lw=0, label="95% band")
    ax.plot(band.index, band["mean"], color=style.BLUE, label="smooth departure")
    ax.stairs(np.histogram(values, edges, density=True)[0], edges, baseline=None, color=style.INK, lw=1, label="data")
    ax.axhline(1, color=style.ORANGE, lw=1, ls="--", label="model")
    ax.set(xlim=(0, 1), ylim=(0, None))
    style.title(ax, result.site, f"Bayes factor for the model: {result.value:.3g}")
    style.name_axes(ax, "the model's cdf", "density relative to the model")
    style.legend(figure)
    return figure


def calibration(result: Calibration) -> Figure:
    """For each site, how far the distribution of its ranks strays from the uniform; a line for each element."""
    if not isinstance(result, Calibration):
        raise ModelError(f"This picture takes the result of bd.calibrate, and got a {type(result).__name__}.")
    names = sorted(result.ranks, key=result.p_values.__getitem__)[:_MOST_PANELS]
    figure, axes = style.panels(len(names), 3, (3.6, 2.6), sharex=True, sharey=True)
    shares = np.linspace(0, 1, RANKED_DRAWS + 2)
    for ax, name in zip(axes, names, strict=True):
        ranks = result.ranks[name].to_numpy().reshape(len(result.ranks[name]), -1)
        below = np.array([np.searchsorted(each, np.arange(RANKED_DRAWS + 2)) for each in np.sort(ranks.T)]) / len(ranks)
        gaps = (below - shares)[np.argsort(-np.abs(below - shares).max(axis=1))[:_MOST_LINES]]
        low, high = (end / len(ranks) - shares for end in stats.binom.interval(0.99, len(ranks), shares))
        ax.fill_between(shares, low, high, color=style.PALE_BLUE, lw=0, label="99% at each rank, if calibrated")
        ax.plot(shares, gaps.T, color=style.BLUE, lw=1.2 if len(gaps) == 1 else 0.6)
        style.title(ax, name, f"p = {result.p_values[name]:.2g}")
        style.name_axes(ax, "rank of the truth", "excess share below" if ax is axes[0] else "")
    style.legend(figure)
    return figure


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
