"""Warm-up: tuning in windows, running on until the starts are forgotten, and choosing between two plans.

Every decision rests on draws and counted operations, never on the clock, so that a seed fixes the result.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from bayesdsl.numerics.arrays import HostArray
from bayesdsl.numerics.stopwatch import phase
from bayesdsl.results.diagnostics import diagnose
from bayesdsl.sampling.chains import Block, Chains
from bayesdsl.sampling.progress import Progress

_FIRST_WINDOWS = ((0.05, True), (0.05, True), (0.1, True), (0.2, True), (0.25, True), (0.1, False))
_LATER_WINDOWS = ((0.4, True), (0.1, False))
"""Each window's share of the sweeps, and whether covariances are learnt after it. What is left runs without tuning."""

_WATCHED_SCALARS = 60
_SETTLED_ESS_A_CHAIN = 8
_SLOW_MIXING = 5.0
_PATIENCE = 2e8  # the work of a chain that a plan may take to settle before its rival is tried
_CRAWLING = 100.0
_COMPILE_WORK = 2e9  # what compiling a rival costs, in counted operations
_RIVAL_ADVANTAGE = 2.0


@dataclass(frozen=True)
class _Mixing:
    sweeps_a_draw: float
    """Sweeps for each effective draw; a lower bound unless the chains have settled."""
    work_a_sweep: float
    has_settled: bool

    @property
    def cost(self) -> float:
        return self.sweeps_a_draw * self.work_a_sweep


@dataclass(frozen=True)
class Warmup:
    sweeps: int | None
    """As the user gave them, or None to go on as long as is needed."""
    longest: int
    sampling_sweeps: Callable[[float], float]
    """How many sweeps of all chains are to follow, given the sweeps for each effective draw."""
    watched: Collection[str]
    pinned: frozenset[str]
    progress: Progress
    is_out_of_time: Callable[[], bool]

    def run(self, chains: Chains) -> Chains:
        mixing = self._first_round(chains, self.pinned)
        if chains.plan.rival is not None and self.sweeps != 0:
            affordable = int(_PATIENCE / mixing.work_a_sweep)
            mixing = self._settle(chains, mixing, min(self.longest, 4 * chains.sweeps, affordable))
            chains, mixing = self._try_rival(chains, mixing)
        self._settle(chains, mixing, self.longest)
        chains.states = chains.kernel.adapt(chains.states, reshape=False)
        return chains

    def _first_round(self, chains: Chains, pinned: frozenset[str]) -> _Mixing:
        chains.begin(pinned)
        return self._round(chains, chains.kernel.warmup if self.sweeps is None else self.sweeps, _FIRST_WINDOWS)

    def _settle(self, chains: Chains, mixing: _Mixing, longest: int) -> _Mixing:
        while (
            self.sweeps is None
            and not mixing.has_settled
            and 2 * chains.sweeps <= longest
            and not self.is_out_of_time()
        ):
            mixing = self._round(chains, chains.sweeps, _LATER_WINDOWS)
        return mixing

    def _try_rival(self, chains: Chains, mixing: _Mixing) -> tuple[Chains, _Mixing]:
        work_ahead = mixing.work_a_sweep * self.sampling_sweeps(mixing.sweeps_a_draw)
        is_long = mixing.sweeps_a_draw > _CRAWLING or work_ahead > _COMPILE_WORK or not mixing.has_settled
        if chains.plan.rival is None or mixing.sweeps_a_draw < _SLOW_MIXING or not is_long or self.is_out_of_time():
            return chains, mixing
        with phase("compile"):
            plan = chains.plan.rival.build()
        if plan is None or (
            mixing.has_settled and mixing.cost < _RIVAL_ADVANTAGE * plan.steps[0].transition.work(None)
        ):
            return chains, mixing
        rival = chains.under(plan)
        rivals_mixing = self._first_round(rival, frozenset())
        if (not rivals_mixing.has_settled, rivals_mixing.cost) < (not mixing.has_settled, mixing.cost):
            return rival, rivals_mixing
        return chains, mixing

    def _round(self, chains: Chains, sweeps: int, windows: tuple[tuple[float, bool], ...]) -> _Mixing:
        self.progress.expect("warm-up", sweeps)
        seen = []
        for share, reshape in windows:
            seen.append(self._window(chains, int(share * sweeps), tuning=True))
            chains.states = chains.kernel.adapt(chains.states, reshape=reshape)
        untuned = sweeps - sum(int(share * sweeps) for share, _ in windows)
        seen.append(self._window(chains, untuned, tuning=False))
        while (careful := chains.kernel.with_more_care(chains.states)) is not None and not self.is_out_of_time():
            if self.sweeps is not None:
                chains.states = careful
                break
            chains.states = chains.kernel.adapt(careful, reshape=False)
            self.progress.expect("warm-up", untuned)
            seen.append(self._window(chains, untuned, tuning=False))
        return _measured(
            np.concatenate(
                [block for window in seen[-min(3, len(windows)) :] for block in window] or [np.zeros((1, 0, 0))], axis=1
            ),
            chains,
        )

    def _window(self, chains: Chains, sweeps: int, *, tuning: bool) -> list[HostArray]:
        blocks = []
        for count, block in chains.run(sweeps, tuning=tuning):
            blocks.append(self._some_scalars(block))
            self.progress.advance(count)
            if self.is_out_of_time():
                break
        return blocks

    def _some_scalars(self, block: Block) -> HostArray:
        flat = [block[name].reshape(*block[name].shape[:2], -1) for name in self.watched]
        return np.concatenate(
            [each[..., :: 1 + each.shape[2] // _WATCHED_SCALARS] for each in flat], axis=2, dtype=float
        )


def _measured(draws: HostArray, chains: Chains) -> _Mixing:
    count, length = draws.shape[:2]
    if not length:
        ess = np.inf
    elif chains.plan.symmetry is None:
        ess = np.nan_to_num(diagnose(draws).ess_bulk, nan=np.inf).min(initial=np.inf)
    else:  # chains that number their components differently never agree, so each is judged alone
        alone = diagnose(draws.swapaxes(0, 1)[None]).ess_bulk
        ess = count / np.nan_to_num(1 / alone).mean(axis=0).max(initial=0)
    return _Mixing(count * length / ess, chains.kernel.work(chains.states), bool(ess >= _SETTLED_ESS_A_CHAIN * count))
