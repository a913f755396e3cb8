"""Results as text."""

import math

import pandas as pd
import xarray as xr

from bayesdsl.results.draws import ByElement


def rounded(value: float, resolution: float) -> str:
    """`value` to 4 significant digits, or to more where they are needed to show a change of `resolution`."""
    digits = 4
    if 0 < resolution < abs(value) < math.inf:
        digits = max(digits, math.floor(math.log10(abs(value))) - math.floor(math.log10(resolution)) + 1)
    return f"{value:.{min(digits, 17)}g}"


def element_frame(**columns: ByElement) -> pd.DataFrame:
    """One row an element, indexed by the site's coords."""
    return pd.DataFrame(
        {name: cells.to_series() if isinstance(cells, xr.DataArray) else [cells] for name, cells in columns.items()}
    )
