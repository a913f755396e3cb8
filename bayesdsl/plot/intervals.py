"""`forest`: a credible interval for each scalar, in a row with its label."""

import math
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bayesdsl.decision.arguments import check_prob
from bayesdsl.decision.intervals import interval
from bayesdsl.errors import ModelError, quoted
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.plot import style
from bayesdsl.plot.scalars import Names, Scalar, read_scalars
from bayesdsl.results.display import rounded
from bayesdsl.results.draws import as_draws

_Pieces = tuple[tuple[float, float], ...]

_KINDS = {"hpd": "HPD region", "equal-tailed": "equal-tailed interval", "shortest": "shortest interval"}
_ROOMY_ROWS = 40
_ONE_COLUMN = 60
_LONGEST_COLUMN = 100
_MOST_LABELLED = 500
_LABELS_OF_A_CROWD = 40


def forest(
    draws: Any,
    prob: float = 0.95,
    *,
    names: Names = None,
    sort: bool = False,
    kind: Literal["hpd", "equal-tailed", "shortest"] | None = None,
    log: bool = False,
) -> Figure:
    """Plot the median and a credible interval of each element, in a row with its label.

    Args:
        draws: The draws of one site; or a fit, an ArviZ object, a data frame or a mapping of names to draws.
        prob: The probability of each interval.
        names: The sites to show, or elements such as `"b[2]"`. By default, all are shown.
        sort: Whether to order the rows by their medians, the largest first.
        kind: `"hpd"` shows each piece of `bd.hpd`, and the others are those of `bd.interval`. The default is `"hpd"`,
            or `"equal-tailed"` on a log axis and for more than 500 rows.
        log: Whether the axis is logarithmic, with a line at 1. Use it for odds ratios, hazard ratios and the like.

    Returns:
        A Matplotlib figure.

    Example:
        >>> noise = np.random.default_rng().normal(size=500)
        >>> figure = bd.plot.forest({"low": np.exp(noise), "high": np.exp(noise + 5)}, sort=True, log=True)
        >>> [label.get_text() for label in figure.axes[0].get_yticklabels()]
        ['high', 'low']
    """
    prob, scalars = check_prob(prob), [each.on_a_line for each in read_scalars(draws, names)]
    kind = kind or ("equal-tailed" if log or len(scalars) > _MOST_LABELLED else "hpd")
    if not isinstance(kind, str) or kind not in _KINDS:
        raise ModelError(f"kind must be one of {quoted(_KINDS)}, but it is {kind!r}.")
    if log and (signed := [each.name for each in scalars if each.chains.min() <= 0]):
        raise ModelError(
            f"A log axis needs positive draws, but some draws of {quoted(signed, 4)} are zero or negative. If they "
            "are log ratios, pass np.exp of them. Otherwise choose the positive sites with names=."
        )
    medians = np.array([np.median(each.chains.astype(float)) for each in scalars])
    if sort:
        order = np.argsort(-medians, kind="stable")
        scalars, medians = [scalars[k] for k in order], medians[order]
    sites = {each.site for each in scalars}
    labels = [", ".join(each.labels) if len(sites) == 1 and each.labels else each.name for each in scalars]
    pieces = [_pieces(each, prob, kind) for each in scalars]
    figure, axes = (_crowd if len(scalars) > _MOST_LABELLED else _columns)(labels, medians, pieces)
    if len(scalars) <= _ONE_COLUMN:
        for row, words in enumerate(_in_words([each.site for each in scalars], medians, pieces)):
            look: dict[str, Any] = {"va": "center", "size": 8.5 if len(scalars) <= _ROOMY_ROWS else 6.5}
            style.note(axes[0], words, (1, row), (8, 0), xycoords=("axes fraction", "data"), **look)
    low, high = np.min([*map(np.min, pieces), *medians]), np.max([*map(np.max, pieces), *medians])
    for ax in axes:
        if log or low < 0 < high:
            ax.axvline(int(log), color=style.GREY, lw=0.8, zorder=1, gid="no effect")
        if log:
            style.log_axis(ax, min(low, 1), max(high, 1))
    count = f" of {len(scalars):,}" if len(scalars) > _ROOMY_ROWS else ""
    remark = f"median and {style.percent(prob)} {_KINDS[kind]}{count}"
    style.title(axes[0], sites.pop() if len(sites) == 1 else "Posterior", remark)
    return figure


def _pieces(scalar: Scalar, prob: float, kind: Any) -> _Pieces:
    if kind == "hpd":
        return scalar.hpd(prob).intervals
    if kind == "shortest":
        low, high = interval(as_draws(scalar.chains, chains=True), prob, kind)
    else:  # `interval` would spend most of its time on Monte Carlo errors
        low, high = np.quantile(scalar.chains.astype(float), [(1 - prob) / 2, (1 + prob) / 2])
    return ((float(low), float(high)),)


def _columns(labels: list[str], medians: HostArray, pieces: list[_Pieces]) -> tuple[Figure, list[Axes]]:
    columns = 1 if len(labels) <= _ONE_COLUMN else max(2, math.ceil(len(labels) / _LONGEST_COLUMN))
    length = math.ceil(len(labels) / columns)
    pitch, text = (0.26, 9.0) if length <= _ROOMY_ROWS else (0.135, 7.0)
    width = (6.4 if columns == 1 else 2.5) + text / 125 * max(len(style.short(label)) for label in labels)
    figure, axes = style.panels(columns, columns, (width, 0.8 + pitch * length), sharex=True)
    for ax, start in zip(axes, range(0, len(labels), length), strict=True):
        own, weight = slice(start, start + length), text / 9
        rows, lows, highs = _segments(pieces[own])
        ax.hlines(rows, lows, highs, color=style.MID_BLUE, lw=3.5 * weight, gid="hpd")
        ax.plot(lows[lows == highs], rows[lows == highs], "s", color=style.MID_BLUE, ms=6 * weight, gid="atoms")
        ax.plot(medians[own], np.arange(len(medians[own])), "o", color=style.BLUE, ms=4.5 * weight, gid="medians")
        style.name_rows(ax, range(len(labels[own])), labels[own], text)
        ax.set_ylim(length - 0.4, -0.6)
    return figure, axes


def _segments(pieces: list[_Pieces]) -> HostArray:
    """The rows, the lower ends and the upper ends."""
    return np.array([(row, *piece) for row, own in enumerate(pieces) for piece in own], float).T


def _in_words(sites: list[str], medians: HostArray, pieces: list[_Pieces]) -> list[str]:
    """With the digits that each interval calls for, and the same number in all rows of a site if that will do."""
    table = np.array([(median, own[0][0], own[-1][1]) for median, own in zip(medians, pieces, strict=True)], float)
    distances = np.abs(table[:, 1:] - table[:, :1])
    reach = np.where(distances > 0, distances, np.inf).min(axis=1)
    reach = np.where(reach < np.inf, reach, np.abs(medians) + (medians == 0))
    needed = np.where((table % 1 == 0).all(axis=1), 0, np.maximum(1 - np.floor(np.log10(reach / 2)), 0))
    usual = np.floor(pd.Series(needed).groupby(np.array(sites)).transform("median").to_numpy())
    decimals = np.where(np.abs(needed - usual) <= 1, usual, needed).astype(int)

    def spelt(row: int, number: float) -> str:
        if np.ptp(table[row]) > 30 * reach[row]:  # the ends are of different orders of magnitude
            return f"{float(f'{number:.3g}'):,g}"
        is_plain = decimals[row] <= 6 and abs(number) < 1e9
        return f"{number:,.{decimals[row]}f}" if is_plain else rounded(number, reach[row] / 10)

    words = []
    for row, own in enumerate(pieces):
        median, low, high = (spelt(row, number).replace("-", "−") for number in table[row])
        words.append(f"{median}  [{low}, {high}]" if len(own) == 1 else f"{median}  in {len(own)} pieces")
    return words


def _crowd(labels: list[str], medians: HostArray, pieces: list[_Pieces]) -> tuple[Figure, list[Axes]]:
    figure, (ax,) = style.panels(size=(7.5, 7.5))
    ax.hlines(*_segments(pieces), color=style.MID_BLUE, lw=0.4, rasterized=True, gid="intervals")
    ax.plot(medians, np.arange(len(labels)), ".", color=style.BLUE, ms=1.5, rasterized=True, gid="medians")
    named = np.linspace(0, len(labels) - 1, _LABELS_OF_A_CROWD).astype(int)
    style.name_rows(ax, named, [labels[k] for k in named], 7.5)
    ax.tick_params(axis="y", length=3)
    ax.set_ylim(1.01 * len(labels), -0.01 * len(labels))
    return figure, [ax]
