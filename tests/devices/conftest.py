import jax
import pytest


@pytest.fixture(params=["cpus", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """What to give `bd.fit` as `device=`: the simulated CPU devices, which every machine has, or the GPU."""
    if request.param == "cpus":
        return jax.devices("cpu")
    try:
        jax.devices("gpu")
    except RuntimeError:
        pytest.skip("JAX sees no GPU on this machine")
    return "gpu"
