"""Predictions as bands or bars along a predictor, with the data on top."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num

from bayesdsl.numerics.arrays import HostArray
from bayesdsl.plot import shapes, style
from bayesdsl.plot.censoring import Sample

_MOST_POINTS = 5000
_MOST_STEPS = 400
_MOST_NAMED = 30
_MOST_POOLS = 30
_ROWS_POOLED = 20
_ROUGH = 0.05  # a typical kink in a band, against its width
_MARKS = {
    0: ("observed", "o", style.INK),
    1: ("right-censored", "^", style.ORANGE),
    -1: ("left-censored", "v", style.ORANGE),
}


def quantiles(values: HostArray, prob: float, axis: int | None = None) -> HostArray:
    """The median, the ends of the outer band, and those of the inner."""
    return np.asarray(
        np.quantile(values, [0.5, (1 - prob) / 2, (1 + prob) / 2, 0.25, 0.75], axis, method="inverted_cdf")
    )


def against(ax: Axes, replicates: HostArray, data: Sample, x: pd.Series, prob: float) -> None:
    places, are_labels = _places(ax, x)
    steps, table = _by_step(replicates, places, _pools(places, len(places) if are_labels else _MOST_STEPS), prob)
    is_rough = len(steps) > 2 and _zigzags(table)
    if are_labels or len(steps) < 3 or (is_rough and len(places) <= 3 * _ROWS_POOLED):
        _bars(ax, steps, table, prob)
    else:
        if is_rough:  # other predictors matter too, and pooling neighbours averages over them
            steps, table = _by_step(replicates, places, _pools(places, _pool_count(places)), prob)
        bands(ax, np.r_[places.min(), steps, places.max()], np.pad(table, ((0, 0), (1, 1)), "edge"), prob)
    points = np.column_stack([places, data.values, data.sides])[np.isfinite(data.values)]
    across, up, sides = shapes.thinned(points, _MOST_POINTS).T
    if are_labels and len(across) > len(steps):
        across = across + np.random.default_rng(0).uniform(-0.2, 0.2, len(across))
    size, alpha = (12, 0.75) if len(across) < 500 else (4, 0.35)
    for side, (label, marker, colour) in _MARKS.items():
        if (own := sides == side).any():
            look: dict[str, Any] = {
                "s": size * (1 + abs(side)),
                "marker": marker,
                "color": colour,
                "alpha": alpha,
                "lw": 0,
            }
            ax.scatter(across[own], up[own], zorder=4, label=label, gid=label, **look)


def shares_against(ax: Axes, replicates: HostArray, data: HostArray, x: pd.Series, prob: float) -> None:
    """For outcomes of 0 or 1, whose own bands would run from 0 to 1: the share of ones among neighbouring rows."""
    places, are_labels = _places(ax, x)
    if np.isnan(data).all():
        pools = _pools(places, len(places) if are_labels else _MOST_STEPS)
        steps, chances = np.array([(places[cells].mean(), replicates[:, cells].mean()) for cells in pools]).T
        ax.plot(
            steps,
            chances,
            "o" if are_labels or len(steps) < 3 else "-",
            color=style.BLUE,
            label="predicted",
            gid="chance",
        )
        return
    replicates, places, data = (each[..., np.isfinite(data)] for each in (replicates, places, data))
    pools = _pools(places, len(places) if are_labels else _pool_count(places))
    steps, seen = np.array([(places[cells].mean(), data[cells].mean()) for cells in pools]).T
    table = np.column_stack([quantiles(replicates[:, cells].mean(axis=1), prob) for cells in pools])
    (_bars if are_labels or len(steps) < 3 else bands)(ax, steps, table, prob)
    ax.scatter(steps, seen, s=22, color=style.INK, lw=0, zorder=4, label="observed", gid="observed")


def _places(ax: Axes, x: pd.Series) -> tuple[HostArray, bool]:
    """Where each cell goes along the axis, and whether `x` holds labels."""
    if pd.api.types.infer_dtype(x) in ("datetime64", "datetime", "date"):
        ax.xaxis.set_major_locator(locator := AutoDateLocator())  # type: ignore[no-untyped-call]
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
        moments = pd.to_datetime(x).dt.tz_localize(None).to_numpy()
        return np.asarray(date2num(moments)), False  # type: ignore[no-untyped-call]
    if pd.api.types.is_any_real_numeric_dtype(x):
        return x.to_numpy(float), False
    codes, labels = pd.factorize(x, sort=True)
    named = np.unique(np.linspace(0, len(labels) - 1, _MOST_NAMED).astype(int))
    texts = [style.short(labels[k], 20) for k in named]
    ax.set_xticks(named, texts, rotation=90 if sum(map(len, texts)) > 36 else 0, **style.PLAIN)
    ax.set_xlim(-0.6, len(labels) - 0.4)
    return codes.astype(float), True


def _zigzags(table: HostArray) -> bool:
    """A curve, however tight, bends the same way at neighbouring steps, and noise bends back."""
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


def _bars(ax: Axes, x: HostArray, table: HostArray, prob: float) -> None:
    reach = 0.3 * (np.median(np.diff(x)) if len(x) > 1 else 1)
    sides = (x[:, None] + [-reach, reach, np.nan]).ravel()  # NaN parts each bar from the next
    bands(ax, sides, np.repeat(table, 3, axis=1), prob)
