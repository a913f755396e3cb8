"""Pictures of anyone's draws: `posterior`, `joint` and `trace`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from bayesdsl.decision.arguments import check_prob
from bayesdsl.decision.regions.joint import JointRegion, joint_hpd
from bayesdsl.decision.regions.reals import find_atoms
from bayesdsl.decision.regions.region import Region
from bayesdsl.decision.regions.tally import Tally
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.plot import style
from bayesdsl.plot.scalars import Names, Scalar, bin_edges, density, fair_share, is_whole, read_scalars, thinned, window
from bayesdsl.predictive.predict import bounds_of, existence_of, history_of
from bayesdsl.results.angles import TURN, wrap
from bayesdsl.results.diagnostics import diagnose, effective_size
from bayesdsl.results.display import rounded
from bayesdsl.results.draws import DrawArray, as_draws, read_draws, with_same_rows

_MOST_PANELS = 16
_MOST_BARS = 70
_MOST_ATOMS_NAMED = 6
_TALLEST_POLE = 15  # against the mean density

_MOST_POINTS = 4000
_MOST_FITTED = 100_000
_GRID = 110
_THIN = 0.9  # a correlation past which the grid must lean with the cloud

_MOST_ROWS = 10
_MOST_STEPS = 1000
_SINGLED_OUT = 3  # of many chains
_HEAVY = 8  # the whole range against that of the bulk


def posterior(
    draws: Any,
    prob: float = 0.95,
    *,
    names: Names = None,
    measure: Callable[[Any], Any] | None = None,
    circular: bool | None = None,
) -> Figure:
    """Plot the density of each scalar, with every piece of its HPD region shaded.

    Args:
        draws: The draws of one site; or a fit, an ArviZ object, a frame or a mapping of names to draws.
        prob: The probability of the region.
        names: The sites to show, or elements such as `"b[2]"`. By default, all.
        measure: The density of the measure that the region is smallest under, as in `bd.hpd`.
        circular: Whether the draws are angles, in radians. By default, those that a fit marks as angles are.

    Returns:
        A Matplotlib figure.

    Example:
        >>> figure = bd.plot.posterior({"rate": np.random.default_rng().gamma(3, size=1000)}, 0.9)
        >>> figure.axes[0].get_title("left")
        'rate'
    """
    scalars, note = fair_share(read_scalars(draws, names), _MOST_PANELS)
    count = len(scalars)
    columns = 2 if count == 4 else 3 if count <= 9 else 4
    figure, axes = style.panels(count, columns, (6.4, 3.4) if count == 1 else (3.2, 2.2))
    for ax, scalar in zip(axes, scalars, strict=True):
        _panel(ax, scalar, scalar.hpd(prob, measure=measure, circular=circular), is_alone=count == 1)
    style.footnote(figure, note)
    return figure


def _panel(ax: Axes, scalar: Scalar, region: Region, is_alone: bool) -> None:
    chains, ends = scalar.chains.astype(float), np.array(region.intervals, dtype=float)
    if region.origin is None:
        ax.locator_params(axis="x", nbins=8 if is_alone else 5)
        low, high = window(chains, (ends.min(), ends.max()))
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
    edges = bin_edges(low, high, _MOST_BARS, whole=True)
    shares = np.histogram(values, edges)[0] / len(values) / (edges[1] - edges[0])
    if edges[1] - edges[0] == 1:
        places = edges[:-1] + 0.5
        ax.bar(places, shares, 0.85, color=np.where(region.contains(places), style.MID_BLUE, style.FAINT))
        ax.set_xlim(edges[0] - 0.2, edges[-1] + 0.2)
    else:
        _curve(ax, np.repeat(edges, 2)[1:-1], np.repeat(shares, 2), np.array(region.intervals))
    style.whole_ticks(ax.xaxis)
    ax.yaxis.set_major_formatter(lambda share, _: style.percent(share))
    ax.set_ylim(0, 1.08 * shares.max())


def _reals(ax: Axes, chains: HostArray, ends: HostArray, low: float, high: float, circular: bool) -> None:
    tally = Tally.of(chains)
    is_atom = find_atoms(tally) if len(tally.values) > 1 else np.array([True])
    atoms, shares = tally.values[is_atom], tally.counts[is_atom] / chains.size
    rest, top = chains[~np.isin(chains, atoms)], 1.0
    if rest.size > 1 and high > low:
        effective = np.fmin(effective_size((chains <= np.median(rest)).astype(float)), rest.size)
        x, densities = density(rest, low, high, float(effective), circular)
        _curve(ax, x, densities, ends[ends[:, 0] < ends[:, 1]])
        is_pole = densities.argmax() in (0, len(x) - 1)
        top = min(densities.max(), _TALLEST_POLE * densities.mean() if is_pole else np.inf) or 1.0
    if atoms.size:
        tips = top * shares / max(shares.max(), 1 - shares.sum())
        ax.vlines(atoms, 0, tips, color=style.ORANGE, lw=1.8, zorder=5, gid="atoms")
        ax.plot(atoms, tips, "o", color=style.ORANGE, ms=4.5, zorder=5)
        backing = {"facecolor": "white", "alpha": 0.85, "lw": 0, "pad": 1}
        for k in np.argsort(-shares)[:_MOST_ATOMS_NAMED]:
            style.note(ax, f"{shares[k]:.1%}", (atoms[k], tips[k]), (5, 1), color=style.ORANGE, bbox=backing, zorder=6)
    ax.set(ylim=(0, 1.08 * top), yticks=[])
    ax.spines["left"].set_visible(False)


def _curve(ax: Axes, x: HostArray, densities: HostArray, ends: HostArray) -> None:
    ax.fill_between(x, densities, color=style.FAINT, lw=0)
    pieces = []
    for low, high in ends:
        along = np.r_[low, x[(x > low) & (x < high)], high]
        pieces.append(np.column_stack([np.r_[low, along, high], np.r_[0, np.interp(along, x, densities), 0]]))
    ax.add_collection(PolyCollection(pieces, facecolor=style.MID_BLUE, lw=0, gid="shade"))
    ax.plot(x, densities, color=style.BLUE, lw=1.3)


def _in_words(region: Region, most: int) -> str:
    def piece(low: float, high: float) -> str:
        decimals = 2 - math.floor(math.log10(high - low))
        return "[{}, {}]".format(*(rounded(round(end, decimals) + 0, (high - low) / 20) for end in (low, high)))

    pieces = [f"{low:.7g}" if low == high else piece(low, high) for low, high in region.intervals]
    shown = ", ".join(pieces) if len(pieces) <= most else f"{len(pieces)} pieces"
    return f"{style.percent(region.prob)} HPD: {shown}"


def _quarter_turns(count: int) -> str:
    multiple, over = (count, "/2") if count % 2 else (count // 2, "")
    return f"{'−' if count < 0 else ''}{abs(multiple) if abs(multiple) > 1 else ''}π{over}" if count else "0"


def joint(a: Any, b: Any, prob: float = 0.95) -> Figure:
    """Plot two scalars against each other, with the edge of their joint HPD region if they have one.

    Args:
        a: The draws of the scalar on the horizontal axis.
        b: The draws of the other, from the same run.
        prob: The probability of the region.

    Returns:
        A Matplotlib figure.

    Example:
        >>> a, noise = np.random.default_rng().normal(size=(2, 500))
        >>> bd.plot.joint(a, a + noise).axes[0].get_title("left")
        'Joint posterior'
    """
    prob, sites = check_prob(prob), [read_draws(each) for each in with_same_rows([a, b])]
    for site in sites:
        if np.prod(site.shape) != 1:
            raise ModelError(
                f"{site.title} have shape {site.shape}, but joint takes two scalars. Pick one element with .sel(...)."
            )
    if sites[0].count != sites[1].count:
        raise ModelError(
            f"a has {sites[0].count:,} draws and b has {sites[1].count:,}. They must be paired, from one fit."
        )
    points = np.column_stack([site.values.ravel() for site in sites]).astype(float)
    figure, (ax,) = style.panels(size=(5.4, 4.8))
    shown = thinned(points, _MOST_POINTS).copy()
    for column, axis in zip(shown.T, (ax.xaxis, ax.yaxis), strict=True):
        if is_whole(column):
            column += np.random.default_rng(int(axis is ax.xaxis)).uniform(-0.25, 0.25, len(column))
            style.whole_ticks(axis)
    size = 6 if len(shown) > 500 else 16
    ax.scatter(shown[:, 0], shown[:, 1], size, color=style.BLUE, alpha=0.3, lw=0, rasterized=True, gid="draws")
    limits = np.array([window(column, tuple(np.quantile(column, [0.01, 0.99]))) for column in shown.T])
    limits += 0.08 * np.diff(limits) * [-1, 1]
    remark = f"{len(shown):,} of {len(points):,} draws" if len(shown) < len(points) else f"{len(points):,} draws"
    fitted = thinned(points, _MOST_FITTED)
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


def _name(site: DrawArray, otherwise: str) -> str:
    """With the labels that `.sel` leaves behind."""
    notes = (*bounds_of(str(site.name)), existence_of(str(site.name)), history_of(str(site.name)))
    labels = ",".join(str(coord.values.ravel()[0]) for key, coord in site.coords.items() if key not in notes)
    return f"{site.name or otherwise}{f'[{labels}]' if labels else ''}"


def _edge(ax: Axes, region: JointRegion, points: HostArray, limits: HostArray) -> None:
    x, y = points[((points >= limits[:, 0]) & (points <= limits[:, 1])).all(axis=1)].T
    slope = np.cov(x, y)[0, 1] / x.var(ddof=1) if abs(np.corrcoef(x, y)[0, 1]) > _THIN else 0.0
    across, along = np.meshgrid(_steps(x), _steps(y - slope * x))
    along = along + slope * across
    ratio = region.density(np.stack([across, along], axis=-1)) / region.level
    log_ratio = np.log(np.clip(ratio, 1e-3, 1e3))
    ax.contourf(across, along, log_ratio, [0, np.inf], colors=[style.PALE_BLUE], alpha=0.6, zorder=0)
    ax.contour(across, along, log_ratio, [0], colors=[style.ORANGE], linewidths=1.5).set_gid("hpd")


def _steps(values: HostArray) -> HostArray:
    """Even steps to cover the range, and quantiles to resolve what is narrow."""
    margin = 0.1 * np.ptp(values)
    even = np.linspace(values.min() - margin, values.max() + margin, _GRID)
    return np.union1d(even, np.quantile(values, np.linspace(0, 1, _GRID)))


def trace(fit: Any, names: Names = None) -> Figure:
    """Plot the chains of each scalar beside their histograms, with R-hat and the ESS.

    More than 8 chains are drawn as bands across all of them, with the lowest, the middle and the highest on top.

    Args:
        fit: The draws of one site; or a fit, an ArviZ object, a frame or a mapping of names to draws.
        names: The sites to show, or elements such as `"b[2]"`. By default, all.

    Returns:
        A Matplotlib figure.

    Example:
        >>> chains = bd.as_draws(np.random.default_rng().normal(size=(4, 200)), chains=True)
        >>> len(bd.plot.trace({"mu": chains}).axes[0].lines)
        4
    """
    scalars, note = fair_share(read_scalars(fit, names), _MOST_ROWS)
    figure, axes = style.panels(
        2 * len(scalars), 2, (4.5, 1.55 if len(scalars) > 2 else 2.3), width_ratios=[6, 1], sharey="row"
    )
    for scalar, path, side in zip(scalars, axes[::2], axes[1::2], strict=True):
        chains = scalar.on_a_line.chains.astype(float)
        style.title(path, scalar.name, _diagnostics_in_words(chains), 70)
        _paths(path, chains)
        _histograms(side, chains)
    style.name_axes(axes[-2], "draw")
    if max(len(scalar.chains) for scalar in scalars) > len(style.SERIES):
        note = f"Bands: all, 90% and 50% of the chains. Lines: those with the lowest, middle and highest mean.\n{note}"
    style.footnote(figure, note.strip())
    return figure


def _diagnostics_in_words(chains: HostArray) -> str:
    found, (count, length) = diagnose(chains), chains.shape
    size = f"{count:,} chain{'s' if count > 1 else ''} of {length:,}"
    figures = {"R-hat {:.3f}": float(found.r_hat), "bulk ESS {:,.0f}": float(found.ess_bulk)}
    return "  ·  ".join([size, *(form.format(value) for form, value in figures.items() if not math.isnan(value))])


def _paths(ax: Axes, chains: HostArray) -> None:
    low, high = window(chains)
    if np.ptp(chains) > _HEAVY * (high - low):
        _compress_tails(ax, chains)
    elif is_whole(chains):
        style.whole_ticks(ax.yaxis)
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
    style.whole_ticks(ax.xaxis)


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
        edges = bin_edges(chains.min(), chains.max(), 30, is_whole(chains))
    else:
        low, high = scale.transform(np.array([chains.min(), chains.max()])).tolist()
        edges = scale.inverted().transform(np.linspace(low, high, 31))
    for chain, colour in zip([chains] if len(chains) > len(style.SERIES) else chains, style.SERIES, strict=False):
        ax.stairs(np.histogram(chain, edges)[0], edges, orientation="horizontal", color=colour, lw=1, alpha=0.85)
    ax.set_xticks([])
    ax.tick_params(axis="y", which="both", length=0)
    ax.spines["bottom"].set_visible(False)
