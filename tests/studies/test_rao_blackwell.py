import jax.numpy as jnp
import numpy as np
import pytest
from checks import LARGEST_Z
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist

pytestmark = pytest.mark.slow


@bd.model
def counts(x):
    rate = bd.sample("rate", dist.Gamma(2.0, 1.0))
    bd.deterministic("none", jnp.exp(-rate))
    bd.observe("x", dist.Poisson(rate), x)


@bd.model
def normal():
    bd.observe("x", dist.Normal(bd.sample("mu", dist.Flat()), 1.0), shape=4)


def first_is_zero(data):
    return data["x"][0] == 0


def total(data):
    return data["x"].sum()


def test_the_chance_of_a_zero_count():
    x = [3, 0, 2, 4, 1]
    improved = bd.rao_blackwell(counts(x), first_is_zero, total, seed=0)
    assert improved({"x": x}) == pytest.approx(0.1073741824) and improved.mcse({"x": x}) == 0
    rules = {"first": first_is_zero, "improved": improved}
    found = bd.risk(counts(x), rules, bd.loss.Quadratic(), target="none", at={"rate": [1.5]}, seed=0)
    np.testing.assert_allclose(found.risk[:, 0], [0.1733430918, 0.01741844437], rtol=1e-6)
    assert abs(found.bias).max() < 1e-7 and found.dominates("improved", "first")


def test_continuous_data_far_from_the_plausible_values():
    improved = bd.rao_blackwell(normal(), lambda d: d["x"][0] < 20, total, at={"mu": [0]}, seed=1)
    data = {"x": np.array([19.0, 20.5, 21.0, 21.5])}
    assert abs(improved(data) - stats.norm.cdf(20, 20.5, np.sqrt(3 / 4))) < LARGEST_Z * improved.mcse(data) < 0.04


def test_a_support_that_moves():
    m = bd.model(lambda: bd.observe("x", dist.Uniform(0.0, bd.sample("t", dist.LogFlat())), shape=5))()
    improved = bd.rao_blackwell(m, lambda d: 2 * d["x"].mean(), lambda d: d["x"].max(), at={"t": [1]}, seed=2)
    data = {"x": [1.0, 2.0, 3.0, 4.0, 10.0]}
    assert abs(improved(data) - 12) < LARGEST_Z * improved.mcse(data) < 0.4


def test_a_statistic_must_tell_where_a_moving_support_ends():
    @bd.model
    def between():
        low = bd.sample("low", dist.Flat())
        bd.observe("x", dist.Uniform(low, low + bd.sample("width", dist.LogFlat())), shape=5)

    at = {"low": [1], "width": [1]}
    bd.rao_blackwell(between(), total, lambda d: (d["x"].min(), d["x"].max()), at=at, seed=0)
    with pytest.raises(bd.ModelError, match="data rule out"):
        bd.rao_blackwell(between(), total, total, at=at, seed=0)


def test_a_statistic_that_is_not_sufficient_is_refused():
    with pytest.raises(bd.ModelError, match="not sufficient"):
        bd.rao_blackwell(counts([1, 2, 3]), first_is_zero, lambda d: d["x"].max(), seed=0)
    with pytest.raises(bd.ModelError, match="not sufficient"):
        bd.rao_blackwell(normal(), total, lambda d: jnp.median(d["x"]), at={"mu": [0]}, seed=0)
    with pytest.raises(bd.ModelError, match="improper prior"):
        bd.rao_blackwell(normal(), total, total)
