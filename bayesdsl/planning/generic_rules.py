"""Rules for the sites that have no exact step."""

from collections.abc import Sequence

from bayesdsl.compiler import interweaving, moves
from bayesdsl.compiler.coordinates import Block
from bayesdsl.compiler.independence import turns
from bayesdsl.compiler.program import Program
from bayesdsl.compiler.smoothness import roughness
from bayesdsl.graph.node import Node
from bayesdsl.kernels.block_metropolis import BlockMetropolis
from bayesdsl.kernels.geometry import Target
from bayesdsl.kernels.nuts import NoUTurn
from bayesdsl.kernels.protocol import InOrder, Kernel
from bayesdsl.kernels.slice import SliceSampler
from bayesdsl.planning.steps import Draft, connected, quoted

_SMALL_BLOCK = 25
_MANY_ELEMENTS = 6


def target(
    program: Program, names: Sequence[str], conditional: Node | None = None, *, seeks_mode: bool = True
) -> Target:
    block = Block.of([site for name, site in program.sites.items() if name in names])
    return Target(block, block.density(conditional or program.conditional(names)), seeks_mode)


def sliced(program: Program, name: str, conditional: Node | None = None) -> tuple[Kernel, str]:
    found, how = moves.by_element(program, name, conditional)
    return InOrder(tuple(map(SliceSampler, found))), "slice" + (f", {how}" if how else "")


def counts(draft: Draft) -> None:
    """Discrete sites with too many values to score."""
    for name in list(draft.open):
        if draft.program.sites[name].support.is_discrete:
            transition, words = sliced(draft.program, name)
            draft.add([name], f"integer {words}", transition, draft.why_not_exact([name]))


def scales_of_effects(draft: Draft) -> None:
    """A centred scale stays out of its effects' block, where it would make a funnel."""
    for name in list(draft.open):
        if interweaving.scaled_effects(draft.program, name):
            draft.add([name], *sliced(draft.program, name)[::-1], draft.why_not_exact([name]))


def independent_elements(draft: Draft) -> None:
    """Effects whose prior scale moves: a slice follows that scale, where a tuned block would not."""
    program = draft.program
    for name in list(draft.open):
        site = program.sites[name]
        is_alone = not program.neighbours(name) & set(draft.open)
        has_hyperprior = bool(program.factors[name].terms.reads - {name} - set(draft.open))
        is_many = site.size > _SMALL_BLOCK or (site.size >= _MANY_ELEMENTS and has_hyperprior)
        if site.support.joint is None and site.size > 1 and (is_many or is_alone):
            found = turns(program, name)
            if found is not None and len(found) == 1:
                transition, words = sliced(program, name)
                draft.add([name], words, transition, draft.why_not_exact([name]))


def what_is_left(draft: Draft) -> None:
    """Sites that share factors move as a block."""
    program = draft.program
    for names in connected(draft.open, program.neighbours):
        reason, size = draft.why_not_exact(names), sum(program.sites[name].size for name in names)
        if size == 1:
            draft.add(names, *sliced(program, names[0])[::-1], reason)
            continue
        rough = roughness(program, names)
        if rough is None and size > _SMALL_BLOCK:
            block = target(program, names)
            draft.add(names, f"NUTS on {block.size:,}", NoUTurn(block), reason)
        elif rough is None:
            block = target(program, names)
            draft.add(
                names,
                f"Metropolis on {block.size} (a fitted proposal and a random walk)",
                BlockMetropolis(block),
                reason,
            )
        else:
            parts = [sliced(program, name)[0] for name in names]
            parts += [BlockMetropolis(target(program, names, seeks_mode=False))] * (size <= _SMALL_BLOCK)
            kernel = "slice by element" + ", then Metropolis on the block" * (size <= _SMALL_BLOCK)
            draft.add(names, kernel, InOrder(tuple(parts)), f"{reason}; gradients would mislead, since {rough}")


def interweave(draft: Draft, asked_for: set[str]) -> None:
    """Give each scale of random effects a second move, in the form that the model was not written in."""
    program = draft.program
    for index, step in enumerate(draft.steps):
        for name in step.sites:
            if name in asked_for or isinstance(step.transition, NoUTurn):
                continue
            move = interweaving.with_standardised_effects(program, name) or interweaving.with_effects_fixed(
                program, name
            )
            if move is not None and not asked_for & set(move.results):
                effects = quoted(other for other in move.results if other != name)
                step = draft.steps[index] = step.preceded_by(
                    SliceSampler(move), f"and a joint move with {effects} against a funnel"
                )
