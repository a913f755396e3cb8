import math

import jax.numpy as jnp
import numpy as np
import pytest
from checks import LARGEST_Z
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.numerics import batching

pytestmark = pytest.mark.slow

QUADRATIC = bd.loss.Quadratic()


@bd.model
def binomial(n):
    p = bd.sample("p", dist.Beta(2.0, 3.0))
    bd.observe("x", dist.Binomial(n, p), 1)


@bd.model
def poisson():
    rate = bd.sample("rate", dist.LogFlat())
    bd.deterministic("none_in_three", jnp.exp(-3 * rate))
    bd.observe("x", dist.Poisson(rate))


@bd.model
def means(p):
    theta = bd.sample("theta", dist.Flat(), shape=p, dims="school")
    bd.deterministic("norm2", jnp.sum(theta**2))
    bd.observe("x", dist.Normal(theta, 1.0), np.zeros(p))


@bd.model
def normal(n):
    mu, v = bd.sample("mu", dist.Normal(0.0, 3.0)), bd.sample("v", dist.LogFlat())
    bd.observe("x", dist.Normal(mu, jnp.sqrt(v)), shape=n)


def assert_close(found, mcse, expected):
    assert np.all(abs(found.values - np.reshape(expected, found.shape)) <= LARGEST_Z * mcse.values + 1e-9), found


def on_an_axis(p):
    return {"theta": np.sqrt([0, 4, 25])[:, None] * np.eye(p)[0]}


def test_frequentist_and_integrated_risks_of_a_proportion():
    rules = {"mean": lambda d: (d["x"] + 2) / 15, "mle": lambda d: d["x"] / 10, "bayes": bd.BayesRule()}
    at = bd.risk(binomial(10), rules, QUADRATIC, target="p", at={"p": [0.3]}, seed=0)
    assert_close(at.risk, at.mcse, [0.01044444444, 0.021, 0.01044444444])
    assert at.method == "summation" and at.unconverged == 0
    assert not at.mcse[:2].any() and 0 < at.mcse.sel(estimator="bayes", point=0.3) < 1e-4
    integrated = bd.risk(binomial(10), rules, QUADRATIC, target="p", seed=0)
    assert_close(integrated.risk, integrated.mcse, [0.01333333333, 0.02, 0.01333333333])
    assert integrated.dominates("bayes", "mle") and not integrated.dominates("mean", "bayes")
    assert "Integrated risk" in repr(integrated)


def test_the_posterior_risks_of_a_proportion():
    p = bd.posterior(bd.model(lambda: bd.observe("x", dist.Binomial(10, bd.sample("p", dist.Beta(2.0, 3.0))), 7))())[
        "p"
    ]
    assert [p.variance + (p.mean - action) ** 2 for action in (0.6, 0.7)] == pytest.approx([0.015, 0.025], rel=1e-5)


def test_the_bayes_rule_uses_the_loss_of_the_call():
    medians = stats.beta(2 + np.arange(4), 6 - np.arange(4)).median()
    rules = {"median": lambda d: medians[d["x"]], "bayes": bd.BayesRule()}
    found = bd.risk(
        binomial(3), rules, lambda p, a: jnp.sum(abs(p - a)), target="p", at={"p": [0.05]}, replicates=8, seed=0
    )
    assert_close(found.risk[1], found.mcse[1], found.risk[0].values)


def test_variance_estimators(monkeypatch):
    monkeypatch.setattr(batching, "NUMBERS_AT_ONCE", 2**16)  # so that there are several batches
    rules = {c: lambda d, c=c: 10 * d["x"].var() / c for c in (9, 10, 11)}
    found = bd.risk(normal(10), rules, QUADRATIC, target="v", at={"v": [4, 8]}, seed=1)
    assert_close(found.risk[:, 0], found.mcse[:, 0], [3.555555556, 3.04, 2.909090909])
    assert_close(found.bias[:, 0], found.bias_mcse[:, 0], [0.0, -0.4, -0.7272727273])
    assert found.bias_mcse[0, 0] == pytest.approx(math.sqrt(3.555555556 / 10_000), rel=0.05)
    np.testing.assert_allclose(found.mse, found.risk)
    np.testing.assert_allclose(found.risk[:, 1], 4 * found.risk[:, 0])  # the random numbers are common
    assert found.dominates(10, 9) and found.dominates(11, 10)
    assert not found.dominates(9, 10) and not found.dominates(9, 9)


def test_an_absurd_unbiased_estimator_is_summed_far_into_the_tail():
    rules = {"unbiased": lambda d: (-2) ** d["x"], "plug-in": lambda d: math.exp(-3 * d["x"])}
    found = bd.risk(poisson(), rules, QUADRATIC, target="none_in_three", at={"rate": [1]})
    np.testing.assert_allclose(found.risk[:, 0], [20.08305817, 0.3327700019], rtol=1e-8)
    assert abs(found.bias[0, 0]) < 1e-9 and not found.mcse.any()


def test_counts_far_from_zero_and_counts_with_a_fixed_total_are_summed():
    found = bd.risk(poisson(), {"x": lambda d: d["x"]}, QUADRATIC, target="rate", at={"rate": [1e-3, 1e5]})
    np.testing.assert_allclose(found.risk[0], [1e-3, 1e5], rtol=1e-7)
    m = bd.model(lambda: bd.observe("x", dist.Multinomial(30, bd.sample("p", dist.Dirichlet(np.ones(3))))))()
    found = bd.risk(m, {"shares": lambda d: d["x"] / 30}, QUADRATIC, target="p", at={"p": [[0.2, 0.3, 0.5]]})
    assert found.risk.item() == pytest.approx(0.62 / 30, rel=1e-8)


def test_james_stein():
    def shrunk(d, least):
        return jnp.maximum(1 - 8 / jnp.sum(d["x"] ** 2), least) * d["x"]

    rules = {"x": lambda d: d["x"], "js": lambda d: shrunk(d, -np.inf), "plus": lambda d: shrunk(d, 0)}
    found = bd.risk(means(10), rules, QUADRATIC, target="theta", at=on_an_axis(10), seed=2)
    expected = [[10, 10, 10], [2.0, 4.375976601, 7.963960291], [1.25767387, 3.979922885, 7.962619572]]
    assert_close(found.risk, found.mcse, expected)
    assert found.dominates("js", "x") and found.dominates("plus", "js") and not found.dominates("x", "js")
    assert found.bias.dims == ("estimator", "point", "school")
    lines = bd.plot.risk(found).axes[0].get_lines()
    np.testing.assert_array_equal([line.get_ydata() for line in lines], found.risk)


def test_squared_norm():
    rules = {c: lambda d, c=c: jnp.sum(d["x"] ** 2) + c for c in (5, -5)}
    found = bd.risk(means(5), rules, QUADRATIC, target="norm2", at=on_an_axis(5), seed=3)
    assert_close(found.risk, found.mcse, [[110, 126, 210], [10, 26, 110]])
    assert found.dominates(-5, 5)


def test_a_uniform_model():
    m = bd.model(lambda: bd.observe("x", dist.Uniform(0.0, bd.sample("t", dist.LogFlat())), shape=6))()
    rules = {"mean": lambda d: 1.2 * d["x"].max(), "max": lambda d: max(d["x"]), "bayes": bd.BayesRule()}
    found = bd.risk(m, rules, QUADRATIC, target="t", at={"t": [1]}, replicates=400, seed=4)
    assert_close(found.risk, found.mcse, [0.02285714286, 0.03571428571, 0.02285714286])


def test_randomised_rules():
    chances = jnp.array([0.0, 0.1865569273, 1.0, 1.0])
    rules = {"test": lambda d: bd.Randomised([0.3, 0.6], [1 - chances[d["x"]], chances[d["x"]]])}
    found = bd.risk(binomial(3), rules, bd.loss.ZeroOne(), target="p", at={"p": [0.3, 0.6]})
    np.testing.assert_allclose(found.risk, 0.2982716049, rtol=1e-6)
    listed = bd.risk(binomial(3), {0: lambda d: dist.Bernoulli(d["x"] / 3)}, QUADRATIC, target="p", at={"p": [0.3]})
    assert listed.risk.item() == pytest.approx(0.21)
    rules = {0: lambda d: dist.Normal(d["x"] / 3, 0.5)}
    drawn = bd.risk(binomial(3), rules, QUADRATIC, target="p", at={"p": [0.3]}, seed=5)
    assert_close(drawn.risk, drawn.mcse, 0.07 + 0.25)


def test_censoring_is_not_dropped_in_silence():
    m = bd.model(lambda: bd.observe("x", dist.Normal(bd.sample("mu", dist.Flat()), 1), censored=(2, None)))()
    with pytest.warns(bd.FitWarning, match="without its censored= bounds"):
        bd.risk(m, {"x": lambda d: d["x"]}, QUADRATIC, target="mu", at={"mu": [0]}, replicates=10, seed=0)


def test_risks_that_cross_give_no_dominance():
    rules = {"mle": lambda d: d["x"] / 10, "zero": lambda d: 0}
    found = bd.risk(binomial(10), rules, QUADRATIC, target="p", at={"p": [0.01, 0.5]})
    assert not found.dominates("mle", "zero") and not found.dominates("zero", "mle")
    with pytest.raises(bd.ModelError, match="no estimator 'map'"):
        found.dominates("map", "mle")


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (lambda d: d["x"] / d["x"], "'mine' gives NaN for x = 0"),
        (lambda d: jnp.ones(2), r"returns shape \(2,\)"),
        (lambda d: d["y"], "asks for 'y'"),
        (lambda d: None, "must return real numbers"),
        (lambda d: bd.Randomised([0, 1], [0.5, 0.6]), "add up to 1"),
        (bd.BayesRule, "must be a function of the data"),
    ],
)
def test_bad_estimators_are_refused(rule, words):
    with pytest.raises(bd.ModelError, match=words):
        bd.risk(binomial(3), {"mine": rule}, QUADRATIC, target="p", at={"p": [0.3]})


def test_the_bayes_rule_for_a_vector():
    m = bd.model(lambda: bd.observe("x", dist.Normal(bd.sample("t", dist.Normal(), shape=3), 1)))()
    rules = {"mle": lambda d: d["x"], "bayes": bd.BayesRule()}
    found = bd.risk(m, rules, QUADRATIC, target="t", replicates=400, seed=0)
    assert_close(found.risk, found.mcse, [3, 1.5])
    assert found.bias.shape == (2, 1, 3)


def test_refits_with_two_equal_modes_estimate_their_middle():
    m = bd.model(lambda: bd.observe("x", dist.Normal(bd.sample("t", dist.Normal()) ** 2, 0.001)))()
    found = bd.risk(m, {"bayes": bd.BayesRule()}, QUADRATIC, target="t", at={"t": [1]}, replicates=20, seed=0)
    assert_close(found.risk, found.mcse, [1])
    assert found.unconverged == 0


@bd.model
def two_arms(a, b, n=4):
    arm = bd.index("arm", ["old", "new"], levels=["old", "new"])
    bd.observe("x", dist.Binomial(n, bd.sample("p", dist.Beta(a, b), dims="arm")[arm]))


@pytest.mark.slow
def test_bayes_rules_of_other_priors_and_losses_for_one_element():
    rules = {
        "own": bd.BayesRule(),
        "sceptic": bd.BayesRule(two_arms(2.0, 8.0)),
        "cautious": bd.BayesRule(loss=bd.loss.Linear(under=1, over=3)),
    }
    at = {"p": [[0.1, 0.6]]}
    found = bd.risk(two_arms(1.0, 1.0), rules, bd.loss.Quadratic(), target="p[new]", at=at, replicates=200, seed=0)
    x = np.arange(5)
    actions = np.array([(x + 1) / 6, (x + 2) / 14, stats.beta(x + 1, 5 - x).ppf(0.25)])
    exact = (actions - 0.6) ** 2 @ stats.binom(4, 0.6).pmf(x)
    assert found.method == "summation" and (found.mcse < 0.002).all()
    assert (abs(found.risk[:, 0] - exact) < 4 * found.mcse[:, 0]).all()


def test_a_bayes_rule_needs_the_data_and_the_target_of_the_study():
    @bd.model
    def other(name, size):
        bd.observe(name, dist.Binomial(4, bd.sample("p", dist.Beta(1.0, 1.0), shape=size)))

    for model, message in ((other("y", 2), "same names"), (other("x", 3), "same size")):
        with pytest.raises(bd.ModelError, match=message):
            bd.risk(two_arms(1.0, 1.0), {"rule": bd.BayesRule(model)}, bd.loss.Quadratic(), target="p")
    rules = {"rule": bd.BayesRule(two_arms(1.0, 1.0, n=2))}
    with pytest.raises(bd.ModelError, match="must allow all the data"):
        bd.risk(two_arms(1.0, 1.0), rules, bd.loss.Quadratic(), target="p", at={"p": [[0.5, 0.5]]})
    with pytest.raises(bd.ModelError, match="labels 'old', 'new'"):
        bd.risk(two_arms(1.0, 1.0), {"rule": bd.BayesRule()}, bd.loss.Quadratic(), target="p[newer]")
