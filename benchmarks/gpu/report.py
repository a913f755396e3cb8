"""The results as Markdown."""

from collections.abc import Iterator
from statistics import geometric_mean

from benchmarks.gpu.defaults import DEVICES, Call, Calls
from benchmarks.gpu.standings import Attempt, Standing
from benchmarks.gpu.tasks import PEER
from benchmarks.gpu.workloads import ENGINES, WORKLOADS
from benchmarks.speed import machine
from benchmarks.speed.cases import OURS, TITLES
from benchmarks.speed.report import figure, table

_REHEARSAL = "**This is no GPU measurement.** Every run was on the CPU, at tiny sizes, to check the harness."
_RUN_COLUMNS = ["Draws", "Compile (s)", "Warm-up (s)", "Sampling (s)", "Least ESS", "R-hat", "Rate", "Without warm-up"]


def contest_report(standings: list[Standing], card: str | None, seconds: float) -> str:
    """`card` is `None` in a rehearsal."""
    best = ["Model", "Data", "bayesdsl", "Chains", "NumPyro", "Chains", "One core", "Times NumPyro", "Times one core"]
    sections = [
        "## Effective draws a second",
        table(best, map(_best_row, standings)),
        "A + marks a best number of chains above which no sound run was made, so that more might do better.",
        _mean_ratio(standings),
        _caveat(standings),
        "## Every run",
        table(
            ["Model", "Engine", "Chains", *_RUN_COLUMNS, "Counts"],
            (row for each in standings for row in _run_rows(each, is_rehearsal=card is None)),
        ),
    ]
    return _page(sections, card, seconds)


def defaults_report(calls: Calls, card: str | None, seconds: float) -> str:
    header = ["Model", *(f'`device="{device}"`' for device in DEVICES), "auto over the quicker"]
    rows = ([name, *(_call_cell(each[at]) for at in DEVICES), _regret(each)] for name, each in calls.items())
    return _page(["## Default calls", table(header, rows)], card, seconds)


def _page(sections: list[str], card: str | None, seconds: float) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions({PEER}).items())
    facts = f"Card: {card or 'none'}. Processor: {machine.processor()}. Versions: {versions}. It took {seconds:.0f} s."
    heading = ["# GPU"] if card else ["# Rehearsal", _REHEARSAL]
    return "\n\n".join(filter(None, [*heading, facts, *sections])) + "\n"


def _best_row(standing: Standing) -> list[str]:
    cells = [standing.name, standing.data]
    for engine in ENGINES:
        if best := standing.best(engine):
            cells += [figure(best.speed.rate), f"{best.chains:,}" + "+" * standing.might_do_better(engine)]
        else:
            cells += ["no run counts", "-"]
    cells.append(standing.one_core.flaw or figure(standing.one_core.speed.rate))
    return [*cells, _ratio(standing.over_peer), _ratio(standing.over_one_core)]


def _ratio(value: float | None) -> str:
    return "-" if value is None else f"**{figure(value)}**"


def _mean_ratio(standings: list[Standing]) -> str:
    ratios = [each.over_peer for each in standings if each.over_peer is not None]
    mean = _ratio(geometric_mean(ratios) if ratios else None)
    return f"Times NumPyro, as a geometric mean over the {len(ratios)} of {len(standings)} models with a ratio: {mean}."


def _caveat(standings: list[Standing]) -> str:
    names = [each.name for each in standings if each.over_peer is not None and each.might_do_better(PEER)]
    return f"NumPyro might do better with more chains on {', '.join(names)}, which would lower a ratio." * bool(names)


def _run_rows(standing: Standing, is_rehearsal: bool) -> Iterator[list[str]]:
    workload = WORKLOADS[standing.name].tiny() if is_rehearsal else WORKLOADS[standing.name]
    yield [standing.name, f"{TITLES[OURS]}, one core", *_run_cells(standing.one_core, standing.one_core.flaw)]
    for engine, attempts in standing.attempts.items():
        tried = {each.chains: each for each in attempts}
        for chains in workload.ladder(engine):
            attempt = tried.get(chains, Attempt(chains, failure="not tried"))
            yield [standing.name, TITLES[engine], *_run_cells(attempt, standing.objection(attempt))]


def _run_cells(attempt: Attempt, objection: str | None) -> list[str]:
    figures = ["-"] * len(_RUN_COLUMNS)
    if speed := attempt.speed:
        figures = [
            f"{speed.draws:,}",
            *(f"{speed.seconds[phase]:.2f}" for phase in ("compile", "warmup", "sample")),
            f"{speed.ess:,.0f} at `{speed.slowest}`",
            f"{attempt.summary['r_hat'].max():.3f}",
            figure(speed.rate),
            figure(speed.ess / speed.seconds["sample"]),
        ]
    return [f"{attempt.chains:,}", *figures, f"no: {objection.replace('|', '/')}" if objection else "yes"]


def _call_cell(call: Call | str) -> str:
    if isinstance(call, str):
        return call.replace("|", "/")
    problems = f", {call.problems} problems" if call.problems else ""
    return f"{call.seconds:.1f} s ({call.device}, {call.chains:,} chains{problems})"


def _regret(calls: dict[str, Call | str]) -> str:
    seconds = {device: call.seconds for device, call in calls.items() if isinstance(call, Call)}
    auto = seconds.pop("auto", None)
    return f"{auto / min(seconds.values()):.2f}" if auto and seconds else "-"
