"""One model run by bayesdsl and by each peer in turn."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.speed.cases import OURS, Case
from benchmarks.speed.jobs import Job, Run
from benchmarks.speed.launch import NoAnswer, launch
from benchmarks.speed.measures import Agreement, Speed, agreement, in_order, speed, summarise

DEFAULT_FIT = "default fit"


@dataclass(frozen=True)
class Settings:
    peers: Sequence[str]
    folder: Path | None
    core: int
    time_limit: float
    scale: float
    seed: int
    first_answer: bool


@dataclass(frozen=True)
class FirstAnswer:
    seconds: dict[str, float]
    problems: list[str]


@dataclass
class Comparison:
    model: str
    about: str
    data: str
    target: float | None
    speeds: dict[str, Speed] = field(default_factory=dict)
    agreements: dict[str, Agreement] = field(default_factory=dict)
    """Of each peer with bayesdsl."""
    first_answer: FirstAnswer | None = None
    failures: dict[str, str] = field(default_factory=dict)
    """Why an engine, or the default fit, gave no answer."""

    @property
    def best_peer(self) -> str | None:
        return max(self.speeds.keys() - {OURS}, key=lambda peer: self.speeds[peer].rate, default=None)

    @property
    def ratio(self) -> float | None:
        if OURS not in self.speeds or self.best_peer is None:
            return None
        return self.speeds[OURS].rate / self.speeds[self.best_peer].rate

    @property
    def misses_target(self) -> bool:
        return self.ratio is not None and self.target is not None and self.ratio < self.target

    @property
    def is_sound(self) -> bool:
        """Every run gave an answer, and the answers agree."""
        return not self.failures and all(each.holds for each in self.agreements.values())


def compare(case: Case, settings: Settings) -> Comparison:
    data, source = case.data(settings.folder)
    found, summaries = Comparison(case.name, case.about, source, case.target), {}

    def tell(label: str, outcome: str) -> None:
        print(f"{case.name:<18}{label:<12}{outcome}", file=sys.stderr)

    def attempt(label: str, job: Job) -> Run | None:
        try:
            return launch(job, data, settings.core, settings.time_limit)
        except NoAnswer as reason:
            found.failures[label] = str(reason)
            tell(label, str(reason))
            return None

    for engine in [OURS, *(peer for peer in settings.peers if peer in case.draws)]:
        if run := attempt(engine, case.job(engine, settings.scale, settings.seed)):
            summaries[engine] = summarise(in_order(run.draws, case.ordered_by) if case.ordered_by else run.draws)
            found.speeds[engine] = each = speed(run, summaries[engine])
            tell(engine, f"{each.rate:>9,.0f} a second; ESS {each.ess:,.0f} at {each.slowest}; {_phases(run)}")
    if OURS in summaries:
        ours = summaries.pop(OURS)
        found.agreements = {peer: agreement(ours, theirs) for peer, theirs in summaries.items()}
    if settings.first_answer and (run := attempt(DEFAULT_FIT, Job(OURS, case.name, None, seed=settings.seed))):
        found.first_answer = FirstAnswer(run.seconds, run.notes)
        tell(DEFAULT_FIT, f"{sum(run.seconds.values()):>9.1f} s; {len(run.notes)} problems; {_phases(run)}")
    return found


def _phases(run: Run) -> str:
    return ", ".join(f"{phase} {seconds:.2f} s" for phase, seconds in run.seconds.items())
