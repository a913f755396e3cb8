"""Evidence and posteriors in closed form, against worked answers, SciPy and brute force."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import bayesdsl as bd
from bayesdsl import dist

X = np.array([1.2, -0.4, 2.3, 0.9, 1.7, 0.1, 3.1, 1.4])
GRID = np.arange(-3.5, 4)
Y = np.array([-1.6, -1.9, 0.4, 0.2, 1.9, 1.7, 3.6, 3.5])


def exact(m):
    found = bd.evidence(m)
    assert (found.method, found.mcse) == ("exact", 0)
    return pytest.approx(found.log, rel=1e-8)


def one_site(prior, likelihood, data, **options):
    return bd.model(lambda: bd.observe("y", likelihood(bd.sample("t", prior(), **options)), data))()


def test_a_normal_mean():
    m = one_site(lambda: dist.Normal(0, 2), lambda t: dist.Normal(t, 1.5), X)
    assert exact(m) == -14.12992442
    law = bd.posterior(m)["t"]
    assert isinstance(law, dist.Normal)
    assert [float(law.loc), float(law.scale) ** 2] == pytest.approx([1.202919708, 0.2627737226], rel=1e-8)


@pytest.mark.slow
def test_each_kind_of_pair():
    poisson = one_site(lambda: dist.Gamma(1, 0.5), dist.Poisson, [3, 0, 2, 4, 1])
    assert exact(poisson) == -10.0039241
    assert (bd.posterior(poisson)["t"].concentration, bd.posterior(poisson)["t"].rate) == (11, 5.5)
    binomial = one_site(lambda: dist.Beta(2, 3), lambda t: dist.Binomial(10, t), [7, 1], shape=2)
    assert exact(binomial) == stats.betabinom(10, 2, 3).logpmf([7, 1]).sum()
    assert bd.posterior(binomial)["t"].concentration0.tolist() == [6, 12]
    counts = one_site(lambda: dist.Dirichlet(np.arange(1.0, 4)), lambda t: dist.Multinomial(6, t), [1, 5, 0])
    assert exact(counts) == stats.dirichlet_multinomial.logpmf([1, 5, 0], [1, 2, 3], 6)
    uniform = one_site(lambda: dist.Pareto(0.5, 2), lambda t: dist.Uniform(0, t), [0.3, 1.5])
    assert exact(uniform) == np.log(2 * 0.25 / 4 / 1.5**4)
    assert (bd.posterior(uniform)["t"].scale, bd.posterior(uniform)["t"].alpha) == (1.5, 4)
    variance = one_site(lambda: dist.InverseGamma(3, 2), lambda t: dist.Normal(0, t**0.5), X)
    assert exact(variance) == stats.multivariate_t(np.zeros(8), np.eye(8) * 2 / 3, 6).logpdf(X)
    matrix = one_site(
        lambda: dist.Wishart(4.0, np.eye(2)), lambda t: dist.MultivariateNormal(0, precision_matrix=t), X[:2]
    )
    assert exact(matrix) == stats.multivariate_t(np.zeros(2), np.eye(2) / 3, 3).logpdf(X[:2])


@pytest.mark.parametrize("unit", [1, 1e-7, 1e7])
def test_normal_gamma_at_any_scale(unit):
    @bd.model
    def normal_gamma(x):
        w = bd.sample("w", dist.Gamma(3, 2 * unit**2))
        bd.observe("x", dist.Normal(bd.sample("mu", dist.Normal(0.5 * unit, (2 * w) ** -0.5)), w**-0.5), x)

    assert exact(normal_gamma(X * unit)) == -13.76237684 - 8 * np.log(unit)
    w, mu = bd.posterior(normal_gamma(X * unit)).values()
    assert [w.concentration, w.rate / unit**2] == pytest.approx([7, 6.9505], rel=1e-8)
    assert [mu.df, mu.loc / unit, (mu.scale / unit) ** 2] == pytest.approx([14, 1.13, 6.9505 / 70], rel=1e-8)


@pytest.mark.slow
def test_improper_priors_have_a_posterior_and_no_evidence():
    @bd.model
    def vague(x):
        bd.observe("x", dist.Normal(bd.sample("mu", dist.Flat()), bd.sample("sd", dist.LogFlat())), x)

    laws = bd.posterior(vague(X))
    np.testing.assert_allclose(bd.hpd(laws["mu"]).intervals, [[0.3443592454, 2.230640755]], rtol=1e-6)
    np.testing.assert_allclose(bd.hpd(laws["sd"]).intervals, [[0.6626852845, 2.067047068]], rtol=1e-6)
    with pytest.raises(bd.ModelError, match=r"'mu', 'sd'.*improper.*proper prior.*fractional.*intrinsic"):
        bd.evidence(vague(X))
    for too_few in ([1.2], [2, 2, 2]):
        with pytest.raises(bd.ModelError, match="improper"):
            bd.posterior(vague(too_few))


def test_a_linear_model_with_known_variances():
    design = np.c_[np.ones(5), np.arange(5)]
    m = one_site(
        lambda: dist.MultivariateNormal(np.array([0.0, 1]), np.array([[4.0, 1], [1, 2]])),
        lambda b: dist.Normal(design @ b, np.array([0.5, 0.5, 1, 1, 2])),
        [1.1, 1.9, 3.4, 3.8, 5.6],
    )
    assert exact(m) == -7.62690644
    law = bd.posterior(m)["t"]
    np.testing.assert_allclose(law.loc, [0.9695306066, 1.039088663], rtol=1e-8)
    np.testing.assert_allclose(
        law.scale_tril @ law.scale_tril.T, [[0.1657974197, -0.07576173483], [-0.07576173483, 0.08097721658]], rtol=1e-8
    )


@pytest.mark.parametrize(("columns", "expected"), [(1, -21.50250304), (2, -12.59534099), (3, -16.30373651)])
def test_regressions_with_a_conjugate_prior(columns, expected):
    @bd.model
    def regression(design, y):
        v = bd.sample("v", dist.InverseGamma(2, 1))
        bd.observe("y", dist.Normal(design @ bd.sample("b", dist.Normal(0, (10 * v) ** 0.5), shape=columns), v**0.5), y)

    assert exact(regression(GRID[:, None] ** np.arange(columns), Y)) == expected


@pytest.mark.slow
def test_random_effects_and_a_long_walk():
    @bd.model
    def effects():
        u = bd.sample("u", dist.Normal(bd.sample("mu", dist.Flat()), 1), shape=3)
        bd.observe("y", dist.Normal(u, 2 / np.sqrt([2, 5, 10])), [2.1, 3.9, 5.2])

    mu, u = bd.posterior(effects()).values()
    assert [mu.loc, mu.scale**2] == pytest.approx([4.104950495, 0.6237623762], rel=1e-8)
    np.testing.assert_allclose((u.scale_tril**2).sum(1), [0.9438943894, 0.5676567657, 0.3366336634], rtol=1e-8)
    y, time = np.random.default_rng(0).normal(size=200).cumsum(), np.arange(1, 201)
    walk = one_site(
        lambda: dist.Markov(dist.Normal(), lambda x: dist.Normal(x, 1), 200), lambda x: dist.Normal(x, 2), y
    )
    assert exact(walk) == stats.multivariate_normal(cov=np.minimum.outer(time, time) + 4 * np.eye(200)).logpdf(y)


def test_a_change_point():
    counts = np.array([4, 5, 3, 6, 1, 0, 2, 0])

    @bd.model
    def change():
        k, early, late = (
            bd.sample("k", dist.DiscreteUniform(0, 7)),
            *(bd.sample(name, dist.Exponential(1)) for name in "ab"),
        )
        bd.observe("y", dist.Poisson(jnp.where(np.arange(8) < k, early, late)), counts)

    def part(y):
        return special.gammaln(1 + y.sum()) - (1 + y.sum()) * np.log(1 + len(y)) - special.gammaln(y + 1).sum()

    assert exact(change()) == special.logsumexp([part(counts[:k]) + part(counts[k:]) for k in range(8)]) - np.log(8)


@pytest.mark.slow
def test_hidden_states_and_a_discrete_posterior():
    table = np.array([[0.9, 0.1], [0.3, 0.7]])
    m = one_site(
        lambda: dist.Markov(dist.Bernoulli(0.5), lambda z: dist.Categorical(jnp.asarray(table)[z]), 8),
        lambda z: dist.Normal(2 * z, 1),
        X,
    )
    paths = np.array(list(itertools.product([0, 1], repeat=8)))
    logs = np.log(table[paths[:, :-1], paths[:, 1:]]).sum(1) + stats.norm.logpdf(X, 2 * paths).sum(1)
    assert exact(m) == special.logsumexp(logs) - np.log(2)
    chances = bd.posterior(one_site(lambda: dist.DiscreteUniform(3, 6), dist.Poisson, 5))["t"].probs
    np.testing.assert_allclose(chances, np.r_[0, 0, 0, special.softmax(stats.poisson.logpmf(5, [3, 4, 5, 6]))])


def test_missing_cells_and_a_model_with_no_unknowns():
    gappy = bd.model(
        lambda y: bd.observe("y", dist.Normal(bd.sample("t", dist.Normal(0, 2)), 1.5), y, missing="impute")
    )
    assert exact(gappy(np.r_[X, np.nan])) == -14.12992442
    assert exact(bd.fix(gappy(X), t=1)) == stats.norm.logpdf(X, 1, 1.5).sum()


def test_a_near_miss_is_not_called_exact():
    @bd.model
    def independent_priors():
        bd.observe("x", dist.Normal(bd.sample("mu", dist.Normal(0, 30)), bd.sample("w", dist.Gamma(3, 2)) ** -0.5), X)

    with pytest.raises(bd.ModelError, match="no closed form"):
        bd.evidence(independent_priors(), method="exact")
    with pytest.raises(bd.ModelError, match="no closed form"):
        bd.posterior(independent_priors())
