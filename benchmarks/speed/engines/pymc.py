"""PyMC's own compound sampler: NUTS for the continuous unknowns, and Metropolis steps for the discrete ones."""

from time import perf_counter

import pymc as pm

from benchmarks.speed.jobs import Data, Job, Run
from benchmarks.speed.models import for_pymc


def run(job: Job, data: Data) -> Run:
    start, after_step = perf_counter(), []
    with pm.Model():
        getattr(for_pymc, job.model)(**data)
        posterior = pm.sample(
            job.draws,
            tune=job.warmup,
            chains=1,
            random_seed=job.seed,
            var_names=job.stored,
            nuts_sampler="pymc",
            progressbar=False,
            compute_convergence_checks=False,
            callback=lambda **_: after_step.append(perf_counter()),
        ).posterior
    # Some functions are compiled when they are first called, so the first step counts as compilation.
    ready, warm, end = after_step[0], after_step[job.warmup - 1], after_step[-1]
    seconds = {"compile": ready - start, "warmup": warm - ready, "sample": end - warm}
    return Run({name: values.to_numpy()[0] for name, values in posterior.data_vars.items()}, seconds)
