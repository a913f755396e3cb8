"""Files of every format version open whole, and go on. Those in `saved/` must never be written again."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from checks import assert_mean
from results.saved_models import Y, logistic, ridge, towns
from sameness import assert_same
from scipy import integrate, stats

import bayesdsl as bd
from bayesdsl.results.migration import from_version_1

SAVED = Path(__file__).parent / "saved"
VERSIONS = [1, 2]


def assert_right_posterior(fit):
    def moment(power):
        return integrate.quad(lambda x: x**power * stats.lognorm.pdf(x, 1) * stats.poisson.pmf(3, x), 0, 50)[0]

    assert fit.problems == []
    assert_mean(fit["rate"].values, moment(1) / moment(0))
    assert_mean(fit["mean/town"].sel(town="Århus").values, 2.5 * 4 / 5)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_fit_opens_whole(version, tmp_path):
    fit = bd.load(SAVED / f"fit_{version}.nc")
    assert list(fit) == ["mean/town", "rate", "high", "y"]
    assert (fit.seed, fit.warmup, fit.device, fit.interrupted) == (2**70, 100, "cpu", False)
    assert (fit["high"].dtype, fit["y"].shape, fit.log_likelihood["count"].shape) == (bool, (2, 5, 3), (2, 5))
    assert fit["mean/town"].town.values.tolist() == ["Oslo", "Århus"]
    np.testing.assert_array_equal(fit.observed["y"], Y)
    np.testing.assert_allclose(fit.log_likelihood["count"], stats.poisson.logpmf(3, fit["rate"]))
    kinds = {"mean/town": "conjugate", "rate": "slice", "y (missing)": "prior"}
    assert {site: step.kind for step in fit.steps for site in step.sites} == kinds
    assert [problem.kind for problem in fit.problems] == ["too_few_draws"]
    assert list(fit.timings) == ["compile", "warmup", "sample", "diagnose"]
    assert list(fit.arguments)[:3] == ["town", "y", "prior_scale"]
    np.testing.assert_array_equal(fit.state.values["rate"], fit["rate"][:, -1])
    with xr.open_dataset(SAVED / f"fit_{version}.nc", group="posterior", engine="h5netcdf") as plain:
        np.testing.assert_array_equal(plain["mean_town"], fit["mean/town"])
    fit.save(tmp_path / "again.nc")
    assert_same(bd.load(tmp_path / "again.nc"), fit)


@pytest.mark.slow
@pytest.mark.parametrize("version", VERSIONS)
def test_a_fit_resumes(version):
    assert_right_posterior(bd.fit(towns(), resume=bd.load(SAVED / f"fit_{version}.nc")))


@pytest.mark.slow
@pytest.mark.parametrize("version", VERSIONS)
def test_a_checkpoint_goes_on(version, tmp_path):
    path = shutil.copy(SAVED / f"checkpoint_{version}.nc", tmp_path)
    left = bd.load(path)
    assert (left.interrupted, left.seed, left["rate"].shape) == (True, 11, (4, 2))
    assert [problem.kind for problem in left.problems] == ["unfinished"]
    with pytest.raises(bd.ModelError, match="prior_scale changed"):
        bd.fit(towns(prior_scale=3.0), thin=2, checkpoint=path)
    fit = bd.fit(towns(), thin=2, checkpoint=path)
    assert_right_posterior(fit)
    assert_same(fit.dataset.isel(draw=slice(2)), left.dataset)
    assert_same(bd.load(path), fit)


@pytest.mark.slow
def test_a_checkpoint_from_within_a_warmup_goes_on(tmp_path):
    path = shutil.copy(SAVED / "warmup_3.nc", tmp_path)
    left = bd.load(path)
    assert (left.interrupted, left.seed, left["rate"].shape) == (True, 11, (4, 0)) and left.state.journal
    fit = bd.fit(towns(), checkpoint=path)
    assert_right_posterior(fit)
    assert_same(fit.dataset, bd.fit(towns(), seed=11).dataset)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bayesdsl.errors.FitWarning")
@pytest.mark.parametrize("version", VERSIONS)
def test_a_fit_whose_plan_is_gone_keeps_its_draws_and_goes_on(version):
    old = bd.load(SAVED / f"nuts_{version}.nc")
    more = bd.fit(ridge(), resume=old, draws=3)
    assert (old.state.plan, old.steps[0].kind, more.state.plan) == ("nuts", "nuts", "hmc")
    assert_same(more.dataset.isel(draw=slice(-3)), old.dataset)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bayesdsl.errors.FitWarning")
@pytest.mark.parametrize("version", VERSIONS)
def test_a_fit_goes_on_with_its_plan_and_its_tuning(version):
    old = bd.load(SAVED / f"metropolis_{version}.nc")
    more = bd.fit(logistic(), resume=old, draws=3)
    for fit in (old, more):
        assert (fit.state.plan, fit.steps[0].kind) == ("first", "metropolis")
    assert more.state.position == old.state.position + 3  # no sweep was spent on tuning
    (factor,) = (key for key in old.state.tuning if key.endswith("/cholesky"))
    assert_same(more.state.tuning[factor], old.state.tuning[factor])


def migrated(problems=(), steps=()):
    steps = [{"sites": ["a"], "kernel": kernel, "reason": reason} for kernel, reason in steps]
    fit = {"problems": problems, "run_problems": problems, "steps": steps, "state": {"tuning": {}}}
    return from_version_1(fit, ["a", "b", "b (label)", "x.y", "more", "R-hat"])


PROBLEMS_OF_VERSION_1 = [
    ("unfinished", [], "The run is unfinished: these are the 2 draws a chain of a checkpoint, and they have not"),
    ("interrupted", [], "The run was interrupted after 1,200 draws a chain, and is unfinished."),
    ("max_time", [], "The run stopped at max_time, after 5 of 900 draws a chain. Allow it more time."),
    ("short_warmup", [], "The run is too short to show that the chains forgot their starts."),
    ("too_few_draws", [], "5 draws a chain are too few to judge. The run stopped at max_time: allow it more."),
    ("label_switching", ["x.y"], "Label switching: the components change. Use bd.relabel(m, fit, by='x.y')."),
    ("r_hat", ["b", "a"], "The chains disagree: R-hat is above 1.01 for b[St. Ives] (1.074), a (inf). Ask for more"),
    ("r_hat", ["a"], "The chains disagree: nested R-hat is above 1.01 for a (1.020) and 3 more. They have not"),
    ("ess", ["b (label)", "a"], "The effective sample size (ESS) is below 1,000 for b (label)[2] (21), a (4). Ask"),
    ("start_dependence", ["a"], "The chains have not forgotten their starts: in a[0,1], some or all are still where"),
    ("drift", ["a", "b"], "The chains have not forgotten their starts: a, b[3] still drifts. Give a longer warmup=."),
    ("burn_in", ["b"], "The first 1,024 draws of a chain are still burn-in: b began far from all later draws."),
    ("never_accepted", ["a", "b"], "The step for a, b never accepted a move. Mend its proposal, or leave the kernel"),
    ("divergences", ["a"], "NUTS diverged in 12 of 4,000 steps for a, so it may miss part of the posterior."),
    ("divergences", ["b"], "Hamiltonian Monte Carlo diverged in 9 of 640 steps for b and 2 more, so it may miss"),
    ("underflow", ["a"], "The posterior of a[1] (40% of draws) goes nearer to an end of its range than a float can."),
    ("truncation", ["b"], "The posterior runs into the truncation of 'b': its last component would hold data in 9%"),
    ("stuck", ["x.y"], "x.y[2] never moved in at least one chain, so the draws say nothing of the posterior."),
    ("frozen", ["b"], "b never moved, yet other values are about as probable: it can change only together with"),
    ("not_finite", ["more"], "more has draws that are NaN or infinite. Look for an overflow or a log of a negative"),
    ("other", [], "Ask about Bern."),
]
STEPS_OF_VERSION_1 = {
    "exact Gamma draw, 12 in parallel; 'a' also moves with 'b'": "conjugate",
    "exact Normal draw from the prior": "prior",
    "exact joint Gaussian draws of 'a', then 'b'": "gaussian",
    "exact draw of each of 1,000 switches with its coefficient summed out, then of the coefficient": "spike_slab",
    "forward filtering and backward sampling of 100 steps of 2 states": "forward_backward",
    "joint enumeration of 4 states": "enumeration",
    "enumeration of 2 values, 30 in parallel": "enumeration",
    "integer slice, 3 in parallel": "slice",
    "slice by element": "slice",
    "slice by element, then Metropolis on the block": "metropolis",
    "Metropolis on 3 (a fitted proposal and a random walk); 'a' follows": "metropolis",
    "Metropolis on 1,200, from its Gaussian prior given pseudo-data a gradient step away": "latent_gaussian",
    "Metropolis (a fitted proposal and a random walk), 100 in parallel": "elementwise_metropolis",
    "random-walk Metropolis on 3": "metropolis",
    "random-walk Metropolis, 3 in parallel": "random_walk",
    "independence Metropolis from your proposal": "user_metropolis",
    "your Gibbs step": "user_gibbs",
    "NUTS on 21, with 'a' summed out": "nuts",
    "Hamiltonian Monte Carlo on 21": "hmc",
}


@pytest.mark.parametrize(("kind", "sites", "message"), PROBLEMS_OF_VERSION_1)
def test_each_sentence_of_version_1_gives_its_problem_a_kind_and_sites(kind, sites, message):
    fit = migrated([message])
    assert fit["problems"] == fit["run_problems"] == [{"kind": kind, "message": message, "sites": sites}]


def test_each_description_of_version_1_gives_its_step_a_kind():
    steps = migrated(steps=[(kernel, "") for kernel in STEPS_OF_VERSION_1])["steps"]
    assert {step["kernel"]: step["kind"] for step in steps} == STEPS_OF_VERSION_1


def test_the_steps_of_version_1_tell_which_plan_ran():
    won = "in warm-up it gave more effective draws for its work than the plan without it"
    firsts = {
        "first": ("NUTS on 300", "it is read by 'y', a Bernoulli, which is no conjugate pair"),
        "nuts": ("Hamiltonian Monte Carlo on 21", won),
        "joint_gaussian": ("exact joint Gaussian draw of 10 (dense)", won),
        "lumped_tails": ("exact Gamma draw; its mass beyond the floats is lumped at their end", ""),
    }
    assert [migrated(steps=[step])["state"]["plan"] for step in firsts.values()] == list(firsts)
