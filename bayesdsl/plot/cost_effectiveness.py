"""`acceptability`: cost-effectiveness acceptability curves, with the expected value of perfect information."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bayesdsl.decision.choices import Decision, decide
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.plot import style

_MOST_CURVES = 12
_MOST_MARKERS = 15


def acceptability(
    posterior: Any,
    loss: Callable[[Mapping[str, Any], Any, float], Any],
    actions: Any,
    *,
    over: Any,
    xlabel: str | None = None,
) -> Figure:
    """Plot the probability that each action is best, and the EVPI, along a number such as the willingness to pay.

    The upper panel has the cost-effectiveness acceptability curves (CEAC). The frontier (CEAF) marks the action with
    the least expected loss, which need not be the one that is most probably best. The lower panel has the expected
    value of perfect information (EVPI), in the units of the loss.

    Args:
        posterior: A fit, an ArviZ object, a data frame, or a mapping of names to draws.
        loss: `loss(draw, action, x)`, where `x` is one value of `over`. For net benefit, return its negative.
        actions: A list, or `{label: value}`, as in `bd.decide`.
        over: The values of `x` along the horizontal axis.
        xlabel: The name of that axis. By default it is the name of `over`, if that is a Series.

    Returns:
        A Matplotlib figure.

    Example:
        >>> posterior = {"qalys": np.random.default_rng().normal(0.5, 0.3, 2000)}
        >>> def loss(draw, treat, price):
        ...     return treat * (10_000 - price * draw["qalys"])
        >>> prices = np.linspace(0, 60_000, 31)
        >>> figure = bd.plot.acceptability(posterior, loss, {"usual care": 0, "new drug": 1}, over=prices)
        >>> [ax.get_ylabel() for ax in figure.axes]
        ['probability of being best', 'EVPI']
    """
    places = _places(over)
    if not callable(loss):
        raise ModelError(f"loss must be a function of a draw, an action and one value of over=; got {loss!r}.")
    actions = list(actions) if hasattr(actions, "__next__") else actions  # they are read once for each place

    def decision_at(x: float) -> Decision:
        return decide(posterior, lambda draw, action: loss(draw, action, x), actions)

    decisions = [decision_at(x) for x in places.tolist()]
    labels = decisions[0].table.index
    chances = np.array([each.table["prob_best"] for each in decisions])
    best = np.array([each.table["expected_loss"].to_numpy().argmin() for each in decisions])
    evpi, error = np.array([(each.evpi, 2 * each.evpi_mcse) for each in decisions]).T

    figure, (top, bottom) = style.panels(2, 1, (6.6, 2.7), sharex=True, height_ratios=[5, 3])
    shown = np.sort(np.argsort(-chances.max(axis=0) - np.isin(range(len(labels)), best), kind="stable")[:_MOST_CURVES])
    marker = "o" if len(places) <= _MOST_MARKERS else ""
    for k, look in zip(shown, style.looks(), strict=False):
        top.plot(
            places, chances[:, k], lw=1.6, marker=marker, ms=3.5, label=style.entry(labels[k]), gid="curve", **look
        )
    runs = np.split(np.arange(len(places)), np.flatnonzero(np.diff(best)) + 1)
    frontier = np.concatenate(
        [[*zip(places[run], chances[run, best[run]], strict=True), (np.nan,) * 2] for run in runs]
    )
    halo: dict[str, Any] = {"color": style.FAINT, "lw": 8, "marker": "o", "ms": 8, "mew": 0, "zorder": 1.5}
    top.plot(*frontier.T, label="least expected loss", gid="frontier", **halo)
    top.set_ylim(-0.03, 1.03)
    top.yaxis.set_major_formatter(lambda share, _: style.percent(share))
    left_out = f"the {len(shown)} most promising of {len(labels):,} actions" if len(shown) < len(labels) else ""
    style.title(top, "Acceptability curves", left_out)
    style.name_axes(top, y="probability of being best")

    bottom.fill_between(places, np.maximum(evpi - error, 0), evpi + error, color=style.PALE_BLUE, lw=0)
    bottom.plot(places, evpi, color=style.INK, lw=1.6, marker=marker, ms=3.5, gid="evpi")
    bottom.set_ylim(bottom=0)
    style.title(bottom, "Expected value of perfect information", "± 2 Monte Carlo errors", 40)
    style.name_axes(bottom, xlabel or getattr(over, "name", None) or "", "EVPI")
    style.in_full(bottom.xaxis)
    for ax in (top, bottom):
        ax.grid(axis="y", color=style.FAINT)
    style.legend(figure)
    return figure


def _places(over: Any) -> HostArray:
    try:
        places = np.asarray(pd.Series(over), float)
    except (TypeError, ValueError):
        places = np.array([np.nan])
    if not np.isfinite(places).all() or len(places := np.unique(places)) < 2:
        raise ModelError(
            "over= must list at least two different finite numbers, as in over=np.linspace(0, 50_000, 51)."
        )
    return places
