"""Whole kinds of bad input, in many spellings, beside the sound models that look like them."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest

import bayesdsl as bd
from bayesdsl import dist

Y = np.array([0.5, 1.0, 2.0])
HERE = "test_inputs.py:"


def unknown(name="a", shape=3):
    return bd.sample(name, dist.Normal(), shape=shape)


def label(low=0, high=2, **options):
    return bd.sample("z", dist.DiscreteUniform(low, high), **options)


def seen(mean, y=Y, **options):
    bd.observe("y", dist.Normal(mean, 1), y, **options)


def refusal(function, *data):
    with pytest.raises(bd.ModelError) as caught:
        bd.model(function)(*data)
    return str(caught.value)


USES = {
    "two axes": lambda a, g: jnp.outer(a, a)[g, np.arange(3)],
    "a column of labels": lambda a, g: jnp.outer(a, a)[g[:, None], np.arange(3)].sum(1),
    "take": jnp.take,
    "take_along_axis": lambda a, g: jnp.take_along_axis(jnp.outer(a, a), g[:, None], 1)[:, 0],
    "add": lambda a, g: jnp.zeros(3).at[g].add(a),
    "segment_sum": lambda a, g: jax.ops.segment_sum(a, g, 3),
    "one_hot": lambda a, g: jax.nn.one_hot(g, 3) @ a,
    "a table of constants": lambda a, g: jnp.array([1.0, 2, 3])[g] * a,
    "counts of constants": lambda a, g: jax.ops.segment_sum(jnp.ones(3), g, 3) * a,
    "vmap": lambda a, g: jax.vmap(lambda i: a[i])(g),
    "scan": lambda a, g: jax.lax.scan(lambda carry, i: (carry, a[i]), 0.0, g)[1],
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(("labels", "words"), [([1, 2, 3], "3 of 'g', in row 2"), ([0, -1, 2], "-1 of 'g', in row 1")])
def test_labels_out_of_range(use, labels, words):
    message = refusal(lambda g: seen(USES[use](unknown(), g)), labels)
    assert words in message
    assert HERE in message


def test_a_label_that_jax_arithmetic_makes_negative():
    assert "-1 of 'g', in row 1" in refusal(lambda g: seen(unknown()[jnp.asarray(g) - 1]), [1, 0, 2])


@pytest.mark.parametrize("use", [lambda a, g: np.eye(3)[g] @ a, lambda a, g: jnp.stack([a[i] for i in g])])
def test_a_negative_label_that_python_would_wrap(use):
    assert "-1 of 'g', in row 1" in refusal(lambda g: seen(use(unknown(), g)), [0, -1, 2])


@pytest.mark.parametrize(
    "mean",
    [
        lambda a: a[label() + 1],
        lambda a: a[label() - 1],
        lambda a: a[2 * label()],
        lambda a: a[label() + bd.sample("w", dist.Bernoulli(0.5))],
        lambda a: a[label(1, 3, shape=2)[np.array([0, 1, 1])]],
        lambda a: a[jnp.floor(bd.sample("z", dist.Uniform(0, 4))).astype(int)],
        lambda a: jax.nn.one_hot(label(1, 3), 3) @ a,
        lambda a: jax.ops.segment_sum(a, label(1, 3, shape=3), 3),
    ],
)
def test_latent_labels_out_of_range(mean):
    assert "'z' gives labels" in refusal(lambda: seen(mean(unknown())))


@pytest.mark.parametrize(
    "body",
    [
        lambda x, y: bd.factor("f", dist.Normal(unknown(shape=()) * x, 1).log_prob(y).sum()),
        lambda x, y: numpyro.factor("f", -((y - unknown(shape=()) * x) ** 2)),
        lambda x, y: seen(unknown(shape=()), y - x),
    ],
)
def test_a_column_that_makes_a_square(body):
    assert "3 x 3 terms" in refusal(body, Y + 1, Y[:, None])


def test_a_gap_that_a_comparison_swallows_beside_a_mask():
    message = refusal(lambda x: seen(unknown() * (x > 1), where=[False, True, True]), [1, np.nan, 2])
    assert "'x' is NaN or missing in row 1" in message


@pytest.mark.parametrize(
    ("body", "data"),
    [
        (lambda g: seen(unknown()[jnp.asarray(g) % 3]), [-1, 0, 1]),
        (lambda g: seen(unknown()[g + 1]), [-1, 0, 1]),
        (lambda g: seen(unknown()[jnp.where(g < 0, jnp.asarray(g) + 3, g)]), [-1, 0, 1]),
        (lambda g: seen(unknown()[jnp.arange(3) - 1] * g), [0, 1, 2]),
        (lambda g: seen(unknown()[g], where=g >= 0), [0, -1, 2]),
        (lambda g: seen(unknown(shape=int(jnp.max(g)) + 1)[g]), [0, 1, 2]),
        (lambda g: seen(jnp.take(unknown(), g, mode="clip")), [0, 1, 7]),
        (lambda g: seen(jax.nn.one_hot(g - 1, 2) @ unknown(shape=2)), [0, 1, 2]),
        (lambda g: seen(jax.nn.one_hot(g, 2) @ unknown(shape=2)), [0, 1, 2]),
        (lambda x: seen(jnp.interp(x, Y, unknown())), [-4.0, 1, 7]),
        (lambda x: seen(x * unknown()[(3 * bd.sample("u", dist.Uniform())).astype(int)]), Y),
        (lambda x: seen(unknown() * (x > 1), where=[True, False, True]), [1, np.nan, 2]),
        (lambda x: seen(unknown() * x / np.nanmax(x), where=~np.isnan(x) & (Y > 0.7)), [1, np.nan, 2]),
        (lambda x: bd.factor("pairs", -((x[:, None] - unknown()) ** 2).sum()), Y),
        (lambda x: seen(x @ unknown(shape=1)), Y[:, None]),
    ],
)
def test_sound_lookalikes_are_bound(body, data):
    assert bd.model(body)(data).statements.sites
