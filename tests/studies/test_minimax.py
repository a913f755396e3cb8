import itertools

import numpy as np
import pytest
from scipy import optimize, stats

import bayesdsl as bd
from bayesdsl import dist

pytestmark = pytest.mark.slow

QUADRATIC = bd.loss.Quadratic()


@bd.model
def binomial(n):
    bd.observe("x", dist.Binomial(n, bd.sample("p", dist.Uniform(0.0, 1.0))), 1)


@bd.model
def normal(n=None):
    bd.observe("x", dist.Normal(bd.sample("t", dist.Flat()), np.sqrt(n or 1)), shape=n)


def test_a_proportion():
    grid = np.linspace(0, 1, 101)
    found = bd.minimax(binomial(10), QUADRATIC, target="p", grid=grid)
    assert found.lower - 1e-10 <= 0.01443038481 <= found.upper + 1e-10 < found.lower * 1.0001
    assert found.rule({"x": 7}) == pytest.approx(0.6519493853, abs=1e-4)
    # Only its first moments are pinned down, and they are those of Beta(a, a).
    assert found.prior @ (grid - 0.5) ** 2 == pytest.approx(stats.beta(1.58113883, 1.58113883).var(), rel=1e-3)
    rules = {"minimax": found.rule, "mle": lambda d: d["x"] / 10, "zero": lambda d: 0}
    risks = bd.risk(binomial(10), rules, QUADRATIC, target="p", at={"p": [0, 0.174890554, 0.5, 0.825109446]})
    np.testing.assert_allclose(risks.risk[0], 0.01443038481, rtol=1e-4)
    np.testing.assert_allclose(risks.risk[1], [0, 0.01443038481, 0.025, 0.01443038481], atol=1e-9)
    assert not risks.dominates("minimax", "zero")


@pytest.mark.parametrize(
    ("bound", "risk", "at_zero"), [(0.5, 0.1989864336, 0), (1.0, 0.4495995092, 0), (1.5, 0.5561720123, 0.3117140478)]
)
def test_a_bounded_normal_mean(bound, risk, at_zero):
    grid = np.linspace(-bound, bound, 41)
    found = bd.minimax(normal(), QUADRATIC, target="t", grid=grid, seed=0)
    assert found.method == "quadrature"
    assert (found.lower, found.upper) == pytest.approx((risk, risk), rel=1e-5)
    assert found.prior[1:-1].sum() == pytest.approx(at_zero, abs=1e-3)


def test_the_two_point_prior_stops_being_least_favourable():
    for bound, is_two_point in ((1.056743514 - 1e-3, True), (1.056743514 + 1e-3, False)):
        found = bd.minimax(normal(), QUADRATIC, target="t", grid=[-bound, 0, bound], seed=0)
        assert (found.prior[1] < 1e-6) == is_two_point
        assert found.rule({"x": 0.7}) == pytest.approx(bound * np.tanh(0.7 * bound), abs=2e-3)


def test_several_continuous_data_are_simulated():
    found = bd.minimax(normal(4), QUADRATIC, target="t", grid=np.linspace(-1, 1, 11), seed=1)
    assert found.method == "simulation" and found.mcse > 0
    assert found.lower < 0.4495995092 < found.upper < found.lower + 0.03


def test_a_finite_problem_needs_a_randomised_rule():
    found = bd.minimax(binomial(3), bd.loss.ZeroOne(), target="p", grid=[0.3, 0.6])
    assert (found.lower, found.upper, found.prior[0]) == pytest.approx((0.2982716049, 0.2982716049, 0.3950617284))
    assert [found.rule({"x": x}).probabilities[1] for x in range(4)] == pytest.approx([0, 0.1865569273, 1, 1])
    rules = {cut: lambda d, cut=cut: 0.6 if d["x"] >= cut else 0.3 for cut in range(5)} | {"minimax": found.rule}
    worst = bd.risk(binomial(3), rules, bd.loss.ZeroOne(), target="p", at={"p": [0.3, 0.6]}).risk.max("point")
    assert (worst[:-1].min(), worst[-1]) == pytest.approx((0.352, 0.2982716049))


def test_absolute_loss_agrees_with_the_whole_linear_programme():
    grid = np.linspace(0, 1, 21)
    found = bd.minimax(binomial(4), bd.loss.Absolute(), target="p", grid=grid)
    costs = np.array([stats.binom.pmf(x, 4, grid) * abs(grid - a) for x, a in itertools.product(range(5), grid)]).T
    sums = np.column_stack([np.kron(np.eye(5), np.ones(21)), np.zeros(5)])
    value = optimize.linprog(np.eye(106)[-1], np.column_stack([costs, -np.ones(21)]), 0 * grid, sums, np.ones(5)).fun
    assert (found.lower, found.upper) == pytest.approx((value, value), rel=1e-4)
    assert found.rule({"x": 4}) > 0.5  # a convex loss needs no randomising


def test_bad_requests_are_refused():
    m = bd.model(lambda: bd.observe("x", dist.Normal(bd.sample("t", dist.Flat()), bd.sample("s", dist.LogFlat()))))()
    with pytest.raises(bd.ModelError, match=r"depends on \['s'\]"):
        bd.minimax(m, QUADRATIC, target="t", grid=[0, 1])
    with pytest.raises(bd.ModelError, match="weight inf"):
        bd.minimax(binomial(3), bd.loss.Relative(), target="p", grid=[0, 0.5])
    with pytest.raises(bd.ModelError, match="No point of the grid"):
        bd.minimax(binomial(3), QUADRATIC, target="p", grid=[0.3, 0.6]).rule({"x": 4})
