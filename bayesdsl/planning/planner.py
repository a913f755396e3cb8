"""`plan`: the rules, in order."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from bayesdsl.errors import ModelError
from bayesdsl.kernels.user import UserLaw
from bayesdsl.language.model import Model, as_model
from bayesdsl.language.statements import Statements
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.planning import exact_rules, extra_moves, generic_rules
from bayesdsl.planning.alternatives import with_rival
from bayesdsl.planning.forward import forward_steps
from bayesdsl.planning.plan import Draft, Plan, PlannedStep, Underflow
from bayesdsl.planning.user_rules import Requests, add_requested, checked_requests, user_law
from bayesdsl.program import symmetry, underflow
from bayesdsl.program.initialize import StartFinder
from bayesdsl.program.program import Program
from bayesdsl.program.propriety import refuse_if_improper

RULES = (
    exact_rules.switches,
    exact_rules.chains_of_states,
    exact_rules.finite_sites,
    generic_rules.counts,
    exact_rules.gaussian_blocks,
    exact_rules.conjugate_pairs,
    generic_rules.scales_of_gaussian_effects,
    generic_rules.scales_of_effects,
    generic_rules.gaussian_chains,
    generic_rules.independent_elements,
    generic_rules.what_is_left,
)
"""Each takes the sites that it can from those that the earlier ones left."""


def plan(m: Model, kernels: Mapping[Any, Any] | None = None) -> Plan:
    """The steps of the sampler for this model, each with its reason.

    Args:
        m: A model with its data bound.
        kernels: `{site or tuple of sites: kernel}`, from `bd.kernels`, to override the choice for those sites.

    Returns:
        A `Plan`. Its `.steps` are in the order of a sweep, and each has `.sites`, `.kernel` (in words), `.exact` and
        `.reason`.

    Example:
        >>> @bd.model
        ... def coin(heads, tosses):
        ...     p = bd.sample("p", dist.Beta(1, 1))
        ...     bd.observe("heads", dist.Binomial(tosses, p), heads)
        >>> (step,) = bd.plan(coin(7, 10)).steps
        >>> step.sites, step.kernel
        (('p',), 'exact Beta draw')
    """
    with float64():
        return make_plan(as_model(m).statements, kernels, {})[0]


def make_plan(
    statements: Statements,
    kernels: Mapping[Any, Any] | None,
    init: Mapping[str, HostArray],
    given: frozenset[str] = frozenset(),
) -> tuple[Plan, StartFinder]:
    """The plan, and the finder of starts for the sites that it does not draw forward. `given` sites get no step."""
    if not statements.sites:
        raise ModelError("The model has no unknowns, so there is nothing to sample. Declare one with bd.sample.")
    requests = checked_requests(statements, kernels)
    laws = {names: user_law(statements, names, request) for names, request in requests.items()}
    draft, forward = first_draft(statements, laws, init, given)
    if not given:  # the proofs need the data
        refuse_if_improper(draft.program, draft.points)
    completed = functools.partial(_completed, requests=requests, laws=laws, forward=forward)
    return completed(draft, again=completed), draft.starts


def _completed(
    draft: Draft,
    requests: Requests,
    laws: Mapping[tuple[str, ...], UserLaw | None],
    forward: Sequence[PlannedStep],
    again: Callable[[Draft], Plan] | None = None,
) -> Plan:
    """The plan from a draft with no steps. `again` plans a second draft, should draws underflow."""
    program, starts, given = draft.program, draft.starts, draft.program.given
    for names, request in requests.items():
        add_requested(draft, names, request, laws[names])
    for rule in RULES:
        rule(draft)
    asked_for = {name for names in requests for name in names} | given
    if not given:  # a shear seeks a mode for each chain, on the host
        extra_moves.shear_effects(draft, asked_for)
    extra_moves.interweave(draft, asked_for)
    extra_moves.undo_drift(draft, asked_for)
    extra_moves.leap_between_tails(draft, asked_for)
    mixture = symmetry.find(program, draft.points)
    if mixture is not None:
        extra_moves.swap_components(draft, mixture, asked_for)
    if starts.labelled:
        # Labels go last, so that the first sweep fits the components to the labels that the chain starts with.
        draft.steps.sort(key=lambda step: all(program.sites[name].support.is_discrete for name in step.sites))
    fallback = None if again is None else _against_underflow(draft, again)
    return with_rival(Plan((*draft.steps, *forward), symmetry=mixture, underflow=fallback), draft, asked_for)


def _against_underflow(draft: Draft, planned: Callable[[Draft], Plan]) -> Underflow | None:
    program = draft.program
    powers = {name: found for name in program.sites if (found := underflow.tail_powers(program, name))}
    parents = {name: set[str]().union(*(power.reads for power in found.values())) for name, found in powers.items()}

    def build() -> Plan:
        plan = planned(Draft(underflow.with_lumped_tails(program, powers), draft.starts))
        words = "its mass beyond the floats is lumped at their end"
        steps = (step.extended(step.transition, words) if powers.keys() & step.sites else step for step in plan.steps)
        return replace(plan, steps=tuple(steps), rival=None)

    read = frozenset(name for name in powers if parents[name] and not {name, *parents[name]} <= draft.in_a_sum)
    return Underflow({name: tuple(found) for name, found in powers.items()}, read, build) if powers else None


def first_draft(
    statements: Statements,
    laws: Mapping[tuple[str, ...], UserLaw | None],
    init: Mapping[str, HostArray],
    given: frozenset[str] = frozenset(),
) -> tuple[Draft, list[PlannedStep]]:
    """A draft with no steps yet, and the steps of the sites that are left out of it to be drawn forward."""
    program = replace(Program.of(statements), given=given)
    forward = forward_steps(program, laws)
    program = program.without(step.sites[0] for step in forward)
    program.refuse_unreachable_atoms()
    starts = StartFinder(program, {name: value for name, value in init.items() if name in program.sites})
    return Draft(program, starts), forward
