"""bayesdsl, with the kernels and the warm-up that it chooses itself."""

from time import perf_counter

import bayesdsl as bd
from benchmarks.speed.jobs import Data, Job, Run
from benchmarks.speed.models import textbook, unchanged


def run(job: Job, data: Data) -> Run:
    function = getattr(textbook, job.model, None) or getattr(unchanged, job.model)
    start = perf_counter()
    m = bd.model(function)(**data)
    binding = perf_counter() - start
    if job.draws is None:
        fit, draws = bd.fit(m, seed=job.seed), {}
    else:
        fit = bd.fit(m, seed=job.seed, chains=1, draws=job.draws, warmup=job.warmup, keep=job.stored)
        draws = {name: values.to_numpy()[0] for name, values in fit.items()}
    return Run(draws, fit.timings | {"compile": binding + fit.timings["compile"]}, fit.problems)
