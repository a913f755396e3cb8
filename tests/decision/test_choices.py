"""Choices and tests against closed forms."""

import math

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from checks import LARGEST_Z
from scipy import signal, stats

import bayesdsl as bd

N = 20_000
RNG = np.random.default_rng(0)
NORMAL = stats.norm()
THETA = RNG.normal(0.3, 1, N)


def linear_gain(mean, sd):
    """E max(X, 0) - max(E X, 0) for a normal X."""
    return sd * NORMAL.pdf(mean / sd) - abs(mean) * NORMAL.cdf(-abs(mean) / sd)


def assert_close(value, expected, mcse):
    assert abs(value - expected) <= LARGEST_Z * mcse, f"{value} ± {mcse}, not {expected}"


def slow_chains(rng, shape, rho=0.8):
    noise = rng.normal(size=shape)
    noise[:, 1:] *= math.sqrt(1 - rho**2)
    return bd.as_draws(signal.lfilter([1], [1, -rho], noise, axis=1), chains=True)


@pytest.mark.parametrize(
    "loss",
    [
        lambda draw, go: -go * draw["theta"],
        lambda draw, go: -float(draw["theta"]) if go else 0,
        lambda draw, go: jnp.sum(-jnp.array([go]) * draw["theta"]),
        lambda draw, go: np.where(go, -draw["theta"], 0),
    ],
)
def test_a_choice_between_two_actions_in_any_style(loss):
    found = bd.decide({"theta": THETA}, loss, {"stop": 0, "go": 1})
    assert (found.action, found.resolved) == ("go", True)
    assert found.expected_loss == pytest.approx(-THETA.mean(), rel=1e-12)
    assert found.mcse == pytest.approx(N**-0.5, rel=0.1)
    assert found.prob_best == (THETA > 0).mean()
    assert_close(found.evpi, linear_gain(0.3, 1), found.evpi_mcse)
    assert found.table.loc["stop", ["expected_loss", "mcse"]].tolist() == [0, 0]
    assert "'go'" in repr(found)


def test_errors_are_paired_and_a_tie_is_not_resolved():
    noisy = bd.decide({"theta": THETA}, lambda draw, fee: 1000 * draw["theta"] + fee, [0.01, 0.02])
    assert noisy.mcse > 5
    assert (noisy.action, noisy.resolved) == (0.01, True)
    assert not bd.decide({"theta": THETA}, lambda draw, sign: sign * (draw["theta"] - 0.3), [-1, 1]).resolved
    same = bd.decide({"theta": THETA}, lambda draw, action: draw["theta"], ["a", "b"])
    assert (same.resolved, same.prob_best, same.evpi) == (False, 0.5, 0)


def test_actions_of_any_kind_and_vector_sites_from_an_arviz_tree():
    returns = xr.DataArray(RNG.normal([0.1, 0.5], 1, (4, 500, 2)), dims=("chain", "draw", "asset"))
    tree = xr.DataTree.from_dict({"posterior": xr.Dataset({"r": returns, "unused": returns * np.nan})})
    mixes = [np.array([1.0, 0]), np.array([0, 1.0])]
    assert bd.decide(tree, lambda draw, mix: -draw["r"] @ mix, mixes).action is mixes[1]
    assert bd.decide(tree, lambda draw, mix: -draw["r"][mix[0]], [(0, "a"), (1, "b")]).action == (1, "b")
    assert bd.decide(tree, lambda draw, k: math.inf if k else -draw["r"].max(), np.arange(2)).action == 0


def newsvendor(draw, stock):
    return 3 * np.maximum(draw["demand"] - stock, 0) + np.maximum(stock - draw["demand"], 0)


def test_a_continuous_choice():
    found = bd.decide({"demand": 100 + 10 * (THETA - 0.3)}, newsvendor, bounds=(0, 1000))
    assert_close(found.action, 100 + 10 * NORMAL.ppf(0.75), found.action_mcse)
    assert_close(found.expected_loss, 40 * NORMAL.pdf(NORMAL.ppf(0.75)), found.mcse)
    assert found.evpi == pytest.approx(found.expected_loss, rel=1e-4)
    assert found.resolved
    assert found.table["expected_loss"].idxmin() == found.action
    at_the_end = bd.decide({"demand": THETA + 50}, newsvendor, bounds=(0, 10))
    assert (at_the_end.action, at_the_end.prob_best) == (10, 1)
    assert at_the_end.action_mcse < 1e-6


@pytest.mark.parametrize("highest", [20, 1e6])
def test_bounds_may_be_far_wider_than_the_draws(highest):
    worth = np.random.default_rng(3).exponential(2, 4000)
    found = bd.decide(pd.DataFrame({"worth": worth}), lambda d, price: -price * (d.worth > price), bounds=(0, highest))
    assert_close(found.action, 2, found.action_mcse)
    assert_close(found.evpi, 2 - 2 / math.e, found.evpi_mcse)
    window = bd.decide({"x": 9 + THETA}, lambda d, a: abs(d["x"] - a) > 0.1, bounds=(0, highest))
    assert window.evpi == window.expected_loss < 0.93


@pytest.mark.slow
def test_the_errors_of_a_choice_are_about_right_for_slow_chains():
    rng, z = np.random.default_rng(1), []
    for _ in range(60):
        found = bd.decide({"demand": slow_chains(rng, (4, 500))}, newsvendor, bounds=(-5, 5))
        z.append([(found.action - NORMAL.ppf(0.75)) / found.action_mcse, (found.expected_loss - 1.2711) / found.mcse])
    assert np.sqrt(np.mean(np.square(z), axis=0)) == pytest.approx(1, abs=LARGEST_Z / math.sqrt(120))


def test_a_loss_without_a_mean_is_flagged():
    with pytest.warns(bd.FitWarning):
        found = bd.decide({"theta": RNG.standard_cauchy(N)}, lambda draw, a: (draw["theta"] - a) ** 2, [0, 1])
    assert found.mcse == math.inf
    assert [problem.kind for problem in found.problems] == ["infinite_loss"]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ({"loss": lambda draw, a: np.log(draw["theta"])}, "nan for 0 in .* draws; the first is chain 0, draw"),
        ({"loss": lambda draw, a: np.ones(3) * draw["theta"]}, r"one number for a draw.*\(3,\)"),
        ({"loss": lambda draw, a: None}, "real numbers"),
        ({"loss": lambda draw, a: draw["mu"]}, "no draws of 'mu'.*theta"),
        ({"actions": []}, "empty"),
        ({"actions": None}, "Give actions"),
        ({"actions": None, "bounds": (1, math.inf)}, "two finite numbers"),
        ({"posterior": THETA}, "mapping of names"),
        ({"posterior": {"theta": THETA.reshape(4, -1)}}, "as_draws"),
        ({"posterior": {"theta": np.r_[THETA, np.nan]}}, "'theta' are NaN"),
        ({"posterior": {"other": THETA[:50], "theta": THETA}}, "joint draws"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises(bd.ModelError, match=words):
        bd.decide(**{"posterior": {"theta": THETA}, "loss": lambda draw, a: draw["theta"], "actions": [0, 1]} | call)


A, B, C = RNG.normal(size=(3, N))
SITES = {"a": A, "b": B, "c": C, "sum": A + C, "on": A > 0, "many": bd.as_draws(RNG.normal(size=(N, 30)), chains=False)}


@pytest.mark.parametrize(
    ("gain", "about", "expected"),
    [
        (lambda d: 0.2 + d["a"] + 2 * d["b"], ["a"], linear_gain(0.2, 1)),
        (lambda d: 0.2 + d["a"] + 2 * d["b"], ["a", "b"], linear_gain(0.2, 5**0.5)),
        (lambda d: 0.2 + d["a"] + 2 * d["b"], "c", 0),
        (lambda d: 0.2 + d["a"] + 2 * d["b"], "many", 0),
        (lambda d: 0.2 + d["a"] + 2 * d["b"], "sum", linear_gain(0.2, 0.5**0.5)),
        (lambda d: d["a"] + d["b"], "on", NORMAL.pdf(0)),
        (lambda d: d["a"] ** 2 - 1 + d["b"], "a", 2 * NORMAL.pdf(1)),
        (lambda d: d["a"] * d["b"] + d["c"], ["a", "b"], 1 / math.pi),
        (lambda d: np.sin(4 * d["a"]) + d["b"], "a", 1 / math.pi),
        (lambda d: np.sin(2 * d["a"] + 2 * d["b"]) + d["c"], ["a", "b"], 1 / math.pi),
        (lambda d: d["many"].sum(axis=0) + d["a"], "many", linear_gain(0, 30**0.5)),
        (lambda d: d["many"][3] + d["many"][4], "many[3]", linear_gain(0, 1)),
    ],
)
def test_the_value_of_learning_some_unknowns(gain, about, expected):
    found = bd.value_of_information(SITES, lambda draw, go: -go * gain(draw), [0, 1], about=about)
    assert_close(found.value, expected, found.mcse)
    assert found.mcse < 0.03
    assert 0 <= found.value <= found.evpi


@pytest.mark.parametrize(
    ("size", "gain", "expected"),
    [
        (5, lambda d: d["v"].prod(axis=0) * (1 + d["noise"]), (2 / math.pi) ** 2.5 / 2),
        (300, lambda d: 8 + d["v"].sum(axis=0) + 30 * d["noise"], linear_gain(8, 300**0.5)),
    ],
)
def test_a_rule_that_is_hard_to_learn_does_not_err_low(size, gain, expected):
    rng = np.random.default_rng(3)
    sites = {"v": bd.as_draws(rng.normal(size=(4000, size)), chains=False), "noise": rng.normal(size=4000)}
    found = bd.value_of_information(sites, lambda draw, go: -go * gain(draw), [0, 1], about="v")
    assert_close(found.value, expected, found.mcse)
    assert found.mcse < 0.2 * expected


def test_a_few_interactions_are_found_among_many_unknowns_in_a_stored_result():
    v, noise = np.split(np.random.default_rng(4).normal(size=(4000, 61)), [60], axis=1)
    sites = {"v": bd.as_draws(v, chains=False), "gain": v[:, 7] * v[:, 40] + v[:, 2] * v[:, 55] + noise[:, 0]}
    found = bd.value_of_information(sites, lambda draw, go: -go * draw["gain"], [0, 1], about="v")
    assert_close(found.value, 0.5, found.mcse)  # a sum of two products of normals is a standard Laplace variate


def test_the_error_of_that_value_is_about_right_for_slow_chains():
    rng, z = np.random.default_rng(2), []
    for _ in range(60):
        sites = {name: slow_chains(rng, (4, 1000)) for name in "ab"}
        found = bd.value_of_information(sites, lambda d, go: -go * (0.5 + d["a"] + d["b"]), [0, 1], about="a")
        z.append((found.value - linear_gain(0.5, 1)) / found.mcse)
    assert np.sqrt(np.mean(np.square(z))) == pytest.approx(1, abs=LARGEST_Z / math.sqrt(120))


def test_a_one_sided_test_with_unequal_costs():
    draws = {"t": 1.06 + 0.8**0.5 * A}
    assert bd.hypothesis(draws, lambda draw: draw["t"] < 0).reject is True
    found = bd.hypothesis(draws, lambda draw: draw["t"] < 0, cost_false_reject=19)
    assert (found.reject, found.resolved) == (False, True)
    assert_close(found.prob_null, 0.1179857873, found.mcse)
    assert_close(found.risk_accept, 0.8820142127, found.mcse)
    assert_close(found.risk_reject, 2.24172996, 19 * found.mcse)
    binomial = bd.hypothesis({"p": RNG.beta(16, 6, N)}, lambda draw: draw["p"] <= 0.5)
    assert_close(binomial.prob_null, 0.01330184937, binomial.mcse)


def test_an_array_of_conditions_keeps_its_labels():
    effect = xr.DataArray(
        RNG.normal([-3, 9], 1, (2, 500, 2)), dims=("chain", "draw", "arm"), coords={"arm": ["x", "y"]}
    )
    found = bd.hypothesis({"effect": effect}, lambda draw: draw["effect"] <= 0)
    assert found.to_frame()["reject"].to_dict() == {"x": False, "y": True}
    assert found.mcse.sel(arm="y") > 0
    assert "prob_null" in repr(found)


@pytest.mark.parametrize(
    "null",
    [
        lambda d: d["a"] == 0,
        lambda d: d["a"] != 0.5,
        lambda d: d["a"] - d["b"] == 0,
        lambda d: d["a"] == d["b"],
        lambda d: d["many"] == 0,
        lambda d: d["many"][2] == 0 and d["a"] > 0,
        lambda d: jnp.all(d["many"] == 0),
    ],
)
def test_a_point_null_is_pointed_to_the_bayes_factor(null):
    with pytest.raises(bd.ModelError, match="Bayes factor"):
        bd.hypothesis(SITES, null)


def test_an_atom_or_a_far_tail_is_no_point_null():
    spiked = {"b": bd.as_draws(np.c_[np.where(A > 0, 0, B), B + 9], chains=False), "k": np.ones(N, int)}
    assert bd.hypothesis(spiked, lambda d: d["b"][0] == 0).prob_null == (A > 0).mean()
    for null in (lambda d: d["b"][1] == 0, lambda d: d["k"] == 0, lambda d: d["b"][1] < -50):
        assert bd.hypothesis(spiked, null).prob_null == 0
    with pytest.raises(bd.ModelError, match="True or False"):
        bd.hypothesis(spiked, lambda d: d["b"][1])


def test_the_distance_to_a_model():
    def total_variation(draw, mean=0):
        return 2 * NORMAL.cdf(abs(draw["t"] - mean) / 2) - 1

    draws = {"t": 0.3 + 0.2 * A}
    found = bd.distance_test(draws, total_variation, tolerance=0.1)
    assert found.reject
    assert found.resolved
    for name, value in {"distance": 0.1233182672, "risk_accept": 0.04169608228, "risk_reject": 0.01837781511}.items():
        assert_close(getattr(found, name), value, found.mcse)
    assert bd.distance_test(draws, total_variation, tolerance=0.1, members=[0, 50]).distance == found.distance
    nearest = total_variation(draws, draws["t"].clip(-0.2, 0.2)).mean()
    within = bd.distance_test(draws, total_variation, tolerance=0.1, bounds=(-0.2, 0.2))
    assert within.distance == pytest.approx(nearest, rel=1e-5)
    assert not within.reject
