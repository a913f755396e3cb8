"""Data of any usual kind give the model that clean 64-bit NumPy gives."""

import collections
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
import pytest
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist

X, COUNTS, FLAGS = [0.5, 1.5, 2.25], [200, 0, 255], [True, False, True]


@bd.model
def regression(x, counts, flags):
    b = bd.sample("b", dist.Normal(0, 1))
    bd.observe("counts", dist.Binomial(counts + counts + 1, logits=b * x + flags), counts)


def density_at(m, **values):
    with jax.enable_x64():
        return float(bd.log_density(m)(values))


KINDS = {
    "list": lambda values, dtype: list(values),
    "tuple": lambda values, dtype: tuple(values),
    "narrow NumPy": lambda values, dtype: np.array(values, dtype),
    "JAX": lambda values, dtype: jnp.array(values, dtype),
    "masked": lambda values, dtype: np.ma.array(values, dtype),
    "pandas": lambda values, dtype: pd.Series(values, [7, 8, 9], dtype),
    "nullable": lambda values, dtype: pd.Series(values, dtype=dtype).convert_dtypes(),
    "categorical": lambda values, dtype: pd.Series(values, dtype="category"),
    "object": lambda values, dtype: pd.Series(values, dtype=object),
    "polars": lambda values, dtype: pytest.importorskip("polars").Series(np.array(values, dtype)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_container_gives_the_same_model(kind):
    make = KINDS[kind]
    m = regression(make(X, np.float32), make(COUNTS, np.uint8), make(FLAGS, bool))
    assert m.fingerprint == regression(*map(np.array, (X, COUNTS, FLAGS))).fingerprint


def test_int32_counts_keep_their_digits():
    @bd.model
    def m(n, k):
        bd.observe("k", dist.Binomial(n, bd.sample("p", dist.Uniform())), k)

    got = density_at(m(np.int32([10**8]), np.int32([3 * 10**7])), p=0.3)
    assert got == pytest.approx(stats.binom.logpmf(3 * 10**7, 10**8, 0.3), abs=1e-5)


def test_rounded_jax_data_warn_at_the_users_line():
    with pytest.warns(UserWarning, match="'x' is a float32 JAX array") as caught:
        regression(jnp.array([0.1, 0.2, 0.3]), COUNTS, FLAGS)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_frame_is_a_matrix_and_has_columns(library):
    frame = pytest.importorskip(library).DataFrame

    @bd.model
    def m(table):
        b = bd.sample("b", dist.Flat(), shape=2)
        bd.factor("f", (table @ b + table[["g", "x"]].values @ b).sum() + b[table["g"]].sum())

    assert density_at(m(frame({"x": X, "g": [0, 1, 1]})), b=np.array([1.0, 10.0])) == pytest.approx(24.25 + 44.5 + 21)


def test_containers_of_arrays_are_copied():
    Pair = collections.namedtuple("Pair", "x size")

    @bd.model
    def m(pair, table, shape):
        b = bd.sample("b", dist.Normal(0, 1), shape=shape)
        bd.deterministic("d", pair.x * pair.size + table["x"] + jnp.zeros(shape) + jnp.ones((1, *shape)).sum(0))
        bd.deterministic("e", b.reshape(shape))

    x = np.array(X)
    bound = m(Pair(x, 2), {"x": x}, (3,))
    x[:] = 0
    np.testing.assert_array_equal(bd.simulate(bound, draws=1)["d"][0, 0], 3 * np.array(X) + 1)


def test_later_changes_do_not_reach_a_bound_model():
    centre, y = np.zeros(2), np.array([1.0, 2.0])

    @bd.model
    def m(y):
        bd.observe("y", dist.Normal(centre + bd.sample("a", dist.Flat()), 1), y)

    first = m(y)
    centre += 1
    y += 5
    assert density_at(first, a=0.0) == pytest.approx(stats.norm.logpdf([1, 2]).sum())
    assert density_at(m(y), a=0.0) == pytest.approx(stats.norm.logpdf([5, 6]).sum())
    assert abs(bd.simulate(first, given={"a": 0.0}, seed=0)["y"].mean()) < 0.1


def test_a_body_that_gives_another_model_each_time_is_not_run_again():
    rng = np.random.default_rng(0)
    m = bd.model(lambda: bd.sample("a", dist.Normal(rng.normal(), 1)))()
    with pytest.raises(bd.ModelError, match="changed since"):
        bd.simulate(m)


def test_binding_in_threads_leaves_global_settings_alone():
    def settings():
        return jax.config.jax_enable_x64, numpyro.distributions.distribution._VALIDATION_ENABLED

    def bind(k):
        return regression(np.add(X, k), COUNTS, FLAGS).fingerprint

    before = settings()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(bind, range(8))) == [bind(k) for k in range(8)]
    assert settings() == before


IDIOMS = {
    "at": lambda x, g, flag, b, k: x.at[0].set(b[0]),
    "index by an unknown": lambda x, g, flag, b, k: x[k] + g[k],
    "take": lambda x, g, flag, b, k: x.take(k) + jnp.take(b, g),
    "scan": lambda x, g, flag, b, k: jax.lax.scan(lambda c, row: (c * b[0] + row, c), 0.0, x)[1],
    "loop": lambda x, g, flag, b, k: jax.lax.fori_loop(0, 3, lambda i, c: c + x[i] * b[0], 0.0),
    "vmap": lambda x, g, flag, b, k: jax.vmap(lambda row, label: row * b[label])(x, g),
    "size from data": lambda x, g, flag, b, k: jnp.ones(g.max() + 1) @ b + jnp.ones(int(jnp.max(g)) + 1) @ b,
    "booleans": lambda x, g, flag, b, k: (1 - flag) * b[0] + ~flag * b[1] + x[flag].sum() + b[g][flag].sum(),
    "centring": lambda x, g, flag, b, k: (x - x.mean()) / x.std() * b[0],
    "segments": lambda x, g, flag, b, k: jax.ops.segment_sum(x * b[g], g, 2),
    "in place": lambda x, g, flag, b, k: shifted(x, b),
    "methods": lambda x, g, flag, b, k: x.dot(b[g]) + x.clip(b[0]) + x[-1] + x.astype(jnp.float32),
    "lag": lambda x, g, flag, b, k: x[np.arange(3) - 1] * b[0],
    "rows": lambda x, g, flag, b, k: sum(row * b[label] for row, label in zip(x, g, strict=True)),
}


def shifted(x, b):
    x -= 1
    x += b[0]
    return x


@pytest.mark.parametrize("idiom", IDIOMS)
def test_jax_idioms_work_on_arguments(idiom):
    data, b = (X, [0, 1, 1], FLAGS), np.array([0.75, -1.5])

    @bd.model
    def m(*arrays):
        unknowns = bd.sample("b", dist.Flat(), shape=2), bd.sample("k", dist.DiscreteUniform(0, 1))
        bd.factor("f", IDIOMS[idiom](*arrays, *unknowns))

    expected = IDIOMS[idiom](*map(jnp.array, (*data, b, 1))).sum() - np.log(2)
    assert density_at(m(*data), b=b, k=1) == pytest.approx(float(expected), abs=1e-5)
