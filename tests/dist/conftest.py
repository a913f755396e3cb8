import jax
import numpyro
import pytest

from bayesdsl import dist

LATER_FAMILIES = ("Hurdle", "TruncatedGamma", "NegativeBinomial")


@pytest.fixture(autouse=True)
def quick_compilation():
    """These tests compile many small programs and run each once."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Skip the cases of a family that came with a later NumPyro than this one."""
    try:
        return (yield)
    except Exception as error:
        cause = error.__cause__ or error
        is_absent = isinstance(cause, AttributeError) and cause.obj in (dist, numpyro.distributions)
        if is_absent and cause.name.startswith(LATER_FAMILIES):
            pytest.skip(f"this NumPyro has no {cause.name}")
        raise
