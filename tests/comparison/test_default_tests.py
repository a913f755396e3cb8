"""Bayes factors in which an improper prior on nuisance parameters cancels, against closed forms and quadrature."""

import jax.numpy as jnp
import numpy as np
import pytest
from checks import LARGEST_Z
from scipy import integrate, stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.dist.improper import PowerLaw

RNG = np.random.default_rng(0)
GROUP = np.arange(24) % 2 - 0.5
DESIGN = RNG.normal(size=(24, 3))
DESIGN -= DESIGN.mean(0)
Y = 0.5 + DESIGN @ [0.6, 0, -0.3] + 0.7 * GROUP + RNG.normal(size=24)


def agrees(found, log):
    return abs(found.log - log) < LARGEST_Z * found.mcse + 1e-7 < 0.1


@bd.model
def t_test(y, group=None, standardised=True, sd_prior=dist.LogFlat):
    sd = bd.sample("sd", sd_prior())
    shift = bd.sample("effect", dist.Cauchy(0, 0.707 * (1 if standardised else sd))) * (sd if standardised else 1)
    bd.observe("y", dist.Normal(shift if group is None else bd.sample("mean", dist.Flat()) + group * shift, sd), y)


def log_jzs(t, freedom, rows, low=-4):
    def density(effect):
        return stats.nct.pdf(t, freedom, effect * rows**0.5) * stats.cauchy.pdf(effect, 0, 0.707)

    return np.log(integrate.quad(density, low, 4)[0] * (1 if low else 2) / stats.t.pdf(t, freedom))


@pytest.mark.slow
def test_the_jzs_t_test_of_one_sample():
    found = bd.bayes_factor(t_test(Y), against=bd.fix(t_test(Y), effect=0), seed=0)
    assert agrees(found, log_jzs(stats.ttest_1samp(Y, 0).statistic, 23, 24))


@pytest.mark.slow
def test_a_one_sided_t_test_of_two_samples_whose_prior_reads_the_scale():
    m = t_test(Y, GROUP, standardised=False)
    found = bd.bayes_factor(bd.restrict(m, effect=(0, None)), against=bd.fix(m, effect=0), seed=0)
    assert agrees(found, log_jzs(stats.ttest_ind(Y[1::2], Y[::2]).statistic, 22, 6, low=0))


@bd.model
def zellner(design, y, g=None):
    g = bd.sample("g", dist.InverseGamma(0.5, len(y) / 2)) if g is None else g
    mean, sd = bd.sample("mean", dist.Flat()), bd.sample("sd", dist.LogFlat())
    b = bd.sample("b", dist.MultivariateNormal(0, g * sd**2 * np.linalg.inv(design.T @ design)))
    bd.observe("y", dist.Normal(mean + design @ b, sd), y)


def over_the_intercept(design, g):
    unexplained = np.linalg.lstsq(design, Y - Y.mean())[1][0] / (24 * Y.var())
    return (1 + g) ** ((23 - design.shape[1]) / 2) / (1 + g * unexplained) ** (23 / 2)


@pytest.mark.slow
@pytest.mark.parametrize(("null", "kept"), [({"b": 0}, []), ({"b[1]": 0}, [0, 2])])
def test_zellners_g_prior_is_exact(null, kept):
    m = zellner(DESIGN, Y, 24)
    found = bd.bayes_factor(m, against=bd.fix(m, **null))
    expected = over_the_intercept(DESIGN, 24) / (over_the_intercept(DESIGN[:, kept], 24) if kept else 1)
    assert (found.method, found.value) == ("exact", pytest.approx(expected, rel=1e-7))


@pytest.mark.slow
def test_zellner_siow_regression():
    m = zellner(DESIGN, Y)
    expected = integrate.quad(lambda g: over_the_intercept(DESIGN, g) * stats.invgamma.pdf(g, 0.5, scale=12), 0, np.inf)
    assert agrees(bd.bayes_factor(m, against=bd.fix(m, b=0), seed=0), np.log(expected[0]))


@pytest.mark.slow
def test_the_default_analysis_of_variance():
    @bd.model
    def anova(cell, y):
        mean, sd = bd.sample("mean", dist.Flat()), bd.sample("sd", dist.LogFlat())
        g = bd.sample("g", dist.InverseGamma(0.5, 0.125))
        effect = bd.sample("effect", dist.Normal(0, jnp.sqrt(g)), shape=4)
        bd.observe("y", dist.Normal(mean + sd * effect[cell], sd), y)

    cell = np.arange(24) % 4
    contrasts = np.eye(4)[cell, 1:] - 0.25

    def density(g):
        return over_the_intercept(contrasts, 6 * g) * stats.invgamma.pdf(g, 0.5, scale=0.125)

    found = bd.bayes_factor(anova(cell, Y), against=bd.fix(anova(cell, Y), effect=0), seed=0)
    assert agrees(found, np.log(integrate.quad(density, 0, np.inf)[0]))


@bd.model
def shifted(y, scale):
    sd = scale()
    bd.observe("y", dist.Normal(bd.sample("mu", dist.Normal(0, sd)), sd), y)


def with_a_factor():
    sd = bd.sample("sd", dist.ImproperUniform(dist.constraints.positive, (), ()))
    bd.factor("jeffreys", -jnp.log(sd))
    return sd


def sd_from(prior):
    return lambda: bd.sample("sd", prior)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("top", "bottom", "method", "error"),
    [
        (sd_from(dist.LogFlat()), sd_from(PowerLaw(-1)), "auto", 1e-7),
        (with_a_factor, with_a_factor, "auto", 0.02),
        (sd_from(dist.LogFlat()), sd_from(dist.LogFlat()), "laplace", 0.1),
    ],
)
def test_the_prior_is_shared_however_it_is_spelt(top, bottom, method, error):
    found = bd.bayes_factor(shifted(Y, top), against=bd.fix(shifted(Y, bottom), mu=0), method=method, seed=0)
    expected = -np.log(25) / 2 - 12 * np.log(1 - Y.sum() ** 2 / 25 / (Y @ Y))
    assert found.log == pytest.approx(expected, abs=error)


@bd.model
def flat_slopes(y):
    bd.observe("y", dist.Normal(DESIGN @ bd.sample("b", dist.Flat(), shape=3), 1), y)


@pytest.mark.parametrize(
    ("pair", "words"),
    [
        (lambda: (t_test(Y), bd.fix(t_test(Y), sd=1)), "'sd'.*improper"),
        (lambda: (t_test(Y), t_test(Y, sd_prior=lambda: PowerLaw(-2))), "'sd'.*improper"),
        (lambda: (t_test(Y), t_test(Y, sd_prior=lambda: dist.HalfNormal(1))), "'sd'.*improper"),
        (lambda: (t_test(Y, GROUP), t_test(Y)), "'mean'.*improper"),
        (lambda: [bd.fix(flat_slopes(Y), **{name: 0}) for name in ("b[0]", "b[1]")], "'b.*improper"),
        (lambda: [bd.fix(t_test(np.zeros(5)), effect=0)] * 2, "posterior.* is improper"),
    ],
)
def test_what_does_not_cancel_is_refused(pair, words):
    top, bottom = pair()
    with pytest.raises(bd.ModelError, match=words):
        bd.bayes_factor(top, against=bottom, seed=0)
