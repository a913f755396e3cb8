"""The likelihood of a study that is yet to be run, and the statistics that can be read from it."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from bayesdsl.dist.truncated import Censored
from bayesdsl.errors import ModelError
from bayesdsl.graph.evaluate import evaluate
from bayesdsl.graph.node import Node
from bayesdsl.language.statements import Statements, steps_of
from bayesdsl.numerics.arrays import Array, HostArray

_MOST_STATISTICS = 128
_ROUNDING = 1e-13
_LARGEST = 1e100


def terms_of(statements: Statements, name: str) -> list[Node]:
    return [statements.factors[each].terms for each in (name, steps_of(name)) if each in statements.factors]


@dataclass(frozen=True)
class Likelihood:
    """A simulated outcome that falls within the bounds of its `censored=` counts by their chance alone."""

    statements: Statements
    outcomes: list[str]

    def __post_init__(self) -> None:
        for name in self.statements.limits.keys() & set(self.outcomes):
            site, limits = self.statements.sites[name], self.statements.limits[name]
            if site.law is None or site.event_shape or limits.shape[1:] != site.shape or np.isnan(limits).any():
                raise ModelError(
                    f"The censoring of '{name}' cannot be simulated. Give censored= known bounds for every row of the "
                    "study, and leave out the rows that where= would exclude."
                )

    @property
    def rows(self) -> int:
        return sum(self.statements.sites[name].size for name in self.outcomes)

    @property
    def is_continuous(self) -> bool:
        return not all(self.statements.sites[name].support.is_discrete for name in self.outcomes)

    def terms(self, values: Mapping[str, Array]) -> Array:
        """Of all rows, in one vector."""
        parts = []
        for name in self.outcomes:
            if name in self.statements.limits and (law := self.statements.sites[name].law):
                d, (low, high) = law.build(evaluate(law.leaves, values)), self.statements.limits[name]
                bounds = (None if np.isinf(end).all() else jnp.asarray(end) for end in (low, high))
                is_censored = (values[name] >= low) & (values[name] <= high)
                parts.append(Censored(d, is_censored, *bounds).log_prob(values[name]))
            else:
                parts += evaluate(terms_of(self.statements, name), values)
        return jnp.concatenate([jnp.ravel(each) for each in parts])


def statistics(logs: HostArray) -> HostArray:
    """The principal components of (study, reference) log likelihoods, strongest first.

    They are sufficient statistics wherever there are any. Under a vague prior, the one that matters may be very weak.
    """
    is_possible = np.isfinite(logs)
    relative = np.where(is_possible, logs, np.nan) - np.where(is_possible, logs, -1e300).max(axis=1, keepdims=True)
    relative = np.nan_to_num(relative, nan=np.nanmin(relative, initial=0) - 10).clip(-_LARGEST)
    relative -= relative.mean(axis=1, keepdims=True)
    mixed = relative @ np.random.default_rng(0).normal(size=(logs.shape[1], min(_MOST_STATISTICS, logs.shape[1])))
    components, strengths, _ = np.linalg.svd(mixed - mixed.mean(axis=0), full_matrices=False)
    return np.asarray(components[:, strengths > _ROUNDING * strengths[0]])
