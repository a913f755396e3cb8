"""A predictive check of censored data: a true model passes it, and a false one does not."""

import functools
import re

import numpy as np
import pytest
from plot.artists import drawn, texts
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist

pytestmark = pytest.mark.slow
RNG = np.random.default_rng(0)
ROWS = 600
X = RNG.uniform(-1, 1, ROWS)
LIFE = 10 * np.exp(0.5 * X) * RNG.weibull(1.5, ROWS)
FOLLOWED = RNG.uniform(2, 20, ROWS)
IS_SEEN = LIFE < FOLLOWED
VISITS = np.floor(LIFE / 3) * 3
IS_BELOW, IS_ABOVE = LIFE < 3, LIFE > 15
DESIGNS = {
    "one limit": (LIFE > 7, (7.0, None), {}),
    "a limit a row": (~IS_SEEN, (FOLLOWED, None), {}),
    "a limit that goes with x": (LIFE > 8 + 6 * X, (8 + 6 * X, None), {}),
    "the last time seen": (~IS_SEEN, (np.minimum(LIFE, FOLLOWED), None), {}),
    "imputed, with gaps": (~IS_SEEN, (np.where(IS_SEEN, np.nan, FOLLOWED), None), {"missing": "impute"}),
    "some rows only": ((LIFE > 7) | (X > 0.5), (7.0, None), {"where": X <= 0.5}),
    "both sides": (IS_BELOW | IS_ABOVE, (np.where(IS_BELOW, 0, 15), np.where(IS_BELOW, 3, np.inf)), {}),
    "visits": (LIFE > 3, (VISITS, VISITS + 3), {}),
}


@functools.cache
def fit_of_the_scale():
    return bd.fit(bd.model(lambda: bd.sample("scale", dist.Normal(10, 0.001)))(), seed=0, draws=500)


def checked(design, shape=1.5):
    """With the truth all but known, so that the bands hold the noise of the data alone."""
    is_hidden, bounds, options = DESIGNS[design]

    @bd.model
    def lives(t):
        scale = bd.sample("scale", dist.Normal(10, 0.001)) * np.exp(0.5 * X)
        bd.observe("t", dist.Weibull(scale, shape), t, censored=bounds, **options)

    m = lives(t := np.where(is_hidden, np.nan, LIFE))
    return bd.predict(m, fit_of_the_scale(), seed=0), t


def outside_the_band(figure):
    band = drawn(figure, "band").get_paths()[0]
    nudges = [drawn(figure, "observed").get_xydata() + np.array([0, way]) for way in (-0.1, 0.1)]
    return int((~band.contains_points(nudges[0]) & ~band.contains_points(nudges[1])).sum())


def censored_counts(figure):
    return np.array(re.findall(r"(\d+) \w+-censored, against (\d+) to (\d+)", "\n".join(texts(figure))), int).reshape(
        -1, 3
    )


@pytest.mark.parametrize("design", DESIGNS)
def test_a_true_model_fits(design):
    figure = bd.plot.predictive(*checked(design), prob=0.999)
    counts = censored_counts(figure)
    assert outside_the_band(figure) == 0 and any("censored" in text for text in texts(figure))
    assert len(counts) == {"both sides": 2, "visits": 0}.get(design, 1)
    assert all(low <= count <= high for count, low, high in counts)


def test_a_false_model_does_not():
    assert outside_the_band(bd.plot.predictive(*checked("the last time seen", shape=0.7), prob=0.999)) > 2


def test_the_bounds_stay_with_saved_and_selected_predictions(tmp_path):
    predicted, t = checked("a limit a row")
    predicted.save(tmp_path / "predicted.nc")
    some = bd.load(tmp_path / "predicted.nc")["t"][..., :300]
    figure = bd.plot.predictive(some, t[:300], x=X[:300])
    chances = stats.weibull_min.sf(FOLLOWED, 1.5, scale=10 * np.exp(0.5 * X))[:300]
    spread = 1.96 * np.sqrt(chances @ (1 - chances))
    expected = [(~IS_SEEN[:300]).sum(), chances.sum() - spread, chances.sum() + spread]
    np.testing.assert_allclose(censored_counts(figure)[0], expected, atol=3)
    np.testing.assert_array_equal(drawn(figure, "right-censored").get_offsets()[:, 1], FOLLOWED[:300][~IS_SEEN[:300]])


def test_counts_that_do_not_exist_are_not_shown():
    counts = RNG.poisson(4, ROWS).astype(float)

    @bd.model
    def capped(y):
        bd.observe("y", dist.Poisson(bd.sample("rate", dist.Gamma(4, 1))), y, where=X < 0, censored=(6, None))

    m = capped(np.where((counts < 6) & (X < 0), counts, np.nan))
    fit = bd.fit(m, seed=0)
    figure = bd.plot.predictive(bd.predict(m, fit, seed=0), fit, prob=0.999)
    heights = [bar.get_height() for bar in figure.axes[0].patches]
    assert heights == np.bincount(counts[X < 0].astype(int))[:6].tolist()
    low, high = np.array(drawn(figure, "band").get_segments())[..., 1].T
    assert ((low <= heights) & (heights <= high)).all() and censored_counts(figure)[0, 0] == (counts[X < 0] >= 6).sum()
