"""The results as the Markdown tables of the documentation."""

from dataclasses import dataclass
from statistics import geometric_mean, median

from benchmarks.outside.cases import ANSWER, PEER, RATE, SUITES, Case
from benchmarks.outside.results import Result, Results, faults, is_compared
from benchmarks.speed.report import figure, table

_TITLES = {
    "posteriordb": "posteriordb",
    "gallery": "NumPyro's examples",
    "applied": "Ecology and meta-analysis",
    "bugs": "BUGS examples",
}


@dataclass(frozen=True)
class Row:
    case: Case
    ours: Result
    theirs: Result | None

    @property
    def is_sound(self) -> bool:
        return not faults(self.ours, self.theirs)

    @property
    def ratio(self) -> float | None:
        """Above 1 where we are ahead. An answer that is not sound has none."""
        if not self.is_sound or not self.theirs or self.theirs.failure:
            return None
        if self.ours.run == ANSWER:
            return self.theirs.time / self.ours.time
        return self.ours.speed.rate / self.theirs.speed.rate

    @property
    def remark(self) -> str:
        if not self.is_sound:
            return f"**Not sound**: {'; '.join(faults(self.ours, self.theirs))}"
        if is_compared(self.ours, self.theirs):
            return ""
        reason = self.theirs and not self.theirs.failure and self.theirs.doubt
        return f"Not compared: {self.case.peer} had {reason}" if reason else "Not compared"

    def cells(self) -> list[str]:
        ratio = "-" if self.ratio is None else f"{'over ' * self.theirs.is_bound}**{figure(self.ratio)}**"
        peer = [self.case.peer] if self.ours.run == RATE else []
        figures = self._figure(self.ours), self._figure(self.theirs)
        return [self.case.name, self.case.about, *peer, *figures, ratio, self.remark]

    def _figure(self, result: Result | None) -> str:
        if result is None:
            return "-"
        if result.failure:
            return result.failure
        side, value = ("over ", result.time) if self.ours.run == ANSWER else ("under ", result.speed.rate)
        return side * result.is_bound + figure(value)


def as_markdown(results: Results) -> str:
    def rows(cases: list[Case], run: str) -> list[Row]:
        return [Row(case, ours, results.get(case, PEER)) for case in cases if (ours := results.get(case, run))]

    answers = {title: found for suite, title in _TITLES.items() if (found := rows(SUITES[suite], ANSWER))}
    header = ["Models", "Peer", "Sound", "Peer's time over ours", "Behind on", "Our median", "Peer's median"]
    sections = [table(header, (_overall(title, found) for title, found in answers.items()))] if answers else []
    for title, found in answers.items():
        header = ["Model", "Kind", "bayesdsl (s)", f"{found[0].case.peer} (s)", "Ratio", "Remark"]
        sections += [f"### {title}", table(header, map(Row.cells, found))]
    if rates := rows(SUITES["applied"] + SUITES["specialists"], RATE):
        header = ["Model", "Kind", "Peer", "bayesdsl", "The peer", "Ratio", "Remark"]
        sections += ["### Effective draws a second", table(header, map(Row.cells, rates))]
    return "\n\n".join(sections)


def _overall(title: str, rows: list[Row]) -> list[str]:
    cells = [title, rows[0].case.peer, f"{sum(row.is_sound for row in rows)} of {len(rows)}"]
    if not (timed := [row for row in rows if row.ratio is not None]):
        return cells + ["-"] * 4
    return [
        *cells,
        f"**{figure(geometric_mean(row.ratio for row in timed))}**",
        f"{sum(row.ratio < 1 for row in timed)} of {len(timed)}",
        f"{figure(median(row.ours.time for row in timed))} s",
        f"{figure(median(row.theirs.time for row in timed))} s",
    ]
