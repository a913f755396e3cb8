"""Bayes estimates against closed forms, and their errors against repeated runs."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from decision.shapes import autoregression
from scipy import stats

from bayesdsl.decision import estimate, loss
from bayesdsl.errors import FitWarning, ModelError
from bayesdsl.results.draws import as_draws

# The action and its expected loss when theta is Gamma(7, rate 3).
EXACT = [
    (loss.Quadratic(), 7 / 3, 7 / 9),
    (loss.Quadratic(weight=lambda theta: theta), 8 / 3, 56 / 27),
    (loss.Absolute(), 2.223212358, 0.689771244),
    (loss.Linear(under=3, over=1), 2.852822266, 1.195317086),
    (loss.Relative(), 5 / 3, 1 / 6),
    (loss.Stein(), 2, 0.08102486587),
    (loss.LogQuadratic(), 2.168795721, 0.153545178),
    (loss.Linex(2), 1.787889683, 1.0908873),
]


@pytest.mark.parametrize(("rule", "action", "expected_loss"), EXACT)
def test_gamma_posterior(rule, action, expected_loss):
    draws = np.random.default_rng(0).gamma(7, 1 / 3, 100_000)
    found = estimate(draws, rule)
    assert abs(found.value - action) < 4 * found.mcse
    assert abs(found.expected_loss - expected_loss) < 4 * stats.sem(rule(draws, action))
    assert f"{found.value:.3f}"[:4] in repr(found)


@pytest.mark.parametrize("rule", [*(row[0] for row in EXACT), lambda t, d: abs(t - d), lambda t, d: (t - d) ** 2 / d])
def test_errors_allow_for_autocorrelation(rule):
    runs = np.exp(0.3 * autoregression(np.random.default_rng(0), 0.8, (300, 2, 1500)))
    found = estimate(as_draws(np.moveaxis(runs, 0, -1), chains=True), rule)
    assert float(found.mcse.mean() / found.value.std()) == pytest.approx(1, abs=4 / math.sqrt(2 * 300))


@pytest.mark.parametrize("rule", [loss.Absolute(), loss.Linear(under=1, over=4)])
def test_no_draw_is_a_better_action(rule):
    draws = np.random.default_rng(0).normal(size=12)
    assert estimate(draws, rule).expected_loss == pytest.approx(min(rule(draws, draw).mean() for draw in draws))


def test_a_vector_site_keeps_its_labels():
    values = np.random.default_rng(0).normal(size=(2, 50, 3))
    draws = xr.DataArray(values, dims=("chain", "draw", "school"), coords={"school": list("abc")})
    found = estimate(draws.transpose("school", ...))
    xr.testing.assert_allclose(found.value, draws.mean(["chain", "draw"]))
    xr.testing.assert_allclose(found.expected_loss, draws.var(["chain", "draw"]))
    assert found.to_frame().index.tolist() == ["a", "b", "c"]
    assert "school" in repr(found)


def test_integers_booleans_and_constants():
    assert estimate(np.array([0, 0, 9, 9], dtype=np.uint8), loss.Absolute()).value == 0
    assert estimate([True, False, False, False]).value == 0.25
    certain = estimate(np.full(100, 0.1))
    assert (certain.value, certain.expected_loss, certain.mcse) == (0.1, 0, 0)


@pytest.mark.parametrize("weight", [jnp.exp, math.exp, np.exp])
def test_a_weight_runs_in_double_precision(weight):
    draws = np.random.default_rng(0).normal(size=100)
    expected = np.average(draws, weights=np.exp(draws))
    assert estimate(draws, loss.Quadratic(weight)).value == pytest.approx(expected, rel=1e-12)


def test_the_posterior_risk_of_two_rules_for_a_proportion():
    draws = np.random.default_rng(0).beta(9, 6, 100_000)
    assert abs(estimate(draws).expected_loss - 0.015) < 4 * stats.sem((draws - 0.6) ** 2)
    losses = loss.Quadratic()(draws, 0.7)
    assert abs(losses.mean() - 0.025) < 4 * stats.sem(losses)


def test_the_mode_needs_an_atom():
    rng = np.random.default_rng(0)
    counts = rng.poisson(2.5, 4000)
    found = estimate(counts, loss.ZeroOne())
    assert (found.value, found.expected_loss) == (2, pytest.approx(np.mean(counts != 2)))
    assert estimate(counts / 10, loss.ZeroOne()).value == 0.2
    assert estimate(rng.normal(size=4000) * (counts > 1), loss.ZeroOne()).value == 0
    with pytest.raises(ModelError, match="continuous"):
        estimate(np.repeat(rng.normal(size=4000), 1 + 5 * counts), loss.ZeroOne())


def test_linex_does_not_overflow():
    draws = np.random.default_rng(0).normal(size=4000)
    assert estimate(draws - 1e6, loss.Linex(1)).value + 1e6 == pytest.approx(-np.log(np.exp(-draws).mean()))
    assert estimate(draws, loss.Linex(1e-12)).value == pytest.approx(draws.mean())


@pytest.mark.parametrize(
    ("posterior", "rule"),
    [
        (stats.cauchy(), loss.Quadratic()),
        (stats.cauchy(), loss.Absolute()),
        (stats.cauchy(), lambda t, d: abs(t - d)),
        (stats.gamma(7, scale=1 / 3), loss.Linex(-3)),
    ],
)
def test_an_infinite_expected_loss_is_flagged(posterior, rule):
    with pytest.warns(FitWarning):
        found = estimate(posterior.rvs(20_000, random_state=0), rule)
    assert found.expected_loss == np.inf
    assert [problem.kind for problem in found.problems] == ["infinite_loss"]
    assert found.problems[0] in repr(found)


@pytest.mark.parametrize("rule", [row[0] for row in EXACT] + [loss.ZeroOne()])
def test_losses_can_be_traced(rule):
    theta = np.array([0.5, 2.0, 7.0])
    np.testing.assert_allclose(jax.jit(jax.vmap(rule, (0, None)))(theta, 2.0), rule(theta, 2.0), rtol=1e-5)


def test_losses_are_functions():
    linear = loss.Linear(under=3, over=1)
    assert linear([5, 1], 2).tolist() == [9, 1]
    assert jax.jit(linear)(5.0, 2.0) == 9
    assert loss.Absolute()(np.uint8(5), np.uint8(2)) == 3
    assert loss.Quadratic(lambda theta: 1 / theta)(2, 5) == 4.5


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: loss.Linear(under=0, over=1), "under"),
        (lambda: loss.Linear(under=1, over=np.nan), "over"),
        (lambda: loss.Quadratic(weight=2), "function of theta"),
        (lambda: loss.Quadratic(np.log), "-1, where weight is nan"),
        (lambda: loss.Quadratic(lambda theta: 0), "weight 0"),
        (lambda: loss.Quadratic(lambda theta: np.ones(7)), "shape"),
        (lambda: loss.Absolute, "Call it"),
        (lambda: "quadratic", "bd.loss.Quadratic"),
        (lambda: loss.Linex(0), "other than 0"),
        (loss.Stein, "include -1.*positive"),
        (loss.LogQuadratic, "include -1.*positive"),
    ],
)
def test_bad_losses_are_refused(make, cause):
    with pytest.raises(ModelError, match=cause):
        estimate([-1.0, 2.0], make())


def flagged_share(sample, rule):
    runs = [estimate(sample(np.random.default_rng(seed), 4000), rule) for seed in range(40)]
    return np.mean([run.expected_loss == np.inf for run in runs])


def gamma(shape):
    return lambda rng, n: rng.gamma(shape, size=n)


def spike_and_slab(share):
    return lambda rng, n: rng.normal(size=n) * np.where(rng.random(n) < share, 1, 0.01)


@pytest.mark.filterwarnings("ignore:The expected loss looks infinite")
@pytest.mark.parametrize(
    ("sample", "rule"),
    [
        *[(gamma(shape), loss.Relative()) for shape in (3, 4, 5)],
        (lambda rng, n: rng.beta(4, 8, n), loss.Relative()),
        (lambda rng, n: rng.lognormal(0, 0.75, n), loss.Relative()),
        *[(gamma(shape), loss.Stein()) for shape in (1.5, 2)],
        (lambda rng, n: stats.logistic.cdf(rng.normal(-8, 2, n)), loss.Quadratic()),
        *[(spike_and_slab(share), loss.Quadratic()) for share in (0.003, 0.01)],
        (gamma(0.02), loss.Quadratic()),
        (lambda rng, n: rng.lognormal(0, 1.5, n), loss.Quadratic()),
    ],
)
def test_a_finite_expected_loss_is_seldom_flagged(sample, rule):
    assert flagged_share(sample, rule) <= 0.1


@pytest.mark.filterwarnings("ignore:The expected loss looks infinite")
@pytest.mark.parametrize(
    ("sample", "rule"),
    [
        *[(lambda rng, n: rng.standard_cauchy(n), rule) for rule in (loss.Quadratic(), loss.Absolute())],
        (lambda rng, n: rng.standard_t(1.5, n), loss.Quadratic()),
        *[(gamma(shape), loss.Relative()) for shape in (1, 1.5)],
        (gamma(0.7), loss.Stein()),
        *[(gamma(shape), loss.Linex(-1)) for shape in (1, 3, 7)],
    ],
)
def test_an_infinite_expected_loss_is_nearly_always_flagged(sample, rule):
    assert flagged_share(sample, rule) >= 0.85


@pytest.mark.parametrize(("centre", "concentration"), [(0, 4), (2, 4), (3, 4), (2, 0.5)])
def test_a_periodic_loss_gives_the_circular_mean(centre, concentration):
    for seed in range(5):
        angles = np.random.default_rng(seed).vonmises(centre, concentration, 4000)
        found = estimate(angles, lambda t, a: 1 - np.cos(t - a))
        assert found.value == pytest.approx(np.angle(np.exp(1j * angles).mean()), abs=1e-5)
        error = np.sin(angles - found.value).std() / np.cos(angles - found.value).mean() / np.sqrt(len(angles))
        assert found.mcse == pytest.approx(error, rel=0.25)


def test_zero_one_names_the_continuous_element():
    effects = np.random.default_rng(0).normal(size=(1000, 2))
    effects[::2, 0] = 0
    with pytest.raises(ModelError, match=r"continuous in element b\[1\]"):
        estimate(as_draws(effects, chains=False).rename("b"), loss.ZeroOne())


def test_a_scalar_estimate_is_a_float():
    assert float(estimate([1.0, 2.0, 6.0])) == pytest.approx(3)
    with pytest.raises(ModelError, match="2 elements"):
        float(estimate(as_draws(np.eye(2), chains=False)))
