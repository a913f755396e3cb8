"""Drawing until the draws can be trusted, or until it is plain that they will not be."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from bayesdsl.numerics.stopwatch import phase
from bayesdsl.results.convergence import LARGEST_R_HAT, Assessment
from bayesdsl.sampling.chains import Block, Chains, bytes_a_draw, joined
from bayesdsl.sampling.judging import Judge
from bayesdsl.sampling.options import MOST_STORED_BYTES
from bayesdsl.sampling.progress import Progress

MOST_SWEEPS = 200_000
"""For each chain and each 1,000 of ESS that is asked for."""

_FEWEST_DRAWS = 200
_SPARE = 1.25
_MANY_ELEMENTS = 200
_HOPELESS_R_HAT = 1.2
_HOPELESS_AFTER = 10_000


def first_draws(ess: float, chains: int) -> int:
    return max(math.ceil(1.6 * ess / chains), _FEWEST_DRAWS)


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
                self._assessment = self.judge.assess(draws, self.chains.values[0])
        return self._assessment

    def _worst_so_far(self, ess: float) -> Assessment:
        """Small quantities tend to be the slowest, so thousands of labels are not judged until those pass."""
        if any(node.size > _MANY_ELEMENTS for node in self.judge.monitored.values()):
            draws = self.draws
            with phase("diagnose"):
                small = self.judge.assess(draws, self.chains.values[0], _MANY_ELEMENTS)
            if not small.meets(ess):
                return small
        return self.assessment

    def collect(self, count: int, note: str = "") -> None:
        self.progress.expect("sampling", count * self.thin, note)
        wanted = self.length + count
        for sweeps, block in self.chains.run(count * self.thin, thin=self.thin):
            self._blocks.append(block)
            self.sweeps += sweeps
            self.progress.advance(sweeps)
            if self.is_out_of_time() and 0 < self.length < wanted:
                self.cut_short_by = "max_time"
                break

    def collect_until(self, ess: float) -> None:
        chains = len(self.chains.keys)
        by_sweeps = max(int(MOST_SWEEPS * max(ess / 1000, 1)) // self.thin, first_draws(ess, chains))
        by_memory = MOST_STORED_BYTES // (chains * max(bytes_a_draw(self.chains.recorded), 1))
        self.collect(first_draws(ess, chains))
        while not (found := self._worst_so_far(ess)).meets(ess) and self.cut_short_by is None:
            is_hopeless = (found.is_frozen or found.r_hat > _HOPELESS_R_HAT) and self.sweeps >= _HOPELESS_AFTER
            if self.is_out_of_time():
                self.cut_short_by = "max_time"
            elif is_hopeless or self.length >= min(by_sweeps, by_memory):
                self.cut_short_by = "hopeless" if is_hopeless else "sweeps" if by_sweeps <= by_memory else "memory"
            else:
                # ESS grows with the draws, and R-hat - 1 falls with them.
                growth = max(ess / max(found.ess, 1), min((found.r_hat - 1) / (LARGEST_R_HAT - 1), 2), 1.05)
                wanted = min(math.ceil(self.length * min(_SPARE * growth, 4)), by_sweeps, by_memory)
                self.collect(wanted - self.length, f"ESS {found.ess:,.0f} of {ess:,.0f}, R-hat {found.r_hat:.3f}")
