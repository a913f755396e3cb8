"""Intrinsic losses of a whole data set, against closed forms and sums over SciPy's distributions."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, optimize, special, stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.decision.loss import Intrinsic

RNG = np.random.default_rng(0)
X = np.c_[np.ones(6), RNG.normal(size=6)]
THETA, ACTION = np.array([0.3, -0.8]), np.array([0.1, -0.2])
DRAWS = THETA + RNG.normal(size=(2000, 2)) @ [[0.5, 0.2], [0, 0.4]]


def by_rows(f, g):
    """The entropy and Hellinger losses of independent rows."""
    if hasattr(f.dist, "pmf"):
        p, q = (each.pmf(np.arange(400)[:, None]) for each in (f, g))
        divergences, affinities = special.rel_entr(p, q).sum(0), np.sqrt(p * q).sum(0)
    else:

        def integrands(x):
            return np.array([f.pdf(x) * (f.logpdf(x) - g.logpdf(x)), np.sqrt(f.pdf(x) * g.pdf(x))])

        divergences, affinities = integrate.quad_vec(integrands, np.min(f.support()[0]), np.inf)[0]
    return divergences.sum(), 2 - 2 * affinities.prod()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "same"),
    [
        (lambda eta: dist.Binomial(7, logits=eta), lambda eta: stats.binom(7, special.expit(eta))),
        (lambda eta: dist.Gamma(2 + jnp.exp(eta), 2), lambda eta: stats.gamma(2 + np.exp(eta), scale=0.5)),
        (lambda eta: dist.NegativeBinomial2(jnp.exp(eta), 3), lambda eta: stats.nbinom(3, 3 / (3 + np.exp(eta)))),
        (
            lambda eta: dist.Categorical(logits=eta[:, None] * np.arange(2)),
            lambda eta: stats.bernoulli(special.expit(eta)),
        ),
        (
            lambda eta: dist.MultivariateNormal(eta, jnp.diag(jnp.exp(eta))),
            lambda eta: stats.norm(eta, np.exp(eta / 2)),
        ),
    ],
)
def test_the_distance_is_that_of_all_rows_together(family, same):
    found = [Intrinsic(lambda b: family(X @ b), distance)(THETA, ACTION) for distance in ("kl", "hellinger")]
    np.testing.assert_allclose(found, by_rows(same(X @ THETA), same(X @ ACTION)), rtol=1e-6)


@bd.model
def linear(design, y=None):
    bd.observe("y", dist.Normal(design @ bd.sample("b", dist.Flat(), shape=2), bd.sample("sd", dist.LogFlat())), y)


@pytest.mark.slow
def test_the_losses_of_a_linear_model():
    squares = np.square(X @ (THETA - ACTION)).sum() / 4
    pair = {"b": THETA, "sd": 2}, {"b": ACTION, "sd": 2}
    assert Intrinsic(linear(X), "kl")(*pair) == pytest.approx(squares / 2)
    assert Intrinsic(linear(X), "hellinger")(*pair) == pytest.approx(2 - 2 * np.exp(-squares / 8))


@pytest.mark.slow
def test_the_entropy_estimate_of_a_linear_model_matches_the_predictive_moments():
    sd = np.exp(0.3 * np.random.default_rng(1).normal(size=2000))
    found = bd.estimate({"b": bd.as_draws(DRAWS, chains=False), "sd": sd}, Intrinsic(linear(X), "kl"))
    variance = np.mean(sd**2) + (DRAWS @ X.T).var(axis=0).mean()
    assert found.value.parameter.values.tolist() == ["b[0]", "b[1]", "sd"]
    np.testing.assert_allclose(found.value, [*DRAWS.mean(0), variance**0.5], atol=1e-3)
    np.testing.assert_allclose(found.mcse[:2], DRAWS.std(0) / 2000**0.5, rtol=0.2)


@pytest.mark.slow
def test_the_hellinger_estimate_of_a_poisson_regression():
    def risk(action):
        return np.mean(2 - 2 * np.exp(-np.square(np.exp(DRAWS @ X.T / 2) - np.exp(X @ action / 2)).sum(1) / 2))

    loss = Intrinsic(lambda b: dist.Poisson(jnp.exp(X @ b)), "hellinger")
    found, best = bd.estimate(bd.as_draws(DRAWS, chains=False), loss), optimize.minimize(risk, THETA)
    np.testing.assert_allclose([*found.value, found.expected_loss], [*best.x, best.fun], atol=1e-3)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: Intrinsic(linear(X), "tv")([0, 0, 1], [0, 0, 2]), "'kl' or 'hellinger'"),
        (lambda: Intrinsic(linear(X), "kl")(THETA, ACTION), "all 3 numbers"),
        (lambda: Intrinsic(lambda t: dist.Normal(t, np.ones(2)), "kl")(THETA, ACTION), "unclear"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(bd.ModelError, match=words):
        call()
