"""The conditional probabilities of all values of finite discrete sites; for a change point, in linear time."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from bayesdsl import thresholds
from bayesdsl.graph import build
from bayesdsl.graph.algebra import add, lifted, sum_of, where
from bayesdsl.graph.evaluate import Values, evaluate, evaluate_on_host, substitute, work
from bayesdsl.graph.jacobian import is_pointwise
from bayesdsl.graph.jaxprs import apply
from bayesdsl.graph.linear import linear_form
from bayesdsl.graph.node import Node, constant, reading, variable
from bayesdsl.graph.sums import by_group, split_at_threshold, total
from bayesdsl.language.statements import Site
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.elementary import barrier
from bayesdsl.program.independence import ColourClass, colouring, components
from bayesdsl.program.moves import grouped_conditional, position
from bayesdsl.program.program import NotApplicableError, Program

_FEW_FEATURES = 8
_SMALL_FACTOR = 16
CANDIDATE, CHOSEN = "\0candidate", "\0chosen"
candidate = variable(CANDIDATE, (), np.int32)
MOST_VALUES = 2_000_000
_MOST_SCORES = 200_000_000  # held at once, by each chain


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

    def draw_on_host(self, values: Values, rng: np.random.Generator) -> dict[str, HostArray]:
        """For a start, which needs no compilation. There must be no repeats."""
        if self.table is not None:
            scores = evaluate_on_host([self.table], values)[0][:, None]
        else:
            states = ({**values, CANDIDATE: state} for state in range(self.states))
            scores = np.array([evaluate_on_host([self.density], at)[0] for at in states])
        chosen = (np.nan_to_num(scores, nan=-np.inf) + rng.gumbel(size=scores.shape)).argmax(axis=0)
        results = evaluate_on_host(list(self.results.values()), {**values, CHOSEN: chosen})
        return dict(zip(self.results, map(np.array, results), strict=True))


def value_counts(program: Program, name: str) -> HostArray:
    """How many values each element can take; inf if there is no bound."""
    site, (low, high) = program.sites[name], program.ranges[name]
    is_finite = site.support.is_discrete and site.support.joint is None
    return np.broadcast_to(high - low + 1 if is_finite else np.inf, site.shape).ravel()


def is_finite(program: Program, name: str) -> bool:
    return bool(value_counts(program, name).max() <= MOST_VALUES)


def jointly(program: Program, names: Sequence[str]) -> tuple[Choice, ColourClass] | None:
    """Each set of elements that terms tie together as one group, if all such sets are small."""
    counts = np.concatenate([value_counts(program, name) for name in names])
    colour = components(program, names)
    states = np.exp(np.bincount(colour.group, np.log(counts))).max()
    if colour.count == counts.size or states > thresholds.MOST_JOINT_STATES + 0.5:
        return None
    choice = joint_states(program, names, colour)
    return (
        (choice, colour)
        if choice.states <= thresholds.FEW_STATES or choice.work <= thresholds.CHEAP_ENUMERATION
        else None
    )


def by_element(program: Program, name: str) -> tuple[list[Choice], str]:
    """Choices that update each element of one site, and how, in words."""
    site, most = program.sites[name], value_counts(program, name).max()
    if most > MOST_VALUES:
        raise NotApplicableError("it has no bound" if np.isinf(most) else f"it has more than {MOST_VALUES:,} values")
    found = colouring(program, name)
    if found is None:
        choices, how = [_one_at_a_time(program, name)], f"{site.size} one at a time"
    else:
        choices = [joint_states(program, [name], colour) for colour in found]
        if (
            site.size == 1
            and most > thresholds.FEW_STATES
            and (table := _change_point_table(program, name)) is not None
        ):
            return [dataclasses.replace(choices[0], table=table)], "by running sums"
        how = (
            ""
            if site.size == 1
            else f"{site.size} in parallel"
            if len(found) == 1
            else f"{site.size} in {len(found)} colours"
        )
    if any(choice.states * choice.density.size > _MOST_SCORES for choice in choices):
        raise NotApplicableError(f"its elements have more than {_MOST_SCORES:,} values in all to score at once")
    is_label = "Categorical" in program.factors[name].family_name  # its values have no order for a slice to use
    budget = thresholds.MOST_ENUMERATION_WORK if site.size == 1 else thresholds.CHEAP_ENUMERATION
    if most > thresholds.FEW_STATES and not is_label and sum(choice.work for choice in choices) > budget:
        raise NotApplicableError(f"scoring all its {int(most):,} values would cost too much")
    return choices, how


def joint_states(
    program: Program,
    names: Sequence[str],
    colour: ColourClass,
    density: Node | None = None,
    counts: HostArray | None = None,
) -> Choice:
    """A group's state is a number whose digits are its elements' values.

    `density` takes the place of each group's conditional, and `counts` of the `value_counts`.
    """
    counts = np.concatenate([value_counts(program, name) for name in names]) if counts is None else counts
    counts = counts.astype(np.int32)
    active = np.flatnonzero(colour.group >= 0)
    order = active[np.argsort(colour.group[active], kind="stable")]
    logs = np.log(counts[order])
    group_logs = np.bincount(colour.group[order], logs, colour.count)
    strides = np.ones(counts.size, np.int32)
    strides[order] = np.round(
        np.exp(np.cumsum(logs) - logs - (np.cumsum(group_logs) - group_logs)[colour.group[order]])
    )
    states = np.round(np.exp(group_logs)).astype(np.int32)
    chosen, trial, results, start = variable(CHOSEN, (colour.count,), np.int32), {}, {}, 0
    for name in names:
        site = program.sites[name]
        group, stride, count = (
            each[start : start + site.size].reshape(site.shape) for each in (colour.group, strides, counts)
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
    (density,) = substitute([density or grouped_conditional(program, names, colour)], trial)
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


def _change_point_table(program: Program, name: str) -> Node | None:
    """The conditional log density of each value of a scalar site, if it is a change point.

    The site must enter each factor only through one comparison with a constant array, such as `year < k`. Each row then
    has one term for before and one for after, and running sums in the order of that array give every split.
    """
    site, (low, high) = program.sites[name], program.ranges[name]
    values = np.arange(low.item(), high.item() + 1).astype(np.int64)
    parts, has_split = [], False
    for factor in program.blanket([name]):
        split = _split(factor.terms, site, values) if factor.terms.size > _SMALL_FACTOR else None
        if split is None and factor.terms.size > _SMALL_FACTOR:
            return None
        has_split |= split is not None
        parts.append(split or _at_each(total(factor.terms, [name]), site, values))
    return build.broadcast(sum_of(parts), values.shape) if has_split else None


def _at_each(scalar: Node, site: Site, values: HostArray) -> Node:
    others = {min(node.reads): node for node in reading([scalar], scalar.reads - {site.name}) if not node.inputs}

    def at_each(values: Array, others: dict[str, Array]) -> Array:
        return jax.vmap(
            lambda value: evaluate([scalar], others | {site.name: value.reshape(site.shape)})[0].reshape(())
        )(values)

    found: Node = apply(at_each, values, others)
    return found


def _split(terms: Node, site: Site, values: HostArray) -> Node | None:
    splits = {
        node: split
        for node in reading([terms], [site.name])
        if (split := split_at_threshold(node)) and split.comparison is node
    }
    splits = {node: split for node, split in splits.items() if split.threshold.reads == {site.name}}
    if len({(split.array, split.threshold, split.ties_are_below) for split in splits.values()}) != 1:
        return None
    if not _is_row_by_row(terms, set(splits)):
        return None
    before, after = (
        substitute(
            [terms],
            {node: constant(np.broadcast_to(each.is_true_below == below, node.shape)) for node, each in splits.items()},
        )[0]
        for below in (True, False)
    )
    split = next(iter(splits.values()))
    if site.name in before.reads:
        return None
    levels, level_of_row = np.unique(np.broadcast_to(split.array.value, terms.shape), return_inverse=True)
    cuts = np.searchsorted(
        levels, _at_each(split.threshold, site, values).value, "right" if split.ties_are_below else "left"
    )
    source_index = level_of_row.reshape(terms.shape).astype(np.int32)
    last = np.int32(levels.size - 1)
    return add(_first(before, source_index, cuts), _first(after, last - source_index, levels.size - cuts))


def _is_row_by_row(terms: Node, comparisons: set[Node]) -> bool:
    """Whether each term sees only its own element of the comparisons."""
    touched = set(comparisons)
    for node in reading([terms], next(iter(comparisons)).reads):
        if not touched.isdisjoint(node.inputs):
            if not (
                is_pointwise(node) or node.op == "broadcast" or (node.op == "take" and node.inputs[0] not in touched)
            ):
                return False
            touched.add(node)
    return True


def _first(terms: Node, source_index: HostArray, counts: HostArray) -> Node:
    """For each count, the sum of the terms whose owner is below it."""
    levels = int(source_index.max()) + 1
    form = linear_form(terms)
    if form.width <= _FEW_FEATURES and np.isfinite(form.offset).all():  # then the running sums are of data alone
        columns = np.column_stack([form.offset, *(matrix.toarray() for matrix in form.matrices.values())])
        running = np.zeros((levels + 1, columns.shape[1]))
        np.add.at(running, source_index.ravel() + 1, columns)
        running = np.cumsum(running, axis=0)[counts]
        features = build.join([constant(1.0), *form.matrices])
        scaled = lifted(lambda column, feature: jnp.where(column == 0, 0, column * feature))
        return sum_of(scaled(running[:, k].copy(), build.take(features, np.array(k))) for k in range(running.shape[1]))
    sums = lifted(jnp.cumsum)(by_group(terms, constant(source_index), levels))
    return build.take(build.join([constant(0.0), sums]), counts)
