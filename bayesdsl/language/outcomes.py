"""The data of `observe` as numbers. Ordered categories become their positions, counting from 0."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd

from bayesdsl.dist.scoring import is_discrete, unwrap
from bayesdsl.dist.supports import ends_of, is_known, support_of
from bayesdsl.errors import ModelError
from bayesdsl.language.axes import Axes
from bayesdsl.language.columns import to_array, to_column
from bayesdsl.language.data import Data, is_traced
from bayesdsl.language.labels import Labels
from bayesdsl.numerics.arrays import Array


def categories_of(outcome: str) -> str:
    """The name of the axis that holds the labels of an ordered outcome."""
    return f"{outcome} (categories)"


def as_outcome(name: str, value: Any, d: Any, axes: Axes) -> Array:
    if is_traced(value):
        return jnp.asarray(value)
    if hasattr(value, "columns") and np.shape(value) == (*d.batch_shape, 1) and len(d.shape()) == 1:
        value = np.asarray(value)[:, 0]  # the left side of a formula
    column = value if isinstance(value, Data) else to_column(value)
    is_text = isinstance(column, Labels)
    levels = getattr(column, "levels", None) if getattr(column, "is_ordered", False) else None
    # Categories that are numbers, such as ratings of 1 to 5, stay numbers unless there is one for each class.
    if levels is None or not (is_text or (len(levels) == _count_of_classes(d) and _is_unchanged(column, levels))):
        return value if isinstance(value, Data) and not is_text else to_array(name, value).view(Data)
    if not is_discrete(d):
        raise ModelError(
            f"'{name}' holds ordered categories, but its distribution is continuous. Use dist.OrderedLogistic or "
            "dist.Categorical, or convert the categories to numbers."
        )
    if (count := _count_of_classes(d)) not in (None, len(levels)):
        raise ModelError(
            f"'{name}' has {len(levels)} ordered categories, {levels[:8]}, but its distribution has {count} possible "
            "values. An ordinal model needs one cutpoint fewer than it has categories. If a category does not occur "
            "in these rows, list it among the column's categories all the same."
        )
    places = pd.Index(levels).get_indexer(np.asarray(column).ravel()).reshape(column.shape)
    codes = axes.define(categories_of(name), levels)[places]
    return to_array(name, np.ma.masked_where(places < 0, codes)).view(Data)


def _is_unchanged(column: Array, levels: list[Any]) -> bool:
    """Arithmetic in place leaves a column its categories."""
    return bool(np.isin(np.asarray(column)[~pd.isna(np.asarray(column))], levels).all())


def _count_of_classes(d: Any) -> int | None:
    """K, if the distribution's values are 0 to K - 1."""
    support = support_of(unwrap(d).base)
    low, high = ends_of(support)
    if low is None or high is None or not (is_known(low) and is_known(high) and support.is_discrete):
        return None
    return None if np.any(low) or np.ptp(np.asarray(high)) else int(np.max(high)) + 1
