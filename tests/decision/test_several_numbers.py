"""`decide` with a list of bounds, against closed forms."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import bayesdsl as bd

DEMAND = np.random.default_rng(0).gamma(5, [10, 20], (1003, 2))
POSTERIOR = {"d": bd.as_draws(DEMAND, chains=False)}
MEAN = DEMAND.mean(axis=0)


@pytest.mark.slow
@pytest.mark.parametrize("xp", [np, jnp])
def test_stocks_are_quantiles_even_within_far_too_wide_bounds(xp):
    found = bd.decide(POSTERIOR, lambda draw, a: xp.sum(a - 4 * xp.minimum(a, draw["d"])), bounds=[(0, 1e6)] * 2)
    best = np.quantile(DEMAND, 0.75, axis=0, method="inverted_cdf")
    assert (abs(found.action - best) < 0.1 * found.action_mcse).all() and found.resolved
    assert found.evpi == pytest.approx((best - 4 * np.minimum(best, DEMAND) + 3 * DEMAND).sum(axis=1).mean(), rel=1e-3)
    law = stats.gamma(5, scale=[10, 20])
    assert found.action_mcse == pytest.approx(math.sqrt(0.75 * 0.25 / 1003) / law.pdf(law.ppf(0.75)), rel=0.5)


@pytest.mark.slow
def test_the_best_action_may_lie_on_the_edge_of_a_budget():
    prices = np.array([1, 2])

    def loss(draw, a):
        return np.inf if prices @ a > 150 else ((a - draw["d"]) ** 2).sum()

    found = bd.decide(POSTERIOR, loss, bounds=[(0, 500), (0, 500)])
    assert found.action == pytest.approx(MEAN - prices * (prices @ MEAN - 150) / 5, abs=0.05)


def test_a_number_at_its_bound_moves_the_others():
    coupling = np.array([[1, 0.9], [0.9, 1]])

    def loss(draw, a):
        error = a - np.array([draw["x"], draw["y"]])
        return error @ coupling @ error

    found = bd.decide({"x": DEMAND[:, 0], "y": DEMAND[:, 1]}, loss, bounds=[(0, 40), (0, 500)])
    assert found.action == pytest.approx([40, MEAN[1] + 0.9 * (MEAN[0] - 40)], abs=0.02)
    assert "Decision: 40 (mcse" in repr(found)


def test_a_distance_is_to_the_nearest_point_of_a_box():
    found = bd.distance_test(POSTERIOR, lambda d, a: abs(d["d"] - a).sum(), tolerance=1, bounds=[(0, 50), (90, 99)])
    assert found.distance == pytest.approx(abs(DEMAND - DEMAND.clip([0, 90], [50, 99])).sum(axis=1).mean(), rel=1e-3)


@pytest.mark.parametrize("bounds", [[], [(0, 1), (2, 1)], [(0, 1), (0, np.inf)], [(0, 1), (0,)], [(0, 1)] * 31])
def test_bad_bounds_are_refused(bounds):
    with pytest.raises(bd.ModelError, match="bounds"):
        bd.decide(POSTERIOR, lambda draw, a: a.sum(), bounds=bounds)


@pytest.mark.slow
def test_the_numbers_may_have_names():
    def loss(draw, stock):
        return (stock["rye"] - draw["d"][1]) ** 2 + (stock["bun"] - math.sqrt(draw["d"][0])) ** 2

    found = bd.decide(POSTERIOR, loss, bounds={"rye": (0, 300), "bun": (0, 100)})
    assert found.action == pytest.approx({"rye": MEAN[1], "bun": np.sqrt(DEMAND[:, 0]).mean()}, rel=1e-3)
    assert "rye = " in repr(found)
    with pytest.raises(bd.ModelError, match="give each name a pair"):
        bd.decide(POSTERIOR, loss, bounds={"low": 0, "high": 100})
