"""Intrinsic losses (Robert, 1996): distances between the distributions that theta and the action give to the data."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from bayesdsl.decision.loss import distances
from bayesdsl.decision.loss.distances import DataSet
from bayesdsl.dist.scoring import check_family, check_member, unvalidated
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import Array, HostArray, Shape, float64
from bayesdsl.numerics.batching import batch_size, map_batches
from bayesdsl.results.draws import SAMPLE_DIMS
from bayesdsl.results.posteriors import Posterior, sites_of

_DISTANCES = ("kl", "hellinger", "tv", "kolmogorov", "l2")
_FOR_DATA_SETS = _DISTANCES[:2]
_NUMBERS_AT_ONCE = 2**18
BLOCK = 64
"""Pairs that are integrated in one call, so that one compiled shape serves all."""


class _Form(NamedTuple):
    """What a family is like, for theta of one shape."""

    size: int
    """The numbers in its data."""
    has_formula: bool
    is_traceable: bool


@dataclass(frozen=True)
class Intrinsic:
    """The distance between the distributions that theta and the action give to the data.

    The Bayes estimate under this loss does not depend on how the model is parametrised. The loss is NaN where either
    distribution has a parameter that is not allowed.

    Args:
        family: A function from theta to the distribution of one observation, or of all the rows of a regression. If it
            reads a vector, that is the last axis of theta and of the action. It may also be a model with its data
            bound; theta is then all the parameters of its likelihood, as in `bd.estimate(fit, loss)`.
        distance: `"kl"` (the entropy loss), `"hellinger"`, `"tv"`, `"kolmogorov"` or `"l2"`. Hellinger's (from 0 to 2)
            and L2 are squared. Only the first two apply to several rows, whose joint distributions they compare.

    Example:
        >>> print(bd.loss.Intrinsic(dist.Normal, "kl")(theta=0, action=2))
        2.0
        >>> design = np.array([[1.0, 0], [1, 1], [1, 2]])
        >>> print(bd.loss.Intrinsic(lambda b: dist.Normal(design @ b, 1), "kl")(theta=[0, 0], action=[0, 1]))
        2.5
    """

    family: Any
    distance: str

    def __post_init__(self) -> None:
        if self._likelihood is None:
            check_family(self.family)
        if not isinstance(self.distance, str) or self.distance not in _DISTANCES:
            raise ModelError(f"Intrinsic does not know the distance {self.distance!r}. Use one of {_DISTANCES}.")

    def __call__(self, theta: Any, action: Any) -> Any:
        theta, action = self._flat(theta), self._flat(action)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((theta, action))):
            theta, action = jnp.asarray(theta, float), jnp.asarray(action, float)
            signature = "(k),(k)->()" if self.reads_vector(theta) else "(),()->()"
            return jnp.vectorize(self._of_one_pair, signature=signature)(theta, action)
        with float64():
            theta, action = np.broadcast_arrays(np.asarray(theta, np.float64), np.asarray(action, np.float64))
            if not theta.size:
                return np.zeros(theta.shape)
            rank = theta.ndim - self.reads_vector(theta)
            rows = (-1, *theta.shape[rank:])
            return self.of_pairs(theta.reshape(rows), action.reshape(rows)).reshape(theta.shape[:rank])[()]

    def __repr__(self) -> str:
        name = self.family.name if self._likelihood else getattr(self.family, "__name__", self.family)
        return f"Intrinsic({name}, {self.distance!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Intrinsic, (self.family, self.distance)

    def theta_in(self, draws: Any) -> Any:
        """For a model and a whole posterior: the draws of its parameters, end to end. Any other draws as they are."""
        if self._likelihood is None or sites_of(draws) is None:
            return draws
        posterior, sites, dims = Posterior(draws), self._likelihood.parameters, self._likelihood.statements.dims
        columns = []
        for name, site in sites.items():
            values, own = posterior.along(name, dims[name]), self._likelihood.statements.coords
            is_reordered = any(
                not own[d].equals(posterior.coords[d]) for d in own.keys() & posterior.coords & {*dims[name]}
            )
            if values.shape[1:] != site.shape or is_reordered:
                raise ModelError(
                    f"The draws of '{name}' do not have the shape and labels that it has in the model of this loss. "
                    "Bind the model to rows with the fitted levels and columns."
                )
            columns.append(values.reshape(posterior.chains, posterior.length, -1))
        names = [each for name in sites for each in self._likelihood.element_names(name)]
        return xr.DataArray(np.concatenate(columns, axis=-1), {"parameter": names}, (*SAMPLE_DIMS, "parameter"))

    def reads_vector(self, theta: Array) -> bool:
        """Whether the family takes the whole last axis of `theta` as its parameter."""
        if self._likelihood is not None:
            sites = self._likelihood.parameters
            if (size := sum(site.size for site in sites.values())) > 1 and theta.shape[-1:] != (size,):
                raise ModelError(
                    f"This loss needs all {size} numbers of {list(sites)} at once, and theta has shape {theta.shape}. "
                    "Give bd.estimate the whole fit."
                )
            return bool(size > 1)
        shapes: dict[int, Shape] = {}
        for rank in range(min(theta.ndim, 1) + 1):
            try:
                with unvalidated():
                    member = self.family(theta[(0,) * (theta.ndim - rank)])
            except (TypeError, IndexError, ValueError, AssertionError) as error:
                failure = error
                continue
            check_member(member)
            if member.shape() == ():
                return bool(rank)
            shapes[rank] = member.shape()
        if not shapes:
            raise ModelError(
                "family must turn one number, or one vector, into a scalar distribution or a batch of them; for theta "
                f"of shape {theta.shape} it raised {failure!r}. An example is lambda t: dist.Normal(t[0], t[1])."
            ) from failure
        if len(shapes) == 2 and shapes[0] == shapes[1] == theta.shape[-1:] != (1,):
            raise ModelError(
                f"family gives {shapes[0][0]} rows for one number, and also for a vector of that length, so it is "
                "unclear which theta is. For a vector, write theta[:] in the family."
            )
        return 1 in shapes

    def has_formula(self, theta: HostArray) -> bool:
        """Whether a pair like this one value of theta costs no sum or integral."""
        return self._form(theta.shape).has_formula

    def data_size(self, theta: HostArray) -> int:
        """The numbers in the data that this one value of theta gives a distribution."""
        return self._form(theta.shape).size

    def of_pairs(self, theta: HostArray, action: HostArray) -> HostArray:
        """The loss for each row of two arrays of one shape."""
        form = self._form(theta.shape[1:])
        if not form.is_traceable:
            with unvalidated():
                pairs = zip(map(self.family, theta), map(self.family, action), strict=True)
                return np.array([_between_members(f, g, self.distance) for f, g in pairs])
        if form.has_formula and form.size == 1:
            return np.asarray(self._compiled(theta, action))
        size = batch_size(form.size, len(theta), _NUMBERS_AT_ONCE) if form.has_formula else BLOCK
        return np.asarray(map_batches(lambda rows: self._compiled(theta[rows], action[rows]), len(theta), size))

    @unvalidated()
    def summed_over_rows(self, theta: Array, action: Array) -> Array:
        """For one pair: the entropy loss, or the Bhattacharyya distance, of which Hellinger's is a function."""
        return distances.summed_over_rows(self._data_set(theta), self._data_set(action), self.distance)

    @unvalidated()
    def _of_one_pair(self, theta: Array, action: Array) -> Array:
        return distances.between(self._data_set(theta), self._data_set(action), self.distance)

    @cached_property
    def _likelihood(self) -> Any:
        """That of a model, which this layer knows by that attribute alone."""
        if not hasattr(type(self.family), "likelihood"):
            return None
        (likelihood := self.family.likelihood).require_whole_distributions()
        return likelihood

    def _flat(self, theta: Any) -> Any:
        if self._likelihood is None or not isinstance(theta, Mapping):
            return theta
        sites = self._likelihood.parameters
        if any(name not in theta or np.shape(theta[name]) != site.shape for name, site in sites.items()):
            shapes = {name: site.shape for name, site in sites.items()}
            raise ModelError(f"This loss needs a value for each parameter, with the shapes {shapes}.")
        parts = [theta[name] for name in sites]
        xp: Any = jnp if any(isinstance(each, jax.core.Tracer) for each in parts) else np
        return xp.concatenate([xp.ravel(each) for each in parts]).squeeze()

    def _data_set(self, theta: Array) -> DataSet:
        if self._likelihood is None:
            return [(self.family(theta), 1)]
        sites = self._likelihood.parameters
        parts = jnp.split(jnp.ravel(theta), np.cumsum([site.size for site in sites.values()])[:-1])
        values = {name: part.reshape(site.shape) for (name, site), part in zip(sites.items(), parts, strict=True)}
        return list(self._likelihood.laws(values))

    @cached_property
    def _compiled(self) -> Any:
        return jax.jit(jax.vmap(self._of_one_pair))

    @cached_property
    def _form(self) -> Callable[[Shape], _Form]:
        @cache
        @unvalidated()
        def form(shape: Shape) -> _Form:
            found = []

            def inspect(theta: Array) -> None:
                data = self._data_set(theta)
                _check_distance(data, self.distance)
                found.append(
                    (sum(math.prod(law.shape()) for law, _ in data), distances.has_formula(data, self.distance))
                )

            try:
                jax.eval_shape(inspect, np.ones(shape))
            except TypeError:  # written with NumPy, `math` or `if`
                return _Form(0, False, False)
            return _Form(*found[0], True)

        return form


def _check_distance(data: DataSet, distance: str) -> None:
    if distance not in _FOR_DATA_SETS and not distances.is_one_number(data):
        raise ModelError(
            f"The distance {distance!r} needs a scalar distribution, and this family gives one of several numbers. For "
            "a regression, use 'kl' or 'hellinger'."
        )


@partial(jax.jit, static_argnames="distance")
def _between_members(f: Any, g: Any, distance: str) -> Array:
    _check_distance([(f, 1)], distance)
    return distances.between([(f, 1)], [(g, 1)], distance)
