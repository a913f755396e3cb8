"""Which runs count, and which of them is each engine's best."""

from dataclasses import dataclass, field

import pandas as pd

from benchmarks.gpu.measures import discord
from benchmarks.gpu.tasks import PEER
from benchmarks.gpu.workloads import ENGINES
from benchmarks.speed.cases import OURS
from benchmarks.speed.measures import Speed, agreement


@dataclass(frozen=True, eq=False)
class Attempt:
    """One run. It has a speed and a summary, or else a failure."""

    chains: int
    held: float = 0.0
    """The seconds for which it had the device."""
    speed: Speed | None = None
    summary: pd.DataFrame | None = None
    failure: str | None = None

    @classmethod
    def measured(
        cls, chains: int, held: float, draws: int, seconds: dict[str, float], notes: list[str], summary: pd.DataFrame
    ) -> "Attempt":
        slowest = summary.sort_values(["ess", "moved"], ascending=[True, False]).iloc[0]
        return cls(chains, held, Speed(draws, seconds, float(slowest["ess"]), str(slowest.name), notes), summary)

    @property
    def flaw(self) -> str | None:
        """What is wrong with it, taken alone."""
        return self.failure or discord(self.summary)


@dataclass
class Standing:
    """All runs of one workload."""

    name: str
    data: str
    one_core: Attempt = field(default_factory=lambda: Attempt(1, failure="not run"))
    attempts: dict[str, list[Attempt]] = field(default_factory=lambda: {engine: [] for engine in ENGINES})

    def objection(self, attempt: Attempt) -> str | None:
        """Why a run does not count, if it does not."""
        if flaw := attempt.flaw:
            return flaw
        if self.one_core.flaw:
            return "unchecked, for want of a sound run on one core"
        found = agreement(self.one_core.summary, attempt.summary)
        return None if found.holds else f"disagrees with one core on `{found.scalar}` (z = {found.z:.1f})"

    def best(self, engine: str) -> Attempt | None:
        counted = [each for each in self.attempts[engine] if not self.objection(each)]
        return max(counted, key=lambda each: each.speed.rate, default=None)

    def might_do_better(self, engine: str) -> bool:
        """No sound run with more chains was slower than the best, so that the best may lie higher."""
        best = self.best(engine)
        counted = [each for each in self.attempts[engine] if not self.objection(each)]
        return best is not None and all(each.chains <= best.chains for each in counted)

    @property
    def over_peer(self) -> float | None:
        ours, peer = self.best(OURS), self.best(PEER)
        return ours.speed.rate / peer.speed.rate if ours and peer else None

    @property
    def over_one_core(self) -> float | None:
        ours = self.best(OURS)
        return ours.speed.rate / self.one_core.speed.rate if ours else None
