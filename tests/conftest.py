import gc
import os

import jax
import pytest

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # for the workers of pytest-xdist, which already fill the cores
jax.config.update("jax_num_cpu_devices", 4)  # for the sharded path
gc.set_threshold(100_000, 50, 100)  # tracing makes many objects that live long


@pytest.fixture
def by_site(monkeypatch):
    """Effects get steps of their own, as they do in refits and beside discrete sites."""
    monkeypatch.setattr("bayesdsl.thresholds.FEWEST_WHITENED", float("inf"))


@pytest.fixture(autouse=True)
def _tracing_of_patched_code(request):
    """A shortcut stands for the library as it is on disk, so a test that may patch it takes and leaves none."""
    if "monkeypatch" in request.fixturenames and not request.node.get_closest_marker("shortcuts"):
        patch = request.getfixturevalue("monkeypatch")
        patch.setattr("bayesdsl.graph.shortcuts.Shortcut.taken", lambda *_: None)
        patch.setattr("bayesdsl.graph.shortcuts.Shortcut.save", lambda *_: None)


def pytest_configure(config):
    """Most of the time goes to XLA, so compiled programs are kept between runs. `--cache-clear` drops them."""
    if "BAYESDSL_CACHE" not in os.environ:
        os.environ["BAYESDSL_CACHE"] = str(config.cache.mkdir("programs")) if hasattr(config, "cache") else ""
