"""How much memory this process may use: the least that the machine, its control groups and its limits allow."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

ALWAYS_FITS = 2**26
"""So many bytes are taken without asking the system."""

_SHARE_OF_ALL = 0.4  # a copy, as in saving or resuming, must fit beside the draws and the process itself
_SHARE_OF_FREE = 0.8
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def most_stored_bytes() -> int:
    """For one set of draws. It is the same from run to run, unless half of the memory is in use already."""
    return max(int(min(min(_SHARE_OF_ALL * size, _SHARE_OF_FREE * free) for size, free in _limits())), ALWAYS_FITS)


def free_bytes() -> int:
    return max(min(free for _, free in _limits()), 0)


def bytes_in_words(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def _limits() -> Iterator[tuple[int, int]]:
    """The size of each, and how much of it is free."""
    import psutil  # type: ignore[import-untyped]  # a small fit never needs it

    machine, used = psutil.virtual_memory(), psutil.Process().memory_info()
    yield machine.total, machine.available
    if sys.platform == "linux":
        for kind, taken in (psutil.RLIMIT_DATA, used.data), (psutil.RLIMIT_AS, used.vms):
            if (size := psutil.Process().rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield size, size - taken
        yield from _limits_of_groups()


def _limits_of_groups() -> Iterator[tuple[int, int]]:
    """Of the process's control group and of all above it. Cached files count as free, since they give way."""
    with contextlib.suppress(OSError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controllers, own = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            root = _GROUPS / "memory" if controllers else _GROUPS
            limit, held = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
            for group in PurePosixPath(own), *PurePosixPath(own).parents:
                folder = root / group.relative_to("/")
                with contextlib.suppress(OSError, ValueError):  # a group with no limit has no file, or "max"
                    size = int((folder / limit).read_text())
                    figures = dict(each.split() for each in (folder / "memory.stat").read_text().splitlines())
                    yield size, size - int(figures.get(held, 0))
