"""The models, data and fits that the verbs are timed on. All grow with one scale."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.numerics.arrays import HostArray

ROWS, GROUPS, DRAWS, TRIALS = 100, 10, 4000, 10
_SLOPES = np.array([1.0, -0.5, 0.25])


@bd.model
def linear(X: Any, y: Any = None) -> None:
    b = bd.sample("b", dist.Normal(0, 5), shape=X.shape[1])
    bd.observe("y", dist.Normal(X @ b, bd.sample("sigma", dist.HalfNormal(2))), y)


@bd.model
def robust(X: Any, y: Any = None) -> None:
    b = bd.sample("b", dist.Normal(0, 5), shape=X.shape[1])
    bd.observe("y", dist.StudentT(4, X @ b, bd.sample("sigma", dist.HalfNormal(2))), y)


@bd.model
def grouped(X: Any, groups: Any, y: Any = None) -> None:
    group = bd.index("group", groups)
    b = bd.sample("b", dist.Normal(0, 5), shape=X.shape[1])
    u = bd.sample("u", dist.Normal(0, bd.sample("tau", dist.HalfNormal(1))), dims="group")
    bd.observe("y", dist.Bernoulli(logits=X @ b + u[group]), y)


@bd.model
def mixture(y: Any) -> None:
    mu = bd.sample("mu", dist.Normal(0, 10), shape=2)
    bd.observe("y", dist.Normal(mu[bd.sample("z", dist.Bernoulli(0.5), shape=len(y))], 1), y)


@bd.model
def lifetimes(X: Any, times: Any) -> None:
    scale = jnp.exp(X @ bd.sample("b", dist.Normal(0, 5), shape=X.shape[1]))
    bd.observe("times", dist.Weibull(scale, bd.sample("shape", dist.LogNormal(0, 1))), times, censored=(3.0, None))


@bd.model
def process(x: Any, y: Any = None) -> None:
    length = bd.sample("length", dist.LogNormal(0, 1))
    covariance = jnp.exp(-0.5 * ((x[:, None] - x) / length) ** 2) + 0.1 * jnp.eye(len(x))
    bd.observe("y", dist.MultivariateNormal(0, covariance), y)


@bd.model
def shifted(y: Any) -> None:
    sd = bd.sample("sd", dist.LogFlat())
    bd.observe("y", dist.Normal(bd.sample("effect", dist.Cauchy(0, 0.707)) * sd, sd), y)


@bd.model
def counts(n: int, y: Any = None) -> None:
    bd.observe("y", dist.Poisson(bd.sample("rate", dist.Gamma(2, 1))), y, shape=n)


@bd.model
def trials(n: int) -> None:
    bd.observe("x", dist.Binomial(n, bd.sample("p", dist.Beta(1, 1))))


@bd.model
def schools(n: int) -> None:
    mu, tau = bd.sample("mu", dist.Normal(0, 5)), bd.sample("tau", dist.HalfNormal(5))
    bd.observe("y", dist.Normal(bd.sample("theta", dist.Normal(mu, tau), shape=n), 10))


@dataclass(frozen=True)
class Inputs:
    scale: int
    folder: Path
    """Where the fits are kept for all processes."""

    def normals(self, *shape: int) -> HostArray:
        return np.random.default_rng(shape).normal(size=shape)

    @property
    def trials(self) -> int:
        return TRIALS * self.scale

    @cached_property
    def X(self) -> HostArray:
        return self.normals(ROWS * self.scale, len(_SLOPES))

    @cached_property
    def y(self) -> HostArray:
        return self.X @ _SLOPES + self.normals(len(self.X))

    @cached_property
    def draws(self) -> dict[str, Any]:
        """Of two positive scalars that are correlated."""
        a, b = self.normals(2, 4, DRAWS * self.scale // 4) / 3
        return {"a": bd.as_draws(np.exp(a), chains=True), "b": bd.as_draws(np.exp(a / 2 + b), chains=True)}

    @cached_property
    def linear(self) -> bd.Model:
        return linear(self.X, self.y)

    @cached_property
    def robust(self) -> bd.Model:
        return robust(self.X, self.y)

    @cached_property
    def grouped(self) -> bd.Model:
        groups = np.arange(len(self.X)) % (GROUPS * self.scale)
        return grouped(self.X, groups, self.y + self.normals(GROUPS * self.scale)[groups] > 0)

    @cached_property
    def mixture(self) -> bd.Model:
        return mixture(4 * np.sign(self.X[:, 0]) + self.X[:, 1])

    @cached_property
    def lifetimes(self) -> bd.Model:
        return lifetimes(self.X, np.where(self.y < np.log(3), np.exp(self.y), np.nan))

    @cached_property
    def process(self) -> bd.Model:
        return process(self.X[: self.trials, 0], np.sin(self.X[: self.trials, 0]))

    def doses(self, theta: Any) -> Any:
        """A family whose information has a formula."""
        return dist.Bernoulli(logits=theta[0] + theta[1] * self.X[: self.trials, 0])

    def extremes(self, theta: Any) -> Any:
        """A family whose information must be integrated."""
        return dist.Gumbel(theta[0] * self.X[: self.trials, 0], jnp.exp(theta[1]))

    def path(self, name: str) -> Path:
        return self.folder / f"{name}_{self.scale}.nc"

    def saved(self, name: str) -> Path:
        """The file with the fit of a model. The first process that asks for it makes it."""
        if not (path := self.path(name)).exists():
            bd.fit(getattr(self, name), seed=0, progress=False).save(path)
        return path

    def fit(self, name: str) -> bd.Fit:
        return bd.load(self.saved(name))
