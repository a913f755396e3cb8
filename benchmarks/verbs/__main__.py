"""Times the public verbs on one core, on a small input and on one ten times larger, and prints a Markdown table."""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax

from benchmarks.speed.launch import SETTINGS, usable_cores
from benchmarks.verbs.cases import CASES
from benchmarks.verbs.inputs import Inputs

SCALES = (1, 10)


def seconds(name: str, inputs: Inputs, calls: int) -> list[float]:
    """Of each of several calls in a row."""
    job, times = CASES[name](inputs), []
    for _ in range(calls):
        began = time.process_time()
        job()
        times.append(time.process_time() - began)
    return times


def _begin(cache: str) -> None:
    os.environ["BAYESDSL_CACHE"] = cache
    warnings.simplefilter("ignore")
    jax.devices()


def in_a_new_process(cache: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """It is forked from one that has done the imports and nothing else, which spares their time."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.verbs.cases"])
    with ProcessPoolExecutor(1, context, _begin, (cache,)) as pool:
        return pool.submit(function, *arguments).result()


def first_second_and_cached(name: str, inputs: Inputs) -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        return [each for calls in (2, 1) for each in in_a_new_process(cache, seconds, name, inputs, calls)]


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
        for inputs in sizes:
            in_a_new_process("", inputs.save_fits)
        for name, verb in verbs.items():
            if verb in options.names or not options.names:
                times = (f"{each:.2f}" for inputs in sizes for each in first_second_and_cached(name, inputs))
                print(f"| `{verb}`{name.removeprefix(verb)} | {' | '.join(times)} |", flush=True)


if __name__ == "__main__":
    main()
