"""`predictive`: the posterior predictive check."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bayesdsl.decision.arguments import check_prob
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.plot import angles, bands, style, tallies
from bayesdsl.plot.censoring import Sample, censored, censored_in_words
from bayesdsl.plot.history import as_forecast
from bayesdsl.plot.replicates import Predictions, data_of, read_outcome

_MOST_PANELS = 12


def predictive(
    predicted: Any,
    observed: Any = None,
    name: str | None = None,
    x: Any = None,
    *,
    by: Any = None,
    prob: float = 0.95,
    stat: Any = None,
) -> Figure:
    """Plot a posterior predictive check, or a forecast with its history.

    Without `x` or `stat`, it compares the histogram of the data with those of the replicates. Counts and ordered
    outcomes get a bar for each value.

    Args:
        predicted: The result of `bd.predict`, or the draws of one outcome.
        observed: A fit, or the data, with NaN in censored or missing cells. With `x` it may be left out.
        name: The name of the outcome, if there are several.
        x: A number, a date or a label for each row, to plot the predictions against.
        by: A label for each row. Each label gets a panel. Both `x` and `by` may name an axis of the outcome.
        prob: The probability of the outer band.
        stat: A test statistic: a function from the data to one number, or `"mean"`, `"median"`, `"sd"`, `"var"`,
            `"min"`, `"max"` or `"zeros"`. A list or a `{name: statistic}` dict gives a panel for each.

    Returns:
        A Matplotlib figure.

    Example:
        >>> rng = np.random.default_rng()
        >>> replicates = bd.as_draws(rng.poisson(3, (200, 50)), chains=False)
        >>> bd.plot.predictive({"cases": replicates}, rng.poisson(3, 50)).axes[0].get_title("left")
        'Predicted cases'
    """
    prob, outcome = check_prob(prob), read_outcome(predicted, observed, name)
    if stat is not None and (x is not None or observed is None):
        raise ModelError("stat= compares the data with their replicates, so pass observed=fit and leave x= out.")
    seen, x, by = data_of(observed, outcome.name), outcome.named(x, observed, "x"), outcome.named(by, observed, "by")
    if forecast := as_forecast(outcome, seen, x):
        outcome, data, is_ahead = forecast.outcome, forecast.data, forecast.is_ahead
        x = forecast.x if stat is None else None
    else:
        data, is_ahead = outcome.data(seen), np.zeros(outcome.cells.size, bool)
    if outcome.is_weighted and x is None:
        raise ModelError(
            f"The rows of {outcome.name!r} have weights, but each has only one replicate in a draw, so the two cannot "
            "be tallied alike. Write the rows out with np.repeat, predict those from the same fit, and pass their "
            "outcomes as observed. Or plot the rows as they are, with x=."
        )
    along = None if x is None else outcome.column(x, "x").replace([np.inf, -np.inf], np.nan)
    bounds = None if observed is None or forecast else outcome.bounds
    usable, notes = _usable(outcome, data, along, bounds, has_history=bool(is_ahead.any()))
    statistics = {"": None} if stat is None else tallies.statistics(stat, outcome.categories)
    groups = pd.Series("", range(len(data))) if by is None else outcome.column(by, "by")
    if by is None and stat is None and forecast and forecast.series is not None:
        first = (labels := forecast.series.unique())[:_MOST_PANELS]
        by = groups = forecast.series.where(forecast.series.isin(first)).astype(pd.CategoricalDtype(first))
        notes += [f"The first {len(first)} of {len(labels):,} series."] if len(first) < len(labels) else []
    parts = _parts(outcome, groups[usable], len(statistics))
    count, is_binary = len(parts) * len(statistics), all(map(_is_binary, (data, outcome.replicates)))
    columns = len(statistics) if 1 < len(statistics) <= 4 and by is not None else 2 if count == 4 else 3
    size = (6.6, 4) if count == 1 else (3.3, 3.1 if stat is None else 2.4)
    figure, axes = style.panels(count, columns, size, sharey=along is not None)
    for ax in axes if along is not None else ():
        ax.grid(axis="y", color=style.FAINT)
    panels, intervals = iter(axes), 0
    for label, cells in parts:
        expected, sample, remark = Sample.exact(outcome.replicates[:, cells]), Sample.exact(data[cells]), ""
        if bounds is not None:
            expected, sample, drawn = censored(expected.values, sample.values, *bounds[:, cells])
            remark, intervals = censored_in_words(expected, sample, prob), intervals + drawn
        if along is not None and outcome.origin is not None:
            expected, sample = map(
                Sample.exact, angles.along(expected.values, sample.values, along[cells], outcome.origin)
            )
        for (title, function), ax in zip(statistics.items(), panels, strict=False):
            across, up = outcome.name, "count"
            if function is not None:
                shape = outcome.cells.shape if len(cells) == outcome.cells.size else (len(cells),)
                replicates, own = expected.values.reshape(-1, *shape), sample.values.reshape(shape)
                if outcome.origin is not None and tallies.is_built_in(function):
                    replicates, own = angles.around_the_data(replicates, own, outcome.origin)
                remark, across, up = tallies.statistic(ax, title, function, replicates, own), f"{title} of {across}", ""
            elif along is None:
                tallies.histogram(ax, expected, sample, prob, outcome.categories)
            elif 0 < is_ahead[cells].sum() < len(cells) and along[cells].is_unique:
                remark = bands.forecast(ax, expected.values, sample.values, along[cells], is_ahead[cells], prob)
                across, up = along.name or "", outcome.name
            else:
                across, up = along.name or "x", _against(ax, outcome, expected, sample, along[cells], prob, is_binary)
            style.name_axes(ax, across, up if ax.get_subplotspec().is_first_col() else "")  # type: ignore[union-attr]
            heading = label if by is not None else f"Predicted {outcome.name}" if function is None else across
            style.title(ax, heading, remark, 50 if count == 1 else 30)
    notes += [f"{intervals:,} interval-censored cells are drawn within their bounds."] if intervals else []
    if bounds is not None and stat is not None:
        notes.append("Censored values count as their bounds, in the data and in the replicates.")
    if notes:
        figure.suptitle("\n".join(notes), size=8.5, color=style.GREY, x=0.99, ha="right")
    style.legend(figure)
    return figure


def _usable(
    outcome: Predictions, data: HostArray, along: pd.Series | None, bounds: HostArray | None, has_history: bool
) -> tuple[HostArray, list[str]]:
    """The cells that can be drawn, and a note if those that cannot would bias the picture."""
    exists, is_known = ~np.isnan(outcome.replicates[0]), np.isfinite(data)
    is_placed = True if along is None else along.notna().to_numpy()
    if bounds is None:
        return is_placed & (exists & is_known if along is None else exists | (has_history & is_known)), []
    has_gap = np.isnan(bounds).any(axis=0)
    is_known |= np.isnan(data) & np.isfinite(bounds).any(axis=0) & ~has_gap
    unknown = np.count_nonzero(exists & ~is_known & has_gap)
    note = f"{unknown:,} censored cells with unknown bounds are left out, so the rest are a selected sample."
    return is_placed & exists & is_known, [note] if unknown else []


def _parts(outcome: Predictions, groups: pd.Series, panels_each: int) -> list[tuple[Any, HostArray]]:
    """Each label of `by`, with its cells."""
    parts = [(label, part.index.to_numpy()) for label, part in groups.groupby(groups, observed=True)]
    if not parts:
        raise ModelError(
            f"No cell of {outcome.name!r} has data to plot. Pass observed=fit, or x= to plot the predictions alone."
        )
    if len(parts) * panels_each > _MOST_PANELS:
        raise ModelError(
            f"by= has {len(parts):,} labels, which would make {len(parts) * panels_each:,} panels, and the limit is "
            f"{_MOST_PANELS}. Plot some of the groups at a time, or pass the labels as x=."
        )
    return parts


def _is_binary(values: HostArray) -> bool:
    return bool(((values == 0) | (values == 1) | np.isnan(values)).all())


def _against(
    ax: Axes, outcome: Predictions, expected: Sample, seen: Sample, x: pd.Series, prob: float, is_binary: bool
) -> str:
    """Gives the name of the vertical axis."""
    labels = outcome.categories
    (bands.shares_against if is_binary or labels else bands.against)(ax, expected.values, seen, x, prob)
    if is_binary:
        return f"share of {labels[1] if labels else outcome.name}"
    if labels:
        ax.set_yticks(range(len(labels)), [style.short(each, 20) for each in labels], **style.PLAIN)
    return f"mean of {outcome.name}" if labels else outcome.name
