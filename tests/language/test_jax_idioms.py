"""Code that was written for 32 bits, and code that calls back into Python."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from checks import assert_mean, assert_moments, grid_moments
from jax import lax
from jax.lax import scan as imported_scan
from numpyro.contrib.control_flow import cond, scan
from scipy import special, stats

import bayesdsl as bd
from bayesdsl import dist

Y = np.array([0.5, 1.0, 2.0])
ZERO = np.float32(0)
OUTER = jnp.zeros(())


def bound(mean):
    return bd.model(lambda y: bd.observe("y", dist.Normal(mean(bd.sample("a", dist.Normal())), 1), y))(Y)


def log_joint(a, mean):
    return stats.norm.logpdf(a) + stats.norm.logpdf(Y, np.asarray(mean)[..., None]).sum(-1)


THRICE = {
    "scan": lambda a: lax.scan(lambda total, _: (total + a, None), jnp.zeros((), jnp.float32), length=3)[0],
    "imported": lambda a: imported_scan(lambda total, _: (total + a, None), ZERO, length=3)[0],
    "outer": lambda a: lax.scan(lambda total, _: (total + a, None), OUTER, length=3)[0],
    "integers": lambda a: a * lax.scan(lambda n, k: (n + k, None), np.int32(0), np.arange(3))[0],
    "fori_loop": lambda a: lax.fori_loop(0, 3, lambda _, total: total + a, ZERO),
    "while_loop": lambda a: lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] + a), (np.int32(0), ZERO))[1],
    "cond": lambda a: lax.cond(a > -9, lambda: 3 * a, lambda: ZERO),
    "switch": lambda a: lax.switch((a > -9).astype(np.int32), [lambda _: ZERO, lambda x: 3 * x], a),
    "select": lambda a: lax.select(a > -9, 3 * a, ZERO),
    "update": lambda a: 3 * lax.dynamic_update_slice(jnp.zeros(2, "float32"), a[None], (1,))[1],
    "numpyro's cond": lambda a: cond(a > -9, lambda x: 3 * x, lambda _: ZERO, a),
    "jit": jax.jit(lambda a: lax.fori_loop(0, 3, lambda _, total: total + a, ZERO)),
}


@pytest.mark.parametrize("name", THRICE)
def test_32_bits_are_promoted_and_nothing_is_rounded(name):
    m = bound(THRICE[name])
    assert bd.log_density(m)({"a": 0.1}) == pytest.approx(log_joint(0.1, 0.3), rel=1e-5)
    with jax.enable_x64():
        assert bd.log_density(m)({"a": 0.1}) == pytest.approx(log_joint(0.1, 0.3), rel=1e-14)


def test_jax_is_left_as_it_was():
    with pytest.raises(bd.ModelError, match="carry"):
        bound(lambda a: lax.scan(lambda n, _: (n + a, None), jnp.zeros(2)[:0].sum(dtype=np.int32), length=3)[0])
    with jax.enable_x64(), pytest.raises(TypeError, match="carry"):
        THRICE["imported"](np.float64(1))
    assert lax.scan is imported_scan


@pytest.mark.slow
def test_a_hidden_markov_chain_from_an_int32_state():
    table, y = np.array([[0.8, 0.2], [0.3, 0.7]]), np.array([0.2, 1.9, 1.1])

    @bd.model
    def chain(y):
        def step(previous, row):
            state = numpyro.sample("state", dist.Categorical(jnp.asarray(table)[previous]))
            numpyro.sample("y", dist.Normal(2.0 * state, 1), obs=row)
            return state, None

        scan(step, jnp.zeros((), jnp.int32), y)

    paths = np.indices((2, 2, 2)).reshape(3, -1).T
    weights = (table[np.c_[np.zeros(8, int), paths[:, :-1]], paths] * stats.norm.pdf(y, 2 * paths)).prod(1)
    assert_mean(bd.fit(chain(y), seed=0)["state"], weights @ paths / weights.sum())


def in_scipy(function, x, dtype=float):
    return jax.pure_callback(lambda value: function(np.asarray(value)), jax.ShapeDtypeStruct((), dtype), x)


@jax.custom_jvp
def bessel(x):
    return jax.pure_callback(special.j1, jax.ShapeDtypeStruct(x.shape, x.dtype), x, vmap_method="expand_dims")


@bessel.defjvp
def _(primals, tangents):
    (x,), like = primals, jax.ShapeDtypeStruct(primals[0].shape, primals[0].dtype)
    return bessel(x), tangents[0] * jax.pure_callback(lambda x: special.jvp(1, x), like, x, vmap_method="expand_dims")


CALLBACKS = {
    "plain": lambda a: in_scipy(special.j1, a),
    "declared in 32 bits": lambda a: in_scipy(special.j1, a, np.float32),
    "in a loop": lambda a: lax.scan(lambda _, x: (in_scipy(special.j1, x), None), 0.0, a[None])[0],
    "with a derivative": bessel,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLBACKS)
def test_a_callback_is_fitted(name):
    fit = bd.fit(bound(CALLBACKS[name]), seed=0, chains=2, ess=400)
    assert_moments(fit["a"], *grid_moments(lambda a: log_joint(a, special.j1(a)), np.linspace(-8, 8, 4001)))


@pytest.mark.slow
def test_a_callback_keeps_all_digits_in_every_verb():
    def mean(a):
        return bd.deterministic("mean", in_scipy(lambda x: x - 1e9, a + 1e9))

    m = bound(mean)
    fit = bd.fit(m, seed=0, chains=2, ess=400)
    np.testing.assert_allclose(fit["mean"], fit["a"], atol=1e-6)
    terms = bd.log_likelihood(m, fit).log_likelihood["y"]
    np.testing.assert_allclose(terms, stats.norm.logpdf(Y, fit["a"].values[..., None]), atol=1e-5)
    draws = bd.simulate(m, draws=20, seed=0)
    np.testing.assert_allclose(draws["mean"], draws["a"], atol=1e-6)
