"""Drawing until the draws can be trusted, or until it is plain that they will not be."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from bayesdsl.errors import Problem, listed
from bayesdsl.graph.evaluate import Values
from bayesdsl.kernels.protocol import of_chains
from bayesdsl.numerics.stopwatch import phase
from bayesdsl.results.convergence import (
    LARGEST_R_HAT,
    LEAST_ESS,
    LONGER_WARMUP,
    Assessment,
    diverged_too_often,
    step_problems,
)
from bayesdsl.results.fit import Fit, labelled
from bayesdsl.results.nested_rhat import are_many
from bayesdsl.results.records import Arrays, Identity, SamplerState
from bayesdsl.sampling.call import Call
from bayesdsl.sampling.chains import Chains, joined
from bayesdsl.sampling.devices.runners import DrawBlock
from bayesdsl.sampling.identity import identity_of
from bayesdsl.sampling.monitor import MANY_ELEMENTS, Monitor
from bayesdsl.sampling.options import MOST_STORED_BYTES
from bayesdsl.sampling.progress import Progress

MOST_SWEEPS = 200_000
"""For each chain and each 1,000 of ESS that is asked for. Many chains have that of `_SHARED_AS` chains in all."""

_SHARED_AS = 16
_SPARE = 1.25
_HOPELESS_R_HAT = 1.2
_HOPELESS_AFTER = 10_000


@dataclass
class Collector:
    """Gathers draws. Whatever stops it, `draws` holds all finished blocks."""

    chains: Chains
    thin: int
    judge: Monitor
    progress: Progress
    is_out_of_time: Callable[[], bool]
    after_block: Callable[[], None] = lambda: None
    goal: int = 0
    """The length at which the draws will next be judged."""
    cut_short_by: str | None = None
    _blocks: list[DrawBlock] = field(default_factory=list)
    _assessment: Assessment | None = None

    def __post_init__(self) -> None:
        self._began_at = self.chains.sweeps
        self._reach(0)

    def _reach(self, sweeps: int) -> None:
        """One assignment, which Ctrl-C cannot split, notes how far the draws go and where the chains then were."""
        self._reached = sweeps, self.chains.bookmark()

    def begin_with(self, draws: DrawBlock, sweeps: int) -> None:
        self._blocks, self._began_at = [draws], self.chains.sweeps - sweeps
        self._reach(sweeps)

    def stop_at_last_block(self) -> None:
        """After Ctrl-C, which may have come when the chains or the draws were one block ahead."""
        self.cut_short_by = "interrupt"
        self.chains.return_to(self._reached[1])
        self._blocks = [{name: each[:, : self.length] for name, each in self.draws.items()}]

    @property
    def sweeps(self) -> int:
        return self._reached[0]

    @property
    def dropped(self) -> int:
        """The sweeps that this call has turned from draws into warm-up."""
        return self.chains.sweeps - self._began_at - self.sweeps

    @property
    def length(self) -> int:
        return self.sweeps // self.thin

    @property
    def draws(self) -> DrawBlock:
        self._blocks = [joined(self._blocks)]
        return self._blocks[0]

    @property
    def assessment(self) -> Assessment:
        if self._assessment is None or self._assessment.length != self.length:
            draws = self.draws
            with phase("diagnose"):
                self._assessment = self.judge.assess(draws)
        return self._assessment

    def _worst_so_far(self, ess: float) -> Assessment:
        """Small quantities tend to be the slowest, so thousands of labels are not judged until those pass."""
        if any(node.size > MANY_ELEMENTS for node in self.judge.monitored.values()):
            draws = self.draws
            with phase("diagnose"):
                small = self.judge.assess(draws, MANY_ELEMENTS)
            if not small.meets(ess):
                return small
        return self.assessment

    def collect(self, wanted: int, note: str = "") -> None:
        """Until each chain has this many draws."""
        self.goal = wanted
        self.progress.expect("sampling", max(wanted * self.thin - self.sweeps, 0), note)
        for sweeps, block in self.chains.run(self.sweeps, wanted * self.thin, self.thin):
            self._blocks.append(block)
            self._reach(self.sweeps + sweeps)
            self.after_block()
            self.progress.advance(sweeps)
            if self.is_out_of_time() and 0 < self.length < wanted:
                self.cut_short_by = "max_time"
                break

    def collect_warm(self, wanted: int, ess: float | None = None, note: str = "") -> None:
        """The same, but draws that show warm-up to have ended too soon join it, and others take their place."""
        self.collect(wanted, note)
        while self.cut_short_by is None and self.chains.sweeps < MOST_SWEEPS and not self.is_out_of_time():
            count = self.length if self._shortened_steps(ess) else self._burn_in()
            if not count:
                break
            left = {name: each[:, count:] for name, each in self.draws.items()}
            reached = self.sweeps - count * self.thin, self.chains.bookmark()
            self._blocks, self._assessment, self._reached = [left], None, reached
            self.collect(wanted, note)

    def _shortened_steps(self, ess: float | None) -> bool:
        """Retune after too many divergences, and say whether the kernels could."""
        chains = self.chains
        careful = chains.kernel.after_divergences(chains.states)
        if careful is None or not chains.machines.agreed(
            any(diverged_too_often(step, ess or self.assessment.ess) for step in chains.reports())
        ):
            return False
        chains.states = chains.kernel.adapt(careful, reshape=False)
        return True

    def _burn_in(self) -> int:
        draws = self.draws
        with phase("diagnose"):
            count: int = self.chains.machines.agreed(max(self.judge.burn_in(draws).values(), default=0))
        return math.ceil(_SPARE * count)

    def collect_until(self, ess: float, first: int) -> None:
        chains = self.chains.count
        share = _SHARED_AS / chains if are_many(chains) else 1
        by_sweeps = max(int(share * MOST_SWEEPS * max(ess / 1000, 1)) // self.thin, first)
        by_memory = MOST_STORED_BYTES // (chains * self.chains.sweep.bytes_a_draw)
        self.collect_warm(first, ess)
        while self.cut_short_by is None:
            found = self._worst_so_far(ess)
            figures = (
                bool(found.meets(ess)),
                float(found.ess),
                float(found.r_hat),
                found.is_frozen or bool(found.drifting),
            )
            is_done, reached, r_hat, is_stuck = self.chains.machines.agreed(figures)
            is_hopeless = (found.is_frozen or r_hat > _HOPELESS_R_HAT) and self.sweeps >= share * _HOPELESS_AFTER
            if is_done:
                break
            if self.is_out_of_time():
                self.cut_short_by = "max_time"
            elif is_hopeless or self.length >= min(by_sweeps, by_memory):
                self.cut_short_by = "hopeless" if is_hopeless else "sweeps" if by_sweeps <= by_memory else "memory"
            else:
                # ESS grows with the draws, and R-hat - 1 falls with them.
                growth = max(ess / max(reached, 1), min((r_hat - 1) / (LARGEST_R_HAT - 1), 2), 1.05 + is_stuck)
                wanted = min(math.ceil(self.length * min(_SPARE * growth, 4)), by_sweeps, by_memory)
                self.collect_warm(wanted, ess, f"ESS {reached:,.0f} of {ess:,.0f}, R-hat {r_hat:.3f}")


# A run whose chains are warm, and the fit that it makes at any moment.

_POINTS_OF_THE_POSTERIOR = 2
_POINTS_FOR_FREEZING = 3
_MORE_DRAWS = {
    None: "Ask for more draws, or leave draws= out to run until they are enough.",
    "max_time": "The run stopped at max_time: allow it more.",
    "interrupt": "Go on with resume=.",
    "sweeps": (
        "The run reached its cap on sweeps: ask for more with draws= and thin=, or write the model with less "
        "correlated sites."
    ),
    "hopeless": "The run stopped early, since more draws were not helping.",
    "memory": "The stored draws reached the memory limit: store fewer with keep= or thin=.",
}


@dataclass
class Run:
    call: Call
    seed: int
    collector: Collector
    warmup: int
    landmarks: Arrays | None
    is_warm: bool = True
    """False if `max_time` cut the warm-up short."""

    def draw(self, after_block: Callable[[], None]) -> None:
        """To the end of the run, or until Ctrl-C."""
        collector, ess = self.collector, self.call.ess
        first = self.call.request.first_draws(collector.chains.count)
        if (earlier := self.call.earlier) is not None and (state := earlier.state) is not None:
            collector.begin_with(
                {name: each.to_numpy() for name, each in earlier.items()} | {**state.sentinels}, state.sweeps
            )
            if ess is not None:  # the draws are judged at the lengths at which an unbroken run would judge them
                first = max(first, collector.length, state.goal * (ess == state.ess))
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

    def so_far(self, advice: str) -> Fit:
        """The draws as they are, not judged."""
        message = (
            f"The run is unfinished: these are the {self.collector.length:,} draws a chain so far, and they have "
            f"not been checked. {advice}"
        )
        return self._fit([Problem("unfinished", message)], [], is_interrupted=True)

    def judged(self) -> Fit:
        cause = self.collector.cut_short_by
        with phase("diagnose"):
            of_draws = self.collector.assessment.problems(self.call.ess or LEAST_ESS, _MORE_DRAWS[cause])
            return self._fit(self._problems(), of_draws, is_interrupted=cause == "interrupt")

    def _problems(self) -> list[Problem]:
        collector, draws = self.collector, self.call.request.draws
        found, cause = [], collector.cut_short_by
        if cause == "interrupt":
            message = (
                f"The run was interrupted after {collector.length:,} draws a chain, and is unfinished. These are the "
                "draws so far."
            )
            found.append(Problem("interrupted", message))
        elif cause == "max_time" and draws is not None:
            message = (
                f"The run stopped at max_time, after {collector.length:,} of {draws:,} draws a chain. Allow it more "
                "time."
            )
            found.append(Problem("max_time", message))
        if are_many(collector.chains.count):
            found += collector.judge.start_dependence(self.landmarks, collector.draws)
        elif early := collector.judge.burn_in(collector.draws):
            message = (
                f"The first {max(early.values()):,} draws of a chain are still burn-in: {listed(early)} began "
                f"far from all later draws. {LONGER_WARMUP}"
            )
            found.append(Problem("burn_in", message, early))
        sweeps, ess = collector.sweeps * collector.chains.count, collector.assessment.ess
        found += step_problems(collector.chains.reports(), sweeps, min(max(ess, self.call.ess or 0), sweeps))
        found += collector.judge.frozen(collector.draws, self._last_points(_POINTS_FOR_FREEZING))
        found += collector.judge.clipped(collector.draws, collector.chains.plan.harmed_by_underflow)
        return found + collector.judge.truncations(collector.draws)

    def _last_points(self, chains: int) -> list[Values]:
        count = min(chains, self.collector.chains.count)
        values = self.collector.chains.values(count)
        return [of_chains(values, k) for k in range(count)]

    def _fit(self, of_run: list[Problem], of_draws: list[Problem], *, is_interrupted: bool) -> Fit:
        m, chains, draws = self.call.model, self.collector.chains, self.collector.draws
        observed = {name: node.value.copy() for name, node in m.statements.observed.items() if node.is_constant}
        return Fit(
            labelled({name: draws[name] for name in self.call.request.stored}, m.statements),
            self.seed,
            labelled(observed, m.statements, ()),
            m.fingerprint,
            chains.reports(),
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
            values=chains.values(chains.count),
            tuning=chains.tuning,
            keys=chains.setting.keys,
            position=chains.sweeps,
            sweeps=collector.sweeps,
            sentinels={name: collector.draws[name] for name in collector.judge.extra_records},
            landmarks=self.landmarks,
            goal=collector.goal,
            is_finished=is_finished,
            ess=call.ess,
            thin=call.request.thin,
            warmup=call.request.warmup,
            monitor=list(call.request.monitored),
            init=call.init,
            kernels=call.described_kernels,
        )
        if self.is_warm:
            return state
        # What goes on from here does the warm-up again: that of a new run, or the tuning of a resumed one.
        return replace(state, is_finished=False, tuning={}, position=0 if call.earlier is None else state.position)

    @functools.cached_property
    def _digests(self) -> dict[str, str]:
        return self.call.model.body.arguments.digests

    @functools.cached_property
    def _identity(self) -> Identity:
        """A start is far from the posterior, so it shows changes in the tails."""
        points = [self.collector.judge.point, *self._last_points(_POINTS_OF_THE_POSTERIOR)]
        return identity_of(self.call.model.statements, points)
