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
from bayesdsl.errors import ModelError
from bayesdsl.results.draws import as_draws

# The action and its expected loss when theta is Gamma(7, rate 3).
EXACT = [
    (loss.Quadratic(), 7 / 3, 7 / 9),
    (loss.Quadratic(weight=lambda theta: theta), 8 / 3, 56 / 27),
    (loss.Absolute(), 2.223212358, 0.689771244),
    (loss.Linear(under=3, over=1), 2.852822266, 1.195317086),
]


@pytest.mark.parametrize(("rule", "action", "expected_loss"), EXACT)
def test_gamma_posterior(rule, action, expected_loss):
    draws = np.random.default_rng(0).gamma(7, 1 / 3, 100_000)
    found = estimate(draws, rule)
    assert abs(found.value - action) < 4 * found.mcse
    assert abs(found.expected_loss - expected_loss) < 4 * stats.sem(rule(draws, action))
    assert f"{found.value:.3f}"[:4] in repr(found)


@pytest.mark.parametrize("rule", [row[0] for row in EXACT])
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
        (lambda: lambda theta, action: 0, "bd.loss.Quadratic"),
    ],
)
def test_bad_losses_are_refused(make, cause):
    with pytest.raises(ModelError, match=cause):
        estimate([-1.0, 2.0], make())
