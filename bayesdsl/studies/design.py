"""A model as the design of a study: its data give only the shapes, and its outcomes are simulated."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from bayesdsl.dist.truncated import Censored
from bayesdsl.errors import ModelError, warn
from bayesdsl.language.columns import to_array
from bayesdsl.language.model import Model, as_model, site_values
from bayesdsl.language.tracing import trace
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.predictive.rebinding import parents
from bayesdsl.predictive.simulate import Simulator


class Design:
    """The model traced with its outcomes as variables, so that it can be simulated and then fitted to any data."""

    def __init__(self, m: Model) -> None:
        self.model = m = as_model(m)
        for name, factor in m.statements.factors.items():
            if factor.role == "factor":
                raise ModelError(
                    f"A model with a factor cannot be simulated, and '{name}' is one. Write it as a distribution."
                )
            if name in m.statements.imputed or issubclass(factor.family, Censored):
                raise ModelError(
                    f"'{name}' has missing or censored cells, and the model does not say how they arise. Bind whole "
                    "data, or None."
                )
        expanded = {name for name in m.body.expanded if not m.declared.statements.sites[name].is_outcome}
        freed = frozenset(m.statements.observed)
        for name, limits in m.statements.limits.items():
            if not np.isinf(limits).all():
                message = (
                    f"'{name}' is simulated whole, without its censored= bounds, so the result is that of a study with "
                    "no censoring. Leave censored= out if that is what you mean."
                )
                warn([message])
        self.body = dataclasses.replace(m.unchanged_body(), freed=freed, expanded=frozenset(expanded))
        with float64():
            self.statements = statements = trace(self.body)[0]
        # NumPyro does not mark an outcome that was left without data.
        childless = [name for name in statements.sites if name not in parents(statements) and len(statements.sites) > 1]
        self.outcomes = [name for name, site in statements.sites.items() if site.is_outcome] or childless
        if not self.outcomes:
            raise ModelError(f"'{m.name}' has no outcome to simulate. Declare one with bd.observe.")
        self.unknowns = [name for name in statements.sites if name not in self.outcomes]
        self._simulator = Simulator(self.body, statements, 0)

    def check_target(self, name: Any) -> None:
        known = [*self.unknowns, *self.statements.deterministics]
        if name not in known:
            raise ModelError(f"target= must name a site or a deterministic quantity, one of {known}; got {name!r}.")

    def points(self, at: Mapping[str, Any] | None) -> list[dict[str, HostArray]]:
        """From `{site: values}`, whose first axis runs over the points."""
        if at is None:
            return [{}]
        if not isinstance(at, Mapping) or not at or not set(at) <= set(self.unknowns):
            raise ModelError(f"at= maps some of {self.unknowns} to their points, as in {{'mu': [0, 1]}}; got {at!r}.")
        arrays = {name: np.atleast_1d(to_array(name, values)) for name, values in at.items()}
        lengths = {len(each) for each in arrays.values()}
        if len(lengths - {1}) > 1 or 0 in lengths:
            raise ModelError(
                "at= must give each site as many points, or one; got "
                f"{ ({name: len(each) for name, each in arrays.items()}) }."
            )
        rows = ({name: each[k % len(each)] for name, each in arrays.items()} for k in range(max(lengths)))
        return [site_values(self.model, row, "at") for row in rows]

    def simulated(
        self, point: Mapping[str, HostArray], count: int, seed: int, names: Collection[str]
    ) -> dict[str, HostArray]:
        """As (replicate, ...). One seed gives the same random numbers at every point."""
        with float64():
            return self._simulator.with_seed(seed).run(_repeated(point, count), count, names)

    def in_batches(
        self, point: Mapping[str, HostArray], count: int, seed: int, names: Collection[str], size: int
    ) -> Iterator[dict[str, HostArray]]:
        """The same, made only as they are asked for, in the precision that is then in force."""
        count = math.ceil(count / size) * size
        return self._simulator.with_seed(seed).batches(_repeated(point, count), count, names, size)


def _repeated(point: Mapping[str, HostArray], count: int) -> dict[str, HostArray]:
    return {name: np.broadcast_to(value, (count, *value.shape)) for name, value in point.items()}
