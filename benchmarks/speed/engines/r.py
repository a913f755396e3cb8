"""A sampler from an R package. The job's model is `script:function`, and the function's draws come back by site."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.speed.jobs import Data, Job, Run
from benchmarks.speed.r_dump import dump

_CALL = """
given <- new.env()
source("data.R", local = given)
source("{script}")
set.seed({seed})
draws <- do.call({function}, c(as.list(given), warmup = {warmup}, draws = {draws}))
for (site in names(draws)) writeBin(as.numeric(t(draws[[site]])), paste0(site, ".bin"))
writeLines(format(seconds), "seconds.txt")
"""


def run(job: Job, data: Data) -> Run:
    script, _, function = job.model.rpartition(":")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "data.R").write_text(dump(data))
        call = _CALL.format(script=script, function=function, seed=job.seed, warmup=job.warmup, draws=job.draws)
        (folder / "call.R").write_text(call)
        subprocess.run(["Rscript", "call.R"], cwd=folder, check=True)
        draws = {site: np.fromfile(folder / f"{site}.bin").reshape(job.draws, -1) for site in job.stored}
        sweep = float((folder / "seconds.txt").read_text()) / (job.warmup + job.draws)
    draws = {site: values[:, 0] if values.shape[1] == 1 else values for site, values in draws.items()}
    return Run(draws, {"compile": 0.0, "warmup": sweep * job.warmup, "sample": sweep * job.draws})
