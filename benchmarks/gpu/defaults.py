"""Whether `device="auto"` chooses well: default calls on each device, one at a time, each in a new process."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks.gpu import large
from benchmarks.gpu.launch import Worker
from benchmarks.gpu.schedule import share
from benchmarks.gpu.settings import Settings
from benchmarks.gpu.tasks import Task
from benchmarks.speed.cases import CASES, OURS
from benchmarks.speed.data import suite
from benchmarks.speed.jobs import Data
from benchmarks.speed.launch import NoAnswer
from benchmarks.speed.models import textbook

DEVICES = ("auto", "cpu", "gpu")
_LARGE_WEIGHT, _LARGE_CPU_WEIGHT = 3, 9
_REHEARSAL_ROWS = 200


@dataclass(frozen=True)
class Subject:
    function: Callable
    make_data: Callable[..., Data]
    rows: int | None = None
    """Of a large one."""
    stored: tuple[str, ...] | None = None

    def worker(self, device: str, settings: Settings) -> Worker:
        size = [] if self.rows is None else [_REHEARSAL_ROWS if settings.rehearsal else self.rows]
        data, model = (
            self.make_data(np.random.default_rng(0), *size),
            f"{self.function.__module__}:{self.function.__name__}",
        )
        task = Task(OURS, model, None, stored=self.stored, seed=settings.seed, device=device)
        return Worker(task, data, settings.cores, settings.deadline, settings.rehearsal)

    def weight(self, device: str) -> int:
        return 1 if self.rows is None else _LARGE_CPU_WEIGHT if device == "cpu" else _LARGE_WEIGHT


SUBJECTS = {
    "pumps": Subject(textbook.pumps, suite.pumps),
    "radon": Subject(textbook.radon, suite.radon),
    "counts": Subject(large.counts, large.counts_data, 100_000),
    "logistic": Subject(large.logistic, large.logistic_data, 1_000_000),
    "glmm": Subject(large.glmm, large.glmm_data, 200_000),
    "items": Subject(large.items, large.items_data, 2000),
    "process": Subject(large.process, large.process_data, 600),
    "multinomial": Subject(large.multinomial, large.multinomial_data, 20_000),
    "mixture": Subject(textbook.mixture, suite.mixture, 300_000, CASES["mixture"].stored),
}


@dataclass(frozen=True)
class Call:
    device: str
    chains: int
    seconds: float
    problems: int


Calls = dict[str, dict[str, Call | str]]
"""By model and by the device asked for: the call, or why it gave no answer."""


def time_default_calls(names: list[str], settings: Settings) -> Calls:
    plan = [(name, device) for name in names for device in DEVICES]
    weights = [SUBJECTS[name].weight(device) for name, device in plan]
    calls: Calls = {name: {} for name in names}
    for at, (name, device) in enumerate(plan):
        # Most calls need far less than a share, so one that needs more may borrow.
        seconds = min(2 * share(settings.seconds_left, weights[at:]), settings.seconds_left)
        try:
            call = _call(SUBJECTS[name], settings.device if device == "gpu" else device, seconds, settings)
        except NoAnswer as reason:
            call = str(reason)
        calls[name][device] = call
        print(f"{name:<13}{device:<6}{call}", file=sys.stderr)
    return calls


def _call(subject: Subject, device: str, seconds: float, settings: Settings) -> Call:
    """The process's imports do not count against the `seconds`."""
    if seconds <= 0:
        raise NoAnswer("not run, for want of time")
    with subject.worker(device, settings) as worker:
        worker.await_ready(settings.deadline)
        worker.take_turn(seconds)
        answer = worker.answer(settings.deadline)
    return Call(answer["device"].partition(" ")[0], answer["chains"], answer["seconds"]["wall"], len(answer["notes"]))
