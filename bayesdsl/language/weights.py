"""Frequency weights: how they reach a statement, and which ones cannot mean that many identical rows."""

from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro.primitives import Messenger

from bayesdsl.errors import ModelError
from bayesdsl.graph.jacobian import sparsity
from bayesdsl.language.checks import rows_in_words
from bayesdsl.language.data import is_traced
from bayesdsl.language.statements import Factor, Site, Statements, steps_of
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.sparse import row_of_entries


def scale_and_mask(weights: Array, exists: Array | None) -> tuple[Array, Array | None]:
    """A row of weight 0 does not exist, and so may hold anything."""
    if is_traced(weights) or not weights.all():
        exists = weights != 0 if exists is None else exists & (weights != 0)
    return weights if exists is None else jnp.where(exists, weights, 1), exists


class Scaled(Messenger):  # type: ignore[misc]
    """As NumPyro's `scale`, whose own check of the weights would not say which rows are wrong."""

    def __init__(self, scale: Array | None) -> None:
        super().__init__()
        self._scale = scale

    def process_message(self, message: dict[str, Any]) -> None:
        if self._scale is not None and message["type"] == "sample" and message["is_observed"]:
            message["scale"] = self._scale


def check_weights(statements: Statements, counted: Collection[str]) -> None:
    """`counted` are the outcomes with `weights=`. NumPyro's `scale` may also stand for a power of the likelihood."""
    for name, factor in statements.factors.items():
        if not factor.weight.is_constant or factor.weight.equals(1):
            continue
        weight = factor.weight.value
        for bad, what in ((weight < 0, "negative"), (~np.isfinite(weight), "NaN or infinite")):
            if bad.any():
                raise ModelError(
                    f"The weights of '{name}' are {what} in {rows_in_words(bad)}, at {factor.line}. A weight is the "
                    "number of times that its row counts, so it must be finite and at least 0."
                )
        if name in counted and not (weight % 1).any():
            _refuse_copies_of_gaps(statements, factor)
            _refuse_copies_of_latents(statements, factor)


def _refuse_copies_of_gaps(statements: Statements, factor: Factor) -> None:
    """The copies would share the imputed cells, and so would count them as if they had been seen."""
    if not statements.scores_imputed_cells(name := factor.name):
        return
    cells, steps = statements.imputed[name], statements.factors.get(steps_of(name))
    has_gap = (cells if steps is None else cells.any(axis=steps.time_axis)).reshape(*factor.shape, -1).any(-1)
    if (bad := has_gap & (factor.weight.value > 1)).any():
        raise ModelError(
            f"'{name}' is partly missing in {rows_in_words(bad)}, where its weight is above 1, at {factor.line}. Each "
            "copy needs imputed cells of its own: write those rows out with weight 1."
        )


def _refuse_copies_of_latents(statements: Statements, factor: Factor) -> None:
    """Rows that are written out would each have their own, and the copies would share one."""
    for name in sorted(factor.terms.reads & statements.dims.keys()):
        site = statements.sites[name]
        is_latent = site.support.is_discrete or bool(statements.factors[name].terms.reads - {name})
        if is_latent and _is_by_row(site, factor) and statements.dims[name][0] not in statements.axes:
            raise ModelError(
                f"'{factor.name}' has frequency weights, and '{name}' has an unknown for each of its rows, at "
                f"{factor.line}. The copies of a row would all share that unknown. If each copy should have its own, "
                f"write the rows out with np.repeat, or use a distribution that integrates '{name}' out, such as a "
                "mixture. If they should share it, label the rows with bd.index, and declare it with dims=."
            )


def _is_by_row(site: Site, factor: Factor) -> bool:
    if site.size == 1 or site.shape[:1] != factor.shape[:1]:
        return False
    reads, rows = sparsity(factor.terms, {site.name: site.size}), site.shape[0]
    return reads is not None and np.array_equal(
        row_of_entries(reads) // (factor.terms.size // rows), reads.indices // (site.size // rows)
    )
