"""The run itself, in rounds of one rung for each engine and workload.

All workers of a round compile side by side. Only when none is compiling do they take turns on the device.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pandas as pd

from benchmarks.gpu.launch import Worker
from benchmarks.gpu.measures import summarise
from benchmarks.gpu.schedule import Turn, affordable, expected_seconds, next_rung, share
from benchmarks.gpu.settings import Settings
from benchmarks.gpu.standings import Attempt, Standing
from benchmarks.gpu.workloads import ENGINES, Workload
from benchmarks.speed.launch import NoAnswer, launch

_CORES_TO_OVERLAP = 4  # with fewer, the runs on one core would be slowed by the others, so they come first
_ONE_CORE_SHARE = 0.3  # of the time, when they do
_LARGE_WEIGHT = 6  # of the million rows among the runs on one core
_COMPILING_SHARE = 0.3  # of the time left, at the most, in the first round
_MEASURING_SHARE = 0.02  # of the whole, kept for measuring the last draws of a round


class Contest:
    """`standings` holds whatever has been found so far, however `run` ends."""

    def __init__(self, workloads: list[Workload], settings: Settings) -> None:
        self._settings = settings
        self._workloads = {each.name: each for each in workloads}
        found = {each.name: each.data(settings.folder) for each in workloads}
        self._data = {name: data for name, (data, _) in found.items()}
        self.standings = {name: Standing(name, source) for name, (_, source) in found.items()}
        self._overlaps = len(settings.cores) >= _CORES_TO_OVERLAP
        self._measuring = _MEASURING_SHARE * settings.seconds_left
        self._compiling = 0.0

    def run(self) -> None:
        settings = self._settings
        if not self._overlaps:
            self._run_on_one_core(time.monotonic() + _ONE_CORE_SHARE * settings.seconds_left)
        with ThreadPoolExecutor(1) as beside:
            with ExitStack() as stack:
                workers = self._compile(self._first_turns(), _COMPILING_SHARE * settings.seconds_left, stack)
                # Not sooner, since compiling on all the other cores would slow this one, and flatter the GPU.
                one_core = beside.submit(self._run_on_one_core, settings.deadline) if self._overlaps else None
                self._take_turns(workers)
            while turns := self._further_turns():
                with ExitStack() as stack:
                    spare = settings.seconds_left - sum(turn.weight for turn in turns) / 2
                    self._take_turns(self._compile(turns, min(spare, 2 * self._compiling), stack))
            if one_core:
                one_core.result()

    def _first_turns(self) -> list[Turn]:
        turns = [
            Turn(name, engine, next_rung(workload.ladder(engine), []), workload.weight(engine))
            for engine in ENGINES
            for name, workload in self._workloads.items()
        ]
        return sorted(turns, key=lambda turn: turn.weight)  # so that spare time passes to those that need most

    def _further_turns(self) -> list[Turn]:
        unanswered, others = [], []
        for name, standing in self.standings.items():
            for engine, tried in standing.attempts.items():
                if chains := next_rung(self._workloads[name].ladder(engine), tried):
                    turn = Turn(name, engine, chains, expected_seconds(tried))
                    (unanswered if all(each.flaw for each in tried) else others).append(turn)
        return affordable(unanswered, others, self._settings.seconds_left - self._compiling - self._measuring)

    def _compile(self, turns: list[Turn], seconds: float, stack: ExitStack) -> dict[Turn, Worker]:
        settings, start, workers = self._settings, time.monotonic(), {}
        cores = settings.cores[:-1] if self._overlaps else settings.cores
        for turn in turns:
            task = self._workloads[turn.workload].task(turn.engine, turn.chains, settings.device, settings.seed)
            worker = Worker(task, self._data[turn.workload], cores, settings.deadline, settings.rehearsal)
            workers[turn] = stack.enter_context(worker)
        for worker in workers.values():
            worker.await_ready(start + seconds)
        self._compiling = max(self._compiling, time.monotonic() - start)
        print(f"Compiled {len(turns)} runs in {time.monotonic() - start:.0f} s.", file=sys.stderr)
        return workers

    def _take_turns(self, workers: dict[Turn, Worker]) -> None:
        turns, held = list(workers), {}
        for at, turn in enumerate(turns):
            seconds = share(self._settings.seconds_left - self._measuring, [each.weight for each in turns[at:]])
            held[turn] = workers[turn].take_turn(seconds)
            _tell(turn.workload, turn.engine, f"{turn.chains:,} chains had {held[turn]:.1f} of {seconds:.0f} s")
        # Each worker measures its own draws on the host, while the next has the device.
        deadline = time.monotonic() + 3 * self._measuring
        for turn, worker in workers.items():
            attempt = _attempt(worker, held[turn], deadline)
            self.standings[turn.workload].attempts[turn.engine].append(attempt)
            _tell(turn.workload, turn.engine, _outcome(attempt))

    def _run_on_one_core(self, deadline: float) -> None:
        workloads = list(self._workloads.values())
        weights = [_LARGE_WEIGHT if each.rows and not each.is_tiny else 1 for each in workloads]
        for at, workload in enumerate(workloads):
            job, seconds = workload.on_one_core(self._settings.seed), share(deadline - time.monotonic(), weights[at:])
            try:
                run = launch(job, self._data[workload.name], self._settings.cores[-1], round(seconds, 1))
            except NoAnswer as reason:
                attempt = Attempt(1, failure=str(reason))
            else:
                summary = summarise({name: each[None] for name, each in run.draws.items()}, workload.case.ordered_by)
                attempt = Attempt.measured(1, 0.0, job.draws, run.seconds, run.notes, summary)
            self.standings[workload.name].one_core = attempt
            _tell(workload.name, "one core", _outcome(attempt))


def _attempt(worker: Worker, held: float, deadline: float) -> Attempt:
    try:
        answer = worker.answer(deadline)
    except NoAnswer as reason:
        return Attempt(worker.task.chains, held, failure=str(reason))
    summary = pd.DataFrame(answer["summary"])
    return Attempt.measured(answer["chains"], held, answer["draws"], answer["seconds"], answer["notes"], summary)


def _outcome(attempt: Attempt) -> str:
    return attempt.flaw or f"{attempt.speed.rate:,.0f} a second"


def _tell(workload: str, label: str, outcome: str) -> None:
    print(f"{workload:<11}{label:<10}{outcome}", file=sys.stderr, flush=True)
