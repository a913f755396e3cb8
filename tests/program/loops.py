"""Models that are written in loops, each with the sites that it has once they are rolled."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import bayesdsl as bd
from bayesdsl import dist

TURNS = 6
_rng = np.random.default_rng(0)
Y, X = _rng.normal(size=(2, TURNS, 4))
SIZES = [3, 1, 4, 2, 4, 3]
COUNTS = np.array([[0, 0, 0, 0], [1, 1, 1, 1], *_rng.poisson(2, (TURNS - 2, 4))])
DUMMIES = np.array([[0, 0], [1, 0], [0, 1], [1, 1], [2, 0], [0.5, 3]])
LOOPS: dict[str, tuple[Callable[[], None], set[str]]] = {}


def loop(*sites):
    return lambda body: LOOPS.setdefault(body.__name__, (body, set(sites)))[0]


def scale(name="s"):
    return bd.sample(name, dist.HalfNormal(1))


@loop("mu", "s", "t0...t5")
def one_site_a_group():
    law = dist.Normal(bd.sample("mu", dist.Normal(0, 5)), scale())
    for k in range(TURNS):
        bd.observe(f"y{k}", dist.Normal(bd.sample(f"t{k}", law), 1), Y[k])


@loop("s", "a0...a5", "b0...b5")
def lines_of_unequal_lengths():
    s = scale()
    for k, n in enumerate(SIZES):
        a = bd.sample(f"a{k}", dist.Normal(k, 1 + k))
        b = bd.sample(f"b{k}", dist.Normal(0, 1))
        bd.observe(f"y{k}", dist.Normal(a + b * X[k, :n], s), Y[k, :n])


@loop("mu", "s", "z0...z5")
def not_centred():
    mu, s = bd.sample("mu", dist.Normal(0, 5)), scale()
    for k, n in enumerate(SIZES):
        effect = bd.deterministic(f"t{k}", mu + s * bd.sample(f"z{k}", dist.Normal(0, 1)))
        bd.observe(f"y{k}", dist.Poisson(jnp.exp(effect + X[k, :n])), COUNTS[k, :n])


@loop("mu", "b0...b5")
def small_vectors():
    mu = bd.sample("mu", dist.Normal(0, 5), shape=2)
    for k, n in enumerate(SIZES):
        b = bd.sample(f"b{k}", dist.Normal(mu, 1))
        bd.observe(f"y{k}", dist.Normal(np.c_[np.ones(n), X[k, :n]] @ b, 1), Y[k, :n])


@loop("mu", "b0...b5")
def correlated_vectors():
    mu = bd.sample("mu", dist.Normal(0, 5), shape=2)
    for k in range(TURNS):
        b = bd.sample(f"b{k}", dist.MultivariateNormal(mu, np.array([[1, 0.5], [0.5, 1]])))
        bd.observe(f"y{k}", dist.Normal(b[0] + b[1] * X[k], 1), Y[k])


@loop("s", "u0...u5")
def sites_of_unequal_lengths():
    s = scale()
    for k, n in enumerate(SIZES):
        u = bd.sample(f"u{k}", dist.Normal(0, s), shape=n)
        bd.observe(f"y{k}", dist.Poisson(jax.nn.softplus(u - u.mean())), COUNTS[k, :n])


@loop("a", "b", "c")
def rows_with_dummies():
    a, b, c = bd.sample("a", dist.Normal(0, 1)), bd.sample("b", dist.Normal(0, 1)), bd.sample("c", dist.Normal(0, 1))
    for k, (u, v) in enumerate(DUMMIES):
        chance = bd.deterministic(f"p{k}", jax.nn.sigmoid(a + b * u - c * v))
        bd.observe(f"y{k}", dist.Bernoulli(chance), k % 2)


@loop("s", "t0...t5")
def stacked():
    s = scale()
    effects = jnp.stack([bd.sample(f"t{k}", dist.Normal(0, s)) for k in range(TURNS)])
    bd.observe("y", dist.Normal(effects[np.arange(24) % TURNS], 1), Y.ravel())


@loop("t0...t5")
def written_into_an_array():
    effects = jnp.zeros(TURNS + 1)
    for k in range(TURNS):
        effects = effects.at[k + 1].set(2 * bd.sample(f"t{k}", dist.Normal(0, 1)))
    bd.observe("y", dist.Normal(effects[np.arange(24) % (TURNS + 1)], 1), Y.ravel())


@loop("a", "s", "b0...b5")
def summed_into_a_predictor():
    mean = bd.sample("a", dist.Normal(0, 5))
    for k in range(TURNS):
        mean = mean + bd.sample(f"b{k}", dist.Normal(0, 1)) * X[k]
    bd.observe("y", dist.Normal(mean, scale()), Y[0])


@loop("r0", "r1...r5")
def rates():
    for k, n in enumerate(SIZES):
        bd.observe(f"y{k}", dist.Poisson(k * bd.sample(f"r{k}", dist.Gamma(1 + k, 1))), COUNTS[k, :n])


@loop("a", "p0...p5")
def chances():
    a = bd.sample("a", dist.Gamma(2, 1))
    for k in range(TURNS):
        bd.observe(f"y{k}", dist.Binomial(5 + k, bd.sample(f"p{k}", dist.Beta(a, 2))), k)


@loop("w0...w5")
def simplexes():
    for k in range(TURNS):
        bd.observe(f"y{k}", dist.Categorical(bd.sample(f"w{k}", dist.Dirichlet(np.ones(3)))), COUNTS[k] % 3)


@loop("w", "mu", "z0...z5")
def labels():
    w, mu = bd.sample("w", dist.Dirichlet(np.ones(2))), bd.sample("mu", dist.Normal(0, 3), shape=2)
    for k in range(TURNS):
        bd.observe(f"y{k}", dist.Normal(mu[bd.sample(f"z{k}", dist.Categorical(w))], 1), Y[k])


@loop("s", "x0...x5")
def random_walk():
    state, s = 0.0, scale()
    for t in range(TURNS):
        state = bd.sample(f"x{t}", dist.Normal(state, s))
        bd.observe(f"y{t}", dist.Normal(state, 1), Y[t, 0])


@loop("mu", "rho", "x0...x5")
def autoregression():
    mu, rho = bd.sample("mu", dist.Normal(0, 1)), bd.sample("rho", dist.Uniform(-1, 1))
    state = bd.sample("x0", dist.Normal(mu, 2))
    for t in range(1, TURNS):
        state = bd.sample(f"x{t}", dist.Normal(mu + rho * (state - mu), 1))
        bd.observe(f"y{t}", dist.Normal(state, 1), Y[t, 0])


@loop("s", "e0...e5")
def summed_innovations():
    state, s = 0.0, scale()
    for t in range(TURNS):
        state = bd.deterministic(f"x{t}", state + s * bd.sample(f"e{t}", dist.Normal(0, 1)))
        bd.observe(f"y{t}", dist.Normal(state, 1), Y[t, 0])


@loop("rho", "e0...e23")
def computed_recursion():
    state, rho = 0.0, bd.sample("rho", dist.Uniform(-1, 1))
    for t, y in enumerate(Y.ravel()):
        state = rho * jnp.tanh(state) + bd.sample(f"e{t}", dist.Normal(0, 1))
        bd.observe(f"y{t}", dist.Normal(state, 1), y)


@loop("moves", "z0...z5")
def hidden_states():
    state = bd.sample("z0", dist.Categorical(np.array([0.3, 0.7])))
    bd.observe("y0", dist.Normal(2.0 * state - 1, 1), Y[0, 0])
    moves = bd.sample("moves", dist.Dirichlet(np.ones(2)), shape=2)
    for t in range(1, TURNS):
        state = bd.sample(f"z{t}", dist.Categorical(moves[state]))
        bd.observe(f"y{t}", dist.Normal(2.0 * state - 1, 1), Y[t, 0])


@loop("m0...m5", "t0_0...t5_2")
def nested():
    for k, n in enumerate(SIZES):
        m = bd.sample(f"m{k}", dist.Normal(0, 1))
        for j in range(n):
            bd.observe(f"y{k}_{j}", dist.Normal(bd.sample(f"t{k}_{j}", dist.Normal(m, 1)), 1), Y[k, j])


@loop("mu", "t0...t5")
def truncated():
    mu = bd.sample("mu", dist.Normal(0, 1))
    for k, n in enumerate(SIZES):
        t = bd.sample(f"t{k}", dist.TruncatedNormal(mu, 1, low=0))
        bd.observe(f"y{k}", dist.TruncatedNormal(t, 1, low=-3 - k), Y[k, :n])


@loop("t0...t5")
def factors_and_masks():
    for k in range(TURNS):
        t = bd.sample(f"t{k}", dist.Uniform(-k - 1, k + 1))
        bd.factor(f"f{k}", -jnp.sum(jnp.abs(Y[k] - t)))
        bd.observe(f"y{k}", dist.StudentT(4, t, 1), np.where(COUNTS[k], Y[k], np.nan), where=COUNTS[k] > 0)


@loop("t0...t5")
def mixtures():
    for k, n in enumerate(SIZES):
        parts = dist.Normal(bd.sample(f"t{k}", dist.Normal(0, 1)), np.array([1.0, 5.0]))
        bd.observe(f"y{k}", dist.MixtureSameFamily(dist.Categorical(np.array([0.9, 0.1])), parts), Y[k, :n])


@loop("t0...t5", "new0...new5")
def forecasts():
    for k in range(TURNS):
        t = bd.sample(f"t{k}", dist.Normal(0, 1))
        bd.observe(f"y{k}", dist.Normal(t, 1), Y[k])
        bd.observe(f"new{k}", dist.Cauchy(t, 1))
