"""Intrinsic losses against SciPy, and their estimates against worked answers."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, optimize, stats

from bayesdsl import dist
from bayesdsl.decision import estimate
from bayesdsl.decision.loss import Intrinsic
from bayesdsl.errors import FitWarning, ModelError
from bayesdsl.results.draws import as_draws

NORMAL_DISTANCES = {
    "kl": 0.4431471806,
    "hellinger": 0.2983890757,
    "tv": 0.3900656601,
    "kolmogorov": 0.345143587,
    "l2": 0.1002737359,
}
RATE_ESTIMATES = {"kl": 2.0, "hellinger": 2.178068482, "tv": 2.227151992, "kolmogorov": 2.227151992, "l2": 2.254606423}
GAMMA = np.random.default_rng(0).gamma(7, 1 / 3, 20_000)


def normal(theta):
    return dist.Normal(theta[0], theta[1])


def by_scipy(f, g, distance):
    if hasattr(f, "pmf"):
        x = np.arange(2000)
        p, q, total = f.pmf, g.pmf, lambda term: term(x).sum()
    else:
        tails = np.geomspace(1e-13, 0.5, 40)
        x = np.unique([[*each.ppf(tails), *each.isf(tails)] for each in (f, g)])
        x = np.unique(np.linspace(x[:-1], x[1:], 400))
        p, q, total = (
            f.pdf,
            g.pdf,
            lambda term: integrate.fixed_quad(
                lambda u: np.diff(x) @ term(x[:-1, None] + np.diff(x)[:, None] * u), 0, 1
            )[0],
        )
    if distance == "kolmogorov":
        return np.abs(f.cdf(x) - g.cdf(x)).max()
    terms = {
        "kl": lambda x: np.where(p(x) > 1e-200, p(x) * np.log((p(x) + 1e-300) / (q(x) + 1e-300)), 0),
        "hellinger": lambda x: (np.sqrt(p(x)) - np.sqrt(q(x))) ** 2,
        "tv": lambda x: np.abs(p(x) - q(x)) / 2,
        "l2": lambda x: (p(x) - q(x)) ** 2,
    }
    return total(terms[distance])


@pytest.mark.parametrize(("distance", "expected"), NORMAL_DISTANCES.items())
def test_distances_between_normals(distance, expected):
    assert Intrinsic(normal, distance)([0, 1], [1, 2]) == pytest.approx(expected, abs=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(("distance", "expected"), [("kolmogorov", 0.345143587), ("l2", 0.108911861)])
def test_only_l2_changes_with_a_map_of_the_data(distance, expected):
    loss = Intrinsic(lambda t: dist.TransformedDistribution(normal(t), dist.transforms.ExpTransform()), distance)
    assert loss([0, 1], [1, 2]) == pytest.approx(expected, abs=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "frozen", "theta", "action", "distances"),
    [
        (lambda t: dist.Uniform(*t), lambda t: stats.uniform(t[0], t[1] - t[0]), [1, 2], [0.5, 4], NORMAL_DISTANCES),
        (dist.Bernoulli, stats.bernoulli, 0.2, 0.7, NORMAL_DISTANCES),
        (dist.Poisson, stats.poisson, 300, 320, ["kl", "hellinger", "kolmogorov"]),
        (lambda t: dist.Binomial(20, t), lambda t: stats.binom(20, t), 0.2, 0.3, ["kl"]),
        (lambda t: dist.Gamma(t, 1.0), stats.gamma, 0.3, 2.5, ["kl"]),
        (dist.Cauchy, stats.cauchy, 0, 50, ["hellinger"]),
        (dist.Laplace, stats.laplace, 0, 0.7, ["l2"]),
        (lambda t: dist.Pareto(t, 2.0), lambda t: stats.pareto(2, scale=t), 1, 1.5, ["tv"]),
    ],
)
def test_distances_agree_with_scipy(family, frozen, theta, action, distances):
    for distance in distances:
        expected = by_scipy(frozen(theta), frozen(action), distance)
        assert Intrinsic(family, distance)(theta, action) == pytest.approx(expected, abs=1e-7)


@pytest.mark.slow
def test_the_loss_broadcasts_and_can_be_traced():
    loss = Intrinsic(normal, "kl")
    theta = np.array([[0, 1], [1, 2], [0, -1]])
    expected = [NORMAL_DISTANCES["kl"], 0, np.nan]
    np.testing.assert_allclose(loss(theta, [1, 2]), expected, atol=1e-9)
    np.testing.assert_allclose(jax.jit(jax.vmap(loss, (0, None)))(theta, jnp.array([1, 2])), expected, atol=1e-6)
    summed = Intrinsic(dist.Poisson, "l2")
    assert jax.jit(summed)(3, 4) == pytest.approx(by_scipy(stats.poisson(3), stats.poisson(4), "l2"), rel=1e-4)


@pytest.mark.parametrize(("distance", "expected"), RATE_ESTIMATES.items())
def test_estimates_of_a_rate(distance, expected):
    found = estimate(GAMMA, Intrinsic(dist.Exponential, distance))
    assert abs(found.value - expected) < 4 * found.mcse


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", [lambda mean: dist.Weibull(mean, 1.0), lambda mean: dist.Exponential(math.pow(mean, -1))]
)
def test_estimates_follow_a_reparametrisation_with_or_without_a_formula(family):
    rate = estimate(GAMMA, Intrinsic(dist.Exponential, "tv"))
    mean = estimate(1 / GAMMA, Intrinsic(family, "tv"))
    assert abs(1 / mean.value - rate.value) < 0.1 * rate.mcse
    assert mean.expected_loss == pytest.approx(rate.expected_loss, rel=1e-4)


def test_the_end_of_a_uniform():
    draws = 3.4 * (1 + np.random.default_rng(0).pareto(6, 20_000))
    found = estimate(draws, Intrinsic(lambda t: dist.Uniform(0, t), "hellinger"))
    assert abs(found.value - 3.800942157) < 4 * found.mcse
    with pytest.warns(FitWarning, match="looks infinite"):
        assert estimate(draws, Intrinsic(lambda t: dist.Uniform(0, t), "kl")).expected_loss == np.inf


def test_both_ends_of_a_uniform():
    rng = np.random.default_rng(0)
    slack = 2.7 / rng.beta(5, 2, 20_000) - 2.7
    share = rng.random(20_000)
    draws = as_draws(np.c_[0.7 - share * slack, 3.4 + (1 - share) * slack], chains=False)
    found = estimate(draws, Intrinsic(lambda t: dist.Uniform(t[0], t[1]), "hellinger"))
    assert (abs(found.value - [0.2961554458, 3.803844554]) < 4 * found.mcse).all()
    assert isinstance(found.expected_loss, float)


@pytest.mark.slow
def test_a_vector_with_no_formula():
    theta = np.c_[np.random.default_rng(0).normal(size=4000), GAMMA[:4000]]
    found = estimate(as_draws(theta, chains=False), Intrinsic(lambda t: dist.Laplace(t[0], t[1]), "kl"))

    def risk(action):
        gap, ratio = np.abs(theta[:, 0] - action[0]), theta[:, 1] / action[1]
        return np.mean(ratio * np.exp(-gap / theta[:, 1]) + gap / action[1] - np.log(ratio) - 1)

    best = optimize.minimize(risk, [0, 2])
    assert (abs(found.value - best.x) < found.mcse).all()
    assert found.expected_loss == pytest.approx(best.fun, rel=0.02)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Intrinsic(dist.Normal, "wasserstein"), "Use one of"),
        (lambda: Intrinsic(dist.Normal(), "kl"), "function from theta"),
        (lambda: Intrinsic(stats.norm, "kl"), "bd.dist"),
        (lambda: Intrinsic(normal, "kl"), "scalar distribution"),
        (lambda: Intrinsic(dist.Exponential, "kl"), "include -1"),
    ],
)
def test_bad_families_are_refused(make, cause):
    with pytest.raises(ModelError, match=cause):
        estimate([-1.0, 2.0], make())
