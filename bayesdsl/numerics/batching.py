"""Work on many rows in batches of bounded memory."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from bayesdsl.numerics.arrays import HostArray

NUMBERS_AT_ONCE = 2**22
"""The numbers that one batch may hold: 32 MiB, so that a few copies of it are still small."""
_JOBS_A_THREAD = 8


def batch_size(numbers_a_row: float, rows: int, numbers_at_once: float | None = None) -> int:
    """How many of the rows fit in a batch; at least one."""
    return int(np.clip((numbers_at_once or NUMBERS_AT_ONCE) // max(numbers_a_row, 1), 1, max(rows, 1)))


def batches(rows: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, rows)) for start in range(0, rows, size))


def padded(batch: slice, size: int) -> HostArray:
    """The batch's rows, with the last repeated up to `size`, so that one compiled program serves every batch."""
    return np.arange(batch.start, batch.start + size).clip(max=batch.stop - 1)


def map_batches(function: Callable[[HostArray], Any], rows: int, size: int) -> Any:
    """The arrays that the function gives for the row numbers of each padded batch, joined along their first axis."""
    results = None
    for batch in batches(rows, size):
        found = jax.tree.map(np.asarray, function(padded(batch, size)))
        if results is None:
            results = jax.tree.map(lambda each: np.empty((rows, *each.shape[1:]), each.dtype), found)
        for result, each in zip(jax.tree.leaves(results), jax.tree.leaves(found), strict=True):
            result[batch] = each[: batch.stop - batch.start]
    return results


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def each_in_threads(job: Callable[..., None], arguments: Iterable[tuple[Any, ...]]) -> None:
    """Do a job of a few milliseconds with each of the arguments, of which only a few are made ahead of their turn."""
    waiting, cores = iter(arguments), usable_cores()
    with ThreadPoolExecutor(cores) as pool:
        while some := list(itertools.islice(waiting, _JOBS_A_THREAD * cores)):
            mapped: Any = pool.map if cores > 1 and len(some) >= _JOBS_A_THREAD else map
            list(mapped(job, *zip(*some, strict=True)))
