"""A label out of range may stand where nothing reads it. The same code without its guard is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
import pytest
from jax import lax
from numpyro.contrib.control_flow import scan
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist

A, X, Y = np.array([0.3, -1.1, 0.7, 2.0]), np.array([1.5, -0.5, 4.0, 2.5]), np.array([0.5, 1.0, 2.0, -1.0])
T, LAG, LEAD = np.arange(4), np.append(0, A[:-1]), np.append(A[1:], 0)


def bound(mean, t=T, x=X):
    def model(t, x, y):
        bd.observe("y", dist.Normal(mean(bd.sample("a", dist.Normal(), shape=4), t, x), 1), y)

    return bd.model(model)(t, x, Y)


def assert_density(m, mean, **others):
    with jax.enable_x64():
        found = bd.log_density(m)({"a": A, **others})
    assert found == pytest.approx(stats.norm.logpdf(A).sum() + stats.norm.logpdf(Y, mean).sum(), rel=1e-12)


def over(rows, function):
    return lax.scan(lambda carry, row: (carry, function(row)), 0.0, rows)[1]


def summed(rows, function):
    return lax.scan(lambda total, row: (total + function(row),) * 2, 0.0, rows)[1]


def once(function):
    return lax.while_loop(lambda state: state[0], lambda _: (False, function()), (True, jnp.zeros(4)))[1]


def counted(function):
    return lax.fori_loop(0, 4, lambda i, out: out.at[i].set(function(i)), jnp.zeros(4))


# Each takes `ok`, which is its guard, or a guard on the wrong row.
LAGS = {
    "where": (lambda a, t, x, ok: jnp.where(ok(t), a[t - 1], 0), LAG),
    "product": (lambda a, t, x, ok: a[t - 1] * ok(t), LAG),
    "product with an unknown": (lambda a, t, x, ok: ok(t) * a * a[t - 1], A * LAG),
    "through a function": (lambda a, t, x, ok: jnp.where(ok(t), jnp.arcsinh(jnp.sinh(a[t - 1])), 0), LAG),
    "guard in JAX": (lambda a, t, x, ok: jnp.where(ok(jnp.asarray(t)), jnp.take(a, t - 1), 0), LAG),
    "asarray": (lambda a, t, x, ok: jnp.where(ok(t), a[np.asarray(t) - 1], 0), LAG),
    "np.where": (lambda a, t, x, ok: jnp.where(ok(t), a[np.where(t > 0, t - 1, -1)], 0), LAG),
    "lead": (lambda a, t, x, ok: jnp.where(ok(3 - t), a[t + 1], 0), LEAD),
    "set afterwards": (lambda a, t, x, ok: a[t - 1].at[np.flatnonzero(~ok(t))].set(0), LAG),
    "of data": (lambda a, t, x, ok: jnp.where(ok(t), a * x[t - 1], 0), A * np.append(0, X[:-1])),
    "of data in NumPy": (lambda a, t, x, ok: a * np.where(ok(t), x[t - 1] > 0, 0), A * [0, 1, 0, 1]),
    "lead of data": (lambda a, t, x, ok: a * x[t + 1] * ok(3 - t), A * np.append(X[1:], 0)),
    "of data by plain labels": (lambda a, t, x, ok: a * x[np.asarray(t) - 1] * ok(t), A * np.append(0, X[:-1])),
    "of a plain table": (lambda a, t, x, ok: (np.eye(4)[t - 1] * ok(t)[:, None]) @ a, LAG),
    "of labels": (lambda a, t, x, ok: jnp.where(ok(t), a[jnp.asarray(t)[t - 1]], 0), LAG),
    "vmap": (lambda a, t, x, ok: jax.vmap(lambda i: jnp.where(ok(i), a[i - 1], 0))(t), LAG),
    "scan": (lambda a, t, x, ok: over(t, lambda i: jnp.where(ok(i), a[i - 1], 0)), LAG),
    "after a scan": (lambda a, t, x, ok: over(t, lambda i: a[i - 1]) * ok(t), LAG),
    "carry": (lambda a, t, x, ok: summed(t, lambda i: jnp.where(ok(i), a[i - 1], 0)), LAG.cumsum()),
    "cond": (lambda a, t, x, ok: over(t, lambda i: lax.cond(ok(i), lambda: a[i - 1], lambda: 0.0)), LAG),
    "while": (lambda a, t, x, ok: once(lambda: ok(t) * a[t - 1]), LAG),
    "counter": (lambda a, t, x, ok: counted(lambda i: jnp.where(ok(i), a[t[i] - 1], 0)), LAG),
    "lead by a counter": (lambda a, t, x, ok: counted(lambda i: jnp.where(ok(3 - i), a[i + 1], 0)), LEAD),
    "adding zero": (lambda a, t, x, ok: jnp.zeros(4).at[t + 1].add(jnp.where(ok(3 - t), a, 0)), LAG),
    "needs a value": (lambda a, t, x, ok: jnp.where(ok(t), a[: int(jnp.max(t)) + 1][t - 1], 0), LAG),
}


@pytest.mark.parametrize("name", LAGS)
def test_a_guarded_lag_binds(name):
    mean, wanted = LAGS[name]
    assert_density(bound(lambda a, t, x: mean(a, t, x, lambda t: t > 0)), wanted)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAGS)
def test_a_guard_on_the_wrong_row_is_refused(name):
    with pytest.raises(bd.ModelError, match=r"The label (-1|4) of .* row [03].*test_guarded_labels.py"):
        bound(lambda a, t, x: LAGS[name][0](a, t, x, lambda t: t != 1))


@pytest.mark.parametrize(
    ("mean", "wanted"),
    [
        (lambda a, t, x: jnp.zeros(4).at[t + 1].add(a, mode="drop"), LAG),
        (lambda a, t, x: jnp.zeros(4).at[t + 1].set(a, mode="drop"), LAG),
        (lambda a, t, x: jax.ops.segment_sum(a, t - 1, 4, mode="drop"), LEAD),
        (lambda a, t, x: over(t, lambda i: jnp.zeros(4).at[i + 1].add(a[i], mode="drop")).sum(0), LAG),
        (lambda a, t, x: over(t, lambda i: a.at[i + 1].get(mode="clip")), np.append(A[1:], A[-1])),
        (lambda a, t, x: a.at[t + 1].get(mode="fill", fill_value=0), LEAD),
        (lambda a, t, x: jnp.zeros(5).at[t - 1].add(a)[:-1], LEAD),
        (lambda a, t, x: a[np.arange(t.max() + 1) - 1], np.roll(A, 1)),
        (lambda a, t, x: a[t + 1] * (t < 3) + a[jnp.arange(4) - 1], LEAD + np.roll(A, 1)),
        (lambda a, t, x: a * x[np.arange(4) - 1], A * np.roll(X, 1)),
        (lambda a, t, x: counted(lambda i: a[i - 1]), np.roll(A, 1)),
        (lambda a, t, x: lax.fori_loop(0, 4, lambda i, out: out.at[i + 1].set(a[i]), jnp.zeros(4)), LAG),
    ],
)
def test_what_the_code_asks_for_binds(mean, wanted):
    assert_density(bound(mean), wanted)


@pytest.mark.parametrize(
    "mean",
    [
        lambda a, t, x: jnp.zeros(4).at[t + 1].add(a) + jnp.zeros(4).at[t].add(a, mode="drop"),
        lambda a, t, x: jnp.zeros(4).at[t - 1].add(a, mode="drop"),  # JAX wraps -1, and does not drop it
        lambda a, t, x: a.at[t - 1].get(mode="fill", fill_value=0),
        lambda a, t, x: jax.ops.segment_max(a, t + 1, 4).clip(0),
        lambda a, t, x: jnp.where(a[0] > 50, a[t - 1], 0),
        lambda a, t, x: lax.cond(a[0] > 50, lambda: a[t + 1], lambda: a),
        lambda a, t, x: jnp.where(t > 0, a[t - 1].cumsum(), 0),
        lambda a, t, x: jnp.where(t > 0, summed(t, lambda i: a[i - 1]), 0),
        lambda a, t, x: jnp.where(t > 0, a * (x[t - 1] - x[t - 1].mean()), 0),
        lambda a, t, x: jnp.where(t > 0, bd.deterministic("lag", a[t - 1]), 0),
    ],
)
def test_a_label_that_gets_past_its_guard_is_refused(mean):
    with pytest.raises(bd.ModelError, match=r"The label (-1|4) of 't'"):
        bound(mean)


def test_a_lag_within_subjects_binds():
    frame = pd.DataFrame({"previous": [-1, 0, -1, 2], "x": X, "y": Y})

    @bd.model
    def panel(frame):
        a, previous = bd.sample("a", dist.Normal(), shape=4), frame["previous"].values
        mean = a + jnp.where(previous != -1, a[previous] * frame["x"].values[previous], 0)
        bd.observe("y", dist.Normal(mean, 1), frame["y"])

    assert_density(panel(frame), A + np.array([0, A[0] * X[0], 0, A[2] * X[2]]))


def with_label(mean, law=None):
    return bound(lambda a, t, x: mean(a, bd.sample("z", law or dist.DiscreteUniform(0, 4), shape=4)))


def test_an_unknown_label_may_be_guarded():
    m, z = with_label(lambda a, z: jnp.where(z > 0, a[z - 1], 0)), np.array([0, 4, 1, 0])
    assert_density(bd.fix(m, z=z), [0, A[3], A[0], 0])
    m = with_label(lambda a, z: jnp.where(z < 4, a[z], 0), dist.Poisson(2.0))
    assert_density(bd.fix(m, z=z), [A[0], 0, A[1], A[0]])


@pytest.mark.parametrize(
    ("mean", "law"),
    [
        (lambda a, z: jnp.where(z != 1, a[z - 1], 0), None),
        (lambda a, z: jnp.where(z[::-1] > 0, a[z - 1], 0), None),
        (lambda a, z: jnp.where(z <= 4, a[z], 0), dist.Poisson(2.0)),
        (lambda a, z: over(z, lambda k: a[k]), None),
        (lambda a, z: a[z.sum()], dist.Bernoulli(0.5)),
        (lambda a, z: a[z * z], dist.DiscreteUniform(0, 2)),
        (lambda a, z: a[jnp.where(z > 2, z, 0)], None),
    ],
)
def test_an_unknown_label_with_a_faulty_guard_is_refused(mean, law):
    with pytest.raises(bd.ModelError, match="'z' gives labels"):
        with_label(mean, law)


@pytest.mark.parametrize(
    ("mean", "law"),
    [
        (lambda a, z: a[z % 4], None),
        (lambda a, z: lax.cond(z[0] < 4, lambda: a[z[0]], lambda: 0.0), None),
        (lambda a, z: a[z * (z - 1) // 4], None),
        (lambda a, z: a[z * z], dist.Categorical(np.array([0.5, 0.5, 0]))),
        (lambda a, z: a[jnp.argsort(z)], None),
    ],
)
def test_unknown_labels_that_stay_in_range_bind(mean, law):
    assert "z" in with_label(mean, law).statements.sites


@pytest.mark.parametrize(
    "use",
    [
        lambda x, g, size: jnp.log(x**2)[g],
        lambda x, g, size: jax.nn.softplus(jax.ops.segment_sum(x, g, size)),
        lambda x, g, size: jax.nn.relu(x)[jnp.asarray(g) - 2],
    ],
)
def test_constants_are_checked_where_python_needs_a_value_from_jax(use):
    with pytest.raises(bd.ModelError, match=r"The label (-1|4) of 't'"):
        bound(lambda a, t, x: a * use(x, t, int(jnp.asarray(t).max())), T + 1)


def chain(y, states=2, first=0, scale=1.0, family=dist.Normal, lag=0):
    table = bd.sample("table", dist.Dirichlet(np.ones(states)), shape=2)
    level = bd.sample("level", dist.LogNormal(), shape=3)

    def step(previous, _):
        state = numpyro.sample("state", dist.Categorical(table[previous]))
        numpyro.sample("y", family(level[state - lag], scale))
        return state, None

    with numpyro.handlers.condition(data={"y": y}):
        scan(step, first, None, length=len(y))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"states": 3}, "'state' gives labels from 0 to 2 for an array of 2"),
        ({"first": 2}, "'state' gives labels from 0 to 2 for an array of 2"),
        ({"lag": 1}, "'state' gives labels from -1 to 0"),
        ({"family": dist.Gamma}, "outside the support of Gamma in row 3"),
        ({"scale": -1.0}, "scale of Normal must be"),
        ({"y": [1.0, np.nan, 2.0]}, "'y' is NaN in row 1"),
        ({"y": [1.0, np.inf, 2.0]}, "row 1"),
    ],
)
def test_a_scan_gets_the_same_checks(change, words):
    with pytest.raises(bd.ModelError, match=words):
        bd.model(chain)(**{"y": Y} | change)


def test_the_data_of_a_scan_are_known():
    np.testing.assert_array_equal(bd.model(chain)(Y).statements.observed["y"].value, Y)


GAPPY = np.array([1.5, np.nan, -4.0, 2.5])


@pytest.mark.parametrize(
    "above",
    [
        lambda x: np.nan_to_num(x) > 1,
        lambda x: np.where(np.isnan(x), False, x > 1),
        lambda x: np.isfinite(x) & (x > 1),
        lambda x: np.fmax(x, 0) > 1,
        lambda x: jnp.nan_to_num(x) > 1,
        lambda x: ~jnp.isnan(x) & (x > 1),
    ],
)
def test_a_body_that_tests_for_nan_binds(above):
    assert_density(bound(lambda a, t, x: a * above(x), x=GAPPY), A * [1, 0, 0, 1])


def test_padding_that_acts_as_an_extreme_number_binds():
    @bd.model
    def padded(cuts, y):
        cuts, a = np.asarray(cuts), bd.sample("a", dist.Normal(), shape=4)
        chance = jnp.where(np.isnan(cuts), 0, jax.nn.sigmoid(a - np.nan_to_num(cuts)))
        bd.observe("y", dist.Normal(chance, 1), y)
        bd.observe("none", dist.Normal(a[:2], 1), [0.0, 0.0], where=[False, False])

    assert_density(padded(GAPPY, Y), np.nan_to_num(1 / (1 + np.exp(GAPPY - A))))


@pytest.mark.parametrize(
    "mean",
    [
        lambda a, t, x: a * (np.asarray(x) > 1),
        lambda a, t, x: a * np.where(x > 1, x, 0),
        lambda a, t, x: jnp.where(x > 1, a * x, 0),
        lambda a, t, x: a * (x > 1) * ~np.isnan(1.0 * t),
        lambda a, t, x: over((a, x), lambda row: row[0] * (row[1] > 1)),
        lambda a, t, x: jax.jit(lambda *rows: over(rows, lambda row: row[0] * (row[1] > 1)))(a, x),
        lambda a, t, x: lax.map(lambda row: row[0] * (row[1] > 1), (a, x)),
    ],
)
def test_nan_that_is_taken_for_a_number_is_refused(mean):
    with pytest.raises(bd.ModelError, match="'x' is NaN or missing in row 1"):
        bound(mean, x=GAPPY)
