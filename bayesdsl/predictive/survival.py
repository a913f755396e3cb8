"""The survival function of some rows of an outcome, in draws of a fit."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd

from bayesdsl.dist.densities import TRUNCATED
from bayesdsl.dist.masses import log_sf
from bayesdsl.dist.scoring import unwrap
from bayesdsl.dist.truncated import Truncated, at_cells
from bayesdsl.graph.jit import Jitted
from bayesdsl.language.model import Model
from bayesdsl.language.running import Message, distribution_of
from bayesdsl.language.statements import missing_cells_of
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.batching import batch_size, map_batches
from bayesdsl.results.fit import Fit
from bayesdsl.sampling.each_draw import held_draws

_MOST_ROWS, _FEWEST_ROWS = 1000, 100  # in all, and of a group
_MOST_DRAWS, _FEWEST_DRAWS = 2000, 400
_MOST_TERMS = 3e7


class SurvivalFunction:
    """Use it in 64 bits."""

    def __init__(self, m: Model, fit: Fit, name: str) -> None:
        statements = m.statements
        self._name, self._shape = name, statements.observed[name].shape
        self._body = dataclasses.replace(m.unchanged_body(), freed=m.body.freed | {name})
        self._held = held_draws(statements, fit, statements.factors[name].terms.reads - {missing_cells_of(name)})
        self._unread = {key: np.ones(site.shape, site.variable.dtype) for key, site in statements.sites.items()}
        self._count = fit.dataset.sizes["chain"] * fit.dataset.sizes["draw"]

    def _law(self, values: Mapping[str, Array]) -> Any:
        def supply(message: Message) -> Array | None:
            if message["name"] == self._name:
                return jnp.ones(distribution_of(message).shape(), int if message["fn"].is_discrete else float)
            found = values.get(message["name"], self._unread.get(message["name"]))
            return None if message["is_observed"] or found is None else jnp.asarray(found)

        law = unwrap(self._body.run(supply)[self._name]["fn"]).base
        return unwrap(law.base_dist).base if type(law) is nd.RightCensoredDistribution else law

    def _in_draws(self, function: Callable[[Any], Any], draws: HostArray, size: int) -> Any:
        program = Jitted(jax.vmap(lambda values, _: function(self._law(values))))
        size = batch_size(size + int(np.prod(self._shape)), len(draws))
        return map_batches(
            lambda rows: program({name: each[draws[rows]] for name, each in self._held.items()}, rows), len(draws), size
        )

    def entries_and_risks(self, time: float) -> tuple[HostArray, HostArray]:
        """By row: its lower bound of truncation, or -inf; and a figure that is alike for rows with like curves."""

        def of(law: Any) -> tuple[Array, Array]:
            low = getattr(law, "low", None) if isinstance(law, (Truncated, *TRUNCATED)) else None
            found = jnp.asarray(-np.inf if low is None else low, float), log_sf(law, np.full(self._shape, time))
            return tuple(jnp.broadcast_to(each, self._shape).ravel() for each in found)  # type: ignore[return-value]

        entries, logs = self._in_draws(of, self._spread(4), 1)
        return np.where((entries == entries[0]).all(axis=0), entries[0], -np.inf), np.exp(logs).mean(axis=0)

    def totals(self, times: HostArray, cells: HostArray, weights: HostArray) -> HostArray:
        """As (draw, time, group): the expected number who outlive each time. `weights` is (cell, group)."""

        def of(law: Any) -> Array:
            try:
                logs = log_sf(at_cells(law, self._shape, cells), times[:, None])
            except NotImplementedError:
                logs = log_sf(law.expand(self._shape), times.reshape(-1, *(1,) * len(self._shape)))
                logs = logs.reshape(len(times), -1)[:, cells]
            return jnp.exp(logs) @ weights

        size = len(times) * len(cells)
        return np.asarray(
            self._in_draws(of, self._spread(np.clip(_MOST_TERMS // size, _FEWEST_DRAWS, _MOST_DRAWS)), size)
        )

    def _spread(self, most: float) -> HostArray:
        return np.linspace(0, self._count - 1, min(int(most), self._count)).astype(int)


def stand_ins(groups: Sequence[HostArray], weight: HostArray, risk: HostArray) -> tuple[HostArray, HostArray]:
    """The rows that stand for each group, and their weights as (row, group).

    A large group is put in order of risk and sampled at even steps, whose error falls as 1 / n and not as its root.
    """
    most, picked = max(_MOST_ROWS // len(groups), _FEWEST_ROWS), []
    for rows in groups:
        if len(rows) <= most:
            picked.append((rows, weight[rows]))
            continue
        rows = rows[np.argsort(risk[rows], kind="stable")]
        running = weight[rows].cumsum()
        step = running[-1] / most
        picked.append((rows[np.searchsorted(running, step * (np.arange(most) + 0.5))], np.full(most, step)))
    cells, weights = (np.concatenate(each) for each in zip(*picked, strict=True))
    return cells, weights[:, None] * np.repeat(np.eye(len(groups)), [len(rows) for rows, _ in picked], axis=0)
