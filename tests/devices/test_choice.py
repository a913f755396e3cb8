"""What `device="auto"` picks. A described card stands in for a GPU: choosing runs nothing on it."""

from dataclasses import dataclass

import jax
import numpy as np
import pytest
from checks import assert_mean
from devices.small_models import mixture, pumps

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.sampling import chains
from bayesdsl.sampling.devices import choice, hardware


@dataclass(frozen=True)
class Card:
    memory: int = 60 * 2**30
    compute_capability: str = "9.0"
    platform: str = "gpu"
    device_kind: str = "a described card"

    def memory_stats(self):
        return {"bytes_limit": self.memory}


class PlacedError(Exception):
    pass


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(choice, "usable_cores", lambda: 4)
    monkeypatch.setattr("bayesdsl.search.density.CompiledDensity._gpu", None)


@pytest.fixture
def picked(monkeypatch):
    def stop(self, plan, setting, *_):
        raise PlacedError(str(setting.hardware), setting.count)

    def pick(model, card=None, **call):
        monkeypatch.setattr(hardware, "local_gpus", lambda: (card or Card(),))
        monkeypatch.setattr(chains.Chains, "__init__", stop)
        with pytest.raises(PlacedError) as placed:
            bd.fit(model, seed=0, **call)
        return placed.value.args

    return pick


def test_a_small_model_stays_on_the_cpu_until_very_many_draws_are_wanted(picked):
    assert picked(pumps()) == ("cpu", 4)
    device, count = picked(pumps(), ess=2e7, keep=["alpha"])
    assert device == "gpu (a described card)"
    assert count >= 1024


@pytest.mark.slow
def test_many_rows_go_to_the_gpu_in_as_many_chains_as_fit(picked):
    model = mixture(300_000)
    device, count = picked(model, keep=["w", "mu"], ess=200_000)
    assert device.startswith("gpu")
    device, fewer = picked(model, Card(memory=2**31), keep=["w", "mu"], ess=200_000)
    assert device.startswith("gpu")
    assert fewer < count
    assert picked(model, Card(memory=2**20), keep=["w", "mu"]) == ("cpu", 4)


def test_a_long_sequential_sweep_stays_on_the_cpu(picked):
    @bd.model
    def hidden_states(y):
        table = jax.numpy.array([[0.9, 0.1], [0.1, 0.9]])
        z = bd.sample("z", dist.Markov(dist.Categorical(table[0]), lambda z: dist.Categorical(table[z]), len(y)))
        mu = bd.sample("mu", dist.Normal(np.array([0.0, 3.0]), 0.5))
        bd.observe("y", dist.Normal(mu[z], 1), y)

    assert picked(hidden_states(np.random.default_rng(0).normal(size=20_000)), keep=["mu"]) == ("cpu", 4)


def test_what_the_user_fixed_is_kept(picked):
    assert picked(pumps(), device="gpu", draws=10)[1] == 4
    assert picked(pumps(), device="gpu", chains=7) == ("gpu (a described card)", 7)
    assert picked(pumps(), device="cpu", ess=2e7, keep=["alpha"]) == ("cpu", 4)


@pytest.mark.slow
def test_a_run_moves_when_warm_up_shows_that_it_mixes_slowly(monkeypatch):
    @bd.model
    def slow():
        bd.observe("y", dist.Normal(bd.sample("x", dist.Normal(0, 1), shape=3), 1), np.full(3, 2.0))

    monkeypatch.setattr(hardware, "local_gpus", lambda: (jax.devices("cpu")[0],))
    monkeypatch.setattr(hardware.Hardware, "is_gpu", property(lambda self: bool(self.devices)))
    monkeypatch.setattr("bayesdsl.thresholds.CORE_WORK_A_SECOND", 2e6)
    assert bd.fit(slow(), seed=0, kernels={"x": bd.kernels.RandomWalk(2.0)})["x"].sizes["chain"] == 4
    fit = bd.fit(slow(), seed=0, kernels={"x": bd.kernels.RandomWalk(0.15)})
    assert fit["x"].sizes["chain"] >= 64
    assert_mean(fit["x"], 1.0)
