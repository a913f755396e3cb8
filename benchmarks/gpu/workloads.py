"""What is run: the suite and a large mixture, with the numbers of chains that each engine tries."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.gpu.tasks import PEER, Task
from benchmarks.speed.cases import CASES, OURS, PEER_WARMUP, Case
from benchmarks.speed.data import suite
from benchmarks.speed.jobs import Data, Job

MILLION = "million"
ENGINES = (OURS, PEER)

_FEWEST_DRAWS, _MOST_DRAWS = 100, 2000
_SHORT_WARMUP = 200  # every chain pays for it, so NumPyro takes less than on one core, but for a dense mass matrix
_REHEARSAL_ROWS = 150
_REHEARSAL_LADDER = (4, 64)


@dataclass(frozen=True)
class Workload:
    name: str
    case: Case
    our_ladder: tuple[int, ...]
    """Numbers of chains, rising. The middle one is the best guess, and is tried first."""
    peer_ladder: tuple[int, ...]
    total_draws: int
    """Of all chains together: as many as fit in about 2 GB and a few seconds."""
    monitored: str
    """A site that mixes slowly. Diagnosing all sites in `bd.fit` would leave the GPU idle for minutes."""
    peer_weight: float = 1.0
    """NumPyro's share of the time, where bayesdsl's is 1."""
    rows: int | None = None
    """Of a mixture that is not the suite's."""
    is_tiny: bool = False

    def ladder(self, engine: str) -> tuple[int, ...]:
        return self.our_ladder if engine == OURS else self.peer_ladder

    def weight(self, engine: str) -> float:
        return 1.0 if engine == OURS else self.peer_weight

    def data(self, folder: Path | None) -> tuple[Data, str]:
        """The data, and where they come from."""
        data, source = self.case.data(folder)
        if self.rows:
            data = suite.mixture(np.random.default_rng(0), self.rows)
        if self.is_tiny:
            stride = max(1, len(data["y"]) // _REHEARSAL_ROWS)
            data = {name: value[::stride] if np.ndim(value) else value for name, value in data.items()}
        return data, source

    def task(self, engine: str, chains: int, device: str, seed: int) -> Task:
        job = self.case.job(engine, seed=seed)
        job = replace(job, draws=min(max(self.total_draws // chains, _FEWEST_DRAWS), _MOST_DRAWS))
        if engine == PEER:
            job = replace(job, warmup=PEER_WARMUP[PEER] if job.correlated else _SHORT_WARMUP)
        return Task(
            **asdict(job), device=device, chains=chains, monitored=self.monitored, ordered_by=self.case.ordered_by
        )

    def on_one_core(self, seed: int) -> Job:
        # Its own seed keeps the yardstick independent of the runs that are held against it.
        return self.case.job(OURS, scale=0.5 if self.rows or self.is_tiny else 1.0, seed=seed + 1)

    def tiny(self) -> "Workload":
        """Small enough to rehearse on a CPU."""
        return replace(
            self, our_ladder=_REHEARSAL_LADDER, peer_ladder=_REHEARSAL_LADDER, total_draws=4000, is_tiny=True
        )


_ALL = [
    Workload("pumps", CASES["pumps"], (4096, 16_384, 65_536), (4096, 16_384, 65_536), 2**24, "beta"),
    Workload("coal", CASES["coal"], (4096, 16_384, 65_536), (4096, 16_384, 65_536), 2**24, "change"),
    Workload("diamonds", CASES["diamonds"], (4096, 16_384, 65_536), (64, 512, 2048), 2**23, "sigma", 4),
    Workload("radon", CASES["radon"], (256, 1024, 4096), (32, 128, 512), 2**18, "b_scale", 3),
    Workload("mixture", CASES["mixture"], (256, 1024, 4096), (32, 256, 1024), 2**19, "tau", 2.5),
    Workload("spikeslab", CASES["spikeslab"], (1024, 4096, 16_384), (256, 1024, 4096), 2**21, "p", 2),
    Workload("wells", CASES["wells"], (1024, 4096, 16_384), (512, 2048, 8192), 2**22, "b", 1.5),
    Workload(MILLION, CASES["mixture"], (4, 16, 64), (1, 4, 16), 2**14, "tau", 2.5, rows=1_000_000),
]
WORKLOADS = {each.name: each for each in _ALL}
