"""The stopping rule: drawing until the draws can be trusted, or until it is plain that they will not be.

Draws that show warm-up to have ended too soon, or to have kept the wrong plan, become part of it. Draws that
fill the memory before they are enough are thinned: every other one goes, and the run stores half as many from then on.
"""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from bayesdsl import thresholds
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.numerics.batching import batch_size, batches
from bayesdsl.numerics.interrupts import unbroken
from bayesdsl.numerics.stopwatch import phase
from bayesdsl.results.compact import Compact, as_held, column_blocks
from bayesdsl.results.convergence import LARGEST_R_HAT, LEAST_ESS, Assessment
from bayesdsl.results.fit import Fit
from bayesdsl.results.nested_rhat import are_many
from bayesdsl.results.records import SamplerState
from bayesdsl.sampling.chains import Chains
from bayesdsl.sampling.devices.runners import DrawBlock
from bayesdsl.sampling.monitor import MANY_ELEMENTS
from bayesdsl.sampling.options import Budget
from bayesdsl.sampling.race import Race, Winner
from bayesdsl.sampling.store import Store, bytes_by_name

Cause = Literal["interrupt", "max_time", "hopeless", "sweeps", "memory"]

_AMPLE_DRAWS = 3  # for each effective one that is needed: so many pass once they are independent
_MOST_DRAWS = 4  # the same, beyond which they are so correlated that thinning loses little
AMPLE_BYTES = 2**30
"""Such draws are thinned from this size on, whatever memory there is, and so alike on every machine."""
_NOISE_OF_THE_ESS = 10.0  # from simulations of independent labels, of which the rare ones are the noisiest


class Collector:
    """Gathers draws. Whatever stops it, `draws` holds all finished blocks."""

    def __init__(self, winner: Winner, race: Race) -> None:
        self.winner, self._race, self._request = winner, race, race.warmup.request
        self.monitor, self._progress = race.warmup.monitor, race.warmup.progress
        self._is_out_of_time = race.warmup.is_out_of_time
        self.thin, self.thinned_for_memory = self._request.thin, 1
        """The sweeps for each stored draw; and the factor of that which was not asked for."""
        self.after_block: Callable[[], None] = lambda: None
        self.goal = 0
        """The length at which the draws will next be judged."""
        self.tolerated_ess = LEAST_ESS if self._request.draws else self._request.ess
        """That of the worst scalar, below which the draws have a problem."""
        self.cut_short_by: Cause | None = None
        recorded, statements = self.chains.sweep.recorded, self.monitor.statements
        self._store = Store(recorded, statements.imputed, self.chains.count)
        self._budget = Budget(bytes_by_name(recorded, statements, statements.imputed), self.chains.machines)
        self._assessment: Assessment | None = None
        self._began_at = self.chains.sweeps
        self._reach(0)

    def _reach(self, sweeps: int) -> None:
        """One assignment, which Ctrl-C cannot split, notes how far the draws go and where the chains then were."""
        self._reached = sweeps, self.chains.bookmark()

    def begin_with(self, fit: Fit, state: SamplerState, *, may_thin: bool) -> None:
        """The fit's draws, or as many of them as there is room for."""
        every, length = 1, fit.dataset.sizes["draw"]
        while may_thin and max(self._allowed(length // every), 1) < length // every:
            every *= 2
        self.thin, self.thinned_for_memory = every * state.thin, every * fit.thinned_for_memory
        self.goal = math.ceil(state.goal / every)
        draws = {name: as_held(each) for name, each in fit.items()}
        kept, size = np.arange(every - 1, length, every), self.chains.count * self.chains.sweep.bytes_a_draw // 8
        self._store.resize(len(kept), 0)
        for batch in batches(len(kept), batch_size(size, len(kept))):
            block = {name: each[:, kept[batch]] for name, each in (draws | {**state.sentinels}).items()}
            self._store.write(block, batch.start)
        self._began_at = self.chains.sweeps - state.sweeps
        self._reach(state.sweeps)

    def _allowed(self, length: int) -> int:
        return self._budget.allowed(length, self.chains.count)

    def _room(self, length: int) -> int:
        """So many draws of a chain, or as many as a run to an `ess` stores before it thins them."""
        count, ess = self.chains.count, max(self._request.ess, thresholds.DEFAULT_ESS)
        ample = max(AMPLE_BYTES // max(sum(self._budget.sizes.values()), 1), _MOST_DRAWS * ess) / count
        return max(self._allowed(min(length, max(math.ceil(ample), self._request.first_draws(count)))), 2)

    def _resize(self, room: int) -> None:
        with unbroken():
            self._store.resize(room, self.length)

    def trim(self) -> None:
        """Give back the room that was not filled."""
        self._resize(self.length)

    def _drop(self, count: int) -> None:
        with unbroken():
            self._store.keep(np.arange(count, self.length))
            self._assessment = None
            self._reach(self.sweeps - count * self.thin)

    def _halve(self, goal: int) -> None:
        with unbroken():
            self._store.keep(np.arange(1, self.length, 2))
            self.thin, self.thinned_for_memory = 2 * self.thin, 2 * self.thinned_for_memory
            self._assessment, self.goal = None, goal

    def stop_at_last_block(self) -> None:
        """After Ctrl-C, which may have come when the chains or the draws were one block ahead."""
        self.cut_short_by = "interrupt"
        self.chains.return_to(self._reached[1])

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
        return self.sweeps // self.thin

    @property
    def stored(self) -> dict[str, Compact]:
        """They are views, which hold only until it collects more."""
        return self._store.draws(self.length)

    @property
    def draws(self) -> DrawBlock:
        """The same as they are held, which is how the monitor reads them."""
        return {name: each.held for name, each in self.stored.items()}

    @property
    def assessment(self) -> Assessment:
        if self._assessment is None or self._assessment.length != self.length:
            with phase("diagnose"):
                self._assessment = self.monitor.assess(self.draws)
        return self._assessment

    def collect(self, wanted: int, note: str = "") -> None:
        """Until each chain has this many draws."""
        self.goal = wanted
        self._resize(max(wanted, self._store.room))
        self._progress.expect("sampling", max(wanted * self.thin - self.sweeps, 0), note)
        for sweeps, block in self.chains.run(self.sweeps, wanted * self.thin, self.thin):
            self._store.write(block, self.length)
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
            self._drop(min(count, self.length))
            self.collect(wanted, note)

    def collect_until(self, ess: float, first: int) -> None:
        """Until the draws have this ESS and R-hat is small. They are first judged at this length, if it fits."""
        count, cap = self.chains.count, thresholds.MOST_SWEEPS * max(ess / 1000, 1)
        share = thresholds.MANY_CHAINS_SHARE_AS / count if are_many(count) else 1
        fewest = self._room(self._request.first_draws(count))
        self.collect_warm(max(self._room(first), self.length), ess)
        while self.cut_short_by is None:
            by_sweeps = max(int(share * cap) // self.thin, fewest)
            is_full = self._room(self.length + 1) <= self.length
            found = self._worst_so_far(ess, is_full=is_full)
            is_stuck = found.is_frozen or bool(found.drifting)
            figures = (
                bool(found.meets(self.tolerated_ess)),
                float(found.ess),
                float(found.r_hat),
                is_stuck,
                found.scalars,
            )
            is_done, reached, r_hat, is_stuck, scalars = self.chains.machines.agreed(figures)
            if is_done:
                if (wanted := self._room(min(self._length_for_tails(reached / ess), by_sweeps))) <= self.length:
                    break
                self.collect_warm(wanted, ess, "long tails")
                continue
            is_apart = found.is_frozen or r_hat > thresholds.HOPELESS_R_HAT
            is_hopeless = is_apart and self.sweeps >= share * thresholds.HOPELESS_AFTER
            can_finish = not is_hopeless and self.length * ess <= reached * by_sweeps
            if self.chains.sweeps < cap and self._changed_plan(reached, can_finish=can_finish):
                self.collect_warm(fewest, ess)
            elif self._is_out_of_time():
                self.cut_short_by = "max_time"
            elif is_hopeless or self.length >= by_sweeps:
                self.cut_short_by = "hopeless" if is_hopeless else "sweeps"
            elif is_full and not _gains_from_thinning(count * self.length, ess, reached, scalars):
                self.cut_short_by = "memory"
            else:
                # ESS grows with the draws, and R-hat - 1 falls with them.
                needed = max(ess / max(reached, 1), min((r_hat - 1) / (LARGEST_R_HAT - 1), 2), 1.05 + is_stuck)
                growth = min(thresholds.SPARE_DRAWS * needed, thresholds.MOST_GROWTH)
                if self.thin * self.chains.work > thresholds.WORK_TO_JUDGE * (scalars + thresholds.SCALARS_A_JUDGEMENT):
                    growth = min(growth, max(needed**0.7, thresholds.LEAST_GROWTH))  # the worst of many looks too bad
                wanted = min(math.ceil(self.length * growth), by_sweeps)
                if is_full:
                    self._halve(wanted := max(math.ceil(wanted / 2), self._request.first_draws(count)))
                note = f"ESS {reached:,.0f} of {ess:,.0f}, R-hat {r_hat:.3f}"
                self.collect_warm(max(self._room(wanted), self.length), ess, note)

    def _length_for_tails(self, surplus: float) -> int:
        """The ESS is that of ranks. Where a few draws far out decide an sd, more are taken, as far as they are cheap.

        The ESS is already `surplus` times what was asked for.
        """
        chains, affordable = self.chains, thresholds.COMPILE_WORK / (self.chains.count * self.thin)
        if not chains.kernel.has_long_tails(chains.states) or (affordable := affordable / chains.work) < self.length:
            return 0
        draws = self.draws
        kurtosis = chains.machines.agreed(max(_kurtosis(draws[name]) for name in self.monitor.monitored))
        needed = min(kurtosis / thresholds.TOLERATED_KURTOSIS, thresholds.MOST_ESS_FOR_TAILS) / surplus
        return int(min(thresholds.SPARE_DRAWS * needed * self.length, affordable)) if needed > 1 else 0

    def _worst_so_far(self, ess: float, *, is_full: bool) -> Assessment:
        """Small quantities tend to be the slowest, so thousands of elements are judged only while all so far pass.

        Where there is no room for more draws, the worst of those thousands may fall as far short as chance allows.
        """
        draws, self.tolerated_ess = self.draws, ess
        sizes = [draws[name][0, :1].size for name in self.monitor.monitored]
        if max(sizes, default=0) > MANY_ELEMENTS:
            with phase("diagnose"):
                if not (found := self.monitor.assess_some(draws)).meets(ess):
                    return found
                if is_full:
                    by_chance = _least_ess_by_chance(self.chains.count * self.length, sum(sizes))
                    self.tolerated_ess = min(ess, max(by_chance, LEAST_ESS))
                if (found := self.monitor.assess(draws, self.tolerated_ess)).is_partial:
                    return found
            self._assessment = found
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
            thinning = self.thin // self.thinned_for_memory, 1
            (self.thin, self.thinned_for_memory), self._reached = thinning, (0, winner.chains.bookmark())
            self._assessment = None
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


def _least_ess_by_chance(draws: int, scalars: int) -> float:
    """That the worst of so many scalars may show, though its draws are independent."""
    return draws / (1 + _NOISE_OF_THE_ESS * math.log(1 + scalars) / math.sqrt(draws))


def _gains_from_thinning(draws: int, ess: float, reached: float, scalars: int) -> bool:
    """Whether so many draws would be enough if they were independent, or are at least far from being that."""
    return draws >= _AMPLE_DRAWS * max(ess, thresholds.DEFAULT_ESS) or reached < _least_ess_by_chance(draws, scalars)


def _kurtosis(draws: HostArray) -> float:
    """The largest among the scalars of a continuous quantity."""
    if draws.dtype.kind != "f":
        return 0.0
    with np.errstate(all="ignore"):
        whites = ((each - each.mean(axis=(0, 1))) / each.std(axis=(0, 1)) for each in column_blocks(draws))
        return max(float(np.nan_to_num(np.square(each**2).mean(axis=(0, 1))).max(initial=0)) for each in whites)
