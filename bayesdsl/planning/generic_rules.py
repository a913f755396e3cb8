"""Rules for the sites that have no exact step."""

import contextlib
import dataclasses
from collections.abc import Sequence

from bayesdsl.errors import quoted
from bayesdsl.graph.evaluate import work
from bayesdsl.graph.node import Node
from bayesdsl.kernels import latent_gaussian
from bayesdsl.kernels.adaptation import BlockTarget
from bayesdsl.kernels.elementwise_metropolis import ElementwiseMetropolis
from bayesdsl.kernels.latent_gaussian import AuxiliaryGradient
from bayesdsl.kernels.metropolis import BlockMetropolis
from bayesdsl.kernels.nuts import NoUTurn
from bayesdsl.kernels.protocol import InOrder, Kernel
from bayesdsl.kernels.slice import SliceSampler
from bayesdsl.planning.plan import Draft, connected
from bayesdsl.program import effects, marginalize, moves
from bayesdsl.program.independence import colouring
from bayesdsl.program.program import NotApplicableError, Program
from bayesdsl.program.smoothness import roughness
from bayesdsl.program.transforms import Block

_SMALL_BLOCK = 25
_LARGEST_FITTED = 80
_MANY_ELEMENTS = 6
_CHEAP_DENSITY = 2e4
_COSTLY_ELEMENT = 80  # counted operations, past which two evaluations beat the ten of a parallel slice


def target(
    program: Program, names: Sequence[str], conditional: Node | None = None, *, seeks_mode: bool = True
) -> BlockTarget:
    block = Block.of([site for name, site in program.sites.items() if name in names])
    return BlockTarget(block, block.density(conditional or program.conditional(names)), seeks_mode)


def sliced(program: Program, name: str, conditional: Node | None = None) -> tuple[Kernel, str]:
    found, how = moves.by_element(program, name, conditional)
    return InOrder(tuple(map(SliceSampler, found))), "slice" + (f", {how}" if how else "")


def counts(draft: Draft) -> None:
    """Discrete sites with too many values to score."""
    for name in list(draft.open):
        if draft.program.sites[name].support.is_discrete:
            transition, words = sliced(draft.program, name)
            draft.add([name], f"integer {words}", transition, draft.why_not_exact([name]))


def scales_of_gaussian_effects(draft: Draft) -> None:
    """With the effects summed out there is no funnel, in either form, and the few sites left are easy to fit."""
    program = draft.program
    for block in draft.gaussian_blocks:
        tied = set[str]().union(*map(program.neighbours, block.drawn))
        names = [name for name in draft.open if name in tied]
        is_few = 0 < sum(program.sites[name].size for name in names) <= marginalize.LARGEST_HYPERPARAMETERS
        if block.is_rotated and block.size > _SMALL_BLOCK:
            continue  # its draw is so cheap that summing out would treble the sweep
        spreads = [program.factors[name].parameters.get("scale_tril") for name in block.drawn]
        sets_a_covariance = any(node is not None and not node.reads.isdisjoint(names) for node in spreads)
        if not is_few or not (
            sets_a_covariance or any(effects.scaled_by(program, name) & set(block.drawn) for name in names)
        ):
            continue
        has_others = any(not block.drawn.keys() >= effects.scaled_by(program, name) for name in names)
        if has_others or roughness(program, names) or _discrete_neighbours(program, [*names, *block.drawn]):
            continue
        marginal = marginalize.without_gaussian_block(program, names, block, draft.points[0])
        if len(names) == program.sites[names[0]].size == 1 and work([marginal]) < _CHEAP_DENSITY:
            transition, words = sliced(program, names[0], marginal)
        else:
            transition, words = _metropolis(dataclasses.replace(target(program, names, marginal), by_differences=True))
        draft.add(names, f"{words}, with {quoted(block.drawn)} summed out", transition, draft.why_not_exact(names))
        draft.draw_next(next(iter(block.drawn)))


def scales_of_effects(draft: Draft) -> None:
    """A scale stays out of its effects' block, where it would make a funnel."""
    for name in list(draft.open):
        if effects.scaled_by(draft.program, name):
            transition, words = sliced(draft.program, name)
            draft.add([name], words, transition, draft.why_not_exact([name]))


def gaussian_chains(draft: Draft) -> None:
    for name in [name for name in draft.open if draft.program.sites[name].size > _SMALL_BLOCK]:
        with contextlib.suppress(NotApplicableError):
            latent = latent_gaussian.derive(draft.program, name, draft.points)
            words = (
                f"Metropolis on {latent.site.size:,}, from its Gaussian prior given pseudo-data a gradient step away"
            )
            draft.add([name], words, AuxiliaryGradient(latent), draft.why_not_exact([name]))


def independent_elements(draft: Draft) -> None:
    """Many effects, or effects whose prior scale moves: a slice follows that scale, where a tuned block would not."""
    program = draft.program

    def is_parallel(name: str) -> bool:
        return program.sites[name].support.joint is None and len(colouring(program, name) or ()) == 1

    for name in list(draft.open):
        site, tied = program.sites[name], program.neighbours(name) & set(draft.open)
        has_hyperprior = bool(program.factors[name].terms.reads - {name} - set(draft.open))
        is_many = site.size > _SMALL_BLOCK // (2 if program.neighbours(name) - tied else 1) or (
            site.size >= _MANY_ELEMENTS and has_hyperprior
        )
        suits = site.size > 1 and (is_many or not tied) and is_parallel(name)
        if suits and all(program.sites[other].size < site.size or is_parallel(other) for other in tied):
            (move,), how = moves.by_element(program, name)
            is_costly = work([move.density], [moves.POINT]) > _COSTLY_ELEMENT * site.size
            if is_costly and not move.may_round and not _discrete_neighbours(program, [name]):
                draft.add(
                    [name],
                    f"Metropolis (a fitted proposal and a random walk), {how}",
                    ElementwiseMetropolis(move),
                    draft.why_not_exact([name]),
                )
            else:
                draft.add([name], f"slice, {how}", SliceSampler(move), draft.why_not_exact([name]))


def _discrete_neighbours(program: Program, names: Sequence[str]) -> list[str]:
    """When one of these changes, a conditional may leap to where a tuned proposal would not follow."""
    return sorted(
        {other for name in names for other in program.neighbours(name) if program.sites[other].support.is_discrete}
    )


def what_is_left(draft: Draft) -> None:
    """Sites that share factors move as a block."""
    program = draft.program
    for names in connected(draft.open, program.neighbours):
        reason, rough = draft.why_not_exact(names), roughness(program, names)
        size = sum(program.sites[name].size for name in names)
        shifting = _discrete_neighbours(program, names)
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
        summed = marginalize.worth_summing(program, names, list(draft.conditionals.values()))
        conditional = None if summed is None else marginalize.marginal(program, names, summed)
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
    return _metropolis(block)


def _metropolis(block: BlockTarget) -> tuple[Kernel, str]:
    return BlockMetropolis(block), f"Metropolis on {block.size} (a fitted proposal and a random walk)"
