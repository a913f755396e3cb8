"""What the pictures of draws contain, and what they leave alone."""

import gc
import subprocess
import sys
import weakref
from pathlib import Path

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from plot.artists import drawn, texts
from scipy import stats

import bayesdsl as bd

N = 4000
SHAPES = {
    "two modes": lambda rng: rng.normal(rng.choice([-4, 4], N)),
    "heavy": lambda rng: rng.standard_cauchy(N),
    "bounded": lambda rng: rng.exponential(size=N),
    "atom": lambda rng: rng.normal(5, 1, N) * (rng.random(N) < 0.6),
    "large counts": lambda rng: rng.poisson(5000, N),
    "far from 0": lambda rng: 1e9 + rng.normal(0, 1e-3, N),
    "float32": lambda rng: rng.normal(size=N).astype(np.float32),
}
AWKWARD = [r"$\notmath$", "_private", "50% of $5 & $6"]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def site(values, name="effect", labels=None):
    draws = bd.as_draws(values, chains=True).rename(name)
    return draws if labels is None else draws.assign_coords(dim_0=labels)


def shaded(figure):
    return [(path.vertices[:, 0].min(), path.vertices[:, 0].max()) for path in drawn(figure, "shade").get_paths()]


@pytest.mark.parametrize("shape", SHAPES)
def test_the_shaded_ends_are_those_of_hpd(shape, rng):
    draws = SHAPES[shape](rng)
    figure, pieces = bd.plot.posterior(draws, 0.9), bd.hpd(draws, 0.9).intervals
    assert shaded(figure) == [(low, high) for low, high in pieces if low < high]
    np.testing.assert_array_equal([each[:, 0] for each in drawn(figure, "hpd").get_segments()], pieces)
    assert np.ptp(figure.axes[0].get_xlim()) < 4 * np.ptp(pieces)


def test_an_arc_stays_whole_and_a_measure_is_passed_on(rng):
    angles, sizes = rng.vonmises(np.pi, 5, N), rng.lognormal(size=N)
    assert shaded(bd.plot.posterior(angles, circular=True)) == list(bd.hpd(angles, circular=True).intervals)
    assert shaded(bd.plot.posterior(sizes, measure=np.reciprocal)) == list(
        bd.hpd(sizes, measure=np.reciprocal).intervals
    )


def test_the_curve_is_the_density_up_to_its_bound(rng):
    x, heights = bd.plot.posterior(rng.exponential(size=1_000_000)).axes[0].lines[0].get_data()
    assert x.min() >= 0
    np.testing.assert_allclose(heights, stats.expon.pdf(x), atol=0.04)  # reflection lowers the peak by a bandwidth


def test_integers_get_bars_and_atoms_their_share(rng):
    counts, spiked = rng.binomial(5, 0.3, N), SHAPES["atom"](rng)
    bars = bd.plot.posterior(counts).axes[0].patches
    np.testing.assert_allclose([bar.get_height() for bar in bars], np.bincount(counts) / N)
    assert [k for k, bar in enumerate(bars) if bar.get_fc() == bars[1].get_fc()] == bd.hpd(counts).values.tolist()
    assert f"{np.mean(spiked == 0):.1%}" in texts(bd.plot.posterior(spiked))
    assert "100.0%" in texts(bd.plot.posterior(np.full(N, 2.5)))


@pytest.mark.parametrize("picture", ["trace", "posterior", "forest"])
def test_names_and_labels_stay_text(picture, rng):
    draws = site(rng.normal(size=(2, 100, 4)), "$b", [*AWKWARD, "start" + "x" * 500 + "\nend"])
    shown = "\n".join(texts(getattr(bd.plot, picture)(draws)))
    assert all(label in shown for label in [*AWKWARD, "start", "end"])
    assert "x" * 70 not in shown


def test_anyones_draws_and_a_choice_of_names(rng):
    sites = {"a": site(rng.normal(size=(2, 100))), "b": site(rng.normal(size=(2, 100, 2)), labels=["n", "s"])}
    dataset = xr.Dataset(sites)
    for source in (sites, dataset, dataset.transpose("draw", ...), xr.DataTree.from_dict({"posterior": dataset})):
        assert [each.get_text() for each in bd.plot.forest(source).axes[0].get_yticklabels()] == ["a", "b[n]", "b[s]"]
    assert [ax.get_title("left") for ax in bd.plot.posterior(sites, names=["b[s]", "a"]).axes] == ["b[s]", "a"]
    assert len(bd.plot.trace(pd.DataFrame(rng.normal(size=(100, 3)))).axes) == 6
    with pytest.raises(bd.ModelError, match=r"no element 'b\[w\]'.*'n'"):
        bd.plot.trace(sites, "b[w]")


def test_of_an_imputed_site_only_the_gaps_are_shown():
    @bd.model
    def gappy(y):
        bd.observe("y", bd.dist.Normal(bd.sample("mu", bd.dist.Normal()), 1), y, missing="impute")

    fit = bd.fit(gappy([1, np.nan, 3]), seed=0)
    assert [ax.get_title("left") for ax in bd.plot.posterior(fit).axes] == ["mu", "y[1]"]


def test_a_long_site_crowds_out_no_other(rng):
    shown = texts(bd.plot.trace({"b": site(rng.normal(size=(2, 50, 400))), "sd": site(rng.normal(size=(2, 50)))}))
    assert "sd" in shown
    assert any(text.startswith("10 of 401 scalars") for text in shown)


def test_a_stray_chain_of_thousands_and_a_spike_in_a_long_one_show(rng):
    many, long = rng.normal(size=(4000, 20)), rng.normal(size=500_000)
    many[1234] += 5
    long[123_457] = 9
    lines = bd.plot.trace(site(many)).axes[0].lines
    assert len(lines) == 3
    np.testing.assert_array_equal(lines[-1].get_ydata(), many[1234])
    (line,) = bd.plot.trace(long).axes[0].lines
    assert len(line.get_xdata()) <= 2000
    assert [123_457, 9] in line.get_xydata().tolist()


@pytest.mark.parametrize("shape", [(1, 1), (3000, 1), (2, 3), (4, 500)])
def test_a_trace_of_any_size_with_heavy_tails(shape, rng):
    assert "effect" in texts(bd.plot.trace(site(rng.standard_cauchy(shape))))


def test_a_sorted_forest_keeps_labels_and_pieces_together(rng):
    draws = site(np.stack([SHAPES["two modes"](rng), rng.normal(9, 1, N)], axis=-1)[None], labels=["split", "high"])
    figure, regions = bd.plot.forest(draws, sort=True), bd.hpd(draws)
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["high", "split"]
    expected = [
        [(low, row), (high, row)]
        for row, label in enumerate(["high", "split"])
        for low, high in regions[label].intervals
    ]
    assert len(expected) == 3
    np.testing.assert_array_equal(drawn(figure, "hpd").get_segments(), expected)


@pytest.mark.slow
def test_400_groups_are_all_named_and_10000_all_drawn(rng):
    labels = [f"g{k}" for k in range(10_000)]
    figure = bd.plot.forest(site(rng.poisson(3, (1, 60, 400)), labels=labels[:400]))
    assert [label.get_text() for ax in figure.axes for label in ax.get_yticklabels()] == labels[:400]
    draws = site(rng.normal(size=(1, 20, 10_000)), labels=labels)
    figure = bd.plot.forest(draws)
    assert len(figure.axes[0].get_yticklabels()) == 40
    np.testing.assert_allclose(
        [each[0, 0] for each in drawn(figure, "intervals").get_segments()], bd.interval(draws).low
    )


@pytest.mark.parametrize("noise", [1, 1e-3])
def test_the_joint_contour_is_the_edge_of_the_region(noise, rng):
    a, other = rng.normal(size=(2, N))
    b = a + noise * other
    (edge,) = drawn(bd.plot.joint(a, b, prob=0.8), "hpd").get_paths()
    region = bd.joint_hpd(a, b, prob=0.8)
    np.testing.assert_allclose(region.density(edge.vertices), region.level, rtol=0.02)


def test_a_pair_without_a_density_is_drawn_without_a_contour(rng):
    picked = site(rng.normal(size=(1, N, 2)), labels=AWKWARD[:2]).sel(dim_0=AWKWARD[0])
    figure = bd.plot.joint(picked, rng.poisson(3, N))
    assert f"effect[{AWKWARD[0]}]" in texts(figure)
    assert [each.get_gid() for each in figure.axes[0].collections] == ["draws"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bd.plot.posterior(np.ones((4, 100))), "ambiguous"),
        (lambda: bd.plot.trace([1, np.nan, 2]), "NaN or infinite"),
        (lambda: bd.plot.trace({}), "no draws to plot"),
        (lambda: bd.plot.forest(np.arange(100), 95), "prob"),
        (lambda: bd.plot.joint(np.arange(9), np.arange(8)), "paired"),
        (lambda: bd.plot.joint(site(np.ones((1, 9, 2))), np.arange(9)), "two scalars"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(bd.ModelError, match=message):
        call()


@pytest.mark.slow
def test_nothing_global_is_touched_or_kept(rng, monkeypatch):
    settings, figures = mpl.rcParams.copy(), plt.get_fignums()
    figure = bd.plot.posterior(rng.normal(size=N))
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert dict.__eq__(mpl.rcParams, settings)
    assert plt.get_fignums() == figures
    shown = []
    monkeypatch.setattr(plt, "show", lambda: shown.append(id(plt.gcf())))
    figure.show()
    assert shown == [id(figure)]
    assert plt.get_fignums() == figures
    held = weakref.ref(bd.plot.trace(rng.normal(size=N)))
    gc.collect()
    assert held() is None


@pytest.mark.slow
def test_matplotlib_is_imported_late_and_pyplot_never():
    code = (
        "import sys, bayesdsl as bd; assert 'matplotlib' not in sys.modules; bd.plot.trace([1, 2, 3])._repr_png_(); "
        "assert 'matplotlib.pyplot' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(bd.__file__).parent.parent)
