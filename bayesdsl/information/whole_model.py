"""A bound model as families of one flat vector, so that what serves a family serves a regression of several sites."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from numpyro.distributions import biject_to

from bayesdsl.errors import ModelError, quoted
from bayesdsl.graph.evaluate import evaluate, evaluate_on_host
from bayesdsl.graph.jit import Jitted
from bayesdsl.information.family import Family
from bayesdsl.language.model import Model, as_model, site_values
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.results.elements import find_element


class ModelFamily:
    """Theta holds the parameters end to end. One whose elements are tied, as a simplex is, enters unconstrained.

    Make it and use it in 64 bits, with NumPyro's validation off.
    """

    def __init__(self, m: Model) -> None:
        self.model = as_model(m).declared
        self.likelihood = self.model.likelihood
        self.sites = sites = self.likelihood.parameters
        if discrete := [name for name, site in sites.items() if site.support.is_discrete]:
            raise ModelError(
                f"Fisher information needs continuous parameters, and {quoted(discrete)} is discrete. Hold it with "
                "bd.fix, or sum it out, as dist.MixtureSameFamily does."
            )
        try:
            self.maps = {name: biject_to(site.support.joint) for name, site in sites.items() if site.support.joint}
        except NotImplementedError:
            raise ModelError(f"The constraint on one of {quoted(sites)} has no smooth coordinates.") from None
        self._shapes = {
            name: self.maps[name].inverse_shape(site.shape) if name in self.maps else site.shape
            for name, site in sites.items()
        }
        ends = np.cumsum([0, *(np.prod(shape, dtype=int) for shape in self._shapes.values())])
        self.places = {name: slice(*map(int, ends[k : k + 2])) for k, name in enumerate(sites)}

    def theta(self, values: Mapping[str, Array]) -> Array:
        parts = [self.maps[name].inv(values[name]) if name in self.maps else values[name] for name in self.sites]
        return jnp.concatenate([jnp.ravel(each) for each in parts])

    def values(self, theta: Array) -> dict[str, Array]:
        parts = {name: theta[place].reshape(self._shapes[name]) for name, place in self.places.items()}
        return {name: self.maps[name](each) if name in self.maps else jnp.asarray(each) for name, each in parts.items()}

    def log_jacobian(self, values: Mapping[str, Array]) -> Array:
        """Of the map from theta to the values."""
        pairs = ((each, values[name]) for name, each in self.maps.items())
        return sum(each.log_abs_det_jacobian(each.inv(value), value).sum() for each, value in pairs)

    def families(self, theta: HostArray) -> list[Family]:
        """One for each independent part of the data, so their informations add up."""
        self.likelihood.require_whole_distributions()

        def part(k: int) -> Callable[[Array], Any]:
            return lambda theta: self.likelihood.laws(self.values(theta))[k][0]

        weights = [weight for _, weight in self.likelihood.laws(self.values(theta))]
        return [Family(part(k), theta, np.asarray(weight, float)) for k, weight in enumerate(weights)]


class ModelPoint:
    """A model at the values that a user gave. Results are by element, less those that a constraint determines."""

    def __init__(self, m: Model, given: Any) -> None:
        self.family = family = ModelFamily(m)
        self._values = _read_values(family, given)
        self.theta = np.asarray(family.theta(self._values))
        if not np.isfinite(self.theta).all():
            raise ModelError(f"The value of {quoted(family.maps)} is on the edge of its range. Take one inside it.")
        self.chart, names = np.eye(self.theta.size), []
        """The derivatives of theta in the elements that are kept."""
        for name, place in family.places.items():
            own = family.likelihood.element_names(name)
            if name in family.maps:
                slopes = self._derivatives(lambda values, name=name: values[name].ravel())[:, place]  # type: ignore[misc]
                kept = _independent_rows(slopes)
                self.chart[place, place], own = np.linalg.inv(slopes[kept]), [own[k] for k in kept]
            names += own
        self.names = pd.Index(names)

    def score(self) -> HostArray:
        statements = self.family.model.statements
        if lacking := [name for name in self.family.likelihood.outcomes if name not in statements.observed]:
            raise ModelError(f"The score needs data, and the model has none for {quoted(lacking)}. Bind them.")
        reads = self._values.keys()
        terms = [
            each.terms for each in statements.factors.values() if each.role != "prior" and each.terms.reads <= reads
        ]
        if not all(np.isfinite(each).all() for each in evaluate_on_host(terms, self._values)):
            raise ModelError("The data are impossible at these values of the parameters, so there is no score.")
        return self._derivatives(lambda values: sum(each.sum() for each in evaluate(terms, values))) @ self.chart

    def target(self, target: Any) -> Any:
        """As a function of theta: from one of `{site: value}`, or from the name of a quantity or of its element."""
        if not isinstance(target, str):
            return (lambda theta: target(self.family.values(theta))) if callable(target) else target
        statements = self.family.model.statements
        nodes = {name: node for name, node in statements.quantities.items() if node.reads}
        nodes = {name: node for name, node in nodes.items() if node.reads <= self._values.keys()}
        labels = {name: [statements.coords.get(dim) for dim in statements.dims[name]] for name in nodes}
        name, at = find_element(target, {name: node.shape for name, node in nodes.items()}, labels)
        return lambda theta: evaluate([nodes[name]], self.family.values(theta))[0][at]

    def _derivatives(self, function: Callable[[Mapping[str, Array]], Array]) -> HostArray:
        return np.asarray(Jitted(jax.jacrev(lambda theta: function(self.family.values(theta))))(self.theta))


def _read_values(family: ModelFamily, given: Any) -> dict[str, HostArray]:
    """Other sites and deterministic quantities are passed over, so that `bd.mle(m).values` will do."""
    m, wanted = family.model, list(family.sites)
    if not isinstance(given, Mapping):
        raise ModelError(f"With a model, theta is a dict with a value for each of {wanted}; got {given!r}.")
    skipped = m.statements.quantities.keys() - {*wanted, *m.split_sites}
    values = site_values(m, {name: each for name, each in given.items() if name not in skipped}, "theta")
    if lacking := [name for name in wanted if name not in values]:
        raise ModelError(
            f"theta has no value for {quoted(lacking)}, on which the distribution of the data depends. Random effects "
            "count as parameters here; to integrate them out, write the marginal distribution of the data."
        )
    for name, site in family.sites.items():
        if site.support.joint and not np.all(site.support.joint(values[name])):
            raise ModelError(f"The value of '{name}' in theta is not {m.statements.factors[name].support.must_be}.")
    return {name: values[name] for name in wanted}


def _independent_rows(matrix: HostArray) -> list[int]:
    """Each row that is not a combination of those before it."""
    basis, kept = np.zeros((0, matrix.shape[1])), list[int]()
    for k, row in enumerate(matrix):
        rest = row - basis.T @ (basis @ row)
        if np.linalg.norm(rest) > 1e-8 * np.linalg.norm(row):
            basis, kept = np.vstack([basis, rest / np.linalg.norm(rest)]), [*kept, k]
    return kept
