import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compilation():
    """These tests compile many small programs and run each once."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
