"""Run the suite and a mixture of a million rows on a GPU, beside NumPyro on the same card and bayesdsl on one core.

The exit status is 1 if a model is left without a run that counts, and 2 if there is no GPU.
"""

import argparse
import sys
import time
from pathlib import Path

from benchmarks.gpu.contest import Contest
from benchmarks.gpu.defaults import SUBJECTS, Call, time_default_calls
from benchmarks.gpu.launch import find_card
from benchmarks.gpu.report import contest_report, defaults_report
from benchmarks.gpu.settings import Settings
from benchmarks.gpu.workloads import WORKLOADS
from benchmarks.speed.launch import NoAnswer, usable_cores

_RESERVE = 15.0  # seconds of the limit, for this process's imports, stopping the workers and the report
_TO_FIND_THE_CARD = 90.0


def main(arguments: list[str] | None = None) -> int:
    start, options = time.monotonic(), _parse(arguments)
    deadline = start + options.time_limit - _RESERVE
    settings = Settings(options.data, usable_cores(), deadline, options.seed, options.rehearse)
    try:
        card = None if options.rehearse else find_card(min(_TO_FIND_THE_CARD, settings.seconds_left))
    except NoAnswer as reason:
        print(
            f"This benchmark needs a GPU, and JAX finds none ({reason}).\nInstall JAX for your card, as with "
            '`pip install ".[cuda]"`, or pass --rehearse to check the harness on the CPU.',
            file=sys.stderr,
        )
        return 2
    if options.defaults:
        calls = time_default_calls(options.models, settings)
        print(defaults_report(calls, card, time.monotonic() - start))
        return 0 if all(isinstance(call, Call) for each in calls.values() for call in each.values()) else 1
    workloads = [WORKLOADS[name] for name in options.models]
    contest = Contest([each.tiny() for each in workloads] if options.rehearse else workloads, settings)
    try:
        contest.run()
    finally:  # an interrupted run shows its finished rounds
        print(contest_report(list(contest.standings.values()), card, time.monotonic() - start), flush=True)
    return 0 if all(each.over_peer is not None for each in contest.standings.values()) else 1


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    names = f"{', '.join(WORKLOADS)}; or with --defaults, {', '.join(SUBJECTS)}"
    add("models", nargs="*", metavar="MODEL", help=f"all if left out: {names}")
    add("--data", type=Path, metavar="FOLDER", help="holds posteriordb's data/NAME.json.zip; default: generated data")
    add("--time-limit", type=float, default=1200.0, metavar="SECONDS", help="for the whole run; default: %(default)s")
    add("--seed", type=int, default=0, help="of the samplers; the data do not change")
    add("--defaults", action="store_true", help='instead, time default calls with device="auto", "cpu" and "gpu"')
    add("--rehearse", action="store_true", help="run on the CPU at tiny sizes, which measures nothing")
    options = parser.parse_args(arguments)
    known = SUBJECTS if options.defaults else WORKLOADS
    if unknown := [name for name in options.models if name not in known]:
        parser.error(f"there is no model {unknown[0]!r}; there are {', '.join(known)}")
    options.models = [name for name in known if name in (options.models or known)]
    if options.data and not (options.data / "data").is_dir():
        parser.error(f"{options.data} has no folder data/")
    if not _RESERVE < options.time_limit < 1e6:
        parser.error(f"--time-limit must be over {_RESERVE:g} seconds, and under a million")
    return options


if __name__ == "__main__":
    sys.exit(main())
