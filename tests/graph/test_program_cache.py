"""New data of the same shape run the program that was compiled for the last."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_mean

import bayesdsl as bd
from bayesdsl import dist


@pytest.fixture
def compilations(monkeypatch):
    made, compile_ = [], jax.stages.Lowered.compile
    monkeypatch.setattr(
        jax.stages.Lowered, "compile", lambda *given: made.append(given[0].as_text()) or compile_(*given)
    )
    return made


@bd.model
def share(x, group, y):
    bd.observe("y", dist.Binomial(1000, bd.sample("p", dist.Beta(2, 3))), int(500 + 30 * y[0]))


@bd.model
def mean_and_sd(x, group, y):
    bd.observe("y", dist.Normal(bd.sample("mu", dist.Normal(0, 10)), bd.sample("sd", dist.HalfNormal(3))), y)


@bd.model
def line(x, group, y):
    a, b = bd.sample("a", dist.Normal(y.mean(), 10)), bd.sample("b", dist.Normal(0, 10))
    bd.observe("y", dist.Normal(a + b * x, jnp.sqrt(bd.sample("v", dist.InverseGamma(2, 1)))), y)


@bd.model
def intercepts(x, group, y):
    mu, tau = bd.sample("mu", dist.Normal(0, 10)), bd.sample("tau", dist.HalfNormal(3))
    a = bd.sample("a", dist.Normal(mu, tau), shape=8)
    bd.observe("y", dist.Normal(a[group], bd.sample("sd", dist.HalfNormal(3))), y)


@bd.model
def logistic(x, group, y):
    a, b = bd.sample("a", dist.Normal(0, 3)), bd.sample("b", dist.Normal(0, 3))
    bd.observe("y", dist.Bernoulli(logits=a + b * x), y > 0)


def data(seed):
    rng, group = np.random.default_rng(seed), np.arange(80) % 8
    x = rng.normal(size=80)
    return x, group, x + rng.normal(size=8)[group] + rng.normal(size=80)


@pytest.mark.slow
@pytest.mark.parametrize("model", [share, mean_and_sd, line, intercepts, logistic])
def test_five_data_sets_share_one_compilation(model, compilations):
    bd.fit(model(*data(0)), seed=0)
    compilations.clear()
    for seed in range(1, 5):
        bd.fit(model(*data(seed)), seed=0)
    assert not compilations


def test_a_reused_program_sees_the_new_data():
    for seed in range(3):
        x, group, y = data(seed)
        assert_mean(bd.fit(share(x, group, y), seed=0)["p"], (2 + int(500 + 30 * y[0])) / 1005)
