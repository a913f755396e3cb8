"""The GPU benchmark's harness. Nothing here needs a GPU or asserts a timing."""

import time

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

from bayesdsl.errors import ModelError
from benchmarks.gpu.__main__ import main
from benchmarks.gpu.defaults import Call
from benchmarks.gpu.launch import Worker
from benchmarks.gpu.measures import GROUPS, MANY_CHAINS, discord, summarise
from benchmarks.gpu.report import contest_report, defaults_report
from benchmarks.gpu.schedule import Turn, affordable, expected_seconds, next_rung, share
from benchmarks.gpu.standings import Attempt, Standing
from benchmarks.gpu.tasks import PEER
from benchmarks.gpu.worker import describe
from benchmarks.gpu.workloads import ENGINES, WORKLOADS
from benchmarks.speed.cases import OURS
from benchmarks.speed.launch import NoAnswer, usable_cores

LADDER = (64, 256, 1024)


def sticky_chains(chains, draws, seed=0):
    """Standard Normal, with an ESS of about a ninth of the draws."""
    noise = np.random.default_rng(seed).normal(size=(chains, 100 + draws))
    return lfilter([0.6], [1, -0.8], noise, axis=1)[:, 100:]


def attempt(chains, rate, mean=0.0, r_hat=1.0):
    figures = {"mean": mean, "sd": 1.0, "ess": 1000.0 * rate, "r_hat": r_hat, "chain_r_hat": 1.0, "moved": True}
    seconds = {"compile": 50.0, "warmup": 400.0, "sample": 600.0}
    return Attempt.measured(chains, 10.0, 100, seconds, [], pd.DataFrame(figures, ["x"]))


def failed(chains, reason="out of memory"):
    return Attempt(chains, 20.0, failure=reason)


def standings(**changed):
    """Thirty times NumPyro and one core on each workload, but for those given other runs of (bayesdsl, NumPyro)."""
    runs = dict.fromkeys(WORKLOADS, ([attempt(256, 30)], [attempt(256, 1)])) | changed
    return [Standing(name, "generated", attempt(1, 1), dict(zip(ENGINES, runs[name], strict=True))) for name in runs]


@pytest.mark.parametrize(("chains", "draws"), [(1, 200_000), (8, 25_000), (1024, 200), (4096, 50)])
def test_the_ess_holds_from_one_long_chain_to_thousands_of_short_ones(chains, draws):
    summary = summarise({"x": sticky_chains(chains, draws), "certain": np.ones((chains, draws))})
    assert summary["ess"].tolist() == pytest.approx([chains * draws / 9] * 2, rel=0.2)
    assert discord(summary) is None


def test_chains_that_remember_a_shared_start_count_as_their_groups():
    offsets = np.resize(np.linspace(-0.15, 0.15, GROUPS), 4096)[:, None]
    summary = summarise({"x": sticky_chains(4096, 100) + offsets})
    assert summary.loc["x", "ess"] == pytest.approx(GROUPS / offsets.var(), rel=0.3)


@pytest.mark.parametrize(
    ("chains", "astray", "shift"),
    [
        (1024, np.s_[::GROUPS], 2),
        (1024, np.s_[0], 100),
        (4, np.s_[0], 2),
        (1, np.s_[:, :100], 2),
        (64, np.s_[0], np.nan),
    ],
)
def test_chains_that_disagree_are_found(chains, astray, shift):
    draws = sticky_chains(chains, 200)
    draws[astray] += shift
    assert discord(summarise({"x": draws}))


def test_chains_that_only_number_their_components_differently_agree():
    mu = np.stack([sticky_chains(4, 1000, seed) + 20 * seed for seed in range(3)], axis=-1)
    mu[0] = mu[0, :, ::-1]
    assert discord(summarise({"mu": mu}))
    assert discord(summarise({"mu": mu}, ordered_by="mu")) is None


@pytest.mark.parametrize(
    ("tried", "rung"),
    [
        ([], 256),
        ([attempt(256, 5)], 1024),
        ([failed(256)], 64),
        ([attempt(256, 5, r_hat=2)], 64),
        ([attempt(256, 5), attempt(1024, 9)], None),
        ([attempt(256, 5), attempt(1024, 2)], 64),
        ([attempt(256, 5), failed(1024)], 64),
        ([failed(256), attempt(64, 1)], None),
        ([failed(256), failed(64)], None),
    ],
)
def test_the_ladder_is_climbed_while_that_pays(tried, rung):
    assert next_rung(LADDER, tried) == rung


def test_shares_never_add_up_to_more_than_the_time():
    left, weights = 100.0, [1, 1, 2, 4]
    assert share(left, weights) == 12.5
    for at in range(len(weights)):
        left -= share(left, weights[at:])
    assert left == pytest.approx(0)
    assert share(-5, weights) == 0


def test_an_engine_without_an_answer_comes_before_further_rungs():
    urgent, short, long = (Turn("pumps", PEER, 64, seconds) for seconds in (20, 5, 10))
    assert affordable([urgent], [long, short], 30) == [urgent, short]
    assert affordable([urgent], [long, short], 16) == [short, long]
    assert affordable([urgent], [long, short], -1) == []
    assert expected_seconds([attempt(256, 1)]) == 15
    assert expected_seconds([failed(256)]) == 20


def test_the_best_run_is_the_quickest_that_counts():
    runs = [attempt(4, 2), attempt(16, 3), attempt(64, 90, r_hat=1.2), attempt(256, 99, mean=1.0), failed(1024)]
    pumps = standings(pumps=(runs, [attempt(4, 2), attempt(16, 1)]))[0]
    assert pumps.best(OURS).chains == 16
    assert pumps.over_peer == pytest.approx(1.5)
    assert "disagrees with one core" in pumps.objection(runs[3])
    assert pumps.might_do_better(OURS)
    assert not pumps.might_do_better(PEER)


def test_nothing_counts_without_a_run_on_one_core_to_check_it():
    pumps = standings()[0]
    pumps.one_core = failed(1, "over 5 s")
    assert (pumps.over_peer, pumps.over_one_core) == (None, None)


def test_the_report_names_the_card_and_every_failure():
    report = contest_report(standings(radon=([attempt(1024, 30)], [failed(128)])), "Some Card", 400)
    assert "Card: Some Card" in report
    assert "no: out of memory" in report
    assert "over the 7 of 8 models with a ratio" in report


def test_a_rehearsal_claims_nothing():
    report = contest_report(standings(), None, 400)
    assert "no GPU measurement" in report


def test_default_calls_show_what_auto_chose_and_what_it_cost():
    calls = {"auto": Call("gpu", 1024, 6.0, 0), "cpu": Call("cpu", 4, 2.0, 0), "gpu": "timed out after 9 s"}
    row = "| pumps | 6.0 s (gpu, 1,024 chains) | 2.0 s (cpu, 4 chains) | timed out after 9 s | 3.00 |"
    assert row in defaults_report({"pumps": calls}, "Some Card", 20)


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (RuntimeError("RESOURCE_EXHAUSTED: while allocating"), "out of memory"),
        (ModelError("The draws would take 9.0 GiB"), "out of memory"),
        (TimeoutError("after 3 draws"), "timed out after 3 draws"),
        (ValueError("two\nlines"), "failed: ValueError: two lines"),
    ],
)
def test_failures_are_told_apart(error, words):
    assert describe(error) == words


@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=list(WORKLOADS))
def test_ladders_rise_and_fill_their_groups_evenly(workload):
    for ladder in map(workload.ladder, ENGINES):
        assert list(ladder) == sorted(set(ladder))
        assert all(chains < MANY_CHAINS or chains % GROUPS == 0 for chains in ladder)


def test_a_worker_is_stopped_at_the_overall_deadline_whatever_it_was_promised():
    pumps, now = WORKLOADS["pumps"], time.monotonic()
    with Worker(pumps.task(PEER, 4, "cpu", 0), pumps.data(None)[0], usable_cores(), now, rehearsal=True) as worker:
        worker.await_ready(now + 600)
        worker.take_turn(600)
        with pytest.raises(NoAnswer, match="timed out while compiling"):
            worker.answer(now + 600)


@pytest.mark.slow
def test_it_refuses_without_a_gpu(monkeypatch, capsys):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert main([]) == 2
    printed = capsys.readouterr()
    assert "needs a GPU" in printed.err
    assert not printed.out
