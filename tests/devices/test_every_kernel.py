"""Every kernel gives the exact posterior when many chains run together on a device."""

import dataclasses
import importlib
import inspect
import pkgutil
from unittest import mock

import numpy as np
import pytest
from checks import LARGEST_Z
from devices.kernel_cases import CASES, Expectation
from scipy import special, stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.graph import executables
from bayesdsl.kernels.mode_jumps import ModeJump, TunedInOneMode
from bayesdsl.kernels.protocol import Kernel
from bayesdsl.numerics.arrays import float64

CPU_CHAINS, GPU_CHAINS, DRAWS = 128, 2048, 100


def planned(name, call, **options):
    """Only two cases whiten their effects, since that would take the place of the steps that others are there for."""
    limits = {"whitened": {"FEWEST_WHITENED": 6}, "carried": {"WORK_TO_CARRY": 0}}.get(
        name, {"FEWEST_WHITENED": np.inf}
    )
    with mock.patch.multiple("bayesdsl.thresholds", **limits):
        return call(CASES[name].model(), kernels=CASES[name].kernels, **options)


@pytest.fixture(scope="module")
def plans():
    return {name: planned(name, bd.plan).for_many_chains() for name in CASES}


def mismatch(expectation, draws):
    """Chains are independent, so the spread of their means gives the error whatever their autocorrelation."""
    by_chain = expectation.statistic(draws).mean(axis=1)
    estimate, error = by_chain.mean(axis=0), by_chain.std(axis=0, ddof=1) / np.sqrt(len(by_chain))
    assert estimate.shape == np.shape(expectation.value), expectation.label
    if np.all(np.abs(estimate - expectation.value) <= LARGEST_Z * error):
        return None
    return f"{expectation.label} is {estimate} ± {error}, not {expectation.value}"


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_draws_have_the_exact_moments(name, device, plans):
    case, chains = CASES[name], GPU_CHAINS if device == "gpu" else CPU_CHAINS
    judged = [site for site in case.model().statements.sites if site not in case.switching]
    fit = planned(name, bd.fit, device=device, chains=chains, draws=DRAWS, seed=0, monitor=judged)
    # Had warm-up put another plan in its place, the kernels that are counted below might not have run.
    assert [step.kernel for step in fit.steps] == [step.kernel for step in plans[name].steps]
    draws = {site: np.asarray(fit[site], float) for site in fit.dataset}
    wrong = [words for expectation in case.expectations() if (words := mismatch(expectation, draws))]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("name", CASES)
def test_case_reaches_the_steps_that_it_is_meant_for(name, plans):
    for site, words in CASES[name].steps.items():
        assert any(site in step.sites and words in step.kernel for step in plans[name].steps), (site, plans[name])


@bd.model
def all_or_nothing():
    """Nearly all of the prior is nearer to 0 or 1 than a float can be."""
    p = bd.sample("p", dist.Beta(3e-4, 1e-4), shape=8)
    bd.observe("y", dist.Bernoulli(0.2 + 0.6 * p), np.arange(8) % 2)


def test_lumped_tails_have_their_exact_mass(device):
    with pytest.warns(bd.FitWarning, match="than a float can"):
        fit = bd.fit(all_or_nothing(), device=device, chains=CPU_CHAINS, draws=DRAWS, seed=0)
    chance = np.where(np.arange(8) % 2, 0.75 * 0.8 / 0.65, 0.75 * 0.2 / 0.35)
    assert not mismatch(Expectation("mean of p", lambda draws: draws["p"], chance), {"p": fit["p"].values})


@bd.model
def robust():
    bd.observe("y", dist.StudentT(3.0, bd.sample("centre", dist.Normal(0.0, 2.0)), 1.0), [-0.5, 0.3, 1.0, 8.0])


def concrete_kernels():
    modules = pkgutil.walk_packages(bd.kernels.__path__, "bayesdsl.kernels.")
    classes = [
        each
        for module in modules
        for _, each in inspect.getmembers(importlib.import_module(module.name), inspect.isclass)
    ]
    return {each for each in classes if issubclass(each, Kernel) and not inspect.isabstract(each)}


def kernels_within(held):
    if isinstance(held, tuple | list):
        return set().union(*map(kernels_within, held))
    if not isinstance(held, Kernel):
        return set()
    return {type(held)} | kernels_within([getattr(held, field.name) for field in dataclasses.fields(held)])


def test_every_kernel_is_reached_by_some_case(plans):
    with float64():
        others = [each.build() for m in (all_or_nothing(), robust()) for each in bd.plan(m).alternatives]
    reached = kernels_within([step.transition for plan in [*plans.values(), *others] for step in plan.steps])
    assert reached | {ModeJump, TunedInOneMode} == concrete_kernels()  # only a search adds those, as it does below


@pytest.mark.slow
def test_chains_side_by_side_jump_between_modes(device):
    @bd.model
    def squared():
        bd.observe("y", dist.Normal(bd.sample("x", dist.Normal(np.array([1.0, 0.0]), 3)).sum() ** 2, 0.2), 9.0)

    fit = bd.fit(squared(), device=device, chains=CPU_CHAINS, draws=DRAWS, seed=0)
    grid = np.linspace(-5, 5, 10_001)
    chances = special.softmax(stats.norm.logpdf(grid, 1, 18**0.5) + stats.norm.logpdf(9, grid**2, 0.2))
    positive = Expectation("positive", lambda draws: draws["x"].sum(axis=-1) > 0, chances[grid > 0].sum())
    assert not mismatch(positive, {"x": fit["x"].values})


@bd.model
def many_rows(X, group, y):
    a = bd.sample("a", dist.Normal(0, bd.sample("sd", dist.HalfNormal(1))), shape=200)
    bd.observe("y", dist.Bernoulli(logits=a[group] + X @ bd.sample("b", dist.Normal(0, 2), shape=3)), y)


@pytest.mark.slow
@pytest.mark.parametrize("device", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_a_search_on_the_gpu_is_repeatable_and_its_programs_are_kept(device, monkeypatch, tmp_path):
    rng = np.random.default_rng(0)
    X, group = rng.normal(size=(20_000, 3)), rng.integers(200, size=20_000)
    m = many_rows(X, group, rng.binomial(1, special.expit(rng.normal(size=200)[group] + X @ [1, 0, -0.5])))
    on_a_cpu = bd.fit(m, device="cpu", seed=0).summary()
    monkeypatch.setenv("BAYESDSL_CACHE", str(tmp_path))
    monkeypatch.setattr("bayesdsl.thresholds.CORE_WORK_A_SECOND", 1e6)  # so that even this search goes there
    first = bd.fit(m, device=device, chains=4, seed=1)
    executables._recent.clear()
    monkeypatch.setattr(executables, "_compiled_and_saved", None)
    assert bd.fit(m, device=device, chains=4, seed=1).dataset.equals(first.dataset)
    found = first.summary()
    errors = np.hypot(found["mcse"], on_a_cpu["mcse"])
    assert (abs(found["mean"] - on_a_cpu["mean"]) < LARGEST_Z * errors).all()
