"""The chains of a fit under one plan, wherever they run."""

import math
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from bayesdsl.errors import ModelError
from bayesdsl.graph.evaluate import Values
from bayesdsl.graph.node import Node
from bayesdsl.kernels.protocol import InOrder, States, of_chains
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.planning.plan import Plan
from bayesdsl.results.nested_rhat import are_many, start_count
from bayesdsl.results.records import Arrays, StepReport
from bayesdsl.sampling.devices.hardware import MOST_HOST_BYTES, Hardware
from bayesdsl.sampling.devices.runners import DrawBlock, Runner, Shards, Sweep, Threads, bytes_in, counters
from bayesdsl.sampling.options import bytes_in_words

WATCHED_CHAINS = 128
_CHAINS_A_CALL = 16
_SECONDS_A_BLOCK = 0.25  # how soon Ctrl-C and the progress bar are heard


@dataclass(frozen=True)
class Setting:
    """What stays the same when the plan changes."""

    hardware: Hardware
    pool: Executor
    keys: HostArray
    recorded: Mapping[str, Node]
    watched: Collection[str]


class Chains:
    """The random numbers of a sweep come from the chain's key and the sweep's number alone.

    So the draws do not depend on how the run is cut into blocks, or on the threads, devices and machines.
    """

    _states: States

    def __init__(
        self, plan: Plan, setting: Setting, starts: Sequence[Values], pinned: frozenset[str], sweeps: int = 0
    ) -> None:
        """There is a start for each chain, or each group of many. Kernels may move any that is not `pinned`."""
        self.setting, self.machines, self.count = setting, setting.hardware.machines, len(setting.keys)
        self.plan, self.sweeps = plan.for_many_chains() if are_many(self.count) else plan, sweeps
        self.kernel = InOrder(tuple(step.transition for step in self.plan.steps))
        self.sweep = Sweep(self.kernel, setting.recorded, setting.watched)
        updates, states = self.kernel.init(starts)
        self.starts = [
            {**values, **({} if pinned & set(moved) else moved)} for values, moved in zip(starts, updates, strict=True)
        ]
        self._own = self.machines.share(self.count)
        self._runner = self._make_runner(states)
        by_start = {name: np.stack([values[name] for values in self.starts]) for name in starts[0]}
        self._runner.load_starts(by_start, self._own % len(starts), setting.keys[self._own])
        self.states = of_chains(states, np.arange(self.count) % len(starts))
        self.landmarks: dict[int, DrawBlock] = {}
        self._sweeps_a_block = 4.0

    def _make_runner(self, states: States) -> Runner:
        hardware, own = self.setting.hardware, len(self._own)
        example = (self.starts[0], of_chains(states, 0), self.setting.keys[0])
        size = self.count * bytes_in(example[1]) + own * bytes_in(example[0])
        if size > MOST_HOST_BYTES:
            raise ModelError(
                f"The state of {self.count:,} chains would take {bytes_in_words(size)}, and the limit is "
                f"{MOST_HOST_BYTES // 2**30} GiB. Ask for fewer chains."
            )
        if hardware.devices:
            return Shards(
                self.sweep, example, hardware.devices, own, self._own_of(WATCHED_CHAINS), hardware.bytes_a_device
            )
        return Threads(self.sweep, example, _CHAINS_A_CALL if are_many(self.count) else 1, self.setting.pool)

    def _own_of(self, first: int) -> int:
        """How many chains of each machine it takes to cover the first of all."""
        return math.ceil(min(first, self.count) / self.machines.count)

    def _gathered(self, own: States, first: int) -> States:
        return self.machines.gathered(of_chains(own, slice(self._own_of(first))), min(first, self.count))

    @property
    def states(self) -> States:
        if self._states is None:
            self._states = self._gathered(self._runner.states(), self.count)
        return self._states

    @states.setter
    def states(self, states: States) -> None:
        self._states = states
        self._runner.load_states(states if self.machines.count == 1 else of_chains(states, self._own))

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

    def values(self, count: int) -> dict[str, HostArray]:
        """Every site of the first chains."""
        return dict(self._gathered(self._runner.values(self._own_of(count)), count))

    def move_to(self, values: Arrays) -> None:
        self._runner.load_starts(values, self._own, self.setting.keys[self._own])

    def bookmark(self) -> tuple[int, Any]:
        return self.sweeps, self._runner.place

    def return_to(self, bookmark: tuple[int, Any]) -> None:
        self.sweeps, self._runner.place = bookmark
        self._states = None

    def under(self, plan: Plan) -> "Chains":
        """The same chains from here on, with other kernels. Each group of many starts afresh from its first chain."""
        count = start_count(self.count)
        values = self.values(count)
        return Chains(plan, self.setting, [of_chains(values, k) for k in range(count)], frozenset(), self.sweeps)

    def run(self, done: int, sweeps: int, thin: int) -> Iterator[tuple[int, DrawBlock]]:
        """Run on from `done` sweeps after warm-up to `sweeps`, giving the sweeps and the draws of each block."""
        for count in self._blocks(done, sweeps, thin, (), tuning=False):
            yield count, self._draws(slice((done % thin + count) // thin))
            done += count

    def watch(self, sweeps: int, *, tuning: bool, marks: Collection[int]) -> Iterator[tuple[int, HostArray]]:
        """The same, giving only some scalars of some chains. Whole draws at the `marks` go into `landmarks`."""
        for count in self._blocks(0, sweeps, 1, marks, tuning=tuning):
            if self.sweeps in marks:
                self.landmarks[self.sweeps] = self._draws(slice(count - 1, count))
            glimpse = self._runner.glimpse(self._own_of(WATCHED_CHAINS), slice(count))
            yield count, self._gathered(glimpse, WATCHED_CHAINS)

    def _draws(self, rows: slice) -> DrawBlock:
        draws = self._gathered(self._runner.draws(rows), self.count)
        return {name: draws[name] for name in self.sweep.recorded}

    def _blocks(self, done: int, sweeps: int, thin: int, stops: Collection[int], *, tuning: bool) -> Iterator[int]:
        while done < sweeps:
            count = min(sweeps - done, math.ceil(self._sweeps_a_block), self._runner.rows * thin - done % thin)
            count = min([count, *(stop - self.sweeps for stop in stops if stop > self.sweeps)])
            began = time.perf_counter()
            self._runner.advance(counters(self.sweeps, done, count, thin, tuning))
            self._states, self.sweeps, done = None, self.sweeps + count, done + count
            affordable = self.machines.agreed(count * _SECONDS_A_BLOCK / (time.perf_counter() - began))
            self._sweeps_a_block = min(16 * self._sweeps_a_block, affordable, 1e9)
            yield count

    def reports(self) -> tuple[StepReport, ...]:
        return tuple(
            StepReport(
                step.sites, step.kernel, step.exact, step.reason, kind=step.kind, **step.transition.report(states)
            )
            for step, states in zip(self.plan.steps, self.states, strict=True)
        )


def joined(blocks: Sequence[DrawBlock]) -> DrawBlock:
    return (
        blocks[0]
        if len(blocks) == 1
        else {name: np.concatenate([block[name] for block in blocks], axis=1) for name in blocks[0]}
    )
