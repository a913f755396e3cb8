"""Models after NumPyro's examples, in the idioms that those use. NumPyro sums the labels out with funsor."""

import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import deterministic, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions.util import clamp_probs
from numpyro.ops.indexing import Vindex


def capture_recapture(caught):
    """Cormack-Jolly-Seber: an animal counts from the occasion on which it is marked."""
    survival, recapture = sample("survival", dist.Uniform()), sample("recapture", dist.Uniform())

    def occasion(before, seen):
        marked, alive = before
        with plate("animal", len(caught)), handlers.mask(mask=marked):
            chance = jnp.where(marked, survival * alive, 1.0)
            alive = sample("alive", dist.Bernoulli(clamp_probs(chance)), infer={"enumerate": "parallel"})
            sample("seen", dist.Bernoulli(clamp_probs(recapture * alive)), obs=seen)
        return (marked | (seen == 1), alive), None

    scan(occasion, (caught[:, 0] == 1, jnp.ones(len(caught), int)), caught.T[1:])


def hmm_enum(notes, lengths, states):
    """Tunes of unequal length, in which a hidden chord says how likely each note is to sound."""
    tunes, beats, pitches = notes.shape
    moves = sample("moves", dist.Dirichlet(0.1 + 0.9 * jnp.eye(states)).to_event(1))
    sounds = sample("sounds", dist.Beta(0.1, 0.9).expand([states, pitches]).to_event(2))
    deterministic("loudness", jnp.sort(sounds.mean(1)))

    def beat(chord, now):
        playing, heard = now
        with plate("tune", tunes, dim=-2), handlers.mask(mask=playing[:, None]):
            chord = sample("chord", dist.Categorical(moves[chord]), infer={"enumerate": "parallel"})
            with plate("pitch", pitches, dim=-1):
                sample("heard", dist.Bernoulli(sounds[chord.squeeze(-1)]), obs=heard)
        return chord, None

    scan(beat, jnp.zeros((tunes, 1), int), (jnp.arange(beats)[:, None] < lengths, notes.swapaxes(0, 1)))


def horseshoe_regression(X, y):
    overall = sample("overall", dist.HalfCauchy())
    with plate("column", X.shape[1]):
        b = deterministic("b", overall * sample("local", dist.HalfCauchy()) * sample("raw", dist.Normal()))
    precision = sample("precision", dist.Gamma(3.0, 1.0))
    sample("y", dist.Normal(X @ b, precision**-0.5), obs=y)


def annotation(ratings, classes):
    """Dawid and Skene's model: each rater confuses the items' true classes in their own way."""
    items, raters = ratings.shape
    shares = sample("shares", dist.Dirichlet(jnp.ones(classes)))
    deterministic("sorted_shares", jnp.sort(shares))
    with plate("rater", raters, dim=-2), plate("class", classes):
        confusion = sample("confusion", dist.Dirichlet(jnp.ones(classes)))
    with plate("item", items, dim=-2):
        truth = sample("truth", dist.Categorical(shares), infer={"enumerate": "parallel"})
        with plate("rating", raters):
            sample("ratings", dist.Categorical(Vindex(confusion)[jnp.arange(raters), truth, :]), obs=ratings)


def baseball(at_bats, hits):
    """Batting averages, partly pooled. The prior on their concentration has a heavy tail."""
    mean, weight = sample("mean", dist.Uniform()), sample("weight", dist.Pareto(1.0, 1.5))
    deterministic("log_weight", jnp.log(weight))
    with plate("player", len(hits)):
        skill = sample("skill", dist.Beta(weight * mean, weight * (1 - mean)))
        sample("hits", dist.Binomial(at_bats, skill), obs=hits)


def ucbadmit(department, male, applied, admitted):
    """Admissions, with a correlated intercept and slope for each department, in the non-centred form."""
    mu = sample("mu", dist.Normal(0.0, jnp.array([4.0, 1.0])))
    root = sample("sigma", dist.HalfNormal(jnp.ones(2)))[:, None] * sample("L", dist.LKJCholesky(2, 2.0))
    lines = mu + sample("raw", dist.Normal(jnp.zeros((department.max() + 1, 2)))) @ root.T
    sample("admitted", dist.Binomial(applied, logits=lines[department, 0] + lines[department, 1] * male), obs=admitted)


def gp(x, y):
    """A Gaussian process that is summed out, with very vague priors."""
    variance, length, noise = (sample(name, dist.LogNormal(0.0, 10.0)) for name in ("variance", "length", "noise"))
    deterministic("logs", jnp.log(jnp.stack([variance, length, noise])))
    covariance = variance * jnp.exp(-(((x[:, None] - x) / length) ** 2) / 2) + (noise + 1e-6) * jnp.eye(len(x))
    sample("y", dist.MultivariateNormal(covariance_matrix=covariance), obs=y)


def stochastic_volatility(returns):
    """Heavy-tailed returns, whose log scale is a random walk."""
    step, nu = sample("step", dist.Exponential(50.0)), sample("nu", dist.Exponential(0.1))
    walk = sample("walk", dist.GaussianRandomWalk(step, len(returns)))
    sample("returns", dist.StudentT(nu, 0.0, jnp.exp(walk)), obs=returns)
