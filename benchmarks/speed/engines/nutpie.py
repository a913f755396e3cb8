"""nutpie's NUTS, on a PyMC model compiled by Numba."""

from time import perf_counter
from typing import Any

import numpy as np
import nutpie
import pyarrow as pa
import pymc as pm

from benchmarks.speed.jobs import Data, Job, Run
from benchmarks.speed.models import for_pymc


def run(job: Job, data: Data) -> Run:
    start = perf_counter()
    with pm.Model() as model:
        getattr(for_pymc, job.model)(**data)
    compiled = nutpie.compile_pymc_model(model)
    # Whatever is compiled on its first call is compiled here.
    _sample(compiled, job, warmup=10, draws=1)
    compiling = perf_counter() - start
    # nutpie reports no time for warm-up, so the same warm-up is run once alone. The measure uses only the total.
    _, warmup = _sample(compiled, job, job.warmup, draws=1)
    trace, total = _sample(compiled, job, job.warmup, job.draws)
    warmup = min(warmup, total)
    (chain,), _ = trace.get_arrow_trace()
    table = pa.record_batch(chain)[-job.draws :]
    draws = {name: np.array(table[name].to_pylist()) for name in job.stored or [site.name for site in model.free_RVs]}
    return Run(draws, {"compile": compiling, "warmup": warmup, "sample": total - warmup})


def _sample(compiled: Any, job: Job, warmup: int, draws: int) -> tuple[Any, float]:
    """The trace and its seconds. It is left raw, since a conversion to xarray is no part of sampling."""
    start = perf_counter()
    trace = nutpie.sample(
        compiled,
        tune=warmup,
        draws=draws,
        chains=1,
        seed=job.seed,
        adaptation="low_rank" if job.correlated else "diag",
        progress_bar=False,
        return_raw_trace=True,
    )
    return trace, perf_counter() - start
