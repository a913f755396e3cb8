"""From a plan to chains that are warm, on the hardware that suits them."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace

import numpy as np

from bayesdsl import thresholds
from bayesdsl.errors import Problem, listed
from bayesdsl.graph.evaluate import Values
from bayesdsl.graph.node import Node
from bayesdsl.kernels.mode_jumps import jump_between
from bayesdsl.kernels.protocol import InOrder, of_chains
from bayesdsl.language.statements import Statements
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.numerics.stopwatch import phase
from bayesdsl.planning.plan import Plan
from bayesdsl.program.initialize import StartFinder
from bayesdsl.results.fit import Fit
from bayesdsl.results.nested_rhat import are_many, start_count
from bayesdsl.results.records import SamplerState, StepReport
from bayesdsl.sampling.chains import Chains, Setting, with_loops_rolled
from bayesdsl.sampling.devices.choice import Costs, Placement, is_open, plain_placement
from bayesdsl.sampling.devices.hardware import Hardware
from bayesdsl.sampling.devices.runners import Sweep
from bayesdsl.sampling.options import Request
from bayesdsl.sampling.race import Race, Winner
from bayesdsl.search.modes import Modes, find_modes
from bayesdsl.search.space import SearchSpace, search_spaces
from bayesdsl.search.weights import can_refine

_MANY_ROWS = 100_000  # from here, a search for starts gains from threads


@dataclass
class Launcher:
    """Finds the starts and the keys of a fit's chains, places them, and warms them up."""

    statements: Statements
    finder: StartFinder
    request: Request
    candidates: Sequence[Hardware]
    seed: int
    pinned: frozenset[str]
    pool: Executor
    modes: list[Modes] = field(default_factory=list)
    """Of each part of the model that was searched."""
    is_sure_of_modes: bool = True
    """Every part has only one mode, or a search that confirmed what it found."""
    _starts: list[Values] = field(default_factory=list)

    def searched(self, plan: Plan, requested: Collection[str]) -> Plan:
        """Seek the modes, for the chains to start in. If several matter, the plan that comes back jumps between them.

        It never moves the sites whose kernel was `requested`.
        """
        # The work is that of a default fit whatever is asked for, so that a resumed run finds the very same modes.
        sweeps = thresholds.DEFAULT_ESS * thresholds.GUESSED_SWEEPS_A_DRAW
        work, rng = thresholds.SEARCH_SHARE * plan.work * sweeps, np.random.default_rng([self.seed, 0])
        finder, start = self.finder.rolled, plan.rolling.joined(self.plain_start)
        with phase("compile"):
            spaces = search_spaces(finder.program, finder.points, summation=finder.summation)
        # The step of a switch has its coefficient summed out, so it crosses between the modes that the switch makes.
        switches = {name for step in plan.steps if step.kind == "spike_slab" for name in step.sites}
        for space in spaces:
            if space.summed and switches.issuperset([*space.summed, *space.nonlinear]):
                self.is_sure_of_modes = False
                continue
            found = find_modes(space, start, rng, work, keeps_nearest=self._is_pinned(space))
            self.is_sure_of_modes &= found is not None and found.is_confirmed
            if found is None:
                continue
            self.modes.append(found)
            modes = [*found.notable, *filter(None, [found.nearest])]
            has_several = found.nearest is not None or (len(modes) > 1 and not found.differ_in_few_effects)
            if found.is_confirmed and has_several and space.sites.isdisjoint(requested):
                plan = plan.with_jumps(jump_between(space, modes, found.groups))
        return plan

    def missed_modes(self, steps: Sequence[StepReport]) -> list[Problem]:
        """The problem of a mode with no draws. Chains may leave one far more easily than they come back."""
        problems, visits = [], {step.sites: step.shares for step in steps if step.shares}
        for found in self.modes:
            sites, suspects = map(self.finder.rolling.names, (found.space.sites, found.space.suspects))
            if found.space.weighs_well and (seen := visits.get(sites)):
                missed = found.shares @ (np.array(seen)[found.groups] == 0)
                message = (
                    f"The draws of {listed(suspects)} never reached a mode that seems to hold {missed:.0%} "
                    "of the posterior. Ask for more draws, or use priors that rule out the mode that you do not intend."
                )
                if missed > (thresholds.NOTABLE_SHARE if can_refine(found.space) else thresholds.NOTABLE_ROUGH_SHARE):
                    problems.append(Problem("missed_mode", message, suspects))
        return problems

    def _is_pinned(self, space: SearchSpace) -> bool:
        return not self.pinned.isdisjoint(self.finder.rolling.names([*space.sites, *space.held]))

    def launch(self, race: Race) -> Winner:
        """How well a plan mixes is a guess until warm-up. If that changes the best placement much, it starts again."""
        request, plan, warmup = self.request, race.first, race.warmup

        def warmed(plan: Plan, placement: Placement, costs: Mapping[str, float]) -> Winner:
            setting, starts = self._setting(race, placement), self.starts(start_count(placement.chains))
            chains = Chains(plan, setting, starts, self._keys(placement.chains), self.pinned)
            return race.run(warmup.first_round(chains), costs)

        placement, costs = plain_placement(self.candidates[0], request), None
        start = plan.rolling.joined(self.starts(1)[0])
        if is_open(self.candidates, request, plan.work, thresholds.GUESSED_SWEEPS_A_DRAW):
            kernel = InOrder(tuple(step.transition for step in plan.for_many_chains().steps))
            sweep = with_loops_rolled(Sweep(kernel, self._recorded(race), request.monitored), plan.rolling)[0]
            costs = Costs.of(sweep, start, kernel.init([start])[1])
            placement = costs.quickest(self.candidates, request, thresholds.GUESSED_SWEEPS_A_DRAW)
        first = warmed(plan, placement, {})
        if not is_open(self.candidates, request, first.chains.work, first.sweeps_a_draw):
            return first
        if costs is None or first.chains.plan.kind != plan.kind:
            costs = Costs.of(first.chains.rolled_sweep, start, first.chains.states)
        costs = replace(costs, work=first.chains.work)
        best = costs.quickest(self.candidates, request, first.sweeps_a_draw)
        staying = costs.seconds(placement, request, first.sweeps_a_draw, is_warm=True)
        pays = staying > thresholds.ADVANTAGE_TO_CHANGE * costs.seconds(best, request, first.sweeps_a_draw)
        if first.chains.machines.agreed(bool(pays)) and not warmup.is_out_of_time():
            return warmed(race.plan_of(first.chains.plan.kind), best, first.costs)
        return first

    def relaunch(self, race: Race, fit: Fit, state: SamplerState, *, same_kernels: bool) -> Winner:
        """The chains where a fit left them. If its tuning is not for today's steps, they tune again from there."""
        hardware = next((each for each in self.candidates if str(each) == fit.device), self.candidates[0])
        count, plan = len(state.keys), race.plan_of(state.plan) if same_kernels else race.first
        setting = self._setting(race, Placement(hardware, count))
        starts = [of_chains(state.values, k) for k in range(start_count(count))]

        def placed(keys: HostArray, sweeps: int) -> Chains:
            chains = Chains(plan, setting, starts, keys, state.values, sweeps)
            chains.move_to(state.values)
            return chains

        if same_kernels and plan.kind == state.plan:
            chains = placed(state.keys, state.position)
            steps = [[(step.sites, step.kind) for step in each] for each in (fit.steps, chains.plan.unrolled_steps)]
            if steps[0] == steps[1] and chains.take_tuning(state.tuning):
                return Winner(chains, state.costs, state.landmarks)
        # Warm-up counts its sweeps from 0, so it needs random numbers of its own.
        fresh = np.random.SeedSequence([state.position, *map(int, state.keys)]).generate_state(count, np.uint64)
        return replace(race.run(race.warmup.first_round(placed(fresh, 0)), {}), landmarks=state.landmarks)

    def _recorded(self, race: Race) -> dict[str, Node]:
        return {**self.request.stored, **race.warmup.monitor.extra_records}

    def _setting(self, race: Race, placement: Placement) -> Setting:
        return Setting(placement.hardware, self.pool, self._recorded(race), self.request.monitored, placement.chains)

    def starts(self, count: int) -> list[Values]:
        numbers = range(len(self._starts), count)
        mapped: Callable[..., Sequence[Values]] = self.pool.map if self._has_many_rows else map  # type: ignore[assignment]
        self._starts.extend(mapped(self._start, numbers))
        return self._starts[:count]

    @functools.cached_property
    def plain_start(self) -> Values:
        """One that owes nothing to a search."""
        return self._feasible(self._stream(0))

    def _start(self, chain: int) -> Values:
        rng = self._stream(chain)
        with float64():
            start = self._feasible(rng) if chain else self.plain_start
            for found in self.modes:
                if not self._is_pinned(found.space):
                    start = {**start, **self.finder.rolling.split(found.start(chain, rng))}
        return start

    def _stream(self, chain: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=[chain]))

    def _feasible(self, rng: np.random.Generator) -> Values:
        blank = {name: np.zeros(site.shape, site.variable.dtype) for name, site in self.statements.sites.items()}
        return blank | self.finder.find(rng)

    def _keys(self, chains: int) -> HostArray:
        seeds = np.random.SeedSequence(self.seed)
        if are_many(chains):
            return seeds.generate_state(chains, np.uint64)
        return np.array([each.spawn(1)[0].generate_state(1, np.uint64)[0] for each in seeds.spawn(chains)])

    @property
    def _has_many_rows(self) -> bool:
        return sum(factor.terms.size for factor in self.statements.factors.values()) > _MANY_ROWS
