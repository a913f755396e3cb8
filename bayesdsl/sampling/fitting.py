"""`fit`: from a model to draws that can be trusted."""

import dataclasses
import math
import warnings
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, Literal

import numpy as np

from bayesdsl.errors import FitWarning, ModelError
from bayesdsl.language.model import Model, as_model, site_values
from bayesdsl.numerics.arrays import float64
from bayesdsl.numerics.stopwatch import Stopwatch, phase
from bayesdsl.planning.planner import make_plan
from bayesdsl.results.convergence import LEAST_ESS, step_problems
from bayesdsl.results.fit import Fit, labelled
from bayesdsl.sampling.chains import Chains, usable_cores
from bayesdsl.sampling.judging import Judge
from bayesdsl.sampling.options import chosen_names, chosen_seed, positive_number, refuse_if_too_large, whole_number
from bayesdsl.sampling.progress import Progress
from bayesdsl.sampling.stopping import Collector, first_draws
from bayesdsl.sampling.warmup import Warmup

_CHAINS = 4
_ESS = 1000.0
_LONGEST_WARMUP = 13_000
_PHASES = ("compile", "warmup", "sample", "diagnose")
_MORE_DRAWS = {
    None: "Ask for more draws, or leave draws= out to run until they are enough.",
    "max_time": "The run stopped at max_time: allow it more.",
    "interrupt": "Run it again to the end.",
    "sweeps": (
        "The run reached its cap on sweeps: ask for more with draws= and thin=, or write the model with less "
        "correlated sites."
    ),
    "hopeless": "The run stopped early, since more draws were not mending this.",
    "memory": "The stored draws reached the memory limit: store fewer with keep= or thin=.",
}


def fit(
    m: Model,
    *,
    seed: int | None = None,
    chains: int | None = None,
    draws: int | None = None,
    warmup: int | None = None,
    ess: float | None = None,
    thin: int = 1,
    max_time: float | None = None,
    kernels: Mapping[Any, Any] | None = None,
    init: Mapping[str, Any] | None = None,
    keep: Iterable[str] | None = None,
    monitor: Iterable[str] | None = None,
    device: str = "auto",
    progress: bool | Literal["auto"] = "auto",
) -> Fit:
    """Draw from the posterior, until every stored quantity has a bulk and tail ESS of `ess` and R-hat of at most 1.01.

    Args:
        seed: The same seed gives the same draws. Left out, a fresh one is drawn and recorded.
        chains: 4 if left out. They run in threads, on all cores.
        draws: Exactly this many for each chain, in place of `ess`.
        warmup: Sweeps of warm-up. Left out, it goes on until the chains have forgotten their starts.
        ess: 1,000 if left out.
        thin: Store one sweep in this many.
        max_time: Stop after about this many seconds, with the draws so far.
        kernels: `{site or tuple of sites: kernel}`, from `bd.kernels`.
        init: Starts for some sites, the same in each chain.
        keep: The sites and deterministic quantities to store; all if left out.
        monitor: Those of them that decide when to stop; all if left out.
        device: `"auto"` or `"cpu"`.
        progress: `"auto"` shows a bar in a terminal or a notebook, and nothing in a pipe.
    """
    watch, statements = Stopwatch("compile"), as_model(m).statements
    seed, thin = chosen_seed(seed), whole_number("thin", thin, 1)
    chains = _CHAINS if chains is None else whole_number("chains", chains, 1)
    draws = None if draws is None else whole_number("draws", draws, 1)
    warmup = None if warmup is None else whole_number("warmup", warmup, 0)
    seconds = math.inf if max_time is None else positive_number("max_time", max_time)
    _check_choices(draws, ess, init, device, progress)
    ess = _ESS if ess is None else positive_number("ess", ess)
    quantities = {name: site.variable for name, site in statements.sites.items()} | dict(statements.deterministics)
    stored = chosen_names("keep", keep, {name: quantities[name] for name in statements.dims if name in quantities})
    monitored = chosen_names("monitor", monitor, stored)
    refuse_if_too_large(
        stored, chains * (draws or first_draws(ess, chains)), "Name what you need in keep=, or ask for fewer draws."
    )
    given = site_values(m, init or {}, "init")

    with (
        float64(),
        watch.running(),
        closing(Progress(progress)) as bar,
        ThreadPoolExecutor(min(chains, usable_cores())) as pool,
    ):
        plan, finder = make_plan(statements, kernels, given)
        watch.switch("warmup")
        seeds = np.random.SeedSequence(seed).spawn(chains)
        blank = {name: np.zeros(site.shape, site.variable.dtype) for name, site in statements.sites.items()}
        starts = [blank | finder.find(np.random.default_rng(each)) for each in seeds]
        keys = np.array([each.spawn(1)[0].generate_state(1, np.uint64)[0] for each in seeds])
        longest = _LONGEST_WARMUP if draws is None else min(_LONGEST_WARMUP, max(2000, 2 * draws * thin))
        schedule = Warmup(
            warmup,
            longest,
            lambda each: ess * each if draws is None else chains * draws * thin,
            monitored,
            frozenset(given),
            bar,
            lambda: _is_past_half(watch, seconds),
        )
        judge = Judge(statements, plan.symmetry, monitored)
        running = schedule.run(Chains(plan, starts, keys, stored | judge.sentinels, pool))
        warmup = running.sweeps
        watch.switch("sample")
        collector = Collector(running, thin, judge, bar, lambda: watch.elapsed > seconds)
        try:
            collector.collect_until(ess) if draws is None else collector.collect(draws)
        except KeyboardInterrupt:
            if not collector.length:
                raise
            collector.cut_short_by = "interrupt"
        run_problems = _run_problems(collector, draws)
        more_draws = _MORE_DRAWS[collector.cut_short_by]
        problems = run_problems + collector.assessment.problems(ess if draws is None else LEAST_ESS, more_draws)
        observed = {name: node.value.copy() for name, node in statements.observed.items() if node.is_constant}
        with phase("diagnose"):
            result = Fit(
                labelled({name: collector.draws[name] for name in stored}, statements.dims, ("chain", "draw")),
                seed,
                labelled(observed, statements.dims, ()),
                m.fingerprint,
                running.reports(),
                problems,
                warmup,
                tuple(run_problems),
                interrupted=collector.cut_short_by == "interrupt",
            )
    for problem in problems:
        warnings.warn(problem, FitWarning, stacklevel=2)
    watch.switch("diagnose")
    return dataclasses.replace(result, timings={name: watch.seconds[name] for name in _PHASES})


def _check_choices(draws: int | None, ess: float | None, init: Any, device: Any, progress: Any) -> None:
    if draws is not None and ess is not None:
        raise ModelError("Give draws= for a fixed number of draws, or ess= to run until they are enough, but not both.")
    if init is not None and not isinstance(init, Mapping):
        raise ModelError(f"init= maps sites to values, as in {{'mu': 0.0}}; got {init!r}.")
    if device not in ("auto", "cpu"):
        raise ModelError(f"device must be 'auto' or 'cpu', since sampling runs on the CPU only; got {device!r}.")
    if progress not in ("auto", True, False):
        raise ModelError(f"progress must be 'auto', True or False; got {progress!r}.")


def _is_past_half(watch: Stopwatch, seconds: float) -> bool:
    """Warm-up may take half of the time that compiling leaves."""
    return watch.elapsed > (seconds + watch.seconds["compile"]) / 2


def _run_problems(collector: Collector, draws: int | None) -> list[str]:
    found, cause = [], collector.cut_short_by
    if cause == "interrupt":
        found.append(f"The run was interrupted after {collector.length:,} draws a chain. These are the draws so far.")
    elif cause == "max_time" and draws is not None:
        found.append(
            f"The run stopped at max_time, after {collector.length:,} of {draws:,} draws a chain. Allow it more time."
        )
    sweeps = collector.sweeps * len(collector.chains.keys)
    return found + step_problems(collector.chains.reports(), sweeps) + collector.judge.truncations(collector.draws)
