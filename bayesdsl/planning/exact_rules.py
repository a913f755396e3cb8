"""Rules that give exact draws."""

import contextlib
import math

from bayesdsl.errors import quoted
from bayesdsl.kernels import ridge_moves, spike_slab
from bayesdsl.kernels.gibbs import ConjugateDraw, Enumerate, ForwardBackward, GaussianDraw
from bayesdsl.kernels.protocol import InOrder
from bayesdsl.kernels.spike_slab import SpikeSlabGibbs
from bayesdsl.planning.plan import Draft, connected, in_parallel
from bayesdsl.program import effects
from bayesdsl.program.conditionals import conjugate, enumeration, gaussian, hmm
from bayesdsl.program.conditionals.gaussian import has_normal_prior, residuals
from bayesdsl.program.independence import colouring
from bayesdsl.program.program import NotApplicableError, Program

_LARGEST_SHARED = 30


def switches(draft: Draft) -> None:
    """Variable selection. With its coefficient held fixed, a switch would hardly ever turn on."""
    program = draft.program
    for name in [name for name in draft.open if program.sites[name].support.is_discrete]:
        for other in [
            other for other in draft.open if other in program.neighbours(name) and has_normal_prior(program, other)
        ]:
            with contextlib.suppress(NotApplicableError):
                found = spike_slab.derive(program, name, other, draft.open)
                kernel = (
                    f"exact draw of each of {found.switch.size:,} switches with its coefficient summed out, then of "
                    "the coefficient"
                )
                kernel += f"; {quoted(site.name for site in found.fixed)} summed out too" if found.fixed else ""
                reason = f"each element of '{name}' switches one coefficient of a Gaussian regression"
                draft.add(
                    [name, other, *(site.name for site in found.fixed)],
                    kernel,
                    SpikeSlabGibbs(found),
                    reason,
                    exact=True,
                )
                break


def chains_of_states(draft: Draft) -> None:
    for name in [name for name in draft.open if draft.program.sites[name].support.is_discrete]:
        if (chain := hmm.derive(draft.program, name)) is not None:
            chains, length = chain.single.shape
            kernel = (
                f"forward filtering and backward sampling of {length:,} steps of {chain.states} "
                f"states{in_parallel(chains)}"
            )
            draft.add(
                [name], kernel, ForwardBackward(chain), "no term reads more than two neighbours in time", exact=True
            )


def finite_sites(draft: Draft) -> None:
    """Score every value. Small sets of tied elements go jointly, since one at a time they can freeze."""
    program = draft.program
    discrete = [name for name in draft.open if program.sites[name].support.is_discrete]
    finite = [name for name in discrete if enumeration.value_counts(program, name).max() <= enumeration.MOST_VALUES]
    for names in connected(finite, program.neighbours):
        if (found := enumeration.jointly(program, names)) is not None:
            choice, colour = found
            kernel = f"joint enumeration of {choice.states} states{in_parallel(colour.count)}"
            draft.add(
                names, kernel, Enumerate(choice), "the elements are tied together, and their states are few", exact=True
            )
    for name in [name for name in discrete if name in draft.open]:
        try:
            choices, how = enumeration.by_element(program, name)
        except NotApplicableError as miss:
            draft.miss(name, miss)
            continue
        kernel = f"enumeration of {max(choice.states for choice in choices):,} values" + (f", {how}" if how else "")
        draft.add(
            [name], kernel, InOrder(tuple(map(Enumerate, choices))), "it is discrete, with a finite support", exact=True
        )


def gaussian_blocks(draft: Draft) -> None:
    """As many Normal sites as are affine together, in one draw."""
    program = draft.program
    candidates = [name for name in draft.open if has_normal_prior(program, name) and is_gaussian(program, [name])]
    for group in connected(candidates, program.neighbours):
        for block in affine_blocks(program, group):
            if (
                len(block) == 1
                and not _has_a_moving_scale(program, block[0])
                and _conjugate(draft, block[0], quietly=True)
            ):
                continue
            if not _crossed(draft, block) and not _gaussian(draft, block) and len(block) > 1:
                for name in block:
                    if not _conjugate(draft, name, quietly=True):
                        _gaussian(draft, [name])


def _has_a_moving_scale(program: Program, name: str) -> bool:
    """Such effects may be summed out later, which takes them as a block even if they are independent."""
    is_mixed = any(program.sites[other].support.is_discrete for other in program.neighbours(name))
    return not is_mixed and any(name in effects.scaled_by(program, other) for other in program.neighbours(name))


def _crossed(draft: Draft, names: list[str]) -> bool:
    """Crossed factors would fill in a joint draw, so each goes in turn.

    The small sites are drawn with every factor, which removes their drift against it (Papaspiliopoulos, Roberts and
    Zanella, 2020).
    """
    program = draft.program
    large = [name for name in names if program.sites[name].size > _LARGEST_SHARED and not _is_design(program, name)]
    shared = [name for name in names if name not in large]
    if len(large) < 2:
        return False
    core = sum(program.sites[name].size for name in shared) + _LARGEST_SHARED

    def attempt(factors: list[str]) -> gaussian.GaussianBlock | None:
        with contextlib.suppress(NotApplicableError):
            return gaussian.derive(program, [name for name in names if name in shared + factors], draft.points, core)
        return None

    blocks: dict[tuple[str, ...], gaussian.GaussianBlock] = {}
    if (whole := attempt(large)) is not None:
        _add_gaussian(draft, names, whole)
        return True
    for name in large:
        for factors in [*(blocks if len(large) > 2 else ()), ()]:
            if (block := attempt([*factors, name])) is not None:
                blocks.pop(factors, None)
                blocks[*factors, name] = block
                break
        else:
            return False
    order = ", then ".join(quoted(factors) for factors in blocks)
    kernel = f"exact joint Gaussian draws of {order}" + (f", each with {quoted(shared)}" if shared else "")
    reason = "Normal or flat priors and a linear mean; the factors are crossed, so one draw would need a dense matrix"
    draws = list(blocks.values())
    if not shared or any(
        program.factors[name].terms.reads & set(shared) for name in large
    ):  # no intercept to drift against
        with contextlib.suppress(NotApplicableError):
            draws.append(ridge_moves.common_shifts(program, names, draft.points))
            kernel += ", then of a common shift of each site"
    draft.add(names, kernel, InOrder(tuple(map(GaussianDraw, draws))), reason, exact=True)
    return True


def _is_design(program: Program, name: str) -> bool:
    """Whether terms read many of its elements at once, as with the coefficients of a regression."""
    return colouring(program, name) is None


def is_gaussian(program: Program, names: list[str]) -> bool:
    try:
        residuals(program, names)
    except NotApplicableError:
        return False
    return True


def affine_blocks(program: Program, names: list[str]) -> list[list[str]]:
    """Sites that multiply each other fall into different blocks."""
    if is_gaussian(program, names):
        return [names]
    blocks: list[list[str]] = []
    for name in names:
        block = next((block for block in blocks if is_gaussian(program, [*block, name])), None)
        blocks.append([name]) if block is None else block.append(name)
    return [part for block in blocks for part in connected(block, program.neighbours)]


def _gaussian(draft: Draft, names: list[str]) -> bool:
    try:
        block = gaussian.derive(draft.program, names, draft.points)
    except NotApplicableError as miss:
        for name in names:
            draft.miss(name, miss)
        return False
    _add_gaussian(draft, names, block)
    return True


def _add_gaussian(draft: Draft, names: list[str], block: gaussian.GaussianBlock) -> None:
    draft.gaussian_blocks.append(block)
    means = [factor.name for factor in draft.program.blanket(names) if factor.name not in names]
    reason = "Normal or flat priors" + (f", and linear in the mean of {quoted(means)}" if means else "")
    draft.add(
        names, f"exact joint Gaussian draw of {block.size:,} ({block.method})", GaussianDraw(block), reason, exact=True
    )


def conjugate_pairs(draft: Draft) -> None:
    for name in list(draft.open):
        if not draft.program.sites[name].support.is_discrete:
            _conjugate(draft, name, quietly=False)


def _conjugate(draft: Draft, name: str, *, quietly: bool) -> bool:
    program, site = draft.program, draft.program.sites[name]
    try:
        conditional = conjugate.derive(program, name)
        conjugate.confirm(program, conditional, draft.points)
    except NotApplicableError as miss:
        if not quietly:
            draft.miss(name, miss)
        return False
    draft.conditionals[name] = conditional
    children = program.children(name)
    families = " and ".join(dict.fromkeys(child.family_name for child in children))
    reason = (
        f"its {program.factors[name].family_name} prior is conjugate to the {families} "
        f"{quoted(child.name for child in children)}"
    )
    kernel = f"exact {conditional.family.name} draw{in_parallel(site.size // math.prod(site.event_shape))}"
    draft.add([name], kernel, ConjugateDraw(conditional), reason if children else "only its prior reads it", exact=True)
    return True
