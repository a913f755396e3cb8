"""Mistakes are refused in the user's terms, at the user's line; sound models are not."""

import math

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import bayesdsl as bd
from bayesdsl import dist

Y = [0.5, 1.0, 2.0]
HERE = "test_bad_input.py:"


def refusal(function, *data):
    with pytest.raises(bd.ModelError) as caught:
        bd.model(function)(*data)
    return str(caught.value)


def assert_mentions(message, *parts):
    assert all(part in message for part in parts), message


def unknown(name="a", **options):
    return bd.sample(name, dist.Normal(0, 1), **options)


def line(x, y):
    bd.observe("y", dist.Normal(unknown() * x, 1), y)


def groups(g, y):
    bd.observe("y", dist.Normal(unknown(shape=3)[g], 1), y)


def test_a_column_against_a_row():
    assert_mentions(refusal(line, Y, np.ones((3, 1))), "'y'", "(3, 1)", "(3,)", "ravel", HERE)


@pytest.mark.parametrize(("labels", "row"), [([1, 2, 3], "row 2"), ([0, -1, 2], "row 1")])
def test_labels_out_of_range(labels, row):
    assert_mentions(refusal(groups, labels, Y), "'g'", row, "from 0", HERE)


def test_labels_that_wrap_after_arithmetic():
    assert_mentions(refusal(lambda g, y: groups(g - 1, y), [1, 0, 2], Y), "-1", "row 1", HERE)


@pytest.mark.parametrize("labels", [[0, 1, 3], [0, 1, -1]])
def test_labels_into_data(labels):
    assert_mentions(refusal(lambda g, x: line(x[g], Y), labels, Y), "row 2", "from 0", HERE)


def test_labels_that_are_not_whole():
    assert_mentions(refusal(groups, [0.0, 1.0, 2.0], Y), "astype(int)", HERE)
    assert_mentions(refusal(groups, [0, None, 2], Y), "'g'", "row 1")


def test_latent_labels_out_of_range():
    message = refusal(lambda y: groups(bd.sample("z", dist.DiscreteUniform(1, 3), shape=3), y), Y)
    assert_mentions(message, "'z'", "1 to 3", HERE)


GAPS = [
    [0.5, np.nan, 2.0],
    [0.5, None, 2.0],
    pd.Series([1, pd.NA, 2], dtype="Int64"),
    pd.Series([True, pd.NA, False], dtype="boolean"),
    np.ma.array([1, 5, 2], mask=[0, 1, 0]),
]


@pytest.mark.parametrize("gappy", GAPS)
def test_gaps(gappy):
    assert_mentions(refusal(line, gappy, Y), "'x'", "row 1", "where=", HERE)
    assert_mentions(refusal(line, Y, gappy), "'y'", "row 1", "where=", HERE)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x > 1,
        lambda x: jnp.equal(x, 2),
        lambda x: x > unknown("b"),
        lambda x: x[1 - bd.sample("k", dist.Bernoulli(0.5))],
    ],
)
def test_a_gap_that_a_comparison_or_a_label_would_swallow(use):
    assert_mentions(refusal(lambda x, y: line(use(x), y), GAPS[0], Y), "'x'", "row 1")


def test_a_null_in_polars():
    assert_mentions(refusal(line, pytest.importorskip("polars").Series([1, None, 2]), Y), "'x'", "row 1")


def test_a_gap_is_not_excused_by_a_mask_on_another_row():
    def m(x, y):
        bd.observe("y", dist.Poisson(jnp.exp(unknown()) * x), y, where=[False, True, True])

    assert_mentions(refusal(m, GAPS[0], [1, 0, 1]), "'x'", "row 1")


def test_a_gap_is_found_though_the_density_is_undefined_near_one():
    assert_mentions(refusal(lambda x: line(x * jnp.sqrt(unknown("b") - 50), Y), GAPS[0]), "'x'", "row 1")


def test_an_infinite_predictor():
    assert_mentions(refusal(line, [1, np.inf, 2], Y), "'x'", "row 1", HERE)


@pytest.mark.parametrize(
    ("family", "bad"),
    [
        (dist.Exponential, -0.5),
        (dist.Poisson, 0.9),
        (dist.Poisson, -1),
        (dist.Normal, np.inf),
        (dist.LogNormal, 0),
        (lambda s: dist.Binomial(3, logits=s), 4),
        (lambda s: dist.Bernoulli(logits=s), 2),
        (lambda s: dist.Categorical(logits=s * jnp.ones(3)), 3),
    ],
)
def test_data_outside_the_support(family, bad):
    message = refusal(lambda y: bd.observe("y", family(bd.sample("s", dist.Exponential())), y), [1, 1, bad])
    assert_mentions(message, "'y'", "row 2", "support", HERE)


def test_series_in_different_orders():
    assert_mentions(refusal(line, pd.Series(Y), pd.Series(Y, [2, 1, 0])), "'x'", "'y'", "reindex")


@pytest.mark.filterwarnings("ignore:.*requires ndarray:DeprecationWarning")
@pytest.mark.parametrize(
    ("body", "parts"),
    [
        (lambda: (unknown(), unknown()), ["'a'", "twice"]),
        (lambda: 1 if unknown() > 0 else 2, ["'a'", "jnp.where"]),
        (lambda: np.exp(unknown()), ["'a'", "jax.numpy"]),
        (lambda: math.exp(unknown()), ["'a'", "jax.numpy"]),
        (lambda: range(bd.sample("n", dist.Poisson(2))), ["'n'", "loop"]),
        (lambda: jnp.ones(bd.sample("n", dist.Poisson(2))), ["shape cannot depend"]),
        (lambda: jnp.ones(3)[unknown(shape=3) > 0], ["jnp.where"]),
        (lambda: unknown(shape=3) + jnp.ones(4), ["(3,)", "(4,)"]),
        (lambda: unknown("chain"), ["'chain'", "Rename"]),
        (lambda: (unknown(shape=2, dims="g"), unknown("g")), ["'g'", "Rename"]),
        (lambda: unknown(shape=2, dims=("g", "h")), ["'a'", "dims="]),
        (lambda: unknown(shape=2.5), ["'a'", "shape="]),
        (lambda: bd.sample("a", dist.Normal), ["'a'", "distribution"]),
        (lambda: bd.sample("a", dist.Normal(jnp.ones(2)), shape=3), ["'a'", "(2,)", "(3,)"]),
        (lambda: bd.sample("a", dist.Normal(0, -1)), ["'a'", "the scale of Normal", "it is -1"]),
        (lambda: bd.sample("a", dist.Normal(0, jnp.array([1, 0]))), ["'a'", "scale", "row 1"]),
        (lambda: bd.sample("a", dist.Uniform(2, 1)), ["'a'", "below high"]),
        (lambda: bd.sample("a", dist.MultivariateNormal(0, np.array([[1, 0.5], [0, 1]]))), ["'a'", "symmetric"]),
        (lambda: bd.sample("a", dist.MultivariateNormal(0, None, np.array([[1, 0.5], [0, 1]]))), ["symmetric"]),
        (lambda: bd.sample("a", dist.Wishart(3, np.array([[1, 0.5], [0, 1]]))), ["'a'", "symmetric"]),
        (lambda: bd.sample("a", dist.Wishart(0.5, np.eye(2))), ["'a'", "concentration"]),
        (lambda: bd.sample("a", dist.Categorical(jnp.zeros(2))), ["'a'", "sum above 0"]),
        (lambda: bd.sample("a", dist.Normal([0, 1], 1)), ["jnp.array"]),
        (lambda: line(1.0, []), ["'y'", "no rows"]),
        (lambda: bd.observe("y", dist.Normal(unknown()), Y, where=[True, False]), ["'y'", "where=", "(2,)"]),
        (lambda: bd.observe("y", dist.Normal(unknown()), ["a", "b"]), ["'y'", "text"]),
        (lambda: bd.factor("f", np.nan * unknown()), ["'f'", "NaN"]),
    ],
)
def test_mistakes_in_the_body(body, parts):
    assert_mentions(refusal(body), *parts, HERE)


def test_a_statement_outside_a_model():
    with pytest.raises(bd.ModelError, match=r"@bd\.model"):
        unknown()


@pytest.mark.parametrize(
    ("function", "data"),
    [
        (lambda y: bd.observe("y", dist.Poisson(jnp.exp(unknown())), y), [2.0, 0.0]),
        (lambda y: bd.observe("y", dist.Poisson(jnp.exp(unknown())), y), [True, False]),
        (lambda y: bd.observe("y", dist.Exponential(jnp.exp(unknown())), y), [0.0, 1.0]),
        (lambda y: bd.observe("y", dist.HalfNormal(jnp.exp(unknown())), y), [0.0, 1.0]),
        (lambda y: bd.observe("y", dist.Normal(unknown(shape=3)[-1] + y[-1]), y), [-1, 2]),
        (lambda y: bd.observe("y", dist.Normal(unknown()), y, where=~np.isnan(y)), GAPS[0]),
        (lambda y: bd.observe("y", dist.Normal(unknown()), y[~np.isnan(y)]), GAPS[0]),
        (lambda y: bd.observe("y", dist.Normal(unknown()), y[~jnp.isnan(y)]), GAPS[0]),
        (lambda x: line(np.nan_to_num(x), Y), GAPS[0]),
        (lambda x: line(jnp.where(jnp.isnan(x), unknown("gap"), x), Y), GAPS[0]),
        (lambda frame: line(frame["x"], Y), pd.DataFrame({"x": Y, "unused": GAPS[0]})),
        (lambda g: groups((g - 1) % 3, Y), [0, 1, 2]),
        (lambda top: bd.sample("a", dist.TruncatedNormal(0, 1, low=0, high=top), shape=2), [1, np.inf]),
        (lambda y: bd.observe("y", dist.Normal(0, 1), y), Y),
        (lambda y: line(Y[0], y), None),
    ],
)
def test_sound_models_raise_no_alarm(function, data):
    bd.model(function)(data)


def test_one_asymmetric_cell_of_a_large_covariance_is_found():
    @bd.model
    def field(covariance):
        bd.sample("f", dist.MultivariateNormal(0, covariance))

    scales = np.logspace(-4, 4, 150)
    covariance = (0.5 + np.eye(150) / 2) * scales * scales[:, None]
    field(covariance)
    covariance[3, 140] *= 1.01
    with pytest.raises(bd.ModelError, match="symmetric positive definite"):
        field(covariance)


def test_draws_in_the_place_of_a_model_are_refused_with_the_call_to_make():
    draws = bd.simulate(bd.model(lambda: bd.sample("p", dist.Normal()))(), draws=2)
    with pytest.raises(bd.ModelError, match=r"holds only draws\. Pass the model first"):
        bd.fit(draws)
