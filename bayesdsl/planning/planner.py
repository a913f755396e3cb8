"""`plan`: the rules, in order."""

import functools
from collections.abc import Mapping
from typing import Any

from bayesdsl.compiler import interweaving
from bayesdsl.compiler.program import Program
from bayesdsl.compiler.smoothness import roughness
from bayesdsl.compiler.starts import StartFinder
from bayesdsl.errors import ModelError
from bayesdsl.kernels.block_metropolis import BlockMetropolis
from bayesdsl.kernels.nuts import NoUTurn
from bayesdsl.language.model import Model, as_model
from bayesdsl.language.statements import Statements
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.planning import exact_rules, generic_rules
from bayesdsl.planning.forward import forward_steps
from bayesdsl.planning.steps import Draft, Plan, PlannedStep
from bayesdsl.planning.user_rules import add_requested, checked_requests, user_law

RULES = (
    exact_rules.finite_sites,
    generic_rules.counts,
    exact_rules.gaussian_blocks,
    exact_rules.conjugate_pairs,
    generic_rules.scales_of_effects,
    generic_rules.independent_elements,
    generic_rules.what_is_left,
)
"""Each takes the sites that it can from those that the earlier ones left. The sweep runs in this order too."""


def plan(m: Model, kernels: Mapping[Any, Any] | None = None) -> Plan:
    """The steps of the sampler for this model, each with its reason. `kernels` overrides the choice for some sites."""
    with float64():
        return make_plan(as_model(m).statements, kernels, {})[0]


def make_plan(
    statements: Statements, kernels: Mapping[Any, Any] | None, init: Mapping[str, HostArray]
) -> tuple[Plan, StartFinder]:
    """The plan, and the finder of starts for the sites that it does not draw forward."""
    if not statements.sites:
        raise ModelError("The model has no unknowns, so there is nothing to sample. Declare one with bd.sample.")
    requests = checked_requests(statements, kernels)
    laws = {names: user_law(statements, names, request) for names, request in requests.items()}
    program = Program.of(statements)
    forward = forward_steps(program, laws)
    program = program.without(step.sites[0] for step in forward)
    starts = StartFinder(program, {name: value for name, value in init.items() if name in program.sites})
    draft = Draft(program, starts)
    for name in program.sites:
        interweaving.refuse_if_improper(program, name, draft.points)
    for names, request in requests.items():
        add_requested(draft, names, request, laws[names])
    for rule in RULES:
        rule(draft)
    asked_for = {name for names in requests for name in names}
    generic_rules.interweave(draft, asked_for)
    smooth = _smooth_sites(draft, asked_for)
    rival = functools.partial(_with_joint_nuts, program, draft.steps, forward, smooth) if smooth else None
    return Plan((*draft.steps, *forward), rival), starts


def _smooth_sites(draft: Draft, asked_for: set[str]) -> list[str]:
    """The sites for a joint NUTS step, if that would be anything new."""
    program = draft.program
    names = [name for name, site in program.sites.items() if not site.support.is_discrete and name not in asked_for]
    if roughness(program, names) is not None:
        names = [name for name in names if roughness(program, [name]) is None]
    steps = [step for step in draft.steps if set(step.sites) & set(names)]
    is_one_draw = len(steps) == 1 and (steps[0].exact or isinstance(steps[0].transition, NoUTurn))
    return [] if is_one_draw or sum(program.sites[name].size for name in names) < 2 else names


def _with_joint_nuts(program: Program, steps: list[PlannedStep], forward: list[PlannedStep], names: list[str]) -> Plan:
    kept = [
        step
        for step in steps
        if not (isinstance(step.transition, BlockMetropolis | NoUTurn) and set(step.sites) <= set(names))
    ]
    is_only_kernel = len(kept) < len(steps)
    target = generic_rules.target(program, names, seeks_mode=not any(set(step.sites) & set(names) for step in kept))
    reason = "in warm-up it gave more effective draws for its work than the plan without it"
    joint = PlannedStep(
        tuple(names), f"NUTS on {target.size:,}", False, reason, transition=NoUTurn(target, is_only_kernel)
    )
    return Plan((joint, *kept, *forward))
