"""`fit`: from a model to draws that can be trusted."""

import dataclasses
import math
import signal
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from types import FrameType
from typing import Any, Literal

from bayesdsl.errors import FitWarning
from bayesdsl.kernels.user import requested_steps
from bayesdsl.language.model import Model, as_model
from bayesdsl.numerics.arrays import float64
from bayesdsl.numerics.stopwatch import Stopwatch
from bayesdsl.planning.planner import make_plan
from bayesdsl.program.program import Program
from bayesdsl.results.files import PathName
from bayesdsl.results.fit import Fit
from bayesdsl.sampling.call import Call, Checkpoint, Default
from bayesdsl.sampling.devices.choice import plain_placement
from bayesdsl.sampling.devices.hardware import Hardware, candidates, usable_cores
from bayesdsl.sampling.launching import Launcher
from bayesdsl.sampling.monitor import Monitor
from bayesdsl.sampling.options import chosen_seed, positive_number, refuse_if_too_large
from bayesdsl.sampling.progress import Progress
from bayesdsl.sampling.stopping import Collector, Run
from bayesdsl.sampling.warmup import Warmup

# Ctrl-C once there are draws to lose.


class Interrupts:
    """Ctrl-C ends the work under `allowed`. All else under `held` is short, and keeps the draws, so it runs on."""

    def __init__(self) -> None:
        self._is_allowed = False

    @contextmanager
    def held(self) -> Iterator[None]:
        handler = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is not threading.main_thread() or not callable(handler):
            yield
            return

        def heard(number: int, frame: FrameType | None) -> None:
            if self._is_allowed:
                self._is_allowed = False  # a second press must not break the mending of the first
                handler(number, frame)
                self._is_allowed = True

        signal.signal(signal.SIGINT, heard)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, handler)

    @contextmanager
    def allowed(self) -> Iterator[None]:
        self._is_allowed = True
        try:
            yield
        finally:
            self._is_allowed = False


_PHASES = ("compile", "warmup", "sample", "diagnose")
_EVERY_SWEEP = Default(1)
_UNFINISHED = "Call bd.fit again with the same checkpoint= to finish it."
_UNJUDGED = "Ctrl-C stopped the checks. Go on with resume=, or read the diagnostics in .summary()."


def fit(
    m: Model,
    *,
    seed: int | None = None,
    chains: int | None = None,
    draws: int | None = None,
    warmup: int | None = None,
    ess: float | None = None,
    thin: int = _EVERY_SWEEP,
    max_time: float | None = None,
    kernels: Mapping[Any, Any] | None = None,
    init: Mapping[str, Any] | None = None,
    keep: Iterable[str] | None = None,
    monitor: Iterable[str] | None = None,
    device: Any = "auto",
    resume: Fit | None = None,
    checkpoint: PathName | None = None,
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
        resume: A fit of this model and data to go on from, with `draws` more or until `ess`.
        checkpoint: A file to save the run in every few seconds, and to go on from if it is there.
        progress: `"auto"` shows a bar in a terminal or a notebook, and nothing in a pipe.
    """
    watch, hardware = Stopwatch("compile"), candidates(device)
    machines, seconds = hardware[0].machines, math.inf if max_time is None else positive_number("max_time", max_time)
    lengths = {"chains": chains, "draws": draws, "warmup": warmup, "ess": ess, "thin": thin}
    as_model(m).require_sought_labels()
    call = Call.of(m, seed=seed, kernels=kernels, init=init, keep=keep, monitor=monitor, **lengths)
    _require_one_call(call, resume, hardware, seconds, checkpoint is None)
    file = Checkpoint(checkpoint, machines)
    call = file.continued(call if resume is None else call.resuming(resume))
    if call.earlier is not None and call.earlier is not resume and call.is_answered_by(call.earlier):
        return _announced(call.earlier)

    def timed(result: Fit) -> Fit:
        watch.switch("sample")
        return dataclasses.replace(result, timings={name: watch.seconds[name] for name in _PHASES})

    with ExitStack() as after_warmup:
        with (
            float64(),
            watch.running(),
            closing(Progress(progress, is_silent=machines.index > 0)) as bar,
            ThreadPoolExecutor(usable_cores()) as pool,
        ):
            run, interrupts = _warmed(call, hardware, watch, seconds, bar, pool), Interrupts()
            after_warmup.enter_context(interrupts.held())
            result = _finished(run, interrupts, lambda: file.save_if_due(lambda: timed(run.so_far(_UNFINISHED))))
        file.save(result := timed(result))
        return _announced(result)


def _finished(run: Run, interrupts: Interrupts, after_block: Callable[[], None]) -> Fit:
    """Ctrl-C ends the drawing, and the draws so far are judged. In that last diagnosis it gives them unjudged."""
    try:
        with interrupts.allowed():
            run.draw(after_block)
        with interrupts.allowed():
            return run.judged()
    except KeyboardInterrupt:
        if not run.collector.length or run.collector.chains.machines.count > 1:
            raise
        return run.so_far(_UNJUDGED)


def _require_one_call(call: Call, resume: Any, hardware: Sequence[Hardware], *others: Any) -> None:
    """Of all the machines that share the fit."""
    sizes = [(each.is_gpu, each.units) for each in hardware]
    hardware[0].machines.require_the_same(
        {
            "the model or its data": call.model.fingerprint,
            "seed=": call.seed,
            "resume=": resume.state.values if isinstance(resume, Fit) and resume.state else None,
            "the other arguments": (repr(call.request), call.init, sizes, others),
        }
    )


def _warmed(
    call: Call, hardware: Sequence[Hardware], watch: Stopwatch, seconds: float, bar: Progress, pool: Executor
) -> Run:
    """Chains that are ready to draw: fresh from warm-up, or where the earlier fit left them."""
    statements, request, machines = call.model.statements, call.request, hardware[0].machines
    fewest = plain_placement(hardware[0], request).chains
    mend = "Name what you need in keep=, or ask for fewer chains or draws."
    refuse_if_too_large(request.stored, fewest * request.first_draws(fewest), mend)
    seed = machines.agreed(chosen_seed(None)) if call.seed is None else call.seed

    def has_passed(moment: float) -> bool:
        return seconds < math.inf and machines.agreed(watch.elapsed > moment)

    plan, finder = make_plan(Program.of(statements), requested_steps(statements, call.kernels), call.init)
    machines.require_the_same({"kernels=": [(step.sites, step.kernel) for step in plan.steps]})
    watch.switch("warmup")
    launcher = Launcher(statements, finder, request, hardware, seed, frozenset(call.init), pool)
    judge = Monitor(statements, finder.program, plan.symmetry, request.monitored, launcher.starts(1)[0])
    is_cut_short = False

    def must_end_warmup() -> bool:
        """It may take half of the time that compiling leaves."""
        nonlocal is_cut_short
        is_cut_short = is_cut_short or has_passed((seconds + watch.seconds["compile"]) / 2)
        return is_cut_short

    schedule = Warmup(request, judge, bar, must_end_warmup)
    if (earlier := call.earlier) is not None and (state := earlier.state) is not None:
        chains = launcher.relaunch(plan, schedule, earlier, state, same_kernels=call.described_kernels == state.kernels)
        sweeps, landmarks = earlier.warmup, state.landmarks
    else:
        warmed = launcher.launch(plan, schedule)
        chains, sweeps, landmarks = warmed.chains, warmed.chains.sweeps, warmed.landmarks
    watch.switch("sample")
    collector = Collector(chains, request.thin, judge, bar, lambda: has_passed(seconds))
    return Run(call, seed, collector, sweeps, landmarks, is_warm=not is_cut_short)


def _announced(result: Fit) -> Fit:
    for problem in result.problems:
        warnings.warn(problem, FitWarning, stacklevel=3)
    return result
