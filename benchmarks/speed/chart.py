"""The results as a chart: a row for each model, and a mark for each engine."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.speed.cases import OURS, TITLES
from benchmarks.speed.comparison import Comparison
from benchmarks.speed.report import figure

# Okabe and Ito's colours, with shapes that also tell the engines apart in grey.
_MARKS = {
    OURS: {"color": "#D55E00", "marker": "o", "s": 70, "zorder": 4},
    "numpyro": {"color": "#0072B2", "marker": "s", "s": 32, "zorder": 3},
    "nutpie": {"color": "#009E73", "marker": "D", "s": 28, "zorder": 3},
    "pymc": {"color": "#CC79A7", "marker": "^", "s": 40, "zorder": 3},
    "jags": {"color": "#666666", "marker": "v", "s": 40, "zorder": 3},
}


def save_chart(comparisons: list[Comparison], path: Path) -> None:
    chart = Figure(figsize=(9, 1.5 + 0.33 * len(comparisons)), layout="constrained")
    axes = chart.subplots()
    axes.set(xscale="log", xlabel="Effective draws a second on one core (least over all stored scalars)")
    _mark_rates(axes, comparisons)
    _label_rows(axes, comparisons)
    axes.grid(axis="x", color="0.9")
    axes.spines[["top", "right", "left"]].set_visible(False)
    if any(each.speeds for each in comparisons):
        chart.legend(loc="outside upper center", ncols=len(_MARKS) + 1, frameon=False)
    chart.savefig(path, dpi=150)


def _mark_rates(axes: Axes, comparisons: list[Comparison]) -> None:
    for engine, style in _MARKS.items():
        if rates := {row: each.speeds[engine].rate for row, each in enumerate(comparisons) if engine in each.speeds}:
            axes.scatter(list(rates.values()), list(rates), label=TITLES[engine], **style)
    targets = {}
    for row, each in enumerate(comparisons):
        if each.ratio is not None:
            best = each.speeds[each.best_peer].rate
            axes.hlines(row, best, each.speeds[OURS].rate, color="0.75", zorder=2)
            if each.target is not None:
                targets[row] = each.target * best
    if targets:
        axes.scatter(list(targets.values()), list(targets), label="target", color="black", marker="|", s=160, zorder=2)


def _label_rows(axes: Axes, comparisons: list[Comparison]) -> None:
    rows = range(len(comparisons))
    axes.set_yticks(rows, [each.model for each in comparisons])
    axes.set_ylim(len(comparisons) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    ratios = axes.secondary_yaxis("right")
    ratios.set_yticks(rows, ["" if each.ratio is None else f"{figure(each.ratio)}×" for each in comparisons])
    ratios.set_ylabel("Ratio to the best peer" if len(comparisons) > 3 else "Ratio")
    ratios.tick_params(length=0)
    ratios.spines["right"].set_visible(False)
