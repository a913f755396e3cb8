"""The race between plans, and its second look once there are draws."""

import numpy as np
import pytest
from checks import assert_moments, grid_moments
from devices.small_models import pumps
from sameness import assert_same_run
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist, thresholds
from bayesdsl.numerics.stopwatch import Stopwatch
from bayesdsl.sampling.progress import Progress

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::bayesdsl.errors.FitWarning")]

COUNT = 100_000
CALL = {"seed": 0, "ess": 400}


@bd.model
def hidden_ridge(exposure):
    """Warm-up watches only some elements of a long site, and misses the one in which Gibbs steps crawl."""
    a, b = (bd.sample(name, dist.Gamma(50.0, 50.0), shape=len(exposure)) for name in "ab")
    bd.observe("y", dist.Poisson(a * b * exposure), exposure)


MODEL = hidden_ridge(np.where(np.arange(60) == 1, COUNT, 1))


@pytest.fixture(scope="module")
def whole():
    return bd.fit(MODEL, **CALL)


def test_a_quick_plan_is_not_raced():
    assert list(bd.fit(pumps(), seed=0).state.costs) == ["first"]


def test_draws_that_show_the_plan_to_be_slow_become_warm_up(whole):
    assert (whole.state.plan, whole.problems) == ("hmc", [])
    assert whole.state.costs["hmc"] < whole.state.costs["first"]
    assert whole.warmup + whole["a"].sizes["draw"] == whole.state.position
    exact = grid_moments(
        lambda a: stats.gamma.logpdf(50 * a, 50) + stats.nbinom.logpmf(COUNT, 50, 50 / (50 + a * COUNT)),
        np.linspace(0.4, 2, 500),
    )
    assert_moments(whole["a"][..., 1], *exact)


@pytest.mark.parametrize("call", [{"draws": 2000}, {"warmup": 0}], ids=["draws", "no warm-up"])
def test_the_plan_stays_where_the_call_leaves_no_room_for_a_race(call, monkeypatch):
    monkeypatch.setattr(thresholds, "MOST_SWEEPS", 2000)
    fit = bd.fit(MODEL, seed=0, **call)
    assert (fit.state.plan, list(fit.state.costs)) == ("first", ["first"])


@pytest.mark.parametrize(
    ("stages", "by", "plan"),
    [(3, "Ctrl-C", "first"), (3, "max_time", "first"), (4, "Ctrl-C", "hmc")],
    ids=["Ctrl-C in the race", "max_time in the race", "Ctrl-C after it"],
)
def test_a_broken_run_changes_its_plan_as_an_unbroken_one_does(whole, stages, by, plan, monkeypatch, tmp_path):
    """The stages are warm-up, sampling, the second race, and sampling under its winner."""
    seen, path = [], tmp_path / "run.nc"

    def expect(self, stage, *_):
        if seen[-1:] != [stage]:
            seen.append(stage)

    def advance(self, sweeps):
        if len(seen) == stages and by == "Ctrl-C":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Progress, "expect", expect)
        patch.setattr(Progress, "advance", advance)
        patch.setattr(Stopwatch, "elapsed", property(lambda _: 1e9 if len(seen) == stages else 0))
        cut = bd.fit(MODEL, checkpoint=path, max_time=1e6 if by == "max_time" else None, **CALL)
    assert (cut.state.is_finished, cut.state.plan) == (False, plan)
    assert_same_run(bd.fit(MODEL, checkpoint=path, **CALL), whole)
