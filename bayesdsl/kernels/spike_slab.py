"""Spike-and-slab variable selection: a switch and a Normal coefficient for each predictor of a Gaussian regression.

The switch may multiply the coefficient (Kuo and Mallick, 1998), set its prior (George and McCulloch, 1993), or both.
Each switch is drawn with its coefficient summed out, and then that coefficient. Most visits to a predictor leave its
effect at zero and change nothing, so all are scored at once and the loop jumps straight to the next one that changes.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from jax import lax
from jax.scipy.linalg import solve_triangular

from bayesdsl.dist.improper import ConstantDensity
from bayesdsl.errors import quoted
from bayesdsl.graph import build
from bayesdsl.graph.algebra import lifted, sum_of
from bayesdsl.graph.element_dependence import dependence
from bayesdsl.graph.elimination import LARGEST_DENSE
from bayesdsl.graph.evaluate import Values, evaluate, substitute, work
from bayesdsl.graph.linear import linear_form, scalar_times_constant, weighted_form
from bayesdsl.graph.node import Node, constant, variable
from bayesdsl.graph.sums import total
from bayesdsl.kernels.gibbs import gaussian_draw
from bayesdsl.kernels.protocol import CALL_WORK, Kernel, State, States, Updates
from bayesdsl.kernels.rules import WON_THE_RACE, AlternativeDraft, Candidate, Draft
from bayesdsl.language.statements import Factor, Site, label_of
from bayesdsl.numerics.arrays import Array, positions
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program.conditionals import gaussian
from bayesdsl.program.conditionals.enumeration import value_counts
from bayesdsl.program.conditionals.gaussian import gradient, has_normal_prior, residuals
from bayesdsl.program.program import NotApplicableError, Program

_MOST_FIXED = 20
_EFFECT = "\0effect"
_TYPICAL_SHARE_ON = 0.2


@dataclass(frozen=True)
class Selection:
    """The likelihood is quadratic in the effects, `slope * coefficient`.

    Pairs of rows are for the switch off and on.
    """

    switch: Site
    coefficient: Site
    fixed: tuple[Site, ...]
    """Normal sites that are always in the regression, such as an intercept. They follow the effects in `gradient`."""
    fixed_precision: Node
    effect: Node
    gradient: Node
    precision: Node
    cross_products: Node
    """The curvature of the log likelihood is minus `precision` times this constant matrix."""
    slope: Node
    prior_mean: Node
    prior_precision: Node
    log_prior: Node


@dataclass(frozen=True)
class SpikeSlabGibbs(Kernel):
    selection: Selection
    kind = "spike_slab"

    @property
    def _nodes(self) -> list[Node]:
        s = self.selection
        return [s.effect, s.gradient, s.precision, s.slope, s.prior_mean, s.prior_precision, s.log_prior]

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        selection, size = self.selection, self.selection.switch.size
        effect, gradient, precision, slope, mean, prior_precision, log_prior = evaluate(self._nodes, values)
        everything, index = selection.cross_products.value, np.arange(size, dtype=np.int32)
        cross_products, loadings, fixed_pull = everything[:size, :size].copy(), jnp.zeros((size, 0)), jnp.zeros(0)
        if selection.fixed:  # summing them out takes a term of low rank from the curvature
            root = jnp.linalg.cholesky(
                precision * everything[size:, size:] + jnp.diag(evaluate([selection.fixed_precision], values)[0])
            )
            solved = solve_triangular(
                root, jnp.column_stack([precision * everything[size:, :size], gradient[size:]]), lower=True
            )
            loadings, fixed_pull = solved[:, :-1].T, solved[:, -1]
        gradient = gradient[:size] - loadings @ fixed_pull
        curvature = precision * np.diag(cross_products).copy() - (loadings**2).sum(axis=1)
        variance, prior_shift = 1 / (prior_precision + slope**2 * curvature), mean * prior_precision
        score = log_prior + (jnp.log(prior_precision * variance) - mean * prior_shift) / 2
        uniform, jitter = random.uniform((size,)), random.normal((size,)) * jnp.sqrt(variance)
        threshold = jnp.log(uniform / (1 - uniform)) + score[0] - score[1]

        def drawn(pull: Array) -> tuple[Array, Array, Array]:
            """Each switch, coefficient and effect, given the likelihood's slope with that effect taken out."""
            shift = [prior_shift[k] + slope[k] * pull for k in (0, 1)]
            on = (shift[1] ** 2 * variance[1] - shift[0] ** 2 * variance[0]) / 2 > threshold
            coefficient = jnp.where(on, shift[1] * variance[1] + jitter[1], shift[0] * variance[0] + jitter[0])
            return on, coefficient, jnp.where(on, slope[1], slope[0]) * coefficient

        def next_change(pull: Array, after: Array) -> Array:
            return jnp.where((index > after) & (drawn(pull)[2] != effect), index, size).min()

        def change(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            at, pull = carry
            step = jnp.where(index == at, drawn(pull)[2] - effect, 0).sum()
            row = precision * lax.dynamic_index_in_dim(cross_products, at, keepdims=False) - loadings @ loadings[at]
            pull = jnp.where(index > at, pull - step * row, pull)
            return next_change(pull, at), pull

        pull = gradient + curvature * effect
        _, pull = lax.while_loop(lambda carry: carry[0] < size, change, (next_change(pull, -1), pull))
        on, coefficient, new_effect = drawn(pull)
        updates = {selection.switch.name: on.astype(np.int64), selection.coefficient.name: coefficient}
        if selection.fixed:
            white = fixed_pull - (new_effect - effect) @ loadings + random.normal(fixed_pull.shape)
            steps = jnp.split(
                solve_triangular(root, white, lower=True, trans=1),
                np.cumsum([site.size for site in selection.fixed])[:-1],
            )
            updates |= {
                site.name: values[site.name].ravel() + step for site, step in zip(selection.fixed, steps, strict=True)
            }
        return {name: value.reshape(values[name].shape) for name, value in updates.items()}, state

    def work(self, states: States) -> float:
        size = self.selection.switch.size
        return work(self._nodes) + 80 * size + _TYPICAL_SHARE_ON * size * (25 * size + CALL_WORK)


def switches(draft: Draft) -> Iterator[Candidate]:
    """With its coefficient held fixed, a switch would hardly ever turn on."""
    program = draft.program
    for name in filter(program.is_discrete, draft.open):
        for other in [
            each for each in draft.open if each in program.neighbours(name) and has_normal_prior(program, each)
        ]:
            try:
                found = _derive(program, name, other, draft.open)
            except NotApplicableError:
                continue
            fixed = [site.name for site in found.fixed]
            words = f"exact draw of each of {found.switch.size:,} switches with its coefficient summed out, then of "
            words += "the coefficient" + (f"; {quoted(fixed)} summed out too" if fixed else "")
            reason = f"each element of '{name}' switches one coefficient of a Gaussian regression"
            yield (step := Candidate.of([name, other, *fixed], SpikeSlabGibbs(found), words, reason, exact=True))
            draft = draft.taking(step)
            break


def joint_draw_of_coefficients(draft: Draft) -> AlternativeDraft | None:
    """One at a time, the coefficients of correlated predictors crawl."""
    program = draft.program
    names = [name for name in program.sites if name not in draft.held and has_normal_prior(program, name)]

    def with_the_draw() -> Draft | None:
        with contextlib.suppress(NotApplicableError):
            joint = gaussian_draw(names, gaussian.derive(program, names, draft.points), WON_THE_RACE)
            return replace(draft, steps=(joint, *draft.steps))
        return None

    if all(step.kind != SpikeSlabGibbs.kind for step in draft.steps):
        return None
    return AlternativeDraft("joint_gaussian", "a joint Gaussian draw of the coefficients", with_the_draw)


def _derive(program: Program, switch_name: str, coefficient_name: str, open_sites: Sequence[str]) -> Selection:
    """`open_sites` names the sites that have no step yet."""
    switch, coefficient = program.sites[switch_name], program.sites[coefficient_name]
    names, prior = {switch_name, coefficient_name}, program.factors[coefficient_name]
    is_binary = (value_counts(program, switch_name) == 2).all() and not program.ranges[switch_name][0].any()
    is_worthwhile = switch.size > 1 or switch_name.endswith(label_of(""))  # a slab is often vague
    if not is_binary or switch.shape != coefficient.shape or not is_worthwhile or switch.size > LARGEST_DENSE:
        raise NotApplicableError("it is not a switch for each coefficient")
    own = [program.factors[switch_name].terms, prior.terms]
    is_normal = prior.family is nd.Normal and prior.is_plain and prior.value is coefficient.variable
    if (
        not is_normal
        or coefficient_name in own[0].reads
        or not all(_is_own(node, site) for node in own for site in (switch, coefficient))
    ):
        raise NotApplicableError("the priors tie the predictors together")
    others = [factor for factor in program.blanket(names) if factor.name not in names]
    gaussian = [each for each in residuals(program, [coefficient_name]) if each.factor.name not in names]
    if (
        len(others) != 1
        or len(gaussian) != 1
        or any(coefficient_name in node.reads for node in prior.parameters.values())
    ):
        raise NotApplicableError("more than one regression reads it")
    factor, residual, precision = gaussian[0]
    matrices = {feature: matrix for feature, matrix in linear_form(residual).matrices.items() if feature.reads & names}
    scaled = scalar_times_constant(build.broadcast(precision, residual.shape))
    if (
        len(matrices) != 1
        or scaled is None
        or not factor.mask.is_constant
        or precision.reads & names
        or residual.shape != factor.shape
    ):
        raise NotApplicableError("the regression is not a constant design times the effects")
    (effect,) = matrices
    found = dependence(effect, coefficient.variable)
    if (
        found is None
        or found.form is None
        or not found.form.is_monomial
        or not _vanishes_with(program, effect, coefficient)
        or not (_is_own(effect, switch) and _is_own(effect, coefficient))
    ):
        raise NotApplicableError("an effect is not a multiple of its own coefficient")
    stand_in = variable(_EFFECT, effect.shape)
    likelihood = _likelihood(factor.terms, effect, stand_in, names)
    columns = weighted_form(residual, np.abs(scaled[1]) * factor.mask.value.ravel()).matrices
    fixed = tuple(
        program.sites[name]
        for name in open_sites
        if name not in names and _is_fixed(program, name, factor, list(columns))
    )
    flat = [columns[site.variable].toarray() for site in fixed if program.factors[site.name].family is ConstantDensity]
    if flat and np.linalg.matrix_rank(np.hstack(flat)) < sum(each.shape[1] for each in flat):
        fixed = ()  # the posterior is improper, which their own Gaussian step will say
    root = np.hstack([columns[node].toarray() for node in (effect, *(site.variable for site in fixed))])
    priors = [program.factors[site.name] for site in fixed]
    density = sum_of([likelihood, *(total(each.terms) for each in priors)])
    spreads = [build.broadcast(each.parameters.get("scale", constant(np.inf)), each.shape) for each in priors]

    def off_and_on(node: Node) -> Node:
        rows = [substitute([node], {switch.variable: constant(np.full(switch.shape, k))})[0] for k in (0, 1)]
        return build.reshape(build.join([build.broadcast(row, switch.shape) for row in rows]), (2, switch.size))

    return Selection(
        switch,
        coefficient,
        fixed,
        lifted(lambda scale: scale**-2)(build.join([constant(np.ones(0)), *spreads])),
        build.flatten(effect),
        substitute([gradient(density, [stand_in, *(site.variable for site in fixed)])], {stand_in: effect})[0],
        lifted(jnp.abs)(scaled[0]),
        constant(root.T @ root),
        off_and_on(
            build.reshape(
                lifted(lambda slope, source_index: jnp.where(source_index >= 0, slope, 0))(
                    found.form.slope, found.source_index
                ),
                switch.shape,
            )
        ),
        off_and_on(prior.parameters["loc"]),
        off_and_on(lifted(lambda scale: scale**-2)(prior.parameters["scale"])),
        off_and_on(own[0]),
    )


def _is_fixed(program: Program, name: str, regression: Factor, features: list[Node]) -> bool:
    site, prior = program.sites[name], program.factors[name]
    is_simple = has_normal_prior(program, name) and prior.family in (nd.Normal, ConstantDensity) and prior.is_plain
    is_direct = [feature for feature in features if name in feature.reads] == [site.variable]
    is_only_child = program.children(name) == [regression] and name not in regression.parameters["scale"].reads
    has_fixed_prior = prior.value is site.variable and all(node.is_constant for node in prior.parameters.values())
    return is_simple and is_direct and is_only_child and has_fixed_prior and site.size <= _MOST_FIXED


def _vanishes_with(program: Program, effect: Node, coefficient: Site) -> bool:
    """A switch that is off may put something other than zero in the coefficient's place."""
    (rest,) = substitute([effect], {coefficient.variable: constant(np.zeros(coefficient.shape))})
    return not any(end.any() for end in program.bounds.of(rest))


def _is_own(node: Node, site: Site) -> bool:
    """Whether each element reads the site's element at its own place, if any."""
    found = dependence(node, site.variable)
    if found is None or node.size != site.size:
        return False
    source_index = found.source_index
    choices = source_index.inputs[1:] if source_index.op == "select_n" else [source_index]
    return all(
        each.is_constant and ((each.value == positions(node.shape)) | (each.value < 0)).all() for each in choices
    )


def _likelihood(terms: Node, effect: Node, stand_in: Node, names: set[str]) -> Node:
    (terms,) = substitute([terms], {effect: stand_in})
    if terms.reads & names:
        raise NotApplicableError("the regression reads it other than through the effects")
    return total(terms, [_EFFECT])
