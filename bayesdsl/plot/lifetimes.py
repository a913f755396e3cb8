"""`survival`: posterior survival curves over the Kaplan-Meier estimate."""

from typing import Any

import numpy as np
import numpyro.distributions as nd
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from bayesdsl.decision.arguments import check_prob
from bayesdsl.errors import ModelError, quoted
from bayesdsl.language.model import Model, as_model
from bayesdsl.language.statements import Statements, steps_of
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.plot import scalars, style
from bayesdsl.plot.kaplan_meier import Lifetimes
from bayesdsl.plot.replicates import column
from bayesdsl.predictive.survival import SurvivalFunction, stand_ins
from bayesdsl.results.fit import Fit
from bayesdsl.sampling.identity import require_same_model

_STEPS = 40
_MOST_TOGETHER, _MOST_PANELS = 4, 24
_MOST_TICKS = 100
_HEAVY = 30  # the last time against the median one


def survival(m: Model, fit: Fit, *, by: Any = None, name: str | None = None, prob: float = 0.95) -> Figure:
    """Plot posterior survival curves over the Kaplan-Meier estimate.

    Each curve is averaged over the rows of its group, so that it can be compared with the Kaplan-Meier estimate when
    the model has covariates. Both allow for delayed entry. Interval-censored data get Turnbull's estimate.

    Args:
        m: The model, with the data that were fitted.
        fit: Its fit.
        by: The groups: a label for each row, or the name of an axis, an argument or a column of the model's data.
        name: The outcome that holds the times. It may be left out if only one outcome is censored.
        prob: The probability of the credible band.

    Returns:
        A Matplotlib figure.

    Example:
        >>> @bd.model
        ... def lamps(hours, last_seen):
        ...     rate = bd.sample("rate", dist.Gamma(1, 1))
        ...     bd.observe("hours", dist.Exponential(rate), hours, censored=(last_seen, None))
        >>> m = lamps([2.0, 0.7, 1.1, np.nan], last_seen=3.0)
        >>> bd.plot.survival(m, bd.fit(m, seed=0, progress=False)).axes[0].get_ylabel()
        'survival probability'
    """
    prob, declared = check_prob(prob), as_model(m).declared
    require_same_model(m, fit, "bd.plot.survival")
    name = _outcome(declared.statements, name)
    low, high, weight = _intervals(declared.statements, name)
    labels = None if by is None else column(fit.observed[name], name, _named(m, name, by), "by")
    groups = _groups(name, labels, weight)
    is_discrete, rows = declared.statements.factors[name].is_discrete, np.concatenate([*groups.values()])
    seen = Lifetimes(low, high, low, weight)[rows].times
    with float64():
        function = SurvivalFunction(declared, fit, name)
        entry, risk = function.entries_and_risks(np.median(seen))
        data = Lifetimes(low, high, np.ceil(entry) - 1 if is_discrete else entry, weight)
        times = _grid(seen, data.entry[rows].min(), is_discrete)
        cells, weights = stand_ins([*groups.values()], weight, risk)
        curves = _among_those_at_risk(function.totals(times, cells, weights), times, data.entry[cells], weights)
    by_group, tables = {label: data[own] for label, own in groups.items()}, scalars.quantiles(curves, prob, axis=0)
    figure = _figure(name, by_group, times, tables, is_discrete, typical=float(np.median(seen)))
    _legend(figure, prob, data[rows])
    return figure


def _figure(
    name: str, groups: dict[Any, Lifetimes], times: HostArray, tables: HostArray, is_discrete: bool, typical: float
) -> Figure:
    """A few groups share a panel, with their numbers at risk beneath. More get a panel each."""
    is_together, is_one = len(groups) <= _MOST_TOGETHER, len(groups) == 1
    if has_table := is_together and not any(each.has_intervals for each in groups.values()):
        heights = [3.4, 0.3 + 0.2 * len(groups)]
        figure, axes = style.panels(2, 1, (6.6, sum(heights) / 2 + 0.3), height_ratios=heights)
    elif is_together:
        figure, axes = style.panels()
    else:
        figure, axes = style.panels(len(groups), 3 if len(groups) <= 9 else 4, (2.9, 2.2), sharex=True, sharey=True)
    for k, (label, data) in enumerate(groups.items()):
        ax, colour = (axes[0], style.SERIES[k]) if is_together else (axes[k], style.BLUE)
        of_data = colour if is_together and not is_one else style.INK
        _curves(ax, times, tables[:, :, k], data, colour, of_data, is_discrete)
        style.title(ax, "Survival" if is_together else label, most=26)
        style.name_axes(ax, name, "survival probability" if ax.get_subplotspec().is_first_col() else "")  # type: ignore[union-attr]
        ax.tick_params(labelbottom=True)
    if times[0] >= 0 and times[-1] > _HEAVY * typical > 0:
        _compress(axes[0], typical)
    if has_table:
        _numbers_at_risk(axes[1], axes[0], groups)
    if is_together and list(groups) != [""]:
        colours = zip(groups, style.SERIES, strict=False)
        style.legend(axes[0], {style.entry(label): Patch(color=colour) for label, colour in colours})
    return figure


def _outcome(statements: Statements, name: str | None) -> str:
    names, factors = list(statements.observed), statements.factors
    censored = [
        each for each in names if each in statements.limits or factors[each].family is nd.RightCensoredDistribution
    ]
    if name is None and len(censored or names) == 1:
        name = (censored or names)[0]
    if name is None or name not in names:
        raise ModelError(
            f"Say which outcome holds the survival times, with name=. The model has data for {quoted(names) or 'none'}."
        )
    if statements.observed[name].shape != factors[name].shape or steps_of(name) in factors:
        raise ModelError(f"A survival curve needs one independent time for each row, but '{name}' is multivariate.")
    return name


def _intervals(statements: Statements, name: str) -> tuple[HostArray, HostArray, HostArray]:
    """The ends and the weights of `Lifetimes`. A row that says nothing has no weight."""
    factor, values = statements.factors[name], statements.observed[name]
    if not (values.is_constant and factor.mask.is_constant and factor.weight.is_constant):
        raise ModelError(
            f"The times, the mask and the weights of '{name}' must be data, but they depend on an unknown."
        )
    values = values.value.astype(float)
    bounds = statements.limits.get(name, np.full((2, *values.shape), np.nan))
    # "5 or more" of a count means that it outlived 4.
    low, high = np.where(
        np.isnan(values), [np.ceil(bounds[0]) - 1 if factor.is_discrete else bounds[0], bounds[1]], values
    )
    if factor.is_discrete:
        low = np.where(low + 1 == high, high, low)
    if factor.family is nd.RightCensoredDistribution:
        high = np.where(factor.parameters["censored"].value, np.inf, high)
    says_something = ~np.isnan(low) & ~np.isnan(high) & (np.isfinite(low) | np.isfinite(high))
    return low.ravel(), high.ravel(), (factor.weight.value * factor.mask.value * says_something).ravel()


def _groups(name: str, labels: pd.Series | None, weight: HostArray) -> dict[Any, HostArray]:
    """The rows of each label."""
    kept = (pd.Series("", range(len(weight))) if labels is None else labels)[weight > 0]
    groups = {label: part.index.to_numpy() for label, part in kept.groupby(kept, observed=True)}
    if not groups:
        raise ModelError(f"'{name}' has no observed or censored time to plot.")
    if len(groups) > _MOST_PANELS:
        raise ModelError(
            f"by= has {len(groups):,} labels, and the limit is {_MOST_PANELS}. Merge some, as with pd.qcut(age, 4), or "
            "give None as the label of the rows to leave out."
        )
    return groups


def _named(m: Model, name: str, by: Any) -> Any:
    """The labels that a name stands for. Anything else is the labels already."""
    if not isinstance(by, str):
        return by
    shape, arguments = m.statements.observed[name].shape, m.body.arguments
    axis = m.statements.axes.get(by)
    for codes in axis.codes if axis else ():
        if axis and codes.shape == shape:
            return (
                pd.Series(pd.Categorical.from_codes(codes, axis.levels))
                if codes.ndim == 1
                else axis.levels.to_numpy()[codes]
            )
    if by in m.statements.dims[name]:
        return xr.DataArray(
            labels := m.statements.coords.get(by, np.arange(shape[m.statements.dims[name].index(by)])), {by: labels}, by
        )
    columns = arguments.leaves | {
        key: each for table in arguments.tables.values() for key, each in table.columns.items()
    }
    if by not in columns:
        known = [key for key, each in columns.items() if key is not None and np.shape(each) == shape]
        raise ModelError(
            f"by={by!r} is not an axis, an argument or a column of the model. Pass a label for each row, or one of "
            f"{quoted([*m.statements.axes, *known], 12)}."
        )
    labels, levels = np.asarray(columns[by]), getattr(columns[by], "levels", None)
    return pd.Series(pd.Categorical(labels, levels)) if levels and labels.ndim == 1 else labels


def _grid(seen: HostArray, entry: float, is_discrete: bool) -> HostArray:
    """Even steps to cover the range, and quantiles to resolve where the events are."""
    if np.isfinite(entry):
        start = 0 if 0 < entry < seen[-1] / 10 else entry
    else:
        start = min(0, seen[0] - is_discrete) if seen[0] >= 0 else seen[0] - np.ptp(seen) / 4
    times = np.union1d(np.linspace(start, seen[-1], _STEPS), np.quantile(seen, np.linspace(0, 1, _STEPS)))
    return np.unique(times.round()) if is_discrete else times


def _among_those_at_risk(totals: HostArray, times: HostArray, entry: HostArray, weights: HostArray) -> HostArray:
    """The curve that the Kaplan-Meier estimate aims at: in each step, the expected events over those at risk.

    With no delayed entry it is the mean of the rows' survival functions.
    """
    absent = np.clip((entry - times[:-1, None]) / np.diff(times)[:, None], 0, 1) @ weights
    at_risk = totals[:, :-1] - absent
    hazard = np.divide(-np.diff(totals, axis=1), at_risk, np.zeros(at_risk.shape), where=at_risk > 1e-9)
    return np.cumprod(np.concatenate([totals[:, :1] / weights.sum(axis=0), 1 - hazard.clip(0, 1)], axis=1), axis=1)


def _curves(
    ax: Axes, times: HostArray, table: HostArray, data: Lifetimes, colour: str, of_data: str, is_discrete: bool
) -> None:
    step: Any = "post" if is_discrete else None
    ax.fill_between(times, table[1], table[2], step=step, color=colour, alpha=0.18, lw=0, gid="band")
    ax.plot(times, table[0], color=colour, lw=2, drawstyle="steps-post" if step else "default", gid="posterior")
    seen, shares = data.times, data.survival()
    ax.step(np.r_[times[0], seen], np.r_[1, shares], where="post", color=of_data, lw=1, zorder=3, gid="estimate")
    lost = np.unique(data.low[data.is_censored])
    lost = lost if len(lost) <= _MOST_TICKS else lost[:0]  # more would only thicken the line
    ax.plot(lost, shares[np.searchsorted(seen, lost)], "|", color=of_data, ms=6, zorder=3, gid="censored")
    ax.set(ylim=(0, 1.02), xlim=(times[0], times[-1] + 0.02 * np.ptp(times)))
    ax.grid(axis="y", color=style.FAINT)
    ax.yaxis.set_major_formatter(lambda share, _: style.percent(share))
    ax.locator_params(axis="x", nbins=8, steps=[1, 2, 5, 10])
    style.in_full(ax.xaxis)


def _compress(ax: Axes, median: float) -> None:
    """A few long lives would squeeze all the events against the axis."""
    power, last = np.floor(np.log10(median)) - 1, ax.get_xlim()[1]
    ax.set_xscale("symlog", linthresh=10**power, linscale=0.5)
    powers = np.arange(power, np.log10(last))
    ticks = [0, *10 ** powers[:: 1 + len(powers) // 6]]
    ax.set_xticks(ticks, [f"{tick:,g}" for tick in ticks])
    ax.set_xlim(right=1.2 * last)


def _numbers_at_risk(ax: Axes, above: Axes, groups: dict[Any, Lifetimes]) -> None:
    first, last = above.get_xlim()
    ticks = np.array([tick for tick in above.get_xticks() if first <= tick <= last])
    for row, data in enumerate(groups.values()):
        counts = np.where(ticks == first, data.weight[data.entry <= first].sum(), data.at_risk(ticks))
        for tick, count in zip(ticks, counts, strict=True):
            place = above.transLimits.transform(above.transScale.transform((tick, 0)))[0]
            ax.text(place, row, f"{count:,.0f}", ha="center", va="center", size=8.5, color=style.INK, gid="at risk")
    ax.set_yticks(range(len(groups)), [style.short(label, 14) for label in groups], **style.PLAIN)
    ax.set(xlim=(0, 1), ylim=(len(groups) - 0.5, -0.5), xticks=[])
    ax.tick_params(length=0, pad=24)
    ax.spines[:].set_visible(False)
    ax.set_title("Number at risk", loc="left", size=8.5, color=style.GREY, pad=4)


def _legend(figure: Figure, prob: float, data: Lifetimes) -> None:
    keys = {
        "posterior median": Line2D([], [], color=style.GREY, lw=2),
        f"{style.percent(prob)} credible band": Patch(color=style.GREY, alpha=0.2, lw=0),
        "Turnbull estimate" if data.has_intervals else "Kaplan-Meier": Line2D([], [], color=style.INK, lw=1),
    }
    if any(line.get_gid() == "censored" and np.size(line.get_xdata()) for ax in figure.axes for line in ax.lines):
        keys["censored"] = Line2D([], [], color=style.INK, ls="", marker="|")
    style.legend(figure, keys)
