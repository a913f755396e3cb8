"""Drawing until the draws can be trusted, or until it is plain that they will not be."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from bayesdsl.numerics.stopwatch import phase
from bayesdsl.results.convergence import LARGEST_R_HAT, Assessment
from bayesdsl.results.groups import are_many
from bayesdsl.sampling.chains import Chains, joined
from bayesdsl.sampling.devices.blocks import Block
from bayesdsl.sampling.judging import Judge
from bayesdsl.sampling.options import MOST_STORED_BYTES
from bayesdsl.sampling.progress import Progress

MOST_SWEEPS = 200_000
"""For each chain and each 1,000 of ESS that is asked for. Many chains have that of `_SHARED_AS` chains in all."""

_SHARED_AS = 16
_SPARE = 1.25
_MANY_ELEMENTS = 200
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
    sweeps: int = 0
    cut_short_by: str | None = None
    _blocks: list[Block] = field(default_factory=list)
    _assessment: Assessment | None = None

    @property
    def length(self) -> int:
        return sum(next(iter(block.values())).shape[1] for block in self._blocks)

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
        if any(node.size > _MANY_ELEMENTS for node in self.judge.monitored.values()):
            draws = self.draws
            with phase("diagnose"):
                small = self.judge.assess(draws, _MANY_ELEMENTS)
            if not small.meets(ess):
                return small
        return self.assessment

    def collect(self, count: int, note: str = "") -> None:
        self.progress.expect("sampling", count * self.thin, note)
        wanted = self.length + count
        for sweeps, block in self.chains.run(count * self.thin, self.thin):
            self._blocks.append(block)
            self.sweeps += sweeps
            self.progress.advance(sweeps)
            if self.is_out_of_time() and 0 < self.length < wanted:
                self.cut_short_by = "max_time"
                break

    def collect_until(self, ess: float, first: int) -> None:
        chains = self.chains.count
        share = _SHARED_AS / chains if are_many(chains) else 1
        by_sweeps = max(int(share * MOST_SWEEPS * max(ess / 1000, 1)) // self.thin, first)
        by_memory = MOST_STORED_BYTES // (chains * self.chains.sweep.bytes_a_draw)
        self.collect(first)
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
                self.collect(wanted - self.length, f"ESS {reached:,.0f} of {ess:,.0f}, R-hat {r_hat:.3f}")
