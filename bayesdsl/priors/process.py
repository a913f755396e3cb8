"""The Dirichlet process on the line (Ferguson, 1973): its posterior, its predictive and draws of random measures."""

import copy
import functools
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from scipy.special import digamma

from bayesdsl.dist.masses import log_cdf, log_tails
from bayesdsl.dist.scoring import log_terms, support_conditions, unwrap
from bayesdsl.dist.supports import support_of
from bayesdsl.dist.variates import sample
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import TINY, Array, HostArray, Shape
from bayesdsl.priors.inputs import at_once, is_improper, is_traced, number, numbers

_LEFT_OVER = 1e-10  # of the stick, on average in the log
_MOST_ATOMS = 1e8


@dataclass(frozen=True, eq=False, repr=False)
class RandomMeasures:
    """Discrete distributions drawn from a Dirichlet process, one a row.

    Attributes:
        atoms: The values, as (draw, atom).
        weights: Their probabilities. Each row sums to one.
    """

    atoms: HostArray
    weights: HostArray

    def cdf(self, t: Any) -> HostArray:
        """Each measure's distribution function, as (draw, *shape of t)."""
        places = np.asarray(t, float)
        columns = [np.sum(self.weights, axis=1, where=self.atoms <= place) for place in places.ravel()]
        return np.stack(columns, axis=-1).reshape(-1, *places.shape)

    def mean(self) -> HostArray:
        """Each measure's mean."""
        return np.asarray((self.weights * self.atoms).sum(1))

    def __repr__(self) -> str:
        return "RandomMeasures: {} draws of {} atoms each".format(*self.atoms.shape)


class Predictive(nd.Distribution):  # type: ignore[misc]
    """The next value: a fresh draw from the base, or else one of those seen."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    pytree_data_fields = ("base_dist", "seen", "prob_fresh")

    def __init__(self, base: Any, seen: HostArray, mass: float) -> None:
        self.base_dist, self.seen, self.prob_fresh = base, seen, np.float64(mass / (mass + len(seen)))
        super().__init__(validate_args=False)

    @property
    def support(self) -> Any:
        return support_of(self.base_dist)

    @property
    def prob_new(self) -> float:
        """The chance of a value that has not been seen. A discrete base may give an old one again."""
        with at_once():
            repeats = np.exp(log_terms(self.base_dist, np.unique(self.seen))).sum() if self.is_discrete else 0
        return float(self.prob_fresh * (1 - repeats))

    @property
    def mean(self) -> Array:
        return self._blend(np.float64(self.base_dist.mean), self.seen.sum())

    @property
    def variance(self) -> Array:
        fresh = np.float64(self.base_dist.variance) + (np.float64(self.base_dist.mean) - self.mean) ** 2
        return self._blend(fresh, ((self.seen - self.mean) ** 2).sum())

    def _blend(self, of_base: Array, sum_over_seen: Array) -> Array:
        return self.prob_fresh * of_base + (1 - self.prob_fresh) * sum_over_seen / max(len(self.seen), 1)

    def cdf(self, value: Any) -> Array:
        if is_traced(self, value):
            return self._blend(jnp.exp(log_cdf(self.base_dist, value)), jnp.searchsorted(self.seen, value, "right"))
        value = np.asarray(value, float)
        with at_once():
            return self._blend(
                np.exp(np.asarray(log_cdf(self.base_dist, value))), self.seen.searchsorted(value, "right")
            )

    def log_prob(self, value: Array) -> Array:
        if len(self.seen) and not self.is_discrete:
            raise ModelError(
                "The predictive distribution of a Dirichlet process has point masses as well as a continuous part, so "
                "it has no density. Use its cdf or sample methods; or for a mixture model, use dist.StickBreaking."
            )
        repeats = (jnp.asarray(value)[..., None] == self.seen).sum(-1)
        return jnp.logaddexp(
            jnp.log(self.prob_fresh) + log_terms(self.base_dist, value), jnp.log(self._blend(0, repeats))
        )

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        keys = jax.random.split(key, 3)
        fresh = sample(keys[0], self.base_dist.expand(sample_shape))
        if not len(self.seen):
            return fresh
        old = jax.random.choice(keys[1], jnp.asarray(self.seen, fresh.dtype), sample_shape)
        return jnp.where(jax.random.bernoulli(keys[2], self.prob_fresh, sample_shape), fresh, old)


class DirichletProcess:
    """A random distribution on the line, with its posterior and predictive in closed form.

    Args:
        mass: A positive number. The greater it is, the nearer the random distribution lies to the base.
        base: Its mean, a proper scalar distribution.

    Example:
        >>> process = bd.priors.DirichletProcess(2, dist.Normal(0, 1)).update([1.2, -0.4, 2.3])
        >>> process.mass, process.predictive.prob_new
        (5.0, 0.4)
    """

    def __init__(self, mass: float, base: Any) -> None:
        self._mass, self._base, self._seen = number(mass, "The mass"), base, np.empty(0)
        if self._mass <= 0:
            raise ModelError(f"The mass of a Dirichlet process must be above 0; got {mass}.")
        if not isinstance(base, nd.Distribution) or base.shape() or is_improper(base):
            raise ModelError(f"The base must be a proper scalar distribution, such as dist.Normal(0, 1); got {base!r}.")

    def __repr__(self) -> str:
        return (
            f"DirichletProcess: mass {self._mass:g} on {type(self._base).__name__}, and {len(self._seen)} values seen"
        )

    @property
    def mass(self) -> float:
        """The prior mass and one for each value seen."""
        return self._mass + len(self._seen)

    @property
    def predictive(self) -> Predictive:
        return Predictive(self._base, self._seen, self._mass)

    @property
    def base(self) -> Any:
        """The mean of the random distribution, which after an update is the predictive."""
        return self.predictive if len(self._seen) else self._base

    def update(self, x: Any) -> "DirichletProcess":
        """The posterior, given independent values `x` from the random distribution."""
        values = numbers(x, "The data").ravel()
        with at_once():
            outside = ~np.asarray(
                functools.reduce(
                    np.logical_and, support_conditions(unwrap(self._base).base, values), np.isfinite(values)
                )
            )
        if outside.any():
            raise ModelError(f"The value {values[outside][0]:g} is outside the support of the base. Give a wider base.")
        posterior = copy.copy(self)
        posterior._seen = np.sort(np.r_[self._seen, values])
        return posterior

    def cdf(self, t: Any) -> Any:
        """The Beta law of F(t), the random probability of a value up to `t`."""
        places = numbers(t, "t")
        count = self._seen.searchsorted(places, "right")
        with at_once():
            below, above = self._mass * np.exp(np.asarray(log_tails(self._base, places)))
            # Where F(t) is surely 0 or 1, this is the Beta that is nearest to that point.
            return nd.Beta(np.maximum(below + count, TINY), np.maximum(above + (len(self._seen) - count), TINY))

    def expected_distinct(self, n: int) -> float:
        """The mean number of fresh draws from the base in the next `n` values. A continuous base repeats none."""
        return float(self._mass * (digamma(self.mass + _count(n, "n")) - digamma(self.mass)))

    def sample(self, draws: int = 1000, *, seed: int | None = None) -> RandomMeasures:
        """Random measures: Dirichlet weights on the values seen and on a draw from the prior, by breaking sticks."""
        values, counts = np.unique(self._seen, return_counts=True)
        draws, sticks = _count(draws, "draws"), 2 + int(-np.log(_LEFT_OVER) * self._mass)
        if draws * (sticks + len(values)) > _MOST_ATOMS:
            raise ModelError(
                f"{draws} random measures with {sticks + len(values)} atoms each are too many to hold in memory. Ask "
                "for fewer draws, or use the cdf method."
            )
        rng = np.random.default_rng(seed)
        left = np.exp(-np.cumsum(rng.exponential(1 / self._mass, (draws, sticks - 1)), axis=1))
        shares = rng.dirichlet(np.r_[self._mass, counts], draws)
        with at_once():
            fresh = np.asarray(sample(jax.random.key(rng.integers(2**63)), self._base.expand((draws, sticks))))
        return RandomMeasures(
            np.hstack([fresh, np.broadcast_to(values.astype(fresh.dtype), (draws, len(values)))]),
            np.hstack([-np.diff(left, prepend=1, append=0) * shares[:, :1], shares[:, 1:]]),
        )


def _count(given: Any, name: str) -> int:
    value = number(given, name)
    if value < 1 or value % 1:
        raise ModelError(f"{name} must be a whole number of at least 1; got {given!r}.")
    return int(value)
