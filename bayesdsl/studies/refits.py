"""The posterior of each of many data sets, from one compiled sampler that takes the data as arguments.

The warm-up, the race between plans and the verdicts are those of `fit`, for a batch of replicates at once. Only the
stopping rule differs: every replicate must give equally many draws, so those that need more sweeps are thinned.
"""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from bayesdsl import thresholds
from bayesdsl.errors import Problem
from bayesdsl.graph.algebra import sum_of
from bayesdsl.graph.sums import total
from bayesdsl.kernels.protocol import InOrder, of_chains
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.numerics.batching import batch_size, batches, usable_cores
from bayesdsl.planning.planner import make_plan
from bayesdsl.program.initialize import StartFinder
from bayesdsl.program.program import Program
from bayesdsl.results.records import Arrays
from bayesdsl.sampling.chains import Chains, Setting, joined
from bayesdsl.sampling.devices.hardware import Machines, candidates
from bayesdsl.sampling.devices.runners import DrawBlock, bytes_in
from bayesdsl.sampling.each_draw import in_each_draw
from bayesdsl.sampling.monitor import Monitor
from bayesdsl.sampling.options import Request, positive_number
from bayesdsl.sampling.progress import Progress
from bayesdsl.sampling.race import Race
from bayesdsl.sampling.warmup import Warmed, Warmup
from bayesdsl.search.space import search_spaces
from bayesdsl.studies.design import Design
from bayesdsl.studies.refit_modes import ModesOfReplicates

_CHAINS = 2
_STARTS, _STARTS_OF_A_PILOT = 16, 4
_FEWEST_DRAWS = 50
_BATCH_BYTES = 2**27
_MOST_AT_ONCE = 4096
_FAULTS = {
    "ess": "did not reach an ESS of {ess:,.0f}",
    "r_hat": f"did not reach an R-hat of {thresholds.REFIT_R_HAT}",
    "stuck": "had a chain that never moved",
    "burn_in": "began far from all their later draws",
    "underflow": "went nearer to 0 or 1 than a float can",
    "divergences": "diverged too often",
    "frozen": "had a discrete site that never moved, though it is not certain",
}
"""By kind of problem, what went wrong."""


@dataclass(frozen=True)
class _Outcome:
    """Of some replicates of a batch, under one plan."""

    rows: HostArray
    plan: str
    draws: DrawBlock
    faults: Mapping[str, HostArray]
    """By kind of problem, the replicates that have it."""


class Refitter:
    """Each replicate has two chains of its own, with their own tuning. None starts at the truth."""

    def __init__(
        self,
        design: Design,
        names: Collection[str],
        *,
        seed: int,
        ess: float = 1000,
        device: Any = "auto",
        progress: bool | Literal["auto"] = "auto",
    ) -> None:
        self._design, self._progress = design, progress
        self._hardware = [replace(each, machines=Machines()) for each in candidates(device)]
        self._recorded = {name: design.statements.quantities[name] for name in names}
        self._ess, self._rng = positive_number("ess", ess), np.random.default_rng([seed, 1])
        self._length = max(math.ceil(thresholds.REFIT_DRAWS_AN_EFFECTIVE_ONE * ess / _CHAINS), _FEWEST_DRAWS)
        self._faults = Counter[str]()
        self.unconverged = 0
        self.plans = Counter[str]()
        """By kind of plan, the replicates whose draws it made."""

    @property
    def problems(self) -> list[Problem]:
        return [
            Problem(
                kind,
                f"{self._faults[kind]:,} of {self.plans.total():,} refits {words.format(ess=self._ess)}. Their draws "
                "are used all the same, so the result may be off. Fit one simulated data set with bd.fit to see why.",
            )
            for kind, words in _FAULTS.items()
            if self._faults[kind]
        ]

    def each(self, data: Arrays) -> Iterator[tuple[HostArray, DrawBlock]]:
        """The replicates of each batch, and their draws as (chain, draw, replicate, ...)."""
        sites, outcomes = self._design.statements.sites, self._design.outcomes
        data = {name: data[name].astype(sites[name].variable.dtype) for name in outcomes}
        count = len(data[outcomes[0]])
        with closing(Progress(self._progress, unit="refits")) as bar, ThreadPoolExecutor(usable_cores()) as pool:
            with float64():
                if not self.plans:
                    self._plan(data, count)
                setting = self._setting(count, pool)
            bar.expect("refitting", count)
            for batch in batches(count, setting.most_replicates):
                rows = np.arange(count)[batch]
                with float64():
                    draws = self._fitted(self._chains(setting, of_chains(data, rows), len(rows)))
                bar.advance(len(rows))
                yield rows, draws

    def _plan(self, data: Arrays, count: int) -> None:
        statements, recorded, example = self._design.statements, self._recorded, of_chains(data, 0)
        plan, finder = make_plan(Program.of(statements, given=example), (), example, may_seek_modes_again=False)
        blank = {name: np.zeros(site.shape, site.variable.dtype) for name, site in statements.sites.items()}
        self._starts = [blank | finder.find(self._rng) for _ in range(_STARTS)]
        self._searches = self._needed_searches(finder, data, count)
        for search in self._searches:
            plan, self._starts = plan.with_jumps(search.jump), [start | search.blank for start in self._starts]
        self._monitor = Monitor(statements, finder.program, plan.symmetry, recorded, self._starts[0])
        # A plan counts as slow where it would in a fit with default settings.
        request = Request(_CHAINS, None, None, max(self._ess, thresholds.DEFAULT_ESS), 1, recorded, recorded)
        self._race = Race(plan, Warmup(request, self._monitor, Progress(False)))
        self._kernel = InOrder(tuple(step.transition for step in plan.steps))
        self._state_bytes = bytes_in(self._kernel.init(self._starts[:1])[1])

    def _needed_searches(self, finder: StartFinder, data: Arrays, count: int) -> list[ModesOfReplicates]:
        if not (spaces := search_spaces(finder.program, finder.points)):
            return []
        rows = np.unique(np.linspace(0, count - 1, thresholds.REFIT_PILOTS).astype(int))
        finders = [StartFinder(finder.program, of_chains(data, row)) for row in rows]
        pilots = [[self._starts[0] | each.find(self._rng) for _ in range(_STARTS_OF_A_PILOT)] for each in finders]
        return [found for space in spaces if (found := ModesOfReplicates.if_needed(space, pilots, self._rng))]

    def _setting(self, count: int, pool: Executor) -> Setting:
        carried = bytes_in(self._starts[0]) + self._state_bytes
        size = _CHAINS * (self._length * bytes_in(list(self._recorded.values())) + 3 * carried)
        work = count * _CHAINS * (self._kernel.warmup + self._length) * self._race.first.work
        hardware = self._hardware[-1 if work > thresholds.REFIT_WORK_FOR_A_GPU else 0]
        replicates = batch_size(size, min(count, _MOST_AT_ONCE), _BATCH_BYTES)
        return Setting(hardware, pool, self._recorded, self._recorded, _CHAINS, replicates, self._length)

    def _chains(self, setting: Setting, data: Arrays, count: int) -> Chains:
        """Pairs of starts vary, so that a second mode shows as disagreement. Data that rule one out get their own."""
        program = self._monitor.program
        picks = self._rng.permuted(np.tile(np.arange(_STARTS), (count, 1)), axis=1)[:, :_CHAINS].ravel()
        values = {name: np.stack([start[name] for start in self._starts])[picks] for name in self._starts[0]}
        values |= {name: np.repeat(each, _CHAINS, axis=0) for name, each in data.items()}
        joint = sum_of(total(factor.terms) for factor in program.factors.values())
        (log_densities,) = in_each_draw([joint], values, _CHAINS * count)
        for chain in np.flatnonzero(~np.isfinite(log_densities)):
            for name, value in StartFinder(program, of_chains(data, chain // _CHAINS)).find(self._rng).items():
                values[name][chain] = value
        for search, first in itertools.product(self._searches, range(0, _CHAINS * count, _CHAINS)):
            start = {name: each[first].copy() for name, each in values.items()}
            for row, found in enumerate(search.starts(start, _CHAINS, self._rng), first):
                for name, value in found.items():
                    values[name][row] = value
        keys = self._rng.integers(2**64, size=_CHAINS * count, dtype=np.uint64)
        chains = Chains(self._race.first, setting, self._starts[:_CHAINS], keys)
        chains.move_to(values)
        return chains

    def _fitted(self, chains: Chains) -> DrawBlock:
        rows, size = np.arange(chains.replicates), (_CHAINS, self._length, chains.replicates)
        draws = {name: np.empty((*size, *node.shape), node.dtype) for name, node in self._recorded.items()}
        for outcome in self._outcomes(self._race.warmup.first_round(chains), rows, thresholds.REFIT_THINNINGS):
            for name, each in outcome.draws.items():
                draws[name][:, :, outcome.rows] = each
            self.plans[outcome.plan] += len(outcome.rows)
            self.unconverged += int(np.any(list(outcome.faults.values()), axis=0).sum())
            self._faults.update({kind: int(each.sum()) for kind, each in outcome.faults.items()})
        return draws

    def _outcomes(self, warmed: Warmed, rows: HostArray, thinnings: Sequence[int]) -> Iterator[_Outcome]:
        """The draws of a replicate that fails count as warm-up, and it goes on with the next thinning."""
        for part, chosen in self._raced(warmed):
            settled, sweeps = self._race.warmup.settled(part), self._length * thinnings[0]
            chains, draws = settled.chains, self._draws(settled.chains, thinnings[0])
            ess, faults = self._monitor.by_replicate(draws, self._ess, thresholds.REFIT_R_HAT)
            faults["underflow"] = settled.underflows
            # One that the longest warm-up could not settle would not finish at any thinning.
            has_hope = (settled.has_settled | settled.underflows) & (len(thinnings) > 1)
            goes_on = np.any(list(faults.values()), axis=0) & has_hope
            if not goes_on.all():
                faults["divergences"] = chains.diverged_too_often(self._ess)
                faults["frozen"] = self._frozen(chains, draws, ~goes_on)
                kept = {name: each[:, :, ~goes_on] for name, each in draws.items()}
                yield _Outcome(rows[chosen][~goes_on], chains.plan.kind, kept, of_chains(faults, ~goes_on))
            if goes_on.any():
                has_settled = (ess >= thresholds.SETTLED_ESS_A_CHAIN * _CHAINS) & ~faults["stuck"]
                shown = Warmed(chains, sweeps, chains.work, _CHAINS * sweeps / ess, has_settled, settled.underflows)
                yield from self._outcomes(shown.of_replicates(goes_on), rows[chosen][goes_on], thinnings[1:])

    def _raced(self, warmed: Warmed) -> list[tuple[Warmed, HostArray]]:
        """The replicates by plan. A few of those that `fit` would race stand for them all."""
        race = self._race
        warmed = race.warmup.settled(warmed, race.patience(warmed))
        raced = warmed.underflows | race.is_slow(warmed)
        if raced.any():
            pilots = warmed.underflows if warmed.underflows.any() else raced
            pilots = pilots & (np.cumsum(pilots) <= thresholds.REFIT_PILOTS)
            plan = race.run(warmed.of_replicates(pilots), {}).chains.plan
            if plan.kind != warmed.chains.plan.kind:
                moved = race.warmup.first_round(warmed.chains.of_replicates(raced).under(plan)), raced
                return [moved] if raced.all() else [moved, (warmed.of_replicates(~raced), ~raced)]
        return [(warmed, np.ones_like(raced))]

    def _draws(self, chains: Chains, thin: int) -> DrawBlock:
        """Replicates that diverge too often shorten their steps and draw again, for as long as they can."""
        chains.adapt(reshape=False)
        blocks = [block for _, block in chains.run(0, self._length * thin, thin)]
        draws = {name: chains.by_replicate(each) for name, each in joined(blocks).items()}
        if (shortened := chains.shorten_steps(chains.diverged_too_often(self._ess))).any():
            with chains.only(shortened) as some:
                for name, each in self._draws(some, thin).items():
                    draws[name][:, :, shortened] = each
        return draws

    def _frozen(self, chains: Chains, draws: DrawBlock, among: HostArray) -> HostArray:
        """The search is slow, and sites freeze by the model's form. So it ends if the first few replicates pass."""
        found, values = np.zeros_like(among), chains.values()
        still = [each.reshape(len(among), -1).any(axis=1) for each in self._monitor.still(draws).values()]
        for tried, row in enumerate(np.flatnonzero(among & np.any(still, axis=0))):
            if tried == thresholds.REFIT_PILOTS and not found.any():
                break
            states = [of_chains(values, _CHAINS * row + k) for k in range(_CHAINS)]
            found[row] = bool(self._monitor.frozen({name: each[:, :, row] for name, each in draws.items()}, states))
        return found
