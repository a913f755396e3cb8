"""The log density in free coordinates, for samplers that know nothing of supports."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from bayesdsl.compiler.coordinates import Chart, chart, free_name
from bayesdsl.compiler.program import Program
from bayesdsl.compiler.starts import StartFinder
from bayesdsl.errors import ModelError
from bayesdsl.graph.evaluate import evaluate, evaluate_on_host
from bayesdsl.language.model import Model
from bayesdsl.language.statements import Statements
from bayesdsl.numerics.arrays import Array, HostArray, float64

Position = Mapping[str, Any]


class UnconstrainedDensity:
    """A function of `{site: free coordinates}`, with the log Jacobian included."""

    def __init__(self, m: Model, density: Callable[[Position], Array], statements: Callable[[], Statements]) -> None:
        """`statements` gives those for the precision in force."""
        if discrete := [name for name, site in m.statements.sites.items() if site.support.is_discrete]:
            raise ModelError(
                f"{discrete} are discrete, so they have no unconstrained form. Sum them out, as with "
                "dist.MixtureSameFamily; hold them with bd.fix; or sample with bd.fit."
            )
        self._model, self._density, self._statements = m, density, statements
        self._charts: dict[int, dict[str, Chart]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        from bayesdsl.compiler.density import log_density

        return functools.partial(log_density, unconstrained=True), (self._model,)

    def __call__(self, position: Position) -> Array:
        values, log_jacobian = self._mapped(position)
        density = self._density(values)
        return jnp.where(density > -jnp.inf, density + log_jacobian, -jnp.inf)

    def constrain(self, position: Position) -> dict[str, Array]:
        """The sites at one position, and the deterministic quantities. Use `jax.vmap` for many."""
        values, derived = self._mapped(position)[0], self._statements().deterministics
        return values | dict(zip(derived, evaluate(list(derived.values()), values), strict=True))

    @property
    def initial(self) -> dict[str, Array]:
        """A position where the density is positive."""
        return {name: jnp.asarray(free, float) for name, free in self._start.items()}

    @functools.cached_property
    def _start(self) -> dict[str, HostArray]:
        statements = self._model.statements
        with float64():
            values = StartFinder(Program.of(statements), {}).find(np.random.default_rng(0))
            return {
                name: np.array(evaluate_on_host([chart(site).inverse], values)[0])
                for name, site in statements.sites.items()
            }

    def _mapped(self, position: Position) -> tuple[dict[str, Array], Array]:
        statements = self._statements()
        if id(statements) not in self._charts:
            with np.errstate(over="ignore"):  # a limit of float64 that is not used here
                self._charts[id(statements)] = {name: chart(site) for name, site in statements.sites.items()}
        charts, values, log_jacobian = self._charts[id(statements)], dict[str, Array](), jnp.zeros(())
        shapes = {name: each.free.shape for name, each in charts.items()}
        if not isinstance(position, Mapping) or {name: np.shape(free) for name, free in position.items()} != shapes:
            raise ModelError(f"A position is a dict like .initial, with the shapes {shapes}.")
        for name, each in charts.items():
            values[name], terms = evaluate([each.value, each.log_jacobian], {**values, free_name(name): position[name]})
            log_jacobian += terms.sum()
        return values, log_jacobian
