"""Where an outcome departs from its model."""

import numpy as np
from matplotlib.figure import Figure

from bayesdsl.comparison.goodness import GoodnessOfFit
from bayesdsl.errors import ModelError
from bayesdsl.plot import style


def goodness_of_fit(result: GoodnessOfFit) -> Figure:
    """The density of the data over the model's, along the model's cdf. A right model stays near 1."""
    if not isinstance(result, GoodnessOfFit):
        raise ModelError(f"This picture takes the result of bd.goodness_of_fit, and got a {type(result).__name__}.")
    figure, (ax,) = style.panels()
    band, values = result.departure, result.cdf_values
    edges = np.linspace(0, 1, 1 + int(np.clip(np.sqrt(len(values)), 4, 25)))
    ax.fill_between(band.index, band["low"], band["high"], color=style.PALE_BLUE, lw=0, label="95% band")
    ax.plot(band.index, band["mean"], color=style.BLUE, label="smooth departure")
    ax.stairs(np.histogram(values, edges, density=True)[0], edges, baseline=None, color=style.INK, lw=1, label="data")
    ax.axhline(1, color=style.ORANGE, lw=1, ls="--", label="model")
    ax.set(xlim=(0, 1), ylim=(0, None))
    style.title(ax, result.site, f"Bayes factor for the model: {result.value:.3g}")
    style.name_axes(ax, "the model's cdf", "density relative to the model")
    style.legend(figure)
    return figure
