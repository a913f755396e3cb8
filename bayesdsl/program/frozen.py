"""Whether a discrete value that never changed is certain, or is held in place by the unknowns that it is tied to.

It is changed by hand, and those unknowns are changed to suit. If that reaches a state of like probability, the chains
should have been there. If it does not, the value counts as certain.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse

from bayesdsl.graph.evaluate import Values, evaluate_on_host, work
from bayesdsl.graph.jacobian import sparsity
from bayesdsl.graph.node import Node
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.program.program import Program

Element = tuple[str, int]

_ELEMENTS_TRIED = 6
_LONGEST_REPAIR = 3  # the other three corners of a table with fixed margins
_PARTNERS_TRIED = 12
_FEW_VALUES = 6
_BARRIER = 8.0  # a fall in log density that single updates hardly ever cross
_LEAST_ODDS = 0.02
_VISITS_MISSED = 40
_FEWEST_TRIALS, _MOST_TRIALS = 40, 150
_MOST_WORK = 2e7


def frozen_element(program: Program, name: str, still: HostArray, states: Sequence[Values], draws: int) -> int | None:
    """One of the `still` elements of a site that is not certain in any of these states of the chains."""
    search = _Search(program, name, np.log(max(_LEAST_ODDS, _VISITS_MISSED / draws)))
    candidates = np.random.default_rng(0).permutation(np.flatnonzero(still))[:_ELEMENTS_TRIED]
    return next((int(k) for k in candidates if search.is_uncertain(states, (name, k))), None)


class _Search:
    def __init__(self, program: Program, name: str, least_log_odds: float) -> None:
        self._program, self._least = program, least_log_odds
        near = {name, *program.neighbours(name)}
        self._discrete = [each for each, site in program.sites.items() if each in near and site.support.is_discrete]
        self._followers = [each.name for each in program.children(name) if self._can_follow(each.name)]
        self._terms = [factor.terms for factor in program.blanket([*self._discrete, *self._followers])]
        self._trials_left = 0.0
        self._trials = float(np.clip(_MOST_WORK / (1 + work(self._terms)), _FEWEST_TRIALS, _MOST_TRIALS))
        self._patterns: dict[tuple[Node, str], sparse.csr_array | None] = {}

    def _can_follow(self, name: str) -> bool:
        site = None if name in self._program.given else self._program.sites.get(name)
        return bool(site and site.mean and site.variance and not site.support.is_discrete and not site.event_shape)

    def is_uncertain(self, states: Sequence[Values], element: Element) -> bool:
        """Only a search that finds nothing is charged for, so each state has the whole budget."""
        for state in states:
            self._trials_left = self._trials
            if not self._has_a_rival(state, element):
                self._trials = self._trials_left
                return False
        return True

    def _has_a_rival(self, state: Values, element: Element) -> bool:
        """Whether a state with another value of this element is about as probable."""
        before = self._rows(state)
        for changed in self._changes(state, element):
            if self._followers and self._gain(before, *self._followed(state, changed)) > self._least:
                return True
            if self._is_repaired(before, changed, [element]):
                return True
        return False

    def _is_repaired(self, before: HostArray, state: Values, moved: list[Element]) -> bool:
        if self._trials_left <= 0:
            return False
        losses = before - self._rows(state)
        if -losses.sum() > self._least or len(moved) > _LONGEST_REPAIR:
            return bool(-losses.sum() > self._least)
        partners = self._readers_of(~(losses < _BARRIER), moved)
        trials = [(trial, each) for each in partners for trial in self._changes(state, each)]
        if not trials or len(trials) > self._trials_left:
            return False
        best, partner = min(trials, key=lambda trial: _badness(before - self._rows(trial[0])))
        return self._is_repaired(before, best, [*moved, partner])

    def _rows(self, state: Values) -> HostArray:
        self._trials_left -= 1
        return np.concatenate(evaluate_on_host(self._terms, state), axis=None)

    def _gain(self, before: HostArray, state: Values, log_jacobian: float) -> float:
        return float((self._rows(state) - before).sum() + log_jacobian)

    def _changes(self, state: Values, element: Element) -> Iterator[Values]:
        name, k = element
        value = np.asarray(state[name])
        low, high = (np.broadcast_to(end, value.shape).flat[k] for end in self._program.ranges[name])
        options = np.arange(low, high + 1) if high - low < _FEW_VALUES else value.flat[k] + np.array([-1, 1])
        for option in options[(options >= low) & (options <= high) & (options != value.flat[k])]:
            changed = value.copy()
            changed.flat[k] = option
            yield {**state, name: changed}

    def _followed(self, state: Values, changed: Values) -> tuple[Values, float]:
        """Continuous children keep their distance from their prior mean in units of its sd; and the log Jacobian."""
        moved, log_jacobian = dict(changed), 0.0
        for name in self._followers:
            moments = [node for node in (self._program.sites[name].mean, self._program.sites[name].variance) if node]
            (mean, variance), (new_mean, new_variance) = (evaluate_on_host(moments, at) for at in (state, moved))
            stretch = np.broadcast_to(np.sqrt(new_variance / variance), np.shape(state[name]))
            moved[name] = new_mean + stretch * (state[name] - mean)
            log_jacobian += float(np.log(stretch).sum())
        return moved, log_jacobian

    def _readers_of(self, rows: HostArray, moved: list[Element]) -> list[Element]:
        """Some of the other discrete elements that these rows read."""
        found: list[Element] = []
        for terms, own in zip(
            self._terms, np.split(rows, np.cumsum([each.size for each in self._terms])), strict=False
        ):
            for name in sorted(terms.reads & set(self._discrete)) if own.any() else ():
                found += [(name, int(k)) for k in self._read(terms, name, own)[: _PARTNERS_TRIED + len(moved)]]
        return [each for each in dict.fromkeys(found) if each not in moved][:_PARTNERS_TRIED]

    def _read(self, terms: Node, name: str, rows: HostArray) -> HostArray:
        size = self._program.sites[name].size
        if (terms, name) not in self._patterns:
            self._patterns[terms, name] = sparsity(terms, {name: size})
        reads = self._patterns[terms, name]
        return np.arange(size) if reads is None else np.flatnonzero(reads.T @ rows)


def _badness(losses: HostArray) -> tuple[int, float]:
    is_possible = np.isfinite(losses)
    return int((~is_possible).sum()), float(losses[is_possible].sum())
