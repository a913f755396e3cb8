"""Warm-up under one plan: tuning in windows, in rounds that double until the chains have forgotten their starts.

The windows follow Stan's (Stan Development Team, reference manual, "Automatic parameter tuning"). A fit warms up one
posterior and refits warm up many at once, so every figure is an array with an entry for each replicate.
"""

import functools
import math
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bayesdsl import thresholds
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.program.underflow import would_underflow
from bayesdsl.results.diagnostics import diagnose
from bayesdsl.results.nested_rhat import are_many, largest_z_by_chance, start_count
from bayesdsl.sampling.chains import Chains, joined
from bayesdsl.sampling.devices.runners import DrawBlock
from bayesdsl.sampling.journal import Journal, Window
from bayesdsl.sampling.laggards import restart_laggards
from bayesdsl.sampling.monitor import Monitor
from bayesdsl.sampling.options import Request
from bayesdsl.sampling.progress import Progress

_Windows = tuple[tuple[float, bool], ...]
"""Each window's share of a round, and whether covariances are learnt after it. What is left runs without tuning."""
_FIRST_WINDOWS: _Windows = ((0.05, True), (0.05, True), (0.1, True), (0.2, True), (0.25, True), (0.1, False))
_LATER_WINDOWS: _Windows = ((0.4, True), (0.1, False))
_LATE_WINDOWS = 3  # those on which a round is judged
_LANDMARKS = (3 / 6, 4 / 6, 5 / 6, 1)  # the shares of warm-up at which the places of many chains are kept
_MOST_WATCHED = 2**21  # numbers, beyond which the draws of many chains are thinned for judging
_MOST_WATCHED_OF_A_REPLICATE = 500  # draws in a round, beyond which those of several replicates are thinned


@dataclass(frozen=True)
class Warmed:
    """Chains, and what their last round showed of each replicate."""

    chains: Chains
    sweeps: int
    """Under this plan so far, and so also the length of the next round."""
    work_a_sweep: float
    sweeps_a_draw: HostArray
    """Sweeps for each effective draw; a lower bound unless the chains have settled."""
    has_settled: HostArray
    underflows: HostArray
    """Draws came so near to 0 or 1 that clipping them would bias this plan."""
    landmarks: DrawBlock | None = None
    """Where many chains were at four times, from halfway through to the end."""

    def of_replicates(self, chosen: HostArray) -> "Warmed":
        """A copy for some of them, which can run on by itself."""
        figures = self.sweeps_a_draw[chosen], self.has_settled[chosen], self.underflows[chosen]
        return Warmed(self.chains.of_replicates(chosen), self.sweeps, self.work_a_sweep, *figures)


@dataclass(frozen=True)
class Warmup:
    request: Request
    monitor: Monitor
    progress: Progress
    is_out_of_time: Callable[[], bool] = lambda: False
    is_sure_of_modes: bool = False
    """So one chain that is far ahead is in the right place, and not merely in a better one."""
    journal: Journal = field(default_factory=Journal)

    def first_round(self, chains: Chains) -> Warmed:
        return self._round(chains, 0, self.request.first_warmup(chains.count, chains.kernel.warmup), _FIRST_WINDOWS)

    def going_on(self, warmed: Warmed, longest: float = math.inf) -> HostArray:
        """The replicates that need another round, and may have one that ends within `longest` sweeps."""
        may_go_on = self.request.warmup is None and 2 * warmed.sweeps <= min(longest, self.request.longest_warmup)
        return np.asarray(~warmed.has_settled & ~warmed.underflows & may_go_on)

    def another_round(self, warmed: Warmed) -> Warmed:
        """As long as all before it, for the replicates that are going on."""
        chosen = self.going_on(warmed)
        with warmed.chains.only(chosen) as chains:
            later = self._round(chains, warmed.sweeps, warmed.sweeps, _LATER_WINDOWS)
        figures = {name: getattr(warmed, name).copy() for name in ("sweeps_a_draw", "has_settled", "underflows")}
        for name, each in figures.items():
            each[chosen] = getattr(later, name)
        return replace(later, chains=warmed.chains, **figures)

    def settled(self, warmed: Warmed, longest: float = math.inf) -> Warmed:
        """After as many more rounds as are needed and allowed."""
        while self.going_on(warmed, longest).any() and not self.is_out_of_time():
            warmed = self.another_round(warmed)
        return warmed

    def _round(self, chains: Chains, done: int, sweeps: int, windows: _Windows) -> Warmed:
        return Warmed(chains, *self.journal.round(chains, lambda: self._figures(chains, done, sweeps, windows)))

    def _figures(self, chains: Chains, done: int, sweeps: int, windows: _Windows) -> list[Any]:
        """Run a round, for the fields of `Warmed`."""
        self.progress.expect("warm-up", sweeps)
        step, harmed = self.journal.step, chains.plan.harmed_by_underflow
        begun = step(lambda: chains.sweeps - done)
        marks = {begun + int(share * (done + sweeps)) for share in _LANDMARKS} if are_many(chains.count) else set()
        chains.landmarks = {mark: draw for mark, draw in chains.landmarks.items() if mark in marks}
        thin = math.ceil(sweeps / _MOST_WATCHED_OF_A_REPLICATE) if chains.replicates > 1 else 1
        window = functools.partial(self._window, thin=thin, marks=marks)
        seen, points = deque[HostArray](maxlen=min(_LATE_WINDOWS, len(windows))), deque[DrawBlock](maxlen=_LATE_WINDOWS)
        for number, (share, reshape) in enumerate(windows):
            if number == len(windows) - 2 and chains.replicates == 1 and sweeps >= thresholds.SHORTEST_WARMUP:
                run = functools.partial(window, chains, tuning=True)
                program, is_sure = self.monitor.program, self.is_sure_of_modes
                step(functools.partial(restart_laggards, chains, program, run, trusts_one=is_sure))
            seen.append(window(chains, int(share * sweeps), tuning=True))
            if harmed:
                points.append(step(lambda: chains.values(start_count(chains.count))))
            step(functools.partial(chains.adapt, reshape=reshape))
        untuned = sweeps - sum(int(share * sweeps) for share, _ in windows)
        seen.append(window(chains, untuned, tuning=False))
        draws = np.concatenate(seen, axis=1)
        while (
            not self.is_out_of_time()
            and (shortened := step(chains.shorten_steps)).any()
            and self.request.warmup is None
        ):
            self.progress.expect("warm-up", untuned)
            with chains.only(shortened) as some:
                step(functools.partial(some.adapt, reshape=False))
                newer = window(some, untuned, tuning=False)
            draws[:, :, shortened] = np.concatenate([draws[:, :, shortened], newer], axis=1)[:, newer.shape[1] :]
        is_last = done > 0 and 2 * (done + sweeps) > thresholds.LONGEST_WARMUP
        sweeps_a_draw, has_settled, landmarks = self._measured(
            chains, draws, thresholds.LAST_SETTLED_ESS if is_last else thresholds.SETTLED_ESS_A_CHAIN
        )
        underflows = np.zeros(chains.replicates, bool)
        for name, ends in harmed.items():
            late = np.concatenate([each[name].reshape(chains.replicates, -1, each[name][0].size) for each in points], 1)
            underflows |= [would_underflow(each, ends) for each in late]
        return [chains.sweeps - begun, chains.work, thin * sweeps_a_draw, has_settled, underflows, landmarks]

    def _window(self, chains: Chains, sweeps: int, *, tuning: bool, thin: int, marks: Collection[int]) -> HostArray:
        """The watched draws, as (chain, draw, replicate, scalar)."""

        def watched(blocks: Window) -> HostArray:
            done = sum(count for count, _ in blocks)
            for block in chains.watch(done, sweeps, thin, tuning=tuning, marks=marks):
                blocks.append(block)
                self.journal.after_block(chains)
                self.progress.advance(block[0])
                if self.is_out_of_time():
                    break
            return chains.by_replicate(np.concatenate([chains.no_glimpse(), *(each for _, each in blocks)], axis=1))

        return self.journal.window(watched)

    def _measured(
        self, chains: Chains, draws: HostArray, ess_a_chain: float
    ) -> tuple[HostArray, HostArray, DrawBlock | None]:
        """The draws for each effective one, whether the chains have settled, and their landmarks."""
        count, length = draws.shape[:2]
        stride = 1 + draws.size // _MOST_WATCHED if are_many(count) else 1
        stride = min(stride, 1 + length // (4 * thresholds.SETTLED_ESS_A_CHAIN))
        ess, is_drifting = _mixing(draws[:, ::stride], each_alone=chains.plan.symmetry is not None)
        has_settled = (ess >= ess_a_chain * count) & ~is_drifting
        marked = list(chains.landmarks.values())
        landmarks = joined(marked) if len(marked) == len(_LANDMARKS) else None
        if has_settled.any() and landmarks is not None:
            has_settled &= not self.monitor.remembered(landmarks, marked[-1], thresholds.CAUTION_IN_WARMUP)
        figures = chains.machines.agreed(((count * length / ess).tolist(), has_settled.tolist()))
        return np.array(figures[0]), np.array(figures[1]), landmarks


def _mixing(draws: HostArray, *, each_alone: bool) -> tuple[HostArray, HostArray]:
    """The least ESS of each replicate, and whether its many chains drift together.

    Chains that number their components differently never agree, so those of a mixture are judged `each_alone`.
    """
    chains, length, replicates, scalars = draws.shape
    if not length:
        return np.full(replicates, np.inf), np.zeros(replicates, bool)
    if each_alone:
        alone = diagnose(draws.swapaxes(0, 1)[None]).ess_bulk
        return chains / np.nan_to_num(1 / alone).mean(axis=0).max(axis=1, initial=0), np.zeros(replicates, bool)
    found = diagnose(draws)
    is_drifting = found.drift.max(axis=1, initial=0) > largest_z_by_chance(2 * scalars)
    return np.nan_to_num(found.ess_bulk, nan=np.inf).min(axis=1, initial=np.inf), is_drifting
