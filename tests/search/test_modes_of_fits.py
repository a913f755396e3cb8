"""Posteriors with far or separate modes, against quadrature and symmetry."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_mean
from scipy import optimize, special, stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.sampling import launching

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
X = np.linspace(0, 300, 100)
NOISE = RNG.normal(0, 0.3, 100)


def bump(centre, xp=np):
    return xp.exp(-(((X - centre) / 5) ** 2) / 2)


@bd.model
def peak(y):
    bd.observe("y", dist.Normal(3 * bump(bd.sample("centre", dist.Normal(150, 80)), jnp), 0.3), y)


def centres_and_chances(y):
    grid = np.linspace(-100, 400, 50_001)
    logs = stats.norm.logpdf(y, 3 * bump(grid[:, None]), 0.3).sum(axis=1) + stats.norm.logpdf(grid, 150, 80)
    return grid, special.softmax(logs)


@pytest.mark.parametrize("init", [None, {"centre": 140.0}])
def test_a_far_mode_is_found_past_a_nearer_one(init):
    y = 3 * bump(270) + 1.5 * bump(140) + NOISE
    fit = bd.fit(peak(y), seed=0, init=init)
    assert_mean(fit["centre"], np.dot(*centres_and_chances(y)))
    assert fit.modes == {}


@pytest.fixture(scope="module")
def twin_peaks():
    y = 3 * bump(40) + 3 * bump(170)
    return peak(y), *centres_and_chances(y)


def test_two_modes_get_their_shares_and_the_fit_says_so(twin_peaks, tmp_path):
    model, grid, chances = twin_peaks
    fit, share = bd.fit(model, seed=0), chances[grid < 100].sum()
    assert 0.1 < share < 0.4
    assert_mean(fit["centre"] < 100, share)
    seen = float((fit["centre"] < 100).mean())
    assert fit.modes[("centre",)] == pytest.approx([1 - seen, seen], abs=0.01)
    assert "2 modes" in repr(fit)
    fit.save(tmp_path / "fit.nc")
    assert bd.load(tmp_path / "fit.nc").modes == fit.modes


def test_one_chain_finds_both_modes_and_resumes_as_if_unbroken(twin_peaks):
    model, grid, chances = twin_peaks
    whole = bd.fit(model, seed=1, chains=1, draws=3000)
    assert_mean(whole["centre"] < 100, chances[grid < 100].sum())
    resumed = bd.fit(model, resume=bd.fit(model, seed=1, chains=1, draws=2000), draws=1000)
    np.testing.assert_array_equal(resumed["centre"], whole["centre"])


def test_a_chosen_kernel_makes_no_jump_and_its_chains_disagree(twin_peaks):
    with pytest.warns(bd.FitWarning):
        fit = bd.fit(twin_peaks[0], seed=0, draws=300, kernels={"centre": bd.kernels.RandomWalk(0.3)})
    assert [step.kind for step in fit.steps] == ["random_walk"]
    assert "r_hat" in [problem.kind for problem in fit.problems]


def test_a_mode_that_no_jump_reaches_is_reported(twin_peaks, monkeypatch):
    jump_between = launching.jump_between

    def astray(space, modes, groups):
        return jump_between(space, [modes[0], dataclasses.replace(modes[1], point=np.array([1e9]))], groups)

    monkeypatch.setattr(launching, "jump_between", astray)
    with pytest.warns(bd.FitWarning):
        fit = bd.fit(twin_peaks[0], seed=0, chains=1)
    assert "missed_mode" in [problem.kind for problem in fit.problems]


def test_a_mirror_image_is_weighed_among_hundreds_of_unknowns():
    y = RNG.normal(size=(200, 1)) * [1.5, 1.0, 1.2] + RNG.normal(0, 0.7, (200, 3))

    @bd.model
    def one_factor(y):
        loading, score = (
            bd.sample("loading", dist.Normal(0.6, 2), shape=3),
            bd.sample("score", dist.Normal(), shape=200),
        )
        bd.observe("y", dist.Normal(score[:, None] * loading, 0.7), y)

    loading = bd.fit(one_factor(y), seed=0, keep=["loading"])["loading"].values
    # Only the prior changes in the mirror, so it gives the chance of each draw's sign.
    given_size = special.expit(2 * 0.6 / 2**2 * np.abs(loading.sum(axis=-1)))
    assert_mean((loading[..., 0] > 0) - given_size, 0)


def test_components_that_are_scalar_sites_change_places():
    y = np.r_[RNG.normal(-3, 1, 15), RNG.normal(3, 1, 15)]

    @bd.model
    def two(y):
        low, high = bd.sample("low", dist.Normal(-1, 2.5)), bd.sample("high", dist.Normal(1, 2.5))
        bd.observe("y", dist.Normal(jnp.where(bd.sample("z", dist.Bernoulli(0.5), shape=30), high, low), 1), y)

    low, high = np.meshgrid(*[np.linspace(-5, 5, 201)] * 2)
    logs = np.logaddexp(*(stats.norm.logpdf(y, mean[..., None]) for mean in (low, high))).sum(axis=-1)
    chances = special.softmax(logs + stats.norm.logpdf(low, -1, 2.5) + stats.norm.logpdf(high, 1, 2.5))
    fit = bd.fit(two(y), seed=0)
    assert_mean(fit["low"] > fit["high"], chances[low > high].sum())
    assert_mean(fit["z"][..., 0], chances[low > high].sum(), rounding=0.001)


def test_a_labelling_with_a_few_per_cent_of_the_mass_is_a_mode_and_no_problem():
    y, centres = np.r_[RNG.normal(-3, 1, 40), RNG.normal(3, 1, 40)], np.array([-1.0, 1.0])

    @bd.model
    def two(y):
        mean = bd.sample("mean", dist.Normal(centres, 2))
        bd.observe("y", dist.Normal(mean[bd.sample("z", dist.Bernoulli(0.5), shape=80)], 1), y)

    fit = bd.fit(two(y), seed=0, keep=["mean"])
    gap = np.diff(fit["mean"].values)[..., 0]
    assert_mean((gap < 0) - special.expit(-2 * np.abs(gap) / 2**2), 0)  # the priors' odds, given the two values
    assert fit.modes[("mean",)] == pytest.approx([(gap > 0).mean(), (gap < 0).mean()])


def test_a_pinned_first_state_names_the_hidden_states():
    path = np.arange(90) // 10 % 2
    y = RNG.normal(8.0 * path, 1)

    @bd.model
    def levels(y):
        mean, table = (
            bd.sample("mean", dist.Normal(0, 20), shape=2),
            bd.sample("P", dist.Dirichlet(np.ones(2)), shape=2),
        )
        chain = dist.Markov(dist.Categorical(np.array([1.0, 0.0])), lambda state: dist.Categorical(table[state]), 90)
        bd.observe("y", dist.Normal(mean[bd.sample("z", chain)], 1), y)

    expected = [y[path == k].sum() / ((path == k).sum() + 20.0**-2) for k in range(2)]
    for seed in range(3):
        assert_mean(bd.fit(levels(y), seed=seed, keep=["mean"])["mean"], expected, rounding=0.001)


@pytest.mark.parametrize("unit", [1e-6, 1e5])
def test_a_growth_curve_is_found_in_any_unit_under_vague_priors(unit):
    time = unit * np.linspace(1, 20, 30)

    def curve(time, top, log_rate, middle, xp=np):
        return top / (1 + xp.exp(xp.exp(log_rate) * (middle - time)))

    @bd.model
    def growth(y):
        top, log_rate = bd.sample("top", dist.Normal(0, 1e3)), bd.sample("log_rate", dist.Normal(0, 100))
        bd.observe("y", dist.Normal(curve(time, top, log_rate, bd.sample("middle", dist.Normal(0, 1e8)), jnp), 0.3), y)

    y = curve(time, 80, np.log(0.5 / unit), 9 * unit) + NOISE[:30]
    best, covariance = optimize.curve_fit(curve, time, y, [80, np.log(0.5 / unit), 9 * unit])
    fit = bd.fit(growth(y), seed=0)
    for name, value, sd in zip(fit, best, np.sqrt(np.diag(covariance)), strict=True):
        assert_mean(fit[name], value, rounding=0.05 * sd)  # least squares gives the mode, not the mean


@pytest.mark.parametrize("place", [11.0, 11.8, 13.0])
def test_data_far_from_the_prior_are_either_fitted_or_taken_for_noise(place):
    y = place + NOISE[:20]

    @bd.model
    def conflict(y):
        bd.observe(
            "y", dist.Normal(bd.sample("mean", dist.Normal(0, 1)), bd.sample("tau", dist.Gamma(1, 1)) ** -0.5), y
        )

    grid = np.linspace(-5, 25, 30_001)
    chances = special.softmax(-(grid**2) / 2 - 11 * np.log(1 + ((y - grid[:, None]) ** 2).sum(axis=1) / 2))
    assert_mean(bd.fit(conflict(y), seed=0)["mean"], grid @ chances, rounding=0.01)


def test_a_chain_that_is_trapped_far_below_the_others_starts_again(monkeypatch):
    y = 3 * bump(270) + 1.5 * bump(140) + NOISE
    starts = [{"centre": np.array(each)} for each in (140.0, 270.0, 141.0, 269.0)]
    monkeypatch.setattr(launching.Launcher, "starts", lambda self, count: starts[:count])
    fit = bd.fit(peak(y), seed=0, kernels={"centre": bd.kernels.RandomWalk(0.5)})
    assert_mean(fit["centre"], np.dot(*centres_and_chances(y)))


def test_refits_find_each_data_sets_modes():
    @bd.model
    def squared():
        bd.observe("y", dist.Normal(bd.sample("x", dist.Normal(1, 3)) ** 2, 0.1))

    # The sign of x keeps its prior odds, which at 3 are exp(2 / 3).
    found = bd.risk(
        squared(),
        {"rule": bd.BayesRule()},
        loss=bd.loss.Quadratic(),
        target="x",
        at={"x": [3.0]},
        replicates=20,
        seed=0,
    )
    assert not found.problems
    assert float(np.squeeze(found.risk)) == pytest.approx((3 - 3 * np.tanh(1 / 3)) ** 2, rel=0.1)
