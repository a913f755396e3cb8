"""The hardware and the number of chains that should finish first.

The times are estimates from counted operations, never from the clock, so the same call makes the same choice.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bayesdsl import thresholds
from bayesdsl.graph.evaluate import Values
from bayesdsl.graph.gpu import Footprint, footprint
from bayesdsl.kernels.protocol import States, of_chains
from bayesdsl.numerics.batching import usable_cores
from bayesdsl.results.nested_rhat import start_count
from bayesdsl.sampling.devices.hardware import MOST_HOST_BYTES, Hardware
from bayesdsl.sampling.devices.runners import Sweep, bytes_in, counters, shaped_like
from bayesdsl.sampling.options import MOST_STORED_BYTES, Request

_FEW_CHAINS = 4
_GPU_CHAINS = [4 * 2**k for k in range(13)]
_SWEEPS_TO_SETTLE = 16  # for each sweep that an effective draw takes

_USUAL_WARMUP = 500
_LEAST_GPU_SECONDS = 2.0  # of tracing and compiling
_SWEEPS_A_CLIMB, _SECONDS_A_CLIMB_ON_A_GPU = 100, 0.6  # from each start to the mode, and in tuning its group of chains
_HOST_WORK_A_SECOND = 3e8  # NumPy, which finds the starts
_SECONDS_A_JUDGED_NUMBER = 1e-7
_SECONDS_A_TUNING_BYTE = 2e-8  # in the trips to the host between the windows of warm-up


@dataclass(frozen=True)
class Placement:
    hardware: Hardware
    chains: int


def is_open(candidates: Sequence[Hardware], request: Request, work: float, sweeps_a_draw: float) -> bool:
    """Whether there is anything to choose. A CPU may be done before a sweep has even been traced for a GPU."""
    if len(candidates) == 1:
        return len(_chain_counts(candidates[0], request)) > 1
    on_a_cpu = plain_placement(candidates[0], request)
    sweeps = request.first_warmup(on_a_cpu.chains, _USUAL_WARMUP) + _sweeps(on_a_cpu.chains, request, sweeps_a_draw)
    return on_a_cpu.hardware.machines.agreed(bool(sweeps * _seconds_on_a_cpu(on_a_cpu, work) > _LEAST_GPU_SECONDS))


def _sweeps(chains: int, request: Request, sweeps_a_draw: float) -> float:
    """Of each chain, after warm-up."""
    return float(
        max(request.first_draws(chains) * request.thin, request.sampling_sweeps(chains, sweeps_a_draw) / chains)
    )


def _seconds_on_a_cpu(placement: Placement, work: float) -> float:
    """Of a sweep of all chains."""
    chains = math.ceil(placement.chains / placement.hardware.units)
    return math.ceil(chains / usable_cores()) * work / thresholds.CORE_WORK_A_SECOND


def plain_placement(hardware: Hardware, request: Request) -> Placement:
    return Placement(hardware, _chain_counts(hardware, request)[0])


def _chain_counts(hardware: Hardware, request: Request) -> list[int]:
    if request.chains is not None:
        return [request.chains]
    if hardware.is_gpu and request.draws is None:
        return [count * hardware.units for count in _GPU_CHAINS]
    return [
        _FEW_CHAINS * hardware.machines.count if hardware.is_gpu or not hardware.devices else _spread(hardware.units)
    ]


def _spread(units: int) -> int:
    return math.ceil(_FEW_CHAINS / units) * units


@dataclass(frozen=True)
class Costs:
    """Of one chain under one plan."""

    work: float
    footprint: Footprint
    value_bytes: int
    state_bytes: int
    bytes_a_draw: int
    tuning_sweeps: int

    @classmethod
    def of(cls, sweep: Sweep, values: Values, states: States) -> "Costs":
        state = of_chains(states, 0)
        chain = shaped_like((values, state, np.uint64(0)), 1)
        traced = footprint(functools.partial(sweep.block, 1), *chain, counters())
        kernel = sweep.kernel
        return cls(kernel.work(states), traced, bytes_in(values), bytes_in(state), sweep.bytes_a_draw, kernel.warmup)

    def quickest(self, candidates: Sequence[Hardware], request: Request, sweeps_a_draw: float) -> Placement:
        """Of those that fit in memory. If none does, the first, which is then refused with its size."""
        placements = [Placement(each, count) for each in candidates for count in _chain_counts(each, request)]
        seconds = [self.seconds(each, request, sweeps_a_draw) for each in placements]
        return placements[candidates[0].machines.agreed(int(np.argmin(seconds)))]

    def seconds(self, placement: Placement, request: Request, sweeps_a_draw: float, *, is_warm: bool = False) -> float:
        """For the whole fit, or what is left of it after warm-up. Infinite if it would not fit in memory."""
        hardware, chains = placement.hardware, placement.chains
        draws = _sweeps(chains, request, sweeps_a_draw) / request.thin
        if not (is_warm or self._fits(placement, request.first_draws(chains))):
            return math.inf
        judging = chains * draws * self.bytes_a_draw / 8 * _SECONDS_A_JUDGED_NUMBER
        sampling = draws * request.thin * self._seconds_a_sweep(placement) + judging
        if is_warm:
            return sampling
        warmup = request.first_warmup(chains, self.tuning_sweeps)
        if request.warmup is None:
            warmup = max(warmup, int(min(_SWEEPS_TO_SETTLE * sweeps_a_draw, request.longest_warmup)))
        climb = min(_SWEEPS_A_CLIMB * self.work / thresholds.CORE_WORK_A_SECOND, _SECONDS_A_CLIMB_ON_A_GPU)
        starting = start_count(chains) * (self.work / _HOST_WORK_A_SECOND + climb)
        on_host = starting + chains * self.state_bytes * _SECONDS_A_TUNING_BYTE
        compiling = self.footprint.seconds_to_compile
        return hardware.is_gpu * compiling + on_host + warmup * self._seconds_a_sweep(placement) + sampling

    def _seconds_a_sweep(self, placement: Placement) -> float:
        hardware, chains = placement.hardware, math.ceil(placement.chains / placement.hardware.units)
        if not hardware.is_gpu:
            return _seconds_on_a_cpu(placement, self.work)
        return self.footprint.seconds(chains * self.work, hardware.devices[0])

    def _fits(self, placement: Placement, draws: int) -> bool:
        hardware, chains = placement.hardware, placement.chains
        carried = self.value_bytes + self.state_bytes
        on_a_device = math.ceil(chains / hardware.units) * (3 * carried + self.bytes_a_draw + self.footprint.bytes)
        return (
            chains * draws * self.bytes_a_draw <= MOST_STORED_BYTES
            and chains * carried <= MOST_HOST_BYTES
            and (not hardware.is_gpu or 2 * on_a_device <= hardware.bytes_a_device)
        )
