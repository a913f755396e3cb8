"""Fits in ArviZ's own summary, plots and LOO."""

import contextlib

import arviz_stats
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist

Y = np.array([1.2, -0.4, 2.3, 0.9, 1.7, 0.1, 3.1, 1.4])
SITES = list("abababab")


@bd.model
def two_means(y, sites=SITES, **options):
    site = bd.index("site", sites)
    mu = bd.sample("mu", dist.Normal(0, 2), dims="site")
    bd.deterministic("is_high", mu > 1)
    bd.observe("y", dist.Normal(mu[site], 1.5), y, dims="row", **options)


@pytest.fixture(scope="module")
def fit():
    return bd.log_likelihood(two_means(Y), bd.fit(two_means(Y), seed=0, ess=4000))


def test_the_terms_are_scipys(fit):
    expected = stats.norm.logpdf(Y, fit["mu"].sel(site=SITES), 1.5)
    assert fit.log_likelihood["y"].dims == ("chain", "draw", "row")
    np.testing.assert_allclose(fit.log_likelihood["y"], expected)


def test_loo_is_the_exact_leave_one_out(fit):
    variance = 1 / (1 / 4 + 3 / 2.25)
    others = np.tile([Y[::2].sum(), Y[1::2].sum()], 4) - Y
    exact = stats.norm.logpdf(Y, variance * others / 2.25, np.sqrt(variance + 2.25))
    # The log of a mean of weights errs by their relative sd, at most 2 here, over the root of the ESS.
    np.testing.assert_allclose(arviz_stats.loo(fit.to_arviz(), pointwise=True).elpd_i, exact, atol=4.5 * 2 / 4000**0.5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # ArviZ's own, on a tail of truth values
def test_summary_and_plots(fit):
    tree = fit.to_arviz()
    assert arviz_stats.summary(tree, round_to=6).loc["mu[b]", "mean"] == pytest.approx(
        float(fit["mu"].sel(site="b").mean()), abs=1e-5
    )
    tree.update(bd.predict(two_means(Y), fit, seed=0).to_arviz())
    matplotlib.use("agg")
    with contextlib.suppress(ImportError):
        __import__("matplotlib.style.core")  # arviz-plots 0.8 expects Matplotlib to have loaded it
    arviz_plots = __import__("arviz_plots")
    for plot in (arviz_plots.plot_dist, arviz_plots.plot_forest, arviz_plots.plot_ppc_dist):
        assert plot(tree, backend="matplotlib").viz["figure"].item().axes
    plt.close("all")


def test_missing_cells_have_no_term():
    m = two_means(np.where(np.arange(8) == 2, np.nan, Y), missing="impute")
    found = bd.log_likelihood(m, bd.fit(m, seed=0))
    assert found.log_likelihood["y_cell"].values.tolist() == [0, 1, 3, 4, 5, 6, 7]
    assert arviz_stats.loo(found.to_arviz()).n_data_points == 7


@pytest.mark.slow
def test_a_series_with_a_gap_has_a_term_for_each_step_seen():
    @bd.model
    def series(y):
        rho = bd.sample("rho", dist.Uniform(-1, 1))
        bd.observe(
            "y", dist.Markov(dist.Normal(np.zeros(2), 1), lambda x: dist.Normal(rho * x, 1), 3), y, missing="impute"
        )

    m = series([[1, np.nan, 2], [0, 1, 3]])
    fit = bd.log_likelihood(m, bd.fit(m, seed=0))
    y, rho = fit["y"].values, fit["rho"].values[..., None, None]
    terms = stats.norm.logpdf(y, np.concatenate([0 * y[..., :1], rho * y[..., :-1]], axis=-1))
    np.testing.assert_allclose(fit.log_likelihood["y"], terms.reshape(*y.shape[:2], 6)[..., [0, 2, 3, 4, 5]])


def test_refusals(fit):
    with pytest.raises(bd.ModelError, match="this very model"):
        bd.log_likelihood(bd.fix(two_means(Y), mu=0), fit)
    with pytest.raises(bd.ModelError, match=r"'mu'.*keep="):
        bd.log_likelihood(two_means(Y), bd.fit(two_means(Y), seed=0, keep=["is_high"]))
