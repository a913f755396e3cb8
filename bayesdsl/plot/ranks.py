"""The ranks of simulation-based calibration."""

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from bayesdsl.errors import ModelError
from bayesdsl.plot import style
from bayesdsl.studies.calibration import RANKED_DRAWS, Calibration

_MOST_PANELS = 12
_MOST_LINES = 40


def calibration(result: Calibration) -> Figure:
    """For each site, how far the distribution of its ranks strays from the uniform; a line for each element."""
    if not isinstance(result, Calibration):
        raise ModelError(f"This picture takes the result of bd.calibrate, and got a {type(result).__name__}.")
    names = sorted(result.ranks, key=result.p_values.__getitem__)[:_MOST_PANELS]
    figure, axes = style.panels(len(names), 3, (3.6, 2.6), sharex=True, sharey=True)
    shares = np.linspace(0, 1, RANKED_DRAWS + 2)
    for ax, name in zip(axes, names, strict=True):
        ranks = result.ranks[name].to_numpy().reshape(len(result.ranks[name]), -1)
        below = np.array([np.searchsorted(each, np.arange(RANKED_DRAWS + 2)) for each in np.sort(ranks.T)]) / len(ranks)
        gaps = (below - shares)[np.argsort(-np.abs(below - shares).max(axis=1))[:_MOST_LINES]]
        low, high = (end / len(ranks) - shares for end in stats.binom.interval(0.99, len(ranks), shares))
        ax.fill_between(shares, low, high, color=style.PALE_BLUE, lw=0, label="99% at each rank, if calibrated")
        ax.plot(shares, gaps.T, color=style.BLUE, lw=1.2 if len(gaps) == 1 else 0.6)
        style.title(ax, name, f"p = {result.p_values[name]:.2g}")
        style.name_axes(ax, "rank of the truth", "excess share below" if ax is axes[0] else "")
    style.legend(figure)
    return figure
