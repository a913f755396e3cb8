"""Simulated and approximate evidence against quadrature and exact sums."""

import jax.numpy as jnp
import numpy as np
import pytest
from checks import LARGEST_Z
from devices.small_models import pumps
from scipy import special, stats

import bayesdsl as bd
from bayesdsl import dist

X = [-0.8, 0.1, 0.4, 1.0, 6.0]
COUNTS = [0, 1, 1, 2, 7, 9, 10]


def assert_close(found, expected, method=None):
    assert abs(found.log - expected) <= LARGEST_Z * found.mcse, f"{found}; not {expected}"
    assert 0 < found.mcse <= 0.02
    assert method in (None, found.method)


@bd.model
def located(family):
    bd.observe("x", family(bd.sample("mu", dist.Normal(0, 2)), bd.sample("s", dist.LogNormal(0, 0.5))), X)


@pytest.mark.parametrize("method", ["bridge", "importance", "prior"])
@pytest.mark.parametrize(("family", "expected"), [(dist.Normal, -14.45552374), (dist.Cauchy, -12.01029024)])
def test_normal_or_cauchy(method, family, expected):
    assert_close(bd.evidence(located(family), method=method, seed=0), expected, method)


@bd.model
def change_point(y):
    k, early, late = (
        bd.sample("k", dist.DiscreteUniform(0, len(y) - 1)),
        *(bd.sample(name, dist.LogNormal()) for name in "ab"),
    )
    bd.observe("y", dist.Poisson(jnp.where(np.arange(len(y)) < k, early, late)), y)


def evidence_of_the_change_point(y):
    logs = np.linspace(-7, 5, 2001)
    terms = stats.poisson.logpmf(np.array(y)[:, None], np.exp(logs))
    prior = stats.norm.logpdf(logs) + np.log(logs[1] - logs[0])
    splits = [
        special.logsumexp(terms[:k].sum(0) + prior) + special.logsumexp(terms[k:].sum(0) + prior) for k in range(len(y))
    ]
    return special.logsumexp(splits) - np.log(len(y))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["hierarchy", "change point"])
def test_the_stated_errors_are_about_right(case):
    y = [4, 5, 3, 6, 1, 3, 2, 0, 1, 1]
    m, expected = (pumps(), -36.57769499) if case == "hierarchy" else (change_point(y), evidence_of_the_change_point(y))
    z = [((found := bd.evidence(m, seed=seed)).log - expected) / found.mcse for seed in range(10)]
    assert stats.chi2.ppf(1e-5, 10) < np.square(z).sum() < stats.chi2.isf(1e-5, 10)


@bd.model
def poissons(count, shapes=1.0, summed=False):
    w, rates = bd.sample("w", dist.Dirichlet(np.ones(count))), bd.sample("rates", dist.Gamma(shapes, 0.2), shape=count)
    if summed:
        bd.observe("x", dist.MixtureSameFamily(dist.Categorical(w), dist.Poisson(rates)), COUNTS)
    else:
        bd.observe("x", dist.Poisson(rates[bd.sample("z", dist.Categorical(w), shape=7)]), COUNTS)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "expected"), [(2, -19.27723562), (3, -18.88141635)])
def test_a_mixture_covers_all_labellings(count, expected):
    assert_close(bd.evidence(poissons(count, summed=True), seed=0), expected, "bridge")
    assert_close(bd.evidence(poissons(count), method="bridge", seed=0), expected)


@pytest.mark.slow
def test_a_mixture_with_unequal_priors():
    shapes = np.array([1.0, 1.5])
    assert_close(
        bd.evidence(poissons(2, shapes, summed=True), seed=0), bd.evidence(poissons(2, shapes), method="exact").log
    )


@pytest.mark.slow
def test_chains_that_never_switch_give_the_same():
    y = np.random.default_rng(0).normal(np.repeat([-6, 6], 40))

    @bd.model
    def apart():
        bd.observe(
            "y",
            dist.Normal(bd.sample("mu", dist.Normal(0, 5), shape=2)[bd.sample("z", dist.Bernoulli(0.5), shape=80)], 1),
            y,
        )

    one_labelling = sum(stats.multivariate_normal(cov=np.eye(40) + 25).logpdf(half) for half in (y[:40], y[40:]))
    fit = bd.fit(apart(), seed=0, init={"mu": [-6, 6], "z": np.repeat([0, 1], 40)})
    assert_close(bd.evidence(apart(), fit=fit, seed=0), one_labelling - 79 * np.log(2))


@pytest.mark.slow
def test_an_unbounded_count_and_many_switches():
    @bd.model
    def trials():
        bd.observe("y", dist.Binomial(bd.sample("n", dist.Poisson(30)), bd.sample("p", dist.Beta(4, 4))), 12)

    n = np.arange(12, 200)
    assert_close(bd.evidence(trials(), seed=0), np.log(stats.poisson.pmf(n, 30) @ stats.betabinom.pmf(12, n, 4, 4)))
    rng = np.random.default_rng(0)
    design = np.linalg.qr(rng.normal(size=(30, 30)))[0]
    y = design @ rng.normal(0, 1 + 4 * (np.arange(30) < 5))

    @bd.model
    def selection():
        on, b = bd.sample("on", dist.Bernoulli(0.2), shape=30), bd.sample("b", dist.Normal(0, 4), shape=30)
        bd.observe("y", dist.Normal(design @ (on * b), 1), y)

    turned = design.T @ y
    assert_close(
        bd.evidence(selection(), seed=0),
        np.log(0.8 * stats.norm.pdf(turned) + 0.2 * stats.norm.pdf(turned, 0, 17**0.5)).sum(),
    )


def test_laplace_and_bic():
    y = np.random.default_rng(0).normal(size=50)
    m = bd.model(lambda: bd.observe("y", dist.Normal(bd.sample("mu", dist.Normal(0, 2)), 1), y))()
    assert bd.evidence(m, method="laplace").log == pytest.approx(
        stats.multivariate_normal(cov=np.eye(50) + 4).logpdf(y)
    )
    assert bd.evidence(m, method="bic").log == pytest.approx(stats.norm.logpdf(y, y.mean()).sum() - np.log(50) / 2)
    for summed in (False, True):
        with pytest.raises(bd.ModelError, match=r"regular models only.*mixture"):
            bd.evidence(poissons(2, summed=summed), method="bic")


@pytest.mark.slow
def test_refusals():
    @bd.model
    def weighed():
        bd.factor("penalty", -(bd.sample("x", dist.Normal()) ** 2))

    with pytest.raises(bd.ModelError, match=r"'penalty' is a factor.*normalising constant is unknown"):
        bd.evidence(weighed())
    with pytest.raises(bd.ModelError, match="method must be"):
        bd.evidence(pumps(), method="harmonic")
    with pytest.raises(bd.ModelError, match="this very model"):
        bd.evidence(located(dist.Cauchy), fit=bd.fit(pumps(), seed=0))


NUISANCE = np.linspace(-2, 2, 20)


@bd.model
def folded():
    """Two modes in mu, at 8.5 and -2.5, beside twenty unknowns that have no closed form."""
    bd.observe("x", dist.Normal((bd.sample("mu", dist.Normal(8, 10)) - 3) ** 2, 1), 30.0)
    bd.observe("y", dist.Normal(bd.sample("nu", dist.Logistic(0, 1), shape=20), 1), NUISANCE)


def evidence_of_the_folded():
    grid = np.linspace(-20, 20, 40_001)
    own = np.trapezoid(stats.norm.pdf(grid, 8, 10) * stats.norm.pdf(30, (grid - 3) ** 2), grid)
    others = np.trapezoid(stats.logistic.pdf(grid) * stats.norm.pdf(NUISANCE[:, None], grid), grid)
    return np.log(own) + np.log(others).sum()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["bridge", "importance"])
def test_separate_modes_among_many_unknowns(method):
    assert_close(bd.evidence(folded(), method=method, seed=0), evidence_of_the_folded(), method)


@pytest.mark.slow
def test_a_mode_that_a_given_fit_missed_is_counted():
    one_sided = bd.fit(folded(), seed=0, init={"mu": 8.5}, kernels={"mu": bd.kernels.RandomWalk()}, progress=False)
    assert one_sided["mu"].min() > 3
    with pytest.warns(bd.FitWarning, match="about 3[4-9]%"):  # by quadrature, 36.6% of the posterior was missed
        found = bd.evidence(folded(), fit=one_sided, seed=0)
    assert_close(found, evidence_of_the_folded())
    assert [problem.kind for problem in found.problems] == ["missed_mode"]
