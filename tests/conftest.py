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


def pytest_configure(config):
    """Most of the time goes to XLA, so compiled programs are kept between runs. `--cache-clear` drops them."""
    if hasattr(config, "cache") and not os.environ.get("CI"):
        folder = os.environ.get("JAX_COMPILATION_CACHE_DIR") or str(config.cache.mkdir("xla"))
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
