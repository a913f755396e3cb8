"""Mixtures with a Delta, and hurdles, as likelihoods, as priors and for imputed cells, against closed forms."""

import itertools

import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from checks import assert_mean, assert_moments
from scipy import integrate, special, stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.dist import constraints

X = np.array([0.5, -0.3, 0.8, 0.1, 0.4])


def mixture(weights, *parts, support=constraints.real):
    return dist.MixtureGeneral(dist.Categorical(jnp.stack(weights, -1)), parts, support=support)


def spike_and_slab(weight=0.5):
    return mixture([weight, 1 - weight], dist.Delta(0.0), dist.Normal(0.0, 1.0))


def assert_chance(happens, chance):
    assert_mean(np.asarray(happens, float), chance)


def log_joint(d, data):
    return float(bd.log_density(bd.model(lambda: bd.observe("y", d, data))())({}))


@bd.model
def spiked(x):
    bd.observe("x", dist.Normal(bd.sample("b", spike_and_slab()), 1), x)


EVIDENCE_OF_PARTS = np.array([stats.multivariate_normal(None, np.eye(5) + slab).pdf(X) for slab in (0, 1)]) / 2
AT_ZERO = EVIDENCE_OF_PARTS[0] / EVIDENCE_OF_PARTS.sum()


@pytest.fixture(scope="module")
def spiked_fit():
    return bd.fit(spiked(X), seed=0)


def test_a_value_at_an_atom_has_a_probability_and_no_density():
    d = mixture([0.1, 0.2, 0.3, 0.4], dist.Delta(0.0), dist.Delta(1.0), dist.Delta(1.0), dist.Beta(1.0, 1.0))
    assert log_joint(d, [0, 1, 0.5]) == pytest.approx(np.log(0.1 * 0.5 * 0.4), rel=1e-5)


def test_counts_beside_a_density_are_atoms():
    d = mixture([0.25, 0.75], dist.Poisson(2.0), dist.Normal(0.0, 0.1))
    expected = np.log(0.25 * stats.poisson.pmf(0, 2) * 0.75 * stats.norm.pdf(0.1, 0, 0.1))
    assert log_joint(d, [0, 0.1]) == pytest.approx(expected, rel=1e-5)


def test_an_atom_of_a_vector_needs_every_element():
    d = mixture([0.25, 0.75], dist.Delta(np.zeros(2), event_dim=1), dist.Normal(np.zeros(2), 1.0).to_event(1))
    assert log_joint(d, [[0, 0], [0, 1]]) == pytest.approx(np.log(0.25 * 0.75 / (2 * np.pi)) - 0.5, rel=1e-5)


def test_a_transform_does_not_stretch_an_atom():
    d = dist.TransformedDistribution(spike_and_slab(), dist.transforms.AffineTransform(1.0, 4.0))
    assert log_joint(d, [1, 2]) == pytest.approx(np.log(0.25 * stats.norm.pdf(2, 1, 4)), rel=1e-5)


@pytest.mark.parametrize("gate", [{"gate": 0.25}, {"gate_logits": special.logit(0.25)}])
def test_zero_inflation_of_a_continuous_base_that_starts_above_zero(gate):
    d = dist.ZeroInflatedDistribution(dist.Pareto(1.0, 3.0), **gate)
    assert log_joint(d, [0, 2]) == pytest.approx(np.log(0.25 * 0.75 * stats.pareto.pdf(2, 3)), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("is_count", [False, True])
def test_censored_cells_of_a_hurdle(is_count):
    d = dist.HurdlePoisson(0.3, 2.0) if is_count else dist.HurdleGamma(0.3, 2.0, 1.0)
    above = stats.poisson.sf(2, 2) / stats.poisson.sf(0, 2) if is_count else stats.gamma.sf(2, 2)
    bounds = np.array([0, 2 + is_count]), np.array([2, np.inf])
    m = bd.model(lambda: bd.observe("y", d, [np.nan, np.nan], censored=bounds))()
    assert float(bd.log_density(m)({})) == pytest.approx(np.log((1 - 0.7 * above) * 0.7 * above), rel=1e-5)


@pytest.mark.slow
def test_a_spike_and_slab_prior(spiked_fit):
    assert list(spiked_fit.summary().index) == ["b"] and not spiked_fit.problems
    assert_chance(spiked_fit["b"] == 0, AT_ZERO)


@pytest.mark.slow
def test_the_verbs_know_the_site_by_its_own_name(spiked_fit):
    m, b = spiked(X), spiked_fit["b"].to_numpy()
    np.testing.assert_array_equal(bd.predict(spiked(None), spiked_fit, seed=0)["b"], b)
    terms = bd.log_likelihood(m, spiked_fit).log_likelihood["x"]
    np.testing.assert_allclose(terms, stats.norm.logpdf(X, b[..., None]))
    for fit in (None, spiked_fit):
        found = bd.evidence(m, fit=fit, seed=0)
        assert found.log == pytest.approx(np.log(EVIDENCE_OF_PARTS.sum()), abs=1e-6 + 4 * found.mcse)
    for value, prior in ((0.0, 0.5), (1.0, 0.5 * stats.norm.pdf(1))):
        likelihood = stats.norm.logpdf(X, value).sum()
        assert float(bd.log_density(m)({"b": value})) == pytest.approx(np.log(prior) + likelihood, rel=1e-5)
        assert float(bd.log_density(bd.fix(m, b=value))({})) == pytest.approx(likelihood, rel=1e-5)
    assert_chance(bd.simulate(m, seed=0)["b"] == 0, 0.5)
    assert (bd.simulate(m, given={"b": 2.0}, draws=3, seed=0)["b"] == 2).all()


@pytest.mark.slow
def test_init_picks_the_part_that_holds_the_value():
    @bd.model
    def m():
        b = bd.sample("b", mixture([0.5, 0.5], dist.Gamma(2.0, 1.0), dist.Delta(-1.0)), shape=2)
        bd.observe("y", dist.Normal(b, 1), [0.0, 0.0])

    stay = {
        name: bd.kernels.Gibbs(lambda values, name=name: dist.Delta(values[name]))
        for name in ("b (label)", "b (part 0)")
    }
    with pytest.warns(bd.FitWarning):
        fit = bd.fit(m(), init={"b": [-1.0, 3.0]}, kernels=stay, keep=["b"], draws=4, warmup=0, seed=0)
    assert (fit["b"] == [-1, 3]).all()


@pytest.mark.slow
def test_variable_selection_with_an_unknown_weight():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(30, 3))
    y = design @ [1.0, 0.3, 0] + rng.normal(size=30)

    def selection(design, y):
        weight = numpyro.sample("weight", dist.Beta(1, 1))
        with numpyro.plate("predictors", 3), numpyro.handlers.scope(prefix="slopes"):
            b = numpyro.sample("b", spike_and_slab(weight))
        numpyro.sample("y", dist.Normal(design @ b, 1), obs=y)

    states = np.array(list(itertools.product([0, 1], repeat=3)))
    evidence = [stats.multivariate_normal(None, np.eye(30) + design * on @ design.T).pdf(y) for on in states]
    chances = evidence * special.beta(1 + states.sum(1), 4 - states.sum(1))
    fit = bd.fit(bd.model(selection)(design, y), seed=0)
    assert any("switches" in step.kernel for step in fit.steps)
    for k in (1, 2):
        assert_chance(fit["slopes/b"][..., k] != 0, chances @ states[:, k] / chances.sum())


def posterior_at(atoms, density, low, high):
    """The chance of the first of the atoms {value: weight}, given that a Normal(value, 1) came out as 1."""
    masses = [weight * stats.norm.pdf(1, value) for value, weight in atoms.items()]
    return masses[0] / (sum(masses) + integrate.quad(lambda t: density(t) * stats.norm.pdf(1, t), low, high)[0])


PRIORS = {
    "two atoms, nested": (
        lambda: mixture([0.25, 0.75], dist.Delta(2.0), spike_and_slab()),
        ({2.0: 0.25, 0.0: 0.375}, lambda t: 0.375 * stats.norm.pdf(t), -9, 9),
    ),
    "an atom away from zero": (
        lambda: mixture([0.5, 0.5], dist.Delta(2.5), dist.Normal()),
        ({2.5: 0.5}, lambda t: 0.5 * stats.norm.pdf(t), -9, 9),
    ),
    "a grid": (
        lambda: dist.Mixture(dist.Categorical(np.array([0.25, 0.75])), dist.Delta(np.array([0.5, 2.5]))),
        ({0.5: 0.25, 2.5: 0.75}, lambda t: 0, 0, 1),
    ),
    "a vague slab": (
        lambda: mixture([1e-4, 1 - 1e-4], dist.Delta(0.0), dist.Normal(0.0, 1e4)),
        ({0.0: 1e-4}, lambda t: stats.norm.pdf(t, 0, 1e4), -9, 9),
    ),
    "counts": (
        lambda: mixture([0.5, 0.5], dist.Delta(0), dist.Binomial(1, 0.5), support=constraints.nonnegative_integer),
        ({0: 0.75, 1: 0.25}, lambda t: 0, 0, 1),
    ),
    "counts beside a density": (
        lambda: mixture([0.5, 0.5], dist.Binomial(1, 0.5), dist.Normal()),
        ({0: 0.25, 1: 0.25}, lambda t: 0.5 * stats.norm.pdf(t), -9, 9),
    ),
    "a hurdle": (
        lambda: dist.HurdleGamma(0.4, 2.0, 1.0),
        ({0.0: 0.4}, lambda t: 0.6 * stats.gamma.pdf(t, 2), 0, 30),
    ),
    "truncated": (
        lambda: dist.Truncated(spike_and_slab(), low=0),
        ({0.0: 0.5}, lambda t: 0.5 * stats.norm.pdf(t), 0, 9),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PRIORS)
def test_other_priors_with_atoms(name):
    make, exact = PRIORS[name]
    fit = bd.fit(bd.model(lambda: bd.observe("y", dist.Normal(bd.sample("b", make()), 1), 1.0))(), seed=0)
    assert_chance(fit["b"] == next(iter(exact[0])), posterior_at(*exact))


@pytest.mark.slow
@pytest.mark.parametrize("is_read", [False, True])
@pytest.mark.parametrize("limit", [None, 1.5])
def test_imputed_cells_can_be_zero(is_read, limit):
    @bd.model
    def m(rain):
        bounds = None if limit is None else (0, limit)
        rain = bd.observe("rain", dist.HurdleGamma(0.4, 2.0, 1.0), rain, missing="impute", censored=bounds)
        bd.observe("flow", dist.Normal(rain if is_read else bd.sample("level", dist.Normal()), 1), np.ones(3))

    bound = m([0, np.nan, 2.0])
    fit = bd.fit(bound, seed=0)
    high = limit or 30
    unread = 0.4 / (0.4 + 0.6 * stats.gamma.cdf(high, 2))
    read = posterior_at({0.0: 0.4}, lambda t: 0.6 * stats.gamma.pdf(t, 2), 0, high)
    assert_chance(fit["rain"][..., 1] == 0, read if is_read else unread)
    assert bd.predict(bound, fit, seed=0)["flow"].shape[2:] == (3,)


@pytest.mark.slow
def test_shares_with_atoms_at_both_ends_and_a_gap():
    @bd.model
    def m(y):
        weights = dist.Categorical(bd.sample("w", dist.Dirichlet(np.ones(3))))
        parts = [dist.Delta(0.0), dist.Delta(1.0), dist.Beta(2.0, 0.5)]
        bd.observe("y", dist.MixtureGeneral(weights, parts, support=constraints.unit_interval), y, missing="impute")

    fit = bd.fit(m([0, 0, 0, 1, 0.3, 0.9, np.nan]), seed=0)
    assert_moments(fit["w"][..., 0], stats.beta(4, 5).mean(), stats.beta(4, 5).std())
    assert_chance(fit["y"][..., -1] == 1, 2 / 9)


@pytest.mark.slow
def test_simulated_zeros_are_those_of_the_gate():
    @bd.model
    def m():
        bd.observe("cut", dist.Truncated(dist.HurdleGamma(0.4, 2.0, 1.0), 0, 1.5))
        bd.observe("rare", dist.HurdlePoisson(0.3, 1e-9))
        bd.observe("slight", dist.HurdleGamma(0.3, 1e-3, 1.0))

    draws = bd.simulate(m(), seed=0)
    for name, chance in (("cut", 0.4 / (0.4 + 0.6 * stats.gamma.cdf(1.5, 2))), ("rare", 0.3), ("slight", 0.3)):
        assert_chance(draws[name] == 0, chance)


def test_a_prior_with_an_atom_has_no_mode():
    with pytest.raises(bd.ModelError, match="'b' has a point mass"):
        bd.map_estimate(spiked(X))


def test_an_atom_that_no_sampler_can_reach_is_refused():
    @bd.model
    def moving_atom(y):
        bd.observe("y", mixture([0.5, 0.5], dist.Delta(bd.sample("at", dist.Normal())), dist.Normal()), y)

    @bd.model
    def chain(y):
        level = dist.Markov(dist.Normal(), lambda last: mixture([0.9, 0.1], dist.Delta(last), dist.Normal()), 3)
        bd.observe("y", dist.Normal(bd.sample("level", level), 1), y)

    for model in (moving_atom, chain):
        with pytest.raises(bd.ModelError, match="has a point mass"):
            bd.plan(model([1.0, 1.0, 2.0]))


def test_a_probability_is_not_compared_with_a_density():
    def model(d):
        return bd.model(lambda: bd.observe("y", d(bd.sample("w", dist.Beta(1, 1))), [0, 0.5]))()

    with pytest.raises(bd.ModelError, match="a probability and the other a density"):
        bd.bayes_factor(model(spike_and_slab), against=model(dist.Normal))
