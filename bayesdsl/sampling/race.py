"""The race between plans, which keeps the one with the least counted work for an effective draw: its cost.

The cost of a plan that has not settled is only a lower bound, so the race is a best-first search. Whichever plan looks
cheapest is challenged by an alternative if it is slow, or else gets another round of warm-up if it needs one.

Every decision rests on draws and counted operations, never on the clock, so that a seed fixes the result.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from bayesdsl import thresholds
from bayesdsl.graph.gpu import work_a_second
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.planning.plan import Alternative, Plan
from bayesdsl.results.records import Arrays
from bayesdsl.sampling.chains import Chains
from bayesdsl.sampling.warmup import Warmed, Warmup

_CostByKind = Mapping[str, float]
"""Of each plan, when it was last measured."""


@dataclass(frozen=True)
class Winner:
    """Chains that are ready to draw, and what it takes to reconsider their plan."""

    chains: Chains
    costs: _CostByKind
    landmarks: Arrays | None
    sweeps_a_draw: float = math.nan
    """As warm-up measured them, if it has just run."""


@dataclass(frozen=True)
class Race:
    first: Plan
    warmup: Warmup

    def plan_of(self, kind: str) -> Plan:
        """The plan of this kind, or the first if there is none."""
        return next((each.build() for each in self._plans if each.kind == kind), None) or self.first

    def run(self, own: Warmed, costs: _CostByKind) -> Winner:
        """Warm-up from the end of one plan's first round. `costs` are those that earlier races measured."""
        entrants = self._entrants(own, costs)
        return _as_winner(entrants[0], {**costs, **_costs_of(entrants)})

    def reconsidered(self, kept: Winner, sweeps_a_draw: float, share_left: float, *, can_finish: bool) -> Winner:
        """Race again, if the draws show the plan to be far costlier than was thought, and a change could still pay.

        The draws need `sweeps_a_draw`, and `share_left` of the ESS is still missing. They would be lost in a change, so
        it is made only for a plan that settles. Otherwise the same chains come back, untouched.
        """
        chains, request = kept.chains, self.warmup.request
        figures = np.array([sweeps_a_draw]), np.array([can_finish]), np.array([False])
        own = Warmed(chains, request.longest_warmup, chains.work, *figures)
        cost = _likely_cost(own)
        is_surprising = cost > thresholds.COST_TO_RECONSIDER * kept.costs.get(chains.plan.kind, 0)
        is_long = not can_finish or share_left * request.ess * cost * _dearness(own) > thresholds.COMPILE_WORK
        if not (is_surprising and is_long):
            return kept
        if can_finish:
            own = replace(own, sweeps_a_draw=own.sweeps_a_draw * share_left / thresholds.ADVANTAGE_TO_CHANGE)
        entrants = self._entrants(own, kept.costs)
        costs = {**kept.costs, **_costs_of(entrants), chains.plan.kind: cost}
        if entrants[0] is own or not entrants[0].has_settled.all():
            return replace(kept, costs=costs)
        return _as_winner(entrants[0], costs)

    def patience(self, warmed: Warmed) -> float:
        """The sweeps that a plan may take to settle before it is challenged."""
        chains = warmed.chains
        first_round = self.warmup.request.first_warmup(chains.count, chains.kernel.warmup)
        return min(
            thresholds.PATIENT_ROUNDS * first_round, thresholds.PATIENT_WORK / warmed.work_a_sweep / _dearness(warmed)
        )

    def is_slow(self, warmed: Warmed) -> HostArray:
        """The replicates for which it could pay to compile another plan."""
        request, sweeps_a_draw = self.warmup.request, warmed.sweeps_a_draw
        work_ahead = (
            warmed.work_a_sweep * _dearness(warmed) * request.sampling_sweeps(warmed.chains.count, sweeps_a_draw)
        )
        is_long = (sweeps_a_draw > thresholds.CRAWLING) | (work_ahead > thresholds.COMPILE_WORK) | ~warmed.has_settled
        return np.asarray((sweeps_a_draw >= thresholds.SLOW_MIXING) & is_long)

    @property
    def _plans(self) -> tuple[Alternative, ...]:
        return Alternative(self.first.kind, "", lambda: self.first), *self.first.alternatives

    def _entrants(self, own: Warmed, costs: _CostByKind) -> list[Warmed]:
        """Every plan that ran, the winner first."""
        entrants, warmup = {own.chains.plan.kind: own}, self.warmup

        def is_biased(entrant: Warmed) -> bool:
            """Draws that underflow under one plan show that they should under all."""
            has_underflowed = any(each.underflows.any() for each in entrants.values())
            return has_underflowed and bool(entrant.chains.plan.harmed_by_underflow)

        while not warmup.is_out_of_time():
            leader = min(entrants.values(), key=lambda each: (is_biased(each), _likely_cost(each)))
            waiting = [each for each in self._plans if each.kind not in entrants]
            if is_biased(leader):
                plan = next((each.build() for each in waiting if each.is_safeguard), None)
            else:
                plan = self._challenger(leader, waiting, costs) if len(entrants) < thresholds.MOST_ENTRANTS else None
            if plan is not None:
                entrants[plan.kind] = warmup.first_round(leader.chains.under(plan))
            elif warmup.going_on(leader).any():
                entrants[leader.chains.plan.kind] = warmup.another_round(leader)
            else:
                break

        def rank(entrant: Warmed) -> tuple[bool, int, float]:
            """Bounds that are alike show only that the rounds were, so a challenger that has not settled needs more."""
            handicap = 1 if entrant is own or entrant.has_settled.any() else thresholds.ADVANTAGE_TO_CHANGE
            return is_biased(entrant), (~entrant.has_settled).sum(), handicap * _cost(entrant)

        return sorted(entrants.values(), key=rank)

    def _challenger(self, leader: Warmed, waiting: list[Alternative], costs: _CostByKind) -> Plan | None:
        """The first of the waiting plans that might beat the leader, if it is time to try one."""
        warmup, to_beat = self.warmup, _likely_cost(leader)
        if warmup.request.warmup == 0 or warmup.going_on(leader, self.patience(leader)).any():
            return None
        has_settled, is_slow = leader.has_settled.all(), self.is_slow(leader).any()
        # A small concentration also makes a funnel, which can keep chains from ever reaching the end of the floats.
        has_failed = warmup.request.warmup is None and not has_settled and not warmup.going_on(leader).any()
        may_hide_underflow = has_failed and leader.chains.plan.has_small_concentration
        is_warm = (
            has_settled or has_failed or leader.sweeps > thresholds.PATIENT_ROUNDS / 2 * leader.chains.kernel.warmup
        )
        is_very_slow = is_slow and is_warm and (leader.sweeps_a_draw > thresholds.VERY_SLOW_MIXING).any()
        for each in waiting:
            is_due = may_hide_underflow if each.is_safeguard else is_very_slow if each.is_last_resort else is_slow
            if is_due and costs.get(each.kind, 0) < to_beat:
                plan = each.build()
                if plan is not None and (not has_settled or thresholds.LEAST_SWEEPS_A_DRAW * plan.work < to_beat):
                    return plan
        return None


def _dearness(warmed: Warmed) -> float:
    """Of a unit of work against the making of another plan, where that on a CPU is 1."""
    hardware = warmed.chains.setting.hardware
    if not hardware.is_gpu:
        return 1.0
    seconds = thresholds.GPU_SECONDS_A_SWEEP / warmed.chains.count + warmed.work_a_sweep / work_a_second(
        hardware.devices[0]
    )
    return warmed.chains.machines.agreed(
        seconds / thresholds.GPU_SECONDS_A_PLAN * thresholds.COMPILE_WORK / warmed.work_a_sweep
    )


def _cost(warmed: Warmed) -> float:
    return float(warmed.sweeps_a_draw.mean() * warmed.work_a_sweep)


def _likely_cost(warmed: Warmed) -> float:
    """With an allowance for the figures that are only lower bounds."""
    allowance = np.where(warmed.has_settled, 1, thresholds.UNSETTLED_ALLOWANCE)
    return float((allowance * warmed.sweeps_a_draw).mean() * warmed.work_a_sweep)


def _costs_of(entrants: list[Warmed]) -> _CostByKind:
    """A plan whose draws underflow is never tried again."""
    return {each.chains.plan.kind: math.inf if each.underflows.any() else _cost(each) for each in entrants}


def _as_winner(warmed: Warmed, costs: _CostByKind) -> Winner:
    warmed.chains.adapt(reshape=False)
    return Winner(warmed.chains, costs, warmed.landmarks, float(warmed.sweeps_a_draw.mean()))
