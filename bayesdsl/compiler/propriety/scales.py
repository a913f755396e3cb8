"""A Normal scale goes to 0 or to infinity, with the means and effects integrated out, which takes only counting."""

from collections.abc import Sequence

import numpy as np
import numpyro.distributions as nd

from bayesdsl.compiler.program import MissError, Program
from bayesdsl.compiler.residuals import Residuals, has_normal_prior, residuals, standard_form
from bayesdsl.errors import ModelError
from bayesdsl.graph.evaluate import Values, evaluate_on_host, substitute
from bayesdsl.graph.links import jacobian
from bayesdsl.graph.matrix import TooLargeError
from bayesdsl.graph.node import constant
from bayesdsl.language.statements import Factor
from bayesdsl.numerics.arrays import HostArray

MOST_WORK = 2e8
"""Rows times columns squared."""
_FAR = np.array([30.0, 60.0])


def check(program: Program, name: str, point: Values, most_work: float) -> None:
    site, children = program.sites[name], program.children(name)
    is_positive = site.support.low is not None and site.support.low.equals(0)
    if site.size > 1 or site.support.is_discrete or not (is_positive or site.support.is_whole_line):
        return
    if not children or not all(_is_scaled_by(child, name) for child in children):
        return
    means = _means(program, name)
    try:
        parts = residuals(program, means) if means else []
        parts += [_unexplained(child) for child in children if all(part.factor is not child for part in parts)]
        if sum(part.residual.size for part in parts) * sum(program.layout(means).values()) ** 2 > most_work:
            return
        design, offsets = _linear_system(program, parts, means, point)
    except (MissError, TooLargeError):
        return
    for sign in (-1, 1) if site.support.high is None else (-1,):
        ends = [{**point, name: np.full(site.shape, x)} for x in (np.exp(sign * _FAR) if is_positive else sign * _FAR)]
        prior = np.diff([evaluate_on_host([program.factors[name].terms], end)[0].sum() for end in ends])[0]
        prior += is_positive * sign * np.diff(_FAR)[0]
        growth = np.diff([np.log(_precisions(parts, end)) for end in ends], axis=0)[0] / 2
        kept = np.concatenate([np.broadcast_to(_mask(part, point), part.residual.shape).ravel() for part in parts])
        cause = _infinite_mass(design[kept], offsets[kept], growth[kept], prior)
        if cause is not None:
            raise ModelError(
                f"The posterior is improper: '{name}' sets a scale, and {cause}, at {program.factors[name].line}."
            )


def _is_scaled_by(child: Factor, name: str) -> bool:
    others = (child.parameters.get("loc", child.mask), child.value, child.mask)
    is_normal = child.family in (nd.Normal, nd.LogNormal) and child.weight.equals(1)
    return is_normal and all(name not in node.reads for node in others)


def _means(program: Program, name: str) -> list[str]:
    """As many sites as can be integrated out together."""
    found: list[str] = []
    for other in program.sites:
        if other != name and has_normal_prior(program, other):
            try:
                if all(
                    part.factor.weight.equals(1) and part.factor.family is not nd.MultivariateNormal
                    for part in residuals(program, [*found, other])
                ):
                    found.append(other)
            except MissError:
                continue
    return found


def _unexplained(factor: Factor) -> Residuals:
    return Residuals(factor, *standard_form(factor))


def _mask(part: Residuals, point: Values) -> HostArray:
    return evaluate_on_host([part.factor.mask], point)[0]


def _precisions(parts: Sequence[Residuals], point: Values) -> HostArray:
    values = evaluate_on_host([part.precision for part in parts], point)
    return np.concatenate(
        [np.broadcast_to(x, part.residual.shape) for part, x in zip(parts, values, strict=True)], None
    )


def _linear_system(
    program: Program, parts: Sequence[Residuals], means: Sequence[str], point: Values
) -> tuple[HostArray, HostArray]:
    sites = program.sites
    others = {
        site.variable: constant(np.asarray(point[name], site.variable.dtype))
        for name, site in sites.items()
        if name not in means
    }
    roots = substitute([part.residual for part in parts], others)
    offsets = np.concatenate(evaluate_on_host(roots, {name: np.zeros(sites[name].shape) for name in means}), None)
    design = np.concatenate([jacobian(root, program.layout(means)).layout.toarray() for root in roots])
    lengths = np.linalg.norm(design, axis=0)
    return design / np.where(lengths, lengths, 1), offsets


def _rank(design: HostArray) -> int:
    return int(np.linalg.matrix_rank(design, tol=1e-13)) if design.size else 0


def _infinite_mass(design: HostArray, offsets: HostArray, growth: HostArray, prior: float) -> str | None:
    """`growth` is what the way adds to each row's log of 1 / sd, and `prior` what it adds to the prior's log mass."""
    moves = np.abs(growth) > 1e-6
    if (
        not (moves.any() and np.isfinite([*growth, *offsets, prior, design.sum()]).all())
        or np.ptp(growth[moves]) > 1e-6
    ):
        return None
    rate, rows = growth[moves][0], int(moves.sum())
    if rate < 0:
        spare = rows - (_rank(design) - _rank(design[~moves]))
        cause = (
            "too few groups or rows bound it from above under its improper prior. Give it a proper prior, such as "
            "HalfNormal"
        )
    else:
        spare = rows - _rank(design[moves])
        misfit = offsets[moves] - design[moves] @ np.linalg.lstsq(design[moves], offsets[moves])[0]
        if np.abs(misfit).max() > 1e-14 * np.abs(offsets[moves]).max():
            return None
        cause = (
            "the data are too few or too alike to keep it from zero. Give it a prior that vanishes there, such as "
            "InverseGamma, or model the rounding of the data"
        )
    return cause if prior + spare * rate > -1e-6 else None
