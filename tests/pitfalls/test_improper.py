"""Improper posteriors are refused, and their proper neighbours are not.

The pairs follow from integrals done by hand.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import ndtr

import bayesdsl as bd
from bayesdsl import dist

POSITIVE = dist.Flat(dist.constraints.positive)
X = np.array([-2.0, -1, -0.5, 0.5, 1, 2])
Y = np.array([1.2, -0.4, 2.3, 0.9, 1.7, 0.1])


def flat(name="b", **options):
    return bd.sample(name, dist.Flat(), **options)


def sample(y, prior=None):
    bd.observe("y", dist.Normal(flat("mu"), bd.sample("b", prior or dist.LogFlat())), np.array(y))


def effects(scale, groups=6, *, centred=True):
    mu, sd = flat("mu"), scale()
    u = bd.sample("u", dist.Normal(mu, sd) if centred else dist.Normal(), shape=groups)
    bd.observe("y", dist.Normal((u if centred else mu + sd * u)[np.arange(6) % groups], 1), Y)


def counts(scale):
    bd.observe("y", dist.Poisson(jnp.exp(scale() * bd.sample("z", dist.Normal(), shape=4))), np.array([0, 9, 3, 40]))


def mixture(prior, *, labelled):
    means = bd.sample("b", prior, shape=2)
    if labelled:
        bd.observe("y", dist.Normal(means[bd.sample("z", dist.Bernoulli(0.5), shape=6)], 1), Y)
    else:
        bd.observe("y", dist.MixtureSameFamily(dist.Categorical(jnp.ones(2) / 2), dist.Normal(means, 1)), Y)


def binary(y, link=jax.nn.sigmoid, x=X + 3):
    bd.observe("y", dist.Bernoulli(link(flat("a") + flat() * x)), np.array(y))


def haldane(successes):
    bd.observe("y", dist.Binomial(5, logits=flat()), successes)


def poisson(design, y):
    bd.observe("y", dist.Poisson(jnp.exp(design @ flat(shape=design.shape[1]))), np.array(y))


def slopes(scales, groups=3):
    u = bd.sample("u", dist.Normal(0, scales()), shape=(groups, 2))[np.arange(6) % groups]
    bd.observe("y", dist.Normal(u[:, 0] + u[:, 1] * X, 1), Y)


def correlated(prior):
    tril = bd.sample("b", prior, shape=2)[:, None] * bd.sample("L", dist.LKJCholesky(2, 2.0))
    u = bd.sample("u", dist.MultivariateNormal(np.zeros(2), scale_tril=tril), shape=6)
    bd.observe("y", dist.Normal(u, 1), np.column_stack([X, Y]))


def spreads(sizes):
    """A mean and a standard deviation for each group."""
    group = np.repeat(np.arange(len(sizes)), sizes)
    sd = bd.sample("b", dist.LogFlat(), shape=len(sizes))
    bd.observe("y", dist.Normal(flat("mu", shape=len(sizes))[group], sd[group]), np.sin(np.arange(len(group))))


def mean_and_log_sd(y):
    both = flat(shape=2)
    bd.observe("y", dist.Normal(both[0], jnp.exp(both[1])), y)


def jeffreys(y):
    def family(theta):
        return dist.Normal(theta[0], theta[1])

    prior = bd.priors.jeffreys(family, [dist.constraints.real, dist.constraints.positive])
    bd.observe("y", family(bd.sample("b", prior)), y)


def logits(successes):
    bd.observe("y", dist.Binomial(5, logits=flat(shape=len(successes))), np.array(successes))


DUMMIES = np.column_stack([np.ones(6), X < 0, X > 0])
IMPROPER = {
    "a vector of 1/sd": lambda: slopes(lambda: bd.sample("b", dist.LogFlat(), shape=2)),
    "correlated effects, 1/sd": lambda: correlated(dist.LogFlat()),
    "a vector of log sd": lambda: slopes(lambda: jnp.exp(flat(shape=2))),
    "a vector of 1/precision": lambda: slopes(lambda: bd.sample("b", dist.LogFlat(), shape=2) ** -0.5),
    "one group of many has one row": lambda: spreads([3] * 40 + [1, 3]),
    "mean and log sd in one site": lambda: mean_and_log_sd(Y[:1]),
    "Jeffreys, tied rows": lambda: jeffreys(np.ones(3)),
    "Haldane, one of many": lambda: logits([2] * 70 + [0, 3]),
    "one row": lambda: sample([1.2]),
    "tied rows": lambda: sample([2.0, 2, 2]),
    "two rows, flat sd": lambda: sample(Y[:2], POSITIVE),
    "exact line": lambda: bd.observe("y", dist.Normal(flat("a") + flat("c") * X, jnp.exp(flat())), 1 + 2 * X),
    "non-centred 1/sd": lambda: effects(lambda: bd.sample("b", dist.LogFlat()), centred=False),
    "non-centred log sd": lambda: effects(lambda: jnp.exp(flat()), centred=False),
    "1/variance": lambda: effects(lambda: jnp.sqrt(bd.sample("b", dist.LogFlat()))),
    "1/precision": lambda: effects(lambda: bd.sample("b", dist.LogFlat()) ** -0.5),
    "flat precision": lambda: effects(lambda: bd.sample("b", POSITIVE) ** -0.5),
    "non-centred counts": lambda: counts(lambda: bd.sample("b", dist.LogFlat())),
    "two groups, flat sd": lambda: effects(lambda: bd.sample("b", POSITIVE), 2),
    "three groups, flat variance": lambda: effects(lambda: jnp.sqrt(bd.sample("b", POSITIVE)), 3),
    "mixture with labels": lambda: mixture(dist.Flat(), labelled=True),
    "mixture summed out": lambda: mixture(dist.Flat(), labelled=False),
    "Haldane, none": lambda: haldane(0),
    "Haldane, all": lambda: haldane(5),
    "a mean that levels off": lambda: bd.observe("y", dist.Normal(1 / bd.sample("b", POSITIVE), 1), Y),
    "one-sided factor": lambda: bd.factor("f", jax.nn.log_sigmoid(flat())),
    "separation": lambda: binary([0, 0, 0, 1, 1, 1]),
    "probit separation": lambda: binary([0, 0, 0, 1, 1, 1], ndtr),
    "quasi-separation": lambda: binary([0, 0, 1, 0, 1, 1], x=np.array([1.0, 2, 3, 3, 4, 5])),
    "an empty reference level": lambda: poisson(DUMMIES[:, :2], [1, 2, 3, 0, 0, 0]),
    "dummy trap": lambda: poisson(DUMMIES, [1, 2, 3, 4, 5, 6]),
    "collinear, heavy tails": lambda: bd.observe("y", dist.StudentT(4, DUMMIES @ flat(shape=3), 1), Y),
}
PROPER = {
    "a vector of flat sd": lambda: slopes(lambda: bd.sample("b", POSITIVE, shape=2)),
    "correlated effects, flat sd": lambda: correlated(POSITIVE),
    "groups of two rows": lambda: spreads([3] * 40 + [2, 3]),
    "mean and log sd in one site": lambda: mean_and_log_sd(Y[:2]),
    "Jeffreys, two rows": lambda: jeffreys(Y[:2]),
    "Haldane, many": lambda: logits([2] * 70 + [1, 3]),
    "two rows": lambda: sample(Y[:2]),
    "rows far from zero": lambda: sample(1e9 + Y / 1000),
    "three rows, flat sd": lambda: sample(Y[:3], POSITIVE),
    "tied rows, a prior that vanishes": lambda: sample([2.0, 2, 2], dist.InverseGamma(1, 1)),
    "three groups, flat sd": lambda: effects(lambda: bd.sample("b", POSITIVE), 3),
    "non-centred flat sd": lambda: effects(lambda: bd.sample("b", POSITIVE), centred=False),
    "two groups, half-Cauchy": lambda: effects(lambda: bd.sample("b", dist.HalfCauchy()), 2),
    "counts, flat sd": lambda: counts(lambda: bd.sample("b", POSITIVE)),
    "mixture": lambda: mixture(dist.Normal(0, 1e3), labelled=True),
    "Haldane": lambda: haldane(1),
    "overlap": lambda: binary([0, 0, 1, 0, 1, 1]),
    "overlap far from zero": lambda: binary([0, 0, 1, 0, 1, 1], x=X + 1e6),
    "one Cauchy row": lambda: bd.observe("y", dist.Cauchy(flat(), 1), 1e9),
    "one event in a level": lambda: poisson(DUMMIES[:, :2], [1, 2, 3, 0, 0, 1]),
}


@pytest.mark.parametrize("case", IMPROPER)
def test_an_improper_posterior_is_refused_by_name(case):
    with pytest.raises(bd.ModelError, match=r"(?s)(?=.*improper)(?=.*'b['\[])"):
        bd.plan(bd.model(IMPROPER[case])())


@pytest.mark.parametrize("case", PROPER)
def test_its_proper_neighbour_is_not(case):
    assert bd.plan(bd.model(PROPER[case])()).steps
