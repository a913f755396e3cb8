"""A loss or a hypothesis gives what a plain loop over the draws gives, however it is written."""

import math

import arviz_base as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.decision.batched import in_batch

RNG = np.random.default_rng(0)
E = RNG.normal([-1, 0, 1], size=(600, 3))
M = RNG.normal(size=(600, 3, 2))
TREES = ["Oak", "Ash, red", "Elm"]
POSTERIOR = xr.Dataset(
    {
        "e": (("chain", "draw", "tree"), E.reshape(2, 300, 3)),
        "m": (("chain", "draw", "tree", "year"), M.reshape(2, 300, 3, 2)),
        "u": (("chain", "draw", "subject"), E.reshape(2, 300, 3)),
        "day": (("chain", "draw", "date"), E.reshape(2, 300, 3)),
    },
    {"tree": TREES, "year": [2001, 2002], "subject": [1, 2, 3], "date": pd.date_range("2020-01-01", periods=3)},
)
IS_BEST = E.argmax(axis=1) == 0


@pytest.mark.parametrize(
    ("null", "holds"),
    [
        (lambda d: d["e"]["Oak"] > 0, E[:, 0] > 0),
        (lambda d: d["e[Ash, red]"] > d.e[2], E[:, 1] > E[:, 2]),
        (lambda d: d["m"]["Elm"][2002] > d["m"]["Oak", 0], M[:, 2, 1] > M[:, 0, 0]),
        (lambda d: d["m"][..., 2001]["Elm"] > d["m"][:, 2002]["Oak"], M[:, 2, 0] > M[:, 0, 1]),
        (lambda d: (2 * d["e"] - np.exp(d["m"][:, 0]))["Elm"] > 0, 2 * E[:, 2] > np.exp(M[:, 2, 0])),
        (lambda d: d["e"][["Elm", "Oak"]].sum() > 0, E[:, 2] + E[:, 0] > 0),
        (lambda d: sum(d["u"]) > max(d["e"]), E.sum(axis=1) > E.max(axis=1)),
        (lambda d: d["u"]["1"] > d["u"][1], E[:, 0] > E[:, 1]),
        (lambda d: d["day"][pd.Timestamp("2020-01-02")] > d["day"]["2020-01-01"], E[:, 1] > E[:, 0]),
        (lambda d: math.exp(d["e"]["Elm"]) > 2, np.exp(E[:, 2]) > 2),
        (lambda d: jnp.sum(d["m"][0]) > d["e"]["Oak"], M[:, 0].sum(axis=1) > E[:, 0]),
        (lambda d: d["e"]["Oak"] >= d["e"].max(), IS_BEST),
        (lambda d: d["e"]["Oak"] >= jnp.max(d["e"]), IS_BEST),
        (lambda d: d["e"][0] >= np.max([d["e"][1], d["e"][2]]), IS_BEST),
    ],
)
def test_a_hypothesis_reads_labels_and_never_mixes_draws(null, holds):
    assert holds.any()
    assert bd.hypothesis(POSTERIOR, null).prob_null == pytest.approx(holds.mean())


@pytest.mark.parametrize(
    ("null", "message"),
    [
        (lambda d: d["e"]["Fir"] > 0, "no element labelled 'Fir'.*'Oak', 'Ash, red', 'Elm'"),
        (lambda d: d["u"][3] > 0, "write them as text"),
        (lambda d: d["e"][::-1]["Oak"] > 0, "fails on an index"),
        (lambda d: d["e"]["Oak", 0] > 0, "too many entries"),
        (lambda d: d["m"]["Oak"][2001] == 0, "point null"),
    ],
)
def test_a_bad_label_is_refused(null, message):
    with pytest.raises(bd.ModelError, match=message):
        bd.hypothesis(POSTERIOR, null)


def test_actions_and_information_may_be_named_by_label():
    def loss(draw, tree):
        return -np.exp(draw["e"][tree] * draw["m"][tree][0])

    by_label = bd.value_of_information(POSTERIOR, loss, TREES, about=["e[Oak]", "e[Elm]", "m[Elm, 2001]"])
    by_position = bd.value_of_information(POSTERIOR, loss, [0, 1, 2], about=["e[0]", "e[2]", "m[2,0]"])
    assert by_label.value == by_position.value > 0
    assert bd.decide(POSTERIOR, lambda draw, tree: -draw["e"][tree], TREES).action == "Elm"


@pytest.mark.parametrize(
    "function",
    [
        lambda e, m: np.minimum(e, [0, 1, 2]).sum() + m.mean(),
        lambda e, m: np.where(e > 0, e, m[:, 1]).clip(-1, 1),
        lambda e, m: m.max(axis=0) * e.argmin() + np.std(m, axis=(0, -1)),
        lambda e, m: e @ m + np.dot([1, 2, 3], e) + e @ np.ones((3, 2)) + np.eye(2, 3) @ e,
        lambda e, m: m[..., None, 0] * e[[2, 0]],
        lambda e, m: max(e[0], min(e[1], 0)) if m[0, 0] > 0 else 7,
        lambda e, m: np.exp(np.array([e[0], m[1, 1], e[2]])) @ e + np.max([e[0], e[1]]) + np.linalg.norm(e),
        lambda e, m: np.concatenate([np.cumsum(e), np.diff(m[:, 0])]) - np.sort(e)[1],
        lambda e, m: [e[0], 2],
        lambda e, m: sum(each**2 for each in e),
    ],
)
def test_all_draws_at_once_give_what_each_gives(function):
    found = in_batch(lambda pick: function(pick(E), pick(M)), len(E))
    np.testing.assert_allclose(found, [function(e, m) for e, m in zip(E, M, strict=True)], atol=1e-12)


def test_draws_may_be_stacked_or_in_a_polars_frame():
    def null(draw):
        return draw["e"][2] > 1

    tree = xr.DataTree.from_dict({"posterior": POSTERIOR.assign_coords(chain=[0, 1], draw=range(300))})
    plain = bd.hypothesis(POSTERIOR, null)
    frame = pl.DataFrame({"chain": np.repeat([0, 1], 300), "draw": np.tile(np.arange(300), 2), "e": E})
    lists = frame.with_columns(pl.col("e").arr.to_list())
    for posterior in (az.extract(tree), az.extract(tree, var_names="e"), frame, lists):
        found = bd.hypothesis(posterior, null)
        assert (found.prob_null, found.mcse) == pytest.approx(((E[:, 2] > 1).mean(), plain.mcse))
    some = az.extract(tree, num_samples=200, random_seed=0)
    assert bd.hypothesis(some, lambda draw: draw["e"]["Elm"] > 1).prob_null == (some["e"].sel(tree="Elm") > 1).mean()


@pytest.mark.slow
def test_the_posterior_may_be_numpyros_mcmc():
    def model():
        numpyro.sample("mu", dist.Normal(jnp.array([0.0, 1.0]), 1))

    options = {"num_warmup": 200, "num_samples": 1000, "num_chains": 2, "chain_method": "vectorized"}
    mcmc = numpyro.infer.MCMC(numpyro.infer.NUTS(model), progress_bar=False, **options)
    with pytest.raises(bd.ModelError, match="no draws yet"):
        bd.hypothesis(mcmc, lambda draw: draw["mu"] < 0)
    mcmc.run(jax.random.key(0))
    found = bd.hypothesis(mcmc, lambda draw: draw["mu"] < 0)
    assert (abs(found.prob_null - stats.norm.cdf([0, -1])) < 4 * found.mcse).all()


COST = pd.Series([1.0, 2.0, 4.0], TREES)
SORTED = COST.sort_index()


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (lambda d, tree: (SORTED - d["e"])[tree], COST.to_numpy() - E),
        (lambda d, tree: (np.exp(d["e"]) * SORTED)[tree], np.exp(E) * COST.to_numpy()),
        (lambda d, tree: np.maximum(SORTED, 3 * d["e"])[tree], np.maximum(COST.to_numpy(), 3 * E)),
        (lambda d, tree: 1.0 * (d["e"] + 2 < SORTED)[tree], COST.to_numpy() > E + 2),
        (lambda d, tree: d["e"] @ SORTED + np.dot(SORTED, d["e"]), 2 * E @ COST.to_numpy()[:, None]),
        (lambda d, tree: (d["e"] + SORTED).loc[tree], COST.to_numpy() + E),
        (lambda d, tree: (pd.DataFrame([SORTED]) * d["e"]).loc[0, tree], COST.to_numpy() * E),
        (lambda d, tree: (pd.Series([1, 2, 4]) * d["u"]).sum(), E @ COST.to_numpy()[:, None]),
    ],
)
def test_a_series_is_matched_with_a_site_by_label(loss, expected):
    found = bd.decide(POSTERIOR.isel(chain=[0], draw=slice(40)), loss, POSTERIOR["tree"]).table["expected_loss"]
    np.testing.assert_allclose(found, np.broadcast_to(expected[:40].mean(axis=0), 3))


def softplus(x):
    return math.log(1 + math.exp(x), 2)


def test_a_loss_that_calls_math_runs_on_all_draws_at_once():
    calls, floor = [], math.floor

    def loss(draw, tree):
        calls.append(tree)
        return softplus(draw["e"][tree]) + floor(draw["m"][tree][0]) * math.pi

    expected = np.log2(1 + np.exp(E)) + np.floor(M[..., 0]) * np.pi
    np.testing.assert_allclose(bd.decide(POSTERIOR, loss, TREES).table["expected_loss"], expected.mean(axis=0))
    assert len(calls) < 50

    def guarded(draw):
        try:
            return math.sqrt(draw["e"][2] + 1.5) > 0
        except ValueError:
            return False

    assert bd.hypothesis(POSTERIOR, guarded).prob_null == (E[:, 2] > -1.5).mean() < 1


def test_a_series_of_actions_keeps_its_labels():
    assert bd.decide(POSTERIOR, lambda draw, cost: (cost - 2 - draw["e"][1]) ** 2, SORTED).action == "Ash, red"
