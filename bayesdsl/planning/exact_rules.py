"""Rules that give exact draws."""

import math

from bayesdsl.compiler import conjugacy, enumeration, gaussian
from bayesdsl.compiler.program import MissError, Program
from bayesdsl.compiler.residuals import has_normal_prior, residuals
from bayesdsl.kernels.enumerate import Enumerate
from bayesdsl.kernels.exact import ConjugateDraw, GaussianDraw
from bayesdsl.kernels.protocol import InOrder
from bayesdsl.planning.steps import Draft, connected, in_parallel, quoted


def finite_sites(draft: Draft) -> None:
    """Score every value. Small sets of tied elements go jointly, since one at a time they can freeze."""
    program = draft.program
    discrete = [name for name in draft.open if program.sites[name].support.is_discrete]
    finite = [name for name in discrete if enumeration.value_counts(program, name).max() <= enumeration.MOST_VALUES]
    for names in connected(finite, program.neighbours):
        if (found := enumeration.jointly(program, names)) is not None:
            choice, turn = found
            kernel = f"joint enumeration of {choice.states} states{in_parallel(turn.count)}"
            draft.add(
                names, kernel, Enumerate(choice), "the elements are tied together, and their states are few", exact=True
            )
    for name in [name for name in discrete if name in draft.open]:
        try:
            choices, how = enumeration.by_element(program, name)
        except MissError as miss:
            draft.miss(name, miss)
            continue
        kernel = f"enumeration of {max(choice.states for choice in choices):,} values" + (f", {how}" if how else "")
        draft.add(
            [name], kernel, InOrder(tuple(map(Enumerate, choices))), "it is discrete, with a finite support", exact=True
        )


def gaussian_blocks(draft: Draft) -> None:
    """As many Normal sites as are affine together, in one draw."""
    program = draft.program
    candidates = [name for name in draft.open if has_normal_prior(program, name) and _is_gaussian(program, [name])]
    for group in connected(candidates, program.neighbours):
        for block in _affine_blocks(program, group):
            if (
                not (len(block) == 1 and _conjugate(draft, block[0], quietly=True))
                and not _gaussian(draft, block)
                and len(block) > 1
            ):
                for name in block:
                    _ = _conjugate(draft, name, quietly=True) or _gaussian(draft, [name])


def _is_gaussian(program: Program, names: list[str]) -> bool:
    try:
        residuals(program, names)
    except MissError:
        return False
    return True


def _affine_blocks(program: Program, names: list[str]) -> list[list[str]]:
    """Sites that multiply each other fall into different blocks."""
    if _is_gaussian(program, names):
        return [names]
    blocks: list[list[str]] = []
    for name in names:
        block = next((block for block in blocks if _is_gaussian(program, [*block, name])), None)
        blocks.append([name]) if block is None else block.append(name)
    return [part for block in blocks for part in connected(block, program.neighbours)]


def _gaussian(draft: Draft, names: list[str]) -> bool:
    try:
        block = gaussian.derive(draft.program, names, draft.points)
    except MissError as miss:
        for name in names:
            draft.miss(name, miss)
        return False
    means = [factor.name for factor in draft.program.blanket(names) if factor.name not in names]
    reason = "Normal or flat priors" + (f", and linear in the mean of {quoted(means)}" if means else "")
    draft.add(
        names, f"exact joint Gaussian draw of {block.size:,} ({block.method})", GaussianDraw(block), reason, exact=True
    )
    return True


def conjugate_pairs(draft: Draft) -> None:
    for name in list(draft.open):
        if not draft.program.sites[name].support.is_discrete:
            _conjugate(draft, name, quietly=False)


def _conjugate(draft: Draft, name: str, *, quietly: bool) -> bool:
    program, site = draft.program, draft.program.sites[name]
    try:
        conditional = conjugacy.derive(program, name)
        conjugacy.confirm(program, conditional, draft.points)
    except MissError as miss:
        if not quietly:
            draft.miss(name, miss)
        return False
    children = program.children(name)
    families = " and ".join(dict.fromkeys(child.family_name for child in children))
    reason = (
        f"its {program.factors[name].family_name} prior is conjugate to the {families} "
        f"{quoted(child.name for child in children)}"
    )
    kernel = f"exact {conditional.family.name} draw{in_parallel(site.size // math.prod(site.event_shape))}"
    draft.add([name], kernel, ConjugateDraw(conditional), reason if children else "only its prior reads it", exact=True)
    return True
