"""One-dimensional moves: the densities that a slice sampler or a random walk works on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from bayesdsl.graph import build
from bayesdsl.graph.algebra import add, as_float, lifted, simplify, sum_of
from bayesdsl.graph.evaluate import substitute
from bayesdsl.graph.node import Node, constant, variable
from bayesdsl.graph.sums import by_group, total
from bayesdsl.language.statements import Site
from bayesdsl.numerics.arrays import Shape
from bayesdsl.numerics.elementary import barrier
from bayesdsl.program.constraints import equalities_on, tied_groups
from bayesdsl.program.independence import ColourClass, colouring
from bayesdsl.program.lattice_moves import Lattice
from bayesdsl.program.program import Program
from bayesdsl.program.transforms import ChangeOfVariables, transform_of

POINT, POSITION, CHANCE = "\0point", "\0position", "\0chance"
"""The variables of a move: the coordinates that move, which repeat this is, and a uniform number drawn for it."""

position = variable(POSITION, (), np.int64)


@dataclass(frozen=True)
class Move:
    """Coordinates that are independent given everything else. Each has its own density, and all move at once."""

    current: Node
    density: Node
    """Of the variable `POINT`, and of its shape."""
    results: dict[str, Node]
    """The sites' new values, given `POINT`."""
    repeats: int = 1
    """It is made this many times in a row, for each `POSITION`."""
    is_integer: bool = False
    widest: float = np.inf
    """The farthest that one step may go."""
    may_round: bool = False
    """Much of the mass may lie nearer to an end of the support than a float can, so `current` may lose the point."""


def point(shape: Shape) -> Node:
    return variable(POINT, shape)


SHIFT = build.reshape(point((1,)), ())


def log_density_along(program: Program, change: ChangeOfVariables) -> Node:
    """The conditional density of the coordinates of a change of variables."""
    factors = [factor for factor in program.blanket(change.stored) if factor.name not in change.cancelled]
    return change.density(sum_of(total(factor.terms, change.stored) for factor in factors))


def along(program: Program, change: ChangeOfVariables, widest: float = np.inf) -> Move:
    """The move of a change of variables with one coordinate."""
    return Move(change.inverse, build.reshape(log_density_along(program, change), (1,)), change.stored, widest=widest)


def shift_of(
    values: dict[Node, Node], stored: dict[str, Node], log_jacobians: list[Node], cancelled: Iterable[str]
) -> ChangeOfVariables:
    """The change of variables that puts the sites at these functions of `SHIFT`, which is 0 where they are now."""
    return ChangeOfVariables(point((1,)), values, stored, log_jacobians, constant(np.zeros(1)), frozenset(cancelled))


def by_element(program: Program, name: str, conditional: Node | None = None) -> tuple[list[Move], str]:
    """Moves that update each element of a site, and how, in words. A scalar site may be given its `conditional`."""
    site = program.sites[name]
    if site.support.is_discrete and tied_groups(program, equalities := equalities_on(program, [name])):
        lattice = Lattice.of(program, [name], equalities)
        which = lifted(lambda chance: (chance * len(lattice.rounds)).astype(int))(variable(CHANCE, ()))
        return [on_lattice(lattice, which)], "along directions that keep the sums"
    if site.support.joint is not None and not site.support.is_discrete:
        return [one_at_a_time(program, [name])], "one coordinate at a time"
    if site.size == 1:
        scalar = conditional or program.conditional([name])
        return [_by_group(program, site, ColourClass(np.zeros(1, int), 1, {}), build.reshape(scalar, (1,)))], ""
    found = colouring(program, name)
    if found is None:
        return [one_at_a_time(program, [name])], f"{site.size} one at a time"
    moves = [_by_group(program, site, colour, grouped_conditional(program, [name], colour)) for colour in found]
    return moves, f"{site.size} in parallel" if len(found) == 1 else f"{site.size} in {len(found)} colours"


def grouped_conditional(program: Program, names: Sequence[str], colour: ColourClass) -> Node:
    """The conditional log density of each group of a colour class."""
    parts = (
        by_group(program.factors[name].terms, source_index, colour.count, names)
        for name, source_index in colour.source_indices.items()
    )
    return build.broadcast(sum_of(parts), (colour.count,))


def _by_group(program: Program, site: Site, colour: ColourClass, density: Node) -> Move:
    moving, active = point((colour.count,)), np.flatnonzero(colour.group >= 0)
    place = np.where(colour.group >= 0, colour.group, colour.count + np.arange(site.size)).reshape(site.shape)

    def spread(new: Node, old: Node) -> Node:
        return build.take(new if colour.count == site.size else build.join([new, old]), place)

    if site.support.is_discrete:
        value = spread(lifted(lambda x: x.astype(np.int64))(moving), site.variable)
        walls = build.take(_walls(site, value), active)
        current = as_float(build.take(site.variable, active))
        return Move(
            current, add(substitute([density], {site.variable: value})[0], walls), {site.name: value}, is_integer=True
        )
    coordinates = transform_of(site)
    parts = [coordinates.value, coordinates.stored, coordinates.log_jacobian]
    value, stored, log_jacobian = (
        build.take(part, active)
        for part in substitute(parts, {coordinates.unconstrained: spread(moving, coordinates.inverse)})
    )
    (moved,) = simplify(substitute([density], {site.variable: spread(value, site.variable)}))
    current, results = build.take(coordinates.inverse, active), {site.name: spread(stored, site.variable)}
    return Move(current, add(moved, log_jacobian), results, may_round=_may_have_a_pole(program, site.name))


def _may_have_a_pole(program: Program, name: str) -> bool:
    prior = program.factors[name]
    shapes = [node for role, node in prior.parameters.items() if role.startswith("concentration")]
    return any((program.bounds.of(shape)[0] < 0.5).any() for shape in shapes)


def _walls(site: Site, value: Node) -> Node:
    low, high = site.support.low or constant(-np.inf), site.support.high or constant(np.inf)
    return lifted(lambda x, low, high: barrier((x >= low) & (x <= high)))(value, low, high)


def one_at_a_time(program: Program, names: Sequence[str]) -> Move:
    """Each coordinate in turn, against the whole conditional. The sites are continuous, or one discrete site."""
    moving, conditional = point((1,)), program.conditional(names)
    replaced = lifted(lambda vector, at, new: jnp.where(np.arange(vector.size) == at, new.astype(vector.dtype), vector))
    picked = lifted(lambda vector, at: vector[at].astype(float).reshape(1))
    site = program.sites[names[0]]
    if site.support.is_discrete:
        flat = build.flatten(site.variable)
        value = build.reshape(replaced(flat, position, moving), site.shape)
        density = add(substitute([conditional], {site.variable: value})[0], total(_walls(site, value)))
        return Move(
            picked(flat, position), build.reshape(density, (1,)), {site.name: value}, site.size, is_integer=True
        )
    block = ChangeOfVariables.of([program.sites[name] for name in names])
    unconstrained = {block.unconstrained: replaced(block.inverse, position, moving)}
    density, *stored = substitute([block.density(conditional), *block.stored.values()], unconstrained)
    results = dict(zip(block.stored, stored, strict=True))
    return Move(picked(block.inverse, position), build.reshape(density, (1,)), results, block.unconstrained.size)


def on_lattice(lattice: Lattice, which: Node) -> Move:
    """Along all the directions of one round at once."""
    density, values = lattice.moved(which, point((lattice.width,)))
    return Move(constant(np.zeros(lattice.width)), density, values, lattice.rounds_a_sweep, is_integer=True)
