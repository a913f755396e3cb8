"""Pictures of results: a decision, a test of fit, a calibration and a study of risk."""

import numpy as np
import pandas as pd
import scipy
from matplotlib.axes import Axes
from matplotlib.figure import Figure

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
    """Plot the expected loss of each action.

    Args:
        result: The result of `bd.decide`. Listed actions get a row each, and a range of numbers gets a curve. A
            choice of several numbers is compared with actions that move one of them across its bounds.

    Returns:
        A Matplotlib figure.

    Example:
        >>> posterior = {"gain": np.random.default_rng().normal(1, 1, 1000)}
        >>> choice = bd.decide(posterior, lambda draw, act: -act * draw["gain"], {"wait": 0, "invest": 1})
        >>> bd.plot.decision(choice).axes[0].get_title("left")
        'Best: invest'
    """
    _require(result, Decision, "decide")
    is_range = len(result.table) > _MOST_ROWS and pd.api.types.is_any_real_numeric_dtype(result.table.index)
    is_number = result.action_mcse is not None and not np.ndim(result.action)
    figure = _curve(result) if is_number or is_range else _rows(result)
    action = _in_words(result, result.action)
    remark = f"expected loss {rounded(result.expected_loss, result.mcse)}"
    remark += "" if result.resolved else "; its lead is within Monte Carlo error"
    style.title(figure.axes[0], f"Best: {style.short(action)}", remark, 40)
    return figure


def _in_words(result: Decision, action: object) -> object:
    if result.action_mcse is None:
        return action
    return ", ".join(map(rounded, np.ravel(np.asarray(action)), np.ravel(result.action_mcse)))


def _rows(result: Decision) -> Figure:
    table = result.table.sort_values("regret", kind="stable").head(_MOST_ROWS)
    regret, error = table["regret"].to_numpy(), 2 * table["regret_mcse"].to_numpy()
    labels = pd.Index([_in_words(result, action) for action in table.index], tupleize_cols=False)
    figure, ax = _bars(regret, error, labels, f"expected loss above the best, {_ERRORS}")
    ax.plot(0, 0, "o", color=style.ORANGE, ms=7, clip_on=False, zorder=4)
    for row, chance in enumerate(table["prob_best"]):
        words = f"best in {chance:.0%} of draws" + ("" if np.isfinite(error[row]) else "; error unknown")
        words = words if np.isfinite(regret[row]) else "forbidden"
        style.note(ax, words, (1, row), (8, 0), xycoords=("axes fraction", "data"), va="center")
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
    """Plot where the data depart from their model.

    The curve is the density of the data divided by the model's density, along the model's cdf. If the model is
    right, it stays near 1.

    Args:
        result: The result of `bd.goodness_of_fit`.

    Returns:
        A Matplotlib figure.

    Example:
        >>> @bd.model
        ... def standard(y):
        ...     bd.observe("y", dist.Normal(0, 1), y)
        >>> result = bd.goodness_of_fit(standard(np.random.default_rng().normal(size=30)), "y", order=1)
        >>> bd.plot.goodness_of_fit(result).axes[0].get_title("left")
        'y'
    """
    _require(result, GoodnessOfFit, "goodness_of_fit")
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
    """Plot the ranks of simulation-based calibration against the uniform distribution.

    Each site gets a panel, and each of its elements a line, which should stay within the band.

    Args:
        result: The result of `bd.calibrate`.

    Returns:
        A Matplotlib figure.

    Example:
        >>> @bd.model
        ... def coin(heads=None):
        ...     p = bd.sample("p", dist.Beta(1, 1))
        ...     bd.observe("heads", dist.Binomial(10, p), heads)
        >>> bd.plot.calibration(bd.calibrate(coin(), replicates=100)).axes[0].get_title("left")
        'p'
    """
    _require(result, Calibration, "calibrate")
    names = sorted(result.ranks, key=result.p_values.__getitem__)[:_MOST_PANELS]
    figure, axes = style.panels(len(names), 3, (3.6, 2.6), sharex=True, sharey=True)
    shares = np.linspace(0, 1, RANKED_DRAWS + 2)
    for ax, name in zip(axes, names, strict=True):
        ranks = result.ranks[name].to_numpy().reshape(len(result.ranks[name]), -1)
        below = np.array([np.searchsorted(each, np.arange(RANKED_DRAWS + 2)) for each in np.sort(ranks.T)]) / len(ranks)
        gaps = (below - shares)[np.argsort(-np.abs(below - shares).max(axis=1))[:_MOST_LINES]]
        low, high = (end / len(ranks) - shares for end in scipy.stats.binom.interval(0.99, len(ranks), shares))
        ax.fill_between(shares, low, high, color=style.PALE_BLUE, lw=0, label="99% at each rank, if calibrated")
        ax.plot(shares, gaps.T, color=style.BLUE, lw=1.2 if len(gaps) == 1 else 0.6)
        style.title(ax, name, f"p = {result.p_values[name]:.2g}")
        style.name_axes(ax, "rank of the truth", "excess share below" if ax is axes[0] else "")
    style.legend(figure)
    return figure


def risk(result: Risk, *, x: object = None, xlabel: str | None = None) -> Figure:
    """Plot the risk of each estimator.

    Args:
        result: The result of `bd.risk`. Each estimator gets a curve, or a row if the risk was computed at one point.
        x: The position of each point on the horizontal axis, such as the length of a parameter vector.
        xlabel: The name of that axis.

    Returns:
        A Matplotlib figure.

    Example:
        >>> @bd.model
        ... def coin(heads=None):
        ...     p = bd.sample("p", dist.Beta(1, 1))
        ...     bd.observe("heads", dist.Binomial(10, p), heads)
        >>> estimators = {"share": lambda data: data["heads"] / 10}
        >>> result = bd.risk(coin(), estimators, bd.loss.Quadratic(), target="p", at={"p": [0.1, 0.5, 0.9]})
        >>> bd.plot.risk(result).axes[0].get_title("left")
        'Estimators of p'
    """
    _require(result, Risk, "risk")
    labels, points = result.risk.indexes["estimator"], result.risk["point"].to_numpy()
    risks = np.where(np.isfinite(result.risk), result.risk, np.nan)
    errors, what = 2 * np.nan_to_num(result.mcse.to_numpy()), "risk" if result.at else "integrated risk"
    if len(points) == 1:
        figure, ax = _bars(risks[:, 0], errors[:, 0], labels, what)
    else:
        places = points if x is None else np.asarray(x, float)
        if places.shape != points.shape:
            raise ModelError(f"x must hold one number for each of the {len(points)} points; got shape {places.shape}.")
        figure, (ax,) = style.panels()
        _curves(ax, places, risks, errors, list(labels))
        site = next((name for name in result.at if np.array_equal(result.risk.coords.get(name, ()), places)), None)
        if site is None and x is None:
            style.whole_ticks(ax.xaxis)
        style.name_axes(ax, xlabel or site or ("point" if x is None else ""), what)
        style.legend(figure)
    remark = "± 2 Monte Carlo errors" if errors.any() else "summed over the data"
    remark += "; infinite risks are left out" if np.isnan(risks).any() else ""
    style.title(ax, f"Estimators of {result.target}", remark, 48)
    return figure


def _curves(ax: Axes, places: HostArray, risks: HostArray, errors: HostArray, labels: list[object]) -> None:
    order, marker = np.argsort(places, kind="stable"), "o" if len(places) <= _MOST_MARKERS else ""
    for label, curve, error, look in zip(labels, risks[:, order], errors[:, order], style.looks(), strict=False):
        ax.fill_between(places[order], curve - error, curve + error, color=look["color"], alpha=0.2, lw=0)
        ax.plot(places[order], curve, lw=1.6, marker=marker, ms=3.5, label=style.entry(label), **look)
    if not (risks < 0).any():
        ax.set_ylim(bottom=0)
    ax.grid(axis="y", color=style.FAINT)


def _bars(values: HostArray, errors: HostArray, labels: pd.Index, what: str) -> tuple[Figure, Axes]:
    """A row for each label, with a bar and its error where these are finite."""
    figure, (ax,) = style.panels(size=(7, 1.1 + 0.32 * len(labels)))
    rows, has_bar, has_error = np.arange(len(labels)), np.isfinite(values), np.isfinite(values + errors)
    ax.barh(rows[has_bar], values[has_bar], 0.55, color=style.MID_BLUE)
    middles, reach = values[has_error], errors[has_error]
    ax.hlines(rows[has_error], middles - reach, middles + reach, color=style.INK, lw=1.4, gid="errors")
    style.name_rows(ax, rows, labels)
    style.name_axes(ax, what)
    ax.set_ylim(len(labels) - 0.4, -0.6)
    return figure, ax


def _require(result: object, kind: type, verb: str) -> None:
    if not isinstance(result, kind):
        raise ModelError(f"This picture takes the result of bd.{verb}, but got a {type(result).__name__}.")
