"""Where a plan takes Hamiltonian Monte Carlo: for effects, for a large block, or as an alternative."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

from bayesdsl import thresholds
from bayesdsl.errors import quoted
from bayesdsl.graph.node import Node
from bayesdsl.kernels.adaptation import BlockTarget
from bayesdsl.kernels.carried_hmc import CarriedHamiltonian
from bayesdsl.kernels.hmc import GradientKernel, Hamiltonian
from bayesdsl.kernels.metropolis import BlockMetropolis
from bayesdsl.kernels.rules import WON_THE_RACE, AlternativeDraft, Candidate, Draft
from bayesdsl.kernels.whitened_hmc import WhitenedHamiltonian
from bayesdsl.language.statements import steps_of
from bayesdsl.program.effects import has_a_bare_funnel, is_long_gaussian_chain
from bayesdsl.program.invariances import keeping_products
from bayesdsl.program.program import Program
from bayesdsl.program.smoothness import roughness
from bayesdsl.program.standard_form import effects_among
from bayesdsl.program.whitening import Whitening

_WITH_EFFECTS = "there is no exact draw of the effects {}, and separate steps would hold one another still"


def gradient_step(names: Sequence[str], kernel: GradientKernel, reason: str = "") -> Candidate:
    return Candidate.of(names, kernel, f"{kernel.title} on {kernel.target.size:,}", reason)


def smooth_block(draft: Draft, names: list[str], marginal: Node | None) -> Candidate:
    whitened = _whitened(draft, names) if marginal is None else None
    return whitened or gradient_step(names, Hamiltonian(BlockTarget.of(draft.program, names, marginal)))


def _whitened(draft: Draft, names: list[str], reason: str = "") -> Candidate | None:
    """Not where each chain has data of its own, since each would need a fit on the host."""
    if draft.program.given or (whitening := Whitening.of(draft.program, names)) is None:
        return None
    if not whitening.is_hyperparameter.any() and keeping_products(draft.program, draft.held):
        # There is no funnel, and stand-ins that are fitted to one sign of a product are wrong for the other.
        return gradient_step(names, Hamiltonian(BlockTarget.of(draft.program, names)), reason)
    joint, words = WhitenedHamiltonian.of(whitening), f"{quoted(whitening.effects)} whitened"
    if (carried := CarriedHamiltonian.in_place_of(joint)) is None:
        return gradient_step(names, joint, reason).noting(words)
    words += f", and carried along by Metropolis on {carried.metropolis.target.size} more"
    return gradient_step(names, carried, reason).noting(words)


def effects_with_the_rest(draft: Draft) -> Iterator[Candidate]:
    """Effects that have no exact step move with all the sites that they are tied to, in place of those sites' steps."""
    program = draft.program
    for names in () if draft.is_by_site or program.given or not draft.open else program.connected([*program.sites]):
        steps = [step for step in draft.steps if not set(step.sites).isdisjoint(names)]
        left = [name for name in names if name in draft.open]
        if not left or not draft.held.isdisjoint(names) or any(map(program.is_discrete, names)):
            continue
        is_drawn = program.size(names) - program.size(left) > max(program.size(left), thresholds.LARGEST_HEAD)
        if is_drawn or any(step.closed_form is None for step in steps) or roughness(program, names):
            continue
        effects = effects_among(program, names)[0]
        pooled = [name for name in left if name in effects and (effects[name].root.reads or len(names) > 1)]
        others = [name for name in names if name not in effects and program.sites[name].size > 1]
        if program.size(pooled) < thresholds.FEWEST_WHITENED or any(_has_a_funnel(program, name) for name in others):
            continue
        yield from filter(None, [_whitened(draft, names, _WITH_EFFECTS.format(quoted(pooled)))])


def _has_a_funnel(program: Program, name: str) -> bool:
    """Whether other sites set the spread or the shape of its prior."""
    priors = [program.factors[each] for each in (name, steps_of(name)) if each in program.factors]
    return any(node.reads - {name} for prior in priors for role, node in prior.parameters.items() if role != "loc")


def site_by_site(draft: Draft) -> AlternativeDraft | None:
    """For where the effects' likelihood is so far from Gaussian that whitening leaves a funnel."""
    if not any(isinstance(step.transition.main, WhitenedHamiltonian) for step in draft.steps) or draft.is_by_site:
        return None
    return AlternativeDraft(
        "by_site",
        "a step for each site",
        lambda: replace(draft.restarted(draft.program), is_by_site=True),
        is_last_resort=True,
    )


def all_smooth_sites(draft: Draft) -> AlternativeDraft | None:
    """For sites in separate steps that are so correlated that each holds the others still."""
    program = draft.program
    names = [name for name in program.sites if not program.is_discrete(name) and name not in draft.held]
    if roughness(program, names) is not None:
        names = [name for name in names if roughness(program, [name]) is None]
    steps = [step for step in draft.steps if set(step.sites) & set(names)]
    is_one_draw = len(steps) == 1 and (steps[0].exact or steps[0].transition.main.follows_gradient)
    is_held_by_labels = draft.symmetry is not None and any(each.is_label for each in draft.symmetry.renamings.values())
    is_held_by_switches = any(program.is_discrete(name) for step in steps for name in step.sites)
    # On a long centred chain it would meet a funnel at every step.
    has_funnel = any(not step.exact and is_long_gaussian_chain(program, step.sites[0]) for step in steps)
    if is_one_draw or is_held_by_labels or is_held_by_switches or has_funnel or program.size(names) < 2:
        return None
    return AlternativeDraft(
        "hmc", "Hamiltonian Monte Carlo on all continuous parameters together", lambda: _with_hmc(draft, names)
    )


def _with_hmc(draft: Draft, names: list[str]) -> Draft:
    """HMC takes the place of the steps that cost as much as it does. The cheap ones stay, and cover its funnels."""

    def is_costly(step: Candidate) -> bool:
        is_large = not step.exact and draft.program.size(step.sites) > 1
        return is_large and not step.sums_out and set(step.sites) <= set(names)

    cheap = [step for step in draft.steps if not is_costly(step)]
    target = BlockTarget.of(draft.program, names, seeks_mode=not any(set(step.sites) & set(names) for step in cheap))
    joint = _whitened(draft, names, WON_THE_RACE) or gradient_step(names, Hamiltonian(target), WON_THE_RACE)
    joint = replace(
        joint, transition=replace(cast(Hamiltonian, joint.transition), is_only_kernel=len(cheap) < len(draft.steps))
    )
    kept = [step for step in draft.steps if not is_costly(step) or _reaches_further(draft.program, step)]
    return replace(draft, steps=(joint, *kept))


def _reaches_further(program: Program, step: Candidate) -> bool:
    """Than one step size can: into the tails of a small block, or into a funnel that no interweaving covers."""
    if step.parallel_move is not None:
        return has_a_bare_funnel(program, step.sites[0])
    kernel = step.transition.main
    return isinstance(kernel, BlockMetropolis) and kernel.tails is not None and kernel.tails.is_small_or_a_funnel
