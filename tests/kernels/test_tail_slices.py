"""Long tails and funnels are sampled in their true proportions, and a posterior without them pays for no slices."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import LARGEST_Z
from kernels.joint_distribution import largest_z, plan_given_data
from scipy import integrate, special, stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.dist import variates
from bayesdsl.kernels.tails import TailSlices
from bayesdsl.numerics.arrays import float64
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program.products import products
from bayesdsl.program.program import Program

DOSE = np.array([-1.0, 0.0, 1.0, 2.0])


def assert_share(is_in, exact):
    """Within four standard errors, which come from the means of batches."""
    batches = np.array([each.mean() for chain in is_in for each in np.array_split(chain, 5)])
    error = batches.std(ddof=1) / np.sqrt(batches.size)
    assert abs(batches.mean() - exact) < 4 * error < exact, (batches.mean(), exact, error)


def found_products(logits):
    def function():
        b, m = bd.sample("b", dist.Normal(0, 1), shape=2), bd.sample("m", dist.Normal(0, 1))
        bd.observe("y", dist.Binomial(5, logits=logits(b, m, bd.sample("s", dist.HalfNormal(1.0)))), np.arange(4))

    with float64():
        return products(Program.of(bd.model(function)().statements), ["b", "m", "s"])


@pytest.mark.parametrize(
    ("logits", "scaled", "shifted", "power"),
    [
        (lambda b, m, s: b[1] * (DOSE - m), [0, 1, 0, 0], 0, 1),
        (lambda b, m, s: (DOSE - m) / s, 0, [0, 0, 0, 1], -1),
        (lambda b, m, s: (DOSE - m) * jnp.sqrt(s), 0, [0, 0, 0, 1], 0.5),
        (lambda b, m, s: jnp.exp(2 * b[0]) * (DOSE - m), 0, [1, 0, 0, 0], 2),
    ],
)
def test_a_product_is_found_however_its_scale_is_written(logits, scaled, shifted, power):
    (found,) = found_products(logits)
    assert (found.scaled == scaled).all()
    assert (found.shifted == shifted).all()
    assert found.power == power
    np.testing.assert_allclose(found.projection, np.diag([0, 0, 1, 0]), atol=1e-12)
    np.testing.assert_allclose(found.origin, [0, 0, DOSE.mean(), 0], atol=1e-12)


@pytest.mark.parametrize(
    "logits",
    [lambda b, m, s: b[0] + m * DOSE, lambda b, m, s: m * (DOSE - m), lambda b, m, s: m * jnp.sin(b[0] * DOSE)],
)
def test_no_product_is_found_where_none_can_stay_as_it_is(logits):
    assert not found_products(logits)


@pytest.mark.slow
def test_slices_keep_the_joint_distribution_and_a_planted_fault_does_not():
    def function():
        slope, scale = bd.sample("slope", dist.Normal(0.5, 1.0)), bd.sample("scale", dist.LogNormal(0.0, 0.7))
        x, middle = bd.sample("x", dist.Normal(DOSE[:3], 1.0)), bd.sample("middle", dist.Normal(1.0, 1.0))
        bd.sample("y", dist.Binomial(4, logits=slope * (x - x.mean()) + (DOSE[1:] - middle) / scale))

    model = bd.model(function)()
    (step,) = plan_given_data(model)
    assert len(step.transition.tails.products) == 2

    def with_jacobian_to(power):
        class FromTheStart(TailSlices):
            def first(self, cholesky):
                return super().first(cholesky) | {"slices": np.array([1.5])}

            def trial(self, *arguments):
                point, log_jacobian = super().trial(*arguments)
                return point, power * log_jacobian

        return dataclasses.replace(step.transition, tails=FromTheStart(**vars(step.transition.tails)))

    assert largest_z(model, [with_jacobian_to(1)])[0] < LARGEST_Z
    assert largest_z(model, [with_jacobian_to(0)])[0] > LARGEST_Z


@pytest.mark.slow
def test_a_slope_on_uncertain_predictors_has_both_its_long_tails():
    hits, trials, centre = np.array([12, 17, 19]), np.array([30, 30, 26]), np.array([-1.5, 0.0, 1.5])

    @bd.model
    def exposure():
        base, slope = (bd.sample(name, dist.Normal(0.0, 100.0)) for name in ("base", "slope"))
        x = bd.sample("x", dist.Normal(centre, 1.0))
        bd.observe("hits", dist.Binomial(trials, logits=base + slope * (x - x.mean())), hits)

    # The base is as good as flat, so the logits have a known law, and their contrasts over the slope are those of x.
    logits = special.logit(np.random.default_rng(0).beta(hits, trials - hits, (20_000, 3)))
    contrasts, slopes = logits - logits.mean(axis=1, keepdims=True), 0.2 * np.sinh(np.linspace(-8, 8, 400))
    likelihood = [np.exp(-((contrasts / each - centre) ** 2).sum(axis=1) / 2).mean() / each**2 for each in slopes]
    weights = likelihood * stats.norm.pdf(slopes, 0, 100) * np.gradient(slopes)
    below = (np.cumsum(weights) - weights / 2) / weights.sum()
    fit = bd.fit(exposure(), seed=0)
    assert not fit.problems
    assert_share(fit["slope"].values > 4, 1 - np.interp(4, slopes, below))
    assert_share(fit["slope"].values < -2, np.interp(-2, slopes, below))


@pytest.mark.slow
def test_a_funnel_with_no_product_is_sampled_from_its_neck_to_its_mouth():
    @bd.model
    def funnel():
        v = bd.sample("v", dist.Normal(0.0, 2.0), shape=2)
        x = bd.sample("x", dist.Logistic(v[1], jnp.exp(v[0])), shape=2)
        bd.observe("y", dist.Bernoulli(logits=1e-9 * x.sum()), 1)  # which says nothing

    fit = bd.fit(funnel(), seed=0)
    assert not fit.problems
    for is_in in (fit["v"].values[..., 0] < -4, fit["v"].values[..., 0] > 4):
        assert_share(is_in, stats.norm.sf(2))


@pytest.mark.slow
def test_a_posterior_that_is_nearly_normal_keeps_no_slices():
    @bd.model
    def assay():
        b = bd.sample("b", dist.Normal(0.0, 10.0), shape=2)
        bd.observe("y", dist.Binomial(50, logits=b[1] * (DOSE - b[0])), np.array([10, 22, 35, 44]))

    fit = bd.fit(assay(), seed=0)
    assert (fit.state.tuning["0/slices"] < 0.1).all()
    assert fit["b"].shape[1] < 1000


def test_a_linear_predictor_under_normal_priors_compiles_no_slices():
    @bd.model
    def assay():
        b = bd.sample("b", dist.Normal(0.0, 10.0), shape=2)
        bd.observe("y", dist.Binomial(5, logits=b[0] + b[1] * DOSE), np.arange(4))

    (step,) = bd.plan(assay()).steps
    assert step.transition.tails is None


def test_hmc_keeps_the_steps_that_reach_into_a_funnel_of_concentrations():
    @bd.model
    def population():
        a, b = (bd.sample(name, dist.HalfCauchy(5.0)) for name in "ab")
        bd.observe("y", dist.Binomial(9, bd.sample("p", dist.Kumaraswamy(a, b), shape=30)), np.arange(30) % 10)

    first = bd.plan(population())
    (rival,) = (each.build() for each in first.alternatives if each.kind == "hmc")
    assert [step.kind for step in rival.steps] == ["hmc", "slice", "metropolis"]


@pytest.mark.parametrize(
    ("draw", "law", "cases"),
    [
        (
            variates.beta_within,
            stats.beta,
            [
                (2, 3, 0.1, 0.6),
                (0.02, 0.01, 0.001, 0.9999),
                (300, 100, 0, 0.5),
                (1e6, 2e6, 0.2, 1),
                (1, 1, 0.3, 0.3001),
            ],
        ),
        (
            variates.gamma_within,
            lambda shape, rate: stats.gamma(shape, scale=1 / rate),
            [(2, 3, 0.1, 0.6), (1e-3, 1e-3, 1e-4, np.inf), (3, 1, 40, np.inf), (500, 1, 0, 300), (0.05, 1, 0, 1e6)],
        ),
    ],
    ids=["Beta", "Gamma"],
)
@pytest.mark.slow
def test_truncated_variates_have_their_law_wherever_the_bounds_lie(draw, law, cases):
    with float64():
        arguments = np.repeat(np.array(cases, float).T[..., None], 20_000, axis=2)
        drawn = np.asarray(jax.jit(lambda *given: draw(RandomStream(np.uint64(1)), *given))(*arguments))
    for (first, second, low, high), x in zip(cases, drawn, strict=True):
        whole = law(first, second)
        tail = whole.sf if low > whole.median() else whole.cdf
        assert stats.kstest((tail(x) - tail(low)) / (tail(high) - tail(low)), "uniform").pvalue > 1e-3


@pytest.mark.slow
def test_a_truncated_gamma_population_is_summed_out_of_the_step_of_its_shape():
    counts = np.array([0, 1, 1, 2, 4, 7])

    @bd.model
    def rates():
        shape = bd.sample("shape", dist.Exponential(0.5))
        rate = bd.sample("rate", dist.Truncated(dist.Gamma(shape, 1.0), low=1.0), shape=counts.size)
        bd.observe("counts", dist.Poisson(rate), counts)

    def density(shape):
        kept = stats.gamma.logsf(1, shape + counts, scale=0.5) - stats.gamma.logsf(1, shape)
        return np.exp((stats.nbinom.logpmf(counts, shape, 0.5) + kept).sum() - shape / 2)

    fit = bd.fit(rates(), seed=0)
    assert [step.kernel for step in fit.steps] == [
        "slice, with 'rate' summed out",
        "exact truncated Gamma draw, 6 in parallel",
    ]
    exact = integrate.quad(lambda shape: shape * density(shape), 0, 30)[0] / integrate.quad(density, 0, 30)[0]
    row = fit.summary().loc["shape"]
    assert abs(row["mean"] - exact) < 4 * row["mcse"]
