"""A run whose chains are warm, and the fit that it makes at any moment."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from bayesdsl.graph.evaluate import Values
from bayesdsl.kernels.protocol import of_chains
from bayesdsl.numerics.stopwatch import phase
from bayesdsl.results.convergence import LEAST_ESS, LONGER_WARMUP, listed, step_problems
from bayesdsl.results.fit import Fit, labelled
from bayesdsl.results.groups import are_many
from bayesdsl.results.records import Arrays, Identity, SamplerState
from bayesdsl.sampling.call import Call
from bayesdsl.sampling.identity import identity_of
from bayesdsl.sampling.stopping import Collector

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
    "hopeless": "The run stopped early, since more draws were not mending this.",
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

    def so_far(self, mend: str) -> Fit:
        """The draws as they are, not judged."""
        problem = (
            f"The run is unfinished: these are the {self.collector.length:,} draws a chain so far, and they have "
            f"not been checked. {mend}"
        )
        return self._fit([problem], [], is_interrupted=True)

    def judged(self) -> Fit:
        cause = self.collector.cut_short_by
        with phase("diagnose"):
            of_draws = self.collector.assessment.problems(self.call.ess or LEAST_ESS, _MORE_DRAWS[cause])
            return self._fit(self._problems(), of_draws, is_interrupted=cause == "interrupt")

    def _problems(self) -> list[str]:
        collector, draws = self.collector, self.call.request.draws
        found, cause = [], collector.cut_short_by
        if cause == "interrupt":
            found.append(
                f"The run was interrupted after {collector.length:,} draws a chain, and is unfinished. These are the "
                "draws so far."
            )
        elif cause == "max_time" and draws is not None:
            found.append(
                f"The run stopped at max_time, after {collector.length:,} of {draws:,} draws a chain. Allow it more "
                "time."
            )
        if are_many(collector.chains.count):
            found += collector.judge.unforgotten(self.landmarks, collector.draws)
        elif early := collector.judge.burn_in(collector.draws):
            found.append(
                f"The first {max(early.values()):,} draws of a chain are still burn-in: {listed(list(early))} began "
                f"far from all later draws. {LONGER_WARMUP}"
            )
        sweeps, ess = collector.sweeps * collector.chains.count, collector.assessment.ess
        found += step_problems(collector.chains.reports(), sweeps, min(max(ess, self.call.ess or 0), sweeps))
        found += collector.judge.frozen(collector.draws, self._last_points(_POINTS_FOR_FREEZING))
        found += collector.judge.clipped(collector.draws, collector.chains.plan.harmed_by_underflow)
        return found + collector.judge.truncations(collector.draws)

    def _last_points(self, chains: int) -> list[Values]:
        count = min(chains, self.collector.chains.count)
        values = self.collector.chains.values(count)
        return [of_chains(values, k) for k in range(count)]

    def _fit(self, of_run: list[str], of_draws: list[str], *, is_interrupted: bool) -> Fit:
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
            sentinels={name: collector.draws[name] for name in collector.judge.sentinels},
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
