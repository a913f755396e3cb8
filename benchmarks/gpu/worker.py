"""The process in which one task runs. It compiles, waits for its turn, and leaves its answer in a folder."""

import importlib
import json
import os
import signal
import sys
import traceback
import warnings
from pathlib import Path
from typing import Any

from benchmarks.gpu.tasks import ANSWER, OFF_DEVICE, READY, Batch, Task
from benchmarks.speed.worker import read_data

_SIGNS_OF_NO_MEMORY = ("RESOURCE_EXHAUSTED", "OUT_OF_MEMORY", "out of memory", "GiB")


def work(folder: Path, cores: list[int], lifetime: int) -> None:
    signal.alarm(lifetime)  # ends this process even if the harness itself is killed
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores)
    warnings.simplefilter("ignore")
    try:
        answer = _answer(Task(**json.loads((folder / "task.json").read_text())), folder)
    except Exception as error:
        traceback.print_exc()
        answer = {"failure": describe(error)}
    (folder / "draft.json").write_text(json.dumps(answer))
    (folder / "draft.json").rename(folder / ANSWER)


def describe(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return f"timed out {error}"
    if isinstance(error, MemoryError) or any(sign in str(error) for sign in _SIGNS_OF_NO_MEMORY):
        return "out of memory"
    return f"failed: {type(error).__name__}: {' '.join(str(error).split())[:120]}"


def _answer(task: Task, folder: Path) -> dict[str, Any]:
    timed = importlib.import_module(f"benchmarks.gpu.engines.{task.engine}").prepare(task, read_data(folder))
    (folder / READY).touch()
    batch = timed(float(input()))
    (folder / OFF_DEVICE).touch()
    if task.device != "auto" and not batch.device.startswith(task.device):
        raise RuntimeError(f"it ran on {batch.device}, and not on the {task.device}")
    answer = {"seconds": batch.seconds, "notes": batch.notes, "device": batch.device, "chains": batch.chains}
    return answer | _measured(batch, task) if batch.draws else answer


def _measured(batch: Batch, task: Task) -> dict[str, Any]:
    """The draws take gigabytes, so only their summary goes back."""
    from benchmarks.gpu.measures import FEWEST_DRAWS, summarise

    length = next(iter(batch.draws.values())).shape[1]
    if length < FEWEST_DRAWS:
        raise TimeoutError(f"after {length} draws")
    if any(values.dtype.kind == "f" and values.dtype != "float64" for values in batch.draws.values()):
        raise RuntimeError("the draws are not in float64")
    return {"draws": length, "summary": summarise(batch.draws, task.ordered_by).to_dict()}


if __name__ == "__main__":
    work(Path(sys.argv[1]), json.loads(sys.argv[2]), int(sys.argv[3]))
