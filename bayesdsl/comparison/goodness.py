"""`goodness_of_fit`: a model against smooth departures from it (Verdinelli and Wasserman, 1998)."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
import pandas as pd

from bayesdsl.comparison.bayes_factors import BayesFactor, bayes_factor
from bayesdsl.dist.constructed import SmoothEmbedding, tilt
from bayesdsl.dist.masses import log_cdf
from bayesdsl.dist.truncated import Censored
from bayesdsl.errors import ModelError
from bayesdsl.language import primitives
from bayesdsl.language.model import Change, Model, as_model, model, with_law
from bayesdsl.language.statements import steps_of
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.sampling.each_draw import in_each_draw, site_draws
from bayesdsl.sampling.fit import fit
from bayesdsl.sampling.options import whole_number

_ORDER = 4
_HIGHEST_ORDER = 20
_GRID = np.linspace(0, 1, 101)
_AVERAGED_DRAWS = 200


@dataclass(frozen=True, repr=False, kw_only=True)
class GoodnessOfFit(BayesFactor):
    """The Bayes factor of a model over its embedding. Below 1, the data favour a departure.

    Attributes:
        site: The outcome that was checked.
        embedding: The model in which it may depart from its distribution.
        cdf_values: The model's cdf at each observation, computed on first use.
        departure: The smooth function that fits those values, computed on first use.
    """

    site: str
    embedding: Model
    _model: Model
    _embed: Callable[[], Change]

    @functools.cached_property
    def departure(self) -> pd.DataFrame:
        """By value of the fitted model's cdf: the true density over the model's, with a 95% band.

        The model's own unknowns are held still, since in the embedding they can undo a departure.
        """

        def of_cdf_values(values: HostArray) -> None:
            primitives.observe(self.site, self._embed()(nd.Uniform(), None), values)

        fitted = fit(model(of_cdf_values)(self.cdf_values.clip(1e-9, 1 - 1e-9)), seed=self.seed, progress=False)
        coefficients = fitted[_coefficients_of(self.site)].to_numpy()
        ratios = np.exp(tilt(coefficients.reshape(-1, 1, coefficients.shape[-1]), _GRID, np))
        low, high = np.quantile(ratios, [0.025, 0.975], axis=0)
        return pd.DataFrame({"mean": ratios.mean(axis=0), "low": low, "high": high}, pd.Index(_GRID, name="cdf"))

    @functools.cached_property
    def cdf_values(self) -> HostArray:
        """Of the observations, averaged over the model's posterior. They are about uniform if the model is right."""
        name = f"{self.site} (cdf)"

        def recorded(d: Any, value: Any) -> Any:
            primitives.deterministic(name, jnp.exp(log_cdf(d, jnp.nan_to_num(jnp.asarray(value, float), nan=0.5))))
            return d

        statements = with_law(self._model, self.site, lambda: recorded).declared.statements
        node, exists = statements.deterministics[name], statements.factors[self.site].mask.value
        draws: dict[str, HostArray] = {}
        if node.reads:
            draws = site_draws(statements, fit(self._model, seed=self.seed, progress=False), node.reads)
        rows = np.linspace(0, max(map(len, draws.values()), default=1) - 1, _AVERAGED_DRAWS).astype(int)
        with float64():
            (values,) = in_each_draw([node], {site: each[rows] for site, each in draws.items()}, len(rows))
        return np.asarray(values.mean(axis=0).reshape(exists.shape)[exists])


def goodness_of_fit(
    m: Model, site: str, *, order: int | None = None, prior: Any = None, seed: int | None = None
) -> GoodnessOfFit:
    """The Bayes factor of `m` over a model in which the outcome `site` may depart smoothly from its distribution.

    Args:
        m: A model with its data bound.
        site: The name of a continuous outcome with one number in each row.
        order: How many Legendre polynomials of the cdf make up the departure; 4 if left out.
        prior: The prior of their coefficients. By default, coefficient j is Normal(0, 1 / j).
        seed: Makes the result reproducible. By default one is chosen, and kept in the result.

    Returns:
        A `GoodnessOfFit`. It is a `BayesFactor`, with `.value`, `.log` and `.mcse`, that also has the `.embedding`, and
        the `.cdf_values` and `.departure` that `bd.plot.goodness_of_fit` draws.

    Example:
        >>> @bd.model
        ... def waits(x):
        ...     bd.observe("x", dist.Exponential(1), x)
        >>> too_regular = waits([0.7, 0.9, 1.0, 1.1, 1.2, 1.4, 0.8, 1.6])
        >>> bd.goodness_of_fit(too_regular, "x", order=2, seed=0).value < 0.2
        True
    """
    m = as_model(m)
    if site not in m.statements.observed:
        raise ModelError(
            f"goodness_of_fit needs an outcome with data, one of {list(m.statements.observed)}; got {site!r}."
        )
    factor = m.statements.factors[site]
    is_scalar = len(factor.value.shape) == len(factor.shape) and steps_of(site) not in m.statements.factors
    if factor.is_discrete or not is_scalar or issubclass(factor.family, Censored):
        raise ModelError(
            f"'{site}' is discrete, multivariate or censored, so the values of its cdf are not uniform. Check it "
            "against bd.predict, with bd.plot.predictive."
        )
    if prior is not None and not isinstance(prior, nd.Distribution):
        raise ModelError(f"prior= is a distribution for the coefficients, such as dist.Normal(0, 0.5); got {prior!r}.")
    sized = () if prior is None else prior.shape()
    order = whole_number("order", (sized[0] if sized else _ORDER) if order is None else order, 1)
    if order > _HIGHEST_ORDER or sized not in ((), (order,)):
        raise ModelError(
            f"order must be at most {_HIGHEST_ORDER}, and prior= must be a scalar distribution or have that length; "
            f"got order {order} and a prior of shape {sized}."
        )

    embedded = functools.partial(_embedded, site, order, prior)
    embedding = with_law(m, site, embedded)
    return GoodnessOfFit(
        **vars(bayes_factor(m, against=embedding, seed=seed)), site=site, embedding=embedding, _model=m, _embed=embedded
    )


def _embedded(site: str, order: int, prior: Any) -> Change:
    law = nd.Normal(0, 1 / np.arange(1, order + 1)) if prior is None else prior
    coefficients = primitives.sample(_coefficients_of(site), law, shape=None if law.event_shape else order)
    return lambda d, _: SmoothEmbedding(d, coefficients)


def _coefficients_of(site: str) -> str:
    return f"{site} (departure)"
