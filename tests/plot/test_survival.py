"""Survival curves against SciPy's Kaplan-Meier estimate, and against conjugate posteriors."""

import numpy as np
import pandas as pd
import pytest
from plot.artists import drawn, texts
from scipy import optimize, stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.plot.kaplan_meier import Lifetimes

RNG = np.random.default_rng(0)
_FIRST_STATE = RNG.bit_generator.state


def all_drawn(figure, gid):
    return figure.findobj(lambda each: each.get_gid() == gid)


@pytest.fixture(autouse=True)
def _the_same_data_in_any_order():
    RNG.bit_generator.state = _FIRST_STATE


def lifetimes(low, high, entry=-np.inf, weight=1.0):
    return Lifetimes(*(np.array(each, float) for each in np.broadcast_arrays(low, high, entry, weight)))


def test_kaplan_meier_with_ties_and_weights_is_scipys():
    times, is_lost, weight = RNG.integers(1, 15, 60), RNG.random(60) < 0.3, RNG.integers(1, 4, 60)
    data = lifetimes(times, np.where(is_lost, np.inf, times), weight=weight)
    written_out = stats.CensoredData.right_censored(times.repeat(weight), is_lost.repeat(weight))
    np.testing.assert_allclose(data.survival(), stats.ecdf(written_out).sf.evaluate(data.times), atol=1e-12)


def test_rows_are_at_risk_only_after_their_entry():
    data = lifetimes([2, 4, 5, 6], [2, 4, np.inf, 6], entry=[0, 0, 3, 4])
    np.testing.assert_allclose(data.survival(), [1 / 2, 1 / 4, 1 / 4, 0])
    np.testing.assert_allclose(data._turnbull(), data.survival(), atol=1e-4)


def test_turnbull_of_current_status_data_is_isotonic_regression():
    visit = np.sort(RNG.uniform(0, 3, 80))
    had_event = RNG.exponential(size=80) < visit
    data = lifetimes(np.where(had_event, -np.inf, visit), np.where(had_event, visit, np.inf))
    np.testing.assert_allclose(1 - data.survival(), optimize.isotonic_regression(had_event * 1.0).x, atol=2e-3)


@bd.model
def trial(rows, **options):
    rate = bd.sample("rate", dist.Gamma(1, 1), shape=2)
    law = dist.Exponential(rate[bd.index("arm", rows["arm"])] * rows["frailty"])
    law = law if rows.get("entry") is None else dist.Truncated(law, low=rows["entry"])
    bd.observe("weeks", law, rows["weeks"], censored=(rows["followed"], None), **options)


def patients(count, spread):
    arm, frailty = RNG.integers(2, size=count), np.exp(spread * RNG.normal(size=count))
    life, followed = RNG.exponential((1 + arm) / frailty), RNG.uniform(1, 4, count)
    labels, weeks = np.array(["$1 or $2", "_usual"])[arm], np.where(life < followed, life, np.nan)
    return pd.DataFrame({"arm": labels, "frailty": frailty, "weeks": weeks, "followed": followed, "life": life})


@pytest.mark.slow
@pytest.mark.parametrize(("count", "options"), [(60, {"missing": "impute"}), (3000, {})])
def test_curves_are_the_mean_over_each_groups_rows(count, options):
    rows = patients(count, 1.0)
    m = trial(rows, **options)
    figure = bd.plot.survival(m, bd.fit(m, seed=0), by="arm")
    lines = zip(rows.groupby("arm"), all_drawn(figure, "posterior"), all_drawn(figure, "estimate"), strict=True)
    for (_, own), curve, estimate in lines:
        seen = own["weeks"].fillna(own["followed"])
        rate = stats.gamma(1 + own["weeks"].count(), scale=1 / (1 + seen @ own["frailty"]))
        times, shares = curve.get_data()
        exact = np.exp(-rate.median() * np.outer(times, own["frailty"])).mean(axis=1)
        np.testing.assert_allclose(shares, exact, atol=0.2 * rate.std() / rate.mean() / np.e + 1e-3)
        times, shares = estimate.get_data()
        by_scipy = stats.ecdf(stats.CensoredData.right_censored(seen, own["weeks"].isna())).sf
        np.testing.assert_allclose(shares, by_scipy.evaluate(times), atol=1e-12)
    assert {"$1 or $2", "_usual", "Kaplan-Meier", f"{(rows['arm'] == '_usual').sum():,}"} <= set(texts(figure))


@pytest.mark.slow
def test_with_delayed_entry_the_curve_is_that_of_the_whole_population():
    rows = patients(300, 0.0).assign(entry=RNG.uniform(0, 1, 300).round(1))
    m = trial(rows := rows[rows["life"] > rows["entry"]].reset_index(drop=True))
    fit = bd.fit(m, seed=0)
    figure = bd.plot.survival(m, fit, by=rows["arm"].where(rows["arm"] == "_usual"))
    times, shares = drawn(figure, "posterior").get_data()
    np.testing.assert_allclose(shares, np.exp(-float(fit["rate"][..., 1].median()) * times), atol=0.005)
    for options, words in [({"by": "ward"}, "'arm'"), ({"by": [1, 2]}, "by has shape"), ({"name": "y"}, "'weeks'")]:
        with pytest.raises(bd.ModelError, match=words):
            bd.plot.survival(m, fit, **options)
    with pytest.raises(bd.ModelError, match="changed"):
        bd.plot.survival(trial(rows[1:]), fit)


@pytest.mark.slow
def test_a_count_of_five_or_more_has_outlived_four():
    @bd.model
    def tries(failures):
        bd.observe("failures", dist.Geometric(bd.sample("p", dist.Beta(1, 1))), failures, censored=(5, None))

    m = tries([0, 1, 1, 4, np.nan])
    figure = bd.plot.survival(m, fit := bd.fit(m, seed=0))
    assert drawn(figure, "estimate").get_xydata()[-1] == pytest.approx([4, 1 / 5])
    times, shares = drawn(figure, "posterior").get_data()
    np.testing.assert_allclose(shares, stats.geom.sf(times + 1, float(fit["p"].median())), atol=0.01)
