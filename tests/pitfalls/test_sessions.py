"""Many fits in one process, in threads and in a notebook; and problems in the user's own labels."""

import gc
import io
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.graph.node import Node


@bd.model
def mean(y):
    bd.observe("y", dist.Normal(bd.sample("t", dist.Normal()), 1), y)


def fitted(seed):
    return bd.fit(mean(np.random.default_rng(seed).normal(size=50)), seed=seed, draws=300, warmup=100)["t"].values


def test_fits_in_threads_give_the_draws_of_fits_in_series():
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(fitted, range(3)))
    np.testing.assert_array_equal(together, [fitted(seed) for seed in range(3)])


@pytest.mark.slow
def test_fits_on_fresh_data_leave_nothing_behind():
    def alive_after(seeds):
        for seed in seeds:
            fitted(seed)
        gc.collect()
        return sum(type(each) is Node for each in gc.get_objects()), len(jax.live_arrays())

    before = alive_after(range(3))
    assert np.all(np.array(alive_after(range(3, 9))) <= before)


def test_progress_shows_in_a_notebook_without_widgets(monkeypatch):
    cell = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    monkeypatch.setitem(sys.modules, "ipykernel", types.ModuleType("ipykernel"))
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    monkeypatch.setattr(sys, "stdout", cell)
    fitted(0)
    assert "100%" in cell.getvalue()


def test_a_problem_names_an_element_by_its_label():
    @bd.model
    def regions(region, y):
        g = bd.index("region", region)
        bd.observe("y", dist.Normal(bd.sample("a", dist.Normal(), shape=2, dims="region")[g], 1), y)

    with pytest.warns(bd.FitWarning):
        fit = bd.fit(regions(["north", "south"], [1.0, 2.0]), seed=0, draws=20)
    (problem,) = (each for each in fit.problems if each.kind == "ess")
    assert problem.sites == ("a",)
    assert "a[north]" in problem or "a[south]" in problem
