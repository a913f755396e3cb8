"""How the cost of one of bayesdsl's sweeps, and its peak memory, grow with ten times the rows.

Each size runs in a new process on one core. Work done once for all sweeps shows under warm-up.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks.speed.cases import OURS
from benchmarks.speed.data import suite
from benchmarks.speed.jobs import Data, Job
from benchmarks.speed.launch import NoAnswer, launch, usable_cores

GROWTH = 10


@dataclass(frozen=True)
class Series:
    label: str
    make_data: Callable[[np.random.Generator, int], Data]
    rows: int
    """Of the smaller size."""
    job: Job
    target: float
    """The cost of a sweep should grow by less than this factor."""


def regression(rng: np.random.Generator, rows: int) -> Data:
    X = rng.normal(size=(rows, 20))
    return {"X": X, "y": rng.normal(8 + X @ np.linspace(-1, 1, 20))}


SERIES = [
    Series("Gaussian regression, 20 columns", regression, 50_000, Job(OURS, "diamonds", 200_000), 2),
    Series("Mixture of 3", suite.mixture, 10_000, Job(OURS, "mixture", 2000, stored=("w", "mu", "tau")), 13),
]


def measure(series: Series, core: int, time_limit: float) -> None:
    """Print a row of the table for each size."""
    costs = []
    for rows in (series.rows, GROWTH * series.rows):
        data = series.make_data(np.random.default_rng(0), rows)
        run = launch(series.job, data, core, time_limit)
        costs.append(run.seconds["sample"] / series.job.draws)
        growth = costs[-1] / costs[0]
        verdict = f"**{growth:.2f}** | under {series.target:g}" + ", missed" * (growth >= series.target)
        peak = "-" if run.peak_bytes is None else f"{run.peak_bytes / 1e6:,.0f}"
        print(
            f"| {series.label} | {rows:,} | {1e6 * costs[-1]:,.2f} | {verdict if len(costs) > 1 else '- | -'} "
            f"| {run.seconds['compile']:.1f} | {run.seconds['warmup']:.1f} "
            f"| {_megabytes(data):,.1f} | {_megabytes(run.draws):,.1f} | {peak} |",
            flush=True,
        )


def _megabytes(arrays: Data) -> float:
    return sum(array.nbytes for array in arrays.values()) / 1e6


def main() -> None:
    cores = usable_cores()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--core", type=int, choices=cores, default=cores[-1], help="the core that runs are pinned to")
    parser.add_argument("--time-limit", type=float, default=300.0, metavar="SECONDS", help="for each run")
    options = parser.parse_args()
    print("| Model | Rows | Sweep (µs) | Growth | Target | Compile (s) | Warm-up (s) ", end="")
    print("| Data (MB) | Draws (MB) | Peak of the process (MB) |\n" + "| --- " * 10 + "|")
    for series in SERIES:
        try:
            measure(series, options.core, options.time_limit)
        except NoAnswer as reason:
            sys.exit(f"{series.label}: {reason}")


if __name__ == "__main__":
    main()
