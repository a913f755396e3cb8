"""JAGS, through pyjags, with the samplers that it chooses itself."""

from time import perf_counter

import numpy as np
import pyjags

from benchmarks.speed.jobs import Data, Job, Run
from benchmarks.speed.models import for_jags


def run(job: Job, data: Data) -> Run:
    program = getattr(for_jags, job.model)
    for module in program.modules:
        pyjags.load_module(module)
    stream = {".RNG.name": "base::Mersenne-Twister", ".RNG.seed": job.seed}
    start = perf_counter()
    model = pyjags.Model(program.code, data=data, init=stream, chains=1, adapt=0, progress_bar=False)
    ready = perf_counter()
    # `adapt` does nothing where no sampler has anything to tune, and the chain must still forget its start.
    (model.adapt if model.console.isAdapting() else model.update)(job.warmup)
    warm = perf_counter()
    samples = model.sample(job.draws, vars=program.stored)
    seconds = {"compile": ready - start, "warmup": warm - ready, "sample": perf_counter() - warm}
    return Run({name: _draws_first(samples[name]) for name in program.stored}, seconds)


def _draws_first(samples: np.ndarray) -> np.ndarray:
    """pyjags gives (element, draw, chain), and a scalar as one element."""
    draws = np.asarray(samples)[..., 0].T
    return draws[:, 0] if draws.shape[1] == 1 else draws
