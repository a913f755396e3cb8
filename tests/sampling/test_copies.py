"""Models and results as copies, and in workers."""

import copy
import multiprocessing
import os
import pickle
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pytest
from checks import assert_mean
from devices.small_models import PUMP_MEANS, normal_mean, pumps
from sameness import assert_same_run
from sampling.workers import FRAME, doses, fitted
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist

TESTS = Path(__file__).parents[1]
AT = {"effect": np.array([0.2, 1.0]), "scale": 0.7, "base": 0.1}


def sent(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.slow
def test_fitting_a_copy_leaves_the_original_sound():
    m = pumps()
    for each in (copy.deepcopy({"model": m})["model"], sent(m), m):
        fit = bd.fit(each, seed=0)
        for name, mean in PUMP_MEANS.items():
            assert_mean(fit[name], mean)


@pytest.mark.slow
@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy, sent])
def test_a_model_with_labels_and_edits_is_copied(copied):
    m = copied(copied(bd.restrict(bd.fix(doses(FRAME), base=0.1), scale=(0.5, None))))
    wanted = stats.norm.logpdf(AT["effect"]).sum() + stats.expon.logpdf(0.7, loc=0.5)
    wanted += stats.norm.logpdf(FRAME["y"], [0.3, 1.1, 0.3], 0.7).sum()
    assert bd.log_density(m)({"effect": AT["effect"], "scale": 0.7}) == pytest.approx(wanted, rel=1e-5)
    assert bd.simulate(m, draws=2, seed=0)["effect"].dose.values.tolist() == ["low", "high"]


@bd.model
def trials(n, x=None):
    bd.observe("x", dist.Binomial(n, bd.sample("p", dist.Beta(2.0, 3.0))), x)


def first(data):
    return data["x"][0]


def total(data):
    return data["x"].sum()


RESULTS = {
    "density": (lambda: bd.log_density(trials(4, 1)), lambda f: f({"p": 0.5}), np.log(1.5 / 4)),
    "free density": (
        lambda: bd.log_density(trials(4, 1), unconstrained=True),
        lambda f: f({"p": 0.0}),
        np.log(1.5 / 16),
    ),
    "plan": (lambda: bd.plan(trials(4, 1)), lambda plan: plan.steps[0].exact, 1),
    "mle": (lambda: bd.mle(trials(4, 1)), lambda found: found.information.item(), 4 / (0.25 * 0.75)),
    "minimax": (
        lambda: bd.minimax(trials(1), bd.loss.Quadratic(), target="p", grid=[0, 0.5, 1]),
        lambda found: found.rule({"x": 1}),
        0.75,
    ),
    "rao_blackwell": (
        lambda: bd.rao_blackwell(trials(np.ones(2, int)), first, total, seed=0),
        lambda improved: improved({"x": [0, 1]}),
        0.5,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RESULTS)
def test_a_result_that_holds_compiled_code_is_copied(name):
    make, read, wanted = RESULTS[name]
    result = make()
    for each in (copy.deepcopy(result), sent(result)):
        assert read(each) == pytest.approx(wanted, rel=1e-3)


SETTINGS = {"law": dist.Normal}


@bd.model
def reads_a_setting():
    bd.sample("a", SETTINGS["law"]())


def test_a_model_that_would_be_another_in_the_worker_is_refused(monkeypatch):
    message = pickle.dumps(reads_a_setting())
    monkeypatch.setitem(SETTINGS, "law", dist.Cauchy)
    received = pickle.loads(message)
    with pytest.raises(bd.ModelError, match="has changed since"):
        bd.plan(received)


@pytest.mark.slow
def test_a_spawned_worker_gives_the_same_draws():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_same_run(pool.apply_async(fitted, (normal_mean(),)).get(300), fitted(normal_mean()))


@pytest.mark.slow
def test_joblib_sends_a_local_model_with_its_outer_data():
    y = np.array([1.0, 3.0, 4.0])

    @bd.model
    def local():
        bd.observe("y", dist.Normal(bd.sample("mu", dist.Normal()), 1), y)

    (fit,) = joblib.Parallel(2, max_nbytes=0)([joblib.delayed(bd.fit)(local(), seed=0)])
    assert_mean(fit["mu"], y.sum() / 4)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_worker_works_or_says_that_it_cannot():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(map(str, (TESTS, TESTS.parent)))}
    command = [sys.executable, "-m", "sampling.workers"]
    lines = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout.splitlines()
    assert [set(line.split()) for line in lines] == [{"done"}, {"refused"}, {"refused"}, {"done"}]
