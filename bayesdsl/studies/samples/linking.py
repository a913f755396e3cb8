"""Whether a study is about the unknowns that the decision is about. One that is not would be worth 0 without a word."""

from typing import Any

import numpy as np

from bayesdsl.errors import ModelError
from bayesdsl.language.model import Model
from bayesdsl.language.statements import steps_of
from bayesdsl.results.posteriors import Posterior
from bayesdsl.sampling.prediction import Matched

_SHOWN = 5


def refuse_other_data(m: Model, fit: Any) -> None:
    seen = getattr(fit, "observed", {})
    for name, node in m.statements.observed.items():
        if name not in seen or not node.is_constant or not np.array_equal(seen[name], node.value, equal_nan=True):
            raise ModelError(
                f"The study has data for '{name}' that the fit has not seen. Bind the new rows alone, with None for "
                "each outcome."
            )


def link_to_the_decision(study: Matched, draws: Posterior, reads: list[str], *, may_add_levels: bool) -> None:
    """`reads` are the sites that the loss reads. Where it reads an element a row, the rows are the fitted ones."""
    statements = study.statements
    at_stake = {site for name in reads if name in statements.quantities for site in statements.quantities[name].reads}
    own = [name for name in study.unfitted if statements.factors[name].terms.reads == {name}]
    if own and reads and not at_stake:
        raise ModelError(
            f"The fit has no site '{own[0]}', and the study has none of {reads}, which the loss reads. So this is not "
            "the model that the fit was made from. Give the study's sites and deterministics the names that they have "
            "in the fit."
        )
    if may_add_levels:
        return
    by_row = [name for name in statements.sites if name in draws.names and name not in (*study.held, *study.outcomes)]
    alike = [name for name in by_row if draws[name].shape[1:] == statements.sites[name].shape]
    if alike and not at_stake.intersection(alike):
        raise ModelError(
            f"'{alike[0]}' has an element for each row, so it is unclear whether the study's rows are the fitted ones. "
            "To keep their draws, label the rows with bd.index and size it with dims=. For new rows, give "
            "new_levels='sample'."
        )
    for name in alike:
        study.held[name] = draws.along(name, statements.dims[name]).astype(statements.sites[name].variable.dtype)
    for name in sorted(at_stake.intersection(draws.names) - {*study.outcomes}):
        if name not in study.held:
            raise ModelError(
                f"The loss depends on '{name}', which has shape {draws[name].shape[1:]} in the fit and "
                f"{statements.sites[name].shape} in the study, so it is unclear which elements the study is about. "
                "Label the rows with bd.index and size it with dims=. If they are all new, give new_levels='sample'."
            )
        if name in study.known and (new := _new_levels(study, draws, name)):
            raise ModelError(
                f"The loss depends on '{name}', and the fit has never seen {new}. Check the spelling, or give "
                "new_levels='sample' to draw their effects from the hierarchy."
            )


def _new_levels(study: Matched, draws: Posterior, name: str) -> str:
    """In words. The further steps of a series are not new levels."""
    statements = study.statements
    if steps_of(name) in statements.factors:
        return ""
    for dim in statements.dims[name]:
        levels = statements.coords.get(dim)
        if levels is not None and (new := levels[~levels.isin(draws.coords.get(dim, levels))].tolist()):
            return f"{', '.join(map(repr, new[:_SHOWN]))} on the axis '{dim}'"
    return (
        f"some of its elements: it had shape {draws[name].shape[1:]}, and the study gives it {study.known[name].shape}"
    )
