"""New data of the same shape run the program that was compiled for the last, in this process or in another."""

import functools
import gc
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_mean

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.graph import compiled as compiling
from bayesdsl.graph import executables
from bayesdsl.graph.algebra import lifted
from bayesdsl.graph.evaluate import evaluate, evaluate_on_host
from bayesdsl.graph.node import constant, variable
from bayesdsl.numerics.arrays import float64

pytestmark = pytest.mark.shortcuts


@pytest.fixture
def compilations(monkeypatch):
    made, compile_ = [], jax.stages.Lowered.compile
    monkeypatch.setattr(
        jax.stages.Lowered, "compile", lambda *given: made.append(given[0].as_text()) or compile_(*given)
    )
    return made


@bd.model
def share(x, group, y):
    bd.observe("y", dist.Binomial(1000, bd.sample("p", dist.Beta(2, 3))), int(500 + 30 * y[0]))


@bd.model
def mean_and_sd(x, group, y):
    bd.observe("y", dist.Normal(bd.sample("mu", dist.Normal(0, 10)), bd.sample("sd", dist.HalfNormal(3))), y)


@bd.model
def line(x, group, y):
    a, b = bd.sample("a", dist.Normal(y.mean(), 10)), bd.sample("b", dist.Normal(0, 10))
    bd.observe("y", dist.Normal(a + b * x, jnp.sqrt(bd.sample("v", dist.InverseGamma(2, 1)))), y)


@bd.model
def intercepts(x, group, y):
    mu, tau = bd.sample("mu", dist.Normal(0, 10)), bd.sample("tau", dist.HalfNormal(3))
    a = bd.sample("a", dist.Normal(mu, tau), shape=8)
    bd.observe("y", dist.Normal(a[group], bd.sample("sd", dist.HalfNormal(3))), y)


@bd.model
def logistic(x, group, y):
    a, b = bd.sample("a", dist.Normal(0, 3)), bd.sample("b", dist.Normal(0, 3))
    bd.observe("y", dist.Bernoulli(logits=a + b * x), y > 0)


def data(seed):
    rng, group = np.random.default_rng(seed), np.arange(80) % 8
    x = rng.normal(size=80)
    return x, group, x + rng.normal(size=8)[group] + rng.normal(size=80)


@pytest.mark.slow
@pytest.mark.parametrize("model", [share, mean_and_sd, line, intercepts, logistic])
def test_five_data_sets_share_one_compilation(model, compilations):
    bd.fit(model(*data(0)), seed=0)
    compilations.clear()
    for seed in range(1, 5):
        bd.fit(model(*data(seed)), seed=0)
    assert not compilations


def test_a_reused_program_sees_the_new_data():
    for seed in range(3):
        x, group, y = data(seed)
        assert_mean(bd.fit(share(x, group, y), seed=0)["p"], (2 + int(500 + 30 * y[0])) / 1005)


@pytest.fixture
def tracings(tmp_path, monkeypatch):
    """With an empty cache."""
    made, lift = [], compiling.with_constants_lifted
    monkeypatch.setenv("BAYESDSL_CACHE", str(tmp_path))
    monkeypatch.setattr(executables, "_recent", type(executables._recent)())
    monkeypatch.setattr(
        compiling, "with_constants_lifted", lambda *given, rules: made.append(given[0]) or lift(*given, rules=rules)
    )
    return made


@pytest.mark.slow
@pytest.mark.parametrize("model", [share, line, intercepts, logistic])
def test_new_data_are_not_traced_and_give_the_draws_that_tracing_would(model, tracings, tmp_path, monkeypatch):
    bd.fit(model(*data(0)), seed=0)
    saved = b"".join(each.read_bytes() for each in tmp_path.iterdir())
    x, _, y = data(0)
    assert not [number for number in (*x, *y, y.mean(), y.sum(), y @ y) if number.tobytes() in saved]
    tracings.clear(), executables._recent.clear()
    found = bd.fit(model(*data(1)), seed=0)
    assert not tracings
    monkeypatch.setenv("BAYESDSL_CACHE", "")
    assert found.dataset.equals(bd.fit(model(*data(1)), seed=0).dataset) and tracings


@pytest.mark.parametrize("run, times", [(evaluate, 1), (evaluate_on_host, 2)])
def test_tracing_that_looks_at_the_data_is_done_again(run, times, tracings):
    for number in (2.5, 3.5):
        with float64():
            assert compiling.compiled(functools.partial(run, [constant(number)]), {})({}) == [number]
    assert len(tracings) == times


def test_a_function_of_the_users_is_always_traced(tracings):
    with float64():
        for shift in (1.0, 2.0):
            SETTINGS["shift"] = shift
            assert compiling.compiled(lambda x: x + SETTINGS["shift"], np.zeros(()))(np.zeros(())) == shift


SETTINGS = {}


def test_a_derivative_rule_of_the_users_is_always_traced(tracings):
    """No digest of a graph shows an edit to it."""
    by_parts, forward, backward = jax.custom_jvp(jnp.sin), jax.custom_jvp(jnp.cos), jax.custom_vjp(jnp.tan)
    by_parts.defjvps(lambda tangent, _, x: jnp.cos(x) * tangent)
    forward.defjvp(lambda x, tangent: (jnp.cos(*x), -jnp.sin(*x) * tangent[0]))
    backward.defvjp(lambda x: (jnp.tan(x), x), lambda x, slope: (slope / jnp.cos(x) ** 2,))
    for function, times in {by_parts: 2, forward: 2, backward: 2, jax.nn.relu: 1, jax.nn.softplus: 1}.items():
        tracings.clear()
        with float64():
            node = lifted(function)(variable("x", ()))
            for _ in range(2):
                compiling.compiled(functools.partial(evaluate, [node]), {"x": np.ones(())})
        assert len(tracings) == times, function


SCRIPT = """
import jax, numpy as np, bayesdsl as bd
from bayesdsl import dist

@bd.model
def vectors(y):
    precision = bd.sample("precision", dist.Wishart(6.0, np.eye(5)))
    mean = bd.sample("mean", dist.Normal(0, 10), shape=5)
    bd.observe("y", dist.MultivariateNormal(mean, precision_matrix=precision), y)

modules, settings = [], dict(jax.config.values)
jax.monitoring.register_event_duration_secs_listener(lambda event, _, **about: modules.append((event, about)))
fit = bd.fit(vectors(np.random.default_rng(0).normal(size=(30, 5))), seed=0)
assert settings == dict(jax.config.values)
print(float(fit["precision"].sum()), sum("mlir" in event and "lifted" in str(about) for event, about in modules))
"""


@pytest.mark.slow
def test_another_process_lowers_nothing_and_gets_the_same_draws(tmp_path):
    """The sweep calls LAPACK. The last run finds what the one before it took from JAX's own cache."""

    def run(folder, hash_seed):
        variables = {
            "BAYESDSL_CACHE": str(tmp_path / folder),
            "PYTHONHASHSEED": hash_seed,
            "PYTHONPATH": os.pathsep.join(sys.path),
            "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        done = subprocess.run(
            [sys.executable, "-c", SCRIPT], env=os.environ | variables, capture_output=True, text=True
        )
        assert not done.returncode and not done.stderr, done.stderr
        return done.stdout.split()

    sums, lowered = zip(run("a", "1"), run("a", "2"), run("b", "1"), run("b", "1"), strict=True)
    assert len(set(sums)) == 1 and lowered[0] != "0" == lowered[1]


def test_programs_that_leave_the_memory_cache_are_freed(tracings, monkeypatch):
    monkeypatch.setattr(executables, "_KEPT_IN_MEMORY", 1)
    alive = []
    for rows in (3, 4, 5):
        bd.fit(mean_and_sd(None, None, np.arange(rows)), seed=0, draws=1000)
        gc.collect()
        alive.append(len(jax.devices()[0].client.live_executables()))
    assert alive[2] <= alive[1]
