"""`joint`: two scalars against each other."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bayesdsl.decision.arguments import check_prob
from bayesdsl.decision.sets.joint import JointRegion, joint_hpd
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.plot import shapes, style
from bayesdsl.results.chain_order import with_same_rows
from bayesdsl.results.draws import Draws, as_draws, read_draws
from bayesdsl.sampling.prediction.cells import bounds_of, existence_of

_MOST_POINTS = 4000
_MOST_FITTED = 100_000
_GRID = 110
_THIN = 0.9  # a correlation past which the grid must lean with the cloud


def joint(a: Any, b: Any, prob: float = 0.95) -> Figure:
    """Paired draws of two scalars, with the edge of `bd.joint_hpd` where they have a joint density."""
    prob, sites = check_prob(prob), [read_draws(each) for each in with_same_rows([a, b])]
    for site in sites:
        if np.prod(site.shape) != 1:
            raise ModelError(
                f"{site.title} have shape {site.shape}, and joint takes two scalars. Pick an element with .sel(...)."
            )
    if sites[0].count != sites[1].count:
        raise ModelError(f"The sites have {[site.count for site in sites]} draws. Pass paired draws, from one run.")
    points = np.column_stack([site.values.ravel() for site in sites]).astype(float)
    figure, (ax,) = style.panels(size=(5.4, 4.8))
    shown = shapes.thinned(points, _MOST_POINTS).copy()
    for column, axis in zip(shown.T, (ax.xaxis, ax.yaxis), strict=True):
        if shapes.is_whole(column):
            column += np.random.default_rng(int(axis is ax.xaxis)).uniform(-0.25, 0.25, len(column))
            axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    ax.scatter(
        shown[:, 0],
        shown[:, 1],
        s=6 if len(shown) > 500 else 16,
        color=style.BLUE,
        alpha=0.3,
        lw=0,
        rasterized=True,
        gid="draws",
    )
    limits = np.array([shapes.window(column, tuple(np.quantile(column, [0.01, 0.99]))) for column in shown.T])
    limits += 0.08 * np.diff(limits) * [-1, 1]
    remark = f"{len(shown):,} of {len(points):,} draws" if len(shown) < len(points) else f"{len(points):,} draws"
    fitted = shapes.thinned(points, _MOST_FITTED)
    try:
        region = joint_hpd(*(as_draws(column, chains=False) for column in fitted.T), prob=prob)
    except ModelError:
        remark += "; they allow no joint HPD region"
    else:
        _edge(ax, region, shown, limits)
        remark += f", and the {style.percent(prob)} joint HPD region"
    ax.set(**{key: tuple(ends) for key, ends in zip(("xlim", "ylim"), limits, strict=True) if ends[0] < ends[1]})
    style.name_axes(ax, _name(sites[0], "a"), _name(sites[1], "b"))
    style.title(ax, "Joint posterior", remark)
    return figure


def _name(site: Draws, otherwise: str) -> str:
    """With the labels that `.sel` leaves behind."""
    notes = (*bounds_of(str(site.name)), existence_of(str(site.name)))
    labels = ",".join(str(coord.values.ravel()[0]) for key, coord in site.coords.items() if key not in notes)
    return f"{site.name or otherwise}{f'[{labels}]' if labels else ''}"


def _edge(ax: Axes, region: JointRegion, points: HostArray, limits: HostArray) -> None:
    x, y = points[((points >= limits[:, 0]) & (points <= limits[:, 1])).all(axis=1)].T
    slope = np.cov(x, y)[0, 1] / x.var(ddof=1) if abs(np.corrcoef(x, y)[0, 1]) > _THIN else 0.0
    across, along = np.meshgrid(_steps(x), _steps(y - slope * x))
    along = along + slope * across
    ratio = region.density(np.stack([across, along], axis=-1)) / region.level
    height = np.log(np.clip(ratio, 1e-3, 1e3))
    ax.contourf(across, along, height, [0, np.inf], colors=[style.PALE_BLUE], alpha=0.6, zorder=0)
    ax.contour(across, along, height, [0], colors=[style.ORANGE], linewidths=1.5).set_gid("hpd")


def _steps(values: HostArray) -> HostArray:
    """Even steps to cover the range, and quantiles to resolve what is narrow."""
    margin = 0.1 * np.ptp(values)
    even = np.linspace(values.min() - margin, values.max() + margin, _GRID)
    return np.union1d(even, np.quantile(values, np.linspace(0, 1, _GRID)))
