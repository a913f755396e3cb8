"""Whether `device="auto"` chooses well: default calls on each device, one at a time, each in a new process."""

import sys
import time
from dataclasses import dataclass

from benchmarks.gpu.launch import Worker
from benchmarks.gpu.schedule import share
from benchmarks.gpu.settings import Settings
from benchmarks.gpu.workloads import Workload
from benchmarks.speed.launch import NoAnswer

DEVICES = ("auto", "cpu", "gpu")
_LARGE_WEIGHT = 3


@dataclass(frozen=True)
class Call:
    device: str
    chains: int
    seconds: float
    problems: int


Calls = dict[str, dict[str, Call | str]]
"""By workload and by the device asked for: the call, or why it gave no answer."""


def time_default_calls(workloads: list[Workload], settings: Settings) -> Calls:
    plan = [(workload, device) for workload in workloads for device in DEVICES]
    weights = [_LARGE_WEIGHT if workload.rows else 1 for workload, _ in plan]
    calls: Calls = {workload.name: {} for workload in workloads}
    for at, (workload, device) in enumerate(plan):
        # Most calls need far less than a share, so one that needs more may borrow.
        seconds = min(2 * share(settings.seconds_left, weights[at:]), settings.seconds_left)
        try:
            call = _call(workload, settings.device if device == "gpu" else device, seconds, settings)
        except NoAnswer as reason:
            call = str(reason)
        calls[workload.name][device] = call
        print(f"{workload.name:<11}{device:<6}{call}", file=sys.stderr)
    return calls


def _call(workload: Workload, device: str, seconds: float, settings: Settings) -> Call:
    if seconds <= 0:
        raise NoAnswer("not run, for want of time")
    deadline = time.monotonic() + seconds
    task, (data, _) = workload.default_call(device, settings.seed), workload.data(settings.folder)
    with Worker(task, data, settings.cores, settings.deadline, settings.rehearsal) as worker:
        worker.await_ready(deadline)
        worker.take_turn(deadline - time.monotonic())
        answer = worker.answer(settings.deadline)
    return Call(answer["device"], answer["chains"], answer["seconds"]["wall"], len(answer["notes"]))
