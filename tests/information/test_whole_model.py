"""The score, information and Jeffreys' prior of bound models, against X'WX and Firth's penalised likelihood."""

import pickle

import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from checks import LARGEST_Z
from scipy import optimize, special, stats

import bayesdsl as bd
from bayesdsl import dist

RNG = np.random.default_rng(0)
X = np.c_[np.ones(12), RNG.normal(size=(12, 2))]
B = np.array([0.3, -0.8, 0.5])
Y = X @ B + RNG.normal(size=12)


@bd.model
def linear(design, y=None):
    bd.index("term", ["one", "dose", "age"], levels=["one", "dose", "age"])
    b, sd = bd.sample("b", dist.Normal(0, 5), dims="term"), bd.sample("sd", dist.HalfNormal(1))
    bd.deterministic("ratio", b[1] / b[2])
    bd.observe("y", dist.Normal(design @ b, sd), y)


@bd.model
def logistic(design, y, weights=1.0):
    a, b = bd.sample("a", dist.Normal(0, 5)), bd.sample("b", dist.Normal(0, 5), shape=design.shape[1] - 1)
    with numpyro.handlers.scale(scale=weights):
        bd.observe("y", dist.Bernoulli(logits=a + design[:, 1:] @ b), y)


def weighted_squares(design, b, weights=1):
    p = special.expit(design @ b)
    return design.T * (weights * p * (1 - p)) @ design


@pytest.mark.slow
def test_a_linear_regression_needs_only_its_design():
    at = {"b": B, "sd": 2}
    found, expected = bd.fisher_information(linear(X), at), np.diag([0, 0, 0, 6.0])
    expected[:3, :3] = X.T @ X / 4
    assert list(found.index) == list(found.columns) == ["b[one]", "b[dose]", "b[age]", "sd"]
    np.testing.assert_allclose(found, expected, atol=1e-12)
    covariance, slopes = np.linalg.inv(expected), np.array([0, 1 / B[2], -B[1] / B[2] ** 2, 0])
    np.testing.assert_allclose(bd.cramer_rao(linear(X), at), covariance, atol=1e-12)
    assert bd.cramer_rao(linear(X), at, "b[dose]") == pytest.approx(covariance[1, 1])
    for target in ("ratio", lambda theta: theta["b"][1] / theta["b"][2]):
        assert bd.cramer_rao(linear(X), at, target) == pytest.approx(slopes @ covariance @ slopes)
    residuals = Y - X @ B
    np.testing.assert_allclose(bd.score(linear(X, Y), at), [*X.T @ residuals / 4, residuals @ residuals / 8 - 6])
    without_dose = bd.fisher_information(bd.fix(linear(X), **{"b[dose]": 0}), at)
    np.testing.assert_allclose(without_dose, expected[np.ix_([0, 2, 3], [0, 2, 3])], atol=1e-12)


def test_weights_count_as_rows():
    weights = np.arange(1.0, 13)
    found = bd.fisher_information(logistic(X, Y > 0, weights), {"a": B[0], "b": B[1:]})
    np.testing.assert_allclose(found, weighted_squares(X, B, weights))


@pytest.mark.slow
def test_outcomes_add_up_and_a_simplex_loses_its_last_element():
    @bd.model
    def two_studies():
        p = bd.sample("p", dist.Dirichlet(np.ones(3)))
        bd.observe("counts", dist.Multinomial(10, p))
        bd.observe("failures", dist.NegativeBinomialProbs(4, p[0]), shape=2)

    found = bd.fisher_information(two_studies(), {"p": [0.2, 0.3, 0.5]})
    assert list(found.index) == ["p[0]", "p[1]"]
    np.testing.assert_allclose(found, 10 * (np.diag([5, 1 / 0.3]) + 2) + np.diag([8 / (0.2 * 0.64), 0]), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("y", [Y > 0, X[:, 1] > 0], ids=["overlapping", "separated"])
def test_the_mode_under_jeffreys_prior_is_firths_estimate(y):
    def penalised(b):
        return stats.bernoulli.logpmf(y, special.expit(X @ b)).sum() + np.linalg.slogdet(weighted_squares(X, b))[1] / 2

    m = bd.priors.jeffreys(logistic(X, y))
    bd.plan(m)  # which would refuse an improper posterior
    found = bd.map_estimate(m).values
    firth = optimize.minimize(lambda b: -penalised(b), np.zeros(3)).x
    np.testing.assert_allclose([found["a"], *found["b"]], firth, atol=1e-4)


@pytest.mark.slow
def test_the_posterior_of_a_regression_under_jeffreys_prior():
    """The prior is 1 / sd ** 4, so the precision is Gamma(12 / 2, squares / 2)."""
    m = pickle.loads(pickle.dumps(bd.priors.jeffreys(linear(X, Y))))
    fit, (b, (squares,), *_) = bd.fit(m, seed=0), np.linalg.lstsq(X, Y)
    sd = (squares / 2) ** 0.5 * special.poch(6, -0.5)
    rows = fit.summary().drop("ratio")
    assert (abs(rows["mean"] - [*b, sd]) < LARGEST_Z * rows["mcse"]).all()
    assert bd.predict(linear(X[:2]), fit, seed=0)["y"].shape[-1] == 2


@pytest.mark.slow
def test_jeffreys_prior_of_a_simplex_is_dirichlet():
    m = bd.model(lambda: bd.observe("k", dist.Categorical(bd.sample("p", dist.Dirichlet(np.ones(3)))), [0, 2]))()
    density, points = bd.log_density(bd.priors.jeffreys(m)), np.array([[0.2, 0.3, 0.5], [0.7, 0.1, 0.2]])
    found = [float(density({"p": p})) - stats.dirichlet.logpdf(p, [1.5, 0.5, 1.5]) for p in points]
    assert found[0] == pytest.approx(found[1], abs=1e-4)


@bd.model
def pooled(y):
    bd.observe("y", dist.Normal(bd.sample("u", dist.Normal(0, bd.sample("tau", dist.HalfNormal())), shape=2), 1), y)


@bd.model
def censored():
    bd.observe("t", dist.Exponential(bd.sample("rate", dist.Gamma(1, 1))), [1, jnp.nan], censored=(2, None))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: bd.fisher_information(linear(X), B), "dict"),
        (lambda: bd.fisher_information(linear(X), {"b": B, "sd": -1}), "scale"),
        (lambda: bd.fisher_information(linear(X), {"b": B, "sigma": 1}), "'sigma'"),
        (lambda: bd.fisher_information(pooled([1, 2]), {"tau": 1}), "no value for 'u'"),
        (lambda: bd.fisher_information(censored(), {"rate": 1}), "censored"),
        (lambda: bd.score(linear(X), {"b": B, "sd": 1}), "needs data"),
        (lambda: bd.priors.jeffreys(pooled([1, 2])), "pooled through 'tau'"),
        (lambda: bd.priors.jeffreys(linear(X[:, [0, 1, 1]], Y)), "singular"),
        (lambda: bd.fix(bd.priors.jeffreys(linear(X, Y)), sd=1), "bd.fix first"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(bd.ModelError, match=words):
        call()
