"""Every kernel leaves the joint distribution alone, and the test sees it when one does not."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from checks import LARGEST_Z
from kernels.joint_distribution import FAULT, largest_z, plan_given_data, with_fault, with_wrong_jacobian
from numpyro.contrib.control_flow import scan

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.graph.algebra import multiply
from bayesdsl.kernels import NUTS, Gibbs, Independence, Metropolis, RandomWalk, Slice
from bayesdsl.kernels.hmc import Hamiltonian
from bayesdsl.kernels.joint_moves import Interweaving
from bayesdsl.kernels.mode_jumps import jump_between
from bayesdsl.kernels.nuts import NoUTurn
from bayesdsl.kernels.unit_metropolis import UnitMetropolis
from bayesdsl.kernels.user import UserLaw
from bayesdsl.numerics.arrays import float64
from bayesdsl.numerics.ascent import Mode
from bayesdsl.planning.planner import first_draft
from bayesdsl.program import moves
from bayesdsl.program.program import Program
from bayesdsl.search.space import search_spaces

pytestmark = pytest.mark.slow

GROUP = np.array([0, 1, 1, 2, 0])
X = np.array([[1.0, -0.5], [1.0, 0.3], [1.0, 1.2]])
SHAPE = np.array([[2.0, 0.6], [0.6, 1.0]])


def gamma_poisson():
    rate = bd.sample("rate", dist.Gamma(0.6, 1.0), shape=3)
    bd.sample("y", dist.Poisson(rate[GROUP] * np.arange(1, 6)))


def inverse_gamma_normal():
    variance = bd.sample("variance", dist.InverseGamma(3.0, 2.0))
    bd.sample("y", dist.Normal(1.0, 2 * jnp.sqrt(variance)), shape=4)


def normal_normal():
    mean = bd.sample("mean", dist.Normal(1.0, 2.0), shape=3)
    bd.sample("y", dist.Normal(3 * mean[GROUP] - 1, np.arange(1, 6)))


def beta_counts():
    p = bd.sample("p", dist.Beta(0.7, 2.0))
    bd.sample("y", dist.Binomial(5, p), shape=2)
    bd.sample("y_failures", dist.NegativeBinomialProbs(2, 1 - jnp.where(np.array([True, False]), p, 0.5)))


def dirichlet_labels():
    table = bd.sample("table", dist.Dirichlet(np.array([0.5, 1.0, 2.0])), shape=2)
    z = bd.sample("z", dist.Bernoulli(0.4), shape=3)
    bd.sample("y", dist.Categorical(table[z]))
    bd.sample("y_counts", dist.Multinomial(4, table[0]))


def pareto_uniform():
    top = bd.sample("top", dist.Pareto(0.5, 3.0), shape=3)
    bd.sample("y", dist.Uniform(0.0, 2 * top[GROUP]))


def wishart_precision():
    precision = bd.sample("precision", dist.Wishart(4.0, scale_matrix=SHAPE))
    bd.sample("y", dist.MultivariateNormal(jnp.ones(2), precision_matrix=precision), shape=3)


def normal_inverse_wishart():
    covariance = bd.sample("covariance", dist.InverseWishart(5.0, scale_matrix=SHAPE))
    mean = bd.sample("mean", dist.MultivariateNormal(jnp.zeros(2), covariance / 2))
    bd.sample("y", dist.MultivariateNormal(mean, covariance), shape=3)


def regression():
    b = bd.sample("b", dist.Normal(0.5, 1.0), shape=2)
    bd.sample("y", dist.Normal(X @ b, 0.7))


def varying_intercepts():
    mean = bd.sample("mean", dist.Normal(0.0, 1.0))
    effect = bd.sample("effect", dist.Normal(mean, 0.8), shape=12)
    bd.sample("y", dist.Normal(effect[np.arange(20) % 12], 1.0))


def centred():
    scale = bd.sample("scale", dist.HalfNormal(1.0))
    effect = bd.sample("effect", dist.Normal(0.5, scale), shape=3)
    bd.sample("y", dist.Normal(effect[GROUP], 1.0))


def non_centred():
    scale = bd.sample("scale", dist.HalfNormal(1.0))
    white = bd.sample("white", dist.Normal(0.0, 1.0), shape=3)
    bd.sample("y", dist.Poisson(jnp.exp(0.5 + scale * white[GROUP])))


def mixture():
    weight = bd.sample("weight", dist.Dirichlet(np.ones(3)))
    mean = bd.sample("mean", dist.Normal(np.array([-2.0, 0, 2]), 1.0))
    z = bd.sample("z", dist.Categorical(weight), shape=10)
    bd.sample("y", dist.Normal(mean[z], 1.0))


def many_values():
    k = bd.sample("k", dist.DiscreteUniform(3, 22), shape=2)
    bd.sample("y", dist.Poisson(k))


def tied_pairs():
    a = bd.sample("a", dist.Bernoulli(0.3), shape=2)
    b = bd.sample("b", dist.Binomial(2, 0.6), shape=2)
    bd.sample("y", dist.Normal(a + b, 0.5))


def discrete_ring():
    spin = bd.sample("spin", dist.Bernoulli(0.4), shape=15)
    bd.sample("y", dist.Normal(spin + jnp.roll(spin, 1), 0.7))


def discrete_total():
    on = bd.sample("on", dist.Bernoulli(0.4), shape=14)
    bd.sample("y", dist.Poisson(0.2 + on @ np.r_[4.0, 3.0, np.full(12, 0.2)]), shape=2)


def count():
    n = bd.sample("n", dist.Poisson(6.0), shape=2)
    bd.sample("y", dist.Binomial(n, 0.5))


def fixed_total():
    z = bd.sample("z", dist.Multinomial(6, np.array([0.2, 0.3, 0.5])))
    bd.sample("y", dist.Normal(z, 1.0))


def observed_sum():
    a = bd.sample("a", dist.Poisson(bd.sample("first", dist.Gamma(4.0, 1.0))))
    b = bd.sample("b", dist.Poisson(bd.sample("second", dist.LogNormal(1.5, 0.7))))
    bd.observe("y", dist.Delta(a + b), None)


def bounded():
    p = bd.sample("p", dist.Uniform(0.2, 3.0), shape=2)
    bd.sample("y", dist.Normal(p**2, 1.5))


def ring():
    x = bd.sample("x", dist.Gamma(2.0, 1.0), shape=3)
    bd.sample("y", dist.Normal(x - jnp.roll(x, 1), 0.7))


def logistic():
    b = bd.sample("b", dist.Normal(0.0, 1.5), shape=2)
    bd.sample("y", dist.Binomial(4, logits=X @ b))


def nested_support():
    top = bd.sample("top", dist.Gamma(2.0, 1.0))
    u = bd.sample("u", dist.Uniform(0.0, top))
    bd.sample("y", dist.Poisson(u), shape=2)


def simplex():
    w = bd.sample("w", dist.Dirichlet(np.array([1.0, 2.0, 3.0])))
    bd.sample("y", dist.Normal(w, 0.3))


def rate():
    t = bd.sample("t", dist.Gamma(2.0, 1.0), shape=2)
    bd.sample("y", dist.Poisson(t))


def centred_counts():
    mean, scale = bd.sample("mean", dist.Normal(0.0, 1.0)), bd.sample("scale", dist.HalfNormal(1.0))
    bd.sample("y", dist.Binomial(3, logits=bd.sample("effect", dist.Normal(mean, scale), shape=6)))


def positive_effects():
    scale = bd.sample("scale", dist.HalfNormal(0.7))
    bd.sample("y", dist.Normal(bd.sample("effect", dist.LogNormal(0.3, scale), shape=3), 1.0))


def two_scales():
    scale, error = (bd.sample(name, dist.HalfNormal(1.0)) for name in ("scale", "error"))
    white = bd.sample("white", dist.Normal(0.0, 1.0), shape=3)
    bd.sample("y", dist.LogNormal(bd.sample("mean", dist.Normal(0.0, 1.0)) + scale * white[GROUP], error))


def crossed():
    mean = bd.sample("mean", dist.Normal(0.0, 1.0))
    u, v = bd.sample("u", dist.Normal(mean, 0.3), shape=70), bd.sample("v", dist.Normal(0.0, 0.3), shape=70)
    first, second = np.random.default_rng(0).integers(0, 70, (2, 500))
    bd.sample("y", dist.Normal(u[first] + v[second], 1.0))


def groups_with_an_intercept():
    effect = bd.sample("effect", dist.Normal(0.0, 1.0), shape=26)
    logits = bd.sample("intercept", dist.Normal(0.0, 1.0)) + effect[np.arange(260) % 26] + np.linspace(-1, 1, 260)
    bd.sample("y", dist.Bernoulli(logits=logits))


def groups_with_slopes():
    effect = bd.sample("effect", dist.Normal(0.0, 1.0), shape=26)
    slope, power = bd.sample("slope", dist.Normal(0.0, 1.0)), bd.sample("power", dist.Gamma(6.0, 6.0))
    bd.sample("y", dist.Bernoulli(logits=effect[np.arange(52) % 26] + slope * np.linspace(0.1, 2, 52) ** power))


def shape_and_rate():
    shape, rate = bd.sample("shape", dist.Gamma(4.0, 2.0)), bd.sample("rate", dist.Gamma(3.0, 1.0))
    bd.sample("y", dist.Gamma(shape, rate), shape=4)


def beta_binomial():
    a, b = (bd.sample(name, dist.Gamma(4.0, 2.0)) for name in "ab")
    bd.sample("y", dist.Binomial(5, bd.sample("p", dist.Beta(a, b), shape=3)))


def change_point():
    k, late = bd.sample("k", dist.DiscreteUniform(0, 20)), bd.sample("late", dist.Gamma(2.0, 1.0))
    bd.sample("y", dist.Poisson(jnp.where(np.arange(20) < k, 1.0, late)))


def hidden_states():
    table = bd.sample("table", dist.Dirichlet(np.array([[4.0, 1, 1], [1, 1, 4], [2, 1, 2]])))
    z = bd.sample("z", dist.Markov(dist.Categorical(np.ones(3) / 3), lambda z: dist.Categorical(table[z]), 5), shape=2)
    bd.sample("y", dist.Normal(z, 1.0))


def two_scanned_chains():
    tables = [bd.sample(f"table {k}", dist.Dirichlet(np.array([[3.0, 1], [2, 2]]))) for k in "ab"]
    means = bd.sample("means", dist.Normal(0, 1), shape=(2, 3))

    def step(carry, _):
        a, b = (bd.sample(k, dist.Categorical(table[at])) for k, table, at in zip("ab", tables, carry, strict=True))
        bd.sample("y", dist.Normal(means[a, b], 1.0))
        return (a, b), None

    scan(step, (0, 0), None, length=4)


def truncated_population():
    mean = bd.sample("mean", dist.Normal(0, 1))
    bd.sample("y", dist.Normal(bd.sample("x", dist.TruncatedNormal(mean, 0.7, low=0, high=2), shape=3), 0.5))


def walk_of_logits():
    scale = bd.sample("scale", dist.HalfNormal(1.0))
    bd.sample(
        "y", dist.Binomial(3, logits=bd.sample("x", dist.Markov(dist.Normal(0, 1), lambda x: dist.Normal(x, scale), 4)))
    )


def autoregression_of_logits():
    scale = bd.sample("scale", dist.HalfNormal(1.0))
    mean = bd.sample("mean", dist.Normal(0.5, 1.0))
    x = bd.sample("x", dist.Markov(dist.Normal(mean, scale), lambda x: dist.Normal((mean + x) / 2, scale), 4))
    bd.sample("y", dist.Binomial(3, logits=x))


def volatility():
    mean, scale = bd.sample("mean", dist.Normal(0.0, 0.5)), bd.sample("scale", dist.Uniform(0.1, 0.6))
    h = bd.sample("h", dist.Markov(dist.Normal(0, 1), lambda h: dist.Normal(0.9 * h, scale), 26))
    bd.sample("y", dist.Poisson(jnp.exp(mean + h)))


def local_level():
    scale, error = (bd.sample(name, dist.HalfNormal(1.0)) for name in ("scale", "error"))
    level = bd.sample("level", dist.Markov(dist.Normal(0, 1), lambda x: dist.Normal(x, scale), 24))
    bd.sample("y", dist.Normal(level[::8], error))


def horseshoe():
    scales, white = bd.sample("scales", dist.HalfCauchy(1.0), shape=4), bd.sample("white", dist.Normal(0, 1), shape=4)
    bd.sample("y", dist.Normal(np.c_[X, X**2] @ (bd.sample("overall", dist.HalfNormal(0.5)) * scales * white), 0.7))


def field():
    u = bd.sample("u", dist.ICAR([[0, 1], [1, 2], [2, 3]], bd.sample("scale", dist.HalfNormal(1.0)), size=5))
    bd.sample("y", dist.Binomial(3, logits=u))


def switches():
    on, b = bd.sample("on", dist.Bernoulli(0.3), shape=2), bd.sample("b", dist.Normal(0.3, 1.0), shape=2)
    bd.sample("y", dist.Normal(X @ (on * b) + X @ bd.sample("fixed", dist.Normal(0.2, 0.5), shape=2), 0.7))


def sticks():
    weight = bd.sample("weight", dist.StickBreaking(bd.sample("mass", dist.Gamma(3.0, 2.0)), 4))
    mean, z = bd.sample("mean", dist.Normal(0.0, 2.0), shape=4), bd.sample("z", dist.Categorical(weight), shape=8)
    bd.sample("y", dist.Normal(mean[z], 1.0))


LOG_WALK = Metropolis(lambda t: dist.LogNormal(jnp.log(t), 0.8))
CASES = {
    "Gamma": (gamma_poisson, {}, "exact Gamma"),
    "inverse Gamma": (inverse_gamma_normal, {}, "exact inverse Gamma"),
    "Normal": (normal_normal, {}, "exact Normal"),
    "Beta": (beta_counts, {}, "exact Beta"),
    "Dirichlet": (dirichlet_labels, {}, "exact Dirichlet"),
    "Pareto": (pareto_uniform, {}, "exact Pareto"),
    "Wishart": (wishart_precision, {}, "exact Wishart"),
    "inverse Wishart": (normal_inverse_wishart, {}, "exact inverse Wishart"),
    "Gaussian, diagonalised": (regression, {}, "diagonal in a basis"),
    "Gaussian, sparse": (varying_intercepts, {}, "sparse"),
    "Gaussian, crossed": (crossed, {}, "each with 'mean', then of a common shift"),
    "effects summed out, slice": (centred, {}, "slice, with 'effect' summed out"),
    "effects summed out, block": (two_scales, {}, "random walk), with 'white', 'mean' summed out"),
    "a rate summed out": (shape_and_rate, {}, "with 'rate' summed out"),
    "children summed out": (beta_binomial, {}, "with 'p' summed out"),
    "interweaving, centred": (centred_counts, {}, "against a funnel"),
    "interweaving, log-normal": (positive_effects, {}, "against a funnel"),
    "interweaving, mean": (centred_counts, {}, "'mean' also moves"),
    "interweaving, random walk": (walk_of_logits, {}, "against a funnel"),
    "interweaving, autoregression": (autoregression_of_logits, {}, "against a funnel"),
    "interweaving, the mean of a chain": (autoregression_of_logits, {}, "'mean' also moves"),
    "interweaving, field": (field, {}, "against a funnel"),
    "fitted elements, and drift": (
        groups_with_an_intercept,
        {},
        "random walk), 26 in parallel; 'effect' also moves against",
    ),
    "sheared effects": (groups_with_slopes, {}, "'effect' follows"),
    "states summed out, in roots": (local_level, {}, "random walk), with 'level' summed out"),
    "stand-ins": (volatility, {}, "stand-ins (sparse); and on 'scale'"),
    "local scales": (horseshoe, {}, "scale held; the global scale also moves"),
    "change point": (change_point, {}, "by running sums"),
    "forward filtering": (hidden_states, {}, "forward filtering"),
    "switches": (switches, {}, "'fixed' summed out too"),
    "sticks": (sticks, {}, "exact stick-breaking"),
    "chains in a scan": (two_scanned_chains, {}, "components swap to suit the prior of 'table b', 'b'"),
    "a truncated population": (truncated_population, {}, "with 'x' summed out"),
    "swaps": (sticks, {}, "components swap"),
    "interweaving, non-centred": (non_centred, {}, "against a funnel"),
    "labels": (mixture, {}, "enumeration of 3 values, 10 in parallel"),
    "many values": (many_values, {}, "enumeration of 20 values"),
    "joint enumeration": (tied_pairs, {}, "joint enumeration of 6 states, 2 in parallel"),
    "enumeration by colours": (discrete_ring, {}, "in 3 colours"),
    "enumeration one at a time": (discrete_total, {}, "one at a time"),
    "integer slice": (count, {}, "integer slice, 2 in parallel"),
    "integer walk": (count, {"n": RandomWalk()}, "random-walk Metropolis, 2 in parallel"),
    "a fixed total, by a walk": (fixed_total, {"z": RandomWalk()}, "keep the sums"),
    "an observed sum": (observed_sum, {}, "keep the sums"),
    "slice in parallel": (bounded, {}, "slice, 2 in parallel"),
    "slice by colours": (ring, {"x": Slice()}, "in 3 colours"),
    "slice on a simplex": (simplex, {"w": Slice()}, "one coordinate at a time"),
    "slice with a moving support": (nested_support, {("top", "u"): Slice()}, "slice by element"),
    "walk by element": (bounded, {"p": RandomWalk()}, "random-walk Metropolis, 2 in parallel"),
    "walk by block": (ring, {"x": RandomWalk(0.7)}, "random-walk Metropolis on 3"),
    "fitted proposal": (logistic, {}, "a fitted proposal"),
    "fitted proposal with a moving support": (nested_support, {}, "a fitted proposal"),
    "NUTS": (simplex, {"w": NUTS()}, "NUTS on 2"),
    "NUTS beside another step": (centred, {"effect": NUTS()}, "NUTS on 3"),
    "independence": (
        rate,
        {"t": Independence(dist.Exponential(0.5))},
        "independence Metropolis from your proposal, 2 in",
    ),
    "own proposal": (rate, {"t": LOG_WALK}, "Metropolis from your proposal, 2 in parallel"),
    "own proposal that leaves the support": (rate, {"t": Metropolis(lambda t: dist.Normal(t.mean(), 1.5))}, "proposal"),
}


@pytest.mark.parametrize("case", CASES)
def test_kernel_keeps_the_joint_distribution_and_a_planted_fault_does_not(case):
    function, kernels, words = CASES[case]
    model = bd.model(function)()
    steps = plan_given_data(model, kernels)
    assert any(words in step.kernel for step in steps), steps
    z, moved = largest_z(model, [step.transition for step in steps])
    assert z < LARGEST_Z
    assert moved > 0.3
    suspects = [step.transition for step in steps if words in step.kernel]
    if isinstance(suspects[0], Interweaving):  # on its own, since the site's other move would mend most of a fault
        suspects = [suspects[0].extra]
        assert largest_z(model, suspects)[0] < LARGEST_Z
    with float64():
        faulty = [(with_wrong_jacobian if "interweaving" in case else with_fault)(suspect) for suspect in suspects]
    faulty += [step.transition for step in steps if "summed out" in words and words not in step.kernel]
    assert largest_z(model, faulty)[0] > LARGEST_Z


@pytest.mark.parametrize(
    ("function", "kernels"),
    [(bounded, {}), (simplex, {"w": Slice()}), (simplex, {"w": NUTS()}), (centred, {"effect": NUTS()})],
)
def test_kernels_for_many_chains(function, kernels):
    model = bd.model(function)()
    steps = plan_given_data(model, kernels)
    first = steps[0].transition
    first = (Hamiltonian(first.target) if isinstance(first, NoUTurn) else first).for_many_chains()
    assert first != steps[0].transition
    z, moved = largest_z(model, [first, *(step.transition for step in steps[1:])])
    assert z < LARGEST_Z
    assert moved > 0.3
    with float64():
        faulty = with_fault(first)
    assert largest_z(model, [faulty])[0] > LARGEST_Z


def test_a_rate_that_follows_its_count_keeps_the_joint_distribution_and_a_planted_fault_does_not():
    model = bd.model(observed_sum)()
    (move,) = (step.transition for step in plan_given_data(model, kind="joint_counts") if "following" in step.kernel)
    assert largest_z(model, [move])[0] < LARGEST_Z
    with float64():
        faulty = with_fault(move)
    assert largest_z(model, [faulty])[0] > LARGEST_Z


def sites_over_seasons():
    stays, p = bd.sample("stays", dist.Beta(2.0, 2.0)), bd.sample("p", dist.Beta(2.0, 2.0))
    z = bd.sample("z", dist.Markov(dist.Bernoulli(0.5).expand([2]), lambda z: dist.Bernoulli(0.1 + 0.8 * z * stays), 6))
    bd.sample("y", dist.Binomial(2, z * p))


def test_summing_out_keeps_the_joint_distribution_and_a_planted_fault_does_not():
    model = bd.model(sites_over_seasons)()
    rest, redraw = (step.transition for step in plan_given_data(model, kind="summed"))
    z, moved = largest_z(model, [rest, redraw])
    assert z < LARGEST_Z
    assert moved > 0.3
    with float64():
        faulty = with_fault(redraw)
    assert largest_z(model, [faulty])[0] > LARGEST_Z


def mixture_without_labels():
    weight, mean = bd.sample("weight", dist.Dirichlet(np.ones(2))), bd.sample("mean", dist.Normal(np.arange(2.0), 2.0))
    bd.sample("y", dist.MixtureSameFamily(dist.Categorical(weight), dist.Normal(mean, 1.0)), shape=12)


def test_added_labels_keep_the_joint_distribution_and_a_planted_fault_does_not():
    model = bd.model(mixture_without_labels)()
    labels, *others = (step.transition for step in plan_given_data(model, kind="unsummed"))
    z, moved = largest_z(model, [labels, *others])
    assert z < LARGEST_Z
    assert moved > 0.3
    with float64():
        faulty = with_fault(labels)
    assert largest_z(model, [faulty, *others])[0] > LARGEST_Z


def respondents():
    mean = bd.sample("mean", dist.Normal(0.0, 1.0), shape=2)
    b = bd.sample("b", dist.MultivariateNormal(mean, SHAPE), shape=26)
    bd.sample("y", dist.Binomial(3, logits=b @ X.T))


def test_units_keep_the_joint_distribution_under_any_stand_in_and_a_planted_fault_does_not(monkeypatch):
    model = bd.model(respondents)()
    *others, units = (step.transition for step in plan_given_data(model))
    tuning = np.multiply.outer([[1.0, -0.4], [-0.4, 0.5]], np.ones(26)), np.full((2, 26), 0.7), np.resize([0.6, 1], 26)
    monkeypatch.setattr(UnitMetropolis, "init", lambda self, _: ([{}], self._cleared(1, *tuning)))
    z, moved = largest_z(model, [*others, units])
    assert z < LARGEST_Z
    assert moved > 0.3
    with float64():
        faulty = with_fault(units)
    assert largest_z(model, [faulty])[0] > LARGEST_Z


def scales_and_correlations():
    scales = bd.sample("scales", dist.Uniform(0.5, 2.0), shape=(2, 3))
    tril = scales[..., None] * bd.sample("tril", dist.LKJCholesky(3, 2.0), shape=2)
    labels = bd.sample("y_labels", dist.Bernoulli(0.3), shape=12)
    bd.sample("y", dist.MultivariateNormal(jnp.ones(3), scale_tril=tril[labels]))


def test_whole_covariances_keep_the_joint_distribution_and_a_planted_fault_does_not():
    model = bd.model(scales_and_correlations)()
    (kernel,) = (step.transition.kernels[0] for step in plan_given_data(model) if "as one covariance" in step.kernel)
    z, moved = largest_z(model, [kernel])
    assert z < LARGEST_Z
    assert moved > 0.3
    with float64():
        faulty = dataclasses.replace(kernel, scatter=multiply(kernel.scatter, FAULT))
    assert largest_z(model, [faulty])[0] > LARGEST_Z


def heavy_tails(family):
    def function():
        b = bd.sample("b", dist.Laplace(0.3, 0.8), shape=2)
        variance = bd.sample("variance", dist.InverseGamma(3.0, 2.0))
        bd.sample("y", family(X @ b, jnp.sqrt(variance)))

    return bd.model(function)()


@pytest.mark.parametrize(
    "family",
    [dist.Cauchy, dist.Laplace, lambda *place: dist.StudentT(1 + bd.sample("df", dist.Gamma(2.0, 1.0)), *place)],
    ids=["Cauchy", "Laplace", "Student's t"],
)
def test_augmentation_keeps_the_joint_distribution_and_a_planted_fault_does_not(family):
    model = heavy_tails(family)
    augmented, *others = plan_given_data(model, kind="augmented")
    assert (augmented.kind, set(augmented.sites)) == ("augmented_gibbs", {"b", "variance"})
    z, moved = largest_z(model, [augmented.transition, *(step.transition for step in others)])
    assert z < LARGEST_Z
    assert moved > 0.3
    with float64():
        faulty = with_fault(augmented.transition)
    assert largest_z(model, [faulty])[0] > LARGEST_Z


def squares():
    bd.sample("y", dist.Normal(bd.sample("x", dist.Normal(0.3, 1.0), shape=2) ** 2, 1.0))


def exchangeable_components():
    mean = bd.sample("mean", dist.Normal(0.0, 1.5), shape=2)
    bd.sample("y", dist.Normal(mean[bd.sample("z", dist.Bernoulli(0.5), shape=3)], 1.0))


@pytest.mark.parametrize("function", [squares, exchangeable_components])
def test_jumps_keep_the_joint_distribution_under_any_table_and_a_planted_fault_does_not(function):
    model = bd.model(function)()
    data = {"y": bd.simulate(model, draws=1, seed=0)["y"].values[0, 0]}
    shapes = {(-1.0, 0.5): [[0.5, 0], [0.4, 1.0]], (0.2, 1.5): [[-1.2, 0.3], [0, 0.6]], (-2.0, -1.0): np.eye(2)}
    modes = [Mode(np.array(centre), 0.0, np.array(root), -k) for k, (centre, root) in enumerate(shapes.items())]
    with float64():
        draft = first_draft(Program.of(model.statements, given=data), (), data)[0]
        (space,) = search_spaces(draft.program, draft.points)
        jump, faulty = (jump_between(each, modes) for each in (space, dataclasses.replace(space)))
        vars(faulty.space)["density"] = multiply(space.density, FAULT)
    z, moved = largest_z(model, [jump])
    assert z < LARGEST_Z
    assert moved > 0.3
    assert largest_z(model, [faulty])[0] > LARGEST_Z


def test_own_gibbs_step():
    model = bd.model(rate)()
    (step,) = plan_given_data(model, {"t": Gibbs(lambda values: dist.Gamma(2 + values["y"], 2.0))})
    assert largest_z(model, [step.transition])[0] < LARGEST_Z


def test_a_dropped_proposal_ratio_is_caught(monkeypatch):
    model = bd.model(rate)()
    (step,) = plan_given_data(model, {"t": LOG_WALK})
    monkeypatch.setattr(UserLaw, "log_density", lambda *_, **__: 0.0)
    assert largest_z(model, [step.transition])[0] > LARGEST_Z


def test_a_wrongly_parallel_update_is_caught():
    model = bd.model(ring)()
    (step,) = plan_given_data(model, {"x": Slice()})

    class AllFromTheOldValues(type(step.transition)):
        def step(self, values, state, noise, adaptation_rate):
            moved = [
                kernel.step(values, own, noise.fork(), adaptation_rate)[0]["x"]
                for kernel, own in zip(self.kernels, state, strict=True)
            ]
            return {"x": values["x"] + sum(each - values["x"] for each in moved)}, state

    assert largest_z(model, [AllFromTheOldValues(step.transition.kernels[0].kernels)])[0] > LARGEST_Z


def test_a_dropped_jacobian_is_caught(monkeypatch):
    honest = moves.transform_of
    monkeypatch.setattr(
        moves, "transform_of", lambda site: dataclasses.replace(honest(site), log_jacobian=site.variable)
    )
    model = bd.model(rate)()
    (step,) = plan_given_data(model, {"t": Slice()})
    assert largest_z(model, [step.transition])[0] > LARGEST_Z
