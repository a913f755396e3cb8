"""Proofs that a posterior is improper. Each finds a way out to infinity along which its mass does not run out."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import numpyro.distributions as nd
import scipy

from bayesdsl.dist.improper import ConstantDensity
from bayesdsl.errors import ModelError, quoted
from bayesdsl.graph import build
from bayesdsl.graph.evaluate import Values, evaluate_on_host, substitute, work
from bayesdsl.graph.jacobian import Layout, is_linear, jacobian, sparsity
from bayesdsl.graph.matrix import TooLargeError
from bayesdsl.graph.node import Node, constant, reading, variable
from bayesdsl.graph.sums import total
from bayesdsl.language.statements import Factor, Site, Support
from bayesdsl.language.tracing import IMPROPER
from bayesdsl.numerics.arrays import TINY, HostArray, element_name
from bayesdsl.program.conditionals.gaussian import Residuals, has_normal_prior, residuals, standard_form
from bayesdsl.program.effects import refuse_improper_scale
from bayesdsl.program.independence import ColourClass, all_at_once
from bayesdsl.program.program import NotApplicableError, Program

_MOST_DESIGN_WORK = 2e9  # rows times columns squared
_MOST_COLUMNS = 300
_ROUNDS = 20
_SLACK = 1e-9
_MOST_SCALES = 16
_MOST_SCALE_WORK = 2e8  # rows times columns squared
_FAR = np.array([30.0, 60.0])
_DISTANCES = np.array([1e20, 1e40, 1e60])
_MOST_ELEMENTS = 32
_MOST_RAY_WORK = 2e7
_JITTER = 1e-7


def refuse_if_improper(program: Program, points: Sequence[Values]) -> None:
    """`points` are feasible."""
    improper = [name for name, site in program.sites.items() if not site.is_proper]
    if not improper:
        return
    flat = [name for name in improper if issubclass(program.factors[name].family, IMPROPER)]
    points = [_in_general_position(program, point, seed) for seed, point in enumerate(points)]
    with np.errstate(all="ignore"):
        for name in improper:
            split, values = program, {name: points[0][name]}
            if _is_vector_of_scales(program, name):
                split, values = _as_scalars(program, name, points[0])
            for each in values:
                refuse_improper_scale(split, each, [{**point, **values} for point in points])
                if name in flat:
                    _check_scales(split, each, {**points[0], **values}, _MOST_SCALE_WORK / len(values))
        for name in flat:
            _check_rays(program, name, points)
        level = [name for name in flat if program.factors[name].family in (ConstantDensity, nd.ImproperUniform)]
        _check_directions(program, [name for name in level if program.sites[name].support.is_whole_line], points[0])


def _in_general_position(program: Program, point: Values, seed: int) -> Values:
    """A start that the user gave may hold zeros, which would cut other sites off from the data."""
    rng = np.random.default_rng(seed)
    unbounded = [name for name, site in program.sites.items() if site.support.is_whole_line]
    return {**point, **{name: point[name] + _JITTER * rng.normal(size=np.shape(point[name])) for name in unbounded}}


def _check_directions(program: Program, names: Sequence[str], point: Values) -> None:
    """Flat coefficients go off together, along a line on which no row objects: collinearity and separation."""
    layout = program.layout(names)
    columns = sum(layout.values())
    factors = [factor for factor in program.blanket(names) if factor.name not in names]
    if (
        not 1 < columns <= _MOST_COLUMNS
        or sum(factor.terms.size for factor in factors) * columns**2 > _MOST_DESIGN_WORK
    ):
        return
    try:
        residuals(program, names)
        return  # their Gaussian step finds the rank itself
    except NotApplicableError:
        others = {
            site.variable: constant(np.asarray(point[name], site.variable.dtype))
            for name, site in program.sites.items()
            if name not in names
        }
    try:
        parts = [part for factor in factors for part in _predictors(factor, layout, others)]
    except TooLargeError:
        return
    if not parts:
        return
    design, rises, falls = (np.concatenate(each) for each in zip(*parts, strict=True))
    lengths = np.linalg.norm(design, axis=0)
    if not np.isfinite(lengths).all():
        return
    basis, values, axes = np.linalg.svd(design / np.where(lengths, lengths, 1), full_matrices=len(design) < columns)
    if len(values) < columns or values[-1] <= 1e-14 * values[0]:
        raise _refusal(program, layout, axes[-1], "the data determine only a combination of them")
    direction = _separating(basis, rises, falls)
    if direction is not None:
        raise _refusal(
            program,
            layout,
            axes.T @ (direction / values),
            "the predictors separate the outcomes, so the fit only gains as they grow",
        )


def _predictors(
    factor: Factor, layout: Layout, others: dict[Node, Node]
) -> list[tuple[HostArray, HostArray, HostArray]]:
    """The design of each linear predictor in a factor, and the rows that level off as it rises, and as it falls."""
    terms, *parameters = substitute([factor.terms, *factor.parameters.values()], others)
    own = _largest_affine(parameters or [terms], layout)
    if len(own) == 1 and own[0].shape == factor.shape:
        far = [substitute([terms], {own[0]: constant(np.full(factor.shape, x))})[0] for x in (1e20, 1e40, -1e20, -1e40)]
        if all(node.is_constant for node in far) and _is_by_row(terms, own[0], layout):
            up, higher, down, lower = (each.ravel() for each in evaluate_on_host(far, {}))
            return [(jacobian(own[0], layout).layout.toarray(), abs(higher - up) < _SLACK, abs(lower - down) < _SLACK)]
    fixed = _largest_affine([terms], layout)
    return [(jacobian(node, layout).layout.toarray(), *np.zeros((2, node.size), bool)) for node in fixed]


def _is_by_row(terms: Node, predictor: Node, layout: Layout) -> bool:
    within = set(reading([predictor], layout))
    return all(node.is_elementwise for node in reading([terms], layout) if node not in within)


def _largest_affine(roots: Sequence[Node], layout: Layout) -> list[Node]:
    """The affine nodes through which the roots read the variables."""
    nodes, affine = reading(roots, layout), set[Node]()
    for node in nodes:
        moving = [k for k, source in enumerate(node.inputs) if source.reads]
        if not node.inputs or (all(node.inputs[k] in affine for k in moving) and is_linear(node, moving)):
            affine.add(node)
    used = [*roots, *(source for node in nodes if node not in affine for source in node.inputs)]
    return [node for node in dict.fromkeys(used) if node in affine]


def _separating(design: HostArray, rises: HostArray, falls: HostArray) -> HostArray | None:
    """A direction in which rows move only the way that they may, by linear programming on the rows that object."""
    gain = (rises.astype(float) - falls) @ design
    limits = np.concatenate([design[~rises], -design[~falls]])
    lengths = np.linalg.norm(limits, axis=1)
    limits = limits[lengths > 1e-14] / lengths[lengths > 1e-14, None]
    batch = 10 * design.shape[1]
    used = np.arange(len(limits))[:: 1 + len(limits) // batch]
    for _ in range(_ROUNDS if gain.any() and len(limits) else 0):
        found = scipy.optimize.linprog(-gain, limits[used], np.zeros(len(used)), bounds=(-1, 1))
        if not found.success or -found.fun < 1e-6:
            break
        excess = limits @ found.x
        if excess.max() < _SLACK:
            return np.asarray(found.x)
        used = np.union1d(used, np.argsort(-excess)[:batch])
    return None


def _refusal(program: Program, layout: Layout, direction: HostArray, cause: str) -> ModelError:
    parts = np.split(np.abs(direction), np.cumsum(list(layout.values()))[:-1])
    names = [name for name, part in zip(layout, parts, strict=True) if part.max() > 1e-6 * np.abs(direction).max()]
    return ModelError(
        f"The posterior is improper: the elements of {quoted(names)} have a flat prior, and {cause}. "
        f"Give them a proper prior, such as a Normal, at {program.factors[names[0]].line}."
    )


def _is_vector_of_scales(program: Program, name: str) -> bool:
    site = program.sites[name]
    ends = [end for end in (site.support.low, site.support.high) if end is not None]
    is_box = site.support.joint is None and not site.support.is_discrete and all(end.is_constant for end in ends)
    scales = [child.parameters.get(role) for child in program.children(name) for role in ("scale", "scale_tril")]
    return site.size > 1 and is_box and any(node is not None and name in node.reads for node in scales)


def _as_scalars(program: Program, name: str, point: Values) -> tuple[Program, dict[str, HostArray]]:
    """The program with a site for each of some elements, and their values at the point. The rest stay there.

    So a proof about one scale serves each element of a vector of them.
    """
    site, prior, at = program.sites[name], program.factors[name], np.asarray(point[name], float)
    chosen = {
        element_name(name, tuple(map(int, np.unravel_index(k, site.shape)))): k for k in _least_read(program, name)
    }
    scalars = {each: _element(site, each, k) for each, k in chosen.items()}

    def moving(*names: str) -> dict[Node, Node]:
        place = np.arange(site.size)
        place[[chosen[each] for each in names]] = site.size + np.arange(len(names))
        source = build.join([constant(at), *(scalars[each].variable for each in names)])
        return {site.variable: build.take(source, place.reshape(site.shape))}

    priors = {}
    for each, k in chosen.items():
        (terms,) = substitute([total(prior.terms)], moving(each))
        here, there = (evaluate_on_host([terms], {**point, each: at.flat[k] + step})[0] for step in (0.0, 1e3))
        family = ConstantDensity if abs(here - there) < 1e-9 else prior.family
        priors[each] = replace(prior, name=each, family=family, value=scalars[each].variable, terms=terms)
    rest, together = program.without([name]), moving(*chosen)
    factors = {key: factor.rewritten(lambda nodes: substitute(nodes, together)) for key, factor in rest.factors.items()}
    values = {each: np.array(at.flat[k]) for each, k in chosen.items()}
    return Program({**scalars, **rest.sites}, priors | factors, program.given), values


def _least_read(program: Program, name: str) -> list[int]:
    """The elements with the fewest rows are the likeliest to have too few."""
    size = program.sites[name].size
    patterns = [sparsity(child.terms, {name: size}) for child in program.children(name)]
    rows = sum((np.bincount(each.indices, minlength=size) for each in patterns if each is not None), np.zeros(size))
    return sorted(np.argsort(rows, kind="stable")[:_MOST_SCALES].tolist())


def _element(site: Site, name: str, k: int) -> Site:
    def end(node: Node | None) -> Node | None:
        value = np.inf if node is None else np.broadcast_to(node.value, site.shape).flat[k]
        return constant(value) if np.isfinite(value) else None

    support = Support(False, end(site.support.low), end(site.support.high))
    return replace(
        site, name=name, variable=variable(name, ()), event_shape=(), support=support, mean=None, variance=None
    )


def _check_scales(program: Program, name: str, point: Values, most_work: float) -> None:
    """A Normal scale goes to 0 or infinity, with the means and effects integrated out, which takes only counting."""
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
        if sum(part.residual.size for part in parts) * program.size(means) ** 2 > most_work:
            return
        design, offsets = _linear_system(program, parts, means, point)
    except (NotApplicableError, TooLargeError):
        return
    for sign in (-1, 1) if site.support.high is None else (-1,):
        ends = [{**point, name: np.full(site.shape, x)} for x in (np.exp(sign * _FAR) if is_positive else sign * _FAR)]
        prior = np.diff([evaluate_on_host([program.factors[name].terms], end)[0].sum() for end in ends])[0]
        prior += sign * np.diff(_FAR)[0] if is_positive else 0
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
            except NotApplicableError:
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


def _check_rays(program: Program, name: str, points: Sequence[Values]) -> None:
    """One element goes to an end of its support, and all else stands still.

    If a conditional has infinite mass, for other values that have some probability, so has the posterior.
    """
    site = program.sites[name]
    support = site.support
    ends = [end for end in (support.low, support.high) if end is not None]
    if support.joint is not None or support.is_discrete or not all(end.is_constant for end in ends):
        return
    cost = 1 + work([factor.terms for factor in program.blanket([name])])
    together = all_at_once(program, name)
    colours = [together] if together else [_alone(program, name, k) for k in range(site.size)[:_MOST_ELEMENTS]]
    low, high = (np.broadcast_to(end, site.shape).ravel() for end in program.ranges[name])
    ways = [
        ("+inf", _DISTANCES, high == np.inf),
        ("-inf", -_DISTANCES, low == -np.inf),
        ("0", 1 / _DISTANCES, low == TINY),
    ]
    for cause, setting in _settings(program, name, points):
        for colour, (end, path, is_open) in itertools.product(colours[: int(_MOST_RAY_WORK / cost)], ways):
            runs_off = is_open & (colour.group >= 0)
            for point in setting:
                runs_off = _keeping_their_mass(program, name, point, colour, runs_off, path)
            if runs_off.any():
                at = tuple(map(int, np.unravel_index(runs_off.argmax(), site.shape)))
                raise ModelError(
                    f"The posterior is improper: it has infinite mass as '{element_name(name, at)}' goes to {end}"
                    f"{cause}, where the data do not make up for the improper prior. Give '{name}' a proper prior, at "
                    f"{program.factors[name].line}."
                )


def _settings(program: Program, name: str, points: Sequence[Values]) -> Iterator[tuple[str, Sequence[Values]]]:
    """The points; and the same with a discrete site at one end, which empties a mixture's other components."""
    yield "", points
    for other in sorted(program.neighbours(name)):
        for end in program.ranges[other] if program.sites[other].support.is_discrete else ():
            if np.isfinite(end).all():
                value = np.broadcast_to(end, program.sites[other].shape)
                setting = [{**point, other: value} for point in points]
                terms = [factor.terms for factor in program.blanket([other])]
                if all(np.isfinite(each).all() for point in setting for each in evaluate_on_host(terms, point)):
                    yield f" while '{other}' is at {value.flat[0]:g}", setting


def _alone(program: Program, name: str, k: int) -> ColourClass:
    source_indices = {factor.name: constant(np.int32(0)) for factor in program.blanket([name])}
    return ColourClass(np.where(np.arange(program.sites[name].size) == k, 0, -1), 1, source_indices)


def _keeping_their_mass(
    program: Program, name: str, point: Values, colour: ColourClass, moving: HostArray, path: HostArray
) -> HostArray:
    """Of the moving elements, those for which each power of ten on the way holds as much mass as the one before."""
    terms, before = [program.factors[each].terms for each in colour.source_indices], None
    source_indices = evaluate_on_host(list(colour.source_indices.values()), point)
    source_index = np.concatenate(
        [np.broadcast_to(each, node.shape) for each, node in zip(source_indices, terms, strict=True)], None
    )
    for previous, position in zip(np.roll(path, 1), path, strict=True):
        if not moving.any():
            break
        value = np.where(moving.reshape(np.shape(point[name])), position, point[name])
        rows = np.concatenate(evaluate_on_host(terms, {**point, name: value}), axis=None)
        if before is not None:
            gain = np.bincount(source_index + 1, rows - before, colour.count + 1)[colour.group + 1] + np.log(
                position / previous
            )
            moving = moving & (gain > -1e-6) & (gain < 1e6)
        before = rows
    return moving
