"""Log densities against SciPy and closed forms, at the edges too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.dist import constraints, transforms

COV = np.array([[2.0, 0.6], [0.6, 1.0]])
WIDE = 0.5 ** np.abs(np.subtract.outer(np.arange(10), np.arange(10)))
W = np.array([0.2, 0.3, 0.5])
REALS = [-40.0, -1.0, 0.0, 1e-160, 0.3, 1.0, 2.5, 300.0]
COUNTS = [-1, 0, 0.5, 1, 2, 7, 8, 500]


def density_of(make):
    """The log density of `x`, whose distribution is made from the unknown `s`."""

    @bd.model
    def m():
        bd.sample("x", make(bd.sample("s", dist.Flat())))

    density = bd.log_density(m())
    return lambda s, x: density({"s": s, "x": x})


def mixed(*weighted):
    return lambda x: special.logsumexp([np.log(weight) + log_density(x) for weight, log_density in weighted], axis=0)


def certain_zero(x):
    return np.where(x == 0, 0, -np.inf)


def truncated(law, low, high):
    log_mass = np.log(law.sf(low) - law.sf(high))
    return lambda x: np.where((low <= x) & (x <= high), law.logpdf(x) - log_mass, -np.inf)


def labels(probs):
    return stats.rv_discrete(values=(range(len(probs)), probs)).logpmf


# Each is right at s = 2, and has an invalid parameter at s = -1.
SCALARS = {
    "Normal": (lambda s: dist.Normal(1, s), stats.norm(1, 2).logpdf),
    "LogNormal": (lambda s: dist.LogNormal(1, s), stats.lognorm(2, scale=np.e).logpdf),
    "HalfNormal": (dist.HalfNormal, stats.halfnorm(0, 2).logpdf),
    "HalfCauchy": (dist.HalfCauchy, stats.halfcauchy(0, 2).logpdf),
    "StudentT": (lambda s: dist.StudentT(s, 1, 3), stats.t(2, 1, 3).logpdf),
    "Laplace": (lambda s: dist.Laplace(1, s), stats.laplace(1, 2).logpdf),
    "Exponential": (dist.Exponential, stats.expon(0, 0.5).logpdf),
    "Gamma": (lambda s: dist.Gamma(s, 3), stats.gamma(2, 0, 1 / 3).logpdf),
    "Gamma of shape one": (lambda s: dist.Gamma(1, s), stats.expon(0, 0.5).logpdf),
    "Chi2": (dist.Chi2, stats.chi2(2).logpdf),
    "InverseGamma": (lambda s: dist.InverseGamma(3, s), stats.invgamma(3, 0, 2).logpdf),
    "Weibull": (lambda s: dist.Weibull(3, s), stats.weibull_min(2, 0, 3).logpdf),
    "Beta": (lambda s: dist.Beta(s, 1), stats.beta(2, 1).logpdf),
    "Pareto": (lambda s: dist.Pareto(1, s), stats.pareto(2).logpdf),
    "Uniform": (lambda s: dist.Uniform(0, s), stats.uniform(0, 2).logpdf),
    "far tail": (lambda s: dist.TruncatedNormal(-90, s, low=0, high=1), stats.truncnorm(45, 45.5, -90, 2).logpdf),
    "one end": (lambda s: dist.TruncatedNormal(90, s, high=1), stats.truncnorm(-np.inf, -44.5, 90, 2).logpdf),
    "infinite end": (lambda s: dist.TruncatedNormal(0, s, low=0, high=np.inf), stats.halfnorm(0, 2).logpdf),
    "truncated Cauchy": (lambda s: dist.TruncatedCauchy(1, s, low=0), truncated(stats.cauchy(1, 2), 0, np.inf)),
    "truncated Logistic": (
        lambda s: dist.TruncatedDistribution(dist.Logistic(-90, s), low=0, high=1),
        truncated(stats.logistic(-90, 2), 0, 1),
    ),
    "folded": (
        lambda s: dist.FoldedDistribution(dist.Normal(1, s)),
        lambda x: np.where(x < 0, -np.inf, np.logaddexp(*stats.norm(1, 2).logpdf([x, -x]))),
    ),
    "folded Uniform": (
        lambda s: dist.FoldedDistribution(dist.Uniform(-0.5, s)),
        lambda x: np.log(np.select([x < 0, x <= 0.5, x <= 2], [0, 0.8, 0.4], 0)),
    ),
    "shifted": (
        lambda s: dist.TransformedDistribution(dist.Exponential(s), transforms.AffineTransform(s - 1, 3)),
        stats.expon(1, 1.5).logpdf,
    ),
    "mixture of one family": (
        lambda s: dist.Mixture(dist.Categorical(np.array([1, 3])), dist.Exponential(s * np.array([1, 0.25]))),
        mixed((0.25, stats.expon(0, 0.5).logpdf), (0.75, stats.expon(0, 2).logpdf)),
    ),
    "mixture of supports": (
        lambda s: dist.MixtureGeneral(
            dist.Categorical(np.array([0.25, 0.75])), [dist.LogNormal(0, s), dist.Normal()], support=constraints.real
        ),
        mixed((0.25, stats.lognorm(2).logpdf), (0.75, stats.norm.logpdf)),
    ),
    "hurdle": (
        lambda s: dist.HurdleLogNormal(0.3, 0, s),
        mixed((0.3, certain_zero), (0.7, stats.lognorm(2).logpdf)),
    ),
}
COUNTING = {
    "Poisson": (dist.Poisson, stats.poisson(2).logpmf),
    "Bernoulli": (lambda s: dist.Bernoulli(s / 2), stats.bernoulli(1).logpmf),
    "Binomial": (lambda s: dist.Binomial(7, s / 5), stats.binom(7, 0.4).logpmf),
    "Binomial by logits": (lambda s: dist.Binomial(7, logits=jnp.log(s)), stats.binom(7, 2 / 3).logpmf),
    "Geometric": (lambda s: dist.Geometric(s / 5), stats.geom(0.4, -1).logpmf),
    "NegativeBinomial": (lambda s: dist.NegativeBinomial(3, s / 5), stats.nbinom(3, 0.6).logpmf),
    "NegativeBinomial2": (lambda s: dist.NegativeBinomial2(s, 3), stats.nbinom(3, 0.6).logpmf),
    "GammaPoisson": (lambda s: dist.GammaPoisson(30, s), stats.nbinom(30, 2 / 3).logpmf),
    "BetaBinomial": (lambda s: dist.BetaBinomial(s, 30, 7), stats.betabinom(7, 2, 30).logpmf),
    "Categorical": (lambda s: dist.Categorical(jnp.array([s, 0, 6])), labels([0.25, 0, 0.75])),
    "Categorical by logits": (
        lambda s: dist.Categorical(logits=jnp.log(jnp.array([s, 0, 6]))),
        labels([0.25, 0, 0.75]),
    ),
    "OrderedLogistic": (
        lambda s: dist.OrderedLogistic(-60.0, jnp.array([0, s])),
        labels([special.expit(60), special.expit(-60) - special.expit(-62), special.expit(-62)]),
    ),
    "zero-inflated": (
        lambda s: dist.ZeroInflatedPoisson(0.3, s),
        mixed((0.3, certain_zero), (0.7, stats.poisson(2).logpmf)),
    ),
    "zero-inflated by logits": (
        lambda s: dist.ZeroInflatedDistribution(dist.Binomial(7, s / 2), gate_logits=0.0),
        mixed((0.5, certain_zero), (0.5, stats.binom(7, 1).logpmf)),
    ),
}
JOINT = {
    "MultivariateNormal": (
        lambda s: dist.MultivariateNormal(1, s * COV),
        stats.multivariate_normal([1, 1], 2 * COV).logpdf,
        [[0.3, -2]],
    ),
    "by precision": (
        lambda s: dist.MultivariateNormal(0, precision_matrix=s * WIDE),
        stats.multivariate_normal(None, np.linalg.inv(2 * WIDE)).logpdf,
        [np.arange(10.0)],
    ),
    "Dirichlet": (lambda s: dist.Dirichlet(s * W), stats.dirichlet(2 * W).logpdf, [[0.1, 0.2, 0.7]]),
    "Multinomial": (
        lambda s: dist.Multinomial(4, jnp.array([s, 0, 6])),
        stats.multinomial(4, [0.25, 0, 0.75]).logpmf,
        [[1, 0, 3], [1, 1, 2], [1, 0, 2]],
    ),
    "Multinomial by logits": (
        lambda s: dist.Multinomial(4, logits=jnp.log(jnp.array([s, 0, 6]))),
        stats.multinomial(4, [0.25, 0, 0.75]).logpmf,
        [[1, 0, 3], [1, 1, 2]],
    ),
    "Wishart": (lambda s: dist.Wishart(2 * s, COV), stats.wishart(4, COV).logpdf, [COV + 1]),
    "InverseWishart": (lambda s: dist.InverseWishart(4, s * COV), stats.invwishart(4, 2 * COV).logpdf, [COV + 1]),
}
CASES = {name: (*case, REALS) for name, case in SCALARS.items()}
CASES |= {name: (*case, COUNTS) for name, case in COUNTING.items()} | JOINT


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_values_gradients_and_invalid_parameters(name):
    make, reference, points = CASES[name]
    points, step = np.array(points, float), 1e-6
    with np.errstate(all="ignore"):
        expected = np.array([reference(x) for x in points])
    with jax.enable_x64():
        table = jax.vmap(jax.vmap(jax.value_and_grad(density_of(make)), (None, 0)), (0, None))
        values, slopes = map(np.asarray, jax.jit(table)(np.array([2, 2 - step, -1, np.nan]), points))
    np.testing.assert_allclose(values[0], expected, rtol=1e-9, atol=1e-10)
    assert (values[2:] == -np.inf).all()
    smooth = np.isfinite(values[:2]).all(0) & (expected > -1e5)
    np.testing.assert_allclose(slopes[0, smooth], (values[0, smooth] - values[1, smooth]) / step, rtol=1e-3, atol=1e-4)
    assert np.isfinite(slopes[:, np.abs(points.reshape(len(points), -1)[:, 0]) != 1e-160]).all()


@pytest.mark.parametrize(
    ("family", "slope"),
    [
        (dist.Poisson, -1),
        (lambda rate: dist.ZeroInflatedPoisson(0.5, rate), -special.expit(-2)),
        (lambda rate: dist.Binomial(1, rate / 4), -1 / 2),
    ],
)
def test_no_exposure_gives_no_events_and_a_finite_gradient(family, slope):
    @bd.model
    def m(hours, events):
        bd.observe("events", family(bd.sample("rate", dist.Flat(constraints.positive)) * hours), events)

    assert jax.grad(bd.log_density(m([0, 1], [0, 0])))({"rate": 2.0})["rate"] == pytest.approx(slope, rel=1e-5)


@pytest.mark.parametrize("hidden", [np.nan, 0.0, -1.0])
def test_what_a_mask_hides_reaches_neither_density_nor_gradient(hidden):
    @bd.model
    def m(x, y, exists):
        a = bd.sample("a", dist.Flat())
        bd.observe("y", dist.Normal(a * x, a * jnp.sqrt(x)), y, where=exists)

    value, slope = jax.value_and_grad(bd.log_density(m([1, hidden], [3, np.nan], [True, False])))({"a": 1.0})
    assert (value, slope["a"]) == pytest.approx((stats.norm.logpdf(3, 1, 1), 5))


def test_nan_behind_a_where_does_not_reach_the_gradient():
    m = bd.model(lambda x: bd.factor("f", jnp.where(jnp.isnan(x), 0, bd.sample("a", dist.Flat()) * x)))([2, np.nan])
    assert jax.grad(bd.log_density(m))({"a": 1.0})["a"] == 2


@pytest.mark.parametrize("link", [jax.nn.sigmoid, jax.scipy.special.expit, lambda x: 1 / (1 + jnp.exp(-x))])
def test_probabilities_are_not_clamped(link):
    assert density_of(lambda s: dist.Bernoulli(link(s)))(100.0, 0) == pytest.approx(-100)


def test_precision_follows_the_caller():
    density = density_of(lambda s: dist.Gamma(s, np.array(3.0)))
    single = density(2.0, 0.3)
    with jax.enable_x64():
        double = density(2.0, 0.3)
    assert (single.dtype, double.dtype, density(2.0, 0.3).dtype) == (np.float32, np.float64, np.float32)
    assert float(single) == pytest.approx(float(double), rel=1e-5)


def test_flat_priors():
    assert density_of(lambda s: dist.Flat(constraints.positive))(0.0, 5.0) == 0
    assert density_of(lambda s: dist.Flat(constraints.greater_than(s)))(6.0, 5.0) == -np.inf
    assert density_of(lambda s: dist.Flat(constraints.interval(1, 5)))(0.0, 2.0) == pytest.approx(-np.log(4))
    assert density_of(lambda s: dist.LogFlat())(0.0, 5.0) == pytest.approx(-np.log(5))
    assert density_of(lambda s: dist.Flat())(0.0, np.inf) == -np.inf


def test_wrong_values_are_refused():
    density = bd.log_density(bd.model(lambda: bd.sample("a", dist.Normal(), shape=2))())
    for values, words in [({}, "needs a value for 'a'"), ({"a": 1.0}, r"shape \(2,\)"), ({"b": 1.0}, "'b'")]:
        with pytest.raises(bd.ModelError, match=words):
            density(values)
