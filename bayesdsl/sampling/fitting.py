"""`fit`: from a model to draws that can be trusted."""

import dataclasses
import math
import warnings
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, Literal

from bayesdsl.errors import FitWarning, ModelError
from bayesdsl.language.model import Model, as_model, site_values
from bayesdsl.numerics.arrays import float64
from bayesdsl.numerics.stopwatch import Stopwatch, phase
from bayesdsl.planning.planner import make_plan
from bayesdsl.results.convergence import LEAST_ESS, step_problems
from bayesdsl.results.fit import Fit, labelled
from bayesdsl.results.groups import are_many
from bayesdsl.sampling.devices.blocks import Block
from bayesdsl.sampling.devices.choice import plain_placement
from bayesdsl.sampling.devices.hardware import candidates, usable_cores
from bayesdsl.sampling.judging import Judge
from bayesdsl.sampling.launching import Launcher
from bayesdsl.sampling.options import chosen_names, chosen_seed, positive_number, refuse_if_too_large, whole_number
from bayesdsl.sampling.progress import Progress
from bayesdsl.sampling.request import Request
from bayesdsl.sampling.stopping import Collector
from bayesdsl.sampling.warmup import Warmup

_ESS = 1000.0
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
    device: Any = "auto",
    progress: bool | Literal["auto"] = "auto",
) -> Fit:
    """Draw from the posterior, until every stored quantity has a bulk and tail ESS of `ess` and R-hat of at most 1.01.

    Args:
        seed: The same seed gives the same draws. Left out, a fresh one is drawn and recorded.
        chains: Left out, 4 on a CPU or with `draws`; on a GPU, as many as should reach `ess` soonest.
        draws: Exactly this many for each chain, in place of `ess`.
        warmup: Sweeps of warm-up. Left out, it goes on until the chains have forgotten their starts.
        ess: 1,000 if left out.
        thin: Store one sweep in this many.
        max_time: Stop after about this many seconds, with the draws so far.
        kernels: `{site or tuple of sites: kernel}`, from `bd.kernels`.
        init: Starts for some sites, the same in each chain.
        keep: The sites and deterministic quantities to store; all if left out.
        monitor: Those of them that decide when to stop; all if left out.
        device: `"auto"`, `"cpu"`, `"gpu"` or JAX devices. Under `jax.distributed`, all processes share the chains.
        progress: `"auto"` shows a bar in a terminal or a notebook, and nothing in a pipe.
    """
    watch, statements = Stopwatch("compile"), as_model(m).statements
    _check_choices(draws, ess, init, progress)
    quantities = {name: site.variable for name, site in statements.sites.items()} | dict(statements.deterministics)
    stored = chosen_names("keep", keep, {name: quantities[name] for name in statements.dims if name in quantities})
    request = Request(
        None if chains is None else whole_number("chains", chains, 1),
        None if draws is None else whole_number("draws", draws, 1),
        None if warmup is None else whole_number("warmup", warmup, 0),
        _ESS if ess is None else positive_number("ess", ess),
        whole_number("thin", thin, 1),
        stored,
        chosen_names("monitor", monitor, stored),
    )
    seconds = math.inf if max_time is None else positive_number("max_time", max_time)
    given, hardware = site_values(m, init or {}, "init"), candidates(device)
    fewest, machines = plain_placement(hardware[0], request).chains, hardware[0].machines
    mend = "Name what you need in keep=, or ask for fewer chains or draws."
    refuse_if_too_large(stored, fewest * request.first_draws(fewest), mend)
    call = (repr(request), seconds, given, [(each.is_gpu, each.units) for each in hardware])
    machines.require_the_same({"the model or its data": m.fingerprint, "seed=": seed, "the other arguments": call})
    seed = machines.agreed(chosen_seed(seed))

    def has_passed(moment: float) -> bool:
        return seconds < math.inf and machines.agreed(watch.elapsed > moment)

    with (
        float64(),
        watch.running(),
        closing(Progress(progress if machines.index == 0 else False)) as bar,
        ThreadPoolExecutor(usable_cores()) as pool,
    ):
        plan, finder = make_plan(statements, kernels, given)
        machines.require_the_same({"kernels=": [(step.sites, step.kernel) for step in plan.steps]})
        watch.switch("warmup")
        launcher = Launcher(statements, finder, request, hardware, seed, frozenset(given), pool)
        judge = Judge(statements, plan.symmetry, request.monitored, launcher.starts(1)[0])
        # Warm-up may take half of the time that compiling leaves.
        schedule = Warmup(request, judge, bar, lambda: has_passed((seconds + watch.seconds["compile"]) / 2))
        warmed = launcher.launch(plan, schedule)
        running, warmup = warmed.chains, warmed.chains.sweeps
        watch.switch("sample")
        collector = Collector(running, request.thin, judge, bar, lambda: has_passed(seconds))
        first = request.first_draws(running.count)
        try:
            collector.collect_until(request.ess, first) if draws is None else collector.collect(first)
        except KeyboardInterrupt:
            if not collector.length or machines.count > 1:
                raise
            collector.cut_short_by = "interrupt"
        with phase("diagnose"):
            run_problems = _run_problems(collector, draws, warmed.landmarks)
        more_draws = _MORE_DRAWS[collector.cut_short_by]
        problems = run_problems + collector.assessment.problems(request.ess if draws is None else LEAST_ESS, more_draws)
        observed = {name: node.value.copy() for name, node in statements.observed.items() if node.is_constant}
        with phase("diagnose"):
            result = Fit(
                labelled({name: collector.draws[name] for name in stored}, statements),
                seed,
                labelled(observed, statements, ()),
                m.fingerprint,
                running.reports(),
                problems,
                warmup,
                tuple(run_problems),
                interrupted=collector.cut_short_by == "interrupt",
                device=str(running.setting.hardware),
                arguments=m.body.arguments.digests,
            )
    for problem in problems:
        warnings.warn(problem, FitWarning, stacklevel=2)
    watch.switch("diagnose")
    return dataclasses.replace(result, timings={name: watch.seconds[name] for name in _PHASES})


def _check_choices(draws: int | None, ess: float | None, init: Any, progress: Any) -> None:
    if draws is not None and ess is not None:
        raise ModelError("Give draws= for a fixed number of draws, or ess= to run until they are enough, but not both.")
    if init is not None and not isinstance(init, Mapping):
        raise ModelError(f"init= maps sites to values, as in {{'mu': 0.0}}; got {init!r}.")
    if progress not in ("auto", True, False):
        raise ModelError(f"progress must be 'auto', True or False; got {progress!r}.")


def _run_problems(collector: Collector, draws: int | None, landmarks: Block | None) -> list[str]:
    found, cause = [], collector.cut_short_by
    if cause == "interrupt":
        found.append(f"The run was interrupted after {collector.length:,} draws a chain. These are the draws so far.")
    elif cause == "max_time" and draws is not None:
        found.append(
            f"The run stopped at max_time, after {collector.length:,} of {draws:,} draws a chain. Allow it more time."
        )
    if are_many(collector.chains.count):
        found += collector.judge.unforgotten(landmarks, collector.draws)
    sweeps = collector.sweeps * collector.chains.count
    return found + step_problems(collector.chains.reports(), sweeps) + collector.judge.truncations(collector.draws)
