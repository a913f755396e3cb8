"""A model as the design of a study: its data give only the shapes, and its outcomes are simulated."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from bayesdsl.dist.truncated import Censored
from bayesdsl.errors import ModelError, warn
from bayesdsl.graph import build
from bayesdsl.language.columns import to_array
from bayesdsl.language.model import Model, as_model, site_values
from bayesdsl.language.tracing import trace
from bayesdsl.numerics.arrays import HostArray, float64, positions
from bayesdsl.predictive.rebinding import parents
from bayesdsl.predictive.simulate import Simulator
from bayesdsl.results.elements import at_element, find_element


class Design:
    """The model traced with its outcomes as variables, so that it can be simulated and then fitted to any data."""

    def __init__(self, m: Model) -> None:
        self.model = m = as_model(m)
        for name, factor in m.statements.factors.items():
            if factor.role == "factor":
                raise ModelError(
                    f"A model with a factor cannot be simulated, and '{name}' is a factor. Write that term as a "
                    "distribution, with bd.sample or bd.observe."
                )
            if name in m.statements.imputed or issubclass(factor.family, Censored):
                raise ModelError(
                    f"'{name}' has missing or censored cells, and the model does not say how to simulate which cells "
                    f"those are. Bind the model to complete data, or give None for '{name}'."
                )
        expanded = {name for name in m.body.expanded if not m.declared.statements.sites[name].is_outcome}
        freed = frozenset(m.statements.observed)
        for name, limits in m.statements.limits.items():
            if not np.isinf(limits).all():
                message = (
                    f"'{name}' is simulated without its censored= bounds, so the result describes a study with no "
                    "censoring. To confirm that and silence this warning, leave censored= out."
                )
                warn([message])
        self.body = dataclasses.replace(m.unchanged_body(), freed=freed, expanded=frozenset(expanded))
        with float64():
            self.statements = statements = trace(self.body)[0]
        for name, factor in m.statements.factors.items():
            if not factor.weight.equals(1) and name in freed and statements.factors[name].weight.equals(1):
                raise ModelError(
                    f"'{name}' has weights, and a simulated study draws one value for each row. Write the rows out in "
                    "full, without weights."
                )
        # NumPyro does not mark an outcome that was left without data.
        childless = [name for name in statements.sites if name not in parents(statements) and len(statements.sites) > 1]
        self.outcomes = [name for name, site in statements.sites.items() if site.is_outcome] or childless
        if not self.outcomes:
            raise ModelError(f"'{m.name}' has no outcome to simulate. Declare one with bd.observe.")
        self.unknowns = [name for name in statements.sites if name not in self.outcomes]
        self._simulator = Simulator(self.body, statements, 0)
        self._elements: dict[str, tuple[str, tuple[int, ...]]] = {}

    def add_target(self, name: Any) -> None:
        """Check it. An element such as `effect[Oak]` becomes a deterministic quantity of that name."""
        statements = self.statements
        shapes = {each: statements.quantities[each].shape for each in statements.dims if each not in self.outcomes}
        if not isinstance(name, str) or not any(name == each or name.startswith(f"{each}[") for each in shapes):
            raise ModelError(
                f"target= must name a site or a deterministic quantity of '{self.model.name}', one of {list(shapes)}; "
                f"got {name!r}."
            )
        labels = {each: [statements.coords.get(dim) for dim in statements.dims[each]] for each in shapes}
        site, index = find_element(name, shapes, labels)
        if index:
            self._elements[name] = site, index
            node = build.take(statements.quantities[site], np.asarray(positions(shapes[site])[index]))
            self.statements = dataclasses.replace(
                statements,
                deterministics={**statements.deterministics, name: node},
                dims={**statements.dims, name: ()},
            )

    def _wholes(self, names: Collection[str]) -> list[str]:
        return list(dict.fromkeys(self._elements.get(name, (name,))[0] for name in names))

    def _picked(self, wholes: Mapping[str, HostArray], names: Collection[str]) -> dict[str, HostArray]:
        places = {name: self._elements.get(name, (name, ())) for name in names}
        return {name: at_element(wholes[site], index) for name, (site, index) in places.items()}

    def points(self, at: Mapping[str, Any] | None) -> list[dict[str, HostArray]]:
        """From `{site: values}`, whose first axis runs over the points."""
        if at is None:
            return [{}]
        if not isinstance(at, Mapping) or not at or not set(at) <= set(self.unknowns):
            raise ModelError(
                f"at= must map some of the sites {self.unknowns} to lists of true values, as in {{'mu': [0, 1]}}; got "
                f"{at!r}."
            )
        arrays = {name: np.atleast_1d(to_array(name, values)) for name, values in at.items()}
        lengths = {len(each) for each in arrays.values()}
        if len(lengths - {1}) > 1 or 0 in lengths:
            raise ModelError(
                "at= must give each site as many points as the others, or a single point. The numbers of points are "
                f"{ ({name: len(each) for name, each in arrays.items()}) }."
            )
        rows = ({name: each[k % len(each)] for name, each in arrays.items()} for k in range(max(lengths)))
        return [site_values(self.model, row, "at") for row in rows]

    def simulated(
        self, point: Mapping[str, HostArray], count: int, seed: int, names: Collection[str]
    ) -> dict[str, HostArray]:
        """As (replicate, ...). One seed gives the same random numbers at every point."""
        with float64():
            wholes = self._simulator.with_seed(seed).run(_repeated(point, count), count, self._wholes(names))
        return self._picked(wholes, names)

    def in_batches(
        self, point: Mapping[str, HostArray], count: int, seed: int, names: Collection[str], size: int
    ) -> Iterator[dict[str, HostArray]]:
        """The same, made only as they are asked for, in the precision that is then in force."""
        count = math.ceil(count / size) * size
        batches = self._simulator.with_seed(seed).batches(_repeated(point, count), count, self._wholes(names), size)
        return (self._picked(wholes, names) for wholes in batches)


def _repeated(point: Mapping[str, HostArray], count: int) -> dict[str, HostArray]:
    return {name: np.broadcast_to(value, (count, *value.shape)) for name, value in point.items()}
