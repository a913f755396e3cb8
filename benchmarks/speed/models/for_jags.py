"""The suite for JAGS, whose Normal takes a precision and whose indices start at 1."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.speed.jobs import Data


class Program(NamedTuple):
    code: str
    """It may read the shape of an array `x` of the data as `dim.x`."""
    stored: tuple[str, ...] = ()
    """Where the job names none."""
    modules: tuple[str, ...] = ()
    recoded: Callable[[Data], Data] = lambda data: {}
    """Data that JAGS needs besides, or in another form."""
    starts: Callable[[Data], Data] = lambda data: {}


pumps = Program(
    """model {
        alpha ~ dexp(1)
        beta ~ dgamma(0.1, 1)
        for (i in 1:length(y)) {
            rate[i] ~ dgamma(alpha, beta)
            y[i] ~ dpois(rate[i] * hours[i])
        }
    }""",
    stored=("alpha", "beta", "rate"),
)

coal = Program(
    """model {
        first_late ~ dcat(rep(1, length(y)))
        change <- first_late - 1
        early ~ dexp(1)
        late ~ dexp(1)
        for (i in 1:length(y)) {
            y[i] ~ dpois(ifelse(i < first_late, early, late))
        }
    }""",
    stored=("change", "early", "late"),
)

radon = Program(
    """model {
        a_mean ~ dnorm(0, 0.01)
        b_mean ~ dnorm(0, 0.01)
        a_scale ~ dnorm(0, 1) T(0,)
        b_scale ~ dnorm(0, 1) T(0,)
        sigma ~ dnorm(0, 1) T(0,)
        for (j in 1:counties) {
            a[j] ~ dnorm(a_mean, 1 / a_scale^2)
            b[j] ~ dnorm(b_mean, 1 / b_scale^2)
        }
        for (i in 1:length(y)) {
            y[i] ~ dnorm(a[county[i] + 1] + b[county[i] + 1] * floor[i], 1 / sigma^2)
        }
    }""",
    stored=("a_mean", "b_mean", "a_scale", "b_scale", "sigma", "a", "b"),
    modules=("glm",),
)

spikeslab = Program(
    """model {
        p ~ dbeta(1, 9)
        tau ~ dgamma(1, 1)
        for (j in 1:length(X[1,])) {
            on[j] ~ dbern(p)
            b[j] ~ dnorm(0, 1)
            effect[j] <- on[j] * b[j]
        }
        for (i in 1:length(y)) {
            y[i] ~ dnorm(inprod(X[i,], effect), tau)
        }
    }""",
    stored=("p", "tau", "effect"),
)
