"""Running a job in a new process, so that no engine inherits another's caches, threads or settings."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.speed.jobs import Data, Job, Run

CHECKOUT = Path(__file__).resolve().parents[2]
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"), "1")
SETTINGS = _ONE_THREAD | {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}


class NoAnswer(Exception):
    """The engine failed, or ran out of time."""


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [0]


def launch(job: Job, data: Data, core: int, time_limit: float | None = None) -> Run:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job.json").write_text(json.dumps(dataclasses.asdict(job)))
        np.savez(folder / "data.npz", **data)
        command = [sys.executable, "-m", "benchmarks.speed.worker", name, str(core)]
        try:
            subprocess.run(
                command, cwd=CHECKOUT, env=os.environ | SETTINGS, timeout=time_limit, capture_output=True, check=True
            )
        except subprocess.TimeoutExpired:
            raise NoAnswer(f"over {time_limit:g} s") from None
        except subprocess.CalledProcessError as error:
            if job.cpu_limit and error.returncode == -signal.SIGXCPU:
                raise NoAnswer(f"over {job.cpu_limit} s") from None
            print(error.stderr.decode(errors="replace"), file=sys.stderr)
            raise NoAnswer(f"failed with status {error.returncode}") from None
        with np.load(folder / "draws.npz") as draws:
            return Run(dict(draws), **json.loads((folder / "run.json").read_text()))
