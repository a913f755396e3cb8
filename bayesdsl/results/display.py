"""Results as text, and as HTML for a notebook, in which all text is escaped and kept from MathJax."""

import html
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import xarray as xr

from bayesdsl.results.draws import ByElement
from bayesdsl.results.records import Step

_MOST_ROWS = 40
_MOST_ELEMENTS = 6  # of each site in a fit's table


def with_problems(lines: Iterable[str], problems: Iterable[str]) -> str:
    """The `repr` of any result: its own lines, and then one for each problem."""
    return "\n".join([*lines, *(f"Problem: {problem}" for problem in problems)])


def card(lines: Sequence[str], table: pd.DataFrame | None = None, *, index: bool = True) -> str:
    """A heading, further lines, and a table."""
    heading, *rest = (html.escape(line) for line in lines)
    parts = [f"<p><strong>{heading}</strong></p>", *(f"<p>{line}</p>" for line in rest)]
    if table is not None:
        with pd.option_context("display.max_colwidth", None):
            parts.append(table.to_html(index=index, max_rows=_MOST_ROWS, border=0, float_format=_number, na_rep=""))
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def fit_html(draws: Any) -> str:
    """With a summary of the first few elements of each site, so that it is quick for any size."""
    observed = getattr(draws, "observed", {})
    names = [name for name in draws._summarised if name not in observed][:_MOST_ROWS]
    if not names:
        return card(repr(draws).splitlines())
    cut = {dim: slice(_MOST_ELEMENTS) for name in names for dim in draws[name].dims[2:]}
    table = replace(draws, dataset=draws.dataset[names].isel(cut)).summary()
    is_cut = len(names) < len(draws._summarised) or any(draws.dataset.sizes[dim] > _MOST_ELEMENTS for dim in cut)
    return card(repr(draws).splitlines() + (["The first elements; .summary() has all."] if is_cut else []), table)


def steps_table(steps: Sequence[Step]) -> pd.DataFrame:
    return pd.DataFrame(
        [(", ".join(step.sites), step.kernel, step.reason) for step in steps], columns=["sites", "step", "why"]
    )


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
