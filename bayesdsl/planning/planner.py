"""`plan`: the rules in order. This file is the only one that lists them, and each is written beside its kernel."""

import contextlib
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from bayesdsl.errors import ModelError
from bayesdsl.graph.node import Node
from bayesdsl.kernels import (
    augmentation,
    collapsed,
    covariance,
    discrete_gibbs,
    elementwise_metropolis,
    gibbs,
    gradient_rules,
    joint_moves,
    label_swap,
    latent_gaussian,
    metropolis,
    prior_draws,
    spike_slab,
    summed_out,
    tied_counts,
    unit_metropolis,
)
from bayesdsl.kernels import slice as slice_sampling
from bayesdsl.kernels.requests import Gibbs
from bayesdsl.kernels.rules import AlternativeDraft, Candidate, Draft
from bayesdsl.kernels.user import RequestedStep, requested_steps
from bayesdsl.language.model import Model, as_model
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.numerics.stopwatch import phase
from bayesdsl.planning.plan import Alternative, Plan
from bayesdsl.program import symmetry, underflow
from bayesdsl.program.initialize import StartFinder, UnrolledFinder
from bayesdsl.program.program import Program
from bayesdsl.program.propriety import refuse_if_improper
from bayesdsl.program.rolling import Rolling, roll
from bayesdsl.program.zero_sums import without_zero_sums
from bayesdsl.results.label_switching import Symmetry

RULES = (
    tied_counts.counts_under_equalities,
    spike_slab.switches,
    discrete_gibbs.hidden_markov_states,
    discrete_gibbs.tied_sites,
    discrete_gibbs.finite_sites,
    slice_sampling.counts,
    latent_gaussian.latent_blocks,
    gibbs.gaussian_blocks,
    gibbs.conjugate_pairs,
    slice_sampling.local_scales_of_coefficients,
    collapsed.scales_of_gaussian_effects,
    unit_metropolis.independent_units,
    gradient_rules.effects_with_the_rest,
    slice_sampling.scales_of_effects,
    elementwise_metropolis.independent_elements,
)
"""Each proposes steps for some of the sites that the earlier ones left open."""

BLOCK_SAMPLERS = (slice_sampling.scalar, joint_moves.sheared_block, metropolis.small_block, gradient_rules.smooth_block)
"""The sites that are left move in connected blocks. A rough one takes slices, and any other the first of these."""

JOINT_MOVES = (
    joint_moves.interweave,
    joint_moves.shift_along_ridges,
    covariance.propose_whole_covariances,
    joint_moves.shift_and_scale_products,
    prior_draws.leap_between_tails,
    label_swap.swap_components,
)
"""Each proposes further moves, once every site has a step."""

ALTERNATIVES = (
    tied_counts.joint_counts,
    spike_slab.joint_draw_of_coefficients,
    summed_out.the_other_way,
    gradient_rules.site_by_site,
    gradient_rules.all_smooth_sites,
    augmentation.augmented_gibbs,
    prior_draws.lumped_tails,
)
"""Each may propose another plan, given the first."""


def plan(m: Model, kernels: Mapping[Any, Any] | None = None) -> Plan:
    """Show which sampler each parameter of a model gets, and why.

    Args:
        m: A model with its data bound.
        kernels: Your own choice of sampler for some parameters, as `{name or tuple of names: kernel}`, with kernels
            from `bd.kernels`.

    Returns:
        A `Plan`. Its `.steps` are in the order in which each iteration runs them. A step has `.sites` (the parameters
        that it updates), `.kind` (the method's name), `.kernel` (the method in words), `.exact` and `.reason`.

    Example:
        >>> @bd.model
        ... def coin(heads, tosses):
        ...     p = bd.sample("p", dist.Beta(1, 1))
        ...     bd.observe("heads", dist.Binomial(tosses, p), heads)
        >>> (step,) = bd.plan(coin(7, 10)).steps
        >>> step.sites, step.kind, step.kernel
        (('p',), 'conjugate', 'exact Beta draw')
    """
    with float64():
        statements = as_model(m).statements
        found = make_plan(Program.of(statements), requested_steps(statements, kernels))[0]
        return replace(found, steps=found.unrolled_steps)


def make_plan(
    program: Program,
    requested: Sequence[RequestedStep] = (),
    init: Mapping[str, HostArray] | None = None,
    *,
    may_seek_modes_again: bool = True,
) -> tuple[Plan, StartFinder]:
    """The plan, and the finder of starts for the sites that it does not draw forward.

    The program's `given` sites get no step, and need values in `init`.
    """
    if not program.sites:
        raise ModelError("The model has no parameters, so there is nothing to sample. Declare one with bd.sample.")
    needed, init = set[str]().union(*(step.reads(program) for step in requested)), init or {}
    # A Gibbs step of the user's may look any site up by its name.
    reads_all = any(isinstance(step.request, Gibbs) for step in requested)
    program, readings = without_zero_sums(program, program.sites if reads_all else needed)
    planned = functools.partial(_planned, requested, needed, init, may_seek_modes_again, readings)
    may_roll = not program.given and not reads_all
    kept = set(needed)
    with contextlib.suppress(ModelError):  # the program as it was written is refused in the user's own terms
        while may_roll and (rolled := roll(program, kept, init)) is not None:
            vectors, rolling = rolled
            found, finder = planned(vectors, rolling)
            # The draws of a mixture are sorted site by site, so its components cannot be spread over several.
            renamings = found.symmetry.renamings if found.symmetry else {}
            if not (spread := {name for name, each in renamings.items() if each.axes} - vectors.sites.keys()):
                forward = rolling.names(vectors.sites.keys() - finder.program.sites.keys())
                if (named := UnrolledFinder(program.without(forward), finder, rolling)).agrees:
                    return found, named
                break
            kept |= spread
    return planned(program, Rolling())


def _planned(
    requested: Sequence[RequestedStep],
    needed: Collection[str],
    init: Mapping[str, HostArray],
    may_seek_modes_again: bool,
    readings: Mapping[Node, Node],
    program: Program,
    rolling: Rolling,
) -> tuple[Plan, StartFinder]:
    draft, forward = first_draft(program, needed, rolling.joined(init))
    if not program.given:  # the proofs need the data
        refuse_if_improper(draft.program, draft.points)
    requests = {step.names: step for step in requested}
    draft = replace(draft, requests=requests, may_seek_modes_again=may_seek_modes_again)
    first = _completed(summed_out.where_it_pays(draft))

    def as_plan(complete: Draft, kind: str) -> Plan:
        return replace(_as_plan(complete, forward, kind, alternatives, rolling), readings=readings)

    def built(other: AlternativeDraft) -> Plan | None:
        with float64(), phase("compile"):
            begun = other.draft()
            return None if begun is None else as_plan(_completed(begun), other.kind)

    alternatives = tuple(
        Alternative(
            other.kind,
            other.words,
            functools.cache(functools.partial(built, other)),
            other.is_safeguard,
            other.is_last_resort,
        )
        for rule in ALTERNATIVES
        if (other := rule(first)) is not None
    )
    return as_plan(first, "first"), draft.starts


def first_draft(
    program: Program, needed: Collection[str] = (), init: Mapping[str, HostArray] | None = None
) -> tuple[Draft, tuple[Candidate, ...]]:
    """A draft with no steps yet; and those of the sites that no data depend on, which it leaves out unless needed."""
    rewrite = prior_draws.without_unread_sites(program, needed)
    program = rewrite.program
    program.refuse_unreachable_atoms()
    starts = StartFinder(program, {name: value for name, value in (init or {}).items() if name in program.sites})
    return Draft(program, starts), rewrite.after


def _completed(draft: Draft) -> Draft:
    """With a step for every site, and the joint moves. One that has those already stays as it is."""
    if draft.is_complete:
        return draft
    draft = functools.reduce(Draft.taking, [make(draft) for make in draft.requests.values()], draft)
    for rule in RULES:
        draft = functools.reduce(Draft.taking, rule(draft), draft)
    for names in draft.program.connected(draft.open):
        draft = draft.taking(
            slice_sampling.rough_block(draft, names) or collapsed.block_step(draft, names, BLOCK_SAMPLERS)
        )
    draft = replace(draft, symmetry=draft.symmetry or symmetry.find(draft.program, draft.points), is_complete=True)
    for moves in JOINT_MOVES:
        draft = functools.reduce(Draft.extended, moves(draft), draft)
    if not draft.starts.labelled:
        return draft
    # Labels go last, so that the first sweep fits the components to the labels that the chain starts with.
    return replace(
        draft, steps=tuple(sorted(draft.steps, key=lambda step: all(map(draft.program.is_discrete, step.sites))))
    )


def _as_plan(
    draft: Draft, forward: Sequence[Candidate], kind: str, alternatives: Sequence[Alternative], rolling: Rolling
) -> Plan:
    program, words = draft.program, "its mass beyond the floats is lumped at their end"
    steps = [step.noting(words) if program.lumped.intersection(step.sites) else step for step in draft.steps]
    powers = {name: underflow.tail_powers(program, name) for name in program.sites if name not in program.lumped}
    collapsed_sites = {name for step in steps if step.sums_out for name in (*step.sites, *step.sums_out)}
    read_by_parents = {
        name
        for name, found in powers.items()
        if (parents := set[str]().union(*(power.reads for power in found.values())))
        and not {name, *parents} <= collapsed_sites
    }
    exposed = read_by_parents.union(*(step.sites for step in steps if not step.exact))
    harmed = {
        each: tuple(found)
        for name, found in powers.items()
        if found and name in exposed
        for each in rolling.names([name])
    }
    others = tuple(each for each in alternatives if each.kind != kind)
    redraws, mixture = draft.summed or ((), draft.symmetry)
    mixture = mixture and _unrolled(mixture, rolling)
    steps = [*draft.opening, *steps, *redraws, *forward]
    return Plan(tuple(steps), kind, others, mixture, harmed, bool(read_by_parents), rolling)


def _unrolled(mixture: Symmetry, rolling: Rolling) -> Symmetry:
    renamings = {name: each for vector, each in mixture.renamings.items() for name in rolling.names([vector])}
    return replace(mixture, renamings=renamings, unequal_priors=rolling.names(mixture.unequal_priors))
