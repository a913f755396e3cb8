import itertools
import math

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

import bayesdsl as bd
from bayesdsl import dist

X = np.array([-1.0, 0.5, 2.0])


def test_poisson_sample():
    def sample(lam):
        return dist.Poisson(lam).expand([5])

    assert bd.score(dist.Poisson, 1.5, pd.Series([3, 0, 2, 4, 1])) == pytest.approx(1.666666667)
    assert bd.fisher_information(sample, 1.5, with_mcse=True) == pytest.approx((3.333333333, 0))
    for exp in (jnp.exp, math.exp):
        assert bd.cramer_rao(sample, 1.5, lambda lam, exp=exp: exp(-lam)) == pytest.approx(0.01493612051)


@pytest.mark.parametrize("root", [jnp.sqrt, math.sqrt])
def test_bound_for_a_variance_with_the_mean_unknown(root):
    def sample(t):
        return dist.Normal(t[0], root(t[1])).expand([10])

    assert bd.cramer_rao(sample, [0, 4], lambda t: t[1]) == pytest.approx(3.2)
    np.testing.assert_allclose(bd.cramer_rao(sample, [0, 4]), np.diag([0.4, 3.2]), atol=1e-9)


def by_scipy(frozen, theta):
    steps = 1e-5 * np.eye(len(theta))
    law, pairs = frozen(theta), [(frozen(theta + step), frozen(theta - step)) for step in steps]
    name = "logpmf" if hasattr(law.dist, "pmf") else "logpdf"

    def terms(x):
        scores = np.array([getattr(up, name)(x) - getattr(down, name)(x) for up, down in pairs]) / 2e-5
        return scores[:, None] * scores * np.exp(getattr(law, name)(x))

    if name == "logpmf":
        return terms(np.arange(law.ppf(1 - 1e-15) + 1)).sum(-1)
    cuts = law.ppf(stats.norm.cdf(np.linspace(-7, 7, 29)))
    return sum(integrate.fixed_quad(terms, *ends, n=30)[0] for ends in itertools.pairwise(cuts))


@pytest.mark.parametrize(
    ("family", "frozen"),
    [
        (lambda t: dist.Gamma(*t), lambda t: stats.gamma(t[0], scale=1 / t[1])),
        (lambda t: dist.Weibull(*t), lambda t: stats.weibull_min(t[1], scale=t[0])),
        (lambda t: dist.Beta(*t), lambda t: stats.beta(*t)),
        (lambda t: dist.StudentT(t[0], t[1], t[1]), lambda t: stats.t(t[0], t[1], t[1])),
        (lambda t: dist.Logistic(*t), lambda t: stats.logistic(*t)),
        (lambda t: dist.Gumbel(*t), lambda t: stats.gumbel_r(*t)),
        (lambda t: dist.NegativeBinomial2(*t), lambda t: stats.nbinom(t[1], t[1] / t.sum())),
        (lambda t: dist.Truncated(dist.Normal(*t), low=1.0), lambda t: stats.truncnorm((1 - t[0]) / t[1], np.inf, *t)),
    ],
)
def test_agrees_with_scipy(family, frozen):
    theta = np.array([2.5, 1.7])
    information, error = bd.fisher_information(family, theta, with_mcse=True)
    np.testing.assert_allclose(information, by_scipy(frozen, theta), rtol=1e-7, atol=1e-8)
    assert not error.any()


def test_regression_sums_over_the_rows_that_exist():
    design, kept = np.stack([np.ones(3), X], 1), np.array([True, False, True])
    p = 1 / (1 + np.exp(-design @ [0.3, 1.0]))
    found = bd.fisher_information(lambda b: dist.Binomial(4, logits=design @ b).mask(kept), [0.3, 1.0])
    np.testing.assert_allclose(found, design.T * 4 * p * (1 - p) * kept @ design)
    assert bd.fisher_information(lambda b: dist.Gumbel(b * X, 0.01).mask(kept), 1e3) == pytest.approx(5e4, rel=1e-7)


@pytest.mark.slow
def test_vectors_of_data():
    def pair(r):
        return dist.MultivariateNormal(jnp.zeros(2), jnp.array([[1, r], [r, 1]]))

    assert bd.fisher_information(pair, 0.5) == pytest.approx(1.25 / 0.75**2)
    bound = bd.cramer_rao(lambda p: dist.Multinomial(10, jnp.append(p, 1 - p.sum())), [0.2, 0.3])
    np.testing.assert_allclose(bound, [[0.016, -0.006], [-0.006, 0.021]])


@pytest.mark.slow
def test_simulation_reports_its_error():
    def family(m):
        return dist.MultivariateStudentT(5.0, m * jnp.ones(2), jnp.eye(2))

    bound, error = bd.cramer_rao(family, 0.0, with_mcse=True)
    assert 0 < error < 0.01
    assert abs(bound - 9 / 14) < 4 * error


def test_only_what_is_identified_has_a_bound():
    def family(t):
        return dist.Normal(t[0] + t[1], 2.0)

    assert bd.cramer_rao(family, [1, 2], lambda t: t[0] + t[1]) == pytest.approx(4)
    with pytest.raises(bd.ModelError, match="singular"):
        bd.cramer_rao(family, [1, 2])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: bd.fisher_information(lambda t: dist.Uniform(0, t), 2), "support of the data moves"),
        (lambda: bd.score(lambda t: dist.Pareto(t, 2.0), 2, 3), "support of the data moves"),
        (lambda: bd.fisher_information(dist.Exponential, -1), "rate"),
        (lambda: bd.fisher_information(dist.Bernoulli, 0), "not finite"),
        (lambda: bd.fisher_information(dist.Poisson(1.0), 1), "must be a function"),
        (lambda: bd.score(dist.Poisson, 1, [2, -1]), "impossible"),
        (lambda: bd.score(lambda t: dist.Normal(t * X), 1, [2, 1]), "shape"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(bd.ModelError, match=words):
        call()
