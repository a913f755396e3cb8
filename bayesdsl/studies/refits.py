"""The posterior of each of many data sets, from one compiled sampler that takes the data as arguments."""

import functools
import math
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing
from typing import Any, Literal

import jax
import numpy as np

from bayesdsl.graph.algebra import sum_of
from bayesdsl.graph.sums import total
from bayesdsl.kernels.protocol import InOrder, States, of_chains, stacked
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.planning.planner import make_plan
from bayesdsl.program.initialize import StartFinder
from bayesdsl.program.program import Program
from bayesdsl.results.diagnostics import diagnose
from bayesdsl.sampling.chains import joined
from bayesdsl.sampling.devices.hardware import candidates, usable_cores
from bayesdsl.sampling.devices.runners import DrawBlock, Runner, Shards, Sweep, Threads, bytes_in, counters
from bayesdsl.sampling.each_draw import in_each_draw
from bayesdsl.sampling.options import positive_number
from bayesdsl.sampling.progress import Progress
from bayesdsl.studies.design import Design

_CHAINS = 2
_STARTS = 16
_DRAWS_AN_EFFECTIVE_ONE = 2.5
_LARGEST_R_HAT = 1.05
_THINNINGS = (1, 3, 10, 40)  # each round tunes and draws that many times longer, for the replicates that are left
_WINDOWS = (0.1, 0.15, 0.25, 0.3)  # shares of warm-up after which covariances are learnt
_LONGEST_PLAIN_WARMUP = 200  # kernels that ask for no more have no covariance to learn
_BATCH_BYTES = 2**27
_MOST_AT_ONCE = 4096
_CHAINS_A_CALL = 4
_WORK_FOR_A_GPU = 4e10
_SWEEPS_A_BLOCK = 512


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
        self._design, self._hardware, self._progress = design, candidates(device), progress
        self._recorded = {name: design.statements.quantities[name] for name in names}
        self._ess, self._rng = positive_number("ess", ess), np.random.default_rng([seed, 1])
        self._length = max(math.ceil(_DRAWS_AN_EFFECTIVE_ONE * ess / _CHAINS), 50)
        self._kernel: InOrder | None = None
        self.replicates = self.unconverged = 0

    @property
    def problems(self) -> list[str]:
        return [
            f"{self.unconverged:,} of {self.replicates:,} refits did not reach an ESS of {self._ess:,.0f} and an R-hat "
            f"of {_LARGEST_R_HAT}. Their draws are used all the same, so the result may be off. Fit one simulated data "
            "set with bd.fit to see why."
        ] * bool(self.unconverged)

    def each(self, data: Mapping[str, HostArray]) -> Iterator[tuple[HostArray, DrawBlock]]:
        """The replicates of each batch, and their draws as (chain, draw, replicate, ...)."""
        data = {
            name: data[name].astype(self._design.statements.sites[name].variable.dtype)
            for name in self._design.outcomes
        }
        count = len(data[self._design.outcomes[0]])
        with closing(Progress(self._progress, unit="refits")) as bar, ThreadPoolExecutor(usable_cores()) as pool:
            with float64():
                if self._kernel is None:
                    self._plan(of_chains(data, 0))
                batch, runner = self._runner(count, pool)
            bar.expect("refitting", count)
            for first in range(0, count, batch):
                rows = np.arange(first, min(first + batch, count))
                with float64():
                    draws = self._converged(runner, batch, of_chains(data, rows))
                bar.advance(len(rows))
                yield rows, draws

    def _plan(self, example: Mapping[str, HostArray]) -> None:
        statements = self._design.statements
        plan, finder = make_plan(Program.of(statements, given=example), (), example, may_seek_modes_again=False)
        self._kernel = InOrder(tuple(step.transition for step in plan.steps))
        self._blank = {name: np.zeros(site.shape, site.variable.dtype) for name, site in statements.sites.items()}
        starts = [self._blank | finder.find(self._rng) for _ in range(_STARTS)]
        self._states, self._starts = self._kernel.init(starts[:_CHAINS])[1], starts
        self._program: Program = finder.program
        self._joint = sum_of(total(factor.terms) for factor in self._program.factors.values())

    @functools.cached_property
    def _sweep(self) -> Sweep:
        assert self._kernel is not None
        return Sweep(self._kernel, self._recorded, list(self._recorded)[:1])

    def _runner(self, count: int, pool: Executor) -> tuple[int, Runner]:
        sweep, example = self._sweep, (self._starts[0], of_chains(self._states, 0), np.uint64(0))
        each = _CHAINS * (self._length * sweep.bytes_a_draw + 3 * bytes_in(example))
        batch = int(np.clip(_BATCH_BYTES // each, 1, min(count, _MOST_AT_ONCE)))
        work = count * _CHAINS * (sweep.kernel.warmup + self._length) * sweep.kernel.work(self._states)
        hardware = self._hardware[-1 if work > _WORK_FOR_A_GPU else 0]
        if hardware.devices:
            return batch, Shards(sweep, example, hardware.devices, _CHAINS * batch, 1, hardware.bytes_a_device)
        return batch, Threads(sweep, example, _CHAINS_A_CALL, pool)

    def _first_values(self, data: Mapping[str, HostArray], count: int) -> dict[str, HostArray]:
        """Pairs of starts vary, so that a second mode shows as disagreement. Data that rule one out get their own."""
        picks = self._rng.permuted(np.tile(np.arange(_STARTS), (count, 1)), axis=1)[:, :_CHAINS].ravel()
        values = {name: np.stack([start[name] for start in self._starts])[picks] for name in self._blank}
        values |= {name: np.repeat(each, _CHAINS, axis=0) for name, each in data.items()}
        (logs,) = in_each_draw([self._joint], values, _CHAINS * count)
        for chain in np.flatnonzero(~np.isfinite(logs)):
            for name, value in StartFinder(self._program, of_chains(data, chain // _CHAINS)).find(self._rng).items():
                values[name][chain] = value
        return values

    def _converged(self, runner: Runner, batch: int, data: Mapping[str, HostArray]) -> DrawBlock:
        count = len(next(iter(data.values())))
        values, states = self._first_values(data, count), of_chains(self._states, np.arange(_CHAINS * count) % _CHAINS)
        left, results = np.arange(count), DrawBlock()
        for thin in _THINNINGS:
            chains = _CHAINS * len(left)
            filled = np.arange(_CHAINS * batch if isinstance(runner, Shards) else chains) % chains
            runner.load_starts(values, filled, self._rng.integers(2**64, size=len(filled), dtype=np.uint64))
            draws = self._warm_and_draw(runner, states, filled, chains, thin)
            for name, each in draws.items():
                results.setdefault(name, each)[:, :, left] = each
            is_left = ~self._have_converged(draws)
            if not (left := left[is_left]).size:
                break
            going_on = np.flatnonzero(np.repeat(is_left, _CHAINS))
            values, states = of_chains(runner.values(chains), going_on), of_chains(runner.states(), going_on)
        self.replicates, self.unconverged = self.replicates + count, self.unconverged + len(left)
        return results

    def _warm_and_draw(self, runner: Runner, states: States, filled: HostArray, chains: int, thin: int) -> DrawBlock:
        kernel, clock = self._sweep.kernel, 0
        warmup, learns = kernel.warmup * math.ceil(thin / 2), kernel.warmup > _LONGEST_PLAIN_WARMUP
        windows = _WINDOWS * learns
        for share, reshape in [*((share, True) for share in windows), (1 - sum(windows), False)]:
            runner.load_states(of_chains(states, filled))
            sweeps = int(share * warmup)
            for done in range(0, sweeps, _SWEEPS_A_BLOCK):  # thinning by all of them stores nothing
                runner.advance(counters(clock + done, done, min(_SWEEPS_A_BLOCK, sweeps - done), sweeps, tuning=True))
            clock, states = clock + sweeps, runner.states()
            if jax.tree.leaves(states):
                own = (of_chains(states, slice(first, first + _CHAINS)) for first in range(0, chains, _CHAINS))
                states = stacked([kernel.adapt(each, reshape=reshape) for each in own])
        runner.load_states(of_chains(states, filled))
        blocks = []
        for done in range(0, self._length, runner.rows):
            rows = min(runner.rows, self._length - done)
            runner.advance(counters(clock + done * thin, done * thin, rows * thin, thin))
            blocks.append(runner.draws(slice(rows)))
        by_replicate = {
            name: each[:chains].reshape(-1, _CHAINS, *each.shape[1:]) for name, each in joined(blocks).items()
        }
        return {name: np.moveaxis(each, 0, 2) for name, each in by_replicate.items()}

    def _have_converged(self, draws: DrawBlock) -> HostArray:
        verdicts = []
        for name, each in draws.items():
            found, site = diagnose(each), self._design.statements.sites.get(name)
            is_stuck = found.stuck & (site is not None and not site.support.is_discrete)
            is_poor = (found.ess_bulk < self._ess) | (found.r_hat > _LARGEST_R_HAT) | is_stuck
            verdicts.append(~is_poor.reshape(len(is_poor), -1).any(axis=1))
        return np.asarray(np.all(verdicts, axis=0))
