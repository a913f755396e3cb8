"""Times the public verbs on one core, on a small input and on one ten times larger, and prints a Markdown table."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.speed.launch import SETTINGS, usable_cores
from benchmarks.verbs.cases import CASES
from benchmarks.verbs.inputs import Inputs
from benchmarks.verbs.timing import first_second_and_cached

SCALES = (1, 10)


def main() -> None:
    cores = usable_cores()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.verbs", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="verbs such as mle or plot.trace; by default, all")
    parser.add_argument("--core", type=int, choices=cores, default=cores[-1], help="the core to run on")
    options = parser.parse_args()
    verbs = {name: name.partition(",")[0] for name in CASES}
    if unknown := set(options.names) - set(verbs.values()):
        parser.error(f"there is no case for {sorted(unknown)}")
    if sys.platform == "linux":
        os.sched_setaffinity(0, {options.core})
    os.environ.update(SETTINGS)
    print("| CPU seconds | First | Second | Cached | First, 10x | Second, 10x | Cached, 10x |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        sizes = [Inputs(scale, Path(folder)) for scale in SCALES]
        for name, verb in verbs.items():
            if verb in options.names or not options.names:
                times = (f"{each:.2f}" for inputs in sizes for each in first_second_and_cached(name, inputs))
                print(f"| `{verb}`{name.removeprefix(verb)} | {' | '.join(times)} |", flush=True)


if __name__ == "__main__":
    main()
