"""Bayes sets against worked numbers and the rule that density must repay length."""

import math

import numpy as np
import numpyro.distributions as nd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bayesdsl as bd
from tests.checks import LARGEST_Z

HALF_WIDTH, MASS, RISK, EMPTY_UP_TO, BOUNDED_HALF_WIDTH = (
    2.038035201,
    0.9584535874,
    4.906998655,
    2.506628275,
    3.536640718,
)
DRAWS = np.random.default_rng(0).normal(size=20_000)


@pytest.mark.slow
def test_normal():
    best = bd.bayes_set(nd.Normal(0, 1), cost_of_miss=20)
    assert_allclose(best.intervals, [[-HALF_WIDTH, HALF_WIDTH]], rtol=1e-6)
    assert_allclose([best.mass, best.expected_loss, best.level], [MASS, RISK, 1 / 20], rtol=1e-6)


def test_bounded_loss_on_size():
    best = bd.bayes_set(stats.norm(), cost_of_miss=20, size_loss=lambda v: v / (1 + v))
    assert_allclose(best.size, 2 * BOUNDED_HALF_WIDTH, rtol=1e-6)


@pytest.mark.slow
def test_empty_below_a_cost():
    empty = bd.bayes_set(stats.norm(), cost_of_miss=EMPTY_UP_TO - 0.001)
    assert (empty.intervals, empty.size, empty.mass, empty.expected_loss) == ((), 0, 0, EMPTY_UP_TO - 0.001)
    assert 0 not in empty
    assert "empty" in repr(empty)
    assert 0 in bd.bayes_set(stats.norm(), cost_of_miss=EMPTY_UP_TO + 0.001)
    assert bd.bayes_set(DRAWS, cost_of_miss=2).intervals == ()


def test_draws():
    best = bd.bayes_set(DRAWS, cost_of_miss=20)
    assert np.all(np.abs(np.subtract(best.intervals, [-HALF_WIDTH, HALF_WIDTH])) < LARGEST_Z * best.mcse)
    assert best.mcse.max() < 0.1
    assert abs(best.expected_loss - RISK) < LARGEST_Z * best.expected_loss_mcse


@pytest.mark.parametrize("posterior", [stats.poisson(3.5), np.random.default_rng(0).poisson(3.5, 20_000)])
def test_integers_take_each_value_that_repays_its_place(posterior):
    expected = np.flatnonzero(stats.poisson(3.5).pmf(np.arange(30)) > 1 / 20)
    assert bd.bayes_set(posterior, cost_of_miss=20).values.tolist() == expected.tolist()


def test_an_atom_is_free():
    draws = np.where(np.random.default_rng(1).random(len(DRAWS)) < 0.6, 0, DRAWS + 5)
    assert bd.bayes_set(draws, cost_of_miss=2).intervals == ((0, 0),)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cost_of_miss": -1}, "positive"),
        ({"cost_of_miss": 1e9}, "reaches past"),
        ({"cost_of_miss": 20, "size_loss": lambda v: -v}, "rising"),
        ({"cost_of_miss": 20, "size_loss": lambda v: math.nan}, "finite number"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(bd.ModelError, match=message):
        bd.bayes_set(DRAWS[:1000], **options)
