"""A fit stores its draws once, compactly, and thins them where they would not fit."""

import re
import tracemalloc

import numpy as np
import pytest
from checks import assert_moments
from devices.small_models import mixture
from sameness import assert_same, assert_same_run
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.numerics import memory
from bayesdsl.results import compact
from bayesdsl.results.compact import as_held
from bayesdsl.results.diagnostics import diagnose
from bayesdsl.sampling import stopping
from bayesdsl.sampling.store import Store

Y = np.r_[np.nan, np.linspace(-1, 3, 15)]
BYTES_A_DRAW = 8 + 8 + 20
SLOW = {"seed": 0, "warmup": 100, "kernels": {"mu": bd.kernels.RandomWalk(0.1)}}


@bd.model
def location(y=Y):
    """The posterior of mu is Normal(15 / 16, 1 / 4)."""
    mu = bd.sample("mu", dist.Normal(0, 1))
    bd.sample("z", dist.Categorical(np.ones(3) / 3), shape=20)
    bd.observe("y", dist.Normal(mu, 1), y, missing="impute")


def allow(monkeypatch, size):
    monkeypatch.setattr(memory, "ALWAYS_FITS", 0)
    monkeypatch.setattr(memory, "most_stored_bytes", lambda: size)
    monkeypatch.setattr(compact, "LARGEST_PLAIN", 0)


@pytest.fixture(scope="module")
def unthinned():
    return bd.fit(location(), draws=32_000, **SLOW)


def test_a_store_keeps_its_draws_as_it_grows_widens_and_shrinks():
    whole = np.arange(3 * 9 * 2).reshape(3, 9, 2) * np.r_[1, 1, 1, 1, 10 ** np.arange(2, 12, 2)][:, None]
    store = Store({"k": whole[0, 0]}, {}, 3)
    store.resize(4, 0)
    store.write({"k": whole[:, :4]}, 0)
    view = store.draws(4)["k"]
    assert view.held.dtype == np.int8
    for length in range(4, 9):
        store.resize(length + 1, length)
        store.write({"k": whole[:, length : length + 1]}, length)
    store.keep(np.arange(1, 9, 2))
    store.resize(4, 4)
    assert_same([store.draws(4)["k"][:], view[:]], [whole[:, 1::2], whole[:, :4]])


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["the machine", "ample draws"])
def test_draws_that_fill_their_room_are_thinned_and_reach_the_ess(cause, unthinned, monkeypatch, tmp_path):
    allow(monkeypatch, 4 * 751 * BYTES_A_DRAW if cause == "the machine" else 2**40)
    monkeypatch.setattr(stopping, "AMPLE_BYTES", 2**40 if cause == "the machine" else 0)
    fit = bd.fit(location(), **SLOW)
    every, length = fit.thinned_for_memory, fit.dataset.sizes["draw"]
    assert every > 2 and length <= (751 if cause == "the machine" else 1000) and fit.problems == []
    assert f"thinned to one in {every}" in repr(fit)
    assert fit.summary()["ess_bulk"].min() >= 1000
    assert_moments(fit["mu"], 15 / 16, 1 / 4)
    fit.save(tmp_path / "fit.nc")
    allow(monkeypatch, 2**40)
    longer = bd.fit(location(), resume=bd.load(tmp_path / "fit.nc"), draws=5)
    assert longer.thinned_for_memory == every
    for name in fit:
        assert_same(longer[name].values, unthinned[name].values[:, every - 1 :: every][:, : length + 5])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bayesdsl.errors.FitWarning")
def test_a_run_that_was_interrupted_after_thinning_goes_on_as_an_unbroken_one(monkeypatch, tmp_path):
    allow(monkeypatch, 4 * 751 * BYTES_A_DRAW)
    whole, collect = bd.fit(location(), **SLOW), stopping.Collector.collect

    def interrupted(self, *arguments):
        if self.thin == 4:
            raise KeyboardInterrupt
        collect(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(stopping.Collector, "collect", interrupted)
        cut = bd.fit(location(), checkpoint=tmp_path / "run.nc", **SLOW)
    assert (cut.interrupted, cut.thinned_for_memory) == (True, 4)
    assert_same_run(bd.fit(location(), resume=cut), whole)
    assert_same_run(bd.fit(location(), checkpoint=tmp_path / "run.nc", **SLOW), whole)
    for _ in range(2):
        assert_same_run(bd.fit(location(), resume=cut, checkpoint=tmp_path / "resumed.nc"), whole)


@pytest.mark.slow
def test_with_too_little_room_a_run_ends_soon_and_says_why(unthinned, monkeypatch):
    allow(monkeypatch, 4 * 100 * BYTES_A_DRAW)
    for call in (SLOW, {"resume": unthinned, "ess": 2000}):
        with pytest.warns(bd.FitWarning, match="fit in memory.*keep="):
            fit = bd.fit(location(), **call)
        assert fit["mu"].shape == (4, 100)
        assert 1 < fit.thinned_for_memory <= 1024
        assert_moments(fit["mu"], 15 / 16, 1 / 4)
    with pytest.raises(bd.ModelError, match=r"404 draws .* most of it for 'z'.* keep="):
        bd.fit(location(), draws=101)


@pytest.mark.slow
def test_independent_labels_that_fill_the_room_raise_no_false_alarm(monkeypatch):
    @bd.model
    def rare():
        bd.sample("z", dist.Bernoulli(0.003), shape=2000)

    allow(monkeypatch, 4 * 400 * 2000)
    fit = bd.fit(rare(), seed=0)
    assert diagnose(fit["z"].values).ess_bulk[fit["z"].any(["chain", "draw"])].min() < 1000
    assert (fit.problems, fit.thinned_for_memory) == ([], 1)


@pytest.mark.slow
def test_the_mend_for_too_large_a_result_works(monkeypatch):
    allow(monkeypatch, 4 * 500 * BYTES_A_DRAW)
    fit, results = bd.fit(location(), draws=500, **SLOW | {"kernels": None}), []
    for verb in (bd.log_likelihood, bd.predict):
        with pytest.raises(bd.ModelError, match="thinned") as refusal:
            verb(location(), fit)
        some = fit.thinned(int(re.search(r"fit\.thinned\((\d+)\)", str(refusal.value))[1]))
        results.append(verb(location(), some))
        assert_same(results[-1]["z"].values, some["z"].values)
    terms = results[0].log_likelihood["y"]
    np.testing.assert_allclose(terms, stats.norm.logpdf(Y[1:], results[0]["mu"].values[..., None]))
    assert_moments(results[1]["y"] - results[1]["mu"], 0, 1)


@pytest.mark.slow
def test_the_peak_is_far_below_the_size_of_the_labels_when_read():
    m = mixture(3000)
    tracemalloc.start()
    try:
        fit = bd.fit(m, seed=0, draws=1000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (fit["z"].dtype, as_held(fit["z"]).held.nbytes) == (np.int64, 4 * 1000 * 3000)
    assert peak < fit["z"].nbytes / 2


@pytest.mark.slow
def test_a_problem_names_the_imputed_cell_by_its_place_in_the_data():
    with pytest.warns(bd.FitWarning, match=r"y\[15\]"):
        bd.fit(location(Y[::-1]), seed=0, draws=20, monitor=["y"])
