"""How a model's arguments differ from those that were fitted, as far as digests can tell."""

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from bayesdsl.errors import ModelError
from bayesdsl.language.binding import digest, is_rows, length_of
from bayesdsl.language.frames import ColumnOrder
from bayesdsl.language.model import Model
from bayesdsl.language.trials import is_same_model, statements_with


@dataclass(frozen=True)
class Changes:
    names: list[str]
    by_level: dict[str, list[str]]
    """For each labelled axis, the changed arrays that have an element for each level, now as then."""
    appended: set[str]
    """The changed arrays that begin with the fitted rows."""
    once_by_row: set[str]
    """Those by level that are as long as the labels were, and so may be by row too."""

    @classmethod
    def of(
        cls, m: Model, before: Mapping[str, str], fitted_levels: Mapping[str, pd.Index], *, is_fitted: bool
    ) -> "Changes":
        leaves, passed = m.body.arguments.leaves, m.body.arguments.passed.leaves
        # Older fits have no digests of outer data, which then count as unchanged. The very same graph does not show
        # that the data are the same: `x - x.mean()` gives it for `x + 1` too.
        names = [
            name
            for name, leaf in leaves.items()
            if leaf is not None
            and (before[name] != digest(leaf) if name in before else name in passed and not is_fitted)
        ]
        for name in [name for name in names if isinstance(leaves[name], ColumnOrder)]:
            names.remove(name)
            if name in before:
                _refuse_if_a_matrix(m, name, leaves[name])
        lengths = {name: int(before.get(length_of(name), -1)) for name in names if is_rows(leaves[name])}
        by_level = {
            dim: [
                name
                for name, length in lengths.items()
                if (length, len(leaves[name])) == (len(fitted_levels[dim]), len(levels))
            ]
            for dim, levels in m.statements.coords.items()
            if dim in fitted_levels
        }
        appended = {
            name for name, length in lengths.items() if length >= 0 and digest(leaves[name][:length]) == before[name]
        }
        longest = max(lengths.values(), default=0)
        return cls(names, by_level, appended, {name for name, length in lengths.items() if length == longest})


def _refuse_if_a_matrix(m: Model, name: str, order: ColumnOrder) -> None:
    if not is_same_model(m.statements, statements_with(m.body, name, ColumnOrder(order.keys[1:] + order.keys[:1]))):
        raise ModelError(
            f"{name} is {list(order.keys)}, which is not what was fitted, and the model uses the frame as a matrix. "
            "Pass the fitted columns, in the same order."
        )
