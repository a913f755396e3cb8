"""The stopping rule: drawing until the draws can be trusted, or until it is plain that they will not be.

Draws that show warm-up to have ended too soon, or to have kept the wrong plan, become part of it.
"""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from bayesdsl import thresholds
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.numerics.stopwatch import phase
from bayesdsl.results.convergence import LARGEST_R_HAT, Assessment
from bayesdsl.results.nested_rhat import are_many
from bayesdsl.sampling.chains import Chains, joined
from bayesdsl.sampling.devices.runners import DrawBlock
from bayesdsl.sampling.monitor import MANY_ELEMENTS
from bayesdsl.sampling.options import MOST_STORED_BYTES
from bayesdsl.sampling.race import Race, Winner

Cause = Literal["interrupt", "max_time", "hopeless", "sweeps", "memory"]


class Collector:
    """Gathers draws. Whatever stops it, `draws` holds all finished blocks."""

    def __init__(self, winner: Winner, race: Race) -> None:
        self.winner, self._race, self._request = winner, race, race.warmup.request
        self.monitor, self._progress = race.warmup.monitor, race.warmup.progress
        self._is_out_of_time, self._thin = race.warmup.is_out_of_time, self._request.thin
        self.after_block: Callable[[], None] = lambda: None
        self.goal = 0
        """The length at which the draws will next be judged."""
        self.cut_short_by: Cause | None = None
        self._blocks: list[DrawBlock] = []
        self._assessment: Assessment | None = None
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
    def chains(self) -> Chains:
        return self.winner.chains

    @property
    def sweeps(self) -> int:
        return self._reached[0]

    @property
    def dropped(self) -> int:
        """The sweeps that this call has added to warm-up since it began to draw."""
        return self.chains.sweeps - self._began_at - self.sweeps

    @property
    def length(self) -> int:
        return self.sweeps // self._thin

    @property
    def draws(self) -> DrawBlock:
        self._blocks = [joined(self._blocks)]
        return self._blocks[0]

    @property
    def assessment(self) -> Assessment:
        if self._assessment is None or self._assessment.length != self.length:
            draws = self.draws
            with phase("diagnose"):
                self._assessment = self.monitor.assess(draws)
        return self._assessment

    def collect(self, wanted: int, note: str = "") -> None:
        """Until each chain has this many draws."""
        self.goal = wanted
        self._progress.expect("sampling", max(wanted * self._thin - self.sweeps, 0), note)
        for sweeps, block in self.chains.run(self.sweeps, wanted * self._thin, self._thin):
            self._blocks.append(block)
            self._reach(self.sweeps + sweeps)
            self.after_block()
            self._progress.advance(sweeps)
            if self._is_out_of_time() and 0 < self.length < wanted:
                self.cut_short_by = "max_time"
                break

    def collect_warm(self, wanted: int, ess: float | None = None, note: str = "") -> None:
        """The same, but draws that show warm-up to have ended too soon join it, and others take their place."""
        self.collect(wanted, note)
        while self.cut_short_by is None and self.chains.sweeps < thresholds.MOST_SWEEPS and not self._is_out_of_time():
            count = self.length if self._shortened_steps(ess) else self._burn_in()
            if not count:
                break
            left = {name: each[:, count:] for name, each in self.draws.items()}
            reached = self.sweeps - count * self._thin, self.chains.bookmark()
            self._blocks, self._assessment, self._reached = [left], None, reached
            self.collect(wanted, note)

    def collect_until(self, ess: float, first: int) -> None:
        """Until the draws have this ESS and R-hat is small. They are first judged at this length."""
        count, cap = self.chains.count, thresholds.MOST_SWEEPS * max(ess / 1000, 1)
        share = thresholds.MANY_CHAINS_SHARE_AS / count if are_many(count) else 1
        by_sweeps = max(int(share * cap) // self._thin, self._request.first_draws(count))
        by_memory = MOST_STORED_BYTES // (count * self.chains.sweep.bytes_a_draw)
        self.collect_warm(first, ess)
        while self.cut_short_by is None:
            found = self._worst_so_far(ess)
            is_stuck = found.is_frozen or bool(found.drifting)
            figures = bool(found.meets(ess)), float(found.ess), float(found.r_hat), is_stuck
            is_done, reached, r_hat, is_stuck = self.chains.machines.agreed(figures)
            if is_done:
                if (wanted := min(self._length_for_tails(reached / ess), by_sweeps, by_memory)) <= self.length:
                    break
                self.collect_warm(wanted, ess, "long tails")
                continue
            is_apart = found.is_frozen or r_hat > thresholds.HOPELESS_R_HAT
            is_hopeless = is_apart and self.sweeps >= share * thresholds.HOPELESS_AFTER
            can_finish = not is_hopeless and self.length * ess <= reached * by_sweeps
            if self.chains.sweeps < cap and self._changed_plan(reached, can_finish=can_finish):
                self.collect_warm(self._request.first_draws(count), ess)
            elif self._is_out_of_time():
                self.cut_short_by = "max_time"
            elif is_hopeless or self.length >= min(by_sweeps, by_memory):
                self.cut_short_by = "hopeless" if is_hopeless else "sweeps" if by_sweeps <= by_memory else "memory"
            else:
                # ESS grows with the draws, and R-hat - 1 falls with them.
                needed = max(ess / max(reached, 1), min((r_hat - 1) / (LARGEST_R_HAT - 1), 2), 1.05 + is_stuck)
                growth = min(thresholds.SPARE_DRAWS * needed, thresholds.MOST_GROWTH)
                if self._thin * self.chains.work > thresholds.WORK_TO_JUDGE * (
                    found.scalars + thresholds.SCALARS_A_JUDGEMENT
                ):
                    growth = min(growth, max(needed**0.7, thresholds.LEAST_GROWTH))  # the worst of many looks too bad
                wanted = min(math.ceil(self.length * growth), by_sweeps, by_memory)
                self.collect_warm(wanted, ess, f"ESS {reached:,.0f} of {ess:,.0f}, R-hat {r_hat:.3f}")

    def _length_for_tails(self, surplus: float) -> int:
        """The ESS is that of ranks. Where a few draws far out decide an sd, more are taken, as far as they are cheap.

        The ESS is already `surplus` times what was asked for.
        """
        chains, affordable = self.chains, thresholds.COMPILE_WORK / (self.chains.count * self._thin)
        if not chains.kernel.has_long_tails(chains.states) or (affordable := affordable / chains.work) < self.length:
            return 0
        kurtosis = chains.machines.agreed(max(_kurtosis(self.draws[name]) for name in self.monitor.monitored))
        needed = min(kurtosis / thresholds.TOLERATED_KURTOSIS, thresholds.MOST_ESS_FOR_TAILS) / surplus
        return int(min(thresholds.SPARE_DRAWS * needed * self.length, affordable)) if needed > 1 else 0

    def _worst_so_far(self, ess: float) -> Assessment:
        """Small quantities tend to be the slowest, so thousands of elements are judged only once some pass."""
        if any(node.size > MANY_ELEMENTS for node in self.monitor.monitored.values()):
            draws = self.draws
            with phase("diagnose"):
                small = self.monitor.assess_some(draws)
            if not small.meets(ess):
                return small
        return self.assessment

    def _changed_plan(self, reached: float, *, can_finish: bool) -> bool:
        """Reconsider the plan, given the ESS that it has reached. If another wins, it starts with no draws."""
        sweeps_a_draw = self.chains.count * self.sweeps / max(reached, 1)
        share_left = max(1 - reached / self._request.ess, 0)
        with phase("warmup"):
            winner = self._race.reconsidered(self.winner, sweeps_a_draw, share_left, can_finish=can_finish)
        if self._is_out_of_time():  # a race that the clock ended counts for nothing, and a resumed run repeats it
            return False
        if is_changed := winner.chains is not self.chains:
            self._reached, self._blocks, self._assessment = (0, winner.chains.bookmark()), [], None
        self.winner = winner
        return is_changed

    def _shortened_steps(self, ess: float | None) -> bool:
        """Retune after too many divergences, and say whether the kernels could."""
        chains = self.chains
        if not chains.have_diverged:
            return False
        is_too_often = chains.machines.agreed(bool(chains.diverged_too_often(ess or self.assessment.ess).any()))
        if is_shortened := bool(chains.shorten_steps(is_too_often).any()):
            chains.adapt(reshape=False)
        return is_shortened

    def _burn_in(self) -> int:
        draws = self.draws
        with phase("diagnose"):
            count: int = self.chains.machines.agreed(max(self.monitor.burn_in(draws).values(), default=0))
        return math.ceil(thresholds.SPARE_DRAWS * count)


def _kurtosis(draws: HostArray) -> float:
    """The largest among the scalars of a continuous quantity."""
    if draws.dtype.kind != "f":
        return 0.0
    with np.errstate(all="ignore"):
        white = (draws - draws.mean(axis=(0, 1))) / draws.std(axis=(0, 1))
        return float(np.nan_to_num(np.square(white**2).mean(axis=(0, 1))).max(initial=0))
