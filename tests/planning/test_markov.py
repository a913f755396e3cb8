"""`dist.Markov` against enumeration and the Kalman smoother."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_covariance, assert_mean, assert_moments, grid_moments, step_for
from scipy import special, stats

import bayesdsl as bd
from bayesdsl import dist

TABLE = np.array([[0.8, 0.15, 0.05], [0.1, 0.8, 0.1], [0.3, 0.0, 0.7]])
Y = np.array([0.3, -0.4, 1.2, 2.5, 1.7, 0.1, 0.9])


def kalman_smoother(y, transition, noise, observation, error, mean, covariance, drift=0.0):
    """The means and covariances of the states given all data, and the log likelihood."""
    drift = np.broadcast_to(drift, (len(y), len(mean)))
    predicted, filtered, log_likelihood = [], [], 0.0
    for time, value in enumerate(y):
        predicted.append((mean, covariance))
        variance = observation @ covariance @ observation + error
        gain = covariance @ observation / variance
        log_likelihood += -((value - observation @ mean) ** 2 / variance + np.log(variance)) / 2
        filtered.append((mean + gain * (value - observation @ mean), covariance - np.outer(gain, gain) * variance))
        mean, covariance = (
            transition @ filtered[-1][0] + drift[time],
            transition @ filtered[-1][1] @ transition.T + noise,
        )
    smoothed = [filtered[-1]]
    for (mean, covariance), (ahead, spread) in zip(filtered[-2::-1], predicted[:0:-1], strict=True):
        back = covariance @ transition.T @ np.linalg.inv(spread)
        smoothed.append(
            (mean + back @ (smoothed[-1][0] - ahead), covariance + back @ (smoothed[-1][1] - spread) @ back.T)
        )
    means, covariances = map(np.array, zip(*smoothed[::-1], strict=True))
    return means, covariances, log_likelihood


@pytest.mark.slow
def test_density_and_draws():
    push = np.array([1.0, -2, 0.5])
    model = bd.model(
        lambda push: bd.sample(
            "x", dist.Markov(dist.Normal(1, 2), lambda x, u: dist.Normal(x / 2 + u, 0.5), 4, inputs=push), shape=2
        )
    )(push)
    x = np.array([Y[:4], Y[3:]])
    expected = stats.norm.logpdf(x[:, 0], 1, 2).sum() + stats.norm.logpdf(x[:, 1:], x[:, :-1] / 2 + push, 0.5).sum()
    assert bd.log_density(model)({"x": x}) == pytest.approx(expected, rel=1e-5)
    assert_moments(
        bd.simulate(model, draws=4000, seed=0)["x"], [1, 1.5, -1.25, -0.125], np.sqrt([4, 1.25, 0.5625, 0.390625])
    )


def test_a_step_sees_its_variables_as_they_were():
    @bd.model
    def two_walks():
        for scale in (1.0, 3.0):
            bd.sample(f"x{scale:g}", dist.Markov(dist.Normal(0, 1), lambda x: dist.Normal(x, scale), 2))  # noqa: B023

    expected = stats.norm.logpdf(0, 0, [1, 1, 1, 3]).sum()
    assert bd.log_density(two_walks())({"x1": np.zeros(2), "x3": np.zeros(2)}) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_hidden_states_with_inputs_that_vary():
    stay = np.linspace(0, 0.5, 6)

    @bd.model
    def hidden(y, table, stay):
        def step(state, stay):
            return dist.Categorical((1 - stay) * table[state] + stay * (np.arange(3) == state))

        z = bd.sample("z", dist.Markov(dist.Categorical(jnp.array([0.5, 0.3, 0.2])), step, len(y), inputs=stay))
        bd.observe("y", dist.Normal(z, 0.8), y)

    fit = bd.fit(hidden(Y, TABLE, stay), seed=0, ess=8000)
    paths = np.array(list(itertools.product(range(3), repeat=7)))
    moves = (1 - stay) * TABLE[paths[:, :-1], paths[:, 1:]] + stay * (paths[:, :-1] == paths[:, 1:])
    chance = np.array([0.5, 0.3, 0.2])[paths[:, 0]] * moves.prod(1) * stats.norm.pdf(Y, paths, 0.8).prod(1)
    assert fit.steps[0].kind == "forward_backward"
    assert_mean(fit["z"], np.average(paths, axis=0, weights=chance))
    assert_mean(np.diff(fit["z"]) == 0, np.average(np.diff(paths) == 0, axis=0, weights=chance))


@pytest.mark.slow
def test_a_hidden_markov_model_is_exact_throughout():
    @bd.model
    def hidden(y):
        table = bd.sample("table", dist.Dirichlet(jnp.ones(2)), shape=2)
        mean = bd.sample("mean", dist.Normal(jnp.array([0.0, 2.0]), 1))
        z = bd.sample("z", dist.Markov(dist.Categorical(jnp.ones(2) / 2), lambda z: dist.Categorical(table[z]), len(y)))
        bd.observe("y", dist.Normal(mean[z], 0.5), y)

    fit = bd.fit(hidden(Y), seed=0, ess=4000, keep=["z"])
    paths, logs = np.array(list(itertools.product(range(2), repeat=7))), []
    for path in paths:
        counts = np.bincount(2 * path[:-1] + path[1:], minlength=4).reshape(2, 2)
        evidence = stats.multivariate_normal.logpdf(Y, 2 * path, np.eye(7) / 4 + (path[:, None] == path))
        logs.append(evidence + special.betaln(1 + counts[:, 0], 1 + counts[:, 1]).sum())
    assert all(step.exact for step in fit.steps)
    assert_mean(fit["z"], special.softmax(logs) @ paths)


@pytest.mark.slow
def test_cormack_jolly_seber():
    rng = np.random.default_rng(0)
    first, occasions = rng.integers(0, 4, 200), np.arange(7)
    marked = occasions > first[:, None]
    seen = rng.binomial(1, 0.4 * np.cumprod(np.where(marked, rng.binomial(1, 0.75, marked.shape), 1), axis=1)) * marked

    @bd.model
    def recapture(seen, marked):
        survival, detection = (bd.sample(name, dist.Beta(1, 1)) for name in ("survival", "detection"))

        def step(alive, is_marked):
            return dist.Bernoulli(jnp.where(is_marked, alive * survival, 1.0))

        alive = bd.sample("alive", dist.Markov(dist.Bernoulli(jnp.ones(len(seen))), step, 7, inputs=marked[:, 1:].T))
        bd.observe("seen", dist.Bernoulli(alive * detection), seen, where=marked)

    fit = bd.fit(recapture(seen, marked), seed=0, monitor=["survival", "detection"])
    survival, detection = np.mgrid[0.5:0.99:200j, 0.2:0.7:200j]
    last, never_again = np.maximum(first, (seen * occasions).max(1)), [np.ones_like(survival)]
    for _ in range(6):
        never_again.append(1 - survival + survival * (1 - detection) * never_again[-1])
    known = (last - first).sum()
    logs = known * np.log(survival) + seen.sum() * np.log(detection) + (known - seen.sum()) * np.log1p(-detection)
    chance = special.softmax(logs + np.tensordot(np.bincount(6 - last, minlength=7), np.log(never_again), 1))
    assert step_for(fit, "alive").kind == "summed_out"
    assert_mean(fit["survival"], (chance * survival).sum())
    assert_mean(fit["detection"], (chance * detection).sum())


@pytest.mark.slow
def test_a_long_linear_gaussian_chain_is_one_sparse_draw():
    rng = np.random.default_rng(0)
    push, y = rng.normal(size=5000), rng.normal(size=5000)

    @bd.model
    def level(y, push):
        x = bd.sample(
            "x", dist.Markov(dist.Normal(1, 2), lambda x, u: dist.Normal(0.9 * x + u, 0.3), len(y), inputs=push)
        )
        bd.deterministic("some", x[::500])
        bd.observe("y", dist.Normal(2 * x, 1), y)

    fit = bd.fit(level(y, push), seed=0, keep=["some"])
    one = np.ones((1, 1))
    means, covariances, _ = kalman_smoother(y, 0.9 * one, 0.09 * one, 2 * one[0], 1, one[0], 4 * one, push[:, None])
    assert fit.steps[0].kernel.startswith("exact joint Gaussian draw of 5,000 (sparse")
    assert_moments(fit["some"], means[::500, 0], np.sqrt(covariances[::500, 0, 0]))


@pytest.mark.slow
def test_a_local_linear_trend_with_a_vector_state():
    transition, noise = np.array([[1.0, 1], [0, 1]]), np.array([[0.2, 0.05], [0.05, 0.1]])

    @bd.model
    def trend(y):
        first = dist.MultivariateNormal(jnp.zeros(2), jnp.eye(2))
        x = bd.sample("x", dist.Markov(first, lambda x: dist.MultivariateNormal(transition @ x, noise), len(y)))
        bd.observe("y", dist.Normal(x[:, 0], 0.5), y)

    fit = bd.fit(trend(Y), seed=0, ess=4000)
    means, covariances, _ = kalman_smoother(Y, transition, noise, np.array([1.0, 0]), 0.25, np.zeros(2), np.eye(2))
    assert fit.steps[0].exact
    assert_moments(fit["x"], means, np.sqrt(covariances.diagonal(axis1=1, axis2=2)))
    assert_covariance(fit["x"][..., 0], fit["x"][..., 1], means.T, covariances[:, 0, 1])


@pytest.mark.slow
def test_the_scale_of_a_random_walk():
    y, one = (
        np.cumsum(np.random.default_rng(0).normal(0, 0.1, 80)) + np.random.default_rng(1).normal(size=80),
        np.ones((1, 1)),
    )

    @bd.model
    def level(y):
        scale = bd.sample("scale", dist.HalfNormal(1))
        bd.observe(
            "y",
            dist.Normal(bd.sample("x", dist.Markov(dist.Normal(0, 3), lambda x: dist.Normal(x, scale), len(y))), 1),
            y,
        )

    def log_density(scales):
        return np.array(
            [kalman_smoother(y, one, s**2 * one, one[0], 1, 0 * one[0], 9 * one)[2] - s**2 / 2 for s in scales]
        )

    fit = bd.fit(level(y), seed=0, ess=3000)
    assert "'x' summed out" in step_for(fit, "scale").kernel
    assert_moments(fit["scale"], *grid_moments(log_density, np.arange(0.002, 1.2, 0.004)))


@pytest.mark.slow
def test_stochastic_volatility_against_a_filter_on_a_grid():
    y = np.random.default_rng(0).normal(size=150) * np.exp(np.sin(np.arange(150) / 15))

    @bd.model
    def volatility(y):
        h = bd.sample("h", dist.Markov(dist.Normal(0, 1), lambda h: dist.Normal(0.95 * h, 0.3), len(y)))
        bd.observe("y", dist.Normal(0, jnp.exp(h / 2)), y)

    fit = bd.fit(volatility(y), seed=0)
    grid = np.linspace(-7, 7, 400)
    belief = stats.norm.pdf(grid)
    for value in y:
        filtered = belief * stats.norm.pdf(value, 0, np.exp(grid / 2))
        belief = stats.norm.pdf(grid[:, None], 0.95 * grid, 0.3) @ (filtered / filtered.sum())
    assert fit.steps[0].kind == "latent_gaussian"
    assert_moments(fit["h"][..., -1], *grid_moments(lambda _: np.log(filtered + 1e-300), grid))


@pytest.mark.slow
def test_a_nonlinear_chain_goes_to_hmc():
    @bd.model
    def bent(y):
        bd.observe(
            "y",
            dist.Normal(
                bd.sample("x", dist.Markov(dist.Normal(0, 1), lambda x: dist.Normal(jnp.tanh(x), 0.5), len(y))), 1
            ),
            y,
        )

    y, grid = np.tile(Y, 15), np.linspace(-6, 6, 400)
    fit, belief = bd.fit(bent(y), seed=0), stats.norm.pdf(grid)
    for value in y:
        filtered = belief * stats.norm.pdf(value, grid)
        belief = stats.norm.pdf(grid[:, None], np.tanh(grid), 0.5) @ (filtered / filtered.sum())
    assert fit.steps[0].kind == "hmc"
    assert_moments(fit["x"][..., -1], *grid_moments(lambda _: np.log(filtered + 1e-300), grid))


@pytest.mark.slow
def test_a_band_with_a_border_and_two_interleaved_chains():
    y = np.random.default_rng(0).normal(size=40) + 3

    @bd.model
    def level_and_cycle(y):
        mean = bd.sample("mean", dist.Normal(0, 5))
        level = bd.sample("level", dist.Markov(dist.Normal(0, 1), lambda x: dist.Normal(x, 0.2), 40))
        cycle = bd.sample("cycle", dist.Markov(dist.Normal(0, 1), lambda x: dist.Normal(-0.8 * x, 0.5), 40))
        bd.observe("y", dist.Normal(mean + level + cycle, 1), y)

    fit = bd.fit(level_and_cycle(y), seed=0)
    parts = np.diag([1, 1, -0.8]), np.diag([0, 0.04, 0.25]), np.ones(3), 1, np.zeros(3), np.diag([25.0, 1, 1])
    means, covariances, _ = kalman_smoother(y, *parts)
    assert len(fit.steps) == 1
    assert_moments(fit["mean"], means[0, 0], np.sqrt(covariances[0, 0, 0]))
    assert_moments(fit["cycle"], means[:, 2], np.sqrt(covariances[:, 2, 2]))


def test_an_observed_autoregression_is_conjugate():
    @bd.model
    def autoregression(y):
        memory = bd.sample("memory", dist.Normal(0, 1))
        bd.observe("y", dist.Markov(dist.Normal(0, 1), lambda y: dist.Normal(memory * y, 1), len(y)), y)

    fit, precision = bd.fit(autoregression(Y), seed=0), 1 + Y[:-1] @ Y[:-1]
    assert fit.steps[0].exact
    assert_moments(fit["memory"], Y[:-1] @ Y[1:] / precision, precision**-0.5)


@pytest.mark.slow
def test_a_chain_of_counts_whose_support_moves():
    @bd.model
    def dwindling(y):
        n = bd.sample("n", dist.Markov(dist.Poisson(5.0), lambda n: dist.Binomial(n, 0.7), 3))
        bd.observe("y", dist.Binomial(n, 0.5), y)

    n = np.mgrid[:30, :30, :30].reshape(3, -1).T
    chance = (
        stats.poisson.pmf(n[:, 0], 5)
        * stats.binom.pmf(n[:, 1:], n[:, :-1], 0.7).prod(1)
        * stats.binom.pmf([2, 4, 1], n, 0.5).prod(1)
    )
    assert_mean(bd.fit(dwindling([2, 4, 1]), seed=0)["n"], np.average(n, axis=0, weights=chance))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"step": lambda x, u: dist.Normal(x + u), "inputs": np.ones(2)}, "a row for each of its 4 steps"),
        ({"step": lambda x: x}, "must give a distribution"),
        ({"step": lambda x: dist.Poisson(jax.nn.softplus(x))}, "both discrete or both continuous"),
        ({"step": dist.Normal, "length": 0}, "length of 1 or more"),
    ],
)
def test_a_bad_chain_is_refused(arguments, words):
    with pytest.raises(bd.ModelError, match=words):
        bd.model(lambda: bd.sample("x", dist.Markov(dist.Normal(0, 1), **{"length": 5} | arguments)))()
