"""Each case makes up its data, and states its model twice: for NumPyro, and as a density on a grid in SciPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.experimental.ode import odeint
from numpyro import sample
from numpyro.contrib.control_flow import scan
from scipy import special, stats

from benchmarks.modes.judging import Case
from benchmarks.modes.quadrature import axis, gaussian, linear, on_grid, total

CASES = {}

normal, half_normal = stats.norm.logpdf, stats.halfnorm.logpdf


def log_normal(x, centre, spread):
    return normal(np.log(x), centre, spread) - np.log(x)


def _case(make):
    CASES[make.__name__] = lambda: make(np.random.default_rng(0))
    return make


def _means_of(*names):
    return lambda p: {name: getattr(p, name) for name in names}


def _bump(x, centre, width, xp=np):
    return xp.exp(-(((x - centre) / width) ** 2) / 2)


def _observe_mixture(y, weights, component, parameters, summed_out):
    with numpyro.plate("rows", len(y)):
        if summed_out:
            sample("y", dist.MixtureSameFamily(dist.Categorical(weights), component(parameters)), obs=y)
        else:
            sample("y", component(parameters[sample("z", dist.Categorical(weights))]), obs=y)


@_case
def sinusoid(rng):
    """One frequency among some 300 local modes, with an unknown phase."""
    t = np.sort(rng.uniform(0, 100, 24))
    y = 2 * np.cos(2 * np.pi * 2.63 * t + 1) + rng.normal(0, 0.5, 24)

    def model():
        f, phase = sample("f", dist.Uniform(0, 3)), sample("phase", dist.Uniform(-np.pi, np.pi))
        mean = sample("amplitude", dist.Weibull(5, 2)) * jnp.cos(2 * np.pi * f * t + phase)
        sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal(5))), obs=y)

    def density(f, sigma):  # a Rayleigh amplitude and a uniform phase are two Normal coefficients
        waves = [5 / np.sqrt(2) * wave(2 * np.pi * f * t) for wave in (np.cos, np.sin)]
        return linear(y, waves, sigma) + half_normal(sigma, 0, 5)

    grid = partial(on_grid, density, f=axis(0, 3, count=15_000), sigma=axis(0.15, 3, count=60))
    return Case(model, grid, lambda p: {"at 2.63": abs(p.f - 2.63) < 0.005, "f": p.f, "sigma": p.sigma})


@_case
def aliasing(rng):
    """A star seen at nearly the same hour each night, so that four frequencies fit."""
    t = np.sort(rng.choice(40, 30, replace=False)) + rng.normal(0, 0.005, 30)
    y = 12 + 0.8 * np.sin(2 * np.pi * 0.23 * t + 0.5) + rng.normal(0, 0.3, 30)

    def model():
        angle = 2 * np.pi * sample("f", dist.LogUniform(0.05, 2)) * t
        a, b = sample("a", dist.Normal(0, 2)), sample("b", dist.Normal(0, 2))
        mean = sample("level", dist.Normal(0, 20)) + a * jnp.cos(angle) + b * jnp.sin(angle)
        sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal(1))), obs=y)

    def density(f, sigma):
        columns = [20, 2 * np.cos(2 * np.pi * f * t), 2 * np.sin(2 * np.pi * f * t)]
        return linear(y, columns, sigma) - np.log(f) + half_normal(sigma)

    def checks(p):
        modes = {f"at {alias}": abs(p.f - alias) < 0.05 for alias in (0.23, 0.77, 1.23, 1.77)}
        return modes | {"folded f": abs(p.f - np.round(p.f)), "sigma": p.sigma}

    return Case(model, partial(on_grid, density, f=axis(0.05, 2, count=5000), sigma=axis(0.1, 1.2)), checks)


@_case
def mirror(rng):
    """A detector reads the square of a field, so only the prior has a view on its sign."""
    x = np.linspace(-1, 3, 30)
    y = (1.5 + 2.2 * x) ** 2 + rng.normal(0, 2, 30)

    def model():
        field = sample("offset", dist.Normal(0, 10)) + sample("gain", dist.Normal(2, 2.5)) * x
        sample("y", dist.Normal(field**2, sample("sigma", dist.HalfNormal(10))), obs=y)

    def density(offset, gain, sigma):
        prior = normal(offset, 0, 10) + normal(gain, 2, 2.5) + half_normal(sigma, 0, 10)
        return gaussian(y, (offset + gain * x) ** 2, sigma) + prior

    both = axis(-10, 10, (-2.8, -1), (1, 2.8), count=100)
    grid = partial(on_grid, density, offset=both, gain=both, sigma=axis(0.7, 5))
    return Case(model, grid, lambda p: {"positive": p.gain > 0, "size of gain": abs(p.gain), "sigma": p.sigma})


@_case
def factor(rng):
    """Three loadings and 60 latent scores can all change sign together."""
    y = rng.normal(size=(60, 1)) * [1.2, 1, 0.9] + rng.normal(0, 0.5, (60, 3))

    def model():
        loading = sample("loading", dist.Normal(0.5, 1).expand([3]))
        score = sample("score", dist.Normal(0, 1).expand([60]))
        sample("y", dist.Normal(score[:, None] * loading, sample("sigma", dist.HalfNormal(2))), obs=y)

    def density(loading0, loading1, loading2, sigma):  # each row is Normal, with covariance ll' + sigma^2 I
        loading = np.concatenate(np.broadcast_arrays(loading0, loading1, loading2), -1)
        variance = total(loading**2) + sigma**2
        squares = (np.sum(y**2) - total(loading @ (y.T @ y) * loading) / variance) / sigma**2
        prior = total(normal(loading, 0.5, 1)) + half_normal(sigma, 0, 2)
        return -squares / 2 - 30 * np.log(variance * sigma**4) + prior

    axes = {f"loading{k}": axis(-2, 2, count=60) for k in range(3)}
    grid = partial(on_grid, density, **axes, sigma=axis(0.35, 0.75, count=16))
    return Case(model, grid, lambda p: {"positive": p.loading0 > 0, "size": abs(p.loading0), "sigma": p.sigma})


@_case
def ranges(rng):
    """A source located by its distances from sensors along a nearly straight road."""
    east, north = np.linspace(0, 140, 8), rng.normal(0, 0.3, 8)
    y = np.hypot(95 - east, 40 - north) + rng.normal(0, 1, 8)

    def model():
        source = sample("source", dist.Normal(0, 200).expand([2]))
        distance = jnp.hypot(source[0] - east, source[1] - north)
        sample("y", dist.Normal(distance, sample("sigma", dist.LogNormal(0, 0.5))), obs=y)

    def density(source0, source1, sigma):
        prior = normal(source0, 0, 200) + normal(source1, 0, 200) + log_normal(sigma, 0, 0.5)
        return gaussian(y, np.hypot(source0 - east, source1 - north), sigma) + prior

    axes = {"source0": axis(-200, 300, (90, 100), count=60), "source1": axis(-200, 200, (-45, -35), (35, 45), count=60)}
    grid = partial(on_grid, density, **axes, sigma=axis(0.1, 10, log=True))
    return Case(model, grid, lambda p: {"north": p.source1 > 0, "along": p.source0, "across": abs(p.source1)})


@_case
def break_point(rng):
    """One shift of level is fitted to a series that has two."""
    year = np.arange(1900.0, 2020)
    y = 10 + (year > 1938) + 1.2 * (year > 1981) + rng.normal(0, 0.3, 120)

    def model():
        after = jax.nn.sigmoid(year - sample("when", dist.Uniform(1900, 2020)))
        mean = sample("level", dist.Normal(0, 100)) + sample("shift", dist.Normal(0, 10)) * after
        sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal(5))), obs=y)

    def density(when, sigma):
        return linear(y, [100, 10 * special.expit(year - when)], sigma) + half_normal(sigma, 0, 5)

    grid = partial(on_grid, density, when=axis(1900, 2020, count=1200), sigma=axis(0.3, 1))
    return Case(model, grid, lambda p: {"early": p.when < 1960, "when": p.when, "sigma": p.sigma})


@_case
def cauchy(rng):
    """The location of readings of known precision that fall in two clusters."""
    y = np.r_[rng.normal(23, 0.5, 10), rng.normal(41, 0.5, 10)]

    def model():
        sample("y", dist.Cauchy(sample("mu", dist.Normal(0, 100)), 0.5), obs=y)

    def density(mu):
        return total(stats.cauchy.logpdf(y, mu, 0.5)) + normal(mu, 0, 100)

    grid = partial(on_grid, density, mu=axis(-50, 100, count=6000))
    return Case(model, grid, lambda p: {"lower": p.mu < 32, "distance from 32": abs(p.mu - 32)})


@_case
def scalar_mixture(rng):
    """Two means are scalar sites whose priors favour one labelling and allow the other."""
    y = np.r_[rng.normal(54, 5, 20), rng.normal(82, 5, 40)]

    def model(summed_out=False):
        means = jnp.stack([sample("short", dist.Normal(50, 20)), sample("long", dist.Normal(70, 20))])
        w, sigma = sample("w", dist.Beta(2, 2)), sample("sigma", dist.HalfNormal(20))
        _observe_mixture(y, jnp.stack([w, 1 - w]), lambda mean: dist.Normal(mean, sigma), means, summed_out)

    def density(short, long, w, sigma):
        rows = w * stats.norm.pdf(y, short, sigma) + (1 - w) * stats.norm.pdf(y, long, sigma)
        prior = normal(short, 50, 20) + normal(long, 70, 20) + np.log(w * (1 - w)) + half_normal(sigma, 0, 20)
        return total(np.log(rows)) + prior

    def checks(p):
        return {"in order": p.short < p.long, "upper mean": np.maximum(p.short, p.long), "w": p.w, "sigma": p.sigma}

    means = axis(46, 89, count=54)
    grid = partial(on_grid, density, short=means, long=means, w=axis(0.1, 0.9, count=14), sigma=axis(3, 8, count=12))
    return Case(model, grid, checks, partial(model, summed_out=True))


@_case
def too_few_components(rng):
    """Two Poisson components for three clusters: the middle one can join either neighbour."""
    y = np.concatenate([rng.poisson(rate, 15) for rate in (8, 40, 96)])

    def model(summed_out=False):
        rate = sample("rate", dist.Exponential(0.02).expand([2]))
        weights = sample("w", dist.Dirichlet(np.ones(2)))
        _observe_mixture(y, weights, dist.Poisson, rate, summed_out)

    def density(rate0, rate1, w):  # only the labelling with the lower rate first, as the checks ignore labels
        first, second = stats.poisson.logpmf(y, rate0), stats.poisson.logpmf(y, rate1)
        return total(np.logaddexp(np.log(w) + first, np.log1p(-w) + second)) - 0.02 * (rate0 + rate1)

    def checks(p):
        lower = np.minimum(p.rate0, p.rate1)
        return {"middle joins the lowest": lower > 16, "lower": lower, "upper": np.maximum(p.rate0, p.rate1)}

    axes = {"rate0": axis(3, 35, count=80), "rate1": axis(50, 125, count=80), "w": axis(0.03, 0.97, count=24)}
    return Case(model, partial(on_grid, density, **axes), checks, partial(model, summed_out=True))


@_case
def hidden_markov(rng):
    """Three levels of a current, whose priors say which is which."""
    path = np.repeat([1, 0, 2, 1, 2, 0, 1, 0], [9, 6, 8, 5, 10, 7, 9, 6])
    y = rng.normal(np.array([11, 15.5, 19.5])[path], 0.35)
    centres = np.array([12.0, 15, 18])

    def model(summed_out=False):
        mu, sigma = sample("mu", dist.Normal(centres, 1)), sample("sigma", dist.HalfNormal(2))
        table = sample("P", dist.Dirichlet(np.ones(3)).expand([3]))

        def step(chances, value):
            state = sample("z", dist.Categorical(chances))
            sample("y", dist.Normal(mu[state], sigma), obs=value)
            return table[state], None

        def forward(chances, likelihoods):
            joint = chances * likelihoods
            return joint @ table / joint.sum(), jnp.log(joint.sum())

        if summed_out:
            logs = dist.Normal(mu, sigma).log_prob(y[:, None])
            largest = logs.max(1, keepdims=True)
            _, terms = jax.lax.scan(forward, jnp.ones(3) / 3, jnp.exp(logs - largest))
            numpyro.factor("y", terms.sum() + largest.sum())
        else:
            scan(step, jnp.ones(3) / 3, y)

    def density(mu0, mu1, mu2, sigma, P00):
        # Levels 11 sd apart leave no doubt of the path, and the other labellings are at least 11 nats down.
        levels = enumerate((mu0, mu1, mu2))
        logs = sum(gaussian(y[path == k], mu, sigma) + normal(mu, centres[k], 1) for k, mu in levels)
        stays = path[1:][path[:-1] == 0] == 0
        return logs + half_normal(sigma, 0, 2) + stats.beta.logpdf(P00, 1 + stays.sum(), 2 + (~stays).sum())

    axes = {f"mu{k}": y[path == k].mean() + axis(-0.5, 0.5, count=18) for k in range(3)}
    grid = partial(on_grid, density, **axes, sigma=axis(0.18, 0.6, count=18), P00=axis(0.2, 0.999, count=24))
    return Case(model, grid, _means_of(*axes, "sigma", "P00"), partial(model, summed_out=True))


@_case
def two_exponentials(rng):
    """A fast and a slow decay, which the priors barely tell apart."""
    t = np.geomspace(0.05, 30, 20)
    y = 60 * np.exp(-2 * t) + 40 * np.exp(-0.15 * t) + rng.normal(0, 1, 20)

    def model():
        fast, slow = sample("fast", dist.LogNormal(0, 2)), sample("slow", dist.LogNormal(-1, 2))
        size = sample("size", dist.Normal(0, 100).expand([2]))
        mean = size[0] * jnp.exp(-fast * t) + size[1] * jnp.exp(-slow * t)
        sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal(10))), obs=y)

    def density(fast, slow, sigma):
        prior = log_normal(fast, 0, 2) + log_normal(slow, -1, 2) + half_normal(sigma, 0, 10)
        return linear(y, [100 * np.exp(-fast * t), 100 * np.exp(-slow * t)], sigma) + prior

    def checks(p):
        return {"in order": p.fast > p.slow, "lower rate": np.minimum(p.fast, p.slow), "sigma": p.sigma}

    rates = axis(1e-3, 100, (0.1, 0.22), (1.4, 2.9), count=60, log=True)
    return Case(model, partial(on_grid, density, fast=rates, slow=rates, sigma=axis(0.3, 10, log=True)), checks)


@_case
def peak_in_batches(rng):
    """A narrow peak, and a weaker one nearer the prior's centre, on a baseline that shifts in each of 30 batches."""
    x, batch = np.linspace(0, 60, 120), rng.permutation(120) % 30
    y = 5 + rng.normal(0, 1, 30)[batch] + 4 * _bump(x, 52, 0.8) + 2 * _bump(x, 24, 0.8) + rng.normal(0, 0.4, 120)

    def model():
        tau = sample("tau", dist.HalfNormal(5))
        baseline = sample("baseline", dist.Normal(sample("level", dist.Normal(0, 20)), tau).expand([30]))
        peak = sample("height", dist.Normal(0, 20)) * _bump(x, sample("centre", dist.Uniform(0, 60)), 0.8, jnp)
        sample("y", dist.Normal(baseline[batch] + peak, sample("sigma", dist.HalfNormal(5))), obs=y)

    def density(centre, tau, sigma):
        columns = [20, 20 * _bump(x, centre, 0.8), *(tau * (batch == k) for k in range(30))]
        return linear(y, columns, sigma) + half_normal(tau, 0, 5) + half_normal(sigma, 0, 5)

    axes = {"centre": axis(0, 60, (51, 53), count=80), "tau": axis(0.35, 2, count=20), "sigma": axis(0.3, 1.1)}
    return Case(model, partial(on_grid, density, **axes), _means_of(*axes))


@_case
def three_spectra(rng):
    """One vector site holds the place of a line in each of three spectra. The last has two lines that fit."""
    x = np.linspace(1000, 1400, 60)
    lines = [[(1352, 3), (1180, 1.5)], [(1046, 3), (1230, 2)], [(1110, 3), (1310, 3.3)]]
    y = np.array([sum(height * _bump(x, at, 8) for at, height in row) for row in lines]) + rng.normal(0, 0.3, (3, 60))

    def model():
        centre = sample("centre", dist.Uniform(1000, 1400).expand([3]))
        height = sample("height", dist.Normal(0, 10).expand([3]))
        sample("y", dist.Normal(height[:, None] * _bump(x, centre[:, None], 8, jnp), 0.3), obs=y)

    def density(**centres):
        return sum(linear(row, [10 * _bump(x, at, 8)], 0.3) for row, at in zip(y, centres.values(), strict=True))

    def checks(p):
        return {"centre0": p.centre0, "centre1": p.centre1, "last is low": p.centre2 < 1200}

    axes = {f"centre{k}": axis(1000, 1400, *((at - 6, at + 6) for at, _ in row)) for k, row in enumerate(lines)}
    return Case(model, partial(on_grid, density, **axes), checks)


@_case
def nanomolar(rng):
    """A dose-response curve with doses in molar, under priors that know nothing of that scale."""
    dose = np.repeat(np.geomspace(1e-11, 1e-6, 8), 2)
    y = 200 + 1500 / (1 + 4e-9 / dose) + rng.normal(0, 30, 16)

    def model():
        ec50, hill = sample("ec50", dist.HalfNormal(1)), sample("hill", dist.LogNormal(0, 0.5))
        bottom, top = sample("bottom", dist.Normal(0, 1e4)), sample("top", dist.Normal(0, 1e4))
        mean = bottom + (top - bottom) / (1 + (ec50 / dose) ** hill)
        sample("y", dist.Normal(mean, sample("sigma", dist.HalfCauchy(100))), obs=y)

    def density(ec50, hill, sigma):
        bound = 1 / (1 + (ec50 / dose) ** hill)
        prior = half_normal(ec50) + log_normal(hill, 0, 0.5) + stats.halfcauchy.logpdf(sigma, 0, 100)
        return linear(y, [1e4 * (1 - bound), 1e4 * bound], sigma) + prior

    def checks(p):
        return {"nanomolar": p.ec50 < 1e-8, "hill": p.hill, "log sigma": np.log(p.sigma), "log ec50": np.log(p.ec50)}

    axes = {
        "ec50": axis(1e-13, 5, (2.5e-9, 6.5e-9), count=60, log=True),
        "hill": axis(0.03, 10, (0.7, 1.5), log=True),
        "sigma": axis(8, 2000, count=60, log=True),
    }
    return Case(model, partial(on_grid, density, **axes), checks)


@_case
def millions(rng):
    """A Poisson regression on the populations of cities, as they come."""
    people = rng.uniform(5e5, 9e6, 40)
    y = rng.poisson(np.exp(1 + 3e-7 * people))

    def model():
        a, b = sample("a", dist.Normal(0, 10)), sample("b", dist.Normal(0, 10))
        sample("y", dist.Poisson(jnp.exp(a + b * people)), obs=y)

    def density(a, b):
        return total(stats.poisson.logpmf(y, np.exp(a + b * people))) + normal(a, 0, 10) + normal(b, 0, 10)

    grid = partial(on_grid, density, a=axis(0, 2, count=120), b=axis(1.5e-7, 4.5e-7, count=120))
    return Case(model, grid, _means_of("a", "b"))


@_case
def oscillator(rng):
    """A damped spring, solved as an ODE, that swings faster than its prior expects."""
    t = np.r_[0, np.sort(rng.uniform(0, 4, 11))]

    def position(omega, damping):
        turn = np.emath.sqrt(omega**2 - damping**2)
        return np.real(np.exp(-damping * t) * (np.cos(turn * t) + damping * t * np.sinc(turn * t / np.pi)))

    y = position(4.5, 0.2) + rng.normal(0, 0.1, 12)

    def motion(state, _, omega, damping):
        return jnp.stack([state[1], -(omega**2) * state[0] - 2 * damping * state[1]])

    def model():
        omega, damping = sample("omega", dist.LogNormal(0, 1)), sample("damping", dist.HalfNormal(0.5))
        path = odeint(motion, jnp.array([1.0, 0.0]), t, omega, damping, rtol=1e-4, atol=1e-4, mxstep=100)
        sample("y", dist.Normal(path[:, 0], 0.1), obs=y)

    def density(omega, damping):
        return gaussian(y, position(omega, damping), 0.1) + log_normal(omega, 0, 1) + half_normal(damping, 0, 0.5)

    grid = partial(on_grid, density, omega=axis(0.02, 50, count=2000, log=True), damping=axis(0, 1.5, count=100))
    return Case(model, grid, _means_of("omega", "damping"))
