"""From a plan to chains that are warm, on the hardware that suits them."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field

import jax
import numpy as np

from bayesdsl.graph.evaluate import Values
from bayesdsl.kernels.protocol import InOrder, of_chains
from bayesdsl.language.statements import Statements
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.planning.plan import Plan
from bayesdsl.program.initialize import StartFinder
from bayesdsl.results.fit import Fit
from bayesdsl.results.nested_rhat import are_many, start_count
from bayesdsl.results.records import SamplerState, Step
from bayesdsl.sampling.chains import Chains, Setting
from bayesdsl.sampling.devices.choice import GUESSED_SWEEPS_A_DRAW, Costs, Placement, is_open, plain_placement
from bayesdsl.sampling.devices.hardware import Hardware
from bayesdsl.sampling.devices.runners import Sweep
from bayesdsl.sampling.options import Request
from bayesdsl.sampling.warmup import Warmed, Warmup

_MANY_ROWS = 100_000  # from here, a search for starts gains from threads, and one for a mode from a GPU
_GAIN_TO_START_AGAIN = 2.0


@dataclass
class Launcher:
    statements: Statements
    finder: StartFinder
    request: Request
    candidates: Sequence[Hardware]
    seed: int
    pinned: frozenset[str]
    pool: Executor
    _starts: list[Values] = field(default_factory=list)

    def launch(self, plan: Plan, warmup: Warmup) -> Warmed:
        """How well a plan mixes is a guess until warm-up. If that changes the best placement much, it starts again."""
        request, recorded = self.request, {**self.request.stored, **warmup.judge.extra_records}

        def warmed(plan: Plan, placement: Placement) -> Warmed:
            setting = Setting(placement.hardware, self.pool, self._keys(placement.chains), recorded, request.monitored)
            starts = self.starts(start_count(placement.chains))
            with self._searching_on(placement.hardware):
                chains = Chains(plan, setting, starts, self.pinned)
            return warmup.run(chains)

        if not is_open(self.candidates, request):
            return warmed(plan, plain_placement(self.candidates[0], request))
        kernel = InOrder(tuple(step.transition for step in plan.for_many_chains().steps))
        with self._searching_on(self.candidates[-1]):
            states = kernel.init(self.starts(1))[1]
        costs = Costs.of(Sweep(kernel, recorded, request.monitored), self.starts(1)[0], states)
        placement = costs.quickest(self.candidates, request, GUESSED_SWEEPS_A_DRAW)
        first = warmed(plan, placement)
        costs = Costs.of(first.chains.sweep, self.starts(1)[0], first.chains.states)
        best = costs.quickest(self.candidates, request, first.sweeps_a_draw)
        staying = costs.seconds(placement, request, first.sweeps_a_draw, is_warm=True)
        pays = staying > _GAIN_TO_START_AGAIN * costs.seconds(best, request, first.sweeps_a_draw)
        if first.chains.machines.agreed(bool(pays)) and not warmup.is_out_of_time():
            return warmed(first.chains.plan, best)
        return first

    def relaunch(self, plan: Plan, warmup: Warmup, fit: Fit, state: SamplerState, *, same_kernels: bool) -> Chains:
        """The chains where a fit left them. If its tuning is not for today's steps, they tune again from there."""
        hardware = next((each for each in self.candidates if str(each) == fit.device), self.candidates[0])
        count, recorded = len(state.keys), {**self.request.stored, **warmup.judge.extra_records}
        starts = [of_chains(state.values, k) for k in range(start_count(count))]

        def placed(plan: Plan, keys: HostArray, sweeps: int) -> Chains:
            setting = Setting(hardware, self.pool, keys, recorded, self.request.monitored)
            with self._searching_on(hardware):
                chains = Chains(plan, setting, starts, frozenset(state.values), sweeps)
            chains.move_to(state.values)
            return chains

        if same_kernels and (used := _plan_with(fit.steps, plan, count)) is not None:
            chains = placed(used, state.keys, state.position)
            if chains.take_tuning(state.tuning):
                return chains
        # Warm-up counts its sweeps from 0, so it needs random numbers of its own.
        fresh = np.random.SeedSequence([state.position, *map(int, state.keys)]).generate_state(count, np.uint64)
        return warmup.run(placed(plan, fresh, 0)).chains

    def starts(self, count: int) -> list[Values]:
        seeds = np.random.SeedSequence(self.seed).spawn(count)[len(self._starts) :]
        mapped: Callable[..., Sequence[Values]] = self.pool.map if self._has_many_rows else map  # type: ignore[assignment]
        self._starts.extend(mapped(self._start, seeds))
        return self._starts[:count]

    def _start(self, seed: np.random.SeedSequence) -> Values:
        blank = {name: np.zeros(site.shape, site.variable.dtype) for name, site in self.statements.sites.items()}
        with float64():
            return blank | self.finder.find(np.random.default_rng(seed))

    def _keys(self, chains: int) -> HostArray:
        seeds = np.random.SeedSequence(self.seed)
        if are_many(chains):
            return seeds.generate_state(chains, np.uint64)
        return np.array([each.spawn(1)[0].generate_state(1, np.uint64)[0] for each in seeds.spawn(chains)])

    @property
    def _has_many_rows(self) -> bool:
        return sum(factor.terms.size for factor in self.statements.factors.values()) > _MANY_ROWS

    def _searching_on(self, hardware: Hardware) -> contextlib.AbstractContextManager[None]:
        is_worth_it = hardware.is_gpu and self._has_many_rows
        return jax.default_device(hardware.devices[0]) if is_worth_it else contextlib.nullcontext()


def _plan_with(steps: Sequence[Step], plan: Plan, chains: int) -> Plan | None:
    """The plan or one that warm-up may put in its place, whichever has these steps."""
    for each in itertools.chain([plan], filter(None, (other.build() for other in plan.alternatives))):
        own = (each.for_many_chains() if are_many(chains) else each).steps
        if [(step.sites, step.kernel) for step in own] == [(step.sites, step.kernel) for step in steps]:
            return each
    return None
