"""Warm-up: tuning in windows, running on until the starts are forgotten, and choosing between two plans.

Every decision rests on draws and counted operations, never on the clock, so that a seed fixes the result.
"""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from bayesdsl.numerics.arrays import HostArray
from bayesdsl.planning.plan import Alternative
from bayesdsl.program.underflow import would_underflow
from bayesdsl.results.diagnostics import diagnose
from bayesdsl.results.nested_rhat import are_many, largest_z_by_chance, start_count
from bayesdsl.sampling.chains import Chains, joined
from bayesdsl.sampling.devices.runners import DrawBlock
from bayesdsl.sampling.monitor import Monitor
from bayesdsl.sampling.options import Request
from bayesdsl.sampling.progress import Progress

_FIRST_WINDOWS = ((0.05, True), (0.05, True), (0.1, True), (0.2, True), (0.25, True), (0.1, False))
_LATER_WINDOWS = ((0.4, True), (0.1, False))
"""Each window's share of the sweeps, and whether covariances are learnt after it. What is left runs without tuning."""

_LATE_WINDOWS = 3  # those on which a round is judged
_MOST_WATCHED = 2**21  # numbers, beyond which the draws of many chains are thinned for judging
_CAUTION = 50.0  # so that a memory that warm-up lets pass is no problem afterwards
_LANDMARKS = (3 / 6, 4 / 6, 5 / 6, 1)
_SETTLED_ESS_A_CHAIN = 8
_SLOW_MIXING = 5.0
_PATIENCE = 2e8  # the work of a chain that a plan may take to settle before its rival is tried
_CRAWLING = 100.0
_COMPILE_WORK = 2e9  # what compiling a rival costs, in counted operations
_RIVAL_ADVANTAGE = 2.0


@dataclass(frozen=True)
class Warmed:
    chains: Chains
    sweeps_a_draw: float
    """Sweeps for each effective draw; a lower bound unless the chains have settled."""
    work_a_sweep: float
    has_settled: bool
    landmarks: DrawBlock | None
    """Where many chains were at four times, from halfway through to the end."""
    underflows: bool
    """Draws came so near to 0 or 1 that clipping them would bias this plan."""

    @property
    def cost(self) -> float:
        return self.sweeps_a_draw * self.work_a_sweep

    def is_better_than(self, other: "Warmed") -> bool:
        return (not self.has_settled, self.cost) < (not other.has_settled, other.cost)


@dataclass(frozen=True)
class Warmup:
    request: Request
    judge: Monitor
    progress: Progress
    is_out_of_time: Callable[[], bool]

    def run(self, chains: Chains) -> Warmed:
        warmed, longest = self._first_round(chains), self.request.longest_warmup
        if self._rival(chains) is not None and self.request.warmup != 0 and not warmed.underflows:
            affordable = int(_PATIENCE / warmed.work_a_sweep)
            warmed = self._try_rival(self._settle(warmed, min(longest, 4 * chains.sweeps, affordable)))
        warmed = self._against_underflow(self._settle(warmed, longest), longest)
        warmed.chains.states = warmed.chains.kernel.adapt(warmed.chains.states, reshape=False)
        return warmed

    def _first_round(self, chains: Chains) -> Warmed:
        return self._round(chains, self.request.first_warmup(chains.count, chains.kernel.warmup), _FIRST_WINDOWS)

    def _settle(self, warmed: Warmed, longest: int) -> Warmed:
        chains, may_go_on = warmed.chains, self.request.warmup is None
        while may_go_on and 2 * chains.sweeps <= longest:
            if warmed.has_settled or warmed.underflows or self.is_out_of_time():
                break
            warmed = self._round(chains, chains.sweeps, _LATER_WINDOWS)
        return warmed

    def _rival(self, chains: Chains) -> Alternative | None:
        return next((each for each in chains.plan.alternatives if not each.is_safeguard), None)

    def _try_rival(self, own: Warmed) -> Warmed:
        chains = own.chains
        work_ahead = own.work_a_sweep * self.request.sampling_sweeps(chains.count, own.sweeps_a_draw)
        is_long = own.sweeps_a_draw > _CRAWLING or work_ahead > _COMPILE_WORK or not own.has_settled
        if (
            (other := self._rival(chains)) is None
            or own.sweeps_a_draw < _SLOW_MIXING
            or not is_long
            or self.is_out_of_time()
        ):
            return own
        plan = other.build()
        if plan is None or (own.has_settled and own.cost < _RIVAL_ADVANTAGE * plan.steps[0].work):
            return own
        rival = self._first_round(chains.under(plan))
        return rival if rival.is_better_than(own) else own

    def _against_underflow(self, own: Warmed, longest: int) -> Warmed:
        """A small concentration also makes a funnel, which can keep chains from ever reaching the end of the floats."""
        underflow = next((each for each in own.chains.plan.alternatives if each.is_safeguard), None)
        if underflow is None or self.is_out_of_time():
            return own
        if not own.underflows and (
            own.has_settled or not own.chains.plan.has_small_concentration or self.request.warmup is not None
        ):
            return own
        plan = underflow.build()
        assert plan is not None
        other = self._settle(self._first_round(own.chains.under(plan)), longest + own.chains.sweeps)
        return other if own.underflows or other.is_better_than(own) else own

    def _round(self, chains: Chains, sweeps: int, windows: tuple[tuple[float, bool], ...]) -> Warmed:
        self.progress.expect("warm-up", sweeps)
        begun = chains.sweeps * (windows is _FIRST_WINDOWS)  # a rival's warm-up begins late
        marks = {begun + int(share * (chains.sweeps + sweeps - begun)) for share in _LANDMARKS}
        chains.landmarks = {mark: draw for mark, draw in chains.landmarks.items() if mark in marks}
        window = functools.partial(self._window, chains, marks if are_many(chains.count) else ())
        seen, points = [], []
        for share, reshape in windows:
            seen.append(window(int(share * sweeps), tuning=True))
            points += [chains.values(start_count(chains.count))] if chains.plan.harmed_by_underflow else []
            chains.states = chains.kernel.adapt(chains.states, reshape=reshape)
        untuned = sweeps - sum(int(share * sweeps) for share, _ in windows)
        seen.append(window(untuned, tuning=False))
        while (careful := chains.kernel.after_divergences(chains.states)) is not None and not self.is_out_of_time():
            if self.request.warmup is not None:
                chains.states = careful
                break
            chains.states = chains.kernel.adapt(careful, reshape=False)
            self.progress.expect("warm-up", untuned)
            seen.append(window(untuned, tuning=False))
        blocks = [block for each in seen[-min(_LATE_WINDOWS, len(windows)) :] for block in each]
        underflows = any(
            would_underflow(np.concatenate([values[name] for values in points[-_LATE_WINDOWS:]]), ends)
            for name, ends in chains.plan.harmed_by_underflow.items()
        )
        return self._measured(chains, np.concatenate(blocks or [np.zeros((1, 0, 0))], axis=1), underflows)

    def _window(self, chains: Chains, marks: Collection[int], sweeps: int, *, tuning: bool) -> list[HostArray]:
        blocks = []
        for count, glimpse in chains.watch(sweeps, tuning=tuning, marks=marks):
            blocks.append(glimpse)
            self.progress.advance(count)
            if self.is_out_of_time():
                break
        return blocks

    def _measured(self, chains: Chains, draws: HostArray, underflows: bool) -> Warmed:
        count, length = draws.shape[:2]
        stride = 1 + draws.size // _MOST_WATCHED if are_many(count) else 1
        stride = min(stride, 1 + length // (4 * _SETTLED_ESS_A_CHAIN))
        ess, is_drifting = _mixing(draws[:, ::stride], each_alone=chains.plan.symmetry is not None)
        has_settled = ess >= _SETTLED_ESS_A_CHAIN * count and not is_drifting
        marked = list(chains.landmarks.values())
        landmarks = joined(marked) if len(marked) == len(_LANDMARKS) else None
        if has_settled and landmarks is not None:
            has_settled = not self.judge.remembered(landmarks, marked[-1], _CAUTION)
        figures = chains.machines.agreed((count * length / ess, float(chains.kernel.work(chains.states)), has_settled))
        return Warmed(chains, *figures, landmarks, underflows)


def _mixing(draws: HostArray, *, each_alone: bool) -> tuple[float, bool]:
    """The least ESS, and whether many chains drift together.

    Chains that number their components differently never agree, so those of a mixture are judged `each_alone`.
    """
    if not draws.shape[1]:
        return np.inf, False
    if each_alone:
        alone = diagnose(draws.swapaxes(0, 1)[None]).ess_bulk
        return float(len(draws) / np.nan_to_num(1 / alone).mean(axis=0).max(initial=0)), False
    found = diagnose(draws)
    is_drifting = bool(found.drift.max(initial=0) > largest_z_by_chance(2 * draws.shape[2]))
    return float(np.nan_to_num(found.ess_bulk, nan=np.inf).min(initial=np.inf)), is_drifting
