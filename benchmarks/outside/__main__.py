"""Fit other people's models with only a seed, run a peer on each, and print the CPU seconds that both need.

Each result is kept as it comes, and is not measured again, so the same command goes on where it was stopped. The exit
status is 1 if one of the chosen fits is not sound.
"""

import argparse
import math
import sys
import time
from pathlib import Path
from shutil import which

from benchmarks.outside.cases import ANSWER, CASES, PEER, RATE, SUITES, Case
from benchmarks.outside.report import as_markdown
from benchmarks.outside.results import Result, Results, faults
from benchmarks.speed.jobs import Data
from benchmarks.speed.launch import CHECKOUT, NoAnswer, launch, usable_cores
from benchmarks.speed.report import figure

_PROGRAMS = {"jags": "jags", "r": "Rscript"}


def main(arguments: list[str] | None = None) -> int:
    options = _parse(arguments)
    results = Results(options.out)
    cases = [case for name in options.names or SUITES for case in SUITES.get(name) or [CASES[name]]]
    deadline = time.monotonic() + 60 * options.minutes
    for case in cases:
        if time.monotonic() < deadline:
            _run(case, results, options)
    print(as_markdown(results))
    ours = [(results.get(case, run), results.get(case, PEER)) for case in cases for run in case.runs if run != PEER]
    return int(any(faults(result, theirs) for result, theirs in ours if result))


def _run(case: Case, results: Results, options: argparse.Namespace) -> None:
    def tell(label: str, outcome: str) -> None:
        print(f"{case.name:<22}{label:<8}{outcome}", file=sys.stderr)

    wanted = [run for run in case.runs if options.only in (None, run, PEER if run == PEER else "ours")]
    for run in wanted:
        if (kept := results.get(case, run)) and kept.seed == options.seed and not options.again:
            continue
        if (data := case.data(options.data)) is None:
            return tell("skipped", f"no --data folder has data/{case.file}.json.zip")
        if run == PEER and case.engine in _PROGRAMS and not which(_PROGRAMS[case.engine]):
            tell(run, f"skipped, since {_PROGRAMS[case.engine]} is not on the PATH")
            continue
        results.add(result := _measure(case, run, data, options))
        remarks = result.notes if run == PEER else faults(result, results.get(case, PEER))
        tell(run, result.failure or "; ".join([_figures(result), *remarks]))
    return None


def _measure(case: Case, run: str, data: Data, options: argparse.Namespace) -> Result:
    try:
        return Result.of(case, run, options.seed, launch(case.job(run, options.seed, options.cap), data, options.core))
    except NoAnswer as reason:
        return Result(case.name, run, options.seed, str(reason))


def _figures(result: Result) -> str:
    phases = ", ".join(f"{phase} {figure(seconds)}" for phase, seconds in result.seconds.items())
    chain = f"; ESS {result.ess:,.0f} at {result.slowest}, {figure(result.speed.rate)} a second"
    return f"{figure(result.time)} s ({phases})" + chain * (result.run in (PEER, RATE))


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    cores = usable_cores()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.outside", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"models, or the suites {', '.join(SUITES)}; default: all")
    add("--data", type=Path, action="append", default=[], metavar="FOLDER", help="holds data/NAME.json.zip; may repeat")
    add("--out", type=Path, metavar="FOLDER", default=CHECKOUT / "benchmarks" / "results" / "outside")
    add("--only", choices=[PEER, "ours", ANSWER, RATE], help="run one side, or one of our two kinds of run")
    add("--again", action="store_true", help="measure even what has a result")
    add("--minutes", type=float, default=math.inf, help="start no model after this long; 0 only prints the tables")
    add("--cap", type=int, default=90, metavar="SECONDS", help="of CPU time for each run; default: %(default)s")
    add("--core", type=int, choices=cores, default=cores[-1], help="the core that every run is pinned to")
    add("--seed", type=int, default=0, help="of the samplers; the data do not change")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if name not in SUITES | CASES]:
        parser.error(f"there is no model or suite {unknown[0]!r}; there are {', '.join(SUITES | CASES)}")
    if empty := [folder for folder in options.data if not (folder / "data").is_dir()]:
        parser.error(f"{empty[0]} has no folder data/")
    if options.cap < 1:
        parser.error("--cap must be positive")
    return options


if __name__ == "__main__":
    sys.exit(main())
