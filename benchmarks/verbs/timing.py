"""Timing a case in new processes."""

import multiprocessing
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax

from benchmarks.verbs.cases import CASES
from benchmarks.verbs.inputs import Inputs


def seconds(name: str, inputs: Inputs, calls: int) -> list[float]:
    """Of each of several calls in a row."""
    job, times = CASES[name](inputs), []
    for _ in range(calls):
        began = time.process_time()
        job()
        times.append(time.process_time() - began)
    return times


def _begin(cache: str) -> None:
    os.environ["BAYESDSL_CACHE"] = cache
    warnings.simplefilter("ignore")
    jax.devices()


def in_a_new_process(cache: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """It is forked from one that has done the imports and nothing else, which spares their time."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with ProcessPoolExecutor(1, context, _begin, (cache,)) as pool:
        return pool.submit(function, *arguments).result()


def first_second_and_cached(name: str, inputs: Inputs) -> list[float]:
    in_a_new_process("", seconds, name, inputs, 0)  # saves the fits that it needs, which would warm a timed process
    with tempfile.TemporaryDirectory() as cache:
        return [each for calls in (2, 1) for each in in_a_new_process(cache, seconds, name, inputs, calls)]
