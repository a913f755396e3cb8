"""The speed benchmark's harness. Nothing here asserts a timing."""

import json

import numpy as np
import pytest
from scipy.signal import lfilter

from benchmarks.speed import comparison
from benchmarks.speed.__main__ import main
from benchmarks.speed.cases import CASES
from benchmarks.speed.jobs import Run
from benchmarks.speed.measures import agreement, in_order, speed, summarise

SECONDS = {"compile": 5.0, "warmup": 1.0, "sample": 3.0}


def sticky_chain(seed, draws=4000):
    """Three standard Normal scalars, each with an ESS of about a nineteenth of the draws."""
    noise = np.random.default_rng(seed).normal(size=(draws, 3))
    return lfilter([np.sqrt(1 - 0.9**2)], [1, -0.9], noise, axis=0)


def results(folder):
    return (folder / "speed.md").read_text(), json.loads((folder / "speed.json").read_text())["models"][0]


@pytest.mark.slow
def test_pumps_runs_end_to_end(tmp_path):
    assert main(["pumps", "--peers", "none", "--scale", "0.01", "--no-first-answer", "--out", str(tmp_path)]) == 0
    table, pumps = results(tmp_path)
    assert "| pumps |" in table
    assert pumps["speeds"]["bayesdsl"]["draws"] == CASES["pumps"].draws["bayesdsl"] // 100
    assert pumps["speeds"]["bayesdsl"]["ess"] > 50


@pytest.mark.parametrize(
    ("shift", "status", "verdict"), [(0.0, 0, "| agree"), (0.7, 1, "**DISAGREE** with NumPyro on `x[1]`")]
)
def test_a_planted_disagreement_shows_in_the_table_and_the_status(tmp_path, monkeypatch, shift, status, verdict):
    draws = {"bayesdsl": sticky_chain(0), "numpyro": sticky_chain(1) + np.array([0, shift, 0])}
    monkeypatch.setattr(comparison, "launch", lambda job, *_: Run({"x": draws[job.engine]}, SECONDS))
    assert main(["pumps", "--peers", "numpyro", "--out", str(tmp_path)]) == status
    assert verdict in results(tmp_path)[0]


def test_a_run_past_its_time_limit_is_reported(tmp_path):
    assert main(["pumps", "--peers", "numpyro", "--time-limit", "0.01", "--out", str(tmp_path)]) == 1
    assert "| pumps | over 0.01 s | over 0.01 s |" in results(tmp_path)[0]


def test_the_measure_takes_the_slowest_scalar_and_leaves_compilation_out():
    draws = {"certain": np.ones(4000), "quick": np.random.default_rng(2).normal(size=4000), "x": sticky_chain(0)}
    found = speed(Run(draws, SECONDS), summarise(draws))
    assert found.slowest.startswith("x[")
    assert found.ess == pytest.approx(4000 / 19, rel=0.4)
    assert found.rate == pytest.approx(found.ess / 4)
    assert found.seconds_to_enough == pytest.approx(6 + 3 * 1000 / found.ess)


@pytest.mark.parametrize("value", [3.0, np.nan])
def test_a_stuck_or_undefined_scalar_disagrees(value):
    broken = sticky_chain(1)
    broken[:, 2] = value
    assert not agreement(summarise({"x": sticky_chain(0)}), summarise({"x": broken})).holds


def test_mixture_components_are_compared_in_order():
    ordered = in_order({"mu": np.array([[5.0, -4.0, 0.0]]), "w": np.array([[0.2, 0.5, 0.3]])}, by="mu")
    assert ordered["w"].tolist() == [[0.5, 0.3, 0.2]]
