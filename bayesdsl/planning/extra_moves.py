"""Moves of several sites together, added to their steps where separate updates would crawl."""

from dataclasses import replace

from bayesdsl.dist.sticks import StickBreaking
from bayesdsl.errors import quoted
from bayesdsl.graph.algebra import sum_of
from bayesdsl.graph.sums import total
from bayesdsl.kernels import ridge_moves
from bayesdsl.kernels.elementwise_metropolis import ElementwiseMetropolis
from bayesdsl.kernels.gibbs import ForwardDraw
from bayesdsl.kernels.interweaving import Interweaving
from bayesdsl.kernels.joint_moves import JointMetropolis
from bayesdsl.kernels.label_swap import SwapComponents
from bayesdsl.kernels.metropolis import BlockMetropolis
from bayesdsl.kernels.nuts import NoUTurn
from bayesdsl.kernels.prior_proposal import PriorProposal
from bayesdsl.kernels.protocol import InOrder
from bayesdsl.kernels.slice import SliceSampler
from bayesdsl.planning.plan import Draft
from bayesdsl.program import underflow
from bayesdsl.program.effects import other_form, scaled_by
from bayesdsl.program.independence import all_at_once
from bayesdsl.program.moves import grouped_conditional
from bayesdsl.program.transforms import transform_of
from bayesdsl.results.label_switching import Symmetry

_FEWEST_EFFECTS = 4


def shear_effects(draft: Draft, asked_for: set[str]) -> None:
    """Let the largest site of independent effects follow a small block that it is tied to."""
    program = draft.program
    parallel = {
        step.sites[0]: step.transition.move
        for step in draft.steps
        if isinstance(step.transition, SliceSampler | ElementwiseMetropolis)
        and step.sites[0] not in asked_for | draft.in_a_sum
        and step.transition.move.density.size == program.sites[step.sites[0]].size >= _FEWEST_EFFECTS
        and program.sites[step.sites[0]].support.is_whole_line
    }
    for index, step in enumerate(draft.steps):
        plain, names = step.transition, set(step.sites)
        if not isinstance(plain, BlockMetropolis) or names & (asked_for | draft.in_a_sum):
            continue
        tied = sorted(plain.target.others & parallel.keys(), key=lambda name: (-program.sites[name].size, name))
        if tied and plain.target.block.inverse.reads <= names:
            draft.steps[index] = step.extended(
                JointMetropolis.of(program, plain, parallel[tied[0]]), f"'{tied[0]}' follows"
            )


def interweave(draft: Draft, asked_for: set[str]) -> None:
    """Give each scale or mean of random effects a second move, in the form that the model was not written in."""
    program = draft.program
    for index, step in enumerate(draft.steps):
        for name in step.sites:
            if name in asked_for | draft.in_a_sum or isinstance(step.transition, NoUTurn):
                continue
            move, is_a_scale = (
                other_form(program, name, step.sites),
                bool(scaled_by(program, name)),
            )
            if move is not None and not asked_for & set(move.results):
                both = Interweaving(
                    SliceSampler(move), draft.steps[index].transition, transform_of(program.sites[name]).inverse
                )
                words = f"'{name}' also moves with {quoted(other for other in move.results if other != name)}"
                draft.steps[index] = draft.steps[index].extended(both, words + " against a funnel" * is_a_scale)


def undo_drift(draft: Draft, asked_for: set[str]) -> None:
    """An intercept and group effects that are updated apart can trade off against each other only slowly."""
    program = draft.program
    for index, step in enumerate(draft.steps):
        for effects in step.sites:
            if program.sites[effects].size < _FEWEST_EFFECTS or effects in asked_for | draft.in_a_sum:
                continue
            for name in program.sites:
                is_apart = name in program.neighbours(effects) and name not in {*step.sites, *asked_for}
                is_smaller = program.sites[name].size < program.sites[effects].size
                if is_apart and is_smaller and (moves := ridge_moves.against_effects(program, name, effects)):
                    both = InOrder((*map(SliceSampler, moves), draft.steps[index].transition))
                    draft.steps[index] = draft.steps[index].extended(both, f"'{effects}' also moves against '{name}'")


def leap_between_tails(draft: Draft, asked_for: set[str]) -> None:
    """A lumped tail is a narrow spike, which a slice is slow to enter or leave."""
    program = draft.program
    for index, step in enumerate(draft.steps):
        for name in sorted(program.lumped.intersection(step.sites) - asked_for):
            site, colour = program.sites[name], all_at_once(program, name)
            if not step.exact and site.law is not None and colour is not None:
                children = replace(
                    colour,
                    source_indices={
                        key: source_index for key, source_index in colour.source_indices.items() if key != name
                    },
                )
                ends = tuple(underflow.tail_powers(program, name))
                leap = PriorProposal(ForwardDraw(name, site.law), grouped_conditional(program, [name], children), ends)
                both = InOrder((leap, draft.steps[index].transition))
                draft.steps[index] = draft.steps[index].extended(both, f"'{name}' is also proposed from its prior")


def swap_components(draft: Draft, symmetry: Symmetry, asked_for: set[str]) -> None:
    labels = {name for name, renaming in symmetry.renamings.items() if renaming.is_label} or set(symmetry.renamings)
    if not symmetry.unequal_priors or asked_for & set(symmetry.renamings) or not _ranges_are_alike(draft, symmetry):
        return
    factors = draft.program.blanket(symmetry.renamings)
    priors, rest = (
        sum_of(
            total(factor.terms, symmetry.renamings)
            for factor in factors
            if (factor.name in symmetry.unequal_priors) == is_prior
        )
        for is_prior in (True, False)
    )
    index = next((k for k, step in enumerate(draft.steps) if labels & set(step.sites) - draft.in_a_sum), 0)
    has_sticks = any(draft.program.factors[name].family is StickBreaking for name in symmetry.unequal_priors)
    both = InOrder((SwapComponents(symmetry, priors, rest, always=has_sticks), draft.steps[index].transition))
    draft.steps[index] = draft.steps[index].extended(
        both,
        f"components swap to suit the prior of {quoted(symmetry.unequal_priors)}",
    )


def _ranges_are_alike(draft: Draft, symmetry: Symmetry) -> bool:
    """The densities take each site's range for granted, so a swap must not be able to leave it."""
    for name, renaming in symmetry.renamings.items():
        low, high = draft.program.ranges[name]
        if (
            low.min() < low.max()
            or high.min() < high.max()
            or (renaming.is_share and abs(low.min() + high.max() - 1) > 1e-12)
        ):
            return False
    return True
