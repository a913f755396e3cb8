"""The example scripts run as they stand."""

import re
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from checks import LARGEST_Z, assert_mean, assert_moments
from scipy import special, stats

import bayesdsl as bd

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs an example in an empty folder, and gives its variables."""
    monkeypatch.chdir(tmp_path)
    return lambda name: runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def test_the_first_example_shows_a_plan_a_summary_an_estimate_and_a_region(run, capsys):
    rates = run("pumps")["fit"]["rate"]
    assert re.search(r"(?s)exact Gamma draw.*No problems.*r_hat.*Linear.*95%", capsys.readouterr().out)
    assert_mean(rates[..., :5], [0.05981827284, 0.1018263508, 0.08924173904, 0.1157883663, 0.6013383883])  # quadrature
    assert_mean(rates[..., 5:], [0.6093876127, 0.8925358697, 0.8925358697, 1.586311693, 1.989834914])


def test_the_penguins_go_from_a_frame_to_a_decision_that_least_squares_agrees_with(run, tmp_path):
    example = run("penguins")
    birds, fit, choice = example["birds"], example["fit"], example["choice"]
    assert {file.name for file in tmp_path.iterdir()} == {"penguins.nc", "penguins_check.png", "penguins_decision.png"}
    assert fit["base"]["species"].values.tolist() == ["Adelie", "Chinstrap", "Gentoo"]
    assert fit.observed["male"].isnull().sum() == 9

    whole = birds.dropna()
    design = np.column_stack([pd.get_dummies(whole["species"]), (whole["flipper_length_mm"] - 200) / 10, whole["male"]])
    best, (squares,), *_ = np.linalg.lstsq(design, whole["kg"])
    sd = np.sqrt(squares / (len(whole) - 5))
    covariance = sd**2 * np.linalg.inv(design.T @ design)
    # Least squares drops 9 weighed birds of 342, which moves an estimate by about √(9 / 342) of its standard error.
    slack = 3 * np.sqrt(9 / 342)
    coefficients = [*fit["base"].transpose("species", ...), fit["per_cm"], fit["if_male"]]
    for draws, value, error in zip(coefficients, best, np.sqrt(np.diag(covariance)), strict=True):
        assert_mean(draws, value, rounding=slack * error)
    for bird, row in enumerate(np.array([[0, 0, 1, 2.5, 1], [1, 0, 0, -1.5, 0]])):
        assert_mean(example["weights"][..., bird], row @ best, rounding=slack * np.sqrt(row @ covariance @ row))

    costs = {kg: 40 * kg + 10 * stats.norm.sf(kg, design @ best, sd).sum() for kg in (5.5, 6, 6.5, 7)}
    assert choice.resolved
    assert choice.action == f"{min(costs, key=costs.get)} kg scale"


def test_the_model_choice_example_agrees_with_the_student_t_evidence(run):
    found = run("model_choice")
    design, kg = found["measures"].to_numpy(), found["kg"]
    law = stats.multivariate_t(np.full(len(kg), 4), 0.05 * (np.eye(len(kg)) + 9 + design @ design.T), 4)
    assert found["table"].loc["all three", "log_evidence"] == pytest.approx(law.logpdf(kg))
    assert found["factors"][1] < 0.01 < 10 < found["factors"][1e6]


def test_the_year_of_change_has_the_posterior_that_gamma_integrals_give(run):
    example = run("change_point")
    counts, years = example["coal"]["disasters"].to_numpy(), np.arange(1852, 1962)
    sums = np.array([counts.cumsum()[:-1], counts.sum() - counts.cumsum()[:-1]])
    lengths = np.array([years - 1851, 1962 - years])
    chances = special.softmax((special.gammaln(1 + sums) - (1 + sums) * np.log(0.5 + lengths)).sum(axis=0))
    likely = chances > 0.01
    assert_mean(example["fit"]["change"].values[..., None] == years[likely], chances[likely])


def test_the_mixture_finds_the_gentoos_without_their_labels(run):
    example = run("mixture")
    fit, gentoos = example["fit"], (example["birds"]["species"] == "Gentoo").mean()
    assert bd.estimate(fit["kinds"], bd.loss.ZeroOne()).value == 2  # Adelies and Chinstraps have like flippers
    assert bd.hpd(fit["share of long kinds"], prob=0.8).contains(gentoos)


def test_the_censored_remissions_agree_with_quadrature(run):
    example = run("survival")
    scale, shape = np.geomspace(2, 1000, 300)[:, None, None], np.geomspace(0.3, 4, 100)[:, None]
    law = stats.weibull_min(shape, scale=scale)
    prior = stats.norm.pdf(np.log(scale[..., 0]), 3, 1.5)
    placebo = prior * law.pdf(example["placebo"]).prod(axis=-1)
    treated = prior * law.pdf(example["treated"]).prod(axis=-1) * law.sf(example["still_well"]).prod(axis=-1)
    weights = treated * placebo.sum(axis=0) * stats.norm.pdf(np.log(shape[:, 0]), 0, 0.5)
    expected = (weights * law.sf(26)[..., 0]).sum() / weights.sum()
    assert_mean(example["fit"]["well at half a year"].sel(arm="6-MP"), expected)


def test_the_order_and_the_worth_of_a_week_agree_with_negative_binomial_sums(run):
    example = run("stocking")
    orders = np.array(example["orders"])

    def losses(shape, rate):
        sold = stats.nbinom.sf(np.arange(orders[-1]), shape, rate / (rate + 1)).cumsum(axis=-1)
        return 100 * (2 * orders - 5 * sold[..., orders - 1])

    totals = np.arange(400)
    later = stats.nbinom.pmf(totals, 54, 3.1 / 10.1) @ losses(54 + totals[:, None], 10.1).min(axis=1)
    now, week = losses(54, 3.1), example["week"]
    assert example["choice"].action == orders[now.argmin()]
    assert week.value == pytest.approx(now.min() - later, abs=LARGEST_Z * week.mcse)


def test_the_forecast_agrees_with_a_kalman_filter_at_each_draw_of_the_scales(run):
    example = run("forecast")
    drift, scatter = (example["fit"][name].values ** 2 for name in ("drift", "scatter"))
    mean, variance = 1000, 300**2
    for flow in example["nile"]["flow"]:
        gain = variance / (variance + scatter)
        mean, variance = mean + gain * (flow - mean), (1 - gain) * variance + drift
    variances = (variance + scatter)[..., None] + drift[..., None] * np.arange(10)
    errors = (example["ahead"].values - mean[..., None]) / np.sqrt(variances)
    assert_moments(errors, 0, 1)


def test_shrinking_ten_means_cuts_the_risk_at_the_origin_to_two(run):
    result = run("james_stein")["result"]
    assert np.all(abs(result.risk[:2, 0] - [10, 2]) <= LARGEST_Z * result.mcse[:2, 0])


def test_the_variance_estimators_have_their_exact_risks(run):
    result, divisors = run("variance_estimators")["result"], np.array([9, 10, 11])
    exact = np.outer((18 + (9 - divisors) ** 2) / divisors**2, np.array([0.5, 1, 2, 3, 4]) ** 2)
    assert np.all(abs(result.risk - exact) <= LARGEST_Z * result.mcse)


def test_every_example_is_listed():
    listed = re.findall(r"\]\((\w+\.py)\)", (ROOT / "examples" / "README.md").read_text("utf-8"))
    assert sorted(listed) == sorted(file.name for file in ROOT.glob("examples/*.py"))


@pytest.mark.parametrize("module", ["", "priors", "plot", "loss", "kernels"])
def test_the_reference_lists_every_public_name(module):
    listed = set(re.findall(r"`bd\.([\w.]+)", (ROOT / "docs" / "reference.md").read_text("utf-8")))
    members = vars(getattr(bd, module) if module else bd)
    ours = [name for name, value in members.items() if getattr(value, "__module__", "").startswith("bayesdsl")]
    names = {name for name in [*members.get("__all__", []), *ours] if not name.startswith("_")}
    assert names
    assert {f"{module}.{name}".lstrip(".") for name in names} - listed == set()


def test_the_risk_in_the_uniform_model_falls_as_the_square_of_n(run):
    example = run("risk_against_n")
    for n, found in zip(example["sizes"], example["risks"], strict=True):
        exact = n**3 / (n - 1) ** 2 / (n + 2) - 2 * n**2 / (n**2 - 1) + 1
        assert abs(found.risk.item() - exact) <= LARGEST_Z * found.mcse.item()


def test_calibration_passes_the_right_prior_and_not_the_wrong_one(run):
    example = run("calibration")
    assert (example["right"].passed, example["wrong"].passed) == (True, False)
