"""The process in which one job runs. It finds the job and its data in a folder, and leaves its answer there."""

import importlib
import json
import os
import sys
from pathlib import Path

from benchmarks.speed.jobs import Data, Job


def work(folder: Path, core: int) -> None:
    # Pinning comes before these imports, so that their thread pools see one core and stay on it.
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {core})
    import numpy as np

    job = Job(**json.loads((folder / "job.json").read_text()))
    if job.cpu_limit:
        _limit_cpu(job.cpu_limit)
    engine = importlib.import_module(f"benchmarks.speed.engines.{job.engine}")
    run = engine.run(job, read_data(folder))
    answer = {"seconds": run.seconds, "notes": run.notes, "peak_bytes": _peak_bytes()}
    np.savez(folder / "draws.npz", **run.draws)
    (folder / "run.json").write_text(json.dumps(answer))


def read_data(folder: Path) -> Data:
    import numpy as np

    with np.load(folder / "data.npz") as arrays:
        return {name: array if array.ndim else array.item() for name, array in arrays.items()}


def _limit_cpu(seconds: int) -> None:
    """The programs that this process starts inherit the limit."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 5))


def _peak_bytes() -> int | None:
    # getrusage would not do: on Linux its peak starts from that of the parent process.
    status = Path("/proc/self/status")
    for line in status.read_text().splitlines() if status.exists() else []:
        if line.startswith("VmHWM:"):
            return 1024 * int(line.split()[1])
    return None


if __name__ == "__main__":
    work(Path(sys.argv[1]), int(sys.argv[2]))
