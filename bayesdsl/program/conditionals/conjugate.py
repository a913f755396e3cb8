"""Deriving a site's full conditional from the table of conjugate pairs."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd

from bayesdsl.dist.densities import TRUNCATED
from bayesdsl.dist.scoring import parameters, unwrap
from bayesdsl.dist.sticks import StickBreaking, remaining
from bayesdsl.dist.truncated import Truncated
from bayesdsl.errors import ModelError
from bayesdsl.graph import build
from bayesdsl.graph.algebra import add, lifted, multiply, sum_of, where
from bayesdsl.graph.element_dependence import NONE, PowerForm, dependence, event_source, known_zeros
from bayesdsl.graph.evaluate import Values, evaluate_on_host, substitute
from bayesdsl.graph.jaxprs import apply
from bayesdsl.graph.node import Node, constant, ordered, variable
from bayesdsl.graph.sums import by_group
from bayesdsl.language.statements import Factor, Site
from bayesdsl.numerics.arrays import Array, Shape, positions
from bayesdsl.program.conditionals import conjugate_pairs, vectors
from bayesdsl.program.conditionals import conjugate_pairs as pairs
from bayesdsl.program.conditionals.conjugate_pairs import Conditional
from bayesdsl.program.conditionals.gaussian import has_normal_prior, residuals
from bayesdsl.program.program import NotApplicableError, Program


def derive(program: Program, name: str) -> Conditional:
    """The full conditional in closed form, or a `NotApplicableError` that says what stands in the way."""
    site, prior = program.sites[name], program.factors[name]
    if has_normal_prior(program, name):
        return _normal(program, site)
    if prior.value is not site.variable:
        raise NotApplicableError("it is a Markov chain that is neither Gaussian nor finite")
    if not prior.is_plain or any(name in node.reads for node in prior.parameters.values()):
        raise NotApplicableError("its prior is masked or scaled, or reads the site itself")
    # A known row of a table may be normalised along with the unknown ones, and only seem to read them.
    children = [each for each in program.children(name) if each.family is not nd.CategoricalProbs or _roles(each, site)]
    if prior.family in (Truncated, *TRUNCATED):
        return _truncated(program, site, prior, children)
    is_positive = site.support.low is not None and site.support.low.equals(0) and not site.support.is_discrete
    on_half_line = is_positive and site.support.high is None and site.support.joint is None
    has_uniform_child = any(child.family is nd.Uniform for child in children)
    if prior.family is nd.Pareto or (prior.family in pairs.PARETO_PRIORS and on_half_line and has_uniform_child):
        return _pareto(site, prior, children)
    if prior.family in pairs.GAMMA_PRIORS and on_half_line:
        return _gamma(program, site, prior, children)
    if prior.family in pairs.BETA_PRIORS and is_positive and site.support.high and site.support.high.equals(1):
        return _beta(program, site, prior, children)
    low, high = program.ranges[name]
    is_share = prior.family is nd.Uniform and low.min() >= 0 and high.max() <= 1
    if is_share and any(child.family in pairs.BETA_CHILDREN for child in children):
        return _within_bounds(_beta(program, site, prior, children), prior)
    if prior.family in (nd.Dirichlet, StickBreaking):
        return _dirichlet(site, prior, children)
    if prior.family in pairs.WISHART_PRIORS:
        return _wishart(site, prior, children)
    raise NotApplicableError(f"its {prior.family_name} prior is not conjugate")


def confirm(program: Program, conditional: Conditional, points: Sequence[Values]) -> None:
    """Hold the conditional against the joint density, between its site's values at these points."""
    if conditional.family.whole:  # the mass between the bounds cancels, and is slow to compile
        conditional = Conditional(conditional.site, conditional.family.whole, conditional.parameters[:2])
    name, density = conditional.site.name, conditional.log_density()
    for here, there in zip(points, [*points[1:], points[0]], strict=True):
        change, rounding = program.change(here, {name: there[name]})
        before, after = (evaluate_on_host([density], {**here, name: at[name]})[0] for at in (here, there))
        claimed = float((after - before).sum())
        slack = rounding + 1e-6 * (1 + abs(change)) + 1e-11 * np.abs(before).sum()
        if not (abs(claimed - change) <= slack if np.isfinite(change) else not np.isfinite(claimed)):
            raise NotApplicableError(
                f"a {conditional.family.name} conditional was derived, but it failed its numerical check"
            )


def _roles(child: Factor, site: Site) -> list[str]:
    roles = [role for role, node in child.parameters.items() if site.name in node.reads]
    if {"covariance_matrix", "precision_matrix"} & set(roles):
        roles.remove("scale_tril")
    return roles + [part for part in ("value", "mask", "weight") if site.name in getattr(child, part).reads]


def _role(child: Factor, site: Site, wanted: Iterable[str]) -> str:
    """The one parameter through which a child reads the site."""
    roles = _roles(child, site)
    if len(roles) == 1 and roles[0] in wanted:
        return roles[0]
    if child.role == "factor":
        raise NotApplicableError(f"the factor '{child.name}' reads it")
    how = f"the {' and the '.join(roles)} of" if roles else "read by"
    raise NotApplicableError(f"it is {how} '{child.name}', a {child.family_name}, and its prior is not conjugate")


def _single(node: Node, child: Factor, role: str, site: Site, *, positive: bool) -> tuple[Node, PowerForm]:
    found = dependence(node, site.variable, positive=positive)
    if found is None:
        raise NotApplicableError(f"the {role} of '{child.name}' combines several of its elements")
    if found.form is None or (positive and not found.form.is_monomial):
        shape = "a multiple of a power of it" if positive else "linear in it"
        raise NotApplicableError(f"the {role} of '{child.name}' is not {shape}")
    return found.source_index, found.form


def _rows(child: Factor, source_index: Node) -> Node:
    return build.broadcast(where(child.mask, source_index, NONE), child.shape)


def _sums(child: Factor, source_index: Node, statistics: Sequence[Node], count: int) -> list[Node]:
    return [by_group(multiply(child.weight, each), _rows(child, source_index), count) for each in statistics]


def _totals(shape: Shape, start: Sequence[Node], added: Sequence[Sequence[Node]]) -> tuple[Node, ...]:
    return tuple(
        build.broadcast(add(first, build.reshape(build.broadcast(sum_of(parts), (math.prod(shape),)), shape)), shape)
        for first, *parts in zip(start, *added, strict=True)
    )


def _table(function: Callable[..., Any], *arguments: Any) -> list[Node]:
    return list(
        apply(lambda *inputs: [jnp.asarray(x, float) for x in pairs.with_parameters(function)(*inputs)], *arguments)
    )


def _refuse_if_improper(site: Site, *positive: Node) -> None:
    if any(node.is_constant and (node.value <= 0).any() for node in positive):
        raise ModelError(
            f"The posterior of '{site.name}' is improper: the data are too few, or too alike, for its improper prior. "
            "Give it a proper prior."
        )


def _normal(program: Program, site: Site) -> Conditional:
    added = []
    for factor, residual, precision in residuals(program, [site.name]):
        source_index, form = _single(residual, factor, "mean", site, positive=False)
        extra = (1,) * (len(residual.shape) - len(factor.shape))
        rows = build.broadcast(
            where(build.reshape(factor.mask, factor.shape + extra), source_index, NONE), residual.shape
        )
        statistics = apply(lambda w, a, c: (w * jnp.square(a), -(w * a * c)), precision, form.slope, form.offset)
        added.append([by_group(each, rows, site.size) for each in statistics])
    precision, shift = _totals(site.shape, [constant(0.0)] * 2, added)
    _refuse_if_improper(site, precision)
    return Conditional(site, conjugate_pairs.NORMAL, (precision, shift))


def _gamma(program: Program, site: Site, prior: Factor, children: list[Factor]) -> Conditional:
    power, start = pairs.GAMMA_PRIORS[prior.family]
    added = []
    for child in children:
        role = _role(child, site, [role for family, role in pairs.GAMMA_CHILDREN if family is child.family])
        row, parameter = pairs.GAMMA_CHILDREN[child.family, role], child.parameters[role]
        source_index, form = _single(parameter, child, role, site, positive=True)
        slope = form.slope
        if child.family is nd.MultivariateNormal:
            if (
                site.size > 1
                or not source_index.is_constant
                or not (known_zeros(parameter) | (source_index.value >= 0)).all()
            ):
                raise NotApplicableError(f"it does not scale the whole {role} of '{child.name}'")
            source_index, slope = constant(np.int32(0)), where(source_index.value >= 0, slope, 0.0)
        needed = form.power * row.exponent
        power = needed if power is None else power
        if not math.isclose(needed, power) or not needed:
            raise NotApplicableError(
                f"the {role} of '{child.name}' goes as its power {form.power:g}, and a conjugate pair with its "
                f"{prior.family_name} prior needs the power {power / row.exponent:g}"
            )
        others = {key: node for key, node in child.parameters.items() if site.name not in node.reads}
        added.append(
            _sums(child, source_index, _table(row.shape_and_rate, child.value, others | {role: slope}), site.size)
        )
    exponent = power or 1.0
    shape, rate = _totals(site.shape, _table(lambda d: start(d, exponent), dict(prior.parameters)), added)
    _refuse_if_improper(site, shape, rate)
    above_one = bool((program.bounds.of(shape)[0] >= 1).all())
    return Conditional(site, conjugate_pairs.powered_gamma(exponent, shape_above_one=above_one), (shape, rate))


def _beta(program: Program, site: Site, prior: Factor, children: list[Factor]) -> Conditional:
    added = []
    for child in children:
        role = _role(child, site, ["probs"] if child.family in pairs.BETA_CHILDREN else [])
        source_index, form = _single(child.parameters[role], child, role, site, positive=False)
        at_zero, at_one = form.offset, add(form.offset, form.slope)
        if form.power != 1 or not all(_is_switch(program, end, source_index) for end in (at_zero, at_one)):
            raise NotApplicableError(f"the probs of '{child.name}' is neither the site nor its complement")
        others = {key: node for key, node in child.parameters.items() if key != role}
        counts = _table(pairs.BETA_CHILDREN[child.family], child.value, others)
        sorted_counts = apply(
            lambda zero, one, hits, misses: (
                one * (1 - zero) * hits + zero * (1 - one) * misses,
                one * (1 - zero) * misses + zero * (1 - one) * hits,
            ),
            at_zero, at_one, *counts,
        )  # fmt: skip
        added.append(_sums(child, source_index, sorted_counts, site.size))
    start = _table(pairs.BETA_PRIORS[prior.family], dict(prior.parameters))
    return Conditional(site, conjugate_pairs.BETA, _totals(site.shape, start, added))


def _truncated(program: Program, site: Site, prior: Factor, children: list[Factor]) -> Conditional:
    if (law := site.law) is None:
        raise NotApplicableError("its truncated prior is not conjugate")
    bases = list[type]()

    def of_base(leaves: Sequence[Array]) -> dict[str, Array]:
        bases.append(type(base := unwrap(unwrap(law.build(leaves)).base.base_dist).base))
        return {role: jnp.asarray(each, float) for role, each in parameters(base).items()}

    given = apply(of_base, list(law.leaves))
    uncut = replace(prior, family=bases[0], parameters=given)
    if uncut.family is nd.Normal:
        return _within_bounds(_normal(program.with_factor(uncut), site), prior)
    if uncut.family is nd.Beta or uncut.family in pairs.GAMMA_PRIORS:
        return _within_bounds((_beta if uncut.family is nd.Beta else _gamma)(program, site, uncut, children), prior)
    raise NotApplicableError(f"its truncated {uncut.family_name} prior is not conjugate")


def _within_bounds(whole: Conditional, prior: Factor) -> Conditional:
    ends = {end: node for end, node in prior.parameters.items() if end in ("low", "high")}
    if not all(end.is_constant for end in ends.values()):
        raise NotApplicableError("the bounds of its prior are unknown")
    return Conditional(whole.site, pairs.truncated(whole.family, tuple(ends)), (*whole.parameters, *ends.values()))


def _is_switch(program: Program, node: Node, source_index: Node) -> bool:
    """Whether the node is 0 or 1 wherever there is an owner."""
    if node.is_constant:
        return bool((np.isin(node.value, (0, 1)) | (source_index.is_constant and source_index.value < 0)).all())
    exact = ("add", "sub", "mul", "neg", "reshape", "broadcast", "take", "join", "select_n", "convert_element_type")
    for part in ordered([node], lambda part: part.dtype is None or part.dtype.kind == "f"):
        if not (not (part.value % 1).any() if part.is_constant else part.op in exact):
            return False
    low, high = program.bounds.of(node)
    return bool((low >= 0).all() and (high <= 1).all())


def _dirichlet(site: Site, prior: Factor, children: list[Factor]) -> Conditional:
    (size,), added = site.event_shape, []
    for child in children:
        role = _role(child, site, ["probs"] if child.family in (nd.CategoricalProbs, nd.MultinomialProbs) else [])
        found = event_source(child.parameters[role], site.variable, site.event_shape)
        if found is None or not found[1].equals(1):
            raise NotApplicableError(f"the probs of '{child.name}' is not one whole simplex of the site")
        rows = _rows(child, found[0])
        cell = lifted(lambda row, k: jnp.where(row >= 0, row * size + k.astype(np.int32), NONE))
        if child.family is nd.CategoricalProbs:
            added.append([by_group(child.weight, build.broadcast(cell(rows, child.value), child.shape), site.size)])
        else:
            counts = multiply(build.reshape(child.weight, (*child.shape, 1)), child.value)
            added.append([by_group(counts, cell(build.reshape(rows, (*child.shape, 1)), np.arange(size)), site.size)])
    concentration = prior.parameters["concentration"]
    if prior.family is nd.Dirichlet:
        return Conditional(site, conjugate_pairs.DIRICHLET, _totals(site.shape, [concentration], added))
    (counts,) = _totals(site.shape, [constant(0.0)], added)
    breaks = apply(lambda n, alpha: (1 + n[..., :-1], alpha[..., None] + remaining(n)[..., 1:]), counts, concentration)
    return Conditional(site, conjugate_pairs.STICKS, breaks)


def _pareto(site: Site, prior: Factor, children: list[Factor]) -> Conditional:
    scale, alpha = _table(pairs.PARETO_PRIORS[prior.family], dict(prior.parameters))
    added = []
    for child in children:
        role = _role(child, site, ["high"] if child.family is nd.Uniform else [])
        source_index, form = _single(child.parameters[role], child, role, site, positive=True)
        if form.power != 1 or not child.parameters["low"].equals(0):
            raise NotApplicableError(f"'{child.name}' is not uniform from 0 to a multiple of it")
        added.append(_sums(child, source_index, [constant(1.0)], site.size))
        largest = lifted(lambda y, c, rows: jax.ops.segment_max((y / c).ravel(), rows.ravel(), site.size))
        reach = largest(build.broadcast(child.value, child.shape), form.slope, _rows(child, source_index))
        scale = lifted(jnp.maximum)(scale, build.reshape(reach, site.shape))
    (alpha,) = _totals(site.shape, [alpha], added)
    _refuse_if_improper(site, scale, alpha)
    return Conditional(site, conjugate_pairs.PARETO, (build.broadcast(scale, site.shape), alpha))


def _wishart(site: Site, prior: Factor, children: list[Factor]) -> Conditional:
    natural, start = pairs.WISHART_PRIORS[prior.family]
    inverse, stand_in = apply(jnp.linalg.inv, site.variable), variable("\0inverse", site.shape)
    batch, cells, counts, squares = site.shape[:-2], math.prod(site.event_shape), [], []
    for child in children:
        matrices = ("covariance_matrix", "precision_matrix") if child.family is nd.MultivariateNormal else ()
        role = _role(child, site, matrices)
        rows = vectors.by_label(child, role)
        (matrix,) = rows.matrices
        if role != natural:
            (matrix,) = substitute([matrix], {inverse: stand_in})
        source = site.variable if role == natural else stand_in
        found = (
            event_source(matrix, source, site.event_shape) if role == natural or site.name not in matrix.reads else None
        )
        if found is None:
            raise NotApplicableError(
                f"the {natural} of '{child.name}' is not a multiple of one whole matrix of the site"
            )
        source_index, multiple = found
        weight = multiple if role == "precision_matrix" else lifted(jnp.reciprocal)(multiple)
        scatter = multiply(build.reshape(weight, (weight.size, 1, 1)), vectors.scatter_about_loc(rows))
        cell = lifted(lambda row: jnp.where(row >= 0, row * cells + positions(site.event_shape), -1).astype(np.int32))
        counts.append([by_group(rows.weight, source_index, math.prod(batch))])
        squares.append([by_group(scatter, cell(build.reshape(source_index, (weight.size, 1, 1))), site.size)])
    freedom, scatter = _table(start, dict(prior.parameters))
    family = conjugate_pairs.WISHART if prior.family is nd.Wishart else conjugate_pairs.INVERSE_WISHART
    return Conditional(site, family, (*_totals(batch, [freedom], counts), *_totals(site.shape, [scatter], squares)))
