"""Runs as they are kept, a line of JSON each, and the verdict on a run of ours beside the peer's."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import pandas as pd

from benchmarks.outside.cases import ANSWER, PEER, Case
from benchmarks.speed.jobs import Run
from benchmarks.speed.measures import Speed, agreement, in_order, speed, summarise

_HARMLESS = {"label_switching", "max_time"}
_FEWEST_EFFECTIVE = 20  # below this, a peer's ESS and the errors of its means are themselves guesses


@dataclass(frozen=True)
class Result:
    model: str
    run: str
    seed: int
    failure: str | None = None
    """Why there is no answer."""
    seconds: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    draws: int = 0
    ess: float = 0.0
    slowest: str = ""
    scalars: dict[str, dict[str, float]] = field(default_factory=dict)
    """The mean, sd and ESS of each one that is compared."""

    @classmethod
    def of(cls, case: Case, name: str, seed: int, run: Run) -> "Result":
        if not run.draws:
            return cls(case.name, name, seed, seconds=run.seconds, notes=run.notes)
        compared = {site: run.draws[site] for site in case.sites}
        compared = in_order(compared, case.ordered_by) if case.ordered_by else compared
        summary = summarise(run.draws | compared)
        wanted = summary[summary.index.str.partition("[").get_level_values(0).isin(case.sites)]
        scalars = wanted[["mean", "sd", "ess"]].to_dict("index")
        return cls(case.name, name, seed, **asdict(speed(run, summary)), scalars=scalars)

    @property
    def speed(self) -> Speed:
        return Speed(
            self.draws, self.seconds, _FEWEST_EFFECTIVE if self.is_bound else self.ess, self.slowest, self.notes
        )

    @property
    def is_bound(self) -> bool:
        """A peer that hardly mixed is given the benefit of the doubt, so its time is only a lower bound."""
        return self.run == PEER and not self.failure and self.ess < _FEWEST_EFFECTIVE

    @property
    def time(self) -> float | None:
        """To an answer: as measured for a default fit, and extrapolated for a chain of a set length."""
        if self.failure:
            return None
        return sum(self.seconds.values()) if self.run == ANSWER else self.speed.seconds_to_enough

    @property
    def doubt(self) -> str | None:
        """Why a peer's means are nothing to judge ours by."""
        return self.failure or next(iter(self.notes), None) or ("a low ESS" if self.is_bound else None)


class Results:
    """Ours and the peers' lie in two files, so that either side can be measured again alone."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        lines = [line for path in sorted(folder.glob("*.jsonl")) for line in path.read_text().splitlines()]
        self._kept = {(each.model, each.run): each for each in (Result(**json.loads(line)) for line in lines)}

    def get(self, case: Case, run: str) -> Result | None:
        return self._kept.get((case.name, run))

    def add(self, result: Result) -> None:
        """It takes the place of any earlier result of that run."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / ("peers.jsonl" if result.run == PEER else "bayesdsl.jsonl")).open("a") as file:
            file.write(json.dumps(asdict(result)) + "\n")
        self._kept[result.model, result.run] = result


def faults(ours: Result, theirs: Result | None) -> list[str]:
    """What keeps a run of ours from being sound."""
    if ours.failure:
        return [ours.failure]
    found = [f"reports `{kind}`" for kind in dict.fromkeys(ours.notes) if kind not in _HARMLESS]
    if is_compared(ours, theirs):
        match = agreement(*(pd.DataFrame.from_dict(each.scalars, "index") for each in (ours, theirs)))
        found += [] if match.holds else [f"disagrees on `{match.scalar}` (z = {match.z:.1f})"]
    return found


def is_compared(ours: Result, theirs: Result | None) -> bool:
    return bool(ours.scalars and theirs and not theirs.doubt)
