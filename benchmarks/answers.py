"""The time for regions and estimates from draws, beside ArviZ: `python -m benchmarks.answers`."""

import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr
from arviz_stats.base import array_stats

import bayesdsl as bd

_REPEATS = 3


def _flat(draws: xr.DataArray) -> Any:
    return draws.to_numpy().reshape(draws.sizes["chain"] * draws.sizes["draw"], -1).T


def _mean_with_error(draws: xr.DataArray) -> Any:
    return draws.mean(("chain", "draw")), array_stats.mcse(draws.to_numpy(), chain_axis=0, draw_axis=1, method="mean")


def _median_with_error(draws: xr.DataArray) -> Any:
    errors = array_stats.mcse(draws.to_numpy(), chain_axis=0, draw_axis=1, method="median")
    return draws.median(("chain", "draw")), errors


JOBS: dict[str, Callable[[xr.DataArray], Any]] = {
    "`bd.hpd`, with errors": bd.hpd,
    "ArviZ `hdi`, multimodal": lambda draws: array_stats.hdi(_flat(draws), 0.95, method="multimodal"),
    "`bd.interval`, shortest, with errors": lambda draws: bd.interval(draws, kind="shortest"),
    "ArviZ `hdi`, one interval": lambda draws: array_stats.hdi(_flat(draws), 0.95),
    "`bd.estimate`, quadratic": bd.estimate,
    "ArviZ mean and `mcse`": _mean_with_error,
    "`bd.estimate`, absolute": lambda draws: bd.estimate(draws, bd.loss.Absolute()),
    "ArviZ median and `mcse`": _median_with_error,
    "`bd.estimate`, Stein": lambda draws: bd.estimate(draws, bd.loss.Stein()),
    "`bd.estimate`, a function": lambda draws: bd.estimate(draws, lambda theta, action: abs(theta - action) ** 1.5),
}


def seconds(job: Callable[[xr.DataArray], Any], draws: xr.DataArray) -> float:
    times = []
    for _ in range(_REPEATS):
        began = time.perf_counter()
        job(draws)
        times.append(time.perf_counter() - began)
    return float(np.median(times))


def main() -> None:
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(0)
    sites = [bd.as_draws(rng.gamma(7, size=shape), chains=True) for shape in ((4, 1000, 1000), (4, 250_000))]
    print("| Seconds | 1,000 scalars of 4,000 draws | One scalar of a million draws |\n|---|---|---|")
    for name, job in JOBS.items():
        print(f"| {name} | " + " | ".join(f"{seconds(job, draws):.2f}" for draws in sites) + " |", flush=True)


if __name__ == "__main__":
    main()
