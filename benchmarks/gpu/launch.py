"""Starting workers, giving each its turn, and stopping them. No wait here is without an end."""

import dataclasses
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np

from benchmarks.gpu.tasks import ANSWER, OFF_DEVICE, READY, Task
from benchmarks.speed.jobs import Data
from benchmarks.speed.launch import CHECKOUT, NoAnswer

_POLL = 0.02
_TO_DIE = 3.0  # seconds for the driver to take back the device from a killed process
_SHARED_DEVICE = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
_NAME_THE_CARD = "import jax; print(jax.devices('gpu')[0].device_kind)"


def find_card(seconds: float) -> str:
    """The name of the GPU. Another process asks, so that this one never holds the device."""
    command = [sys.executable, "-c", _NAME_THE_CARD]
    try:
        asked = subprocess.run(
            command, env=os.environ | _SHARED_DEVICE, timeout=seconds, capture_output=True, text=True
        )
    except subprocess.TimeoutExpired:
        raise NoAnswer(f"JAX did not answer within {seconds:.0f} s") from None
    if asked.returncode:
        raise NoAnswer(asked.stderr.strip().rpartition("\n")[2])
    return asked.stdout.strip().rpartition("\n")[2]


class Worker:
    """One task in a new process, which starts compiling at once. Deadlines are readings of `time.monotonic`."""

    def __init__(self, task: Task, data: Data, cores: list[int], deadline: float, rehearsal: bool) -> None:
        self.task, self._deadline = task, deadline
        self._temporary = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._folder = folder = Path(self._temporary.name)
        self._stopped_for: str | None = None
        (folder / "task.json").write_text(json.dumps(dataclasses.asdict(task)))
        np.savez(folder / "data.npz", **data)
        settings = _SHARED_DEVICE | {"BAYESDSL_CACHE": str(folder / "cache")}  # as a user first meets it
        if rehearsal:
            settings["JAX_PLATFORMS"] = "cpu"
        lifetime = max(1, math.ceil(deadline - time.monotonic() + _TO_DIE))
        command = [sys.executable, "-m", "benchmarks.gpu.worker", str(folder), json.dumps(cores), str(lifetime)]
        with (folder / "log").open("wb") as log:
            self._process = subprocess.Popen(
                command,
                cwd=CHECKOUT,
                env=os.environ | settings,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop("not run")
        self._process.stdin.close()
        self._temporary.cleanup()

    def await_ready(self, deadline: float) -> None:
        self._await(READY, deadline, "timed out while compiling")

    def take_turn(self, seconds: float) -> float:
        """Let it have the device for at most this long. Gives the seconds that it took."""
        start = time.monotonic()
        with suppress(BrokenPipeError):  # it has failed already, and its answer says why
            self._process.stdin.write(f"{seconds}\n".encode())
        self._await(OFF_DEVICE, start + seconds, f"timed out after {seconds:.0f} s")
        return time.monotonic() - start

    def answer(self, deadline: float) -> dict[str, Any]:
        self._await(ANSWER, deadline, "timed out while its draws were measured")
        if (self._folder / ANSWER).exists():
            answer = json.loads((self._folder / ANSWER).read_text())
        else:
            answer = {"failure": self._stopped_for or f"failed with status {self._process.returncode}"}
        if "failure" not in answer:
            return answer
        if answer["failure"].startswith("failed"):
            print((self._folder / "log").read_text(errors="replace")[-2000:], file=sys.stderr)
        raise NoAnswer(answer["failure"])

    def _await(self, sign: str, deadline: float, otherwise: str) -> None:
        while not (self._folder / sign).exists() and self._process.poll() is None and not self._stopped_for:
            if time.monotonic() >= min(deadline, self._deadline):
                self._stop(otherwise)
            else:
                time.sleep(_POLL)

    def _stop(self, reason: str) -> None:
        self._stopped_for = self._stopped_for or reason
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, min(_TO_DIE, self._deadline + _TO_DIE - time.monotonic())))
