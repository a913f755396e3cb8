"""The costlier plan that warm-up tries when the first one mixes slowly."""

import contextlib
import dataclasses
import functools

from bayesdsl.kernels.gibbs import GaussianDraw
from bayesdsl.kernels.latent_gaussian import AuxiliaryGradient
from bayesdsl.kernels.nuts import NoUTurn
from bayesdsl.kernels.spike_slab import SpikeSlabGibbs
from bayesdsl.planning import generic_rules
from bayesdsl.planning.plan import Alternative, Draft, Plan, PlannedStep
from bayesdsl.program.conditionals import gaussian
from bayesdsl.program.conditionals.gaussian import has_normal_prior
from bayesdsl.program.program import NotApplicableError
from bayesdsl.program.smoothness import roughness

_REASON = "in warm-up it gave more effective draws for its work than the plan without it"


def with_rival(plan: Plan, draft: Draft, asked_for: set[str]) -> Plan:
    program = draft.program
    names = [name for name, site in program.sites.items() if not site.support.is_discrete and name not in asked_for]
    if any(isinstance(step.transition, SpikeSlabGibbs) for step in plan.steps):
        normal = [name for name in names if has_normal_prior(program, name)]
        words = "a joint Gaussian draw of the coefficients"
        return dataclasses.replace(
            plan, rival=Alternative(words, functools.partial(_with_gaussian_draw, plan, draft, normal))
        )
    if roughness(program, names) is not None:
        names = [name for name in names if roughness(program, [name]) is None]
    steps = [step for step in plan.steps if set(step.sites) & set(names)]
    is_one_draw = len(steps) == 1 and (steps[0].exact or isinstance(steps[0].transition, NoUTurn))
    is_held_by_labels = plan.symmetry is not None and any(each.is_label for each in plan.symmetry.renamings.values())
    if any(isinstance(step.transition, AuxiliaryGradient) for step in steps):
        return plan  # NUTS on a long centred chain would meet a funnel at every step
    if is_one_draw or is_held_by_labels or sum(program.sites[name].size for name in names) < 2:
        return plan
    return dataclasses.replace(
        plan, rival=Alternative("NUTS on all smooth sites together", functools.partial(_with_nuts, plan, draft, names))
    )


def _with_gaussian_draw(plan: Plan, draft: Draft, names: list[str]) -> Plan | None:
    with contextlib.suppress(NotApplicableError):
        block = gaussian.derive(draft.program, names, draft.points)
        words = f"exact joint Gaussian draw of {block.size:,} ({block.method})"
        joint = PlannedStep(tuple(names), words, True, _REASON, transition=GaussianDraw(block))
        return dataclasses.replace(plan, steps=(joint, *plan.steps), rival=None)
    return None


def _with_nuts(plan: Plan, draft: Draft, names: list[str]) -> Plan:
    """NUTS takes the place of the steps that cost as much as it does. The cheap ones stay, and cover its funnels."""
    program = draft.program

    def is_replaced(step: PlannedStep) -> bool:
        is_costly = not step.exact and sum(program.sites[name].size for name in step.sites) > 1
        return is_costly and set(step.sites) <= set(names) - draft.in_a_sum

    kept = [step for step in plan.steps if not is_replaced(step)]
    target = generic_rules.target(program, names, seeks_mode=not any(set(step.sites) & set(names) for step in kept))
    nuts = NoUTurn(target, is_only_kernel=len(kept) < len(plan.steps))
    joint = PlannedStep(tuple(names), f"NUTS on {target.size:,}", False, _REASON, transition=nuts)
    return dataclasses.replace(plan, steps=(joint, *kept), rival=None)
