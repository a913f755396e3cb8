"""Unchanged NumPyro models have the density that NumPyro gives them."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as nd
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import cond, scan
from numpyro.infer.reparam import LocScaleReparam, TransformReparam
from numpyro.infer.util import log_density
from scipy import stats

import bayesdsl as bd

Y = np.array([0.3, -1.2, 0.8, 2.1])
SEEN = np.array([True, False, True, True])


def nested_plates(y):
    with numpyro.plate("groups", 3, dim=-2):
        a = numpyro.sample("a", nd.Normal())
        with numpyro.plate("rows", 4):
            numpyro.sample("y", nd.Normal(a, 2), obs=jnp.tile(y, (3, 1)))


def events(y):
    a = numpyro.sample("a", nd.Normal().expand([4]).to_event(1))
    numpyro.sample("y", nd.Normal(a, 2).mask(SEEN).to_event(1), obs=y)


def masked_and_scaled(y):
    a = numpyro.sample("a", nd.Normal())
    with numpyro.plate("rows", 4), handlers.mask(mask=SEEN), handlers.scale(scale=np.arange(1.0, 5)):
        b = numpyro.sample("b", nd.Gamma(2, 1))
        numpyro.sample("y", nd.Normal(a, b), obs=y)
        numpyro.factor("pull", -(a**2))


def reparametrised(y):
    s = numpyro.sample("s", nd.HalfNormal())
    with handlers.reparam(config={"a": LocScaleReparam(0), "b": TransformReparam()}), numpyro.plate("rows", 4):
        a = numpyro.sample("a", nd.Normal(1, s))
        b = numpyro.sample("b", nd.TransformedDistribution(nd.Normal(), nd.transforms.ExpTransform()))
        numpyro.sample("y", nd.Normal(a, b), obs=y)


def unconditioned(y):
    a = numpyro.sample("a", nd.Normal(), sample_shape=(4,))
    numpyro.factor("pull", -(numpyro.deterministic("total", a.sum()) ** 2))
    numpyro.sample("y", nd.Normal(a, 1))


def partly_observed(y):
    a = numpyro.sample("a", nd.Normal())
    with numpyro.plate("rows", 4):
        numpyro.sample("y", nd.Normal(a, 1), obs=y, obs_mask=SEEN)


def imputed(y):
    a = numpyro.sample("a", nd.Normal())
    gaps = np.nonzero(np.isnan(y))[0]
    filled = jnp.asarray(y).at[gaps].set(numpyro.sample("gaps", nd.Normal().expand([len(gaps)]).mask(False)))
    numpyro.sample("y", nd.Normal(a, 1), obs=filled)


def scanned(y):
    s = numpyro.sample("s", nd.HalfNormal())

    def step(previous, row):
        x = numpyro.sample("x", nd.Normal(0.5 * previous, s))
        numpyro.deterministic("twice", 2 * x)
        numpyro.sample("y", nd.Normal(x, 1), obs=row)
        return x, x

    scan(step, 0.0, y)


def scanned_with_a_plate(y):
    def step(previous, _):
        with numpyro.plate("series", 2):
            x = numpyro.sample("x", nd.Normal(previous, 1))
            numpyro.sample("y", nd.Normal(x, 1))
        return x, None

    with handlers.condition(data={"y": jnp.stack([y, -y], axis=1)}):
        scan(step, jnp.zeros(2), None, length=4)


def branching(y):
    def branch(centre):
        def run(_):
            x = numpyro.sample("x", nd.Normal(centre, 1))
            numpyro.sample("y", nd.Normal(x + centre, 1), obs=y[0])
            return x

        return run

    cond(numpyro.sample("a", nd.Normal()) > 0, branch(1.0), branch(-2.0), None)


class Rayleigh(nd.Distribution):
    support = nd.constraints.positive

    def __init__(self, scale):
        self.scale = scale
        super().__init__(jnp.shape(scale))

    def sample(self, key, sample_shape=()):
        return self.scale * jnp.sqrt(2 * jax.random.exponential(key, sample_shape + self.batch_shape))

    def log_prob(self, value):
        return jnp.log(value / self.scale**2) - (value / self.scale) ** 2 / 2


def own_family(y):
    numpyro.sample("y", Rayleigh(numpyro.sample("s", Rayleigh(2.0))), obs=abs(y))


def scoped(y):
    with handlers.scope(prefix="first"):
        own_family(y)


def shared_by_a_plate(y):
    a = numpyro.sample("a", nd.Normal())
    with numpyro.plate("rows", 4):
        numpyro.sample("y", nd.Normal(a, 1), obs=y)
        numpyro.sample("zero", nd.Normal(a * y, 1), obs=0.0)


MODELS = [nested_plates, events, masked_and_scaled, reparametrised, partly_observed, scanned, scanned_with_a_plate]
MODELS += [branching, own_family, scoped]
CASES = {f.__name__: (f, Y) for f in MODELS}
CASES |= {
    "conditioned": (handlers.condition(unconditioned, {"y": Y}), Y),
    "imputed": (imputed, np.where(SEEN, Y, np.nan)),
}


@pytest.mark.parametrize("case", CASES)
def test_density_and_gradient_match_numpyro(case):
    function, y = CASES[case]
    m = bd.model(function)(y)
    rng = np.random.default_rng(0)
    values = {name: rng.uniform(0.5, 2, site.shape) for name, site in m.statements.sites.items()}
    with jax.enable_x64():
        theirs = jax.jit(jax.value_and_grad(lambda v: log_density(function, (y,), {}, v)[0]))(values)
        ours = jax.jit(jax.value_and_grad(bd.log_density(m)))(values)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-10), ours, theirs)


def test_a_plate_may_not_repeat_one_observation():
    with pytest.raises(bd.ModelError, match=r"'zero'.*\(\).*\(4,\)"):
        bd.model(shared_by_a_plate)(Y)


def test_a_scan_is_simulated_step_by_step():
    draws = bd.simulate(bd.model(scanned)(Y), given={"s": 1.0}, draws=20_000, seed=0)
    variances = np.cumsum(0.25 ** np.arange(4))
    np.testing.assert_allclose(draws["x"].values[0].var(0), variances, rtol=5 * np.sqrt(2 / 20_000))
    np.testing.assert_allclose(draws["y"].values[0].var(0), variances + 1, rtol=5 * np.sqrt(2 / 20_000))


def test_a_site_in_a_scan_can_be_fixed():
    x = np.array([0.1, 0.4, -0.3, 1.0])
    m = bd.model(scanned)(Y)
    prior = stats.norm.logpdf(x, 0.5 * np.append(0, x[:-1])).sum()
    assert bd.log_density(bd.fix(m, x=x))({"s": 1.0}) == pytest.approx(bd.log_density(m)({"s": 1.0, "x": x}) - prior)


def test_subsampling_is_refused():
    def subsampled(y):
        with numpyro.plate("rows", 4, subsample_size=2) as rows:
            numpyro.sample("y", nd.Normal(numpyro.sample("a", nd.Normal())), obs=y[rows])

    with pytest.raises(bd.ModelError, match="remove subsample_size"):
        bd.model(subsampled)(Y)
