"""Drawing a start in from a vague prior's scale towards the one that the data and the predictors imply.

A start of 1 is wild for the coefficient of a predictor in millions, and so is one of 80 under `HalfNormal(100)`. Each
site is divided by ten for as long as that makes the data much more probable.
"""

from collections.abc import Collection

import numpy as np
from numpyro.distributions import constraints

from bayesdsl.graph.evaluate import Values, evaluate_on_host
from bayesdsl.language.statements import Site
from bayesdsl.numerics.arrays import TINY
from bayesdsl.program.program import Program

_MOST_DECADES = 15
_WILD = 5.0  # in the log of each term of the likelihood; a start that misfits by less is left alone


def shrinkage(program: Program, values: Values, names: Collection[str]) -> dict[str, float]:
    """What to multiply each of these sites by, for those that are wild."""
    sites = [site for name, site in program.sites.items() if name in names and _can_shrink(program, site, values)]
    signed = [site.name for site in sites if (program.ranges[site.name][0] < 0).all()]
    positive = [site.name for site in sites if site.name not in signed]
    factors = dict.fromkeys(signed + positive, 1.0)

    def shrink(name: str, most_decades: int = _MOST_DECADES, least_gain: float = _WILD) -> None:
        at = {**values, **{other: factor * values[other] for other, factor in factors.items()}}
        factors[name] *= 0.1 ** _decades(program, name, at, most_decades, least_gain)

    # A vast multiplier shows only while the sites that it multiplies have their usual size.
    for name in positive:
        shrink(name, int(np.log10(max(np.max(values[name], initial=0), 1))), 1.0)
    # One wild site hides another, so each is judged while those after it are all but zero.
    factors |= {name: 0.1**_MOST_DECADES for name in signed if program.sites[name].support.joint is None}
    for name in positive + signed:
        factors[name] = 1.0 if name in signed else factors[name]
        shrink(name)
    return {name: factor for name, factor in factors.items() if factor < 1}


def _can_shrink(program: Program, site: Site, values: Values) -> bool:
    support, (low, high) = site.support, program.ranges[site.name]
    if support.is_whole_line and site.mean is not None and site.variance is not None:
        mean, variance = evaluate_on_host([site.mean, site.variance], values)
        if site.mean.is_constant and (mean**2 > variance).any():  # the prior itself says where it lies
            return False
    is_free = support.joint is None or isinstance(support.joint, type(constraints.ordered_vector))
    has_fixed_ends = all(end is None or end.is_constant for end in (support.low, support.high))
    return is_free and has_fixed_ends and not support.is_discrete and bool(((low <= TINY) & (high > 0)).all())


def _decades(program: Program, name: str, values: Values, most: int, least_gain: float) -> int:
    """The priors of other sites are not asked, nor for a scale a `factor` that may be one: they would draw it to 0."""
    roles = ("likelihood", "factor") if program.sites[name].support.low is None else ("likelihood",)
    data = [factor.terms for factor in program.children(name) if factor.role in roles]
    terms = sum(each.size for each in data)

    def score(decades: int) -> float:
        at = {**values, name: 0.1**decades * values[name]}
        found = sum(each.sum() for each in evaluate_on_host([*data, program.factors[name].terms], at))
        return float(found) if np.isfinite(found) else -np.inf

    if not terms or not most or _is_a_precision(program, name, values):
        return 0
    first = best = score(chosen := 0)
    for decades in range(1, most + 1):
        if (tried := score(decades)) > best + max(terms, -tried / 4):
            best, chosen = tried, decades
        elif best > -np.inf:
            break
    return chosen if best - max(least_gain * terms, -best / 2) > first else 0


def _is_a_precision(program: Program, name: str, values: Values) -> bool:
    """Shrinking one would pass any misfit off as noise, where a chain may then stay."""
    scales = [
        factor.parameters["scale"] for factor in program.children(name) if {"loc", "scale"} <= {*factor.parameters}
    ]
    now, then = (evaluate_on_host(scales, {**values, name: factor * values[name]}) for factor in (1, 0.1))
    return program.sites[name].support.low is not None and any((a < b).all() for a, b in zip(now, then, strict=True))
