"""`fit`: from a model to draws that can be trusted. It plans, warms up, draws, and judges what it drew."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from typing import Any, Literal

from bayesdsl.errors import Problem, listed, warn
from bayesdsl.graph.evaluate import Values
from bayesdsl.kernels.mode_jumps import ModeJump
from bayesdsl.kernels.protocol import of_chains
from bayesdsl.kernels.user import requested_steps
from bayesdsl.language.model import Model, as_model
from bayesdsl.language.row_inputs import recorded_arguments
from bayesdsl.numerics.arrays import float64
from bayesdsl.numerics.batching import usable_cores
from bayesdsl.numerics.interrupts import intercepted
from bayesdsl.numerics.stopwatch import Stopwatch, phase
from bayesdsl.planning.planner import make_plan
from bayesdsl.program.program import Program
from bayesdsl.results.convergence import LONGER_WARMUP, step_problems
from bayesdsl.results.files import PathName
from bayesdsl.results.fit import THINNED_FOR_MEMORY, Fit, labelled
from bayesdsl.results.nested_rhat import are_many
from bayesdsl.results.records import Identity, SamplerState
from bayesdsl.sampling.call import Call, Checkpoint, Default
from bayesdsl.sampling.chains import Chains
from bayesdsl.sampling.devices.choice import plain_placement
from bayesdsl.sampling.devices.hardware import Hardware, candidates
from bayesdsl.sampling.identity import identity_of
from bayesdsl.sampling.journal import Journal
from bayesdsl.sampling.launching import Launcher
from bayesdsl.sampling.monitor import Monitor
from bayesdsl.sampling.options import Budget, chosen_seed, positive_number
from bayesdsl.sampling.progress import Progress
from bayesdsl.sampling.race import Race, Winner
from bayesdsl.sampling.stopping import Collector
from bayesdsl.sampling.store import bytes_by_name
from bayesdsl.sampling.warmup import Warmup
from bayesdsl.search.density import offering

_PHASES = ("compile", "warmup", "sample", "diagnose")
_EVERY_SWEEP = Default(1)
_UNFINISHED = "To finish the run, call bd.fit again with the same checkpoint=."
_UNJUDGED = "Ctrl-C stopped the checks. Continue with bd.fit(m, resume=fit), or read R-hat and ESS in fit.summary()."
_POINTS_OF_THE_POSTERIOR = 2
_POINTS_FOR_FREEZING = 3
_FEWEST_STORED = 50  # draws of a chain; a run to an `ess` that has no room for them is refused
_MORE_DRAWS = {
    None: "Ask for more draws, or leave draws= out so that sampling continues until there are enough.",
    "max_time": "Sampling stopped at max_time. Allow more time, or continue with bd.fit(m, resume=fit).",
    "interrupt": "Continue sampling with bd.fit(m, resume=fit).",
    "sweeps": (
        "Sampling stopped at the limit on iterations. Ask for a longer run with draws= and thin=, or reparametrise "
        "the model so that its parameters are less correlated."
    ),
    "hopeless": "Sampling stopped early, because more draws were not bringing the chains together.",
    "memory": "No more draws fit in memory. List only the parameters that you need in keep=.",
}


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
    """Sample the posterior by MCMC, until the effective sample size reaches `ess` and R-hat is at most 1.01.

    Args:
        m: A model with its data bound.
        seed: The same seed gives the same draws. By default a random seed is used, and kept in `fit.seed`.
        chains: The number of chains. The default is 4 on a CPU or with `draws`. On a GPU it is the number that should
            reach `ess` soonest.
        draws: A fixed number of draws per chain, in place of `ess`.
        warmup: The number of warm-up (burn-in) iterations. By default, warm-up lasts until the chains have converged.
        ess: The bulk and tail effective sample size that every monitored scalar must reach. The default is 1,000.
        thin: Store one iteration in this many. Without `draws`, the run thins further if memory would run out.
        max_time: Stop after about this many seconds, and return the draws so far.
        kernels: Your own choice of sampler for some parameters, as `{name or tuple of names: kernel}`, with kernels
            from `bd.kernels`.
        init: Initial values for some parameters, as `{name: value}`. Every chain gets the same values.
        keep: The names of the parameters and deterministic quantities to store. The default is all of them.
        monitor: The stored quantities whose diagnostics decide when to stop. The default is all of them.
        device: `"auto"`, `"cpu"`, `"gpu"` or JAX devices. Under `jax.distributed`, all processes share the chains.
        resume: An earlier fit of this model and data to continue, for `draws` more draws or until it reaches `ess`.
        checkpoint: A file in which the run is saved every few seconds. If the file exists, the run continues from it.
        progress: Whether to show a progress bar. `"auto"` shows one in a terminal or a notebook.

    Returns:
        A `Fit`. `fit[name]` is an `xarray.DataArray` with axes (chain, draw, ...), `.summary()` is a table of estimates
        and diagnostics, and `.problems` lists any reasons not to trust the draws. `.modes` gives the share of each mode
        of a multimodal posterior, `.steps` lists the samplers that ran, and `.warmup` counts the discarded iterations.
        `.seed`, `.device`, `.timings` and `.interrupted` describe the run.

    Example:
        >>> @bd.model
        ... def coin(heads, tosses):
        ...     p = bd.sample("p", dist.Beta(1, 1))
        ...     bd.observe("heads", dist.Binomial(tosses, p), heads)
        >>> fit = bd.fit(coin(6, 8), seed=0)
        >>> round(float(fit["p"].mean()), 1), fit.problems
        (0.7, [])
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
        warn(call.earlier.problems)
        return call.earlier

    def timed(result: Fit) -> Fit:
        watch.switch(watch.switch("sample"))
        return dataclasses.replace(result, timings={name: watch.seconds[name] for name in _PHASES})

    def save_warmup(run: Callable[[], _Run]) -> None:
        file.save_if_due(lambda: timed(run().so_far(_UNFINISHED)), is_warm=False)

    with ExitStack() as after_warmup:
        with (
            float64(),
            offering(hardware[-1].devices[0] if hardware[-1].is_gpu else None),
            watch.running(),
            closing(Progress(progress, is_silent=machines.index > 0)) as bar,
            ThreadPoolExecutor(usable_cores()) as pool,
        ):
            keep_warmup = save_warmup if file.is_kept else None
            run, interrupts = _warmed(call, hardware, watch, seconds, bar, pool, keep_warmup), _Interrupts()
            after_warmup.enter_context(interrupts.held())
            result = _finished(run, interrupts, lambda: file.save_if_due(lambda: timed(run.so_far(_UNFINISHED))))
        file.save(result := timed(result))
        warn(result.problems)
        return result


def _finished(run: _Run, interrupts: _Interrupts, after_block: Callable[[], None]) -> Fit:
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
    call: Call,
    hardware: Sequence[Hardware],
    watch: Stopwatch,
    seconds: float,
    bar: Progress,
    pool: Executor,
    save: Callable[[Callable[[], _Run]], None] | None,
) -> _Run:
    """Chains that are ready to draw: fresh from warm-up, or where the earlier fit left them."""
    statements, request, machines = call.model.statements, call.request, hardware[0].machines
    fewest = plain_placement(hardware[0], request).chains
    advice = "List only the parameters that you need in keep=, or ask for fewer chains or draws."
    length = request.draws or min(request.first_draws(fewest), _FEWEST_STORED)
    Budget(bytes_by_name(request.stored, statements, statements.imputed), machines).require(fewest * length, advice)
    seed = machines.agreed(chosen_seed(None)) if call.seed is None else call.seed

    def has_passed(moment: float) -> bool:
        return seconds < math.inf and machines.agreed(watch.elapsed > moment)

    requested = requested_steps(statements, call.kernels)
    plan, finder = make_plan(Program.of(statements), requested, call.init)
    watch.switch("warmup")
    launcher = Launcher(statements, finder, request, hardware, seed, frozenset(call.init), pool)
    monitor = Monitor(statements, finder.program, plan.symmetry, request.monitored, launcher.plain_start)
    if call.earlier is None or _may_jump(call.earlier):
        plan = launcher.searched(plan, [name for step in requested for name in step.names])
    machines.require_the_same({"kernels=": [(step.sites, step.kernel) for step in plan.steps]})
    is_cut_short = False

    def must_end_warmup() -> bool:
        """It may take half of the time that compiling leaves."""
        nonlocal is_cut_short
        if is_cut_short := is_cut_short or has_passed((seconds + watch.seconds["compile"]) / 2):
            journal.close()
        return is_cut_short

    def unfinished(chains: Chains) -> _Run:
        collector = Collector(Winner(chains, {}, None), race)
        return _Run(call, launcher, collector, chains.sweeps, is_warm=False, journal=journal.contents())

    after_block = None if save is None or call.earlier is not None else lambda chains: save(lambda: unfinished(chains))
    journal = Journal(request, call.journal, after_block)
    race = Race(plan, Warmup(request, monitor, bar, must_end_warmup, launcher.is_sure_of_modes, journal))
    if (earlier := call.earlier) is not None and (state := earlier.state) is not None:
        winner = launcher.relaunch(race, earlier, state, same_kernels=call.described_kernels == state.kernels)
        sweeps = earlier.warmup
    else:
        winner = launcher.launch(race)
        sweeps = winner.chains.sweeps
    watch.switch("sample")
    collector = Collector(winner, Race(plan, Warmup(request, monitor, bar, lambda: has_passed(seconds))))
    return _Run(call, launcher, collector, sweeps, is_warm=not is_cut_short, journal=journal.at_close)


def _may_jump(earlier: Fit) -> bool:
    """Whether going on from it needs the search for modes, which the same seed repeats exactly."""
    return (
        earlier.state is None or not earlier.state.position or any(step.kind == ModeJump.kind for step in earlier.steps)
    )


@dataclasses.dataclass
class _Run:
    """A run whose chains are warm, and the fit that it makes at any moment."""

    call: Call
    launcher: Launcher
    collector: Collector
    warmup: int
    is_warm: bool
    """False during warm-up, and if `max_time` cut that short."""
    journal: Mapping[str, Any] | None

    def draw(self, after_block: Callable[[], None]) -> None:
        """To the end of the run, or until Ctrl-C."""
        collector, ess = self.collector, self.call.ess
        first = self.call.request.first_draws(collector.chains.count)
        if (earlier := self.call.earlier) is not None and (state := earlier.state) is not None:
            collector.begin_with(earlier, state, may_thin=ess is not None)
            if ess is not None:  # the draws are judged at the lengths at which an unbroken run would judge them
                first = max(first, collector.goal * (ess == state.ess))
        collector.after_block = after_block
        try:
            if ess is not None:
                collector.collect_until(ess, first)
            elif self.call.request.warmup is None:
                collector.collect_warm(first)
            else:
                collector.collect(first)
        except KeyboardInterrupt:
            if not collector.length or collector.chains.machines.count > 1:
                raise
            collector.stop_at_last_block()
        collector.trim()

    def so_far(self, advice: str) -> Fit:
        """The draws as they are, not judged."""
        message = (
            f"The run is unfinished. It has {self.collector.length:,} draws per chain so far, which have not been "
            f"checked for convergence. {advice}"
        )
        return self._fit([Problem("unfinished", message)], [], is_interrupted=True)

    def judged(self) -> Fit:
        cause = self.collector.cut_short_by
        with phase("diagnose"):
            of_draws = self.collector.assessment.problems(self.collector.tolerated_ess, _MORE_DRAWS[cause])
            return self._fit(self._problems(), of_draws, is_interrupted=cause == "interrupt")

    def _problems(self) -> list[Problem]:
        collector, draws = self.collector, self.call.request.draws
        found, cause = [], collector.cut_short_by
        if cause == "interrupt":
            message = (
                f"The run was interrupted after {collector.length:,} draws per chain, and is unfinished. The fit holds "
                "the draws so far, and bd.fit(m, resume=fit) continues from them."
            )
            found.append(Problem("interrupted", message))
        elif cause == "max_time" and draws is not None:
            message = (
                f"The run stopped at max_time, after {collector.length:,} of {draws:,} draws per chain. Allow more "
                "time, or continue with bd.fit(m, resume=fit)."
            )
            found.append(Problem("max_time", message))
        if are_many(collector.chains.count):
            found += collector.monitor.start_dependence(collector.winner.landmarks, collector.draws)
        elif early := collector.monitor.burn_in(collector.draws):
            message = (
                f"The first {max(early.values()):,} draws of a chain are still burn-in: the early values of "
                f"{listed(early)} lie far from all later ones. {LONGER_WARMUP}"
            )
            found.append(Problem("burn_in", message, early))
        sweeps, ess = collector.sweeps * collector.chains.count, collector.assessment.ess
        found += step_problems(collector.chains.reports(), sweeps, min(max(ess, self.call.ess or 0), sweeps))
        found += self.launcher.missed_modes(collector.chains.reports())
        found += collector.monitor.frozen(collector.draws, self._last_points(_POINTS_FOR_FREEZING))
        found += collector.monitor.clipped(collector.draws, collector.chains.plan.harmed_by_underflow)
        return found + collector.monitor.truncations(collector.draws)

    def _last_points(self, chains: int) -> list[Values]:
        count = min(chains, self.collector.chains.count)
        values = self.collector.chains.values(count)
        return [of_chains(values, k) for k in range(count)]

    def _fit(self, of_run: list[Problem], of_draws: list[Problem], *, is_interrupted: bool) -> Fit:
        m, chains, draws = self.call.model, self.collector.chains, self.collector.draws
        observed = {name: node.value.copy() for name, node in m.statements.observed.items() if node.is_constant}
        stored, thinned = self.collector.stored, self.collector.thinned_for_memory
        dataset = labelled({name: stored[name] for name in self.call.request.stored}, m.statements)
        return Fit(
            dataset if thinned == 1 else dataset.assign_attrs({THINNED_FOR_MEMORY: thinned}),
            self.launcher.seed,
            labelled(observed, m.statements, ()),
            m.fingerprint,
            self.collector.monitor.with_labellings(chains.reports(), draws),
            of_run + of_draws,
            self.warmup + self.collector.dropped,
            tuple(of_run),
            interrupted=is_interrupted,
            device=str(chains.setting.hardware),
            arguments=self._digests,
            identity=self._identity,
            state=self._state(is_finished=not is_interrupted and self.collector.cut_short_by != "max_time"),
        )

    def _state(self, *, is_finished: bool) -> SamplerState:
        call, collector, chains = self.call, self.collector, self.collector.chains
        state = SamplerState(
            values=chains.values(),
            tuning=chains.tuning,
            keys=chains.keys,
            position=chains.sweeps,
            sweeps=collector.sweeps,
            sentinels={name: collector.draws[name] for name in collector.monitor.extra_records},
            landmarks=collector.winner.landmarks,
            goal=collector.goal,
            is_finished=is_finished,
            ess=call.ess,
            thin=collector.thin,
            warmup=call.request.warmup,
            monitor=list(call.request.monitored),
            init=call.init,
            kernels=call.described_kernels,
            plan=chains.plan.kind,
            costs=collector.winner.costs,
        )
        if self.is_warm:
            return state
        # What goes on from here finishes the warm-up of a new run, or repeats the tuning of a resumed one.
        position = 0 if call.earlier is None else state.position
        return dataclasses.replace(state, is_finished=False, tuning={}, position=position, journal=self.journal)

    @functools.cached_property
    def _digests(self) -> dict[str, str]:
        return recorded_arguments(self.call.model.body, self.call.model.statements)

    @functools.cached_property
    def _identity(self) -> Identity:
        """A start is far from the posterior, so it shows changes in the tails."""
        points = [self.collector.monitor.point, *self._last_points(_POINTS_OF_THE_POSTERIOR)]
        return identity_of(self.call.model.statements, points)


class _Interrupts:
    """Ctrl-C once there are draws to lose. It ends the work under `allowed`.

    All else under `held` is short, and keeps the draws, so it runs on.
    """

    def __init__(self) -> None:
        self._is_allowed = False

    def held(self) -> AbstractContextManager[None]:
        return intercepted(self._heard)

    def _heard(self, pass_on: Callable[[], Any]) -> None:
        if self._is_allowed:
            self._is_allowed = False  # a second press must not break the answer to the first
            pass_on()
            self._is_allowed = True

    @contextmanager
    def allowed(self) -> Iterator[None]:
        self._is_allowed = True
        try:
            yield
        finally:
            self._is_allowed = False
