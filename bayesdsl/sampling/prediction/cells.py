"""What a predictive check must know of an outcome's cells, as coordinates that stay with its predictions."""

from collections.abc import Iterable

import numpy as np

from bayesdsl.language.statements import Statements, steps_of
from bayesdsl.numerics.arrays import HostArray


def bounds_of(outcome: str) -> tuple[str, str]:
    return f"{outcome} (censored from)", f"{outcome} (censored to)"


def existence_of(outcome: str) -> str:
    return f"{outcome} (exists)"


def cell_coords(statements: Statements, outcomes: Iterable[str]) -> dict[str, tuple[tuple[str, ...], HostArray]]:
    coords: dict[str, tuple[tuple[str, ...], HostArray]] = {}
    for name in outcomes:
        dims, factor = statements.dims[name], statements.factors[name]
        shape = statements.quantities[name].shape
        if name in statements.limits and statements.limits[name].shape[1:] == shape:  # a scan adds an axis
            coords |= {key: (dims, end) for key, end in zip(bounds_of(name), statements.limits[name], strict=True)}
        # A real number that does not exist is NaN, but a count is 0.
        if factor.is_discrete and factor.mask.is_constant and steps_of(name) not in statements.factors:
            mask = np.broadcast_to(np.transpose(factor.mask.value), shape[::-1]).T
            if not (exists := mask | statements.imputed.get(name, False)).all():
                coords[existence_of(name)] = dims, exists
    return coords
