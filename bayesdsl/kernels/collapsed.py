"""Collapsed Gibbs sampling (Liu, 1994): hyperparameters move with a site summed out, which is then redrawn."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

import numpyro.distributions as nd

from bayesdsl import thresholds
from bayesdsl.errors import quoted
from bayesdsl.graph.evaluate import work
from bayesdsl.graph.node import Node
from bayesdsl.kernels import slice as slice_sampling
from bayesdsl.kernels.adaptation import BlockTarget
from bayesdsl.kernels.metropolis import fitted_metropolis
from bayesdsl.kernels.root_scales import in_roots
from bayesdsl.kernels.rules import Candidate, Draft
from bayesdsl.program.conditionals import conjugate_pairs
from bayesdsl.program.conditionals.conjugate_pairs import Conditional
from bayesdsl.program.conditionals.gaussian import GaussianBlock
from bayesdsl.program.effects import scaled_by
from bayesdsl.program.local_scales import local_scales
from bayesdsl.program.marginalize import marginalize
from bayesdsl.program.program import Program
from bayesdsl.program.smoothness import roughness

BlockSampler = Callable[[Draft, list[str], Node | None], Candidate | None]
"""A step for connected sites, if it suits them. It may be given a marginal density in place of their conditional."""


def scales_of_gaussian_effects(draft: Draft) -> Iterator[Candidate]:
    """With the effects summed out there is no funnel, in either form, and the few sites left are easy to fit."""
    program = draft.program
    for block in [each for each in draft.closed_forms if isinstance(each, GaussianBlock)]:
        tied = set[str]().union(*map(program.neighbours, block.drawn))
        is_drawn = any(block is each for each in draft.closed_forms)
        if not is_drawn or not (names := _to_move_without(draft, block, tied)):
            continue
        marginal = marginalize(program, block, draft.points[0]).program.conditional(names)
        if program.size(names) == 1 and work([marginal]) < thresholds.CHEAP_MARGINAL:
            step = slice_sampling.by_element(program, names[0], marginal)
        else:
            target = BlockTarget.of(program, names, marginal, by_differences=True)
            is_alone = _pins_its_parameters(program, block) and not target.others
            target = in_roots(program, target) if is_alone else target
            step = fitted_metropolis(draft, names, target, is_redrawn=is_alone)
        yield (step := _without(step, list(block.drawn)))
        draft = draft.taking(step)


def few_parameters(draft: Draft, effects: Collection[str], candidates: Sequence[str]) -> list[str]:
    """Those that can move as one small block while these Gaussian sites follow; none if they are too many."""
    program, most = draft.program, thresholds.MOST_PARAMETERS_OF_STATES
    apart = {*effects, *draft.held, *(scales for name in effects for scales in local_scales(program, name))}
    names = [
        name
        for name in candidates
        if name not in apart
        and not program.is_discrete(name)
        and program.sites[name].size <= most
        and scaled_by(program, name) <= program.given.union(effects)
        and not roughness(program, [name])
    ]
    return names if program.size(names) <= most and not program.discrete_neighbours([*names, *effects]) else []


def _pins_its_parameters(program: Program, block: GaussianBlock) -> bool:
    """As the states of a series do, and the coefficients of a regression that can fit every row."""
    rows = sum(each.terms.size for each in program.blanket(block.drawn) if each.role == "likelihood")
    return block.is_banded or (block.is_dense and block.size >= max(thresholds.SATURATED * rows, thresholds.LONG_CHAIN))


def _to_move_without(draft: Draft, block: GaussianBlock, tied: set[str]) -> list[str]:
    """A block that pins its parameters down is summed out of all their steps, even those that would be exact."""
    program, names = draft.program, [name for name in draft.open if name in tied]
    if _pins_its_parameters(program, block):
        exact = [step.sites for step in draft.extensible if step.exact and tied.issuperset(step.sites)]
        names += [name for sites in exact if program.size(sites) <= thresholds.MOST_HYPERPARAMETERS for name in sites]
    elif not any(local_scales(program, name) for name in block.drawn):
        return names if _is_worth_summing_out(program, block, names) else []
    return few_parameters(draft, block.drawn, [name for name in program.sites if name in names])


def block_step(draft: Draft, names: list[str], samplers: Sequence[BlockSampler]) -> Candidate:
    """The step of the first sampler that suits these sites, with a conjugate site summed out where that pays."""
    summed = _conjugate_to_sum_out(draft, names)
    marginal = (
        None if summed is None else marginalize(draft.program, summed, draft.points[0]).program.conditional(names)
    )
    step = next(filter(None, (sampler(draft, names, marginal) for sampler in samplers)))
    return step if summed is None else _without(step, [summed.site.name])


def _without(step: Candidate, summed: list[str]) -> Candidate:
    return replace(step, kernel=f"{step.kernel}, with {quoted(summed)} summed out", sums_out=tuple(summed))


def _is_worth_summing_out(program: Program, block: GaussianBlock, names: list[str]) -> bool:
    is_cheap_to_draw = block.is_rotated and block.size > thresholds.LARGEST_ROTATED_TO_SUM_OUT
    if is_cheap_to_draw or not 0 < program.size(names) <= thresholds.MOST_HYPERPARAMETERS:
        return False
    spreads = [program.factors[name].parameters.get("scale_tril") for name in block.drawn]
    sets_a_covariance = any(node is not None and not node.reads.isdisjoint(names) for node in spreads)
    scaled = set[str]().union(*(scaled_by(program, name) for name in names))
    return (
        (sets_a_covariance or bool(scaled))
        and scaled <= block.drawn.keys()
        and not roughness(program, names)
        and not program.discrete_neighbours([*names, *block.drawn])
    )


def _conjugate_to_sum_out(draft: Draft, names: list[str]) -> Conditional | None:
    """The one that most ties these hyperparameters down, among those that are cheap to sum out."""
    program, blanket = draft.program, draft.program.blanket(names)
    if program.size(names) > thresholds.MOST_HYPERPARAMETERS:
        return None
    usable = [
        each for each in draft.closed_forms if isinstance(each, Conditional) and each.site.name not in program.lumped
    ]
    usable = [each for each in usable if each.family not in (conjugate_pairs.PARETO, conjugate_pairs.NORMAL)]
    for each in usable:  # the other parameter of one population, as its rate is to its shape
        shared = [factor for factor in blanket if each.site.name in factor.terms.reads and factor.terms.size > 1]
        if each.site.size == 1 and any(factor.family in (nd.Gamma, nd.InverseGamma) for factor in shared):
            return each
    children = [each for each in usable if each.site.size > 1 and each.site.name in {factor.name for factor in blanket}]
    return max(children, key=lambda each: each.site.size, default=None)
