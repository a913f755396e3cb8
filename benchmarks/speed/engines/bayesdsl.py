"""bayesdsl, with the kernels and the warm-up that it chooses itself."""

import numpy as np

import bayesdsl as bd
from benchmarks.speed.jobs import Data, Job, Run
from benchmarks.speed.models import textbook, unchanged


def run(job: Job, data: Data) -> Run:
    model = bd.model(job.find(textbook, unchanged))
    options = {"chains": 1, "draws": job.draws, "warmup": job.warmup, "keep": job.stored, "max_time": job.patience}
    start = job.clock()
    m = model(**data)
    bound = job.clock()
    fit = bd.fit(m, seed=job.seed, **(options if job.draws else {}))
    # A fit times its phases by the wall clock, so they only share out what the job's own clock shows.
    pace = (job.clock() - bound) / sum(fit.timings.values())
    seconds = {phase: pace * each for phase, each in fit.timings.items()}
    seconds["compile"] += bound - start
    names = fit if job.draws else job.stored or ()
    draws = {name: np.concatenate(fit[name].to_numpy()) for name in names}
    return Run(draws, seconds, [problem.kind for problem in fit.problems])
