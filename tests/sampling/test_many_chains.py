"""Thousands of short chains: sound ones pass, and those that remember their starts do not."""

import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_mean, assert_moments
from devices.small_models import PUMP_MEANS, normal_mean, pumps

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.kernels import RandomWalk


@pytest.mark.slow
@pytest.mark.parametrize("draws", [1, 20])
def test_a_sound_model_has_no_problem(draws):
    fit = bd.fit(pumps(), seed=0, chains=2048, draws=draws)
    assert fit.problems == []
    assert fit.summary()["r_hat"].max() < 1.01
    for name, mean in PUMP_MEANS.items():
        assert_mean(fit[name], mean)


@pytest.mark.slow
def test_chains_that_often_refuse_every_move_are_sound():
    fit = bd.fit(normal_mean(), seed=0, chains=2048, draws=20, kernels={"mu": RandomWalk(8.0)})
    assert (fit["mu"].diff("draw") == 0).all("draw").any()
    assert_moments(fit["mu"], 2, 0.5**0.5)


@pytest.mark.slow
def test_the_run_stops_on_the_ess_of_short_chains():
    fit = bd.fit(pumps(), seed=0, chains=512, ess=20_000)
    assert fit.summary()[["ess_bulk", "ess_tail"]].min().min() >= 20_000
    assert fit["alpha"].sizes["draw"] < 200


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        ({"warmup": 10, "kernels": {"mu": RandomWalk(0.05)}}, "r_hat"),
        ({"warmup": 0, "kernels": {"mu": RandomWalk(1.0)}, "init": {"mu": -3.0}}, "drift"),
        # From one start at the mode, the groups agree and the spread grows too slowly to see.
        ({"warmup": 400, "kernels": {"mu": RandomWalk(0.01)}, "init": {"mu": 2.0}}, "start_dependence"),
    ],
)
def test_chains_that_have_not_forgotten_their_starts(call, kind):
    with pytest.warns(bd.FitWarning):
        fit = bd.fit(normal_mean(), seed=0, chains=2048, draws=20, **call)
    assert kind in [problem.kind for problem in fit.problems]


def test_warm_up_goes_on_until_slow_chains_have_forgotten():
    fit = bd.fit(normal_mean(), seed=0, chains=1024, draws=20, kernels={"mu": RandomWalk(0.3)}, init={"mu": -3.0})
    assert fit.warmup > 200
    assert_moments(fit["mu"], 2, 0.5**0.5)


def test_modes_that_every_group_falls_into_alike_are_a_problem():
    @bd.model
    def two_modes():
        x = bd.sample("x", dist.Normal(0, 20))
        bd.factor("modes", jnp.logaddexp(-((x - 10) ** 2) / 2, -((x + 10) ** 2) / 2 - 3))

    with pytest.warns(bd.FitWarning):
        fit = bd.fit(two_modes(), seed=0, chains=512, draws=20, init={"x": 0.0}, kernels={"x": RandomWalk(1.0)})
    assert "start_dependence" in [problem.kind for problem in fit.problems]


@pytest.mark.slow
def test_no_chain_is_left_in_a_false_mode():
    @bd.model
    def root():
        bd.observe("y", dist.Normal(bd.sample("x", dist.Normal(4, 1)) ** 2, 0.5), 25.0)

    assert (bd.fit(root(), seed=0, chains=512, draws=20)["x"] > 0).all()  # the other root is 40 lower in log density


@pytest.mark.parametrize(("warmup", "start"), [(0, 30.0), (2, 30.0), (10, 300.0), (40, 3000.0)])
def test_one_draw_after_too_short_a_warm_up_is_a_problem(warmup, start):
    with pytest.warns(bd.FitWarning, match="longer warmup="):
        bd.fit(
            normal_mean(),
            seed=0,
            chains=512,
            draws=1,
            warmup=warmup,
            init={"mu": start},
            kernels={"mu": RandomWalk(2.0)},
        )


def test_chains_that_never_move_are_a_problem():
    stay = bd.kernels.Gibbs(lambda values: dist.Delta(values["mu"]))
    with pytest.warns(bd.FitWarning):
        fit = bd.fit(normal_mean(), seed=0, chains=128, draws=20, warmup=10, kernels={"mu": stay})
    assert "stuck" in [problem.kind for problem in fit.problems]


def test_switched_labels_are_named_and_nothing_else():
    @bd.model
    def symmetric(y):
        mu = bd.sample("mu", dist.Normal(0, 5), shape=2)
        z = bd.sample("z", dist.Bernoulli(0.5), shape=len(y))
        bd.observe("y", dist.Normal(mu[z], 1), y)

    m = symmetric(np.random.default_rng(0).normal(np.repeat([-3, 3], 15)))
    with pytest.warns(bd.FitWarning):
        fit = bd.fit(m, seed=0, chains=256, draws=20)
    assert [problem.kind for problem in fit.problems] == ["label_switching"]
    assert bd.relabel(m, fit, by="mu").problems == []
