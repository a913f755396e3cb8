"""Acceptability curves against their closed forms, and forest plots of ratios."""

import numpy as np
import pytest
from plot.artists import drawn, texts
from scipy import stats

import bayesdsl as bd
from bayesdsl.results.angles import ORIGIN

DRAWS = 20_000
NORMAL = np.random.default_rng(0).permutation(stats.norm.ppf((np.arange(DRAWS) + 0.5) / DRAWS))
PRICES = np.array([40.0, 10, 21, 30])


def net_loss(draw, treat, price):
    return treat * (10 - price * draw["gain"])


def test_acceptability_and_evpi_of_a_normal_net_benefit():
    figure = bd.plot.acceptability({"gain": 0.5 + 0.3 * NORMAL}, net_loss, {"_usual": 0, "$5 or $6": 1}, over=PRICES)
    prices = np.sort(PRICES)
    z = (0.5 * prices - 10) / (0.3 * prices)
    curves = figure.findobj(lambda each: each.get_gid() == "curve")
    np.testing.assert_allclose([each.get_ydata() for each in curves], stats.norm.cdf([-z, z]), atol=1 / DRAWS)
    unit_loss = stats.norm.pdf(z) - np.abs(z) * stats.norm.sf(np.abs(z))
    np.testing.assert_allclose(drawn(figure, "evpi").get_data(), [prices, 0.3 * prices * unit_loss], rtol=2e-3)
    assert {"_usual", "$5 or $6"} <= set(texts(figure))


def test_the_frontier_follows_the_expected_loss_and_not_the_likeliest_winner():
    gain = np.exp(2 * NORMAL) / 10  # its mean is 0.74, and its median 0.1
    figure = bd.plot.acceptability({"gain": gain.clip(max=20)}, net_loss, [0, 1], over=[5, 30])
    frontier = drawn(figure, "frontier").get_xydata()
    wins = stats.norm.sf(np.log(100 / np.array([5, 30])) / 2)
    np.testing.assert_allclose(frontier[::2, 1], [1 - wins[0], wins[1]], atol=1e-3)
    assert wins[1] < 0.5


@pytest.mark.parametrize("over", [3.0, [1, 1], ["a", "b"], [0, np.inf], np.eye(2)])
def test_acceptability_needs_a_range_of_numbers(over):
    with pytest.raises(bd.ModelError, match="over="):
        bd.plot.acceptability({"gain": NORMAL}, net_loss, [0, 1], over=over)


def ends(figure):
    return drawn(figure, "hpd").get_segments()[0][:, 0]


def test_a_log_axis_has_equal_tails_plain_ticks_and_a_line_at_one():
    figure = bd.plot.forest({"odds ratio": np.exp(1 + 0.4 * NORMAL)}, log=True)
    np.testing.assert_allclose(ends(figure), stats.lognorm.interval(0.95, 0.4, scale=np.e), rtol=1e-3)
    assert figure.axes[0].get_xscale() == "log" and drawn(figure, "no effect").get_xdata()[0] == 1
    assert {"2.72  [1.24, 5.95]", "1", "2", "median and 95% equal-tailed interval"} <= set(texts(figure))


@pytest.mark.parametrize(("kind", "tails"), [("equal-tailed", [0.05, 0.95]), ("shortest", [0, 0.9]), ("hpd", [0, 0.9])])
def test_each_kind_of_interval_of_an_exponential(kind, tails):
    figure = bd.plot.forest({"wait": -stats.norm.logsf(NORMAL)}, 0.9, kind=kind)
    np.testing.assert_allclose(ends(figure), stats.expon.ppf(tails), atol=0.01)


@pytest.mark.parametrize(("options", "words"), [({"log": True}, "'b'.*np.exp"), ({"kind": "hdi"}, "'equal-tailed'")])
def test_a_forest_names_what_is_wrong(options, words):
    with pytest.raises(bd.ModelError, match=words):
        bd.plot.forest({"b": NORMAL}, **options)


def test_a_correlation_matrix_shows_each_correlation_once_and_any_cell_by_name():
    matrix = np.eye(2) + np.tanh(NORMAL)[:, None, None] * (1 - np.eye(2))
    draws = {"R": bd.as_draws(matrix, chains=False)}
    assert [each.get_text() for each in bd.plot.forest(draws).axes[0].get_yticklabels()] == ["0, 1"]
    assert bd.plot.trace(draws, "R[1, 0]").axes[0].get_title("left") == "R[1,0]"


def test_the_interval_of_an_angle_goes_through_the_cut():
    angles = bd.as_draws((0.1 * NORMAL) % (2 * np.pi) - np.pi, chains=False)
    angles.encoding[ORIGIN] = -np.pi
    assert np.ptp(ends(bd.plot.forest(angles, kind="equal-tailed"))) == pytest.approx(0.392, abs=1e-3)
