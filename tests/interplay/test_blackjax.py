"""The unconstrained log density under another library's sampler."""

import blackjax
import jax
import numpy as np
import pytest
from checks import assert_mean

import bayesdsl as bd
from bayesdsl import dist


@bd.model
def bounded():
    rate = bd.sample("rate", dist.Gamma(2, 1))
    bd.deterministic("half", bd.sample("below", dist.Uniform(0, rate)) / 2)
    bd.observe("counts", dist.Poisson(rate), [3, 5])
    bd.observe("kinds", dist.Multinomial(6, bd.sample("shares", dist.Dirichlet(np.ones(3)))), [1, 2, 3])


@pytest.mark.slow
@pytest.mark.parametrize("in_64_bits", [False, True])
def test_nuts_reaches_the_exact_means(in_64_bits):
    with jax.enable_x64(in_64_bits):
        density = bd.log_density(bounded(), unconstrained=True)
        nuts = blackjax.nuts(density, 0.3, np.ones(4))

        def step(state, key):
            state = nuts.step(key, state)[0]
            return state, density.constrain(state.position)

        draws = jax.lax.scan(step, nuts.init(density.initial), jax.random.split(jax.random.key(0), 4000))[1]
    assert draws["rate"].dtype == (np.float64 if in_64_bits else np.float32)
    for name, mean in {"rate": 10 / 3, "half": 10 / 12, "shares": np.array([2, 3, 4]) / 9}.items():
        assert_mean(np.asarray(draws[name])[None, 100:], mean)


def test_refusals():
    with pytest.raises(bd.ModelError, match=r"\['k'\] are discrete"):
        bd.log_density(bd.model(lambda: bd.sample("k", dist.Poisson(1)))(), unconstrained=True)
    with pytest.raises(bd.ModelError, match=r"'shares': \(2,\)"):
        bd.log_density(bounded(), unconstrained=True)({"rate": 0.0, "below": 0.0, "shares": np.zeros(3)})
