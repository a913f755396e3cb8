"""The sharded path, on four simulated CPU devices."""

import jax
import numpy as np
import pytest
from checks import assert_mean
from devices.small_models import PUMP_MEANS, mixture, pumps

import bayesdsl as bd
from bayesdsl.sampling.devices import hardware, runners

CPUS = jax.devices("cpu")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The effective sample size", "ignore:The chains disagree")
@pytest.mark.parametrize(("chains", "devices"), [(1, 4), (6, 4), (70, 3)])
def test_any_number_of_chains_gives_the_draws_of_the_threads(chains, devices):
    call = {"seed": 0, "chains": chains, "draws": 45, "thin": 2}
    sharded, threaded = bd.fit(pumps(), device=CPUS[:devices], **call), bd.fit(pumps(), device="cpu", **call)
    assert (sharded.device, threaded.device) == (f"cpu ({devices} devices)", "cpu")
    assert sharded["rate"].shape == (chains, 45, 10)
    assert sharded["rate"].dtype == np.float64
    assert np.unique(sharded["alpha"][:, -1]).size == chains
    np.testing.assert_allclose(sharded["rate"], threaded["rate"], rtol=1e-6)


@pytest.mark.slow
def test_a_default_fit_uses_every_device_and_reaches_the_posterior():
    fit = bd.fit(pumps(), seed=0, device=CPUS[:3])
    assert fit["alpha"].sizes["chain"] == 6
    for name, mean in PUMP_MEANS.items():
        assert_mean(fit[name], mean)


@pytest.mark.slow
def test_no_device_waits_for_another_or_for_the_host_and_nothing_scatters(monkeypatch):
    texts, compile_ = [], jax.stages.Lowered.compile

    def noting(lowered, *options):
        texts.append(lowered.as_text())
        return compile_(lowered, *options)

    monkeypatch.setattr(jax.stages.Lowered, "compile", noting)
    fit = bd.fit(mixture(90), seed=0, chains=64, draws=30, device=CPUS)
    assert fit["z"].dtype.kind == "i"
    assert "while" in texts[-1]
    assert not [word for word in ("callback", "all_reduce", "all_gather", "scatter", "f32") if word in texts[-1]]


@pytest.mark.slow
def test_a_run_that_cannot_fit_is_refused_before_anything_is_placed(monkeypatch):
    monkeypatch.setattr(hardware.Hardware, "bytes_a_device", 2**20)
    monkeypatch.setattr(runners.Shards, "_placed", None)
    with pytest.raises(
        bd.ModelError, match=r"2,048 chains on one device would take [\d.]+ [MG]iB.*fewer chains.*keep="
    ):
        bd.fit(pumps(), chains=4096, draws=5, device=CPUS[:2])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"chains": 10**8, "draws": 100}, "GiB.*keep=.*fewer chains"),
        ({"chains": 10**6, "draws": 1, "keep": ["w"]}, "state of 1,000,000 chains.*GiB.*fewer chains"),
        ({"device": []}, "device must be"),
        ({"device": ["cpu"]}, "device must be"),
        ({"device": CPUS[:1] * 2}, "each once"),
    ],
)
def test_refusals(arguments, words):
    with pytest.raises(bd.ModelError, match=words):
        bd.fit(mixture(2000), **arguments)


def test_a_missing_gpu_is_refused_with_the_install_step(monkeypatch):
    monkeypatch.setattr(hardware, "local_gpus", tuple)
    with pytest.raises(bd.ModelError, match=r"pip install .*\[cuda\]"):
        bd.fit(pumps(), device="gpu")
