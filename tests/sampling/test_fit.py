"""What `fit` does with its arguments, and what it gives back."""

import io
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_moments
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist, thresholds
from bayesdsl.kernels import NUTS, Gibbs, Independence, Metropolis, RandomWalk, Slice
from bayesdsl.sampling import chains, progress

HOURS = [94.3, 15.7, 62.9, 126, 5.24, 31.4, 1.05, 1.05, 2.1, 10.5]
FAILURES = [5, 1, 5, 14, 3, 19, 1, 1, 4, 22]


@bd.model
def pumps(hours, failures):
    alpha = bd.sample("alpha", dist.Exponential(1.0))
    beta = bd.sample("beta", dist.Gamma(0.1, 1.0))
    rate = bd.sample("rate", dist.Gamma(alpha, beta), shape=len(hours), dims="pump")
    bd.deterministic("total", rate.sum())
    bd.observe("failures", dist.Poisson(rate * hours), failures, dims="pump")


@bd.model
def standard_normal():
    bd.sample("x", dist.Normal(0, 1))


@pytest.fixture(scope="module")
def model():
    return pumps(HOURS, FAILURES)


@pytest.fixture(scope="module")
def fit(model):
    return bd.fit(model, seed=0)


def test_the_plan(model):
    steps = {step.sites: step for step in bd.plan(model).steps}
    assert {sites: step.exact for sites, step in steps.items()} == {("alpha",): False, ("beta",): True, ("rate",): True}
    assert (steps["alpha",].kind, steps["rate",].kind) == ("slice", "conjugate")
    assert "concentration of 'rate'" in steps["alpha",].reason


@pytest.mark.slow
def test_the_posterior_against_quadrature(fit):

    alpha, beta = np.exp(np.mgrid[-5:2.5:300j, -12:3:400j])
    counts = stats.nbinom.logpmf(FAILURES, alpha[..., None], beta[..., None] / (beta[..., None] + HOURS)).sum(-1)
    weights = np.exp(counts - alpha - beta) * alpha * beta**0.1
    for name, values in {"alpha": alpha, "beta": beta}.items():
        mean = np.average(values, weights=weights)
        assert_moments(fit[name], mean, np.sqrt(np.average((values - mean) ** 2, weights=weights)))


def test_it_stops_when_the_draws_can_be_trusted(fit):
    summary = fit.summary()
    assert list(summary.index) == ["alpha", "beta", *(f"rate[{k}]" for k in range(10)), "total"]
    assert summary[["ess_bulk", "ess_tail"]].min().min() >= 1000
    assert summary["r_hat"].max() <= 1.01
    assert fit.problems == []


def test_what_a_fit_holds(fit):
    assert fit["rate"].dims == ("chain", "draw", "pump")
    assert fit["rate"].dtype == np.float64
    np.testing.assert_allclose(fit["total"], fit["rate"].sum("pump"))
    assert fit.observed["failures"].values.tolist() == FAILURES
    assert (fit.device, fit.seed, fit.interrupted) == ("cpu", 0, False)
    assert not jax.config.jax_enable_x64
    with pytest.raises(KeyError, match="alpha"):
        fit["gamma"]


def test_timings_add_up_to_the_call(model):
    began = time.perf_counter()
    timings = bd.fit(model, seed=1).timings
    elapsed = time.perf_counter() - began
    assert list(timings) == ["compile", "warmup", "sample", "diagnose"]
    assert min(timings.values()) > 0
    assert elapsed / 2 < sum(timings.values()) <= elapsed


@pytest.mark.slow
def test_a_seed_fixes_the_draws_whatever_the_blocks_and_threads(model, fit, monkeypatch):
    monkeypatch.setattr(chains, "_SECONDS_A_BLOCK", 1e-3)
    with ThreadPoolExecutor(2) as pool:
        again, other = pool.map(lambda seed: bd.fit(pumps(HOURS, FAILURES), seed=seed), [0, 1])
    assert again.dataset.equals(fit.dataset)
    assert other["alpha"][0, 0] != fit["alpha"][0, 0] != fit["alpha"][1, 0]


def test_a_fresh_seed_is_recorded(model):
    first = bd.fit(model, draws=2000)
    assert bd.fit(model, draws=2000, seed=first.seed).dataset.equals(first.dataset)


@pytest.mark.slow
def test_draws_chains_and_thinning(model, monkeypatch):
    every = bd.fit(model, seed=0, chains=3, draws=6000, warmup=150)
    monkeypatch.setattr(chains, "_SECONDS_A_BLOCK", 1e-3)
    third = bd.fit(model, seed=0, chains=3, draws=2000, warmup=150, thin=3)
    assert third["rate"].shape == (3, 2000, 10)
    assert third.warmup == 150
    np.testing.assert_array_equal(third["alpha"], every["alpha"][:, 2::3])


@pytest.mark.slow
def test_keep_monitor_and_ess(model):
    fit = bd.fit(
        model, seed=0, keep=["total", "alpha"], monitor=["total"], ess=5000, kernels={"alpha": RandomWalk(0.3)}
    )
    assert list(fit) == ["alpha", "total"]
    assert fit.summary().loc["total", "ess_tail"] >= 5000 > fit.summary().loc["alpha", "ess_bulk"]


def test_init_is_where_the_chains_start():
    with pytest.warns(bd.FitWarning):
        fit = bd.fit(standard_normal(), seed=0, init={"x": 50}, warmup=0, draws=5, kernels={"x": RandomWalk(0.01)})
    assert (abs(fit["x"] - 50) < 0.2).all()


def test_a_fixed_scale_has_its_known_acceptance_rate_and_a_free_one_is_tuned():
    fixed, tuned = (
        bd.fit(standard_normal(), seed=0, draws=20_000, kernels={"x": RandomWalk(scale)}) for scale in (5.0, None)
    )
    assert fixed.steps[0].scale == 5
    assert fixed.steps[0].acceptance_rate == pytest.approx(2 / np.pi * np.arctan(2 / 5), abs=0.01)
    assert tuned.steps[0].acceptance_rate == pytest.approx(2 / np.pi * np.arctan(2 / tuned.steps[0].scale), abs=0.01)
    assert 0.35 < tuned.steps[0].acceptance_rate < 0.53


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernels",
    [
        {("alpha", "beta"): RandomWalk()},
        {("beta", "alpha", "rate"): NUTS()},
        {"rate": NUTS(), "beta": Slice()},
        {("alpha", "beta"): Independence({"alpha": dist.Gamma(3, 4), "beta": dist.Gamma(2, 2)})},
        {("beta", "alpha"): Metropolis(lambda now: dist.Normal(jnp.array([now["beta"], now["alpha"]]), 0.4))},
        {"rate": Gibbs(lambda v: dist.Gamma(v["alpha"] + v["failures"], v["beta"] + np.array(HOURS)))},
    ],
)
def test_own_kernels_reach_the_same_posterior(model, kernels):
    fit = bd.fit(model, seed=0, kernels=kernels)
    assert set(fit.steps[0].sites) == set(np.ravel(next(iter(kernels))))
    assert "kernels=" in fit.steps[0].reason
    assert_moments(fit["alpha"], 0.6972, 0.2710, rounding=1e-3)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"draws": 10, "ess": 10}, "not both"),
        ({"draws": 0}, "draws must be"),
        ({"chains": 1.5}, "chains must be"),
        ({"thin": 0}, "thin must be"),
        ({"seed": -1}, "seed must be"),
        ({"max_time": 0}, "max_time must be"),
        ({"device": "tpu"}, "device must be"),
        ({"keep": ["gamma"]}, "keep=.*'gamma'"),
        ({"keep": ["alpha"], "monitor": ["beta"]}, "monitor=.*'beta'"),
        ({"init": {"gamma": 1}}, "init names 'gamma'"),
        ({"init": {"rate": [1, 2]}}, r"'rate' shape \(2,\)"),
        ({"init": {"alpha": -1}}, "'alpha' outside its support"),
        ({"kernels": {"gamma": Slice()}}, "names 'gamma'"),
        ({"kernels": {"alpha": Slice}}, r"bd.kernels.Slice\(\)"),
        ({"kernels": {"alpha": Slice(), ("alpha", "beta"): NUTS()}}, "'alpha' twice"),
        ({"kernels": {"alpha": Independence(dist.Normal(np.zeros(3), 1))}}, r"shape \(3,\)"),
        ({"kernels": {"alpha": Independence(dist.Poisson(1))}}, "discrete distribution for a continuous"),
        ({"kernels": {"alpha": Gibbs(lambda values: 1.0)}}, "give a distribution"),
        ({"kernels": {"alpha": Gibbs(lambda values: values["gamma"])}}, "Gibbs kernel for 'alpha' fails"),
        ({"draws": 10**9}, "GiB.*keep="),
    ],
)
def test_bad_arguments_are_refused_before_compiling(model, arguments, words, monkeypatch):
    monkeypatch.setattr(chains.Chains, "__init__", None)
    with pytest.raises(bd.ModelError, match=words):
        bd.fit(model, **arguments)


def test_a_chain_that_never_moves_is_a_problem_and_each_problem_warns_once():
    with pytest.warns(bd.FitWarning) as warned:
        fit = bd.fit(
            standard_normal(),
            seed=0,
            init={"x": 0.5},
            kernels={"x": Independence(dist.Normal(1e3, 1e3))},
            draws=10,
            warmup=0,
        )
    assert [str(each.message) for each in warned] == fit.problems
    assert ("stuck", ("x",)) in [(problem.kind, problem.sites) for problem in fit.problems]


@pytest.mark.slow
def test_too_few_draws_are_a_problem(model):
    with pytest.warns(bd.FitWarning):
        assert "ess" in [problem.kind for problem in bd.fit(model, seed=0, draws=50).problems]


def test_the_cap_on_sweeps(monkeypatch):
    monkeypatch.setattr(thresholds, "MOST_SWEEPS", 2000)
    with pytest.warns(bd.FitWarning, match="limit on iterations"):
        fit = bd.fit(standard_normal(), seed=0, kernels={"x": RandomWalk(0.2)})
    assert fit["x"].shape == (4, 2000)


@pytest.mark.slow
def test_max_time_returns_the_draws_so_far(model):
    with pytest.warns(bd.FitWarning):
        fit = bd.fit(model, seed=0, draws=10**7, max_time=0.01, keep=["alpha"])
    assert 0 < fit["alpha"].sizes["draw"] < 10**7
    assert fit.problems[0].kind == "max_time"


@pytest.mark.slow
def test_ctrl_c_keeps_the_finished_draws_and_the_next_fit_works(model, monkeypatch):
    whole = bd.fit(model, seed=0, draws=20_000, warmup=100)
    sweeps = []

    def interrupt_once(self, count):
        sweeps.append(count)
        if sum(sweeps) > 3000 >= sum(sweeps[:-1]):
            raise KeyboardInterrupt

    monkeypatch.setattr(progress.Progress, "advance", interrupt_once)
    with pytest.warns(bd.FitWarning):
        cut = bd.fit(model, seed=0, draws=20_000, warmup=100)
    length = cut["alpha"].sizes["draw"]
    assert cut.interrupted
    assert cut.problems[0].kind == "interrupted"
    assert 0 < length < 20_000
    np.testing.assert_array_equal(cut["alpha"], whole["alpha"][:, :length])
    assert bd.fit(model, seed=0).problems == []


def test_progress_is_silent_in_a_pipe_and_shows_in_a_terminal(model, capfd, monkeypatch):
    bd.fit(model, seed=0)
    assert capfd.readouterr() == ("", "")
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    bd.fit(model, seed=0)
    assert "sampling  100%" in terminal.getvalue()
