"""A run that goes on is of the same model and had its whole warm-up; a run that is stopped keeps its draws."""

import dataclasses
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices.small_models import normal_mean
from jax import lax
from sameness import assert_same, assert_same_run

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.sampling.monitor import Monitor

pytestmark = pytest.mark.filterwarnings("ignore::bayesdsl.errors.FitWarning")

RUN = {"seed": 0, "draws": 100, "warmup": 100}


def with_statement(statement):
    """The tests close over complex numbers, since a real one has a digest that would give an edit away."""

    @bd.model
    def model():
        mu = bd.sample("mu", dist.Normal())
        statement(mu)

    return model()


def through_python(function, mu):
    return jax.pure_callback(function, jax.ShapeDtypeStruct((), float), mu)


EDITS = {
    "quantity": lambda mu, k: bd.deterministic("far", mu > 1e3 * k),
    "wall": lambda mu, k: bd.factor("wall", jnp.where(mu > 50 * k, -jnp.inf, 0)),
    "height": lambda mu, k: bd.factor("step", -k * (mu > 50)),
    "smooth": lambda mu, k: bd.factor("soft", -jax.nn.softplus(10 * (mu - 50 * k))),
    "side": lambda mu, k: bd.deterministic("far", (jnp.greater if k == 1 else jnp.greater_equal)(mu, 50)),
    "one of many": lambda mu, k: bd.deterministic("far", mu > jnp.array([jnp.inf, 1e30, 50.0 * k])),
    "loop": lambda mu, k: bd.deterministic("far", lax.fori_loop(0, 2, lambda _, x: jnp.minimum(x, 50 * k), mu)),
    "callback": lambda mu, k: bd.deterministic("far", through_python(lambda x: np.minimum(x, 50 * k), mu)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_that_no_draw_comes_near_is_refused(name, tmp_path):
    def edited(k):
        edit = EDITS[name]
        return with_statement(lambda mu: edit(mu, k.real))

    call = {**RUN, "checkpoint": tmp_path / "run.nc"}
    fit = bd.fit(edited(1 + 0j), **call)
    assert_same(bd.fit(edited(1 + 0j), **call), fit)
    for again in (call, {"resume": fit}):
        with pytest.raises(bd.ModelError, match="a formula or a constant of the model changed"):
            bd.fit(edited(2 + 0j), **again)


@pytest.mark.slow
def test_the_draws_of_another_version_must_suit_the_model():
    def cut(wall=9 + 0j, limit=2.0 + 0j):
        def statement(mu):
            bd.factor("wall", jnp.where(mu > wall.real, -jnp.inf, 0))
            bd.deterministic("high", mu > limit.real)

        return with_statement(statement)

    fit = dataclasses.replace(bd.fit(cut(), seed=0, draws=2000), fingerprint="older")
    assert bd.fit(cut(), resume=fit, draws=10)["mu"].shape == (4, 2010)
    for change, words in (({"wall": 2.7 + 0j}, "density of 'wall'"), ({"limit": 2.2 + 0j}, "quantity 'high'")):
        with pytest.raises(bd.ModelError, match=words):
            bd.fit(cut(**change), resume=fit, draws=10)


def test_rounding_and_the_order_of_a_sum_are_no_edit():
    def model(scale, order):
        terms = (lambda mu: mu * scale.real, jnp.sin, jnp.tanh)
        return with_statement(lambda mu: bd.deterministic("sum", sum(terms[int(k)](mu) for k in order)))

    fit = bd.fit(model(0.3 + 0j, "012"), **RUN)
    assert bd.fit(model(0.1 + 0.2 + 0j, "210"), resume=fit, draws=1)["mu"].shape == (4, 101)


@pytest.mark.slow
def test_a_warm_up_that_max_time_cut_short_is_done_again(tmp_path):
    m, call = (
        with_statement(lambda mu: bd.factor("skew", -jnp.exp(mu))),
        {"draws": 300, "checkpoint": tmp_path / "a.nc"},
    )
    cut = bd.fit(m, max_time=1e-6, **call)
    whole = bd.fit(m, seed=cut.seed, draws=300)
    assert cut.warmup < whole.warmup
    assert_same_run(bd.fit(m, **call), whole)
    assert_same_run(bd.fit(m, resume=cut, draws=50), bd.fit(m, seed=cut.seed, draws=cut["mu"].sizes["draw"] + 50))


def pressing_in(monkeypatch, owner, name):
    original = getattr(owner, name)

    def pressed(*positional, **keywords):
        os.kill(os.getpid(), signal.SIGINT)
        return original(*positional, **keywords)

    monkeypatch.setattr(owner, name, pressed)


@pytest.fixture
def ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.usefixtures("ctrl_c")
@pytest.mark.parametrize("length", [{"draws": 100}, {"ess": 100}], ids=["once", "in every diagnosis"])
def test_ctrl_c_in_the_diagnosis_gives_the_draws_unchecked(length, monkeypatch, tmp_path):
    call = {"seed": 0, **length}
    whole = bd.fit(normal_mean(), **call)
    with monkeypatch.context() as patch:
        pressing_in(patch, Monitor, "assess")
        cut = bd.fit(normal_mean(), checkpoint=tmp_path / "run.nc", **call)
    assert_same(cut.dataset, whole.dataset)
    assert cut.interrupted
    assert [problem.kind for problem in cut.problems] == ["unfinished"]
    assert_same_run(bd.fit(normal_mean(), checkpoint=tmp_path / "run.nc", **call), whole)


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_in_the_last_save_changes_nothing(monkeypatch, tmp_path):
    bd.fit(normal_mean(), checkpoint=tmp_path / "run.nc", **RUN)
    original, saves = os.replace, []

    def replace(*paths):
        original(*paths)
        saves.append(bd.load(tmp_path / "run.nc"))
        if not saves[-1].interrupted:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(os, "replace", replace)
    fit = bd.fit(normal_mean(), checkpoint=tmp_path / "run.nc", **RUN | {"draws": 200})
    assert_same(fit, saves[-1])
    assert (fit["mu"].shape, fit.interrupted) == ((4, 200), False)
