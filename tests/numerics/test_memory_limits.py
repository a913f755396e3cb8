"""The limit on stored draws follows the least of the machine, its control groups and the process's own limits."""

import sys
from types import SimpleNamespace

import psutil
import pytest

from bayesdsl.numerics import memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")

GIB = 2**30
GROUPS = {
    "none": ({}, 0.4 * 100),
    "version 2, set above": (
        {"own": "0::/a/b", "a/b/memory.max": "max", "a/memory.max": 10 * GIB, "a/memory.stat": "anon 5\nfile 9"},
        0.4 * 10,
    ),
    "version 1 in a container, mostly used": (
        {
            "own": "2:cpu:/x\n1:memory:/docker/x",
            "memory/memory.limit_in_bytes": 10 * GIB,
            "memory/memory.stat": f"total_cache {GIB}\ntotal_rss {8 * GIB}",
        },
        0.8 * 2,
    ),
}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=100 * GIB, available=90 * GIB))
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (psutil.RLIM_INFINITY,) * 2)
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    return tmp_path


@pytest.mark.parametrize(("files", "gibibytes"), GROUPS.values(), ids=GROUPS)
def test_control_groups(machine, files, gibibytes):
    for name, text in files.items():
        (machine / name).parent.mkdir(parents=True, exist_ok=True)
        (machine / name).write_text(f"{text}\n")
    assert memory.most_stored_bytes() == pytest.approx(gibibytes * GIB)


@pytest.mark.usefixtures("machine")
def test_a_limit_of_the_process(monkeypatch):
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(data=GIB, vms=5 * GIB))
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (6 * GIB, psutil.RLIM_INFINITY))
    assert memory.free_bytes() == GIB
