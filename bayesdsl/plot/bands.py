"""Predictions along a predictor or along time, as bands with the data on top."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num

from bayesdsl.numerics.arrays import HostArray
from bayesdsl.plot import scalars, style
from bayesdsl.plot.censoring import Sample
from bayesdsl.plot.scalars import quantiles

_MOST_POINTS = 5000
_MOST_STEPS = 400
_MOST_POOLS = 30
_ROWS_POOLED = 20
_ROUGH = 0.05  # a typical kink in a band, against its width
_LEAST_HISTORY, _HISTORY_A_STEP = 200, 10  # a longer one would squeeze the forecast out of sight
_MARKS = {
    0: ("observed", "o", style.INK),
    1: ("right-censored", "^", style.ORANGE),
    -1: ("left-censored", "v", style.ORANGE),
}


def against(ax: Axes, replicates: HostArray, data: Sample, x: pd.Series, prob: float) -> None:
    places, are_labels = _places(ax, x)
    steps, table = _by_step(replicates, places, _pools(places, len(places) if are_labels else _MOST_STEPS), prob)
    is_rough = len(steps) > 2 and _zigzags(table)
    if are_labels or len(steps) < 3 or (is_rough and len(places) <= 3 * _ROWS_POOLED):
        bars(ax, steps, table, prob)
    else:
        if is_rough:  # other predictors matter too, and pooling neighbours averages over them
            steps, table = _by_step(replicates, places, _pools(places, _pool_count(places)), prob)
        bands(ax, np.r_[places.min(), steps, places.max()], np.pad(table, ((0, 0), (1, 1)), "edge"), prob)
    points = np.column_stack([places, data.values, data.sides])[np.isfinite(data.values)]
    across, up, sides = scalars.thinned(points, _MOST_POINTS).T
    if are_labels and len(across) > len(steps):
        across = across + np.random.default_rng(0).uniform(-0.2, 0.2, len(across))
    size, alpha = (12, 0.75) if len(across) < 500 else (4, 0.35)
    for side, (label, marker, colour) in _MARKS.items():
        if (own := sides == side).any():
            look: dict[str, Any] = {"marker": marker, "color": colour, "alpha": alpha, "lw": 0, "zorder": 4}
            ax.scatter(across[own], up[own], size * (1 + abs(side)), label=label, gid=label, **look)


def forecast(ax: Axes, replicates: HostArray, data: HostArray, x: pd.Series, is_ahead: HostArray, prob: float) -> str:
    """The history as a line, which leads into the bands. Gives a remark on what is left out."""
    places = _places(ax, x, sort=False)[0]
    order = np.argsort(places, kind="stable")
    ahead = int(is_ahead.sum())
    cells = order[-ahead - max(_LEAST_HISTORY, _HISTORY_A_STEP * ahead) :]
    predicted = cells[~np.isnan(replicates[0, cells])]
    (bands if len(predicted) > 1 else bars)(ax, places[predicted], quantiles(replicates[:, predicted], prob, 0), prob)
    past, later = cells[~is_ahead[cells]], cells[is_ahead[cells]]
    dots = 3.5 if len(cells) <= 120 else 1.5
    ax.plot(
        places[past], data[past], ".-", color=style.INK, lw=0.8, ms=dots, zorder=4, label="observed", gid="observed"
    )
    if np.isfinite(data[later]).any():
        ax.plot(places[later], data[later], "o", color=style.ORANGE, ms=3.5, zorder=4, label="held out", gid="held out")
    start = (places[past].max() + places[later].min()) / 2
    ax.axvline(start, color=style.GREY, lw=0.9, ls="--", label="start of the forecast", gid="start")
    ax.set_xlim(places[cells[0]], places[cells[-1]] + 0.01 * np.ptp(places[cells]) + (len(later) == 1) * 0.4)
    return f"with the last {len(past):,} of {len(places) - ahead:,} steps of its history" if len(cells) < len(x) else ""


def shares_against(ax: Axes, replicates: HostArray, observed: Sample, x: pd.Series, prob: float) -> None:
    """For binary and ordered outcomes, whose own bands would cover most values: the mean among neighbouring rows."""
    (places, are_labels), data = _places(ax, x), observed.values
    if np.isnan(data).all():
        pools = _pools(places, len(places) if are_labels else _MOST_STEPS)
        steps, chances = np.array([(places[cells].mean(), replicates[:, cells].mean()) for cells in pools]).T
        look = "o" if are_labels or len(steps) < 3 else "-"
        ax.plot(steps, chances, look, color=style.BLUE, label="predicted", gid="chance")
        return
    replicates, places, data = (each[..., np.isfinite(data)] for each in (replicates, places, data))
    pools = _pools(places, len(places) if are_labels else _pool_count(places))
    steps, seen = np.array([(places[cells].mean(), data[cells].mean()) for cells in pools]).T
    table = np.column_stack([quantiles(replicates[:, cells].mean(axis=1), prob) for cells in pools])
    (bars if are_labels or len(steps) < 3 else bands)(ax, steps, table, prob)
    ax.scatter(steps, seen, s=22, color=style.INK, lw=0, zorder=4, label="observed", gid="observed")


def _places(ax: Axes, x: pd.Series, sort: bool = True) -> tuple[HostArray, bool]:
    """Where each cell goes along the axis, and whether `x` holds labels."""
    x = x.dt.to_timestamp() if isinstance(x.dtype, pd.PeriodDtype) else x
    if pd.api.types.infer_dtype(x) in ("datetime64", "datetime", "date"):
        ax.xaxis.set_major_locator(locator := AutoDateLocator())  # type: ignore[no-untyped-call]
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
        moments = pd.to_datetime(x).dt.tz_localize(None).to_numpy()
        return np.asarray(date2num(moments)), False  # type: ignore[no-untyped-call]
    if pd.api.types.is_any_real_numeric_dtype(x):
        return x.to_numpy(float), False
    codes, labels = pd.factorize(x, sort=sort)
    style.name_columns(ax, list(labels))
    return codes.astype(float), True


def _zigzags(table: HostArray) -> bool:
    """A curve, however tight, has second differences of one sign at neighbouring steps. Those of noise alternate."""
    kinks = np.diff((table[1] + table[2]) / 2, 2)
    return bool(
        np.median(np.abs(kinks)) > _ROUGH * np.median(table[2] - table[1])
        and kinks[1:] @ kinks[:-1] < -0.3 * kinks @ kinks
    )


def _pool_count(places: HostArray) -> int:
    return int(np.clip(len(places) // _ROWS_POOLED, 4, _MOST_POOLS))


def _pools(places: HostArray, most: int) -> list[HostArray]:
    """The cells at each place; or, past `most` places, in runs of neighbouring places with about as many cells each."""
    order = np.argsort(places, kind="stable")
    starts = np.unique(places[order], return_index=True)[1]
    if len(starts) > most:
        starts = starts[np.unique(starts * most // len(places), return_index=True)[1]]
    return np.split(order, starts[1:])


def _by_step(
    replicates: HostArray, places: HostArray, pools: list[HostArray], prob: float
) -> tuple[HostArray, HostArray]:
    table = np.column_stack([quantiles(replicates[:, cells], prob) for cells in pools])
    return np.array([places[cells].mean() for cells in pools]), table


def bands(ax: Axes, x: HostArray, table: HostArray, prob: float) -> None:
    ax.fill_between(
        x, table[1], table[2], color=style.PALE_BLUE, lw=0, label=f"{style.percent(prob)} predicted", gid="band"
    )
    ax.fill_between(x, table[3], table[4], color=style.MID_BLUE, lw=0, label="50% predicted")
    ax.plot(x, table[0], color=style.BLUE, lw=1.4, solid_capstyle="butt", label="median", gid="median")


def bars(ax: Axes, x: HostArray, table: HostArray, prob: float) -> None:
    reach = 0.3 * (np.median(np.diff(x)) if len(x) > 1 else 1)
    sides = (x[:, None] + [-reach, reach, np.nan]).ravel()  # NaN parts each bar from the next
    bands(ax, sides, np.repeat(table, 3, axis=1), prob)
