"""bayesdsl, with the kernels and the warm-up that it chooses itself."""

from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from time import perf_counter

import jax

import bayesdsl as bd
from benchmarks.gpu.tasks import Batch, Task, Timed
from benchmarks.speed.jobs import Data
from benchmarks.speed.models import textbook

_SAMPLING_SHARE = 0.7  # of a turn; the fit's own diagnostics take the rest
_AT_ONCE = 1e-3


def prepare(task: Task, data: Data) -> Timed:
    if task.chains is None:
        function = bd.model(resolve_name(task.model))
        _ = bd.fit, jax.devices()  # importing the library and starting JAX are no part of the call
        return lambda _: _default_call(function, task, data)
    start = perf_counter()
    m = bd.model(getattr(textbook, task.model))(**data)
    options = {"chains": task.chains, "draws": task.draws, "keep": task.stored, "monitor": [task.monitored]}
    # One device, as NumPyro has. Naming it also makes a rehearsal run its chains as a GPU would, and not in threads.
    run = partial(bd.fit, m, seed=task.seed, device=jax.devices(task.device)[:1], progress=False, **options)
    run(max_time=_AT_ONCE)  # fills the compilation cache, so that the turn is not spent on compiling
    ahead = perf_counter() - start

    def timed(seconds: float) -> Batch:
        fit = run(max_time=_SAMPLING_SHARE * seconds)
        draws = {name: values.to_numpy() for name, values in fit.items()}
        timings = fit.timings | {"compile": ahead + fit.timings["compile"]}
        return Batch(draws, timings, list(fit.problems), device=fit.device, chains=task.chains)

    return timed


def _default_call(function: Callable, task: Task, data: Data) -> Batch:
    start = perf_counter()
    fit = bd.fit(function(**data), seed=task.seed, device=task.device, keep=task.stored)
    seconds = {"wall": perf_counter() - start}
    return Batch({}, seconds, list(fit.problems), device=fit.device, chains=fit.dataset.sizes["chain"])
