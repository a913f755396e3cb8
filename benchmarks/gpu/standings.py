"""Which runs count, which of them is each engine's best, and whether the targets are met."""

from dataclasses import dataclass, field
from statistics import geometric_mean

import pandas as pd

from benchmarks.gpu.measures import discord
from benchmarks.gpu.tasks import PEER
from benchmarks.gpu.workloads import ENGINES, MILLION, WORKLOADS
from benchmarks.speed.cases import OURS
from benchmarks.speed.measures import Speed, agreement

MEAN_TARGET, LEAST_TARGET, ONE_CORE_TARGET = 10, 1, 20
MET, MISSED, NOT_SHOWN = "met", "missed", "not shown"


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


@dataclass(frozen=True)
class Verdict:
    claim: str
    target: float
    value: float | None
    """Over the workloads that have a ratio."""
    lacking: list[str]
    """The workloads that have none. A target is never met while there are any."""
    outcome: str


def verdicts(standings: list[Standing]) -> list[Verdict]:
    ratios = {each.name: ratio for each in standings if (ratio := each.over_peer) is not None}
    lacking = [name for name in WORKLOADS if name not in ratios]
    mean = geometric_mean(ratios.values()) if ratios else None
    least = min(ratios.values(), default=None)
    large = next((each.over_one_core for each in standings if each.name == MILLION), None)
    is_behind = least is not None and least < LEAST_TARGET  # one workload is enough to show this
    return [
        _verdict("Times NumPyro, as a geometric mean", MEAN_TARGET, mean, lacking),
        _verdict("Times NumPyro, at the least", LEAST_TARGET, least, lacking, is_settled=is_behind),
        _verdict("Times one core, on the million rows", ONE_CORE_TARGET, large, [MILLION] if large is None else []),
    ]


def _verdict(claim: str, target: float, value: float | None, lacking: list[str], is_settled: bool = False) -> Verdict:
    outcome = NOT_SHOWN if lacking and not is_settled else MET if value >= target else MISSED
    return Verdict(claim, target, value, lacking, outcome)
