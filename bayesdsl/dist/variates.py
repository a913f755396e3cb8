"""Random variates that stay right at the extremes, in 64-bit mode."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from jax import lax

from bayesdsl.dist.densities import TRUNCATED, label_weights
from bayesdsl.dist.masses import between
from bayesdsl.dist.saddle_points import log_poisson
from bayesdsl.dist.scoring import unvalidated, unwrap
from bayesdsl.dist.supports import HURDLES, ZERO_INFLATED, support_of
from bayesdsl.numerics import lockstep
from bayesdsl.numerics.arrays import BELOW_ONE, HUGE, TINY, Array, Shape
from bayesdsl.numerics.elementary import log_sigmoid, log_sigmoid_of_negative
from bayesdsl.numerics.random import RandomStream
from bayesdsl.numerics.small_matrices import squared
from bayesdsl.numerics.vectorised import quickest_log, stored

_LONGEST_RUNNING_SUM = 32
_TRIES = 14  # each is accepted at least 95% of the time, so all fail once in 1e18
_MOST_REJECTIONS = 500
_RATE_TO_INVERT = 30.0


def gamma_above_one(random: RandomStream, shape: Array) -> Array:
    """Gamma(shape, 1) for shape >= 1, by the rejection method of Marsaglia and Tsang (2000)."""
    size, stream = jnp.shape(shape), random.fork()
    centre = shape - 1 / 3
    step = lax.rsqrt(9 * centre)

    def tried(number: Array) -> Array:
        """The variate over `centre`, or 0 if it is refused."""
        fresh = stream.at(number)
        normal = stored(fresh.normal(size))
        cube = (1 + step * normal) ** 3
        accepted = quickest_log(fresh.uniform(size)) < normal**2 / 2 + centre * (1 - cube + quickest_log(cube))
        return stored(jnp.where(accepted, cube, 0))

    def first_accepted(found: Array, next_try: Array) -> Array:
        return jnp.where(found == 0, next_try, found)

    if lockstep.is_on():
        return centre * functools.reduce(first_accepted, jax.vmap(tried)(np.arange(_TRIES)))
    return (
        centre
        * lax.while_loop(
            lambda state: (state[0] < _TRIES) & (state[1] == 0).any(),
            lambda state: (state[0] + 1, first_accepted(state[1], tried(state[0]))),
            (0, jnp.zeros(size)),
        )[1]
    )


def log_gamma(random: RandomStream, shape: Array) -> Array:
    """The log of Gamma(shape, 1), which is finite even where the variate would underflow."""
    return jnp.log(gamma_above_one(random, shape + 1)) + jnp.log(random.uniform(jnp.shape(shape))) / shape


def gamma(random: RandomStream, shape: Array, rate: Array) -> Array:
    boost = jnp.exp(jnp.log(random.uniform(jnp.shape(shape))) / shape)
    return jnp.clip(gamma_above_one(random, shape + 1) / rate * boost, TINY, HUGE)


def inverse_gamma(random: RandomStream, shape: Array, scale: Array) -> Array:
    return 1 / jnp.minimum(gamma(random, shape, scale), 1 / TINY)


def dirichlet(random: RandomStream, weights: Array) -> Array:
    return jnp.maximum(jax.nn.softmax(log_gamma(random, weights), axis=-1), TINY)


def beta(random: RandomStream, a: Array, b: Array) -> Array:
    logs = log_gamma(random, jnp.stack(jnp.broadcast_arrays(a, b)))
    return jnp.clip(jax.nn.sigmoid(logs[0] - logs[1]), TINY, BELOW_ONE)


def beta_within(random: RandomStream, a: Array, b: Array, low: Array = 0.0, high: Array = 1.0) -> Array:
    def log_density(logit: Array) -> Array:
        return a * log_sigmoid(logit) + b * log_sigmoid_of_negative(logit)

    low, high = jnp.maximum(low, 0), jnp.minimum(high, 1)
    ends = (jnp.log(end) - jnp.log1p(-end) for end in (low, high))
    logit = _log_concave(random, log_density, jnp.log(a / b), jnp.sqrt(1 / a + 1 / b), *ends)
    return jnp.clip(jax.nn.sigmoid(logit), jnp.maximum(low, TINY), jnp.minimum(high, BELOW_ONE))


def gamma_within(random: RandomStream, shape: Array, rate: Array, low: Array = 0.0, high: Array = np.inf) -> Array:
    def log_density(log: Array) -> Array:
        return shape * log - rate * jnp.exp(log)

    ends = jnp.log(jnp.maximum(low, 0)), jnp.log(high)
    log = _log_concave(random, log_density, jnp.log(shape / rate), lax.rsqrt(shape), *ends)
    return jnp.clip(jnp.exp(log), jnp.maximum(low, TINY), jnp.minimum(high, HUGE))


def normal_within(random: RandomStream, loc: Array, scale: Array, low: Array = -np.inf, high: Array = np.inf) -> Array:
    ends, centre = ((end - loc) / scale for end in (low, high)), jnp.zeros(loc.shape)
    return jnp.clip(loc + scale * _log_concave(random, lambda z: -z * z / 2, centre, centre + 1, *ends), low, high)


def _log_concave(
    random: RandomStream, log_density: Callable[[Array], Array], mode: Array, spread: Array, low: Array, high: Array
) -> Array:
    """Within bounds, by rejection, since inversion is far slower. It is NaN if no try is accepted.

    On each side of the mode the envelope is flat as far as some reach, and then follows the chord from the mode. Each
    try brings that reach nearer to where the density has fallen by one nat, so the `spread` need only be a guess.
    """
    mode, stream = jnp.clip(mode, low, high), random.fork()
    top, room = log_density(mode), jnp.stack([mode - low, high - mode])
    sides = np.array([-1.0, 1.0]).reshape(2, *(1,) * mode.ndim)

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, reach, found = state
        fresh, reach = stream.at(count), jnp.minimum(reach, room)
        fall = jnp.clip(top - log_density(mode + sides * reach), 1e-30, 1e30)
        length = 1 + jnp.where(reach < room, jnp.exp(-fall) / fall, 0)  # the envelope's area, in reaches
        is_right = fresh.uniform(mode.shape) * (reach * length).sum(0) > (reach * length)[0]
        step, slope, area = (jnp.where(is_right, each[1], each[0]) for each in (sides * reach, fall, length))
        flat = fresh.uniform(mode.shape) * area
        far = jnp.where(flat < 1, 0, 1 - jnp.log(fresh.uniform(mode.shape)) / slope)
        x = mode + step * jnp.where(flat < 1, flat, far)
        accepted = (x >= low) & (x <= high) & (jnp.log(fresh.uniform(mode.shape)) < log_density(x) - top + slope * far)
        return count + 1, reach * jnp.clip(lax.rsqrt(fall), 0.2, 4), jnp.where(accepted & jnp.isnan(found), x, found)

    start = 0, jnp.broadcast_to(spread, room.shape), jnp.full(mode.shape, jnp.nan)
    return lax.while_loop(lambda state: (state[0] < _MOST_REJECTIONS) & jnp.isnan(state[2]).any(), attempt, start)[2]


def pareto(random: RandomStream, scale: Array, alpha: Array) -> Array:
    return jnp.minimum(scale * random.uniform(jnp.shape(scale)) ** (-1 / alpha), HUGE)


def _bartlett(random: RandomStream, freedom: Array, size: int) -> Array:
    """The Cholesky factor of a standard Wishart matrix."""
    diagonal = jnp.sqrt(gamma(random, (freedom[..., None] - np.arange(size)) / 2, 0.5))
    return jnp.tril(random.normal((*freedom.shape, size, size)), -1) + diagonal[..., None] * np.eye(size)


def wishart(random: RandomStream, freedom: Array, rate_matrix: Array) -> Array:
    """Wishart with the inverse of `rate_matrix` for its scale."""
    factor = _bartlett(random, freedom, rate_matrix.shape[-1])
    return squared(lax.linalg.triangular_solve(jnp.linalg.cholesky(rate_matrix), factor.mT, lower=True))


def inverse_wishart(random: RandomStream, freedom: Array, scale_matrix: Array) -> Array:
    factor = _bartlett(random, freedom, scale_matrix.shape[-1])
    return squared(
        lax.linalg.triangular_solve(factor, jnp.linalg.cholesky(scale_matrix).mT, left_side=True, lower=True)
    )


def poisson(random: RandomStream, rate: Array) -> Array:
    rate = jnp.minimum(rate, 2.0**62)  # the count must fit an int64
    is_large = rate > _RATE_TO_INVERT
    return _by_rejection(random, jnp.where(is_large, rate, 0)) + _inverted(random, jnp.where(is_large, 0, rate))


def _by_rejection(random: RandomStream, rate: Array) -> Array:
    """A Poisson variate, for a rate of 0 or above 10, by the transformed rejection of Hörmann (1993)."""
    stream, whole, b = random.fork(), jnp.floor(rate), 0.931 + 2.53 * jnp.sqrt(rate)
    a, height = -0.059 + 0.02483 * b, 1.1239 + 1.1328 / (b - 3.4)

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        """The count is held as its excess over `whole`, so that a vast rate does not round it."""
        turn, found = state
        fresh = stream.at(turn)
        u = fresh.uniform(rate.shape) - 0.5
        edge = 0.5 - jnp.abs(u)
        excess = jnp.floor((2 * a / edge + b) * u + (rate - whole) + 0.43)
        log_mass = log_poisson(whole + excess, rate - whole - excess, jnp.log(rate))
        accepted = (excess >= -whole) & (jnp.log(fresh.uniform(rate.shape) * height / (a / edge**2 + b)) < log_mass)
        return turn + 1, jnp.where(accepted & jnp.isnan(found), excess, found)

    start = 0, jnp.where(rate > 0, jnp.nan, 0.0)
    excess = lax.while_loop(lambda state: (state[0] < _MOST_REJECTIONS) & jnp.isnan(state[1]).any(), attempt, start)[1]
    return whole.astype(int) + excess.astype(int)


def _inverted(random: RandomStream, rate: Array) -> Array:
    """A Poisson variate. The search ends where the masses left are below the rounding of the uniform."""

    def goes_on(state: tuple[Array, Array, Array]) -> Array:
        count, mass, left = state
        return (left > mass) & ((count < rate) | (mass > 1e-18))

    def further(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (count, mass, left), moves = state, goes_on(state)
        return count + moves, jnp.where(moves, mass * rate / (count + 1), mass), left - moves * mass

    start = jnp.zeros(rate.shape), jnp.exp(-rate), random.uniform(rate.shape)
    return lax.while_loop(lambda state: goes_on(state).any(), further, start)[0].astype(int)


def categorical(random: RandomStream, weights: Array) -> Array:
    """An index along the last axis, by weights that need not sum to one."""
    *batch, size = weights.shape
    if size > _LONGEST_RUNNING_SUM:  # a block first, then a place in it: running sums are slow in XLA
        width = math.isqrt(size - 1) + 1
        blocks = jnp.pad(weights, [(0, 0)] * len(batch) + [(0, -size % width)]).reshape(*batch, -1, width)
        block = categorical(random, blocks.sum(-1))
        inside = jnp.take_along_axis(blocks, block[..., None, None], axis=-2, mode="promise_in_bounds")[..., 0, :]
        return block * width + categorical(random, inside)
    running = weights @ np.triu(np.ones((size, size)))
    return (running[..., :-1] < random.uniform((*batch, 1)) * running[..., -1:]).sum(-1)


def _truncated(random: RandomStream, d: Any, shape: Shape) -> Array:
    low, high = getattr(d, "low", None), getattr(d, "high", None)
    return jnp.clip(between(d.base_dist, low, high, random.uniform(shape)), low, high)


def _by_numpyro(random: RandomStream, d: Any, shape: Shape) -> Array:
    try:
        return d.expand(shape).sample(random.key())
    except NotImplementedError:  # `jax.random.poisson` takes no other generator
        return d.expand(shape).sample(random.key("threefry2x32"))


def _spread(shape: Shape, *parameters: Array) -> list[Array]:
    return [jnp.broadcast_to(jnp.asarray(parameter, float), shape) for parameter in parameters]


def _gamma(random: RandomStream, d: Any, shape: Shape) -> Array:
    return gamma(random, *_spread(shape, d.concentration, d.rate))


def _student(random: RandomStream, d: Any, shape: Shape) -> Array:
    (half,) = _spread(shape, d.df / 2)
    return d.loc + d.scale * random.normal(shape) * lax.rsqrt(gamma(random, half, half))


def _multinomial(random: RandomStream, d: Any, shape: Shape) -> Array:
    (probs,) = _spread(shape + d.event_shape, d.probs)
    (total,) = _spread(shape, d.total_count)
    return jax.random.multinomial(random.key(), total, probs / probs.sum(-1, keepdims=True))


def _mixture(random: RandomStream, d: Any, shape: Shape) -> Array:
    if type(d) is nd.MixtureSameFamily:
        offers = draw(random, d.component_distribution.expand((*shape, d.mixture_size)))
    else:
        offers = jnp.stack([draw(random, part.expand(shape)) for part in d.component_distributions], len(shape))
    label = categorical(random, *_spread((*shape, d.mixture_size), jnp.exp(label_weights(d.mixing_distribution))))
    return jnp.take_along_axis(offers, label.reshape(shape + (1,) * (d.event_dim + 1)), len(shape)).squeeze(len(shape))


def _zero_inflated(random: RandomStream, d: Any, shape: Shape) -> Array:
    return jnp.where(random.uniform(shape) < d.gate, 0, draw(random, d.base_dist.expand(shape)))


def _hurdle(random: RandomStream, d: Any, shape: Shape) -> Array:
    if not d.is_discrete:
        return _zero_inflated(random, d, shape)
    return jnp.where(
        random.uniform(shape) < d.gate, 0, between(unwrap(d.base_dist).base, 1.0, None, random.uniform(shape))
    )


_GAMMA_POISSON = (nd.GammaPoisson, nd.NegativeBinomial2, nd.NegativeBinomialProbs, nd.NegativeBinomialLogits)
_VARIATES: dict[type, Callable[[RandomStream, Any, Shape], Array]] = {
    nd.Normal: lambda random, d, shape: d.loc + d.scale * random.normal(shape),
    nd.Delta: lambda random, d, shape: jnp.broadcast_to(d.v, shape + d.event_shape),
    nd.Levy: lambda random, d, shape: d.loc + d.scale / random.normal(shape) ** 2,
    nd.StudentT: _student,
    nd.Gamma: _gamma,
    nd.Chi2: _gamma,
    nd.InverseGamma: lambda random, d, shape: inverse_gamma(random, *_spread(shape, d.concentration, d.rate)),
    nd.Beta: lambda random, d, shape: beta(random, *_spread(shape, d.concentration1, d.concentration0)),
    nd.Dirichlet: lambda random, d, shape: dirichlet(random, *_spread(shape + d.event_shape, d.concentration)),
    nd.Poisson: lambda random, d, shape: poisson(random, *_spread(shape, d.rate)),
    nd.BernoulliProbs: lambda random, d, shape: random.uniform(shape) < d.probs,
    nd.CategoricalProbs: lambda random, d, shape: categorical(random, *_spread(shape + d.probs.shape[-1:], d.probs)),
    nd.MultinomialProbs: _multinomial,
    **dict.fromkeys(_GAMMA_POISSON, lambda random, d, shape: poisson(random, _gamma(random, d, shape))),
    **dict.fromkeys((nd.MixtureSameFamily, nd.MixtureGeneral), _mixture),
    **dict.fromkeys(ZERO_INFLATED, _zero_inflated),
    **dict.fromkeys(HURDLES, _hurdle),
    **dict.fromkeys(TRUNCATED, _truncated),
}


@unvalidated()
def draw(random: RandomStream, distribution: Any) -> Array:
    """One value of any distribution that can be drawn from: int64 if it is discrete, else float64."""
    elements = unwrap(distribution)
    value = _VARIATES.get(type(elements.base), _by_numpyro)(random, elements.base, elements.shape)
    return jnp.asarray(value).astype(int if support_of(elements.base).is_discrete else float)


def sample(key: Array, distribution: Any) -> Array:
    """One value from a JAX key, in the precision that is in force."""
    is_precise = jnp.result_type(float) == jnp.float64
    return draw(RandomStream.from_key(key), distribution) if is_precise else distribution.sample(key)
