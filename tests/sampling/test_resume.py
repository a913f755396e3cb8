"""`resume=` gives the very draws of one longer run, and only for the same model and data."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_mean
from devices.small_models import PUMP_MEANS, pumps
from sameness import assert_same, assert_same_run

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.sampling import chains

pytestmark = pytest.mark.filterwarnings("ignore::bayesdsl.errors.FitWarning")

PUMPS = pumps()
WALK = {"alpha": bd.kernels.Metropolis(lambda alpha: dist.LogNormal(jnp.log(alpha), 0.5))}


def reloaded(fit, folder):
    fit.save(folder / "fit.nc")
    return bd.load(folder / "fit.nc")


@pytest.fixture(scope="module")
def fit():
    return bd.fit(PUMPS, seed=3, draws=100)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "again"),
    [
        ({}, {}),
        ({"thin": 3, "keep": ["alpha"], "init": {"beta": 1.0}, "warmup": 50}, {}),
        ({"kernels": WALK}, {"kernels": WALK}),
        ({"kernels": {"alpha": bd.kernels.RandomWalk(0.7), "beta": bd.kernels.Slice()}}, {}),
        ({"chains": 70}, {"chains": 70, "seed": 3}),
        ({"chains": 5, "device": jax.devices()[:3]}, {"device": jax.devices()[:3]}),
    ],
    ids=["plain", "thinned", "own kernel", "named kernels", "many chains", "devices"],
)
def test_resuming_gives_the_draws_of_one_longer_run(first, again, tmp_path):
    short, whole = (bd.fit(PUMPS, seed=3, draws=draws, **first) for draws in (40, 100))
    loaded = reloaded(short, tmp_path)
    for old in (short, loaded):
        assert_same_run(bd.fit(PUMPS, resume=old, draws=60, **again), whole)
    assert_same(short, loaded)


@pytest.mark.slow
def test_the_plan_that_warm_up_chose_goes_on_whatever_its_words(tmp_path):
    @bd.model
    def ridge():
        a = bd.sample("a", dist.Gamma(50.0, 50.0))
        b = bd.sample("b", dist.Gamma(50.0, 50.0))
        bd.observe("y", dist.Poisson(a * b * 1e5), 100_000)

    m = ridge()
    short, whole = (bd.fit(m, seed=0, draws=draws) for draws in (50, 120))
    assert whole.state.plan == "hmc"
    short = dataclasses.replace(short, steps=tuple(dataclasses.replace(step, kernel="?") for step in short.steps))
    assert_same_run(bd.fit(m, resume=reloaded(short, tmp_path), draws=70), whole)


@pytest.mark.slow
def test_resuming_runs_on_to_an_ess(fit):
    longer = bd.fit(PUMPS, resume=fit, ess=1500)
    length = longer["alpha"].sizes["draw"]
    assert longer.problems == []
    assert longer.summary()["ess_bulk"].min() >= 1500
    assert_same(longer.dataset, bd.fit(PUMPS, seed=3, draws=length).dataset)
    assert_same(bd.fit(PUMPS, resume=longer).dataset, longer.dataset)


def test_ctrl_c_between_the_chains_and_their_draws_loses_no_sweep(monkeypatch):
    call, draws = {"seed": 1, "thin": 7}, chains.Chains._draws

    def interrupted(self, rows):
        if self.sweeps == 43:
            raise KeyboardInterrupt
        return draws(self, rows)

    monkeypatch.setattr(chains.Chains, "_draws", interrupted)
    monkeypatch.setattr(chains, "_SECONDS_A_BLOCK", 1e-9)  # a sweep a block
    cut = bd.fit(PUMPS, draws=50, warmup=20, **call)
    monkeypatch.undo()
    assert (cut.interrupted, cut["alpha"].sizes["draw"], cut.state.sweeps) == (True, 3, 22)
    assert_same_run(bd.fit(PUMPS, resume=cut, draws=47), bd.fit(PUMPS, draws=50, warmup=20, **call))


@pytest.mark.parametrize(
    "argument", [{"seed": 4}, {"chains": 2}, {"thin": 2}, {"keep": ["beta"]}, {"warmup": 7}, {"init": {"beta": 1}}]
)
def test_conflicting_arguments_are_refused(fit, argument):
    with pytest.raises(bd.ModelError, match=f"{next(iter(argument))}= is"):
        bd.fit(PUMPS, resume=fit, draws=10, **argument)


def test_what_cannot_be_resumed_is_refused(fit):
    cases = {
        "bd.load": ("fit.nc", {}),
        "or cut": (dataclasses.replace(fit, dataset=fit.dataset.isel(draw=slice(50))), {}),
        "same kernels=": (bd.fit(PUMPS, seed=3, draws=5, kernels=WALK), {}),
        "thin= is 1 ": (bd.fit(PUMPS, seed=3, draws=5, thin=2), {"thin": 1}),
    }
    for words, (old, arguments) in cases.items():
        with pytest.raises(bd.ModelError, match=words):
            bd.fit(PUMPS, resume=old, **arguments)


@pytest.mark.slow
@pytest.mark.parametrize("count", [4, 64])
def test_tuning_that_does_not_fit_the_plan_is_done_again(count):
    old = bd.fit(PUMPS, seed=3, draws=20, chains=count)
    old = dataclasses.replace(old, fingerprint="older", state=dataclasses.replace(old.state, tuning={}))
    more = bd.fit(PUMPS, resume=old, draws=4000 // count)
    assert_same(more.dataset.isel(draw=slice(20)), old.dataset)
    for name, mean in PUMP_MEANS.items():
        assert_mean(more[name].values, mean)
    assert_same_run(
        bd.fit(PUMPS, resume=bd.fit(PUMPS, resume=more, draws=5), draws=5), bd.fit(PUMPS, resume=more, draws=10)
    )


def regression(scale=2.0, x=(1.0, 2.0, 3.0), y=(0.5, 2.0, 2.5), labels="aba", factor=2, flat=dist.Flat, name="slope"):
    """All is read from outside the function, so that no digest of an argument gives a change away."""

    @bd.model
    def model():
        codes = bd.index("group", list(labels))
        effect = bd.sample("effect", dist.Normal(0, scale), dims="group")
        slope = bd.sample(name, flat())
        bd.deterministic("scaled", factor * slope)
        bd.observe("y", dist.Normal(effect[codes] + slope * np.array(x), 1), np.array(y))

    return model()


@pytest.fixture(scope="module")
def from_another_version():
    return dataclasses.replace(bd.fit(regression(), seed=0, draws=20), fingerprint="older")


@pytest.mark.slow
def test_a_fit_from_another_version_resumes(from_another_version):
    more = bd.fit(regression(), resume=from_another_version, draws=20)
    assert_same_run(more, bd.fit(regression(), seed=0, draws=40))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"scale": 2.00001}, "log density of 'effect'"),
        ({"x": (1.0, 2.0, 3.00001)}, "log density of 'y'"),
        ({"y": (0.5, 2.0, 2.5 + 1e-10)}, "data of 'y'"),
        ({"x": (3.0, 2.0, 1.0), "y": (2.5, 2.0, 0.5)}, "data of 'y'"),
        ({"labels": "aca"}, "labels of 'group'"),
        ({"labels": "abb"}, "log density of 'y'"),
        ({"factor": 3}, "quantity 'scaled'"),
        ({"flat": lambda: dist.ImproperUniform(dist.constraints.positive, (), ())}, "'slope"),
        ({"name": "b"}, "'slope'"),
    ],
)
def test_a_changed_model_is_refused(from_another_version, change, words):
    with pytest.raises(bd.ModelError, match=words):
        bd.fit(regression(**change), resume=from_another_version, draws=5)


def test_a_changed_argument_is_named(fit):
    with pytest.raises(bd.ModelError, match="argument hours"):
        bd.fit(pumps(hours=np.arange(1.0, 11)), resume=fit)


def test_relabel_takes_an_old_fit_and_its_result_is_not_resumed(tmp_path):
    @bd.model
    def mixture(y):
        mu = bd.sample("mu", dist.Normal(0, 5), shape=2)
        z = bd.sample("z", dist.Categorical(np.full(2, 0.5)), shape=len(y))
        bd.observe("y", dist.Normal(mu[z], 1), y)

    m = mixture([-3.0, -2.5, 2.0, 3.5])
    old = dataclasses.replace(bd.fit(m, seed=0, draws=30), fingerprint="older")
    ordered = reloaded(bd.relabel(m, old, by="mu"), tmp_path)
    assert (np.diff(ordered["mu"]) > 0).all()
    with pytest.raises(bd.ModelError, match="relabelled"):
        bd.fit(m, resume=ordered)
