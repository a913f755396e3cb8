"""`decision`: how much worse each action is than the best."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bayesdsl.decision.choices import Decision
from bayesdsl.decision.display import rounded
from bayesdsl.errors import ModelError
from bayesdsl.plot import style

_MOST_ROWS = 25
_ERRORS = "± 2 paired Monte Carlo errors"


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
