"""Risks that are infinite, and finite ones that come close."""

import jax.numpy as jnp
import numpy as np
import pytest
from checks import LARGEST_Z
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist

QUADRATIC = bd.loss.Quadratic()
pytestmark = pytest.mark.slow


@bd.model
def waits(n):
    bd.observe("x", dist.Exponential(bd.sample("rate", dist.Gamma(2, 1))), shape=n)


@bd.model
def located(family, n):
    mu = bd.sample("mu", dist.Flat())
    bd.deterministic("growth", jnp.exp(mu))
    bd.deterministic("inverse", 1 / mu)
    bd.observe("x", family(mu, 1.0), shape=n)


@bd.model
def trials(n, shape=()):
    p = bd.sample("p", dist.Beta(1, 1))
    bd.deterministic("odds", p / (1 - p))
    bd.observe("x", dist.Binomial(n, p), shape=shape)


def kinds(found):
    return [problem.kind for problem in found.problems]


def inverse_mean(data):
    return 1 / data["x"].mean()


def test_the_inverse_of_a_mean_of_waits_has_as_many_moments_as_there_are_waits_less_one():
    def of(n, loss=QUADRATIC):
        return bd.risk(waits(n), {"mle": inverse_mean, "one": lambda d: 1}, loss, target="rate", at={"rate": 1}, seed=0)

    with pytest.warns(bd.FitWarning, match="risk of 'mle'.*rate = 1"):
        one, two = of(1), of(2)
    assert one.risk[0] == one.bias[0] == two.risk[0] == two.mse[0] == np.inf
    assert np.isfinite(two.bias[0]) and two.risk[1] == 0 and two.dominates("one", "mle")
    with pytest.warns(bd.FitWarning, match="mean squared error of 'mle'"):
        absolute = of(2, bd.loss.Absolute())
    assert np.isfinite(absolute.risk[0]) and absolute.mse[0] == np.inf
    assert np.isfinite(of(3).mse).all()


def test_the_mean_of_cauchy_data_has_no_bias_and_their_median_a_finite_risk():
    rules = {"mean": lambda d: d["x"].mean(), "median": lambda d: jnp.median(d["x"])}
    with pytest.warns(bd.FitWarning, match="'mean'"):
        found = bd.risk(located(dist.Cauchy, 7), rules, QUADRATIC, target="mu", at={"mu": [0]}, seed=0)
    assert found.risk[0] == np.inf and np.isnan(found.bias[0]) and kinds(found) == ["infinite_loss"]
    assert np.isfinite(found.risk[1])
    bd.plot.risk(found).draw_without_rendering()


def test_a_pole_in_the_tail_is_seen_and_a_log_normal_is_not_taken_for_one():
    m = located(dist.Normal, 1)
    with pytest.warns(bd.FitWarning):
        found = bd.risk(m, {0: inverse_mean}, QUADRATIC, target="inverse", at={"mu": [3]}, seed=0)
    assert found.risk == np.inf and kinds(found) == ["infinite_loss"]
    rules = {"wide": lambda d: jnp.exp(2 * d["x"][0]), "capped": lambda d: 1 / jnp.maximum(d["x"][0], 0.01)}
    assert np.isfinite(bd.risk(m, rules, QUADRATIC, target="growth", at={"mu": [3]}, seed=0).risk).all()


@pytest.mark.parametrize(("n", "shape"), [(5, ()), (200, ()), (1, 60)])
def test_odds_are_infinite_when_all_succeed_however_rare_that_is(n, shape):
    def odds(added):
        return lambda d: (d["x"].sum() + added) / ((n - d["x"]).sum() + added)

    rules = {"plain": odds(0), "smoothed": odds(0.5)}
    with pytest.warns(bd.FitWarning, match="'plain'"):
        found = bd.risk(trials(n, shape), rules, QUADRATIC, target="odds", at={"p": [0.3]}, seed=0)
    total = n * (shape or 1)
    counts = np.arange(total + 1)
    exact = stats.binom.pmf(counts, total, 0.3) @ ((counts + 0.5) / (total - counts + 0.5) - 3 / 7) ** 2
    assert found.risk[0] == found.bias[0] == np.inf and kinds(found) == ["infinite_value"]
    assert abs(found.risk[1] - exact) <= LARGEST_Z * found.mcse[1] + 1e-9


def test_a_sum_that_diverges():
    m = bd.model(lambda: bd.observe("x", dist.Geometric(bd.sample("p", dist.Beta(1, 1)))))()
    rules = {base: lambda d, base=base: base ** d["x"] for base in (1.3, 1.5, 2)}
    with pytest.warns(bd.FitWarning):
        found = bd.risk(m, rules, QUADRATIC, target="p", at={"p": [0.5]}, seed=0)
    assert kinds(found)[0] == "divergent_sum" and len(found.problems) == 2
    assert found.risk[0].item() == pytest.approx(1 / (2 - 1.69) - 1 / (2 - 1.3) + 0.25, rel=1e-5)
    assert found.risk[1] == np.inf and found.bias[1].item() == pytest.approx(1.5, rel=1e-5)
    assert found.risk[2] == found.bias[2] == np.inf  # as an integer, 2 ** 64 would be 0


def test_the_error_of_a_risk_holds_that_of_a_simulated_rao_blackwell_estimator():
    m = located(dist.Normal, 4)
    improved = bd.rao_blackwell(
        m, lambda d: 30 * d["x"][0] - 29 * d["x"][1], lambda d: d["x"].sum(), at={"mu": [0]}, replicates=10_000, seed=0
    )
    found = bd.risk(m, {"improved": improved}, QUADRATIC, target="mu", at={"mu": [0]}, replicates=40_000, seed=0)
    # It is the mean of the data, but for noise with a variance of 1,741 / 200 that 200 data sets share at a time.
    assert abs(found.bias) < LARGEST_Z * found.bias_mcse and found.bias_mcse > 0.5 * (1741 / 10_000) ** 0.5
    assert abs(found.risk - 0.25) < LARGEST_Z * found.mcse
