"""`estimate` and `interval` of a distribution, against closed forms."""

import numpy as np
import pytest
from scipy import special, stats

import bayesdsl as bd
from bayesdsl import dist, loss

GAMMA = stats.gamma(7, scale=1 / 3)


@pytest.mark.parametrize(
    ("law", "of_error", "value", "expected"),
    [
        (dist.Gamma(7.0, 3.0), loss.Quadratic(), 7 / 3, 7 / 9),
        (GAMMA, loss.Quadratic(weight=lambda t: 1 / t), 2, 1 / 3),
        (GAMMA, loss.Linear(under=3, over=1), GAMMA.ppf(0.75), None),
        (GAMMA, loss.Relative(), 5 / 3, 1 / 6),
        (GAMMA, loss.Stein(), 2, special.digamma(7) - np.log(6)),
        (GAMMA, loss.LogQuadratic(), np.exp(special.digamma(7)) / 3, special.polygamma(1, 7)),
        (stats.norm(1, 2), loss.Linex(5), 1 - 5 * 4 / 2, 50),
        (stats.norm(1e6, 1), loss.Absolute(), 1e6, np.sqrt(2 / np.pi)),
        (stats.beta(0.3, 0.5), loss.Quadratic(), 0.375, stats.beta(0.3, 0.5).var()),
        (stats.t(2.5), loss.Quadratic(), 0, 5),
        (stats.poisson(3.5), loss.ZeroOne(), 3, 1 - stats.poisson(3.5).pmf(3)),
        (stats.nbinom(3, 0.01), loss.Quadratic(), 297, 29700),
        (stats.bernoulli(0.3), loss.Quadratic(), 0.3, 0.21),
        (stats.lognorm(1.5), lambda t, a: (t - a) ** 2, np.exp(1.125), stats.lognorm(1.5).var()),
        (stats.binom(2, 0.4), lambda t, a: np.array([[0, 1, 1], [1, 0, 1], [9, 9, 0]])[t, a], 2, 0.84),
    ],
)
def test_estimates(law, of_error, value, expected):
    found = bd.estimate(law, of_error)
    assert found.value == pytest.approx(value, rel=1e-6, abs=1e-8) and found.mcse == 0
    assert expected is None or found.expected_loss == pytest.approx(expected, rel=1e-6)


def test_an_intrinsic_estimate():
    assert bd.estimate(GAMMA, loss.Intrinsic(dist.Exponential, "kl")).value == pytest.approx(2, rel=1e-3)


@pytest.mark.parametrize(
    ("law", "of_error", "message"),
    [
        (stats.cauchy(), loss.Quadratic(), "no Bayes estimate"),
        (stats.expon(), loss.Stein(), "no Bayes estimate"),
        (stats.gamma(1.5), loss.Relative(), "no Bayes estimate"),
        (stats.expon(), loss.Linex(-1.5), "no Bayes estimate"),
        (stats.cauchy(), lambda t, a: (t - a) ** 2, "infinite"),
        (stats.geom(0.5), loss.Linex(-1), "no Bayes estimate"),
        (stats.norm(), loss.Stein(), "positive"),
        (stats.norm(), loss.ZeroOne(), "continuous"),
        (stats.norm([0, 1]), loss.Quadratic(), "scalar distribution"),
    ],
)
def test_an_estimate_that_does_not_exist_is_refused(law, of_error, message):
    with pytest.raises(bd.ModelError, match=message):
        bd.estimate(law, of_error)


def test_a_mean_may_have_an_infinite_expected_loss():
    with pytest.warns(bd.FitWarning, match="infinite"):
        found = bd.estimate(stats.t(2, loc=3))
    assert (found.value, found.expected_loss) == (pytest.approx(3), np.inf)
    with pytest.warns(bd.FitWarning, match="infinite"):
        assert bd.estimate(stats.zipf(3)).expected_loss == np.inf
    assert bd.estimate(stats.zipf(3.5)).expected_loss == pytest.approx(stats.zipf(3.5).var(), rel=0.05)


@pytest.mark.parametrize("law", [GAMMA, stats.cauchy(), stats.beta(0.5, 0.5), stats.poisson(7.3), stats.binom(9, 0.1)])
def test_intervals_are_quantiles(law):
    assert tuple(bd.interval(law, 0.9)) == pytest.approx(law.interval(0.9), rel=1e-7)
    assert tuple(bd.interval(law, 0.9, "upper")) == pytest.approx((-np.inf, law.ppf(0.9)), rel=1e-7)


def test_shortest_intervals():
    low, high = bd.interval(GAMMA, 0.9, "shortest")
    assert (GAMMA.cdf(high) - GAMMA.cdf(low), GAMMA.pdf(low)) == pytest.approx((0.9, GAMMA.pdf(high)), rel=1e-5)
    assert tuple(bd.interval(stats.expon(), 0.9, "shortest")) == pytest.approx((0, np.log(10)), abs=1e-7)
    assert tuple(bd.interval(stats.uniform(), 0.9, "shortest")) == pytest.approx((0.05, 0.95))
    counts = stats.poisson(7.3)
    windows = [(b - a, counts.cdf(a - 1) - counts.cdf(b), a, b) for b in range(20) for a in range(b + 1)]
    assert tuple(bd.interval(counts, 0.9, "shortest")) == min(each for each in windows if each[1] <= -0.9)[2:]


def test_a_von_mises_distribution_is_one_of_angles():
    assert bd.estimate(dist.VonMises(3.0, 4.0)).value == pytest.approx(3)
    assert tuple(bd.interval(dist.VonMises(3.0, 4.0))) == pytest.approx(stats.vonmises(4, loc=3).interval(0.95))
