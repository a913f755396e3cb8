"""Run each model with bayesdsl and with each peer that is installed, and write a table, its figures and a chart.

The exit status is 1 if two posteriors disagree or a run gives no answer. A missed target is only marked in the table.
"""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path
from shutil import which

from benchmarks.speed.cases import CASES, PEERS
from benchmarks.speed.comparison import Comparison, Settings, compare
from benchmarks.speed.launch import usable_cores
from benchmarks.speed.report import as_json, as_markdown

_NEEDS = {"numpyro": ["numpyro"], "nutpie": ["nutpie", "pymc"], "pymc": ["pymc"]}


def main(arguments: list[str] | None = None) -> int:
    options = _parse(arguments)
    settings = Settings(
        options.peers, options.data, options.core, options.time_limit, options.scale, options.seed, options.first_answer
    )
    options.out.mkdir(parents=True, exist_ok=True)
    comparisons = []
    for name in options.models or CASES:
        comparisons.append(compare(CASES[name], settings))
        _write(comparisons, settings, options.out)  # after each model, so that an interrupted run keeps its results
    print(as_markdown(comparisons, settings))
    if not find_spec("matplotlib"):
        print("There is no chart, since Matplotlib is not installed.", file=sys.stderr)
    return 0 if all(each.is_sound for each in comparisons) else 1


def _write(comparisons: list[Comparison], settings: Settings, folder: Path) -> None:
    (folder / "speed.md").write_text(as_markdown(comparisons, settings), encoding="utf-8")
    (folder / "speed.json").write_text(as_json(comparisons, settings), encoding="utf-8")
    if find_spec("matplotlib"):
        from benchmarks.speed.chart import save_chart

        save_chart(comparisons, folder / "speed.png")


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    installed = [peer for peer in PEERS if (all(map(find_spec, _NEEDS[peer])) if peer in _NEEDS else which(peer))]
    cores = usable_cores()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help=f"all if left out: {', '.join(CASES)}")
    add("--peers", type=_names, default=installed, help=f"some of {','.join(PEERS)}, or none; default: those installed")
    add("--data", type=Path, metavar="FOLDER", help="holds posteriordb's data/NAME.json.zip; default: generated data")
    add("--out", type=Path, metavar="FOLDER", default=Path(__file__).resolve().parents[1] / "results")
    add("--core", type=int, choices=cores, default=cores[-1], help="the core that every run is pinned to")
    add("--time-limit", type=float, default=300.0, metavar="SECONDS", help="for each run; default: %(default)s")
    add("--scale", type=float, default=1.0, help="multiplies the draws; 0.1 checks agreement, but not speed")
    add("--seed", type=int, default=0, help="of the samplers; the data do not change")
    add("--no-first-answer", dest="first_answer", action="store_false", help="leave out the default fit")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.models if name not in CASES]:
        parser.error(f"there is no model {unknown[0]!r}; there are {', '.join(CASES)}")
    if absent := [peer for peer in options.peers if peer not in installed]:
        parser.error(f"{absent[0]!r} is not among the peers installed, which are {', '.join(installed)}")
    if options.data and not (options.data / "data").is_dir():
        parser.error(f"{options.data} has no folder data/")
    if not (options.scale > 0 and options.time_limit > 0):
        parser.error("--scale and --time-limit must be positive")
    return options


def _names(text: str) -> list[str]:
    return [] if text == "none" else text.split(",")


if __name__ == "__main__":
    sys.exit(main())
