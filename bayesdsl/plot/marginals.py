"""`posterior`: the law of each scalar, with its HPD region shaded."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bayesdsl.decision import hpd
from bayesdsl.decision.display import rounded
from bayesdsl.decision.regions.angles import TURN, wrap
from bayesdsl.decision.regions.atoms import find_atoms
from bayesdsl.decision.regions.region import Region
from bayesdsl.decision.regions.tally import Tally
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.plot import shapes, style
from bayesdsl.plot.scalars import Names, Scalar, fair_share, read_scalars
from bayesdsl.results.diagnostics import effective_size
from bayesdsl.results.draws import as_draws

_MOST_PANELS = 16
_MOST_BARS = 70
_MOST_ATOMS_NAMED = 6
_TALLEST_POLE = 15  # against the mean height


def posterior(
    draws: Any,
    prob: float = 0.95,
    *,
    names: Names = None,
    measure: Callable[[Any], Any] | None = None,
    circular: bool = False,
) -> Figure:
    """The posterior of a scalar, with every piece of `bd.hpd(draws, prob, ...)` shaded.

    A vector site or a whole fit gives a panel a scalar. `names` picks sites, or elements such as "b[2]".
    """
    scalars, note = fair_share(read_scalars(draws, names), _MOST_PANELS)
    count = len(scalars)
    columns = 2 if count == 4 else 3 if count <= 9 else 4
    figure, axes = style.panels(count, columns, (6.4, 3.4) if count == 1 else (3.2, 2.2))
    for ax, scalar in zip(axes, scalars, strict=True):
        _panel(ax, scalar, region_of(scalar, prob, measure=measure, circular=circular), is_alone=count == 1)
    style.footnote(figure, note)
    return figure


def region_of(scalar: Scalar, prob: float, **options: Any) -> Region:
    region = hpd(as_draws(scalar.chains, chains=True).rename(scalar.name), prob, **options)
    assert isinstance(region, Region)
    return region


def _panel(ax: Axes, scalar: Scalar, region: Region, is_alone: bool) -> None:
    chains, ends = scalar.chains.astype(float), np.array(region.intervals, dtype=float)
    if region.origin is None:
        ax.locator_params(axis="x", nbins=8 if is_alone else 5)
        low, high = shapes.window(chains, (ends.min(), ends.max()))
    else:
        low = (ends.min() + ends.max() - TURN) / 2  # the circle is cut outside the region, so no arc is
        chains, high = wrap(chains, low), low + TURN
        quarters = range(int(np.ceil(4 * low / TURN)), int(np.floor(4 * high / TURN)) + 1)
        ax.set_xticks([k * TURN / 4 for k in quarters], [_quarter_turns(k) for k in quarters])
    if region.integer:
        _integers(ax, chains.ravel(), region, low, high)
        low, high = ax.get_xlim()
    else:
        _reals(ax, chains, ends, low, high, circular=region.origin is not None)
    ax.hlines(np.zeros(len(ends)), *ends.T, color=style.BLUE, lw=3.5, zorder=4, clip_on=False, gid="hpd")
    style.title(ax, scalar.name, _in_words(region, 3 if is_alone else 2), 60 if is_alone else 30)
    if (beyond := np.mean((chains < low) | (chains > high))) >= 0.005:
        ax.set_xlabel(f"{beyond:.1%} of the draws lie beyond the axis", size=8, color=style.GREY, **style.PLAIN)


def _integers(ax: Axes, values: HostArray, region: Region, low: float, high: float) -> None:
    edges = shapes.bin_edges(low, high, _MOST_BARS, whole=True)
    shares = np.histogram(values, edges)[0] / len(values) / (edges[1] - edges[0])
    if edges[1] - edges[0] == 1:
        places = edges[:-1] + 0.5
        ax.bar(places, shares, 0.85, color=np.where(region.contains(places), style.MID_BLUE, style.FAINT))
        ax.set_xlim(edges[0] - 0.2, edges[-1] + 0.2)
    else:
        _curve(ax, np.repeat(edges, 2)[1:-1], np.repeat(shares, 2), np.array(region.intervals))
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    ax.yaxis.set_major_formatter(lambda share, _: style.percent(share))
    ax.set_ylim(0, 1.08 * shares.max())


def _reals(ax: Axes, chains: HostArray, ends: HostArray, low: float, high: float, circular: bool) -> None:
    tally = Tally.of(chains)
    is_atom = find_atoms(tally) if len(tally.values) > 1 else np.array([True])
    atoms, shares = tally.values[is_atom], tally.counts[is_atom] / chains.size
    rest, top = chains[~np.isin(chains, atoms)], 1.0
    if rest.size > 1 and high > low:
        effective = np.fmin(effective_size((chains <= np.median(rest)).astype(float)), rest.size)
        x, heights = shapes.density(rest, low, high, float(effective), circular)
        _curve(ax, x, heights, ends[ends[:, 0] < ends[:, 1]])
        is_pole = heights.argmax() in (0, len(x) - 1)
        top = min(heights.max(), _TALLEST_POLE * heights.mean() if is_pole else np.inf) or 1.0
    if atoms.size:
        tips = top * shares / max(shares.max(), 1 - shares.sum())
        ax.vlines(atoms, 0, tips, color=style.ORANGE, lw=1.8, zorder=5, gid="atoms")
        ax.plot(atoms, tips, "o", color=style.ORANGE, ms=4.5, zorder=5)
        for k in np.argsort(-shares)[:_MOST_ATOMS_NAMED]:
            ax.annotate(
                f"{shares[k]:.1%}",
                (atoms[k], tips[k]),
                (5, 1),
                textcoords="offset points",
                size=8.5,
                color=style.ORANGE,
                **style.PLAIN,
            )
    ax.set(ylim=(0, 1.08 * top), yticks=[])
    ax.spines["left"].set_visible(False)


def _curve(ax: Axes, x: HostArray, heights: HostArray, ends: HostArray) -> None:
    ax.fill_between(x, heights, color=style.FAINT, lw=0)
    pieces = []
    for low, high in ends:
        along = np.r_[low, x[(x > low) & (x < high)], high]
        pieces.append(np.column_stack([np.r_[low, along, high], np.r_[0, np.interp(along, x, heights), 0]]))
    ax.add_collection(PolyCollection(pieces, facecolor=style.MID_BLUE, lw=0, gid="shade"))
    ax.plot(x, heights, color=style.BLUE, lw=1.3)


def _in_words(region: Region, most: int) -> str:
    pieces = [
        f"{low:.7g}" if low == high else f"[{rounded(low, (high - low) / 20)}, {rounded(high, (high - low) / 20)}]"
        for low, high in region.intervals
    ]
    return f"{style.percent(region.prob)} HPD: " + (
        ", ".join(pieces) if len(pieces) <= most else f"{len(pieces)} pieces"
    )


def _quarter_turns(count: int) -> str:
    multiple, over = (count, "/2") if count % 2 else (count // 2, "")
    return f"{'−' * (count < 0)}{abs(multiple) if abs(multiple) > 1 else ''}π{over}" if count else "0"
