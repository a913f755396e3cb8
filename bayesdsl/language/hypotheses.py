"""Which point and interval hypotheses `fix` and `restrict` can make of a prior, and the edits that make them."""

import dataclasses
from collections.abc import Collection
from typing import Any

import numpy as np
import numpyro.distributions as nd

from bayesdsl.errors import ModelError, quoted
from bayesdsl.language.elements import Element, ElementEdit
from bayesdsl.language.running import Body
from bayesdsl.language.statements import Statements, steps_of
from bayesdsl.numerics.arrays import HostArray

_SYMMETRIC = (
    nd.Normal, nd.StudentT, nd.Cauchy, nd.Laplace, nd.Logistic, nd.MultivariateNormal, nd.LowRankMultivariateNormal,
    nd.MultivariateStudentT, nd.ZeroSumNormal,
)  # fmt: skip


def without_element_edits(body: Body, sites: Collection[str]) -> Body:
    edits = [edit for edit in body.edits if not (isinstance(edit, ElementEdit) and edit.site in sites)]
    return dataclasses.replace(body, edits=tuple(edits))


def with_element(body: Body, statements: Statements, name: str, element: Element) -> Body:
    """`statements` have the site in one piece."""
    site = statements.sites[name]
    if site.is_scanned or steps_of(name) in statements.factors:
        raise ModelError(
            f"'{name}' is a series in which each state depends on the last, so '{element.text}' cannot be fixed or "
            "restricted on its own. Write the hypothesis as a model of its own."
        )
    earlier = [
        each for edit in body.edits if isinstance(edit, ElementEdit) and edit.site == name for each in edit.elements
    ]
    if any(each.position == element.position and not np.isnan(each.value) for each in earlier):
        raise ModelError(f"'{element.text}' is already fixed, so it is no longer an unknown of the model.")
    edit = ElementEdit(name, statements.dims[name], (*earlier, element))
    values, low, high = edit.arrays(site.shape, statements.axes)
    refuse_if_the_mass_moves(statements, name, values, low, high)
    if issubclass(statements.factors[name].family, nd.Dirichlet):
        totals, is_whole = np.nansum(values, axis=-1), ~np.isnan(values).any(axis=-1)
        if (values < 0).any() or not np.where(is_whole, np.isclose(totals, 1), totals < 1).all():
            raise ModelError(
                f"The elements of '{name}' are shares that add up to 1, and fixing '{element.text}' at "
                f"{element.value:g} rules that out."
            )
    body = without_element_edits(body, [name])
    return dataclasses.replace(body, edits=(*body.edits, edit))


def read_interval(text: str, ends: Any, shape: tuple[int, ...]) -> tuple[HostArray, HostArray]:
    """Infinite where they are open."""
    try:
        pairs = zip(ends if isinstance(ends, tuple | list) else (), (-np.inf, np.inf), strict=True)
        low, high = (np.asarray(far if end is None else end, float) for end, far in pairs)
        if np.broadcast_to(low <= high, shape).all():
            return low, high
    except (TypeError, ValueError):
        pass
    raise ModelError(
        f"restrict takes a pair (low, high) for '{text}', such as (0, None), with low below high; got {ends!r}. "
        "To put elements in order, give them the prior dist.Ordered."
    )


def refuse_if_the_mass_moves(
    statements: Statements, name: str, values: HostArray, low: HostArray, high: HostArray
) -> None:
    """Truncating a prior given its parents conditions the whole model only if they leave the interval's mass alone."""
    factor, is_cut = statements.factors[name], np.isfinite(low) | np.isfinite(high)
    if not (parents := factor.terms.reads - {name}) or not is_cut.any():
        return
    loc = factor.parameters.get("loc")
    if factor.family in _SYMMETRIC and (loc is None or loc.is_constant):
        centre = 0 if loc is None else loc.value
        is_halved = ((low == centre) & (high == np.inf)) | ((high == centre) & (low == -np.inf))
        is_centred = np.isnan(values) | (values == centre) | (not statements.sites[name].event_shape)
        if (is_halved | ~is_cut).all() and is_centred.all():
            return
    raise ModelError(
        f"The prior of '{name}' depends on {quoted(sorted(parents))}, and so does the prior probability of the "
        "interval, so restrict cannot renormalise it. Write the hypothesis as a model of its own, with dist.Truncated; "
        "or compare the interval's posterior and prior probabilities, from bd.fit and bd.simulate."
    )
