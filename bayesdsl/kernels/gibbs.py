"""Gibbs draws from closed forms: conjugate pairs, and blocks of Gaussian sites."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np

from bayesdsl import thresholds
from bayesdsl.errors import quoted
from bayesdsl.graph import build
from bayesdsl.graph.algebra import add
from bayesdsl.graph.evaluate import Values, evaluate, substitute, work
from bayesdsl.graph.node import constant
from bayesdsl.kernels.protocol import CALL_WORK, InOrder, Kernel, State, States, Updates
from bayesdsl.kernels.rules import Candidate, Draft, Rejection, in_parallel
from bayesdsl.language.statements import Site
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program.conditionals import conjugate, gaussian
from bayesdsl.program.conditionals.conjugate_pairs import Conditional
from bayesdsl.program.conditionals.gaussian import NOISE, GaussianBlock, residuals
from bayesdsl.program.effects import scaled_by
from bayesdsl.program.independence import colouring
from bayesdsl.program.program import NotApplicableError, Program

VARIATE_WORK = 40
"""The counted work of one random variate."""


@dataclass(frozen=True)
class ConjugateDraw(Kernel):
    conditional: Conditional
    kind = "conjugate"

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        parameters = evaluate(self.conditional.parameters, values)
        name, drawn = self.conditional.site.name, self.conditional.family.draw(random, *parameters)
        return {name: jnp.where(jnp.isnan(drawn), values[name], drawn)}, state  # NaN would spread to every site

    def work(self, states: States) -> float:
        return work(self.conditional.parameters) + VARIATE_WORK * self.conditional.site.size + 3 * CALL_WORK


@dataclass(frozen=True)
class GaussianDraw(Kernel):
    block: GaussianBlock
    kind = "gaussian"

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        drawn = evaluate(list(self.block.drawn.values()), {**values, NOISE: random.normal((self.block.size,))})
        # The factorisation can fail at extreme scales. That depends on other sites alone, so staying put is valid.
        is_sound = jnp.isfinite(sum(each.sum() for each in drawn))
        return {
            name: jnp.where(is_sound, new, values[name]) for name, new in zip(self.block.drawn, drawn, strict=True)
        }, state

    def work(self, states: States) -> float:
        return work(list(self.block.drawn.values())) + VARIATE_WORK * self.block.size + 3 * CALL_WORK


def conjugate_pairs(draft: Draft) -> Iterator[Candidate | Rejection]:
    return (_conjugate(draft, name) for name in draft.open if not draft.program.is_discrete(name))


def gaussian_blocks(draft: Draft) -> Iterator[Candidate | Rejection]:
    """As many Normal sites as are affine together, in one draw."""
    for names in gaussian.affine_blocks(draft.program, draft.open):
        is_lone = len(names) == 1 and not _has_a_moving_scale(draft.program, names[0])
        yield (found := _alone(draft, names[0]) if is_lone else _crossed(draft, names) or _joint(draft, names))
        if isinstance(found, Rejection) and len(names) > 1:
            yield from (Rejection(name, found.reason) for name in names)
            yield from (_alone(draft, name) for name in names)


def gaussian_draw(names: Sequence[str], block: GaussianBlock, reason: str) -> Candidate:
    words = f"exact joint Gaussian draw of {block.size:,} ({block.method})"
    return Candidate.of(names, GaussianDraw(block), words, reason, exact=True, closed_form=block)


def _conjugate(draft: Draft, name: str) -> Candidate | Rejection:
    program, site = draft.program, draft.program.sites[name]
    try:
        conditional = conjugate.derive(program, name)
        conjugate.confirm(program, conditional, draft.points)
    except NotApplicableError as error:
        return Rejection(name, str(error))
    if conditional.family.whole and site.size == 1 and _is_tied_by_a_residual(program, name):
        return Rejection(name, "its truncated conditional is known, but other sites would hold it still")
    reason = "only its prior reads it"
    if children := program.children(name):
        families = " and ".join(dict.fromkeys(child.family_name for child in children))
        reason = (
            f"its {program.factors[name].family_name} prior is conjugate to the {families} "
            f"{quoted(child.name for child in children)}"
        )
    words = f"exact {conditional.family.name} draw{in_parallel(site.size // math.prod(site.event_shape))}"
    return Candidate.of([name], ConjugateDraw(conditional), words, reason, exact=True, closed_form=conditional)


def _is_tied_by_a_residual(program: Program, name: str) -> bool:
    """As a coefficient is to others, or a hyperparameter to its effects. The later rules move those together."""
    tied = set[str]()
    for child in program.children(name):
        mean = child.parameters.get("loc", child.value)
        tied |= child.value.reads | (mean.reads if name in mean.reads else set())
    return not all(map(program.is_discrete, tied - program.given - {name}))


def _alone(draft: Draft, name: str) -> Candidate | Rejection:
    """By element if its elements are independent, which needs no factorisation."""
    found = _conjugate(draft, name)
    return _joint(draft, [name]) if isinstance(found, Rejection) else found


def _joint(draft: Draft, names: list[str], block: GaussianBlock | None = None) -> Candidate | Rejection:
    try:
        block = block or gaussian.derive(draft.program, names, draft.points)
    except NotApplicableError as error:
        return Rejection(names[0], str(error))
    means = [factor.name for factor in draft.program.blanket(names) if factor.name not in names]
    reason = "Normal or flat priors" + (f", and linear in the mean of {quoted(means)}" if means else "")
    return gaussian_draw(names, block, reason)


def _has_a_moving_scale(program: Program, name: str) -> bool:
    """Such effects may be summed out later, which takes them as a block even if they are independent."""
    is_mixed = bool(program.discrete_neighbours([name]))
    return not is_mixed and any(name in scaled_by(program, other) for other in program.neighbours(name))


def _crossed(draft: Draft, names: list[str]) -> Candidate | Rejection | None:
    """Crossed factors would fill in a joint draw, so each goes in turn.

    The small sites are drawn with every factor, which removes their drift against it (Papaspiliopoulos, Roberts and
    Zanella, 2020). So are the coefficients of a regression, of which a term reads many at once.
    """
    program, largest = draft.program, thresholds.LARGEST_SHARED_SITE
    large = [name for name in names if program.sites[name].size > largest and colouring(program, name) is not None]
    shared = [name for name in names if name not in large]
    if len(large) < 2:
        return None

    def attempt(factors: list[str]) -> GaussianBlock | None:
        with contextlib.suppress(NotApplicableError):
            sites = [name for name in names if name in shared + factors]
            return gaussian.derive(program, sites, draft.points, program.size(shared) + largest)
        return None

    if (whole := attempt(large)) is not None:
        return _joint(draft, names, whole)
    blocks: dict[tuple[str, ...], GaussianBlock] = {}
    for name in large:
        for factors in [*(blocks if len(large) > 2 else ()), ()]:
            if (block := attempt([*factors, name])) is not None:
                blocks.pop(factors, None)
                blocks[*factors, name] = block
                break
        else:
            return None
    order = ", then ".join(quoted(factors) for factors in blocks)
    words = f"exact joint Gaussian draws of {order}" + (f", each with {quoted(shared)}" if shared else "")
    reason = "Normal or flat priors and a linear mean; the factors are crossed, so one draw would need a dense matrix"
    draws = list(blocks.values())
    free = [name for name in names if program.sites[name].support.is_whole_line]
    intercepts = set(shared).intersection(free)
    has_intercept = intercepts and not any(program.factors[name].terms.reads & intercepts for name in large)
    if free and not has_intercept:
        with contextlib.suppress(NotApplicableError):
            draws.append(_common_shifts(program, free, draft.points))
            words += ", then of a common shift of each site"
    return Candidate.of(names, InOrder(tuple(map(GaussianDraw, draws))), words, reason, exact=True)


def _common_shifts(program: Program, names: Sequence[str], points: Sequence[Values]) -> GaussianBlock:
    """For the sites of a Gaussian block: an exact draw of one shift for each, added to all its elements."""
    shift, still = Site.auxiliary("shift", (len(names),)), np.zeros(len(names))
    variables = [program.sites[name].variable for name in names]
    moved = {node: add(node, build.take(shift.variable, np.array(k))) for k, node in enumerate(variables)}
    factors = [each.factor.rewritten(lambda roots: substitute(roots, moved)) for each in residuals(program, names)]
    shifted = Program(program.sites, {factor.name: factor for factor in factors}).with_site(shift)
    block = gaussian.derive(shifted, [shift.name], [{**at, shift.name: still} for at in points])
    (drawn,) = substitute([block.drawn[shift.name]], {shift.variable: constant(still)})
    return replace(
        block, drawn=dict(zip(names, substitute(list(moved.values()), {shift.variable: drawn}), strict=True))
    )
