"""Data that the body reads from globals, closures and objects get the checks that arguments get."""

import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
import polars as pl
import pytest
from checks import assert_mean
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist

Y = np.array([0.5, 1.0, 2.0])


@dataclasses.dataclass(frozen=True)
class Study:
    x: np.ndarray

    def read(self):
        return self.x


def in_a_global(x):
    scope = {"x": x}
    return types.FunctionType((lambda: x_global).__code__.replace(co_names=("x",)), scope)  # noqa: F821


def holding(make, read):
    def reader(x):
        holder = make(x)
        return lambda: read(holder)

    return reader


PLACES = {
    "a global": in_a_global,
    "a closure": lambda x: lambda: x,
    "a default": lambda x: lambda x=x: x,
    "a list": holding(np.ndarray.tolist, np.array),
    "a dict": holding(lambda x: {"x": x, "note": "unused"}, lambda data: data["x"]),
    "a namespace": holding(lambda x: types.SimpleNamespace(x=x), lambda data: data.x),
    "a class": holding(lambda x: type("Study", (), {"x": x}), lambda study: study.x),
    "a method": lambda x: Study(x).read,
    "a jitted helper": lambda x: jax.jit(lambda: x),
    "a partial": lambda x: functools.partial(lambda x: x, x=x),
    "a Series": holding(pd.Series, lambda series: series.to_numpy()),
    "a frame": holding(lambda x: pd.DataFrame({"x": x, "town": "Oslo"}), lambda frame: frame.loc[:, "x"].values),
    "polars": holding(lambda x: pl.DataFrame({"x": x}), lambda frame: frame.get_column("x").to_numpy()),
}


def with_mean(mean, place, x):
    read = PLACES[place](np.array(x))

    @bd.model
    def m(y=Y):
        bd.observe("y", dist.Normal(mean(bd.sample("a", dist.Normal(0, 10), shape=2), read()), 0.1), y)

    return m


@pytest.mark.parametrize("place", PLACES)
def test_negative_labels_and_swallowed_gaps(place):
    with pytest.raises(bd.ModelError, match=r"label -1 of .*in row 1"):
        with_mean(lambda a, g: a[g], place, np.int8([0, -1, 1]))()
    with pytest.raises(bd.ModelError, match="NaN or missing in row 2"):
        with_mean(lambda a, x: a[0] * (x > 1), place, [0, 2, np.nan])()


@pytest.mark.parametrize(
    ("towns", "codes"),
    [
        (pd.Categorical(["a", None, "b"]), lambda towns: towns.codes),
        (pd.DataFrame({"town": ["a", None, "b"]}), lambda f: f["town"].astype("category").cat.codes.to_numpy()),
        (pd.Series(["a", None, "b"]), lambda towns: pd.factorize(towns)[0]),
    ],
)
def test_the_code_that_pandas_gives_a_missing_label(towns, codes):
    with pytest.raises(bd.ModelError, match=r"label -1 of .*in row 1"):
        bd.model(lambda: bd.observe("y", dist.Normal(bd.sample("a", dist.Normal(), shape=2)[codes(towns)]), Y))()


@pytest.mark.parametrize("place", PLACES)
def test_a_float32_jit_elsewhere_rounds_nothing(place):
    times = 1.7e9 + np.arange(3.0)
    read = PLACES[place](times)
    elsewhere = jax.jit(lambda b: b * read())
    elsewhere(1.0)
    m = bd.model(lambda: bd.observe("y", dist.Normal((b := bd.sample("b", dist.Flat())) * read() - b * 1.7e9), Y))()
    with jax.enable_x64():
        assert bd.log_density(m)({"b": 1.0}) == pytest.approx(stats.norm.logpdf(Y, [0, 1, 2]).sum())


def test_an_outer_jax_array_warns_as_an_argument_does():
    x, y = jnp.linspace(0.1, 0.3, 20), np.zeros(20)
    with pytest.warns(UserWarning, match="'x' is a float32 JAX array"):
        bd.model(lambda: bd.observe("y", dist.Normal(bd.sample("b", dist.Normal()) * x), y))()


@pytest.mark.filterwarnings("error")
def test_a_few_constants_in_float32_give_no_warning():
    shares = jnp.array([0.1, 0.9])
    assert bd.model(lambda: bd.sample("z", dist.Categorical(shares)))().statements.sites


def test_series_that_are_out_of_step():
    x = pd.Series([1.0, 2, 3], ["a", "b", "c"])
    m = bd.model(lambda y: bd.observe("y", dist.Normal(bd.sample("b", dist.Normal()) * x.values), y))
    for y in (x[::-1], pd.Series([1.0, 2, 3], ["b", "c", "d"])):
        with pytest.raises(bd.ModelError, match="Align them first"):
            m(y)


def test_wrapped_and_derived_models_and_objects_as_arguments():
    codes = np.array([0, -1, 1])

    def body(study=None):
        bd.observe("y", dist.Normal(bd.sample("a", dist.Normal(), shape=2)[study.x if study else codes]), Y)

    for bind in (bd.model(numpyro.handlers.scale(body, 2.0)), lambda: bd.model(body)(Study(codes.copy()))):
        with pytest.raises(bd.ModelError, match="label -1"):
            bind()
    codes[1] = 1
    m = bd.model(body)()
    codes[1] = 0
    drawn = bd.simulate(bd.restrict(m, a=(0, None)), given={"a": [0, 100]}, draws=1)
    assert (drawn["y"][0, 0] > 50).values.tolist() == [False, True, True]


def test_the_body_may_still_keep_notes_and_use_keys_and_lists():
    calls, seen, key, shape, count = [0], {"x": Y}, jax.random.PRNGKey(0), [2, 0.5], 0

    @bd.model
    def m(x):
        nonlocal count
        count += 1
        calls[0] += 1
        seen["x"] = x
        bd.sample("a", dist.Normal(jax.random.normal(key)), shape=shape[:1] + [3])  # noqa: RUF005

    assert m([7.0]).statements.sites["a"].shape == (2, 3)
    assert calls[0] == count > 0
    assert seen["x"].tolist() == [7]


@pytest.mark.slow
@pytest.mark.parametrize("place", ["a global", "a list", "a frame", "polars"])
def test_predict_sees_centring(place):
    def line(a, x):
        return a[0] + a[1] * x

    def centred(a, x):
        return line(a, x - x.mean())

    old, new, y = [0.0, 1, 2], [4.0, 5], [0, 2, 4]
    fit = bd.fit(with_mean(centred, place, old)(y), seed=0)
    assert_mean(bd.predict(with_mean(centred, place, old)(None), fit, seed=0)["y"], y, rounding=1e-3)
    with pytest.raises(bd.ModelError, match="depends on the other rows"):
        bd.predict(with_mean(centred, place, new)(None), fit)
    fit = bd.fit(with_mean(line, place, old)(y), seed=0)
    assert_mean(bd.predict(with_mean(line, place, new)(None), fit, seed=0)["y"], [8, 10], rounding=1e-3)
