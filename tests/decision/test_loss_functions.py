"""Estimates under users' own losses, against the formulas and brute force."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from decision.shapes import autoregression
from scipy import optimize

from bayesdsl.decision import estimate, loss
from bayesdsl.decision.search import minimise
from bayesdsl.errors import ModelError
from bayesdsl.results.draws import as_draws

GAMMA = np.random.default_rng(0).gamma(7, 1 / 3, 2001)
COUNTS = np.random.default_rng(0).poisson(4.6, 2001)
PAIRS = np.c_[GAMMA, GAMMA + np.random.default_rng(1).normal(size=2001)]


@pytest.mark.parametrize(
    ("function", "rule"),
    [
        (lambda t, d: (d - t) ** 2, loss.Quadratic()),
        (lambda t, d: jnp.abs(d - t), loss.Absolute()),
        (lambda t, d: 3 * (t - d) if t > d else d - t, loss.Linear(under=3, over=1)),
        (lambda t, d: d / t - math.log(d / t) - 1, loss.Stein()),
        (lambda t, d: np.log(d / t) ** 2, loss.LogQuadratic()),
    ],
)
def test_a_function_in_any_style_agrees_with_the_formula(function, rule):
    found, exact = estimate(GAMMA, function), estimate(GAMMA, rule)
    assert found.value == pytest.approx(exact.value, rel=1e-6)
    assert found.expected_loss == pytest.approx(exact.expected_loss, rel=1e-9)


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e9, 0), (1, 1e9), (1, -1000)])
def test_any_scale_or_offset_of_the_draws_or_of_the_action(scale, offset):
    moved = GAMMA * scale + offset
    for found in estimate(moved, lambda t, d: abs(t - d)), estimate(GAMMA, lambda t, d: abs(t * scale + offset - d)):
        assert abs(found.value - np.median(moved)) < 1e-3 * scale
        assert found.mcse == pytest.approx(estimate(moved, loss.Absolute()).mcse, rel=0.5)


def test_an_action_defined_only_far_from_the_draws():
    found = estimate(1e9 * GAMMA, lambda t, p: -np.where(t > 2e9, np.log(p), np.log(1 - p)))
    assert found.value == pytest.approx(np.mean(GAMMA > 2))


def test_the_deepest_of_several_minima():
    rng = np.random.default_rng(0)
    draws = np.where(rng.random(4000) < 0.2, rng.normal(9, 0.02, 4000), rng.normal(0, 1, 4000))
    assert estimate(draws, lambda t, d: abs(t - d) > 0.1).value == pytest.approx(9, abs=0.1)


def test_a_floor_that_is_reached_is_not_unbounded():
    assert estimate(GAMMA, lambda t, d: max(t + 1000 - d, 0)).expected_loss == 0


def test_integer_draws_give_a_whole_action_unless_a_fraction_is_better():
    assert estimate(COUNTS, lambda t, d: t != d).value == np.bincount(COUNTS).argmax()
    assert estimate(COUNTS, lambda t, d: abs(t - d)).value == np.median(COUNTS)
    assert estimate(COUNTS, lambda t, d: (t - d) ** 2).value == pytest.approx(COUNTS.mean())
    costs = np.array([[0, 1, 0.2], [5, 0, 0.3]])
    assert estimate(COUNTS > 4, lambda t, d: costs[t, d]).value == 2


def test_one_loss_an_element():
    draws = as_draws(PAIRS, chains=False)
    found = estimate(draws, lambda t, d: np.array([1, 2]) * (t - d) ** 2)
    np.testing.assert_allclose(found.expected_loss, PAIRS.var(axis=0) * [1, 2])
    found = estimate(draws, lambda t, d: max(t - d, d - t))
    np.testing.assert_allclose(found.value, np.median(PAIRS, axis=0), rtol=1e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda t, d: jnp.linalg.norm(t - d),
        lambda t, d: np.abs(t[0] - d[0]) + 3 * np.abs(t[1] - t[0] - d[1] + d[0]),
        lambda t, d: (t - d) ** 2 + (d.sum() - 1) ** 2,
    ],
)
def test_one_loss_for_the_whole_vector(function):
    draws = PAIRS[:101]
    found = estimate(as_draws(draws, chains=False), function)

    def risk(action):
        return np.mean([np.sum(function(draw, action)) for draw in draws], dtype=float)

    best = optimize.minimize(risk, [2, 2], method="Nelder-Mead")
    assert (abs(found.value - best.x) < 0.2 * found.mcse).all()
    assert float(np.sum(found.expected_loss)) == pytest.approx(best.fun, rel=1e-4)
    assert len(found.to_frame()) == 2


@pytest.mark.slow
def test_errors_of_a_joint_action_allow_for_autocorrelation():
    runs = autoregression(np.random.default_rng(0), 0.7, (40, 2, 2, 600))
    found = [
        estimate(as_draws(np.moveaxis(run, 0, -1), chains=True), lambda t, d: np.hypot(t[0] - d[0], t[1] - d[1]))
        for run in runs
    ]
    z = np.array([each.value / each.mcse for each in found])
    assert np.sqrt(np.mean(z**2)) == pytest.approx(1, abs=4 / math.sqrt(2 * z.size))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda t, d: t - d, "unbounded"),
        (lambda t, d: -((t - d) ** 2), "unbounded"),
        (lambda t, d: np.exp(t - d), "unbounded"),
        (lambda t, d: np.log(t - 2) * d, "NaN"),
        (lambda t, d: np.sqrt(t - d), "NaN"),
        (lambda t, d: np.ones(3) * d, r"shape \(3,\)"),
        (lambda t, d: None, "real numbers"),
        (lambda t, d: t, "depends on the action"),
        (lambda t: t, r"loss\(theta, action\)"),
    ],
)
def test_bad_functions_are_refused(function, cause):
    with pytest.raises(ModelError, match=cause):
        estimate(GAMMA, function)


def test_a_bounded_search_finds_kinks_and_ends():
    assert minimise(lambda x: abs(x - 0.3123), np.linspace(0, 1, 9)[:, None]).point[0] == pytest.approx(
        0.3123, abs=1e-8
    )
    assert minimise(lambda x: -x, np.linspace(0, 1, 9)[:, None]).point[0] == 1
