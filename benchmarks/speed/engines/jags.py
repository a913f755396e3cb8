"""JAGS, through its own terminal, with the samplers that it chooses itself."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.speed.jobs import Data, Job, Run
from benchmarks.speed.models import for_jags
from benchmarks.speed.r_dump import dump

_FAILURE = re.compile("error|failure|can't|unable", re.IGNORECASE)


def version() -> str:
    return re.search(r"JAGS (\S+)", subprocess.check_output(["jags"], input="exit\n", text=True))[1]


def run(job: Job, data: Data) -> Run:
    program = job.find(for_jags)
    given = data | program.recoded(data)
    shapes = {f"dim.{name}": np.shape(value) for name, value in given.items() if np.ndim(value)}
    stream = f'".RNG.name" <- "base::Mersenne-Twister"\n".RNG.seed" <- {job.seed + 1}\n'
    with tempfile.TemporaryDirectory() as name, _terminal(folder := Path(name).resolve()) as timed:
        (folder / "model.bug").write_text(program.code)
        (folder / "data.R").write_text(dump(given | shapes))
        (folder / "starts.R").write_text(dump(program.starts(data)) + stream)
        timed(*(f"load {module}" for module in program.modules), "data in data.R")
        seconds = {"compile": timed("model in model.bug", "compile", "parameters in starts.R", "initialize")}
        # The samplers adapt in the first half of the first update.
        seconds["warmup"] = timed(f"update {job.warmup}")
        timed(*(f"monitor {site}" for site in job.stored or program.stored))
        seconds["sample"] = timed(f"update {job.draws_after(seconds['warmup'])}")
        timed("coda *")
        return Run(read_coda(folder), seconds)


@contextmanager
def _terminal(folder: Path) -> Iterator[Callable[..., float]]:
    """Gives a function that runs commands and returns their seconds, which on Linux are JAGS's CPU time."""
    keyboard, line = os.openpty()  # from a pipe, JAGS would wait for a full buffer before it acts
    jags = subprocess.Popen(
        ["jags"], cwd=folder, stdin=line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    # Linux numbers the CPU clock of a process in this way; Python has no `clock_getcpuclockid`.
    clock = ~jags.pid << 3 | 2 if sys.platform == "linux" else time.CLOCK_MONOTONIC

    def timed(*commands: str) -> float:
        start, said = time.clock_gettime(clock), ""
        os.write(keyboard, "\n".join([*commands, "pwd\n"]).encode())
        while str(folder) not in (reply := jags.stdout.readline()):
            if not reply:
                if jags.wait() < 0:  # killed, as at the limit on CPU time: the worker ends in the same way
                    os.kill(os.getpid(), -jags.returncode)
                raise RuntimeError(f"JAGS ended early:\n{said}")
            said += reply
        # Its warning of unused data lists their names, which could be any words.
        if _FAILURE.search(re.sub(r"Unused variable.*\n.*", "", said)):
            raise RuntimeError(f"JAGS says:\n{said}")
        return time.clock_gettime(clock) - start

    with jags:
        try:
            yield timed
        finally:
            jags.kill()
            os.close(keyboard)
            os.close(line)


def read_coda(folder: Path) -> dict[str, np.ndarray]:
    """The chain's file holds one scalar after another, and the index names them, with the first subscript fastest."""
    labels = [row.split()[0] for row in (folder / "CODAindex.txt").read_text().splitlines()]
    columns = (
        pd.read_csv(folder / "CODAchain1.txt", sep=r"\s+", header=None)[1].to_numpy(float).reshape(len(labels), -1)
    )
    sites, _, subscripts = np.array([label.rstrip("]").partition("[") for label in labels]).T
    draws = {}
    for site in dict.fromkeys(sites.tolist()):
        shape = [int(size) for size in subscripts[sites == site][-1].split(",") if size]
        draws[site] = columns[sites == site].T.reshape(-1, *shape, order="F")
    return draws
