"""Drawing until the draws can be trusted, or until it is plain that they will not be."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from bayesdsl.numerics.stopwatch import phase
from bayesdsl.results.convergence import LARGEST_R_HAT, Assessment, diverged_too_often
from bayesdsl.results.groups import are_many
from bayesdsl.sampling.chains import Chains, joined
from bayesdsl.sampling.devices.blocks import Block
from bayesdsl.sampling.judging import MANY_ELEMENTS, Judge
from bayesdsl.sampling.options import MOST_STORED_BYTES
from bayesdsl.sampling.progress import Progress

MOST_SWEEPS = 200_000
"""For each chain and each 1,000 of ESS that is asked for. Many chains have that of `_SHARED_AS` chains in all."""

_SHARED_AS = 16
_SPARE = 1.25
_HOPELESS_R_HAT = 1.2
_HOPELESS_AFTER = 10_000


@dataclass
class Collector:
    """Gathers draws. Whatever stops it, `draws` holds all finished blocks."""

    chains: Chains
    thin: int
    judge: Judge
    progress: Progress
    is_out_of_time: Callable[[], bool]
    after_block: Callable[[], None] = lambda: None
    goal: int = 0
    """The length at which the draws will next be judged."""
    cut_short_by: str | None = None
    _blocks: list[Block] = field(default_factory=list)
    _assessment: Assessment | None = None

    def __post_init__(self) -> None:
        self._began_at = self.chains.sweeps
        self._reach(0)

    def _reach(self, sweeps: int) -> None:
        """One assignment, which Ctrl-C cannot split, notes how far the draws go and where the chains then were."""
        self._reached = sweeps, self.chains.bookmark()

    def begin_with(self, draws: Block, sweeps: int) -> None:
        self._blocks, self._began_at = [draws], self.chains.sweeps - sweeps
        self._reach(sweeps)

    def stop_at_last_block(self) -> None:
        """After Ctrl-C, which may have come when the chains or the draws were one block ahead."""
        self.cut_short_by = "interrupt"
        self.chains.return_to(self._reached[1])
        self._blocks = [{name: each[:, : self.length] for name, each in self.draws.items()}]

    @property
    def sweeps(self) -> int:
        return self._reached[0]

    @property
    def dropped(self) -> int:
        """The sweeps that this call has turned from draws into warm-up."""
        return self.chains.sweeps - self._began_at - self.sweeps

    @property
    def length(self) -> int:
        return self.sweeps // self.thin

    @property
    def draws(self) -> Block:
        self._blocks = [joined(self._blocks)]
        return self._blocks[0]

    @property
    def assessment(self) -> Assessment:
        if self._assessment is None or self._assessment.length != self.length:
            draws = self.draws
            with phase("diagnose"):
                self._assessment = self.judge.assess(draws)
        return self._assessment

    def _worst_so_far(self, ess: float) -> Assessment:
        """Small quantities tend to be the slowest, so thousands of labels are not judged until those pass."""
        if any(node.size > MANY_ELEMENTS for node in self.judge.monitored.values()):
            draws = self.draws
            with phase("diagnose"):
                small = self.judge.assess(draws, MANY_ELEMENTS)
            if not small.meets(ess):
                return small
        return self.assessment

    def collect(self, wanted: int, note: str = "") -> None:
        """Until each chain has this many draws."""
        self.goal = wanted
        self.progress.expect("sampling", max(wanted * self.thin - self.sweeps, 0), note)
        for sweeps, block in self.chains.run(self.sweeps, wanted * self.thin, self.thin):
            self._blocks.append(block)
            self._reach(self.sweeps + sweeps)
            self.after_block()
            self.progress.advance(sweeps)
            if self.is_out_of_time() and 0 < self.length < wanted:
                self.cut_short_by = "max_time"
                break

    def collect_warm(self, wanted: int, ess: float | None = None, note: str = "") -> None:
        """The same, but draws that show warm-up to have ended too soon join it, and others take their place."""
        self.collect(wanted, note)
        while self.cut_short_by is None and self.chains.sweeps < MOST_SWEEPS and not self.is_out_of_time():
            count = self.length if self._shortened_steps(ess) else self._burn_in()
            if not count:
                break
            left = {name: each[:, count:] for name, each in self.draws.items()}
            reached = self.sweeps - count * self.thin, self.chains.bookmark()
            self._blocks, self._assessment, self._reached = [left], None, reached
            self.collect(wanted, note)

    def _shortened_steps(self, ess: float | None) -> bool:
        """Retune after too many divergences, and say whether the kernels could."""
        chains = self.chains
        careful = chains.kernel.with_more_care(chains.states)
        if careful is None or not chains.machines.agreed(
            any(diverged_too_often(step, ess or self.assessment.ess) for step in chains.reports())
        ):
            return False
        chains.states = chains.kernel.adapt(careful, reshape=False)
        return True

    def _burn_in(self) -> int:
        draws = self.draws
        with phase("diagnose"):
            count: int = self.chains.machines.agreed(max(self.judge.burn_in(draws).values(), default=0))
        return math.ceil(_SPARE * count)

    def collect_until(self, ess: float, first: int) -> None:
        chains = self.chains.count
        share = _SHARED_AS / chains if are_many(chains) else 1
        by_sweeps = max(int(share * MOST_SWEEPS * max(ess / 1000, 1)) // self.thin, first)
        by_memory = MOST_STORED_BYTES // (chains * self.chains.sweep.bytes_a_draw)
        self.collect_warm(first, ess)
        while self.cut_short_by is None:
            found = self._worst_so_far(ess)
            figures = (
                bool(found.meets(ess)),
                float(found.ess),
                float(found.r_hat),
                found.is_frozen or bool(found.drifting),
            )
            is_done, reached, r_hat, is_stuck = self.chains.machines.agreed(figures)
            is_hopeless = (found.is_frozen or r_hat > _HOPELESS_R_HAT) and self.sweeps >= share * _HOPELESS_AFTER
            if is_done:
                break
            if self.is_out_of_time():
                self.cut_short_by = "max_time"
            elif is_hopeless or self.length >= min(by_sweeps, by_memory):
                self.cut_short_by = "hopeless" if is_hopeless else "sweeps" if by_sweeps <= by_memory else "memory"
            else:
                # ESS grows with the draws, and R-hat - 1 falls with them.
                growth = max(ess / max(reached, 1), min((r_hat - 1) / (LARGEST_R_HAT - 1), 2), 1.05 + is_stuck)
                wanted = min(math.ceil(self.length * min(_SPARE * growth, 4)), by_sweeps, by_memory)
                self.collect_warm(wanted, ess, f"ESS {reached:,.0f} of {ess:,.0f}, R-hat {r_hat:.3f}")
