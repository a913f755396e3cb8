import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.dist import constraints

X = np.array([2.1, 0.7, 3.4, 1.5, 2.9, 1.0])


def flagged(verb, m, kind, *sites):
    """The result, which has this one problem and warns of it."""
    with pytest.warns(bd.FitWarning):
        found = verb(m)
    assert [(problem.kind, problem.sites) for problem in found.problems] == [(kind, sites)]
    return found


@bd.model
def single(prior, family=None, y=None):
    theta = bd.sample("theta", prior)
    if family is not None:
        bd.observe("y", family(theta), y)


@bd.model
def regression(x, y, prior=dist.Flat(), scale=None):  # noqa: B008
    beta = bd.sample("beta", prior, shape=x.shape[1])
    sigma = scale or bd.sample("sigma", dist.LogFlat())
    bd.observe("y", dist.Normal(x @ beta, sigma), y)


def test_the_mode_follows_the_coordinates_written():
    @bd.model
    def logit():
        p = bd.deterministic("p", 1 / (1 + jnp.exp(-bd.sample("eta", dist.Logistic(0, 1)))))
        bd.observe("x", dist.Binomial(10, p), 2)

    assert_allclose(bd.map_estimate(logit()).values["p"], 0.25, rtol=1e-9)
    m = single(dist.Uniform(0, 1), lambda p: dist.Binomial(10, p), 2)
    found = bd.map_estimate(m)
    assert_allclose([found.values["theta"], found.log_density], [0.2, stats.binom.logpmf(2, 10, 0.2)], rtol=1e-9)
    assert "theta = 0.2" in repr(found)
    assert not found.other_modes


@pytest.mark.parametrize(("location", "scale"), [(0, 1), (1e9, 1), (0, 1e-9), (1e9, 1e8)])
def test_a_normal_sample_at_any_scale(location, scale):
    y = location + scale * X
    found = bd.mle(regression(np.ones((6, 1)), y))
    assert_allclose([found.values["beta"][0], found.values["sigma"]], [y.mean(), y.std()], rtol=1e-7)
    assert_allclose(np.diag(found.information), [6 / y.var(), 12 / y.var()], rtol=1e-6)


@pytest.mark.slow
def test_the_maximal_likelihood_behind_bic():
    x, y = np.arange(-3.5, 4), [-1.6, -1.9, 0.4, 0.2, 1.9, 1.7, 3.6, 3.5]
    found = bd.mle(regression(np.vander(x, 3) * [1e7, 1e-7, 1], y, dist.Normal(0, 0.1)))
    assert_allclose(-2 * found.log_likelihood + 4 * np.log(8), 20.98032458, rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prior", "mode"),
    [
        (dist.Dirichlet(np.array([2.0, 3, 6])), [1 / 8, 2 / 8, 5 / 8]),
        (dist.Wishart(7.0, np.array([[4.0, 2], [2, 2]])), [[16, 8], [8, 8]]),
        (dist.InverseGamma(3.5, 4.454375), 0.9898611111111),
        (dist.Binomial(20, 0.32), 6),
    ],
)
def test_modes_on_each_kind_of_support(prior, mode):
    assert_allclose(bd.map_estimate(single(prior)).values["theta"], mode, rtol=1e-8)


@pytest.mark.parametrize(
    ("prior", "family", "y", "mode"),
    [
        (dist.Beta(1, 1), lambda p: dist.Binomial(10, p), 0, 0),
        (dist.Beta(1, 1), lambda p: dist.Binomial(10, p), 10, 1),
        (dist.HalfNormal(1.0), None, None, 0),
        (dist.LogFlat(), lambda t: dist.Uniform(0, t), X, 3.4),
        (dist.LogFlat(), lambda t: dist.Uniform(0, t), X * 1e9, 3.4e9),
        (dist.Dirichlet(np.ones(4)), lambda p: dist.Multinomial(8, p), [0, 2, 6, 0], [0, 0.25, 0.75, 0]),
        (dist.ImproperUniform(constraints.ordered_vector, (), (3,)), dist.Normal, [0.5, 3, 2], [0.5, 2.5, 2.5]),
    ],
)
def test_a_mode_on_a_boundary_is_given_and_said(prior, family, y, mode):
    found = flagged(bd.map_estimate, single(prior, family, y), "boundary", "theta")
    assert_allclose(found.values["theta"], mode, rtol=1e-8)
    assert found.boundary == ("theta",)
    assert found.problems[0] in repr(found)


@pytest.mark.slow
def test_bounds_that_are_other_sites():
    @bd.model
    def two_sided(x):
        low = bd.sample("low", dist.Flat())
        bd.observe("x", dist.Uniform(low, bd.sample("high", dist.Flat(constraints.greater_than(low)))), x)

    found = flagged(bd.mle, two_sided(X), "boundary", "low", "high")
    assert found.values == {"low": 0.7, "high": 3.4}
    assert_allclose(found.log_likelihood, -6 * np.log(2.7))
    with pytest.raises(bd.ModelError, match="boundary"):
        _ = found.information


@pytest.mark.parametrize("size", [4, 400])
def test_the_lasso_thresholds(size):
    y = np.linspace(-2.9, 3.3, size)
    found = bd.map_estimate(single(dist.Laplace(np.zeros(size), 0.5), dist.Normal, y))
    assert_allclose(found.values["theta"], np.sign(y) * np.maximum(np.abs(y) - 2, 0), rtol=1e-6)


@pytest.mark.slow
def test_corners_in_the_likelihood():
    y = np.append(X, 9.0)
    assert_allclose(bd.mle(single(dist.Flat(), dist.Laplace, y)).values["theta"], 2.1)

    @bd.model
    def quantile():
        residual = y - bd.sample("q", dist.Flat())
        bd.factor("check", -jnp.maximum(0.25 * residual, -0.75 * residual))

    assert_allclose(bd.mle(quantile()).values["q"], 1.0, rtol=1e-6)


def test_the_highest_of_several_modes():
    y = np.array([-0.2, 0.1, 30, 30.3, 30.5])
    found = bd.mle(single(dist.Normal(0, 1), dist.Cauchy, y))
    best = optimize.brentq(lambda t: ((y - t) / (1 + (y - t) ** 2)).sum(), 29, 31)
    assert_allclose(found.values["theta"], best, rtol=1e-9)
    assert len(found.other_modes) == 1


@pytest.mark.slow
def test_a_mixture_gives_its_regular_mode():
    @bd.model
    def mixture(y):
        weights = dist.Categorical(bd.sample("w", dist.Dirichlet(np.ones(2))))
        parts = dist.Normal(bd.sample("mu", dist.Normal(0, 100), shape=2), bd.sample("sd", dist.HalfNormal(5), shape=2))
        bd.observe("y", dist.MixtureSameFamily(weights, parts), y)

    found = flagged(bd.mle, mixture(np.concatenate([X, 40 + 2 * X, [60.0]])), "unbounded", "sd")
    assert found.values["sd"].min() > 0.5
    assert_allclose(found.values["mu"].min(), X.mean(), rtol=1e-6)


@pytest.mark.slow
def test_unbounded_densities_are_refused():
    @bd.model
    def schools(y, se):
        mu, tau = bd.sample("mu", dist.Normal(0, 5)), bd.sample("tau", dist.HalfCauchy(5))
        bd.observe("y", dist.Normal(bd.sample("theta", dist.Normal(mu, tau), shape=8), se), y)

    m = schools([28, 8, -3, 7, -1, 1, 18, 12.0], [15, 10, 16, 11, 9, 11, 10, 18.0])
    with pytest.raises(bd.ModelError, match=r"unbounded.*'tau'"):
        bd.map_estimate(m)
    assert_allclose(flagged(bd.mle, m, "not_pooled", "mu", "tau").values["theta"], [28, 8, -3, 7, -1, 1, 18, 12])
    for prior in (dist.Gamma(0.5, 1), dist.Gamma(0.99, 1), dist.Beta(2, 0.5), dist.Dirichlet(np.array([3, 0.5, 2]))):
        with pytest.raises(bd.ModelError, match=r"unbounded.*'theta'"):
            bd.map_estimate(single(prior))


@pytest.mark.parametrize("x", [[-2, -1, -0.5, 1, 2, 3], [1, 2, 3, 3, 4, 5], [10, 20, 30, 31, 40, 50]])
def test_separated_data_are_refused(x):
    m = single(
        dist.Normal(np.zeros(2), 5), lambda b: dist.Bernoulli(logits=b[0] + b[1] * np.array(x)), [0, 0, 0, 1, 1, 1]
    )
    with pytest.raises(bd.ModelError, match="'theta' goes to infinity"):
        bd.mle(m)
    b = bd.map_estimate(m).values["theta"]
    residuals = np.repeat([0, 1], 3) - special.expit(b[0] + b[1] * np.array(x))
    assert_allclose([residuals.sum(), residuals @ x], b / 25, atol=1e-9)


@pytest.mark.parametrize(("size", "combine"), [(2, jnp.sum), (2, jnp.prod), (400, jnp.sum)])
def test_a_ridge_is_said(size, combine):
    m = single(dist.Normal(np.zeros(size), 1), lambda t: dist.Normal(combine(t), 1), X)
    found = flagged(bd.mle, m, "ridge", "theta")
    assert_allclose(combine(found.values["theta"]), X.mean(), rtol=1e-6)


def test_thousands_of_parameters():
    rng = np.random.default_rng(0)
    y, hours = rng.poisson(5, 5000), 10 ** rng.uniform(-4, 4, 5000)
    m = single(dist.Gamma(np.full(5000, 2.0), 1), lambda rate: dist.Poisson(rate * hours), y)
    assert_allclose(bd.map_estimate(m).values["theta"], (y + 1) / (1 + hours), rtol=1e-7)
    with pytest.raises(bd.ModelError, match="at most 3,000"):
        bd.laplace(m)


def test_a_change_point_is_enumerated_and_many_labels_are_refused():
    @bd.model
    def change(y):
        at, rates = bd.sample("at", dist.DiscreteUniform(1, 7)), bd.sample("rates", dist.Gamma(2, 1), shape=2)
        bd.observe("y", dist.Poisson(jnp.where(np.arange(8) < at, rates[0], rates[1])), y)

    found = bd.mle(change([1, 2, 0, 9, 8, 11, 7, 10]))
    assert found.values["at"] == 3
    assert_allclose(found.values["rates"], [1, 9])
    with pytest.raises(bd.ModelError, match="'theta' is discrete"):
        bd.map_estimate(single(dist.Bernoulli(np.full(30, 0.5)), dist.Normal, np.zeros(30)))


def test_predictions_leave_the_mode_alone():
    @bd.model
    def with_new_rows(y):
        sigma = bd.sample("sigma", dist.Flat(constraints.positive))
        bd.observe("y", dist.Normal(0, sigma), y)
        bd.observe("new", dist.Normal(0, sigma), None, shape=50)

    for verb in (bd.map_estimate, bd.mle):
        assert verb(with_new_rows(X)).values == {"sigma": pytest.approx(np.sqrt((X**2).mean()))}
    with pytest.raises(bd.ModelError, match="depends on no unknown"):
        bd.mle(with_new_rows(None))


def test_a_hierarchy_with_a_regular_mode_still_names_its_pole():
    @bd.model
    def groups(y):
        effects = bd.sample("effects", dist.Normal(0, bd.sample("tau", dist.Flat(constraints.positive))), shape=400)
        bd.observe("y", dist.Normal(effects, 0.1), y)

    y = np.linspace(-9, 9, 400)
    tau = flagged(bd.map_estimate, groups(y), "unbounded", "tau").values["tau"]
    assert_allclose(tau, y.std() * tau**2 / (tau**2 + 0.01), rtol=1e-9)
    assert tau > 1
