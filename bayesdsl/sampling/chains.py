"""Chains under one plan, wherever they run: those of a fit, or those of many replicates with data of their own."""

import copy
import functools
import math
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from bayesdsl.errors import ModelError
from bayesdsl.graph.evaluate import Values
from bayesdsl.graph.node import Node
from bayesdsl.kernels.protocol import InOrder, States, of_chains, stacked
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.numerics.batching import usable_cores
from bayesdsl.planning.plan import Plan
from bayesdsl.program.rolling import Rolling
from bayesdsl.results.convergence import diverged_too_often
from bayesdsl.results.nested_rhat import are_many, start_count
from bayesdsl.results.records import Arrays, StepReport
from bayesdsl.sampling.devices.hardware import MOST_HOST_BYTES, Hardware
from bayesdsl.sampling.devices.runners import DrawBlock, Runner, Shards, Sweep, Threads, bytes_in, counters
from bayesdsl.sampling.options import bytes_in_words

_WATCHED_CHAINS = 128  # of one posterior
_CHAINS_A_CALL = 16
_REFIT_CHAINS_A_CALL = 32
_SECONDS_A_BLOCK = 0.25  # how soon Ctrl-C and the progress bar are heard


@dataclass(frozen=True)
class Setting:
    """What stays the same when the plan changes."""

    hardware: Hardware
    pool: Executor
    recorded: Mapping[str, Node]
    watched: Collection[str]
    count: int
    """The chains of each posterior."""
    most_replicates: int = 1
    longest_block: int = 4096
    """In draws, for which every call of the compiled sweep makes room."""
    runners: dict[str, Runner] = field(default_factory=dict)
    """By kind of plan, so that none is compiled twice."""


def with_loops_rolled(sweep: Sweep, rolling: Rolling) -> tuple[Sweep, Rolling]:
    """The sweep that is compiled, which records few arrays; and how those hold the quantities that were asked for."""
    recorded, records = rolling.recording(sweep.recorded, sweep.watched)
    symmetry = sweep.symmetry and replace(
        sweep.symmetry, renamings={rolling.vectors([name])[0]: each for name, each in sweep.symmetry.renamings.items()}
    )
    return Sweep(sweep.kernel, recorded, records.vectors(sweep.watched), symmetry), records


class Chains:
    """The random numbers of a sweep come from the chain's key and the sweep's number alone.

    So the draws do not depend on how the run is cut into blocks, or on the threads, devices and machines. With several
    replicates, the `count` chains of each follow one another, and share their tuning with no others.

    Values and draws come and go by the user's names, even where the kernels move a loop's sites as one vector.
    """

    _states: States

    def __init__(
        self,
        plan: Plan,
        setting: Setting,
        starts: Sequence[Values],
        keys: HostArray,
        pinned: Collection[str] = (),
        sweeps: int = 0,
    ) -> None:
        """There is a start for each chain, or each group of many. Kernels may move any that is not `pinned`."""
        self.setting, self.machines, self.count, self.keys = setting, setting.hardware.machines, setting.count, keys
        self.plan, self.sweeps = plan.for_many_chains() if are_many(self.count) else plan, sweeps
        self.kernel = InOrder(tuple(step.transition for step in self.plan.steps))
        self.sweep = Sweep(self.kernel, plan.reading(setting.recorded), setting.watched, plan.symmetry)
        self.rolled_sweep, self._records = with_loops_rolled(self.sweep, plan.rolling)
        starts, pinned = [plan.rolling.joined(values) for values in starts], plan.rolling.vectors(pinned)
        updates, states = self.kernel.init(starts)
        starts = [
            {name: moved.get(name, old) for name, old in values.items()} if moved.keys().isdisjoint(pinned) else values
            for values, moved in zip(starts, updates, strict=True)
        ]
        if plan.kind not in setting.runners:
            setting.runners[plan.kind] = self._compiled((starts[0], of_chains(states, 0), keys[0]))
        self._runner = copy.copy(setting.runners[plan.kind])
        by_start = {name: np.stack([values[name] for values in starts]) for name in starts[0]}
        self._runner.load_starts(by_start, self._own % len(starts), keys[self._own])
        self.states = of_chains(states, np.arange(len(keys)) % len(starts))
        self.landmarks: dict[int, DrawBlock] = {}
        self._sweeps_a_block = 4.0

    def _compiled(self, example: tuple[Values, States, HostArray]) -> Runner:
        setting, hardware = self.setting, self.setting.hardware
        chains = self.count * setting.most_replicates
        own = len(self.machines.share(chains))
        size = chains * bytes_in(example[1]) + own * bytes_in(example[0])
        if size > MOST_HOST_BYTES:
            raise ModelError(
                f"The state of {chains:,} chains would take {bytes_in_words(size)}, and the limit is "
                f"{MOST_HOST_BYTES // 2**30} GiB. Ask for fewer chains."
            )
        if hardware.devices:
            watched = math.ceil(min(self.count, _WATCHED_CHAINS) * setting.most_replicates / self.machines.count)
            return Shards(self.rolled_sweep, example, hardware.devices, own, watched, hardware.bytes_a_device)
        threads = functools.partial(Threads, self.rolled_sweep, example, setting.pool, setting.longest_block)
        if setting.most_replicates > 1:  # the last few replicates run longest, and must still use every core
            return threads(_REFIT_CHAINS_A_CALL, least_calls=2 * usable_cores())
        return threads(_CHAINS_A_CALL if are_many(self.count) else 1)

    @property
    def replicates(self) -> int:
        return len(self.keys) // self.count

    @property
    def _own(self) -> HostArray:
        return self.machines.share(len(self.keys))

    def _first(self, count: int) -> tuple[int, int]:
        """How many chains it takes to cover the first `count` of each replicate: of each machine, and of all."""
        in_all = min(count, self.count) * self.replicates
        return math.ceil(in_all / self.machines.count), in_all

    def _gathered(self, own: States, count: int) -> States:
        of_each, in_all = self._first(count)
        return self.machines.gathered(of_chains(own, slice(of_each)), in_all)

    @property
    def states(self) -> States:
        if self._states is None:
            self._states = self._gathered(self._runner.states(), self.count)
        return self._states

    @states.setter
    def states(self, states: States) -> None:
        self._states = states
        self._runner.load_states(states if self.machines.count == 1 else of_chains(states, self._own))

    def _states_by_replicate(self) -> list[States]:
        leaves, structure = jax.tree.flatten(self.states)
        firsts = range(0, len(self.keys), self.count)
        return [jax.tree.unflatten(structure, [leaf[k : k + self.count] for leaf in leaves]) for k in firsts]

    @property
    def work(self) -> float:
        """The counted arithmetic of one sweep of one chain, as it is now tuned."""
        return self.machines.agreed(float(self.kernel.work(self.states)))

    def adapt(self, *, reshape: bool) -> None:
        """End a window, by pooling the tuning within each replicate."""
        if jax.tree.leaves(self.states):
            self.states = stacked([self.kernel.adapt(each, reshape=reshape) for each in self._states_by_replicate()])

    def shorten_steps(self, among: HostArray | bool = True) -> HostArray:
        """Answer the divergences since `adapt` with more cautious tuning. Says in which replicates that was done."""
        states, is_shortened = self._states_by_replicate(), np.zeros(self.replicates, bool)
        for k in np.flatnonzero(np.broadcast_to(among, self.replicates)):
            if (cautious := self.kernel.after_divergences(states[k])) is not None:
                states[k], is_shortened[k] = cautious, True
        if is_shortened.any():
            self.states = stacked(states)
        return is_shortened

    def diverged_too_often(self, ess: float) -> HostArray:
        """By replicate, for draws that are worth this many effective ones."""
        if not self.have_diverged:
            return np.zeros(self.replicates, bool)
        reports = map(self._reports, self._states_by_replicate())
        return np.array([any(diverged_too_often(step, ess) for step in steps) for steps in reports])

    @property
    def have_diverged(self) -> bool:
        return any(step.divergences for step in self.reports())

    def reports(self) -> tuple[StepReport, ...]:
        return self._reports(self.states)

    def _reports(self, states: States) -> tuple[StepReport, ...]:
        return tuple(
            StepReport(step.sites, step.kernel, step.exact, step.reason, kind=step.kind, **step.transition.report(own))
            for step, own in zip(self.plan.unrolled_steps, states, strict=True)
        )

    @property
    def tuning(self) -> dict[str, HostArray]:
        """The states, each named by its place among them."""
        leaves = jax.tree.leaves_with_path(self.states)
        return {jax.tree_util.keystr(path, simple=True, separator="/"): np.asarray(leaf) for path, leaf in leaves}

    def take_tuning(self, saved: Arrays) -> bool:
        """Say whether these are states for its kernels, and take them if so."""
        own = self.tuning
        fits = own.keys() == saved.keys() and all(own[name].shape == saved[name].shape for name in own)
        if fits:
            leaves = [saved[name].astype(array.dtype) for name, array in own.items()]
            self.states = jax.tree.unflatten(jax.tree.structure(self.states), leaves)
        return fits

    def values(self, count: int | None = None) -> dict[str, HostArray]:
        """Every site, of all chains or of the first few of a fit."""
        count = count or self.count
        return self.plan.rolling.split(self._gathered(self._runner.values(self._first(count)[0]), count))

    def move_to(self, values: Arrays) -> None:
        self._runner.load_starts(self.plan.rolling.joined(values), self._own, self.keys[self._own])

    def bookmark(self) -> tuple[int, Any]:
        return self.sweeps, self._runner.place

    def return_to(self, bookmark: tuple[int, Any]) -> None:
        self.sweeps, self._runner.place = bookmark
        self._states = None

    def under(self, plan: Plan) -> "Chains":
        """The same chains from here on, with other kernels. Each group of many starts afresh from its first chain."""
        values = self.values(start_count(self.count))
        starts = [of_chains(values, k) for k in range(start_count(self.count))]
        chains = Chains(plan, self.setting, starts, self.keys, (), self.sweeps)
        if self.replicates > 1:
            chains.move_to(values)
        return chains

    def of_replicates(self, chosen: HostArray) -> "Chains":
        """A copy for some of them, which can run on by itself."""
        rows, some = np.repeat(chosen, self.count), copy.copy(self)
        some._runner, some.keys = copy.copy(self._runner), self.keys[rows]
        some.move_to(of_chains(self.values(), rows))
        some.states = of_chains(self.states, rows)
        return some

    @contextmanager
    def only(self, chosen: HostArray) -> Iterator["Chains"]:
        """The chains of some replicates, to be run while the others wait."""
        if chosen.all():
            yield self
            return
        yield (some := self.of_replicates(chosen))
        rows = np.repeat(chosen, self.count)
        order = np.argsort(np.r_[np.flatnonzero(rows), np.flatnonzero(~rows)])
        waiting = of_chains((self.values(), self.states), ~rows)
        values, self.states = of_chains(stacked([(some.values(), some.states), waiting]), order)
        self.move_to(values)
        self.sweeps = some.sweeps

    def by_replicate(self, draws: HostArray) -> HostArray:
        """From (chain, draw, ...) to (chain, draw, replicate, ...)."""
        return np.moveaxis(draws.reshape(self.replicates, len(draws) // self.replicates, *draws.shape[1:]), 0, 2)

    def run(self, done: int, sweeps: int, thin: int) -> Iterator[tuple[int, DrawBlock]]:
        """Run on from `done` sweeps after warm-up to `sweeps`, giving the sweeps and the draws of each block."""
        for count, rows in self._blocks(done, sweeps, thin, (), tuning=False):
            yield count, self._draws(slice(rows))

    def watch(
        self, done: int, sweeps: int, thin: int, *, tuning: bool, marks: Collection[int]
    ) -> Iterator[tuple[int, HostArray]]:
        """The same, giving only some scalars of some chains. Whole draws at the `marks` go into `landmarks`."""
        for count, rows in self._blocks(done, sweeps, thin, marks, tuning=tuning):
            if self.sweeps in marks:
                self.landmarks[self.sweeps] = self._draws(slice(rows - 1, rows))
            glimpse = self._runner.glimpse(self._first(_WATCHED_CHAINS)[0], slice(rows))
            yield count, self._gathered(glimpse, _WATCHED_CHAINS)

    def no_glimpse(self) -> HostArray:
        """What `watch` would give for no sweeps."""
        chains = self._first(_WATCHED_CHAINS)[1]
        empty = {name: np.zeros((chains, 0, *node.shape)) for name, node in self.rolled_sweep.recorded.items()}
        return np.asarray(self.rolled_sweep.glimpse(empty, np))

    def _draws(self, rows: slice) -> DrawBlock:
        draws = self._records.split(self._gathered(self._runner.draws(rows), self.count))
        return {name: draws[name] for name in self.sweep.recorded}

    def _blocks(
        self, done: int, sweeps: int, thin: int, stops: Collection[int], *, tuning: bool
    ) -> Iterator[tuple[int, int]]:
        """Run block by block, giving the number of sweeps and of stored draws in each."""
        # Refits report no sweeps, and Ctrl-C is also heard between the calls of a block.
        seconds = _SECONDS_A_BLOCK * math.ceil(self.replicates / _REFIT_CHAINS_A_CALL)
        while done < sweeps:
            count = min(sweeps - done, math.ceil(self._sweeps_a_block), self._runner.rows * thin - done % thin)
            count = min([count, *(stop - self.sweeps for stop in stops if stop > self.sweeps)])
            began, rows = time.perf_counter(), (done % thin + count) // thin
            self._runner.advance(counters(self.sweeps, done, count, thin, tuning))
            self._states, self.sweeps, done = None, self.sweeps + count, done + count
            affordable = self.machines.agreed(count * seconds / (time.perf_counter() - began))
            self._sweeps_a_block = min(16 * self._sweeps_a_block, affordable, 1e9)
            yield count, rows


def joined(blocks: Sequence[DrawBlock]) -> DrawBlock:
    """Blocks of draws, end to end."""
    if len(blocks) == 1:
        return blocks[0]
    return {name: np.concatenate([block[name] for block in blocks], axis=1) for name in blocks[0]}
