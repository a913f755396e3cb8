"""The value of a study against closed forms and sums over its outcomes."""

import numpy as np
import numpyro
import pytest
from checks import LARGEST_Z
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist

RNG = np.random.default_rng(0)


def linear_gain(mean, sd):
    return sd * stats.norm.pdf(mean / sd) - abs(mean) * stats.norm.cdf(-abs(mean) / sd)


def adopt(draw, go):
    return -go * draw["effect"]


def assert_close(found, expected):
    assert abs(found.value - expected) <= LARGEST_Z * found.mcse, f"{found}; not {expected}"
    assert found.mcse < 0.06 * found.evpi


@bd.model
def trial(rows, y=None):
    bd.observe("y", dist.Normal(bd.sample("effect", dist.Flat()), 2), y, shape=rows)


@pytest.fixture(scope="module")
def fit():
    return bd.fit(trial(4, [0.5, -1, 1.2, 0.5]), seed=0, draws=1000)  # Normal(0.3, 1)


@pytest.mark.parametrize("rows", [1, 10, 1000])
def test_a_normal_mean(fit, rows):
    found = bd.value_of_sample(trial(rows), fit, adopt, {"keep": 0, "adopt": 1}, seed=0)
    assert_close(found, linear_gain(0.3, (rows / (rows + 4)) ** 0.5))


def test_a_numpyro_model_and_anyones_draws():
    def successes(trials, y=None):
        numpyro.sample("y", dist.Binomial(trials, numpyro.sample("p", dist.Beta(1, 1))), obs=y)

    counts = np.arange(21)
    gains = np.maximum((3 + counts) / 30 - 0.35, 0) @ stats.betabinom(20, 3, 7).pmf(counts)
    draws = {"p": RNG.beta(3, 7, 8000)}
    assert_close(
        bd.value_of_sample(bd.model(successes)(20), draws, lambda d, go: go * (0.35 - d["p"]), [0, 1], seed=0), gains
    )


def test_new_groups_are_drawn_from_the_hierarchy(fit):
    @bd.model
    def centres():
        centre = bd.sample("centre", dist.Normal(bd.sample("effect", dist.Flat()), 1.5), shape=8)
        bd.observe("y", dist.Normal(centre[:, None], 1), None, shape=(8, 25))

    noise = (1.5**2 + 1 / 25) / 8
    assert_close(bd.value_of_sample(centres(), fit, adopt, [0, 1], seed=0), linear_gain(0.3, (1 + noise) ** -0.5))


def test_a_large_study_of_many_unknowns():
    @bd.model
    def arms():
        bd.observe("y", dist.Normal(bd.sample("effect", dist.Flat(), shape=6), 0.3))

    draws = {"effect": bd.as_draws(RNG.normal(size=(8000, 6)), chains=False)}
    found = bd.value_of_sample(arms(), draws, lambda draw, arm: -draw["effect"][arm], range(6), seed=0)
    assert_close(found, 1.26720636 / 1.09**0.5)  # the mean of the largest of six normals


def test_a_support_that_moves():
    @bd.model
    def below():
        bd.observe("y", dist.Uniform(0, bd.sample("top", dist.Flat())))

    # With top 1 or 2 alike, only y > 1 shows anything, and it has probability 1/4.
    found = bd.value_of_sample(
        below(), {"top": RNG.choice([1.0, 2.0], 8000)}, lambda d, a: d["top"] != a, [1, 2], seed=0
    )
    assert_close(found, 0.25)


def test_refusals(fit):
    @bd.model
    def with_spread(y=None):
        bd.observe("y", dist.Normal(bd.sample("effect", dist.Normal(0, 1)), bd.sample("sd", dist.Exponential(1))), y)

    with pytest.raises(bd.ModelError, match="no outcome to simulate"):
        bd.value_of_sample(trial(2, [1.0, 2.0]), fit, adopt, [0, 1])
    with pytest.raises(bd.ModelError, match="the fit has none of them"):
        bd.value_of_sample(trial(2), {"other": np.zeros(500)}, adopt, [0, 1])
    partial = bd.fit(with_spread([0.1, 0.9, -0.4]), seed=0, keep=["effect"])
    with pytest.raises(bd.ModelError, match=r"'sd'.*keep="):
        bd.value_of_sample(with_spread(), partial, adopt, [0, 1])
