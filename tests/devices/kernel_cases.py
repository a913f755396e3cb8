"""Small models that between them reach every kernel, with posterior moments found without bayesdsl.

Each function gives a `Part`. A case is several independent parts in one model, so that they are compiled together.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.kernels import NUTS, Gibbs, Independence, Metropolis, RandomWalk


@dataclass(frozen=True)
class Expectation:
    label: str
    statistic: Callable
    """From `{site: array (chain, draw, ...)}` to an array (chain, draw, ...)."""
    value: np.ndarray


@dataclass(frozen=True)
class Part:
    model: Callable[[], None]
    exact: Callable[[], list[Expectation]]
    steps: dict[str, str]
    """For some sites, words of the step that the part is meant to reach."""
    kernels: dict = field(default_factory=dict)
    switching: tuple[str, ...] = ()
    """Sites whose components are meant to change places. They are checked, but `fit` is not asked to judge them."""


# Exact answers


def moments(name, mean, variance):
    return [
        Expectation(f"mean of {name}", lambda draws: draws[name], mean),
        Expectation(f"variance of {name}", lambda draws: (draws[name] - mean) ** 2, variance),
    ]


def moments_of(name, law):
    return moments(name, law.mean(), law.var())


def covariance(first, second, first_mean, second_mean, value):
    def product(draws):
        return (draws[first] - first_mean) * (draws[second] - second_mean)

    return [Expectation(f"covariance of {first} and {second}", product, value)]


def neighbours_covariance(name, mean, value):
    def product(draws):
        centred = draws[name] - mean
        return centred[..., :-1] * centred[..., 1:]

    return [Expectation(f"covariance of neighbours in {name}", product, value)]


def normalised(log_weights, axis=None):
    return special.softmax(log_weights, axis=axis)


def weighted(name, weights, values, variances=0.0):
    """Moments over a list of points or states. Given each, the site has mean `values` and these `variances`."""
    mean = np.tensordot(weights, values, 1)
    return moments(name, mean, np.tensordot(weights, (values - mean) ** 2 + variances, 1))


def weighted_covariance(first, second, weights, first_values, second_values):
    first_mean, second_mean = weights @ first_values, weights @ second_values
    value = weights @ ((first_values - first_mean) * (second_values - second_mean))
    return covariance(first, second, first_mean, second_mean, value)


def midpoints(low, high, count):
    return low + (np.arange(count) + 0.5) * (high - low) / count


def all_of(*axes):
    return np.array(list(itertools.product(*axes)))


def least_squares(*equations):
    """The mean, covariance and log evidence of x, where each (matrix, target, sd) says matrix @ x ~ N(target, sd)."""
    sd = np.concatenate([np.broadcast_to(sd, len(matrix)) for matrix, _, sd in equations])
    design = np.vstack([matrix for matrix, _, _ in equations]) / sd[:, None]
    target = np.concatenate([np.broadcast_to(target, len(matrix)) for matrix, target, _ in equations]) / sd
    spread = np.linalg.inv(design.T @ design)
    mean = spread @ design.T @ target
    return mean, spread, np.linalg.slogdet(spread)[1] / 2 - np.log(sd).sum() - ((design @ mean - target) ** 2).sum() / 2


def mixed_gaussians(solutions, log_prior=0.0):
    """The weight of each `least_squares` solution, and the mean and covariance of their mixture."""
    means, spreads, evidence = map(np.array, zip(*solutions, strict=True))
    weights = normalised(evidence + log_prior)
    mean = weights @ means
    return weights, mean, np.tensordot(weights, spreads, 1) + (means - mean).T * weights @ (means - mean)


def gaussian_vector(name, mean, spread):
    return moments(name, mean, np.diag(spread)) + neighbours_covariance(name, mean, np.diag(spread, 1))


def hidden_chain(name, states, first, transition, likelihood):
    """By the forward and backward recursions. For a continuous chain the states are a grid, and this is quadrature."""
    forward, backward = [first * likelihood[0]], [np.ones(len(states))]
    for early, late in zip(likelihood[1:], likelihood[:0:-1], strict=True):
        forward.append(forward[-1] / forward[-1].sum() @ transition * early)
        backward.insert(0, transition @ (late * backward[0] / backward[0].sum()))
    forward, backward = np.array(forward), np.array(backward)
    marginal = forward * backward / (forward * backward).sum(axis=1, keepdims=True)
    mean = marginal @ states
    centred, ahead = states - mean[:, None], likelihood * backward
    products = ((forward * centred)[:-1] @ transition * (ahead * centred)[1:]).sum(axis=1)
    products /= (forward[:-1] @ transition * ahead[1:]).sum(axis=1)
    return moments(name, mean, (marginal * centred**2).sum(axis=1)) + neighbours_covariance(name, mean, products)


def effects_given_shared(log_prior, log_density, effect):
    """Quadrature for effects that are independent given a shared point.

    `log_density` and `effect` are indexed (shared point, group, point of the effect). Gives the weights of the shared
    points, and the effects' means and variances given each.
    """
    weights = normalised(log_prior + special.logsumexp(log_density, axis=-1).sum(axis=-1))
    conditional = normalised(log_density, axis=-1)
    means = (conditional * effect).sum(axis=-1)
    return weights, means, (conditional * (effect - means[..., None]) ** 2).sum(axis=-1)


def bernoulli_logits(outcome, logits):
    return outcome * logits - np.logaddexp(0, logits)


def shuffled_groups(sizes):
    return np.random.default_rng(1).permutation(np.repeat(np.arange(len(sizes)), sizes))


RAGGED = np.array([1, 400, 0, 2, 1, 3, 60, 1, 2, 9, 1, 5])
"""Group sizes too unequal to be padded to one width."""
SHAPE = np.array([[2.0, 0.6, -0.3], [0.6, 1.0, 0.2], [-0.3, 0.2, 0.5]])


# Conjugate draws


def gamma_rates_of_ragged_groups():
    rng, group = np.random.default_rng(0), shuffled_groups(RAGGED)
    hours = rng.uniform(0.5, 2.0, group.size)
    counts = rng.poisson(hours * (0.5 + group / 4))

    def model():
        rate = bd.sample("rate", dist.Gamma(0.7, 1.5), shape=RAGGED.size)
        bd.observe("failures", dist.Poisson(rate[group] * hours), counts)
        bd.sample("next_failures", dist.Poisson(3 * rate[0]))

    def exact():
        law = stats.gamma(0.7 + np.bincount(group, counts), scale=1 / (1.5 + np.bincount(group, hours)))
        mean, variance = 3 * law.mean()[0], 9 * law.var()[0]
        return moments_of("rate", law) + moments("next_failures", mean, mean + variance)

    return Part(model, exact, {"rate": "exact Gamma draw, 12 in parallel", "next_failures": "from the prior"})


def inverse_gamma_variance():
    y = np.random.default_rng(0).normal(1.0, 2.0, 20)

    def model():
        bd.observe("spread_out", dist.Normal(1.0, jnp.sqrt(bd.sample("variance", dist.InverseGamma(3.0, 2.0)))), y)

    def exact():
        return moments_of("variance", stats.invgamma(3 + y.size / 2, scale=2 + ((y - 1) ** 2).sum() / 2))

    return Part(model, exact, {"variance": "exact inverse Gamma"})


def beta_chances():
    trials, wins = np.array([1, 5, 40, 3000]), np.array([0, 5, 13, 2100])

    def model():
        bd.observe("wins", dist.Binomial(trials, bd.sample("chance", dist.Beta(0.7, 2.0), shape=4)), wins)

    return Part(
        model, lambda: moments_of("chance", stats.beta(0.7 + wins, 2 + trials - wins)), {"chance": "exact Beta"}
    )


def dirichlet_shares():
    prior, votes = np.array([0.5, 1.0, 2.0, 0.8, 1.0, 3.0]), np.array([1, 1, 2, 5, 1, 4, 2, 1, 5, 1])

    def model():
        bd.observe("votes", dist.Categorical(bd.sample("share", dist.Dirichlet(prior))), votes)

    def exact():
        law = stats.dirichlet(prior + np.bincount(votes))
        return gaussian_vector("share", law.mean(), law.cov())

    return Part(model, exact, {"share": "exact Dirichlet"})


def wishart_precision():
    y = np.random.default_rng(0).normal(size=(6, 3))

    def model():
        precision = bd.sample("precision", dist.Wishart(4.0, scale_matrix=SHAPE))
        bd.observe("vectors", dist.MultivariateNormal(jnp.zeros(3), precision_matrix=precision), y)

    def exact():
        return moments_of("precision", stats.wishart(4 + len(y), np.linalg.inv(np.linalg.inv(SHAPE) + y.T @ y)))

    return Part(model, exact, {"precision": "exact Wishart"})


def pareto_bound():
    y = np.random.default_rng(0).uniform(0, 2, 12)

    def model():
        bd.observe("below", dist.Uniform(0.0, bd.sample("top", dist.Pareto(0.5, 3.0))), y)

    return Part(model, lambda: moments_of("top", stats.pareto(3 + y.size, scale=y.max())), {"top": "exact Pareto"})


def truncated_mean():
    def model():
        bd.observe("near", dist.Normal(bd.sample("floor", dist.TruncatedNormal(0.0, 1.0, low=0.0)), 1.0), -2.0)

    return Part(
        model, lambda: moments_of("floor", stats.truncnorm(2**0.5, np.inf, -1, 0.5**0.5)), {"floor": "truncated Normal"}
    )


# The layouts of the joint Gaussian draw


def collinear_regression():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(30, 5)) + 2 * rng.normal(size=(30, 1))
    y = rng.normal(x @ np.linspace(-1, 1, 5), 0.7)

    def model():
        bd.observe("response", dist.Normal(x @ bd.sample("beta", dist.Normal(0.5, 2.0), shape=5), 0.7), y)

    def exact():
        return gaussian_vector("beta", *least_squares((np.eye(5), 0.5, 2.0), (x, y, 0.7))[:2])

    return Part(model, exact, {"beta": "diagonal in a basis"})


def regression_with_a_moving_weight():
    """The variance of each row moves in its own way, so no fixed basis will do and each sweep factorises."""
    rng = np.random.default_rng(0)
    x, place = rng.normal(size=(40, 6)) + rng.normal(size=(40, 1)), np.linspace(-1, 1, 40)
    y = rng.normal(x.sum(axis=1), np.exp(0.5 * place))

    def model():
        gamma, fanning = bd.sample("gamma", dist.Normal(0.0, 2.0), shape=6), bd.sample("fanning", dist.Normal(0.0, 1.0))
        bd.observe("fanned", dist.Normal(x @ gamma, jnp.exp(fanning * place)), y)

    def exact():
        grid = midpoints(-2, 3, 200)
        solutions = [least_squares((np.eye(6), 0.0, 2.0), (x, y, np.exp(each * place))) for each in grid]
        weights, mean, spread = mixed_gaussians(solutions, stats.norm.logpdf(grid))
        return gaussian_vector("gamma", mean, spread) + weighted("fanning", weights, grid)

    return Part(model, exact, {"gamma": "(dense)", "fanning": "slice"})


def ragged_effects_and_their_scale():
    """The precision is diagonal."""
    rng, group = np.random.default_rng(0), shuffled_groups(RAGGED)
    y = rng.normal(rng.normal(size=RAGGED.size)[group], 1.0)

    def model():
        theta = bd.sample("theta", dist.Normal(0.0, bd.sample("tau", dist.HalfNormal(1.0))), shape=RAGGED.size)
        bd.observe("scores", dist.Normal(theta[group], 1.0), y)

    def exact():
        grid, each = midpoints(0, 5, 400), np.eye(RAGGED.size)
        solutions = [least_squares((each, 0.0, tau), (each[group], y, 1.0)) for tau in grid]
        weights, mean, spread = mixed_gaussians(solutions, stats.halfnorm.logpdf(grid))
        return moments("theta", mean, np.diag(spread)) + weighted("tau", weights, grid)

    return Part(model, exact, {"theta": "of 12 (sparse)", "tau": "slice, with 'theta' summed out"})


def a_line_for_each_group():
    """The precision has a block of two for each group."""
    sizes = np.r_[RAGGED, np.arange(28) % 5 + 1]
    rng, group, count = np.random.default_rng(0), shuffled_groups(sizes), sizes.size
    x = rng.normal(1.0, 1.0, group.size)
    y = rng.normal(1 + 0.05 * group * x, 0.8)

    def model():
        level, tilt = (bd.sample(name, dist.Normal(0.0, 1.5), shape=count) for name in ("level", "tilt"))
        bd.observe("lines", dist.Normal(level[group] + tilt[group] * x, 0.8), y)

    def exact():
        member = np.eye(count)[group]
        design = np.hstack([member, member * x[:, None]])
        mean, spread, _ = least_squares((np.eye(2 * count), 0.0, 1.5), (design, y, 0.8))
        means, variances = np.split(mean, 2), np.split(np.diag(spread), 2)
        return [
            *moments("level", means[0], variances[0]),
            *moments("tilt", means[1], variances[1]),
            *covariance("level", "tilt", *means, np.diag(spread, count)),
        ]

    return Part(model, exact, {"level": "of 80 (sparse)"})


def autoregression_with_an_offset():
    """The precision is a band, and the offset is its border."""
    length = 30
    y = 1 + np.sin(np.arange(length) / 4) + np.random.default_rng(0).normal(0, 0.7, length)

    def model():
        state = bd.sample("state", dist.Markov(dist.Normal(0.0, 1.0), lambda x: dist.Normal(0.9 * x, 0.4), length))
        bd.observe("readings", dist.Normal(bd.sample("offset", dist.Normal(0.0, 2.0)) + state, 0.7), y)

    def exact():
        state, offset = np.split(np.eye(length + 1), [length])
        mean, spread, _ = least_squares(
            (state[:1], 0.0, 1.0),
            (state[1:] - 0.9 * state[:-1], 0.0, 0.4),
            (offset, 0.0, 2.0),
            (state + offset, y, 0.7),
        )
        return gaussian_vector("state", mean[:-1], spread[:-1, :-1]) + moments("offset", mean[-1], spread[-1, -1])

    return Part(model, exact, {"state": "of 31 (sparse)"})


# Discrete sites


def few_and_many_values():
    counts, signal = np.array([6, 15]), np.array([-0.2, 0.5, 1.1])

    def model():
        bd.observe("arrivals", dist.Poisson(bd.sample("many", dist.DiscreteUniform(3, 22), shape=2)), counts)
        bd.observe("signal", dist.Normal(bd.sample("flag", dist.Bernoulli(0.3), shape=3), 0.7), signal)

    def exact():
        values = np.arange(3, 23)
        chances = normalised(stats.poisson.logpmf(counts[:, None], values), axis=1)
        mean, on = chances @ values, special.expit(special.logit(0.3) + (signal - 0.5) / 0.7**2)
        return moments("many", mean, chances @ values**2 - mean**2) + moments_of("flag", stats.bernoulli(on))

    return Part(model, exact, {"many": "enumeration of 20 values", "flag": "enumeration of 2 values"})


def tied_pair():
    def model():
        total = bd.sample("coin", dist.Bernoulli(0.3)) + bd.sample("pair", dist.Binomial(2, 0.6))
        bd.observe("total", dist.Normal(total, 0.5), 1.7)

    def exact():
        coin, pair = all_of(range(2), range(3)).T
        prior = stats.bernoulli.logpmf(coin, 0.3) + stats.binom.logpmf(pair, 2, 0.6)
        weights = normalised(prior + stats.norm.logpdf(1.7, coin + pair, 0.5))
        return [
            *weighted("coin", weights, coin),
            *weighted("pair", weights, pair),
            *weighted_covariance("coin", "pair", weights, coin, pair),
        ]

    return Part(model, exact, {"coin": "joint enumeration of 6 states"})


def change_point():
    year = np.arange(30)
    counts = np.random.default_rng(0).poisson(np.where(year < 17, 1.0, 2.5))

    def model():
        change, late = bd.sample("change", dist.DiscreteUniform(0, 29)), bd.sample("late", dist.Gamma(2.0, 1.0))
        bd.observe("accidents", dist.Poisson(jnp.where(year < change, 1.0, late)), counts)

    def exact():
        is_late = year >= year[:, None]
        shape, rate = 2 + is_late @ counts, 1 + is_late.sum(axis=1)
        weights = normalised(special.gammaln(shape) - shape * np.log(rate) - year)
        return weighted("change", weights, year) + weighted("late", weights, shape / rate, shape / rate**2)

    return Part(model, exact, {"change": "by running sums", "late": "exact Gamma"})


def hidden_states():
    table, y = np.array([[0.7, 0.2, 0.1], [0.1, 0.6, 0.3], [0.3, 0.1, 0.6]]), 1 + np.sin(np.arange(10))
    first, states = np.array([0.5, 0.3, 0.2]), np.arange(3)

    def model():
        chain = dist.Markov(dist.Categorical(first), lambda z: dist.Categorical(jnp.asarray(table)[z]), y.size)
        bd.observe("emitted", dist.Normal(bd.sample("regime", chain), 1.0), y)

    def exact():
        return hidden_chain("regime", states, first, table, stats.norm.pdf(y[:, None], states))

    return Part(model, exact, {"regime": "forward filtering"})


def unbounded_counts():
    seen = np.array([0, 7])

    def model():
        bd.observe("seen", dist.Binomial(bd.sample("animals", dist.Poisson(6.0), shape=2), 0.4), seen)

    return Part(model, lambda: moments_of("animals", stats.poisson([3.6, 3.6], loc=seen)), {"animals": "integer slice"})


def counts_with_an_observed_sum():
    shapes = np.array([0.5, 1.0, 2.0, 3.0, 5.0, 8.0, 13.0, 60.0])

    def model():
        by_cause = bd.sample("by cause", dist.Poisson(bd.sample("hazard", dist.Gamma(shapes, 1.0))))
        bd.observe("all causes", dist.Delta(by_cause.sum()), 120)

    def exact():
        return moments_of("by cause", stats.betabinom(120, shapes, shapes.sum() - shapes))

    return Part(model, exact, {"by cause": "with 'hazard' summed out"})


def variable_selection():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(15, 4)) + 0.7 * rng.normal(size=(15, 1))
    y = rng.normal(x @ [0.5, 0.0, -0.3, 0.0], 1.0)

    def model():
        on, size = bd.sample("on", dist.Bernoulli(0.4), shape=4), bd.sample("size", dist.Normal(0.0, 1.0), shape=4)
        bd.observe("selected", dist.Normal(x @ (on * size), 1.0), y)

    def exact():
        switches = all_of(*[range(2)] * 4)
        solutions = [least_squares((np.eye(4), 0.0, 1.0), (x * on, y, 1.0)) for on in switches]
        weights, mean, spread = mixed_gaussians(solutions, stats.bernoulli.logpmf(switches, 0.4).sum(axis=1))
        return weighted("on", weights, switches) + gaussian_vector("size", mean, spread)

    return Part(model, exact, {"on": "switches with its coefficient summed out"})


def repeated_counts():
    y = np.array([[3, 1, 2], [0, 0, 0], [4, 6, 3], [1, 2, 3]])

    def model():
        animals = bd.sample("animals", dist.Poisson(5.0), shape=4)
        bd.observe("sightings", dist.Binomial(animals[:, None], bd.sample("detection", dist.Beta(2.0, 2.0))), y)

    def exact():
        p, n = midpoints(0, 1, 200), np.arange(40)
        seen = stats.binom.logpmf(y[..., None], n, p[:, None, None, None]).sum(axis=2)
        weights, means, variances = effects_given_shared(
            stats.beta.logpdf(p, 2, 2), seen + stats.poisson.logpmf(n, 5), n
        )
        return weighted("detection", weights, p) + weighted("animals", weights, means, variances)

    return Part(model, exact, {"animals": "individuals never seen"})


def mixture_without_labels():
    y = np.array([-0.5, 0.2, 2.5, 3.0, 4.2])

    def model():
        far = dist.Normal(jnp.array([0.0, bd.sample("far", dist.Normal(2.0, 1.0))]), 1.0)
        bd.observe("near or far", dist.MixtureSameFamily(dist.Categorical(np.array([0.3, 0.7])), far), y)

    def exact():
        far = midpoints(-4, 8, 600)
        likelihood = 0.3 * stats.norm.pdf(y) + 0.7 * stats.norm.pdf(y, far[:, None])
        return weighted("far", normalised(stats.norm.logpdf(far, 2) + np.log(likelihood).sum(axis=1)), far)

    return Part(model, exact, {"near or far (label)": "enumeration of 2 values", "far": "exact Normal"})


def poisson_mixture(names, counts, shape, exposure):
    """The model, and its moments from a sum over all labellings."""
    weight_name, rate_name, label_name = names
    components = len(shape)

    def model():
        weight = bd.sample(weight_name, dist.Dirichlet(np.full(components, 2.0)))
        rate = bd.sample(rate_name, dist.Gamma(shape, 1.0))
        label = bd.sample(label_name, dist.Categorical(weight), shape=counts.size)
        bd.observe(f"counts by {label_name}", dist.Poisson((rate * exposure)[label]), counts)

    def exact():
        labels = all_of(*[range(components)] * counts.size)
        member = labels[:, None, :] == np.arange(components)[:, None]
        sizes, sums = member.sum(axis=-1), member @ counts
        shapes, rates = shape + sums, 1 + sizes * exposure
        evidence = special.gammaln(shapes) - shapes * np.log(rates) + sums * np.log(exposure)
        weights = normalised((evidence + special.gammaln(2 + sizes)).sum(axis=1))
        share = stats.beta(2 + sizes, 2 * components + counts.size - 2 - sizes)
        return [
            *weighted(label_name, weights, labels),
            *weighted(rate_name, weights, shapes / rates, shapes / rates**2),
            *weighted(weight_name, weights, share.mean(), share.var()),
        ]

    return model, exact


def six_labels():
    """Sums by label take another form past four labels. Known exposures keep the components in their places."""
    model, exact = poisson_mixture(
        ("mix", "intensity", "label"), np.array([0, 2, 3, 5, 8]), np.full(6, 3.0), np.linspace(0.5, 2.0, 6)
    )
    return Part(model, exact, {"label": "enumeration of 6 values", "intensity": "exact Gamma", "mix": "Dirichlet"})


def components_that_swap():
    """The priors differ so little that every labelling has mass, and the swaps go on after warm-up."""
    names = ("portion", "pace", "kind")
    model, exact = poisson_mixture(names, np.array([0, 1, 1, 6, 8, 9]), np.array([2.0, 2.5, 3.0]), 1.0)
    return Part(model, exact, {"kind": "components swap"}, switching=names)


# Metropolis and slice sampling


def bounded_elements():
    y = np.array([0.3, 6.0])

    def model():
        bd.observe("squares", dist.Normal(bd.sample("root", dist.Uniform(0.2, 3.0), shape=2) ** 2, 1.5), y)

    def exact():
        grid = midpoints(0.2, 3.0, 4000)
        chances = normalised(stats.norm.logpdf(y[:, None], grid**2, 1.5), axis=1)
        return moments("root", chances @ grid, chances @ grid**2 - (chances @ grid) ** 2)

    return Part(model, exact, {"root": "slice, 2 in parallel"})


def logistic_regression():
    dose, deaths = np.array([0.0, 0.5, 1.0, 2.0]), np.array([0, 1, 3, 5])

    def model():
        base, potency = (bd.sample(name, dist.Normal(0.0, 2.0)) for name in ("base", "potency"))
        bd.observe("deaths", dist.Binomial(5, logits=base + potency * dose), deaths)

    def exact():
        points = all_of(midpoints(-9, 5, 140), midpoints(-4, 11, 150))
        base, potency = points.T
        likelihood = stats.binom.logpmf(deaths, 5, special.expit(base[:, None] + potency[:, None] * dose))
        weights = normalised(likelihood.sum(axis=1) + stats.norm.logpdf(points, 0, 2).sum(axis=1))
        return [
            *weighted("base", weights, base),
            *weighted("potency", weights, potency),
            *weighted_covariance("base", "potency", weights, base, potency),
        ]

    return Part(model, exact, {"base": "Metropolis on 2 (a fitted proposal"})


def product_of_two_sites():
    """The data fix only the product, so the fitted proposal needs its slices."""

    def model():
        gain, signal = bd.sample("gain", dist.LogNormal(0.0, 0.7)), bd.sample("signal", dist.Normal(0.0, 2.0))
        bd.observe("detected", dist.Binomial(40, logits=gain * signal), 30)

    def exact():
        log_gain, logit = all_of(midpoints(-4, 4, 160), midpoints(-1, 4, 100)).T
        signal = logit / np.exp(log_gain)
        priors = stats.norm.logpdf(log_gain, 0, 0.7) + stats.norm.logpdf(signal, 0, 2) - log_gain
        weights = normalised(priors + stats.binom.logpmf(30, 40, special.expit(logit)))
        return weighted("signal", weights, signal)

    return Part(model, exact, {"gain": "Metropolis on 2 (a fitted proposal"})


def users_own_kernels():
    counts = np.array([1, 6])
    kernels = {
        "by_walk": RandomWalk(),
        "by_independence": Independence(dist.Exponential(0.3)),
        "by_proposal": Metropolis(lambda rate: dist.LogNormal(jnp.log(rate), 0.8)),
        "by_gibbs": Gibbs(lambda values: dist.Gamma(2.0 + values["counts by_gibbs"], 2.0)),
    }

    def model():
        for name in kernels:
            bd.observe(f"counts {name}", dist.Poisson(bd.sample(name, dist.Gamma(2.0, 1.0), shape=2)), counts)

    def exact():
        return [each for name in kernels for each in moments_of(name, stats.gamma(2 + counts, scale=0.5))]

    steps = {"by_walk": "random-walk", "by_independence": "independence", "by_proposal": "your proposal"}
    return Part(model, exact, steps, kernels)


def effects_in_a_funnel():
    hits = np.array([0, 2, 3, 5, 6, 8])

    def model():
        ability = bd.sample("ability", dist.Normal(0.0, bd.sample("width", dist.HalfNormal(1.0))), shape=hits.size)
        bd.observe("hits", dist.Binomial(8, logits=ability), hits)

    def exact():
        width, white = midpoints(0, 6, 300), midpoints(-8, 8, 400)
        ability = width[:, None, None] * white
        density = stats.norm.logpdf(white) + hits[:, None] * ability - 8 * np.logaddexp(0, ability)
        weights, means, variances = effects_given_shared(stats.halfnorm.logpdf(width), density, ability)
        return weighted("width", weights, width) + weighted("ability", weights, means, variances)

    return Part(model, exact, {"width": "against a funnel"})


def latent_traits():
    """Given the two loadings, the traits sum out in closed form."""
    rng, count = np.random.default_rng(0), 12
    marks = rng.normal(size=(count, 1)) * [1.0, 2.0] + rng.normal(size=(count, 2))

    def model():
        trait = bd.sample("trait", dist.Normal(0.0, 1.0), shape=(count, 1))
        bd.observe("marks", dist.Normal(trait * bd.sample("loading", dist.Normal(1.5, 0.4), shape=2), 1.0), marks)

    def exact():
        loading = all_of(*[midpoints(-1, 4, 100)] * 2)
        precision, pull = 1 + (loading**2).sum(axis=1, keepdims=True), loading @ marks.T
        by_trait = (pull**2 / precision - np.log(precision)) / 2
        weights = normalised(by_trait.sum(axis=1) + stats.norm.logpdf(loading, 1.5, 0.4).sum(axis=1))
        traits = weighted("trait", weights, (pull / precision)[..., None], 1 / precision[..., None])
        return weighted("loading", weights, loading) + traits

    return Part(model, exact, {"trait": "keeping their products"})


def respondents_with_two_tastes():
    rng, count, spread = np.random.default_rng(0), 26, SHAPE[:2, :2]
    offers = rng.normal(size=(count, 6, 3, 2))
    choices = (offers @ [1.0, -0.5] + rng.gumbel(size=(count, 6, 3))).argmax(axis=-1)

    def model():
        taste = bd.sample("taste", dist.MultivariateNormal(np.array([0.5, 0.0]), spread), shape=count)
        bd.observe("choices", dist.Categorical(logits=jnp.einsum("itak,ik->ita", offers, taste)), choices)

    def exact():
        grid = all_of(*[midpoints(-8, 8, 80)] * 2)
        chosen = np.take_along_axis(special.log_softmax(offers @ grid.T, axis=2), choices[..., None, None], 2)
        chances = normalised(chosen.sum(axis=(1, 2)) + stats.multivariate_normal([0.5, 0], spread).logpdf(grid), axis=1)
        return moments("taste", chances @ grid, chances @ grid**2 - (chances @ grid) ** 2)

    return Part(model, exact, {"taste": "vectors of 2 under Gaussian stand-ins, 26 in parallel"})


def scales_and_a_correlation():
    y = np.random.default_rng(0).normal(size=(15, 2)) @ SHAPE[:2, :2]

    def model():
        sd, tril = bd.sample("sd", dist.HalfNormal(2.0), shape=2), bd.sample("tril", dist.LKJCholesky(2, 2.0))
        bd.observe("pairs", dist.MultivariateNormal(jnp.zeros(2), scale_tril=sd[:, None] * tril), y)

    def exact():
        grid, (aa, ab, _, bb) = all_of(*[midpoints(0, 6, 70)] * 2, midpoints(-1, 1, 70)), (y.T @ y).ravel()
        a, b, r = grid.T
        squares = (aa / a**2 - 2 * r * ab / (a * b) + bb / b**2) / (1 - r**2)
        density = (1 - len(y) / 2) * np.log1p(-(r**2)) - len(y) * np.log(a * b) - squares / 2 - (a**2 + b**2) / 8
        weights = normalised(density)
        correlation = Expectation("correlation", lambda draws: draws["tril"][..., 1, 0], weights @ r)
        return [*weighted("sd", weights, grid[:, :2]), correlation]

    return Part(model, exact, {"tril": "as one covariance"})


def effects_with_many_rows():
    """Two shared coefficients make a block, which the effects follow."""
    rng, count = np.random.default_rng(0), 26
    group = np.arange(10 * count) % count
    x = rng.normal(group / count, 1.0)
    passed = rng.random(group.size) < special.expit(rng.normal(size=count)[group] + 0.5 * x)

    def model():
        school = bd.sample("school", dist.Normal(0.0, 1.0), shape=count)
        slope, bend = bd.sample("slope", dist.Normal(0.0, 1.0)), bd.sample("bend", dist.Normal(0.0, 0.5))
        bd.observe("passed", dist.Bernoulli(logits=school[group] + slope * x + bend * x**2), passed)

    def exact():
        points, school = all_of(midpoints(-1.5, 2.5, 40), midpoints(-1.5, 1.5, 40)), midpoints(-6, 6, 48)
        slope, bend = points.T
        by_row = bernoulli_logits(passed[:, None], (points @ np.array([x, x**2]))[..., None] + school)
        density = np.eye(count)[group].T @ by_row + stats.norm.logpdf(school)
        log_prior = stats.norm.logpdf(points, 0, [1.0, 0.5]).sum(axis=1)
        weights, means, variances = effects_given_shared(log_prior, density, school)
        return [
            *weighted("slope", weights, slope),
            *weighted("bend", weights, bend),
            *weighted("school", weights, means, variances),
        ]

    return Part(model, exact, {"school": "a random walk), 26 in parallel", "slope": "'school' follows"})


def counts_over_a_gaussian_chain():
    counts = np.random.default_rng(0).poisson(np.exp(np.sin(np.arange(30) / 4)))

    def model():
        chain = dist.Markov(dist.Normal(0.0, 1.0), lambda h: dist.Normal(0.8 * h, 0.5), counts.size)
        bd.observe("cases", dist.Poisson(jnp.exp(bd.sample("log_risk", chain))), counts)

    def exact():
        grid = midpoints(-6, 4, 200)
        transition = stats.norm.pdf(grid, 0.8 * grid[:, None], 0.5)
        likelihood = stats.poisson.pmf(counts[:, None], np.exp(grid))
        return hidden_chain("log_risk", grid, stats.norm.pdf(grid), transition, likelihood)

    return Part(model, exact, {"log_risk": "Gaussian stand-ins"})


# Gradients through `effect[group]`


def ragged_effects_under_nuts():
    rng, group = np.random.default_rng(0), shuffled_groups(RAGGED)
    cured = rng.random(group.size) < special.expit(rng.normal(size=RAGGED.size))[group]

    def model():
        clinic = bd.sample("clinic", dist.Normal(0.0, 1.0), shape=RAGGED.size)
        bd.observe("cured", dist.Bernoulli(logits=clinic[group]), cured)

    def exact():
        grid = midpoints(-8, 8, 800)
        density = np.eye(RAGGED.size)[group].T @ bernoulli_logits(cured[:, None], grid) + stats.norm.logpdf(grid)
        chances = normalised(density, axis=1)
        return moments("clinic", chances @ grid, chances @ grid**2 - (chances @ grid) ** 2)

    return Part(model, exact, {"clinic": "NUTS on 12"}, {"clinic": NUTS()})


def large_smooth_block():
    """Tied effects with no Gaussian prior, and too many for a fitted proposal: the planner must use gradients."""
    count = 84
    group = shuffled_groups(np.where(np.arange(count) % 28 == 5, 40, np.arange(count) % 4))
    sold = np.random.default_rng(0).random(group.size) < special.expit(np.sin(group / 6))

    def model():
        chain = dist.Markov(dist.Normal(0.0, 1.0), lambda x: dist.Logistic(0.6 * x, 0.4), count)
        bd.observe("sold", dist.Bernoulli(logits=bd.sample("week", chain)[group]), sold)

    def exact():
        grid = midpoints(-10, 10, 400)
        transition = stats.logistic.pdf(grid, 0.6 * grid[:, None], 0.4)
        likelihood = np.exp(np.eye(count)[group].T @ bernoulli_logits(sold[:, None], grid))
        return hidden_chain("week", grid, stats.norm.pdf(grid), transition, likelihood)

    return Part(model, exact, {"week": "on 84"})


def whitened(build, words="whitened"):
    return lambda: Part((part := build()).model, part.exact, dict.fromkeys(part.steps, words))


class Case:
    """Independent parts as one model."""

    def __init__(self, *builders):
        self.parts = [build() for build in builders]
        self.kernels = {name: kernel for part in self.parts for name, kernel in part.kernels.items()}
        self.steps = {name: words for part in self.parts for name, words in part.steps.items()}
        self.switching = {name for part in self.parts for name in part.switching}

    def model(self):
        def all_parts():
            for part in self.parts:
                part.model()

        return bd.model(all_parts)()

    def expectations(self):
        return [expectation for part in self.parts for expectation in part.exact()]


CASES = {
    "conjugate": Case(
        gamma_rates_of_ragged_groups,
        inverse_gamma_variance,
        beta_chances,
        dirichlet_shares,
        wishart_precision,
        pareto_bound,
        truncated_mean,
    ),
    "gaussian": Case(
        collinear_regression,
        regression_with_a_moving_weight,
        ragged_effects_and_their_scale,
        a_line_for_each_group,
        autoregression_with_an_offset,
    ),
    "discrete": Case(
        few_and_many_values, tied_pair, change_point, hidden_states, unbounded_counts, variable_selection, six_labels
    ),
    "summed": Case(repeated_counts),
    "labelled": Case(mixture_without_labels),
    "swaps": Case(components_that_swap, bounded_elements, counts_with_an_observed_sum),
    "metropolis": Case(logistic_regression, product_of_two_sites, users_own_kernels, counts_over_a_gaussian_chain),
    "effects": Case(effects_in_a_funnel, latent_traits, effects_with_many_rows),
    "units": Case(respondents_with_two_tastes, scales_and_a_correlation),
    "whitened": Case(*map(whitened, [effects_in_a_funnel, effects_with_many_rows])),
    "carried": Case(whitened(effects_in_a_funnel, "carried along")),
    "gradients": Case(ragged_effects_under_nuts, large_smooth_block),
}
