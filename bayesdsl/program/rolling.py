"""The statements that a Python loop makes, rolled into one site or factor for all its turns.

Statements that come from one place in the model's code are the candidates, and their graphs decide. Names play no part.
"""

import functools
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import numpyro.distributions as nd

from bayesdsl.graph import build
from bayesdsl.graph.evaluate import Values, substitute
from bayesdsl.graph.node import Node, constant, variable
from bayesdsl.graph.stacking import Stacker, grouped
from bayesdsl.language.statements import Factor, Law, Site, steps_of
from bayesdsl.language.tracing import restated
from bayesdsl.language.turns import FEWEST_TURNS, is_made_from
from bayesdsl.numerics.arrays import HostArray, Shape
from bayesdsl.program.program import Program

_MANY_TURNS = 16  # from here any loop is worth rolling: one of large arrays, or of sites that are then used singly


@dataclass(frozen=True)
class Rolling:
    """Which arrays hold which others end to end. It turns values on the host from one form to the other."""

    members: Mapping[str, Mapping[str, Shape]] = field(default_factory=dict)
    """For each vector: the names that the user gave, with their shapes."""
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    stacker: Stacker | None = None
    """For other expressions of the old sites. None if nothing was rolled."""
    factors: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each rolled factor: those whose terms it holds, end to end."""

    @functools.cached_property
    def _vectors(self) -> dict[str, str]:
        return {name: vector for vector, members in self.members.items() for name in members}

    def vectors(self, names: Iterable[str]) -> list[str]:
        """The names in the rolled program."""
        return list(dict.fromkeys(self._vectors.get(name, name) for name in names))

    def names(self, vectors: Iterable[str]) -> tuple[str, ...]:
        """The user's names."""
        return tuple(name for vector in vectors for name in self.members.get(vector, [vector]))

    def joined(self, values: Values) -> dict[str, Any]:
        """The arrays may have leading axes, such as one for the chains."""
        found = {}
        for vector in self.vectors(values):
            if (members := self.members.get(vector)) is None:
                found[vector] = values[vector]
                continue
            name, shape = next(iter(members.items()))
            leading = np.shape(values[name])[: np.ndim(values[name]) - len(shape)]
            flat = np.concatenate([np.reshape(values[name], (*leading, -1)) for name in members], axis=-1)
            found[vector] = flat.reshape(leading + self.shapes[vector])
        return found

    def split(self, values: Values) -> dict[str, HostArray]:
        found = {}
        for vector, array in values.items():
            if vector not in self.members:
                found[vector] = array
                continue
            leading, start = array.shape[: array.ndim - len(self.shapes[vector])], 0
            flat = np.reshape(array, (*leading, np.prod(self.shapes[vector])))
            for name, shape in self.members[vector].items():
                found[name] = flat[..., start : (start := start + int(np.prod(shape)))].reshape(leading + shape)
        return found

    def recording(self, quantities: Mapping[str, Node], watched: Collection[str]) -> tuple[dict[str, Node], "Rolling"]:
        """Few arrays of the rolled program that hold these quantities, and how they hold them."""
        if (stacker := self.stacker) is None:
            return dict(quantities), self

        def kind(name: str) -> Hashable:
            node = quantities[name]
            is_derived = bool(node.inputs and node.size)
            return (stacker.kind(node), node.dtype, name in watched) if is_derived else name

        members, shapes, nodes = dict(self.members), dict(self.shapes), {}
        for names in grouped(quantities, kind):
            if (vector := self._vectors.get(names[0])) is not None:
                nodes[vector] = variable(vector, shapes[vector], quantities[names[0]].dtype)
            elif len(names) >= FEWEST_TURNS:
                nodes[vector := f"\0{names[0]}"] = stacker.stack([quantities[name] for name in names])
                members[vector], shapes[vector] = {name: quantities[name].shape for name in names}, nodes[vector].shape
            else:
                nodes |= zip(names, stacker.rewritten([quantities[name] for name in names]), strict=True)
        return nodes, Rolling(members, shapes)


def roll(program: Program, kept: Collection[str] = (), pinned: Collection[str] = ()) -> tuple[Program, Rolling] | None:
    """The program with its loops rolled, if it has any.

    Sites that are `kept` stay as they are, and `pinned` ones share a vector only with each other.
    """
    loops = _loops(program, kept, pinned)
    while loops:
        roller = _Roller(program, loops)
        if not (failed := roller.failed()):
            return Program.of_parts(roller.sites, roller.factors, program.given), roller.rolling
        loops = {name: loop for name, loop in loops.items() if name not in failed}
    return None


def _loops(program: Program, kept: Collection[str], pinned: Collection[str]) -> dict[str, list[Factor]]:
    """Sets of like statements, each by the name that it will have."""
    repeated = [
        same for same in grouped(program.factors.values(), lambda each: each.origin) if len(same) >= FEWEST_TURNS
    ]
    informed = _informed(program) if repeated else set()

    def kind(factor: Factor) -> Hashable:
        name, site = factor.name, program.sites.get(factor.name)
        if name in kept or steps_of(name) in program.factors or (site is None and factor.role == "prior"):
            return name
        if not factor.terms.size or (events := _event_shapes(factor)) is None:
            return name
        nodes = [factor.terms, *_by_element(factor).values()]
        alike: tuple[Hashable, ...] = (
            factor.role,
            factor.family,
            tuple(events.items()),
            tuple(node.dtype for node in nodes),
        )
        alike += (*((need.subject, need.must_be) for need in factor.requirements), factor.atoms is None)
        if site is None:
            return alike
        if site.is_scanned or factor.value is not site.variable:
            return name
        # Bounds that are unknown must be the same for all, so that the vector's range is that of each member.
        ends = [end and (end.is_constant or end) for end in (site.support.low, site.support.high)]
        return *alike, *ends, id(site.support.joint), site.is_proper, site.is_outcome, name in informed, name in pinned

    found = [loop for same in repeated for loop in grouped(same, kind) if len(loop) >= _fewest_turns(loop)]
    taken, starts = {factor.name for loop in found for factor in loop}, dict[str, str]()
    for loop in found:  # the first state of a chain, and its datum, are often declared before the loop
        first, second = loop[:2]
        if is_chain := first.name in second.terms.reads:
            before = [program.factors[name] for name in first.terms.reads - second.terms.reads]
        else:
            before = [each for name in first.terms.reads & starts.keys() for each in program.children(starts[name])]
        before = [each for each in before if each.name not in taken and kind(each) == kind(first)]
        if len(before) == 1 and before[0].shape == first.shape and (is_chain or first.role != "prior"):
            loop.insert(0, before[0])
            taken.add(before[0].name)
            starts |= {first.name: before[0].name} if is_chain else {}
    loops = {f"{loop[0].name}...{loop[-1].name}": loop for loop in found}
    return {name: loop for name, loop in loops.items() if name not in program.factors}


def _fewest_turns(loop: Sequence[Factor]) -> int:
    largest = max(each.value.size for each in loop) if loop[0].role == "prior" else 1
    return min(max(largest, FEWEST_TURNS), _MANY_TURNS)


def _informed(program: Program) -> set[str]:
    """The sites that data or a `factor` depend on."""
    found = set[str]()
    for name, factor in reversed(list(program.factors.items())):
        if name in found or name not in program.sites:
            found |= factor.terms.reads
    return found


def _by_element(factor: Factor) -> dict[str, Node]:
    """The nodes that may have axes of their own after those of the terms."""
    if factor.role == "factor":
        return {}
    nodes = {"": factor.value, **factor.parameters}
    if parts := factor.components:
        nodes |= {f"{role} of the weights": node for role, node in parts.weights.items()}
        nodes |= {f"{role} of the parts": node for role, node in parts.parameters.items()}
    return nodes


def _event_shapes(factor: Factor) -> dict[str, Shape] | None:
    """Those axes, if they can be told."""
    constraints = getattr(factor.family, "arg_constraints", None)
    found = {}
    for role, node in _by_element(factor).items():
        if role in factor.parameters:
            constraint = constraints.get(role) if isinstance(constraints, dict) else None
            rank = 0 if constraint is None or nd.constraints.is_dependent(constraint) else constraint.event_dim
        else:
            rank = 1 if role.endswith("weights") else len(node.shape) - len(factor.shape)
        batch, found[role] = node.shape[: len(node.shape) - rank], node.shape[len(node.shape) - rank :]
        pairs = zip(batch[::-1], factor.shape[::-1], strict=False)
        if len(batch) > len(factor.shape) or any(own not in (1, length) for own, length in pairs):
            return None
    return found


class _Roller:
    """The sites and factors of a program, with each loop in the place of its first turn."""

    def __init__(self, program: Program, loops: Mapping[str, list[Factor]]) -> None:
        self._program, self._loops = program, loops
        self._batches = {name: _batch_shape(loop) for name, loop in loops.items()}
        self._members = {
            name: [program.sites[each.name] for each in loop] for name, loop in loops.items() if loop[0].role == "prior"
        }
        self._variables = {
            name: variable(name, self._batches[name] + sites[0].event_shape, sites[0].variable.dtype)
            for name, sites in self._members.items()
        }
        self._stacker = Stacker(
            {self._variables[name]: [each.variable for each in sites] for name, sites in self._members.items()}
        )
        self.rolling = Rolling(
            {name: {site.name: site.shape for site in sites} for name, sites in self._members.items()},
            {name: node.shape for name, node in self._variables.items()},
            self._stacker,
            {name: [each.name for each in loop] for name, loop in loops.items()},
        )
        self.sites: dict[str, Site] = {}
        self.factors: dict[str, Factor] = {}
        vectors = {factor.name: name for name, loop in loops.items() for factor in loop}
        for name in dict.fromkeys(vectors.get(name, name) for name in program.factors):
            self.factors[name], site = self._rolled(name) if name in loops else self._alone(name)
            if site is not None:
                self.sites[name] = site.given_only(self.sites.keys())

    def failed(self) -> set[str]:
        """The loops that are better left alone: short ones whose sites are used singly, and lost draws from priors."""
        informed, picked, found = _informed(self._program), self._stacker.picked, set()
        for name, sites in self._members.items():
            is_loose = len(sites) < _MANY_TURNS and 2 * sum(site.variable in picked for site in sites) > len(sites)
            if is_loose or (sites[0].name not in informed and sites[0].law and not self.sites[name].law):
                found.add(name)
        return found

    def _alone(self, name: str) -> tuple[Factor, Site | None]:
        factor, site, rewritten = self._program.factors[name], self._program.sites.get(name), self._stacker.rewritten
        rewritten(list(factor.parameters.values()))  # first, so that the terms still hold them whole

        def each(nodes: Mapping[str, Node]) -> dict[str, Node]:
            return dict(zip(nodes, rewritten(list(nodes.values())), strict=True))

        parts = factor.components
        parts = parts and replace(parts, weights=each(parts.weights), parameters=each(parts.parameters))
        atoms = factor.atoms and rewritten([factor.atoms])[0]
        return replace(factor.rewritten(rewritten), atoms=atoms, components=parts), site and site.rewritten(rewritten)

    def _rolled(self, name: str) -> tuple[Factor, Site | None]:
        loop, batch = self._loops[name], self._batches[name]
        first, events = loop[0], _event_shapes(loop[0]) or {}

        def stacked(nodes: Iterable[Any], event: Shape = ()) -> Node:
            nodes, shapes, stack = list(nodes), [each.shape + event for each in loop], self._stacker.stack
            if first.name in nodes[1].reads:  # a chain, whose start is unlike its steps
                flat = build.join([stack(nodes[:1], shapes[:1]), stack(nodes[1:], shapes[1:])])
            else:
                flat = stack(nodes, shapes)
            return build.reshape(flat, batch + event)

        by_element = [_by_element(each) for each in loop]
        nodes = {role: stacked((each[role] for each in by_element), event) for role, event in events.items()}
        factor = replace(
            first,
            name=name,
            value=nodes.get("") or constant(np.zeros((*batch, 0))),
            parameters={role: _smallest(nodes[role], events[role]) for role in first.parameters if role in nodes},
            mask=stacked(each.mask for each in loop),
            weight=stacked(each.weight for each in loop),
        )
        if first.role != "factor" and is_made_from(first.family, frozenset(first.parameters)):
            factor, site = restated(factor)
            return factor, site and replace(site, is_outcome=self._members[name][0].is_outcome)
        checks = zip(*((each.support, *each.requirements) for each in loop), strict=True)
        support, *requirements = (replace(same[0], holds=stacked(each.holds for each in same)) for same in checks)
        parts = first.components and replace(
            first.components,
            weights={
                role: _smallest(nodes[key := f"{role} of the weights"], events[key])
                for role in first.components.weights
            },
            parameters={role: nodes[f"{role} of the parts"] for role in first.components.parameters},
        )
        factor = replace(
            factor,
            terms=stacked(each.terms for each in loop),
            support=support,
            requirements=tuple(requirements),
            atoms=first.atoms and stacked(each.atoms for each in loop),
            components=parts,
        )
        return factor, self._site(name) if name in self._members else None

    def _site(self, name: str) -> Site:
        sites, vector = self._members[name], self._variables[name]

        def stacked(nodes: Sequence[Node | None]) -> Node | None:
            if len(known := [node for node in nodes if node is not None]) < len(nodes):
                return None
            return build.reshape(self._stacker.stack(known, [site.shape for site in sites]), vector.shape)

        low, high = stacked([each.support.low for each in sites]), stacked([each.support.high for each in sites])
        return replace(
            sites[0],
            name=name,
            variable=vector,
            support=replace(sites[0].support, low=low and build.core(low), high=high and build.core(high)),
            law=self._common_law(name),
            mean=stacked([each.mean for each in sites]),
            variance=stacked([each.variance for each in sites]),
        )

    def _common_law(self, name: str) -> Law | None:
        """Where every turn has the very same prior."""
        (first, *others), (prior, *priors) = self._members[name], self._loops[name]
        if (law := first.law) is None or any(site.shape != first.shape for site in others):
            return None
        for site, other in zip(others, priors, strict=True):
            if substitute([other.terms], {site.variable: first.variable}) != [prior.terms]:
                return None
        batch = self._batches[name]
        return Law(tuple(self._stacker.rewritten(law.leaves)), lambda leaves: law.build(leaves).expand(batch))


def _batch_shape(loop: Sequence[Factor]) -> Shape:
    """Sites of one shape get a first axis for the turns. All else is laid end to end, as data in long form are."""
    is_even = loop[0].role == "prior" and len({each.shape for each in loop}) == 1
    return (len(loop), *loop[0].shape) if is_even else (sum(each.terms.size for each in loop),)


def _smallest(parameter: Node, event: Shape) -> Node:
    """Without the axes of the batch, if it is the same for all."""
    cells = parameter.value if parameter.is_constant else build.sources(parameter)
    if cells is None or ((rows := cells.reshape(-1, *event)) != rows[0]).any():
        return parameter
    return build.take(parameter, np.arange(int(np.prod(event))).reshape(event))
