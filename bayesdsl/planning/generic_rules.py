"""Rules for the sites that have no exact step."""

from collections.abc import Sequence

from bayesdsl.compiler import interweaving, moves, summing_out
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
from bayesdsl.planning.steps import Draft, connected

_SMALL_BLOCK = 25
_LARGEST_FITTED = 80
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
        if interweaving.effects_of(draft.program, name, "scale"):
            transition, words = sliced(draft.program, name)
            draft.add([name], words, transition, draft.why_not_exact([name]))


def independent_elements(draft: Draft) -> None:
    """Many effects, or effects whose prior scale moves: a slice follows that scale, where a tuned block would not."""
    program = draft.program

    def is_parallel(name: str) -> bool:
        return program.sites[name].support.joint is None and len(turns(program, name) or ()) == 1

    for name in list(draft.open):
        site, tied = program.sites[name], program.neighbours(name) & set(draft.open)
        has_hyperprior = bool(program.factors[name].terms.reads - {name} - set(draft.open))
        is_many = site.size > _SMALL_BLOCK or (site.size >= _MANY_ELEMENTS and has_hyperprior)
        suits = site.size > 1 and (is_many or not tied) and is_parallel(name)
        if suits and all(program.sites[other].size < site.size or is_parallel(other) for other in tied):
            transition, words = sliced(program, name)
            draft.add([name], words, transition, draft.why_not_exact([name]))


def what_is_left(draft: Draft) -> None:
    """Sites that share factors move as a block."""
    program = draft.program
    for names in connected(draft.open, program.neighbours):
        reason, rough = draft.why_not_exact(names), roughness(program, names)
        size = sum(program.sites[name].size for name in names)
        shifting = sorted(
            other for name in names for other in program.neighbours(name) if program.sites[other].support.is_discrete
        )
        if rough is not None:
            rough = f"gradients would mislead, since {rough}"
        elif shifting and size <= _SMALL_BLOCK:
            rough = f"the conditional may leap when '{shifting[0]}' changes"
        if size > 1 and rough is not None:
            parts = [sliced(program, name)[0] for name in names]
            parts += [BlockMetropolis(target(program, names, seeks_mode=False))] * (size <= _SMALL_BLOCK)
            kernel = "slice by element" + ", then Metropolis on the block" * (size <= _SMALL_BLOCK)
            draft.add(names, kernel, InOrder(tuple(parts)), f"{reason}; {rough}")
            continue
        summed = summing_out.worth_summing(program, names, list(draft.conditionals.values()))
        conditional = None if summed is None else summing_out.marginal(program, names, summed)
        transition, words = (
            sliced(program, names[0], conditional) if size == 1 else _smooth_block(program, names, conditional)
        )
        if summed is None:
            draft.add(names, words, transition, reason)
        else:
            draft.add(names, f"{words}, with '{summed.site.name}' summed out", transition, reason)
            draft.draw_next(summed.site.name)


def _smooth_block(program: Program, names: list[str], conditional: Node | None) -> tuple[Kernel, str]:
    block = target(program, names, conditional)
    # A fitted proposal is of use only while the conditional stays put.
    if block.size > (_SMALL_BLOCK if block.others else _LARGEST_FITTED):
        return NoUTurn(block), f"NUTS on {block.size:,}"
    return BlockMetropolis(block), f"Metropolis on {block.size} (a fitted proposal and a random walk)"
