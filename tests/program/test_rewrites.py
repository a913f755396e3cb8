"""Tempering and fixing give the densities that they should, and keep conditionals in closed form."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.graph.evaluate import evaluate_on_host
from bayesdsl.numerics.arrays import float64
from bayesdsl.program.conditionals import conjugate, gaussian
from bayesdsl.program.initialize import StartFinder
from bayesdsl.program.program import Program
from bayesdsl.program.rewrites import POWER, fix, temper

DESIGN = np.c_[np.ones(5), np.arange(5)]
Y = np.array([1.1, 1.9, 3.4, 3.8, 5.6])
COUNTS = np.array([3, 0, 2])
POINTS = [
    {"b": np.array([0.5, 1.2]), "w": np.array(0.8), "rate": np.array(1.5)},
    {"b": np.array([-1.0, 0.3]), "w": np.array(2.5), "rate": np.array(0.4)},
]


@bd.model
def two_outcomes():
    b, w = bd.sample("b", dist.Normal(0, 2), shape=2), bd.sample("w", dist.Gamma(3, 2))
    bd.observe("y", dist.Normal(DESIGN @ b, w**-0.5), Y)
    bd.observe("counts", dist.Poisson(bd.sample("rate", dist.Gamma(2, w))), COUNTS)


@pytest.fixture(autouse=True)
def _in_double_precision():
    with float64():
        yield


def log_density(program, values):
    return sum(each.sum() for each in evaluate_on_host([factor.terms for factor in program.factors.values()], values))


def parameters_of(program, name, points):
    conditional = conjugate.derive(program, name)
    conjugate.confirm(program, conditional, points)
    return evaluate_on_host(conditional.parameters, points[0])


def assert_regression(program, points, precisions):
    """The conditional of the coefficients is that of weighted least squares."""
    block, precision = gaussian.derive(program, ["b"], points), DESIGN.T * precisions @ DESIGN + np.eye(2) / 4
    assert_allclose(block.means(points[0])["b"], np.linalg.solve(precision, DESIGN.T @ (precisions * Y)))
    assert_allclose(evaluate_on_host([block.log_determinant], points[0])[0], np.linalg.slogdet(precision)[1])


@pytest.mark.parametrize("is_fixed", [False, True])
@pytest.mark.parametrize("power", [np.array(0.3), np.array([1, 0, 0.5, 2, 0.1, 0, 1, 0.4])], ids=["one", "by row"])
def test_conditionals_survive_tempering(power, is_fixed):
    program, points = temper(Program.of(two_outcomes().statements), by_row=power.ndim > 0), POINTS
    assert program.given == {POWER}
    if is_fixed:
        program = fix(program, {POWER: power})
        assert not program.given
    else:
        points = [point | {POWER: power} for point in POINTS]
    (of_y, of_counts), (b, w, rate) = np.split(np.broadcast_to(power, 8), [5]), POINTS[0].values()
    prior = stats.norm.logpdf(b, 0, 2).sum() + stats.gamma.logpdf([w, rate], [3, 2], scale=[1 / 2, 1 / w]).sum()
    likelihood = of_y @ stats.norm.logpdf(Y, DESIGN @ b, w**-0.5) + of_counts @ stats.poisson.logpmf(COUNTS, rate)
    assert log_density(program, points[0]) == pytest.approx(prior + likelihood)
    assert_allclose(parameters_of(program, "rate", points), [2 + of_counts @ COUNTS, w + of_counts.sum()])
    squares = of_y @ (Y - DESIGN @ b) ** 2
    assert_allclose(parameters_of(program, "w", points), [3 + 2 + of_y.sum() / 2, 2 + rate + squares / 2])
    assert_regression(program, points, w * of_y)


def test_a_row_of_power_zero_is_left_out_even_where_it_is_impossible():
    m = bd.model(lambda: bd.observe("y", dist.Uniform(0, bd.sample("end", dist.Pareto(0.5, 2))), [0.75, 3.0]))()
    program, at = temper(Program.of(m.statements), by_row=True), {"end": np.array(1.0), POWER: np.array([1.0, 0])}
    assert log_density(program, at) == pytest.approx(stats.pareto.logpdf(1, 2, scale=0.5))
    assert_allclose(parameters_of(program, "end", [at, at | {"end": np.array(2.0)}]), [0.75, 3])


def test_tempering_keeps_the_weights_of_rows():
    program = fix(temper(Program.of(two_outcomes().statements)), {POWER: 0.5})
    assert_regression(fix(temper(program), {POWER: 0.2}), POINTS, np.full(5, 0.1 * POINTS[0]["w"]))


def test_fixing_a_site_agrees_with_running_the_body_again_and_keeps_conditionals():
    m, points = two_outcomes(), [{name: point[name] for name in ("b", "rate")} for point in POINTS]
    program = fix(Program.of(m.statements), {"w": 4})
    assert list(program.sites) == ["b", "rate"]
    assert log_density(program, points[0]) == pytest.approx(log_density(bd.fix(m, w=4).statements, points[0]))
    assert_allclose(parameters_of(program, "rate", points), [2 + COUNTS.sum(), 4 + 3])
    assert_regression(program, points, np.full(5, 4.0))


def test_fixing_reaches_the_bounds_of_other_sites_and_drops_a_whole_markov_prior():
    @bd.model
    def bounded():
        walk = bd.sample("walk", dist.Markov(dist.Normal(), lambda last: dist.Normal(last, 1), 3))
        bd.sample("between", dist.Uniform(walk[0], walk[0] + 2))

    program = fix(Program.of(bounded().statements), {"walk": [5, 9, -3]})
    start = StartFinder(program, {}).find(np.random.default_rng(0))
    assert_allclose(program.ranges["between"], [5, 7])
    assert log_density(program, start) == pytest.approx(-np.log(2))
