"""Intervals against worked examples, SciPy's quantiles and repeated runs."""

import numpy as np
import pytest
from scipy import stats

from bayesdsl.decision import interval
from bayesdsl.errors import ModelError
from bayesdsl.results.draws import as_draws

DRAWS = [0.9, 0.2, 3.8, 1.1, 0.5, 1.6, 0.7, 6.3, 1.3, 0.4, 2.2]


@pytest.mark.parametrize(
    ("kind", "ends"), [("shortest", (0.2, 2.2)), ("equal-tailed", (0.4, 3.8)), ("upper", (-np.inf, 2.2))]
)
def test_worked_example(kind, ends):
    found = interval(DRAWS, 0.8, kind)
    assert (found.low, found.high) == pytest.approx(ends)
    assert f"80% {kind} interval: [{ends[0]}, {ends[1]}]" in repr(found)
    assert interval([1.5], kind=kind).high == 1.5


def test_equal_tails_of_a_gamma():
    found = interval(np.random.default_rng(0).gamma(3, size=20_000))
    assert (
        np.abs(np.subtract([found.low, found.high], stats.gamma(3).interval(0.95))) < 4 * np.array(found.mcse)
    ).all()


def test_integer_ends_are_whole_and_hold_enough():
    found = interval(np.arange(10), 0.75)
    assert (found.low, found.high) == (1, 8)


def test_rounding_adds_no_draw_to_the_window():
    found = interval(np.arange(100.0), 0.07, "shortest")
    assert found.high - found.low == 6


@pytest.mark.parametrize("prob", [0, 1, 95, np.nan, "0.9", None])
def test_bad_prob(prob):
    with pytest.raises(ModelError, match="between 0 and 1"):
        interval(DRAWS, prob)


def test_one_interval_an_element():
    frame = interval(as_draws(np.outer(DRAWS, [1, 2]), chains=False), 0.8).to_frame()
    assert frame["high"].tolist() == pytest.approx([3.8, 7.6])


def test_bad_kind():
    with pytest.raises(ModelError, match="'shortest'"):
        interval(DRAWS, kind="hdi")


def test_an_interval_unpacks_into_its_ends():
    low, high = interval(DRAWS, 0.8)
    assert (low, high) == pytest.approx((0.4, 3.8))
