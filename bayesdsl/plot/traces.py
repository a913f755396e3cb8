"""`trace`: the path of each chain, beside where it spent its time."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bayesdsl.numerics.arrays import HostArray
from bayesdsl.plot import shapes, style
from bayesdsl.plot.scalars import Names, fair_share, read_scalars
from bayesdsl.results.diagnostics import diagnose

_MOST_ROWS = 10
_MOST_STEPS = 1000
_SINGLED_OUT = 3  # of many chains
_HEAVY = 8  # the whole range against that of the bulk


def trace(fit: Any, names: Names = None) -> Figure:
    """The chains of each scalar. `names` picks sites, or elements such as "b[2]".

    More than 8 chains are drawn as bands across all of them, with the lowest, the middle and the highest on top.
    """
    scalars, note = fair_share(read_scalars(fit, names), _MOST_ROWS)
    figure, axes = style.panels(
        2 * len(scalars), 2, (4.5, 1.55 if len(scalars) > 2 else 2.3), width_ratios=[6, 1], sharey="row"
    )
    for scalar, path, side in zip(scalars, axes[::2], axes[1::2], strict=True):
        chains = scalar.chains.astype(float)
        style.title(path, scalar.name, _in_words(chains), 70)
        _paths(path, chains)
        _histograms(side, chains)
    style.name_axes(axes[-2], "draw")
    if max(len(scalar.chains) for scalar in scalars) > len(style.SERIES):
        note = f"Bands: all, 90% and 50% of the chains. Lines: those with the lowest, middle and highest mean.\n{note}"
    style.footnote(figure, note.strip())
    return figure


def _in_words(chains: HostArray) -> str:
    found, (count, length) = diagnose(chains), chains.shape
    size = f"{count:,} chain{'s' * (count > 1)} of {length:,}"
    figures = {"R-hat {:.3f}": float(found.r_hat), "bulk ESS {:,.0f}": float(found.ess_bulk)}
    return "  ·  ".join([size, *(form.format(value) for form, value in figures.items() if not math.isnan(value))])


def _paths(ax: Axes, chains: HostArray) -> None:
    low, high = shapes.window(chains)
    if np.ptp(chains) > _HEAVY * (high - low):
        _compress_tails(ax, chains)
    elif shapes.is_whole(chains):
        ax.yaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    is_many, length = len(chains) > len(style.SERIES), chains.shape[1]
    starts = np.arange(0, length, math.ceil(length / _MOST_STEPS))
    if is_many:
        bands = np.quantile(chains, [[0, 1], [0.05, 0.95], [0.25, 0.75]], axis=0)
        for (lows, highs), colour in zip(bands, (style.FAINT, style.PALE_BLUE, style.MID_BLUE), strict=True):
            ax.fill_between(starts, np.minimum.reduceat(lows, starts), np.maximum.reduceat(highs, starts), color=colour)
        chains = chains[np.argsort(chains.mean(axis=1))[np.linspace(0, len(chains) - 1, _SINGLED_OUT).astype(int)]]
    for chain, colour in zip(chains, style.SERIES, strict=False):
        steps = np.arange(length) if length <= 2 * _MOST_STEPS else _extremes(chain, starts)
        width, alpha = (1.1, 0.9) if length <= 200 else (0.5, 0.65)
        ax.plot(steps, chain[steps], color=colour, lw=width, alpha=alpha, marker="." if length < 20 else "")
    ax.margins(x=0.005)
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))


def _compress_tails(ax: Axes, chains: HostArray) -> None:
    """A logarithmic scale; for draws that reach 0, one that turns linear there."""
    if chains.min() > 0:
        ax.set_yscale("log")
        return
    width = 3 * float(np.median(np.abs(chains[chains != 0])))
    ax.set_yscale("asinh", linear_width=width)
    first, top = math.ceil(math.log10(2 * width)), math.floor(math.log10(np.abs(chains).max()))
    powers = 10.0 ** np.arange(top, first - 1, -max(1, math.ceil((top - first + 1) / 2)))
    ticks = [tick for tick in (*-powers, 0, *powers) if chains.min() <= tick <= chains.max()]
    ax.set_yticks(ticks, [f"{tick:g}" for tick in ticks])
    ax.minorticks_off()


def _extremes(chain: HostArray, starts: HostArray) -> HostArray:
    """The lowest and highest step of each stretch: thinning would hide the excursions that one looks for."""
    stretches = zip(starts, np.split(chain, starts[1:]), strict=True)
    return np.unique([(start + each.argmin(), start + each.argmax()) for start, each in stretches])


def _histograms(ax: Axes, chains: HostArray) -> None:
    scale = ax.yaxis.get_transform()
    if ax.get_yscale() == "linear":
        edges = shapes.bin_edges(chains.min(), chains.max(), 30, shapes.is_whole(chains))
    else:
        low, high = scale.transform(np.array([chains.min(), chains.max()])).tolist()
        edges = scale.inverted().transform(np.linspace(low, high, 31))
    for chain, colour in zip([chains] if len(chains) > len(style.SERIES) else chains, style.SERIES, strict=False):
        ax.stairs(np.histogram(chain, edges)[0], edges, orientation="horizontal", color=colour, lw=1, alpha=0.85)
    ax.set_xticks([])
    ax.tick_params(axis="y", which="both", length=0)
    ax.spines["bottom"].set_visible(False)
