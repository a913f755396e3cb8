"""The conditional probabilities of all values of finite discrete sites."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from bayesdsl.compiler import change_points
from bayesdsl.compiler.independence import Coupling, Turn, turns
from bayesdsl.compiler.moves import grouped_conditional, position
from bayesdsl.compiler.program import MissError, Program
from bayesdsl.dist.densities import barrier
from bayesdsl.graph import build
from bayesdsl.graph.algebra import add, lifted, where
from bayesdsl.graph.evaluate import substitute, work
from bayesdsl.graph.node import Node, constant, variable
from bayesdsl.numerics.arrays import HostArray

CANDIDATE, CHOSEN = "\0candidate", "\0chosen"
candidate = variable(CANDIDATE, (), np.int32)

MOST_VALUES = 2_000_000
_MOST_SCORES = 200_000_000  # held at once, by each chain
_ALWAYS_WORTH_IT = 16
_MOST_JOINT_STATES = 4096
_CHEAP = 3e5
_MOST_WORK = 5e7


@dataclass(frozen=True)
class Choice:
    """Independent groups of elements, each of which picks one of its numbered states."""

    states: int
    density: Node
    """Of each group, when all are in the state `CANDIDATE`."""
    results: dict[str, Node]
    """The sites' new values, given the states `CHOSEN`."""
    repeats: int = 1
    """It is made this many times in a row, for each `POSITION`."""
    table: Node | None = None
    """The densities of all states of a lone group, where there is a quicker way than one by one."""

    @property
    def work(self) -> float:
        if self.table is not None:
            return work([self.table])
        return self.repeats * self.states * work([self.density], [CANDIDATE])


def value_counts(program: Program, name: str) -> HostArray:
    """How many values each element can take; inf if there is no bound."""
    site, (low, high) = program.sites[name], program.ranges[name]
    is_finite = site.support.is_discrete and site.support.joint is None
    return np.broadcast_to(high - low + 1 if is_finite else np.inf, site.shape).ravel()


def jointly(program: Program, names: Sequence[str]) -> tuple[Choice, Turn] | None:
    """Each set of elements that terms tie together as one group, if all such sets are small."""
    counts = np.concatenate([value_counts(program, name) for name in names])
    coupling = Coupling.of(program, names)
    if coupling is None:
        owners = {factor.name: constant(np.zeros(factor.shape, np.int32)) for factor in program.blanket(names)}
        turn = Turn(np.zeros(counts.size, int), 1, owners)
    else:
        turn = coupling.components()
    states = np.exp(np.bincount(turn.group, np.log(counts))).max()
    if turn.count == counts.size or states > _MOST_JOINT_STATES + 0.5:
        return None
    choice = _in_turn(program, names, turn)
    return (choice, turn) if choice.states <= _ALWAYS_WORTH_IT or choice.work <= _CHEAP else None


def by_element(program: Program, name: str) -> tuple[list[Choice], str]:
    """Choices that update each element of one site, and how, in words."""
    site, most = program.sites[name], value_counts(program, name).max()
    if most > MOST_VALUES:
        raise MissError("it has no bound" if np.isinf(most) else f"it has more than {MOST_VALUES:,} values")
    found = turns(program, name)
    if found is None:
        choices, how = [_one_at_a_time(program, name)], f"{site.size} one at a time"
    else:
        choices = [_in_turn(program, [name], turn) for turn in found]
        if site.size == 1 and most > _ALWAYS_WORTH_IT and (table := change_points.table(program, name)) is not None:
            return [dataclasses.replace(choices[0], table=table)], "by running sums"
        how = (
            ""
            if site.size == 1
            else f"{site.size} in parallel"
            if len(found) == 1
            else f"{site.size} in {len(found)} colours"
        )
    if any(choice.states * choice.density.size > _MOST_SCORES for choice in choices):
        raise MissError(f"its elements have more than {_MOST_SCORES:,} values in all to score at once")
    is_label = "Categorical" in program.factors[name].family_name  # its values have no order for a slice to use
    budget = _MOST_WORK if site.size == 1 else _CHEAP
    if most > _ALWAYS_WORTH_IT and not is_label and sum(choice.work for choice in choices) > budget:
        raise MissError(f"scoring all its {int(most):,} values would cost too much")
    return choices, how


def _in_turn(program: Program, names: Sequence[str], turn: Turn) -> Choice:
    """A group's state is a number whose digits are its elements' values."""
    counts = np.concatenate([value_counts(program, name) for name in names]).astype(np.int32)
    active = np.flatnonzero(turn.group >= 0)
    order = active[np.argsort(turn.group[active], kind="stable")]
    logs = np.log(counts[order])
    group_logs = np.bincount(turn.group[order], logs)
    strides = np.ones(counts.size, np.int32)
    strides[order] = np.round(np.exp(np.cumsum(logs) - logs - (np.cumsum(group_logs) - group_logs)[turn.group[order]]))
    states = np.round(np.exp(group_logs)).astype(np.int32)
    chosen, trial, results, start = variable(CHOSEN, (turn.count,), np.int32), {}, {}, 0
    for name in names:
        site = program.sites[name]
        group, stride, count = (
            each[start : start + site.size].reshape(site.shape) for each in (turn.group, strides, counts)
        )
        low = program.ranges[name][0].astype(np.int64)
        is_plain = (stride == 1).all() and (count == states.max()).all()
        digit = lifted(
            lambda state, low, stride, count, plain=is_plain: low + (state if plain else state // stride % count)
        )
        trial[site.variable] = build.broadcast(
            where(group >= 0, digit(candidate, low, stride, count), site.variable), site.shape
        )
        results[name] = where(
            group >= 0, digit(build.take(chosen, np.maximum(group, 0)), low, stride, count), site.variable
        )
        start += site.size
    (density,) = substitute([grouped_conditional(program, names, turn)], trial)
    if np.ptp(states):
        density = add(density, lifted(lambda state: barrier(state < states))(candidate))
    return Choice(int(states.max()), density, results)


def _one_at_a_time(program: Program, name: str) -> Choice:
    site, counts = program.sites[name], value_counts(program, name).astype(np.int32)
    low, index = program.ranges[name][0].astype(np.int64), np.arange(site.size).reshape(site.shape)
    replaced = lifted(
        lambda old, at, state: jnp.where(index == at, low + state.reshape(()) % counts.reshape(site.shape), old)
    )
    (density,) = substitute(
        [program.conditional([name])], {site.variable: replaced(site.variable, position, candidate)}
    )
    density = add(density, lifted(lambda state, at: barrier(state < jnp.asarray(counts)[at]))(candidate, position))
    results = {name: replaced(site.variable, position, variable(CHOSEN, (1,), np.int32))}
    return Choice(int(counts.max()), build.reshape(density, (1,)), results, site.size)
